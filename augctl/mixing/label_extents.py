"""Estimate the extents of the labels after a mix, for sampling the recipe's steps that follow it.

The estimates use statistics, not voxels. Each extent is in the host's voxels, and is returned in a tuple
that is empty if there are no labels.
"""

import math
from copy import replace

import numpy as np

from augctl.analysis.case_stats import LABEL_POINT_COUNT, Extent
from augctl.core.grid import Array, Box, Shape, to_box, to_triple
from augctl.mixing.context import MixContext
from augctl.ops.mix.transforms import map_box_to_host
from augctl.resampling.geometry import apply_affine


def map_donor_extent(
    extent: Extent | None, context: MixContext, bounds: Box | None = None
) -> tuple[Extent, ...]:
    """Map an `extent` of the donor to the host, and clip it to the host's box `bounds`."""
    if extent is None:
        return ()
    low, high = map_box_to_host(extent.box, context.transform, context.host.grid)
    bounds = bounds or ((0, 0, 0), context.host.grid.shape)
    box = to_box([np.maximum(low, bounds[0]), np.minimum(high, bounds[1])])
    if not all(np.less(*box)):
        return ()
    return make_extent(apply_affine(np.linalg.inv(context.transform), to_columns(extent.points)).T, box)


def get_host_extent(context: MixContext, replaced_box: Box | None) -> tuple[Extent, ...]:
    """Return the extent of the host's labels, without its points in `replaced_box`."""
    extent = context.host.label_extent
    if extent is None:
        return ()
    if replaced_box is None:
        return (extent,)
    columns = to_columns(extent.points)
    return (replace(extent, points=_subsample_points(columns[:, ~_is_in_box(columns, replaced_box)])),)


def make_extent(points: Array, box: Box) -> tuple[Extent, ...]:
    """Return an extent that is bounded by `box`, with those of `points`, shaped (n, 3), that are in it."""
    columns = np.rint(points.T).astype(int)
    return (Extent(box, _subsample_points(columns[:, _is_in_box(columns, box)]), is_tight=False),)


def to_columns(points: tuple[Shape, ...]) -> Array:
    """Convert an extent's `points` to an array shaped (3, n)."""
    return np.array(points, int).reshape(-1, 3).T


def _subsample_points(columns: Array) -> tuple[Shape, ...]:
    """Return no more points than a case's own extent has, so that a crop favours neither case's labels."""
    step = max(1, math.ceil(columns.shape[1] / LABEL_POINT_COUNT))
    return tuple(map(to_triple, columns.T[::step].tolist()))


def _is_in_box(columns: Array, box: Box) -> Array:
    low, high = np.array(box)[..., None]
    return np.asarray(((columns >= low) & (columns < high)).all(axis=0))
