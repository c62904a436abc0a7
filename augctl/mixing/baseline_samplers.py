"""Sample CutMix and Mixup steps."""

from augctl.analysis.case_stats import Extent
from augctl.core.grid import compute_side_length, reverse_axes, to_triple
from augctl.core.random import RandomStream
from augctl.mixing import label_extents
from augctl.mixing.context import MixContext, RejectedMixError
from augctl.ops import params
from augctl.ops.mix.baselines import CutMix, Mixup

MIXUP_ALPHA = 0.2  # The donor's weight follows Beta(alpha, alpha).
MIN_MIXUP_WEIGHT = 0.01  # With a weight this close to 0 or 1, a sample is a near-copy of one case.


def sample_cutmix(rng: RandomStream, context: MixContext) -> tuple[CutMix, None]:
    """Sample a box centred within the host's body."""
    shape, body_box = context.host.grid.shape, context.host.body.box
    # The box's fraction of the volume is uniform, as in the paper.
    side_fraction = compute_side_length(1 - rng.random(), shape)
    centre = [rng.sample_uniform(low, high) for low, high in zip(*body_box, strict=True)]
    start, stop = [], []
    for coordinate, length in zip(centre, shape, strict=True):
        half_side = side_fraction * length / 2
        start.append(max(0, int(coordinate - half_side)))
        stop.append(min(length, int(coordinate + half_side) + 1))
    if not any(start) and tuple(stop) == shape:
        raise RejectedMixError("a box that covers the whole host")
    step = CutMix(to_triple(reverse_axes(start)), to_triple(reverse_axes(stop)), donor=context.donor_id)
    return step, None


def sample_mixup(rng: RandomStream, context: MixContext) -> tuple[Mixup, None]:
    weight = round(rng.sample_symmetric_beta(MIXUP_ALPHA), params.DECIMAL_DIGITS)
    if not MIN_MIXUP_WEIGHT < weight < 1 - MIN_MIXUP_WEIGHT:
        raise RejectedMixError("a near-copy of one case")
    return Mixup(weight, donor=context.donor_id), None


def compute_cutmix_extents(step: CutMix, context: MixContext) -> tuple[Extent, ...]:
    host_extents = label_extents.get_host_extent(context, step.box)
    return host_extents + label_extents.map_donor_extent(context.donor.label_extent, context, step.box)


def compute_mixup_extents(step: Mixup, context: MixContext) -> tuple[Extent, ...]:
    host_extents = label_extents.get_host_extent(context, None)
    return host_extents + label_extents.map_donor_extent(context.donor.label_extent, context)
