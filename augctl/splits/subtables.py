"""Split a table that contains several lists into one table per list. Such a file is never rewritten."""

from collections.abc import Iterator, Sequence

from augctl.core.grouping import group_by_key
from augctl.discovery.layouts import names
from augctl.io.tables import Row, Table
from augctl.splits import columns
from augctl.splits.case_index import CaseIndex
from augctl.splits.case_tables import Roles


def find_subtables(
    table: Table, headings: Sequence[str], body: list[Row], roles: Roles, split: str | None, index: CaseIndex
) -> Iterator[tuple[Table, str | None]]:
    """Yield each list with its implied split. An ordinary table, with one row per case, yields nothing."""

    def make_list(cells: Sequence[str], key: str) -> Table:
        return Table([Row((cell,)) for cell in cells], (*table.keys, key), ("",))

    if split and len(body) == 1 and not any(headings):  # All names are on one line.
        if len({*map(index.find_cases, body[0].cells)} - {None}) > 1:
            yield make_list(body[0].cells, ""), split
        return
    if len({*map(names.parse_split, headings)} - {None}) > 1:  # Each split has a column of names.
        for column, heading in enumerate(headings):
            cells = [row.cells[column] for row in body]
            if names.parse_split(heading) and not {*map(str.lower, cells)} <= columns.BOOLEANS.keys():
                yield make_list(cells, heading), names.parse_split(heading)
        return
    column_by_role = {role: column for column, role in roles.items()}
    if {"fold", "split"} <= column_by_role.keys():  # There may be one row per case and fold.
        fold_column, split_column = column_by_role["fold"], column_by_role["split"]
        named_columns = {column for column, heading in enumerate(headings) if heading}
        key_columns = named_columns - {fold_column, split_column}
        rows_by_fold = group_by_key(body, lambda row: row.cells[fold_column])
        folds = rows_by_fold.values()
        keys = [{tuple(row.cells[column] for column in key_columns) for row in rows} for rows in folds]
        splits = [{names.parse_split(row.cells[split_column]) for row in rows} for rows in folds]
        if len(folds) > 1 and min(map(len, splits)) > 1 and set.intersection(*keys):
            for label, rows in rows_by_fold.items():
                yield Table(rows, (*table.keys, f"fold {label}"), tuple(headings)), None
