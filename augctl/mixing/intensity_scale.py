"""A scale on which the intensities of different cases are comparable."""

from dataclasses import dataclass

import numpy as np

from augctl.analysis.body import TissueStats
from augctl.analysis.lesion_stats import LesionStats
from augctl.core.grid import Array
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.core.statistics import ChannelStats

CT_CONTRAST_HU = 150.0  # About the difference between fat and soft tissue.


@dataclass(frozen=True, eq=False)
class IntensityScale:
    """The scale of one case. Each array has one entry per channel, in real units."""

    levels: Array  # the median of the healthy tissue; 0 for Hounsfield units, which are calibrated
    units: Array  # from `estimate_contrast`
    whites: Array  # the largest value that the file can store; infinite for floats
    is_colour: bool  # whether the channels are the bands of one colour image of integers

    def normalize(self, values: Array) -> Array:
        """Convert real `values`, shaped (..., channel), to this scale."""
        return np.asarray((values - self.levels) / self.units)


def measure_intensity_scale(source: Source, stats: LesionStats, options: MixOptions) -> IntensityScale:
    channels, images = source.stats.intensity_channels, source.load_case().images
    entries = []
    for channel, tissue in zip(channels, stats.body.tissue, strict=True):
        image = images[channel.image_index]
        white = np.inf if image.voxels.dtype.kind == "f" else channel.scaling.to_real(image.value_range[1])
        level = 0 if tissue.is_hounsfield else tissue.healthy_quartiles[1]
        entries.append((level, estimate_contrast(channel, tissue, options), white))
    levels, units, whites = np.array(entries, float).T
    is_colour = len(channels) == 3 and len(images) == 1 and images[0].voxels.dtype.kind == "u"
    return IntensityScale(levels, units, whites, is_colour)


def get_zero_level(tissue: TissueStats) -> float | None:
    """Return the value that means no signal, or None if it is unknown."""
    return 0.0 if tissue.dark_background is None and tissue.is_non_negative else tissue.dark_background


def estimate_contrast(channel: ChannelStats, tissue: TissueStats, options: MixOptions) -> float:
    """Return the size of a clearly visible intensity difference in `channel`, in real units."""
    if channel.modality == "binary":
        return np.inf
    if tissue.is_hounsfield:
        return CT_CONTRAST_HU
    value_range = abs(channel.scaling.slope) * (channel.max_value - channel.min_value)
    if not options.confine_to_tissue:
        if tissue.labelled_median is None:
            return value_range or 1.0
        return abs(tissue.labelled_median - tissue.unlabelled_median) or 1.0
    q1, median, q3 = tissue.healthy_quartiles
    zero_level = get_zero_level(tissue)
    signal = 3 * (q3 - q1) if zero_level is None else median - zero_level
    return max(q3 - q1, signal) or value_range or 1.0
