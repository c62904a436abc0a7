"""Lengths in NRRD and MetaImage are converted to mm, and written back in each file's own unit."""

import json
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import make_random_case, read_manifest, write_recipe, write_text_file

SPACING, ORIGIN = np.array([380.0, 500.0, 700.0]), np.array([1000.0, -2000.0, 3000.0])  # In micrometres.
RESAMPLE = {"op": "resample", "spacing": ["0.19mm", "0.25mm", "0.35mm"]}


def make_fields(units, scale=1.0):
    fields = {"space": "left-posterior-superior", "space origin": ORIGIN * scale}
    return fields | {"space directions": np.diag(SPACING * scale)} | ({"space units": units} if units else {})


def write_nrrd_case(image_fields, label_fields):
    for directory, array, fields in zip(
        ("images", "labels"), make_random_case(), (image_fields, label_fields), strict=True
    ):
        Path("data", directory).mkdir(parents=True)
        nrrd.write(f"data/{directory}/a.nrrd", array, dict(fields))


MICRONS = make_fields(["microns"] * 3)
PER_AXIS = {"spacings": SPACING, "units": ["um"] * 3}
MIXED_UNITS = make_fields(["um", "um", "mm"], np.array([1, 1, 1e-3]))


@pytest.mark.parametrize(
    ("image_fields", "label_fields"),
    [
        pytest.param(MICRONS, MICRONS, id="space units"),
        pytest.param(MIXED_UNITS, MIXED_UNITS, id="a unit for each axis"),
        pytest.param(PER_AXIS, PER_AXIS, id="units"),
        pytest.param(MICRONS, make_fields(["mm"] * 3, 1e-3), id="label in mm"),
        pytest.param(MICRONS, make_fields(None), id="label without its unit"),
    ],
)
def test_nrrd_units(run_cli, image_fields, label_fields):
    write_nrrd_case(image_fields, label_fields)
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(RESAMPLE))
    for directory, fields in (("images", image_fields), ("labels", label_fields)):
        array, actual = nrrd.read(f"out/{directory}/a_aug001.nrrd")
        assert array.shape == (28, 24, 20)
        assert actual.get("space units", actual.get("units")) == fields.get(
            "space units", fields.get("units")
        )
        expected = fields["space directions"] if "space" in fields else np.diag(SPACING)
        assert np.allclose(actual["space directions"], expected / 2)
        assert np.allclose(actual["space origin"], fields.get("space origin", 0) - np.diag(expected) / 4)
    run_cli("expand", "out", "converted", "-n", 1, "-r", "rigid", "--layout", "nnunet")
    for path in ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"):
        assert np.allclose(nibabel.load(f"converted/{path}").header.get_zooms(), SPACING / 1000)


def test_description_spacing_is_written_in_file_units(run_cli):
    write_nrrd_case(MICRONS, MICRONS)
    write_text_file("data/augctl.toml", "spacing = [1, 2, 3]")
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe({"op": "flip"}))
    for path in ("out/images/a.nrrd", "out/labels/a_aug001.nrrd"):
        assert np.diag(nrrd.read_header(path)["space directions"]).tolist() == [1000, 2000, 3000]


def test_metaimage_distance_units(run_cli):
    for directory, array in zip(("images", "labels"), make_random_case(), strict=True):
        header = "NDims = 3\nDistanceUnits = um\nElementSpacing = 380 500 700\nDimSize = 14 12 10\n"
        path = write_text_file(f"data/{directory}/a.mha", "")
        header += "ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
        path.write_bytes(header.encode() + array.astype(np.uint8).tobytes("F"))
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(RESAMPLE))
    assert sitk.ReadImage("out/images/a_aug001.mha").GetSpacing() == (190, 250, 350)
    assert b"DistanceUnits = um" in Path("out/images/a_aug001.mha").read_bytes()


def test_manifest_without_length_units_reads_lengths_as_mm(run_cli):
    write_nrrd_case(MICRONS, MICRONS)
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", "--layout", "nnunet")
    header, records = read_manifest()
    del header["reading"]["length_units"]
    write_text_file("old.jsonl", "".join(json.dumps(line) + "\n" for line in (header, *records)))
    run_cli("replay", "old.jsonl", "data", "old")
    assert np.allclose(nibabel.load("old/imagesTr/a_0000.nii.gz").header.get_zooms(), SPACING)
