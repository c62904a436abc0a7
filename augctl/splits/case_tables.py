"""Match a table to the cases: detect its header, its key column and the roles of its other columns."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from augctl.core.errors import DataError
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list, has_digit, normalize_name
from augctl.discovery.description import ColumnRole
from augctl.discovery.layouts.names import TRAINVAL, parse_split
from augctl.discovery.model import TEST, TRAIN, VAL
from augctl.io.tables import Row, Table, TableFile
from augctl.splits import columns
from augctl.splits.case_index import CaseIndex, CaseMatch, MatchLevel, normalize_cell
from augctl.splits.columns import UNKNOWN_SPLIT, is_missing, normalize_heading, parse_fold

# These values are judgements, not measurements.
MAX_HEADER_ROWS = 20  # The header is searched for in this many rows, which allows for titles above it.
# The maximum count of distinct values in a split column. One with more, such as train_1 to train_85, has ids.
MAX_SPLIT_VALUES = 12
# The weight of each match in a candidate key column of integers, relative to a match by name. Integers match
# case numbers by chance, and a row index always does, so it is chosen only if no other column matches.
INTEGER_KEY_WEIGHT = 0.5
ROW_INDEX_KEY_WEIGHT = 0.01
type Roles = dict[int, ColumnRole]  # by column index


@dataclass(frozen=True, eq=False)
class CaseTable:
    """A table whose rows refer to cases or patients."""

    path: str
    file: TableFile
    table: Table
    headings: tuple[str, ...]
    header_row_count: int  # including title rows
    key_column: int
    matches: list[CaseMatch | None]  # one for each row below the header
    roles: Roles = field(default_factory=dict)
    implied_split: str | None = None  # the split of all rows, implied by the table's name
    is_writable: bool = True
    implied_patient: str = ""  # the patient of all rows, implied by the table's JSON key

    @property
    def body(self) -> list[Row]:
        return self.table.rows[self.header_row_count :]

    @cached_property
    def case_ids(self) -> list[list[str]]:
        """The ids of the matched cases, for each row of `body`."""
        return [[case.id for case in match.cases] if match else [] for match in self.matches]

    @property
    def has_patient_keys(self) -> bool:
        return any(match and match.level != MatchLevel.CASE for match in self.matches)

    @property
    def unused_columns(self) -> set[int]:
        return set(range(len(self.headings))) - {self.key_column, *self.roles}

    def get_columns(self, *roles: ColumnRole) -> list[int]:
        return [column for column, role in self.roles.items() if role in roles]

    def get_cells(self, column: int) -> list[str]:
        return [normalize_cell(row.cells[column]) for row in self.body]

    def get_splits(self, column: int | None) -> list[str | None]:
        """Return the split of each row of `body`, from `column`, or from the table's name if it is None."""
        if column is None:
            return [self.implied_split] * len(self.body)
        cells = self.get_cells(column)
        if flag_split := _get_flag_split(self.headings[column], cells):
            unflagged_split = UNKNOWN_SPLIT if flag_split == TRAIN else TRAINVAL
            return [flag_split if columns.BOOLEANS[cell.lower()] else unflagged_split for cell in cells]
        fold_labels = self.get_fold_labels(column) if self.roles[column] == "fold" else []
        split_by_cell: dict[str, str | None] = {
            cell: None if is_missing(cell) or (fold_labels and cell == "-1") else UNKNOWN_SPLIT
            for cell in cells
        }
        split_by_cell |= {cell: split for cell in split_by_cell if (split := parse_split(cell))}
        return list(map((split_by_cell | dict.fromkeys(fold_labels, TRAINVAL)).get, cells))

    def get_fold_labels(self, column: int) -> list[str]:
        """Return the distinct values of a fold column that identify a fold, in fold order."""
        cells = {cell for cell in set(self.get_cells(column)) if not (is_missing(cell) or parse_split(cell))}
        numbers = {cell: number for cell in cells if (number := parse_fold(cell)) is not None}
        return sorted(numbers, key=lambda cell: (numbers[cell], cell)) or sorted(cells - {"-1"})

    def describe_column(self, column: int) -> str:
        return f"{self.path}: column '{get_column_name(self.headings, column)}'"


