"""Find a short list of patterns that selects given cases, for a remedy to suggest."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from augctl.core.sample_names import strip_tags
from augctl.dataset.inventory import Inventory
from augctl.discovery.model import CaseFiles
from augctl.io.formats import split_extension
from augctl.splits.held_out import match_path

MAX_TRIED_PATTERNS = 12  # Each is matched against every case.


def make_skip_entry(case_ids: Collection[str], inventory: Inventory) -> dict[str, Any]:
    """Return the description's `skipped_cases` with `case_ids` added, or nothing if there are none."""
    if not case_ids:
        return {}
    patterns = find_case_patterns({*case_ids}, inventory.cases)
    return inventory.discovery.description.extend_entry("skipped_cases", patterns)


def find_case_patterns(case_ids: Collection[str], cases: Sequence[CaseFiles]) -> list[str]:
    """Return patterns that select `case_ids` and no other of `cases`. Names stand in where none fits."""
    # The description is applied before a series is split into frames, which have other ids.
    names = {case.id: strip_tags(case.id if case.frame is None else case.images[0]) for case in cases}
    remaining = [case for case in cases if case.id in case_ids]
    others = [case for case in cases if case.id not in case_ids]

    def list_candidates(case: CaseFiles) -> list[str]:
        name = names[case.id]
        suffixes = (f"*{name[match.start() :]}" for match in re.finditer(r"[-_. ]", name))
        prefixes = (f"{name[:length]}*" for length in range(1, len(name)))
        return list(dict.fromkeys([*case.images[0].split("/")[:-1], *suffixes, *prefixes]))

    def is_selected(pattern: str, case: CaseFiles) -> bool:
        return match_path(pattern, case.images[0], names[case.id])

    counts = Counter(itertools.chain.from_iterable(map(list_candidates, remaining)))
    for candidate in itertools.chain.from_iterable(map(list_candidates, others)):
        counts.pop(candidate, None)
    patterns = []
    for _ in range(MAX_TRIED_PATTERNS):
        if not counts or max(counts.values()) < 2:
            break
        pattern = max(counts, key=lambda candidate: (counts[candidate], len(candidate)))
        del counts[pattern]
        if not any(is_selected(pattern, case) for case in others):
            patterns.append(pattern)
            remaining = [case for case in remaining if not is_selected(pattern, case)]
            counts &= Counter(itertools.chain.from_iterable(map(list_candidates, remaining)))
    # An id may also be the name of another case's file or directory.
    other_names = {text for case in others for text in split_extension(case.images[0])[0].split("/")}
    for case in remaining:
        patterns.append(strip_tags(case.images[0]) if names[case.id] in other_names else names[case.id])
    return list(dict.fromkeys(patterns))
