"""The axes, orientation, additional images and sidecars that a file declares are respected."""

import hashlib
import json
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
from helpers import (
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    save_array,
    write_recipe,
    write_text_file,
)
from PIL import Image, ImageOps

import augctl
from augctl.io.formats import tiff

FLIP = {"op": "flip", "axes": "x"}
ROTATE = {"op": "rotate", "degrees": [20, 30]}


def write_tiff_case(image, label, image_options, label_options, extension=".tif"):
    for directory, array, options in (("images", image, image_options), ("labels", label, label_options)):
        Path("data", directory).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"data/{directory}/a{extension}", array, **options)


def make_tiff_options(flavour, axes, **metadata):
    return {flavour: True, "metadata": {"axes": axes, **metadata}}


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
@pytest.mark.parametrize(
    ("axes", "label_axes"),
    [("TYX", "TYX"), ("TYX", ""), ("TZYX", "TZYX"), ("TZYX", "ZYX"), ("TCYX", "TYX"), ("TZCYX", "TZYX")],
)
def test_time_axis_is_not_resampled(run_cli, flavour, axes, label_axes):
    """Each frame has a distinct constant value, so interpolation between frames would change it."""
    sizes = {"T": 24, "Z": 20, "C": 2, "Y": 24, "X": 22}
    image = (np.indices([sizes[axis] for axis in axes])[0] * 10 + 10).astype(np.uint8)
    label = np.zeros([sizes[axis] for axis in label_axes or "TYX"], np.uint8)
    label[..., 8:14, 6:12] = 1
    interval = {"finterval": 2.5} if flavour == "imagej" else {"TimeIncrement": 2.5}
    write_tiff_case(
        image,
        label,
        make_tiff_options(flavour, axes, **interval),
        make_tiff_options(flavour, label_axes) if label_axes else {},
    )
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(ROTATE, border="mirror"))
    with (
        tifffile.TiffFile("out/images/a_aug001.tif") as new,
        tifffile.TiffFile("out/labels/a_aug001.tif") as mask,
    ):
        assert (new.series[0].axes, mask.series[0].axes) == (axes, label_axes or "TYX")
        assert np.array_equal(new.asarray(), image) and "2.5" in new.pages[0].description
        assert not np.array_equal(mask.asarray(), label)
        assert label_axes == "ZYX" or not np.ptp(mask.asarray(), axis=0).any()


def test_disjoint_time_points_are_not_read_as_one_hot(run_cli):
    label = np.zeros((5, 24, 30), np.uint8)
    for frame in range(5):
        label[frame, 8:14, 5 * frame : 5 * frame + 4] = 1
    image = np.random.default_rng(0).integers(0, 99, label.shape, np.uint8)
    write_tiff_case(image, label, make_tiff_options("imagej", "TYX"), make_tiff_options("imagej", "TYX"))
    Path("data/augctl.toml").write_text("folds = false")  # All frames belong to one patient.
    run_cli("expand", "data", "out", "-n", 1, "--layout", "nnunet")
    assert np.array_equal(load_array("out/labelsTr/a_frame003.png"), label[3])


@pytest.mark.parametrize("unit", ["microns", "nanometer", "\\u00B5m", "Micrometers", "pixel", "furlong"])
def test_stack_preserves_its_anisotropy_in_any_unit(run_cli, unit):
    image, label = (array.astype(np.uint8) for array in make_random_case(0, (24, 24, 24)))
    options = make_tiff_options("imagej", "ZYX", unit=unit, spacing=5) | {"resolution": (2, 2)}
    write_tiff_case(image, label, options, {})
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(ROTATE))
    assert read_manifest()[1][1]["steps"][0]["degrees"][:2] == [0, 0]
    with tifffile.TiffFile("out/images/a_aug001.tif") as new:
        assert (new.imagej_metadata["unit"], new.pages[0].resolution) == (unit, (2, 2))
        assert new.imagej_metadata["spacing"] == pytest.approx(5)


def write_multi_image_tiffs():
    for directory, array in zip(("images", "labels"), make_random_case(0, (12, 16, 14)), strict=True):
        Path("data", directory).mkdir(parents=True)
        with tifffile.TiffWriter(f"data/{directory}/a.ome.tif") as file:
            for plane in array:
                file.write(plane)


