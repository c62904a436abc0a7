"""Random contrast: an independent linear map for each intensity cluster and for some of the classes.

A group is a cluster or a class, and planes divide a group into regions. The number of classes is unknown
until the sample is rendered, so a step records a seed instead of each region's level and slope.
Replay depends on the constants and the arithmetic of this module.
"""

from collections.abc import Sequence

import numpy as np

from augctl.core.grid import Array
from augctl.core.random import RandomStream
from augctl.core.step import IntensityStep
from augctl.ops import noise_arrays, params
from augctl.ops.base import IntensityOp, Settings, get_unbounded_margin
from augctl.ops.context import ApplyContext, SamplingContext
from augctl.ops.intensity import filters
from augctl.ops.params import NumberParam, Param, RangeParam
from augctl.resampling.geometry import Geometry

MAX_CLUSTERS = 32
KMEANS_ITERATIONS = 8
SUBSAMPLE_SIZE = 2**14
SUBSAMPLE_STRIDE = 2_654_435_761  # It is prime, so the subsample is not aligned with rows or slices.
OUTLIER_FRACTION = 0.005  # The tissue's range excludes this fraction of its voxels at each end.
CLUSTER_STREAM, CLASS_STREAM, PLANE_STREAM, MAP_STREAM = range(4)


class RandomContrast(IntensityStep, frozen=True, tag="random_contrast"):
    clusters: int
    split: float
    classes: float
    slope: Sequence[float]  # The minimum and the maximum magnitude.
    invert: float
    level: float
    sigma: Sequence[float]  # In voxels, along (x, y, z).
    seed: int


def _sample_random_contrast(
    rng: RandomStream, settings: Settings, context: SamplingContext
) -> RandomContrast:
    slope = settings["slope"]
    return RandomContrast(
        clusters=params.sample_integer(rng, settings["clusters"]),
        split=settings["split"],
        classes=settings["classes"],
        slope=slope if isinstance(slope, list) else [slope, slope],
        invert=settings["invert"],
        level=params.sample_uniform(rng, settings["level"]),
        sigma=filters.sample_blur(rng, settings, context).sigma,
        seed=rng.sample_seed(),
    )


def _generate_fractions(step: RandomContrast, stream: int, *shape: int) -> Array:
    """Return uniform values between 0 and 1. A row does not depend on the number of rows."""
    return np.asarray((noise_arrays.generate_uniform([step.seed, stream], shape) + 1) / 2)


def _subsample_sorted(values: Array) -> Array:
    if len(values) > SUBSAMPLE_SIZE:
        values = values[np.arange(SUBSAMPLE_SIZE) * SUBSAMPLE_STRIDE % len(values)]
    return np.sort(values).astype(np.float64)


def _compute_thresholds(sorted_values: Array, step: RandomContrast) -> Array:
    """Return the boundaries between the clusters of k-means, which starts from random quantiles."""
    ranks = _generate_fractions(step, CLUSTER_STREAM, step.clusters) * len(sorted_values)
    centres = np.unique(sorted_values[ranks.astype(int)])
    cumulative_sums = np.concatenate([[0], np.cumsum(sorted_values)])
    for _ in range(KMEANS_ITERATIONS):
        stops = np.searchsorted(sorted_values, (centres[:-1] + centres[1:]) / 2, "right")
        bounds = np.unique([0, *stops, len(sorted_values)])
        centres = np.diff(cumulative_sums[bounds]) / np.diff(bounds)
    return np.asarray((centres[:-1] + centres[1:]) / 2)


def _generate_planes(step: RandomContrast, geometry: Geometry, shape: tuple[int, int]) -> Array:
    """Return planes through the central half of each axis, as coefficients of the voxel index and 1.

    Their normals are sampled in mm. A plane that divides nothing is all zeros, as are those of the classes.
    """
    fractions = _generate_fractions(step, PLANE_STREAM, *shape, 7)
    normals = (2 * fractions[..., :3] - 1) * geometry.spacing
    points = (0.25 + fractions[..., 3:6] / 2) * np.subtract(geometry.shape, 1)
    planes = np.concatenate([normals, -(normals * points).sum(-1, keepdims=True)], -1)
    planes[step.clusters :] = 0
    return np.asarray(planes * (fractions[..., 6:] < step.split))


