"""Datasets in which only some cases have a spacing."""

import json
from pathlib import Path

import nibabel
import pytest
import tifffile
from helpers import make_random_case, save_array, write_recipe, write_text_file
from PIL import Image
from remedies import get_stop, list_runnable_remedies, to_arguments

import augctl

PIXEL_SIZE = {"PixelSize": [0.1, 0.1], "PixelSizeUnits": "um"}


def write_bids_microscopy(suffix="seg-axon-manual"):
    """Write three subjects, of which the last has no sidecar."""
    write_text_file("data/dataset_description.json", {"Name": "phantoms", "BIDSVersion": "1.7.0"})
    for index in (1, 2, 3):
        image, label = make_random_case(index, (14, 12))
        stem = f"sub-{index}/micr/sub-{index}_sample-a_SEM"
        save_array(f"data/{stem}.png", image)
        save_array(f"data/derivatives/labels/{stem}_{suffix}.png", label * 255)
        if index < 3:
            write_text_file(f"data/{stem}.json", PIXEL_SIZE)


def list_pixel_widths(data):
    report = augctl.inspect(data, jobs=1)
    assert report["problems"] == []
    return [case["spacing_mm"] and pytest.approx(case["spacing_mm"][0]) for case in report["cases"]]


@pytest.mark.parametrize("suffix", ["seg-axon-manual", "axon"])
def test_bids_microscopy_inherits_its_pixel_size(suffix):
    write_bids_microscopy(suffix)
    write_text_file("data/sub-3/micr/sub-3_SEM.json", PIXEL_SIZE)
    augctl.expand("data", "converted", copies=1, layout="nnunet", recipe="rigid")
    widths = [nibabel.load(path).header.get_zooms()[0] for path in Path("converted/imagesTr").iterdir()]
    assert widths == [pytest.approx(1e-4)] * 6
    augctl.expand("data", "out", copies=1, recipe="rigid")
    assert Path("out/sub-3/micr/sub-3_sample-a_acq-aug001_SEM.png").exists()
    patterns = {"images": "sub-*/micr/{case}_SEM.png", "labels": f"**/{{case}}_SEM_{suffix}.png"}
    assert [case["spacing_mm"] for case in augctl.inspect("data", **patterns)["cases"]] == [[1e-4, 1e-4]] * 3


@pytest.mark.parametrize("layout", ["same", "nnunet"])
def test_a_missing_sidecar_stops(run_cli, layout):
    write_bids_microscopy()
    remedies = list_runnable_remedies(get_stop(augctl.expand, "data", layout=layout))
    for index, (remedy, expected) in enumerate(zip(remedies, ([1e-4] * 6, [1e-4] * 4, [1] * 6), strict=True)):
        run_cli(
            "expand", "data", f"out{index}", "-n", 1, "-r", "rigid", "--layout", layout, *to_arguments(remedy)
        )
        assert list_pixel_widths(f"out{index}") == expected


def test_a_described_spacing_follows_a_resampled_sample():
    write_bids_microscopy()
    write_text_file("data/augctl.toml", 'case_spacing = { "sub-3" = [0.0002, 0.0002] }')
    augctl.expand("data", "out", copies=1, recipe=write_recipe({"op": "resample", "spacing": "0.00005mm"}))
    assert list_pixel_widths("out") == [1e-4, 5e-5, 1e-4, 5e-5, 2e-4, 5e-5]
    assert json.loads(Path("out/sub-3/micr/sub-3_sample-a_SEM.json").read_text())["PixelSizeUnits"] == "mm"


def test_the_default_spacing_of_nifti_is_missing_beside_micrometres(run_cli):
    for index, step in enumerate((0.002, 0.002, 1)):
        for directory, array in zip(("images", "labels"), make_random_case(index), strict=True):
            save_array(f"data/{directory}/c{index}.nii.gz", array, spacing=[step] * 3)
    remedy = get_stop(augctl.expand, "data").remedies[0]
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(remedy))
    assert [nibabel.load(path).header.get_zooms()[0] for path in Path("out").glob("*/*.nii.gz")] == [
        pytest.approx(0.002)
    ] * 12


def test_a_calibrated_2d_header_stops_only_a_run_that_compares_spacings():
    Path("data/images").mkdir(parents=True)
    for index in range(3):
        image, label = make_random_case(index, (14, 12))
        calibration = {"resolution": (2, 2), "metadata": {"unit": "um"}} if index else {}
        tifffile.imwrite(f"data/images/c{index}.tif", image, imagej=True, **calibration)
        save_array(f"data/labels/c{index}.png", label)
    with pytest.warns(augctl.DataWarning, match="no spacing is specified for 1 case"):
        augctl.expand("data", "out", copies=1, recipe="rigid")
    for function, keywords in ((augctl.expand, {"layout": "nnunet"}), (augctl.carvemix, {})):
        assert get_stop(function, "data", **keywords).remedies[0].entries == {
            "case_spacing": {"c0": [5e-4, 5e-4]}
        }


@pytest.mark.parametrize("extension", ["png", "jpg", "tif"])
def test_a_print_resolution_is_no_spacing(extension):
    Path("data/images").mkdir(parents=True)
    for index, options in enumerate(({}, {"dpi": (72, 72)}, {"dpi": (300, 300)})):
        image, label = make_random_case(index, (14, 12))
        Image.fromarray(image).save(f"data/images/c{index}.{extension}", **options)
        save_array(f"data/labels/c{index}.png", label)
    augctl.expand("data", "out", copies=0, layout="nnunet")
    assert list_pixel_widths("out") == [None] * 3
