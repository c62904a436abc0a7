"""Smooth displacement fields: natural cubic splines that interpolate a grid of vectors.

Along an axis of `length` voxels, `node_count` nodes are evenly spaced from the first voxel to the last.
Replay depends on the arithmetic of this module, except that of `has_folding` and its constants.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from augctl.core.grid import Array, Shape, compute_side_length, find_nonsingleton_axes

# A field folds where its Jacobian determinant is 0 or less. This margin is a judgement that allows for
# evaluating the determinant only on a lattice, of about JACOBIAN_POINTS points.
MIN_JACOBIAN = 0.1
JACOBIAN_POINTS = 2**16


@lru_cache(maxsize=64)
def _build_prefilter(node_count: int) -> Array:
    """Return the matrix from node values to B-spline coefficients, of which there are at least four."""
    if node_count == 1:
        return np.ones((4, 1))
    system = sum(np.eye(node_count + 2, k=k) * weight / 6 for k, weight in ((-1, 1), (0, 4), (1, 1)))
    assert isinstance(system, np.ndarray)
    system[0, :3] = system[-1, -3:] = (1, -2, 1)  # The second derivative is 0 at both ends.
    return np.ascontiguousarray(np.linalg.inv(system)[:, 1:-1])


def _compute_taps(
    positions: Array, node_count: int, length: int, derivative: bool = False
) -> tuple[Array, Array]:
    """Return the first coefficient index for each of `positions`, and the weights, shaped (n, 4).

    Positions beyond the ends of the axis are clamped. With `derivative`, the weights give the slope per
    voxel instead of the value.
    """
    if node_count == 1 or length == 1:
        weights = np.tile([0.0 if derivative else 1.0, 0, 0, 0], (len(positions), 1))
        return np.zeros(len(positions), np.int32), weights
    cells_per_voxel = (node_count - 1) / (length - 1)
    node_positions = np.clip(positions * cells_per_voxel, 0, node_count - 1)
    first_indices = np.minimum(node_positions.astype(np.int32), node_count - 2)
    t = node_positions - first_indices
    u = 1 - t
    if derivative:
        weights = np.stack([-u * u, t * (3 * t - 4), -u * (3 * u - 4), t * t], axis=1) * (cells_per_voxel / 2)
    else:
        weights = np.stack([u**3, 4 + t * t * (3 * t - 6), 4 + u * u * (3 * u - 6), t**3], axis=1) / 6
    return first_indices, weights


@lru_cache(maxsize=256)
def compute_regular_taps(
    point_count: int, step: float, start: float, node_count: int, length: int
) -> tuple[Array, Array]:
    """Return `_compute_taps` at `point_count` evenly spaced positions, with float32 weights."""
    first_indices, weights = _compute_taps(start + step * np.arange(point_count), node_count, length)
    return first_indices, weights.astype(np.float32)


@lru_cache(maxsize=64)
def compute_regular_basis(point_count: int, step: float, start: float, node_count: int, length: int) -> Array:
    """Return `compute_regular_taps` as a dense matrix, shaped (coefficient, position)."""
    first_indices, weights = compute_regular_taps(point_count, step, start, node_count, length)
    return np.ascontiguousarray(_to_dense_matrix(first_indices, weights, node_count).T)


def _to_dense_matrix(first_indices: Array, weights: Array, node_count: int) -> Array:
    matrix = np.zeros((len(first_indices), max(4, node_count + 2)), weights.dtype)
    np.put_along_axis(matrix, first_indices[:, None] + np.arange(4), weights, axis=1)
    return matrix


@lru_cache(maxsize=256)
def _build_lattice_basis(point_count: int, node_count: int, length: int, derivative: bool = False) -> Array:
    """Return the matrix from coefficients to `point_count` evenly spaced points that span the axis."""
    positions = np.linspace(0, length - 1, point_count)
    return _to_dense_matrix(*_compute_taps(positions, node_count, length, derivative), node_count)


def apply_axis_matrices(array: Array, z_matrix: Array, y_matrix: Array, x_matrix: Array) -> Array:
    """Multiply each of the last three axes of `array` by its matrix, shaped (output index, input index)."""
    array = y_matrix @ (array @ x_matrix.T)
    *leading_shape, depth, height, width = array.shape
    array = np.asarray(z_matrix @ array.reshape(*leading_shape, depth, -1))
    return array.reshape(*leading_shape, -1, height, width)


def evaluate_on_lattice(nodes: Array, shape: Shape) -> Array:
    """Evaluate the spline through `nodes`, shaped (z, y, x), on a lattice of `shape` with the same extent."""
    matrices = (
        _build_lattice_basis(length, node_count, length) @ _build_prefilter(node_count)
        for length, node_count in zip(shape, nodes.shape, strict=True)
    )
    return apply_axis_matrices(nodes, *matrices)


@dataclass(frozen=True, eq=False)
class SplineField:
    """Displacements in voxels, defined at `nodes` that span a volume of `shape` from corner to corner."""

    nodes: Array  # (3, z, y, x); `evaluate_at` accepts any number of vector components
    shape: Shape

    @cached_property
    def coefficients(self) -> Array:
        return apply_axis_matrices(self.nodes, *map(_build_prefilter, self.nodes.shape[1:]))

    def evaluate_at(self, points: Array) -> Array:
        """Return the displacement at `points`, shaped (3, n)."""
        (z, wz), (y, wy), (x, wx) = map(_compute_taps, points, self.nodes.shape[1:], self.shape, strict=True)
        total = np.zeros((len(self.nodes), points.shape[1]))
        for k, j in np.ndindex(4 if self.nodes.shape[1] > 1 else 1, 4):
            x_coefficients = self.coefficients[:, z[:, None] + k, y[:, None] + j, x[:, None] + np.arange(4)]
            total += (x_coefficients * wx).sum(axis=-1) * (wz[:, k] * wy[:, j])
        return total

    def get_max_displacement(self) -> Array:
        """Return an upper bound on the displacement along each axis, in voxels."""
        return np.asarray(np.abs(self.coefficients).max(axis=(1, 2, 3)))

    def has_folding(self) -> bool:
        """Return whether the Jacobian determinant of the warp falls below MIN_JACOBIAN anywhere."""
        node_counts = self.nodes.shape[1:]
        # The largest difference between adjacent interior coefficients bounds the slope along an axis. The
        # determinant is at least 1 less the sum of those bounds (Brent, Osborn and Smith 2015).
        interior = self.coefficients[:, *(slice(1, node_count + 1) for node_count in node_counts)]
        relative = interior / np.array([max(length - 1, 1) for length in self.shape])[:, None, None, None]
        max_slopes = (
            np.abs(np.diff(relative, axis=1 + axis)).max() * (node_counts[axis] - 1)
            for axis in find_nonsingleton_axes(node_counts)
        )
        if 1 - sum(max_slopes) > MIN_JACOBIAN:
            return False
        dimension_count = max(1, len(find_nonsingleton_axes(node_counts)))
        side_length = compute_side_length(JACOBIAN_POINTS / self.nodes[0].size, node_counts)
        points_per_cell = int(np.clip(side_length, 2, 16 - 3 * dimension_count))
        lattice_axes = [
            (min(length, points_per_cell * (node_count - 1) + 1), node_count, length)
            for node_count, length in zip(node_counts, self.shape, strict=True)
        ]
        columns, coefficients = [], self.coefficients.astype(np.float32)
        for derivative_axis in range(3):
            matrices = [
                _build_lattice_basis(*sizes, axis == derivative_axis).astype(np.float32)
                for axis, sizes in enumerate(lattice_axes)
            ]
            columns.append(apply_axis_matrices(coefficients, *matrices))
            columns[derivative_axis][derivative_axis] += 1
        (a, b, c), (d, e, f), (g, h, i) = columns
        determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        return bool(determinant.min() < MIN_JACOBIAN)
