"""Assign fringe voxels to classes, and distinguish them from soft labels and from an image's intensities."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from augctl.core.errors import DataError
from augctl.core.grid import Array, find_bounding_box
from augctl.core.label_maps import (
    CHUNK_VOXEL_COUNT,
    count_classes,
    find_interior_voxels,
    gather_neighbours,
    pack_colours,
    remap_classes,
    unpack_colours,
)
from augctl.core.remedies import Remedy
from augctl.io import class_inventory
from augctl.io.class_inventory import BINARY_FOREGROUND_VALUES as BINARY_FOREGROUND_VALUES
from augctl.io.class_inventory import MAX_SAMPLED_VOXELS, NOISE_FRACTION, get_white_level, measure_distances

# Replay depends on these values, which are judgements.
# An intermediate voxel of an edge is at most this many voxels from a class. It allows for a mask that was
# enlarged eightfold with linear interpolation.
EDGE_RADIUS = 4
# The same for floats, which are usually probabilities. Resampling to a similar resolution stays within it.
FLOAT_EDGE_RADIUS = 1
# A label is soft if over this fraction of its intermediate voxels, and over this count, lie on no edge.
MAX_OFF_EDGE_FRACTION, MAX_OFF_EDGE_VOXELS = 0.1, 16
# It is also soft if they are over this multiple of the foreground's voxels, and over this count.
MAX_INTERMEDIATE_RATIO, MAX_CORELESS_VOXELS = 10, 1000
MIN_EXACT_FRACTION = 0.4  # More than this fraction of an anti-aliased mask's voxels are exactly a class.

# A label with at most this many classes is never rejected as continuous. The value is a judgement.
MAX_UNCHECKED_CLASSES = 16
# A class is scattered if a smaller fraction of its voxels equal their neighbour along x. Over the whole
# foreground of label files from 15 public datasets, that fraction measured at least 0.67.
MIN_EQUAL_NEIGHBOUR_FRACTION = 0.3
# A label is continuous if over this fraction of its classes are scattered. The value is a judgement.
MAX_SCATTERED_CLASS_FRACTION = 0.8
# Up to this many scattered voxels with consecutive ids are point annotations. The value is a judgement.
MAX_POINT_ANNOTATION_VOXELS = 200


def count_values(label: Array) -> dict[int, int]:
    return count_classes(label, find_bounding_box(label), 0)


def assign_nearest_classes(label: Array, values: Collection[int], class_ids: Sequence[int]) -> Array:
    """Return `label`, which has `values`, with each fringe voxel set to the nearest of `class_ids`."""
    class_colours = unpack_colours(class_ids)
    nearest_ids = np.take(class_ids, _compute_squared_distances(list(values), class_colours).argmin(axis=1))
    dtype = np.result_type(*map(np.min_scalar_type, class_ids))
    classes = remap_classes(label, dict(zip(values, nearest_ids.tolist(), strict=True)), dtype)
    if len(class_ids) > 2:
        _remove_false_rims(classes, label, class_ids)
    return classes


def _compute_squared_distances(values: Sequence[int] | Array, class_colours: Array) -> Array:
    colours = unpack_colours(values)
    return np.stack([((colours - colour) ** 2).sum(axis=1) for colour in class_colours], axis=1)


def _remove_false_rims(classes: Array, label: Array, class_ids: Sequence[int]) -> None:
    """Where a blend of two classes resembles a third, set `classes` to the nearer of those two."""
    is_fringe = classes != label
    indices = np.flatnonzero(~find_interior_voxels(classes))
    neighbours, are_fringe = gather_neighbours([label, is_fringe], indices, [1])
    # A blend may equal a class by chance, but then it is isolated among fringe voxels.
    is_isolated = ((neighbours == label.ravel()[indices]).sum(axis=0) < 2) & are_fringe.any(axis=0)
    indices = indices[is_fringe.ravel()[indices] | is_isolated]
    is_certain = np.ones(label.shape, bool)
    np.put(is_certain, indices, False)
    class_colours = unpack_colours(class_ids)
    noise = NOISE_FRACTION * get_white_level(class_ids)
    new_ids = []
    for chunk in np.array_split(indices, 1 + len(indices) // MAX_SAMPLED_VOXELS):
        neighbours, are_certain = gather_neighbours([classes, is_certain], chunk, range(1, EDGE_RADIUS + 1))
        is_nearby = np.stack([(are_certain & (neighbours == value)).any(axis=0) for value in class_ids], 1)
        values = label.ravel()[chunk]
        colours, nearby_colours = unpack_colours(values), class_colours[None].repeat(len(chunk), axis=0)
        is_blend = colours >= nearby_colours.min(axis=1, where=is_nearby[..., None], initial=np.inf) - noise
        is_blend &= colours <= nearby_colours.max(axis=1, where=is_nearby[..., None], initial=-np.inf) + noise
        distances = np.where(is_nearby, _compute_squared_distances(values, class_colours), np.inf)
        nearest_ids = np.take(class_ids, distances.argmin(axis=1))
        new_ids.append(np.where(is_blend.all(axis=1), nearest_ids, classes.ravel()[chunk]))
    np.put(classes, indices, np.concatenate(new_ids))


def is_soft_label(
    label: Array, counts: Mapping[int, int], class_ids: Sequence[int], edge_radius: int = EDGE_RADIUS
) -> bool:
    """Return whether the values of `label` that lie between `class_ids` fill areas, and not only edges.

    `counts` has the voxel count of each value, and `class_ids` is sorted.
    """
    values = np.array(list(counts))
    noise = NOISE_FRACTION * get_white_level(class_ids)
    intermediate_values = values[measure_distances(values, class_ids) > noise]
    if not len(intermediate_values):
        return False
    is_intermediate = np.isin(label, intermediate_values)
    indices = np.flatnonzero(is_intermediate)
    # An image with a constant background has few voxels near its maximum, and so has no foreground class.
    foreground_values = values[measure_distances(values, class_ids[1:]) <= noise]
    foreground_count = sum(counts[value] for value in foreground_values.tolist())
    if len(indices) > max(MAX_CORELESS_VOXELS, MAX_INTERMEDIATE_RATIO * foreground_count):
        return True
    indices = indices[:: 1 + len(indices) // MAX_SAMPLED_VOXELS]
    [are_intermediate] = gather_neighbours([is_intermediate], indices, range(1, edge_radius + 1))
    # JPEG's ringing is flat too, but stays close to a class, in proportion to their contrast.
    contrast = np.ptp(unpack_colours(class_ids)) / get_white_level(class_ids)
    is_distant = measure_distances(label.ravel()[indices], class_ids) > noise * (1 + contrast)
    is_flat = class_inventory.find_flat_voxels(label, indices, noise)
    is_off_edge = are_intermediate.all(axis=0) | (is_flat & is_distant)
    return bool(is_off_edge.sum() > max(MAX_OFF_EDGE_FRACTION * len(indices), MAX_OFF_EDGE_VOXELS))


def make_soft_label_error(actual: str, max_value: float) -> DataError:
    """Return the error for a label with the values `actual`. The remedy is the middle of their range."""
    midpoints = ((2, 0.5), (100, 50), (512, 128), (2**15, max_value // 2))
    threshold = next((midpoint for limit, midpoint in midpoints if max_value <= limit), 2**15)
    remedies = [
        Remedy("if it is a probability map or a mean of raters, to binarize it", {"threshold": threshold}),
        Remedy("otherwise, check whether image and label are swapped"),
    ]
    return DataError(
        f"it contains {actual}, but a label must consist of regions of one class", remedies=remedies
    )


def check_not_continuous(classes: Array, voxel_counts: Mapping[int, int]) -> None:
    """Raise `DataError` if the integers in `classes` are intensities, which rarely equal their neighbours.

    `classes` is shaped (z, y, x), and `voxel_counts` has an entry for each of its values.
    """
    if len(voxel_counts) <= MAX_UNCHECKED_CLASSES:
        return
    subsample = classes[:: max(1, classes.size // CHUNK_VOXEL_COUNT)]
    left, right = subsample[..., :-1], subsample[..., 1:]
    values, value_indices, counts = np.unique(right.ravel(), return_inverse=True, return_counts=True)
    equal_neighbour_counts = np.bincount(value_indices, (right == left).ravel())
    is_scattered = equal_neighbour_counts < MIN_EQUAL_NEIGHBOUR_FRACTION * counts
    # Nearly consecutive values may be instance ids, and an instance may be thin or a single voxel.
    if np.ptp(values) < 2 * len(values):
        is_scattered &= counts[is_scattered].sum() > MAX_POINT_ANNOTATION_VOXELS
    elif subsample.shape[1] > 1:  # Along a straight edge, intermediate values repeat in x but not also in y.
        inner = subsample[:, 1:, 1:]
        equals_both = (inner == subsample[:, :-1, 1:]) & (inner == subsample[:, 1:, :-1])
        inner_indices = value_indices.reshape(right.shape)[:, 1:]
        equals_both_counts = np.bincount(inner_indices.ravel(), equals_both.ravel(), len(counts))
        is_scattered |= equals_both_counts < MIN_EQUAL_NEIGHBOUR_FRACTION / 2 * counts
    if is_scattered.sum() > max(MAX_UNCHECKED_CLASSES, MAX_SCATTERED_CLASS_FRACTION * len(counts)):
        actual = f"{len(voxel_counts):,} continuous values that change from voxel to voxel"
        raise make_soft_label_error(actual, max(voxel_counts))


def is_label_like(voxels: Array, is_lossy: bool) -> bool:
    """Return whether `voxels`, shaped (z, y, x, bands), is piecewise constant, as no acquired image is."""
    voxels = np.nan_to_num(voxels[:: max(1, len(voxels) // 16)])
    grey = voxels.max(axis=-1)
    if is_lossy:
        return _is_antialiased_mask(voxels, grey, is_lossy) or len(np.unique(grey)) <= 2
    # Consider only the voxels beside a change of value, because an image may also have a constant background.
    changes = (voxels[:, :, 1:] != voxels[:, :, :-1]).any(axis=-1)
    consecutive_count = np.count_nonzero(changes[..., 1:] & changes[..., :-1])
    if consecutive_count <= 0.5 * np.count_nonzero(changes) or len(np.unique(grey)) <= 4:
        return True
    return _is_antialiased_mask(voxels, grey, is_lossy)


def _is_antialiased_mask(voxels: Array, grey: Array, is_lossy: bool) -> bool:
    """Return whether most of `voxels` are regions of several classes, and the others are their edges."""
    if voxels.dtype == np.uint8 and voxels.shape[-1] >= 3:
        label = pack_colours(voxels)
    elif grey.dtype.kind == "f":
        label = np.rint(grey.clip(0, 2**16) * (255 if grey.max() < 2 else 1)).astype(np.int32)
    else:
        label = grey
    # This rejects most images cheaply: they are noisy wherever they are not background.
    is_repeated = (label[:, 1:, 1:] == label[:, 1:, :-1]) & (label[:, 1:, 1:] == label[:, :-1, 1:])
    if np.count_nonzero(is_repeated) <= MIN_EXACT_FRACTION * is_repeated.size:
        return False
    counts = count_values(label)
    class_ids = class_inventory.infer_classes([class_inventory.take_inventory(label, counts, is_lossy)])
    noise = NOISE_FRACTION * get_white_level(class_ids)
    if not class_ids or measure_distances(class_ids, counts).max() > noise:
        return False
    return not is_soft_label(label, counts, class_ids)
