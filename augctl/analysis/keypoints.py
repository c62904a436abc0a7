"""Keypoints of a thumbnail: blobs with a size along each axis, and a descriptor of the patch around each.

A crop or a resize stretches a thumbnail along its axes. The blobs stretch with it, so their descriptors stay
the same. The constants trade recall against time; they do not decide whether two images are near-duplicates.
"""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from augctl.analysis.separable import apply_matrices, blur_gaussian, compute_gaussian_weights, resize_cells
from augctl.core.grid import Array

# Each table is keyed by the number of axes. A cell is a pixel or voxel of a thumbnail.
THUMBNAIL_SIDES = {2: 64, 3: 24}  # cells along each axis of a thumbnail
POSITION_COUNTS = {2: 32, 3: 12}  # positions along each axis at which blobs are detected
SIGMA_RATIO = 1.45
SIGMAS = {2: 1.5 * SIGMA_RATIO ** np.arange(4), 3: 1.15 * SIGMA_RATIO ** np.arange(3)}  # blob sizes, in cells
PATCH_RADII = {2: 3.6, 3: 3.0}  # in blob sizes
PATCH_SIDES = {2: 6, 3: 4}  # samples along each axis of a patch
MAX_BLOBS = 40
DESCRIPTOR_NORM = 127
CHANCE_COSINE = 0.6  # Unrelated patches reach it routinely.
# `centre` and `radius` are fractions of the thumbnail's axes, with the origin in its middle.
KEYPOINT_DTYPES = {
    ndim: np.dtype([("centre", "<f2", ndim), ("radius", "<f2", ndim), ("descriptor", "i1", side**ndim)])
    for ndim, side in PATCH_SIDES.items()
}


class Orientations(NamedTuple):
    """Every combination of mirrors and right-angle rotations, along the first axis of each array."""

    matrices: Array  # applied to a keypoint's centre
    indices: Array  # A descriptor becomes `descriptor[indices] * signs`.
    signs: Array


def detect_keypoints(cells: Array) -> Array:
    """Return records of `KEYPOINT_DTYPES`: one for the whole thumbnail, then its strongest blobs."""
    ndim, side = cells.ndim, THUMBNAIL_SIDES[cells.ndim]
    values = resize_cells(cells.astype(np.float32), [side] * ndim)
    # Equalize the local contrast, so that the brightest region does not take all the keypoints.
    values -= blur_gaussian(values, np.full(ndim, side / 8))
    values /= np.sqrt(blur_gaussian(values * values, np.full(ndim, side / 16)) + 4)
    centres, radii = _select_blobs(*_find_peaks(_compute_blob_response(values)))
    centres, radii = np.vstack([[0] * ndim, centres]), np.vstack([[0.5] * ndim, radii])
    keypoints = np.empty(len(centres), KEYPOINT_DTYPES[ndim])
    keypoints["centre"], keypoints["radius"] = centres, radii
    keypoints["descriptor"] = _describe_patches(values, (centres + 0.5) * side - 0.5, radii * side)
    return keypoints


@cache
def list_orientations(ndim: int) -> Orientations:
    """Return all orientations. A mirror negates odd frequencies, and a rotation also transposes them."""
    grid = np.arange(PATCH_SIDES[ndim] ** ndim).reshape([PATCH_SIDES[ndim]] * ndim)
    rows = [
        (
            np.diag(flips)[:, np.argsort(order)].astype(float),
            grid.transpose(order).ravel(),
            (np.array(flips)[:, None] ** _list_frequencies(ndim)).prod(axis=0).astype(np.int8),
        )
        for order in itertools.permutations(range(ndim))
        for flips in itertools.product((1, -1), repeat=ndim)
    ]
    return Orientations(*map(np.array, zip(*rows, strict=True)))


def canonicalize_descriptors(descriptors: Array, ndim: int) -> Array:
    """Give each patch a dark centre and a gradient in one direction, whatever its image's orientation."""
    _, indices, signs = list_orientations(ndim)
    frequencies = _list_frequencies(ndim)
    orders = frequencies.sum(axis=0)
    curvatures = descriptors[:, (orders == 2) & (frequencies.max(axis=0) == 2)].sum(axis=1, keepdims=True)
    descriptors = np.where(curvatures < 0, -descriptors, descriptors)
    gradients = descriptors[:, indices[:, orders == 1]] * signs[:, orders == 1]
    best = (gradients @ np.arange(1, ndim + 1, dtype=np.float32)).argmax(axis=1)
    return np.asarray(np.take_along_axis(descriptors, indices[best], axis=1) * signs[best])


def weigh_matches(cosines: Array) -> Array:
    """Map the `cosines` of descriptor pairs to weights, from 0 at `CHANCE_COSINE` to 1 for equal ones."""
    return np.asarray(np.maximum(cosines - CHANCE_COSINE, 0) / (1 - CHANCE_COSINE))


