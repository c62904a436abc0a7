"""Assign donors to each host.

The cases of a cluster form a cycle in a seeded order, and each host takes its donors from those that precede
it. Hosts are sampled and rendered in that order, so each donor is still cached from its use as a host.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from augctl.analysis import class_roles
from augctl.core.class_ids import format_class_ids
from augctl.core.errors import DataError, UsageError
from augctl.core.grid import expand_box
from augctl.core.grouping import group_by_key
from augctl.core.limits import MAX_BALANCE_FACTOR
from augctl.core.notices import Notice, WarningNotice
from augctl.core.options import RunOptions
from augctl.core.random import shuffle_names
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_keyword, format_list
from augctl.dataset.case_profiles import build_case_profiles
from augctl.dataset.model import Dataset
from augctl.io import formats
from augctl.io.case_reader import DECODED_CASES
from augctl.mixing import compatibility
from augctl.mixing.lesion_classes import EXPAND_REMEDY, LesionSelection
from augctl.mixing.lesions import MAX_EXTRA_CONTEXT_VOXELS
from augctl.mixing.sampling import DonorPool
from augctl.ops import MIXES
from augctl.ops.mix.lesion_region import REGION_CACHE
from augctl.splits.folds import Folds
from augctl.splits.lineage import Lineage

# A host gets as many donors as fit in the cache, within this range, or more if they give too few mixes.
MIN_DONOR_COUNT, MAX_DONOR_COUNT = 4, 16
MAX_CANDIDATES_PER_HOST = 1000
# This stands for the distinct mix count of a donor whose sampled parameters almost never repeat.
UNLIMITED_MIX_COUNT = 10**6
MAX_LISTED_CASES = 3  # in a message, which gives the causes for these hosts


@dataclass(frozen=True)
class DonorAssignment:
    donors: dict[str, DonorPool]  # The keys are host ids, in rendering order.
    clusters: dict[str, int]  # by training case id. The cases of an exact mix are all in cluster 0.
    notices: list[Notice]
    find_obstacle: Callable[[str, str], str | None]  # returns why a host and a donor cannot be mixed


def find_donors(
    dataset: Dataset,
    lesions: LesionSelection,
    options: RunOptions,
    folds: Folds,
    seed: int,
    is_balanced: bool,
) -> DonorAssignment:
    """Return the donor pool of each host that has a compatible donor. Raise `DataError` if none has."""
    request, stats, lineage = options.mix, lesions.stats, dataset.lineage
    assert request
    profiles = build_case_profiles(dataset.training_cases, dataset.analysis, lineage)
    clusters = {case_id: 0 if request.exact else profiles[case_id].cluster for case_id in stats}

    def find_obstacle(host_id: str, donor_id: str) -> str | None:
        return _find_leak(host_id, donor_id, lineage, folds) or compatibility.find_mismatch(
            stats[host_id], stats[donor_id], (profiles[host_id], profiles[donor_id]), lesions.options
        )

    mixes_per_host = options.copies or math.ceil((options.count or 0) / len(stats))
    mixes_per_host *= MAX_BALANCE_FACTOR if is_balanced else 1
    can_mirror = not (options.swap_labels or class_roles.has_left_right_names(dataset.class_names))
    needs_lesion, all_donor_ids = MIXES[request.method].needs_lesion, sorted(lesions.donor_ids)
    target_donor_count = _compute_donor_count(dataset, all_donor_ids, needs_lesion)
    pools = {}
    for host_ids in group_by_key(shuffle_names(stats, seed), clusters.__getitem__).values():
        candidate_ids = [case_id for case_id in host_ids if case_id in lesions.donor_ids]
        preceding_count = 0
        for host_id in host_ids:
            donor_stats, distinct_mix_count = {}, 0
            for offset in range(1, 1 + min(len(candidate_ids), MAX_CANDIDATES_PER_HOST)):
                donor_id = candidate_ids[(preceding_count - offset) % len(candidate_ids)]
                if find_obstacle(host_id, donor_id):
                    continue
                donor_stats[donor_id] = stats[donor_id]
                if exact_shape := stats[donor_id].lesion:
                    # An exact mix has one mix mask for each level, and `levels` holds 4 bytes for each.
                    distinct_mix_count += max(1, len(exact_shape.levels) // 4)
                else:
                    distinct_mix_count += UNLIMITED_MIX_COUNT
                if len(donor_stats) >= target_donor_count and distinct_mix_count >= 4 * mixes_per_host:
                    break
            preceding_count += host_id in lesions.donor_ids
            if donor_stats:
                pools[host_id] = DonorPool(request, lesions.options, stats[host_id], donor_stats, can_mirror)

    unassigned_ids, content = sorted(stats.keys() - pools.keys()), "lesion" if needs_lesion else "foreground"
    obstacles = Counter(
        find_obstacle(host_id, donor_id)
        for host_id in unassigned_ids[:MAX_LISTED_CASES]
        for donor_id in all_donor_ids
        if donor_id != host_id
    )
    causes = ", or ".join(obstacle for obstacle, _ in obstacles.most_common() if obstacle)
    reason = f"a host and its possible donors {causes}" if causes else f"no other case has a {content}"
    if not pools:
        raise DataError(f"{dataset.root}: no case has a donor; {reason}", remedies=[EXPAND_REMEDY])
    notices = list(lesions.notices)
    if len(sizes := Counter(clusters.values())) > 1:
        size_list = format_list([f"{size:,}" for _, size in sorted(sizes.items())])
        notices.append(
            Notice(
                f"cases are mixed only within {len(sizes)} clusters, of sizes {size_list}; inspect lists them"
            )
        )
    if non_donor_ids := sorted(stats.keys() - lesions.donor_ids):
        notices.append(Notice(f"no {content} to paste from {_format_cases(non_donor_ids)}"))
    if unassigned_ids:
        notices.append(WarningNotice(f"no donor for {_format_cases(unassigned_ids)}; {reason}"))
    return DonorAssignment(pools, clusters, notices, find_obstacle)


def _format_cases(case_ids: list[str]) -> str:
    return f"{format_count(len(case_ids), 'case')} ({format_list(case_ids, MAX_LISTED_CASES)})"


def is_leak_free(host_id: str, donor_id: str, lineage: Lineage, folds: Folds) -> bool:
    """Return whether two training cases are of different patients, and share a training set."""
    return not _find_leak(host_id, donor_id, lineage, folds)


def _find_leak(host_id: str, donor_id: str, lineage: Lineage, folds: Folds) -> str | None:
    """Return why a mix of two training cases would leak, as a predicate of both, or None."""
    host_origins, donor_origins = lineage.origins[host_id], lineage.origins[donor_id]
    if lineage.get_group_ids(host_origins) & lineage.get_group_ids(donor_origins):
        return "are near-duplicates or of one patient (a donor must be of another patient)"
    return None if folds.can_mix(host_origins + donor_origins) else "share no fold's training set"


def _compute_donor_count(dataset: Dataset, candidate_ids: list[str], caches_only_lesions: bool) -> int:
    """Return how many donors fit in their cache. With more, each host would decode all of them again."""
    entry_sizes = []
    for case_id in candidate_ids:
        stats, entry_bytes = dataset.stats[case_id], dataset.storage[case_id].decoded_bytes
        if caches_only_lesions and stats.label_extent:
            # The entry is the label's bounding box with a margin, and 10 bytes of distances and masks.
            start, stop = expand_box(
                stats.label_extent.box, (MAX_EXTRA_CONTEXT_VOXELS,) * 3, stats.grid.shape
            )
            voxel_count = math.prod(high - low for low, high in zip(start, stop, strict=True))
            entry_bytes = voxel_count * (entry_bytes // stats.grid.voxel_count + 10)
        entry_sizes.append(entry_bytes)
    cache = REGION_CACHE if caches_only_lesions else DECODED_CASES
    entry_count = cache.capacity * len(entry_sizes) // sum(entry_sizes)
    return min(max(entry_count - 2, MIN_DONOR_COUNT), MAX_DONOR_COUNT)


def check_soft_labels(dataset: Dataset, method: str, keeps_encoding: bool) -> None:
    """Raise `UsageError` if the soft labels of `method` would be ambiguous or cannot be stored."""
    foreground_ids = [class_id for class_id in dataset.training_class_ids if class_id != dataset.background]
    option = format_keyword("method", method)
    remedies = [Remedy("to paste boxes, which keeps the labels discrete", options={"method": "cutmix"})]
    if len(foreground_ids) > 1:
        raise UsageError(
            f"{option} blends labels, which needs one foreground class, but the labels have classes"
            f" {format_class_ids(foreground_ids)}",
            remedies=remedies,
        )
    if dataset.structures or dataset.training_cases[0].masks:
        raise UsageError(
            f"{option} blends one label per case, but the cases have several labels or additional masks",
            remedies=remedies,
        )
    for case in dataset.training_cases:
        encoding = dataset.storage[case.id].label
        is_png = formats.get_output_path(case.label or "").lower().endswith(".png")
        if is_png or encoding.band_count > 1 or encoding.has_palette or not keeps_encoding:
            target = case.label if keeps_encoding else "an nnU-Net dataset"
            raise UsageError(
                f"{option} writes soft labels as floats, which {target} cannot store", remedies=remedies
            )
