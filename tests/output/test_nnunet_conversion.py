"""Regions and further bands in a conversion to nnU-Net's layout. These tests do not need nnU-Net."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import load_array, make_random_case, save_array, write_text_file
from PIL import Image
from remedies import get_stop, list_runnable_remedies, to_arguments

import augctl

CONVERSION = {"layout": "nnunet", "copies": 0, "jobs": 1}


def convert_structures(row_ranges, **keywords):
    """Convert cases that have a mask for each range of rows. Return the masks and OUT's dataset.json."""
    masks = {name: np.zeros((14, 12, 10), np.uint8) for name in row_ranges}
    for name, (start, stop) in row_ranges.items():
        masks[name][start:stop, 3:9, 2:8] = 1
        for index in range(2):
            save_array(f"data/images/c{index}.nii.gz", make_random_case(index)[0])
            save_array(f"data/{name}/c{index}.nii.gz", masks[name])
    patterns = ", ".join(f'{name} = "{name}/{{case}}.nii.gz"' for name in masks)
    write_text_file("data/augctl.toml", f"labels = {{ {patterns} }}")
    augctl.expand("data", "out", **CONVERSION | keywords)
    return masks, json.loads(Path("out/dataset.json").read_text())


@pytest.mark.parametrize(
    ("row_ranges", "expected"),
    [
        ({"gland": (2, 12), "pz": (2, 6), "tz": (6, 12)}, {"gland": [1, 2], "pz": 1, "tz": 2}),
        ({"kidney": (2, 12), "tumour": (4, 7)}, {"kidney": [1, 2], "tumour": 2}),
        ({"core": (5, 6), "mass": (4, 8), "organ": (2, 12)}, {"organ": [1, 2, 3], "mass": [1, 2], "core": 1}),
    ],
)
def test_a_structure_that_contains_others_is_a_region(row_ranges, expected):
    masks, metadata = convert_structures(row_ranges)
    assert list(metadata["labels"].items()) == [("background", 0), *expected.items()]
    label = load_array("out/labelsTr/c0.nii.gz")
    painted = np.zeros_like(label)
    for (name, class_ids), value in zip(expected.items(), metadata["regions_class_order"], strict=True):
        assert np.array_equal(np.isin(label, class_ids), masks[name])
        painted[masks[name] > 0] = value  # as nnU-Net converts a perfect prediction
    assert np.array_equal(painted, label)
    augctl.expand("out", "again", **CONVERSION)
    assert json.loads(Path("again/dataset.json").read_text()) == metadata


def test_structures_that_partly_overlap_stay_classes():
    _, metadata = convert_structures({"liver": (2, 9), "vein": (7, 12)})
    assert metadata["labels"] == {"background": 0, "liver": 1, "vein": 2}
    assert "regions_class_order" not in metadata


def write_four_bands(extension, varying_count):
    """Write three cases, whose fourth band varies in the last `varying_count`. Return the last image."""
    for index in range(3):
        image = np.random.default_rng(index).integers(0, 256, (14, 12, 4), np.uint8)
        if index < 3 - varying_count:
            image[..., 3] = 255
        save_array(f"data/images/c{index}.{extension}", image)
        save_array(f"data/labels/c{index}.png", make_random_case(index, (14, 12))[1])
    return image


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_a_fourth_band_that_varies_is_kept_or_dropped_by_choice(run_cli, extension):
    image = write_four_bands(extension, 3)
    remedies = list_runnable_remedies(get_stop(augctl.expand, "data", **CONVERSION))
    for band_count, remedy in zip((4, 3), remedies, strict=True):
        out = Path(f"out{band_count}")
        run_cli("expand", "data", out, "--layout", "nnunet", "-n", 0, *to_arguments(remedy))
        written = np.dstack([load_array(path) for path in sorted(out.glob("imagesTr/c2_*"))])
        assert np.array_equal(written, image[..., :band_count])
        assert len(json.loads((out / "dataset.json").read_text())["channel_names"]) == band_count
        run_cli("replay", out, "data", f"replayed{band_count}")


def test_transparency_in_one_case_is_dropped_with_a_warning():
    write_four_bands("png", 1)
    with pytest.warns(augctl.DataWarning, match=r"alpha band varies in 1 case \(c2\)"):
        augctl.expand("data", "out", **CONVERSION)


def test_unequal_band_counts_offer_each_count(run_cli):
    for index, shape in enumerate([(14, 12), (14, 12), (14, 12, 3)]):
        Path("data/images").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            f"data/images/c{index}.tif", np.random.default_rng(index).integers(0, 999, shape, "u2")
        )
        save_array(f"data/labels/c{index}.png", make_random_case(index, (14, 12))[1])
    remedies = list_runnable_remedies(get_stop(augctl.expand, "data", **CONVERSION))
    for index, (remedy, file_count) in enumerate(zip(remedies, (2, 3), strict=True)):
        run_cli("expand", "data", f"out{index}", "--layout", "nnunet", "-n", 0, *to_arguments(remedy))
        assert len(list(Path(f"out{index}/imagesTr").iterdir())) == file_count


@pytest.mark.parametrize("stride", [1, 4])
def test_a_page_after_a_stack_is_rejected_unless_it_is_a_thumbnail(stride):
    pages = np.random.default_rng(0).integers(0, 256, (7, 14, 12), np.uint8)
    for directory in ("images", "labels"):
        Path("data", directory).mkdir(parents=True)
    with tifffile.TiffWriter("data/images/a.tif") as writer:
        writer.write(pages[:6])
        writer.write(pages[6, ::stride, ::stride])
    tifffile.imwrite("data/labels/a.tif", pages[:6] // 200)
    problems = augctl.inspect("data")["problems"]
    assert ["further pages" in problem for problem in problems] == [True] * (stride == 1)


def test_further_pages_are_rejected_under_any_extension():
    image, label = make_random_case(0, (14, 12))
    save_array("data/labels/a.png", label)
    path = save_array("data/images/a.jpg", image)
    Image.fromarray(image).save(path, "TIFF", save_all=True, append_images=[Image.fromarray(~image)])
    assert "further pages" in augctl.inspect("data")["problems"][0]
