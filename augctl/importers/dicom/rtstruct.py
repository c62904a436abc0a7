"""RTSTRUCT: closed contours in the patient's coordinates.

Contours on one plane combine by the even-odd rule.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from pydicom.dataset import Dataset

from augctl.core.grid import Array, Grid, Vector, to_triple
from augctl.importers.annotations.model import LINE, POINT
from augctl.importers.dicom.files import (
    LPS_TO_RAS,
    Instance,
    get_numbers,
    get_text,
    iter_items,
    list_instances,
)
from augctl.importers.dicom.placement import (
    LabelLink,
    PlacedStructure,
    is_parallel,
    list_plane_steps,
    project_structure,
)
from augctl.importers.dicom.volume import Volume
from augctl.importers.model import CaseLabels
from augctl.importers.polygons import Polygon, parse_points, rasterize_polygons
from augctl.importers.runs import Runs
from augctl.resampling.geometry import apply_affine

# Contours that are oblique to the slices are rasterized at this many pixels to a voxel, and then sampled.
OBLIQUE_OVERSAMPLING = 16
SAMPLED_CONTOUR_COUNT = 8  # of each structure, to find its series
MIN_STEP_COUNT = 3  # Fewer steps between contours do not show that their slices were thicker.


def _read_points(contour: Dataset) -> Array:
    return np.asarray(parse_points(get_numbers(contour, "ContourData"), 3) * LPS_TO_RAS)


def list_references(dataset: Dataset) -> tuple[list[Instance], list[Vector]]:
    """Return the images on which some of the contours were drawn, and a point of each."""
    if "ROIContourSequence" not in dataset:
        raise ValueError("it has no ROI Contour Sequence, so it is truncated")
    sequences = [item.get("ContourSequence") or [] for item in dataset.ROIContourSequence]
    sampled = [
        contour
        for contours in sequences
        for contour in list(contours)[:: 1 + len(contours) // SAMPLED_CONTOUR_COUNT]
    ]
    instances = [
        instance for contour in sampled for instance in list_instances(contour, "ContourImageSequence")
    ]
    return instances, [
        to_triple(points[0].tolist()) for points in map(_read_points, sampled) if len(points) > 2
    ]


def read_structures(
    dataset: Dataset, volume: Volume, link: LabelLink, labels: CaseLabels
) -> Iterator[tuple[str, PlacedStructure]]:
    if not volume.has_position:
        raise ValueError("its contours are in the patient's coordinates, but its image has no position")
    rois = {get_numbers(roi, "ROINumber")[0]: roi for roi in iter_items(dataset, "StructureSetROISequence")}
    frame_uids = {number: get_text(roi, "ReferencedFrameOfReferenceUID") for number, roi in rois.items()}
    own_instances = volume.slice_indices.keys()
    structures = []
    for item in iter_items(dataset, "ROIContourSequence"):
        number = get_numbers(item, "ReferencedROINumber")[0]
        if number not in rois:
            raise ValueError(f"it has contours for the ROI number {number:g}, which it does not define")
        if volume.frame_of_reference_uid in frame_uids.values() and frame_uids[number] not in (
            "",
            volume.frame_of_reference_uid,
        ):
            if not link.is_shared:
                name = get_text(rois[number], "ROIName")
                labels.warnings.append(
                    f"{name} of {link.path} is left out, as it is in another frame of reference"
                )
            continue
        contours = {}
        for contour in iter_items(item, "ContourSequence"):
            instances = list_instances(contour, "ContourImageSequence") if link.is_shared else []
            if instances and own_instances.isdisjoint(instances):
                continue
            points = _read_points(contour)
            if get_text(contour, "ContourGeometricType").upper().startswith("OPEN") or len(points) < 3:
                labels.skipped_shapes.append(POINT if len(points) < 2 else LINE)
            else:
                contours[points.tobytes()] = points  # A repeated contour would cancel itself.
        if contours:
            sections = list(contours.values())
            name = get_text(rois[number], "ROIName") or f"ROI {number:g}"
            structures.append((name, sections, _fit_axes(sections, volume.grid)))
    # One structure may be too small to show the distance between the planes, which all share.
    steps = [
        step
        for _, sections, axes in structures
        for step in list_plane_steps(np.array([points.mean(axis=0) for points in sections]) @ axes[:, 0])
    ]
    thickness = float(np.quantile(steps, 0.5, method="lower")) if steps else 0
    for name, sections, axes in structures:
        paint = partial(_paint_contours, sections)
        yield (
            name,
            project_structure(
                sections, axes, thickness, volume, link.is_referenced or len(steps) < MIN_STEP_COUNT, paint
            ),
        )


def _fit_axes(sections: Sequence[Array], grid: Grid) -> Array:
    """Return the normal of the contours' planes, and two steps within them, as columns."""
    directions = grid.compute_axis_directions()
    if not is_parallel(sections, grid):
        centred = np.concatenate([points - points.mean(axis=0) for points in sections])
        directions = np.linalg.eigh(centred.T @ centred).eigenvectors
    step = min(grid.spacing) / OBLIQUE_OVERSAMPLING
    return np.asarray(directions * (1, step, step))


def _paint_contours(sections: Sequence[Array], grid: Grid, slices: Sequence[Sequence[int]]) -> Runs:
    to_indices = np.linalg.inv(grid.get_world_affine())
    rings_by_slice = defaultdict(list)
    for points, indices in zip(sections, slices, strict=True):
        for z in indices:
            rings_by_slice[z].append(apply_affine(to_indices, points.T)[:0:-1].T + 0.5)
    return rasterize_polygons([Polygon(rings, z) for z, rings in rings_by_slice.items()], grid.shape)
