"""Check that the seam of a splice has the same anatomy on both sides, and cuts no lesion.

The cases are their own reference. A mismatch ratio divides the difference between host and donor within the
feathered edge by that between each case and itself, shifted by half the edge's width. So a ratio of 1 is as
bad as that misalignment, and a texture such as vessels, which any shift decorrelates, never scores much more.
"""

import math
from collections.abc import Callable

import numpy as np

from augctl.analysis.body import MAX_AIR_SIGNAL, TissueStats
from augctl.analysis.case_stats import MIN_TEXTURE_SPAN
from augctl.analysis.point_samples import PointSamples, sample_case_points, select_mask_points
from augctl.analysis.tissue import AIR_THRESHOLD_HU, fill_enclosed_voxels, label_mask_components
from augctl.core.cache import CacheSpec
from augctl.core.grid import Array, find_bounding_box, to_slices
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.mixing.context import MixContext, RejectedMixError
from augctl.mixing.intensity_matching import IntensityMatcher
from augctl.ops.mix.paste import compute_feather_weights
from augctl.ops.mix.seam import Lattice, Seam
from augctl.resampling.geometry import apply_affine

POINT_COUNT = 2048  # sampled on a seam, or in the lesions of a case
# The limits on the mismatch ratios. Splices of real heads have a median of 1.3 for the outline, and those of
# different limbs 6. Nine in ten splices of real hearts are below the limit for classes, and of endoscopic
# images below that for intensities.
MAX_OUTLINE_RATIO, MAX_CLASS_RATIO, MAX_INTENSITY_RATIO = 1.3, 2.6, 4.0
# This is added to the reference, so that a seam with hardly any contour may mismatch at a few points.
MIN_REFERENCE = 0.005
# A crop shows an outline if this fraction of its slices' border is air. Real crops of limbs have over 0.3.
MIN_BORDER_AIR_FRACTION = 0.25
# This fraction of a case's lesion volume may be cut off, which allows for the coarseness of the lattice.
MAX_CUT_FRACTION = 0.01

LESION_POINT_CACHE: CacheSpec[tuple[Array, Array]] = CacheSpec(256, lambda points: 1)


def segment_body(samples: PointSamples, tissues: tuple[TissueStats, ...]) -> Array:
    """Return the mask of the samples that have more signal than air in any channel, and what they enclose."""
    mask = np.zeros(samples.classes.shape, bool)
    for index, tissue in enumerate(tissues):
        threshold = AIR_THRESHOLD_HU if tissue.is_hounsfield else -math.inf
        if (air := tissue.dark_background) is not None and not tissue.is_hounsfield:
            threshold = air + MAX_AIR_SIGNAL * (tissue.healthy_quartiles[1] - air)
        mask |= samples.values[..., index] > threshold
    return fill_enclosed_voxels(mask)


def _has_outline(host_body: Array, context: MixContext) -> bool:
    """Return whether the dark regions are air around a body, rather than lung in a crop, or shadows."""
    grid, options = context.host.grid, context.options
    axes = [axis for axis in grid.fine_axes if axis != grid.slice_normal]
    if not (axes and options.confine_to_tissue):
        return False
    ends = context.host_case.stats.has_background_ends, context.donor_case.stats.has_background_ends
    if np.array(ends)[:, axes].any(axis=1).all():
        return True
    # In a volume with no labelled organ, a part of an outline is the only evidence of the same anatomy.
    air_fraction = 1 - np.mean([host_body.take([0, -1], axis).mean() for axis in axes])
    return (
        min(grid.shape) > 1 and not options.organ_class_ids and bool(air_fraction >= MIN_BORDER_AIR_FRACTION)
    )


