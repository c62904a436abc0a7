"""Labels that do not align with their images stop a run, and each remedy restores the true labels."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load_array, read_file_contents, read_samples, save_array, write_text_file
from PIL import Image
from remedies import get_stop, list_runnable_remedies, to_arguments
from scenes import make_scene, write_scenes

import augctl

NIFTI = ("images/c{:02}.nii.gz", "labels/c{:02}.nii.gz")
VOLUMES = {"templates": NIFTI, "shape": (24, 24, 16)}


def assert_labels_restored(run_cli, arguments, labels, template="labels/c{:02}.png"):
    """Run with `arguments`, and check the originals, the samples, a replay, and that OUT loads as DATA."""
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *arguments)
    for index, label in enumerate(labels):
        assert np.array_equal(load_array(Path("out", template.format(index))) > 0, label), index
    for _, image, label in read_samples():
        assert not label.any() or image[label > 0].mean() > 160
    run_cli("replay", "out/manifest.jsonl", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")
    assert augctl.inspect("out")["problems"] == []


@pytest.mark.parametrize(
    ("change", "keywords", "expected_cause"),
    [
        (lambda index, labels: labels[index][::-1], {}, "the labels follow .* mirrored along y"),
        (lambda index, labels: labels[index].T, {}, "when they are transposed"),
        (lambda index, labels: np.rot90(labels[index]), {}, "transposed and mirrored along x"),
        (lambda index, labels: labels[index][:, :, ::-1], VOLUMES, "mirrored along z"),
        (lambda index, labels: labels[index].swapaxes(0, 1)[::-1], VOLUMES, "transposed and mirrored"),
        (lambda index, labels: labels[index][:, :: -1 if index in (2, 7) else 1], {}, "of c02, c07 follow"),
        (lambda index, labels: labels[index - 1], {}, "constant offset"),
        (lambda index, labels: labels[(5 * index + 2) % 12], {}, "another case's label fits 12 images"),
        (lambda index, labels: labels[{3: 8, 8: 3}.get(index, index)], VOLUMES, "label fits 2 images"),
    ],
)
def test_misaligned_labels_stop_and_the_remedy_restores_them(run_cli, change, keywords, expected_cause):
    labels = write_scenes(12, change=change, **keywords)
    error = get_stop(augctl.expand, "data")
    assert pytest.RaisesExc(match=f"do not align: .*{expected_cause}").matches(error), str(error)
    correction, override = list_runnable_remedies(error)
    assert_labels_restored(run_cli, to_arguments(correction), labels, *keywords.get("templates", ())[1:])
    run_cli("expand", "data", "unchanged", "-n", 1, "-r", "rigid", *to_arguments(override))
    assert read_file_contents("unchanged/labels").items() >= read_file_contents("data/labels").items()
    assert augctl.inspect("unchanged")["problems"] == []


def test_a_wrong_orientation_is_corrected_on_top_of_the_description(run_cli):
    labels = write_scenes(8, change=lambda index, labels: np.rot90(labels[index]))
    error = get_stop(
        augctl.expand, "data", dataset=write_text_file("wrong.toml", 'label_orientation = "-X, y"')
    )
    assert_labels_restored(run_cli, to_arguments(error.remedies[0]), labels)


def test_labels_of_other_images_rank_at_chance():
    write_scenes(30, change=lambda index, labels: make_scene(200 + index)[1])
    assert "do not align" in str(get_stop(augctl.expand, "data"))


@pytest.mark.parametrize(
    ("case_count", "keywords"),
    [
        (30, {"contrast": 0}),  # The labels follow no edge.
        (30, {"change": lambda index, labels: labels[0]}),  # All labels are alike.
        (3, {"change": lambda index, labels: labels[index - 1]}),
    ],
)
def test_inconclusive_scores_do_not_stop(case_count, keywords):
    write_scenes(case_count, **keywords)
    assert augctl.inspect("data")["problems"] == []


def test_slices_of_few_patients_are_too_few_cases():
    write_scenes(30, change=lambda index, labels: make_scene(200 + index)[1])
    assert augctl.inspect("data", group_by=r"c\d")["problems"] == []


def test_inspect_lists_the_worst_case(run_cli):
    write_scenes(12, change=lambda index, labels: make_scene(105)[1] if index == 5 else labels[index])
    assert [case["id"] for case in augctl.inspect("data")["alignment"]["worst"]] == ["c05"]
    assert "worst: c05" in run_cli("inspect", "data").out


def test_the_number_in_a_name_that_aligns_pairs_the_files():
    for index in range(8):
        image, label = make_scene(index)
        save_array(f"data/images/img{index}.png", image)
        save_array(f"data/masks/task-{index}-annotation-{(3 * index + 1) % 8}.png", label)
        save_array(f"other/images/img{index}.png", image)
        save_array(f"other/masks/task-{(3 * index + 1) % 8}-annotation-{index}.png", label)
    for data, word in (("data", "task"), ("other", "annotation")):
        assert all(f"{word}-{case['id'][3:]}" in case["label"] for case in augctl.inspect(data)["cases"])


FLIPPED_AFFINE = np.array([[1, 0, 0, 0], [0, -1, 0, 23.3], [0, 0, 1, 0], [0, 0, 0, 1]])
SHIFTED_AFFINE = np.array([[1, 0, 0, 5], [0, 1, 0, 0], [0, 0, 1, 0.2], [0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("store", "affine", "expected_entries"),
    [
        (lambda label: label, FLIPPED_AFFINE, {"label_grid": "image"}),
        (lambda label: label[:, ::-1], FLIPPED_AFFINE, {"label_grid": "header"}),
        (lambda label: np.roll(label, -5, 0), SHIFTED_AFFINE, {"label_grid": "header"}),
        (lambda label: label[::-1], SHIFTED_AFFINE, {"label_orientation": {"c01": "-x,y"}}),
        (lambda label: label.T, np.eye(4), {"label_orientation": {"c01": "z,y,x"}}),
    ],
)
def test_only_the_grid_that_aligns_is_advised(run_cli, store, affine, expected_entries):
    labels = write_scenes(2, **VOLUMES)
    save_array("data/labels/c01.nii.gz", store(labels[1]), affine=affine)
    [remedy] = list_runnable_remedies(get_stop(augctl.expand, "data"))
    assert remedy.entries == expected_entries
    assert_labels_restored(run_cli, to_arguments(remedy), labels, NIFTI[1])


@pytest.mark.parametrize(
    ("change", "expected_entries"),
    [
        (lambda index, labels: labels[index].repeat(3, 0).repeat(3, 1), {"label_grid": "resize"}),
        (lambda index, labels: labels[index].T, {"label_orientation": "y,x"}),
    ],
)
def test_2d_labels_of_another_size_get_the_remedy_that_aligns(run_cli, change, expected_entries):
    labels = write_scenes(3, change=change, shape=(48, 64))
    [remedy] = list_runnable_remedies(get_stop(augctl.expand, "data"))
    assert remedy.entries == expected_entries
    assert_labels_restored(run_cli, to_arguments(remedy), labels)


def test_mispaired_labels_of_other_sizes_are_paired_and_not_resized(run_cli):
    images, labels = zip(*(make_scene(index, (60 + index // 2, 64)) for index in range(8)), strict=True)
    for index, image in enumerate(images):
        save_array(f"data/images/c{index:02}.png", image)
        save_array(f"data/labels/c{index:02}.png", labels[index - 1])
    error = get_stop(augctl.expand, "data")
    assert "label_grid" not in str(error) and str(error).count("do not align") == 1
    assert_labels_restored(run_cli, to_arguments(error.remedies[0]), labels)


def test_unrelated_labels_of_another_size_get_no_setting():
    write_scenes(4, change=lambda index, labels: make_scene(100 + index, (80, 96))[1])
    assert not list_runnable_remedies(get_stop(augctl.expand, "data"))


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_channel_is_resampled_only_if_its_header_aligns(run_cli, is_registered):
    labels = write_scenes(2, ("imagesTr/c{}_CT.nii.gz", "labelsTr/c{}.nii.gz"), shape=(32, 32, 24))
    for index in range(2):
        affine = np.diag([2.0, 2, 2, 1])
        affine[0, 3] = 0 if is_registered else 90
        coarse = make_scene(index, (32, 32, 24))[0][::2, ::2, ::2]
        save_array(f"data/imagesTr/c{index}_PET.nii.gz", coarse, affine=affine)
    *resampling, omission = list_runnable_remedies(get_stop(augctl.expand, "data"))
    run_cli("expand", "data", "omitted", "-n", 1, "-r", "rigid", *to_arguments(omission))
    assert not list(Path("omitted").rglob("*PET*")) and len(resampling) == is_registered
    for remedy in resampling:
        run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(remedy))
        assert load_array("out/imagesTr/c1_PET.nii.gz")[labels[1] > 0].mean() > 140


@pytest.mark.parametrize("mode", ["shown", "stored"])
def test_only_the_exif_mode_that_aligns_is_advised(run_cli, mode):
    labels = write_scenes(2)
    exif = Image.Exif()
    exif[0x0112] = 3  # shown after a half turn
    image = load_array("data/images/c01.png")
    Image.fromarray(image[::-1, ::-1] if mode == "shown" else image).save("data/images/c01.png", exif=exif)
    [remedy] = list_runnable_remedies(get_stop(augctl.expand, "data"))
    assert remedy.entries == {"exif": mode}
    assert_labels_restored(run_cli, to_arguments(remedy), labels)


@pytest.mark.parametrize("name", ["study/breast", "study/cine", "sites/clinics", "hippocampus"])
def test_real_labels_align_and_their_neighbours_do_not(real_data, name):
    report = augctl.inspect(real_data / name)
    assert report["problems"] == [] and report["alignment"]["rank"] > 0.9
    cases = [case for case in report["cases"] if case["size"] == report["cases"][0]["size"]]
    if len(cases) > 30:
        for case, neighbour in zip(cases, cases[1:] + cases[:1], strict=True):
            for path, source in ((case["images"][0], case["images"][0]), (case["label"], neighbour["label"])):
                Path("data", path).parent.mkdir(parents=True, exist_ok=True)
                Path("data", path).symlink_to(real_data / name / source)
        assert "do not align" in augctl.inspect("data")["problems"][0]
