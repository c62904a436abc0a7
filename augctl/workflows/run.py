"""Update OUT to match a plan. A first run, a resume and a rerun all compare keys in the same way."""

import itertools
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass

from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.strings import format_count, format_list
from augctl.discovery.description import DESCRIPTION_FILE
from augctl.discovery.tree import DATASET_FILE
from augctl.io import formats
from augctl.output.atomic_files import write_atomically
from augctl.output.sample import FileCopy
from augctl.output.schema import FileEntry, ManifestHeader, Record, validate_output_path
from augctl.output.store import OutputStore
from augctl.output.write import WriteResult, write_samples
from augctl.parallel.pool import Pool
from augctl.workflows.plan import Plan
from augctl.workflows.reruns import check_data_loss

MAX_TASK_BYTES = 2**25  # decoded size
MAX_TASK_SAMPLES = 50
MAX_FILE_NAME_BYTES = 255  # the limit of nearly every file system


@dataclass(frozen=True)
class UpdateResult:
    records: list[Record]
    files: list[FileEntry]  # the files that belong to no case
    written_case_count: int  # excludes the cases that were already up to date
    removed_file_count: int


def is_up_to_date(store: OutputStore, request_key: str, pool: Pool, overwrite: bool) -> bool:
    """Return whether OUT is the complete and unmodified output of the request with `request_key`."""
    if not (store.is_complete and store.header and store.header.key == request_key):
        return False
    intact_paths, _ = store.check_files(store.files, pool, skip_hash_if_unmodified=not overwrite)
    return len(intact_paths) == len(store.files)


def update_output(
    plan: Plan, store: OutputStore, pool: Pool, overwrite: bool, skip_hash_if_unmodified: bool
) -> UpdateResult:
    """Write the missing and outdated files of `plan`, and remove obsolete ones. The manifest is not written.

    `skip_hash_if_unmodified` is passed to `OutputStore.check_files`.
    """
    paths_by_key = {sample.key: sample.list_paths() for sample in plan.samples}
    planned_paths = _validate_paths([*itertools.chain(*paths_by_key.values()), *plan.files])
    keeps_unplanned = plan.failures or plan.is_partial
    obsolete_paths = [] if keeps_unplanned else [path for path in store.files if path not in planned_paths]
    records_by_key = store.get_current_records()
    reusable_keys = records_by_key.keys() & paths_by_key
    reusable_paths = {file.path for key in reusable_keys for file in records_by_key[key].files}
    reusable_paths |= {path for path in plan.files if _has_content(store.files.get(path), plan.files[path])}
    intact_paths, edited_paths = store.check_files(reusable_paths, pool, skip_hash_if_unmodified)
    pending_samples = [
        sample
        for sample in plan.samples
        if sample.key not in reusable_keys or not intact_paths.issuperset(paths_by_key[sample.key])
    ]
    other_paths = [path for path in plan.files if path not in intact_paths]
    if pending_samples or other_paths or obsolete_paths:
        # A listing may define a split, which is invalid while OUT is partially written. So listings are
        # removed before any change, and written again afterwards.
        other_paths = sorted({*other_paths, *_find_listings(plan, planned_paths)}, key=_get_write_order)
    paths_to_write = [path for sample in pending_samples for path in paths_by_key[sample.key]] + other_paths
    affected_paths = [*paths_to_write, *obsolete_paths]

    store.check_directories(affected_paths)
    if overwrite:
        edited_paths = []
    else:
        unchecked_paths = set(affected_paths) - reusable_paths
        _, other_edited_paths = store.check_files(unchecked_paths, pool, skip_hash_if_unmodified=False)
        edited_paths += other_edited_paths
    untracked_paths = store.find_untracked_files(paths_to_write)
    unverified_paths: set[str] = set()
    if not store.is_complete:
        # A crash may have truncated these files or lost their records. Comparing each with its newly
        # rendered content shows whether it did.
        unverified_paths = {*untracked_paths, *edited_paths} - {*obsolete_paths}
    elif untracked_paths:
        raise DataError(
            f"{store.output_directory}: {format_list(untracked_paths)} would be replaced,"
            " but augctl did not write them; move them elsewhere"
        )
    if not overwrite:
        edited_paths = [path for path in edited_paths if path not in unverified_paths]
        check_data_loss(store, plan, edited_paths, obsolete_paths)
    required_bytes = sum(plan.estimated_sizes[sample.id] for sample in pending_samples)
    check_free_disk_space(store, required_bytes, affected_paths)

    outdated_paths = {path for path in other_paths if path in store.files and path not in unverified_paths}
    store.begin_update(
        plan.header,
        [path for path in paths_to_write if path not in unverified_paths],
        sorted({*outdated_paths, *obsolete_paths}, key=_get_write_order, reverse=True),
    )
    failures = dict(plan.failures)
    pending_count = len(pending_samples)
    batch_size = _choose_batch_size(pending_count, plan.max_case_bytes, pool)
    if unverified_paths:
        pending_samples = [
            replace(sample, unverified_paths=tuple(unverified_paths.intersection(paths_by_key[sample.key])))
            for sample in pending_samples
        ]
    tasks = list(plan.make_write_tasks(store.output_paths, pending_samples, batch_size))
    results = pool.map_tasks(write_samples, tasks, WriteResult, plan.max_case_bytes, pending_count, "writing")
    with store.collect_records() as add_records:
        for result in results:
            add_records(result.records)
            failures |= result.failures
    if failures:
        raise DataError(
            *dict.fromkeys(failures.values()),
            f"{format_count(len(failures), 'case')} failed, so there is no manifest;"
            " the others are written, and the same command will resume the run",
        )
    for path in other_paths:
        store.add_file(_write_other_file(store, plan, path, unverified_paths, pool.caches))
    records = [store.records[sample.key] for sample in plan.samples]
    files = [file for path in plan.files if (file := store.files[path])]
    return UpdateResult(records, files, pending_count, len(obsolete_paths))


