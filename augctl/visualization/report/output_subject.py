"""Load the subject of a report from OUT's manifest. Samples are decoded only if it lacks valid statistics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import replace
from pathlib import Path

from augctl.analysis.class_summary import SummaryOptions
from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.strings import format_count, format_list
from augctl.dataset.analysis import ASSUMED_COMPRESSION_RATIO, MAX_ALIGNMENT_CASES
from augctl.dataset.class_map import map_class_names
from augctl.discovery.description import load_description
from augctl.discovery.model import TRAIN, VAL
from augctl.discovery.search import discover_cases
from augctl.discovery.tree import MANIFEST_FILE, get_data_root, scan_tree
from augctl.io.case_files import HashedFiles
from augctl.io.case_reader import StoredCase, read_labels
from augctl.io.hashing import hash_files
from augctl.output import manifest, serialization
from augctl.output.schema import NO_STEPS, ManifestHeader, Record
from augctl.output.validation import validate_manifest
from augctl.output.verify import check_leaks
from augctl.parallel.pool import Pool
from augctl.visualization.report.measurement import measure_cases, rank_alignment
from augctl.visualization.report.model import CaseSource, ReportCase, Subject
from augctl.workflows.open_dataset import open_from_manifest

# The decoded size of the originals whose alignment is tested. It keeps a report much faster than its run.
MAX_ALIGNMENT_BYTES = 2**32


def load_output_subject(root: Path, data_path: Path | None, pool: Pool) -> Subject:
    header, records = manifest.read_manifest(root / MANIFEST_FILE)
    validate_manifest(root / MANIFEST_FILE, header, records)
    loader, splits = open_from_manifest(root, header, records)
    options = _get_summary_options(header, records)
    class_map = _invert_conversion(header, options)
    patients = header.patients | header.held_out
    channels = {
        case_id: tuple(serialization.deserialize_image_stats(entry.image_stats).intensity_channels)
        for case_id, entry in header.cases.items()
        if entry.image_stats
    }
    default_channels = next(iter(channels.values()), ())  # A case that is only copied may have none.
    files_by_id, edited_ids = dict(loader.cases), _find_edited_cases(root, records, pool)

    def build_case(record: Record) -> ReportCase:
        files = files_by_id.get(record.id) or HashedFiles(tuple(file.path for file in record.images), ())
        is_edited = record.id in edited_ids
        host_channels = channels.get(record.sources[0], default_channels)
        source = CaseSource(str(root), files, host_channels, class_map, bool(header.conversion))
        if files.has_soft_label:  # Its foreground is stored as 1.
            class_ids = {summary.class_id for summary in record.statistics} - {options.background}
            source = replace(source, class_map={0: options.background, 1: max(class_ids, default=1)})
        return ReportCase(
            record.id,
            source,
            frozenset(patients.get(origin, origin) for origin in record.origins or record.sources),
            () if is_edited else record.statistics,
            () if record.steps == NO_STEPS else record.sources,
            record.steps,
            record.outlier_score,
            is_edited,
            record.statistics if is_edited else (),
        )

    samples = [build_case(record) for record in records if record.steps != NO_STEPS]
    copies = {record.sources[0]: build_case(record) for record in records if record.steps == NO_STEPS}
    held_out_ids = {*header.held_out, *(record.sources[0] for record in records if record.split != TRAIN)}
    if data_path:
        data_root = get_data_root(data_path)
        for case_id, files in _find_data_files(data_root, header, copies, pool):
            source = CaseSource(str(data_root), files, channels.get(case_id, default_channels))
            copies[case_id] = ReportCase(case_id, source, frozenset([patients.get(case_id, case_id)]))
    originals = {case_id: case for case_id, case in copies.items() if case_id not in held_out_ids}

    stored_sizes = (sum(file.size for file in record.files) for record in records)
    case_bytes = ASSUMED_COMPRESSION_RATIO * max(stored_sizes, default=0)
    max_edge_count = min(MAX_ALIGNMENT_CASES, max(16, MAX_ALIGNMENT_BYTES // (case_bytes + 1)))
    edge_ids = [case.id for case in originals.values()][:: math.ceil(len(originals) / max_edge_count) or 1]
    validation_ids = {case_id for fold in splits for case_id in fold[VAL]}
    validation_cases = [copies[key] for key in copies.keys() - originals if copies[key].id in validation_ids]
    cases = [*samples, *validation_cases, *originals.values()]
    measured, edges = measure_cases(cases, set(edge_ids), options, case_bytes, pool)
    copies = {case_id: measured.get(case, case) for case_id, case in copies.items()}
    lineage, leaks = check_leaks(root, header, records, pool)
    stored = _read_any_label([*originals.values(), *samples])
    return Subject(
        name=root.resolve().name,
        originals={case_id: copies[case_id] for case_id in originals},
        other_cases={case_id: case for case_id, case in copies.items() if case_id not in originals},
        samples=[measured[sample] for sample in samples],
        class_names=_read_class_names(root, header, records, stored, class_map, pool),
        summary_options=options,
        patients=patients,
        splits=splits if validation_ids else [],
        near_duplicates=lineage.near_duplicates,
        alignment_ranks=rank_alignment(edges, patients),
        alignment_count=len(edges),
        warnings=[*header.warnings, *_describe_edits(list(measured.values()), edited_ids)],
        case_bytes=case_bytes,
        grid=stored.case.grid if stored else None,
        header=header,
        errors=leaks,
    )


def _get_summary_options(header: ManifestHeader, records: Sequence[Record]) -> SummaryOptions:
    options = serialization.deserialize_summary_options(header)
    if any(record.statistics for record in records):
        return options
    # An older manifest records instances only where they affected its samples.
    evidence = (
        header.options.instances,
        header.reading.files_are_instances,
        header.style.renumber_mirrored_instances,
        header.mix and header.mix.instances,
        header.conversion and header.conversion.others,
    )
    return replace(options, has_instances=any(evidence))


def _invert_conversion(header: ManifestHeader, options: SummaryOptions) -> dict[int, int]:
    """Return DATA's class id for each id of nnU-Net's layout that differs from it."""
    if not (conversion := header.conversion):
        return {}
    class_map = {converted_id: class_id for class_id, converted_id in reversed(conversion.classes.items())}
    if conversion.others:
        class_map[conversion.others] = options.instance_class_id
    return {
        converted_id: class_id for converted_id, class_id in class_map.items() if converted_id != class_id
    }


def _find_edited_cases(root: Path, records: Sequence[Record], pool: Pool) -> set[str]:
    """Return the ids of the cases with a missing or changed file. Only files that may differ are hashed."""
    manifest_time = (root / MANIFEST_FILE).stat().st_mtime_ns
    suspects = {}
    for record in records:
        for file in record.files:
            with suppress(OSError):
                status = (root / file.path).stat()
                if (
                    status.st_size == file.size
                    and max(status.st_mtime_ns, status.st_ctime_ns) < manifest_time
                ):
                    continue
            suspects[file.path] = record.id, file.sha256
    digests, _ = hash_files(root, suspects, pool)
    return {
        case_id
        for path, (case_id, sha256) in suspects.items()
        if path not in digests or digests[path].sha256 != sha256
    }


def _describe_edits(cases: Sequence[ReportCase], edited_ids: set[str]) -> Iterator[str]:
    if edited_ids:
        yield (
            f"the files of {format_count(len(edited_ids), 'case')} differ from those that the run wrote:"
            f" {format_list(sorted(edited_ids), 20)}; this report describes them as they are now"
        )
    if unreadable_ids := [case.id for case in cases if case.error]:
        yield f"{format_list(unreadable_ids, 20)} cannot be read; `augctl verify` lists the damaged files"


def _find_data_files(
    root: Path, header: ManifestHeader, copies: Mapping[str, ReportCase], pool: Pool
) -> list[tuple[str, HashedFiles]]:
    """Return the files in DATA of the cases that OUT lacks. Raise `DataError` if they are not the run's."""
    entries = {case_id: entry for case_id, entry in header.cases.items() if case_id not in copies}
    paths = {path for entry in entries.values() for path in entry.paths}
    expected = {file.path: file.sha256 for file in header.inputs if file.path in paths}
    digests, _ = hash_files(root, expected, pool)
    if mismatches := [
        path for path in expected if path not in digests or digests[path].sha256 != expected[path]
    ]:
        raise DataError(
            f"{root}: it lacks {format_list(mismatches, 3)} as the manifest records them;"
            " set `data` to the DATA of the run"
        )
    return [
        (case_id, serialization.deserialize_source(entry, header.reading, {}))
        for case_id, entry in entries.items()
    ]


def _read_any_label(cases: Sequence[ReportCase]) -> StoredCase | None:
    """Return the first of `cases` that can be read, without the voxels of its images."""
    for case in cases:
        with suppress(DataError):
            return read_labels(Path(case.source.root), case.source.files, Caches())
    return None


def _read_class_names(
    root: Path,
    header: ManifestHeader,
    records: Sequence[Record],
    stored: StoredCase | None,
    class_map: Mapping[int, int],
    pool: Pool,
) -> dict[int, str]:
    """Return the names in the label of `stored` and in OUT's metadata. Unnamed classes show their ids."""
    reading = serialization.deserialize_decode_options(header.reading)
    names = map_class_names(reading.structure_names, dict(reading.class_map))
    if stored and not names:
        names = dict(stored.label.header.class_names) | stored.diagnostics.class_names
    with suppress(DataError):
        tree, roles = scan_tree(root, None, pool.caches), manifest.get_recorded_roles(records)
        discovery = discover_cases(tree, load_description(root, None), None, roles)
        names |= {class_map.get(key, key): name for key, name in discovery.class_names.items()}
    return names
