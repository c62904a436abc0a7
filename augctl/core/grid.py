"""Voxel grids and bounding boxes. Arrays and triples are in (z, y, x) order."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, override

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type Shape = tuple[int, int, int]
type Vector = tuple[float, float, float]
type Box = tuple[Shape, Shape]  # the start index (inclusive) and the stop index (exclusive)

type Axis = Literal["z", "y", "x"]

AXES: tuple[Axis, Axis, Axis] = ("z", "y", "x")
ANATOMICAL_AXES = ("LR", "AP", "SI")  # the world axes, in NIfTI's order
# Reorders the rows or columns of a 4 x 4 affine between (z, y, x) and (x, y, z).
REVERSED_AFFINE_ORDER = [2, 1, 0, 3]

# A volume is a slab if its longest extent is at least this multiple of its shortest. The value is a
# judgement: it separates a cardiac stack (4.0) from real volumes of the head and trunk (up to 1.8).
SLAB_EXTENT_RATIO = 2

# Replay depends on these values.
# Slices are thick if the largest spacing exceeds this multiple of the smallest. Real 2D multi-slice MRI of
# the heart and head has 4.7 to 7.4 at full resolution, and real CT and PET 1.0 to 1.7.
THICK_SLICE_RATIO = 3
# One step may displace voxels across a slab by this fraction of its depth. The value is a judgement; in a
# stack of under 20 slices it is less than one slice.
MAX_SLAB_DISPLACEMENT_FRACTION = 0.05
# An axis is wide if it has more than the longest axis's voxel count divided by this. The value is a
# judgement that separates the in-plane axes from the axis across a thin stack.
WIDE_AXIS_RATIO = 3


def to_triple[T](values: Iterable[T]) -> tuple[T, T, T]:
    z, y, x = values
    return z, y, x


def to_box(bounds: ArrayLike) -> Box:
    """Convert integer `bounds`, shaped (2, 3), to a box."""
    start, stop = np.asarray(bounds, int).tolist()
    return to_triple(start), to_triple(stop)


def to_slices(box: Box, strides: Sequence[int | None] = (None, None, None)) -> tuple[slice, slice, slice]:
    return to_triple(map(slice, *box, strides, strict=True))


def reverse_axes[T](values: Sequence[T]) -> list[T]:
    """Convert between the array order (z, y, x) and the order (x, y, z) of messages and manifests."""
    return list(values)[::-1]


def find_nonsingleton_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes that are longer than one voxel: two for a 2D image, three for a volume."""
    return [axis for axis, length in enumerate(shape) if length > 1]