def write_animated_png():
    image, label = make_random_case(0, (16, 14))
    save_array("data/labels/a.png", label)
    frames = [Image.fromarray(image + step) for step in (0, 1)]
    frames[0].save(save_array("data/images/a.png", image), save_all=True, append_images=frames[1:])


@pytest.mark.parametrize(
    ("write_files", "expected_message"),
    [(write_multi_image_tiffs, "12 separate images"), (write_animated_png, "an animation")],
)
def test_multi_image_file_is_rejected(run_cli, write_files, expected_message):
    write_files()
    assert expected_message in run_cli("expand", "data", "out", status=1).err


def save_with_orientation(path, array, orientation):
    tags = Image.Exif()
    tags[274] = orientation
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, exif=tags)


def load_oriented(path):
    with Path(path).open("rb") as file:
        return np.asarray(ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize("extension", [".tif", ".png"])
@pytest.mark.parametrize("orientations", [(6, 1), (1, 8), (6, 6), (3, 3), (3, 1)])
def test_exif_orientation_keeps_image_and_label_aligned(run_cli, extension, orientations):
    label = make_random_case(1, (30, 20))[1]
    for directory, orientation in zip(("images", "labels"), orientations, strict=True):
        stored = np.rot90(label, {1: 0, 3: 2, 6: 1, 8: 3}[orientation])
        save_with_orientation(
            f"data/{directory}/a{extension}", stored * (200 if directory == "images" else 1), orientation
        )
    arguments = [
        "expand",
        "data",
        "out",
        "-n",
        2,
        "-r",
        write_recipe({"op": "shift"}, {"op": "transpose"}, border=0),
    ]
    if orientations == (3, 1):
        assert 'exif = "shown"' in run_cli(*arguments, status=1).err
        write_text_file("data/augctl.toml", 'exif = "shown"')
    run_cli(*arguments)
    assert np.array_equal(load_oriented(f"out/labels/a{extension}"), label)
    for name in ("a", "a_aug001", "a_aug002"):
        assert np.array_equal(
            load_oriented(f"out/images/{name}{extension}"),
            200 * load_oriented(f"out/labels/{name}{extension}"),
        )


@pytest.mark.parametrize("imagej", [False, True])
def test_tiff_over_32_bit_offsets_is_readable(run_cli, monkeypatch, imagej):
    monkeypatch.setattr(tiff, "MAX_CLASSIC_BYTES", 2000)
    image, label = make_random_case()
    write_tiff_case(
        image, label, {"compression": "zlib"} | (make_tiff_options("imagej", "ZYX") if imagej else {}), {}
    )
    run_cli("expand", "data", "out", "-n", 1, "-j", 1, "-r", write_recipe(FLIP))
    with tifffile.TiffFile("out/images/a_aug001.tif") as new:
        assert new.is_bigtiff != imagej and np.array_equal(new.asarray(), image[..., ::-1])


def write_nrrd_case(image, label, **fields):
    space = {"space": "left-posterior-superior", "space origin": [1, 2, 3]}
    for directory in ("images", "labels"):
        Path("data", directory).mkdir(parents=True)
    nrrd.write("data/labels/a.nrrd", label, space | {"space directions": np.eye(3)})
    nrrd.write("data/images/a.nrrd", image, space | fields)


@pytest.mark.parametrize("band_axis", range(4))
def test_4d_nrrd_preserves_axis_order(run_cli, band_axis):
    image, label = make_random_case()
    image, kinds = (
        np.stack([image, image + 5], band_axis),
        np.insert(["space"] * 3, band_axis, "list").tolist(),
    )
    write_nrrd_case(
        image, label, kinds=kinds, **{"space directions": np.insert(np.eye(3), band_axis, np.nan, 0)}
    )
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    voxels, fields = nrrd.read("out/images/a_aug001.nrrd")
    assert np.array_equal(voxels, np.flip(image, int(band_axis == 0))) and fields["kinds"] == kinds


def test_nrrd_gradients_follow_the_transform(run_cli):
    """The measurement frame's first axis is the grid's y, and its second is the grid's -x."""
    image, label = make_random_case()
    fields = {"space directions": np.insert(np.eye(3), 0, np.nan, 0), "DWMRI_gradient_0000": "0.6 0.8 0"}
    fields["measurement frame"] = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    write_nrrd_case(np.stack([image] * 2), label, kinds=["list", *["space"] * 3], **fields)
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    new = nrrd.read_header("out/images/a_aug001.nrrd")
    assert np.array_equal(new["measurement frame"], fields["measurement frame"])
    assert list(map(float, new["DWMRI_gradient_0000"].split())) == [0.6, -0.8, 0]


def test_slice_timing_is_cleared_after_rotation(run_cli):
    image, label = make_random_case()
    save_array("data/labels/a.nii", label)
    nifti_image = nibabel.Nifti1Image(image, np.eye(4))
    nifti_image.header.set_dim_info(0, 1, 2)
    nifti_image.header.set_slice_times(range(10))
    nifti_image.to_filename(save_array("data/images/a.nii", image))
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(ROTATE))
    header = nibabel.load("out/images/a_aug001.nii").header
    assert header.get_dim_info() == (None, None, None) and header["slice_code"] == header["slice_end"] == 0


