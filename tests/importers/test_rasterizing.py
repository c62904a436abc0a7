"""Compare runs and rasterized polygons with dense masks, shapely and SciPy."""

import numpy as np
import pytest
import shapely
from scipy import ndimage

from augctl.core.errors import UnreadableError
from augctl.importers import runs
from augctl.importers.polygons import Polygon, rasterize_polygons

SHAPE = 3, 23, 31


def decode_runs(rows, shape=SHAPE):
    mask = np.zeros(np.prod(shape), bool)
    for start, stop in rows:
        mask[start:stop] = True
    assert (np.diff(rows.ravel()) > 0).all()
    return mask.reshape(shape)


def test_polygons_match_shapely():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[: SHAPE[1], : SHAPE[2]] + 0.5
    for _ in range(60):
        polygons, expected = [], np.zeros(SHAPE, bool)
        for z in rng.integers(0, SHAPE[0], 4):
            # The rings cross themselves and each other, and leave the image.
            rings = [rng.uniform(-8, 38, (rng.integers(3, 9), 2)) for _ in range(rng.integers(1, 4))]
            polygons.append(Polygon(rings, z))
            expected[z] |= np.logical_xor.reduce(
                [shapely.contains_xy(shapely.Polygon(ring), x, y) for ring in rings]
            )
        np.testing.assert_array_equal(decode_runs(rasterize_polygons(polygons, SHAPE)), expected)


def test_polygons_that_share_edges_cover_each_pixel_once():
    points = np.random.default_rng(1).integers(0, 44, (40, 2)) / 2
    corners = [(0, 0), (31, 0), (31, 23), (0, 23)]
    triangles = shapely.delaunay_triangles(shapely.MultiPoint([*points, *corners])).geoms
    masks = [
        decode_runs(rasterize_polygons([Polygon([np.array(t.exterior.coords)])], SHAPE)) for t in triangles
    ]
    assert (np.sum(masks, axis=0)[0] == 1).all()


def test_outline_over_the_limit_is_refused():
    zigzag = np.c_[np.arange(4000), np.arange(4000) % 2 * 10000].astype(float)
    with pytest.raises(UnreadableError, match="over the limit"):
        rasterize_polygons([Polygon([zigzag])], (1, 10000, 4000))


def test_run_operations_match_dense_masks():
    rng = np.random.default_rng(2)
    for density in (0, 0.002, 0.5, 0.97, 1):
        first, second = rng.random((2, *SHAPE)) < density
        a, b = runs.encode_mask(first), runs.unpack_runs(runs.pack_runs(runs.encode_mask(second)))
        np.testing.assert_array_equal(decode_runs(runs.merge_runs([a, b])), first | second)
        np.testing.assert_array_equal(decode_runs(runs.subtract_runs(a, b)), first & ~second)
        assert runs.count_shared_voxels([a, b]) == (first & second).sum()
        assert list(runs.list_occupied_slices(a, SHAPE)) == list(np.flatnonzero(first.any(axis=(1, 2))))
        for origin in rng.integers((-3, -30, -30), (4, 30, 30), (8, 3)):
            expected = ndimage.shift(first, origin, order=0, mode="grid-constant")
            np.testing.assert_array_equal(decode_runs(runs.encode_mask(first, SHAPE, origin)), expected)
        values = first * rng.integers(-2, 4, SHAPE)
        painter = runs.RunPainter(runs.encode_values(values), np.int16)
        np.testing.assert_array_equal(painter.decode_chunk(23 * 31, (2, 23, 31)), values[1:])
        index_map = np.vstack([np.eye(3, 4) + rng.uniform(-0.3, 0.3, (3, 4)), (0, 0, 0, 1)])
        expected = ndimage.affine_transform(
            first, index_map, output_shape=(5, 20, 40), order=0, mode="grid-constant"
        )
        np.testing.assert_array_equal(
            decode_runs(runs.resample_runs(a, SHAPE, index_map, (5, 20, 40)), (5, 20, 40)), expected
        )
