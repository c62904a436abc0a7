"""The exact Euclidean distance transform.

Replay depends on the arithmetic of this module, including its order of operations.
"""

import math

import numpy as np

from augctl.core.grid import Array, Vector, find_nonsingleton_axes


def compute_distance_to_mask(mask: Array, spacing: Vector) -> Array:
    """Return the distance from every voxel to the nearest voxel of `mask`, in the unit of `spacing`."""
    from augctl.resampling import distance_kernels

    first_axis, *other_axes = find_nonsingleton_axes(mask.shape) or [0]
    squared_distances = np.empty(mask.shape, np.float32)
    length = mask.shape[first_axis]
    distance_kernels.compute_squared_distances_1d(
        np.ascontiguousarray(mask).reshape(length, -1),
        spacing[first_axis],
        squared_distances.reshape(length, -1),
    )
    for axis in other_axes:
        length = mask.shape[axis]
        lines = squared_distances.reshape(math.prod(mask.shape[:axis]), length, -1)
        distance_kernels.apply_lower_envelope(
            lines, spacing[axis], np.empty(length, np.int64), np.empty(length), np.empty(length)
        )
    return np.sqrt(squared_distances, out=squared_distances)
