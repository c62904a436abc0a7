"""Measure how a real lesion affects its surroundings: its unlabelled halo, and the classes it indents."""

from typing import NamedTuple

import numpy as np

from augctl.core.case import Case
from augctl.core.grid import Array, Box, to_slices, to_triple
from augctl.core.options import MixOptions
from augctl.mixing.intensity_scale import IntensityScale
from augctl.mixing.lesion_features import LesionView, Zones, choose_strides, compute_quantiles
from augctl.ops.mix.lesion_region import expand_by_mm
from augctl.resampling.distance import compute_distance_to_mask

# These values are judgements.
# A lesion is conspicuous if it differs this much from its surroundings, in the unit of `IntensityScale`.
MIN_LESION_CONTRAST = 0.45
# Its halo is the shells in which the voxels with the first fraction of its contrast exceed their usual rate
# by the second.
HALO_CONTRAST_FRACTION, MAX_HALO_EXCESS = 0.5, 0.01


class Halo(NamedTuple):
    """The unlabelled voxels around a lesion that look like it."""

    distance: float
    limits: Array  # of their intensities, shaped (2, channel); NaN is unbounded


def measure_halo(view: LesionView, zones: Zones, scale: IntensityScale) -> Halo | None:
    """Return where voxels that look like the lesion are more common than far from it, if anywhere."""
    is_healthy = view.in_tissue & ~view.mask
    is_distant = is_healthy & (view.distance > zones.perilesional)
    if not is_distant.any():
        return None
    lesion_level, level = (
        compute_quantiles(view.image[:, mask], (0.5,))[0] for mask in (view.mask, is_distant)
    )
    # Air may dominate the distant voxels, so the case's level stands in if that is nearer to the lesion's.
    level = np.where(np.abs(scale.levels - lesion_level) < np.abs(level - lesion_level), scale.levels, level)
    index = int(np.abs((lesion_level - level) / scale.units).argmax())
    contrast = lesion_level[index] - level[index]
    if not abs(contrast) > MIN_LESION_CONTRAST * scale.units[index]:
        return None
    is_alike = (view.image[index] - level[index]) / contrast > HALO_CONTRAST_FRACTION
    max_fraction = is_alike[is_distant].mean() + MAX_HALO_EXCESS
    step = max(view.grid.median_spacing, zones.perilesional / 8)
    distance = zones.blurred
    while distance + step < zones.perilesional:
        is_shell = is_healthy & (view.distance > distance) & (view.distance <= distance + step)
        if is_alike[is_shell].sum() <= max_fraction * is_shell.sum():
            break
        distance += step
    limits = np.full((2, len(level)), np.nan)
    limits[int(contrast < 0), index] = level[index] + HALO_CONTRAST_FRACTION * contrast
    return Halo(round(distance + step, 4), limits) if distance > zones.blurred else None


def measure_indentations(case: Case, box: Box, depth: float, options: MixOptions) -> dict[int, float]:
    """Return, for the background and each class of the organ, the fraction of a lesion that indents it.

    Those are the voxels in the class's morphological closing by a ball twice as wide as the lesion.
    """
    if not options.organ_class_ids:
        return {options.background: 1}
    grid, radius = case.grid, 2 * depth + case.grid.median_spacing
    outer_box = expand_by_mm(box, 2 * radius, grid)
    strides = choose_strides(outer_box, grid)
    classes = case.label[to_slices(outer_box, strides)]
    spacing = to_triple(np.multiply(grid.spacing, strides).tolist())
    points = np.argwhere(options.is_lesion(classes))
    points = points[
        ((points * strides + outer_box[0] >= box[0]) & (points * strides + outer_box[0] < box[1])).all(axis=1)
    ]
    indentations = {}
    for class_id in (*options.organ_class_ids, options.background):
        if len(points) and (mask := classes == class_id).any():
            distance = compute_distance_to_mask(compute_distance_to_mask(mask, spacing) > radius, spacing)
            indentations[class_id] = float((distance[tuple(points.T)] > radius + min(spacing)).mean())
    return indentations
