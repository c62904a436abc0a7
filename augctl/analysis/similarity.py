"""Decide whether two signatures show the same image: align them, and correlate the detail of the overlap.

Different patients share outlines, and images from one scanner share its border and text. All of those are
strong edges, so the correlation is weighted towards the faint texture between them.
docs/near-duplicates.md has the measurements behind the constants.
"""

from collections.abc import Iterable

import numpy as np

from augctl.analysis.keypoints import detect_keypoints
from augctl.analysis.registration import (
    compute_cell_sizes,
    estimate_map,
    normalize_detail,
    refine_map,
    sample_linear,
)
from augctl.analysis.separable import blur_gaussian
from augctl.analysis.thumbnail import Signature
from augctl.core.grid import Array

# A correlation, by number of axes. Slices of different people's heads reach 0.47, and their volumes 0.59.
# The same ultrasound view under two names gives 0.79 or more.
MIN_SIMILARITY = {2: 0.54, 3: 0.72}
# A fraction of the smaller view. It is under a half because each view is trimmed and loses its border cells.
MIN_OVERLAP = 0.35
# In cells, by number of axes. In 2D a finer band misses JPEG copies, and a coarser one pairs slices of
# different heads.
BAND_SIGMAS = {2: (1.2, 2.5), 3: (0.5, 1.2)}
# Fainter gradients, in grey levels of 255 per cell, lose their weight. In 2D, 1 loses more JPEG copies and 3
# pairs plain nuclei. A volume's cells average more noise away: at 0.6, phantoms that differ only in it pair.
NOISE_GRADIENTS = {2: 1.5, 3: 0.4}
# A pair needs this fraction of its overlap, and this many cells, deep inside regions whose gradient exceeds
# `TEXTURE_GRADIENT`. The outlines of noise-free discs and balls fill less, and 3 x 3 images match by chance.
MIN_TEXTURED_FRACTIONS, MIN_TEXTURED_CELLS = {2: 0.03, 3: 0.15}, 25
TEXTURE_GRADIENT = 1.5  # grey levels per cell
# The least correlated region, with this sigma in cells, has this weight beside the whole overlap. Images that
# share only text have a region that correlates at under 0.3.
REGION_SIGMA, REGION_WEIGHT = 4.5, 0.25
# Subtracted from the correlation. At 3, the small smooth slices at the top of two heads outscore JPEG copies.
STANDARD_ERRORS = 4.5
# The cells inside an overlay whose detail has opposite signs: 0.31 or more for different ultrasound, fundus
# or endoscopy images, and rarely over 0.25 in any box of an annotated or compressed copy.
MIN_DIFFERING_FRACTION = 0.27
# The difference between cells two apart, over that between neighbours. White noise gives up to 1.25 in a
# thumbnail, and real images 1.3 to 2, apart from some of 64 x 64 pixels.
MAX_NOISE_RATIO = 1.3
# The remaining values are judgements. A structure, unlike noise, differs by this fraction of the intensity
# range over this fraction of the overlap.
MIN_STRUCTURE_CONTRAST, MIN_STRUCTURE_FRACTION = 0.2, 0.003
MIN_SATURATED_CELLS = 5  # A structure that carries noise reaches the maximum in a cell or two.
MIN_BOX_SIDE = 16  # cells; a smaller box that differs is an annotation
MAX_BOX_FRACTION = 0.85  # of the area; a larger box leaves no overlay to remove


def are_near_duplicates(first: Signature, second: Signature) -> bool:
    """Return whether two signatures with the same number of axes show the same view."""
    return measure_similarity(first, second) > MIN_SIMILARITY[first.cells.ndim]


def measure_similarity(first: Signature, second: Signature) -> float:
    """Return a correlation of up to 1, or 0 if the thumbnails do not align."""
    estimate = estimate_map(first, second)
    if estimate is not None and (box := _find_box_inside_overlay(first.cells, second.cells)):
        first, second = (
            Signature(item.cells[box], detect_keypoints(item.cells[box])) for item in (first, second)
        )
        estimate = estimate_map(first, second)
    if estimate is None:
        return 0.0
    return _align_and_compare(first.cells.astype(np.float32), second.cells.astype(np.float32), estimate)


