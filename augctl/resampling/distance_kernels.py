"""Compiled kernels for the distance transform and for the voxels nearest to scattered points.

Replay depends on the arithmetic of the distance transform, including its order of operations.
"""

import numpy as np

from augctl.core.grid import Array, Shape
from augctl.resampling.jit import compile_kernel


@compile_kernel
def compute_squared_distances_1d(mask: Array, spacing: float, out: Array) -> None:
    """Write the squared distance to the 2D `mask` along axis 0, in a forward and a backward pass."""
    one, infinity = np.float32(1), np.float32(np.inf)
    for row in range(len(mask)):
        row_mask, current, previous = mask[row], out[row], out[max(row - 1, 0)]
        for i in range(len(current)):
            current[i] = np.float32(0) if row_mask[i] else previous[i] + one if row else infinity
    for row in range(len(mask) - 1, -1, -1):
        current, previous = out[row], out[row - 1]
        for i in range(len(current) if row else 0):
            previous[i] = min(previous[i], current[i] + one)
        for i in range(len(current)):
            current[i] = spacing * spacing * (np.float64(current[i]) * np.float64(current[i]))


@compile_kernel
def find_nearest_indices(points: Array, shape: Shape, indices: Array, in_bounds: Array) -> None:
    """Write the flat index of the voxel nearest to each of `points`, shaped (3, n), to `indices`.

    `in_bounds` receives whether each point lies within a volume of `shape`.
    """
    depth, height, width = shape
    for i in range(len(indices)):
        z, y, x = np.rint(points[0, i]), np.rint(points[1, i]), np.rint(points[2, i])
        k, j, h = min(max(0.0, z), depth - 1), min(max(0.0, y), height - 1), min(max(0.0, x), width - 1)
        indices[i], in_bounds[i] = (k * height + j) * width + h, (k == z) & (j == y) & (h == x)


@compile_kernel
def apply_lower_envelope(
    squared_distances: Array, spacing: float, vertices: Array, boundaries: Array, line: Array
) -> None:
    """Apply one pass of Felzenszwalb and Huttenlocher's distance transform along axis 1, in place.

    `squared_distances` is 3D, and infinite where no distance is known yet. `vertices`, `boundaries` (the
    paper's v and z) and `line` are scratch buffers as long as axis 1.
    """
    length, squared_spacing = squared_distances.shape[1], spacing * spacing
    for outer in range(squared_distances.shape[0]):
        for inner in range(squared_distances.shape[2]):
            top = -1
            for q in range(length):
                line[q] = squared_distances[outer, q, inner]
            for q in range(length):
                # Of a run of mask voxels, only the two ends can be nearest to a voxel outside it.
                if line[q] == np.inf or (0 < q < length - 1 and line[q - 1] + line[q] + line[q + 1] == 0):
                    continue
                intersection = -np.inf
                while top >= 0:
                    p = vertices[top]
                    intersection = ((line[q] - line[p]) / squared_spacing + q * q - p * p) / (2 * (q - p))
                    if intersection > boundaries[top]:
                        break
                    top -= 1
                top += 1
                vertices[top], boundaries[top] = q, intersection if top else -np.inf
            for q in range(length - 1 if top >= 0 else -1, -1, -1):
                while boundaries[top] > q:
                    top -= 1
                if line[q]:
                    squared_distances[outer, q, inner] = (
                        line[vertices[top]] + squared_spacing * (q - vertices[top]) ** 2
                    )
