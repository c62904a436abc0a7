"""The dataset.json in OUT preserves the user's settings for nnU-Net and MONAI."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    make_random_case,
    read_manifest,
    read_splits,
    save_array,
    write_case_arrays,
    write_random_case,
    write_recipe,
    write_text_file,
)

NNUNET_OPTIONS = ("--layout", "nnunet", "-n", 1)


def read_output_json(name="dataset.json"):
    return json.loads(Path("out", name).read_text())


def write_nnunet_dataset(image, label, extension=".nii.gz", case_count=3, **overrides):
    for index in range(case_count):
        # so that no case is a near-duplicate
        rows = np.random.default_rng(index).permutation(len(image))
        save_array(f"data/imagesTr/c{index}_0000{extension}", image[rows])
        save_array(f"data/labelsTr/c{index}{extension}", label)
    defaults = {
        "channel_names": {"0": "T1"},
        "labels": {"background": 0, "lesion": 1},
        "file_ending": extension,
    }
    write_text_file("data/dataset.json", defaults | overrides)


@pytest.mark.parametrize("shape", [(20, 16), (20, 16, 1), (20, 1, 16), (1, 20, 16)])
def test_2d_images_stay_2d(run_cli, shape):
    image, label = (array.reshape(shape) for array in make_random_case(0, (20, 16)))
    spacing = [{20: 1.5, 16: 2, 1: 1}[length] for length in (*shape, 1)[:3]]
    run_cli(
        "expand",
        write_case_arrays(image, label, spacing=spacing),
        "out",
        *NNUNET_OPTIONS,
        "-r",
        write_recipe({"op": "transpose"}),
    )
    for name, axis_step in (
        ("imagesTr/a_0000", 1),
        ("imagesTr/a_aug001_0000", -1),
        ("labelsTr/a_aug001", -1),
    ):
        written = sitk.ReadImage(f"out/{name}.nii.gz")
        assert (written.GetSize(), written.GetSpacing()) == ((20, 16)[::axis_step], (1.5, 2)[::axis_step])
    assert np.array_equal(sitk.GetArrayFromImage(written), label.squeeze())


def test_nnunet_settings_are_preserved(run_cli):
    image, label = make_random_case()
    label[0], label[1] = 7, 4
    keys = {"channel_names": {"0": "zscore"}, "overwrite_image_reader_writer": "NibabelIOWithReorient"}
    regions = {"Background": 0, "whole": [1, 4], "core": 4, "Ignore": 7}
    write_nnunet_dataset(image, label, labels=regions, regions_class_order=[1, 4], **keys)
    run_cli("expand", "data", "out", *NNUNET_OPTIONS, "--modality", "ct")
    assert read_output_json().items() >= (keys | {"regions_class_order": [1, 2]}).items()
    assert read_output_json()["labels"] == {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}


@pytest.mark.parametrize("layout", ["same", "nnunet"])
def test_ignore_label_is_lower_case(run_cli, layout):
    image, label = make_random_case()
    label[0] = 2
    write_nnunet_dataset(image, label, labels={"background": 0, "lesion": 1, "Ignore": 2})
    run_cli("expand", "data", "out", "-n", 1, "--layout", layout)
    assert read_output_json()["labels"] == {"background": 0, "lesion": 1, "ignore": 2}


@pytest.mark.parametrize(("band_count", "name_count"), [(3, 3), (3, 1), (4, 4)])
def test_colour_channels_keep_their_normalization(run_cli, band_count, name_count):
    image, label = make_random_case(0, (20, 16))
    colours = np.dstack([image, image // 2, image // 3, image * 0 + 255][:band_count])
    write_nnunet_dataset(
        colours, label, ".png", channel_names=dict.fromkeys(map(str, range(name_count)), "rgb_to_0_1")
    )
    run_cli("expand", "data", "out", *NNUNET_OPTIONS)
    assert read_output_json()["channel_names"] == dict.fromkeys("012", "rgb_to_0_1")


def test_a_reader_for_another_format_is_dropped(run_cli):
    write_nnunet_dataset(*make_random_case(0, (20, 16)), ".tif", overwrite_image_reader_writer="Tiff3DIO")
    assert "Tiff3DIO may not support .png" in run_cli("expand", "data", "out", *NNUNET_OPTIONS).err
    assert "overwrite_image_reader_writer" not in read_output_json()


def test_suggested_nnunet_commands_match_folds_and_classes(run_cli):
    image, label = make_random_case()
    label[-2] = 2
    write_nnunet_dataset(image, label, labels={"background": 0, "kidney_left": 1, "kidney_right": 2})
    stderr = run_cli("expand", "data", "Dataset007_K", "-n", 1).err
    assert "nnUNetv2_find_best_configuration 7 -f 0 1 2 -tr nnUNetTrainerNoMirroring" in stderr
    write_nnunet_dataset(*make_random_case(), case_count=5)
    for index in range(5):
        write_random_case(f"data/imagesTr/c{index}_0000.nii.gz", f"data/labelsTr/c{index}.nii.gz")
    stderr = run_cli("expand", "data", "Dataset008_K", "-n", 1).err
    assert "find_best" not in stderr and "Mirror" not in stderr


def write_monai_dataset(folds, name="dataset.json"):
    items = [
        {"image": f"imagesTr/{case}.nii.gz", "label": f"labelsTr/{case}.nii.gz", "site": "A", "fold": fold}
        for case, fold in folds.items()
    ]
    for seed, item in enumerate(items):
        write_random_case(f"data/{item['image']}", f"data/{item['label']}", seed)
    write_text_file(f"data/{name}", {"labels": {"0": "background", "1": "lesion"}, "training": items})


@pytest.mark.parametrize("name", ["dataset.json", "datalist.json"])
@pytest.mark.parametrize("command", ["expand", "carvemix"])
def test_monai_folds_are_preserved_without_leakage(run_cli, command, name):
    folds = {"a": 1, "b": 0, "c": 1, "d": 0, "e": 2, "f": 2, "g": -1, "h": -1}
    write_monai_dataset(folds, name)
    run_cli(command, "data", "out", "-n", 2)
    assert [fold["val"] for fold in read_splits()[:3]] == [["b", "d"], ["a", "c"], ["e", "f"]]
    origins = {f"./{record['label']['path']}": record for record in read_manifest()[1]}
    assert (len(read_output_json(name)["training"]), len(read_output_json(name)["augmented"])) == (8, 16)
    assert not any(item["augmented"] for item in read_output_json(name)["training"])
    for item in read_output_json(name)["training"] + read_output_json(name)["augmented"]:
        record = origins[item["label"]]
        assert {folds[origin] for origin in record["origins"]} == {item["fold"]}
        assert (item["site"], item["augmented"]) == ("A", bool(record["steps"]))
    for index, fold in enumerate(read_splits()[:3]):
        datalist = read_output_json(name.replace(".json", f"_fold{index}.json"))
        for key, split in (("training", "train"), ("validation", "val")):
            assert sorted(origins[item["label"]]["id"] for item in datalist[key]) == fold[split]
    run_cli("verify", "out")
    run_cli("expand", "out", "next", "-n", 1)
    chained = json.loads(Path("next", name).read_text())
    assert chained["training"] == read_output_json(name)["training"] and len(chained["augmented"]) == 40
    run_cli("verify", "next")


def test_a_patient_in_two_monai_folds_is_moved_to_one(run_cli):
    write_monai_dataset({"patient1_a": 0, "patient1_b": 0, "patient1_c": 1, "patient2_a": 1})
    assert "patient1_c are moved to the fold" in run_cli("expand", "data", "out", "-n", 1).err
    assert [item["fold"] for item in read_output_json()["training"]] == [0, 0, 0, 1]
