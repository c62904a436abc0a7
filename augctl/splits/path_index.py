"""Select files with the description's patterns, in time that does not grow with a list of plain names."""

from collections import defaultdict
from collections.abc import Iterable

from augctl.core.strings import normalize_name
from augctl.discovery.description import match_pattern
from augctl.splits.held_out import list_selectors


class PathIndex:
    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        """Index (path, key) `entries`. A key, such as a case id, selects its entry too."""
        self._keys_by_text: dict[str, set[str]] = defaultdict(set)
        for path, key in entries:
            for text in list_selectors(path, key):
                self._keys_by_text[normalize_name(text)].add(key)

    def select_keys(self, pattern: str) -> set[str]:
        if "*" not in pattern and "?" not in pattern:
            return set(self._keys_by_text.get(normalize_name(pattern), ()))
        return {
            key for text, keys in self._keys_by_text.items() if match_pattern(pattern, text) for key in keys
        }
