"""Compiled kernels that compute the source coordinates of each output voxel, once for all layers.

Points that need no interpolation are omitted, and a table of runs records where the others belong. Each row
of `runs` from row 1 is (start, stop, is_interpolated) in flat output indices; `runs[0, 0]` is the run count.
The loops follow the conventions of `kernel`.

Replay depends on the arithmetic of this module, including its order of operations.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, uint64

from augctl.core.grid import Array, Shape
from augctl.resampling.jit import compile_inline, compile_kernel
from augctl.resampling.kernel import BORDER_FILL, BORDER_MIRROR, HALF


@compile_inline
def _blend_four_rows(out: Array, rows: Array, first: int, weights: Array, base: Any) -> None:
    a, b, c, d = rows[first], rows[first + 1], rows[first + 2], rows[first + 3]
    wa, wb, wc, wd = weights[0], weights[1], weights[2], weights[3]
    for i in range(len(a)):
        out[i] = base + wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i]


@compile_inline
def _append_run(runs: Array, start: int, stop: int, is_interpolated: int) -> None:
    """Append a run to `runs`, or extend the last run if it is adjacent and of the same type."""
    last = runs[0, 0]
    if last and runs[last, 1] == start and runs[last, 2] == is_interpolated:
        runs[last, 1] = stop
    elif stop > start:
        runs[0, 0] = last + 1
        runs[last + 1, 0], runs[last + 1, 1], runs[last + 1, 2] = start, stop, is_interpolated


@compile_inline
def _trim_to_spans(
    z: Array, y: Array, x: Array, first_axis: int, source_shape: Shape, row_spans: Array, rows: Array
) -> tuple[int, int]:
    """Return the index range from the first to the last point within the span of its nearest source row.

    `rows` is a scratch buffer.
    """
    depth, height = int32(source_shape[0]), int32(source_shape[1])
    for i in range(len(x)):
        k = int32(0) if first_axis else int32(min(z[i] + HALF, float32(depth - 1)))
        rows[i] = k * height + int32(min(y[i] + HALF, float32(height - 1)))
    start, stop = 0, len(x)
    while start < stop and not _is_in_span(row_spans, rows[uint64(start)], x[uint64(start)]):
        start += 1
    while start < stop and not _is_in_span(row_spans, rows[uint64(stop - 1)], x[uint64(stop - 1)]):
        stop -= 1
    return start, stop


@compile_inline
def _is_in_span(row_spans: Array, row: Any, x: Any) -> Any:
    return abs(x - row_spans[uint64(row), 0]) <= row_spans[uint64(row), 1]


@compile_inline
def _pack_row(
    points: Array,
    offset: int,
    width: int,
    bounds: Array,
    source_shape: Shape,
    row_spans: Array,
    inside: Array,
    runs: Array,
    row_start: int,
    first_axis: int,
) -> int:
    """Pack those points of one output row that lie in `bounds`, append its runs, and return their count.

    The row begins at column `offset` of `points`, and at flat output index `row_start`. Points at either
    end of the row that lie outside `row_spans` are omitted too, unless `row_spans` is empty.
    """
    z, y, x = points[first_axis, offset:], points[1, offset:], points[2, offset:]
    z0, y0, x0 = bounds[0, 0], bounds[1, 0], bounds[2, 0]
    z1, y1, x1 = bounds[0, 1], bounds[1, 1], bounds[2, 1]
    inside_start, inside_stop, inside_count, row_stop = int32(width), int32(0), int32(0), int32(width)
    for i in range(len(inside)):  # The padding is tested too, so that the loop runs over full SIMD vectors.
        column = int32(i)
        in_bounds = (z[i] >= z0) & (z[i] < z1) & (y[i] >= y0) & (y[i] < y1) & (x[i] >= x0) & (x[i] < x1)
        is_inside = in_bounds & (column < row_stop)
        inside[i] = is_inside
        inside_start = min(inside_start, column if is_inside else row_stop)
        inside_stop = max(inside_stop, int32(column + 1) if is_inside else int32(0))
        inside_count = int32(inside_count + int32(is_inside))
    start, end, stop, packed_count = int(np.int64(inside_start)), int(np.int64(inside_stop)), 0, 0
    has_gaps = inside_count < inside_stop - inside_start  # A warped row can leave `bounds` and re-enter.
    if len(row_spans) and start < end and not has_gaps:
        trim_start, trim_stop = _trim_to_spans(
            z[start:], y[start:], x[start:end], first_axis, source_shape, row_spans, inside
        )
        start, end = start + trim_start, start + trim_stop
    while start < end:
        _append_run(runs, row_start + stop, row_start + start, 0)
        stop = end
        if has_gaps:
            stop = start
            while stop < inside_stop and inside[stop]:
                stop += 1
        _append_run(runs, row_start + start, row_start + stop, 1)
        for axis in range(first_axis, 3 if start > packed_count else 0):
            run_points = points[axis, offset + start : offset + stop]
            packed = points[axis, offset + packed_count :]
            for i in range(len(run_points)):
                packed[i] = run_points[i]
        packed_count += stop - start
        start = stop
        while start < inside_stop and not inside[start]:
            start += 1
    _append_run(runs, row_start + stop, row_start + width, 0)
    return packed_count


@compile_kernel
def compute_source_points(
    affine: Array,
    coefficients: Array,
    taps: Array,
    weights: Array,
    output_shape: Shape,
    source_shape: Shape,
    border_codes: Shape,
    bounds: Array,
    row_spans: Array,
    origin: Shape,
    z_range: tuple[int, int],
    y_range: tuple[int, int],
    plane: Array,
    inside: Array,
    points: Array,
    runs: Array,
) -> int:
    """Write the `points` and `runs` of the output tile `z_range` by `y_range`, and return the point count.

    `coefficients` is a spline shaped (3, y nodes, z nodes, x), already evaluated along x and including the
    x term of `affine`. `taps` and `weights` evaluate it; they have a row per output slice, then a row per
    output y. Points outside `bounds` are omitted. The others are mirrored or clamped into the source
    according to `border_codes`, and are relative to `origin`. `plane` and `inside` are scratch buffers.
    """
    depth, height, width = output_shape
    has_fill_border = (
        border_codes[0] == BORDER_FILL or border_codes[1] == BORDER_FILL or border_codes[2] == BORDER_FILL
    )
    first_axis = 0 if source_shape[0] > 1 or border_codes[0] == BORDER_FILL else 1  # A 2D image needs no z.
    end_taps = taps[depth + y_range[0]], taps[depth + y_range[1] - 1]
    point_count = runs[0, 0] = 0
    for z in range(z_range[0], z_range[1]):
        for axis in range(first_axis, 3):
            for node in range(min(end_taps), max(end_taps) + 4):
                _blend_four_rows(plane[axis, node], coefficients[axis, node], taps[z], weights[z], float32(0))
        for y in range(y_range[0], y_range[1]):
            for axis in range(first_axis, 3):
                base = float32(affine[axis, 0] * z + affine[axis, 1] * y + affine[axis, 3])
                _blend_four_rows(
                    points[axis, point_count:], plane[axis], taps[depth + y], weights[depth + y], base
                )
            row_start = ((z - z_range[0]) * height + y) * width
            if has_fill_border:
                point_count += _pack_row(
                    points,
                    point_count,
                    width,
                    bounds,
                    source_shape,
                    row_spans,
                    inside,
                    runs,
                    row_start,
                    first_axis,
                )
            else:
                _append_run(runs, row_start, row_start + width, 1)
                point_count += width
    for axis in range(0 if source_shape[0] > 1 else 1, 3):  # No kernel reads the z of a 2D image.
        positions = points[axis, :point_count]
        last, offset = float32(source_shape[axis] - 1), float32(origin[axis])
        if last == 0:
            for i in range(point_count):
                positions[i] = 0
        elif border_codes[axis] == BORDER_MIRROR:
            period = last + last
            frequency = float32(1) / period
            for i in range(point_count):
                positions[i] = min(abs(positions[i] - period * np.rint(positions[i] * frequency)), last)
        else:
            for i in range(point_count):
                positions[i] = min(max(positions[i], float32(0)), last) - offset
    return point_count


@compile_kernel
def unpack_runs(packed: Array, runs: Array, fill: Array, out: Array) -> None:
    """Copy the `packed` values to the interpolated `runs` of `out`, and write `fill` to the other runs."""
    fill_value, offset = fill[0], 0
    for run in range(1, runs[0, 0] + 1):
        target, source = out[runs[run, 0] : runs[run, 1]], packed[offset:]
        if runs[run, 2]:
            for i in range(len(target)):
                target[i] = source[i]
            offset += len(target)
        else:
            for i in range(len(target)):
                target[i] = fill_value
