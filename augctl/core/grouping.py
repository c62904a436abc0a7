"""Group items by a key, and merge sets that overlap."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def group_by_key[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def merge_overlapping_sets(name_sets: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
    """Merge the sets that share a name, transitively. The sets and the names in each are returned sorted."""
    group_by_name: dict[str, set[str]] = {}
    for names in name_sets:
        groups = (group_by_name.setdefault(name, {name}) for name in names)
        merged, *others = sorted(groups, key=len, reverse=True)
        for other in others:
            if other is not merged:
                merged |= other
                group_by_name |= dict.fromkeys(other, merged)
    distinct_groups = {id(group): group for group in group_by_name.values()}.values()
    return tuple(sorted(tuple(sorted(group)) for group in distinct_groups))
