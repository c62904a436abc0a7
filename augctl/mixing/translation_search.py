"""Refine or perturb the alignment of a donor, guided by its dissimilarity from the host.

Aligning centres is not enough if the fields of view differ, as between a scan of the liver and one of the
whole trunk. The cost of a transform compares intensities and class ids at the donor's landmarks. Every
transform is a 4 x 4 matrix from the host's voxels to the donor's.
"""

import math
from copy import replace

import numpy as np

from augctl.analysis.point_samples import PointSamples, sample_case_points
from augctl.analysis.tissue import AIR_THRESHOLD_HU
from augctl.core.grid import Array, find_nonsingleton_axes, list_box_corners
from augctl.core.random import RandomStream
from augctl.mixing.alignment import MAX_ROTATION, is_same_grid, make_pose_matrices
from augctl.mixing.context import MixContext
from augctl.mixing.intensity_matching import IntensityMatcher
from augctl.mixing.landmarks import get_landmarks
from augctl.resampling.geometry import apply_affine

# All of these values are judgements.
SEARCH_MARGIN = 0.08  # The search radius for bodies of equal size, as a fraction of that size.
SHIFT_COUNTS = (21, 7)  # The number of shifts per axis in the coarse pass and in the fine pass.
MAX_IMPROVED_COST_RATIO = 0.85  # A transform replaces a simpler one if it lowers the cost below this ratio.
MIN_OVERLAP_FRACTION = 0.6  # A shift must keep this fraction of the largest overlap of any shift.

# Two CTs show the same body part if their values, clipped to the window, reach this Pearson correlation.
MIN_BODY_PART_CORRELATION = 0.45
CT_WINDOW_HU = (-200, 300)

MAX_RESIZE_FACTOR = 1.25  # The limit on scaling the donor to the host's size, along each axis.
RANDOM_SCALE_RANGE = (0.7, 1.1)
MAX_RANDOM_SHIFT = 0.12  # As a fraction of the size of the organ or body.
MAX_PERTURBED_COST_RATIO = 1.03  # A random perturbation may raise the cost by this factor.


def is_same_body_part(context: MixContext) -> bool:
    """Return whether two aligned CTs have their air, fat, soft tissue and bone at similar positions."""
    host_samples, donor_samples = _sample_at_landmarks(context, np.zeros((1, 3)))
    channel_index = [tissue.is_hounsfield for tissue in context.host.body.tissue].index(True)
    values = np.array([host_samples.values[0, :, channel_index], donor_samples.values[:, channel_index]])
    is_body = host_samples.in_bounds[0] & (values.max(axis=0) > AIR_THRESHOLD_HU)
    values = values[:, is_body].clip(*CT_WINDOW_HU)
    return bool(
        values.size and values.std(axis=1).all() and np.corrcoef(values)[0, 1] >= MIN_BODY_PART_CORRELATION
    )


def search_translation(context: MixContext) -> Array:
    """Return `context.transform`, translated if that clearly lowers the cost.

    The search is a coarse and then a fine pass of coordinate descent. For two cases on the same grid, the
    identity is preferred to both.
    """
    host, initial, matcher = context.host, context.transform, IntensityMatcher(context)
    host_size = np.subtract(host.body.box[1], host.body.box[0])
    donor_corners = apply_affine(np.linalg.inv(initial), list_box_corners(*context.donor.body.box))
    radius = np.abs(host_size - np.ptp(donor_corners, axis=1)) / 2 + SEARCH_MARGIN * host_size
    best_shift, axes = np.zeros(3), find_nonsingleton_axes(host.grid.shape)
    for shift_count in SHIFT_COUNTS:
        for axis in sorted(axes, key=lambda axis: -radius[axis] / host_size[axis]):
            offsets = np.unique(np.rint(np.linspace(-radius[axis], radius[axis], shift_count)))
            # Sorting by magnitude resolves ties in favour of the smallest offset.
            shifts = best_shift + np.eye(3)[axis] * offsets[np.argsort(np.abs(offsets), kind="stable"), None]
            best_shift = shifts[_compute_shift_costs(context, matcher, shifts).argmin()]
        radius /= shift_count // 4
    translated = initial.copy()
    translated[:3, 3] -= initial[:3, :3] @ best_shift

    best = np.eye(4) if is_same_grid(host.grid, context.donor.grid) else initial
    for candidate in (initial, translated):
        max_cost = MAX_IMPROVED_COST_RATIO * _compute_cost(context, matcher, best)
        if _compute_cost(context, matcher, candidate) < max_cost:
            best = candidate
    return best


