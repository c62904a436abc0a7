"""Separate the tissue of a case from its background and padding. Replay depends on all of this module."""

import numpy as np

from augctl.core.case import Case
from augctl.core.grid import Array, Box, Shape, to_slices
from augctl.core.label_maps import make_class_mask
from augctl.core.options import MixOptions
from augctl.core.statistics import ChannelStats, ImageStats

# In HU, midway between air (-1000) and water (0). Replay depends on this value.
AIR_THRESHOLD_HU = -500

type Window = tuple[slice, slice, slice]


def is_ct_with_air(channel: ChannelStats) -> bool:
    return channel.modality == "ct" and channel.scaling.to_real(channel.min_value) < AIR_THRESHOLD_HU


def segment_tissue(case: Case, stats: ImageStats, window: Window, fill_holes: bool = False) -> Array:
    """Return the mask of the voxels in `window` where any channel differs from its background.

    With `fill_holes`, the mask includes what tissue encloses in a slice, unless the background is constant.
    """
    tissue_mask: Array = np.zeros(case.label[window].shape, bool)
    for channel in stats.intensity_channels:
        values = channel.get_voxels(case)
        is_hounsfield = is_ct_with_air(channel)
        if channel.has_constant_background and not is_hounsfield:
            tissue_mask |= channel.make_tissue_mask(values[window])
        elif channel.tolerance < 0 and not is_hounsfield:  # The channel has no background.
            return np.ones_like(tissue_mask)
        else:  # Lungs and bowel are as dark as the air outside, so whole slices are thresholded and filled.
            rows, columns = (
                slice((span.start or 0) % (span.step or 1), None, span.step) for span in window[1:]
            )
            values = values[window[0], rows, columns]
            if is_hounsfield:
                mask = values > channel.scaling.to_stored(AIR_THRESHOLD_HU)
            else:
                mask = np.abs(values - channel.background_value) > channel.tolerance
            mask = fill_enclosed_voxels(mask) if fill_holes else mask
            row, column = ((span.start or 0) // (span.step or 1) for span in window[1:])
            tissue_mask |= mask[:, row : row + tissue_mask.shape[1], column : column + tissue_mask.shape[2]]
    return tissue_mask


def find_unpadded_voxels(case: Case, stats: ImageStats, box: Box, strides: Shape = (1, 1, 1)) -> Array:
    """Return the mask of every `strides`-th voxel in `box` that is not constant padding.

    A voxel with the padding value between two voxels of tissue in its slice counts as tissue.
    """
    window = to_slices(box, strides)
    mask: Array = np.zeros(case.label[window].shape, bool)
    for channel in stats.intensity_channels:
        mask |= channel.make_tissue_mask(channel.get_voxels(case)[window])
        if mask.all():
            return mask
    between_tissue = mask[:, :-2, 1:-1] & mask[:, 2:, 1:-1] | mask[:, 1:-1, :-2] & mask[:, 1:-1, 2:]
    mask[:, 1:-1, 1:-1] |= between_tissue
    return mask


def label_mask_components(mask: Array) -> tuple[Array, int]:
    """Return the component id, from 1, of each voxel of a boolean `mask`, and the component count."""
    from augctl.resampling.components import label_components

    return label_components(mask.view(np.uint8), mask)


def fill_enclosed_voxels(mask: Array) -> Array:
    """Return a (z, y, x) `mask` plus the voxels that it encloses in both their row and their column."""
    return np.asarray(_fill_along_axis(mask, 1) & _fill_along_axis(mask, 2))


def _fill_along_axis(mask: Array, axis: int) -> Array:
    """Fill each line along `axis` from the first voxel of `mask` to the last."""
    indices = np.arange(mask.shape[axis], dtype=np.int32).reshape(-1, *[1] * (mask.ndim - 1 - axis))
    leading_gap, trailing_gap = (
        lines.argmax(axis, keepdims=True).astype(np.int32) for lines in (mask, np.flip(mask, axis))
    )
    is_between = (indices >= leading_gap) & (indices[::-1] >= trailing_gap)
    return np.asarray(is_between & mask.any(axis, keepdims=True))


def compute_confinement_mask(case: Case, stats: ImageStats, options: MixOptions, window: Window) -> Array:
    """Return the mask of the voxels in `window` that a CarveMix may cover if it is neither exact nor fitted.

    Manifests of format 1 record such mixes.
    """
    label = case.label[window]
    if not options.confine_to_tissue:
        return np.ones(label.shape, bool)
    if options.organ_class_ids:
        mask = make_class_mask(label, options.organ_class_ids)
    else:
        mask = segment_tissue(case, stats, window, fill_holes=True)
    return np.asarray(mask | options.is_lesion(label))
