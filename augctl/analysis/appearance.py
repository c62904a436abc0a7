"""Measure how an image looks, whatever its intensity scale, and cluster the cases that look alike."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from augctl.analysis.case_stats import CaseStats
from augctl.core.case import Case
from augctl.core.grid import Array, compute_side_length
from augctl.core.statistics import ChannelStats

# A volume has about this many of its 3 x 3 x 3 windows sampled, and a 2D image a quarter of them.
WINDOW_COUNT = 4096
# The columns are the product of both second differences, which cancels edges and keeps noise, and the two
# central differences.
WINDOW_KERNELS = np.array(
    [[1, -2, 1, -2, 4, -2, 1, -2, 1], [0, 0, 0, -1, 0, 1, 0, 0, 0], [0, -1, 0, 0, 0, 0, 0, 1, 0]], np.float32
)

MIN_CLUSTER_SIZE = 3  # patients, so that each has a choice of donors
# The fraction of a feature's variance that the best split explains is 2 / pi for a normal distribution and
# 3 / 4 for a uniform one. A split must explain more than both, the former by a margin that shrinks with the
# square root of the patient count. The upper limit lets a few cases be split if they are far apart.
MIN_EXPLAINED_VARIANCE_RANGE = 0.76, 0.95
EXPLAINED_VARIANCE_MARGIN = 0.8
# The distance between the means of two clusters, in the natural logarithm of a ratio. Real LGE and bSSFP
# hearts are 0.4 apart.
MIN_CLUSTER_DISTANCE = 0.3
# A split at this distance needs no margin. Within each of 16 real sets, no feature has a standard deviation
# above 1, whereas the label contrasts of PET and MRI are 2.3 apart.
MAX_CHANCE_DISTANCE = 1.7


class Texture(NamedTuple):
    """The features of a channel, on logarithmic scales. Each is None where it is undefined.

    All but the last are of the unlabelled voxels, so that they do not depend on the presence of a lesion.
    """

    noise: float | None = None  # the ratio of the noise in smooth regions to the mean gradient
    # The ratio of the second difference across slices to the first. It is high if each slice is acquired on
    # its own, and low in a 3D acquisition.
    slice_roughness: float | None = None
    skewness: float | None = None
    label_contrast: float | None = None  # the labelled voxels' mean z-score


def measure_texture(case: Case, stats: CaseStats, channel: ChannelStats, background: int) -> Texture:
    values = channel.get_voxels(case)
    normal_axis = case.grid.slice_normal if len(values) > 1 else 0
    with np.errstate(all="ignore"):
        features = _measure_tissue(
            values.swapaxes(0, normal_axis), case.label.swapaxes(0, normal_axis), background
        )
        if stats.label_extent and channel.std > 0:
            label_mean = sum(map(values.item, stats.label_extent.points)) / len(stats.label_extent.points)
            features["label_contrast"] = math.asinh((label_mean - channel.mean) / channel.std)
    return Texture(**{name: float(value) for name, value in features.items() if math.isfinite(value)})


def _measure_tissue(values: Array, label: Array, background: int) -> dict[str, float]:
    """Return features of the unlabelled voxels by name. The first axis is across the slices."""
    if min(values.shape[1:]) < 3:
        return {}
    window_shape = 3 if len(values) >= 3 else 1, 3, 3
    window_count = WINDOW_COUNT if len(values) > 1 else WINDOW_COUNT // 4
    stride = math.ceil(compute_side_length(values.size / window_count, values.shape))
    windows, label_windows = (
        sliding_window_view(array, window_shape)[
            min(stride, len(values) - window_shape[0]) // 2 :: stride, ::stride, ::stride
        ]
        for array in (values, label)
    )
    centre = window_shape[0] // 2
    # With the windows along the last axis, every pass is over long contiguous rows.
    columns = (
        windows.transpose(3, 4, 5, 0, 1, 2).astype(np.float32, order="C").reshape(window_shape[0], 9, -1)
    )
    noise, x_gradient, y_gradient = np.abs(WINDOW_KERNELS @ columns[centre])
    gradient = x_gradient + y_gradient
    # A positive gradient excludes a constant background.
    means = columns.mean(axis=1)
    is_tissue = (
        (gradient > 0)
        & (label_windows[..., centre, 1, 1].ravel() == background)
        & np.isfinite(means).all(axis=0)
    )
    noise, gradient, means = noise[is_tissue], gradient[is_tissue], means[:, is_tissue].astype(float)
    if not (count := len(gradient)):
        return {}
    is_smooth = gradient <= np.partition(gradient, count // 2)[count // 2]
    deviations = means[centre] - means[centre].mean()
    features = {
        "noise": np.log(noise[is_smooth].mean() / gradient.mean()),
        "skewness": np.arcsinh(np.mean(deviations * deviations**2) / deviations.std() ** 3),
    }
    if centre:
        first, second = (np.abs(np.diff(means, order, axis=0)).mean() for order in (1, 2))
        features["slice_roughness"] = np.log(second / first)
    return features


def cluster_features(features: Array, patient_ids: Array, is_reference: Array) -> list[Array]:
    """Return the row indices of each cluster of `features`, by splitting at any feature that is bimodal.

    Only the rows that `is_reference` selects decide the splits. A row that has NaN for the feature of a split
    joins the side of the row that is nearest in the other features.
    """
    pending, clusters = [np.arange(len(features))], []
    while pending:
        indices = pending.pop()
        references = indices[is_reference[indices]]
        splits = [_find_split(values, patient_ids[references]) for values in features[references].T]
        (score, threshold), values = max(zip(splits, features.T, strict=True), key=lambda item: item[0])
        if not score:
            clusters.append(indices)
            continue
        is_above, references = values > threshold, references[np.isfinite(values[references])]
        for index in indices[np.isnan(values[indices])]:
            distances = np.nansum((features[references] - features[index]) ** 2, axis=1)
            is_above[index] = is_above[references[distances.argmin()]]
        pending += [indices[is_above[indices]], indices[~is_above[indices]]]
    return clusters


def _find_split(values: Array, patient_ids: Array) -> tuple[float, float]:
    """Return the explained variance and the threshold of Otsu's split, or zeros if `values` are unimodal.

    The evidence counts patients, because the slices of one patient resemble each other in any dataset.
    """
    order = np.argsort(values)[: np.isfinite(values).sum()]
    values, patient_ids, count = values[order], patient_ids[order], len(order)
    if not count or values[0] == values[-1]:
        return 0, 0
    lower_counts = np.arange(1, count)
    lower_sums = np.cumsum(values - values.mean())[:-1]
    distances = -lower_sums * count / (lower_counts * (count - lower_counts))
    explained = -lower_sums * distances / (count * values.var())
    best = explained.argmax()
    sizes = [len(np.unique(side)) for side in np.split(patient_ids, [best + 1])]
    margin = EXPLAINED_VARIANCE_MARGIN / sum(sizes) ** 0.5 if distances[best] < MAX_CHANCE_DISTANCE else 0
    minimum = np.clip(2 / math.pi + margin, *MIN_EXPLAINED_VARIANCE_RANGE)
    if explained[best] < minimum or distances[best] < MIN_CLUSTER_DISTANCE or min(sizes) < MIN_CLUSTER_SIZE:
        return 0, 0
    return float(explained[best]), float(values[best : best + 2].mean())
