"""Segment a case's body from the air and padding around it, and measure its healthy tissue.

All measurements use a strided subsample of the voxels.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from augctl.analysis.modality import has_ct_intensities
from augctl.analysis.tissue import AIR_THRESHOLD_HU, Window, fill_enclosed_voxels, is_ct_with_air
from augctl.core.case import Case
from augctl.core.grid import (
    Array,
    Box,
    Vector,
    compute_side_length,
    find_bounding_box,
    to_box,
    to_slices,
    to_triple,
)
from augctl.core.statistics import ChannelStats, ImageStats

SUBSAMPLE_VOXELS = 2**17
MIN_VOXELS_PER_AXIS = 24
# A voxel is air if its signal is at most this fraction of the typical signal of tissue. The value is a
# judgement that separates noise in air from dark tissue.
MAX_AIR_SIGNAL = 0.25
# The range in HU is a judgement that excludes fat and air below, and bone above.
SOFT_TISSUE_HU = (-30, 200)


class TissueStats(Struct, frozen=True):
    """Robust statistics of one channel, in real units."""

    healthy_quartiles: tuple[float, float, float]  # of the unlabelled tissue; in a CT, of its soft tissue
    noise: float  # the median absolute difference between neighbouring voxels of that tissue
    unlabelled_median: float  # including the background
    labelled_median: float | None  # None if no voxel is labelled
    dark_background: float | None  # the background value, if it is the level of no signal
    is_non_negative: bool
    is_hounsfield: bool  # whatever the channel is named


class BodyStats(NamedTuple):
    """The position of a case's body in voxels, and the statistics of its tissue."""

    box: Box
    centre: Vector  # the mean of the voxel coordinates
    position_std: Vector  # their standard deviation
    tissue: tuple[TissueStats, ...]  # for each channel that holds intensities
    labelled_fraction: float  # of the foreground