def write_manifest(
    store: OutputStore, header: ManifestHeader, records: Sequence[Record], files: Iterable[FileEntry]
) -> None:
    store.write_manifest(replace(header, files=tuple(files), records=len(records)), records)


def _find_listings(plan: Plan, planned_paths: set[str]) -> list[str]:
    """Return the paths of the generated texts in `plan.files`, other than sidecars and the description."""
    case_stems = {formats.split_extension(path)[0] for path in planned_paths - plan.files.keys()}
    return [
        path
        for path, content in plan.files.items()
        if isinstance(content, str)
        and path != DESCRIPTION_FILE
        and os.path.splitext(path)[0] not in case_stems
    ]


def _get_write_order(path: str) -> tuple[bool, bool, str]:
    """Return a sort key. Trainers start from dataset.json, so it is written last and removed first."""
    return path == DATASET_FILE, "/" not in path, path


def _choose_batch_size(sample_count: int, max_case_bytes: int, pool: Pool) -> int:
    """Return the maximum number of samples per task."""
    batch_size = min(MAX_TASK_SAMPLES, sample_count // (4 * pool.get_worker_count(max_case_bytes)))
    if pool.should_use_threads(max_case_bytes, sample_count):  # Small tasks let all threads work on one case.
        batch_size = min(batch_size, MAX_TASK_BYTES // (max_case_bytes + 1))
    return max(1, batch_size)


def _validate_paths(paths: list[str]) -> set[str]:
    """Return `paths` as a set. Raise `DataError` if any is a duplicate, outside OUT, or too long."""
    if duplicates := [path for path, use_count in Counter(map(str.casefold, paths)).items() if use_count > 1]:
        raise DataError(
            f"two files of OUT would both be {format_list(duplicates)};"
            " give each case its own files and a unique name"
        )
    for path in paths:
        try:
            validate_output_path(path)
        except ValueError as error:
            raise DataError(f"{error}; rename it") from None
        # A character takes at most four bytes, so most paths need no encoding.
        if 4 * len(path) <= MAX_FILE_NAME_BYTES:
            continue
        name_bytes = max(map(len, os.fsencode(path).split(b"/")))
        if name_bytes > MAX_FILE_NAME_BYTES:
            raise DataError(
                f"{path}: with the sample's suffix, this name has {name_bytes} bytes,"
                f" over the limit of {MAX_FILE_NAME_BYTES} bytes; shorten its case's name"
            )
    return set(paths)


def _has_content(file: FileEntry | None, content: FileCopy | str) -> bool:
    if file is None:
        return False
    if isinstance(content, str):
        return file.text == content
    return (file.source, file.sha256, file.ranges) == (content.source, content.sha256, content.ranges)


def _write_other_file(
    store: OutputStore, plan: Plan, path: str, unverified_paths: set[str], caches: Caches
) -> FileEntry:
    content = plan.files[path]
    with write_atomically(store.output_paths, path, caches, unverified_paths & {path}) as pending_files:
        if isinstance(content, str):
            pending_files.create(path).write(content.encode())
            return pending_files.build_entry(path, text=content)
        pending_files.copy_file(path, str(plan.root), content)
        return pending_files.build_entry(path, copy=content)


def check_free_disk_space(store: OutputStore, required_bytes: int, replaced_paths: Iterable[str]) -> None:
    """Raise `DataError` if `required_bytes`, minus the size of `replaced_paths`, exceeds the free space."""
    required_bytes -= sum(file.size for path in replaced_paths if (file := store.files.get(path)))
    if required_bytes > (free_bytes := shutil.disk_usage(store.output_directory).free):
        raise DataError(
            f"{store.output_directory}: the samples need about {required_bytes / 1e6:,.0f} MB,"
            f" and the disk has {free_bytes / 1e6:,.0f} MB free;"
            " request fewer samples, or choose a directory on another disk"
        )
