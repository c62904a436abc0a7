"""Classify the splits in DATA's documents as fixed splits or as sets of cross-validation folds."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from typing import NamedTuple

from augctl.core.grouping import group_by_key
from augctl.core.strings import has_digit, split_words
from augctl.discovery.description import ColumnRole
from augctl.discovery.layouts.names import TRAINVAL, find_split_word
from augctl.discovery.model import TEST, TRAIN, VAL, CaseFiles
from augctl.splits.case_tables import CaseTable
from augctl.splits.columns import parse_fold

type FoldLists = dict[str, list[str]]  # the case ids of one fold, by split
type Splits = list[FoldLists]
type FoldKey = tuple[str, ...]  # equal for the lists of one fold, such as fold0_train and fold0_val
FOLD_DIRECTORY = re.compile(r"fold[-_ ]?\d{1,6}", re.IGNORECASE)


class SplitField(NamedTuple):
    """The field that gives the split of each table row: a column, or the table's name if `column` is None."""

    table: CaseTable
    column: int | None

    def list_cases(self) -> Iterator[tuple[str, str]]:
        """Yield each case id with its split."""
        for ids, split in zip(self.table.case_ids, self.table.get_splits(self.column), strict=True):
            yield from ((case_id, split) for case_id in ids if split)


@dataclass(frozen=True)
class FoldSet:
    """One specification of cross-validation folds, as lists or as a fold index for each case."""

    name: str  # for messages
    paths: tuple[str, ...]
    splits: Splits = field(default_factory=list)
    indices: Mapping[str, int] = field(default_factory=dict)  # by case id; an alternative to `splits`
    # Whether readers assign a sample to its host's folds, so that its donor must be in the same folds.
    inherits_folds: bool = False
    is_from_directories: bool = False

    def rename_cases(self, new_ids: Mapping[str, Sequence[str]]) -> FoldSet:
        def rename_all(case_ids: Iterable[str]) -> list[str]:
            return [new_id for case_id in case_ids for new_id in new_ids.get(case_id, (case_id,))]

        splits = [{split: rename_all(case_ids) for split, case_ids in fold.items()} for fold in self.splits]
        indices = {new_id: index for name, index in self.indices.items() for new_id in new_ids.get(name, ())}
        return replace(self, splits=splits, indices=indices)


class FoldList(NamedTuple):
    """The position of a split field in its fold set."""

    fold_index: int
    test_is_val: bool  # whether its fold calls the validation cases `test`
    siblings: tuple[SplitField, ...]  # the lists of all folds of its set


@dataclass(frozen=True)
class SplitStatements:
    tables: Sequence[CaseTable] = ()
    fold_sets: Sequence[FoldSet] = ()
    fold_lists: Mapping[SplitField, FoldList] = field(default_factory=dict)

    @property
    def non_fold_fields(self) -> list[SplitField]:
        """The split fields that apply to every fold."""
        return [
            item for item in _list_split_fields(self.tables, "split", "fold") if item not in self.fold_lists
        ]


def _list_split_fields(tables: Iterable[CaseTable], *roles: ColumnRole) -> Iterator[SplitField]:
    for table in tables:
        if table.implied_split:
            yield SplitField(table, None)
        yield from (SplitField(table, column) for column in table.get_columns(*roles))


def collect_statements(tables: Sequence[CaseTable], cases: Sequence[CaseFiles]) -> SplitStatements:
    """Find the fold sets in `tables` and in the directories of `cases`."""
    fold_sets = [*_read_fold_columns(tables), *_read_fold_directories(cases)]
    fold_lists: dict[SplitField, FoldList] = {}
    fields_by_fold = group_by_key(_list_split_fields(tables, "split"), _get_fold_key)
    for fold_keys in group_by_key(fields_by_fold, _get_set_key).values():
        fold_keys.sort(key=lambda fold_key: [word.zfill(9) if word.isdigit() else word for word in fold_key])
        folds = {fold_key: _read_fold(fields_by_fold[fold_key]) for fold_key in fold_keys}
        if not {"fold", "folds", "kfold"} & {*fold_keys[0]}:
            folds = _select_implicit_folds(folds)
        if len(folds) < 2:
            continue
        splits = list(folds.values())
        siblings = tuple(split_field for fold_key in folds for split_field in fields_by_fold[fold_key])
        for index, (fold_key, fold) in enumerate(folds.items()):
            fold_lists |= dict.fromkeys(fields_by_fold[fold_key], FoldList(index, VAL not in fold, siblings))
        paths = tuple(dict.fromkeys(split_field.table.path for split_field in siblings))
        has_patient_keys = any(split_field.table.has_patient_keys for split_field in siblings)
        name = f"{paths[0]} (with related files)" if len(paths) > 1 else paths[0]
        fold_sets.append(FoldSet(name, paths, _complete_folds(splits), inherits_folds=has_patient_keys))
    return SplitStatements(tables, fold_sets, fold_lists)


