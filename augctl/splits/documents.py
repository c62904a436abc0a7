"""Find the tables, lists and JSON files that refer to cases, and report those that cannot be used."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import replace
from dataclasses import dataclass, field

from augctl.core.errors import DataError
from augctl.core.notices import Notice
from augctl.core.remedies import Remedy
from augctl.core.reports import make_warning
from augctl.core.strings import format_list, has_digit, split_words
from augctl.discovery.description import ColumnRole, Description, match_pattern
from augctl.discovery.layouts import names
from augctl.discovery.layouts.names import TRAINVAL, find_split_word
from augctl.discovery.model import AUGMENTED_KEY, TEST, TRAIN, VAL, PairsTable
from augctl.discovery.tree import CLASS_LIST_PATTERN, CREDIT_FILE_PATTERN, DATASET_FILE, SPLITS_FILE
from augctl.io import tables
from augctl.io.formats import split_extension
from augctl.io.tables import Table, TableFile
from augctl.io.text import DocumentError
from augctl.splits import case_tables, columns
from augctl.splits.case_index import CaseIndex, CaseMatch, MatchLevel
from augctl.splits.case_tables import CaseTable, Roles, suggest_roles
from augctl.splits.columns import HELD_OUT_WORD, UNKNOWN_SPLIT, normalize_heading
from augctl.splits.directories import is_identifier_name
from augctl.splits.subtables import find_subtables

SPLIT_NAME = re.compile(r"\b(split|k?fold|partition)s?\b")
SPREADSHEET_EXTENSIONS = (*tables.CSV_EXTENSIONS, *tables.WORKBOOK_EXTENSIONS)
UNSUPPORTED_EXTENSIONS = (".yaml", ".yml", ".pkl", ".pickle", ".jsonl", ".parquet", ".npy", ".npz", ".mat")


@dataclass
class DocumentScan:
    tables: list[CaseTable] = field(default_factory=list)  # tables that specify a split, a fold or a group
    unused_tables: list[CaseTable] = field(default_factory=list)  # tables that only refer to cases
    notices: list[Notice] = field(default_factory=list)
    errors: list[DataError] = field(default_factory=list)  # Each stops a run, and starts with a path in DATA.


def select_documents(paths: Sequence[str], description: Description) -> list[str]:
    """Return the `paths` that may describe several cases: all but sidecars, licences and class lists."""
    image_stems = {stem for stem, extension in map(split_extension, paths) if extension}
    numbered_stems = {name for name in map(posixpath.basename, image_stems) if has_digit(name)}

    def is_sidecar(path: str) -> bool:
        has_image_stem = _get_stem(path) in numbered_stems and not SPLIT_NAME.search(normalize_heading(path))
        return has_image_stem or posixpath.splitext(path)[0] in image_stems

    selected = [
        path
        for path in paths
        if path.lower().endswith((*tables.EXTENSIONS, *UNSUPPORTED_EXTENSIONS))
        and not (
            is_sidecar(path)
            or path.lower() == SPLITS_FILE
            or CREDIT_FILE_PATTERN.fullmatch(path)
            or CLASS_LIST_PATTERN.fullmatch(path)
        )
        and not any(match_pattern(pattern, path, *path.split("/")) for pattern in description.ignored_tables)
    ]
    # If sibling directories have lists for several tasks, as in VOC, use only those for segmentation.
    list_directories = {posixpath.dirname(path) for path in selected if find_split_word(_get_stem(path))}
    segmentation = {
        path
        for path in list_directories
        if "/" in path and names.infer_role(posixpath.basename(path)) == "label"
    }
    parents = set(map(posixpath.dirname, segmentation))
    other_tasks = {path for path in list_directories - segmentation if posixpath.dirname(path) in parents}
    return [path for path in selected if posixpath.dirname(path) not in other_tasks]


def _get_stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _is_tabular(path: str) -> bool:
    """Return whether `path` names a data table. Other text and JSON files may be notes or settings."""
    return path.lower().endswith(SPREADSHEET_EXTENSIONS) or bool(SPLIT_NAME.search(normalize_heading(path)))


def is_split_document(path: str) -> bool:
    return bool(SPLIT_NAME.search(normalize_heading(path)) or find_split_word(_get_stem(path)))


def make_ignore_remedy(*paths: str) -> Remedy:
    return Remedy("correct it or, to disregard it", {"ignored_tables": list(paths)})


def _has_unrelated_numbers(table: Table, column: int) -> bool:
    """Return whether `column` has only integers, under a JSON key that refers to neither cases nor splits."""
    if table.headings is None or not table.keys or not isinstance(key := table.keys[-1], str):
        return False
    words = normalize_heading(key).removesuffix("s")
    if not words or columns.is_known_heading(words) or find_split_word(key) or HELD_OUT_WORD.search(words):
        return False
    return all(row.cells[column].isdecimal() for row in table.rows)


def scan_documents(
    paths: Iterable[str],
    read_content: Callable[[str], bytes],
    index: CaseIndex,
    description: Description,
    pairs: PairsTable | None = None,
) -> DocumentScan:
    """Parse the documents at `paths` and match their tables to the cases in `index`."""
    scanner = _DocumentScanner(index, description)
    if pairs:
        scanner.add_pairs(pairs)
    case_counts = Counter(posixpath.dirname(case.images[0]) for case in index.cases)
    for path in paths:
        is_in_case_directory = "/" in path and case_counts[posixpath.dirname(path)] == 1 < len(index.cases)
        if not (is_in_case_directory or (pairs and path == pairs.path)):
            scanner.add_document(path, read_content)
    return scanner.scan


class _DocumentScanner:
    def __init__(self, index: CaseIndex, description: Description) -> None:
        self._index, self._description, self.scan = index, description, DocumentScan()
        self._has_held_out = any(case.split != TRAIN for case in index.cases)
        self._image_directories = {name for case in index.cases for name in case.images[0].split("/")[:-1]}

    def _report_unusable(self, path: str, reason: str, is_fatal: bool = False) -> None:
        remedy = make_ignore_remedy(path)
        if is_fatal:
            cause = f"{path}: {reason}, and it may specify held-out cases"
            self.scan.errors.append(DataError(cause, remedies=[remedy]))
        else:
            self.scan.notices.append(make_warning(f"{path} is not used: {reason}", remedy))

    def add_pairs(self, pairs: PairsTable) -> None:
        [table], cases_by_id = pairs.file.tables, {case.id: case for case in self._index.cases}
        matches = [
            CaseMatch((cases_by_id[case_id],), MatchLevel.CASE) if case_id in cases_by_id else None
            for case_id in pairs.case_ids
        ]
        headings, header_row_count = pairs.headings, pairs.header_row_count
        detected_roles = case_tables.detect_roles(headings, table.rows[header_row_count:])
        roles = self._override_roles(headings, detected_roles)
        roles |= dict.fromkeys(pairs.name_columns, "case")
        case_table = CaseTable(
            pairs.path, pairs.file, table, headings, header_row_count, pairs.name_columns[0], matches, roles
        )
        self.scan.tables.append(self._check_columns(case_table))

    def add_document(self, path: str, read_content: Callable[[str], bytes]) -> None:
        if path.lower().endswith(UNSUPPORTED_EXTENSIONS):
            if SPLIT_NAME.search(normalize_heading(_get_stem(path))):
                self._report_unusable(path, "augctl reads splits from CSV, Excel, text and JSON only")
            return
        try:
            file = tables.parse_tables(path, read_content(path), self._index.score_cell, find_split_word)
        except DocumentError as error:
            is_fatal = path.lower().endswith(tables.CSV_EXTENSIONS) or is_split_document(path)
            self._report_unusable(path, error.reason, is_fatal)
            return
        if not any(table.rows for table in file.tables) and file.json_value is None:
            self._report_empty(path)
        for table in file.tables:
            # Skip a JSON object whose key is a case id, because it describes only that case.
            keys = (key for key in map(str, table.keys[:-1]) if not key.isdecimal())
            if table.rows and MatchLevel.CASE not in map(self._index.score_cell, keys):
                try:
                    self._add_table(path, file, table, self._infer_table_split(path, table))
                except DataError as error:
                    self.scan.errors.append(error)

    def _report_empty(self, path: str) -> None:
        if is_split_document(path) or ("/" not in path and _is_tabular(path)):
            self._report_unusable(path, "it is empty")

    def _override_roles(self, headings: Sequence[str], roles: Roles) -> Roles:
        overrides = case_tables.get_role_overrides(headings, self._description.columns)
        return dict(sorted((roles | overrides).items()))

    def _add_table(self, path: str, file: TableFile, table: Table, implied_split: str | None) -> None:
        headings, header_row_count = case_tables.find_header(table, self._index)
        if not (body := table.rows[header_row_count:]):
            self._report_empty(path)
            return
        detected_roles = case_tables.detect_roles(headings, body)
        subtables = list(find_subtables(table, headings, body, detected_roles, implied_split, self._index))
        if subtables:
            for subtable in subtables:
                self._add_table(path, file, *subtable)
            return
        roles = self._override_roles(headings, detected_roles)
        is_mapping = body[0].paths[:1] == (None,)
        key_headings = headings[:1] if is_mapping else headings
        key_column = case_tables.find_key_column(path, key_headings, body, roles, self._index)
        if _has_unrelated_numbers(table, key_column or 0):
            return
        if key_column is None:
            self._report_unmatched(path, {*roles.values()}, None if is_mapping else implied_split)
            return
        matches = case_tables.match_rows(path, body, key_column, implied_split, self._index)
        if roles.get(key_column) == "patient":
            # A patient's row also applies to samples, even if the patient has the same name as their host.
            matches = [
                match and CaseMatch(match.cases, min(match.level, MatchLevel.PATIENT)) for match in matches
            ]
        elif key_column in roles:  # A key column such as `case_id` does not define groups.
            roles[key_column] = "case"
        if implied_split == TRAIN and {"split", "fold"} & {*roles.values()}:
            implied_split = TRAINVAL
        json_key = str(table.keys[-1]) if implied_split == UNKNOWN_SPLIT else ""
        is_patient_file = columns.PATIENT_HEADING.fullmatch(normalize_heading(_get_stem(path)))
        case_table = CaseTable(path, file, table, headings, header_row_count, key_column, matches)
        if json_key and (is_patient_file or is_identifier_name(json_key)):
            self.scan.tables.append(replace(case_table, implied_patient=json_key))
            return
        is_writable = file.is_writable and table in file.tables
        case_table = replace(case_table, roles=roles, implied_split=implied_split, is_writable=is_writable)
        is_used = implied_split not in (None, UNKNOWN_SPLIT) or {*roles.values()} - {"case", "ignore"}
        (self.scan.tables if is_used else self.scan.unused_tables).append(self._check_columns(case_table))

    def _report_unmatched(self, path: str, roles: set[ColumnRole], implied_split: str | None) -> None:
        reason = f"it matches no case of DATA ({format_list((case.id for case in self._index.cases), 2)})"
        if _is_tabular(path) and roles - {"case", "ignore"}:
            is_fatal = bool(roles & {"split", "fold"}) and not self._has_held_out
            self._report_unusable(path, reason, is_fatal)
        elif implied_split in (VAL, TEST) and not self._has_held_out and path.lower() != DATASET_FILE:
            self._report_unusable(path, reason)

    def _infer_table_split(self, path: str, table: Table) -> str | None:
        """Return the split implied by the innermost JSON key, sheet name, file name or directory."""
        *directories, _ = path.split("/")
        texts = [*(name for name in directories if name not in self._image_directories), _get_stem(path)]
        keys = [key for key in table.keys if isinstance(key, str)]
        if keys == [AUGMENTED_KEY]:
            return TRAINVAL
        is_plain_list = len(table.rows[0].cells) == 1 or not path.lower().endswith(SPREADSHEET_EXTENSIONS)
        for text in reversed((*texts, *keys)):
            if split := find_split_word(text):
                return split
            if is_plain_list and HELD_OUT_WORD.search(normalize_heading(text)):
                return TEST
        words = [word for text in (*texts, *map(str, table.keys)) for word in split_words(text)]
        if {"fold", "folds"} & {*words} and words[-1].isdigit() and len(table.rows[0].cells) < 3:
            return VAL
        return UNKNOWN_SPLIT if keys and table.headings == ("",) else None

    def _check_columns(self, table: CaseTable) -> CaseTable:
        """Resolve competing split columns, and record an error for each unused column with split names."""
        table = self._choose_split_columns(table)
        for column in table.unused_columns:
            cells = {cell for cell in table.get_cells(column) if not has_digit(cell)}
            if words := sorted(filter(case_tables.is_split_word, cells)):
                self._report_split_column(
                    table, column, f"contains the split names {format_list(words)} among other values"
                )
        return table

    def _report_split_column(self, table: CaseTable, column: int, reason: str) -> None:
        remedies = suggest_roles(
            table.headings, column, split="if it specifies the split", ignore="if it does not"
        )
        self.scan.errors.append(DataError(f"{table.describe_column(column)} {reason}", remedies=remedies))

    def _choose_split_columns(self, table: CaseTable) -> CaseTable:
        """Keep one of several split columns that are not per fold, preferring the heading `split`."""
        headings, roles = table.headings, dict(table.roles)
        overrides = case_tables.get_role_overrides(headings, self._description.columns)
        candidates = [
            column
            for column in table.get_columns("split")
            if not (has_digit(headings[column]) or names.parse_split(headings[column]))
        ]
        candidates.sort(
            key=lambda column: not columns.SPLIT_HEADING.fullmatch(normalize_heading(headings[column]))
        )
        for column in (column for column in candidates[1:] if column not in overrides):
            roles[column] = "ignore"
            split_pairs = zip(table.get_splits(candidates[0]), table.get_splits(column), strict=True)
            if any(
                chosen in (TRAIN, TRAINVAL, None) and other in (VAL, TEST) for chosen, other in split_pairs
            ):
                self._report_split_column(
                    table, column, f"holds out cases that '{headings[candidates[0]]}' does not"
                )
        return replace(table, roles=roles)
