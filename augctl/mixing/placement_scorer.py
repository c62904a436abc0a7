"""Score candidate placements of a lesion by comparing the host with the donor at the lesion's points."""

import numpy as np

from augctl.analysis.point_samples import sample_case_points
from augctl.core.grid import Array
from augctl.mixing.context import MixContext
from augctl.mixing.intensity_matching import IntensityMatcher
from augctl.mixing.lesions import Lesion
from augctl.mixing.tissue_rules import Substrate

# These values are judgements.
# The weights in the cost of the fraction of the lesion on unsuitable tissue, and of the mean dissimilarity,
# from 0 to 1, of the perilesional and the distant points.
UNSUITABLE_WEIGHT, PERILESIONAL_WEIGHT, DISTANT_WEIGHT = 3, 2 / 3, 1 / 3
MISSING_POINT_DISSIMILARITY = 0.4  # That of a point where one of the cases has no healthy tissue.
MATCHED_SHIFT_FRACTION = 0.7  # The part of a local intensity shift that is free, as it is matched later.


class PlacementScorer:
    """Scores placements of one lesion. `balls` has rows of (z, y, x, radius) in mm that it must avoid."""

    def __init__(
        self,
        context: MixContext,
        matcher: IntensityMatcher,
        lesion: Lesion,
        anchor: Array,
        substrate: Substrate,
        balls: Array,
        is_replacing: bool,
    ) -> None:
        self._context, self._matcher, self._substrate = context, matcher, substrate
        self._balls, self._is_replacing = balls, is_replacing
        near, far = lesion.perilesional, lesion.distant
        self._offsets = (np.concatenate([lesion.interior.points, near.points, far.points]) - anchor).T.copy()
        self._interior_count, self._near_count = len(lesion.interior.points), len(near.points)
        self._donor_values = matcher.to_host_intensities(np.concatenate([near.values, far.values])).T.copy()
        self._shift_fractions = MATCHED_SHIFT_FRACTION * (matcher.has_gain & matcher.is_local)
        self._donor_classes = np.concatenate([near.classes, far.classes])
        self._is_donor_healthy = np.concatenate([near.in_bounds, far.in_bounds]) & ~context.options.is_lesion(
            self._donor_classes
        )
        self._weights = np.full(len(self._donor_classes), DISTANT_WEIGHT / len(far.points), np.float32)
        self._weights[: self._near_count] = PERILESIONAL_WEIGHT / self._near_count

    def compute_costs(self, positions: Array, poses: Array) -> Array:
        """Return the cost of mapping the anchor to each of `positions`, (n, 3), with `poses`, (n, 3, 3)."""
        from augctl.resampling import comparison_kernels

        options, host, interior_count = self._context.options, self._context.host_case, self._interior_count
        # Each coordinate is contiguous in memory, as NumPy is slow along a last axis of length 3.
        coordinates = np.add(poses.transpose(1, 0, 2) @ self._offsets, positions.T[..., None], order="C")
        samples = sample_case_points(host.load_case(), host.stats, options, coordinates.transpose(1, 2, 0))
        is_lesion = options.is_lesion(samples.classes) & samples.in_bounds
        inner, outer = np.s_[:, :interior_count], np.s_[:, interior_count:]

        is_compared = (samples.in_bounds ^ is_lesion)[outer] & self._is_donor_healthy
        differences = np.empty((len(self._donor_values), *is_compared.shape), np.float32)
        comparison_kernels.subtract_with_shift(
            samples.values.transpose(2, 0, 1),
            self._donor_values,
            is_compared,
            self._near_count,
            self._shift_fractions,
            differences,
        )
        dissimilarities = self._matcher.compute_dissimilarity(differences.transpose(1, 2, 0))
        dissimilarities += samples.classes[outer] != self._donor_classes
        costs = np.where(is_compared, dissimilarities, MISSING_POINT_DISSIMILARITY) @ self._weights

        is_suitable = self._substrate.contains(samples)[inner].copy()
        if self._is_replacing:  # Covering the host's lesion is rewarded.
            is_suitable |= is_lesion[inner]
            costs -= is_lesion[inner].mean(axis=1)
        else:
            costs += is_lesion[:, : interior_count + self._near_count].mean(axis=1)
        spacing = np.array(self._context.host.grid.spacing, float)
        comparison_kernels.clear_points_in_balls(coordinates, spacing, self._balls, is_suitable)
        return np.asarray(costs + UNSUITABLE_WEIGHT * (1 - is_suitable.mean(axis=1)))
