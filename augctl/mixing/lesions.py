"""Split a case's label into lesions, and measure each as a donor's, a host's and a reference."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from augctl.analysis.lesion_stats import LesionStats
from augctl.analysis.point_samples import (
    PointSamples,
    sample_case_points,
    select_mask_points,
)
from augctl.core.cache import CacheSpec
from augctl.core.case import Case
from augctl.core.grid import (
    Array,
    Box,
    Grid,
    find_nonsingleton_axes,
    reverse_axes,
    to_box,
    to_slices,
    to_triple,
)
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.mixing.intensity_scale import IntensityScale, measure_intensity_scale
from augctl.mixing.lesion_effects import Halo, measure_halo, measure_indentations
from augctl.mixing.lesion_features import (
    Features,
    LesionView,
    Zones,
    choose_strides,
    compute_quantiles,
    measure_contact,
    measure_features,
)
from augctl.ops.mix.carvemix_step import LesionLocation
from augctl.ops.mix.lesion_region import (
    PARTIAL_VOLUME_VOXELS,
    LesionRegion,
    expand_by_mm,
    get_lesion_region,
    label_lesions,
    stack_real_values,
)
from augctl.resampling.distance import compute_distance_to_mask

# All of these values are judgements. Lengths in voxels are multiples of the median spacing.
MAX_LESIONS = 32  # A case with more is represented by this many, of all sizes.
# A component is a speck if it is below this fraction of the largest, and narrower than this many voxels.
MAX_SPECK_FRACTION, MAX_SPECK_VOXELS = 0.05, 2
# A lesion includes the specks in its box, and the far smaller components within this many voxels of it.
MAX_SATELLITE_GAP_VOXELS = 3
# A region extends this many voxels plus the lesion's width from the lesion. In a large volume the second
# term is limited, as each cached donor of a brain dataset would otherwise hold most of its brain.
MIN_CONTEXT_VOXELS = 6
LARGE_VOLUME_VOXELS, MAX_EXTRA_CONTEXT_VOXELS = 2**21, 8
MAX_EXTRA_CONTEXT_PIXELS = 256  # in a 2D image of that size
# The blurred edge of a lesion extends by this fraction of its depth beyond partial volume.
RIM_PER_DEPTH = 0.15

INTERIOR_POINT_COUNT = 64
PERILESIONAL_POINT_COUNT = 96
DISTANT_POINT_COUNT = 64
MAX_DISTANT_FRACTION = 0.15  # Distant points lie up to this fraction of the field of view from the lesion.


@dataclass(frozen=True, eq=False)
class Lesion:
    """A real lesion. Lengths are in mm, or in pixels if the case has no spacing."""

    location: LesionLocation
    volume: float
    depth: float  # the distance from the deepest voxel to the surface
    rim_mm: float  # the width of its blurred edge
    halo: Halo | None
    zones: Zones
    centre: Array  # in voxels
    covariance: Array  # of its voxel coordinates
    indentations: dict[int, float]  # from `measure_indentations`
    interior: PointSamples
    perilesional: PointSamples
    distant: PointSamples  # the surrounding anatomy
    features: Features

    @cached_property
    def perilesional_values(self) -> Array:
        """The values of the perilesional points in tissue, or of all if none is."""
        is_allowed = self.perilesional.allowed
        return np.asarray(self.perilesional.values[is_allowed | ~is_allowed.any()])

    @cached_property
    def perilesional_level(self) -> Array:
        return np.asarray(np.median(self.perilesional_values, axis=0))

    @cached_property
    def interior_level(self) -> Array:
        return np.asarray(np.median(self.interior.values, axis=0))

    @cached_property
    def peak_level(self) -> Array:
        """The 97th percentile of each channel."""
        return np.asarray(compute_quantiles(self.interior.values.T, (0.97,))[0])


@dataclass(frozen=True, eq=False)
class CaseLesions:
    lesions: list[Lesion]  # largest first
    count: int  # including those beyond MAX_LESIONS
    volume: float  # of all lesion voxels
    scale: IntensityScale


LESIONS_CACHE: CacheSpec[CaseLesions] = CacheSpec(64 * 2**20, lambda case: 1000 + 16_000 * len(case.lesions))


def get_case_lesions(source: Source, stats: LesionStats, options: MixOptions) -> CaseLesions:
    return source.get_or_compute(
        LESIONS_CACHE, options, lambda: _measure_case_lesions(source, stats, options)
    )


def compute_body_position(point: Array, stats: LesionStats) -> list[float]:
    """Return the "position" feature: the distance from the midline, and the anterior and superior offsets."""
    axes = list(stats.grid.anatomical_axes)
    signs = np.sign(stats.grid.compute_axis_directions()[range(3), axes])
    lateral, *others = signs * ((point - stats.body.centre) / np.maximum(stats.body.position_std, 1))[axes]
    return [abs(float(lateral)), *map(float, others)]


def _measure_case_lesions(source: Source, stats: LesionStats, options: MixOptions) -> CaseLesions:
    case = source.load_case()
    scale = measure_intensity_scale(source, stats, options)
    locations, voxel_count = (
        _locate_lesions(case, stats.label_extent.box, options) if stats.label_extent else ([], 0)
    )
    selected_count = min(len(locations), MAX_LESIONS)
    lesions = [
        lesion
        for index in range(selected_count)
        if (
            lesion := _measure_lesion(
                source,
                stats,
                scale,
                get_lesion_region(source, options, locations[index * len(locations) // selected_count]),
            )
        )
    ]
    return CaseLesions(lesions, len(locations), voxel_count * case.grid.voxel_volume, scale)


def _locate_lesions(case: Case, label_box: Box, options: MixOptions) -> tuple[list[LesionLocation], int]:
    """Return the lesions other than specks, largest first, and the number of lesion voxels."""
    grid = case.grid
    component_ids, component_count = label_lesions(case.label[to_slices(label_box)], options)
    if not component_count:
        return [], 0
    flat_indices = np.flatnonzero(component_ids)
    voxel_ids = component_ids.take(flat_indices)
    sizes = np.bincount(voxel_ids)[1:]
    points = np.unravel_index(flat_indices[np.argsort(voxel_ids, kind="stable")], component_ids.shape)
    first_indices = np.cumsum(sizes) - sizes
    seeds, starts, stops = (
        np.column_stack([reduce(coordinates) for coordinates in points]) + label_box[0]
        for reduce in (
            lambda coordinates: coordinates[first_indices],
            lambda coordinates: np.minimum.reduceat(coordinates, first_indices),
            lambda coordinates: np.maximum.reduceat(coordinates, first_indices) + 1,
        )
    )
    min_size = min(MAX_SPECK_FRACTION * sizes.max(), MAX_SPECK_VOXELS ** len(grid.fine_axes))
    locations, is_unassigned = [], np.ones(component_count, bool)
    for index in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= min_size)]:
        if not is_unassigned[index]:
            continue
        indices = [index]
        low, high = starts[index] - MAX_SATELLITE_GAP_VOXELS, stops[index] + MAX_SATELLITE_GAP_VOXELS
        is_satellite = is_unassigned & (starts < high).all(axis=1) & (stops > low).all(axis=1)
        is_satellite &= sizes < MAX_SPECK_FRACTION * sizes[index]
        if is_satellite.any() and not options.instances:
            near_ids = component_ids[to_slices(to_box(np.maximum([low, high] - np.array(label_box[0]), 0)))]
            near_ids = near_ids[
                compute_distance_to_mask(near_ids == index + 1, (1, 1, 1)) <= MAX_SATELLITE_GAP_VOXELS
            ]
            is_near = np.bincount(near_ids, minlength=component_count + 1)[1:] > 0
            indices += np.flatnonzero(is_satellite & (is_near | (sizes < min_size))).tolist()
        is_unassigned[indices] = False
        start, stop = starts[indices].min(axis=0), stops[indices].max(axis=0)
        extents = ((stop - start) * grid.spacing)[find_nonsingleton_axes(grid.shape)]
        extra_context = float(extents.min())
        if grid.voxel_count > LARGE_VOLUME_VOXELS:
            max_voxels = MAX_EXTRA_CONTEXT_VOXELS if len(extents) == 3 else MAX_EXTRA_CONTEXT_PIXELS
            extra_context = min(extra_context, max_voxels * grid.median_spacing)
        start_xyz, stop_xyz, *seeds_xyz = (
            to_triple(reverse_axes(point.tolist())) for point in (start, stop, *seeds[indices])
        )
        context_mm = float(f"{MIN_CONTEXT_VOXELS * grid.median_spacing + extra_context:.4g}")
        locations.append(LesionLocation(start_xyz, stop_xyz, tuple(seeds_xyz), context_mm))
    return locations, len(flat_indices)


def _measure_lesion(
    source: Source, stats: LesionStats, scale: IntensityScale, region: LesionRegion
) -> Lesion | None:
    """Return the measurements of a lesion, or None if no healthy tissue surrounds it."""
    case, crop, grid, options = source.load_case(), region.crop, region.grid, region.options
    depth, voxel = -float(region.distance.min()), grid.median_spacing
    if depth == np.inf:
        return None
    perilesional_mm = min(4 * voxel + depth / 2, region.location.context_mm - 3 * voxel)
    zones = Zones(
        PARTIAL_VOLUME_VOXELS * voxel, perilesional_mm, min(1.5 * perilesional_mm, region.location.context_mm)
    )
    box = expand_by_mm(region.location.box, zones.outer, grid)
    strides = choose_strides(box, grid)
    window = to_slices(to_box(np.subtract(box, crop.box[0])), strides)
    distance, classes = region.distance[window], crop.classes[window]
    mask = distance < 0
    is_perilesional = (
        options.is_replaceable(classes) & (distance > zones.blurred) & (distance <= zones.perilesional)
    )
    if not (mask.any() and is_perilesional.any()):
        return None
    image = stack_real_values([channel[window] for channel in crop.channels], source.stats.intensity_channels)
    view = LesionView(image, classes, region.in_tissue[window], mask, distance, grid, strides)
    points = np.argwhere(mask) * strides + box[0]
    centre = points.mean(axis=0)
    features = measure_features(view, zones, scale, options) | {
        "position": compute_body_position(centre, stats),
        "lesion contact": measure_contact(view, options),
    }
    interior_points, perilesional_points = (
        select_mask_points(zone, point_count) * strides + box[0]
        for zone, point_count in ((mask, INTERIOR_POINT_COUNT), (is_perilesional, PERILESIONAL_POINT_COUNT))
    )
    interior, perilesional, distant = (
        sample_case_points(case, source.stats, options, zone_points)
        for zone_points in (
            interior_points,
            perilesional_points,
            _make_distant_points(perilesional_points, centre, grid),
        )
    )
    # In CT, what looks like a lesion beside it is usually a wall or a vessel.
    can_have_halo = not (options.organ_class_ids or any(tissue.is_hounsfield for tissue in stats.body.tissue))
    return Lesion(
        location=region.location,
        volume=int(np.count_nonzero(region.distance < 0)) * grid.voxel_volume,
        depth=depth,
        rim_mm=round(zones.blurred + RIM_PER_DEPTH * min(depth, region.location.context_mm), 4),
        halo=measure_halo(view, zones, scale) if can_have_halo else None,
        zones=zones,
        centre=centre,
        # A voxel's own extent adds the variance of a uniform distribution.
        covariance=(points - centre).T @ (points - centre) / len(points) + np.eye(3) / 12,
        indentations=measure_indentations(case, region.location.box, depth, options),
        interior=interior,
        perilesional=perilesional,
        distant=distant,
        features=features,
    )


def _make_distant_points(perilesional_points: Array, centre: Array, grid: Grid) -> Array:
    """Return points at evenly distributed distances beyond `perilesional_points`, seen from `centre`."""
    points = np.resize(perilesional_points, (DISTANT_POINT_COUNT, 3))
    radii = np.linalg.norm((points - centre) * grid.spacing, axis=1) + grid.median_spacing
    max_distance = MAX_DISTANT_FRACTION * np.median(np.multiply(grid.shape, grid.spacing))
    distances = max_distance * np.arange(1, len(points) + 1) / len(points)
    return np.asarray(np.rint(points + (points - centre) * (distances / radii)[:, None]))
