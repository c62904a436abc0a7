"""Compiled kernels for per-voxel operations: lookup tables, rounding, colour mixing and masking.

Arrays are one-dimensional unless a docstring gives their shape.
Replay depends on the arithmetic of this module, including its order of operations.
"""

from typing import Any

import numpy as np
from numpy import uint64

from augctl.core.grid import Array
from augctl.resampling.jit import compile_kernel

BLOCK_VOXELS = 32  # `pack_blocks` keeps or skips this many voxels together.


@compile_kernel
def apply_lookup_table(values: Array, table: Array, first_value: int, out: Array) -> None:
    """Write `table[values - first_value]` to `out`, which may be `values`.

    A value outside the table gets the last entry.
    """
    last_index = uint64(len(table) - 1)
    for i in range(len(values)):
        out[i] = table[min(uint64(values[i] - first_value), last_index)]


@compile_kernel
def restore_masked(original: Array, mask: Array, values: Array) -> None:
    """Copy `original` to `values` where `mask` is true."""
    for i in range(len(values)):
        old, new = original[i], values[i]
        values[i] = old if mask[i] else new


@compile_kernel
def is_all_finite(values: Array) -> bool:
    is_finite = True
    for i in range(len(values)):
        is_finite &= values[i] - values[i] == 0
    return is_finite


@compile_kernel
def round_to_integers(values: Array, limits: Array, out: Array) -> bool:
    """Clip `values` to `limits` and round them into the integers `out`. Return whether all were finite."""
    low, high, is_finite = limits[0], limits[1], True
    for i in range(len(values)):
        is_finite &= values[i] - values[i] == 0
        value = np.rint(min(max(values[i], low), high))
        if out.itemsize < 4:  # Conversion to a narrow integer is fastest through int32.
            out[i] = np.int32(value)
        else:
            out[i] = value
    return is_finite


@compile_kernel
def mix_colours(rgb: Array, matrix: Array, zero: Any, out: Array) -> None:
    """Write `matrix.T @ rgb` to `out`. `rgb` and `out` are shaped (3, n).

    `zero` fixes the order of rounding, as in `filter_kernels._sum_weighted_lines`.
    """
    red, green, blue = rgb[0], rgb[1], rgb[2]
    for start in range(0, len(red), 1024):
        r, g, b = red[start : start + 1024], green[start:], blue[start:]
        for band in range(3):
            wr, wg, wb, out_block = matrix[0, band], matrix[1, band], matrix[2, band], out[band, start:]
            for i in range(len(r)):
                out_block[i] = zero + wr * r[i] + wg * g[i] + wb * b[i]


@compile_kernel
def pack_blocks(values: Array, fill: Any, packed: Array, starts: Array) -> int:
    """Copy the blocks of `values` that are not all `fill`, and the final partial block, to `packed`.

    `starts` receives the index in `values` of each packed block. Return the number of packed voxels.
    """
    packed_count, tail_start = 0, len(values) // BLOCK_VOXELS * BLOCK_VOXELS
    for start in range(0, tail_start, BLOCK_VOXELS):
        has_foreground = False
        for i in range(BLOCK_VOXELS):
            has_foreground |= values[uint64(start + i)] != fill
        if has_foreground:
            starts[packed_count // BLOCK_VOXELS] = start
            for i in range(BLOCK_VOXELS):
                packed[uint64(packed_count + i)] = values[uint64(start + i)]
            packed_count += BLOCK_VOXELS
    starts[packed_count // BLOCK_VOXELS] = tail_start
    for i in range(len(values) - tail_start):
        packed[packed_count + i] = values[tail_start + i]
    return packed_count + len(values) - tail_start


@compile_kernel
def unpack_blocks(packed: Array, fill: Any, starts: Array, values: Array) -> None:
    """Copy the blocks of `packed` back to `values`, except where `values` equals `fill`."""
    for offset in range(0, len(packed), BLOCK_VOXELS):
        block, target = packed[offset : offset + BLOCK_VOXELS], values[starts[offset // BLOCK_VOXELS] :]
        for i in range(len(block)):
            old, new = target[i], block[i]
            target[i] = old if old == fill else new
