"""Align a donor with a host by their headers and centres, and build the matrices that perturb a donor."""

import math
from collections.abc import Sequence

import numpy as np

from augctl.analysis.lesion_stats import LesionStats
from augctl.core.grid import Array, Grid
from augctl.core.options import MixOptions

# The tolerance for lengths in mm and for direction cosines: a judgement that covers rounding in headers.
GRID_TOLERANCE = 1e-3
# The limit on a donor's random rotation, in radians.
MAX_ROTATION = math.radians(20)


def is_same_grid(first: Grid, second: Grid) -> bool:
    """Return whether two grids have the same shape, affine and spacing, to within GRID_TOLERANCE."""
    matrices = (np.vstack([grid.get_world_affine()[:3], (*grid.spacing, 0)]) for grid in (first, second))
    return first.shape == second.shape and np.abs(np.subtract(*matrices)).max() < GRID_TOLERANCE


def align_centres(host: LesionStats, donor: LesionStats, options: MixOptions) -> Array:
    """Return the host-to-donor transform that matches orientations and centres, and preserves lengths in mm.

    The centres are those of the organs, or else of the bodies.
    """
    rotation = np.eye(3)
    if host.grid.affine and donor.grid.affine:
        rotation = np.linalg.inv(donor.grid.compute_axis_directions()) @ host.grid.compute_axis_directions()
        # Prefer the nearest signed permutation if it is nearly equal, or avoids reslicing thick slices.
        permutation = np.zeros((3, 3))
        axis_pairs = donor.grid.anatomical_axes, host.grid.anatomical_axes
        permutation[axis_pairs] = np.where(rotation[axis_pairs] < 0, -1, 1)
        thick_axes = donor.grid.thick_axis, host.grid.thick_axis
        pairs_thick_axes = None not in thick_axes and permutation[thick_axes]
        if np.abs(rotation - permutation).max() < GRID_TOLERANCE or pairs_thick_axes:
            rotation = permutation
    matrix = np.eye(4)
    matrix[:3, :3] = (rotation * host.grid.spacing / np.array(donor.grid.spacing)[:, None]).round(5)
    # The host's central voxel maps to integer coordinates, so that equal spacings need no interpolation.
    host_centre, donor_centre = host.compute_moments(options)[0], donor.compute_moments(options)[0]
    central_voxel = np.rint(host_centre)
    donor_voxel = np.rint(donor_centre + matrix[:3, :3] @ (central_voxel - host_centre))
    matrix[:3, 3] = donor_voxel - matrix[:3, :3] @ central_voxel
    return matrix


def make_pose_matrices(grid: Grid, scale: float, orientations: Sequence[tuple[float, bool]]) -> Array:
    """Return a linear map of the voxel coordinates of `grid` for each orientation, shaped (n, 3, 3).

    An orientation is an in-plane angle in radians, and whether to mirror left and right. Each map also
    multiplies lengths by `scale`, except across thick slices.
    """
    normal, left_right = grid.slice_normal, grid.anatomical_axes[0]
    mirror_axis, other_axis = sorted({0, 1, 2} - {normal}, key=lambda axis: (axis != left_right, -axis))
    aspect_ratio = grid.spacing[other_axis] / grid.spacing[mirror_axis]
    matrices = np.zeros((len(orientations), 3, 3))
    matrices[:, normal, normal] = 1 if normal == grid.thick_axis else scale
    entries = []
    for angle, is_mirrored in orientations:
        cos, sin, sign = scale * math.cos(angle), scale * math.sin(angle), -1 if is_mirrored else 1
        entries.append((sign * cos, -sin * aspect_ratio, sign * sin / aspect_ratio, cos))
    matrices[:, [mirror_axis, mirror_axis, other_axis, other_axis], [mirror_axis, other_axis] * 2] = entries
    return matrices
