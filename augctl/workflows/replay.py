"""Rebuild a dataset from its originals and the steps recorded in its manifest."""

from collections.abc import Sequence
from copy import replace
from pathlib import Path

from augctl.core.errors import DataError, UsageError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.strings import format_count, format_list
from augctl.dataset.analysis import ASSUMED_COMPRESSION_RATIO
from augctl.discovery.tree import MANIFEST_FILE, WORK_DIRECTORY, get_data_root
from augctl.io.hashing import hash_files
from augctl.output import lock, manifest, verify
from augctl.output.journal import PREVIOUS_MANIFEST_NAME
from augctl.output.sample import FileCopy, Sample
from augctl.output.schema import FileEntry, InputEntry, ManifestHeader, Record
from augctl.output.store import OutputStore
from augctl.output.validation import validate_manifest
from augctl.parallel.pool import Pool
from augctl.workflows import run
from augctl.workflows.job import Job, Result
from augctl.workflows.keys import compute_key, get_versions
from augctl.workflows.plan import Plan, list_source_paths
from augctl.workflows.run import UpdateResult


def replay_manifest(
    job: Job, manifest_location: Path, data_path: Path, output_directory: Path, only: Sequence[str]
) -> Result:
    """Rebuild the cases that `only` names, or the whole dataset if it is empty."""
    lock.check_output_directory(output_directory, data_path)
    overwrite = job.options["overwrite"]
    with lock.lock_output_directory(output_directory, job.pool, job.notify) as store:
        path = _find_manifest(manifest_location, output_directory)
        header, all_records = manifest.read_manifest(path)
        records = _select_records(path, all_records, only) if only else all_records
        validate_manifest(path, header, records)
        if only or not overwrite:
            _check_same_dataset(store, all_records, can_replace=not only)
        plan = _build_plan(header, records, get_data_root(data_path), job.pool, is_partial=bool(only))
        if only:
            _check_no_unfinished_run(store, plan)
        written = run.update_output(plan, store, job.pool, overwrite, skip_hash_if_unmodified=False)
        notice = _compare_with_manifest(path, header, records, written, output_directory)

        # The new manifest lists every case in OUT, including those that an earlier replay wrote.
        records_by_key = store.get_current_records()
        output_records = [
            records_by_key[record.key] for record in all_records if record.key in records_by_key
        ]
        files = [file for entry in header.files if (file := store.files.get(entry.path))]
        if len(output_records) == len(all_records) and len(files) == len(header.files):
            key = header.key
            _, leaks = verify.check_leaks(output_directory, header, output_records, job.pool)
        else:
            key, leaks = compute_key(header.key, [record.id for record in output_records]), []
        versions = get_versions() if isinstance(notice, WarningNotice) else header.versions
        run.write_manifest(store, replace(plan.header, key=key, versions=versions), output_records, files)
    job.notify(notice)
    if leaks:
        job.notify(
            WarningNotice(
                f"{output_directory} is rebuilt as it was recorded, but {format_list(leaks, 2)};"
                " run its command again with `overwrite=True` before you train on it"
            )
        )
    return Result(output_directory / MANIFEST_FILE, job.notices, written.records)


def _find_manifest(location: Path, output_directory: Path) -> Path:
    """Return the manifest at `location`, or its withdrawn copy if an in-place replay was interrupted."""
    output_manifest = output_directory.resolve() / MANIFEST_FILE
    is_in_place = location.resolve() in (output_manifest.parent, output_manifest)
    withdrawn_path = output_directory / WORK_DIRECTORY / PREVIOUS_MANIFEST_NAME
    if is_in_place and withdrawn_path.exists() and not manifest.has_final_newline(output_manifest):
        return withdrawn_path
    return manifest.locate_manifest(location)


def _select_records(path: Path, records: Sequence[Record], only: Sequence[str]) -> list[Record]:
    """Return the records that `only` names. Each item is one case id, or several separated by commas."""
    known_ids = {record.id for record in records}
    requested_ids: set[str] = set()
    for item in only:
        requested_ids.update([item] if item in known_ids else map(str.strip, item.split(",")))
    if unknown_ids := sorted(requested_ids - known_ids):
        raise UsageError(
            f"`only`: {path} has no case {format_list(unknown_ids)};"
            f" its cases are {format_list(record.id for record in records)}"
        )
    return [record for record in records if record.id in requested_ids]


def _check_same_dataset(store: OutputStore, records: Sequence[Record], can_replace: bool) -> None:
    keys = {record.key for record in records}
    if other_ids := [record.id for key, record in store.get_current_records().items() if key not in keys]:
        remedy = "add `overwrite=True` to replace them, or" if can_replace else "`only` never removes any, so"
        raise DataError(
            f"{store.output_directory}: it contains cases that this manifest does not describe"
            f" ({format_list(other_ids, 3)}); {remedy} specify another directory"
        )


def _check_no_unfinished_run(store: OutputStore, plan: Plan) -> None:
    """Raise `DataError` if a partial replay would write a manifest over another run's incomplete files."""
    planned_paths = {path for sample in plan.samples for path in sample.list_paths()}
    recorded_paths = {file.path for record in store.get_current_records().values() for file in record.files}
    if any(
        path not in planned_paths and path not in recorded_paths and not (file and (file.source or file.text))
        for path, file in store.files.items()
    ):
        raise DataError(
            f"{store.output_directory}: another run into it has not finished; run that command again first"
        )


