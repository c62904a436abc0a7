"""The voxels around one lesion of a case, and their preparation as a donor's.

Replay depends on all of this module.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from augctl.analysis.lesion_crop import CaseCrop, crop_case
from augctl.analysis.tissue import find_unpadded_voxels
from augctl.core.cache import CacheSpec
from augctl.core.case import Case
from augctl.core.grid import Array, Box, Grid, Shape, expand_box, to_box, to_slices
from augctl.core.options import Interpolation, MixOptions
from augctl.core.scaling import UNSCALED
from augctl.core.source import Source
from augctl.core.statistics import ChannelStats, ImageStats
from augctl.ops.mix.carvemix_step import LesionLocation, make_step_error
from augctl.ops.mix.placement import find_mask_bounds
from augctl.ops.mix.transforms import pad_to_box
from augctl.ops.mix.truncation import compute_truncation_distance, trim_to_dome
from augctl.resampling.distance import compute_distance_to_mask
from augctl.resampling.foreground_bounds import ForegroundBounds
from augctl.resampling.layer import Layer
from augctl.resampling.resample import make_layer

PARTIAL_VOLUME_VOXELS = 1.5  # The distance that a structure's blur extends beyond its label.
FADE_VOXELS = 2  # The width over which the margin fades out before what it excludes.


@dataclass(frozen=True, eq=False)
class DonorFields:
    """A region as a donor's."""

    distance: Array  # the signed distance from the lesion after any trimming, up to `context_mm`
    clearance: Array  # the highest weight of the margin, from 0 to 255
    outer_class_id: int  # the most common class at the surface, which fills an interpolated outline
    row_ends: Array  # the first and last lesion voxel of each row, in the case; they span its convex hull
    bounds: ForegroundBounds | None


@dataclass(frozen=True, eq=False)
class LesionRegion:
    """A crop around one lesion. Lengths are in mm, or in pixels if the case has no spacing."""

    location: LesionLocation
    grid: Grid  # of the case
    options: MixOptions
    crop: CaseCrop
    distance: Array  # the paper's D: the signed distance from the lesion's surface, negative inside
    in_tissue: Array
    _layers: dict[tuple[Interpolation, ...], list[Layer]] = field(default_factory=dict, init=False)

    def get_donor_layers(
        self, outline_method: Interpolation, methods: Sequence[Interpolation]
    ) -> list[Layer]:
        """Return the distance, the clearance, the classes, and each channel with its entry of `methods`."""
        key, fields = (outline_method, *methods), self.donor_fields
        if key not in self._layers:
            self._layers[key] = [
                make_layer(fields.distance, outline_method, self.location.context_mm),
                make_layer(fields.clearance, "nearest"),
                make_layer(self.crop.classes, "nearest"),
                *map(make_layer, self.crop.channels, methods, strict=True),
            ]
        return self._layers[key]

    @cached_property
    def donor_fields(self) -> DonorFields:
        context, spacing, voxel = self.location.context_mm, self.grid.spacing, self.grid.median_spacing
        mask, distance = self.distance < 0, self.distance
        truncation_distance = compute_truncation_distance(self.in_tissue | mask, self.crop.box, self.grid)
        if truncation_distance is not None:
            voxel_depths = trim_to_dome(mask, -distance[mask], truncation_distance)
            if len(voxel_depths) < np.count_nonzero(distance < 0):
                distance = compute_distance_to_mask(mask, spacing)
                distance[mask] = -voxel_depths
        # The margin ends before the crop, the field of view, and other lesions and organs do.
        distance = distance.clip(-np.inf, context)
        gaps = np.float32(context) - distance
        if truncation_distance is not None:
            gaps = np.minimum(gaps, truncation_distance)
        if (other_structures := ~self.options.is_replaceable(self.crop.classes) & ~mask).any():
            gaps = np.minimum(
                gaps, compute_distance_to_mask(other_structures, spacing) - PARTIAL_VOLUME_VOXELS * voxel
            )
        clearance = np.clip(gaps * np.float32(255 / (FADE_VOXELS * voxel)), 0, 255).astype(np.uint8)
        class_ids, counts = np.unique(
            self.crop.classes[mask & (distance >= distance[mask].max() - voxel)], return_counts=True
        )
        rows = mask.any(axis=2)
        z, y = np.nonzero(rows)
        first_x, last_x = mask[rows].argmax(axis=1), mask.shape[2] - 1 - mask[rows][:, ::-1].argmax(axis=1)
        row_ends = np.hstack([[z, y, first_x], [z, y, last_x]]) + np.reshape(self.crop.box[0], (3, 1))
        return DonorFields(
            distance,
            clearance * self.in_tissue,
            int(class_ids[counts.argmax()]),
            row_ends.astype(float),
            find_mask_bounds([distance < np.float32(context)], distance.size),
        )


