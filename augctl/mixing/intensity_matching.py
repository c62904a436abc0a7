"""Match a donor's intensities to its host's, with a linear map (a gain and an offset) per channel."""

import math

import numpy as np

from augctl.analysis.body import SOFT_TISSUE_HU, TissueStats
from augctl.analysis.point_samples import PointSamples, sample_case_points
from augctl.core.grid import Array
from augctl.core.label_maps import make_class_mask
from augctl.core.options import MixOptions
from augctl.mixing.context import MixContext
from augctl.mixing.intensity_scale import IntensityScale, estimate_contrast, get_zero_level
from augctl.mixing.lesion_features import compute_quantiles
from augctl.mixing.lesions import Lesion
from augctl.resampling.geometry import apply_affine

# The limit on the ratio of one colour's gain to the median gain: a judgement that avoids a colour cast.
MAX_COLOUR_GAIN_RATIO = 1.25
# A judgement of how much soft tissue as a whole can differ between two scans, as between contrast phases.
MAX_CT_OFFSET_HU = 60.0
# The remaining values are judgements that concern one lesion.
MAX_COLOUR_CAST = 1.25  # The limit on the ratio of a colour's local gain to the mean of the three.
# A gain of g on a colour's odds multiplies the differences near white by 1 / g. A lower one would make an
# overexposed lesion noisy and grey, so it stays brighter, and the plausibility check decides.
MIN_COLOUR_GAIN = 0.5
# With less soft tissue around a lesion, partial volume biases its level, so the cases' levels are matched.
MIN_SOFT_TISSUE_FRACTION = 0.7
MAX_LOCAL_GAIN = 1.5  # The limit on the ratio of the gain around a lesion to that of the whole case.
MIN_SIGNAL = 0.2  # Relative to the case's. The ratio of two weaker signals would be dominated by noise.
# To avoid clipping, a gain is lowered until the lesion's 97th percentile is this fraction of the largest
# value, but only down to the next fraction of its contrast.
MAX_PEAK_FRACTION, MIN_CONTRAST_FRACTION = 0.96, 0.6


class IntensityMatcher:
    """The linear maps that take the donor's healthy tissue to the host's, and a measure of dissimilarity.

    Relative intensities get a gain and an offset, and Hounsfield units only an offset. Other channels are
    unchanged. Each array has one entry per channel, and intensities are in the host's real units.

    Attributes:
        has_offset: Whether a channel may be shifted, by `offsets`.
        has_gain: Whether a channel may be scaled, by `gains`, which is applied first.
        is_local: Whether a channel's map is refined by the tissue around a lesion.
        contrast: A clearly visible difference, about that between tissue and fluid.
    """

    def __init__(self, context: MixContext) -> None:
        channels, options = context.host_case.stats.intensity_channels, context.options
        host_tissues, donor_tissues = context.host.body.tissue, context.donor.body.tissue
        self.is_ct = any(tissue.is_hounsfield for tissue in host_tissues)
        self.has_offset = np.array([channel.modality in ("relative", "ct") for channel in channels])
        self.has_gain = self.has_offset & [not tissue.is_hounsfield for tissue in host_tissues]
        linear_maps = [
            _fit_linear_map(host, donor, options)
            for host, donor in zip(host_tissues, donor_tissues, strict=True)
        ]
        self.is_local = np.ones(len(channels), bool)
        for index, quartile in (context.reference.level_quartiles if context.reference else {}).items():
            if linear_map := _match_quartiles(host_tissues[index], donor_tissues[index], quartile):
                linear_maps[index], self.is_local[index] = linear_map, False
        gains, host_levels, donor_levels = np.array(linear_maps).T
        # Very different gains for the colours of one image would tint its highlights. They are limited, and
        # the offsets correct the remaining difference.
        for group in {channel.group_id for channel in channels}:
            in_group = np.array([channel.group_id == group for channel in channels]) & (gains > 0)
            if in_group.sum() > 1:
                median_gain = np.median(gains[in_group])
                limits = median_gain / MAX_COLOUR_GAIN_RATIO, median_gain * MAX_COLOUR_GAIN_RATIO
                gains[in_group] = gains[in_group].clip(*limits)
        self.gains = np.where(self.has_gain, gains, 1)
        offsets = np.where(self.has_offset, host_levels - self.gains * donor_levels, 0)
        self.offsets = np.where(self.has_gain, offsets, offsets.clip(-MAX_CT_OFFSET_HU, MAX_CT_OFFSET_HU))
        channel_tissues = zip(channels, host_tissues, strict=True)
        self.contrast = np.array([estimate_contrast(*pair, options) for pair in channel_tissues], float)

    def to_host_intensities(self, values: Array) -> Array:
        """Apply the linear maps to the donor's `values`, shaped (..., channels)."""
        return np.asarray(values * self.gains + self.offsets, np.float32)

    def compute_dissimilarity(self, differences: Array) -> Array:
        """Return the mean over channels of min(|difference| / contrast, 1).

        `differences` is shaped (..., channels), and the result lacks the last axis.
        """
        from augctl.resampling import comparison_kernels

        out = np.zeros(differences.shape[:-1], np.float32)
        by_channel = np.ascontiguousarray(differences.transpose(-1, *range(out.ndim)), np.float32)
        comparison_kernels.add_dissimilarities(
            by_channel.reshape(len(by_channel), -1), self.contrast, out.reshape(-1)
        )
        return out


