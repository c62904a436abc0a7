"""Output files preserve values, data types and headers, as verified with independent libraries."""

import gzip
import os
import shutil
import struct
import zlib
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import png
import pytest
import SimpleITK as sitk
import tifffile
from helpers import (
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    read_samples,
    save_array,
    write_case_arrays,
    write_random_dataset,
    write_recipe,
)
from PIL import Image

from augctl.io.formats.deflate import FINAL_BLOCK, compress_block

FLIP = {"op": "flip", "axes": "x"}


def flip_twice(run_cli, name):
    """Return the paths of the image `name` after one flip and after two."""
    stem, _, extension = name.partition(".")
    run_cli("expand", "data", "once", "-n", 1, "-r", write_recipe(FLIP), "--no-originals")
    run_cli("expand", "once", "twice", "-n", 1, "-r", write_recipe(FLIP), "--no-originals")
    return Path(f"once/images/{stem}_aug001.{extension}"), Path(
        f"twice/images/{stem}_aug001_aug001.{extension}"
    )


def reset_directories():
    for directory in ("data", "once", "twice"):
        shutil.rmtree(directory, ignore_errors=True)
    Path("data/images").mkdir(parents=True)


def read_png(path):
    width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
    pixels = np.array([list(row) for row in rows]).reshape(height, width, -1)
    return pixels, {key: value for key, value in info.items() if key != "interlace"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pngsuite_files_round_trip(run_cli, real_data):
    files = sorted((real_data / "formats/pngsuite").rglob("*.png"))
    assert len(files) > 100
    for path in files:
        reset_directories()
        pixels, info = read_png(path)
        shutil.copy(path, "data/images/a.png")
        save_array("data/labels/a.png", np.zeros(pixels.shape[:2], np.uint8))
        if pixels.shape[1] == 1:  # A flip does not change an image that is one pixel wide.
            run_cli("expand", "data", "once", "-n", 1, "-r", write_recipe(FLIP), status=1)
            continue
        once, twice = flip_twice(run_cli, "a.png")
        assert np.array_equal(read_png(once)[0], pixels[:, ::-1]), path.name
        assert np.array_equal(read_png(twice)[0], pixels) and read_png(twice)[1] == info, path.name
        assert np.array_equal(
            imagecodecs.png_decode(twice.read_bytes()), imagecodecs.png_decode(path.read_bytes())
        )


def read_raw_nifti(path):
    """Return the header exactly as stored, its extensions, and the unscaled voxels."""
    image = nibabel.load(path, mmap=False)
    with nibabel.openers.ImageOpener(path) as file:
        header = type(image.header).from_fileobj(file, check=False)
    return (
        header.binaryblock,
        [item.content for item in getattr(header, "extensions", ())],
        image.dataobj.get_unscaled(),
    )


@pytest.mark.filterwarnings("ignore")
def test_public_nifti_files_round_trip(run_cli, real_data):
    preserved_count = rejected_count = 0
    for path in sorted((real_data / "formats/nifti").rglob("*")):
        extension = next(filter(path.name.endswith, (".nii.gz", ".nii", ".hdr.gz", ".hdr")), None)
        if not extension:
            continue
        reset_directories()
        for part in {extension, extension.replace("hdr", "img")}:
            shutil.copy(path.with_name(path.name.replace(extension, part)), f"data/images/a{part}")
        image = nibabel.load(path)
        is_cifti = isinstance(image, nibabel.Cifti2Image)
        label = nibabel.Nifti1Image(np.zeros(image.shape[:3], np.uint8), None)
        Path("data/labels").mkdir()
        label.to_filename("data/labels/a.nii")
        if (
            is_cifti
            or image.get_data_dtype().kind == "c"
            or sum(length > 1 for length in image.shape[3:]) > 1
        ):
            [line] = run_cli("expand", "data", "once", "-r", write_recipe(FLIP), status=1).err.splitlines()
            assert "not a 2D or 3D image" in line
            rejected_count += 1
            continue
        once, twice = flip_twice(run_cli, f"a{extension}")
        header, extensions, voxels = read_raw_nifti(path)
        assert read_raw_nifti(once)[2].tobytes() == voxels[::-1].tobytes(), path
        assert read_raw_nifti(twice)[:2] == (header, extensions), path
        assert read_raw_nifti(twice)[2].tobytes() == voxels.tobytes(), path
        try:
            before = sitk.ReadImage(path)
        except RuntimeError:  # SimpleITK rejects some files that nibabel reads.
            continue
        after = sitk.ReadImage(twice)
        assert sitk.Hash(before) == sitk.Hash(after) and before.GetDirection() == after.GetDirection()
        preserved_count += 1
    assert preserved_count > 20 and rejected_count > 2


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_sheared_big_endian_nifti_header_is_preserved(run_cli, image_class):
    sheared = np.array([[1, 0.3, 0, 4], [0, -2, 0, 5], [0, 0, 1.5, 6], [0, 0, 0, 1]])
    write_case_arrays(*make_random_case(), affine=sheared)
    image = image_class(
        make_random_case()[0].astype(">i2")[..., None],
        sheared,
        image_class.header_class(endianness=">"),
        dtype=">i2",
    )
    image.set_qform(np.diag([1, 2, 1.5, 1]), code=3)
    image.header.set_slope_inter(0.5, -7)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(6, b"a comment"))
    image.to_filename("data/images/a.nii.gz")
    before, after = (
        read_raw_nifti(Path("data/images/a.nii.gz")),
        read_raw_nifti(flip_twice(run_cli, "a.nii.gz")[1]),
    )
    assert before[:2] == after[:2] and np.array_equal(before[2], after[2])


