"""Crop a donor to its whole lesion, with the widest margin that the paper's CarveMix can sample.

Replay depends on all of this module.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from augctl.analysis.tissue import compute_confinement_mask
from augctl.core.cache import CacheSpec
from augctl.core.case import LABEL, Case
from augctl.core.grid import Array, Box, expand_box, find_bounding_box, to_box, to_slices
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.core.statistics import ImageStats
from augctl.resampling.distance import compute_distance_to_mask


@dataclass(frozen=True, eq=False)
class CaseCrop:
    """The voxels of a case within `box`, as (z, y, x) arrays."""

    box: Box
    channels: list[Array]  # the stored values of the channels that hold intensities
    classes: Array  # the main label map
    extra_labels: Mapping[str, Array]  # the other label maps, which a case has if its structures overlap
    masks: Mapping[str, Array]

    @property
    def nbytes(self) -> int:
        arrays = (*self.channels, self.classes, *self.extra_labels.values(), *self.masks.values())
        return sum(array.nbytes for array in arrays)


@dataclass(frozen=True, eq=False)
class LesionCrop(CaseCrop):
    """A crop around all of a case's lesion."""

    # The paper's D: the signed distance from the lesion's surface in mm, negative inside. Unless the mix is
    # exact, it is infinite outside `compute_confinement_mask`.
    distance: Array
    depth: float  # the paper's d: the distance from the deepest voxel to the surface, in mm


# A lesion is far smaller than its case, so many donors stay cached while the hosts change.
LESION_CACHE: CacheSpec[LesionCrop | None] = CacheSpec(
    192 * 2**20, lambda lesion: lesion.nbytes + lesion.distance.nbytes if lesion else 100, working_set_size=24
)


def get_lesion_crop(source: Source, options: MixOptions) -> LesionCrop | None:
    """Return the cached crop of the lesion, or None if no voxel or every voxel is lesion."""
    return source.get_or_compute(
        LESION_CACHE, options, lambda: _crop_lesion(source.load_case(), source.stats, options)
    )


def get_uncropped_view(source: Source) -> CaseCrop:
    """Return a crop of the whole case that shares its arrays."""
    case = source.load_case()
    channels = [channel.get_voxels(case) for channel in source.stats.intensity_channels]
    return CaseCrop(((0, 0, 0), case.grid.shape), channels, case.label, _get_extra_labels(case), case.masks)


def crop_case(case: Case, stats: ImageStats, box: Box) -> CaseCrop:
    """Return a copy of the voxels in `box`, which does not keep `case` in memory."""
    channels = [channel.get_voxels(case)[to_slices(box)].copy() for channel in stats.intensity_channels]
    extra_labels, masks = (
        {name: array[to_slices(box)].copy() for name, array in arrays.items()}
        for arrays in (_get_extra_labels(case), case.masks)
    )
    return CaseCrop(box, channels, case.label[to_slices(box)].copy(), extra_labels, masks)


def _get_extra_labels(case: Case) -> dict[str, Array]:
    return {name: label for name, label in case.labels.items() if name != LABEL}


def _crop_lesion(case: Case, stats: ImageStats, options: MixOptions) -> LesionCrop | None:
    grid, mask = case.grid, options.is_lesion(case.label)
    lesion_box = find_bounding_box(mask)
    if lesion_box is None or mask.all():
        return None
    # With a margin of one voxel, the box contains the nearest healthy voxel of every lesion voxel.
    inner_box = expand_box(lesion_box, (1, 1, 1), grid.shape)
    interior_distance = compute_distance_to_mask(~mask[to_slices(inner_box)], grid.spacing)
    depth = float(interior_distance.max())
    outer_box = expand_box(lesion_box, [math.ceil(depth / step) for step in grid.spacing], grid.shape)
    distance = compute_distance_to_mask(mask[to_slices(outer_box)], grid.spacing)
    distance[to_slices(to_box(np.subtract(inner_box, outer_box[0])))] -= interior_distance
    if not options.exact:
        distance[~compute_confinement_mask(case, stats, options, to_slices(outer_box))] = np.inf
    margin_box = find_bounding_box(distance <= depth)
    assert margin_box
    crop = crop_case(case, stats, to_box(np.add(margin_box, outer_box[0])))
    return LesionCrop(**vars(crop), distance=distance[to_slices(margin_box)].copy(), depth=depth)
