"""Rewrite the documents that specify splits or folds for OUT, from the splits and folds of the run."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from copy import replace

from augctl.core.grouping import group_by_key
from augctl.core.strings import normalize_name
from augctl.discovery.layouts import names
from augctl.discovery.layouts.names import TRAINVAL
from augctl.discovery.model import TEST, TRAIN, VAL, Discovery, OutputCase
from augctl.io.formats import split_extension
from augctl.io.tables import Row, format_tables
from augctl.splits import columns
from augctl.splits.case_index import MAX_CELL_LENGTH, CaseMatch, MatchLevel, normalize_cell
from augctl.splits.case_tables import CaseTable
from augctl.splits.redaction import Redaction
from augctl.splits.statements import FoldList, SplitField, SplitStatements

EXCLUDED = "excluded"  # the cell value for a sample that a fold uses for neither training nor validation


def list_rewritable_tables(discovery: Discovery, statements: SplitStatements) -> list[CaseTable]:
    """Return the tables to rewrite.

    A layout writes its own dataset.json, and a table that only has patients remains valid.
    """
    return [
        table
        for table in statements.tables
        if (discovery.pairs_table and table.file is discovery.pairs_table.file)
        or (
            table.is_writable
            and table.path not in discovery.rewritten_paths
            and (table.implied_split or table.get_columns("split", "fold"))
        )
    ]


def rewrite_documents(
    discovery: Discovery,
    statements: SplitStatements,
    redaction: Redaction,
    cases: Sequence[OutputCase],
) -> dict[str, str]:
    """Return the new text of each rewritable document by path, except those that can be copied unchanged."""
    cases_by_host, texts = group_by_key(cases, lambda case: case.host.id), {}
    tables = list_rewritable_tables(discovery, statements)
    for path, file_tables in group_by_key(tables, lambda table: table.path).items():
        rows_by_table = {}
        for table in file_tables:
            rewriter = _TableRewriter(discovery, statements, table, cases_by_host, redaction.is_active)
            rows_by_table[table.table] = rewriter.list_rows()
        is_unchanged = all(table.rows == new_rows for table, new_rows in rows_by_table.items())
        if not (is_unchanged and path in redaction.documents and "/" not in path) or redaction.is_active:
            texts[path] = format_tables(path, file_tables[0].file, rows_by_table)
    return texts


def _get_row_split(cases: Sequence[OutputCase], fold_index: int | None) -> str:
    """Return the split of a row that represents all `cases`, or "" if it has none.

    The split is that in fold `fold_index`, or the fold-independent one if that is None.
    """
    splits = {
        case.host.split
        if fold_index is None or case.host.split != TRAIN
        else case.fold_splits[fold_index % len(case.fold_splits)]
        for case in cases
    }
    return next(split for split in (TEST, VAL, "", TRAIN) if split in splits)


def get_fold_label(case: OutputCase, labels: Sequence[str], fold_count: int) -> str:
    """Return the value for a fold column, from DATA's `labels` if there are at least `fold_count`."""
    if case.fold is None:
        return "-1"
    return labels[case.fold] if fold_count <= len(labels) else str(case.fold)


def count_folds(cases: Sequence[OutputCase]) -> int:
    return 1 + max((case.fold for case in cases if case.fold is not None), default=-1)


