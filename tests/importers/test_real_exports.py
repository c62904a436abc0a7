"""Convert real exports, and compare them with the results of other tools."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from exports import (
    find_file,
    join_notices,
    load_lps_affine,
    load_voxels,
    read_structures,
    read_table,
    run_convert,
)
from helpers import read_file_contents, read_manifest, save_array
from scipy import ndimage


@pytest.fixture
def imports(real_data):
    return real_data / "imports"


@pytest.fixture
def expected_sets(imports):
    return json.loads((imports / "expected.json").read_text())["sets"]


def copy_with_images(source, sizes):
    """Copy an export that has no images to src/, and add a smooth one for each name and size."""
    shutil.copytree(source, "src", copy_function=shutil.copyfile)
    Path("src").chmod(0o755)
    for seed, (name, (width, height)) in enumerate(sizes.items()):
        rng = np.random.default_rng(seed)
        save_array(f"src/{name}", np.add.outer(*(rng.integers(0, 120, n, np.uint8) for n in (height, width))))


def assert_matches_pixels(mask, expected):
    assert mask.sum() == expected["pixels"]
    np.testing.assert_allclose(
        [axis.mean() for axis in np.nonzero(mask)[::-1]], expected["centroid_xy"], atol=0.011
    )


def assert_matches_series(record, expected):
    path = find_file("data/images", record["case"])
    voxels, affine = load_voxels(path), load_lps_affine(path)
    assert list(voxels.shape[::-1]) == expected["image"]["shape_xyz"]
    np.testing.assert_allclose(affine[:3], expected["image"]["affine_lps"], atol=1e-3)
    statistics = [voxels.min(), voxels.max(), voxels.mean(dtype=float)]
    np.testing.assert_allclose(
        statistics, [*expected["image"]["range"], expected["image"]["mean"]], atol=1e-3
    )
    structures = read_structures(record["case"])
    for name, structure in expected["structures"].items():
        assert structures[name].sum() == structure["voxels"]
        centroid = nibabel.affines.apply_affine(affine, np.argwhere(structures[name]).mean(axis=0)[::-1])
        np.testing.assert_allclose(centroid, structure["centroid_lps_mm"], atol=0.011)
        assert voxels[structures[name]].mean() == pytest.approx(structure["mean_image_value"], abs=2e-3)


@pytest.mark.parametrize("name", ["rtstruct-lung", "rtstruct-oblique", "seg-liver", "seg-tiny"])
def test_series_and_structures(imports, expected_sets, run_cli, name):
    conversion = run_convert(imports / name / "input")
    [record] = conversion.records
    for expected in expected_sets[name].values():
        if "structures" in expected:
            assert_matches_series(record, expected)
            for structure_name, structure in expected["structures"].items():
                if count := structure.get("contours_outside_series"):
                    assert f"{count} of {structure_name}" in join_notices(conversion)
    assert Path("data/labels", record["case"]).is_dir() == (name != "seg-tiny")
    run_cli("expand", "data", "out", "-n", 1)


def test_sarcoma_series_of_two_patients(imports, expected_sets, run_cli):
    source = imports / "rtstruct-sarcoma/input"
    conversion = run_convert(source)
    assert [record["patient"] for record in conversion.records] == [1, 1, 1, 2, 2]
    for record in conversion.records:
        assert_matches_series(
            record, expected_sets["rtstruct-sarcoma"][record["source"].removesuffix("/image")]
        )
    assert "`classes=['GTV=GTV*']`" in join_notices(conversion)
    assert not any(
        "STS" in path or b"STS_0" in content for path, content in read_file_contents("data").items()
    )

    run_cli("convert", source, "both", "--channels", "ct,pet", "--class", "tumour=GTV*")
    tumour = read_structures(data="both")["tumour"]
    assert tumour.sum() == 17090
    assert load_voxels("both/images/case001_pet.nii.gz")[tumour].mean() == pytest.approx(7.37, rel=0.07)
    run_cli("expand", "both", "out", "-n", 1, "-r", "rigid")


def test_enhanced_ct_takes_the_seg_of_its_frame_of_reference(imports, expected_sets):
    [record] = run_convert(imports / "seg-tiny/input", exclude="image/IMG*").records
    assert_matches_series(record, expected_sets["seg-tiny"]["seg/label.seg"])


def test_transfer_syntaxes(imports, expected_sets):
    records = run_convert(imports / "dicom-codecs/input").records
    assert {record["source"] for record in records} == expected_sets["dicom-codecs"].keys()
    for record in records:
        voxels, expected = (
            load_voxels(find_file("data/images", record["case"])),
            expected_sets["dicom-codecs"][record["source"]],
        )
        assert (list(voxels.shape[::-1]), voxels.sum()) == (expected["shape_xyz"], expected["sum"])


def test_tilted_phantom_keeps_its_position(imports, expected_sets):
    run_convert(imports / "ct-tilt/input")
    voxels, affine = load_voxels(path := find_file("data/images")), load_lps_affine(path)
    np.testing.assert_allclose(
        affine[:3, :3].T @ affine[:3, :3], np.diag([0.4824, 0.4824, 2.3708]) ** 2, atol=1e-3
    )
    source_affine = np.vstack([expected_sets["ct-tilt"]["series"]["affine_lps"], (0, 0, 0, 1)])
    for z, name in enumerate(["I90", "I100", "I110"]):
        source = pydicom.dcmread(imports / "ct-tilt/input" / name).pixel_array
        expected = source_affine @ (*ndimage.center_of_mass(source)[::-1], z, 1)
        actual = affine @ (*ndimage.center_of_mass(voxels[z] + 1024.0)[::-1], z, 1)
        np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("name", ["coco-brain", "yolo-brain", "cvat", "via-kidney"])
def test_polygons(imports, expected_sets, run_cli, name):
    source, expected_images = imports / name / "input", expected_sets[name]
    if name == "via-kidney":
        copy_with_images(source, {path: expected["size_xy"] for path, expected in expected_images.items()})
        source = "src"
    conversion = run_convert(source)
    records = {record["source"].removeprefix("images/"): record for record in conversion.records}
    assert records.keys() == {path for path, expected in expected_images.items() if expected["classes"]}
    assert len(conversion.omitted) == len(expected_images) - len(records)
    for path, record in records.items():
        structures = read_structures(record["case"])
        assert structures.keys() == {name.strip("-") for name in expected_images[path]["classes"]}
        for class_name, expected in expected_images[path]["classes"].items():
            assert_matches_pixels(structures[class_name.strip("-")], expected)
        assert record["split"] == {"tes": "test", "val": "val"}.get(path[:3].lower(), "train")
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid")
    assert sum(not record["steps"] for record in read_manifest()[1]) == len(records)


def test_labelme_shapes(imports, expected_sets):
    conversion = run_convert(imports / "labelme/input")
    structures, expected = read_structures(), list(expected_sets["labelme"].values())
    for name, index in (("circle", 1), ("polygon", 3), ("octagon", 7)):
        assert_matches_pixels(structures.pop(name), expected[index])
    assert [mask.sum() for mask in structures.values()] == [expected[0]["pixels"] + expected[2]["pixels"]]
    assert "2 lines, 1 point" in join_notices(conversion)


def test_label_studio_polygon(imports, expected_sets):
    copy_with_images(imports / "label-studio/input", {"000000000025.jpg": (640, 426)})
    run_convert()
    assert_matches_pixels(
        read_structures()["Airplane"], expected_sets["label-studio"]["/image2"]["classes"]["Airplane"]
    )


def test_qupath_polygons(imports, expected_sets):
    copy_with_images(imports / "qupath/input", {"qupath05.png": (9900, 6600)})
    [record] = run_convert().records
    first, *others = expected_sets["qupath"].values()
    assert record["structures"] == {"UT": first["pixels"], "I": sum(other["pixels"] for other in others)}
    assert_matches_pixels(load_voxels("data/labels/qupath05.png") == 2, first)


def test_imagej_selections(imports, expected_sets):
    selections = {
        name.removesuffix(".roi"): expected for name, expected in expected_sets["imagej-roi"].items()
    }
    copy_with_images(imports / "imagej-roi/input", {f"{name}.tif": (256, 200) for name in selections})
    run_convert()
    assert {row["case"] for row in read_table()} == {
        name for name in selections if selections[name]["pixels"]
    }
    for row in read_table():
        [mask] = read_structures(row["case"]).values()
        assert_matches_pixels(mask, selections[row["case"]]["within_x_y_at_least_0"])


def test_arrays(imports, expected_sets, run_cli):
    records, expected = run_convert(imports / "arrays/input").records, expected_sets["arrays"]["STS_002"]
    assert len(records) == 3
    for record in records:
        mask = read_structures(record["case"])["1"]
        assert (list(mask.shape), mask.sum()) == (expected["shape_zyx"], expected["voxels"])
        np.testing.assert_allclose(np.argwhere(mask).mean(axis=0), expected["centroid_index_zyx"], atol=0.011)
        image = load_voxels(find_file("data/images", record["case"]))
        np.testing.assert_array_equal(image, np.load(imports / "arrays/input/npy/STS_002_image.npy"))
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid")


def test_other_commands_print_the_convert_command(imports, run_cli):
    for index, source in enumerate(sorted(imports.glob("*/input"))):
        arguments = [["inspect", source], ["expand", source, "out"], ["carvemix", source, "out"]][index % 3]
        [line] = run_cli(*arguments, status=1).err.splitlines()
        assert f"run: augctl convert {source} " in line
