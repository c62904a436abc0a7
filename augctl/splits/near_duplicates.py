"""Find near-duplicates: cases whose images are copies of each other, or views that overlap by half or more.

An index of keypoints proposes a few pairs per case, and each pair is aligned and compared on its own.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import numpy as np

from augctl.analysis.similarity import are_near_duplicates
from augctl.analysis.thumbnail import decode_signature
from augctl.core.cache import Caches
from augctl.core.grid import Array
from augctl.core.grouping import group_by_key
from augctl.parallel.pool import Pool
from augctl.splits.descriptor_index import DescriptorIndex
from augctl.splits.thumbnail_correlation import ThumbnailCorrelator

type PairPredicate = Callable[[str, str], bool]
# Pairs come in order of their votes. After this many consecutive misses the votes are at the dataset's chance
# level, and only mutual best matches are still compared.
MAX_MISSES = 200
MIN_PARALLEL_PAIRS, MAX_BATCH_PAIRS = 4, 64


def find_near_duplicates(
    signatures: Mapping[str, bytes],
    are_distinct: PairPredicate = lambda first, second: False,
    pool: Pool | None = None,
) -> tuple[tuple[str, ...], ...]:
    """Return the sorted sets of two or more names that are linked as near-duplicates, transitively.

    A case with an empty signature is never linked. A pair for which `are_distinct` is true is not linked
    directly; it is called with the names in sorted order. The result does not depend on `pool`.
    """
    names = sorted(name for name, encoded in signatures.items() if encoded)
    sets: list[list[str]] = []
    names_by_ndim = group_by_key(names, lambda name: decode_signature(signatures[name]).cells.ndim)
    for comparable in names_by_ndim.values():
        groups = _group_identical(comparable, signatures, are_distinct)
        _merge_similar(groups, comparable, signatures, are_distinct, pool)
        sets += group_by_key(comparable, dict(zip(comparable, groups.tolist(), strict=True)).get).values()
    return tuple(sorted(tuple(members) for members in sets if len(members) > 1))


def _group_identical(
    names: Sequence[str], signatures: Mapping[str, bytes], are_distinct: PairPredicate
) -> Array:
    """Return a group id per name, shared by equal signatures even if they have too little detail to align."""
    groups = np.arange(len(names))
    for unvisited in group_by_key(range(len(names)), lambda case: signatures[names[case]]).values():
        pending: list[int] = []
        while unvisited:  # A graph search, in which two cases are adjacent unless they are distinct.
            case = (pending or unvisited).pop()
            linked = {other for other in unvisited if not are_distinct(*sorted((names[case], names[other])))}
            groups[list(linked)] = groups[case]
            pending += linked
            unvisited = [other for other in unvisited if other not in linked]
    return groups


def _compare_signatures(pair: tuple[bytes, bytes], caches: Caches) -> bool:
    return bool(are_near_duplicates(*map(decode_signature, pair)))


def _compare_pairs(pairs: Sequence[tuple[bytes, bytes]], pool: Pool | None) -> list[bool]:
    if not pool or len(pairs) < MIN_PARALLEL_PAIRS:
        return [_compare_signatures(pair, Caches()) for pair in pairs]
    return list(pool.map_tasks(_compare_signatures, pairs, bool, task_type=tuple[bytes, bytes]))


def _merge_similar(
    groups: Array,
    names: Sequence[str],
    signatures: Mapping[str, bytes],
    are_distinct: PairPredicate,
    pool: Pool | None,
) -> None:
    """Update `groups` in place. Merged groups are queried again, as their members masked other matches."""
    # Identical signatures in one group would only repeat each other's comparisons.
    keys = zip(groups.tolist(), map(signatures.get, names), strict=True)
    cases = list({key: case for case, key in enumerate(keys)}.values())
    encoded = [signatures[names[case]] for case in cases]
    decoded = list(map(decode_signature, encoded))
    index, correlator = DescriptorIndex(decoded), ThumbnailCorrelator(decoded)
    is_queried, compared = np.ones(len(cases), bool), set[tuple[int, int]]()

    def needs_comparison(pair: list[int]) -> bool:
        """Once this is false for a pair, it stays false for the rest of the query."""
        first, second = pair
        case, other = sorted((cases[first], cases[second]))
        is_mutual = best_matches.get(first, second) == second and best_matches.get(second, first) == first
        is_known = groups[case] == groups[other] or (first, second) in compared
        return (
            not is_known
            and (miss_count < MAX_MISSES or is_mutual)
            and not are_distinct(names[case], names[other])
        )

    while is_queried.any():
        merged, miss_count = [], 0
        pairs = index.propose_pairs(groups[cases], is_queried)
        best_matches, pending = dict(reversed(pairs)), filter(needs_comparison, map(sorted, pairs))
        # A match may make later comparisons needless, so a batch grows only while there are none.
        while batch := list(islice(pending, min(max(1, miss_count), MAX_BATCH_PAIRS))):
            results = _compare_pairs([(encoded[first], encoded[second]) for first, second in batch], pool)
            for (first, second), is_similar in zip(batch, results, strict=True):
                if not needs_comparison([first, second]):
                    continue
                compared.add((first, second))
                if is_similar or correlator.are_copies(decoded[first], decoded[second]):
                    case, other = sorted((cases[first], cases[second]))
                    groups[groups == groups[other]] = groups[case]
                    merged.append(case)
                    miss_count = 0 if miss_count < MAX_MISSES else miss_count
                else:
                    miss_count += 1
        is_queried = np.bincount(groups[merged], minlength=len(groups))[groups[cases]] > 0
