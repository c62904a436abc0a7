"""Resample through any geometry by running the compiled kernels on one tile of the output at a time."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from augctl.core.grid import Array, Box, Shape, to_triple
from augctl.resampling import kernel, spline
from augctl.resampling.foreground_bounds import INTERPOLATION_RADIUS, ForegroundBounds
from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import Borders, Layer, get_item_dtype, view_voxels_as_items
from augctl.resampling.source_coordinates import compute_source_points, unpack_runs

# Replay depends on these values.
CHUNK_DEPTH = 10  # In slices. It affects the output, because thin labels are reconnected chunk by chunk.
VECTOR_LANES = 16  # Rows are padded to a multiple of this length, which sets the shape of a BLAS product.

# A tile is a range of rows in a few slices. Its points and the source voxels near them fit in the CPU cache.
TILE_POINTS, TILE_DEPTH = 2**15, 32
MAX_COORDINATE = 1e12  # voxels
BORDER_CODES = {"fill": kernel.BORDER_FILL, "mirror": kernel.BORDER_MIRROR, "edge": kernel.BORDER_EDGE}
NO_RANGES = np.empty((0, 2), np.float32)  # The kernels take this in place of None.

type LayerKernel = Callable[[Array, int, Array], None]  # The arguments are (points, point_count, out).


class Interpolator:
    """A resampler for any geometry. It computes the source coordinates once for all layers."""

    def __init__(
        self,
        geometry: Geometry,
        layers: Sequence[Layer],
        borders: Borders,
        foreground: ForegroundBounds | None,
        origin: Shape,
    ) -> None:
        self._shape, source_shape = geometry.shape, geometry.source.shape
        if source_shape[0] == 1 and not geometry.affine[0, 1:].any() and self._shape[0] == 1:
            borders = ("edge", *borders[1:])  # A 2D image stays in its slice, so z needs no bounds test.
        border_codes = to_triple(BORDER_CODES[border] for border in borders)
        bounds = _compute_point_bounds(source_shape, borders, foreground.box if foreground else None)
        fills_all_axes = all(
            border == "fill" or length == 1 for border, length in zip(borders, source_shape, strict=True)
        )
        row_spans = NO_RANGES
        if foreground and foreground.trim_rows and fills_all_axes:
            row_spans = foreground.row_spans
        self._coefficients, taps, weights = _build_row_splines(geometry)
        # The kernels check no array bounds, so coordinates that overflow or are NaN must not reach them.
        magnitude = np.abs(self._coefficients).max() + np.abs(geometry.affine).max()
        if not magnitude < MAX_COORDINATE:
            raise ValueError(
                f"the spatial transform gives source coordinates of {magnitude:.3g} voxels;"
                f" expected less than {MAX_COORDINATE:g}"
            )
        transform = geometry.affine, self._coefficients, taps, weights
        self._map_arguments = *transform, self._shape, source_shape, border_codes, bounds, row_spans, origin
        self.chunk_depth = min(self._shape[0], CHUNK_DEPTH)
        min_tile_points = min(self._shape[0], TILE_DEPTH) * self._shape[2]  # one row per slice of a tile
        self._tile_points = max(min_tile_points, min(math.prod(self._shape), TILE_POINTS))
        self._layers = layers
        self._kernels = [_bind_kernel(layer, border_codes) for layer in layers]
        self._fills = [layer.fill_item for layer in layers]

    @cached_property
    def _buffers(self) -> tuple[tuple[Array, Array, Array, Array], list[Array]]:
        """The scratch buffers of `compute_source_points`, and a buffer of packed values for each layer.

        They are allocated on first use, so that samples that are set up together reuse the same memory.
        """
        max_points, (_, node_count, _, padded_width) = self._tile_points, self._coefficients.shape
        plane, inside = np.empty((3, node_count, padded_width), np.float32), np.empty(padded_width, np.uint32)
        points = np.empty((3, max_points + padded_width), np.float32)
        runs = np.empty((max_points + 1, 3), np.int32)
        return (plane, inside, points, runs), [np.empty(max_points, fill.dtype) for fill in self._fills]

    def resample_chunk(self, start: int, stop: int) -> list[Array]:
        _, height, width = self._shape
        scratch, packed_buffers = self._buffers
        points, runs = scratch[2:]
        chunks = [
            np.empty((stop - start, height, width, len(layer.fill)), layer.interpolated_dtype)
            for layer in self._layers
        ]
        # Tiles of equal depth avoid a thin last tile.
        tile_depth = math.ceil((stop - start) / math.ceil((stop - start) / TILE_DEPTH))
        tile_height = self._tile_points // (tile_depth * width)
        for z in range(start, stop, tile_depth):
            z_range = (z, min(stop, z + tile_depth))
            outputs = [view_voxels_as_items(chunk[z - start :]).reshape(-1) for chunk in chunks]
            for y in range(0, height, tile_height):
                y_range = (y, min(height, y + tile_height))
                point_count = compute_source_points(*self._map_arguments, z_range, y_range, *scratch)
                is_single_run = point_count and runs[0, 0] == 1
                for run_kernel, fill, packed, out in zip(
                    self._kernels, self._fills, packed_buffers, outputs, strict=True
                ):
                    if point_count:
                        run_kernel(points, point_count, out[y * width :] if is_single_run else packed)
                    if not is_single_run:
                        unpack_runs(packed, runs, fill, out)
        return chunks


def _bind_kernel(layer: Layer, border_codes: Shape) -> LayerKernel:
    """Return the kernel for `layer.method`, bound to the layer's voxels and to new scratch buffers."""
    voxels = layer.voxels
    if voxels.shape[2] == 1:  # The linear kernel reads voxels in pairs along x.
        voxels = voxels.repeat(2, axis=2)
    shape, band_count, dtype, flat = voxels.shape[:3], voxels.shape[3], voxels.dtype, voxels.reshape(-1)
    tap_indices = np.empty((12, kernel.BLOCK_POINTS), np.uint32)
    items, indices = view_voxels_as_items(voxels).reshape(-1), tap_indices[0]
    foreground_ranges, fill = NO_RANGES, layer.fill_item
    if layer.foreground_box:
        (z0, y0, _), (z1, y1, _) = layer.foreground_box
        if 2 * (z1 - z0) * (y1 - y0) < shape[0] * shape[1]:
            foreground_ranges = np.array([(z0 - 1, z1), (y0 - 1, y1)], np.float32)

    def run_nearest(points: Array, point_count: int, out: Array) -> None:
        kernel.interpolate_nearest(items, shape, foreground_ranges, fill, points, point_count, indices, out)

    if layer.method == "nearest":
        return run_nearest
    weights = np.empty((12, kernel.BLOCK_POINTS), layer.precision)
    if layer.method == "smooth":
        return lambda points, point_count, out: kernel.interpolate_labels(
            flat, shape, points, point_count, indices, weights, out.view(dtype)
        )
    rounding, band_tuple = (layer.clip_limits, layer.interpolated_dtype.kind != "f"), (0,) * band_count
    pairs = np.ndarray(len(items) - 1, get_item_dtype(2 * items.itemsize), flat, strides=items.strides)
    corners = np.empty((4, 2 * band_count * kernel.BLOCK_POINTS), dtype)
    scratch = (indices, weights, corners.view(pairs.dtype), corners)

    def run_linear_or_cubic(points: Array, point_count: int, out: Array) -> None:
        values = out[:point_count].view(layer.interpolated_dtype)
        if layer.method == "linear":
            kernel.interpolate_linear(
                pairs, shape, band_tuple, points, point_count, *scratch, *rounding, values
            )
        else:
            source = flat, shape, band_count, border_codes
            kernel.interpolate_cubic(*source, points, point_count, tap_indices, weights, *rounding, values)
        if not layer.is_finite:  # Fall back to the nearest voxel, so that NaN does not propagate.
            nearest_values = np.empty(point_count, out.dtype)
            run_nearest(points, point_count, nearest_values)
            np.copyto(values, nearest_values.view(dtype), where=~np.isfinite(values))

    return run_linear_or_cubic


