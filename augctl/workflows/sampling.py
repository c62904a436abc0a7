"""Sample the steps of each host's samples, so that each differs from the original and from the others."""

import functools
import math
from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from copy import replace
from typing import NamedTuple

from msgspec import Raw, Struct

from augctl.analysis.case_stats import CaseStats
from augctl.core.cache import PAIR_LIMITS, Caches
from augctl.core.errors import DataError, UsageError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.source import Source
from augctl.core.step import MixStep, Step
from augctl.core.strings import format_count, format_list
from augctl.io.source_files import SourceFiles
from augctl.mixing.context import RejectedMixError
from augctl.mixing.lesion_classes import EXPAND_REMEDY
from augctl.mixing.sampling import ATTEMPTS_PER_DONOR, DonorAlignments, DonorPool, sample_mix
from augctl.output.step_codec import decode_steps, encode_steps
from augctl.parallel.pool import ITEM_OVERHEAD_SECONDS, Pool
from augctl.pipeline.recipes import Recipe
from augctl.pipeline.render import compose_geometry
from augctl.pipeline.sampling import SampledSteps, compute_deduplication_key, sample_steps
from augctl.workflows.allocation import allocate_samples
from augctl.workflows.decisions import Decisions
from augctl.workflows.rejection import group_by_host, pair_replacements

MAX_ATTEMPTS = 1000  # per sample
MIN_ATTEMPTS_BEFORE_REJECTING_HOST = 48
FITTING_SECONDS = 0.01  # about the time to fit one mix of small cases


class PlannedSample(Struct, frozen=True, array_like=True):
    sample_index: int
    attempt: int  # the index of the first attempt that was valid and not a duplicate
    steps: Raw
    donor: str | None
    voxel_count: int
    outlier_score: float | None


# By host id and then by sample index, the samples of an earlier run that need no sampling.
type RetainedSamples = Mapping[str, Mapping[int, PlannedSample]]


class SamplingTask(Struct, frozen=True):
    """The inputs for sampling all the samples of one host."""

    stats: CaseStats
    recipe: Recipe
    seed: int
    sample_indices: tuple[int, ...]  # from 1, as in the samples' suffixes
    donor_pool: DonorPool | None
    sources: dict[str, SourceFiles]  # the host and its donors by case id; empty if the run does not mix
    retained_steps: tuple[Raw, ...] = ()  # of the host's other samples, which the new ones must not repeat
    rejected_steps: dict[int, Raw] = {}  # by index, of the samples that the user rejected
    replaced_indices: dict[int, int] = {}  # by a replacement's index, that of the rejected sample

    def get_mix_number(self, sample_index: int) -> int:
        """Return which of the host's mixes a sample is, from 1, or 0 if it is not mixed."""
        return self.recipe.get_mix_number(sample_index) if self.donor_pool else 0

    def list_retained_keys(self) -> list[Hashable]:
        keys = []
        for steps in map(decode_steps, (*self.retained_steps, *self.rejected_steps.values())):
            mix_key = None
            if self.donor_pool and isinstance(steps[0], MixStep):
                mix_key = self.donor_pool.compute_mix_key(steps[0])
            keys.append(compute_deduplication_key(mix_key, compose_geometry(self.stats.grid, steps), steps))
        return keys

    def run_attempt(
        self, sample_index: int, attempt: int, alignments: DonorAlignments, caches: Caches
    ) -> SampledSteps | None:
        """Return the steps of one attempt, or None if they change nothing. A mix may be rejected."""

        def open_source(case_id: str) -> Source:
            return self.sources[case_id].to_source(caches, PAIR_LIMITS)

        mix_sampler = None
        if self.donor_pool and (mix_number := self.get_mix_number(sample_index)):
            mix_sampler = functools.partial(
                sample_mix, self.donor_pool, open_source, alignments, self.stats.id, mix_number, attempt
            )
        try:
            return sample_steps(self.stats, self.recipe, self.seed, sample_index, attempt, mix_sampler)
        except UsageError as error:
            raise error.add_context(self.stats.id) from None

    def find_valid_attempt(
        self,
        sample_index: int,
        seen_keys: Container[Hashable],
        alignments: DonorAlignments,
        caches: Caches,
        rejections: Counter[str],
        max_attempts: int = MAX_ATTEMPTS,
        avoided_donor_id: str | None = None,
    ) -> tuple[int, SampledSteps] | None:
        """Return the index and the steps of the first valid attempt whose key is not in `seen_keys`.

        Rejected mixes are counted in `rejections`, by reason. `avoided_donor_id` is tried only after every
        other donor has failed.
        """
        pool, mix_number = self.donor_pool, self.get_mix_number(sample_index)
        for attempt in range(max_attempts):
            donor_offset = attempt // ATTEMPTS_PER_DONOR
            if (
                pool
                and mix_number
                and max(donor_offset, 1) < len(pool.donors)
                and pool.get_scheduled_donor(mix_number, donor_offset) == avoided_donor_id
            ):
                continue
            try:
                sampled = self.run_attempt(sample_index, attempt, alignments, caches)
            except RejectedMixError as rejection:
                rejections[str(rejection)] += 1
                continue
            if sampled and sampled.deduplication_key not in seen_keys:
                return attempt, sampled
        return None