def _compare_with_manifest(
    path: Path,
    header: ManifestHeader,
    records: Sequence[Record],
    written: UpdateResult,
    output_directory: Path,
) -> Notice:
    """Return a notice of whether the rebuilt bytes are equal. Raise `DataError` if text or voxels differ."""
    expected = manifest.index_files(header, records)
    rebuilt_files = [file for record in written.records for file in record.files]
    if mismatches := [file.path for file in written.files if file.sha256 != expected[file.path].sha256]:
        raise DataError(
            f"{path}: its text of {format_list(mismatches)} does not match that file's hash;"
            " restore the manifest"
        )
    version_changes = format_list(
        f"{library} {recorded_version} is now {get_versions().get(library)}"
        for library, recorded_version in header.versions.items()
        if recorded_version != get_versions().get(library)
    )
    # The entry of a detached header has the checksum of its voxel file, so equal bytes are not sufficient.
    if mismatches := [file.path for file in rebuilt_files if file.crc32 != expected[file.path].crc32]:
        cause = version_changes or "the library versions are equal, so the processor or the manifest differs"
        withdrawn_path = output_directory / WORK_DIRECTORY / PREVIOUS_MANIFEST_NAME
        withdrawn_note = f" (the previous one is {withdrawn_path})" if withdrawn_path.exists() else ""
        raise DataError(
            f"{output_directory}: the voxels of {format_list(mismatches)} differ from the recorded ones"
            f" ({cause}). The files are kept for inspection, with no manifest{withdrawn_note};"
            " for equal voxels use the recorded versions on the same processor type"
        )
    summary = f"rebuilt {format_count(len(written.records), 'case')} in {output_directory}"
    if mismatch_count := sum(file.sha256 != expected[file.path].sha256 for file in rebuilt_files):
        cause = version_changes or "another processor type"
        return WarningNotice(
            f"{summary}; the voxels are equal, but the bytes of {format_count(mismatch_count, 'file')} differ"
            f" ({cause})"
        )
    return Notice(f"{summary}, byte for byte")


def _build_plan(
    header: ManifestHeader, records: Sequence[Record], root: Path, pool: Pool, is_partial: bool
) -> Plan:
    metadata_files = () if is_partial else header.files
    record_files = [file for record in records for file in record.files]
    source_ids = list(dict.fromkeys(source_id for record in records for source_id in record.sources))
    input_paths = [path for case_id in source_ids for path in list_source_paths(header.cases[case_id], root)]
    input_paths += [file.source for file in (*metadata_files, *record_files) if file.source]
    sizes = {record.id: sum(file.size for file in record.files) for record in records}
    return Plan(
        root=root,
        header=replace(header, inputs=_verify_inputs(header, input_paths, root, pool)),
        samples=list(map(_build_sample, records)),
        files={file.path: _build_copy(file) if file.source else file.text or "" for file in metadata_files},
        estimated_sizes=sizes,
        host_ids=source_ids,
        max_case_bytes=ASSUMED_COMPRESSION_RATIO * max(sizes.values(), default=0),
        failures={},
        is_partial=is_partial,
    )


def _build_sample(record: Record) -> Sample:
    return Sample(
        id=record.id,
        sources=record.sources,
        images=tuple(file.path for file in record.images),
        labels={file.name: file.path for file in record.label_files},
        masks={file.name: file.path for file in record.masks},
        steps=record.steps,
        origins=record.origins,
        mix_mask_path=record.region.path if record.region else None,
        file_copies={file.path: _build_copy(file) for file in record.files if file.source},
        split=record.split,
        key=record.key,
        outlier_score=record.outlier_score,
        statistics=record.statistics,
    )


def _build_copy(file: FileEntry) -> FileCopy:
    return FileCopy(file.source or "", file.sha256, file.crc32, file.ranges)


def _verify_inputs(
    header: ManifestHeader, required_paths: Sequence[str], root: Path, pool: Pool
) -> tuple[InputEntry, ...]:
    """Check that `required_paths` have their recorded hashes under `root`, and return the manifest's inputs.

    A detached header's voxel file may have another path than the recorded one, so it is also matched by hash.
    """
    inputs = {file.path: file for file in header.inputs}
    inputs_by_hash = {file.sha256: file for file in header.inputs}
    digests, unreadable_paths = hash_files(root, required_paths, pool)
    problems = [f"{root}: it lacks {format_list(unreadable_paths)}"] if unreadable_paths else []
    for path, digest in digests.items():
        if path not in inputs and (entry := inputs_by_hash.get(digest.sha256)):
            inputs[path] = replace(entry, path=path)
        if path not in inputs or inputs[path].sha256 != digest.sha256:
            problems.append(f"{root / path}: its SHA-256 hash is not the one that the manifest records")
    if problems:
        raise DataError(*problems, "replay needs identical originals; specify the DATA of the first run")
    return tuple(inputs.values())
