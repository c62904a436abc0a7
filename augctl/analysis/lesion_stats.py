"""The statistics of a case that determine which classes are its lesion, and which cases it can mix with."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from augctl.analysis.body import BodyStats, make_subsampling_window, measure_body, to_case_coordinates
from augctl.analysis.case_stats import CaseStats, Extent, select_spaced_points
from augctl.analysis.lesion_crop import LesionCrop, get_lesion_crop
from augctl.analysis.tissue import label_mask_components
from augctl.core.case import Case
from augctl.core.grid import (
    Array,
    Box,
    Grid,
    Shape,
    Vector,
    compute_side_length,
    expand_box,
    find_bounding_box,
    find_nonsingleton_axes,
    to_box,
    to_slices,
    to_triple,
)
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.core.statistics import ImageStats

LESION_POINT_COUNT = 63
MAX_DISTANCE_LEVELS = 2048
THUMBNAIL_VOXELS = 4096
# The remaining values are judgements. A label with more class ids than this is taken to number instances,
# and their shapes are not measured.
MAX_CLASSES = 160
# An upper bound on the RMS radius of a compact shape, in sides of the cube of equal volume. A ball has 0.48.
COMPACT_RMS_RADIUS = 0.6
# A scattered class has at least this many components, and its largest is at least this multiple of the
# median in volume. This separates multifocal lesions from an organ in a few parts.
MIN_SCATTERED_COMPONENTS = 8
MIN_SCATTERED_SIZE_RATIO = 10


class ClassShape(Struct, frozen=True, array_like=True):
    """The size and position of one class in one case."""

    voxel_count: int
    centre: Vector  # the mean of the voxel coordinates
    position_std: Vector  # their standard deviation
    is_scattered: bool  # whether the class has many components of very different sizes
    is_truncated: tuple[bool, bool, bool]  # whether it reaches the edge of the field of view, by axis
    contacts: dict[int, int]  # the number of voxel faces shared with each adjacent class, by class id


class LesionShape(Struct, frozen=True):
    """The statistics from which an exact CarveMix is sampled."""

    box: Box
    depth: float  # the distance from the deepest voxel to the surface, in mm
    levels: bytes  # the sorted signed distances at which the mix mask gains voxels, as float32
    points: tuple[Shape, ...]  # the deepest voxel, followed by evenly distributed voxels of the lesion
    distances: tuple[float, ...]  # the signed distance of each of `points`, in mm


class LesionStats(Struct, frozen=True):
    """The statistics of one case that mixing uses."""

    grid: Grid
    label_extent: Extent | None  # of all foreground classes; None if the label is empty
    body: BodyStats
    class_shapes: dict[int, ClassShape]  # by foreground class id; empty for exact mixes
    lesion: LesionShape | None  # measured only for exact mixes
    # A subsample of the first channel as uint8, in which labelled voxels are 0. Empty without `class_shapes`.
    thumbnail: bytes
    thumbnail_shape: Shape

    def compute_moments(self, options: MixOptions) -> tuple[Array, Array]:
        """Return the mean and standard deviation of the organ's voxel coordinates, or else the body's."""
        shapes = self.class_shapes
        organ_shapes = [shapes[class_id] for class_id in options.organ_class_ids if class_id in shapes]
        shape = merge_class_shapes(organ_shapes) if organ_shapes else self.body
        return np.array(shape.centre), np.array(shape.position_std)


def merge_class_shapes(shapes: Sequence[ClassShape]) -> ClassShape:
    """Return the voxel count and moments of the union of several classes."""
    if len(shapes) == 1:
        return shapes[0]
    weights = [shape.voxel_count for shape in shapes]
    centres = np.array([shape.centre for shape in shapes])
    centre = np.average(centres, 0, weights)
    variances = (centres - centre) ** 2 + np.square([shape.position_std for shape in shapes])
    position_std = np.sqrt(np.average(variances, 0, weights))
    return ClassShape(
        voxel_count=sum(weights),
        centre=to_triple(centre.tolist()),
        position_std=to_triple(position_std.tolist()),
        is_scattered=all(shape.is_scattered for shape in shapes),
        is_truncated=to_triple(np.any([shape.is_truncated for shape in shapes], axis=0).tolist()),
        contacts={},
    )


def measure_lesions(source: Source, stats: CaseStats, options: MixOptions) -> LesionStats:
    case = source.load_case()
    lesion = get_lesion_crop(source, options) if options.exact else None
    shapes, thumbnail = {}, np.zeros((0, 0, 0), np.uint8)
    if stats.label_extent and len(stats.class_voxel_counts) <= MAX_CLASSES and not options.exact:
        label_box = stats.label_extent.box
        shapes = _measure_class_shapes(case, label_box, stats.class_voxel_counts, options.background)
        thumbnail = _compute_thumbnail(case, source.stats, options.background)
    body = measure_body(case, source.stats, options.background)
    lesion_shape = _measure_lesion_shape(lesion) if lesion else None
    return LesionStats(
        case.grid,
        stats.label_extent,
        body,
        shapes,
        lesion_shape,
        thumbnail.tobytes(),
        to_triple(thumbnail.shape),
    )


def _compute_thumbnail(case: Case, stats: ImageStats, background: int) -> Array:
    """Return about `THUMBNAIL_VOXELS` voxels of the first channel, scaled to 1 to 255, and 0 if labelled."""
    if not stats.intensity_channels:
        return np.zeros((1, 1, 1), np.uint8)
    shape = case.grid.shape
    step = max(1, compute_side_length(case.grid.voxel_count / THUMBNAIL_VOXELS, shape))
    counts = [math.ceil(length / step) for length in shape]
    window = np.ix_(
        *(
            (2 * np.arange(count) + 1) * length // (2 * count)
            for count, length in zip(counts, shape, strict=True)
        )
    )
    values = stats.intensity_channels[0].get_voxels(case)[window].astype(np.float64)
    values[~np.isfinite(values)] = 0
    levels = 1 + (values - values.min()) * (254 / (np.ptp(values) or 1))
    return np.asarray(levels.astype(np.uint8) * (case.label[window] == background))


def _measure_class_shapes(
    case: Case, label_box: Box, voxel_counts: dict[int, int], background: int
) -> dict[int, ClassShape]:
    """Return the shape of each foreground class. `label_box` is the bounding box of them all."""
    box = expand_box(label_box, (1, 1, 1), case.grid.shape)
    label = case.label[to_slices(box)]
    contacts = _count_contacts(label, list(voxel_counts))
    window = make_subsampling_window(label_box)
    subsampled_label = np.ascontiguousarray(case.label[window])
    # The crop has a margin, so a class is on one of its faces only at the edge of the field of view.
    faces = [
        np.moveaxis(label, axis, 0)[[0, -1] if length > 1 else []]
        for axis, length in enumerate(case.grid.shape)
    ]
    is_labelled = subsampled_label != background
    labelled_points, point_ids = to_case_coordinates(is_labelled, window), subsampled_label[is_labelled]
    shapes = {}
    for class_id, voxel_count in voxel_counts.items():
        if class_id == background:
            continue
        points = labelled_points.take(np.flatnonzero(point_ids == class_id), axis=0)
        if not len(points):  # Subsampling can miss a small class.
            points = np.argwhere(label == class_id) + box[0]
        position_std = points.std(axis=0)
        is_scattered = _is_diffuse(position_std, voxel_count, case.grid) and _is_scattered(label == class_id)
        centre = to_triple(points.mean(axis=0).tolist())
        is_truncated = to_triple(class_id in face for face in faces)
        shapes[class_id] = ClassShape(
            voxel_count,
            centre,
            to_triple(position_std.tolist()),
            is_scattered,
            is_truncated,
            contacts[class_id],
        )
    return shapes


def _count_contacts(label: Array, class_ids: list[int]) -> dict[int, dict[int, int]]:
    """Return the number of voxel faces that each of the sorted `class_ids` shares with each other class."""
    face_counts = np.zeros(len(class_ids) ** 2, int)
    for axis in range(3):
        lower, upper = (label[(slice(None),) * axis + (span,)] for span in (slice(-1), slice(1, None)))
        is_boundary = lower != upper
        rows = np.searchsorted(class_ids, lower[is_boundary])
        columns = np.searchsorted(class_ids, upper[is_boundary])
        face_counts += np.bincount(rows * len(class_ids) + columns, minlength=len(face_counts))
    matrix = face_counts.reshape(len(class_ids), -1)
    return {
        class_id: {other_id: count for other_id, count in zip(class_ids, row, strict=True) if count}
        for class_id, row in zip(class_ids, (matrix + matrix.T).tolist(), strict=True)
    }


def _is_diffuse(position_std: Array, voxel_count: int, grid: Grid) -> bool:
    """Return whether a class's RMS radius is well above that of a compact shape of the same volume."""
    rms_radius = np.linalg.norm(position_std * grid.spacing)
    side_length = compute_side_length(voxel_count * grid.voxel_volume, grid.shape)
    return bool(rms_radius > 1.5 * COMPACT_RMS_RADIUS * side_length)