@cache
def _list_frequencies(ndim: int) -> Array:
    """Return the frequency of each element of a descriptor, shaped (axis, element)."""
    return np.indices([PATCH_SIDES[ndim]] * ndim).reshape(ndim, -1)


@cache
def _build_derivative_filters(ndim: int) -> list[Array]:
    """Return scale-normalized Gaussian derivatives of order 0 to 2, with a row per sigma and position."""
    side, count = THUMBNAIL_SIDES[ndim], POSITION_COUNTS[ndim]
    centres = np.tile((np.arange(count) + 0.5) * side / count - 0.5, len(SIGMAS[ndim]))
    sigmas = np.repeat(SIGMAS[ndim], count)
    gaussians = compute_gaussian_weights(side, centres, sigmas)
    offsets = ((np.arange(side) - centres[:, None]) / sigmas[:, None]).astype(np.float32)
    terms = (term - (gaussians * term).sum(axis=1, keepdims=True) for term in (offsets, offsets**2))
    return [gaussians, *(gaussians * term for term in terms)]


def _compute_blob_response(values: Array) -> Array:
    """Sum the Hessian's 2 x 2 principal minors. The result has a sigma and a position axis per input axis."""
    ndim, filters = values.ndim, _build_derivative_filters(values.ndim)

    def compute_derivative(*axes: int) -> Array:
        return apply_matrices(values, (filters[axes.count(axis)] for axis in range(ndim)))

    curvatures = [compute_derivative(axis, axis) for axis in range(ndim)]
    pairs = itertools.combinations(range(ndim), 2)
    response = sum(curvatures[i] * curvatures[j] - compute_derivative(i, j) ** 2 for i, j in pairs)
    return np.reshape(response, (len(SIGMAS[ndim]), POSITION_COUNTS[ndim]) * ndim)


def _find_peaks(response: Array) -> tuple[Array, Array]:
    """Return the fractional indices of the local maxima, shaped (axis, peak), and their heights."""
    shape, flat = np.array(response.shape)[:, None], response.ravel()
    strides = np.array(response.strides)[:, None] // response.itemsize
    # A cheap test along the last axis leaves few candidates for the test along all of them.
    candidates = np.flatnonzero((flat > 1e-4) & (flat > np.roll(flat, 1)) & (flat >= np.roll(flat, -1)))
    indices, heights = np.array(np.unravel_index(candidates, response.shape)), flat[candidates]
    has_before, has_after = indices > 0, indices < shape - 1
    before, after = flat[candidates - strides * has_before], flat[candidates + strides * has_after]
    is_peak = ((heights >= before) & (heights >= after)).all(axis=0)
    before, after, heights = before[:, is_peak], after[:, is_peak], heights[is_peak]
    offsets = (after - before) / (2 * (2 * heights - before - after) + 1e-12)  # the vertex of a parabola
    return indices[:, is_peak] + offsets * (has_before & has_after)[:, is_peak], heights


def _select_blobs(peaks: Array, heights: Array) -> tuple[Array, Array]:
    """Return the centres and patch radii of the highest distinct peaks, preferring uncropped patches."""
    ndim = len(peaks) // 2
    centres = (peaks[1::2] + 0.5) / POSITION_COUNTS[ndim] - 0.5
    radii = PATCH_RADII[ndim] * SIGMAS[ndim][0] * SIGMA_RATIO ** peaks[::2] / THUMBNAIL_SIDES[ndim]
    inside_fractions = np.minimum(1, (0.5 - np.abs(centres)) / radii).prod(axis=0)
    order = np.argsort(-heights * inside_fractions**2, kind="stable")[: 2 * MAX_BLOBS]
    ranked = peaks.take(order, axis=1)
    are_adjacent = (np.abs(ranked[:, None] - ranked[..., None]) < 1.2).all(axis=0)
    order = order[~np.tril(are_adjacent, -1).any(axis=1)][:MAX_BLOBS]
    return centres.T[order], radii.T[order]


def _describe_patches(values: Array, centres: Array, radii: Array) -> Array:
    """Return each patch's cosine transform, weighted towards high frequencies. Coordinates are in cells."""
    ndim, side = values.ndim, PATCH_SIDES[values.ndim]
    samples = (np.arange(side) + 0.5) / side
    positions = centres[..., None] + radii[..., None] * (2 * samples - 1)
    cosines = np.cos(np.pi * np.outer(np.arange(side), samples)).astype(np.float32)
    cosines[0] *= 0.5**0.5
    filters = cosines @ compute_gaussian_weights(len(values), positions, radii[..., None] / side)
    patches = values[None]
    for axis in range(ndim):
        patches = patches.reshape(len(patches), len(values), -1).mT @ filters[:, axis].mT
    descriptors = patches.reshape(len(centres), -1) * np.linalg.norm(_list_frequencies(ndim), axis=0) ** 0.7
    norms = np.linalg.norm(descriptors, axis=1, keepdims=True)
    return np.asarray(np.rint(DESCRIPTOR_NORM * descriptors / (norms + 1e-12)))
