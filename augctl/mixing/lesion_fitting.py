"""Fit one lesion of a donor into a host, and check the rendered result against the real lesions."""

import math
from copy import replace
from typing import NamedTuple

import numpy as np

from augctl.core.grid import Array, compute_side_length
from augctl.core.random import RandomStream
from augctl.mixing.context import MixContext, RejectedMixError
from augctl.mixing.intensity_matching import IntensityMatcher, match_perilesional_levels, to_intensity_maps
from augctl.mixing.lesion_features import LesionView, choose_strides, measure_contact, measure_features
from augctl.mixing.lesion_reference import LesionReference
from augctl.mixing.lesions import CaseLesions, Lesion, compute_body_position
from augctl.mixing.placement_search import PlacementSearch
from augctl.mixing.tissue_rules import Substrate, TissueModel, to_intervals
from augctl.ops.mix.carvemix_step import PlacedComponent, Replacement
from augctl.ops.mix.erasure import find_in_range
from augctl.ops.mix.fitted import FittedComponent
from augctl.ops.mix.transforms import to_rows

# All of these values are judgements.
# An added lesion's volume is multiplied by a log-uniform factor in this range, and its lengths by the next
# value for each failed attempt with its donor, but not to below the depth that follows.
VOLUME_FACTOR_RANGE = (0.5, 1.4)
RETRY_SCALE_FACTOR = 0.9
MIN_DEPTH_VOXELS = 1.5
# The range of the weight of the host's lesion in the geometric mean that is the volume of its replacement.
HOST_SIZE_WEIGHT_RANGE = (0.35, 0.9)
MAX_SCALE = 2  # A replacement's lengths change by at most this factor, as its texture scales too.
MIN_REPLACEMENT_SCALE = 0.6  # Its lengths are at least this fraction of those of the host's lesion.
MIN_MARGIN_VOXELS = 3  # The width of the margin at a lambda of 0.
# The fraction of a lesion that may lie on tissue that real lesions do not replace, and the weight in it of
# the voxels that are trimmed off instead. No real lesion has such a measure, as what it replaced is gone.
MAX_UNSUITABLE_FRACTION, TRIMMED_WEIGHT = 0.15, 0.5
TRIMMED_INSTANCE_WEIGHT = 2  # An instance would not keep the outline of its kind.
# The fraction of the two lesions' union where the fill of the replaced one may show, weighted by its errors.
MAX_EXPOSED_FILL_FRACTION = 0.25
# These features compare intensities across the two cases, which is futile unless those are matched.
MATCHED_FEATURES = ("contrast", "edge", "seam", "colour", "relative colour", "clipping")


class FittedLesion(NamedTuple):
    piece: PlacedComponent
    outlier_score: float
    volume: float


