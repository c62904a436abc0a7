"""Interpolation kernels. Each reads one flattened array at the points from `compute_source_points`.

`points` is shaped (3, n) in (z, y, x) order, and its first `point_count` columns are valid. `indices` and
`fractions` or `weights` are scratch buffers for one block of points, because the kernels cannot allocate.
The loops are long and simple so that LLVM vectorizes them. Indices are unsigned where that avoids numba's
test for negative indices.

Replay depends on the arithmetic of this module, including its order of operations.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, uint64

from augctl.core.grid import Array, Shape
from augctl.resampling.jit import compile_inline, compile_kernel, prefetch_element

BORDER_FILL, BORDER_MIRROR, BORDER_EDGE = range(3)
BLOCK_POINTS = 256  # The scratch buffers for this many points fit in the L1 cache.
HALF = float32(0.5)
MAX_CACHED_BYTES = 2**19  # A source up to this size is prefetched completely.
CACHE_LINE_BYTES = 64
PREFETCH_DISTANCE, PREFETCH_STRIDE = 2048, 4  # points


@compile_inline
def _prefetch_block(
    voxels: Array, shape: Shape, points: Array, start: int, point_count: int, include_next_row: bool
) -> None:
    """Prefetch the voxels of a later block, as the CPU cannot predict an oblique path through memory."""
    if len(voxels) * voxels.strides[0] <= MAX_CACHED_BYTES:
        items_per_line = max(1, CACHE_LINE_BYTES // voxels.strides[0])
        for line_start in range(0, 0 if start else len(voxels), items_per_line):
            prefetch_element(voxels, line_start)
        return
    first = start + PREFETCH_DISTANCE
    z, y, x = points[0, first:point_count], points[1, first:], points[2, first:]
    depth, height, width = shape
    for i in range(0, min(BLOCK_POINTS, len(z)), PREFETCH_STRIDE):
        index = int32(y[i]) * width + int32(x[i])
        if depth > 1:
            index += int32(z[i]) * height * width
            prefetch_element(voxels, index + height * width + width)
        if include_next_row:
            prefetch_element(voxels, index + width)
        prefetch_element(voxels, index)


@compile_kernel
def interpolate_nearest(
    voxels: Array,
    shape: Shape,
    foreground_ranges: Array,
    fill: Array,
    points: Array,
    point_count: int,
    indices: Array,
    out: Array,
) -> None:
    """Copy the nearest voxel of each point. An item of `voxels` or `out` holds all bands of one voxel.

    `foreground_ranges` is empty, or has the z and y ranges outside which every point gives `fill`. That
    skips most blocks of a lesion's label.
    """
    height, width, fill_value = int32(shape[1]), int32(shape[2]), fill[0]
    for start in range(0, point_count, BLOCK_POINTS):
        block_size = min(BLOCK_POINTS, point_count - start)
        z, y, x, out_block = points[0, start:], points[1, start:], points[2, start:], out[start:]
        if len(foreground_ranges):
            z0, z1 = foreground_ranges[0, 0], foreground_ranges[0, 1]
            y0, y1 = foreground_ranges[1, 0], foreground_ranges[1, 1]
            inside_count = int32(0)
            for i in range(block_size):
                in_z_range = (z[i] >= z0) & (z[i] <= z1) | (shape[0] == 1)
                inside_count = int32(inside_count + int32(in_z_range & (y[i] >= y0) & (y[i] <= y1)))
            if not inside_count:
                for i in range(block_size):
                    out_block[i] = fill_value
                continue
        _prefetch_block(voxels, shape, points, start, point_count, False)
        for i in range(block_size):
            row = int32(y[i] + HALF) + (int32(z[i] + HALF) * height if shape[0] > 1 else int32(0))
            indices[i] = int32(row) * width + int32(x[i] + HALF)
        for i in range(block_size):
            out_block[i] = voxels[indices[i]]


@compile_inline
def _locate_cells(
    points: Array, start: int, block_size: int, shape: Shape, indices: Array, fractions: Array
) -> None:
    """Write the flat index of the first corner of each point's cell, and the point's offset from it."""
    z, y, x = points[0, start:], points[1, start:], points[2, start:]
    fz, fy, fx = fractions[0], fractions[1], fractions[2]
    max_z = float32(max(shape[0] - 2, 0))
    max_y = float32(max(shape[1] - 2, 0))
    max_x = float32(max(shape[2] - 2, 0))
    height, width = int32(shape[1]), int32(shape[2])
    for i in range(block_size):
        cell_y, cell_x = min(np.floor(y[i]), max_y), min(np.floor(x[i]), max_x)
        fy[i], fx[i], indices[i] = y[i] - cell_y, x[i] - cell_x, int32(cell_y) * width + int32(cell_x)
    for i in range(block_size if shape[0] > 1 else 0):
        cell_z = min(np.floor(z[i]), max_z)
        fz[i] = z[i] - cell_z
        indices[i] += int32(cell_z) * int32(height * width)


@compile_inline
def _compute_strides(shape: Shape, band_count: int) -> tuple[int, int, int]:
    """Return the stride of each axis in items. An axis of length 1 has stride 0."""
    depth, height, width = shape
    return (
        (depth > 1) * height * width * band_count,
        (height > 1) * width * band_count,
        (width > 1) * band_count,
    )


@compile_inline
def _round_if_integer(value: Any, low: Any, high: Any, is_integer: bool) -> Any:
    return np.rint(min(max(value, low), high)) if is_integer else value


@compile_inline
def _interpolate_bilinear(
    upper_pairs: Array, lower_pairs: Array, index: int, band_count: int, fy: Any, fx: Any, fractions: Array
) -> Any:
    to_float = fractions.dtype.type
    a, b = to_float(upper_pairs[index]), to_float(upper_pairs[index + band_count])
    c, d = to_float(lower_pairs[index]), to_float(lower_pairs[index + band_count])
    upper, lower = a + fx * (b - a), c + fx * (d - c)
    return upper + fy * (lower - upper)


@compile_kernel
def interpolate_linear(
    pairs: Array,
    shape: Shape,
    band_tuple: tuple[int, ...],
    points: Array,
    point_count: int,
    indices: Array,
    fractions: Array,
    corner_pairs: Array,
    corners: Array,
    limits: Array,
    is_integer: bool,
    out: Array,
) -> None:
    """Interpolate linearly in the precision of `fractions`. Equal neighbours give exactly their value.

    An item of `pairs` is a voxel and its successor along x. Gathering those into `corner_pairs` is the only
    scalar work. The arithmetic then reads `corners`, a view of the same memory as single values.
    `band_tuple` has one element per band, so that the band count is a compile-time constant.
    """
    z_stride, y_stride, _ = _compute_strides(shape, 1)
    fz, fy, fx = fractions[0], fractions[1], fractions[2]
    low, high, band_count = limits[0], limits[1], len(band_tuple)
    c00, c01, c10, c11 = corners[0], corners[1], corners[2], corners[3]
    for start in range(0, point_count, BLOCK_POINTS):
        block_size = min(BLOCK_POINTS, point_count - start)
        _prefetch_block(pairs, shape, points, start, point_count, True)
        _locate_cells(points, start, block_size, shape, indices, fractions)
        for dz in range(2 if z_stride else 1):
            upper_source, lower_source = pairs[dz * z_stride :], pairs[dz * z_stride + y_stride :]
            upper, lower = corner_pairs[2 * dz], corner_pairs[2 * dz + 1]
            for i in range(block_size):
                cell = indices[i]
                upper[i], lower[i] = upper_source[cell], lower_source[cell]
        out_block = out[start * band_count :]
        if z_stride:
            for i in range(block_size):
                for band in range(band_count):
                    index = 2 * band_count * i + band
                    front = _interpolate_bilinear(c00, c01, index, band_count, fy[i], fx[i], fractions)
                    back = _interpolate_bilinear(c10, c11, index, band_count, fy[i], fx[i], fractions)
                    value = front + fz[i] * (back - front)
                    out_block[band_count * i + band] = _round_if_integer(value, low, high, is_integer)
        else:
            for i in range(block_size):
                for band in range(band_count):
                    index = 2 * band_count * i + band
                    value = _interpolate_bilinear(c00, c01, index, band_count, fy[i], fx[i], fractions)
                    out_block[band_count * i + band] = _round_if_integer(value, low, high, is_integer)


@compile_inline
def _compute_cubic_taps(
    positions: Array, block_size: int, length: int, stride: int, mirror: bool, indices: Array, weights: Array
) -> None:
    """Write the offsets and Catmull-Rom weights of four taps along one axis to `indices` and `weights`."""
    last, step = int32(length - 1), int32(stride)
    w0, w1, w2, w3 = weights[0], weights[1], weights[2], weights[3]
    for i in range(block_size):
        t = positions[i] - np.floor(positions[i])
        u = float32(1) - t
        w0[i], w3[i] = -HALF * t * u * u, -HALF * u * t * t
        w1[i] = u + t * u * (float32(1) - float32(1.5) * t)
        w2[i] = t + t * u * (float32(1) - float32(1.5) * u)
    for tap in range(4):
        offsets = indices[tap]
        for i in range(block_size):
            index = int32(int32(positions[i]) + int32(tap - 1))
            if mirror:
                index = int32(last - abs(int32(last - abs(index))))
            offsets[i] = min(max(index, int32(0)), last) * step


@compile_kernel
def interpolate_cubic(
    voxels: Array,
    shape: Shape,
    band_count: int,
    border_codes: Shape,
    points: Array,
    point_count: int,
    indices: Array,
    weights: Array,
    limits: Array,
    is_integer: bool,
    out: Array,
) -> None:
    """Interpolate with the Catmull-Rom spline, and clip the result to `limits`.

    The sum is over differences from one neighbour, so that a constant region stays exactly constant.
    Rows 0-3, 4-7 and 8-11 of `indices` and `weights` hold the taps along z, y and x.
    """
    to_float = weights.dtype.type
    strides = _compute_strides(shape, band_count)
    low, high = limits[0], limits[1]
    for start in range(0, point_count, BLOCK_POINTS):
        block_size = min(BLOCK_POINTS, point_count - start)
        for i in range(block_size):
            indices[1, i], weights[1, i] = 0, 1  # A 2D image has only this tap along z.
        for axis in range(0 if shape[0] > 1 else 1, 3):
            mirror = border_codes[axis] == BORDER_MIRROR
            positions, taps, tap_weights = points[axis, start:], indices[4 * axis :], weights[4 * axis :]
            _compute_cubic_taps(positions, block_size, shape[axis], strides[axis], mirror, taps, tap_weights)
        for band in range(band_count):
            source = voxels[band:]
            for i in range(block_size):
                x0, x1, x2, x3 = indices[8, i], indices[9, i], indices[10, i], indices[11, i]
                w0, w1, w2, w3 = weights[8, i], weights[9, i], weights[10, i], weights[11, i]
                centre, total = to_float(source[indices[1, i] + indices[5, i] + x1]), to_float(0)
                for k in range(4) if shape[0] > 1 else range(1, 2):
                    slice_sum = to_float(0)
                    for j in range(4, 8):
                        row = indices[k, i] + indices[j, i]
                        a, b = to_float(source[row + x0]) - centre, to_float(source[row + x1]) - centre
                        c, d = to_float(source[row + x2]) - centre, to_float(source[row + x3]) - centre
                        slice_sum += weights[j, i] * ((w0 * a + w1 * b) + (w2 * c + w3 * d))
                    total += weights[k, i] * slice_sum
                total += centre
                total = low if total < low else high if total > high else total
                out[(start + i) * band_count + band] = _round_if_integer(total, low, high, is_integer)


@compile_kernel
def interpolate_labels(
    voxels: Array, shape: Shape, points: Array, point_count: int, indices: Array, fractions: Array, out: Array
) -> None:
    """Select the class id with the largest linear interpolation weight. The lowest id wins a tie."""
    dz, dy, dx = _compute_strides(shape, 1)
    offsets = (0, dx, dy, dy + dx, dz, dz + dx, dz + dy, dz + dy + dx)
    corner_count = 8 if dz else 4
    for start in range(0, point_count, BLOCK_POINTS):
        block_size = min(BLOCK_POINTS, point_count - start)
        _locate_cells(points, start, block_size, shape, indices, fractions)
        for i in range(block_size):
            cell = uint64(indices[i])
            best_class, has_several_classes = voxels[cell], False
            for corner in range(1, corner_count):
                has_several_classes |= voxels[cell + uint64(offsets[corner])] != best_class
            best_weight = 0.0
            for candidate in range(corner_count if has_several_classes else 0):
                class_id, weight = voxels[cell + uint64(offsets[candidate])], 0.0
                for corner in range(corner_count):
                    if voxels[cell + uint64(offsets[corner])] == class_id:
                        corner_weight = 1.0
                        for axis in range(0 if dz else 1, 3):
                            fraction = fractions[axis, i]
                            corner_weight *= fraction if corner & (4 >> axis) else 1 - fraction
                        weight += corner_weight
                if weight > best_weight or (weight == best_weight and class_id < best_class):
                    best_class, best_weight = class_id, weight
            out[start + i] = best_class
