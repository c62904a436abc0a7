"""Find the affine map between two thumbnails: an estimate from their keypoints, refined on their cells.

A map is a homogeneous matrix from the cell indices of the `fixed` thumbnail to those of the `moving` one.
"""

import itertools
from typing import NamedTuple

import numpy as np

from augctl.analysis.keypoints import DESCRIPTOR_NORM, list_orientations, weigh_matches
from augctl.analysis.separable import blur_gaussian
from augctl.analysis.thumbnail import Signature
from augctl.core.grid import Array


class _PyramidLevel(NamedTuple):
    sigma: float  # of the band-pass filter, in cells
    stride: int  # between the cells that are sampled
    min_correlation: float


# `MIN_MATCH_SUPPORT` and `min_correlation` only save time. Each stops about 1 % or less of the
# transformed real images that the final comparison would accept.
MIN_MATCH_SUPPORT = 1.0  # in perfect keypoint matches
LEVELS = {
    2: (_PyramidLevel(2.0, 2, 0.6), _PyramidLevel(1.0, 1, 0.68)),
    3: (_PyramidLevel(1.4, 2, 0.75), _PyramidLevel(0.8, 2, 0.84)),
}
MAX_ITERATIONS = 8  # per level
MAX_SCALE = 8  # A map that shrinks or enlarges an axis by more has diverged.


def estimate_map(fixed: Signature, moving: Signature) -> Array | None:
    """Return the orientation, per-axis scale and shift that most keypoint matches support, or None."""
    ndim = fixed.cells.ndim
    matrices, indices, signs = list_orientations(ndim)
    oriented = (moving.keypoints["descriptor"][:, indices] * signs).reshape(-1, indices.shape[1])
    products = np.abs(fixed.keypoints["descriptor"].astype(np.float32) @ oriented.astype(np.float32).T)
    weights = weigh_matches(products.max(axis=1) / DESCRIPTOR_NORM**2) ** 2
    matches, orientations = np.divmod(products.argmax(axis=1), len(matrices))
    if np.bincount(orientations, weights).max() < MIN_MATCH_SUPPORT:
        return None

    # These are shaped (axis, match), in the orientation of `fixed`.
    sources = fixed.keypoints["centre"].T.astype(float, order="C")
    targets, radii = (
        np.einsum("kij,kj->ik", matrices[orientations], moving.keypoints[field][matches], order="C")
        for field in ("centre", "radius")
    )
    scales = np.abs(radii) / fixed.keypoints["radius"].T
    consistent = _find_consistent_matches(sources, targets, scales) & (orientations[:, None] == orientations)
    support = consistent @ weights
    best = (support + weights).argmax()
    if support[best] < MIN_MATCH_SUPPORT:
        return None

    matrix = np.eye(ndim + 1)
    fit = _fit_scale_and_shift(sources, targets, scales, weights * consistent[best] / support[best])
    matrix[:-1] = matrices[orientations[best]].T @ fit
    return np.asarray(_build_index_map(moving.cells) @ matrix @ np.linalg.inv(_build_index_map(fixed.cells)))


