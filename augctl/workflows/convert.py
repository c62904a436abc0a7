"""Convert an export: read it, rasterize its structures, name its cases, and write DATA."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import GenericAlias
from typing import Any

from augctl.core.errors import DataError
from augctl.core.grid import reverse_axes
from augctl.core.notices import Notice, WarningNotice
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list
from augctl.discovery.description import DESCRIPTION_FILE
from augctl.importers import summary
from augctl.importers.metadata import CASES_HEADINGS, format_description
from augctl.importers.model import MAX_LISTED_PATHS, Export, Source
from augctl.importers.naming import SourcesTable, format_csv
from augctl.importers.plan import Plan, make_plan, raise_case_errors, truncate_causes
from augctl.importers.result import Conversion
from augctl.importers.source import read_source
from augctl.importers.splits import assign_groups
from augctl.importers.store import CASES_FILE, Update, check_data_directory
from augctl.importers.tasks import WriteSettings, WriteTask, WrittenCase, map_cases, write_case
from augctl.output import disk
from augctl.output.atomic_files import PendingFiles
from augctl.output.lock import lock_output_directory
from augctl.workflows.job import Job, require_existing_path


def convert_export(job: Job, source_path: Path, data_directory: Path) -> Conversion:
    check_data_directory(data_directory, require_existing_path(source_path))
    options = job.options
    description = options.load_description(source_path)
    source = Source(
        source_path,
        job.pool,
        **{name: options[name] for name in ("series", "channels", "images", "labels", "axes", "attribute")},
        exif=description.exif,
        group_by=description.patient,
    )
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        # pydicom warns of every value that breaks the standard, as those of most real files do.
        warnings.filterwarnings("ignore", module="pydicom")
        source, export, title = read_source(
            source, source_path, options["format"], [*options["exclude"], *description.skipped_cases]
        )
        _check_unpaired(job, source, export)
        job.notify_all(export.notices)
        plan = make_plan(
            source, export, options["classes"], [*options["negative_cases"], *description.negative_cases]
        )
        job.notify_all(summary.describe_input(source, export, plan))
        if not plan.cases:
            reason = "no image has a region to rasterize" if plan.omitted else "it has no image to convert"
            raise DataError(f"{source_path}: {reason}")
        cases = [case.source for case in plan.cases]
        groups = assign_groups(source, export, cases, description)
        job.notify_all(groups.notices)

        store = (
            None
            if options["dry_run"]
            else stack.enter_context(lock_output_directory(data_directory, job.pool, job.notify))
        )
        table = SourcesTable(
            data_directory.resolve() if data_directory.name in ("", "..") else data_directory
        )
        if (
            (data_directory / CASES_FILE).exists()
            and table.is_of_other_source(export.cases)
            and not options["overwrite"]
        ):
            raise DataError(
                f"{data_directory}: it was converted from another SOURCE, and a run does not add to it",
                remedies=[
                    Remedy("put both exports in one SOURCE or, to replace it", options={"overwrite": True})
                ],
            )
        identities = table.name_cases(cases, groups.patients)
        for case, reason in plan.omitted:
            table.record_case(case, reason)
        records = _build_records(plan, identities, groups.splits)
        job.notify(Notice(f"{title}: {_describe_cases(records)}"))
        job.notify_all(summary.describe_classes(export, plan, [record["case"] for record in records]))
        job.notify_all(summary.describe_changed_ids(data_directory, plan))
        if store:
            files = _write_files(job, source, plan, records, str(store.scratch_directory))
            update = Update(data_directory, files, options["overwrite"])
            disk.write_atomically(table.path, table.format_content())
            update.apply_changes()
            if update.stale_paths:
                job.notify(
                    Notice(f"removed what this run does not write: {format_list(update.stale_paths, 3)}")
                )
            if update.kept_edits:
                job.notify(Notice(f"kept your edits of {format_list(update.kept_edits)}"))
            job.notify(
                Notice(f"wrote {data_directory}; {table.path} leads back to the sources, so keep it private")
            )
    omitted = [
        {"source": case.path, "description": case.title, "reason": reason} for case, reason in plan.omitted
    ]
    return Conversion(data_directory / CASES_FILE if store else None, records, omitted, job.notices)


def _check_unpaired(job: Job, source: Source, export: Export) -> None:
    if export.unpaired and job.options["skip_unpaired"]:
        count = format_count(len(export.unpaired), "annotation")
        job.notify(
            WarningNotice(f"skipped {count} with no image: {format_list(export.unpaired, MAX_LISTED_PATHS)}")
        )
    elif export.unpaired:
        causes = truncate_causes([f"{source.root}/{text}" for text in export.unpaired])
        remedy = Remedy(
            "put each image under SOURCE or, to go on without them", options={"skip_unpaired": True}
        )
        raise DataError(*causes, remedies=[remedy])


def _build_records(
    plan: Plan, identities: Sequence[tuple[str, int]], splits: Sequence[str]
) -> list[dict[str, Any]]:
    names = {entry.id: entry.name or str(entry.id) for entry in plan.output_classes}
    return [
        {
            "case": case_id,
            "patient": patient,
            "split": split,
            "source": case.source.path,
            "description": case.source.title,
            "size": reverse_axes(case.shape),
            "structures": {names[class_id]: count for class_id, count in case.voxel_counts.items()},
        }
        for case, (case_id, patient), split in zip(plan.cases, identities, splits, strict=True)
    ]


def _describe_cases(records: Sequence[dict[str, Any]]) -> str:
    patient_count = len({record["patient"] for record in records})
    text = f"{format_count(len(records), 'case')} of {format_count(patient_count, 'patient')}"
    split_counts = Counter(record["split"] for record in records)
    if split_counts.keys() == {"train"}:
        return text
    return f"{text} ({', '.join(f'{count:,} {split}' for split, count in sorted(split_counts.items()))})"


def _write_files(
    job: Job, source: Source, plan: Plan, records: Sequence[dict[str, Any]], scratch_directory: str
) -> dict[str, tuple[str, str]]:
    """Write every file of DATA to `scratch_directory`. Return each one's temporary path and hash, by path."""
    settings = WriteSettings(source.root, scratch_directory, plan.output_classes, plan.has_overlaps)
    tasks = [
        WriteTask(case.source, record["case"], case.shape, case.classes if plan.has_labels else None)
        for case, record in zip(plan.cases, records, strict=True)
    ]
    cases = [case.source for case in plan.cases]
    task_type = GenericAlias(WriteTask, type(cases[0]))
    results = map_cases(
        job.pool, partial(write_case, settings), tasks, cases, WrittenCase, "writing", task_type
    )
    raise_case_errors(
        [(task.case, result.error) for task, result in zip(tasks, results, strict=True) if result.error]
    )
    files = {path: entry for result in results for path, entry in result.files.items()}
    documents = PendingFiles(scratch_directory, job.pool.caches)
    contents = {
        DESCRIPTION_FILE: format_description(plan, files),
        CASES_FILE: format_csv(CASES_HEADINGS, sorted(records, key=lambda record: record["case"])),
    }
    for path, content in contents.items():
        documents.create(path).write(content)
        documents.by_path[path].file.close()
    return files | documents.list_hashes()