def _find_box_inside_overlay(first: Array, second: Array) -> tuple[slice, ...] | None:
    """Return the box in which two 2D thumbnails differ, if they agree around it as in a scanner's overlay.

    An overlay is no evidence, and it would bias the alignment towards zero shift if the content has moved.
    """
    if first.ndim != 2 or first.shape != second.shape:
        return None
    details = [normalize_detail(cells.astype(np.float32), np.full(2, 0.7)) for cells in (first, second)]
    differs = (details[0] * details[1] < -0.05).astype(np.float32)
    region = blur_gaussian(differs, np.full(2, 2.0)) > 0.15  # without isolated cells, such as a timestamp's
    profiles = region.mean(axis=1), region.mean(axis=0)
    ranges = [np.flatnonzero(profile >= 0.4 * profile.max()) for profile in profiles]
    box = tuple(slice(indices[0] + 1, indices[-1]) for indices in ranges)
    content = differs[box]
    is_large = min(content.shape) >= MIN_BOX_SIDE and content.size < MAX_BOX_FRACTION * differs.size
    return box if is_large and content.mean() > MIN_DIFFERING_FRACTION else None


def _align_and_compare(fixed: Array, moving: Array, estimate: Array) -> float:
    """Refine the map `estimate`, resample one thumbnail onto the other, and compare their overlap."""
    if abs(np.linalg.det(estimate)) < 1:  # Compare on the coarser grid.
        fixed, moving, estimate = moving, fixed, np.linalg.inv(estimate)
    matrix = refine_map(fixed, moving, estimate)
    if matrix is None:
        return 0.0
    steps = np.abs(matrix[:-1, :-1]).max(axis=1)
    moving = blur_gaussian(moving, 0.45 * np.sqrt(np.maximum(steps**2 - 1, 0)))  # against aliasing
    points = np.indices(fixed.shape, np.float32).reshape(fixed.ndim, -1)
    warped, inside = (part.reshape(fixed.shape) for part in sample_linear(moving, matrix, points))
    if max(inside.mean(), inside.sum() * abs(np.linalg.det(matrix)) / moving.size) < MIN_OVERLAP:
        return 0.0
    if is_only_noise_shared(fixed, warped, inside):
        return 0.0
    fixed = blur_gaussian(fixed, np.full(fixed.ndim, 0.4))  # as the interpolation blurs `warped`
    return _compare_overlap(fixed, warped, inside.astype(np.float32), compute_cell_sizes(matrix))


def is_only_noise_shared(first: Array, second: Array, inside: Array) -> bool:
    """Return whether the texture of two aligned thumbnails is white noise, and a structure differs.

    A sensor's fixed pattern, or a simulation's seed, gives such noise to images of different patients.
    """
    rows = np.moveaxis(first, int(np.argmax(first.shape)), 0)
    lag1_differences, lag2_differences = np.abs(rows[1:-1] - rows[:-2]), np.abs(rows[2:] - rows[:-2])
    totals = lag1_differences + lag2_differences
    is_faint = (totals > 0) & (totals <= np.quantile(totals, 0.8))
    if lag2_differences[is_faint].sum() > MAX_NOISE_RATIO * lag1_differences[is_faint].sum():
        return False
    has_structure = False
    for target, source in ((first, second), (second, first)):  # Either may contain the structure.
        design = np.column_stack([source[inside], np.ones(inside.sum())])
        gain, offset = np.linalg.lstsq(design, target[inside])[0]
        residuals = blur_gaussian((target - gain * source - offset) * inside, np.full(first.ndim, 0.7))
        differs = np.abs(residuals) > MIN_STRUCTURE_CONTRAST * np.ptp(target[inside])
        if (differs & (target > target.max() - 1)).sum() > MIN_SATURATED_CELLS:  # as burnt-in text is
            return False
        has_structure |= bool(differs.sum() > MIN_STRUCTURE_FRACTION * inside.sum())
    return has_structure