def get_column_name(headings: Sequence[str], column: int) -> str:
    """Return a column's name in the description: its heading, or its 1-based index if it has none."""
    return headings[column] or str(column + 1)


def suggest_roles(headings: Sequence[str], column: int, **conditions: str) -> list[Remedy]:
    """Return a remedy for each keyword, which is a role of `column` with the condition for choosing it."""
    name = get_column_name(headings, column)
    return [Remedy(condition, {"columns": {name: role}}) for role, condition in conditions.items()]


def find_header(table: Table, index: CaseIndex) -> tuple[tuple[str, ...], int]:
    """Return the headings, which are empty strings if there is no header, and the header row count."""
    if table.headings is not None:
        return table.headings, 0
    scores = {}
    for row_index, row in enumerate(table.rows[:MAX_HEADER_ROWS]):
        # The header ends at the first row that matches a case. A known heading such as `patient` may also
        # match a directory, so such a row needs a matching cell with a digit, such as `patient5`.
        known_count = sum(map(columns.is_known_heading, row.cells))
        if any(index.score_cell(cell) and (not known_count or has_digit(cell)) for cell in row.cells):
            break
        if not any(cell.isdecimal() for cell in row.cells) or known_count:
            scores[row_index] = min(known_count, 2), sum(map(bool, row.cells)), -row_index
    if not scores:
        return ("",) * len(table.rows[0].cells), 0
    # A title has fewer cells than the header, and may also contain a known heading.
    header_index = max(scores, key=lambda row_index: (scores[row_index][1] > 1, *scores[row_index]))
    return table.rows[header_index].cells, header_index + 1


def get_role_overrides(headings: Sequence[str], roles_by_name: Mapping[str, ColumnRole]) -> Roles:
    """Return the roles that the description's `columns` specifies, by column index."""
    keys = (normalize_name(get_column_name(headings, column)) for column in range(len(headings)))
    return {column: roles_by_name[key] for column, key in enumerate(keys) if key in roles_by_name}


def detect_roles(headings: Sequence[str], body: Sequence[Row]) -> Roles:
    """Return the roles of the columns that have a recognized one."""
    roles = {
        column: _detect_role(heading, [normalize_cell(row.cells[column]) for row in body])
        for column, heading in enumerate(headings)
    }
    return {column: role for column, role in roles.items() if role}


def _get_flag_split(heading: str, cells: Sequence[str]) -> str | None:
    """Return the split of a boolean column such as `is_test`, or None for any other column."""
    return parse_split(heading) if all(cell.lower() in columns.BOOLEANS for cell in cells) else None


def is_split_word(cell: str) -> bool:
    """Return whether `cell` names a split. `valid` is excluded, as it is more often a quality rating."""
    return bool(parse_split(cell)) and cell.lower() != "valid"


def _detect_role(heading: str, cells: Sequence[str]) -> ColumnRole | None:
    words, filled_cells = normalize_heading(heading), [cell for cell in cells if not is_missing(cell)]
    if not (values := set(filled_cells)):
        return None
    has_split_words = len(values) <= MAX_SPLIT_VALUES and any(map(parse_split, values))
    fold_values = [value for value in values if parse_fold(value) is not None]
    if columns.FOLD_HEADING.fullmatch(words) and len(values) > 1 and (fold_values or not has_split_words):
        return "fold"
    if sum(value.lower().startswith("fold") for value in fold_values) > 1:
        return "fold"
    split_headings = columns.SPLIT_HEADING, columns.SUBSET_HEADING, columns.FOLD_HEADING
    if words in ("split", "partition") or _get_flag_split(heading, cells):
        return "split"
    if has_split_words and (
        any(pattern.fullmatch(words) for pattern in split_headings)
        or 2 * sum(map(is_split_word, filled_cells)) >= len(filled_cells)
    ):
        return "split"
    if columns.PATIENT_HEADING.fullmatch(words):
        return "patient"
    # Under `study` or `case`, values without digits name a data source or a diagnosis, not a group.
    has_ids = "video" in words or re.search(r"\d", "".join(values))
    return "group" if has_ids and columns.GROUP_HEADING.fullmatch(words) else None


