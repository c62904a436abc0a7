"""Each layout is recognised without options, and OUT is written in the same layout."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    read_splits,
    run_cli_subprocess,
    save_array,
    write_random_case,
    write_random_dataset,
    write_text_file,
)

BRATS = [f"{{c}}/{{c}}_{name}.nii.gz" for name in ("t1", "t1ce", "t2", "flair", "seg")]
# Each entry has the paths of a case {c} with its label last, two case ids, and the expected label path of the
# first case's sample.
LAYOUTS = {
    "masks": (["images/{c}.png", "masks/{c}.png"], "a b", "masks/a_aug001.png"),
    "letter case": (["Images/{c}.PNG", "GT/{c}_Mask.png"], "a b", "GT/a_aug001_Mask.png"),
    "extensions": (
        ["images/{c}.jpg", "annotations/{c}_segmentation.png"],
        "a b",
        "annotations/a_aug001_segmentation.png",
    ),
    "special characters": (
        ["images/{c}.nii.gz", "labels/{c}_seg.nii"],
        "é\xa0v1.2[x](1) ü",
        "labels/é\xa0v1.2[x](1)_aug001_seg.nii",
    ),
    "numbered": (["images/{c}.png", "labels/{c}.png"], "img_0001 img_0002", "labels/img_0001_aug001.png"),
    "prefixes": (
        ["images/volume-{c}.nii", "labels/segmentation-{c}.nii"],
        "1 2",
        "labels/segmentation-1_aug001.nii",
    ),
    "channels": (
        ["imagesTr/{c}_0000.nii.gz", "imagesTr/{c}_0001.nii.gz", "labelsTr/{c}.nii.gz"],
        "a b",
        "labelsTr/a_aug001.nii.gz",
    ),
    "one directory": (["{c}.png", "{c}_mask.png"], "a b", "a_aug001_mask.png"),
    "patient directories": (["{c}/1.tif", "{c}/1_mask.tif"], "a b", "a/1_aug001_mask.tif"),
    "case directories": (
        ["{c}/imaging.nii.gz", "{c}/segmentation.nii.gz"],
        "a b",
        "a_aug001/segmentation.nii.gz",
    ),
    "BraTS": (
        BRATS,
        "BraTS20_Training_001 BraTS20_Training_002",
        "BraTS20_Training_001_aug001/BraTS20_Training_001_aug001_seg.nii.gz",
    ),
    "BraTS 2023": (
        [f"{{c}}/{{c}}-{n}.nii.gz" for n in ("t1n", "t1c", "t2w", "t2f", "seg")],
        "a b",
        "a_aug001/a_aug001-seg.nii.gz",
    ),
    "ACDC": (
        ["{c}/{c}_frame01.nii.gz", "{c}/{c}_frame01_gt.nii.gz"],
        "patient001 patient002",
        "patient001/patient001_frame01_aug001_gt.nii.gz",
    ),
    "ATLAS": (
        [
            "{c}/ses-1/anat/{c}_ses-1_space-MNI_T1w.nii.gz",
            "{c}/ses-1/anat/{c}_ses-1_space-MNI_label-L_desc-T1lesion_mask.nii.gz",
        ],
        "sub-r1 sub-r2",
        "sub-r1/ses-1/anat/sub-r1_ses-1_rec-aug001_space-MNI_label-L_desc-T1lesion_mask.nii.gz",
    ),
    "ISLES": (
        ["{c}/dwi/{c}_adc.nii.gz", "{c}/dwi/{c}_dwi.nii.gz", "derivatives/{c}/{c}_msk.nii.gz"],
        "sub-1 sub-2",
        "derivatives/sub-1/sub-1_rec-aug001_msk.nii.gz",
    ),
}


def write_cases(templates, case_ids, root="data"):
    for case_id in case_ids:
        *images, label = (f"{root}/{template.format(c=case_id)}" for template in templates)
        for image in images:
            write_random_case(image, label)


def run_inspect(run_cli, *arguments):
    return json.loads(run_cli("inspect", *arguments, "--json").out)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_round_trip(run_cli, name):
    templates, case_ids, label = LAYOUTS[name]
    write_cases(templates, case_ids.split(" "))
    for ignored_path in (
        ".DS_Store",
        "Thumbs.db",
        "__MACOSX/images/x.png",
        ".ipynb_checkpoints/x.png",
        "._x.png",
    ):
        write_text_file(f"data/{ignored_path}", "clutter")
    before = read_file_contents("data")
    run_cli("expand", "data", "out", "-n", 1)
    records = read_manifest()[1]
    assert records[1]["label"]["path"] == label and len(records[1]["images"]) == len(templates) - 1
    assert len(read_file_contents("out")) == 4 * len(templates) + 2 and read_file_contents("data") == before
    output_report = run_inspect(run_cli, "out")
    assert (
        output_report["layout"] == run_inspect(run_cli, "data")["layout"]
        and len(output_report["patients"]) == 2
    )
    assert [case["id"] for case in output_report["cases"]] == [record["id"] for record in records]


@pytest.mark.parametrize(
    "directories", ["{s}/images {s}/masks", "images/{s} masks/{s}", "{s}_images {s}_masks"]
)
def test_only_training_cases_are_hosts_or_donors(run_cli, directories):
    for split in ("train", "val", "test"):
        write_cases(
            [f"{directory.format(s=split)}/{{c}}.png" for directory in directories.split()], ["a", "b"]
        )
    next(Path("data").glob(directories.split()[1].format(s="test") + "/a.png")).unlink()
    run_cli("carvemix", "data", "out", "-n", 1)
    added = read_file_contents("out").keys() - read_file_contents("data").keys() - {"manifest.jsonl"}
    assert len(added) == 4 and all("train" in path for path in added)
    assert read_file_contents("data").items() <= read_file_contents("out").items()
    run_cli("expand", "data", "nn", "-n", 1, "--layout", "nnunet")
    assert read_splits("nn") == [{"train": ["a", "a_aug001", "b", "b_aug001"], "val": ["val_a", "val_b"]}] * 5
    assert sorted(os.listdir("nn/imagesTs")) == ["test_a_0000.png", "test_b_0000.png"]


def test_nnunet_metadata_is_updated_with_its_key_order(run_cli):
    write_cases(LAYOUTS["channels"][0], "ab")
    write_random_case("data/imagesTs/t_0000.nii.gz", None)
    write_text_file("data/imagesTr/notes.txt", "nnU-Net would take this for a case")
    labels = {"background": 0, "whole tumor": [1, 2], "core": 2, "ignore": 3}
    metadata = {
        "numTraining": 2,
        "labels": labels,
        "regions_class_order": [1, 2],
        "channel_names": {"0": "T2", "1": "ADC"},
        "file_ending": ".nii.gz",
    }
    write_text_file("data/dataset.json", metadata)
    assert "-d 7 " in run_cli("expand", "data", "Dataset007_X", "-n", 2).err
    assert (
        Path("Dataset007_X/dataset.json").read_text()
        == json.dumps(metadata | {"numTraining": 6}, indent=2) + "\n"
    )
    assert len(os.listdir("Dataset007_X/imagesTr")) == 12 and os.listdir("Dataset007_X/imagesTs") == [
        "t_0000.nii.gz"
    ]


def test_a_dataset_key_may_list_files_elsewhere_and_nothing_is_written_there(run_cli):
    write_random_dataset(2, root="store")
    listed = {
        f"k{n}": {
            "images": [f"../store/images/c{n}.nii.gz"],
            "label": str(Path(f"store/labels/c{n}.nii.gz").absolute()),
        }
        for n in (0, 1)
    }
    write_text_file("data/dataset.json", {"labels": {"background": 0, "x": 1}, "dataset": listed})
    before = read_file_contents("store")
    run_cli("expand", "data", "out", "-n", 1)
    written = json.loads(Path("out/dataset.json").read_text())["dataset"]
    assert written["k1_aug001"] == {
        "images": ["imagesTr/k1_aug001_0000.nii.gz"],
        "label": "labelsTr/k1_aug001.nii.gz",
    }
    assert (
        read_file_contents("store") == before
        and str(Path.cwd()) not in Path("out/manifest.jsonl").read_text()
    )
    write_text_file("data/dataset.json", {"dataset": {"../../x": listed["k0"]}})
    assert "cannot be part of a file's name" in run_cli("expand", "data", "o2", status=1).err


def test_decathlon_round_trip_and_nnunet_conversion(run_cli):
    for seed, name in enumerate("ab"):
        save_array(
            f"data/imagesTr/{name}.nii.gz",
            np.stack([make_random_case(seed)[0], make_random_case(2)[0]], axis=-1),
        )
        save_array(f"data/labelsTr/{name}.nii.gz", make_random_case()[1] * 4)
        write_text_file(f"data/imagesTr/._{name}.nii.gz", "a resource fork")
    save_array("data/imagesTs/t.nii.gz", np.stack([make_random_case(3)[0], make_random_case(2)[0]], axis=-1))
    training = [
        {"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"}
        for n in ("a", "a_aug001", "b", "b_aug001")
    ]
    metadata = {
        "modality": {"0": "T2", "1": "ADC"},
        "labels": {"0": "background", "4": "cancer"},
        "test": ["./imagesTs/t.nii.gz"],
    }
    write_text_file("data/dataset.json", metadata | {"numTraining": 2, "training": training[::2]})
    run_cli("expand", "data", "out", "-n", 1)
    assert json.loads(Path("out/dataset.json").read_text()) == metadata | {
        "numTraining": 2,
        "training": training[::2],
        "augmented": json.loads(json.dumps(training[1::2]).replace("Tr/", "Aug/")),
    }
    assert load_array("out/imagesAug/a_aug001.nii.gz").shape == (14, 12, 10, 2)

    run_cli("expand", "data", "nn", "-n", 1, "--layout", "nnunet")
    assert json.loads(Path("nn/dataset.json").read_text()) == {
        "channel_names": metadata["modality"],
        "labels": {"background": 0, "cancer": 1},
        "numTraining": 4,
        "file_ending": ".nii.gz",
    }
    assert read_manifest("nn")[0]["conversion"]["classes"] == {"0": 0, "4": 1}
    assert np.array_equal(
        load_array("nn/imagesTr/a_aug001_0001.nii.gz"), load_array("out/imagesAug/a_aug001.nii.gz")[..., 1]
    )
    assert (
        np.array_equal(load_array("nn/labelsTr/a.nii.gz"), make_random_case()[1])
        and Path("nn/imagesTs/t_0001.nii.gz").exists()
    )


def test_2d_images_are_converted_for_nnunet(run_cli):
    grey, label = make_random_case(0, (14, 12))
    save_array("data/images/a.png", np.dstack([grey, grey // 2, grey // 3, grey]))
    save_array("data/images/b.png", make_random_case(3, (14, 12))[0])
    save_array("data/labels/a.png", np.array([[255, 255, 255], [200, 0, 0]], np.uint8)[label])
    save_array("data/labels/b.png", np.array([[255, 255, 255], [0, 0, 90]], np.uint8)[label])
    run_cli("expand", "data", "out", "-n", 1, "--layout", "nnunet", "--background-label", "#ffffff")
    written = json.loads(Path("out/dataset.json").read_text())
    assert (
        written["labels"] == {"background": 0, "class_#00005a": 1, "class_#c80000": 2}
        and len(written["channel_names"]) == 3
    )
    assert np.array_equal(load_array("out/labelsTr/a.png"), 2 * label)
    assert (
        load_array("out/imagesTr/a_0000.png").shape
        == load_array("out/imagesTr/b_aug001_0000.png").shape
        == (14, 12, 3)
    )


def test_brats_with_its_csv_and_its_misnamed_label(run_cli):
    write_cases(BRATS, ["B_1", "B_2"])
    Path("data/B_2/B_2_seg.nii.gz").rename("data/B_2/W39_1998.09.19_Segm.nii.gz")
    Path("data/survival.csv").write_bytes("ID,Age\nB_1,60\nZoë,3".encode("cp1252"))
    run_cli("expand", "data", "out", "-n", 1)
    assert (
        Path("out/B_2_aug001/B_2_aug001_seg.nii.gz").exists()
        and read_file_contents("data").items() <= read_file_contents("out").items()
    )
    Path("data/B_1/B_1_t2.nii.gz").unlink()
    assert "3 channels" in run_cli("inspect", "data", status=1).err


def test_acdc_skips_4d_and_keeps_a_patients_frames_together(run_cli):
    for patient in ("patient001", "patient002"):
        write_cases(
            ["{c}.nii.gz", "{c}_gt.nii.gz"],
            [f"{patient}/{patient}_frame{n}" for n in ("01", "12")],
            "data/training",
        )
        write_text_file(f"data/training/{patient}/{patient}_4d.nii.gz", "never read")
        write_text_file(f"data/training/{patient}/Info.cfg", "ED: 1")
    run_cli("expand", "data", "out", "-n", 1, "-r", "kerfoot")
    assert {tuple(fold["val"]) for fold in read_splits()} == {
        (f"patient00{n}_frame01", f"patient00{n}_frame12") for n in (1, 2)
    }
    assert Path("out/training/patient001/Info.cfg").exists()


def test_a_bids_modality_on_another_grid_is_resampled(run_cli):
    write_cases(LAYOUTS["ISLES"][0], ["sub-1"])
    save_array(
        "data/sub-1/anat/sub-1_FLAIR.nii.gz", np.indices((30, 26, 22), np.float32)[0], spacing=(0.5, 0.5, 0.5)
    )
    write_text_file("data/sub-1/anat/sub-1_FLAIR.json", "{}")
    assert "resampled" in run_cli("expand", "data", "out", "-n", 1).err
    np.testing.assert_allclose(
        load_array("out/sub-1/anat/sub-1_FLAIR.nii.gz"), 2 * np.indices((14, 12, 10))[0]
    )
    assert Path("out/sub-1/anat/sub-1_rec-aug001_FLAIR.json").exists()


def test_patterns_select_images_and_labels(run_cli):
    write_cases(["raw/{c}/x-{c}.nii.gz", "raw/{c}/y-{c}.nii.gz", "drawn/{c}.roi.nii.gz"], ["p1", "p2"])
    options = [
        "--images",
        "raw/{case}/y-{case}.nii.gz",
        "--images",
        "data/raw/{case}/x-*",
        "--labels",
        "drawn/{case}.roi.nii.gz",
    ]
    run_cli("expand", "data", "out", "-n", 1, *options)
    assert [file["path"] for file in read_manifest()[1][1]["images"]] == [
        "raw/p1_aug001/y-p1_aug001.nii.gz",
        "raw/p1_aug001/x-p1.nii.gz",
    ]
    assert "no file matches" in run_cli("inspect", "data", *options[:-1], "{case}.png", status=1).err


def test_ambiguous_labels_suggest_an_option_for_each(run_cli):
    write_cases(["images/{c}.png", "labels/{c}.png"], "a")
    save_array("data/masks/a.png", np.roll(load_array("data/labels/a.png"), 1, axis=1))
    stderr = run_cli("expand", "data", "out", status=1).err
    assert "--labels 'labels/{case}.png'" in stderr and "--labels 'masks/{case}.png'" in stderr
    Path("data/masks/a.png").rename("data/masks/a_manual1.png")  # so that only one directory has equal stems
    assert "'masks/{case}_manual1.png'" in run_cli("expand", "data", "out", "--skip-unpaired", status=1).err


TABLES = {
    "clean": "image,label,patient\nx/1.png,y/one.png,p\nx/2.png,y/two.png,p\nx/3.png,y/three.png,q\n",
    "excel": '\ufeffMy study;;\r\n;;\r\nMask Path;"Image";Patient ID\r\ny\\one.png; x\\1.png;p\r\n'
    ";;\r\ny/two.png;X/2.PNG;P\r\ny/three.png;./x/3.png;q\r\n;;",
    "tabs": "IMAGE\tLABEL\tSUBJECT\rx/1.png\ty/one.png\tp\r\rx/2.png\ty/two.png\tp\rx/3.png\ty/three.png\tq",
}


@pytest.mark.parametrize("name", TABLES)
def test_csv_dialects_of_spreadsheets_are_read(run_cli, name):
    for index, word in enumerate(("one", "two", "three"), 1):
        write_random_case(f"data/x/{index}.png", f"data/y/{word}.png")
    write_text_file("data/pairs.csv", TABLES[name])
    run_cli("expand", "data", "out", "-n", 1)
    assert {tuple(fold["val"]) for fold in read_splits()} == {("1", "2"), ("3",)}
    assert len(run_inspect(run_cli, "out")["cases"]) == 6
    run_cli("expand", "data/pairs.csv", "same", "-n", 1)
    assert read_file_contents("same") == read_file_contents("out")


def test_formulas_are_escaped_in_a_written_csv(run_cli):
    write_random_case("data/=a.png", "data/m.png")
    write_text_file("data/pairs.csv", "image,label,id,note\n=a.png,m.png,=1+1,@x\n")
    run_cli("expand", "data", "out", "-n", 1)
    assert list(csv.reader(Path("out/pairs.csv").read_text().splitlines()))[2] == [
        "./=a_aug001.png",
        "m_aug001.png",
        "'=1+1_aug001",
        "'@x",
    ]
    write_text_file("data/pairs.csv", "image,label,patient\n=a.png,m.png,p\nb.png,n.png,\n")
    assert "has no patient, but other rows do" in run_cli("inspect", "data", status=1).err
    write_text_file("data/pairs.csv", "a,b\n=a.png,m.png\n")
    assert "head exactly one with 'label'" in run_cli("inspect", "data", status=1).err


def test_all_problems_are_reported_at_once(run_cli):
    write_random_dataset(5)
    Path("data/labels/c0.nii.gz").unlink()
    Path("data/images/c1.nii.gz").unlink()
    run_cli("expand", "data", "refused", status=1)
    assert not Path("refused").exists()
    assert "skipped 2" in run_cli("expand", "data", "out", "-n", 1, "--skip-unpaired").err
    Path("data/images/c2.nii.gz").unlink()
    Path("data/images/c2.nii.gz").symlink_to("annex/gone")
    save_array("data/labels/c3.nii.gz", np.zeros((3, 3, 3), np.uint8))
    problems = "\n".join(json.loads(run_cli("inspect", "data", "--json", status=1).out)["problems"])
    for expected_message in (
        "c0.nii.gz: an image with no label",
        "c1.nii.gz: a label with no image",
        "annex/gone",
        "3 x 3 x 3",
        "skipped_cases",
    ):
        assert expected_message in problems


def test_links_are_followed_and_loops_are_not(run_cli):
    write_random_dataset(2, root="store")
    Path("data").mkdir()
    for name in ("images", "labels"):
        Path("data", name).symlink_to(f"../store/{name}")
    Path("store/images/loop").symlink_to(".")
    run_cli("expand", "data", "out", "-n", 1)
    assert len(read_manifest()[1]) == 4 and not any(path.is_symlink() for path in Path("out").rglob("*"))


def test_cases_restricts_a_run(run_cli):
    run_cli_subprocess(
        "expand",
        write_random_dataset(4),
        "out",
        "-n",
        1,
        "-r",
        "rigid",
        "--cases",
        "-",
        input="C1\r\n\r\nimages/c3.nii.gz\n",
    )
    assert [record["id"] for record in read_manifest()[1]] == ["c1", "c1_aug001", "c3", "c3_aug001"]
    assert (
        "'c9'" in run_cli("expand", "data", "o2", "--cases", write_text_file("list.txt", "c9"), status=1).err
    )


def test_sample_ids_do_not_collide_with_case_ids(run_cli):
    write_cases(["images/{c}.png", "labels/{c}.png"], ["a", "A_aug001"])
    run_cli("expand", "data", "out", "-n", 1)
    assert [record["id"] for record in read_manifest()[1]] == ["A_aug001", "A_aug001_aug001", "a", "a_aug002"]


def test_inspect_reports_classes_with_their_volumes(run_cli):
    image, label = make_random_case()
    save_array("data/images/a.nii.gz", image, spacing=(1, 2, 5))
    save_array("data/labels/a.nii.gz", label, spacing=(1, 2, 5))
    report = run_inspect(run_cli, "data")
    assert (report["cases"][0]["size"], report["cases"][0]["spacing_mm"]) == ([14, 12, 10], [1, 2, 5])
    assert report["classes"][1] == {"class": "1", "name": None, "cases": 1, "voxels": 27, "ml": 0.27}
    assert "0.27 ml" in run_cli("inspect", "data").out