def score_seam(seam: Seam, lattice: Lattice, bodies: list[Array], context: MixContext) -> float:
    """Return the outlier score of `seam`, or raise `RejectedMixError` if that is above 1.

    `bodies` are the host's and the donor's masks on `lattice`. The score is that of the worst ratio: 0 up to
    two thirds of its limit, where typical splices are, and 1 at the limit.
    """
    grid, options, matcher = context.host.grid, context.options, IntensityMatcher(context)
    points = select_mask_points((np.abs(seam.depths) < 1) & lattice.donor.in_bounds, POINT_COUNT)
    if not len(points):
        return 0.0
    distances = np.maximum(1, np.rint(lattice.half_width / lattice.step / grid.spacing))
    shifts = np.diag(distances).astype(int)[grid.fine_axes]
    shifted_points = points + np.vstack([[0, 0, 0], shifts, -shifts])[:, None]
    indices = tuple(shifted_points.clip(0, np.array(seam.depths.shape) - 1).transpose(2, 0, 1))

    def compute_ratio(host: Array, donor: Array, compare: Callable[[Array, Array], Array]) -> float:
        """The first axis of `host` and `donor` has the points themselves, followed by each shift."""
        reference = np.mean([compare(values[0], values[1:]) for values in (host, donor)])
        return float(compare(host[0], donor[0]).mean() / (reference + MIN_REFERENCE))

    classes = [samples.classes[indices] for samples in (lattice.host, lattice.donor)]
    if options.instances:
        classes = [class_ids != options.background for class_ids in classes]
    outline_ratio = 0.0
    if _has_outline(bodies[0], context):
        outline_ratio = compute_ratio(bodies[0][indices], bodies[1][indices], np.not_equal)
    class_ratio = compute_ratio(classes[0], classes[1], np.not_equal)
    intensity_ratio = compute_ratio(
        lattice.host.values[indices],
        matcher.to_host_intensities(lattice.donor.values[indices]),
        lambda first, second: matcher.compute_dissimilarity(first - second),
    )
    fraction, subject = max(
        (outline_ratio / MAX_OUTLINE_RATIO, "body outlines"),
        (class_ratio / MAX_CLASS_RATIO, "labels"),
        (intensity_ratio / MAX_INTENSITY_RATIO, "intensities"),
    )
    if fraction > 1:
        raise RejectedMixError(f"different anatomy at the seam ({subject})")
    return round(max(0, 3 * fraction - 2), 3)


def check_whole_lesions(seam: Seam, context: MixContext) -> None:
    """Raise `RejectedMixError` if the splice keeps only a part of a lesion of either case."""
    options, host_case, donor_case = context.options, context.host_case, context.donor_case
    for source, to_host in ((host_case, np.eye(4)), (donor_case, np.linalg.inv(context.transform))):
        points, component_ids = _get_lesion_components(source, options)
        host_points = apply_affine(to_host, points.T)
        # The donor is not pasted where either case has padding, or outside either field of view.
        is_pasted = np.all(
            [
                sample_case_points(case.load_case(), case.stats, options, case_points.T).allowed
                for case, case_points in (
                    (host_case, host_points),
                    (donor_case, apply_affine(context.transform, host_points)),
                )
            ],
            axis=0,
        )
        pasted_points = host_points.T[is_pasted].clip(0, np.array(context.host.grid.shape) - 1)
        weights = np.zeros(len(points))
        weights[is_pasted] = compute_feather_weights(
            (1 - seam.get_nearest_depths(pasted_points).clip(-1)) / 2
        )
        cut_sizes = np.minimum(np.bincount(component_ids, weights), np.bincount(component_ids, 1 - weights))
        if cut_sizes.sum() > MAX_CUT_FRACTION * len(points):
            raise RejectedMixError("a seam that cuts a lesion")


def _get_lesion_components(source: Source, options: MixOptions) -> tuple[Array, Array]:
    """Return a cached subsample of the lesions' voxels, shaped (n, 3), and their connected components.

    It is empty if the lesions span the field of view, as cells or vessels do, because no seam avoids those.
    """

    def select_points() -> tuple[Array, Array]:
        mask = options.is_lesion(source.load_case().label)
        box = find_bounding_box(mask)
        if not box or (np.subtract(box[1], box[0]) >= MIN_TEXTURE_SPAN * np.array(mask.shape)).all():
            return np.zeros((0, 3), int), np.zeros(0, int)
        mask = np.ascontiguousarray(mask[to_slices(box)])
        points = select_mask_points(mask, POINT_COUNT)
        return points + box[0], label_mask_components(mask)[0][*points.T]

    return source.get_or_compute(LESION_POINT_CACHE, options, select_points)
