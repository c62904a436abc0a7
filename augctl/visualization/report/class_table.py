"""Arrange the statistics of cases as arrays, on scales that are comparable between cases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from augctl.analysis.label_runs import MAX_CHANNELS
from augctl.core.grid import Array
from augctl.core.statistics import ChannelStats
from augctl.visualization.report.model import ReportCase, Subject

CT_UNIT_HU = 100  # It stands for the standard deviation of a CT's tissue, which its air would dominate.


class ClassTable(NamedTuple):
    """Arrays shaped (case, class, ...), with the background as the last class.

    An absent class has sizes and counts of 0, and NaN otherwise. A case without statistics has only NaN.
    """

    voxel_counts: Array
    volumes: Array
    component_counts: Array
    centroids: Array  # (x, y, z), as fractions of the grid
    means: Array  # by channel, in real units
    stds: Array
    # Shaped (case, 1, channel): the mean and the standard deviation of the host's tissue, in real units.
    levels: Array
    units: Array


def tabulate_classes(cases: Sequence[ReportCase], subject: Subject) -> ClassTable:
    class_ids = (*subject.class_ids, subject.summary_options.background)
    columns = {class_id: column for column, class_id in enumerate(class_ids)}
    shape, channel_count = (len(cases), len(class_ids)), min(len(subject.channels), MAX_CHANNELS)
    sizes, centroids = np.zeros((3, *shape)), np.full((*shape, 3), np.nan)
    moments = np.full((2, *shape, channel_count), np.nan)
    scales = np.full((2, len(cases), 1, channel_count), np.nan)
    for row, case in enumerate(cases):
        if not case.statistics:
            sizes[:, row] = np.nan
        for index, channel in enumerate(case.source.channels[:channel_count]):
            scales[:, row, 0, index] = _get_intensity_scale(channel)
        for summary in case.statistics:
            if (column := columns.get(summary.class_id)) is not None:
                sizes[:, row, column] = summary.voxel_count, summary.volume, summary.component_count
                centroids[row, column] = summary.centroid
                values = np.array([summary.means, summary.stds], float)[:, :channel_count]
                moments[:, row, column, : values.shape[1]] = values
    return ClassTable(sizes[0], sizes[1], sizes[2], centroids, moments[0], moments[1], scales[0], scales[1])


def _get_intensity_scale(channel: ChannelStats) -> tuple[float, float]:
    if channel.modality == "ct":
        return 0, CT_UNIT_HU
    return channel.scaling.to_real(channel.mean), math.fabs(channel.std * channel.scaling.slope) or 1
