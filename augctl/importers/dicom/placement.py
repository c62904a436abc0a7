"""Place the parallel planes of a structure, which are contours or SEG frames, on the slices of a volume."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from augctl.core import limits
from augctl.core.errors import UnreadableError
from augctl.core.grid import Array, Grid, to_affine_rows
from augctl.importers.dicom.volume import MAX_JITTER_MM, Volume
from augctl.importers.runs import Runs, resample_runs
from augctl.io.conform import MAX_LATTICE_ERROR
from augctl.resampling.geometry import apply_affine

# A plane counts as parallel to the slices if it rises by less than this many slices. It is a judgement.
MAX_PLANE_RISE = 0.2
# Two planes are neighbours if they are less than this many thicknesses apart.
MAX_NEIGHBOUR_DISTANCE = 1.5
TIE_BREAK = 1e-3  # in slices; a slice midway between two planes takes the higher

# Takes a grid and, for each section, the slices that it fills. Returns the structure on that grid.
type SectionPainter = Callable[[Grid, Sequence[Sequence[int]]], Runs]


class LabelLink(Struct, frozen=True):
    """A label file of a volume."""

    path: str
    modality: str
    is_referenced: bool  # whether it refers to the volume, and does not only share its frame of reference
    is_shared: bool  # whether some of its sections are on other volumes


class PlacedStructure(NamedTuple):
    runs: Runs
    outside_count: int  # of the sections that lie beyond the volume


def cluster_offsets(offsets: Array, tolerance: float) -> tuple[Array, Array]:
    """Return the distinct values of `offsets` in ascending order, and the index of each offset among them."""
    order = np.argsort(offsets, kind="stable")
    is_new = np.diff(offsets[order], prepend=-np.inf) > tolerance
    indices = np.empty(len(offsets), int)
    indices[order] = np.cumsum(is_new) - 1
    return offsets[order][is_new], indices


def list_plane_steps(offsets: Array) -> Array:
    """Return the distances between the distinct planes at `offsets`, all in mm."""
    return np.diff(cluster_offsets(offsets, MAX_JITTER_MM)[0])


def _find_nearest(sorted_values: Array, queries: Array) -> Array:
    return np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, queries + TIE_BREAK)


def _assign_slices(
    offsets: Array, volume: Volume, thickness: float, is_on_own_slices: bool
) -> list[list[int]]:
    """Return the slices that each section fills: those to which its plane is the nearest.

    `offsets` and `thickness` are in slices of the volume's grid.
    """
    source_offsets, slices = volume.source_offsets, np.arange(volume.grid.shape[0])
    plane_indices = _find_nearest(source_offsets, offsets)
    is_within = (offsets > -0.5) & (offsets < slices[-1] + 0.5)
    is_on_source = np.abs(source_offsets[plane_indices] - offsets) <= MAX_LATTICE_ERROR
    source_step = np.diff(source_offsets).max(initial=1)
    # Sections that were drawn on these slices fill no others, even if slices between them were skipped.
    if is_on_source[is_within].all() and (
        is_on_own_slices or thickness < MAX_NEIGHBOUR_DISTANCE * source_step
    ):
        plane_indices[~is_within] = -1
        nearest_planes = _find_nearest(source_offsets, slices)
    else:
        planes, plane_indices = cluster_offsets(offsets, MAX_JITTER_MM / volume.grid.spacing[0])
        nearest_planes = _find_nearest(planes, slices)
        gaps = np.diff(np.r_[-np.inf, planes, np.inf])[np.searchsorted(planes, slices)]
        is_near = np.abs(planes[nearest_planes] - slices - TIE_BREAK) <= thickness / 2
        nearest_planes[~(is_near | (gaps < MAX_NEIGHBOUR_DISTANCE * thickness))] = -2
    return [np.flatnonzero(nearest_planes == index).tolist() for index in plane_indices]


def is_parallel(sections: Sequence[Array], grid: Grid) -> bool:
    normal = grid.compute_axis_directions()[:, 0]
    return all(np.ptp(points @ normal) < MAX_PLANE_RISE * grid.spacing[0] for points in sections)


def project_structure(
    sections: Sequence[Array],
    axes: Array,
    thickness: float,
    volume: Volume,
    is_on_own_slices: bool,
    paint_sections: SectionPainter,
) -> PlacedStructure:
    """Return a structure on the grid of `volume`.

    Each of `sections` has points, shaped (n, 3), that outline it. Their planes are `thickness` mm apart, or
    0 if that is unknown. If they are oblique to the slices, the structure is painted on a grid of its own,
    and resampled. The columns of `axes` are that grid's normal, and its steps along y and x.
    `is_on_own_slices` is whether sections that coincide with slices were drawn on them.
    """
    grid, to_indices = volume.grid, np.linalg.inv(volume.grid.get_world_affine())
    if is_parallel(sections, grid):
        offsets = apply_affine(to_indices, np.array([points.mean(axis=0) for points in sections]).T)[0]
        slices = _assign_slices(offsets, volume, thickness / grid.spacing[0] or 1, is_on_own_slices)
        is_beyond = (offsets < -0.5) | (offsets > grid.shape[0] - 0.5)
        outside_count = sum(
            beyond and not indices for beyond, indices in zip(is_beyond.tolist(), slices, strict=True)
        )
        return PlacedStructure(paint_sections(grid, slices), outside_count)

    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes * (thickness or grid.spacing[0], 1, 1), sections[0][0]
    indices = [apply_affine(np.linalg.inv(affine), points.T) for points in sections]
    low = np.rint(np.min([points.min(axis=1) for points in indices], axis=0))
    high = np.rint(np.max([points.max(axis=1) for points in indices], axis=0))
    affine[:3, 3] += affine[:3, :3] @ low
    depth, height, width = (high - low + 1).astype(int).tolist()
    if max(depth, height, width) > limits.MAX_AXIS_LENGTH:
        raise UnreadableError(
            f"an oblique structure spans over {limits.MAX_AXIS_LENGTH:,} voxels; export it again"
        )
    own_grid = Grid((depth, height, width), affine=to_affine_rows(affine))
    runs = paint_sections(own_grid, [[round(points[0].mean() - low[0])] for points in indices])
    index_map = np.linalg.inv(affine) @ grid.get_world_affine()
    bounds = [apply_affine(to_indices, points.T) for points in sections]
    outside_count = sum(
        bool(((b.max(axis=1) < -0.5) | (b.min(axis=1) > np.add(grid.shape, -0.5))).any()) for b in bounds
    )
    return PlacedStructure(resample_runs(runs, own_grid.shape, index_map, grid.shape), outside_count)
