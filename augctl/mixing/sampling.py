"""Sample the mix of one host with one of its donors."""

import functools
from collections.abc import Callable, Hashable
from copy import replace
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from augctl.analysis.case_stats import Extent
from augctl.analysis.lesion_stats import LesionStats
from augctl.core.keywords import Alignment, LesionMode, MixMethod
from augctl.core.options import MixOptions, MixRequest
from augctl.core.random import RandomStream
from augctl.core.source import SourceLookup
from augctl.core.step import MatrixRows, MixStep
from augctl.mixing import alignment, baseline_samplers, translation_search
from augctl.mixing.affine_registration import register_donor
from augctl.mixing.carvemix_sampler import NO_LESION_TO_REPLACE, compute_carvemix_extents, sample_carvemix
from augctl.mixing.context import MixContext, RejectedMixError
from augctl.mixing.intensity_matching import IntensityMatcher, to_intensity_maps
from augctl.mixing.lesion_reference import LesionReference
from augctl.mixing.splice_sampler import compute_splice_extents, sample_splice
from augctl.ops import MIXES
from augctl.ops.mix.carvemix_step import CarveMix
from augctl.ops.mix.transforms import from_rows, to_rows
from augctl.pipeline.sampling import SampledMix

ATTEMPTS_PER_DONOR = 4  # After this many failed attempts, a sample uses the next donor.
# Once every donor has been tried, a mix may be this many times as far from typical as the real lesions are.
MAX_LENIENCY = 1.5

type DonorAlignments = dict[str, MatrixRows]  # The transform from one host to each donor, by donor id.


@dataclass(frozen=True)
class MixSampler[Mix: MixStep]:
    """The functions that sample the steps of one mix method."""

    # It returns a step and any outlier score, or raises `RejectedMixError`.
    sample_step: Callable[[RandomStream, MixContext], tuple[Mix, float | None]]
    compute_extents: Callable[[Mix, MixContext], tuple[Extent, ...]]  # of the labels after a step
    is_fitted: bool = False  # See `DonorPool.is_fitted`.


SAMPLERS: dict[MixMethod, MixSampler[Any]] = {
    "carvemix": MixSampler(sample_carvemix, compute_carvemix_extents, is_fitted=True),
    "splice": MixSampler(sample_splice, compute_splice_extents, is_fitted=True),
    "cutmix": MixSampler(baseline_samplers.sample_cutmix, baseline_samplers.compute_cutmix_extents),
    "mixup": MixSampler(baseline_samplers.sample_mixup, baseline_samplers.compute_mixup_extents),
}


class DonorPool(Struct, frozen=True):
    """One host's `donors`, by case id in round-robin order, and the options for mixing them with it."""

    request: MixRequest
    options: MixOptions
    host: LesionStats
    donors: dict[str, LesionStats]
    can_mirror: bool
    reference: LesionReference | None = None
    schedule: tuple[str, ...] = ()  # If set, the first attempts cycle through these donors, which may repeat.

    @property
    def is_fitted(self) -> bool:
        """Whether sampling is slow, as it reads both cases, and never repeats a step."""
        return SAMPLERS[self.request.method].is_fitted and not self.request.exact

    def choose_lesion_mode(self, donor_id: str, is_lenient: bool, may_add: bool = False) -> LesionMode:
        """Return the requested mode, or else the one that keeps the lesion count like a real case's.

        A lesion replaces only one of its class, as a class may denote a site. A donor that has none of the
        host's classes is rejected unless `is_lenient`, and then adds its lesion. If `may_add`, a colour
        image gets a second lesion.
        """
        if self.request.lesion_mode is not msgspec.UNSET:
            return self.request.lesion_mode
        if not self.reference or self.reference.is_scattered or (may_add and self.reference.is_colour):
            return "add"
        host_ids, donor_ids = (
            np.array(list(stats.class_shapes), int) for stats in (self.host, self.donors[donor_id])
        )
        host_ids = host_ids[self.options.is_lesion(host_ids)]
        if not host_ids.size:
            return "add"
        if not {*host_ids}.isdisjoint(donor_ids):
            return "replace"
        if is_lenient:
            return "add"
        raise RejectedMixError(NO_LESION_TO_REPLACE)

    def get_scheduled_donor(self, mix_number: int, donor_offset: int = 0) -> str:
        """Return the donor that `mix_number`, which counts from 1, tries after `donor_offset` others."""
        donor_ids = list(self.donors)
        schedule = self.schedule or donor_ids
        first_index = donor_ids.index(schedule[(mix_number - 1) % len(schedule)])
        return donor_ids[(first_index + donor_offset) % len(donor_ids)]

    def compute_mix_key(self, step: MixStep) -> Hashable:
        """Return a key that is equal for two steps with the same result."""
        donor = self.donors.get(step.donor)
        if isinstance(step, CarveMix) and donor and donor.lesion:
            levels = np.frombuffer(donor.lesion.levels, np.float32)
            return step.donor, int(np.searchsorted(levels, np.float32(step.lambda_mm), "right"))
        return msgspec.json.encode(step)