@pytest.mark.parametrize("extension", [".nrrd", ".nhdr", ".mha", ".mhd"])
@pytest.mark.parametrize("shape", [(6, 7, 9), (7, 9), (2, 6, 7, 9)])
def test_itk_formats_preserve_geometry_and_metadata(run_cli, extension, shape):
    def write_image(array, path):
        image = sitk.GetImageFromArray(array, isVector=False)
        image.SetSpacing((0.5, 0.75, 1.25, 1)[: array.ndim])
        image.SetOrigin((3, -4, 5, 0)[: array.ndim])
        rotation = np.eye(array.ndim)
        rotation[:2, :2] = [[0.6, -0.8], [0.8, 0.6]]
        image.SetDirection(rotation.ravel().tolist())
        image.SetMetaData("Scanner", "mine")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(image, path, True)
        return sitk.ReadImage(path)

    voxels = np.random.default_rng(0).integers(-99, 99, shape, np.int16)
    before = write_image(voxels, f"data/images/a{extension}")
    write_image((voxels > 0).astype(np.uint8)[(0,) * (len(shape) - 3)], f"data/labels/a{extension}")
    once = sitk.ReadImage(flip_twice(run_cli, f"a{extension}")[0])
    assert (
        np.array_equal(sitk.GetArrayFromImage(once), voxels[..., ::-1])
        and once.GetPixelID() == before.GetPixelID()
    )
    for getter in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(once, getter)(), getattr(before, getter)(), atol=1e-12)
    assert once.GetMetaData("Scanner") == "mine"
    run_cli("expand", "data", "out", "-n", 1)
    run_cli("verify", "out")
    run_cli("replay", "out", "data", "again")
    assert read_file_contents("out") == read_file_contents("again")


TIFF_VARIANTS = {
    "plain": ((7, 9), "uint16", {"compression": "lzw"}),
    "float": ((7, 9), "float32", {}),
    "bilevel": ((7, 9), "bool", {}),
    "rgb": ((7, 9, 3), "uint8", {"photometric": "rgb"}),
    "planar": ((3, 7, 9), "uint16", {"photometric": "rgb", "planarconfig": "separate"}),
    "palette": ((7, 9), "uint8", {"colormap": np.arange(768, dtype=np.uint16).reshape(3, 256) * 80}),
    "stack": ((5, 7, 9), "int16", {"photometric": "minisblack"}),
    "imagej": (
        (5, 2, 7, 9),
        "uint8",
        {"imagej": True, "resolution": (4, 4), "metadata": {"axes": "ZCYX", "unit": "um", "spacing": 2.0}},
    ),
    "ome": (
        (2, 5, 7, 9),
        "uint16",
        {
            "ome": True,
            "metadata": {"axes": "CZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3.0},
        },
    ),
}


@pytest.mark.parametrize("name", TIFF_VARIANTS)
def test_tiff_variants_preserve_dtype_and_tags(run_cli, name):
    shape, dtype, options = TIFF_VARIANTS[name]
    voxels = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 200, shape).astype(dtype)
    reset_directories()
    tifffile.imwrite("data/images/a.tif", voxels, **options)
    Path("data/labels").mkdir()
    tifffile.imwrite("data/labels/a.tif", np.zeros((5, 7, 9) if 5 in shape else (7, 9), np.uint8))
    once, _ = flip_twice(run_cli, "a.tif")
    with tifffile.TiffFile(once) as new, tifffile.TiffFile("data/images/a.tif") as old:
        assert new.asarray().dtype == dtype and np.array_equal(new.asarray(), np.flip(voxels, shape.index(9)))
        assert (new.pages[0].photometric, new.pages[0].resolution) == (
            old.pages[0].photometric,
            old.pages[0].resolution,
        )
        assert (
            np.array_equal(new.pages[0].colormap, old.pages[0].colormap)
            and new.imagej_metadata == old.imagej_metadata
        )
        assert name != "ome" or 'PhysicalSizeZ="3.0"' in new.ome_metadata
    run_cli("replay", "once", "data", "again")
    assert read_file_contents("once") == read_file_contents("again")