def perturb_transform(rng: RandomStream, context: MixContext) -> Array:
    """Return `context.transform` with a random mirroring, rotation with scaling, and translation.

    Each of the three is dropped if it raises the cost by more than MAX_PERTURBED_COST_RATIO. So an
    endoscopic image typically gets all of them, a head only the mirroring, and a heart none.
    """
    grid, matcher = context.host.grid, IntensityMatcher(context)
    transform, base_cost = _match_size(context, matcher)
    centre, position_std = context.host.compute_moments(context.options)
    fractions = np.array([rng.sample_uniform(-MAX_RANDOM_SHIFT, MAX_RANDOM_SHIFT) for _ in range(3)])
    # A uniform distribution is sqrt(12) standard deviations wide.
    shift = np.rint(fractions * math.sqrt(12) * position_std)
    is_mirrored = context.can_mirror and rng.random() < 0.5
    angle = rng.sample_uniform(-MAX_ROTATION, MAX_ROTATION)
    perturbations = [
        (make_pose_matrices(grid, 1, [(0, is_mirrored)])[0], 0),
        (make_pose_matrices(grid, 1 / rng.sample_uniform(*RANDOM_SCALE_RANGE), [(angle, False)])[0], 0),
        (np.eye(3), shift),
    ]
    for linear, translation in perturbations:
        perturbation = np.eye(4)
        perturbation[:3, :3] = linear
        perturbation[:3, 3] = np.rint(centre - linear @ centre) + translation
        candidate = (transform @ perturbation).round(5)
        if _compute_cost(context, matcher, candidate) <= MAX_PERTURBED_COST_RATIO * base_cost:
            transform = candidate
    return transform


def _match_size(context: MixContext, matcher: IntensityMatcher) -> tuple[Array, float]:
    """Return a transform and its cost.

    It scales the donor's organ or body to the host's size, if that lowers the cost by more than 5 %.
    """
    transform, grid = context.transform, context.host.grid
    centre, host_std = context.host.compute_moments(context.options)
    _, donor_std = context.donor.compute_moments(context.options)
    donor_std = np.sqrt(np.linalg.inv(transform[:3, :3]) ** 2 @ donor_std**2)  # In the host's voxels.
    factors = np.ones(3)
    for axis in grid.fine_axes:
        if host_std[axis] and donor_std[axis]:
            ratio = donor_std[axis] / host_std[axis]
            factors[axis] = np.clip(ratio, 1 / MAX_RESIZE_FACTOR, MAX_RESIZE_FACTOR)
    scaling = np.diag([*factors, 1.0])
    scaling[:3, 3] = centre * (1 - factors)
    resized = np.asarray((transform @ scaling).round(5))
    cost, resized_cost = _compute_cost(context, matcher, transform), _compute_cost(context, matcher, resized)
    return (resized, resized_cost) if resized_cost < 0.95 * cost else (transform, cost)


def _sample_at_landmarks(context: MixContext, shifts: Array) -> tuple[PointSamples, PointSamples]:
    """Return the host's samples at the donor's landmarks, shaped (shifts, points), and the donor's own.

    `shifts` translates the mapped landmarks. It is in the host's voxels, and shaped (n, 3).
    """
    donor_samples = get_landmarks(context.donor_case, context.donor, context.options).alignment_samples
    host_points = apply_affine(np.linalg.inv(context.transform), donor_samples.points.T).T
    host, points = context.host_case, host_points + shifts[:, None]
    return sample_case_points(host.load_case(), host.stats, context.options, points), donor_samples


def _compute_shift_costs(context: MixContext, matcher: IntensityMatcher, shifts: Array) -> Array:
    """Return for each of `shifts` the mean of the intensity dissimilarity plus 1 for different class ids.

    Points out of bounds or on a lesion are excluded. The cost is infinite if too few points remain.
    """
    options = context.options
    host, donor = _sample_at_landmarks(context, shifts)
    dissimilarities = matcher.compute_dissimilarity(host.values - matcher.to_host_intensities(donor.values))
    costs = dissimilarities + (host.classes != donor.classes)
    is_compared = host.in_bounds & ~options.is_lesion(host.classes) & ~options.is_lesion(donor.classes)
    overlap = is_compared.sum(axis=1)
    has_overlap = overlap >= max(1, MIN_OVERLAP_FRACTION * overlap.max())
    return np.where(has_overlap, (costs * is_compared).sum(axis=1) / np.maximum(overlap, 1), np.inf)


def _compute_cost(context: MixContext, matcher: IntensityMatcher, transform: Array) -> float:
    return float(_compute_shift_costs(replace(context, transform=transform), matcher, np.zeros((1, 3)))[0])
