"""Allocate samples so that the classes occur in equally many cases."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from augctl.analysis import class_roles
from augctl.core.class_ids import format_class_id
from augctl.core.limits import MAX_BALANCE_FACTOR
from augctl.core.notices import Notice
from augctl.dataset.model import Dataset

type CaseClasses = Mapping[str, frozenset[int]]  # by training case id, its class ids


def list_case_classes(dataset: Dataset, has_instances: bool) -> tuple[CaseClasses, list[Notice]]:
    """Return each training case's foreground classes, or no cases and a notice if they cannot be balanced."""
    excluded_ids = {dataset.background, *class_roles.find_ignored_class_ids(dataset.class_names)}
    case_classes = {
        stats.id: frozenset(stats.class_voxel_counts.keys() - excluded_ids)
        for stats in dataset.training_stats
    }
    if has_instances:
        reason = "the label values are instances of one class"
    elif len(frozenset().union(*case_classes.values())) < 2:
        reason = "the labels have no more than one class"
    elif not can_balance(case_classes):
        reason = "every labelled case has the same classes"
    else:
        return case_classes, []
    return {}, [Notice(f"nothing to balance: {reason}")]


def can_balance(case_classes: CaseClasses) -> bool:
    return len(set(filter(None, case_classes.values()))) > 1


def divide_evenly(host_ids: Sequence[str], sample_count: int) -> dict[str, int]:
    """Return each host's sample count. The first hosts get the remainder."""
    quotient, remainder = divmod(sample_count, len(host_ids))
    return {host_id: quotient + (index < remainder) for index, host_id in enumerate(host_ids)}


def balance_hosts(case_classes: CaseClasses, host_ids: Sequence[str], sample_count: int) -> dict[str, int]:
    """Return each host's sample count. Ties go to the earlier of `host_ids`.

    Each sample goes to the class that the fewest originals and samples contain, and there to the host that
    has the fewest samples, up to `MAX_BALANCE_FACTOR` times the even allocation. A host without classes
    keeps its even allocation, so that the fraction of negative cases does not change.
    """
    max_count = max(1, MAX_BALANCE_FACTOR * sample_count // len(host_ids))
    counts = divide_evenly(host_ids, sample_count)
    # By class id, a heap of each host's sample count, which may be outdated, and its index.
    heaps: dict[int, list[tuple[int, int]]] = {}
    for index, host_id in enumerate(host_ids):
        for class_id in sorted(case_classes.get(host_id, ())):
            heaps.setdefault(class_id, []).append((0, index))
            counts[host_id] = 0
    class_counts = _count_cases(case_classes.values())
    unallocated_count = sample_count - sum(counts.values())
    while unallocated_count:
        rarest_id = min(heaps, key=class_counts.__getitem__)
        heap = heaps[rarest_id]
        heap_count, index = heap[0]
        host_id = host_ids[index]
        if heap_count < counts[host_id]:
            heapq.heapreplace(heap, (counts[host_id], index))
        elif heap_count >= max_count:
            del heaps[rarest_id]
        else:
            counts[host_id] += 1
            class_counts.update(case_classes[host_id])
            unallocated_count -= 1
    return counts


def _count_cases(class_sets: Iterable[Iterable[int]]) -> Counter[int]:
    return Counter(class_id for class_ids in class_sets for class_id in class_ids)


def describe_fractions(
    case_classes: CaseClasses, sample_classes: Sequence[Iterable[int]], class_names: Mapping[int, str]
) -> str:
    """Describe the fraction of cases with each class, without and with the samples, rarest class first."""
    original_counts, sample_counts = _count_cases(case_classes.values()), _count_cases(sample_classes)
    total_count = len(case_classes) + len(sample_classes)
    texts = (
        f"{class_names.get(class_id) or f'class {format_class_id(class_id)}'} {count / len(case_classes):.0%}"
        f" to {(count + sample_counts[class_id]) / total_count:.0%}"
        for class_id, count in sorted(original_counts.items(), key=lambda item: item[::-1])
    )
    return ", ".join(texts)
