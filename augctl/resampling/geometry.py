"""A chain of spatial steps, composed into one map from output indices to source indices.

Axes are in (z, y, x) order, and arrays of points are shaped (3, n).
Replay depends on the arithmetic of this module, including its order of operations.
"""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from augctl.core import limits
from augctl.core.grid import Array, Grid, Regrid, Shape, Vector, compute_side_length, to_triple
from augctl.resampling.spline import SplineField

# Replay depends on these values.
INTEGER_TOLERANCE = 1e-9  # A matrix entry this close to an integer differs from it only by rounding error.
ZERO_TOLERANCE = 1e-12
# The resolution, per axis, of the spline that approximates a chain of warps.
REFIT_NODES_PER_CELL = 4
REFIT_MIN_NODES = 13

IDENTITY = np.eye(4)
IDENTITY.flags.writeable = False


def apply_affine(matrix: Array, points: Array) -> Array:
    """Transform `points`, shaped (3, n), by a 4 x 4 `matrix`."""
    return np.asarray(matrix[:3, :3] @ points + matrix[:3, 3:])


class Warp(NamedTuple):
    field: SplineField
    post_matrix: Array  # 4 x 4; it maps the displaced points to the next warp, or to the source


class _OutputAxes(NamedTuple):
    spacing: Vector
    free_axes: tuple[int, ...]
    slice_normal: int
    slab_axes: list[int]


@lru_cache(maxsize=64)
def _classify_axes(source: Grid, regrid: Regrid) -> _OutputAxes:
    """Classify the axes by the output's shape and spacing and by the orientation of `source`.

    The result is cached because most steps change none of these.
    """
    spacing = to_triple(step * factor for step, factor in zip(source.spacing, regrid.scale, strict=True))
    grid = Grid(regrid.shape, spacing, source.is_metric, source.affine)
    thick_axis = grid.thick_axis
    free_axes = tuple(axis for axis in range(3) if axis != thick_axis)
    return _OutputAxes(spacing, free_axes, grid.slice_normal, grid.slab_axes)