@pytest.mark.parametrize("extension", [".jpg", ".JPEG", ".bmp", ".gif"])
def test_read_only_formats_are_written_as_png(run_cli, extension):
    for seed, split in enumerate(("train", "val")):
        image, label = make_random_case(seed, (40, 30))
        save_array(f"data/{split}/images/a{split}{extension}", image)
        save_array(f"data/{split}/masks/a{split}.png", label)
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    assert {path.suffix for path in Path("out").glob("*/*/*")} == {".png"}
    with (
        Image.open(f"data/train/images/atrain{extension}") as old,
        Image.open("out/train/images/atrain_aug001.png") as new,
    ):
        assert np.array_equal(np.asarray(new.convert("RGB")), np.asarray(old.convert("RGB"))[:, ::-1])


def make_masks():
    classes = np.kron(np.random.default_rng(0).integers(0, 3, (5, 5)), np.ones((8, 8), int))
    indexed = Image.fromarray(classes.astype(np.uint8))
    indexed.putpalette([0, 0, 0, 255, 0, 0, 9, 9, 200])
    arrays = {
        "1-bit": classes > 0,
        "0/255": ((classes > 0) * 255).astype(np.uint8),
        "16-bit": (classes * 30000).astype(np.uint16),
        "grey as RGB": np.dstack([classes] * 3).astype(np.uint8),
        "grey as RGBA": np.dstack([classes * 99] * 3 + [classes * 0 + 255]).astype(np.uint8),
        "colours": np.array([[0, 0, 0], [255, 0, 0], [0, 128, 255]], np.uint8)[classes],
        "in alpha": np.dstack([classes * 0 + 255] * 3 + [(classes > 0) * 255]).astype(np.uint8),
    }
    return {"palette": indexed} | {name: Image.fromarray(array) for name, array in arrays.items()}


@pytest.mark.parametrize("name", make_masks())
def test_png_masks_preserve_mode_palette_and_values(run_cli, name):
    mask = make_masks()[name]
    write_case_arrays(make_random_case(0, (40, 40))[0], None, ".png")
    mask.save("data/labels/a.png")
    run_cli("expand", "data", "out", "-n", 1)
    assert np.array_equal(
        load_array(str(flip_twice(run_cli, "a.png")[0]).replace("images", "labels")),
        np.asarray(mask)[:, ::-1],
    )
    with Image.open("out/labels/a_aug001.png") as new:
        assert (new.mode, new.getpalette()) == (mask.mode, mask.getpalette())
        old_values, new_values = ({*map(tuple, np.reshape(m, (1600, -1)).tolist())} for m in (mask, new))
        assert new_values == old_values


def test_jpeg_masks_are_binarized(run_cli):
    rows, columns = np.indices((40, 40))
    disc = np.hypot(rows - 20, columns - 18) < 11
    write_case_arrays(make_random_case(0, (40, 40))[0], (disc * 255).astype(np.uint8), ".jpg")
    assert "thresholded" in run_cli("expand", "data", "out", "-n", 1).err
    assert np.array_equal(load_array("out/labels/a.png"), disc * 255) and set(
        np.unique(read_samples()[0][2])
    ) == {
        0,
        255,
    }
    assert "labels/a.jpg" in read_manifest()[0]["repairs"]


def test_scaled_labels_are_written_as_unscaled_integers(run_cli):
    image, label = make_random_case()
    label[0] = 2
    write_case_arrays(image)
    scaled = nibabel.Nifti1Image(np.array([0, 83, 170], np.uint8)[label], np.eye(4))
    scaled.header.set_slope_inter(2.024 / 170, 0)
    scaled.to_filename("data/labels/a.nii.gz")
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    for name, expected in (("a", label), ("a_aug001", label[::-1])):
        written = nibabel.load(f"out/labels/{name}.nii.gz")
        assert written.dataobj.slope == 1 and np.array_equal(written.dataobj, expected)


@pytest.mark.parametrize(
    "values",
    [make_random_case()[0] / 255, make_random_case()[0].astype(np.int16)],
    ids=["probabilities", "swapped"],
)
def test_continuous_labels_are_rejected(run_cli, values):
    stderr = run_cli("expand", write_case_arrays(make_random_case()[0], values), "out", status=1).err
    assert "labels/a.nii.gz" in stderr and "continuous values" in stderr and not Path("out").exists()