def find_wide_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes whose length is comparable to the longest, which omits the one across a thin stack."""
    return [axis for axis, length in enumerate(shape) if length > max(shape) / WIDE_AXIS_RATIO]


def compute_side_length(volume: float, shape: Sequence[int]) -> float:
    """Return the side length of a cube of `volume`, or of a square if `shape` has two nonsingleton axes."""
    return float(volume ** (1 / max(1, len(find_nonsingleton_axes(shape)))))


def list_box_corners(low: Iterable[float], high: Iterable[float]) -> Array:
    """Return the corners of the box from `low` to `high`, shaped (3, 8)."""
    return np.array(list(itertools.product(*zip(low, high, strict=True)))).T


def find_bounding_box(mask: Array) -> Box | None:
    """Return the smallest box that contains the non-zero voxels of `mask`, or None if there are none."""
    projection = np.asarray(mask.any(axis=0))
    profiles = mask.any(axis=(1, 2)), projection.any(axis=1), projection.any(axis=0)
    indices_by_axis = [np.flatnonzero(profile) for profile in profiles]
    if not indices_by_axis[0].size:
        return None
    start = to_triple(int(indices[0]) for indices in indices_by_axis)
    stop = to_triple(int(indices[-1]) + 1 for indices in indices_by_axis)
    return start, stop


def expand_box(box: Box, margins: Iterable[int], shape: Shape) -> Box:
    """Return `box` expanded by `margins` voxels at both ends of each axis, and clipped to `shape`."""
    margins = list(margins)
    starts = (max(0, start - margin) for start, margin in zip(box[0], margins, strict=True))
    stops = (min(length, stop + margin) for stop, margin, length in zip(box[1], margins, shape, strict=True))
    return to_triple(starts), to_triple(stops)


class Regrid(Struct, frozen=True):
    """A change of grid that keeps the axis directions: new index i is at old index `offset + i * scale`."""

    shape: Shape
    scale: Vector = (1.0, 1.0, 1.0)
    offset: Vector = (0.0, 0.0, 0.0)

    def to_matrix(self) -> Array:
        """Return the 4 x 4 affine from new indices to old indices."""
        matrix = np.diag([*self.scale, 1.0])
        matrix[:3, 3] = self.offset
        return matrix


class Grid(Struct, frozen=True, dict=True):
    """The shape, spacing and world position of an array of voxels."""

    shape: Shape
    spacing: Vector = (1.0, 1.0, 1.0)
    is_metric: bool = False  # whether `spacing` is in mm; most 2D images have no pixel size
    affine: tuple[tuple[float, ...], ...] | None = None  # 3 x 4, from (z, y, x, 1) to RAS

    @override
    def __str__(self) -> str:
        axis_count = 3 if self.shape[0] > 1 else 2
        size = " x ".join(map(str, self.shape[::-1][:axis_count]))
        spacing = " x ".join(f"{step:.4g}" for step in self.spacing[::-1][:axis_count])
        return f"{size} at {spacing} mm" if self.is_metric else f"{size} px"

    @property
    def voxel_count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def voxel_volume(self) -> float:
        """The volume of a voxel, or the area of a pixel if the grid has one slice."""
        return math.prod(self.spacing[axis] for axis in find_nonsingleton_axes(self.shape))

    @property
    def finest_spacing(self) -> float:
        return min((self.spacing[axis] for axis in find_nonsingleton_axes(self.shape)), default=1.0)

    @cached_property
    def median_spacing(self) -> float:
        """The lower median of the spacings along the axes that are longer than one voxel."""
        return statistics.median_low(self.spacing[axis] for axis in find_nonsingleton_axes(self.shape) or [0])

    @property
    def is_2d_image(self) -> bool:
        """Whether the grid has one slice and no physical pixel size."""
        return self.shape[0] == 1 and not self.is_metric

    def get_world_affine(self) -> Array:
        """Return the 4 x 4 affine from indices to world coordinates, from `spacing` if `affine` is None."""
        if self.affine is None:
            return np.diag([*self.spacing, 1.0])[REVERSED_AFFINE_ORDER]
        return np.vstack([self.affine, (0, 0, 0, 1)])

    def compute_axis_directions(self) -> Array:
        """Return a 3 x 3 matrix whose columns are the unit vectors of the array axes in world coordinates."""
        columns = self.get_world_affine()[:3, :3]
        return np.asarray(columns / np.linalg.norm(columns, axis=0))

    @cached_property
    def anatomical_axes(self) -> Shape:
        """The array axes nearest to left-right, anterior-posterior and superior-inferior."""
        cosines = np.abs(self.compute_axis_directions()).tolist()

        def score_order(order: Sequence[int]) -> float:
            return float(sum(cosines[world_axis][axis] for world_axis, axis in enumerate(order)))

        return to_triple(max(itertools.permutations(range(3)), key=score_order))

    @cached_property
    def thick_axis(self) -> int | None:
        """The axis across the slices if they are too thick or too few to interpolate, else None."""
        shape, spacing = self.shape, self.spacing
        if 1 in shape:
            return shape.index(1)
        if max(spacing) > THICK_SLICE_RATIO * min(spacing):
            return spacing.index(max(spacing))
        # A thin stack also counts if the displacement that is allowed across it is less than one slice.
        extents = [length * step for length, step in zip(shape, spacing, strict=True)]
        axis = extents.index(min(extents))
        is_thin = max(extents) > THICK_SLICE_RATIO * extents[axis]
        return axis if is_thin and MAX_SLAB_DISPLACEMENT_FRACTION * shape[axis] < 1 else None

    @cached_property
    def fine_axes(self) -> list[int]:
        """The nonsingleton axes other than the thick axis."""
        return [axis for axis in find_nonsingleton_axes(self.shape) if axis != self.thick_axis]

    @cached_property
    def slab_axes(self) -> list[int]:
        """The axes with a much smaller extent than the longest: one for a slab, two for a rod."""
        if (thick_axis := self.thick_axis) is not None:
            return [thick_axis]
        extents = [length * step for length, step in zip(self.shape, self.spacing, strict=True)]
        reference_extent = min(max(extents), SLAB_EXTENT_RATIO**2 * min(extents))
        return [axis for axis, extent in enumerate(extents) if SLAB_EXTENT_RATIO * extent <= reference_extent]

    @cached_property
    def slice_normal(self) -> int:
        """The axis across a slab's slices, or the superior-inferior axis of any other volume."""
        slab_axes = self.slab_axes
        return slab_axes[0] if len(slab_axes) == 1 else self.anatomical_axes[2]

    def apply_regrid(self, regrid: Regrid) -> Grid:
        if regrid == Regrid(self.shape):
            return self
        spacing = to_triple(step * factor for step, factor in zip(self.spacing, regrid.scale, strict=True))
        affine = self.affine and to_affine_rows(self.get_world_affine() @ regrid.to_matrix())
        return Grid(regrid.shape, spacing, self.is_metric, affine)


def to_affine_rows(affine: Array) -> tuple[tuple[float, ...], ...] | None:
    """Convert a 4 x 4 `affine` to the rows of `Grid.affine`. Return None if it is singular or not finite."""
    if not np.isfinite(affine).all() or np.linalg.det(affine[:3, :3]) == 0:
        return None
    return tuple(map(tuple, affine[:3].tolist()))