def _compute_point_bounds(source_shape: Shape, borders: Borders, foreground_box: Box | None) -> Array:
    """Return the source coordinate ranges, shaped (3, 2), outside which a point gets the fill value.

    A voxel extends 0.5 beyond its centre.
    """
    bounds = [(-math.inf, math.inf)] * 3
    for axis, length in enumerate(source_shape):
        if borders[axis] == "fill":
            low, high = -1, length
            if foreground_box:
                low = foreground_box[0][axis] - INTERPOLATION_RADIUS
                high = foreground_box[1][axis] + INTERPOLATION_RADIUS - 1
            bounds[axis] = max(low, -0.5), min(high, length - 0.5)
    return np.array(bounds, np.float32)


def _build_row_splines(geometry: Geometry) -> tuple[Array, Array, Array]:
    """Return the `coefficients`, `taps` and `weights` of `compute_source_points`.

    These few rows of spline coefficients replace a dense coordinate grid.
    """
    depth, height, width = geometry.shape
    padded_width = -(-width // VECTOR_LANES) * VECTOR_LANES
    x_terms = (geometry.affine[:3, 2, None, None, None] * np.arange(padded_width)).astype(np.float32)
    if not geometry.separable_warp:  # Each row of the output selects the first of four equal nodes.
        weights = np.zeros((depth + height, 4), np.float32)
        weights[:, 0] = 1
        return x_terms.repeat(4, 2).repeat(4, 1), np.zeros(depth + height, np.int32), weights
    field, output_to_field = geometry.separable_warp
    steps, starts = output_to_field.diagonal()[:3].tolist(), output_to_field[:3, 3].tolist()
    z_axis, y_axis, x_axis = zip(
        (depth, height, padded_width), steps, starts, field.nodes.shape[1:], field.shape, strict=True
    )
    z_taps, z_weights = spline.compute_regular_taps(*z_axis)
    y_taps, y_weights = spline.compute_regular_taps(*y_axis)
    coefficients = field.coefficients.transpose(0, 2, 1, 3).astype(np.float32, order="C")
    rows = coefficients.reshape(-1, coefficients.shape[-1]) @ spline.compute_regular_basis(*x_axis)
    rows = rows.reshape(*coefficients.shape[:3], -1)
    rows += x_terms
    return rows, np.concatenate([z_taps, y_taps]), np.concatenate([z_weights, y_weights])
