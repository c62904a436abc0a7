"""Detect whether the values of a dataset's labels are instance ids or class ids.

A class id means the same in every patient, so it predicts an object's size, or its distance from the object
with the next id. An instance id predicts neither, and covers one connected component.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from augctl.analysis import class_roles
from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.grid import Array, compute_side_length, find_nonsingleton_axes
from augctl.core.imports import SCIPY_IMPORT_LOCK
from augctl.core.remedies import Remedy
from augctl.dataset.model import Dataset
from augctl.io.case_reader import read_labels
from augctl.io.source_files import SourceFiles
from augctl.parallel.pool import Pool

# The measurements below are from the 2018 Data Science Bowl's nuclei (20 instance labels), BraTS (4 labels)
# and one TotalSegmentator label with 61 classes. The thresholds themselves are judgements.

# A label with fewer foreground values than this has classes.
MIN_INSTANCE_COUNT = 3
# From this many foreground values in one case, they may be instances even if the count never varies.
# The nuclei have 10 to 375 per case, and BraTS has 4.
MANY_INSTANCES_THRESHOLD = 8
# A value is connected if its largest component has more than this fraction of its voxels.
MIN_LARGEST_COMPONENT_FRACTION = 0.9
# A value that explains more than this fraction of the variance of log size is a class id. For the nuclei the
# fraction is about 0, and for BraTS 0.36.
MIN_EXPLAINED_VARIANCE = 0.5
MIN_TOTAL_VARIANCE = 1e-3  # Up to this variance of the log voxel count, all values are taken to be alike.

# Each pair is the range of a measurement in which both interpretations remain possible.
# The fraction of values that are connected. The nuclei have 1.0, and occlusion may split a few instances.
UNCLEAR_CONNECTED_FRACTION = (0.5, 0.8)
# The standard deviation, between two patients, of the log ratio of the distances between the same two ids.
# It is 0.55 to 1.5 for the nuclei in any numbering, and up to 0.40 for rotated crops of the 61 classes.
UNCLEAR_DISTANCE_VARIATION = (0.35, 0.45)

# Above this interquartile range of the log voxel counts in one case, the objects may be organs. It is up to
# 1.42 for 19 labels of nuclei and 2.75 for the last, and 2.1 to 3.9 for crops of the 61 classes.
MAX_INSTANCE_SIZE_RANGE = 1.5
MIN_COMPARED_DISTANCES = 3  # Fewer degrees of freedom give no distance variation.
# In a chain, such as a spine or a dental arch, this fraction of the objects are nearest to an adjacent id.
MIN_CHAIN_FRACTION = 0.8

# These limit the time that is spent on connected components.
MAX_SAMPLED_CASES = 8
MAX_SAMPLED_VALUES = 200  # The limit is per case, and must fit in uint8.

REMEDIES = (
    Remedy("if a value means the same structure in every case", {"instances": False}),
    Remedy("if the values only number the objects of each case", {"instances": True}),
)


class _ObjectTask(Struct, frozen=True):
    source: SourceFiles
    values: list[int]  # These label values are measured. They are in ascending order.


class _ObjectStats(Struct, frozen=True):
    voxel_count: int
    is_connected: bool
    is_truncated: bool  # whether it reaches the edge of the field of view
    centre: list[float]  # of its bounding box, in mm
    side_length: float  # of the cube of equal volume, in mm


type _Objects = dict[int, _ObjectStats]  # the objects of one case, by ascending value


def has_instance_labels(dataset: Dataset, pool: Pool) -> bool:
    """Return whether the training labels hold instance ids. Raise `DataError` if that is ambiguous."""
    if dataset.analysis.labels.options.files_are_instances:
        return True
    non_foreground_ids = {dataset.background, *class_roles.find_ignored_class_ids(dataset.class_names)}
    if len({*dataset.class_names} - non_foreground_ids) > 1:
        return False
    sizes_by_case = {
        stats.id: sizes
        for stats in dataset.training_stats
        if (
            sizes := {
                value: size
                for value, size in sorted(stats.class_voxel_counts.items())
                if value not in non_foreground_ids
            }
        )
    }
    max_value_count = max(map(len, sizes_by_case.values()), default=0)
    is_enumerated = all(max(sizes) == len(sizes) for sizes in sizes_by_case.values())
    # A few instances resemble a few classes, unless the ids run from 1 to a maximum that varies by case.
    has_varying_maximum = is_enumerated and len({*map(len, sizes_by_case.values())}) > 2
    if max_value_count < (MIN_INSTANCE_COUNT if has_varying_maximum else MANY_INSTANCES_THRESHOLD):
        return False
    case_ids = _select_independent_cases(dataset, sizes_by_case)
    if _is_size_predicted([sizes_by_case[case_id] for case_id in case_ids]):
        return False
    tasks = [
        _ObjectTask(dataset.get_source(case_id), list(sizes_by_case[case_id])[:MAX_SAMPLED_VALUES])
        for case_id in case_ids[:MAX_SAMPLED_CASES]
    ]
    cases = list(pool.map_tasks(_measure_objects, tasks, dict[int, _ObjectStats], dataset.max_case_bytes))
    has_instances = _classify_objects(cases, is_enumerated)
    if has_instances is None:
        raise DataError(
            f"{dataset.root}: the labels have up to {max_value_count} unnamed values per case, which may be"
            " classes, such as numbered vertebrae, or instance ids, such as those of cells",
            remedies=REMEDIES,
        )
    return has_instances


def _select_independent_cases(dataset: Dataset, sizes_by_case: Mapping[str, Mapping[int, int]]) -> list[str]:
    """Return one case of each patient, in descending order of their value counts.

    The slices, frames and augmented samples of one patient share their instance ids. Originals are preferred,
    as mirrored borders and mixes add ids.
    """
    case_ids = sorted(sizes_by_case, key=lambda case_id: -len(sizes_by_case[case_id]))
    return [group[0] for group in dataset.lineage.group_originals(case_ids)]


def _is_size_predicted(sizes_by_case: Sequence[Mapping[int, int]]) -> bool:
    """Return whether the value explains `MIN_EXPLAINED_VARIANCE` of the variance of the log voxel count."""
    sequences = [list(sizes.values()) for sizes in sizes_by_case]
    if max(map(len, sequences)) >= MANY_INSTANCES_THRESHOLD and all(
        sequence == sorted(sequence, reverse=True) for sequence in sequences
    ):
        return False  # Some tools number instances from the largest to the smallest.
    log_sizes_by_value = defaultdict(list)
    for sizes in sizes_by_case:
        for value, size in sizes.items():
            log_sizes_by_value[value].append(math.log(size))
    groups = [np.array(log_sizes) for log_sizes in log_sizes_by_value.values() if len(log_sizes) > 1]
    if len(groups) < 2:
        return False
    degrees_of_freedom = sum(len(group) - 1 for group in groups)
    within_variance = sum(group.var() * len(group) for group in groups) / degrees_of_freedom
    total_variance = np.concatenate(groups).var(ddof=1)
    is_explained = within_variance < (1 - MIN_EXPLAINED_VARIANCE) * total_variance
    return bool(is_explained and total_variance > MIN_TOTAL_VARIANCE)


def _classify_objects(cases: Sequence[_Objects], is_enumerated: bool) -> bool | None:
    """Return True for instances, False for classes, and None if both are possible.

    `is_enumerated` is whether the values of every case run from 1 without a gap.
    """
    connected_fraction = np.mean([stats.is_connected for objects in cases for stats in objects.values()])
    is_connected = _compare_to_range(float(connected_fraction), UNCLEAR_CONNECTED_FRACTION)
    if is_connected is False:
        return False
    has_mixed_sizes = np.median(list(map(_measure_size_range, cases))) > MAX_INSTANCE_SIZE_RANGE
    if (variation := _measure_distance_variation(cases)) is not None:
        is_arbitrary = _compare_to_range(variation, UNCLEAR_DISTANCE_VARIATION)
        # Connected-component labelling of regularly spaced objects gives repeatable distances too.
        if is_arbitrary is False and is_enumerated and all(map(_is_in_raster_order, cases)):
            return None
        # The distances between organs are not repeatable in slices at different heights.
        if is_arbitrary and has_mixed_sizes and not is_enumerated:
            return None
    else:
        # Class ids would recur in more than two cases, unless each shows another part of a chain.
        resembles_anatomy = (has_mixed_sizes and len(cases) <= 2) or all(map(_is_chain, cases))
        if resembles_anatomy and is_enumerated:
            return None
        is_arbitrary = not resembles_anatomy
    return is_arbitrary and is_connected


def _compare_to_range(value: float, bounds: tuple[float, float]) -> bool | None:
    """Return whether `value` is above `bounds`, or None if it is within them."""
    return None if bounds[0] <= value <= bounds[1] else value > bounds[1]


def _measure_distance_variation(cases: Sequence[_Objects]) -> float | None:
    """Return how much the distances between consecutive values differ between cases, or None if few recur.

    The result does not depend on a case's translation, rotation, reflection or scale.
    """
    squared_sum, degrees_of_freedom = 0.0, 0
    for first, second in itertools.combinations(cases, 2):
        values = [value for value in first if value in second]
        if len(values) > 2:
            log_ratios = np.log(_list_distances(first, values)) - np.log(_list_distances(second, values))
            squared_sum += float(log_ratios.var()) * len(log_ratios)
            degrees_of_freedom += len(log_ratios) - 1
    if degrees_of_freedom < MIN_COMPARED_DISTANCES:
        return None
    return math.sqrt(squared_sum / degrees_of_freedom)


def _list_distances(objects: _Objects, values: Sequence[int]) -> list[float]:
    """Return the distance between each two consecutive `values`. It is at least half the smaller's length."""
    return [
        max(math.dist(first.centre, second.centre), min(first.side_length, second.side_length) / 2)
        for first, second in itertools.pairwise(objects[value] for value in values)
    ]


