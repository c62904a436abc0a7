"""Sample a CarveMix step: lambda and, for a fitted mix, which lesions are pasted and which they replace."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from augctl.analysis.case_stats import Extent
from augctl.core.grid import expand_box, to_triple
from augctl.core.options import MixOptions
from augctl.core.random import RandomStream
from augctl.mixing import label_extents
from augctl.mixing.context import MixContext, RejectedMixError
from augctl.mixing.lesion_fitting import FittedLesion, LesionFitter
from augctl.mixing.lesions import MAX_LESIONS, MAX_SPECK_FRACTION, Lesion, get_case_lesions
from augctl.mixing.translation_search import is_same_body_part
from augctl.ops import params
from augctl.ops.mix.carvemix_step import CarveMix
from augctl.ops.mix.transforms import from_rows, map_box_to_host, merge_boxes
from augctl.resampling.geometry import apply_affine

# A host with scattered lesions gains a fraction in this range of the median case's count, and at most its
# upper limit of the volume. The range is a judgement that keeps samples near the real cases' load.
SCATTERED_FRACTION_RANGE = (0.3, 0.6)
MAX_EXCESS_REJECTIONS = 5  # A host is full once rejections outnumber the fitted lesions by more than this.
NO_LESION_TO_REPLACE = "no lesion of the donor's class to replace"


def sample_carvemix(rng: RandomStream, context: MixContext) -> tuple[CarveMix, float | None]:
    return _sample_exact_step(rng, context) if context.options.exact else _sample_fitted_step(rng, context)


def compute_carvemix_extents(step: CarveMix, context: MixContext) -> tuple[Extent, ...]:
    return _compute_fitted_extents(step, context) if step.pieces else _compute_exact_extents(step, context)


def _sample_exact_step(rng: RandomStream, context: MixContext) -> tuple[CarveMix, None]:
    """Sample lambda from U(-d/2, 0) or U(0, d) with equal probability, where d is the lesion's depth."""
    lesion = context.donor.lesion
    assert lesion
    lambda_range = [-lesion.depth / 2, 0.0] if rng.random() < 0.5 else [0.0, lesion.depth]
    return CarveMix(params.sample_uniform(rng, lambda_range), donor=context.donor_id), None


def _sample_fitted_step(rng: RandomStream, context: MixContext) -> tuple[CarveMix, float]:
    """Fit as many lesions as keep the sample's lesion count like a real case's."""
    options, reference = context.options, context.reference
    host = get_case_lesions(context.host_case, context.host, options)
    lesions = get_case_lesions(context.donor_case, context.donor, options).lesions
    if not (lesions and reference):
        raise RejectedMixError("no healthy tissue around the donor's lesion")
    is_replacing = context.lesion_mode == "replace"
    if not host.count:
        _check_body_part(context)

    if not reference.is_scattered:
        lesions = [lesion for lesion in lesions if lesion.volume >= MAX_SPECK_FRACTION * lesions[0].volume]
    count, max_volume = 1 if is_replacing else len(lesions), math.inf
    if reference.is_scattered and host.count:
        count = min(
            math.ceil(rng.sample_uniform(*SCATTERED_FRACTION_RANGE) * reference.median_count), MAX_LESIONS
        )
        max_volume = SCATTERED_FRACTION_RANGE[1] * reference.median_volume
    lesions = _shuffle_lesions(rng, lesions, reference.is_scattered)
    replaced: list[Lesion] = []
    if is_replacing:
        lesions, replaced = _select_same_class(
            lesions, _shuffle_lesions(rng, host.lesions, reference.is_scattered), options
        )
        del replaced[count:]
    fitter, margin_fraction = LesionFitter(context, reference, host, replaced), rng.random()
    if reference.is_colour and not (is_replacing or reference.is_scattered):
        margin_fraction = 1  # It brings the lesion's shadow and the folds around it.
    fits: dict[Lesion, FittedLesion] = {}
    rejections: list[RejectedMixError] = []
    count = len(replaced) or count
    # Where several lesions are fitted, one that is rejected gets more attempts after the others.
    for lesion in (lesions * min(count, 3))[: 2 * count]:
        if len(rejections) > MAX_EXCESS_REJECTIONS + len(fits):
            break
        exceeds_load = fits and sum(fit.volume for fit in fits.values()) + lesion.volume > max_volume
        if len(fits) == count or lesion in fits or exceeds_load:
            continue
        try:
            fits[lesion] = fitter.fit_lesion(
                rng, lesion, replaced[len(fits)] if replaced else None, margin_fraction
            )
        except RejectedMixError as rejection:
            rejections.append(rejection)
    # Unless lesions are scattered, a sample would lack most of its load if only a minor one fitted.
    if not (fits if reference.is_scattered else lesions[0] in fits):
        raise rejections[0]
    lambda_mm = round(margin_fraction * max(lesion.depth for lesion in lesions), params.DECIMAL_DIGITS)
    step = CarveMix(
        lambda_mm, [fit.piece for fit in fits.values()], fitter.tissue.rules, donor=context.donor_id
    )
    return step, round(max(fit.outlier_score for fit in fits.values()), 3)