@dataclass(frozen=True, eq=False)
class Geometry:
    """An immutable map that takes an output index through `matrix`, then `warps`, to a source index."""

    source: Grid
    regrid: Regrid  # the output's grid, relative to the source's
    matrix: Array = field(default_factory=lambda: IDENTITY)
    warps: tuple[Warp, ...] = ()

    @classmethod
    def from_grid(cls, grid: Grid) -> Geometry:
        """Return the identity map on `grid`."""
        return cls(grid, Regrid(grid.shape))

    @property
    def shape(self) -> Shape:
        return self.regrid.shape

    @property
    def spacing(self) -> Vector:
        return self._axes.spacing

    @property
    def free_axes(self) -> tuple[int, ...]:
        """The axes along which interpolation is valid: all except the one across thick slices."""
        return self._axes.free_axes

    @property
    def normal_axis(self) -> int:
        """The axis across the slices."""
        return self._axes.slice_normal

    @property
    def slab_axes(self) -> list[int]:
        """The axes along which the output is far shorter than along its longest."""
        return self._axes.slab_axes

    @property
    def _axes(self) -> _OutputAxes:
        return _classify_axes(self.source, self.regrid)

    @cached_property
    def preserved_axis(self) -> int | None:
        """A source axis whose slices each map to one output slice, without interpolation between them."""
        if self.shape[0] == self.source.shape[0] == 1 and self.affine[0].tolist() == [1, 0, 0, 0]:
            return 0  # This is a 2D image.
        for axis, row in enumerate(self.affine[:3].tolist()):
            is_integer_row = all(abs(entry - round(entry)) < INTEGER_TOLERANCE for entry in row)
            is_unit_step = is_integer_row and sum(abs(round(entry)) for entry in row[:3]) == 1
            if is_unit_step and not any(
                np.abs(warp.post_matrix[axis, :3]) @ warp.field.get_max_displacement() for warp in self.warps
            ):
                return axis
        return self.source.shape.index(1) if 1 in self.source.shape else None

    @property
    def rotation_axes(self) -> tuple[int, ...]:
        """The axes about which rotation is valid: all, or only the normal of thick slices."""
        return self.free_axes if len(self.free_axes) == 3 else (self.normal_axis,)

    def append_affine(self, matrix: Array, regrid: Regrid | None = None) -> Geometry:
        """Append a step whose 4 x 4 `matrix` maps an index after the step to an index before it."""
        return Geometry(self.source, regrid or self.regrid, self.matrix @ matrix, self.warps)

    def append_centred_linear(self, inverse: Array) -> Geometry:
        """Append a linear transform about the centre. `inverse` is its 3 x 3 inverse matrix, in mm."""
        # For so few values, Python floats are several times faster than NumPy.
        (z, y, x), (cz, cy, cx) = self.spacing, [(length - 1) / 2 for length in self.shape]
        rows = []
        for (a, b, c), step, centre in zip(inverse.tolist(), self.spacing, (cz, cy, cx), strict=True):
            a, b, c = a * z / step, b * y / step, c * x / step
            rows.append((a, b, c, centre - (a * cz + b * cy + c * cx)))
        return self.append_affine(np.array([*rows, (0.0, 0.0, 0.0, 1.0)]))

    def append_regrid(self, change: Regrid) -> Geometry:
        """Append a step that changes the grid and preserves the world coordinates of the anatomy."""
        combined = self.regrid.to_matrix() @ change.to_matrix()
        scale, offset = to_triple(combined.diagonal()[:3].tolist()), to_triple(combined[:3, 3].tolist())
        return self.append_affine(change.to_matrix(), Regrid(change.shape, scale, offset))

    def append_warp(self, field: SplineField) -> Geometry:
        """Append a step that adds the displacement `field` to each output index."""
        return Geometry(self.source, self.regrid, IDENTITY, (Warp(field, self.matrix), *self.warps))

    @cached_property
    def affine(self) -> Array:
        """The 4 x 4 matrix from an output index to a source index, ignoring the displacement fields."""
        affine = self.matrix
        for warp in self.warps:
            affine = warp.post_matrix @ affine
        return affine

    @cached_property
    def inverse(self) -> Array:
        """The 4 x 4 matrix from a source index to an output index, ignoring the displacement fields."""
        return np.linalg.inv(self.affine)

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.affine) < 0)

    @cached_property
    def nearest_rotation(self) -> Array:
        """The orthogonal 3 x 3 matrix nearest to `inverse` in mm. It may include a reflection."""
        left, _, right = np.linalg.svd(np.diag(self.spacing) @ self.inverse[:3, :3] / self.source.spacing)
        return np.asarray(left @ right)

    def find_output_axis(self, source_axis: int) -> tuple[int, bool] | None:
        """Return the output axis parallel to `source_axis` and whether it is reversed; None if oblique."""
        column = self.inverse[:3, source_axis]
        output_axes = np.flatnonzero(np.abs(column) > INTEGER_TOLERANCE).tolist()
        return (output_axes[0], bool(column[output_axes[0]] < 0)) if len(output_axes) == 1 else None

    def has_same_slices(self, axis: int) -> bool:
        """Return whether each output slice along `axis` depends only on the source slice of equal index."""
        has_same_length = self.shape[axis] == self.source.shape[axis]
        is_identity = has_same_length and np.allclose(self.affine[axis], IDENTITY[axis])
        return bool(is_identity and not self.max_warp_displacement[axis])

    @cached_property
    def is_exact(self) -> bool:
        """Whether the map consists only of flips, axis permutations and integer shifts."""
        if self.warps:
            return False
        rounded = np.rint(self.matrix)
        is_integer = np.abs(self.matrix - rounded).max() < INTEGER_TOLERANCE
        return bool(is_integer and np.abs(rounded[:3, :3]).sum() == 3)

    def map_to_source(self, points: Array) -> Array:
        """Map output `points` to source coordinates."""
        points = apply_affine(self.matrix, points)
        for warp in self.warps:
            points = apply_affine(warp.post_matrix, points + warp.field.evaluate_at(points))
        return points

    def map_from_source(self, points: Array) -> Array:
        """Map source `points` to output coordinates. Warps are inverted approximately, by iteration."""
        inverse = self.inverse
        estimate = apply_affine(inverse, points)
        for _ in range(8 if self.warps else 0):
            estimate += 0.7 * inverse[:3, :3] @ (points - self.map_to_source(estimate))
        return estimate

    @cached_property
    def max_warp_displacement(self) -> Array:
        """An upper bound on the total displacement by the warps, in output voxels along each axis."""
        bound, output_to_field = np.zeros(3), self.matrix
        for warp in self.warps:
            linear = output_to_field[:3, :3]
            field_to_output = linear if output_to_field is IDENTITY else np.linalg.inv(linear)
            bound += np.abs(field_to_output) @ warp.field.get_max_displacement()
            output_to_field = warp.post_matrix @ output_to_field
        return bound

    @cached_property
    def separable_warp(self) -> tuple[SplineField, Array] | None:
        """All warps as one field that adds to `affine`, and the matrix from output index to field index.

        That matrix maps each axis independently, so the kernel can evaluate the field row by row. A single
        warp that is followed only by flips, 90-degree rotations, shifts or scalings is represented exactly.
        Any other chain is approximated by a finer spline over the output.
        """
        if not self.warps:
            return None
        linear = self.matrix[:3, :3]
        if len(self.warps) == 1 and np.count_nonzero(np.abs(linear) > ZERO_TOLERANCE) == 3:
            warp, order = self.warps[0], np.abs(linear).argmax(axis=0).tolist()
            nodes = warp.field.nodes.transpose(0, *(1 + axis for axis in order))
            vectors = (warp.post_matrix[:3, :3] @ nodes.reshape(3, -1)).reshape(nodes.shape)
            shape = to_triple(warp.field.shape[axis] for axis in order)
            return SplineField(vectors, shape), self.matrix[[*order, 3]]
        cell_count = max(max(warp.field.nodes.shape[1:]) - 1 for warp in self.warps)
        max_node_count = int(compute_side_length(limits.MAX_FIELD_NODES, self.shape))
        node_count = min(max_node_count, max(REFIT_MIN_NODES, REFIT_NODES_PER_CELL * cell_count + 1))
        positions = [np.linspace(0, length - 1, min(length, node_count)) for length in self.shape]
        lattice = np.array(np.meshgrid(*positions, indexing="ij"))
        points = lattice.reshape(3, -1)
        vectors = self.map_to_source(points) - apply_affine(self.affine, points)
        return SplineField(vectors.reshape(lattice.shape), self.shape), IDENTITY
