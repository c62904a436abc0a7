"""Compiled kernels that filter a volume along one axis at a time.

Replay depends on the arithmetic of this module, including its order of operations.
"""

from typing import Any

from numpy import uint32

from augctl.core.grid import Array
from augctl.resampling.jit import compile_inline, compile_kernel


@compile_inline
def _mirror_index(index: int, length: int) -> int:
    if 0 <= index < length or length == 1:
        return index if length > 1 else 0
    index = abs(index) % (2 * length - 2)
    return min(index, 2 * length - 2 - index)


@compile_inline
def _sum_weighted_lines(
    values: Array, first: int, length: int, stride: int, weights: Array, zero: Any, sums: Array
) -> None:
    """Write the weighted sum of consecutive lines of `values`, from line `first`, to `sums`.

    There are `length` lines, `stride` items apart, and they are mirrored at both ends. `zero` is passed at
    run time so that the compiler cannot remove it, which fixes the order in which the sum is rounded.
    """
    a = values[_mirror_index(first, length) * stride :]
    b = values[_mirror_index(first + 1, length) * stride :]
    c = values[_mirror_index(first + 2, length) * stride :]
    wa, wb, wc = weights[0], weights[1], weights[2]
    if len(weights) == 3:
        for i in range(len(sums)):
            sums[i] = zero + wa * a[i] + wb * b[i] + wc * c[i]
        return
    # Most blurs have five taps, which take one pass. Further taps are added in pairs.
    d = values[_mirror_index(first + 3, length) * stride :]
    e = values[_mirror_index(first + 4, length) * stride :]
    wd, we = weights[3], weights[4]
    for i in range(len(sums)):
        sums[i] = zero + wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i] + we * e[i]
    for tap in range(5, len(weights), 2):
        a = values[_mirror_index(first + tap, length) * stride :]
        b = values[_mirror_index(first + tap + 1, length) * stride :]
        wa, wb = weights[tap], weights[tap + 1]
        for i in range(len(sums)):
            sums[i] = sums[i] + wa * a[i] + wb * b[i]


@compile_inline
def _filter_line(
    values: Array, centre: int, length: int, stride: int, weights: Array, zero: Any, out: Array
) -> None:
    if len(weights) > 1:
        _sum_weighted_lines(values, centre - len(weights) // 2, length, stride, weights, zero, out)
    else:
        line = values[centre * stride :]
        for i in range(len(out)):
            out[i] = line[i]


@compile_kernel
def convolve_separable(
    values: Array, weights: tuple[Array, Array, Array], zero: Any, plane: Array, line: Array, out: Array
) -> None:
    """Filter along z, y and x in turn, with mirrored borders and an odd number of `weights` per axis.

    `values` is the flattened input, and `out` is shaped (z, y, x). `plane` and `line` are scratch buffers.
    """
    depth, height, width = out.shape
    radius = len(weights[2]) // 2
    for z in range(depth):
        for y in range(height if len(weights[0]) > 1 else 0):
            row = plane[y * width : (y + 1) * width]
            _filter_line(values[y * width :], z, depth, height * width, weights[0], zero, row)
        rows = plane if len(weights[0]) > 1 else values[z * height * width :]
        for y in range(height):
            _filter_line(rows, y, height, width, weights[1], zero, line[radius : radius + width])
            for i in range(radius):
                line[i] = line[radius + _mirror_index(i - radius, width)]
                line[radius + width + i] = line[radius + _mirror_index(width + i, width)]
            _filter_line(line, radius, len(line), 1, weights[2], zero, out[z, y])


@compile_kernel
def interpolate_rows(values: Array, cells: Array, fractions: Array, out: Array) -> None:
    """Interpolate each row of the 2D array `values` as `interpolate_axis` does.

    Four rows at a time share the loads of `cells` and `fractions`. The last group may repeat a row.
    """
    step, last = uint32(min(1, values.shape[1] - 1)), len(out) - 1
    for first in range(0, len(out), 4):
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        a, b, c, d = values[first], values[second], values[third], values[fourth]
        out_a, out_b, out_c, out_d = out[first], out[second], out[third], out[fourth]
        for i in range(len(cells)):
            left, right, fraction = cells[i], cells[i] + step, fractions[i]
            out_a[i], out_b[i], out_c[i], out_d[i] = (
                a[left] + fraction * (a[right] - a[left]),
                b[left] + fraction * (b[right] - b[left]),
                c[left] + fraction * (c[right] - c[left]),
                d[left] + fraction * (d[right] - d[left]),
            )


@compile_kernel
def interpolate_axis(values: Array, cells: Array, fractions: Array, out: Array) -> None:
    """Interpolate the 3D array `values` linearly along axis 1, at the positions `cells + fractions`."""
    step = min(1, values.shape[1] - 1)
    for outer in range(len(out)):
        for index in range(len(cells)):
            lower, upper = values[outer, cells[index]], values[outer, cells[index] + step]
            row, fraction = out[outer, index], fractions[index]
            for i in range(len(row)):
                row[i] = lower[i] + fraction * (upper[i] - lower[i])
