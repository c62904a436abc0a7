"""Remove the cases that the user omitted from the documents that are copied to OUT."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from augctl.core import limits
from augctl.core.notices import Notice
from augctl.core.strings import format_list, has_digit, normalize_name
from augctl.discovery.layouts import names
from augctl.discovery.layouts.dataset_json import METADATA_KEYS
from augctl.discovery.model import ByteRanges, CaseFiles
from augctl.io.tables import CSV_EXTENSIONS, WORKBOOK_EXTENSIONS, parse_tables
from augctl.io.text import decode_text, format_json
from augctl.splits.case_selection import CaseSelection
from augctl.splits.lineage import Lineage

type Tokens = tuple[str, ...]


def _tokenize_text(text: str) -> Tokens:
    return tuple(re.findall(r"[^\W_]+", normalize_name(text)))


class _NameMatcher:
    """Searches text for the names of cases or patients, as sequences of tokens."""

    def __init__(self, spellings: Iterable[str], excluded_names: Collection[Tokens] = ()) -> None:
        self.names = set(filter(None, map(_tokenize_text, spellings))).difference(excluded_names)
        self._token_counts = set(map(len, self.names))

    def has_match(self, text: str, is_prose: bool = False) -> bool:
        """Return whether `text` contains a name. With `is_prose`, a single number or letter is no match."""
        tokens = _tokenize_text(text)
        return any(
            tokens[start : start + length] in self.names
            and not (is_prose and length == 1 and (tokens[start].isdigit() or len(tokens[start]) == 1))
            for length in self._token_counts
            for start in range(len(tokens))
        )


def _list_case_names(cases: Sequence[CaseFiles], lineage: Lineage) -> list[str]:
    """Return the id, the patient and the file stems of each case."""
    patients = lineage.all_patients
    return [
        name
        for case in cases
        for name in (case.id, case.patient or "", patients.get(case.id, ""), *map(names.get_stem, case.files))
    ]


@dataclass(frozen=True)
class Redaction:
    """The documents that can be copied to OUT without revealing the omitted cases."""

    documents: tuple[str, ...]
    # The byte ranges and their content, by path, for each document that is only partly copied.
    partial_copies: Mapping[str, tuple[ByteRanges, bytes]] = field(default_factory=dict)
    notices: tuple[Notice, ...] = ()
    omitted_names: _NameMatcher | None = None

    @property
    def is_active(self) -> bool:
        return self.omitted_names is not None

    def redact_json(self, text: str) -> str:
        """Remove the omitted cases from rewritten JSON. The case lists already exclude them."""
        if not self.omitted_names:
            return text
        content = json.loads(text)
        if isinstance(content, dict):
            content = {
                key: value if key in METADATA_KEYS else _remove_omitted_entries(value, self.omitted_names)
                for key, value in content.items()
                if key in METADATA_KEYS or not _is_omitted_entry(key, value, self.omitted_names)
            }
        return format_json(content)


def redact_documents(
    root: Path,
    paths: Sequence[str],
    rewritten_paths: Collection[str],
    selection: CaseSelection,
    lineage: Lineage,
) -> Redaction:
    """Keep the selected cases' rows of each CSV file, and drop other documents that name an omitted case."""
    if not (selection.omitted_cases or selection.omitted_files):
        return Redaction(tuple(paths))
    selected_names = _NameMatcher(_list_case_names(selection.cases, lineage))
    # Names that a selected case also has, such as its patient or `flair`, do not count as omitted.
    spellings = _list_case_names(selection.omitted_cases, lineage)
    spellings += map(names.get_stem, selection.omitted_files)
    omitted_names = _NameMatcher(spellings, selected_names.names)
    documents: list[str] = []
    dropped_paths: list[str] = []
    partial_copies = {}
    for path in paths:
        if path in rewritten_paths:
            documents.append(path)
            continue
        content = None if omitted_names.has_match(path) else _read_searchable_content(root / path)
        if content is None:
            is_safe = False
        elif path.lower().endswith(CSV_EXTENSIONS):
            ranges = _find_selected_rows(content, selected_names, omitted_names)
            if is_safe := bool(ranges):
                partial_copies[path] = ranges, b"".join(content[start:stop] for start, stop in ranges)
        else:
            is_prose = not path.lower().endswith(".json")
            is_safe = not omitted_names.has_match(decode_text(path, content), is_prose)
        (documents if is_safe else dropped_paths).append(path)
    messages = []
    if partial_copies:
        messages.append(
            f"only the rows of the selected cases are copied from {format_list(partial_copies, 3)}"
        )
    if dropped_paths:
        messages.append(f"not copied, because they may refer to omitted cases: {format_list(dropped_paths)}")
    return Redaction(tuple(documents), partial_copies, tuple(map(Notice, messages)), omitted_names)


def _read_searchable_content(path: Path) -> bytes | None:
    """Return the content of `path`, or None if it is a workbook, is missing or is too large."""
    is_text = path.suffix.lower() not in WORKBOOK_EXTENSIONS and path.is_file()
    return path.read_bytes() if is_text and path.stat().st_size <= limits.MAX_TEXT_BYTES else None


def _is_omitted_entry(key: str, value: Any, omitted: _NameMatcher) -> bool:
    return omitted.has_match(key) or (isinstance(value, str) and omitted.has_match(value, is_prose=True))


def _remove_omitted_entries(value: Any, omitted: _NameMatcher) -> Any:
    """Return the JSON `value` without the entries that name an omitted case."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not _is_omitted_entry(key, item, omitted)}
        return {key: _remove_omitted_entries(item, omitted) for key, item in kept.items()}
    if isinstance(value, list):
        return [
            item
            for item in value
            if not omitted.has_match(json.dumps(item, ensure_ascii=False), is_prose=True)
        ]
    return value


def _find_selected_rows(
    content: bytes, selected_names: _NameMatcher, omitted_names: _NameMatcher
) -> ByteRanges:
    """Return the byte ranges of a table's header and selected rows, or () if no column names a case.

    A row is kept only if it matches a selected case, because an unmatched name may be another spelling of an
    omitted one.
    """
    rows = _parse_rows(content)
    known_names = selected_names.names | omitted_names.names
    columns = itertools.zip_longest(*rows.values(), fillvalue=())
    key_cells: Sequence[Tokens] = max(columns, key=lambda cells: len({*cells} & known_names), default=())
    first_case_index = next((index for index, name in enumerate(key_cells) if name in known_names), None)
    if first_case_index is None:
        return ()
    ranges = []
    for row_index, ((byte_range, cells), name) in enumerate(zip(rows.items(), key_cells, strict=True)):
        is_header = row_index < first_case_index and not has_digit("".join(name))
        if (is_header or name in selected_names.names) and not any(
            omitted_names.has_match(" ".join(cell), is_prose=True) for cell in cells
        ):
            ranges.append(byte_range)
    return tuple(ranges)


def _parse_rows(content: bytes) -> dict[tuple[int, int], list[Tokens]]:
    """Return each row's tokenized cells by its byte range. Copying byte ranges preserves the encoding."""
    if b"\0" in content:  # UTF-16 text cannot be split at newline bytes.
        return {}
    offsets = [0, *itertools.accumulate(map(len, content.splitlines(keepends=True)))]
    return {
        (offsets[row.line_range[0]], offsets[row.line_range[1]]): [
            _tokenize_text(names.get_stem(cell)) for cell in row.cells
        ]
        for row in parse_tables(".csv", content).tables[0].rows
    }
