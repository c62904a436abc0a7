"""The affine transform of a mix, which maps the host's voxel coordinates to the donor's."""

import numpy as np

from augctl.core.grid import (
    REVERSED_AFFINE_ORDER,
    Array,
    Box,
    Grid,
    list_box_corners,
    to_box,
    to_slices,
    to_triple,
)
from augctl.core.step import MatrixRows
from augctl.resampling.geometry import apply_affine


def to_rows(matrix: Array) -> MatrixRows:
    """Convert a 4 x 4 matrix in z, y, x order to the three rows in x, y, z order that a step stores."""
    rows = matrix[REVERSED_AFFINE_ORDER][:3, REVERSED_AFFINE_ORDER] + 0.0  # Adding 0.0 replaces -0.0.
    return list(rows.tolist())


def from_rows(rows: MatrixRows | None) -> Array:
    """Convert a step's `rows` to a 4 x 4 matrix in z, y, x order. None is the identity."""
    if rows is None:
        return np.eye(4)
    return np.array(
        [*((z, y, x, offset) for x, y, z, offset in reversed(rows)), (0, 0, 0, 1)], float, order="F"
    )


def map_box_to_host(donor_box: Box, transform: Array, host_grid: Grid) -> Box:
    """Return the host's box around `donor_box`, clipped to `host_grid` but never empty."""
    host_corners = apply_affine(np.linalg.inv(transform), list_box_corners(*donor_box) - 0.5)
    start = np.clip(np.ceil(host_corners.min(axis=1)), 0, np.array(host_grid.shape) - 1)
    stop = np.clip(np.floor(host_corners.max(axis=1)) + 1, start + 1, host_grid.shape)
    return to_box([start, stop])


def merge_boxes(boxes: list[Box]) -> Box:
    """Return the smallest box that contains all of `boxes`."""
    starts, stops = zip(*boxes, strict=True)
    return to_triple(map(min, zip(*starts, strict=True))), to_triple(map(max, zip(*stops, strict=True)))


def pad_to_box(array: Array, box: Box, outer_box: Box) -> Array:
    """Pad an `array` that covers `box` with zeros, so that it covers `outer_box`."""
    padded = np.zeros(np.subtract(outer_box[1], outer_box[0]), array.dtype)
    padded[to_slices(to_box(np.subtract(box, outer_box[0])))] = array
    return padded
