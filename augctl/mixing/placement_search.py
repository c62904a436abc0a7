"""Search a host for the position and pose at which a lesion's surroundings best match the donor's.

The first pass scores random candidates, and each later one scores random changes to the best so far. Scores
compare a few hundred points, and only rank the candidates: the plausibility check decides whether the best
one is acceptable.
"""

import math
from functools import cached_property

import numpy as np

from augctl.core.grid import Array, compute_side_length, find_nonsingleton_axes
from augctl.core.label_maps import make_class_mask
from augctl.core.random import RandomStream
from augctl.mixing.alignment import MAX_ROTATION, make_pose_matrices
from augctl.mixing.context import MixContext, RejectedMixError
from augctl.mixing.intensity_matching import IntensityMatcher
from augctl.mixing.landmarks import get_landmarks
from augctl.mixing.lesions import Lesion
from augctl.mixing.placement_scorer import PlacementScorer
from augctl.mixing.tissue_rules import Substrate

CANDIDATE_COUNT = 20  # The number of positions that each pass scores.
# The remaining values are judgements. An added lesion's candidates are Gaussian-distributed about its aligned
# position, with a standard deviation of this fraction of the size of the organ or body.
SEARCH_RADIUS_FRACTION = 0.08
# Overlap tests approximate a placed lesion by a ball whose radius is this multiple of its depth.
BALL_RADIUS_PER_DEPTH = 1.5
MAX_STRETCH = 1.3  # The limit on stretching a lesion along one axis towards the shape of the host's.
DISPLACEMENT_WEIGHT = 0.01  # The cost of the squared distance from that position, in standard deviations.

type Orientation = tuple[float, bool]  # as in `make_pose_matrices`