def _assign_regions(
    values: Array, is_excluded: Array, thresholds: Array, step: RandomContrast, context: ApplyContext
) -> Array:
    """Return the region index of each voxel, which is 0 where `is_excluded` is true."""
    from augctl.resampling import region_kernels

    assert context.classes is not None
    class_count = int(context.classes.max())
    is_selected = _generate_fractions(step, CLASS_STREAM, class_count) < step.classes
    group_by_class = np.concatenate([[0], (step.clusters + np.arange(class_count)) * is_selected])
    group_count = step.clusters + class_count
    planes = _generate_planes(step, context.geometry, (group_count, region_kernels.PLANES_PER_GROUP))
    regions = np.zeros(values.shape, np.min_scalar_type(group_count * region_kernels.REGIONS_PER_GROUP))
    region_kernels.assign_regions(
        values, is_excluded, thresholds, context.classes, group_by_class, planes, regions
    )
    return regions.reshape(-1)


def _remap_regions(values: Array, regions: Array, step: RandomContrast, low: float, high: float) -> Array:
    """Give each region a random mean from `low` to `high`, and a random slope about that mean."""
    from augctl.resampling import region_kernels

    region_count = int(regions.max()) + 1
    sums, counts = np.zeros(region_count), np.zeros(region_count, np.int64)
    region_kernels.sum_regions(values.reshape(-1), regions, sums, counts)
    means = sums / np.maximum(counts, 1)
    levels, magnitudes, signs = _generate_fractions(step, MAP_STREAM, region_count, 3).T
    gains = (step.slope[0] + magnitudes * (step.slope[1] - step.slope[0])) * np.where(
        signs < step.invert, -1, 1
    )
    offsets = means + step.level * (low + levels * (high - low) - means) - gains * means
    gains[0], offsets[0] = 1, 0
    result = np.empty(values.shape, values.dtype)
    region_kernels.map_regions(values.reshape(-1), regions, gains, offsets, low, high, result.reshape(-1))
    return result


def _remap_channel(values: Array, step: RandomContrast, context: ApplyContext) -> Array:
    is_excluded = context.background_mask
    if is_excluded is None or not step.keep_background:
        is_excluded = np.zeros(values.shape, bool)
    tissue = _subsample_sorted(values[~is_excluded] if is_excluded.any() else values.reshape(-1))
    if not tissue.size:
        return values
    outlier_count = int(OUTLIER_FRACTION * len(tissue))
    low, high = tissue[outlier_count], tissue[-1 - outlier_count]
    if low == high:  # All structures are small enough to be outliers.
        low, high = float(values.min()), float(values.max())
    thresholds = _compute_thresholds(tissue.clip(low, high), step)
    regions = _assign_regions(values, is_excluded, thresholds, step, context)
    result = _remap_regions(values, regions, step, low, high)
    return filters.apply_blur(result, filters.Blur(step.sigma), context)


def _apply_random_contrast(values: Array, step: RandomContrast, context: ApplyContext) -> Array:
    """Remap a channel. The bands of a colour image all get the change of their mean, which keeps the hue."""
    if len(context.linked_bands) == 1:
        return _remap_channel(values, step, context)
    if (key := (step.op, step.seed)) not in context.cache:
        brightness = np.mean(context.linked_bands, axis=0)
        context.cache[key] = _remap_channel(brightness, step, context) - brightness
    return np.asarray(values + context.cache[key])


OPERATIONS = (
    IntensityOp(
        RandomContrast,
        "Give each intensity cluster, and some classes, a random mean and slope, as another sequence might.",
        {
            "clusters": RangeParam([2, 6], "the number of intensity clusters", 1, MAX_CLUSTERS, integer=True),
            "split": NumberParam(0.3, "the probability of each of two planes that divide a cluster", 0, 1),
            "classes": NumberParam(0.5, "the probability that a class is remapped on its own", 0, 1),
            "slope": RangeParam([0.5, 1.5], "the factor on a region's deviations from its mean", 0, 100),
            "invert": NumberParam(0.5, "the probability that a region's slope is negative", 0, 1),
            "level": RangeParam(1, "how far a region's mean moves to a random level; 0 keeps it", 0, 1),
            "sigma": Param(
                ["0.3px", "0.8px"], "the standard deviation of the final blur", params.validate_length_range
            ),
        },
        _sample_random_contrast,
        _apply_random_contrast,
        "volume",
        get_row_margin=get_unbounded_margin,
        remaps_values=True,
        only_relative=True,
        needs_classes=True,
    ),
)