def test_label_grid_is_accepted_reordered_or_rejected(run_cli):
    image, label = make_random_case()
    write_case_arrays(image, label)
    save_array("data/labels/a.nii.gz", label, affine=np.eye(4) + np.eye(4, k=1) * 1e-7)
    run_cli("expand", "data", "close", "-n", 1, "-r", write_recipe(FLIP))
    nibabel.Nifti1Image(label, np.eye(4)).as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(
        "data/labels/a.nii.gz"
    )
    assert "reordered" in run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP)).err
    assert np.array_equal(read_samples()[0][2], label[::-1]) and np.array_equal(
        load_array("out/labels/a.nii.gz"), label
    )
    assert np.array_equal(nibabel.load("out/labels/a_aug001.nii.gz").affine, np.eye(4))
    save_array("data/labels/a.nii.gz", label, spacing=(1, 1, 2))
    stderr = run_cli("expand", "data", "other", status=1).err
    assert "1 x 1 x 2 mm" in stderr and "1 x 1 x 1 mm" in stderr


def set_nifti_shape(data, size):
    uncompressed = bytearray(gzip.decompress(data))
    struct.pack_into("<3h", uncompressed, 42, *size)
    return gzip.compress(uncompressed)


def set_huge_png_size(data):
    header = b"IHDR" + struct.pack(">II", 40000, 40000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


CORRUPTIONS = {
    "empty": (".nii.gz", lambda data: b"", "empty"),
    "truncated": (".nii.gz", lambda data: data[: len(data) // 2], "not a readable NIfTI"),
    "truncated uncompressed": (".nii", lambda data: data[:-9], "more than the file holds"),
    "checksum": (".nii.gz", lambda data: data[:-8] + b"\0\0\0\0" + data[-4:], "CRC"),
    "not gzip": (".nii.gz", gzip.decompress, "indicates gzip"),
    "HTML content": (".png", lambda data: b"<html>404</html>" * 9, "indicates PNG"),
    "truncated PNG": (".png", lambda data: data[:-30], "is truncated"),
    "flipped bit": (".png", lambda data: data[:60] + bytes([data[60] ^ 1]) + data[61:], "checksum"),
    "size exceeds the file": (
        ".nii.gz",
        lambda data: set_nifti_shape(data, (1000, 1000, 1000)),
        "more than the file holds",
    ),
    "over the limit": (
        ".nii.gz",
        lambda data: set_nifti_shape(data, (30000, 30000, 30000)),
        "over the limit",
    ),
    "PNG size exceeds the file": (".png", set_huge_png_size, "more than the file holds"),
    "truncated TIFF": (".tif", lambda data: data[:150], "c1.tif"),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corrupt_file_fails_only_its_case(run_cli, name):
    extension, corrupt_data, expected_message = CORRUPTIONS[name]
    path = write_random_dataset(3, extension) / f"images/c1{extension}"
    intact_data = path.read_bytes()
    path.write_bytes(corrupt_data(intact_data))
    [line] = [
        line for line in run_cli("expand", "data", "out", "-n", 1, status=1).err.splitlines() if "c1" in line
    ]
    assert expected_message in line and not Path("out/manifest.jsonl").exists()
    assert sorted(p.name.partition(".")[0] for p in Path("out/labels").iterdir()) == [
        "c0",
        "c0_aug001",
        "c2",
        "c2_aug001",
    ]
    path.write_bytes(intact_data)
    run_cli("expand", "data", "out", "-n", 1)
    run_cli("expand", "data", "fresh", "-n", 1)
    assert read_file_contents("out") == read_file_contents("fresh")


def test_oversized_file_is_rejected_before_hashing(run_cli):
    path = write_random_dataset(1, ".nii") / "images/c0.nii"
    path.write_bytes(gzip.decompress(set_nifti_shape(gzip.compress(path.read_bytes()), (6000, 6000, 6000))))
    os.truncate(path, 2**40)  # The file is sparse, and hashing it would take about 15 minutes.
    assert "over the limit" in run_cli("expand", "data", "out", status=1).err
    path.unlink()


def test_deflate_is_valid_and_deterministic():
    rng = np.random.default_rng(0)
    for size in [0, 1, 8, 9, 100, 70000]:
        data = rng.integers(0, 4, size, np.uint8).tobytes()
        assert zlib.decompress(compress_block(data) + compress_block(data, 9) + FINAL_BLOCK, -15) == data * 2
    # The byte arrays stay allocated, so that each compressor has another memory address.
    results = [(compress_block(data[:999]), bytearray(int(size))) for size in rng.integers(1, 5000, 3000)]
    assert len({block for block, _ in results}) == 1
