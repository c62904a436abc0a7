"""Select the constant with which a sample is filled beyond the field of view of its source.

The fill is one voxel of the border, in all channels at once, so it is a colour that the case really has.
"""

import math
from collections.abc import Sequence
from copy import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from augctl.analysis.subsample import make_subsample_slices, subsample_voxels
from augctl.core.case import Case
from augctl.core.grid import Array, Shape
from augctl.core.statistics import ChannelStats

SAMPLE_COUNT = 512
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

# These values are judgements. A voxel counts as background within this fraction of the channel's range
# (percentiles 0.5 to 99.5) from the background value, which separates noisy air from tissue.
BACKGROUND_TOLERANCE = 0.1
# A background must cover at least one in this many border voxels. Otherwise tissue fills the field of view.
BORDER_COVERAGE_DIVISOR = 5
# A frame, such as a white outline or a row of zeros from resampling, is at most this fraction of an axis
# wide, or this many voxels.
MAX_FRAME_FRACTION, MAX_FRAME_VOXELS = 0.02, 2
# A real value below this is a code for padding, such as -2048, -3024 or -32768, unless more than this
# fraction of the other voxels are as low. The minimum of five real CT scans was -1207 to -1000 HU.
MIN_MEASURED_VALUE, MAX_LOW_VOXEL_FRACTION = -1250, 0.05

type _Points = tuple[Array, ...]  # z, y and x indices


class Fill(NamedTuple):
    channels: list[ChannelStats]  # with their `fill`
    border_class_id: int | None  # as in `ImageStats`


def select_fill(
    case: Case, channels: Sequence[ChannelStats], axes: tuple[int, ...], background_id: int
) -> Fill:
    """Select the fill of `case` among the unlabelled voxels at both ends of `axes`."""
    shape = case.grid.shape
    points = _sample_border(shape, axes, (0, 0, 0))
    classes, border_class_id = case.label[points], None
    is_unlabelled = classes == background_id
    if 2 * np.count_nonzero(is_unlabelled) < len(classes):
        class_ids, counts = np.unique(classes[~is_unlabelled], return_counts=True)
        border_class_id = int(class_ids[counts.argmax()])
    colour = _select_colour(case, channels, points, background_id)

    margins = [
        max(MAX_FRAME_VOXELS, int(MAX_FRAME_FRACTION * length))
        if axis in axes and length > 4 * MAX_FRAME_VOXELS
        else 0
        for axis, length in enumerate(shape)
    ]
    if any(_is_frame_value(case, *entry, margins) for entry in zip(channels, colour, strict=True)):
        points = _sample_border(shape, axes, tuple(margins))
        if (case.label[points] == background_id).any():
            colour = _select_colour(case, channels, points, background_id)
    filled_channels = []
    for channel, value in zip(channels, colour, strict=True):
        fill = _replace_padding(case, channel, value)
        is_own_value = math.isfinite(fill) and fill != channel.background
        filled_channels.append(replace(channel, fill=fill) if is_own_value else channel)
    return Fill(filled_channels, border_class_id)