class LesionFitter:
    """Fits lesions of one donor into one host, each avoiding those that were fitted before it."""

    def __init__(
        self, context: MixContext, reference: LesionReference, host: CaseLesions, replaced: list[Lesion]
    ) -> None:
        self._context, self._reference, self._scale = context, reference, host.scale
        self._matcher = IntensityMatcher(context)
        self._search = PlacementSearch(context, self._matcher)
        self.tissue = TissueModel(context, reference, host.scale, replaced)

    def fit_lesion(
        self, rng: RandomStream, lesion: Lesion, replaced: Lesion | None, margin_fraction: float
    ) -> FittedLesion:
        """Fit `lesion` over `replaced`, or else add it. Raise `RejectedMixError` if it is implausible."""
        context, replacement = self._context, None
        if replaced:
            substrate = self.tissue.find_substrate(replaced)
            replacement = Replacement(
                replaced.location, replaced.rim_mm, substrate.class_ids, to_intervals(substrate.limits)
            )
            if halo := replaced.halo:
                replacement = replace(
                    replacement, halo_mm=halo.distance, halo_values=to_intervals(halo.limits)
                )
            to_host = self._search.find_replacement(
                rng, lesion, replaced, self._sample_volume(rng, lesion, replaced), substrate
            )
        else:
            substrate = self.tissue.find_substrate(lesion, self._matcher.to_host_intensities)
            to_host = self._search.find_addition(rng, lesion, self._sample_scale(rng, lesion), substrate)
        gains, offsets = match_perilesional_levels(
            context, self._matcher, self._scale, lesion, replaced, to_host
        )
        voxel = context.donor.grid.median_spacing
        min_margin = MIN_MARGIN_VOXELS * voxel
        piece = PlacedComponent(
            transform=to_rows(np.linalg.inv(to_host).round(5)),
            intensity=to_intensity_maps(gains, offsets),
            lesion=lesion.location,
            margin_mm=round(
                min_margin + margin_fraction * (lesion.location.context_mm - voxel - min_margin), 4
            ),
            rim_mm=lesion.rim_mm,
            classes=substrate.class_ids,
            replaces=replacement,
        )
        scores, volume = self._score_piece(piece, lesion, replaced, to_host, substrate)
        score, name = max((score, name) for name, score in scores.items())
        if score > context.leniency:
            raise RejectedMixError(name)
        self._search.accept_lesion(lesion, to_host, volume)
        return FittedLesion(piece, score, volume)

    def _sample_scale(self, rng: RandomStream, lesion: Lesion) -> float:
        grid = self._context.donor.grid
        log_factor = rng.sample_uniform(*map(math.log, VOLUME_FACTOR_RANGE))
        scale = (
            math.exp(log_factor / max(1, len(grid.fine_axes))) * RETRY_SCALE_FACTOR**self._context.retry_count
        )
        return max(scale, min(1, MIN_DEPTH_VOXELS * grid.median_spacing / lesion.depth))

    def _sample_volume(self, rng: RandomStream, lesion: Lesion, replaced: Lesion) -> float:
        """Return a volume between the two lesions'. A failed attempt moves it towards the host's."""
        context, shape = self._context, self._context.host.grid.shape
        donor_side, host_side = (compute_side_length(entry.volume, shape) for entry in (lesion, replaced))
        donor_weight = (1 - rng.sample_uniform(*HOST_SIZE_WEIGHT_RANGE)) / (1 + context.retry_count)
        side = max(host_side * (donor_side / host_side) ** donor_weight, MIN_REPLACEMENT_SCALE * host_side)
        max_scale = MAX_SCALE**context.leniency**2
        side = min(max(side, donor_side / max_scale), donor_side * max_scale)
        if side < MIN_REPLACEMENT_SCALE * host_side / context.leniency**2:
            raise RejectedMixError("size")
        return float(lesion.volume * (side / donor_side) ** sum(length > 1 for length in shape))

    def _score_piece(
        self,
        piece: PlacedComponent,
        lesion: Lesion,
        replaced: Lesion | None,
        to_host: Array,
        substrate: Substrate,
    ) -> tuple[dict[str, float], float]:
        """Render `piece` on a lattice, and return its outlier score by feature, and its volume."""
        context, options, grid = self._context, self._context.options, self._context.host.grid
        component = FittedComponent(piece, self.tissue.rules, context.host_case, context.donor_case, options)
        box = component.find_box(lesion.zones.outer)
        strides = choose_strides(box, grid)
        blend = component.compute_blend(box, strides)
        host, mask = blend.host, blend.lesion_mask
        is_suitable = mask & (find_in_range(host.image, to_intervals(substrate.limits), mask) | host.is_freed)
        if not (suitable_count := np.count_nonzero(is_suitable)):
            return {"covered tissue": math.inf}, 0
        point_count, pasted_count = np.count_nonzero(blend.distance < 0), np.count_nonzero(mask)
        trimmed_weight = TRIMMED_INSTANCE_WEIGHT if options.instances else TRIMMED_WEIGHT
        unsuitable_count = pasted_count - suitable_count + trimmed_weight * (point_count - pasted_count)
        scores = {"covered tissue": float(unsuitable_count / point_count / MAX_UNSUITABLE_FRACTION)}
        if scores["covered tissue"] > context.leniency:  # The piece is rejected whatever its features.
            return scores, 0
        image = host.image + blend.weights * (blend.donor_image - host.image)
        view = LesionView(image, host.classes, host.in_tissue, mask, blend.distance, grid, strides)
        features = measure_features(view, lesion.zones, self._scale, options)
        if not (context.harmonize and self._matcher.has_offset.all()):
            features = {name: values for name, values in features.items() if name not in MATCHED_FEATURES}
        if not self._reference.is_scattered:  # Cells touch, and plaques are confluent.
            features["lesion contact"] = measure_contact(view, options)
        if options.confine_to_tissue and not (
            replaced or options.organ_class_ids or options.placement_region
        ):
            # The alignment accounts for the fields of view, so the position is measured in the donor.
            centre = context.transform @ to_host @ (*lesion.centre, 1)
            features["position"] = compute_body_position(centre[:3], context.donor)
        scores |= self._reference.score_features(
            features, [entry.features for entry in (lesion, replaced) if entry]
        )
        if replaced:
            fill_errors = component.read_erasure_field(
                box, strides, lambda erasure: erasure.fill_errors, np.float32
            )
            exposure = ((1 - blend.weights) * fill_errors).sum() / np.count_nonzero(mask | host.is_freed)
            scores["exposed fill"] = float(exposure / MAX_EXPOSED_FILL_FRACTION)
        return scores, view.volume
