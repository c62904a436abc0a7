"""The statistics that the analysis keeps for each case, so that steps are sampled without its voxels."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from augctl.analysis.channels import measure_images
from augctl.core.case import Case
from augctl.core.grid import Array, Box, Grid, Shape, find_bounding_box, find_wide_axes, to_triple
from augctl.core.label_maps import count_classes
from augctl.core.options import Modality
from augctl.core.statistics import ImageStats

LABEL_POINT_COUNT = 16
# The mean number of class boundaries that a row or column of a texture crosses. Real EM membranes have 17 or
# more and retinal vessels at full size 13 or more, whereas polyps and breast tumours have up to 1.5.
MIN_TEXTURE_EDGES_PER_LINE = 4
# The fraction of each wide axis that a texture's bounding box spans. The value is a judgement that separates
# patterns that fill the field of view from objects inside it.
MIN_TEXTURE_SPAN = 0.9


class Extent(Struct, frozen=True):
    """The bounding box of a set of labelled voxels, and a subsample of their indices."""

    box: Box
    points: tuple[Shape, ...]  # evenly spaced in storage order
    is_tight: bool = True  # False if `box` contains the voxels but may not be minimal


class CaseStats(Struct, frozen=True):
    id: str
    grid: Grid
    image_stats: ImageStats
    class_voxel_counts: dict[int, int]  # by class id
    label_extent: Extent | None  # None if the label map is all background
    is_texture: bool = False
    # For the classes that were requested, the mean and the variance of each channel's z-scores.
    class_intensities: dict[int, list[tuple[float, float]]] = {}


def measure_case(
    case_id: str,
    case: Case,
    background_id: int,
    modalities: Sequence[Modality | None],
    link_images: bool,
    compared_ids: Sequence[int] = (),
) -> CaseStats:
    """Measure the images and the label map of `case`.

    The intensities of the classes `compared_ids` are measured too. `measure_images` describes the other
    parameters.
    """
    foreground = case.label if background_id == 0 else case.label != background_id
    box = find_bounding_box(foreground)
    image_stats = measure_images(case, modalities, link_images, background_id)
    voxel_counts = count_classes(case.label, box, background_id)
    return CaseStats(
        id=case_id,
        grid=case.grid,
        image_stats=image_stats,
        class_voxel_counts=voxel_counts,
        label_extent=Extent(box, select_spaced_points(foreground, LABEL_POINT_COUNT)) if box else None,
        is_texture=box is not None and _is_texture(case.label, box),
        class_intensities={
            class_id: _measure_intensities(case, image_stats, case.label == class_id)
            for class_id in compared_ids
            if class_id in voxel_counts
        },
    )


def _measure_intensities(case: Case, image_stats: ImageStats, mask: Array) -> list[tuple[float, float]]:
    scores = (
        np.nan_to_num(
            (channel.get_voxels(case)[mask] - np.float64(channel.mean)) / (channel.std or 1),
            posinf=0,
            neginf=0,
        )
        for channel in image_stats.intensity_channels
    )
    return [(float(values.mean()), float(values.var())) for values in scores]


def _is_texture(label: Array, box: Box) -> bool:
    """Return whether `label` is a pattern that fills the field of view, so that mirroring it is plausible."""
    axes = find_wide_axes(label.shape)
    start, stop = box
    if len(axes) < 2 or any(stop[axis] - start[axis] < MIN_TEXTURE_SPAN * label.shape[axis] for axis in axes):
        return False
    for axis in axes:
        lines = np.moveaxis(label, axis, -1)
        lines = lines[:: 1 + lines.shape[0] // 32, :: 1 + lines.shape[1] // 32]
        is_edge = lines[..., 1:] != lines[..., :-1]
        if is_edge.sum(axis=-1).mean() < MIN_TEXTURE_EDGES_PER_LINE:
            return False
        # Require an edge in every block of a 4 x 4 grid. An organ has none in the corners.
        projection = is_edge.any(axis=int(is_edge.shape[0] > is_edge.shape[1]))
        blocks = (block for rows in np.array_split(projection, 4) for block in np.array_split(rows, 4, 1))
        if not all(block.any() for block in blocks):
            return False
    return True


def select_spaced_points(mask: Array, max_count: int) -> tuple[Shape, ...]:
    """Return the indices of up to `max_count` non-zero voxels of `mask`, evenly spaced in storage order."""
    cumulative_counts = np.cumsum([np.count_nonzero(plane) for plane in mask])
    point_count = min(max_count, int(cumulative_counts[-1]))
    ranks = (2 * np.arange(point_count) + 1) * cumulative_counts[-1] // (2 * point_count)
    slice_indices = np.searchsorted(cumulative_counts, ranks, side="right")
    points = []
    for z in dict.fromkeys(slice_indices.tolist()):
        # The ranks become negative, and so index from the end of the slice's voxels.
        flat_indices = np.flatnonzero(mask[z] != 0)[ranks[slice_indices == z] - cumulative_counts[z]]
        points += [to_triple((z, *divmod(index, mask.shape[2]))) for index in flat_indices.tolist()]
    return tuple(points)