# A region is far smaller than its case, so many donors stay cached while the hosts change.
REGION_CACHE: CacheSpec[LesionRegion] = CacheSpec(
    192 * 2**20, lambda region: 2000 + region.crop.nbytes + 10 * region.distance.size
)


def get_lesion_region(source: Source, options: MixOptions, location: LesionLocation) -> LesionRegion:
    return source.get_or_compute(
        REGION_CACHE,
        (options, location),
        lambda: _crop_region(source.load_case(), source.stats, options, location),
    )


def expand_by_mm(box: Box, margin_mm: float, grid: Grid) -> Box:
    return expand_box(box, [math.ceil(margin_mm / step) for step in grid.spacing], grid.shape)


def label_lesions(classes: Array, options: MixOptions) -> tuple[Array, int]:
    """Return the id, from 1, of the connected component of each lesion voxel, and the component count."""
    from augctl.resampling.components import label_components

    mask = options.is_lesion(classes)
    return label_components(classes if options.instances else mask.view(np.uint8), mask)


def find_tissue_voxels(
    case: Case, stats: ImageStats, options: MixOptions, box: Box, strides: Shape = (1, 1, 1)
) -> Array:
    """Return the mask of the lattice points in `box` that are tissue, which all are in an unconfined mix."""
    if options.confine_to_tissue:
        return find_unpadded_voxels(case, stats, box, strides)
    return np.ones(case.label[to_slices(box, strides)].shape, bool)


def stack_real_values(
    arrays: Sequence[Array], channels: Sequence[ChannelStats], out: Array | None = None
) -> Array:
    """Return stored `arrays` as one float32 array in real units. NaN becomes its channel's minimum."""
    image = np.empty((len(arrays), *arrays[0].shape), np.float32) if out is None else out
    for target, array, channel in zip(image, arrays, channels, strict=True):
        values = array if channel.is_finite else np.where(np.isfinite(array), array, channel.min_value)
        target[...] = values if channel.scaling == UNSCALED else channel.scaling.to_real(values)
    return image


def _crop_region(
    case: Case, stats: ImageStats, options: MixOptions, location: LesionLocation
) -> LesionRegion:
    grid, lesion_box = case.grid, location.box
    seeds = np.array(location.seeds)[:, ::-1] - lesion_box[0]
    component_ids = label_lesions(case.label[to_slices(lesion_box)], options)[0]
    is_in_box = (
        component_ids.shape == tuple(np.subtract(*lesion_box[::-1]))
        and ((seeds >= 0) & (seeds < component_ids.shape)).all()
    )
    if not (is_in_box and (seed_ids := component_ids[tuple(seeds.T)]).all()):
        raise make_step_error("seeds", location.seeds, "lesion voxels between `start` and `stop`")
    is_selected = np.zeros(component_ids.max() + 1, bool)
    is_selected[seed_ids] = True
    mask = is_selected[component_ids]
    # With a margin of one voxel, the box contains the nearest healthy voxel of every lesion voxel.
    inner_box, box = (
        expand_box(lesion_box, (1, 1, 1), grid.shape),
        expand_by_mm(lesion_box, location.context_mm, grid),
    )
    distance = compute_distance_to_mask(pad_to_box(mask, lesion_box, box), grid.spacing)
    inner_window = to_slices(to_box(np.subtract(inner_box, box[0])))
    distance[inner_window] -= compute_distance_to_mask(distance[inner_window] > 0, grid.spacing)
    in_tissue = find_tissue_voxels(case, stats, options, box)
    return LesionRegion(location, grid, options, crop_case(case, stats, box), distance, in_tissue)
