"""The size, position and intensity of each class of a case, measured chunk by chunk as it is written.

The label is reduced to its runs of equal voxels along x, so the cost hardly depends on the class count. Voxel
counts are exact. The other values of a class with many runs are estimated from evenly spaced rows.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct, field

from augctl.analysis.label_runs import LabelRuns
from augctl.analysis.run_components import find_component_roots
from augctl.core.case import Case
from augctl.core.grid import Array, Grid, Shape
from augctl.core.grouping import group_by_key
from augctl.core.label_maps import make_mask_without_class
from augctl.core.options import ClassId
from augctl.core.statistics import ImageStats

MIN_COMPONENT_FRACTION = 0.01  # Only components above this fraction of the class's largest are counted.


class ClassSummary(Struct, frozen=True, gc=False):
    """One class of one case. The manifest stores it as it is, and `field(name=...)` pins each key."""

    class_id: ClassId = field(name="class")  # as in DATA
    voxel_count: int = field(name="voxels")
    volume: float = field(name="volume")  # in mm³; for a 2D image the area, in mm² or pixels
    # For instances, the object count. It is 0 for the background, whose components are not counted.
    component_count: int = field(name="components")
    centroid: tuple[float, float, float] = field(name="centroid")  # (x, y, z), as fractions of the grid
    # In real units, for each of `ImageStats.intensity_channels` up to `label_runs.MAX_CHANNELS`. A value is
    # None if no finite intensity was sampled.
    means: tuple[float | None, ...] = field(name="mean")
    stds: tuple[float | None, ...] = field(name="std")


class SummaryOptions(Struct, frozen=True):
    """What the values of a dataset's labels mean."""

    background: int = 0
    has_instances: bool = False  # If True, all instances are summarized as the class `instance_class_id`.
    ignore_class_id: int | None = None  # It is summarized as a class, and is never an instance.

    @property
    def instance_class_id(self) -> int:
        return self.background + (2 if self.ignore_class_id == self.background + 1 else 1)


def summarize_case(case: Case, stats: ImageStats, options: SummaryOptions) -> tuple[ClassSummary, ...]:
    """Return the summary of each class that occurs in `case.label`, the background included, by class id."""
    [summaries] = summarize_batch([LabelRuns.from_case(case, stats, options.background)], options)
    return summaries


def summarize_batch(batch: Sequence[LabelRuns], options: SummaryOptions) -> list[tuple[ClassSummary, ...]]:
    """Return the summaries of cases that have the same channels. Each is independent of the other cases.

    For a small case most of the time is the overhead of NumPy's calls, which a batch shares.
    """
    summaries: dict[LabelRuns, list[ClassSummary]] = {runs: [] for runs in batch}
    for cases in group_by_key(batch, lambda runs: (runs.grid.shape, _skips_slices(runs.grid))).values():
        for runs, summary in _summarize_same_shape(cases, options):
            summaries[runs].append(summary)
    return list(map(tuple, summaries.values()))


def _skips_slices(grid: Grid) -> bool:
    """Return whether a subsample skips slices as well as rows. Thick slices would then no longer overlap."""
    return grid.shape[0] > 1 and grid.spacing[0] < 2 * grid.spacing[1]


