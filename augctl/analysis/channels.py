"""Measure each channel of a case: its modality, intensity range, background and fill."""

import itertools
import math
from collections.abc import Sequence
from copy import replace

import numpy as np

from augctl.analysis.fill import BACKGROUND_TOLERANCE, BORDER_COVERAGE_DIVISOR, select_fill
from augctl.analysis.modality import has_ct_intensities
from augctl.analysis.subsample import make_subsample_slices, subsample_voxels
from augctl.core.case import Case, list_frame_labels
from augctl.core.grid import Array, find_nonsingleton_axes, to_triple
from augctl.core.options import Modality
from augctl.core.statistics import ChannelStats, ImageStats

# A "raw" channel with at most this many distinct values is a class map. The value is a judgement that
# separates class maps from intensities.
MAX_CLASS_MAP_VALUES = 32

# A value is a constant background if this fraction of its voxels have an equal neighbour. The mode of a
# noisy background has few such voxels. The fraction is a judgement.
MIN_EQUAL_NEIGHBOUR_FRACTION = 0.8

# The fraction of each end of an axis that must be background. In-plane, real uncropped CT has 0.84 or more,
# and crops of CT and cardiac MRI 0.53 or less. The threshold across the slices is higher because a body that
# extends beyond a CT's last slice covers as little as a quarter of it: a real chest CT has 0.70 there.
MIN_END_BACKGROUND = 0.7
MIN_END_BACKGROUND_ACROSS_SLICES = 0.9


def measure_images(
    case: Case, modalities: Sequence[Modality | None], link_images: bool = False, background_id: int = 0
) -> ImageStats:
    """Measure every channel of `case`, and detect which axes have background at both ends.

    `modalities` has one entry per image; for None, CT is detected from the intensities. All images share
    their sampled parameters if `link_images` is true or the case is a labelled 4D series. `background_id` is
    the background class of the label map.
    """
    thick_axis, normal_axis = case.grid.thick_axis, case.grid.slice_normal
    axes = find_nonsingleton_axes(case.grid.shape)
    channels: list[ChannelStats] = []
    has_background_ends = [True] * 3
    border_axes = [axis for axis in axes if axis != thick_axis or len(axes) == 1]
    face_foregrounds = [
        subsample_voxels(case.label.take([end], axis)) != background_id
        for axis in border_axes
        for end in (0, -1)
    ]
    for image_index, image in enumerate(case.images):
        for band_index in range(image.band_count):
            values = image.voxels[..., band_index]
            faces_by_axis = {
                axis: [subsample_voxels(values.take([end], axis)) for end in (0, -1)] for axis in axes
            }
            faces = [face for axis in border_axes for face in faces_by_axis[axis]]
            border = np.concatenate(faces or [values.ravel()])
            channel = _measure_channel(values, border, image_index, band_index, len(channels))
            if faces:
                channel = _exclude_labelled_border(channel, values, border, np.concatenate(face_foregrounds))
            if image.palette or (image.has_alpha and band_index == image.band_count - 1):
                modality: Modality = "fixed"
            else:
                modality = modalities[image_index] or (
                    "ct" if has_ct_intensities(values, image) else "relative"
                )
            channels.append(replace(channel, modality=modality, scaling=image.scaling))
            if channel.min_value < channel.max_value or not channel.is_finite:
                for axis in axes:
                    minimum = MIN_END_BACKGROUND_ACROSS_SLICES if axis == normal_axis else MIN_END_BACKGROUND
                    has_background_ends[axis] &= all(
                        _measure_background_fraction(face, channel) >= minimum for face in faces_by_axis[axis]
                    )
        if image.band_count - image.has_alpha == 3 and image.voxels.dtype.kind == "u":
            first_index = len(channels) - image.band_count
            rgb = slice(first_index, first_index + 3)
            channels[rgb] = _link_colour_channels(channels[rgb], first_index)
    channels = _mark_binary_channels(case, channels)
    if link_images or list_frame_labels(case.labels):
        channels = _link_image_channels(case, channels)
    channels, border_class_id = select_fill(case, channels, tuple(border_axes or [0]), background_id)
    return ImageStats(tuple(channels), to_triple(has_background_ends), border_class_id)


def _link_colour_channels(channels: list[ChannelStats], group_id: int) -> list[ChannelStats]:
    """Give the colour channels of one image a common group and intensity range.

    Their background is constant only if it is in all of them. Intensity steps skip a constant background, and
    would change its hue if they skipped only some bands.
    """
    min_value = min(channel.min_value for channel in channels)
    max_value = max(channel.max_value for channel in channels)
    is_constant = all(channel.has_constant_background for channel in channels)
    return [
        replace(
            channel,
            group_id=group_id,
            min_value=min_value,
            max_value=max_value,
            has_constant_background=is_constant,
        )
        for channel in channels
    ]


def _link_image_channels(case: Case, channels: list[ChannelStats]) -> list[ChannelStats]:
    """Assign the groups of the first image to every image that has the same band count."""
    band_count = case.images[0].band_count
    return [
        replace(channel, group_id=channel.group_id - channel.image_index * band_count)
        if case.images[channel.image_index].band_count == band_count
        else channel
        for channel in channels
    ]