class Subset(NamedTuple):
    """The first `samples_per_host` samples of `host_count` evenly spaced hosts, which equal a full run's."""

    host_count: int
    samples_per_host: int


class SamplingResult(Struct, frozen=True):
    samples: list[PlannedSample]
    alignments: DonorAlignments
    rejected_donor_ids: list[str]  # donors that were scheduled, but did not fit the host
    rejections: dict[str, int]  # the number of rejected mixes, by reason


def make_sampling_tasks(
    decisions: Decisions, subset: Subset | None = None, retained: RetainedSamples | None = None
) -> list[SamplingTask]:
    """Return a task for each host that needs new samples, or for those of `subset`."""
    request, dataset, donor_pools = decisions.request, decisions.dataset, decisions.donor_pools
    retained = retained or {}
    indices_by_host = allocate_samples(decisions, retained, subset.samples_per_host if subset else None)
    host_ids = [host_id for host_id in indices_by_host if host_id in dataset.stats]
    if subset and (max_hosts := subset.host_count) < len(host_ids):
        host_ids = [host_ids[index * len(host_ids) // max_hosts] for index in range(max_hosts)]
    get_source = functools.cache(dataset.get_source)
    rejected_by_host = group_by_host(request)

    def make_task(host_id: str) -> SamplingTask:
        donor_pool = donor_pools[host_id] if donor_pools else None
        source_ids = (host_id, *donor_pool.donors) if donor_pool else ()
        rejected = rejected_by_host.get(host_id, {})
        return SamplingTask(
            dataset.stats[host_id],
            request.recipe,
            request.seed,
            indices_by_host[host_id],
            donor_pool,
            {case_id: get_source(case_id) for case_id in source_ids},
            tuple(planned.steps for planned in retained.get(host_id, {}).values()),
            {index: steps for index, steps in rejected.items() if steps},
            pair_replacements({*indices_by_host[host_id], *retained.get(host_id, ())}, rejected),
        )

    return list(map(make_task, host_ids))


def sample_all_hosts(
    decisions: Decisions,
    pool: Pool,
    subset: Subset | None = None,
    max_fitted_mixes: int | None = None,
    retained: RetainedSamples | None = None,
) -> tuple[Decisions, list[tuple[SamplingTask, SamplingResult]]]:
    """Sample the steps of every host. The returned decisions omit, with a warning, hosts that no donor fits.

    `subset` and `retained` are passed to `make_sampling_tasks`. If the mixes are fitted, only the first
    `max_fitted_mixes` of each host are sampled.
    """
    tasks, donor_pools = make_sampling_tasks(decisions, subset, retained), decisions.donor_pools
    host_order = {host_id: index for index, host_id in enumerate(donor_pools or ())}
    ordered_tasks = [
        replace(task, sample_indices=task.sample_indices[:max_fitted_mixes])
        if task.donor_pool and task.donor_pool.is_fitted
        else task
        for task in tasks
    ]
    ordered_tasks.sort(key=lambda task: host_order.get(task.stats.id, 0))
    sample_count, mix = sum(len(task.sample_indices) for task in ordered_tasks), decisions.render_options.mix
    case_bytes, progress_label, sample_seconds = 0, "", ITEM_OVERHEAD_SECONDS
    if mix and not mix.exact:
        case_bytes, progress_label, sample_seconds = (
            decisions.dataset.max_case_bytes,
            "fitting",
            FITTING_SECONDS,
        )
    ordered_results = pool.map_tasks(
        _sample_host,
        ordered_tasks,
        SamplingResult,
        case_bytes,
        sample_count,
        progress_label,
        item_seconds=sample_seconds,
    )
    results_by_host = {
        task.stats.id: result for task, result in zip(ordered_tasks, ordered_results, strict=True)
    }
    results = [(task, result) for task in tasks if (result := results_by_host[task.stats.id]).samples]
    if not donor_pools:
        return decisions, results
    notices = list(decisions.notices)
    if rejected_hosts := sorted(host_id for host_id, result in results_by_host.items() if not result.samples):
        donor_pools = {host: donors for host, donors in donor_pools.items() if host not in rejected_hosts}
        has_total_count = not decisions.copies_per_host
        causes = _describe_rejections([results_by_host[host_id] for host_id in rejected_hosts])
        if not (donor_pools if has_total_count else results or retained):
            raise DataError(
                f"{decisions.dataset.root}: no donor fits any host; {causes}", remedies=[EXPAND_REMEDY]
            )
        hosts_text = f"{format_count(len(rejected_hosts), 'case')} ({format_list(rejected_hosts, 3)})"
        notices.append(WarningNotice(f"no donor fits {hosts_text}; {causes}"))
        decisions = replace(decisions, donor_pools=donor_pools, notices=notices)
        if has_total_count:  # Redistribute the total among the remaining hosts.
            return sample_all_hosts(decisions, pool, subset, max_fitted_mixes, retained)
    used_donors = {planned.donor for _, result in results for planned in result.samples}
    rejected_donors = {donor for result in results_by_host.values() for donor in result.rejected_donor_ids}
    unused_donors = sorted(rejected_donors - used_donors)
    if unused_donors and not (subset or max_fitted_mixes or retained):
        notices.append(
            Notice(f"{format_list(unused_donors)} could not be a donor, and fitted none of the hosts tried")
        )
    fitted_results = [result for task, result in results if task.donor_pool and task.donor_pool.is_fitted]
    if any(result.rejections for result in fitted_results) and not (subset or max_fitted_mixes):
        notices.append(Notice(_describe_rejections(fitted_results)))
    return replace(decisions, notices=notices), results


def _describe_rejections(results: list[SamplingResult]) -> str:
    counts = sum((Counter(result.rejections) for result in results), Counter[str]())
    reasons = ", ".join(f"{count:,} for {reason}" for reason, count in counts.most_common())
    return f"rejected {format_count(counts.total(), 'attempt')}: {reasons}"


def _sample_host(task: SamplingTask, caches: Caches) -> SamplingResult:
    """Sample the steps of one host. The result has no samples if its donors do not fit."""
    seen_keys, rejections = set(task.list_retained_keys()), Counter[str]()
    result, donor_ids = (
        SamplingResult([], {}, [], rejections),
        list(task.donor_pool.donors if task.donor_pool else ()),
    )
    sample_indices = list(task.sample_indices)
    is_fitted = bool(task.donor_pool and task.donor_pool.is_fitted)
    if task.donor_pool and is_fitted:
        period = len(task.donor_pool.schedule or donor_ids)
        # Fitted mixes never repeat, so their order has no effect. Group them to load each donor once, but
        # put each replacement after the sample that it replaces.
        first_number = task.get_mix_number(sample_indices[0])
        sample_indices.sort(
            key=lambda index: (
                period
                if index in task.replaced_indices
                else (task.get_mix_number(index) - first_number) % period
            )
        )
    donors_by_index = {
        index: _find_donor(decode_steps(steps)) for index, steps in task.rejected_steps.items()
    }
    for sample_index in sample_indices:
        mix_number = task.get_mix_number(sample_index)
        is_first_mix = mix_number and not result.samples
        max_attempts = MAX_ATTEMPTS
        if is_first_mix and not (task.retained_steps or task.rejected_steps):
            max_attempts = max(MIN_ATTEMPTS_BEFORE_REJECTING_HOST, 2 * ATTEMPTS_PER_DONOR * len(donor_ids))
        # A mix of the same two cases would look much like the rejected one.
        avoided_donor_id = donors_by_index.get(task.replaced_indices.get(sample_index, 0))
        accepted = task.find_valid_attempt(
            sample_index, seen_keys, result.alignments, caches, rejections, max_attempts, avoided_donor_id
        )
        if not accepted and mix_number and rejections and (is_first_mix or is_fitted):
            return SamplingResult([], {}, donor_ids, rejections)
        if not accepted:
            raise make_too_few_samples_error(task, len(seen_keys))
        attempt, sampled = accepted
        seen_keys.add(sampled.deduplication_key)
        donor_id = donors_by_index[sample_index] = _find_donor(sampled.steps)
        if task.donor_pool and mix_number:
            scheduled_id = task.donor_pool.get_scheduled_donor(mix_number)
            if scheduled_id not in (donor_id, *result.rejected_donor_ids):
                result.rejected_donor_ids.append(scheduled_id)
        steps = encode_steps(sampled.steps)
        result.samples.append(
            PlannedSample(
                sample_index, attempt, steps, donor_id, math.prod(sampled.shape), sampled.outlier_score
            )
        )
    result.samples.sort(key=lambda planned: planned.sample_index)
    return result


def _find_donor(steps: Sequence[Step]) -> str | None:
    return next((step.donor for step in steps if isinstance(step, MixStep)), None)


def make_too_few_samples_error(task: SamplingTask, distinct_count: int) -> DataError:
    """Return the error for a host that has fewer distinct samples than `task` requests."""
    if distinct_count:
        remedy = "request fewer, or add steps to the recipe"
    else:
        remedy = "the recipe's steps change nothing in it"
    rejected_text = f" ({len(task.rejected_steps)} of them rejected)" if task.rejected_steps else ""
    requested_count = len(task.sample_indices) + len(task.retained_steps) + len(task.rejected_steps)
    return DataError(
        f"{task.stats.id}: there {'is' if distinct_count == 1 else 'are'} only"
        f" {format_count(distinct_count, 'distinct sample')} of this case,"
        f" not {requested_count}{rejected_text}; {remedy}"
    )