def _compare_overlap(first: Array, second: Array, inside: Array, cell_sizes: Array) -> float:
    """Compare the gradients of two aligned thumbnails where the mask `inside` is 1."""

    def average_locally(arrays: Iterable[Array], weights: Array, sigma: float) -> Array:
        sums = [blur_gaussian(array * weights, sigma * cell_sizes) for array in arrays]
        return np.asarray(sums / (blur_gaussian(weights, sigma * cell_sizes) + 1e-12))

    extended = average_locally([first, second], inside, 0.3)  # so that the mask's border has no gradient
    gradients = np.array([np.gradient(cells) for cells in extended]) * inside
    gain = np.abs(gradients[0]).sum() / (np.abs(gradients[1]).sum() + 1e-9)
    gradients[1] *= gain
    energies = average_locally((gradients**2).sum(axis=1), inside, 0.7)
    mean_energy, min_energy = energies.mean(axis=0), energies.min(axis=0)
    grey_level = max(1, gain)  # of the thumbnail with the lower contrast
    is_textured = min_energy > (TEXTURE_GRADIENT * grey_level) ** 2
    interior = average_locally([is_textured], inside, 2) * inside > 0.98
    if interior.sum() < max(MIN_TEXTURED_CELLS, MIN_TEXTURED_FRACTIONS[first.ndim] * inside.sum()):
        return 0.0

    # Edges lose their weight before the band-pass filter, which would spread them over the texture.
    noise_energy = (NOISE_GRADIENTS[first.ndim] * grey_level) ** 2
    sorted_energies = np.sort(mean_energy[min_energy * inside > noise_energy])
    weights = inside / (1 + mean_energy / sorted_energies[len(sorted_energies) // 4]) ** 2
    components = gradients.reshape(-1, *first.shape)
    fine, coarse = (average_locally(components, weights, sigma) for sigma in BAND_SIGMAS[first.ndim])
    details = (fine - coarse) * np.sqrt(weights * min_energy / (min_energy + noise_energy))
    return _correlate_details(details[: first.ndim], details[first.ndim :], cell_sizes)


def _correlate_details(first: Array, second: Array, cell_sizes: Array) -> float:
    """Return a lower confidence bound on the correlation of two vector fields, shaped (component, *cells)."""
    pairs = (first, second), (first, first), (second, second)
    products = [(left * right).sum(axis=0, dtype=float) for left, right in pairs]
    norm = np.sqrt(products[1].sum() * products[2].sum())
    if not norm:
        return 0.0
    correlation = products[0].sum() / norm  # negative for an inverted copy

    covariance, *variances = (blur_gaussian(product, REGION_SIGMA * cell_sizes) for product in products)
    floor = 0.05 * norm / np.count_nonzero(products[1])  # so that a region without detail agrees
    regional = (np.sign(correlation) * covariance + floor) / (np.sqrt(variances[0] * variances[1]) + floor)
    combined = (1 - REGION_WEIGHT) * abs(correlation) + REGION_WEIGHT * regional.min()

    error = STANDARD_ERRORS / np.sqrt(_count_independent_cells(first + np.sign(correlation) * second))
    return float(np.tanh(np.arctanh(min(combined, 0.999)) - error))  # Fisher's transformation


def _count_independent_cells(detail: Array) -> float:
    """Return the effective number of cells that have the energy of `detail`, reduced by its smoothness."""
    energy = (detail**2).sum(axis=0, dtype=float)
    roughness = [(np.diff(detail, axis=axis) ** 2).sum() / energy.sum() for axis in range(1, detail.ndim)]
    return float(energy.sum() ** 2 / (energy**2).sum() * np.sqrt(np.prod(roughness))) + 1e-9
