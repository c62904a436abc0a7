"""Detect the data that a rerun would delete or change in OUT, which requires `overwrite=True`."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from augctl.core.errors import DataError
from augctl.core.strings import format_list
from augctl.discovery.model import TRAIN, VAL
from augctl.discovery.tree import SPLITS_FILE
from augctl.output.schema import ManifestHeader
from augctl.output.store import OutputStore
from augctl.splits.statements import Splits
from augctl.workflows.plan import Plan


def check_data_loss(
    store: OutputStore, plan: Plan, edited_paths: Sequence[str], obsolete_paths: Sequence[str]
) -> None:
    """Raise `DataError` if `plan` would replace another request's samples, other splits, or edited files."""
    reasons: list[str] = []
    if store.header and store.records:
        reasons += _compare_requests(store.header, plan.header, bool(obsolete_paths))
        reasons += _compare_sources(store, store.header, plan.header, obsolete_paths)
        if not plan.is_partial:
            reasons += _compare_splits(store, store.header, plan)
    if edited_paths:
        pronoun = "it" if len(edited_paths) == 1 else "them"
        reasons.append(f"{format_list(edited_paths)} changed after augctl wrote {pronoun}")
    if reasons:
        raise DataError(
            f"{store.output_directory}: {'; '.join(reasons)}."
            " Add `overwrite=True` to replace that, or choose another directory"
        )


def list_changed_options(old: ManifestHeader, new: ManifestHeader) -> list[str]:
    """Return the names of the options that differ between two runs, other than their sample counts."""
    old_options, new_options = msgspec.to_builtins((old.options, new.options))
    for options in (old_options, new_options):
        options.update(options.pop("mix") or {})
        del options["copies"], options["count"]
    if bool(old.mix) != bool(new.mix):
        changed_names = ["command"]
    else:
        changed_names = [
            name.replace("_", "-")
            for name in old_options | new_options
            if old_options.get(name) != new_options.get(name)
        ]
    return changed_names + [name for name in ("seed", "recipe") if getattr(old, name) != getattr(new, name)]


def _compare_requests(old: ManifestHeader, new: ManifestHeader, removes_files: bool) -> Iterator[str]:
    counts = [(old.options.copies, new.options.copies), (old.options.count, new.options.count)]
    if changed_names := list_changed_options(old, new):
        yield f"it was generated with another {format_list(changed_names)}"
    elif removes_files and any(old_count and (new_count or 0) < old_count for old_count, new_count in counts):
        yield "it contains more samples than are now requested"


def _compare_sources(
    store: OutputStore, old: ManifestHeader, new: ManifestHeader, obsolete_paths: Sequence[str]
) -> Iterator[str]:
    input_paths = {file.path for file in new.inputs}
    removed_source_paths = [
        file.source
        for path in obsolete_paths
        if (file := store.files[path]) and file.source and file.source not in input_paths
    ]
    if _get_image_hashes(old).isdisjoint(_get_image_hashes(new)):
        yield "it was generated from another DATA, which shares no image with this one"
    elif removed := sorted(old.cases.keys() - {*new.cases, *new.held_back}) or removed_source_paths:
        yield f"it contains {format_list(removed)}, whose source is missing or excluded"


def _get_image_hashes(header: ManifestHeader) -> set[str]:
    """Return the SHA-256 of each source image. Labels are omitted, as any dataset may have an empty mask."""
    image_paths = {path for case in header.cases.values() for path in case.images}
    return {file.sha256 for file in header.inputs if file.path in image_paths}


def _compare_splits(store: OutputStore, old: ManifestHeader, plan: Plan) -> Iterator[str]:
    new, new_splits = plan.header, {sample.id: sample.split for sample in plan.samples}
    reassigned_ids = {case_id for case_id in (*old.held_out, *old.held_back) if case_id in new.patients}
    reassigned_ids |= {
        record.id
        for record in store.get_current_records().values()
        if record.split != TRAIN and new_splits.get(record.id, record.split) != record.split
    }
    if reassigned_ids:
        yield f"{format_list(sorted(reassigned_ids))} would no longer be held out as before"
    if old_text := store.recorded_texts.get(SPLITS_FILE):
        old_folds = index_folds(json.loads(old_text))
        new_folds = index_folds(json.loads(str(plan.files.get(SPLITS_FILE, "[]"))))
        shared_ids = (case_id for case_id in old.patients if case_id in new.patients)
        moved_ids = [case_id for case_id in shared_ids if old_folds.get(case_id) != new_folds.get(case_id)]
        if moved_ids:
            yield f"{format_list(moved_ids)} would move to another fold"


def index_folds(splits: Splits) -> dict[str, int]:
    """Return, by case id, the index of the first fold that validates on it. Later folds may be repeats."""
    return {case_id: index for index, fold in reversed(list(enumerate(splits))) for case_id in fold[VAL]}
