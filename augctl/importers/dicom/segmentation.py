"""SEG: binary, fractional and label map frames, placed by their position or by the image they refer to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from augctl.core.errors import UnreadableError
from augctl.core.grid import Array, Grid, Shape, Vector, list_box_corners
from augctl.importers.dicom.files import (
    FrameAttributes,
    Instance,
    count_frames,
    get_numbers,
    get_text,
    iter_items,
    list_instances,
)
from augctl.importers.dicom.pixels import decode_frames
from augctl.importers.dicom.placement import LabelLink, PlacedStructure, list_plane_steps, project_structure
from augctl.importers.dicom.volume import MAX_JITTER_MM, Volume
from augctl.importers.model import CaseLabels
from augctl.importers.runs import Runs, encode_mask, encode_values, merge_runs, resample_runs
from augctl.resampling.geometry import apply_affine

# A frame whose corners are this close to the grid's voxels, in voxels, is copied, and not resampled.
MAX_COPY_ERROR = 0.25


class Section(NamedTuple):
    runs: Runs  # on the frame's own grid
    affine: Array | None  # None if the frame has no position
    instances: list[Instance]


def _list_sources(attributes: FrameAttributes) -> list[Instance]:
    return list_instances(attributes.find_item("DerivationImageSequence"), "SourceImageSequence")


def list_references(dataset: Dataset) -> tuple[list[Instance], list[Vector]]:
    """Return the images from which the frames were derived, and the frames' positions."""
    frames = [FrameAttributes(dataset, index) for index in range(count_frames(dataset))]
    planes = filter(None, (frame.read_plane() for frame in frames[:: 1 + len(frames) // 32]))
    return [instance for frame in frames for instance in _list_sources(frame)], [
        plane.origin for plane in planes
    ]


def read_structures(
    dataset: Dataset, volume: Volume, link: LabelLink, labels: CaseLabels
) -> Iterator[tuple[str, PlacedStructure]]:
    if "TotalPixelMatrixRows" in dataset:
        raise UnreadableError(
            "it segments a tiled whole-slide image, which is not read; export a region as TIFF"
        )
    names = {
        int(item.SegmentNumber): _get_segment_name(item) for item in iter_items(dataset, "SegmentSequence")
    }
    frame_shape, slice_indices = (1, dataset.Rows, dataset.Columns), volume.slice_indices
    frames = {index: FrameAttributes(dataset, index) for index in range(count_frames(dataset))}
    sources = {
        index: _list_sources(frame)
        for index, frame in frames.items()
        if link.is_shared or not volume.has_position
    }
    indices = [index for index in frames if not sources.get(index) or slice_indices.keys() & sources[index]]
    sections, affines = defaultdict(list), []
    for index, values in zip(indices, decode_frames(dataset, indices) if indices else (), strict=True):
        frame, affine = frames[index], None
        if volume.has_position and (plane := frame.read_plane()):
            affine = plane.build_affine((1, *(frame.read_pixel_spacing() or volume.grid.spacing[1:])))
            affines.append(affine)
        for number, runs in _split_frame(dataset, frame, values[None, :, :, 0]).items():
            if number not in names:
                raise ValueError(f"a frame has the segment {number}, which it does not define")
            sections[number].append(Section(runs, affine, [] if affine is not None else _list_sources(frame)))
    is_positioned = len(affines) == len(indices) > 0
    thickness, is_declared = _find_thickness(frames[0], affines) if is_positioned else (0, False)
    # A SEG may have thicker slices than the volume that it refers to, unless a frame derives from one slice.
    is_on_own_slices = not is_declared or len(slice_indices.keys() & _list_sources(frames[0])) == 1
    for number in sorted(sections):
        if not is_positioned:
            yield names[number], _project_by_reference(sections[number], frame_shape, volume)
            continue
        corners = list_box_corners((0, 0, 0), np.subtract(frame_shape, 1))
        outlines = [
            apply_affine(section.affine, corners).T
            for section in sections[number]
            if section.affine is not None
        ]
        paint = partial(_paint_frames, sections[number], frame_shape)
        placed = project_structure(outlines, affines[0][:3, :3], thickness, volume, is_on_own_slices, paint)
        yield names[number], placed


def _get_segment_name(segment: Dataset) -> str:
    meanings = (
        get_text(item, "CodeMeaning") for item in iter_items(segment, "SegmentedPropertyTypeCodeSequence")
    )
    return get_text(segment, "SegmentLabel") or next(meanings, "") or f"segment {segment.SegmentNumber}"


def _split_frame(dataset: Dataset, frame: FrameAttributes, values: Array) -> dict[int, Runs]:
    """Return the runs of each segment that a frame has."""
    segmentation_type = get_text(dataset, "SegmentationType")
    if segmentation_type == "LABELMAP":
        background = int(next(iter(get_numbers(dataset, "PixelPaddingValue")), 0))
        return {
            offset + background: runs
            for offset, runs in encode_values(values.astype(np.int32) - background).items()
        }
    if segmentation_type == "FRACTIONAL":
        values = values >= dataset.MaximumFractionalValue / 2
    runs = encode_mask(values.astype(bool, copy=False))
    number = frame.get_number("SegmentIdentificationSequence", "ReferencedSegmentNumber")
    return {int(number): runs} if len(runs) else {}


def _find_thickness(frame: FrameAttributes, affines: Sequence[Array]) -> tuple[float, bool]:
    """Return the distance between frames in mm, or 0, and whether the SEG declares it.

    Empty frames may be omitted, so the frames' positions give only a multiple of it.
    """
    steps = list_plane_steps(np.array([affine[:3, 3] for affine in affines]) @ affines[0][:3, 0])
    for keyword in ("SpacingBetweenSlices", "SliceThickness"):
        if declared := abs(frame.get_number("PixelMeasuresSequence", keyword)):
            multiples = np.maximum(1, np.rint(steps / declared))
            # Writers also store 1 mm by default, so of several frames, two must be that far apart.
            is_consistent = (np.abs(steps - multiples * declared) <= MAX_JITTER_MM * multiples).all()
            if is_consistent and (len(steps) < 3 or multiples.min() == 1):
                return declared, keyword == "SpacingBetweenSlices" or (
                    len(steps) > 0 and multiples.min() == 1
                )
    return float(steps.min()) if len(steps) else 0, False


def _paint_frames(
    sections: Sequence[Section], frame_shape: Shape, grid: Grid, slices: Sequence[Sequence[int]]
) -> Runs:
    slice_shape = (1, *grid.shape[1:])
    corners = list_box_corners((0, 0, 0), np.subtract(frame_shape, 1))
    parts = []
    for section, indices in zip(sections, slices, strict=True):
        assert section.affine is not None
        index_map = np.linalg.inv(section.affine) @ grid.get_world_affine()
        for z in indices:
            slice_map = index_map.copy()
            slice_map[:3, 3] += z * index_map[:3, 0]
            slice_map[0], slice_map[1:, 0] = (1, 0, 0, 0), 0
            is_copy = (
                frame_shape == slice_shape
                and np.abs(apply_affine(slice_map, corners) - corners).max() < MAX_COPY_ERROR
            )
            runs = (
                section.runs if is_copy else resample_runs(section.runs, frame_shape, slice_map, slice_shape)
            )
            parts.append(runs + z * slice_shape[1] * slice_shape[2])
    return merge_runs(parts)


def _project_by_reference(sections: Sequence[Section], frame_shape: Shape, volume: Volume) -> PlacedStructure:
    """Place frames that have no position, such as those of an X-ray, on the images that they refer to."""
    depth, height, width = volume.grid.shape
    if frame_shape[1:] != (height, width) or volume.positions:
        raise ValueError(f"its frames have no position, and are not on the grid of its image, {volume.grid}")
    slice_indices, parts, outside_count = volume.slice_indices, [], 0
    for section in sections:
        indices = [slice_indices[instance] for instance in section.instances if instance in slice_indices]
        if not section.instances and depth > 1:
            raise ValueError("a frame has neither a position nor a source image")
        outside_count += bool(section.instances and not indices)
        parts += [section.runs + z * height * width for z in (indices if section.instances else [0])]
    return PlacedStructure(merge_runs(parts), outside_count)
