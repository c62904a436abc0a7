"""Apply the fitted CarveMix steps of release 0.2.0, which identify a lesion component by its index.

The index refers to the list that this module computes from the donor's label. Replay depends on all of
this module, which is frozen. New steps are applied by `fitted`.
"""

import math
from dataclasses import dataclass

import numpy as np

from augctl.analysis.lesion_crop import CaseCrop, crop_case
from augctl.analysis.point_samples import select_mask_points
from augctl.analysis.tissue import find_unpadded_voxels, label_mask_components
from augctl.core.cache import CacheSpec
from augctl.core.case import Case
from augctl.core.grid import Array, Box, Grid, expand_box, find_bounding_box, to_box, to_slices
from augctl.core.label_maps import make_class_mask, make_mask_without_class
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.core.statistics import ImageStats
from augctl.ops.mix.carvemix_step import CarveMix, make_step_error
from augctl.ops.mix.paste import MixCompositor, compute_feather_weights, find_shared_organ
from augctl.ops.mix.placement import Placement, find_mask_bounds
from augctl.ops.mix.transforms import merge_boxes, pad_to_box
from augctl.ops.mix.truncation import compute_truncation_distance, trim_to_dome
from augctl.ops.patch import Patch
from augctl.resampling.distance import compute_distance_to_mask

# Lengths in voxels are multiples of the donor's finest spacing.
MAX_COMPONENTS = 64  # Only the largest components of a lesion are used.
MERGE_DISTANCE = 2  # Lesions within about this many voxels of each other form one component.
MARGIN_PER_LAMBDA = 2  # The margin widens by this multiple of lambda, which is at most the depth.
# In a volume above LARGE_VOLUME_VOXELS, lambda widens the margin by at most MAX_MARGIN_VOXELS. Without
# that limit, each cached donor of a brain dataset held most of its brain.
LARGE_VOLUME_VOXELS = 2**21
MAX_MARGIN_VOXELS = 10
# The inner and outer distance of the perilesional region from the component, in voxels. Half of the
# component's depth is added to the outer distance.
PERILESIONAL_RANGE = (1.2, 4)
PERILESIONAL_POINT_COUNT = 128
PARTIAL_VOLUME_WIDTH = 1.5  # The distance in voxels that a structure's blur extends beyond its label.

# A component is enclosed by the organ, rather than bulging from it, if at least this fraction of its
# perilesional points are in the organ.
MIN_ENCLOSED_FRACTION = 0.9
MIN_MARGIN_VOXELS = 3  # The width of the feathered margin at a lambda of 0.


@dataclass(frozen=True, eq=False)
class _Component:
    """One component of a donor's lesion. Lengths are in mm, or in pixels if the case has no spacing."""

    crop: CaseCrop  # the donor's voxels around the component
    # The paper's D on the crop: the signed distance from the surface, negative inside. It is raised to
    # `max_distance` at the voxels that the margin must exclude.
    distance: Array
    max_distance: float  # the upper limit of `distance`, which exceeds every margin
    max_extra_margin: float  # the width that the largest lambda adds to the margin
    finest_spacing: float  # of the donor
    depth: float  # the distance from the deepest voxel to the surface
    perilesional_classes: Array  # at points in the healthy tissue immediately around the component


def _estimate_bytes(components: list[_Component]) -> int:
    return 100 + sum(entry.crop.nbytes + entry.distance.nbytes + 1000 for entry in components)


# Components are far smaller than their case, so many donors stay cached while the hosts change.
COMPONENT_CACHE: CacheSpec[list[_Component]] = CacheSpec(192 * 2**20, _estimate_bytes, working_set_size=24)


