"""Allocate a run's samples to its hosts."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from augctl.core.random import shuffle_names
from augctl.dataset.model import Dataset
from augctl.discovery.model import list_training_cases
from augctl.workflows.balance import balance_hosts, divide_evenly
from augctl.workflows.decisions import Decisions


def allocate_samples(
    decisions: Decisions, retained: Mapping[str, Collection[int]], max_per_host: int | None = None
) -> dict[str, tuple[int, ...]]:
    """Return, for each host that needs new samples beside the `retained` ones, their indices from 1.

    The indices of rejected samples whose steps are unknown are included in addition.
    """
    dataset, rejected = decisions.dataset, decisions.request.rejected
    reserved_ids = list_reserved_ids(dataset)

    def iter_new_indices(host_id: str, new_count: int) -> Iterator[int]:
        for index in itertools.count(1):
            if not new_count:
                return
            sample_id = decisions.request.format_sample_id(host_id, index)
            is_used = index in retained.get(host_id, ()) or sample_id.casefold() in reserved_ids
            if not (is_used or rejected.get(sample_id)):
                new_count -= sample_id not in rejected
                yield index

    new_counts = _count_new_samples(decisions, {host_id: len(retained[host_id]) for host_id in retained})
    return {
        host_id: tuple(itertools.islice(iter_new_indices(host_id, new_counts[host_id]), max_per_host))
        for host_id in list_host_ids(decisions)
        if new_counts[host_id]
    }


def list_host_ids(decisions: Decisions) -> list[str]:
    cases, donor_pools = list_training_cases(decisions.dataset.cases), decisions.donor_pools
    return [case.id for case in cases if donor_pools is None or case.id in donor_pools]


def compute_quotas(decisions: Decisions) -> dict[str, int]:
    """Return each host's sample count in a new OUT, with the hosts in a seeded order."""
    request = decisions.request
    host_ids = shuffle_names(list_host_ids(decisions), request.seed)
    sample_count = request.count_samples(len(host_ids))
    if decisions.case_classes:
        return balance_hosts(decisions.case_classes, host_ids, sample_count)
    return divide_evenly(host_ids, sample_count)


def _count_new_samples(decisions: Decisions, retained_counts: Mapping[str, int]) -> Counter[str]:
    """Return how many samples each host lacks. A total is made up first by the hosts that have the fewest."""
    quotas = compute_quotas(decisions)
    deficits = Counter(quotas) - Counter(retained_counts)
    missing_count = sum(quotas.values()) - sum(retained_counts.values())
    if deficits.total() == missing_count or decisions.copies_per_host:
        return deficits
    queue = sorted(
        (
            (level, host_id)
            for host_id in deficits
            for level in range(retained_counts.get(host_id, 0), quotas[host_id])
        ),
        key=lambda entry: entry[0],
    )
    return Counter(host_id for _, host_id in queue[: max(0, missing_count)])


def list_reserved_ids(dataset: Dataset) -> set[str]:
    """Return the case-folded ids that no new sample may have."""
    return {*(case.id.casefold() for case in dataset.cases), *map(str.casefold, dataset.lineage.patients)}