def _is_in_raster_order(objects: _Objects) -> bool:
    """Return whether the values ascend or descend along an axis, to within half an object's length."""
    steps = np.diff([stats.centre for stats in objects.values()], axis=0)
    tolerance = max(stats.side_length for stats in objects.values()) / 2
    is_monotonic = (steps > -tolerance).all(axis=0) | (steps < tolerance).all(axis=0)
    return len(objects) < 3 or bool((is_monotonic & (np.abs(steps.sum(axis=0)) > tolerance)).any())


def _is_chain(objects: _Objects) -> bool:
    centres = np.array([stats.centre for stats in objects.values()])
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
    rank_differences = np.abs(np.subtract.outer(*[np.arange(len(centres))] * 2))
    adjacent, other = (
        distances.min(axis=1, where=mask, initial=np.inf)
        for mask in (rank_differences == 1, rank_differences > 1)
    )
    return bool(np.mean(adjacent < other) >= MIN_CHAIN_FRACTION)


def _measure_size_range(objects: _Objects) -> float:
    """Return the interquartile range of the log voxel counts, without truncated objects if most are whole."""
    sizes = [stats.voxel_count for stats in objects.values() if not stats.is_truncated]
    if 2 * len(sizes) < len(objects):
        sizes = [stats.voxel_count for stats in objects.values()]
    return float(np.ptp(np.percentile(np.log(sizes), [25, 75])))