def apply_indexed_components(step: CarveMix, host: Source, donor: Source, options: MixOptions) -> Patch:
    components = donor.get_or_compute(
        COMPONENT_CACHE, options, lambda: _extract_components(donor.load_case(), donor.stats, options)
    )
    if not components:
        raise make_step_error("donor", step.donor, "a case with both a lesion and other tissue")
    max_depth = max(component.depth for component in components)
    layers = []
    for index, placed in enumerate(step.pieces):
        if placed.piece is None or not 0 <= placed.piece < len(components):
            raise make_step_error(f"pieces[{index}].piece", placed.piece, f"0 to {len(components) - 1}")
        component = components[placed.piece]
        extra_margin = step.lambda_mm * component.max_extra_margin / max_depth
        margin = MIN_MARGIN_VOXELS * component.finest_spacing + extra_margin
        donor_mask = component.distance < margin
        bounds = find_mask_bounds([donor_mask], donor_mask.size)
        placement = Placement.from_mask(
            component.crop, placed.transform, host.load_case().grid, donor_mask, bounds
        )
        layers.append((component, placement, margin, placed.intensity))

    patch_box = merge_boxes([placement.box for _, placement, *_ in layers])
    compositor = MixCompositor(host, donor.stats, patch_box, options)
    for component, placement, margin, intensity_maps in layers:
        host_classes = compositor.get_host_classes(placement.box)
        donor_classes = placement.resample_nearest(component.crop.classes)
        distance = placement.resample_nearest(component.distance, component.max_distance)
        allowed = _find_allowed_voxels(component, placement.box, host_classes, host, options)
        mix_mask = (distance < margin) & allowed
        lesion_mask = mix_mask & (distance < 0)
        if options.organ_class_ids:  # The margin is blended only where both cases have the organ.
            mix_mask &= lesion_mask | find_shared_organ(host_classes, donor_classes, options)
        weights = compute_feather_weights(distance[mix_mask] / np.float32(margin))
        compositor.blend_images(placement, mix_mask, intensity_maps, weights, placement.interpolation)
        compositor.paste_labels(placement, lesion_mask, donor_classes)
        # Masks change where the donor's weight exceeds one half. Replay depends on this threshold.
        compositor.paste_masks(placement, mix_mask & (distance < margin / 2))
    return compositor.to_patch()


def _find_allowed_voxels(
    component: _Component, box: Box, host_classes: Array, host: Source, options: MixOptions
) -> Array:
    """Return the mask of the voxels in the host's `box` that `component` may cover."""
    case = host.load_case()
    if _is_confined_to_organ(component, options):
        allowed = make_class_mask(host_classes, options.organ_class_ids)
    else:
        allowed = options.is_replaceable(host_classes)
    if options.confine_to_tissue:
        allowed &= find_unpadded_voxels(case, host.stats, box)
    if options.placement_region and options.placement_region in case.masks:
        allowed &= case.masks[options.placement_region][to_slices(box)] != 0
    return allowed


def _is_confined_to_organ(component: _Component, options: MixOptions) -> bool:
    """Return whether there is an organ, and `component` must lie entirely within it."""
    if not options.organ_class_ids:
        return False
    if not options.may_exceed_organ:
        return True
    in_organ = make_class_mask(component.perilesional_classes, options.organ_class_ids)
    return bool(in_organ.mean() >= MIN_ENCLOSED_FRACTION)


def _extract_components(case: Case, stats: ImageStats, options: MixOptions) -> list[_Component]:
    lesion_mask = options.is_lesion(case.label)
    lesion_box = find_bounding_box(lesion_mask)
    if lesion_box is None:
        return []
    lesion_mask = np.ascontiguousarray(lesion_mask[to_slices(lesion_box)])
    label = case.label[to_slices(lesion_box)]
    id_map = _assign_component_ids(lesion_mask, label, case.grid, options.instances)
    # Sort the lesion's voxels by component id, so that each component is one range of `flat_indices`.
    voxel_ids = id_map[lesion_mask]
    flat_indices = np.flatnonzero(lesion_mask)[np.argsort(voxel_ids, kind="stable")]
    sizes = np.bincount(voxel_ids)
    stops = np.cumsum(sizes)
    components = []
    for component_id in np.argsort(-sizes, kind="stable")[: min(MAX_COMPONENTS, len(sizes) - 1)]:
        stop = stops[component_id]
        coordinates = np.unravel_index(flat_indices[stop - sizes[component_id] : stop], lesion_mask.shape)
        box = to_box([[axis.min() for axis in coordinates], [axis.max() + 1 for axis in coordinates]])
        mask = lesion_mask[to_slices(box)] & (id_map[to_slices(box)] == component_id)
        if component := _build_component(case, stats, options, to_box(np.add(box, lesion_box[0])), mask):
            components.append(component)
    return components


