"""The workflow of `expand` and `carvemix`: discover the cases, make decisions, plan, and write."""

import json
from copy import replace
from pathlib import Path
from typing import Any

from augctl.core.errors import DataError
from augctl.core.notices import Notice, WarningNotice
from augctl.dataset.inventory import Inventory
from augctl.discovery.model import make_case_files
from augctl.discovery.tree import MANIFEST_FILE, SPLITS_FILE
from augctl.io.text import read_bytes
from augctl.output import lock
from augctl.output.sample import FileCopy, Sample
from augctl.output.store import OutputStore
from augctl.splits.documents import make_ignore_remedy
from augctl.splits.folds import EarlierFolds, read_splits
from augctl.splits.leaks import find_leaks
from augctl.workflows import run, summary
from augctl.workflows.decisions import Decisions, load_for_request, make_decisions
from augctl.workflows.job import Job, Result
from augctl.workflows.keys import compute_request_key
from augctl.workflows.plan import Plan
from augctl.workflows.planning import PlannedRun, estimate_min_bytes, make_plan
from augctl.workflows.recorded_warnings import list_warning_texts
from augctl.workflows.reject_list import resolve_rejected_ids
from augctl.workflows.rejection import add_rejected_ids
from augctl.workflows.request import Request
from augctl.workflows.reruns import index_folds
from augctl.workflows.trainers import check_folds_exist, check_preprocessed_folds

# Above this sample count, sampling is slow enough that free disk space is also checked before it.
EARLY_DISK_CHECK_THRESHOLD = 1000


def expand_dataset(job: Job, data_path: Path, output_directory: Path, is_mixing: bool) -> Result:
    """Create, resume or update `output_directory`. With the `dry_run` option, only report the plan."""
    lock.check_output_directory(output_directory, data_path)
    inventory, request = job.prepare_run(data_path, is_mixing, output_directory)
    root = inventory.discovery.root
    rejected_ids = resolve_rejected_ids(job.options["reject"], inventory.cases, job.notify)
    overwrite = job.options["overwrite"]
    if job.options["dry_run"]:
        store = OutputStore(output_directory)
        planned = _plan_run(job, inventory, add_rejected_ids(request, rejected_ids, store), "", store)
        job.notify_all(summary.summarize_plan(planned, output_directory))
        job.notify_all(check_preprocessed_folds(root, output_directory, planned.splits))
        if planned.plan.failures:
            raise DataError(*planned.plan.failures.values())
        return Result(None, job.notices, list(map(_build_dry_run_record, planned.plan.samples)))
    with lock.lock_output_directory(output_directory, job.pool, job.notify) as store:
        request = add_rejected_ids(request, rejected_ids, store)
        request_key = compute_request_key(inventory, request)
        if run.is_up_to_date(store, request_key, job.pool, overwrite):
            store.touch_manifest()
            job.notify(Notice(f"{output_directory} is up to date"))
            splits = json.loads(store.recorded_texts.get(SPLITS_FILE, "[]"))
            job.notify_all(check_preprocessed_folds(root, output_directory, splits))
            return Result(output_directory / MANIFEST_FILE, job.notices, list(store.records.values()))
        planned = _plan_run(job, inventory, request, request_key, store)
        plan = planned.plan
        update = run.update_output(plan, store, job.pool, overwrite, skip_hash_if_unmodified=not overwrite)
        exact_copies = summary.report_exact_copies(update.records, planned.decisions.dataset)
        warnings = dict.fromkeys((*plan.header.warnings, *list_warning_texts(exact_copies, root, ())))
        run.write_manifest(
            store, replace(plan.header, warnings=tuple(warnings)), update.records, update.files
        )
    job.notify_all(summary.summarize_update(planned, update, output_directory))
    job.notify_all(check_preprocessed_folds(root, output_directory, planned.splits))
    job.notify(summary.suggest_report(output_directory, None if request.options.originals else data_path))
    return Result(output_directory / MANIFEST_FILE, job.notices, update.records)


