"""The features of each class that outlier scores compare, on scales that hold for any dataset."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from augctl.core.grid import Array
from augctl.visualization.report.class_table import tabulate_classes
from augctl.visualization.report.host_space import HostView
from augctl.visualization.report.model import ReportCase, Subject

NOISY_VOXEL_COUNT = 50  # The features of a class of this size count for half.
# The unit of intensity includes this fraction of the tissue's mean. Otherwise a slight change of brightness
# would be extreme in a bright image of low contrast.
LEVEL_FRACTION = 0.4
MIN_RELATIVE_STD = 0.1  # It is added to standard deviations, which may be 0.


class Feature(NamedTuple):
    """`min_limit` and `range_tolerance` are judgements that the built-in recipes rarely exceed."""

    name: str
    values: Array  # shaped (case, class, component), with the background as the last class
    weights: Array  # shaped (case, class, 1)
    min_limit: float  # of a change from the host
    range_tolerance: float | None  # the limit's distance from the originals; None if only the host counts
    describe_change: Callable[[float], str]
    is_intensity: bool = False  # whether the components are channels, instead of those of one vector
    is_additive: bool = False  # whether it is the logarithm of a quantity that a mix may add up
    undoes_steps: bool = False  # whether it is measured in the host's space

    def reduce_differences(self, differences: Array) -> Array:
        """Return `differences` of `values`, with a vector replaced by its length."""
        is_vector = not self.is_intensity and differences.shape[2] > 1
        return np.linalg.norm(differences, axis=2, keepdims=True) if is_vector else differences


def compute_features(
    cases: Sequence[ReportCase], views: Sequence[HostView | None], subject: Subject
) -> list[Feature]:
    """`cases` are a sample for each of `views`, then the originals."""
    table = tabulate_classes(cases, subject)
    counts, volumes = table.voxel_counts[..., None], table.volumes[..., None]
    noisy_volumes = NOISY_VOXEL_COUNT * volumes.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
    volumes[:, -1] = np.nan  # The background's size follows from the others'.
    weights, ones = np.nan_to_num(counts / (counts + NOISY_VOXEL_COUNT)), np.ones(counts.shape)
    is_ignored = [*(key == subject.summary_options.ignore_class_id for key in subject.class_ids), False]
    weights[:, is_ignored] = ones[:, is_ignored] = 0

    columns = {class_id: column for column, class_id in enumerate(subject.class_ids)}
    volume_factors, positions = np.ones((len(cases), 1, 1)), table.centroids
    positions[: len(views)] = positions[:, -1] = np.nan
    for row, (case, view) in enumerate(zip(cases, views, strict=False)):
        volume_factors[row] = view.volume_factor if view else np.nan
        for summary, centroid in zip(case.statistics, view.centroids if view else (), strict=False):
            if summary.class_id in columns:
                positions[row, columns[summary.class_id]] = centroid

    sizes, unscaled_sizes = np.log(volumes + noisy_volumes), np.log(volumes / volume_factors + noisy_volumes)
    components = np.log1p(table.component_counts)[..., None]
    units = np.hypot(table.units, LEVEL_FRACTION * table.levels)
    means, stds = (table.means - table.levels) / units, table.stds / units + MIN_RELATIVE_STD
    contrasts = (means - means[:, -1:]) / np.hypot(stds, stds[:, -1:])
    return [
        Feature("size", sizes, ones, 0.5, 0.7, _describe_ratio, is_additive=True),
        Feature(
            "size, apart from scaling,", unscaled_sizes, ones, 0.25, None, _describe_ratio, undoes_steps=True
        ),
        Feature(
            "position", positions, weights, 0.025, None, "{:.0%} of the image from".format, undoes_steps=True
        ),
        Feature("component count", components, weights, 0.45, 1.1, describe_sign, is_additive=True),
        Feature("mean intensity", means, weights, 0.5, 1, describe_sign, is_intensity=True),
        Feature("intensity variation", np.log(stds), weights, 0.45, 0.8, describe_sign, is_intensity=True),
        Feature("contrast", contrasts, weights, 0.3, None, describe_sign, is_intensity=True),
    ]


def describe_sign(difference: float) -> str:
    return "above" if difference > 0 else "below"


def _describe_ratio(log_ratio: float) -> str:
    return f"{float(f'{np.exp(log_ratio):.2g}'):g} times"