class _TableRewriter:
    def __init__(
        self,
        discovery: Discovery,
        statements: SplitStatements,
        table: CaseTable,
        cases_by_host: Mapping[str, list[OutputCase]],
        omits_cases: bool,
    ) -> None:
        self._table, self._cases_by_host = table, cases_by_host
        pairs = discovery.pairs_table
        self._pairs = pairs if pairs and pairs.file is table.file else None
        # A row that matches no case may belong to a case that the user omitted.
        self._keeps_unknown_rows = not (omits_cases or self._pairs)
        self._fold_lists = {
            column: statements.fold_lists.get(SplitField(table, column)) for column in (None, *table.roles)
        }
        self._fold_count = count_folds([cases[0] for cases in cases_by_host.values() if cases])
        self._fold_labels = {column: table.get_fold_labels(column) for column in table.get_columns("fold")}
        self._cells_by_split = {
            column: dict(zip(table.get_splits(column), table.get_cells(column), strict=True))
            for column in table.get_columns("split")
        }
        self._splits_by_cell = {
            column: dict(zip(table.get_cells(column), table.get_splits(column), strict=True))
            for column in table.get_columns("split", "fold")
        }
        # A long cell, such as an encoded mask, would be wrong if it were copied to a sample's row.
        self._adds_sample_rows = bool(self._pairs) or all(
            len(cell) < MAX_CELL_LENGTH for row in table.body for cell in row.cells
        )

    def list_rows(self) -> list[Row]:
        table = self._table
        rows = table.table.rows[: table.header_row_count]
        for row, match in self._list_candidate_rows():
            if not match:
                if self._keeps_unknown_rows:
                    rows.append(row)
                continue
            cases = [case for host in match.cases for case in self._cases_by_host.get(host.id, ())]
            if match.level != MatchLevel.CASE or len(match.cases) > 1:
                rows += self._update_row(row, cases) if cases else ()
                continue
            for case in cases:
                if self._adds_sample_rows or case.id == case.host.id:
                    rows += (self._rename_row(new_row, case) for new_row in self._update_row(row, [case]))
        return self._pairs.finish_rows(rows) if self._pairs else rows

    def _list_candidate_rows(self) -> Iterator[tuple[Row, CaseMatch | None]]:
        """Yield the table's rows and then, for a fold list, those of other cases in its sibling lists."""
        table = self._table
        yield from zip(table.body, table.matches, strict=True)
        seen_ids = {case_id for ids in table.case_ids for case_id in ids}
        for sibling, _ in fold_list.siblings if (fold_list := self._fold_lists[None]) else ():
            has_same_columns = sibling.headings == table.headings and sibling.key_column == table.key_column
            for row, match, ids in zip(sibling.body, sibling.matches, sibling.case_ids, strict=True):
                if has_same_columns and not seen_ids.issuperset(ids):
                    seen_ids.update(ids)
                    yield row, match

    def _update_row(self, row: Row, cases: Sequence[OutputCase]) -> list[Row]:
        """Return `row` with the splits and fold of `cases`, or no row if the table must omit them."""
        if self._table.implied_split and not self._is_listed(cases, self._fold_lists[None]):
            return []
        if self._fold_labels and any(case.spans_folds for case in cases):
            return []
        cells = list(row.cells)
        for column, split_by_cell in self._splits_by_cell.items():
            old_split, fold_list = split_by_cell.get(normalize_cell(cells[column])), self._fold_lists[column]
            split = _get_row_split(cases, fold_list and fold_list.fold_index)
            if fold_list:
                split = TEST if split == VAL and fold_list.test_is_val else split
            if column in self._fold_labels and split == TRAIN:
                if old_split or cases[0].fold is not None:
                    cells[column] = get_fold_label(cases[0], self._fold_labels[column], self._fold_count)
            elif column in self._fold_labels:
                if old_split in (TRAIN, TRAINVAL) and not self._cells_by_split:
                    cells[column] = split
            elif old_split != split and (fold_list or (split != TRAIN and old_split in (TRAIN, TRAINVAL))):
                cells[column] = self._format_split(column, split, cells[column])
        return [replace(row, cells=tuple(cells))]

    def _format_split(self, column: int, split: str, cell: str) -> str:
        flag_split = names.parse_split(self._table.headings[column])
        if flag_split and cell.lower() in columns.BOOLEANS:
            return self._cells_by_split[column].get(split) or ("0" if flag_split == TRAIN else cell)
        return self._cells_by_split[column].get(split) or split or EXCLUDED

    def _is_listed(self, cases: Sequence[OutputCase], fold_list: FoldList | None) -> bool:
        implied_split = self._table.implied_split
        split = _get_row_split(cases, fold_list and fold_list.fold_index)
        if implied_split == TRAINVAL:
            return split in (TRAIN, VAL) or bool(self._cells_by_split)
        if fold_list:
            return split == (VAL if implied_split == TEST and fold_list.test_is_val else implied_split)
        return (split == TRAIN) == (implied_split == TRAIN)

    def _rename_row(self, row: Row, case: OutputCase) -> Row:
        table, cells = self._table, list(row.cells)
        if self._pairs:
            cells = self._pairs.rename_cells(cells, case)
        else:
            renames = _build_renames(case)
            for column, cell in enumerate(cells):
                is_key = column == table.key_column
                if is_key or not (column in table.roles or cell.isdecimal()):
                    cells[column] = _rename_cell(cell, renames)
                # If renaming leaves a sample's key unchanged, the key would refer to its host.
                if is_key and cells[column] == cell and case.id != case.host.id:
                    cells[column] = case.id
        return replace(row, cells=tuple(cells))


def _build_renames(case: OutputCase) -> dict[str, str]:
    """Map the host's id and each suffix of its paths, case-folded, to those of `case`."""
    renames = {}
    for old_path, new_path in filter(all, zip(case.host.input_paths, case.paths, strict=False)):
        for depth in range(1, old_path.count("/") + 2):
            old_suffix, new_suffix = ("/".join(path.split("/")[-depth:]) for path in (old_path, new_path))
            renames[normalize_name(old_suffix)] = new_suffix
            renames[normalize_name(split_extension(old_suffix)[0])] = split_extension(new_suffix)[0]
    return renames | {normalize_name(case.host.id): case.id}


def _rename_cell(cell: str, renames: Mapping[str, str]) -> str:
    """Return `cell` with its longest path suffix that is in `renames` replaced."""
    path = cell.replace("\\", "/")
    for stem, extension in ((path, ""), split_extension(path), posixpath.splitext(path)):
        parts = stem.split("/")
        for start in range(len(parts)):
            if new_suffix := renames.get(normalize_name("/".join(parts[start:]))):
                renamed = "/".join((*parts[:start], new_suffix)) + extension
                return renamed.replace("/", "\\") if "\\" in cell else renamed
    return cell