def find_key_column(
    path: str, headings: Sequence[str], body: Sequence[Row], roles: Roles, index: CaseIndex
) -> int | None:
    """Return the index of the column that matches the most cases or patients, or None if none matches.

    Headings are used only to break ties and to reject columns that match by coincidence.
    """
    if specified_columns := [column for column, role in roles.items() if role == "case"]:
        return specified_columns[0]
    scores, row_matches = {}, {}
    has_id_column = any(columns.CASE_HEADING.fullmatch(normalize_heading(heading)) for heading in headings)
    for column, heading in enumerate(headings):
        words, cells = normalize_heading(heading), [normalize_cell(row.cells[column]) for row in body]
        row_matches[column] = list(map(index.find_cases, cells))
        matches = {cell: match for cell, match in zip(cells, row_matches[column], strict=True) if match}
        if not matches or roles.get(column) in ("split", "fold", "ignore"):
            continue
        level = max(match.level for match in matches.values())
        heading_rank = 2 if columns.CASE_HEADING.fullmatch(words) else 1 if column in roles else 0
        weight = 1.0
        if not heading_rank and level != MatchLevel.CASE and columns.ATTRIBUTE_HEADING.fullmatch(words):
            continue
        if not heading_rank and len(headings) > 1 and all(map(str.isdecimal, matches)):
            is_consecutive = cells in ([*map(str, range(start, start + len(cells)))] for start in (0, 1))
            is_index = any(headings) and columns.INDEX_HEADING.fullmatch(words)
            is_number_only = (
                level == MatchLevel.NUMBER and any(headings) and not columns.ID_HEADING.fullmatch(words)
            )
            if columns.ATTRIBUTE_HEADING.fullmatch(words) or is_number_only or (is_index and has_id_column):
                continue
            # The epochs or scores of a training log may equal case numbers.
            is_coincidental = is_consecutive or 2 * len(matches) < len({*cells})
            if is_coincidental and not roles and any(headings) and not is_index:
                continue
            weight = ROW_INDEX_KEY_WEIGHT if is_index or is_consecutive else INTEGER_KEY_WEIGHT
        scores[column] = level != MatchLevel.NUMBER, weight * len(matches), heading_rank
    if not scores:
        return None
    best, *ties = (column for column, score in scores.items() if score == max(scores.values()))
    conflicting = [column for column in ties if row_matches[column] != row_matches[best]]
    if roles and conflicting and all(row.cells[best].isdecimal() for row in body):
        names = [get_column_name(headings, column) for column in (best, *conflicting)]
        raise DataError(
            f"{path}: the key column is ambiguous: {format_list(map(repr, names))}"
            " match different cases equally well",
            remedies=[
                Remedy(f"if '{name}' identifies the case", {"columns": {name: "case"}}) for name in names
            ],
        )
    return best


def match_rows(
    path: str, body: Sequence[Row], key_column: int, implied_split: str | None, index: CaseIndex
) -> list[CaseMatch | None]:
    """Return the match of each row of `body`.

    If a key matches several cases, the row's other cells and the directories of `path` select among them.
    """
    matches = []
    for row in body:
        match = index.find_cases(key := row.cells[key_column])
        if match and len(match.cases) > 1:
            hints = {*map(normalize_name, (*row.cells, *posixpath.dirname(path).split("/")))}
            splits = {implied_split, *map(parse_split, hints)} & {TRAIN, VAL, TEST}
            scores = []
            for case in match.cases:
                directories = normalize_name(case.images[0]).split("/")[:-1]
                hint_count = len(hints.intersection(directories)) if match.level == MatchLevel.CASE else 0
                scores.append((case.split in splits, hint_count, case.id == key))
            best_score = max(scores)
            cases = (case for case, score in zip(match.cases, scores, strict=True) if score == best_score)
            match = CaseMatch(tuple(cases), match.level)
        matches.append(match)
    return matches