def make_subsampling_window(box: Box) -> Window:
    """Return strided slices that select about SUBSAMPLE_VOXELS of `box`.

    A short axis gets a smaller stride, so that MIN_VOXELS_PER_AXIS remain.
    """
    lengths = [high - low for low, high in zip(*box, strict=True)]
    max_step = math.ceil(compute_side_length(math.prod(lengths) / SUBSAMPLE_VOXELS, lengths))
    steps = [min(max_step, max(1, length // MIN_VOXELS_PER_AXIS)) for length in lengths]
    return to_triple(
        slice(span.start + step // 2, span.stop, step)
        for span, step in zip(to_slices(box), steps, strict=True)
    )


def _get_starts_and_steps(window: Window) -> Array:
    return np.array([(span.start, span.step) for span in window]).T


def to_case_coordinates(mask: Array, window: Window) -> Array:
    """Return the case coordinates of the voxels of a `mask` subsampled by `window`, shaped (n, 3)."""
    starts, steps = _get_starts_and_steps(window)
    return np.asarray(starts + steps * np.argwhere(mask))


def _segment_foreground(
    case: Case, stats: ImageStats, labelled_mask: Array, window: Window
) -> tuple[Array, list[tuple[ChannelStats, Array]]]:
    """Return the mask of the labelled voxels and those with signal, and each channel's real values."""
    channels = [
        (channel, channel.scaling.to_real(channel.get_voxels(case)[window].astype(np.float64)))
        for channel in stats.intensity_channels
    ]
    foreground_mask = labelled_mask.copy()
    for channel, values in channels:
        foreground_mask |= _threshold_signal(channel, values)
    return foreground_mask if foreground_mask.any() else ~foreground_mask, channels


def find_body_points(case: Case, stats: ImageStats, background: int, points: Array) -> Array:
    """Return whether each of `points`, shaped (n, 3), is in the body of `measure_body`."""
    window = make_subsampling_window(((0, 0, 0), case.grid.shape))
    body_mask = fill_enclosed_voxels(
        _segment_foreground(case, stats, case.label[window] != background, window)[0]
    )
    indices = np.minimum(points // _get_starts_and_steps(window)[1], np.array(body_mask.shape) - 1)
    return np.asarray(body_mask[tuple(indices.T)])


def measure_body(case: Case, stats: ImageStats, background: int) -> BodyStats:
    """Measure the body: the labelled voxels, those with signal in any channel, and all that they enclose."""
    window = make_subsampling_window(((0, 0, 0), case.grid.shape))
    labelled_mask = case.label[window] != background
    foreground_mask, channels = _segment_foreground(case, stats, labelled_mask, window)
    body_mask = fill_enclosed_voxels(foreground_mask)
    points, subsampled_box = to_case_coordinates(body_mask, window), find_bounding_box(body_mask)
    assert subsampled_box
    starts, steps = _get_starts_and_steps(window)
    low, high = starts - steps // 2 + steps * np.array(subsampled_box)
    high = np.where(np.equal(subsampled_box[1], body_mask.shape), case.grid.shape, high)
    return BodyStats(
        to_box(np.clip([low, high], 0, case.grid.shape)),
        to_triple(points.mean(axis=0).tolist()),
        to_triple(points.std(axis=0).tolist()),
        tuple(
            _measure_tissue(case, channel, window, values, body_mask, labelled_mask)
            for channel, values in channels
        ),
        float(labelled_mask[foreground_mask].mean()),
    )


def _threshold_signal(channel: ChannelStats, values: Array) -> Array:
    """Return the mask of the real `values` that differ from the background by more than noise.

    Air is noisy even in an image where part of it is exactly 0.
    """
    if is_ct_with_air(channel):
        return values > AIR_THRESHOLD_HU
    if channel.tolerance < 0 or channel.background is None:
        return np.asarray(np.isfinite(values))
    signal = np.nan_to_num(np.abs(values - channel.scaling.to_real(channel.background_value)), posinf=0)
    # The typical signal is the signal-weighted median, which hardly depends on the amount of air.
    sorted_signal = np.sort(signal, axis=None)
    cumulative_signal = np.cumsum(sorted_signal)
    typical_signal = sorted_signal[np.searchsorted(cumulative_signal, cumulative_signal[-1] / 2)]
    return np.asarray(signal > MAX_AIR_SIGNAL * typical_signal)


def _compute_quartiles(values: Array) -> tuple[float, float, float] | None:
    """Return the quartiles of the finite `values`, or None if there are none."""
    values = np.sort(values[np.isfinite(values)])
    return to_triple(values[len(values) * np.arange(1, 4) // 4].tolist()) if values.size else None


def _compute_median(values: Array) -> float | None:
    quartiles = _compute_quartiles(values)
    return quartiles[1] if quartiles else None


def _measure_tissue(
    case: Case, channel: ChannelStats, window: Window, values: Array, body_mask: Array, labelled_mask: Array
) -> TissueStats:
    """Measure one channel. Its real `values` and both masks are subsampled by `window`."""
    minimum = channel.scaling.to_real(channel.min_value)
    background = channel.scaling.to_real(channel.background_value)
    is_hounsfield = is_ct_with_air(channel) or (
        channel.modality == "ct"
        and has_ct_intensities(channel.get_voxels(case), case.images[channel.image_index])
    )
    healthy_mask = body_mask & ~labelled_mask & ~(channel.has_constant_background & (values == background))
    reference_mask = healthy_mask
    if is_hounsfield:
        reference_mask = healthy_mask & (values > SOFT_TISSUE_HU[0]) & (values < SOFT_TISSUE_HU[1])
    unlabelled_quartiles = _compute_quartiles(values[~labelled_mask]) or (0.0, 0.0, 0.0)
    healthy_quartiles = (
        _compute_quartiles(values[reference_mask])
        or _compute_quartiles(values[healthy_mask])
        or unlabelled_quartiles
    )
    has_dark_background = (
        channel.tolerance >= 0 and background - minimum < (healthy_quartiles[1] - minimum) / 4
    )
    neighbours = channel.get_voxels(case)[window[0], window[1], window[2].start + 1 :: window[2].step]
    width = neighbours.shape[2]
    differences = np.abs(channel.scaling.to_real(neighbours.astype(np.float64)) - values[..., :width])
    return TissueStats(
        healthy_quartiles=healthy_quartiles,
        noise=_compute_median(differences[reference_mask[..., :width]]) or 0.0,
        unlabelled_median=unlabelled_quartiles[1],
        labelled_median=_compute_median(values[labelled_mask]),
        dark_background=background if has_dark_background else None,
        is_non_negative=minimum >= 0,
        is_hounsfield=is_hounsfield,
    )
