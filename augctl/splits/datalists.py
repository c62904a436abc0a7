"""Keep samples out of a Decathlon or MONAI `training` list, because its readers validate on part of it."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from augctl.discovery.layouts.dataset_json import FOLD_DATALIST, TRAINING_KEY, VALIDATION_KEY, is_decathlon
from augctl.discovery.model import AUGMENTED_KEY, TRAIN, VAL, OutputCase
from augctl.discovery.tree import list_path_suffixes
from augctl.io.tables import JSON_EXTENSION
from augctl.io.text import format_json
from augctl.splits.rewriting import count_folds, get_fold_label


def is_split_by_reader(datalist: Any) -> bool:
    """Return whether readers take validation cases from `training`, by `fold` keys or at random."""
    if not is_decathlon(datalist) or not isinstance(items := datalist.get(TRAINING_KEY), list):
        return False
    records = [item for item in (*items, *datalist.get(AUGMENTED_KEY, ())) if isinstance(item, dict)]
    has_validation = any(datalist.get(key) for key in (VALIDATION_KEY, VAL))
    return any("label" in item and ("fold" in item or not has_validation) for item in records)


def separate_samples(texts: Mapping[str, str], output_cases: Sequence[OutputCase]) -> dict[str, str]:
    """Return `texts`, the content of files by path, with samples moved from `training` to `augmented`.

    Only datalists that their readers split are changed. For those, a datalist is also added for each fold.
    """
    new_texts = dict(texts)
    for path, text in texts.items():
        is_candidate = path.lower().endswith(JSON_EXTENSION) and not FOLD_DATALIST.fullmatch(path)
        if is_candidate and f'"{TRAINING_KEY}"' in text and is_split_by_reader(datalist := json.loads(text)):
            new_texts |= _format_datalists(path, datalist, output_cases)
    return new_texts


def _format_datalists(path: str, datalist: dict[str, Any], cases: Sequence[OutputCase]) -> dict[str, str]:
    """Return the text of the rewritten datalist and of each fold's datalist, by path."""
    cases_by_suffix = {suffix: case for case in cases for suffix in list_path_suffixes(case.label or "")}

    def find_case(item: dict[str, Any]) -> OutputCase | None:
        suffixes = list_path_suffixes(str(item.get("label")).replace("\\", "/"))
        return next(filter(None, map(cases_by_suffix.get, suffixes)), None)

    items = [*datalist[TRAINING_KEY], *datalist.get(AUGMENTED_KEY, ())]
    fold_values = (str(item.get("fold")) for item in items)
    fold_labels = sorted({int(float(value)) for value in fold_values if re.fullmatch(r"\d+(\.0*)?", value)})
    matched_items, fold_count = [(item, find_case(item)) for item in items], count_folds(cases)
    lists: dict[str, list[Any]] = {TRAINING_KEY: [], AUGMENTED_KEY: []}
    for item, case in matched_items:
        if case and fold_labels:
            if case.spans_folds:
                continue
            fold = int(get_fold_label(case, list(map(str, fold_labels)), fold_count))
            item = item | {"fold": fold, AUGMENTED_KEY: case.is_sample}
        lists[AUGMENTED_KEY if case and case.is_sample else TRAINING_KEY].append(item)
    texts = {path: _format_with_lists(datalist, lists)}
    other_fields = {key: value for key, value in datalist.items() if key != AUGMENTED_KEY}
    for fold_index in range(max((len(case.fold_splits) for case in cases), default=0)):
        fold_lists = {
            key: [
                {name: value for name, value in item.items() if name != "fold"}
                for item, case in matched_items
                if case and case.fold_splits[fold_index] == split
            ]
            for key, split in ((TRAINING_KEY, TRAIN), (VALIDATION_KEY, VAL))
        }
        texts[get_fold_datalist_path(path, fold_index)] = _format_with_lists(other_fields, fold_lists)
    return texts


def get_fold_datalist_path(path: str, fold_index: int) -> str:
    return f"{posixpath.splitext(path)[0]}_fold{fold_index}{JSON_EXTENSION}"


def _format_with_lists(datalist: dict[str, Any], lists: Mapping[str, list[Any]]) -> str:
    counts = {"numTraining": len(lists[TRAINING_KEY])} if "numTraining" in datalist else {}
    return format_json({**datalist, **lists, **counts})
