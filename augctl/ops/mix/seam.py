"""Compute the seam of a splice: the boundary between the host's part and the donor's.

The seam starts as the zero level set of the step's spline. It is then moved off lesions, and away from the
end of the donor's field of view. It is represented by a signed distance on a coarse lattice over the host.
"""

import math
from dataclasses import dataclass

import numpy as np

from augctl.analysis.point_samples import PointSamples, sample_case_points, select_mask_points
from augctl.analysis.tissue import fill_enclosed_voxels, label_mask_components
from augctl.core.cache import CacheSpec
from augctl.core.grid import (
    Array,
    Box,
    Grid,
    Regrid,
    Vector,
    compute_side_length,
    find_nonsingleton_axes,
    to_triple,
)
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.resampling import spline
from augctl.resampling.distance import compute_distance_to_mask
from augctl.resampling.geometry import Geometry, apply_affine
from augctl.resampling.resample import resample_array

# Replay depends on these values, and on the literals in this module's functions. All are judgements.
# Half the width of the feathered edge, as a fraction of the longest side of the field of view.
EDGE_HALF_WIDTH = 0.03
LATTICE_POINT_COUNT = 2**15
# The seam avoids a cluster of lesions unless it covers at least this fraction of the lattice.
MAX_CLUSTER_FRACTION = 0.6

LESION_POINT_CACHE: CacheSpec[Array] = CacheSpec(2**25, lambda points: points.nbytes + 100)


@dataclass(frozen=True, eq=False)
class Lattice:
    """A host and its donor, sampled on a coarse lattice whose first point is the host's first voxel."""

    step: Array  # the distance between lattice points along each axis, in host voxels
    half_width: float  # of the feathered edge, in mm
    transform: Array  # from the host's voxels to the donor's
    host: PointSamples
    donor: PointSamples


@dataclass(frozen=True, eq=False)
class Seam:
    """A seam on a `Lattice`."""

    lattice_step: Array
    # The signed distance of each point from the seam, positive on the donor's side. It runs from -1 to 1
    # across the feathered edge.
    depths: Array

    def get_nearest_depths(self, points: Array) -> Array:
        """Return the depths at the lattice points nearest to the host voxels `points`, shaped (n, 3)."""
        return np.asarray(self.depths[tuple(np.rint(points / self.lattice_step).astype(int).T)])

    def interpolate_depths(self, box: Box, z_range: tuple[int, int]) -> Array:
        """Return the linearly interpolated depth of each voxel in slices `z_range` of the host's `box`."""
        matrix = np.diag([*(1 / self.lattice_step), 1])
        matrix[:3, 3] = box[0] / self.lattice_step
        shape = to_triple(np.subtract(box[1], box[0]).tolist())
        geometry = Geometry(Grid(to_triple(self.depths.shape)), Regrid(shape), matrix)
        return resample_array(self.depths, geometry, "linear", z_range=z_range)


def compute_physical_size(grid: Grid) -> Array:
    """Return the distance from the first voxel centre to the last along each axis, in mm or pixels."""
    return np.asarray((np.array(grid.shape) - 1) * grid.spacing)


def sample_lattice(transform: Array, host: Source, donor: Source, options: MixOptions) -> Lattice:
    grid = host.load_case().grid
    shape = np.minimum(grid.shape, math.ceil(compute_side_length(LATTICE_POINT_COUNT, grid.shape)))
    step = np.maximum(np.array(grid.shape) - 1, 1) / np.maximum(shape - 1, 1)
    half_width = max(EDGE_HALF_WIDTH * compute_physical_size(grid).max(), 1.5 * grid.finest_spacing)
    host_points = np.indices(shape.tolist()).reshape(3, -1) * step[:, None]
    host_samples, donor_samples = (
        sample_case_points(source.load_case(), source.stats, options, points.T.reshape(*shape, 3))
        for source, points in ((host, host_points), (donor, apply_affine(transform, host_points)))
    )
    return Lattice(step, half_width, transform, host_samples, donor_samples)


