"""Measure a case's label without decoding its images. `label_values` interprets the results."""

from collections import Counter
from pathlib import Path

import numpy as np
from msgspec import Struct

from augctl.core.cache import Caches
from augctl.core.case import list_frame_labels
from augctl.core.errors import DataError
from augctl.core.grid import Array, find_bounding_box
from augctl.core.label_maps import count_border_classes, count_classes, gather_neighbours
from augctl.io import labels
from augctl.io.case_files import HashedFiles
from augctl.io.case_reader import read_labels
from augctl.io.class_inventory import (
    MAX_RATER_COUNT,
    MAX_SAMPLED_VOXELS,
    MIN_GREY_LEVEL,
    FileInventory,
    are_vote_fractions,
)

VOID_VALUE = 255  # PASCAL VOC and many tools after it mark unlabelled pixels with this value.
# A rim is wider than a voxel if more than this fraction of it shares no face with 0. Masks that were shrunk
# by averaging have up to 0.04, and means of masks that differ by one voxel 0.16 or more.
MIN_INNER_RIM_FRACTION = 0.08
DIAGONAL_NEIGHBOURS = [0, 2, 5, 7]  # indices in the result of `gather_neighbours`
# Grey levels are thin if a smaller fraction of their voxels have only equal neighbours. It is a judgement.
MAX_THIN_INTERIOR_FRACTION = 0.1
MAX_NOISY_VALUES = 256  # Of a noisy colour mask's thousands of values, only this many are reported.


class LabelTask(Struct, frozen=True):
    root: str
    files: HashedFiles


class VoidStats(Struct, frozen=True):
    """Where `VOID_VALUE` lies in a label that has class numbers too."""

    boundary_count: int = 0  # the voxel faces between a class other than 0 and any other value
    outlined_count: int = 0  # those of them at which the other value is `VOID_VALUE`
    margin_voxel_count: int = 0  # its voxels in rows or columns that have no other value


class LabelStats(Struct, frozen=True):
    class_voxel_counts: dict[int, int]  # the voxel count of each value
    border_voxel_counts: dict[int, int]  # the same counts at the edge of the field of view
    display_colours: dict[int, int]  # the colour of each value, where that is not the value itself
    void: VoidStats
    inventory: FileInventory | None  # None unless the label is one map whose classes are still undecided
    is_graded: bool  # whether its grey levels lie as those of a mean of raters do
    is_lossy: bool
    has_palette: bool
    has_structures: bool  # whether the label is several files, layers or one-hot channels
    is_series: bool  # whether the label has a frame for each frame of its image
    header_names: dict[int, str]  # the class names in its header or its sidecar, by stored value
    # The remaining fields are those of `ReadDiagnostics`.
    class_names: dict[int, str]
    stored_values: dict[str, list[int]]
    fringe_voxel_counts: dict[str, int]
    exif_mode: str
    pages_are_channels: bool


def measure_label(task: LabelTask, caches: Caches) -> LabelStats | None:
    """Return the label's statistics, or None if it is unreadable. `analyze_case` reports that error."""
    try:
        stored = read_labels(Path(task.root), task.files, caches)
    except DataError:
        return None
    label, diagnostics = stored.case.label, stored.diagnostics
    voxel_counts = count_classes(label, find_bounding_box(label), 0)
    colours = {} if stored.options.by_colour else labels.get_display_colours(stored.label.header)
    options, header, inventory = stored.options, stored.label.header, None
    is_series = bool(list_frame_labels(stored.case.labels))
    if not (stored.structures or is_series or options.files_are_instances or options.class_values):
        inventory = labels.take_label_inventory(stored.label, voxel_counts, options.by_colour)
        if inventory.is_noisy and len(voxel_counts) > MAX_NOISY_VALUES:
            voxel_counts = dict(Counter(voxel_counts).most_common(MAX_NOISY_VALUES))
    has_void = VOID_VALUE in voxel_counts and not (inventory and inventory.is_noisy)
    has_numbers = any(0 < value < MIN_GREY_LEVEL for value in voxel_counts)
    return LabelStats(
        class_voxel_counts=voxel_counts,
        border_voxel_counts=count_border_classes(label),
        display_colours={value: colours[value] for value in voxel_counts if value in colours},
        void=_measure_void(label) if has_void and has_numbers else VoidStats(),
        inventory=inventory,
        is_graded=inventory is not None and _is_graded(label, voxel_counts),
        is_lossy=header.is_lossy,
        has_palette=bool(header.palette),
        has_structures=bool(stored.structures),
        is_series=is_series,
        header_names={} if stored.structures else dict(header.class_names) | diagnostics.class_names,
        class_names=diagnostics.class_names,
        stored_values=diagnostics.stored_values,
        fringe_voxel_counts=diagnostics.fringe_voxel_counts,
        exif_mode=diagnostics.exif_mode,
        pages_are_channels=diagnostics.pages_are_channels,
    )


def _is_graded(label: Array, voxel_counts: dict[int, int]) -> bool:
    """Return whether two or more evenly spaced greys form a rim, wider than a voxel, around the maximum.

    Anti-aliasing gives a rim of one voxel. The last of several separate classes borders on 0. Two thick
    greys that outweigh the maximum are classes too, such as a right ventricle and a myocardium.
    """
    max_value = max(voxel_counts)
    if not (MIN_GREY_LEVEL <= max_value <= 65535 and 4 <= len(voxel_counts) <= MAX_RATER_COUNT + 1):
        return False
    if not are_vote_fractions(np.array(list(voxel_counts)) / max_value, 1 / max_value):
        return False

    def sample_neighbours(mask: Array) -> Array:
        indices = np.flatnonzero(mask)
        return gather_neighbours([label], indices[:: 1 + len(indices) // MAX_SAMPLED_VOXELS], [1])[0]

    is_grey = (label != 0) & (label != max_value)
    around_grey, around_max = sample_neighbours(is_grey), sample_neighbours(label == max_value)
    face_neighbours = np.delete(around_grey, DIAGONAL_NEIGHBOURS, axis=0)
    is_wide = np.mean(face_neighbours.all(axis=0)) > MIN_INNER_RIM_FRACTION
    touches_zero = (around_max == 0).any(axis=0)
    is_enclosed = 2 * touches_zero.sum() < (around_max != max_value).any(axis=0).sum()
    is_thin = np.mean((around_grey == around_grey[0]).all(axis=0)) < MAX_THIN_INTERIOR_FRACTION
    is_small = is_grey.sum() < voxel_counts[max_value]
    return bool(is_wide and is_enclosed and (is_thin or is_small or len(voxel_counts) > 4))


def _measure_void(label: Array) -> VoidStats:
    is_void = label == VOID_VALUE
    is_class = (label != 0) & ~is_void
    boundary_count = outlined_count = 0
    for first, second in ((np.s_[:, 1:], np.s_[:, :-1]), (np.s_[..., 1:], np.s_[..., :-1])):
        is_boundary = (label[first] != label[second]) & (is_class[first] | is_class[second])
        boundary_count += int(np.count_nonzero(is_boundary))
        outlined_count += int(np.count_nonzero(is_boundary & (is_void[first] | is_void[second])))
    is_margin = is_void.all(axis=1, keepdims=True) | is_void.all(axis=2, keepdims=True)
    return VoidStats(boundary_count, outlined_count, int(np.count_nonzero(is_margin)))
