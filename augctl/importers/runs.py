"""Binary masks as runs of voxels, so that a structure's size in memory grows with its outline only.

`Runs` is an int64 array shaped (n, 2). Each row has the start and the stop of a run, as indices into the
flattened (z, y, x) grid. The rows are sorted, and do not touch.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from isal import isal_zlib
from numpy.typing import DTypeLike

from augctl.core.grid import Array, Shape, find_bounding_box, list_box_corners, to_slices
from augctl.resampling.geometry import apply_affine

type Runs = Array

NO_RUNS: Runs = np.empty((0, 2), np.int64)


def merge_runs(parts: Iterable[Array]) -> Runs:
    """Return the union of `parts`, whose rows may be unsorted, empty or overlapping."""
    rows = np.concatenate([NO_RUNS, *parts])
    rows = rows[rows[:, 0] < rows[:, 1]]
    if not len(rows):
        return NO_RUNS
    starts, stops = np.sort(rows[:, 0]), np.sort(rows[:, 1])
    is_gap = starts[1:] > stops[:-1]
    return np.stack([starts[np.r_[True, is_gap]], stops[np.r_[is_gap, True]]], axis=1)


def subtract_runs(runs: Runs, removed: Runs) -> Runs:
    bounds = np.union1d(runs, removed)
    is_kept = contains_indices(runs, bounds[:-1]) & ~contains_indices(removed, bounds[:-1])
    return merge_runs([np.stack([bounds[:-1][is_kept], bounds[1:][is_kept]], axis=1)])


def contains_indices(runs: Runs, indices: Array) -> Array:
    return np.asarray(np.searchsorted(runs.reshape(-1), indices, "right") % 2 == 1)


def count_voxels(runs: Runs) -> int:
    return int((runs[:, 1] - runs[:, 0]).sum())


def count_shared_voxels(masks: Iterable[Runs]) -> int:
    """Return by how many voxels the total size of `masks` exceeds that of their union."""
    masks = list(masks)
    return sum(map(count_voxels, masks)) - count_voxels(merge_runs(masks))


def encode_mask(mask: Array, shape: Shape | None = None, origin: Shape = (0, 0, 0)) -> Runs:
    """Return the runs of a boolean (z, y, x) `mask` that starts at `origin` in a grid of `shape`.

    Voxels outside the grid are dropped. By default, the grid is the mask's own.
    """
    size = np.array(shape or mask.shape)
    low = np.clip(np.negative(origin), 0, mask.shape)
    mask = mask[*map(slice, low, np.maximum(size - origin, low), strict=True)]
    if not (box := find_bounding_box(mask)):
        return NO_RUNS
    edges = np.diff(mask[to_slices(box)], axis=2, prepend=False, append=False)
    z, y, x = np.unravel_index(np.flatnonzero(edges), edges.shape) + (low + origin + box[0])[:, None]
    return merge_runs([((z * size[1] + y) * size[2] + x).reshape(-1, 2)])


def encode_values(values: Array) -> dict[int, Runs]:
    """Return the runs of each nonzero value of an integer array, in one pass."""
    flat = values.reshape(-1)
    bounds = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1, flat.size]
    run_values = flat[bounds[:-1]]
    order = np.argsort(run_values, kind="stable")
    distinct_values, offsets = np.unique(run_values[order], return_index=True)
    groups = np.split(np.stack([bounds[:-1], bounds[1:]], axis=1)[order], offsets[1:])
    return {int(value): runs for value, runs in zip(distinct_values, groups, strict=True) if value}


def encode_counts(counts: Iterable[int], voxel_count: int) -> Runs:
    """Return the runs for the lengths of alternating background and foreground, which fill `voxel_count`."""
    lengths = np.array(list(counts), np.int64)
    if not (lengths.size and lengths.min() >= 0 and sum(lengths.tolist()) == voxel_count):
        raise ValueError(f"the run lengths of a mask do not add up to its {voxel_count:,} pixels")
    return merge_runs([np.cumsum(lengths)[: len(lengths) // 2 * 2].reshape(-1, 2)])


class RunPainter:
    """Decodes any index range of a label map, whose classes are disjoint."""

    def __init__(self, runs_by_value: Mapping[int, Runs], dtype: DTypeLike) -> None:
        runs = np.concatenate([NO_RUNS, *runs_by_value.values()])
        values = np.repeat(list(runs_by_value), list(map(len, runs_by_value.values())))
        order = np.argsort(runs[:, 0])
        self._bounds = runs[order].reshape(-1)
        self._values = np.zeros(len(self._bounds) + 1, dtype)  # of the interval that ends at each bound
        self._values[1::2] = values[order]

    def decode_chunk(self, start: int, shape: tuple[int, ...]) -> Array:
        """Return the values from index `start`, in `shape`. A constant chunk is a broadcast value."""
        stop = start + math.prod(shape)
        first, last = np.searchsorted(self._bounds, (start, stop - 1), "right")
        if first == last:
            return np.broadcast_to(self._values[first], shape)
        lengths = np.diff(np.r_[start, self._bounds[first:last], stop])
        return np.repeat(self._values[first : last + 1], lengths).reshape(shape)


def resample_runs(runs: Runs, source_shape: Shape, index_map: Array, shape: Shape) -> Runs:
    """Resample by nearest neighbour onto a grid of `shape`, whose indices `index_map` takes to the source."""
    if not len(runs):
        return NO_RUNS
    ends = np.array(
        np.unravel_index(np.subtract(runs, (0, 1)), source_shape)
    )  # (axis, run, first or last voxel)
    low, high = ends.min(axis=(1, 2)), ends.max(axis=(1, 2))
    for axis in (1, 2):  # A run that continues in the next row or slice spans the later axes.
        if (ends[:axis, :, 0] != ends[:axis, :, 1]).any():
            low[axis], high[axis] = 0, source_shape[axis] - 1
    corners = apply_affine(np.linalg.inv(index_map), list_box_corners(low - 0.5, high + 0.5))
    start = np.clip(np.floor(corners.min(axis=1)), 0, shape).astype(int)
    stop = np.clip(np.ceil(corners.max(axis=1)) + 1, 0, shape).astype(int)
    rows, columns = np.ogrid[start[1] : stop[1], start[2] : stop[2]]
    parts = []
    for z in range(start[0], stop[0]):
        indices, is_inside = np.int64(0), np.True_
        for (per_slice, per_row, per_column, offset), length in zip(index_map, source_shape, strict=False):
            coordinates = np.floor(per_slice * z + offset + 0.5 + per_row * rows + per_column * columns)
            is_inside = is_inside & (coordinates >= 0) & (coordinates < length)
            indices = indices * length + coordinates.astype(np.int64)
        mask = is_inside & contains_indices(runs, np.asarray(indices))
        parts.append(encode_mask(mask[None], shape, (z, start[1], start[2])))
    return merge_runs(parts)


def list_occupied_slices(runs: Runs, shape: Shape) -> Array:
    slice_runs = merge_runs([(runs - (0, 1)) // math.prod(shape[1:]) + (0, 1)])
    return np.flatnonzero(contains_indices(slice_runs, np.arange(shape[0])))


def pack_runs(runs: Runs) -> bytes:
    """Compress `runs`, because those of every case are kept until the classes are known."""
    return isal_zlib.compress(np.diff(runs.reshape(-1), prepend=0).tobytes(), 1)


def unpack_runs(data: bytes) -> Runs:
    return np.cumsum(np.frombuffer(isal_zlib.decompress(data), np.int64)).reshape(-1, 2)