def find_seam(
    nodes: Array,
    lattice: Lattice,
    avoid_lesions: bool,
    prioritize_lesions: bool,
    host: Source,
    donor: Source,
    options: MixOptions,
) -> Seam:
    """Return the seam around the voxels where the spline through `nodes` is positive and the donor has data.

    With `avoid_lesions`, the seam is moved off the lesions of both cases, but its clearance from the end of
    the donor's field of view takes precedence. With `prioritize_lesions`, only a minimal clearance does.
    """
    grid, half_width = host.load_case().grid, lattice.half_width
    spacing = to_triple((lattice.step * grid.spacing).tolist())

    # The spline divided by its gradient magnitude approximates the distance from its zero level set.
    heights = spline.evaluate_on_lattice(nodes, to_triple(lattice.host.classes.shape))
    axes = find_nonsingleton_axes(heights.shape)
    gradients = [np.gradient(heights, spacing[axis], axis=axis) for axis in axes]
    depths = heights / (np.sqrt(sum(gradient**2 for gradient in gradients)) + 1e-12)

    # Keep the mix mask away from where the host has tissue and the donor has none. The clearance varies,
    # so that the straight end of the donor's field of view leaves no straight seam.
    missing = fill_enclosed_voxels(lattice.host.allowed) & ~fill_enclosed_voxels(lattice.donor.allowed)
    if (thick_axis := grid.thick_axis) is not None:
        # A thick slice that the donor lacks entirely leaves no visible edge, so it needs no clearance.
        missing &= lattice.donor.in_bounds.any(axis=tuple({0, 1, 2} - {thick_axis}), keepdims=True)
    max_depths: Array | float = math.inf
    if missing.any():
        distances = compute_distance_to_mask(missing, spacing)
        max_depths = distances - half_width - 2 * half_width * np.abs(np.sin(3 * heights))
        if prioritize_lesions:
            depths, max_depths = np.minimum(depths, max_depths), distances - half_width
    if avoid_lesions:
        donor_points = apply_affine(np.linalg.inv(lattice.transform), _get_lesion_points(donor, options))
        lesion_points = np.hstack([_get_lesion_points(host, options), donor_points])
        lesion_indices = np.rint(lesion_points.T / lattice.step).astype(int)
        depths = _move_seam_off_lesions(depths, lesion_indices, spacing, half_width)
    depths = np.minimum(depths, max_depths)
    return Seam(lattice.step, np.clip(depths / half_width, -3, 3).astype(np.float32))


def _get_lesion_points(source: Source, options: MixOptions) -> Array:
    """Return the coordinates of a cached subsample of the lesion's voxels, shaped (3, n)."""

    def select_points() -> Array:
        lesion_mask = options.is_lesion(source.load_case().label)
        return select_mask_points(lesion_mask, LATTICE_POINT_COUNT).T.astype(np.int32)

    return source.get_or_compute(LESION_POINT_CACHE, options, select_points)


def _move_seam_off_lesions(depths: Array, lesion_indices: Array, spacing: Vector, half_width: float) -> Array:
    """Return `depths` with each cluster of lesions entirely on the side that held most of it.

    `lesion_indices` are lattice indices, shaped (n, 3). `depths`, `spacing` and `half_width` are in mm.
    """
    lesion_mask = np.zeros(depths.shape, bool)
    in_bounds = ((lesion_indices >= 0) & (lesion_indices < depths.shape)).all(axis=1)
    lesion_mask[tuple(lesion_indices[in_bounds].T)] = True
    clearance = 2 * half_width + max(spacing[axis] for axis in np.argsort(depths.shape)[1:]) / 2
    dilated = compute_distance_to_mask(lesion_mask, spacing) <= clearance / 2
    cluster_ids, max_id = label_mask_components(dilated)
    sizes = np.bincount(cluster_ids[dilated], minlength=max_id + 1)
    donor_side_sizes = np.bincount(cluster_ids[dilated & (depths > 0)], minlength=max_id + 1)
    is_avoided = (sizes > 0) & (sizes < MAX_CLUSTER_FRACTION * depths.size)
    is_on_donor_side = 2 * donor_side_sizes > sizes
    for sign, is_selected in ((1, is_avoided & is_on_donor_side), (-1, is_avoided & ~is_on_donor_side)):
        if is_selected.any():
            distance = compute_distance_to_mask(is_selected[cluster_ids] & lesion_mask, spacing)
            depths = sign * np.maximum(sign * depths, clearance - distance)
    return depths