class PlacementSearch:
    """Finds transforms from a donor's voxels to a host's. Each lesion avoids those that were accepted."""

    def __init__(self, context: MixContext, matcher: IntensityMatcher) -> None:
        self._context, self._matcher, grid = context, matcher, context.host.grid
        self._donor_to_host = np.linalg.inv(context.transform)
        self._axes = find_nonsingleton_axes(grid.shape)
        # The spacing is 0 along an axis of length 1, so that the axis adds nothing to distances.
        self._spacing = np.array(grid.spacing) * np.greater(grid.shape, 1)
        # Each row approximates an accepted lesion by a ball: its centre (z, y, x) and its radius, in mm.
        self._balls = np.empty((0, 4))

    @cached_property
    def _search_radius(self) -> float:
        """The standard deviation of an added lesion's candidate positions, in mm."""
        context = self._context
        _, position_std = context.host.compute_moments(context.options)
        # A uniform distribution is sqrt(12) standard deviations wide.
        size = math.sqrt(12) * float(np.median((position_std * self._spacing)[self._axes]))
        return max(SEARCH_RADIUS_FRACTION * size, context.host.grid.median_spacing) * (
            1 + context.retry_count
        )

    def accept_lesion(self, lesion: Lesion, to_host: Array, volume: float) -> None:
        centre = to_host[:3, :3] @ lesion.centre + to_host[:3, 3]
        depth = lesion.depth * compute_side_length(volume / lesion.volume, self._context.host.grid.shape)
        self._balls = np.vstack(
            [self._balls, [*(centre * self._context.host.grid.spacing), BALL_RADIUS_PER_DEPTH * depth]]
        )

    def find_addition(self, rng: RandomStream, lesion: Lesion, scale: float, substrate: Substrate) -> Array:
        """Place `lesion`, with its lengths multiplied by `scale`, near its aligned position."""
        context = self._context
        landmarks = get_landmarks(context.host_case, context.host, context.options)
        # Each coordinate is contiguous in memory, as NumPy is slow along a last axis of length 3.
        sites, is_candidate = (
            landmarks.candidate_sites.points.T,
            substrate.contains(landmarks.candidate_sites),
        )
        # The sites are in the organ, so a lesion that bulges is anchored on its side that faces the organ.
        anchor, in_organ = (
            lesion.centre,
            make_class_mask(lesion.perilesional.classes, context.options.organ_class_ids),
        )
        if context.options.background in substrate.class_ids and in_organ.any():
            anchor = lesion.perilesional.points[in_organ].mean(axis=0)
        anchor = np.rint(anchor)
        aligned_position = np.rint(self._donor_to_host[:3, :3] @ anchor + self._donor_to_host[:3, 3])
        if not context.can_mirror:  # The class may name a side, so the lesion stays on its side.
            axis = context.host.grid.anatomical_axes[0]
            midline = context.host.compute_moments(context.options)[0][axis]
            is_candidate &= (sites[axis] - midline) * (aligned_position[axis] - midline) >= 0
        if not len(indices := is_candidate.nonzero()[0]):
            raise RejectedMixError("no tissue like that around the real lesions")
        offsets = sites - aligned_position[:, None]
        squared_distances = ((self._spacing / self._search_radius) ** 2 @ (offsets * offsets)).take(indices)
        nearest_index = squared_distances.argmin()
        cumulative_weights = np.exp((squared_distances[nearest_index] - squared_distances) / 2).cumsum()
        thresholds = cumulative_weights[-1] * np.array([rng.random() for _ in range(CANDIDATE_COUNT - 1)])
        chosen = np.concatenate([[nearest_index], cumulative_weights.searchsorted(thresholds)])
        candidates = sites.take(indices.take(chosen), axis=1).T
        orientations = self._sample_orientations(rng, MAX_ROTATION)
        poses = self._make_poses(scale, orientations)
        scorer = PlacementScorer(
            context, self._matcher, lesion, anchor, substrate, self._balls, is_replacing=False
        )
        costs = scorer.compute_costs(candidates, poses)
        costs += DISPLACEMENT_WEIGHT * np.minimum(squared_distances.take(chosen), 3**2)
        pose = poses[costs.argmin()]
        candidates = candidates[costs.argmin()] + self._sample_offsets(rng, lesion.zones.perilesional / 2)
        return _make_transform(
            pose, anchor, candidates[scorer.compute_costs(candidates, pose[None]).argmin()]
        )

    def find_replacement(
        self, rng: RandomStream, lesion: Lesion, replaced: Lesion, volume: float, substrate: Substrate
    ) -> Array:
        """Place `lesion`, scaled to `volume` and stretched towards the shape of `replaced`, over that."""
        context, grid, anchor = self._context, self._context.host.grid, np.rint(lesion.centre)

        def make_poses(orientations: list[Orientation]) -> Array:
            poses = self._make_poses(1, orientations)
            variances = np.einsum("nij,jk,nik->ni", poses, lesion.covariance, poses)
            log_ratios = np.log(replaced.covariance.diagonal() / variances)[:, self._axes] / 2
            stretches = np.exp(log_ratios - log_ratios.mean(axis=1, keepdims=True)).clip(
                1 / MAX_STRETCH, MAX_STRETCH
            )
            volumes = lesion.volume * stretches.prod(axis=1, keepdims=True)
            poses[:, self._axes] *= (stretches * (volume / volumes) ** (1 / len(self._axes)))[..., None]
            return poses

        # A 2D image may be a view from one side, in which shadows have a direction.
        max_angle = math.pi if len(self._axes) == 3 or context.options.organ_class_ids else MAX_ROTATION
        # The smaller of the two lesions may lie anywhere within the larger.
        scale = compute_side_length(volume / replaced.volume, grid.shape)
        radius = max(replaced.depth * (0.2 + abs(scale - 1)), 2 * grid.median_spacing)
        scorer = PlacementScorer(
            context, self._matcher, lesion, anchor, substrate, self._balls, is_replacing=True
        )
        orientations, position = self._sample_orientations(rng, max_angle), np.rint(replaced.centre)
        for fraction in (0, 1, 0.4):
            candidates, poses = (
                position + self._sample_offsets(rng, fraction * radius),
                make_poses(orientations),
            )
            best_index = int(scorer.compute_costs(candidates, poses).argmin())
            position, (angle, is_mirrored) = candidates[best_index], orientations[best_index]
            changes = [0, *(rng.sample_uniform(-0.1, 0.1) * max_angle for _ in range(CANDIDATE_COUNT - 1))]
            orientations = [(angle + change, is_mirrored) for change in changes]
        return _make_transform(poses[best_index], anchor, position)

    def _sample_orientations(self, rng: RandomStream, max_angle: float) -> list[Orientation]:
        """Sample in-plane orientations. Without an organ to fit, the search would never choose to mirror."""
        context = self._context
        is_mirrored = [
            context.can_mirror and rng.random() < 0.5
            for _ in range(CANDIDATE_COUNT if context.options.organ_class_ids else 1)
        ]
        return [
            (rng.sample_uniform(-max_angle, max_angle), is_mirrored[index % len(is_mirrored)])
            for index in range(CANDIDATE_COUNT)
        ]

    def _make_poses(self, scale: float, orientations: list[Orientation]) -> Array:
        return np.asarray(
            self._donor_to_host[:3, :3] @ make_pose_matrices(self._context.donor.grid, scale, orientations)
        )

    def _sample_offsets(self, rng: RandomStream, radius: float) -> Array:
        """Return offsets in voxels of up to `radius` mm along each axis. The first is 0."""
        offsets = np.array([0.5] * 3 + [rng.random() for _ in range(3 * CANDIDATE_COUNT - 3)]).reshape(-1, 3)
        return np.asarray(
            np.rint((2 * offsets - 1) * radius / self._context.host.grid.spacing) * (self._spacing > 0)
        )


def _make_transform(pose: Array, anchor: Array, position: Array) -> Array:
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = pose, position - pose @ anchor
    return transform
