"""Sample a splice step: a perturbed alignment, and the spline whose positive part is the mix mask."""

from copy import replace

import numpy as np

from augctl.analysis.case_stats import Extent
from augctl.analysis.point_samples import select_mask_points
from augctl.core.random import RandomStream
from augctl.mixing import label_extents, seam_checks, translation_search
from augctl.mixing.context import MixContext, RejectedMixError
from augctl.mixing.landmarks import get_landmarks
from augctl.ops import params
from augctl.ops.mix.seam import compute_physical_size, sample_lattice
from augctl.ops.mix.splice import Splice, find_step_seam
from augctl.ops.mix.transforms import to_rows
from augctl.resampling.geometry import apply_affine
from augctl.resampling.spline import SplineField

MAX_NODES_PER_AXIS = 3  # The spline's node count along the longest side of the field of view.
# The range of the fraction of the host's tissue that the mix mask may cover. It is a judgement that rejects
# near-copies of either case.
MASK_FRACTION_RANGE = (0.15, 0.85)
# Of this many splines, the one that best avoids the differences between the body outlines is used. Comparing
# them costs less than one more attempt.
CANDIDATE_COUNT = 16
SEAM_FRACTION = 0.15  # about the fraction of a body that is within the feathered edge


def sample_splice(rng: RandomStream, context: MixContext) -> tuple[Splice, float | None]:
    """Sample normally distributed nodes. Unless the mix is exact, check the seam and return its score."""
    grid, options = context.host.grid, context.options
    min_fraction, max_fraction = MASK_FRACTION_RANGE
    size = compute_physical_size(grid)
    node_counts = 1 + np.ceil((MAX_NODES_PER_AXIS - 1) * size / (size.max() or 1)).astype(int)
    if not options.exact:
        context = replace(context, transform=translation_search.perturb_transform(rng, context))

    host_points = get_landmarks(context.host_case, context.host, options).alignment_samples.points.T
    donor_points = apply_affine(context.transform, host_points).T
    in_donor = ((donor_points > -0.5) & (donor_points < np.array(context.donor.grid.shape) - 0.5)).all(axis=1)
    if in_donor.mean() < min_fraction:
        raise RejectedMixError("too little overlap of the fields of view")
    lattice = sample_lattice(context.transform, context.host_case, context.donor_case, options)
    bodies = [
        seam_checks.segment_body(lattice.host, context.host.body.tissue),
        seam_checks.segment_body(lattice.donor, context.donor.body.tissue),
    ]
    gap_points = (
        select_mask_points((bodies[0] != bodies[1]) & lattice.donor.in_bounds, len(in_donor)) * lattice.step
    )

    shape = CANDIDATE_COUNT if len(gap_points) and not options.exact else 1, *node_counts
    candidates = np.array([rng.sample_normal() for _ in range(np.prod(shape))]).reshape(shape)
    field = SplineField(candidates, grid.shape)
    # Offset each spline so that it is positive on half of the host's body, but on no more than
    # `max_fraction` of the part that the donor covers.
    heights = field.evaluate_at(host_points[:, in_donor].astype(float))
    offsets = np.quantile(heights, 1 - min(max_fraction, 0.5 / in_donor.mean()), axis=1, keepdims=True)
    edge_heights = np.quantile(np.abs(heights - offsets), SEAM_FRACTION, axis=1, keepdims=True)
    best = (np.abs(field.evaluate_at(gap_points.T) - offsets) < edge_heights).sum(axis=1).argmin()

    avoids_lesions = not options.exact and bool(options.lesion_class_ids or not options.organ_class_ids)
    step = Splice(
        (candidates[best] - offsets[best]).round(params.DECIMAL_DIGITS).tolist(),
        whole_lesions=avoids_lesions,
        prioritize_lesions=avoids_lesions,
        donor=context.donor_id,
        transform=None if options.exact else to_rows(context.transform),
    )
    seam = find_step_seam(step, context.host_case, context.donor_case, options, lattice)
    mask_fraction = (seam.depths[lattice.host.allowed] > 0).mean() if lattice.host.allowed.any() else 0
    if not min_fraction <= mask_fraction <= max_fraction:
        raise RejectedMixError("a near-copy of one case")
    if options.exact:
        return step, None
    if step.whole_lesions:
        seam_checks.check_whole_lesions(seam, context)
    return step, seam_checks.score_seam(seam, lattice, bodies, context)


def compute_splice_extents(step: Splice, context: MixContext) -> tuple[Extent, ...]:
    """Return the label extent of each case, with only the points on that case's side of the seam."""
    seam = find_step_seam(step, context.host_case, context.donor_case, context.options)
    host_extents = label_extents.get_host_extent(context, None)
    donor_extents = label_extents.map_donor_extent(context.donor.label_extent, context)
    extents: list[Extent] = []
    for sign, case_extents in ((-1, host_extents), (1, donor_extents)):
        for extent in case_extents:
            points = label_extents.to_columns(extent.points).T
            is_on_own_side = sign * seam.get_nearest_depths(points) > 0
            extents += label_extents.make_extent(points[is_on_own_side], extent.box)
    return tuple(extents)