def match_perilesional_levels(
    context: MixContext,
    matcher: IntensityMatcher,
    scale: IntensityScale,
    lesion: Lesion,
    replaced: Lesion | None,
    to_host: Array,
) -> tuple[Array, Array]:
    """Return the gains and offsets that map the tissue around `lesion` to the same tissue in the host.

    A gain preserves the lesion's ratio to that tissue. For colours it applies to the odds; see `TissueRule`.
    """
    options, host = context.options, context.host_case
    if not context.harmonize:
        return np.ones(len(matcher.gains)), np.zeros(len(matcher.gains))
    if replaced:
        host_samples = replaced.perilesional
    else:
        points = apply_affine(to_host, lesion.perilesional.points.T).T
        host_samples = sample_case_points(host.load_case(), host.stats, options, points)
    host_level, donor_level = (
        _measure_level(samples, context) for samples in (host_samples, lesion.perilesional)
    )
    if host_level is None or donor_level is None:
        return matcher.gains, matcher.offsets
    if scale.is_colour and options.confine_to_tissue and matcher.has_gain.all():
        host_odds, donor_odds = (
            np.log((level + 1) / (scale.whites + 1 - level)) for level in (host_level, donor_level)
        )
        mean_gain = np.mean(host_odds - donor_odds)
        casts = (host_odds - donor_odds - mean_gain).clip(
            -math.log(MAX_COLOUR_CAST), math.log(MAX_COLOUR_CAST)
        )
        return np.exp(max(mean_gain, math.log(MIN_COLOUR_GAIN)) + casts), np.zeros(len(casts))

    gains, host_level = (
        matcher.gains.copy(),
        np.where(matcher.is_local, host_level, matcher.to_host_intensities(donor_level)),
    )
    peak_contrasts = lesion.peak_level - donor_level
    for index in np.flatnonzero(matcher.has_gain).tolist():
        host_zero, donor_zero = (
            get_zero_level(stats.body.tissue[index]) for stats in (context.host, context.donor)
        )
        if (
            matcher.is_local[index]
            and options.confine_to_tissue
            and host_zero is not None
            and donor_zero is not None
        ):
            host_signal = context.host.body.tissue[index].healthy_quartiles[1] - host_zero
            donor_signal = context.donor.body.tissue[index].healthy_quartiles[1] - donor_zero
            if host_signal > 0 and donor_signal > 0:
                host_ratio = max((host_level[index] - host_zero) / host_signal, MIN_SIGNAL)
                donor_ratio = max((donor_level[index] - donor_zero) / donor_signal, MIN_SIGNAL)
                local_gain = min(max(host_ratio / donor_ratio, 1 / MAX_LOCAL_GAIN), MAX_LOCAL_GAIN)
                gains[index] = host_signal / donor_signal * local_gain
        if peak_contrasts[index] > 0:
            max_gain = (MAX_PEAK_FRACTION * scale.whites[index] - host_level[index]) / peak_contrasts[index]
            gains[index] = min(gains[index], max(max_gain, MIN_CONTRAST_FRACTION * gains[index]))
    return gains, np.where(matcher.has_offset, host_level - gains * donor_level, 0)