def sample_mix(
    pool: DonorPool,
    get_case: SourceLookup,
    alignments: DonorAlignments,
    host_id: str,
    mix_number: int,
    attempt: int,
    rng: RandomStream,
) -> SampledMix:
    """Sample a mix step, or raise `RejectedMixError`.

    `attempt` counts from 0, and every ATTEMPTS_PER_DONOR attempts it selects the next donor. `alignments`
    caches the transforms that need a search.
    """
    request = pool.request
    donor_offset, retry_count = divmod(attempt, ATTEMPTS_PER_DONOR)
    donor_id = pool.get_scheduled_donor(mix_number, donor_offset)
    is_lenient = donor_offset >= len(pool.donors)
    # The later donors replace, so that a host without room for a second lesion still gets a mix.
    may_add = mix_number % 2 == 0 and 2 * donor_offset < len(pool.donors)
    context = MixContext(
        host=pool.host,
        donor=pool.donors[donor_id],
        donor_id=donor_id,
        transform=np.eye(4),
        options=pool.options,
        host_case=get_case(host_id),
        donor_case=get_case(donor_id),
        harmonize=request.harmonize,
        can_mirror=pool.can_mirror,
        retry_count=retry_count,
        leniency=MAX_LENIENCY if is_lenient else 1,
        lesion_mode=pool.choose_lesion_mode(donor_id, is_lenient, may_add),
        reference=pool.reference,
    )
    if not request.exact:
        context = replace(context, transform=from_rows(_align_donor(context, request.align, alignments)))
    sampler = SAMPLERS[request.method]
    step, outlier_score = sampler.sample_step(rng, context)
    if not request.exact:
        intensity_maps = None
        # The components of a lesion already have intensity maps of their own.
        if request.harmonize and not MIXES[request.method].needs_lesion:
            matcher = IntensityMatcher(context)
            intensity_maps = to_intensity_maps(matcher.gains, matcher.offsets)
        step = replace(step, transform=step.transform or to_rows(context.transform), intensity=intensity_maps)
        context = replace(context, transform=from_rows(step.transform))
    get_label_extents = functools.partial(sampler.compute_extents, step, context)
    return SampledMix(step, pool.compute_mix_key(step), get_label_extents, outlier_score)


def _align_donor(context: MixContext, mode: Alignment, alignments: DonorAlignments) -> MatrixRows:
    """Return the host-to-donor transform. "auto" refines that of "centre", and "register" that of "auto"."""
    # A replacement needs no position.
    needs_search = mode == "register" or (mode == "auto" and context.lesion_mode == "add")
    if needs_search and context.donor_id in alignments:
        return alignments[context.donor_id]
    transform = alignment.align_centres(context.host, context.donor, context.options)
    if not needs_search:
        return to_rows(transform)
    transform = translation_search.search_translation(replace(context, transform=transform))
    if mode == "register":
        transform = register_donor(context.host_case, context.donor_case, transform, context.options)
    return alignments.setdefault(context.donor_id, to_rows(transform))