def _summarize_same_shape(
    cases: Sequence[LabelRuns], options: SummaryOptions
) -> Iterator[tuple[LabelRuns, ClassSummary]]:
    """Yield each class of each case, by class id. A group is the runs of one class of one case."""
    depth, height, width = shape = cases[0].grid.shape
    chunks = [chunk for runs in cases for chunk in runs.chunks]
    starts, lengths, ids, *channel_values = map(np.concatenate, zip(*chunks, strict=True))
    run_counts = [sum(len(chunk[0]) for chunk in runs.chunks) for runs in cases]
    case_indices = np.arange(len(cases)).repeat(run_counts)
    instance_counts = np.zeros(len(cases), int)
    if options.has_instances:
        is_instance = (ids != options.background) & make_mask_without_class(ids, options.ignore_class_id)
        order, firsts = _group_runs(ids, case_indices)
        objects = order[firsts]
        instance_counts = np.bincount(case_indices[objects[is_instance[objects]]], minlength=len(cases))
        ids = np.where(is_instance, options.instance_class_id, ids)
    order, firsts = _group_runs(ids, case_indices)
    starts, lengths, sizes = starts.take(order), lengths.take(order), np.diff(firsts, append=len(ids))
    class_ids, case_indices = ids[order[firsts]], case_indices[order[firsts]]
    is_background = class_ids == options.background
    row_shifts = np.array([runs.row_shift for runs in cases])[case_indices]
    voxel_counts = np.add.reduceat(lengths, firsts)

    # A group with too many runs keeps every 2**shift-th row and slice, counted from its first.
    excess = np.where(is_background, 1, np.maximum(1, sizes / cases[0].run_budget))
    skips_slices = _skips_slices(cases[0].grid)
    shifts = row_shifts + np.ceil(np.log2(excess) / (1 + skips_slices)).astype(int)
    rows = starts // width
    z = rows // height
    y = rows - z * height
    masks = np.where(is_background, 0, (1 << shifts) - 1).repeat(sizes)
    distances = y - y[firsts].repeat(sizes)
    if skips_slices:
        distances |= z - z[firsts].repeat(sizes)
    kept = (distances & masks == 0).nonzero()[0]
    starts, lengths, rows, y, z, order = (array.take(kept) for array in (starts, lengths, rows, y, z, order))
    x, firsts = starts - rows * width, kept.searchsorted(firsts)
    sizes = np.diff(firsts, append=len(kept))

    centres = np.array([(x + lengths / 2) / width, (y + 0.5) / height, (z + 0.5) / depth])
    centroids = np.add.reduceat(centres * lengths, firsts, 1) / np.add.reduceat(lengths, firsts)
    real_values = [
        channel.scaling.to_real(values.take(order).astype(np.float64))
        for channel, values in zip(cases[0].channels, channel_values, strict=True)
    ]
    means, stds = _compute_moments(np.reshape(real_values, (-1, len(kept))), lengths, firsts, sizes)
    is_instances = options.has_instances & (class_ids == options.instance_class_id)
    is_counted = ~(is_background | is_instances)
    component_counts = np.where(is_instances, instance_counts[case_indices], 0)
    if is_counted.any():
        counted = is_counted.repeat(sizes).nonzero()[0]
        component_counts[is_counted] = _count_components(
            [array.take(counted) for array in (z, y, x, lengths)],
            sizes[is_counted],
            shifts[is_counted],
            shape,
            skips_slices,
        )

    columns = case_indices, class_ids, voxel_counts, component_counts, centroids.T.round(3), means.T, stds.T
    for case_index, class_id, voxel_count, component_count, centroid, class_means, class_stds in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        runs = cases[case_index]
        if class_id == options.background:
            voxel_count = runs.grid.voxel_count - runs.foreground_count
        elif runs.row_shift:
            voxel_count = runs.foreground_count
        volume = _round_significant(voxel_count * runs.grid.voxel_volume) or 0.0
        moments = (tuple(map(_round_significant, values)) for values in (class_means, class_stds))
        yield runs, ClassSummary(class_id, voxel_count, volume, component_count, tuple(centroid), *moments)


def _group_runs(ids: Array, case_indices: Array) -> tuple[Array, Array]:
    """Return the order of the runs by id and then by case, and the index in it of each group's first run."""
    order = ids.argsort(kind="stable")
    ids, case_indices = ids.take(order), case_indices.take(order)
    is_first = np.append(True, (ids[1:] != ids[:-1]) | (case_indices[1:] != case_indices[:-1]))
    return order, is_first.nonzero()[0]


def _count_components(
    runs: Sequence[Array], sizes: Array, shifts: Array, shape: Shape, skips_slices: bool
) -> Array:
    """Return the component count of each group, which has `sizes` runs in every 2**`shifts`-th row.

    `runs` has their z, y, x and lengths. Runs in adjacent rows are connected if they are no farther apart
    in x than the rows are in y.
    """
    (z, y, x, lengths), (depth, height, width) = runs, shape
    row_size = width + (1 << int(shifts.max()))  # The padding keeps an extended run within its row.
    slice_size = (height + 1) * row_size
    run_shifts, group_slices = shifts.repeat(sizes), (np.arange(len(sizes)) * (depth + 1)).repeat(sizes)
    slices = group_slices + (z >> run_shifts if skips_slices else z)
    starts = slices * slice_size + (y >> run_shifts) * row_size + x
    offsets = np.array([row_size, -row_size, slice_size, -slice_size][: 4 if depth > 1 else 2])
    roots = find_component_roots(starts, starts + lengths + (1 << run_shifts), offsets)
    volumes, firsts = np.bincount(roots, lengths, len(roots)), sizes.cumsum() - sizes
    min_volumes = MIN_COMPONENT_FRACTION * np.maximum.reduceat(volumes, firsts)
    return np.add.reduceat(volumes > min_volumes.repeat(sizes), firsts, dtype=int)


@np.errstate(invalid="ignore", over="ignore")
def _compute_moments(values: Array, weights: Array, firsts: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the weighted mean and standard deviation of each group's finite `values`, for each channel."""
    is_finite = np.isfinite(values)
    values, weights = np.where(is_finite, values, 0), np.where(is_finite, weights, 0.0)
    totals = np.add.reduceat(weights, firsts, 1)
    means = np.add.reduceat(values * weights, firsts, 1) / totals
    deviations = values - means.repeat(sizes, 1)
    return means, np.sqrt(np.add.reduceat(deviations * deviations * weights, firsts, 1) / totals)


def _round_significant(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