def _measure_level(samples: PointSamples, context: MixContext) -> Array | None:
    """Return the median of the organ, or else of the healthy tissue, which in CT is only its soft tissue."""
    options = context.options
    assert context.reference
    organ_ids = [
        class_id for class_id in context.reference.replaced_classes if class_id != options.background
    ]
    is_reference = samples.allowed & make_class_mask(samples.classes, organ_ids or (options.background,))
    min_count = 1.0
    for index, tissue in enumerate(context.host.body.tissue):
        if tissue.is_hounsfield and not options.organ_class_ids:
            is_reference &= (samples.values[:, index] > SOFT_TISSUE_HU[0]) & (
                samples.values[:, index] < SOFT_TISSUE_HU[1]
            )
            min_count = MIN_SOFT_TISSUE_FRACTION * len(is_reference)
    values = samples.values[is_reference]
    return compute_quantiles(values.T, (0.5,))[0].astype(float) if len(values) >= min_count else None


def to_intensity_maps(gains: Array, offsets: Array) -> list[tuple[float, float]]:
    """Return the (gain, offset) pairs that a step stores, rounded to 7 significant digits."""
    return [
        (float(f"{gain:.7g}"), float(f"{offset:.7g}")) for gain, offset in zip(gains, offsets, strict=True)
    ]


def _match_quartiles(
    host: TissueStats, donor: TissueStats, quartile: int
) -> tuple[float, float, float] | None:
    """Return what `_fit_linear_map` does, for the map that matches the zero levels and a healthy quartile."""
    host_level, donor_level = host.healthy_quartiles[quartile], donor.healthy_quartiles[quartile]
    host_zero, donor_zero = get_zero_level(host), get_zero_level(donor)
    if host_zero is None or donor_zero is None or host_level <= host_zero or donor_level <= donor_zero:
        return None
    return (host_level - host_zero) / (donor_level - donor_zero), host_level, donor_level


def _fit_linear_map(host: TissueStats, donor: TissueStats, options: MixOptions) -> tuple[float, float, float]:
    """Return a gain, the host's median, and the donor's median that is mapped to it.

    The gain also matches the backgrounds, which preserves a lesion's ratio to its tissue. Without a dark
    background, it matches the interquartile ranges.
    """
    host_q1, host_median, host_q3 = host.healthy_quartiles
    donor_q1, donor_median, donor_q3 = donor.healthy_quartiles
    # Each pair is an interval's length in the host and in the donor. The first of equal signs sets the gain.
    spans = []
    if options.confine_to_tissue:
        if host.dark_background is not None and donor.dark_background is not None:
            spans.append((host_median - host.dark_background, donor_median - donor.dark_background))
        spans += [(host_q3 - host_q1, donor_q3 - donor_q1), (host_median, donor_median)]
    else:  # All tissue is labelled, so the unlabelled voxels are background, and vary only by noise.
        host_median, donor_median = host.unlabelled_median, donor.unlabelled_median
        if host.labelled_median is not None and donor.labelled_median is not None:
            spans.append((host.labelled_median - host_median, donor.labelled_median - donor_median))
    gains = (host_span / donor_span for host_span, donor_span in spans if host_span * donor_span > 0)
    return next(gains, 1.0), host_median, donor_median