@lru_cache(maxsize=32)
def _sample_border(shape: Shape, axes: tuple[int, ...], margins: Shape) -> _Points:
    """Return about `SAMPLE_COUNT` points at both ends of `axes`, `margins` voxels from the edges."""
    inner_shape = [length - 2 * margin for length, margin in zip(shape, margins, strict=True)]
    total_area = 2 * sum(math.prod(inner_shape) // inner_shape[axis] for axis in axes)
    faces = []
    for axis in axes:
        face_shape = [1 if index == axis else length for index, length in enumerate(inner_shape)]
        area = math.prod(face_shape)
        # Unlike a constant stride, this sequence does not alias with the length of a row.
        fractions = np.arange(math.ceil(SAMPLE_COUNT * area / total_area)) * GOLDEN_RATIO % 1
        first_face = np.array(np.unravel_index((fractions * area).astype(np.intp), face_shape))
        last_face = first_face.copy()
        last_face[axis] = inner_shape[axis] - 1
        faces += [first_face, last_face]
    return tuple(np.concatenate(faces, axis=1) + np.array(margins)[:, None])


def _sample_labelled(label: Array, background_id: int) -> _Points:
    """Return up to `SAMPLE_COUNT` evenly spaced points of `label` that are not background."""
    slices = make_subsample_slices(label)
    is_labelled = label[slices] != background_id
    flat_indices = np.flatnonzero(is_labelled)
    points = np.unravel_index(flat_indices[:: 1 + len(flat_indices) // SAMPLE_COUNT], is_labelled.shape)
    return tuple(span.start + span.step * indices for span, indices in zip(slices, points, strict=True))


def _select_colour(
    case: Case, channels: Sequence[ChannelStats], points: _Points, background_id: int
) -> list[float]:
    """Return each channel's value at one of `points`: one of the background, or else a typical one."""
    values = np.concatenate([image.voxels[points] for image in case.images], axis=1, dtype=np.float64).T
    is_unlabelled = case.label[points] == background_id
    is_candidate = is_unlabelled if is_unlabelled.any() else ~is_unlabelled
    varying = []
    for index, channel in enumerate(channels):
        if channel.has_constant_background or not channel.is_finite:
            # Prefer the voxels of a constant background, and otherwise the finite ones.
            is_tissue = channel.make_tissue_mask(values[index])
            is_preferred = is_candidate & (~is_tissue if channel.has_constant_background else is_tissue)
            if is_preferred.any():
                is_candidate = is_preferred
                if channel.has_constant_background:
                    continue
        varying.append(index)
    values, column = values[:, is_candidate], None if varying else 0
    if column is None and not any(image.palette for image in case.images):
        column = _find_background_voxel([channels[index] for index in varying], values[varying])
    if column is None:
        column = _find_typical_voxel(case, tuple(indices[is_candidate] for indices in points), background_id)
    return list(values[:, column].tolist())


def _find_background_voxel(channels: Sequence[ChannelStats], values: Array) -> int | None:
    """Return the column of `values` nearest to the backgrounds of `channels`, if those form one colour.

    They do if they are all dark or all bright, and enough voxels have them all at once.
    """
    if len({channel.background_value < channel.mean for channel in channels}) > 1:
        return None
    distances = np.abs(values - [[channel.background_value] for channel in channels])
    is_background = (distances <= [[channel.tolerance] for channel in channels]).all(axis=0)
    if BORDER_COVERAGE_DIVISOR * np.count_nonzero(is_background) < len(is_background):
        return None
    return int(distances.sum(axis=0).argmin())


def _find_typical_voxel(case: Case, points: _Points, background_id: int) -> int:
    """Return the index of the one of `points` whose colour is nearest to their median.

    If a labelled structure has that colour, the fill would look like an unlabelled part of it. The result is
    then the most different colour that is not rare.
    """
    colours = _read_colours(case, points)
    median = np.sort(colours)[:, colours.shape[1] // 2, None]
    labelled = np.sort(_read_colours(case, _sample_labelled(case.label, background_id)))
    if count := labelled.shape[1]:
        low, middle, high = (labelled[:, count * decile // 10, None] for decile in (1, 5, 9))
        if ((low <= median) & (median <= high)).all():
            order = np.argsort(np.abs(colours - middle).sum(axis=0), kind="stable")
            return int(order[-1 - len(order) // BORDER_COVERAGE_DIVISOR])
    return int(np.abs(colours - median).sum(axis=0).argmin())


def _read_colours(case: Case, points: _Points) -> Array:
    """Return the values at `points`, shaped (bands, points), with RGB in place of palette indices."""
    bands = [image.apply_palette(image.voxels[points]) for image in case.images]
    colours = np.concatenate(bands, axis=1, dtype=np.float64).T
    return np.where(np.isfinite(colours), colours, 0)


def _is_frame_value(case: Case, channel: ChannelStats, value: float, margins: Sequence[int]) -> bool:
    """Return whether `value` is far outside the range of the voxels inside `margins`."""
    if channel.modality in ("fixed", "binary") or not channel.has_constant_background:
        return False
    interior = tuple(slice(margin, -margin or None) for margin in margins)
    voxels = channel.get_voxels(case)[interior]
    if voxels[0, 0, 0] == value:
        return False
    subsample = subsample_voxels(voxels)
    low, high = np.fmin.reduce(subsample), np.fmax.reduce(subsample)
    return bool(max(low - value, value - high) > BACKGROUND_TOLERANCE * (high - low))


def _replace_padding(case: Case, channel: ChannelStats, value: float) -> float:
    """Return `value`, or a low measured value, such as that of air, if `value` is a code for padding."""
    if not channel.scaling.to_real(value) < MIN_MEASURED_VALUE:
        return value
    subsample = subsample_voxels(channel.get_voxels(case))
    others = subsample[np.isfinite(subsample) & (subsample != value)]
    if not others.size:
        return value
    order = np.argsort(channel.scaling.to_real(others))
    low_value = float(others[order[int(MAX_LOW_VOXEL_FRACTION * len(others))]])
    return low_value if channel.scaling.to_real(low_value) >= MIN_MEASURED_VALUE else value
