"""Unpaired files get remedies that fit what they are: negatives, misnamed labels, or extra labels."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import load_array, read_file_contents, read_manifest, read_samples, save_array, write_text_file
from remedies import get_stop, list_runnable_remedies, to_arguments
from scenes import make_scene, write_scenes

import augctl


def write_negatives(templates, indices, shape=(64, 64)):
    for index in indices:
        for template in templates:
            save_array(Path("data", template.format(index)), make_scene(index, shape, contrast=0)[0])


@pytest.mark.parametrize(
    ("image_templates", "label_template"),
    [
        (["images/c{:02}.png"], "labels/c{:02}.png"),
        (["images/img{}.jpg"], "masks/seg-{}.png"),
        (["p{}/t1.nii.gz", "p{}/t2.nii.gz"], "p{}/seg.nii.gz"),
        (["imagesTr/c{}_0000.nii.gz", "imagesTr/c{}_0001.nii.gz"], "labelsTr/c{}.nii.gz"),
        (["sub-{0}/anat/sub-{0}_T1w.nii.gz"], "derivatives/labels/sub-{0}/anat/sub-{0}_T1w_dseg.nii.gz"),
    ],
)
def test_images_without_labels_are_negatives_or_are_skipped(run_cli, image_templates, label_template):
    shape = (24, 24, 16) if ".nii" in label_template else (64, 64)
    for template in image_templates:
        write_scenes(4, (template, label_template), shape=shape)
    write_negatives(image_templates, (4, 11), shape)
    negatives, skip = list_runnable_remedies(get_stop(augctl.expand, "data"))
    run_cli("expand", "data", "skipped", "-n", 1, "-r", "rigid", *to_arguments(skip))
    assert len(read_manifest("skipped")[0]["cases"]) == 4

    run_cli("carvemix", "data", "out", "-n", 1, *to_arguments(negatives))
    for index in (4, 11):
        label = load_array(Path("out", label_template.format(index)))
        assert label.shape == shape and not label.any()
    header, records = read_manifest()
    negative_ids = {case_id for case_id, case in header["cases"].items() if not case["label"]}
    hosted = [label for record, _, label in read_samples() if record["sources"][0] in negative_ids]
    assert len(hosted) == len(negative_ids) == 2 and all(label.any() for label in hosted)
    assert len(set(header["patients"].values())) == 6
    run_cli("replay", "out/manifest.jsonl", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")
    report = augctl.inspect("out")
    assert len(report["cases"]) == len(records) and report["problems"] == []


@pytest.mark.parametrize("layout", ["same", "nnunet"])
def test_a_directory_of_negatives_gets_labels_like_the_others(run_cli, layout):
    def to_colours(index, labels):
        return np.array([[255, 255, 255], [255, 0, 0]], np.uint8)[labels[index]]

    write_scenes(4, ("benign/benign ({}).png", "benign/benign ({})_mask.png"), to_colours)
    write_negatives(["all normal/normal ({}).png"], (7, 8), (48, 80))  # These cases come first.
    write_text_file("data/augctl.toml", 'negative_cases = "Normal*"')
    run_cli("expand", "data", "out", "-n", 1, "--layout", layout)
    labels = [
        load_array(Path("out", record["label"]["path"]))
        for record in read_manifest()[1]
        if "normal" in record["id"]
    ]
    assert len(labels) == 4 and all((label == (255 if layout == "same" else 0)).all() for label in labels)
    assert labels[0].shape == ((48, 80, 3) if layout == "same" else (48, 80))


def test_the_manifest_of_a_negative_names_no_omitted_case(run_cli):
    write_scenes(4, change=lambda index, labels: labels[index] if index else None)
    write_text_file("data/augctl.toml", 'negative_cases = "c00"')
    run_cli(
        "expand", "data", "out", "-n", 1, "-r", "rigid", "--cases", write_text_file("list.txt", "c00\nc03\n")
    )
    manifest = Path("out/manifest.jsonl").read_text()
    assert (
        "c01.png" not in manifest and "c02.png" not in manifest and not load_array("out/labels/c00.png").any()
    )


def test_an_unlabelled_test_split_has_no_negatives(run_cli):
    for split, indices in (("train", range(4)), ("val", range(4, 7)), ("test", range(7, 9))):
        for index in indices:
            image, label = make_scene(index)
            save_array(f"data/{split}/images/c{index}.png", image)
            if split != "test" and index % 4:
                save_array(f"data/{split}/labels/c{index}.png", label)
    run_cli(
        "expand",
        "data",
        "out",
        "-n",
        1,
        "-r",
        "rigid",
        *to_arguments(get_stop(augctl.expand, "data").remedies[0]),
    )
    assert not load_array("out/val/labels/c4.png").any() and not Path("out/test/labels").exists()


def test_a_negative_gets_every_structure_and_a_row_in_its_table(run_cli):
    write_scenes(4, ("images/c{}.png", "liver/c{}.png"))
    write_scenes(
        4,
        ("images/c{}.png", "spleen/c{}.png"),
        lambda index, labels: np.pad(np.ones((4, 4), np.uint8), (0, 60)),
    )
    write_negatives(["images/c{}.png"], [4])
    rows = "".join(f"images/c{index}.png,liver/c{index}.png,spleen/c{index}.png\n" for index in range(4))
    write_text_file("data/pairs.csv", f"image,liver mask,spleen mask\n{rows}images/c4.png,,\n")
    run_cli("expand", "data", "out", "-n", 1, *to_arguments(get_stop(augctl.expand, "data").remedies[0]))
    assert (
        "images/c4_aug001.png,liver/c4_aug001.png,spleen/c4_aug001.png" in Path("out/pairs.csv").read_text()
    )
    assert not load_array("out/liver/c4.png").any() and not load_array("out/spleen/c4.png").any()


@pytest.mark.parametrize(
    "misnamed_template", ["labels/export_{}.png", "images/export_{}.png", "more/export_{}.png"]
)
def test_misnamed_labels_are_paired_and_never_skipped(run_cli, misnamed_template):
    labels = write_scenes(8, change=lambda index, labels: labels[index] if index < 6 else None)
    for index, name in ((6, "b"), (7, "a")):
        save_array(Path("data", misnamed_template.format(name)), labels[index])
    error = get_stop(augctl.expand, "data")
    assert "skip_unpaired" not in str(error) and "negative_cases" not in str(error)
    [remedy] = list_runnable_remedies(error)
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(remedy))
    assert all(np.array_equal(load_array(f"out/labels/c{index:02}.png"), labels[index]) for index in range(8))


def test_an_image_whose_label_is_in_an_unsupported_format_is_no_negative():
    labels = write_scenes(4, change=lambda index, labels: labels[index] if index else None)
    np.save("data/labels/c00.npy", labels[0])
    message = str(get_stop(augctl.expand, "data"))
    assert "c00.npy" in message and "skip_unpaired" not in message and "negative_cases" not in message


def test_unrelated_unpaired_files_are_skipped_by_name(run_cli):
    write_scenes(6, change=lambda index, labels: labels[index] if index else None)
    save_array("data/labels/c99.png", make_scene(99)[1])
    [remedy] = list_runnable_remedies(get_stop(augctl.expand, "data"))
    assert remedy.entries == {"skipped_cases": ["images/c00.png", "labels/c99.png"]}
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(remedy))
    assert len(read_manifest()[0]["cases"]) == 5


def test_labels_of_absent_images_may_be_skipped(run_cli):
    write_scenes(6)
    Path("data/images/c03.png").unlink()
    [remedy] = list_runnable_remedies(get_stop(augctl.expand, "data"))
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(remedy))
    assert len(read_manifest()[0]["cases"]) == 5


def test_a_further_label_of_a_case_is_merged(run_cli):
    labels = write_scenes(6)
    save_array("data/labels/c02 (2).png", labels[3])
    save_array("data/labels/c04-7-9.png", labels[5])
    error = get_stop(augctl.expand, "data")
    assert "skip_unpaired" not in str(error)
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(error.remedies[0]))
    assert np.array_equal(load_array("out/labels/c04.png"), labels[4] | labels[5])


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('negative_cases = "x*"', r"'x\*' matches no image without a label"),
        ('skipped_cases = "x*"', r"'x\*' matches no case"),
        ('skipped_cases = "*"', "selects every training case"),
        ('label_orientation = "x,x"', "label_orientation: .*x,-y"),
        ('label_orientation = { x = "y,x" }', "'x' matches no case"),
        ('label_pairing = { c00 = "labels/x.png" }', "'labels/x.png' matches no label file"),
        ('label_pairing = { x = "labels/c00.png" }', "'x' matches no case or image file"),
        ('label_pairing = { c00 = "labels/c02.png", c01 = "labels/c02.png" }', "given to several images"),
        ('label_pairing = { c00 = "labels/c01.png" }', "c01.png: an image with no label"),
    ],
)
def test_invalid_assignments_are_rejected(line, expected_message):
    write_scenes(3)
    with pytest.raises(augctl.DataError, match=expected_message):
        augctl.expand("data", "out", dataset=write_text_file("description.toml", line))


@pytest.mark.parametrize("pattern", ["**/*.png", "labels/c01.png", "split.csv", "dataset.json"])
def test_git_lfs_pointers_are_reported(run_cli, pattern):
    write_scenes(3)
    write_text_file("data/split.csv", "case,split\nc00,train\nc01,train\nc02,test\n")
    write_text_file("data/dataset.json", json.dumps({"name": "scenes"}))
    for path in Path("data").glob(pattern):
        path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n")
    [line] = run_cli("expand", "data", "out", status=1).err.splitlines()
    assert "Git LFS pointers" in line and "git lfs pull" in line
