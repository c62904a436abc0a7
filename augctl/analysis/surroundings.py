"""Test whether a label is at a fixed position in the anatomy, by registering pairs of cases in two ways.

The surroundings of an organ match between cases if the labels are aligned. Those of a lesion match only if
the bodies are aligned.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from augctl.analysis.lesion_stats import ClassShape, LesionStats
from augctl.core.grid import Array

MAX_COMPARED_CASES = 16  # All pairs of them are compared.
# The compared window extends this many standard deviations of the label's coordinates from its centroid,
# which is 2.5 radii of a disc.
WINDOW_RADIUS = 5
POINTS_PER_AXIS = {2: 16, 3: 8}  # by the number of dimensions
MIN_POINT_COUNT = 20  # A pair with fewer unlabelled points in both windows is skipped.


class Similarity(NamedTuple):
    """Statistics of the Pearson correlations of the unlabelled voxels around a label, over pairs of cases."""

    label_t_statistic: float  # the mean with the labels aligned, in standard errors
    body_alignment_gain: float  # the mean with the bodies aligned, minus that with the labels aligned


def compare_surroundings(occurrences: Sequence[tuple[LesionStats, ClassShape]]) -> Similarity:
    occurrences = occurrences[:: math.ceil(len(occurrences) / MAX_COMPARED_CASES)]
    is_volume = any(case.grid.shape[0] > 1 for case, _ in occurrences)
    steps = np.linspace(-WINDOW_RADIUS, WINDOW_RADIUS, POINTS_PER_AXIS[3 if is_volume else 2])
    offsets = np.reshape(np.meshgrid(steps if is_volume else [0], steps, steps), (3, -1)).T
    # Coordinates are fractions of the field of view, and the arrays are shaped (case, point, axis).
    grid_shapes = np.array([[case.grid.shape] for case, _ in occurrences])
    windows = np.array([np.add(shape.centre, 0.5) + offsets * shape.position_std for _, shape in occurrences])
    windows /= grid_shapes
    body_centres = np.add([[case.body.centre] for case, _ in occurrences], 0.5) / grid_shapes
    label_values, body_values = [], []
    for index, (case, _) in enumerate(occurrences):
        label_values.append(_sample_thumbnail(case, windows[index]))
        body_values.append(_sample_thumbnail(case, windows - body_centres + body_centres[index]))
    first, second = np.array(list(itertools.combinations(range(len(occurrences)), 2))).T
    reference_values = np.array(label_values)[first]
    label_aligned = _correlate_rows(reference_values, np.array(label_values)[second])
    body_aligned = _correlate_rows(reference_values, np.array(body_values)[second, first])
    if min(len(label_aligned), len(body_aligned)) < 2:
        return Similarity(0, 0)
    standard_error = max(label_aligned.std(ddof=1), 1e-6) / math.sqrt(len(label_aligned))
    return Similarity(
        float(label_aligned.mean() / standard_error), float(body_aligned.mean() - label_aligned.mean())
    )


def _sample_thumbnail(case: LesionStats, points: Array) -> Array:
    """Return the thumbnail's value at each of `points`, or 0 outside the field of view."""
    thumbnail = np.frombuffer(case.thumbnail, np.uint8).reshape(case.thumbnail_shape)
    indices = np.floor(points * thumbnail.shape).astype(int)
    is_inside = ((indices >= 0) & (indices < thumbnail.shape)).all(axis=-1)
    flat_indices = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), thumbnail.shape, mode="clip")
    return np.asarray(thumbnail.take(flat_indices) * is_inside)


def _correlate_rows(first: Array, second: Array) -> Array:
    """Return the correlation of each pair of rows that has enough points at which neither is 0."""
    is_valid = (first > 0) & (second > 0)
    point_counts = is_valid.sum(axis=1)
    first, second = (
        (rows - ((rows * is_valid).sum(axis=1) / point_counts.clip(1))[:, None]) * is_valid
        for rows in (first, second)
    )
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.asarray((np.vecdot(first, second) / norms.clip(1))[point_counts >= MIN_POINT_COUNT])