def _is_scattered(mask: Array) -> bool:
    """Return whether `mask` has many components of very different sizes, none with 90 % of its voxels.

    Most voxels must be in components that touch no face of `mask`, as cropping cuts a vessel tree into parts.
    """
    components = label_mask_components(mask)[0]
    sizes = np.bincount(components[mask])[1:]
    if len(sizes) < MIN_SCATTERED_COMPONENTS:
        return False
    faces = [np.moveaxis(components, axis, 0)[[0, -1]].ravel() for axis in find_nonsingleton_axes(mask.shape)]
    truncated_ids = np.unique(np.concatenate(faces))
    return bool(
        MIN_SCATTERED_SIZE_RATIO * np.median(sizes) <= sizes.max() < 0.9 * sizes.sum()
        and sizes[truncated_ids[truncated_ids > 0] - 1].sum() < sizes.sum() / 2
    )


def _measure_lesion_shape(lesion: LesionCrop) -> LesionShape:
    distance = lesion.distance
    deepest_point = to_triple(map(int, np.unravel_index(distance.argmin(), distance.shape)))
    points = (deepest_point, *select_spaced_points(distance < 0, LESION_POINT_COUNT))
    levels = np.unique(distance[(distance > -lesion.depth / 2) & (distance <= lesion.depth)])
    box = find_bounding_box(distance < 0)
    assert box
    return LesionShape(
        box=to_box(np.add(box, lesion.box[0])),
        depth=lesion.depth,
        levels=levels[:: 1 + len(levels) // MAX_DISTANCE_LEVELS].tobytes(),
        points=tuple(map(to_triple, np.add(points, lesion.box[0]).tolist())),
        distances=tuple(float(distance[point]) for point in points),
    )
