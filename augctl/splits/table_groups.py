"""Read patients, videos and studies from tables, and detect unused columns that may define groups."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from augctl.core.errors import DataError
from augctl.core.grouping import group_by_key
from augctl.core.strings import format_list, has_digit
from augctl.discovery.layouts import names
from augctl.discovery.model import BY_TABLE, TRAIN, CaseFiles
from augctl.splits import columns
from augctl.splits.case_index import MatchLevel, tokenize_name
from augctl.splits.case_tables import CaseTable, suggest_roles
from augctl.splits.directories import is_category_name
from augctl.splits.patients import GroupLink, make_patient_link
from augctl.splits.statements import SplitStatements


def read_group_links(tables: Sequence[CaseTable]) -> dict[str, list[GroupLink]]:
    """Return the groups that `tables` assign each case to, by case id."""
    links = defaultdict(list)
    for table in tables:
        for column in table.get_columns("patient", "group"):
            heading = columns.normalize_heading(table.headings[column])
            cells = _read_group_cells(table, column)
            scopes = _get_scopes(table, column, cells)
            for ids, cell, scope in zip(table.case_ids, cells, scopes, strict=True):
                tokens, name = tokenize_name(cell), names.normalize_patient_id(cell)
                if table.roles[column] == "group":
                    noun = heading.partition(" ")[0]
                    link = GroupLink((noun, scope, tokens), name, BY_TABLE, is_patient=False)
                elif cell.isdecimal():  # An integer may be unrelated to the number in a directory name.
                    link = GroupLink((heading, scope, tokens), name, BY_TABLE)
                else:
                    link = make_patient_link(name, BY_TABLE, tokens)
                for case_id in ids if cell else ():
                    links[case_id].append(link)
        for case_id in itertools.chain(*table.case_ids) if table.implied_patient else ():
            links[case_id].append(make_patient_link(table.implied_patient, BY_TABLE))
        # A key that matches several cases shows that they form a group.
        keys = table.get_cells(table.key_column)
        for ids, match, cell in zip(table.case_ids, table.matches, keys, strict=True):
            if match and match.level == MatchLevel.PATIENT and has_digit(cell) and not is_category_name(cell):
                for case_id in ids if len(ids) > 1 else ():
                    links[case_id].append(GroupLink(("row", ids[0]), cell, BY_TABLE, is_patient=False))
    return links


def _read_group_cells(table: CaseTable, column: int) -> list[str]:
    """Return the cells of a group column, with missing values empty and merged cells filled in.

    Spreadsheets save a merged cell as its value followed by empty cells.
    """
    cells = table.get_cells(column)
    filled_cells = list(filter(None, cells))
    # Merged cells are unique values in at most 2/3 of the rows. That fraction is a judgement, which separates
    # them from a column with a few missing values.
    if cells[0] and 1 < len(filled_cells) == len({*filled_cells}) and 3 * len(filled_cells) <= 2 * len(cells):
        for index in range(1, len(cells)):
            cells[index] = cells[index] or cells[index - 1]
    cells = ["" if columns.is_missing(cell) else cell for cell in cells]
    # A study that is equal in all rows is the name of the dataset.
    return [""] * len(cells) if table.roles[column] == "group" and len({*cells}) == 1 else cells


def _get_scopes(table: CaseTable, column: int, cells: Sequence[str]) -> Sequence[str]:
    """Return each row's patient or site if the numbers in `column` restart for each, else empty strings."""
    for scope_column, heading in enumerate(table.headings):
        scopes = table.get_cells(scope_column)
        pairs = {(scope, cell) for scope, cell in zip(scopes, cells, strict=True) if cell}
        if table.roles.get(scope_column) == "patient" and table.roles[column] == "group" and pairs:
            max_scope_count = max(map(len, group_by_key(pairs, lambda pair: pair[1]).values()))
            if max_scope_count == len({*scopes}) or max_scope_count > max(2, len({*scopes}) / 2):
                return scopes
        elif columns.SITE_HEADING.fullmatch(columns.normalize_heading(heading)):
            pairs_by_site = group_by_key(pairs, lambda pair: pair[0]).values()
            is_sorted = sum(1 for _ in itertools.groupby(scopes)) == len(pairs_by_site)
            numbers = ([int(cell) for _, cell in site_pairs] for site_pairs in pairs_by_site)
            are_integers = all(cell.isdecimal() for _, cell in pairs)
            if is_sorted and are_integers and columns.are_restarting_numbers([*numbers]):
                return scopes
    return [""] * len(cells)


def find_absent_held_out(statements: SplitStatements) -> dict[str, str]:
    """Map the key of each held-out row that matches no case to a case with the same patient in its table."""
    related_cases = {}
    for table, split_column in statements.non_fold_fields:
        for column in table.get_columns("patient"):
            patients = list(map(tokenize_name, _read_group_cells(table, column)))
            rows = list(zip(patients, table.case_ids, strict=True))
            case_by_patient = {patient: ids[0] for patient, ids in rows if patient and ids}
            keys, splits = table.get_cells(table.key_column), table.get_splits(split_column)
            for key, split, (patient, ids) in zip(keys, splits, rows, strict=True):
                if patient in case_by_patient and not ids and split not in (None, TRAIN, names.TRAINVAL):
                    related_cases[key] = case_by_patient[patient]
    return related_cases


def find_unused_identifiers(
    tables: Sequence[CaseTable], cases: Mapping[str, CaseFiles]
) -> Iterator[DataError]:
    """Yield an error for each unused column that would link cases of different patients."""
    for table in tables:
        rows = [
            (cases[ids[0]].patient or ids[0], row)
            for ids, row in zip(table.case_ids, table.body, strict=True)
            if ids
        ]
        if len({ids[0] for ids in table.case_ids if ids}) < len(rows):  # The rows are objects, not cases.
            continue
        for column in table.unused_columns:
            cells = dict.fromkeys((patient, row.cells[column]) for patient, row in rows)
            pairs = [(patient, cell) for patient, cell in cells if not columns.is_missing(cell)]
            values = [value for _, value in pairs]
            if len(dict(pairs)) == len(pairs) and columns.is_identifier_column(
                table.headings[column], values
            ):
                yield DataError(
                    f"{table.describe_column(column)} has repeated values that may be group ids"
                    f" ({format_list(values, 4)})",
                    remedies=suggest_roles(
                        table.headings,
                        column,
                        group="if cases with equal values must share a fold",
                        ignore="if they need not",
                    ),
                )