def _mark_binary_channels(case: Case, channels: list[ChannelStats]) -> list[ChannelStats]:
    """Set the modality of input masks to "binary", so that their values are preserved.

    This needs another channel that has intensities. Without one, a two-valued image is itself the scan, such
    as a phantom.
    """
    flagged = [(channel, _is_binary(case, channel)) for channel in channels]
    if not any(
        channel.modality != "fixed" and channel.min_value < channel.max_value and not is_binary
        for channel, is_binary in flagged
    ):
        return channels
    return [replace(channel, modality="binary") if is_binary else channel for channel, is_binary in flagged]


def _is_binary(case: Case, channel: ChannelStats) -> bool:
    """Return whether `channel` has exactly two values, or is a class map that is input to the network."""
    band_count = case.images[channel.image_index].band_count
    if len(case.images) == 1 or band_count > 1 or channel.modality == "fixed":
        return False
    values = channel.get_voxels(case)
    if channel.modality == "raw" and len(np.unique(subsample_voxels(values))) <= MAX_CLASS_MAP_VALUES:
        return True
    # The subsample comes first, because it rejects most channels without a pass over every slice.
    parts = itertools.chain([values[make_subsample_slices(values)]], values)
    return channel.min_value < channel.max_value and all(
        ((part == channel.min_value) | (part == channel.max_value)).all() for part in parts
    )


def _measure_channel(
    values: Array, border: Array, image_index: int, band_index: int, group_id: int
) -> ChannelStats:
    """Measure `values`, shaped (z, y, x). `border` is a 1D subsample of the border of the field of view."""
    min_value, max_value = float(values.min()), float(values.max())
    is_finite = math.isfinite(min_value) and math.isfinite(max_value)
    if not is_finite:
        finite_parts = [plane[np.isfinite(plane)] for plane in values]
        min_value = min((float(part.min()) for part in finite_parts if part.size), default=0.0)
        max_value = max((float(part.max()) for part in finite_parts if part.size), default=0.0)
    subsample = subsample_voxels(values)
    subsample = np.sort(subsample[np.isfinite(subsample)])
    if not subsample.size:
        subsample = np.array([min_value, max_value])
    robust_min, robust_max = subsample[len(subsample) // 200], subsample[-1 - len(subsample) // 200]
    tolerance = float(BACKGROUND_TOLERANCE * (robust_max - robust_min))
    background, is_constant = _detect_constant_background(values, border)
    if is_constant:
        is_tissue = subsample != background
        subsample = subsample[is_tissue] if is_tissue.any() else np.array([min_value, max_value])
    else:  # The background is noisy: use the median of the border's dark voxels, or of its bright ones.
        dark_values = border[border <= robust_min + 1.5 * tolerance]
        bright_values = border[border >= robust_max - 1.5 * tolerance]
        candidates = np.sort(dark_values if 2 * len(dark_values) >= len(bright_values) else bright_values)
        background = float(candidates[len(candidates) // 2]) if candidates.size else min_value
        if candidates.size < len(border) / BORDER_COVERAGE_DIVISOR:
            tolerance = -1.0
    return ChannelStats(
        image_index=image_index,
        band_index=band_index,
        group_id=group_id,
        modality="relative",
        min_value=min_value,
        max_value=max_value,
        mean=float(subsample.mean()),
        std=float(subsample.std()),
        background=background,
        has_constant_background=is_constant,
        tolerance=tolerance,
        is_finite=is_finite,
    )


def _exclude_labelled_border(
    channel: ChannelStats, values: Array, border: Array, is_labelled: Array
) -> ChannelStats:
    """Measure `channel` again from the unlabelled `border`, if most of its background voxels are labelled."""
    is_background = np.abs(border - channel.background_value) <= max(channel.tolerance, 0)
    labelled_count = np.count_nonzero(is_background & is_labelled)
    if is_labelled.all() or 2 * labelled_count <= np.count_nonzero(is_background):
        return channel
    return _measure_channel(
        values, border[~is_labelled], channel.image_index, channel.band_index, channel.group_id
    )


def _detect_constant_background(values: Array, border: Array) -> tuple[float | None, bool]:
    """Return the mode of `border`, and whether it forms constant regions rather than the peak of noise.

    The mode is returned as None if it is NaN, infinite or too rare.
    """
    unique_values, counts = np.unique(border, return_counts=True)
    mode = float(unique_values[counts.argmax()])
    if counts.max() < len(border) / BORDER_COVERAGE_DIVISOR or math.isinf(mode):
        return None, False
    if math.isnan(mode):
        return None, True
    leading_slices = (slice(None),) * int(np.argmax(values.shape))
    voxels, neighbours = values[*leading_slices, :-1], values[*leading_slices, 1:]
    subsample_slices = make_subsample_slices(values)
    is_mode = voxels[subsample_slices] == mode if voxels.size else np.ones(1, bool)
    are_both_mode = is_mode & (neighbours[subsample_slices] == mode) if voxels.size else is_mode
    equal_count = np.count_nonzero(are_both_mode)
    return mode, bool(equal_count >= MIN_EQUAL_NEIGHBOUR_FRACTION * np.count_nonzero(is_mode))


def _measure_background_fraction(values: Array, channel: ChannelStats) -> float:
    is_background = np.abs(values - channel.background_value) <= channel.tolerance
    return float(np.mean(is_background | np.isnan(values)))