def _plan_run(
    job: Job, inventory: Inventory, request: Request, request_key: str, store: OutputStore
) -> PlannedRun:
    dataset = load_for_request(inventory, request, job.pool)
    decisions = make_decisions(dataset, request, job.pool, _read_earlier_folds(store))
    check_folds_exist(decisions)
    sample_count = request.count_samples(len(dataset.training_cases))
    if sample_count > EARLY_DISK_CHECK_THRESHOLD and not job.options["dry_run"]:
        run.check_free_disk_space(store, estimate_min_bytes(decisions), store.files)
    plan, decisions, splits = make_plan(decisions, request_key, job.pool, store=store)
    first_notice_index = len(job.notices)
    job.notify_all(summary.summarize_dataset(decisions))
    plan = _resolve_leaks(job, plan, decisions)
    if store.header and store.header.key == request_key:
        warnings = store.header.warnings  # Retained samples are not sampled again, and so do not warn again.
    else:
        notices = [
            *job.notices[first_notice_index:],
            *summary.summarize_folds(PlannedRun(plan, decisions, splits)),
        ]
        warnings = list_warning_texts(notices, dataset.root, job.options.list_file_paths())
    return PlannedRun(replace(plan, header=replace(plan.header, warnings=warnings)), decisions, splits)


def _resolve_leaks(job: Job, plan: Plan, decisions: Decisions) -> Plan:
    """Run `verify`'s leakage check on `plan`, and return it without the leaking files that it would copy.

    A leak in a generated file raises `DataError`.
    """

    def read_content(path: str) -> bytes:
        content = plan.files[path]
        if isinstance(content, str):
            return content.encode()
        if partial_copy := dataset.inventory.redaction.partial_copies.get(content.source):
            _, retained_bytes = partial_copy
            return retained_bytes
        return read_bytes(plan.root / content.source)

    dataset = decisions.dataset
    cases = [
        make_case_files(sample.id, sample.images, sample.labels, sample.split) for sample in plan.samples
    ]
    origins = {sample.id: sample.origins for sample in plan.samples if sample.origins}
    lineage = replace(dataset.lineage, origins=dataset.lineage.origins | origins)
    leaks = dict(find_leaks(plan.files, read_content, cases, lineage, decisions.layout.description))
    copied_paths = {path for path in leaks if isinstance(plan.files.get(path), FileCopy)}
    if errors := [message for path, message in leaks.items() if path not in copied_paths]:
        paths = sorted(leaks.keys() - copied_paths)
        can_ignore = {"", SPLITS_FILE}.isdisjoint(paths)  # An empty path means that no document is at fault.
        raise DataError(*errors, remedies=[make_ignore_remedy(*paths)] if can_ignore else [])
    job.notify_all(
        WarningNotice(f"{path} is not copied, as augctl cannot rewrite it and {leaks[path]}")
        for path in sorted(copied_paths)
    )
    files = {path: content for path, content in plan.files.items() if path not in copied_paths}
    return replace(plan, files=files)


def _read_earlier_folds(store: OutputStore) -> EarlierFolds:
    """Return the folds of the previous run into OUT, from splits_final.json if a crash lost the manifest."""
    if header := store.header:
        return {
            case_id: (patient, header.folds[patient])
            for case_id, patient in header.patients.items()
            if patient in header.folds
        }
    try:
        splits = read_splits(store.output_directory / SPLITS_FILE)
    except DataError:
        return {}
    return {case_id: (case_id, fold_index) for case_id, fold_index in index_folds(splits).items()}


def _build_dry_run_record(sample: Sample) -> dict[str, Any]:
    labels, masks = (
        [{"path": path, "name": name} for name, path in paths.items()]
        for paths in (sample.labels, sample.masks)
    )
    single_label = {"path": sample.labels[""]} if "" in sample.labels else None
    return {
        "id": sample.id,
        "sources": sample.sources,
        "images": [{"path": path} for path in sample.images],
        **({"labels": labels} if any(sample.labels) else {"label": single_label}),
        **({"masks": masks} if masks else {}),
        "steps": sample.steps,
        **({} if sample.outlier_score is None else {"outlier_score": sample.outlier_score}),
    }
