"""Optimizations do not change the output: tiles, lookup tables, skipped background, and caches."""

import itertools
import os
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import (
    BRAINS_DIRECTORY,
    make_random_case,
    read_file_contents,
    read_manifest,
    read_samples,
    write_case_arrays,
    write_recipe,
)
from phantoms import write_head_phantom
from scipy import ndimage

import augctl
from augctl.core.cache import PAIR_AND_COPY_LIMITS, PAIR_LIMITS, Caches, CacheSpec
from augctl.io import hashing
from augctl.ops import OPERATIONS
from augctl.ops.base import IntensityOp
from augctl.ops.mix import chunked
from augctl.pipeline import intensity, layers
from augctl.resampling import band_layout

INTENSITY_OPERATIONS = [
    name for name, op in OPERATIONS.items() if isinstance(op, IntensityOp) and not op.only_ct
]
OPERATION_CHAIN = ["noise", "gamma", "blur", "hue_saturation", "sharpen", "cutout", "bias_field", "contrast"]


def make_disc_image(dtype=np.uint8, shape=(150, 131)):
    """Return a disc of random colours on a constant black background, and its label."""
    y, x = np.indices(shape)
    disc = np.hypot(y - 70, x - 60) < 58
    colours = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, (*shape, 3)) * disc[..., None]
    return colours.astype(dtype), (np.hypot(y - 70, x - 60) < 20).astype(np.uint8)


def write_tiff_case(image, label):
    data = write_case_arrays(label, label, extension=".tif")
    [path] = Path(data).glob("images*/*")
    tifffile.imwrite(path, image, photometric="rgb" if image.ndim == 3 else None)
    return data


