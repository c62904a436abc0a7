"""Select the samples of an earlier run that a rerun retains.

Sampling depends on the whole dataset, through the choice of donors, the range of the real lesions and the
allocation of `count`. Without retention, adding a case to DATA would change the samples of other cases.
"""

from collections.abc import Callable, Iterable, Iterator

from augctl.core import sample_names
from augctl.core.notices import Notice, WarningNotice
from augctl.core.random import shuffle_names
from augctl.core.strings import format_list
from augctl.discovery.model import CaseFiles
from augctl.mixing.donors import is_leak_free
from augctl.output.schema import NO_STEPS, Record
from augctl.workflows.allocation import compute_quotas, list_reserved_ids
from augctl.workflows.decisions import Decisions
from augctl.workflows.sampling import PlannedSample, RetainedSamples


def find_retained_samples(
    decisions: Decisions, records: Iterable[Record], compute_key: Callable[[CaseFiles, PlannedSample], str]
) -> dict[str, dict[int, PlannedSample]]:
    """Return the samples whose record key is unchanged and that do not leak, up to the requested number."""
    dataset, options = decisions.dataset, decisions.request.options
    cases, reserved_ids = {case.id: case for case in dataset.training_cases}, list_reserved_ids(dataset)
    candidates: dict[str, dict[int, PlannedSample]] = {}
    for record in records:
        host_id, donor_id = record.sources[0], next(iter(record.sources[1:]), None)
        has_sources = all(case_id in cases for case_id in record.sources)
        if record.steps == NO_STEPS or record.id.casefold() in reserved_ids or not has_sources:
            continue
        if record.id in decisions.request.rejected:
            continue
        if donor_id and not is_leak_free(host_id, donor_id, dataset.lineage, decisions.folds):
            continue
        index, voxel_count = sample_names.parse_index(record.id), dataset.stats[host_id].grid.voxel_count
        planned = PlannedSample(index, 0, record.steps, donor_id, voxel_count, record.outlier_score)
        if compute_key(cases[host_id], planned) == record.key:
            candidates.setdefault(host_id, {})[index] = planned

    # The first sample of every host precedes the second of any, as in the allocation of `count`.
    # With `balance`, the samples within their host's quota precede both.
    quotas = compute_quotas(decisions) if decisions.case_classes else {}
    max_count = sum(quotas.values()) or options.count
    ranked = [
        ((rank >= quotas.get(host_id, 0), rank), host_id, index)
        for host_id in shuffle_names(candidates, decisions.request.seed)
        for rank, index in enumerate(sorted(candidates[host_id])[: decisions.copies_per_host])
    ]
    retained: dict[str, dict[int, PlannedSample]] = {}
    for _, host_id, index in sorted(ranked, key=lambda entry: entry[0])[:max_count]:
        retained.setdefault(host_id, {})[index] = candidates[host_id][index]
    return retained


def report_unused_hosts(decisions: Decisions, samples: RetainedSamples) -> Iterator[Notice]:
    """Yield a warning if the retained samples make up `count`, and leave none to a host that is due one."""
    quotas = compute_quotas(decisions) if decisions.request.options.count else {}
    if unused_ids := sorted(host_id for host_id, quota in quotas.items() if quota and host_id not in samples):
        yield WarningNotice(
            f"no sample of {format_list(unused_ids, 3)}, as the existing samples are retained and make up"
            " `count`; raise it, or choose a new directory"
        )
