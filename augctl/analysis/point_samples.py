"""Sample a case at scattered points. A few hundred points suffice to score how well two cases match.

Replay depends on all of this module, as released splices and fitted mixes use it.
"""

from typing import NamedTuple

import numpy as np

from augctl.core.case import Case
from augctl.core.grid import Array
from augctl.core.options import MixOptions
from augctl.core.scaling import UNSCALED
from augctl.core.statistics import ImageStats

# Multiples of this number, modulo 1, are a low-discrepancy sequence. Replay depends on this value.
INVERSE_GOLDEN_RATIO = 0.6180339887498949


class PointSamples(NamedTuple):
    """A case's voxels at an array of points. The leading axes of all fields are the same."""

    points: Array  # voxel coordinates in z, y, x order, shaped (..., 3)
    values: Array  # intensities in real units, shaped (..., channels)
    classes: Array
    in_bounds: Array  # Where False, `values` and `classes` are those of the nearest voxel in bounds.
    allowed: Array  # whether a point is in bounds, in tissue, and in the placement region if that is a mask


def sample_case_points(case: Case, stats: ImageStats, options: MixOptions, points: Array) -> PointSamples:
    """Sample `case` at the voxels nearest to `points`, shaped (..., 3)."""
    from augctl.resampling import distance_kernels

    shape = points.shape[:-1]
    flat_indices, in_bounds = np.empty(shape, np.int64), np.empty(shape, bool)
    coordinates = np.ascontiguousarray(points.transpose(-1, *range(len(shape))), float).reshape(3, -1)
    distance_kernels.find_nearest_indices(
        coordinates, case.grid.shape, flat_indices.reshape(-1), in_bounds.reshape(-1)
    )
    # Each channel is contiguous in memory, as NumPy is slow along a short last axis.
    values = np.empty((len(stats.intensity_channels), *shape), np.float32)
    has_padding = options.confine_to_tissue and all(
        channel.has_constant_background or not channel.is_finite for channel in stats.intensity_channels
    )
    in_tissue = np.zeros(shape, bool)
    for index, channel in enumerate(stats.intensity_channels):
        image = case.images[channel.image_index]
        band_indices = flat_indices * image.band_count if image.band_count > 1 else flat_indices
        stored = image.voxels.reshape(-1)[channel.band_index :].take(band_indices)
        if has_padding:
            in_tissue |= channel.make_tissue_mask(stored)
        if not channel.is_finite:
            stored = np.where(np.isfinite(stored), stored, channel.min_value)
        values[index] = stored if channel.scaling == UNSCALED else channel.scaling.to_real(stored)
    allowed = in_bounds & in_tissue if has_padding else in_bounds
    if (region_mask := case.masks.get(options.placement_region or "")) is not None:
        allowed = allowed & (region_mask.reshape(-1).take(flat_indices) != 0)
    class_ids = case.label.reshape(-1).take(flat_indices)
    return PointSamples(points, values.transpose(*range(1, len(shape) + 1), 0), class_ids, in_bounds, allowed)


def select_mask_points(mask: Array, max_count: int) -> Array:
    """Return the coordinates of up to `max_count` evenly distributed voxels of `mask`, shaped (n, 3)."""
    flat_indices = np.flatnonzero(mask)
    if len(flat_indices) > max_count:
        fractions = np.arange(max_count) * INVERSE_GOLDEN_RATIO % 1
        flat_indices = flat_indices[(fractions * len(flat_indices)).astype(int)]
    return np.column_stack(np.unravel_index(flat_indices, mask.shape))