def _measure_objects(task: _ObjectTask, caches: Caches) -> _Objects:
    with SCIPY_IMPORT_LOCK:
        from scipy import ndimage

    case = read_labels(Path(task.source.root), task.source.files, caches).case
    label: Array = case.label
    # Map `task.values` to the ranks 1, 2, ..., and every other value to 0.
    ranks = np.searchsorted(task.values, label).clip(max=len(task.values) - 1).astype(np.uint8)
    ranks = (ranks + 1) * (np.array(task.values)[ranks] == label)
    objects, axes = {}, find_nonsingleton_axes(label.shape)
    for rank, box in enumerate(ndimage.find_objects(ranks), 1):
        components, _ = ndimage.label(ranks[box] == rank, np.ones((3, 3, 3)))
        sizes = np.bincount(components.ravel())[1:]
        objects[task.values[rank - 1]] = _ObjectStats(
            voxel_count=int(sizes.sum()),
            is_connected=bool(sizes.max() > MIN_LARGEST_COMPONENT_FRACTION * sizes.sum()),
            is_truncated=any(box[axis].start == 0 or box[axis].stop == label.shape[axis] for axis in axes),
            centre=[
                (span.start + span.stop) / 2 * length
                for span, length in zip(box, case.grid.spacing, strict=True)
            ],
            side_length=compute_side_length(sizes.sum() * case.grid.voxel_volume, label.shape),
        )
    return objects