@pytest.mark.parametrize("names", [*([name] for name in INTENSITY_OPERATIONS), OPERATION_CHAIN], ids="-".join)
def test_tiling_does_not_change_the_output(monkeypatch, names):
    data = write_case_arrays(*make_disc_image(), extension=".png")
    steps = write_recipe(*({"op": name} for name in names))
    expected = augctl.open(data).samples(recipe=steps, copies=1)[0].image
    monkeypatch.setattr(intensity, "TILE_VALUES", 131 * 3 * 7)
    assert np.array_equal(augctl.open(data).samples(recipe=steps, copies=1)[0].image, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_curve_after_filter_gets_rounded_input_and_skips_only_the_background(run_cli, dtype):
    image, label = make_disc_image(dtype, (300, 290))
    # After the blur, this single foreground voxel has the same value as the background.
    image[60:80, 50:70], image[70, 60] = 0, 1
    steps = write_recipe({"op": "blur", "sigma": "1px"}, {"op": "invert"})
    run_cli("expand", write_tiff_case(image, label), "out", "-n", 1, "-r", steps)
    blurred = ndimage.gaussian_filter(image.astype(float), (1, 1, 0), mode="mirror", truncate=3)
    expected = np.where(image == 0, 0, image.max() - np.rint(blurred))
    actual = tifffile.imread("out/" + read_manifest()[1][1]["images"][0]["path"])
    assert np.abs(actual - expected).max() <= 1 and np.mean(actual != expected) < 0.01
    assert actual[70, 60].tolist() == [image.max()] * 3


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("bands", [1, 3, 4])
def test_flips_and_transposes_of_large_2d_images_match_numpy(dtype, bands):
    image = np.random.default_rng(1).integers(0, 200, (140, 170, bands)).astype(dtype).squeeze()
    data = augctl.open(write_tiff_case(image, make_random_case(0, (140, 170))[1]))
    steps = write_recipe({"op": "flip", "p": 0.5}, {"op": "transpose", "p": 0.5})
    source = data.cases[0].image
    expected = [
        np.rot90(mirrored, turns, (1, 2)) for mirrored in (source, source[:, ::-1]) for turns in range(4)
    ][1:]
    actual = [sample.image for sample in data.samples(recipe=steps, copies=7)]
    assert {(array.shape, array.tobytes()) for array in actual} == {
        (array.shape, array.tobytes()) for array in expected
    }


@pytest.mark.parametrize("bands", [1, 2, 3])
@pytest.mark.parametrize("shape", [(17000, 1), (5000, 4), (3, 6000), (131, 133)])
def test_blocks_of_any_shape_and_orientation_are_copied_as_numpy_does(shape, bands):
    source = np.random.default_rng(0).integers(0, 256, (2, shape[0] + 3, shape[1] + 5, bands), np.uint8)
    for y_step, x_step, axes in itertools.product((1, -1), (1, -1), [(0, 1, 2, 3), (0, 2, 1, 3)]):
        values = source[:, 3:, 2:-3][:, ::y_step, ::x_step].transpose(axes)
        actual, expected = np.zeros((2, 2, values.shape[1] + 2, values.shape[2] + 3, bands), np.uint8)
        band_layout.copy_block(actual[:, 1:-1, 3:], values)
        expected[:, 1:-1, 3:] = values
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("recipe_name", ["default", "rigid"])
@pytest.mark.parametrize("method", ["carvemix", "splice"])
def test_skipping_the_background_of_a_mix_does_not_change_the_output(monkeypatch, method, recipe_name):
    augctl.carvemix(BRAINS_DIRECTORY, "out", copies=2, method=method, recipe=recipe_name, jobs=1)
    monkeypatch.setattr(layers, "_get_foreground_bounds", lambda *_: None)
    augctl.carvemix(BRAINS_DIRECTORY, "unskipped", copies=2, method=method, recipe=recipe_name, jobs=1)
    assert read_file_contents("out") == read_file_contents("unskipped")


@pytest.mark.parametrize("recipe_name", [None, "rigid"])
@pytest.mark.parametrize(
    "keywords", [{"method": "splice"}, {"method": "cutmix"}, {"method": "mixup"}, {"exact": True}], ids=str
)
def test_chunks_do_not_change_a_mix(monkeypatch, keywords, recipe_name):
    for name, offset in (("a", (6, 0, 0)), ("b", (-5, 2, 3))):
        write_head_phantom(name, offset=offset)
    keywords = {
        **keywords,
        "copies": 1,
        "recipe": recipe_name,
        "jobs": 1,
        "save_regions": True,
        "notify": print,
    }
    augctl.carvemix("data", "out", **keywords)
    monkeypatch.setattr(chunked, "CHUNK_VOXELS", 700)
    augctl.carvemix("data", "sliced", **keywords)
    assert read_file_contents("out") == read_file_contents("sliced")


def test_pasted_instances_are_numbered_in_the_donors_order_across_chunks(monkeypatch):
    """The donor's ids fall along z, so numbering each chunk in turn would reverse them."""
    monkeypatch.setattr(chunked, "CHUNK_VOXELS", 1)
    for name, x in (("a", 4), ("b", 14)):
        label = np.zeros((20, 20, 24), np.uint8)
        for instance_id, z in ((3, 2), (2, 10), (1, 18)):
            label[x : x + 3, 8:11, z : z + 3] = instance_id
        image = np.random.default_rng(x).normal(100, 5, label.shape) + 50 * (label > 0)
        write_case_arrays(image.astype(np.float32), label, name=name)
    Path("data/augctl.toml").write_text("instances = true")
    augctl.carvemix("data", "out", copies=8, method="splice", jobs=1, notify=print)
    new_ids = [list(dict.fromkeys(label.T[label.T > 3].tolist())) for *_, label in read_samples()]
    assert max(map(len, new_ids)) > 1 and all(ids == sorted(ids, reverse=True) for ids in new_ids)


@pytest.mark.parametrize("method", ["splice", "cutmix"])
def test_a_mix_of_whole_volumes_allocates_little_beyond_its_sample(monkeypatch, method):
    monkeypatch.setattr(chunked, "CHUNK_VOXELS", 2**14)
    for name, offset in (("a", (6, 0, 0)), ("b", (-5, 2, 3))):
        write_head_phantom(name, (112,) * 3, (0.3,) * 3, offset=offset)
    samples = augctl.open("data", jobs=1, notify=print).samples(method=method, copies=1)
    sample_bytes = samples[0].image.nbytes + samples[0].label.nbytes
    tracemalloc.start()
    samples[0]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2.5 * sample_bytes


def test_host_and_donor_stay_cached_beyond_the_capacity():
    spec, caches, computed = CacheSpec(100, lambda size: size), Caches(), []
    for name, size, eviction_limits in [("a", 90, PAIR_LIMITS), ("b", 90, PAIR_LIMITS)] * 3:
        caches.get_or_compute(
            spec, name, lambda name=name, size=size: computed.append(name) or size, eviction_limits
        )
    assert computed == ["a", "b"]
    for name, eviction_limits in [
        *((name, PAIR_LIMITS) for name in "cdec"),
        ("c", PAIR_AND_COPY_LIMITS),
        ("d", PAIR_LIMITS),
    ]:
        caches.get_or_compute(spec, name, lambda name=name: computed.append(name) or 30, eviction_limits)
    assert computed[2:] == [*"cded"]


def test_file_is_rehashed_if_modified_with_the_same_size_and_mtime(monkeypatch):
    monkeypatch.setattr(hashing, "MIN_CACHED_AGE_NS", 0)
    path, caches = Path("scan"), Caches()
    path.write_bytes(bytes(2**17))
    original_stat, original_hash = path.stat(), hashing.compute_sha256(path, caches)
    assert hashing.compute_sha256(path, caches) is original_hash
    time.sleep(0.05)
    path.write_bytes(bytes(2**17 - 1) + b"\1")
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert hashing.compute_sha256(path, caches) != original_hash
