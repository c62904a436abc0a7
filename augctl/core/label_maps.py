"""Select, count and remap the classes of a label map, which is an array of class ids."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from augctl.core.grid import Array, Box, find_wide_axes, to_slices

CHUNK_VOXEL_COUNT = 2**18  # Processing this many voxels at a time keeps temporary arrays small.
# The class id of a colour is this plus its 0xRRGGBB. That of a grey is its grey value. Replay depends on it.
COLOUR_CLASS_OFFSET = 1 << 24
MAX_SLICE_RADIUS = 2  # Slices are often thick, so more distant ones are no neighbours. Replay depends on it.


def is_colour_class(class_id: int) -> bool:
    return class_id >> 24 == 1


def pack_colours(voxels: Array) -> Array:
    """Return the class id of each 8-bit colour on the last axis of `voxels`."""
    red, green, blue = (voxels[..., band].astype(np.uint32) for band in range(3))
    return np.where((red == green) & (red == blue), red, COLOUR_CLASS_OFFSET | red << 16 | green << 8 | blue)


def unpack_colours(class_ids: Sequence[int] | Array) -> Array:
    """Return the red, green and blue of each class id as floats, shaped (n, 3)."""
    ids = np.asarray(class_ids, np.int64)[:, None]
    return np.where(ids >> 24 == 1, ids >> (16, 8, 0) & 255, ids).astype(np.float64)


def find_interior_voxels(label: Array) -> Array:
    """Return the mask of the voxels that equal their 3 x 3 neighbourhood and, in a volume, the next slice."""
    is_interior = np.zeros(label.shape, bool)
    centres = label[:, :, 1:-1]
    is_constant = (centres == label[:, :, :-2]) & (centres == label[:, :, 2:])
    equals_next_row = centres[:, 1:] == centres[:, :-1]
    equals_next_row &= is_constant[:, 1:] & is_constant[:, :-1]
    is_interior[:, 1:-1, 1:-1] = equals_next_row[:, 1:] & equals_next_row[:, :-1]
    if len(label) > 1:
        equals_next_slice = label[1:] == label[:-1]
        is_interior[:-1] &= equals_next_slice
        is_interior[-1] &= equals_next_slice[-1]
    return is_interior


def gather_neighbours(arrays: Sequence[Array], flat_indices: Array, radii: Sequence[int]) -> list[Array]:
    """Return the neighbours of some voxels in each of `arrays`, shaped (neighbour, voxel).

    They lie at each of `radii` in the eight directions within a slice and, in a volume, along z.
    """
    shape = arrays[0].shape
    directions = [(0, y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
    directions += [(-1, 0, 0), (1, 0, 0)] if shape[0] > 1 else []
    offsets = np.concatenate([np.multiply(directions, radius) for radius in radii])
    offsets = offsets[np.abs(offsets[:, 0]) <= MAX_SLICE_RADIUS]
    coordinates = np.unravel_index(flat_indices, shape)
    neighbours = [offsets[:, axis, None] + coordinates[axis] for axis in range(3)]
    indices = np.ravel_multi_index(neighbours, shape, mode="clip")
    return [array.ravel()[indices] for array in arrays]


def make_class_mask(label: Array, class_ids: Sequence[int]) -> Array:
    """Return `np.isin(label, class_ids)`, computed in a way that is faster for a few ids."""
    mask: Array = label == class_ids[0] if len(class_ids) else np.zeros(label.shape, bool)
    for class_id in class_ids[1:]:
        mask |= label == class_id
    return mask


def make_mask_without_class(label: Array, class_id: int | None) -> Array:
    """Return `label != class_id`. None is a special case, as NumPy would convert every voxel to an object."""
    return np.ones(label.shape, bool) if class_id is None else np.asarray(label != class_id)


def count_classes(label: Array, box: Box | None, background: int) -> dict[int, int]:
    """Return the voxel count of each class, in order of class id.

    Voxels outside `box`, or all voxels if it is None, count as `background` and are not read.
    """
    counts: dict[int, int] = {}
    crop = label[to_slices(box)] if box else label[:0]
    chunk_depth = max(1, CHUNK_VOXEL_COUNT // label[0].size)
    for start in range(0, len(crop), chunk_depth):
        chunk = crop[start : start + chunk_depth].ravel()
        # Label maps have long runs of one class, so counting runs is much faster than sorting voxels.
        run_starts = np.flatnonzero(np.append(True, chunk[1:] != chunk[:-1]))
        class_ids, inverse = np.unique(chunk[run_starts], return_inverse=True)
        chunk_counts = np.bincount(inverse, np.diff(run_starts, append=len(chunk)))
        for class_id, count in zip(class_ids.tolist(), chunk_counts.tolist(), strict=True):
            counts[class_id] = counts.get(class_id, 0) + int(count)
    if crop.size < label.size:
        counts[background] = counts.get(background, 0) + label.size - crop.size
    return dict(sorted(counts.items()))


def find_values(label: Array) -> set[int]:
    """Return the distinct values of a label or a mask of any shape. Only the first of each run is sorted."""
    flat, values = label.reshape(-1), set()
    for start in range(0, len(flat), CHUNK_VOXEL_COUNT):
        chunk = flat[start : start + CHUNK_VOXEL_COUNT]
        values.update(np.unique(chunk[np.append(True, chunk[1:] != chunk[:-1])]).tolist())
    return values


def count_border_classes(label: Array) -> dict[int, int]:
    """Return the voxel count of each class on the border, without the end slices of a thin stack."""
    border = np.concatenate([label.take((0, -1), axis).ravel() for axis in find_wide_axes(label.shape)])
    return count_classes(border[None, None], ((0, 0, 0), (1, 1, len(border))), 0)


def iter_new_instance_ids(last_id: int, ignore_id: int | None) -> Iterator[int]:
    """Yield the ids above `last_id` in order, except `ignore_id`, which marks unannotated voxels."""
    return (instance_id for instance_id in itertools.count(last_id + 1) if instance_id != ignore_id)


def remap_classes(label: Array, mapping: Mapping[int, object], dtype: np.dtype[Any]) -> Array:
    """Replace each class id by its value in `mapping`, which must contain every id in `label`."""
    class_ids = sorted(mapping)
    values = np.array([mapping[class_id] for class_id in class_ids], dtype)
    if label.dtype.kind == "u" and label.itemsize <= 2:  # A dense lookup table is small for these dtypes.
        indices = np.searchsorted(class_ids, np.arange(min(class_ids[-1], 2 ** (8 * label.itemsize)) + 1))
        return np.asarray(values[indices].take(label, axis=0))
    return np.asarray(values.take(np.searchsorted(class_ids, label), axis=0))