def _get_fold_key(split_field: SplitField) -> FoldKey:
    table = split_field.table
    heading = "" if split_field.column is None else table.headings[split_field.column]
    stem, extension = posixpath.splitext(table.path)
    texts = (*map(str, table.table.keys), heading if has_digit(heading) else "")
    words = (word for text in (stem, *texts) for word in split_words(text) if not find_split_word(word))
    location = posixpath.dirname(re.sub(r"\d+", "", stem)) + extension
    return location, *(word.lstrip("0") or "0" for word in words)


def _get_set_key(fold_key: FoldKey) -> FoldKey:
    """Return a key that is equal for the folds of one set.

    Numbered folds form a set if they differ only in numbers, and others if they share a directory.
    """
    words = tuple(word for word in fold_key if not word.isdigit())
    return (*words, "#") if words != fold_key else fold_key[:1]


def _read_fold(split_fields: Iterable[SplitField]) -> FoldLists:
    fold = defaultdict(list)
    for split_field in split_fields:
        for case_id, split in split_field.list_cases():
            fold[split].append(case_id)
    return dict(fold)


def _select_implicit_folds(folds: Mapping[FoldKey, FoldLists]) -> dict[FoldKey, FoldLists]:
    """Return the splits that are folds although not named so: one validates on another's training cases.

    Test sets are folds only if every training case is tested in one of them. Otherwise the splits conflict,
    and all of them apply.
    """
    for split in (VAL, TEST):
        complete = {key: fold for key, fold in folds.items() if TRAIN in fold and split in fold}
        evaluated_ids = {case_id for fold in complete.values() for case_id in fold[split]}
        training_ids = {case_id for fold in complete.values() for case_id in {*fold[TRAIN]} - {*fold[split]}}
        if training_ids & evaluated_ids and (split == VAL or training_ids <= evaluated_ids):
            return complete
    return {}


def _complete_folds(splits: Splits) -> Splits:
    """Fill each fold's missing training or validation list with the remaining cases of the set."""
    splits = [
        fold if VAL in fold or TEST not in fold else {**fold, VAL: fold[TEST], TEST: []} for fold in splits
    ]
    all_ids = dict.fromkeys(
        case_id for fold in splits for key in (TRAIN, TRAINVAL, VAL) for case_id in fold.get(key, ())
    )
    completed: Splits = []
    for fold in splits:
        listed_ids = set().union(*(case_ids for split, case_ids in fold.items() if split != TRAINVAL))
        remaining_ids = [case_id for case_id in fold.get(TRAINVAL, all_ids) if case_id not in listed_ids]
        train, val = fold.get(TRAIN, remaining_ids), fold.get(VAL, remaining_ids)
        completed.append({TRAIN: train, VAL: val, TEST: fold.get(TEST, [])})
    return completed


def _read_fold_columns(tables: Sequence[CaseTable]) -> Iterator[FoldSet]:
    """Yield a fold set for each file and fold heading. One may span the sections of a MONAI datalist."""
    fold_columns = ((table, column) for table in tables for column in table.get_columns("fold"))
    columns_by_heading = group_by_key(fold_columns, lambda pair: (pair[0].path, pair[0].headings[pair[1]]))
    for (path, _), columns in columns_by_heading.items():
        labels = max((table.get_fold_labels(column) for table, column in columns), key=len)
        index_by_label = {label: index for index, label in enumerate(labels)}
        indices = {
            case_id: index_by_label[cell]
            for table, column in columns
            for ids, cell in zip(table.case_ids, table.get_cells(column), strict=True)
            for case_id in ids
            if cell in index_by_label
        }
        if indices:
            table, column = columns[0]
            yield FoldSet(table.describe_column(column), (path,), indices=indices, inherits_folds=True)


def _read_fold_directories(cases: Sequence[CaseFiles]) -> Iterator[FoldSet]:
    fold_numbers = {
        case.id: parse_fold(directory) or 0
        for case in cases
        for directory in case.images[0].split("/")[:-1]
        if case.split == TRAIN and FOLD_DIRECTORY.fullmatch(directory)
    }
    if len(sorted_numbers := sorted({*fold_numbers.values()})) > 1:
        indices = {case_id: sorted_numbers.index(number) for case_id, number in fold_numbers.items()}
        yield FoldSet(
            "the fold directories", (), indices=indices, inherits_folds=True, is_from_directories=True
        )


def find_test_cases(splits: Splits) -> set[str]:
    """Return the test cases that are in every fold's test list, or in no training or validation list."""
    test_ids_by_fold = [
        {case_id for split, case_ids in fold.items() if split not in (TRAIN, VAL) for case_id in case_ids}
        for fold in splits
    ]
    used_ids = {case_id for fold in splits for split in (TRAIN, VAL) for case_id in fold[split]}
    return (set().union(*test_ids_by_fold) - used_ids) | set.intersection(*test_ids_by_fold)
