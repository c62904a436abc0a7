"""The cases that the description's `distinct` key declares not to be near-duplicates."""

from collections import defaultdict
from collections.abc import Sequence

from augctl.core.sample_names import parse_ancestry
from augctl.discovery.model import CaseFiles
from augctl.splits.held_out import select_case_ids


class DistinctCases:
    def __init__(self, entries: Sequence[Sequence[str]], cases: Sequence[CaseFiles]) -> None:
        """Resolve `entries`, each of which is a list of patterns.

        An entry with one pattern exempts its cases from the search. In an entry with several, cases that
        match different patterns are distinct from each other.
        """
        self.exempt_ids: set[str] = set()
        # For each original, the index of the pattern that it matches, by entry index.
        self._pattern_indices: dict[str, dict[int, int]] = defaultdict(dict)
        for entry_index, patterns in enumerate(entries):
            for pattern_index, pattern in enumerate(patterns):
                case_ids = select_case_ids(pattern, cases)
                originals = {parse_ancestry(case_id).original for case_id in case_ids}
                for original in originals:
                    self._pattern_indices[original][entry_index] = pattern_index
                if len(patterns) == 1:
                    self.exempt_ids.update(case_ids, originals)

    def are_distinct(self, first: str, second: str) -> bool:
        if first in self.exempt_ids or second in self.exempt_ids:
            return True
        indices, others = self._pattern_indices.get(first, {}), self._pattern_indices.get(second, {})
        return any(indices[entry] != others[entry] for entry in indices.keys() & others.keys())