def refine_map(fixed: Array, moving: Array, matrix: Array) -> Array | None:
    """Refine `matrix` by coarse-to-fine Lucas-Kanade iterations with a free gain. Return None on failure."""
    ndim = fixed.ndim
    for sigma, stride, min_correlation in LEVELS[ndim]:
        sigmas = sigma * compute_cell_sizes(matrix)
        template = normalize_detail(fixed, sigmas)
        detail = normalize_detail(moving, np.abs(matrix[:-1, :-1]) @ sigmas)
        grid = tuple(slice(None, None, stride if length >= 16 else 1) for length in fixed.shape)
        points = np.indices(fixed.shape, np.float32)[:, *grid].reshape(ndim, -1)
        gradients = np.array([gradient[grid].ravel() for gradient in np.gradient(template)])
        jacobian = gradients[:, None] * np.vstack([points, np.ones_like(points[0])])
        basis = np.vstack([template[grid].ravel(), jacobian.reshape(-1, points.shape[1])])
        for _ in range(MAX_ITERATIONS):
            warped, inside = sample_linear(detail, matrix, points)
            masked = basis * inside
            gram, products = masked @ masked.T, masked @ warped
            correlation = abs(products[0]) / np.sqrt(gram[0, 0] * ((warped * inside) @ warped) + 1e-9)
            solution = np.linalg.lstsq(gram + 0.01 * np.eye(len(gram)), products, rcond=1e-12)[0]
            if abs(gain := solution[0]) < 0.1:
                return None
            step = solution[1:] / gain
            matrix = matrix - matrix[:, :-1] @ step.reshape(ndim, -1)
            if np.abs(step @ masked[1:]).mean() < 0.03:  # `template` has an amplitude of 1.
                break
        scales = np.linalg.svd(matrix[:-1, :-1], compute_uv=False)
        if correlation < min_correlation or scales.min() < 1 / MAX_SCALE or scales.max() > MAX_SCALE:
            return None
    return matrix


def compute_cell_sizes(matrix: Array) -> Array:
    """Return the coarser thumbnail's cell size along each axis of `fixed`, in cells of `fixed`."""
    return np.asarray(np.maximum(1, 1 / np.abs(matrix[:-1, :-1]).max(axis=0)))


def normalize_detail(values: Array, sigmas: Array) -> Array:
    """Band-pass filter `values` and divide by the local amplitude, so that all regions count equally."""
    detail = blur_gaussian(values, sigmas) - blur_gaussian(values, 2 * sigmas)
    return np.asarray(detail / np.sqrt(blur_gaussian(detail * detail, 2 * sigmas) + 0.25))


def sample_linear(values: Array, matrix: Array, points: Array) -> tuple[Array, Array]:
    """Interpolate `values` at the mapped `points`, shaped (axis, point). Also return which lie inside."""
    matrix = matrix.astype(np.float32)
    mapped = matrix[:-1, :-1] @ points + matrix[:-1, -1:]
    clamped = np.minimum(np.maximum(mapped, 0), np.array(values.shape, np.float32)[:, None] - 1.001)
    corners = np.floor(clamped)
    strides = np.cumprod([1, *values.shape[:0:-1]])[::-1]
    offsets = np.array(list(itertools.product((0, 1), repeat=values.ndim))) @ strides
    samples = values.take((strides.astype(np.float32) @ corners).astype(np.intp) + offsets[:, None])
    for fraction in clamped - corners:
        lower, upper = samples.reshape(2, -1, len(fraction))
        samples = lower + fraction * (upper - lower)
    return samples[0], (np.abs(mapped - clamped) < 0.25).all(axis=0)


def _find_consistent_matches(sources: Array, targets: Array, scales: Array) -> Array:
    """Return, for each pair of matches, whether their scales are similar and predict their offset."""
    expected = (sources[:, None] - sources[..., None]) * np.sqrt(scales[:, None] * scales[..., None])
    errors = np.abs(targets[:, None] - targets[..., None] - expected)
    consistent = (errors < 0.03 + 0.2 * np.abs(expected)) & (scales[:, None] < 1.5 * scales[..., None])
    return np.asarray((consistent & consistent.mT).all(axis=0))


def _fit_scale_and_shift(sources: Array, targets: Array, scales: Array, weights: Array) -> Array:
    """Fit each axis by least squares, with `weights` that sum to 1 and the matches' `scales` as the prior."""
    source, target = sources @ weights, targets @ weights
    sources, targets, prior = sources - source[:, None], targets - target[:, None], 0.05**2
    scale = (sources * targets + prior * scales) @ weights / (sources**2 @ weights + prior)
    return np.column_stack([np.diag(scale), target - scale * source])


def _build_index_map(cells: Array) -> Array:
    """Return the map from keypoint coordinates, -0.5 to 0.5 along each axis, to indices of `cells`."""
    matrix = np.diag([*cells.shape, 1.0])
    matrix[:-1, -1] = (np.array(cells.shape) - 1) / 2
    return matrix
