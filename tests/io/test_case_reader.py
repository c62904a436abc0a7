"""Header-only reads agree with full reads, and a file that was decoded early is not decoded again."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import make_random_case, save_array
from PIL import Image

from augctl.core.cache import Caches, CacheSpec
from augctl.core.errors import DataError
from augctl.core.options import DecodeOptions
from augctl.io import formats
from augctl.io.case_files import HashedFiles, LabelFiles
from augctl.io.case_reader import StoredCase, load_case, read_case, read_labels, release_decoded_files
from augctl.io.decode_cache import read_and_cache_image
from augctl.io.formats.base import is_placeholder

DATA_ROOT = Path()


@pytest.fixture
def decoded_names(monkeypatch):
    """The name of each file whose voxels are decoded, in order."""
    names, read_image = [], formats.read_image

    def record_read(path, *arguments):
        names.append(path.name)
        return read_image(path, *arguments)

    monkeypatch.setattr(formats, "read_image", record_read)
    return names


def hash_case(images, label, **fields):
    digests = {path: hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in (*images, label)}
    return HashedFiles(tuple(images), (LabelFiles("", (label,)),), sha256=digests, **fields)


def write_nifti_case():
    image, label = make_random_case()
    save_array("image.nii.gz", image)
    save_array("label.nii.gz", label.astype(np.float32))
    return hash_case(["image.nii.gz"], "label.nii.gz")


def assert_header_matches(path):
    def get_fields(header):
        """Return comparable field values. A nibabel header is compared by its bytes."""
        values = {field.name: getattr(header, field.name) for field in dataclasses.fields(header)}
        return {name: getattr(value, "binaryblock", repr(value)) for name, value in values.items()}

    assert get_fields(formats.read_header(path)) == get_fields(formats.read_image(path).header), path


def assert_labels_match(files) -> StoredCase:
    full, partial = read_case(DATA_ROOT, files), read_labels(DATA_ROOT, files, Caches())
    assert partial.case.grid == full.case.grid
    assert list(partial.case.labels) == list(full.case.labels)
    for name, label in full.case.labels.items():
        assert np.array_equal(partial.case.labels[name], label)
    for placeholder, image in zip(partial.case.images, full.case.images, strict=True):
        assert is_placeholder(placeholder.voxels)
        assert (placeholder.voxels.shape, placeholder.voxels.dtype) == (
            image.voxels.shape,
            image.voxels.dtype,
        )
    for path in files.images:
        del full.diagnostics.checksums[path]
    assert partial.diagnostics == full.diagnostics
    return partial


@pytest.mark.filterwarnings("ignore")
def test_headers_of_public_files(real_data):
    paths = [path for path in (real_data / "formats").rglob("*") if formats.split_extension(path.name)[1]]
    readable_count = 0
    for path in paths:
        try:
            formats.read_image(path)
        except DataError:
            continue
        assert_header_matches(path)
        readable_count += 1
    assert readable_count > 100


@pytest.mark.parametrize(
    ("extension", "mode"),
    [(".bmp", "P"), (".bmp", "1"), (".gif", "P"), (".gif", "L"), (".jpg", "CMYK"), (".pgm", "I;16")],
)
def test_headers_of_pillow_formats(extension, mode):
    image = Image.fromarray(make_random_case(0, (9, 7, 3))[0].astype(np.uint8))
    image = image.quantize(5) if mode == "P" else image.convert("L").convert(mode)
    image.save(f"a{extension}")
    assert_header_matches(Path(f"a{extension}"))


@pytest.mark.parametrize("extension", [".mha", ".nrrd"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_headers_of_itk_formats(extension, is_vector):
    image = sitk.GetImageFromArray(np.zeros((2, 5, 4, 3), np.int16), isVector=is_vector)
    direction = np.eye(image.GetDimension())
    direction[:2, :2] = [[0.6, -0.8], [0.8, 0.6]]
    image.SetDirection(direction.ravel().tolist())
    sitk.WriteImage(image, f"a{extension}")
    assert_header_matches(Path(f"a{extension}"))


def test_header_with_negative_spacing():
    text = "NDims = 3\nDimSize = 2 2 2\nElementSpacing = 1 -2 3\nElementType = MET_UCHAR\n"
    text += "TransformMatrix = 0.6 0.8 0 -0.8 0.6 0 0 0 1\nElementDataFile = LOCAL\n"
    Path("a.mha").write_bytes(text.encode() + bytes(8))
    assert formats.read_header(Path("a.mha")).grid == formats.read_image(Path("a.mha")).header.grid


def test_labels_with_a_channel_on_another_grid():
    write_nifti_case()
    save_array("coarse.nii.gz", make_random_case()[0][::2], spacing=(2, 1, 1))
    stored = assert_labels_match(hash_case(["coarse.nii.gz", "image.nii.gz"], "label.nii.gz", own_grids=True))
    assert "coarse.nii.gz" in stored.diagnostics.repairs


def test_labels_with_pages_as_channels():
    tifffile.imwrite("image.tif", np.ones((5, 7, 9), np.uint8), photometric="minisblack", metadata=None)
    save_array("label.png", make_random_case(0, (7, 9))[1])
    assert assert_labels_match(hash_case(["image.tif"], "label.png")).diagnostics.pages_are_channels


def test_labels_with_an_exif_rotation():
    image, label = make_random_case(0, (14, 12))
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(image).save("image.jpg", exif=exif)
    save_array("label.png", label.T.copy())
    assert assert_labels_match(hash_case(["image.jpg"], "label.png")).diagnostics.exif_mode == "shown"


def test_labels_of_one_frame():
    image, label = make_random_case()
    save_array("image.nii.gz", np.stack([image, image], -1))
    save_array("label.nii.gz", np.stack([label, 2 * label], -1))
    files = hash_case(["image.nii.gz"], "label.nii.gz", frame_index=1, options=DecodeOptions(()))
    assert assert_labels_match(files).case.label.max() == 2


def test_label_pass_and_load_decode_each_file_once(decoded_names):
    files, caches = write_nifti_case(), Caches()
    first = read_labels(DATA_ROOT, files, caches)
    read_labels(DATA_ROOT, files, caches)
    assert decoded_names == ["label.nii.gz"]
    loaded = load_case(str(DATA_ROOT), files, caches)
    assert decoded_names == ["label.nii.gz", "image.nii.gz"]
    assert np.shares_memory(first.case.label, loaded.case.label)
    assert loaded.diagnostics == read_case(DATA_ROOT, files).diagnostics


def test_other_options_decode_the_label_again(decoded_names):
    files, caches = write_nifti_case(), Caches()
    read_labels(DATA_ROOT, files, caches)
    files = hash_case(files.images, "label.nii.gz", options=DecodeOptions(foreground_value=255))
    assert read_case(DATA_ROOT, files, caches).case.label.max() == 255
    assert decoded_names.count("label.nii.gz") == 2


def test_label_pass_detects_a_changed_label():
    files = write_nifti_case()
    save_array("label.nii.gz", make_random_case(1)[1])
    with pytest.raises(DataError, match="changed during the run"):
        read_labels(DATA_ROOT, files, Caches())


def test_case_reader_takes_a_cached_image(decoded_names):
    files, caches = write_nifti_case(), Caches()
    cached = read_and_cache_image(DATA_ROOT / "image.nii.gz", caches)
    assert read_and_cache_image(DATA_ROOT / "image.nii.gz", caches) is cached
    read_labels(DATA_ROOT, files, caches)
    assert np.shares_memory(read_case(DATA_ROOT, files, caches).case.images[0].voxels, cached.voxels)
    assert decoded_names.count("image.nii.gz") == 1
    read_case(DATA_ROOT, files, caches)
    assert decoded_names.count("image.nii.gz") == 2


def test_cached_image_is_dropped_if_its_file_changes():
    write_nifti_case()
    caches = Caches()
    read_and_cache_image(DATA_ROOT / "image.nii.gz", caches)
    save_array("image.nii.gz", np.zeros_like(make_random_case()[0]))
    files = hash_case(["image.nii.gz"], "label.nii.gz")
    assert not read_case(DATA_ROOT, files, caches).case.images[0].voxels.any()


def test_released_files_are_decoded_again(decoded_names):
    files, caches = write_nifti_case(), Caches()
    read_and_cache_image(DATA_ROOT / "image.nii.gz", caches)
    read_labels(DATA_ROOT, files, caches)
    release_decoded_files(caches)
    read_case(DATA_ROOT, files, caches)
    assert sorted(decoded_names) == ["image.nii.gz"] * 2 + ["label.nii.gz"] * 2


def test_put_evicts_the_oldest_entries():
    spec, caches = CacheSpec(2, len, working_set_size=1), Caches()
    for key in "abbc":
        caches.put(spec, key, key)
    assert [caches.pop(spec, key) for key in "abcc"] == [None, "b", "c", None]
    caches.working_set_only = True
    for key in "ab":
        caches.put(spec, key, key)
    assert [caches.pop(spec, key) for key in "ab"] == [None, "b"]
