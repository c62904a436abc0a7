"""Verify a finished dataset against its manifest, and check its folds and splits for leakage."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.notices import Notice
from augctl.core.strings import format_count
from augctl.dataset.analysis import read_thumbnails
from augctl.discovery import description
from augctl.discovery.model import BY_OPTION, TRAIN, CaseFiles, make_case_files
from augctl.discovery.tree import IGNORED_NAMES, MANIFEST_FILE, SPLITS_FILE, WORK_DIRECTORY
from augctl.io import formats
from augctl.io.hashing import hash_files
from augctl.io.text import read_bytes
from augctl.output import manifest
from augctl.output.schema import ManifestHeader, Record
from augctl.parallel.pool import Pool
from augctl.splits.leaks import find_leaks
from augctl.splits.lineage import Lineage, trace_lineage
from augctl.splits.patients import assign_patients


def verify_output(location: Path, pool: Pool) -> tuple[list[str], list[Notice]]:
    """Return the verification errors, and notices of what was checked. `location` is OUT or its manifest."""
    manifest_path = manifest.locate_manifest(location)
    output_directory = manifest_path.parent
    header, records = manifest.read_manifest(manifest_path)
    expected_files = manifest.index_files(header, records)
    digests, _ = hash_files(output_directory, expected_files, pool)
    intact_paths = {path for path, digest in digests.items() if digest.sha256 == expected_files[path].sha256}
    errors = [f"missing: {path}" for path in expected_files if path not in digests]
    errors += [f"changed: {path}" for path in digests if path not in intact_paths]
    # A detached header and its voxel file can both be intact, and still not match each other.
    detached_headers = [
        file
        for path, file in expected_files.items()
        if {path, formats.get_voxel_path(path)} <= intact_paths and file.crc32
    ]
    header_paths = [str(output_directory / file.path) for file in detached_headers]
    checksums = pool.map_tasks(_compute_voxel_checksum, header_paths, int | None)
    errors += [
        f"unreadable: {file.path} does not match its voxel file; replay the manifest to repair it"
        for file, checksum in zip(detached_headers, checksums, strict=True)
        if checksum != file.crc32
    ]
    stray_paths = _find_unlisted_files(output_directory, {manifest_path.name, *expected_files})
    errors += [f"stray: {path}" for path in stray_paths]

    lineage, leaks = check_leaks(output_directory, header, records, pool)
    set_count = format_count(len(lineage.near_duplicates), "set")
    messages = [f"{lineage.describe_patients()}; {set_count} of near-duplicates"]
    if not errors:
        messages.append(f"{location}: all {format_count(len(expected_files), 'file')} match the manifest")
    if not leaks:
        passed_checks = []
        if (output_directory / SPLITS_FILE).is_file():
            passed_checks.append("no fold leaks")
        if lineage.held_out:
            passed_checks.append("no held-out patient or image is trained on")
        conclusion = " and ".join(passed_checks) or "there is no fold or held-out split to check"
        messages.append(f"given those patients and near-duplicates, {conclusion}")
    return errors + leaks, list(map(Notice, messages))


def check_leaks(
    output_directory: Path, header: ManifestHeader, records: Sequence[Record], pool: Pool
) -> tuple[Lineage, list[str]]:
    """Return the lineage, and a message per leak in any document of `output_directory`, tracked or not."""
    if header.twins is not None:
        lineage = manifest.build_lineage(header, records)
    else:
        lineage = _infer_lineage(output_directory, header, records, pool)
    case_paths = (file.path for record in records for file in record.files)
    leaks = find_leaks(
        sorted(_find_unlisted_files(output_directory, {MANIFEST_FILE, *case_paths})),
        lambda path: read_bytes(output_directory / path),
        _list_cases(records),
        lineage,
        description.load_description(output_directory, None),
        use_table_groups=BY_OPTION not in header.evidence.values(),
    )
    return lineage, list(dict.fromkeys(message for _, message in leaks))


def _list_cases(records: Sequence[Record]) -> list[CaseFiles]:
    return [
        make_case_files(
            record.id,
            (file.path for file in record.images),
            {file.name: file.path for file in record.label_files},
            record.split,
        )
        for record in records
    ]


def _compute_voxel_checksum(path: str, caches: Caches) -> int | None:
    """Return the CRC-32 of the voxels of the image at `path`, or None if it is unreadable."""
    try:
        return formats.read_image(Path(path)).compute_checksum()
    except DataError:
        return None


def _find_unlisted_files(output_directory: Path, listed_paths: Collection[str]) -> Iterator[str]:
    for directory, subdirectories, names in output_directory.walk():  # `names` includes directory symlinks.
        # The work directory remains if a run is killed just after it writes the manifest.
        if directory == output_directory and WORK_DIRECTORY in subdirectories:
            subdirectories.remove(WORK_DIRECTORY)
        for name in sorted(names):
            path = (directory / name).relative_to(output_directory).as_posix()
            if path not in listed_paths and name.lower() not in IGNORED_NAMES:
                yield path


def _infer_lineage(
    output_directory: Path, header: ManifestHeader, records: Sequence[Record], pool: Pool
) -> Lineage:
    """Infer the lineage from OUT's names and images, for a manifest that predates near-duplicate search."""
    cases = assign_patients(_list_cases(records), {}).cases
    lineage = trace_lineage(cases, header.options.group_by, manifest.build_lineage_by_label(header, records))
    unmixed_cases = [case for case in cases if case.split != TRAIN or len(lineage.origins[case.id]) == 1]
    cases_by_origin = {lineage.origins.get(case.id, (case.id,)): case for case in reversed(unmixed_cases)}
    thumbnails, _ = read_thumbnails(output_directory, list(cases_by_origin.values()), pool)
    return lineage.add_near_duplicates(thumbnails, pool)