def test_verify_decodes_detached_header_with_voxel_file(run_cli):
    for directory, array in zip(("images", "labels"), make_random_case(), strict=True):
        Path("data", directory).mkdir(parents=True)
        nibabel.Nifti1Pair(array, np.eye(4)).to_filename(f"data/{directory}/a.hdr")
    run_cli("expand", "data", "out", "-n", 1)
    path = Path("out/labels/a.hdr")
    old, new = path.read_bytes(), path.read_bytes()[:108] + np.float32(16).tobytes() + path.read_bytes()[112:]
    path.write_bytes(new)
    hashes = (hashlib.sha256(content).hexdigest() for content in (old, new))
    lines = Path("out/manifest.jsonl").read_text().splitlines(keepends=True)
    write_text_file("out/manifest.jsonl", lines[0] + lines[1].replace(*hashes) + lines[2])
    assert "unreadable: labels/a.hdr" in "".join(run_cli("verify", "out", status=1))


def test_sidecar_drops_only_invalidated_keys(run_cli):
    image, label = make_random_case(0, (30, 20))
    save_array("data/images/a.png", image)
    save_array("data/labels/a.png", label)
    write_text_file("data/images/a.json", {"site": "Graz", "image_width": 20, "bbox": [1, 2, 3, 4]})
    for out, step in (("flipped", FLIP), ("cropped", {"op": "crop"})):
        run_cli("expand", "data", out, "-n", 1, "-r", write_recipe(step))
        assert read_file_contents(out)["images/a.json"] == read_file_contents("data")["images/a.json"]
    assert json.loads(read_file_contents("flipped")["images/a_aug001.json"]) == {
        "site": "Graz",
        "image_width": 20,
    }
    assert json.loads(read_file_contents("cropped")["images/a_aug001.json"]) == {"site": "Graz"}


def assert_description_spacing_is_written(run_cli):
    description_path = write_text_file("description.toml", "spacing = [2, 3, 9]")
    run_cli("expand", "data", "out", "-n", 1, "--dataset", description_path)
    assert [case.spacing.tolist() for case in augctl.open("out").cases] == [[9, 3, 2]] * 2


def test_sidecar_spacing_is_validated_applied_and_overridden(run_cli):
    write_tiff_case(*make_random_case(), {}, {})
    Path("data/images/a.tif").rename("data/images/a_0000.tif")
    write_text_file("data/images/a.json", {"spacing": [5, 0, 1]})
    assert "images/a.json: expected spacing" in run_cli("expand", "data", "out", status=1).err
    write_text_file("data/images/a.json", {"spacing": [5, 1, 1]})
    assert augctl.open("data").cases[0].spacing.tolist() == [5, 1, 1]
    assert_description_spacing_is_written(run_cli)


def test_plain_tiff_stack_stores_description_spacing(run_cli):
    write_tiff_case(*make_random_case(), {}, {})
    assert_description_spacing_is_written(run_cli)
