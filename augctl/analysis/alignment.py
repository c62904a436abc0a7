"""Rank each label's score on its own image among decoys: other cases' labels, and its own reorientations.

docs/alignment.md has the method and the measurements behind the constants. Cases are indices here. A
z-score is a score less the medians of its image and of its label, in standard deviations of the decoys.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from augctl.analysis.edges import Contours, EdgeSample, score_contours, stack_contours
from augctl.core.grid import Array
from augctl.core.orientation import Orientation, list_orientations

MIN_CASES = 4  # Fewer give no standard deviation.
MAX_DECOYS = 32  # other cases' labels per image
WHITE_NOISE_STD = 0.19  # of the score; equal labels would otherwise give a standard deviation of 0
# The 75th percentile of |x| for a standard normal x. It is robust to the decoys that are true partners.
NORMAL_UPPER_QUARTILE = 1.15

# A change to all cases is accepted at this z-score of its mean gain. One case counts for at most
# `MAX_CASE_GAIN`, so that it takes `MIN_CASES` cases.
MIN_OVERALL_Z_SCORE = 4
MAX_CASE_GAIN = 2.9
# A change to one case is accepted if it gains this much, and its z-score exceeds the expected maximum of all
# candidates by `MIN_CASE_EXCESS`. The margins of all such cases must add up to `MIN_TOTAL_MARGIN`.
MIN_CASE_GAIN = 3.5
MIN_CASE_EXCESS = 1
MIN_TOTAL_MARGIN = 3
# If this fraction of the cases gain this much in one orientation, the stored one is no safer a guess.
MIN_WIDESPREAD_FRACTION, MIN_LIKELY_GAIN = 0.15, 2

# The rank is the fraction of decoys that a label beats: 0.5 by chance, and 0.91 or more in real datasets.
MIN_RANKED_GROUPS = 10
MAX_CHANCE_RANK = 0.6
# Labels score clearly differently if the decoys' standard deviation on sharp edges exceeds both this value
# and this fraction of their median. Images of Gaussian noise give up to 0.03.
MIN_SHARP_STD, MIN_RELATIVE_STD = 0.06, 0.25


class Ranking:
    """The scores of each image with its own label, and with those at fixed cyclic offsets."""

    def __init__(self, samples: Sequence[EdgeSample], contours: Contours, sharp_only: bool = False) -> None:
        count = len(samples)
        offsets = np.unique(np.linspace(1, count - 1, MAX_DECOYS).astype(int))
        indices = np.arange(count)[:, None]
        label_indices = (indices + np.append(0, offsets)) % count
        scores = np.array(
            [
                score_contours(sample, contours.select_labels(row), sharp_only)
                for sample, row in zip(samples, label_indices, strict=True)
            ]
        )
        self.scores, decoys = scores[:, 0], scores[:, 1:]
        self.ranks = (1 + np.sign(self.scores[:, None] - decoys).mean(axis=1)) / 2
        self.image_medians = np.median(decoys, axis=1)
        residuals = decoys - self.image_medians[:, None]
        self.label_medians = np.median(
            residuals[(indices - offsets) % count, np.arange(len(offsets))], axis=1
        )
        self.residuals = residuals - self.label_medians[label_indices[:, 1:]]
        self.std = max(
            WHITE_NOISE_STD, float(np.quantile(np.abs(self.residuals), 0.75)) / NORMAL_UPPER_QUARTILE
        )
        self.z_scores = (self.scores - self.image_medians - self.label_medians) / self.std


class Reorientation(NamedTuple):
    orientation: Orientation
    indices: list[int]  # the cases whose labels align better in it
    undecided: list[int]  # the cases that align about equally in both, if many others are reoriented


class Rematch(NamedTuple):
    """The labels that align with other images than their own."""

    label_by_image: dict[int, int]  # only the matches that are beyond chance
    likely_label_by_image: dict[int, int]  # all mutual best matches
    doubtful: list[int]  # the cases whose own label does not stand out from the decoys
    is_conclusive: bool


class AlignmentTest:
    """The test on at least `MIN_CASES` samples, all with the same axes.

    `groups` has an id for each sample. Those of one patient share it, as they are no independent evidence.
    """

    def __init__(self, samples: Sequence[EdgeSample], groups: Sequence[str]) -> None:
        self._groups = np.unique(groups, return_inverse=True)[1]
        self.samples, self._contours = samples, stack_contours(samples)
        self.ranking = Ranking(samples, self._contours)

    def is_at_chance(self) -> bool:
        """Return whether the labels score clearly differently, and the own one ranks as any other does."""
        ranks = _average_by_group(self.ranking.ranks, self._groups)
        standard_error = 1 / math.sqrt(12 * len(ranks))  # of the mean of uniform ranks
        if len(ranks) < MIN_RANKED_GROUPS or ranks.mean() > min(MAX_CHANCE_RANK, 0.5 + 2.5 * standard_error):
            return False
        sharp = Ranking(self.samples, self._contours, sharp_only=True)
        return bool(
            sharp.residuals.std() > max(MIN_SHARP_STD, MIN_RELATIVE_STD * np.median(sharp.image_medians))
        )

    def find_reorientation(self) -> Reorientation | None:
        """Return the orientation in which all labels, or some, align clearly better."""
        orientations = list_orientations([sample.shape for sample in self.samples])
        scores = score_orientations(self.samples, orientations)
        gains = (scores - scores[:, :1]) / self.ranking.std
        best_index = np.square(np.maximum(gains, 0)).sum(axis=0).argmax()
        if not (
            gains[:, best_index].max() > MIN_CASE_GAIN or _is_significant(gains[:, best_index], self._groups)
        ):
            return None
        # A reoriented label may lie on an edge that every image has, so it is ranked among decoys too.
        orientation = orientations[int(best_index)]
        z_scores = Ranking(self.samples, self._contours.reorient(orientation, self.samples[0].shape)).z_scores
        gains = gains[:, best_index]
        if _is_better_overall(z_scores, gains, self._groups):
            return Reorientation(orientation, list(range(len(gains))), [])
        if np.maximum(_compute_margins(z_scores, gains, scores.size), 0).sum() <= MIN_TOTAL_MARGIN:
            return None
        if np.mean(gains > MIN_LIKELY_GAIN) < MIN_WIDESPREAD_FRACTION:
            return Reorientation(orientation, np.flatnonzero(gains > MIN_CASE_GAIN).tolist(), [])
        undecided = np.flatnonzero(np.abs(gains) <= MIN_LIKELY_GAIN).tolist()
        return Reorientation(orientation, np.flatnonzero(gains > MIN_LIKELY_GAIN).tolist(), undecided)

    @cached_property
    def rematch(self) -> Rematch:
        """Match the images and labels of the doubtful cases with each other."""
        ranking = self.ranking
        best_decoys = ranking.residuals.max(axis=1) / ranking.std
        doubtful = np.flatnonzero(ranking.z_scores < np.maximum(MIN_CASE_GAIN, best_decoys))
        if not len(doubtful):
            return Rematch({}, {}, [], False)
        contours = self._contours.select_labels(doubtful)
        scores = np.array([score_contours(self.samples[index], contours) for index in doubtful.tolist()])
        z_scores = (
            scores - ranking.image_medians[doubtful, None] - ranking.label_medians[doubtful]
        ) / ranking.std
        rows, columns, own = np.arange(len(doubtful)), z_scores.argmax(axis=1), z_scores.diagonal()
        best = z_scores[rows, columns]
        is_mutual = (z_scores.argmax(axis=0)[columns] == rows) & (columns != rows)
        margins = _compute_margins(best, best - np.maximum(own, own[columns]), scores.size)
        matches = np.array([doubtful, doubtful[columns]]).T
        # A similar case may have a similar label, so a match must also stand out from the second best.
        is_unique = best - np.sort(z_scores, axis=1)[:, -2:][:, 0] > MIN_LIKELY_GAIN
        is_confident = (margins > 0) & is_mutual & is_unique
        return Rematch(
            dict(matches[is_confident].tolist()),
            dict(matches[is_mutual].tolist()),
            doubtful.tolist(),
            bool(margins[is_confident].sum() > MIN_TOTAL_MARGIN),
        )

    def is_better_pairing(self, label_by_image: dict[int, int]) -> bool:
        """Return whether a pairing that was not fitted case by case aligns clearly better than the own."""
        images, labels = list(label_by_image), list(label_by_image.values())
        if len(images) < MIN_CASES:
            return False
        ranking = Ranking([self.samples[index] for index in images], self._contours.select_labels(labels))
        gains = (ranking.scores - self.ranking.scores[images]) / ranking.std
        return _is_better_overall(ranking.z_scores, gains, self._groups[images])


def score_orientations(samples: Sequence[EdgeSample], orientations: Sequence[Orientation]) -> Array:
    """Return the score of each label on its own image, shaped (sample, orientation)."""
    contours = stack_contours(samples)
    variants = [contours.reorient(orientation, samples[0].shape) for orientation in orientations]
    positions, normals = (np.stack(arrays, axis=2) for arrays in zip(*variants, strict=True))
    return np.array(
        [
            score_contours(sample, Contours(positions[:, index], normals[:, index]))
            for index, sample in enumerate(samples)
        ]
    )


def _is_better_overall(z_scores: Array, gains: Array, groups: Array) -> bool:
    """Return whether a change beats the decoys and the given labels, and harms at most a stray case."""
    return (
        _is_significant(z_scores, groups)
        and _is_significant(gains, groups)
        and bool(np.quantile(gains, 0.02) > -MIN_CASE_GAIN)
    )


def _average_by_group(values: Array, groups: Array) -> Array:
    counts = np.bincount(groups)
    return np.asarray(np.bincount(groups, values)[counts > 0] / counts[counts > 0])


def _is_significant(gains: Array, groups: Array) -> bool:
    """Return whether differences of z-scores, which have a variance of 2 by chance, are positive overall."""
    means = np.clip(_average_by_group(gains, groups), -MAX_CASE_GAIN, MAX_CASE_GAIN)
    return bool(means.sum() > MIN_OVERALL_Z_SCORE * math.sqrt(2 * len(means)))


def _compute_margins(z_scores: Array, gains: Array, candidate_count: int) -> Array:
    """Return by how much each case's candidate exceeds chance and the case's own label; negative if not."""
    expected_maximum = math.sqrt(2 * math.log(candidate_count))
    return np.asarray(np.minimum(z_scores - expected_maximum - MIN_CASE_EXCESS, gains - MIN_CASE_GAIN))
