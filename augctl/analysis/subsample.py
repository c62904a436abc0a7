"""Evenly spaced subsamples of a volume, for statistics."""

import math

import numpy as np

from augctl.core.grid import Array, compute_side_length

SUBSAMPLE_VOXEL_COUNT = 2**15


def make_subsample_slices(values: Array) -> tuple[slice, ...]:
    """Return slices that select about `SUBSAMPLE_VOXEL_COUNT` evenly spaced voxels of `values`."""
    stride = math.ceil(compute_side_length(values.size / SUBSAMPLE_VOXEL_COUNT, values.shape))
    return tuple(slice(min(stride, length) // 2, None, stride) for length in values.shape)


def subsample_voxels(values: Array) -> Array:
    return values[make_subsample_slices(values)].astype(np.float64).ravel()