def _check_body_part(context: MixContext) -> None:
    """Reject a healthy CT that shows another part of the body than the donor, as muscle looks like liver."""
    options, is_ct = context.options, any(tissue.is_hounsfield for tissue in context.host.body.tissue)
    if is_ct and not (options.organ_class_ids or options.placement_region or is_same_body_part(context)):
        raise RejectedMixError("another part of the body")


def _select_same_class(
    lesions: list[Lesion], host_lesions: list[Lesion], options: MixOptions
) -> tuple[list[Lesion], list[Lesion]]:
    """Return the lesions of both cases that have the first of the host's classes which the donor has too."""
    if options.instances and host_lesions:
        return lesions, host_lesions
    for host_lesion in host_lesions:
        for class_id, _ in Counter(host_lesion.interior.classes.tolist()).most_common():
            if selected := [lesion for lesion in lesions if class_id in lesion.interior.classes]:
                return selected, [lesion for lesion in host_lesions if class_id in lesion.interior.classes]
    raise RejectedMixError(NO_LESION_TO_REPLACE)


def _shuffle_lesions(rng: RandomStream, lesions: Sequence[Lesion], is_uniform: bool) -> list[Lesion]:
    """Return `lesions` in a random order that, unless `is_uniform`, is weighted by their volumes."""
    return sorted(
        lesions, key=lambda lesion: -math.log(1 - rng.random()) / (1 if is_uniform else lesion.volume)
    )


def _compute_exact_extents(step: CarveMix, context: MixContext) -> tuple[Extent, ...]:
    lesion, grid = context.donor.lesion, context.donor.grid
    assert lesion
    margins = [int(max(0, step.lambda_mm) / spacing) for spacing in grid.spacing]
    mask_box = expand_box(lesion.box, margins, grid.shape)
    points = np.array(lesion.points)[np.array(lesion.distances) <= step.lambda_mm]
    extent = Extent(mask_box, tuple(map(to_triple, points.tolist())))
    donor_extents = label_extents.map_donor_extent(extent, context)
    return label_extents.get_host_extent(context, donor_extents[0].box) + donor_extents


def _compute_fitted_extents(step: CarveMix, context: MixContext) -> tuple[Extent, ...]:
    """Return the host's extent, and one for all components, whose point counts follow their volumes."""
    lesions = {
        lesion.location: lesion
        for lesion in get_case_lesions(context.donor_case, context.donor, context.options).lesions
    }
    pasted = [(lesions[piece.lesion], from_rows(piece.transform)) for piece in step.pieces if piece.lesion]
    max_volume = max(lesion.volume for lesion, _ in pasted)
    boxes, points = [], []
    for lesion, transform in pasted:
        boxes.append(map_box_to_host(lesion.location.box, transform, context.host.grid))
        interior_points = lesion.interior.points[
            : math.ceil(len(lesion.interior.points) * lesion.volume / max_volume)
        ]
        points.append(apply_affine(np.linalg.inv(transform), interior_points.T).T)
    replacement = step.pieces[0].replaces
    host_extents = label_extents.get_host_extent(context, replacement.lesion.box if replacement else None)
    return host_extents + label_extents.make_extent(np.vstack(points), merge_boxes(boxes))
