"""Representative points of a case: those that align it, and those where a lesion may be placed."""

from functools import cache
from typing import NamedTuple

import numpy as np

from augctl.analysis.body import find_body_points
from augctl.analysis.lesion_stats import LesionStats
from augctl.analysis.point_samples import PointSamples, sample_case_points, select_mask_points
from augctl.core.cache import CacheSpec
from augctl.core.grid import Array, Box, find_bounding_box, to_slices
from augctl.core.label_maps import make_class_mask
from augctl.core.options import MixOptions
from augctl.core.source import Source

ALIGNMENT_POINT_COUNT = 512
MAX_CANDIDATE_SITES = 2048
# Multiples of this vector, modulo 1, are Roberts's low-discrepancy sequence in the unit cube.
ROBERTS_INCREMENTS = (0.8191725133961645, 0.6710436067037893, 0.5497004779019703)


class Landmarks(NamedTuple):
    alignment_samples: PointSamples  # throughout the body's box, and as many again in any organ
    candidate_sites: PointSamples  # healthy voxels in the organ, or else the placement region or body


LANDMARK_CACHE: CacheSpec[Landmarks] = CacheSpec(256, lambda landmarks: 1)


def get_landmarks(source: Source, stats: LesionStats, options: MixOptions) -> Landmarks:
    return source.get_or_compute(LANDMARK_CACHE, options, lambda: _select_landmarks(source, stats, options))


def _select_landmarks(source: Source, stats: LesionStats, options: MixOptions) -> Landmarks:
    case = source.load_case()
    alignment_points = _select_box_points(stats.body.box, ALIGNMENT_POINT_COUNT)
    sites = _select_box_points(stats.body.box, MAX_CANDIDATE_SITES)
    mask = case.masks.get(options.placement_region or "")
    if options.organ_class_ids and stats.label_extent:
        box = stats.label_extent.box
        organ_mask = make_class_mask(case.label[to_slices(box)], options.organ_class_ids)
        sites = select_mask_points(organ_mask, MAX_CANDIDATE_SITES) + box[0]
        alignment_points = np.vstack([alignment_points, sites[:ALIGNMENT_POINT_COUNT]])
    elif mask is not None and (mask_box := find_bounding_box(mask)):
        sites = select_mask_points(mask[to_slices(mask_box)], MAX_CANDIDATE_SITES) + mask_box[0]
    elif options.confine_to_tissue:  # The air beside a chest looks like the lung within it.
        sites = sites[find_body_points(case, source.stats, options.background, sites)]
    site_samples = sample_case_points(case, source.stats, options, sites.astype(float))
    is_candidate = site_samples.allowed & options.is_replaceable(site_samples.classes)
    return Landmarks(
        sample_case_points(case, source.stats, options, alignment_points),
        PointSamples(*(np.asfortranarray(array[is_candidate]) for array in site_samples)),
    )


@cache
def _make_unit_cube_points(point_count: int) -> Array:
    return np.asarray((0.5 + np.arange(point_count)[:, None] * np.array(ROBERTS_INCREMENTS)) % 1)


def _select_box_points(box: Box, point_count: int) -> Array:
    """Return the coordinates of evenly distributed voxels of `box`, shaped (point_count, 3)."""
    low, high = np.array(box)
    return np.asarray(low + (_make_unit_cube_points(point_count) * (high - low)).astype(int))