def _assign_component_ids(lesion_mask: Array, label: Array, grid: Grid, has_instances: bool) -> Array:
    """Return an array that holds a component id, from 1, at each voxel of `lesion_mask`."""
    from augctl.resampling.components import label_components

    if has_instances:
        return label_components(label, lesion_mask)[0]
    # Finding the components of a max-pooled mask merges lesions that are close to each other.
    block_shape = [max(1, round(MERGE_DISTANCE * grid.finest_spacing / step)) for step in grid.spacing]
    pooled = lesion_mask
    for axis, length in enumerate(block_shape):
        pooled = np.logical_or.reduceat(pooled, np.arange(0, lesion_mask.shape[axis], length), axis)
    id_map = label_mask_components(pooled)[0]
    for axis, length in enumerate(block_shape):
        id_map = id_map.take(np.arange(lesion_mask.shape[axis]) // length, axis)
    return id_map


def _build_component(
    case: Case, stats: ImageStats, options: MixOptions, mask_box: Box, mask: Array
) -> _Component | None:
    """Return the component whose `mask` covers `mask_box`, or None if no healthy tissue surrounds it."""
    grid, finest_spacing = case.grid, case.grid.finest_spacing
    # With a margin of one voxel, the box contains the nearest healthy voxel of every lesion voxel.
    inner_box = expand_box(mask_box, (1, 1, 1), grid.shape)
    voxel_depths = compute_distance_to_mask(~pad_to_box(mask, mask_box, inner_box), grid.spacing)
    depth = float(voxel_depths.max())
    if math.isinf(depth):
        return None

    max_extra_margin: float = MARGIN_PER_LAMBDA * depth
    if grid.shape[0] > 1 and grid.voxel_count > LARGE_VOLUME_VOXELS:
        max_extra_margin = min(max_extra_margin, MAX_MARGIN_VOXELS * finest_spacing)
    max_distance = PERILESIONAL_RANGE[1] * finest_spacing + max_extra_margin
    box = expand_box(mask_box, [math.ceil(max_distance / step) for step in grid.spacing], grid.shape)
    crop = crop_case(case, stats, box)
    tissue_mask = find_unpadded_voxels(case, stats, box) if options.confine_to_tissue else np.True_
    mask = pad_to_box(voxel_depths > 0, inner_box, box)
    voxel_depths = voxel_depths[voxel_depths > 0]

    truncation_distance = compute_truncation_distance(tissue_mask | mask, box, grid)
    if truncation_distance is not None:
        voxel_depths = trim_to_dome(mask, voxel_depths, truncation_distance)

    distance = compute_distance_to_mask(mask, grid.spacing)
    perilesional_points = select_mask_points(
        ~options.is_lesion(crop.classes)
        & make_mask_without_class(crop.classes, options.ignore_class_id)
        & (distance > PERILESIONAL_RANGE[0] * finest_spacing)
        & (distance <= PERILESIONAL_RANGE[1] * finest_spacing + depth / 2),
        PERILESIONAL_POINT_COUNT,
    )
    if not len(perilesional_points):
        return None

    # Raise the distance so that the margin fades out before a truncated face, and before other lesions and
    # organs with their partial-volume voxels.
    if truncation_distance is not None:
        np.maximum(distance, max_distance - truncation_distance, out=distance)
    other_structures = ~options.is_replaceable(crop.classes) & ~mask
    if other_structures.any():
        gaps = compute_distance_to_mask(other_structures, grid.spacing)
        for distance_slice, gap in zip(distance, gaps, strict=True):
            floor = max_distance * (1 - (gap / finest_spacing - PARTIAL_VOLUME_WIDTH) / MERGE_DISTANCE)
            np.maximum(distance_slice, floor, out=distance_slice)
    np.minimum(distance, max_distance, out=distance)
    np.copyto(distance, max_distance, where=~tissue_mask)
    distance[mask] = -voxel_depths

    return _Component(
        crop=crop,
        distance=distance,
        max_distance=max_distance,
        max_extra_margin=max_extra_margin,
        finest_spacing=finest_spacing,
        depth=depth,
        perilesional_classes=crop.classes[tuple(perilesional_points.T)],
    )
