"""Compare the resampling kernels with scipy.ndimage, on coordinates that SciPy's splines evaluate."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from phantoms import evaluate_spline_field
from scipy import ndimage

from augctl.core.grid import Grid, Regrid, to_slices
from augctl.resampling import kernel
from augctl.resampling.components import label_components
from augctl.resampling.distance import compute_distance_to_mask
from augctl.resampling.foreground_bounds import ForegroundBounds
from augctl.resampling.geometry import Geometry
from augctl.resampling.interpolate import NO_RANGES
from augctl.resampling.layer import Layer
from augctl.resampling.resample import create_resampler
from augctl.resampling.spline import SplineField

DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64", "float32", "float64"]
SCIPY_MODES = {"fill": "nearest", "edge": "nearest", "mirror": "mirror"}
SHAPES = [(1, 23, 37), (11, 9, 19), (7, 1, 12), (6, 13, 1), (1, 1, 9), (2, 2, 2), (1, 1, 1)]
FILL = 7


def make_random_geometry(rng, shape):
    """Return a random affine map with a warp, and its source coordinates, shaped (3, n)."""
    output_shape = tuple(1 if n == 1 else int(rng.integers(2, 2 * n)) for n in shape)
    matrix = np.eye(4)
    matrix[:3] += rng.normal(0, (0.3, 0.3, 0.3, 2), (3, 4)) * (np.array(shape) > 1)[:, None]
    nodes = rng.normal(0, 1, (3, *(min(n, rng.integers(2, 6)) for n in output_shape)))
    nodes *= (np.array(shape) > 1)[:, None, None, None]
    points = np.indices(output_shape).reshape(3, -1).astype(float)
    points = matrix[:3, :3] @ (points + evaluate_spline_field(nodes, output_shape, points)) + matrix[:3, 3:]
    return Geometry(Grid(shape), Regrid(output_shape), matrix).append_warp(
        SplineField(nodes, output_shape)
    ), points


def resample_voxels(geometry, voxels, method, border, foreground=None, origin=(0, 0, 0)):
    limits = float(np.nanmin(voxels)), float(np.nanmax(voxels))
    layer = Layer(
        voxels, np.full(voxels.shape[-1], FILL, voxels.dtype), method, limits, np.isfinite(voxels).all()
    )
    return (
        create_resampler(geometry, [layer], (border,) * 3, foreground, origin)
        .resample_chunk(0, geometry.shape[0])[0]
        .reshape(-1, voxels.shape[-1])
    )


def resample_with_scipy(values, points, order, border):
    interpolated = ndimage.map_coordinates(
        values.astype(float), points, order=order, mode=SCIPY_MODES[border]
    )
    outside = ((points < -0.5) | (points >= np.array(values.shape)[:, None] - 0.5)).any(axis=0)
    return np.where(outside & (border == "fill"), FILL, interpolated)


def is_unambiguous(points):
    """Return a mask of the `points` that float32 rounding cannot move across a voxel boundary."""
    return (np.abs(points % 1 - 0.5) > 1e-3).all(axis=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_and_nearest_match_scipy(dtype):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for shape, border in itertools.product(SHAPES, SCIPY_MODES):
        geometry, points = make_random_geometry(rng, shape)
        low = 0 if dtype[0] == "u" else -120
        voxels = rng.uniform(low, 120, (*shape, 3 if dtype == "uint8" else 1)).astype(dtype)
        unambiguous = is_unambiguous(points)
        for method, order, tolerance in (("nearest", 0, 0), ("linear", 1, 0.01 + 0.5 * (dtype[0] != "f"))):
            actual = resample_voxels(geometry, voxels, method, border)
            assert actual.dtype == dtype
            for band in range(voxels.shape[-1]):
                expected = resample_with_scipy(voxels[..., band], points, order, border)
                np.testing.assert_allclose(
                    actual[unambiguous, band], expected[unambiguous], rtol=0, atol=tolerance
                )


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_large_integers_keep_precision_and_do_not_overflow(dtype):
    max_value = np.iinfo(dtype).max
    geometry, _ = make_random_geometry(np.random.default_rng(0), (5, 6, 7))
    actual = resample_voxels(geometry, np.full((5, 6, 7, 1), max_value, dtype), "linear", "mirror")
    assert max_value - int(actual.min()) <= (0 if dtype == "int32" else 2048)


@pytest.mark.parametrize("border", SCIPY_MODES)
def test_cubic_matches_catmull_rom(border):
    def compute_catmull_rom_weights(distance):
        d = np.abs(distance)
        return np.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2)

    rng = np.random.default_rng(1)
    for shape in SHAPES:
        geometry, points = make_random_geometry(rng, shape)
        values = rng.uniform(0, 100, shape).astype(np.float32)
        positions = points if border == "mirror" else np.clip(points, 0, np.array(shape)[:, None] - 1)
        expected = 0
        for offset in itertools.product(range(-1, 3), repeat=3):
            tap = np.floor(positions) + np.array(offset)[:, None]
            expected += compute_catmull_rom_weights(positions - tap).prod(axis=0) * ndimage.map_coordinates(
                values, tap, order=0, mode=SCIPY_MODES[border]
            )
        expected = np.where(
            resample_with_scipy(np.zeros(shape), points, 0, border),
            FILL,
            expected.clip(values.min(), values.max()),
        )
        actual = resample_voxels(geometry, values[..., None], "cubic", border)[:, 0]
        np.testing.assert_allclose(
            actual[is_unambiguous(points)], expected[is_unambiguous(points)], atol=0.01
        )


def test_smooth_labels_take_the_class_with_the_largest_weight():
    rng = np.random.default_rng(2)
    for shape in SHAPES:
        geometry, points = make_random_geometry(rng, shape)
        classes = np.array([0, 3, 200], np.uint8)
        label = rng.choice(classes, shape)
        weights = np.array([resample_with_scipy(label == value, points, 1, "mirror") for value in classes])
        unambiguous = np.diff(np.sort(weights, axis=0), axis=0)[-1] > 1e-3
        actual = resample_voxels(geometry, label[..., None], "smooth", "mirror")[:, 0]
        assert np.array_equal(actual[unambiguous], classes[weights.argmax(axis=0)][unambiguous])


@pytest.mark.parametrize("shape", [(20, 30, 40), (1, 30, 40)])
def test_skipping_constant_background_preserves_the_output(shape):
    rng = np.random.default_rng(3)
    for method in ["linear", "cubic", "nearest"] * 8:
        ball_centre = [rng.uniform(0, n - 1) for n in shape]
        ball = (
            sum((index - centre) ** 2 for index, centre in zip(np.indices(shape), ball_centre, strict=True))
            < 80
        )
        ball.flat[rng.integers(ball.size)] = True
        voxels = np.where(ball, rng.uniform(10, 99, shape), FILL).astype(np.float32)[..., None]
        geometry, _ = make_random_geometry(rng, shape)
        expected, foreground = (
            resample_voxels(geometry, voxels, method, "fill"),
            ForegroundBounds.from_mask_chunks([ball]),
        )
        assert np.array_equal(resample_voxels(geometry, voxels, method, "fill", foreground), expected)
        box = foreground.get_read_box(shape[2])
        assert np.array_equal(
            resample_voxels(geometry, voxels[to_slices(box)].copy(), method, "fill", foreground, box[0]),
            expected,
        )


@pytest.mark.parametrize("shape", [(9, 12, 14), (1, 30, 40), (7, 1, 20), (6, 9, 1)])
def test_connected_components_match_scipy(shape):
    rng = np.random.default_rng(5)
    for fraction in (0.1, 0.3, 0.6):
        label, mask = rng.integers(1, 3, shape), rng.random(shape) < fraction
        components, component_count = label_components(label, mask)
        scipy_components = [ndimage.label(mask & (label == value), np.ones((3, 3, 3)))[0] for value in (1, 2)]
        pairs = set(
            zip(components[mask], (1000 * scipy_components[0] + scipy_components[1])[mask], strict=True)
        )
        assert (
            len(pairs) == component_count == scipy_components[0].max() + scipy_components[1].max()
            and not components[~mask].any()
        )
        assert list(dict.fromkeys(components[mask])) == list(range(1, component_count + 1))


@pytest.mark.parametrize("shape", [(1, 420, 400), (70, 50, 45)])
def test_tiled_resampling_of_a_large_source_matches_scipy(shape):
    rng = np.random.default_rng(8)
    voxels, matrix = rng.random((*shape, 1), np.float32), np.eye(4)
    matrix[1:3, 1:] = (0.95, 0.2, -4.1), (-0.2, 0.95, 6.2)
    matrix[0, 1] = 0.1 * (shape[0] > 1)
    points = matrix[:3, :3] @ np.indices(shape).reshape(3, -1) + matrix[:3, 3:]
    unambiguous = is_unambiguous(points)
    assert voxels.nbytes > kernel.MAX_CACHED_BYTES
    for border, (order, method) in itertools.product(SCIPY_MODES, enumerate(("nearest", "linear"))):
        actual = resample_voxels(Geometry(Grid(shape), Regrid(shape), matrix), voxels, method, border)[
            unambiguous, 0
        ]
        np.testing.assert_allclose(
            actual, resample_with_scipy(voxels[..., 0], points, order, border)[unambiguous], atol=2e-4
        )


def test_nan_does_not_propagate():
    rng = np.random.default_rng(4)
    values = np.where(rng.random((9, 9, 9)) < 0.2, np.nan, rng.random((9, 9, 9))).astype(np.float32)
    geometry, points = make_random_geometry(rng, values.shape)
    actual = np.isnan(resample_voxels(geometry, values[..., None], "linear", "edge")[:, 0])
    assert np.array_equal(
        actual[is_unambiguous(points)],
        resample_with_scipy(np.isnan(values), points, 0, "edge")[is_unambiguous(points)],
    )


@pytest.mark.parametrize("border", SCIPY_MODES)
def test_block_copies_match_scipy(border):
    rng = np.random.default_rng(5)
    for shape in SHAPES * 8:
        matrix = np.eye(4)
        matrix[:3, :3] = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
        matrix[:3, 3] = rng.integers(-30, 30, 3) * rng.integers(0, 2, 3)
        output_shape = tuple(rng.integers(1, 40, 3).tolist())
        points = matrix[:3, :3] @ np.indices(output_shape).reshape(3, -1) + matrix[:3, 3:]
        voxels = rng.integers(0, 255, (*shape, 3), np.uint8)
        actual = resample_voxels(
            Geometry(Grid(shape), Regrid(output_shape), matrix), voxels, "linear", border
        )
        assert np.array_equal(actual[:, 1], resample_with_scipy(voxels[..., 1], points, 0, border))


@pytest.mark.parametrize(("angle", "tolerance"), [(np.pi / 2, 1e-3), (0.4, 0.15)])
def test_warp_followed_by_rotation_equals_their_composition(angle, tolerance):
    rng, shape = np.random.default_rng(6), (1, 90, 90)
    nodes = rng.normal(0, 3, (3, 1, 4, 4)) * np.reshape([0, 1, 1], (3, 1, 1, 1))
    rotation = np.array([[1, 0, 0], [0, np.cos(angle), -np.sin(angle)], [0, np.sin(angle), np.cos(angle)]])
    geometry = (
        Geometry.from_grid(Grid(shape)).append_warp(SplineField(nodes, shape)).append_centred_linear(rotation)
    )
    centre = np.array([[0], [44.5], [44.5]])
    rotated = rotation @ (np.indices(shape).reshape(3, -1) - centre) + centre
    expected = rotated + evaluate_spline_field(nodes, shape, rotated)
    interior = (np.abs(rotated - centre) < 34).all(axis=0)
    for axis in (1, 2):
        actual = resample_voxels(geometry, np.indices(shape, np.float32)[axis][..., None], "linear", "edge")[
            :, 0
        ]
        np.testing.assert_allclose(actual[interior], expected[axis, interior].clip(0, 89), atol=tolerance)


def test_distance_transform_matches_scipy():
    rng = np.random.default_rng(7)
    for shape, fraction in itertools.product(SHAPES, (0.01, 0.5, 0.95)):
        mask, spacing = rng.random(shape) < fraction, tuple(rng.uniform(0.3, 5, 3).tolist())
        mask.flat[rng.integers(mask.size)] = True
        np.testing.assert_allclose(
            compute_distance_to_mask(mask, spacing), ndimage.distance_transform_edt(~mask, spacing), rtol=1e-6
        )


@pytest.mark.skipif(
    not os.environ.get("NUMBA_BOUNDSCHECK"), reason="requires NUMBA_BOUNDSCHECK, which the next test sets"
)
def test_out_of_range_index_raises_index_error():
    points, index, out = np.full((3, 1), 9, np.float32), np.empty(1, np.uint32), np.empty(1, np.uint8)
    with pytest.raises(IndexError):
        kernel.interpolate_nearest(
            np.zeros(200, np.uint8)[:4], (1, 2, 2), NO_RANGES, out, points, 1, index, out
        )


def test_module_passes_with_bounds_checks():
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not bounds"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
