"""Read and write the manifest: a header line, then one record for each case of OUT."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from augctl.core.errors import DataError, UsageError
from augctl.discovery.model import Role
from augctl.discovery.tree import MANIFEST_FILE, WORK_DIRECTORY, is_own_manifest
from augctl.output.migrate import MIGRATIONS, migrate_lines
from augctl.output.schema import FORMAT, FileEntry, ManifestHeader, Record
from augctl.splits.lineage import Lineage

RESTORE_REMEDY = "run the command that wrote it again, or restore the file"


class TruncatedManifestError(DataError):
    """A manifest that was only partially written."""


class _FormatHeader(Struct):
    """The only key that the header of every format has."""

    format: int


def encode_lines(header: ManifestHeader, records: Iterable[Record]) -> Iterator[bytes]:
    yield encode_line(header)
    yield from map(encode_line, records)


def encode_line(value: Any) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def locate_manifest(location: Path) -> Path:
    """Return the path of a manifest. `location` is the manifest itself or its directory."""
    path = location / MANIFEST_FILE if location.is_dir() else location
    if path.exists():
        return path
    if (path.parent / WORK_DIRECTORY).exists():
        raise DataError(
            f"{path.parent}: it has no {path.name}; its run has not finished; run its command again"
        )
    if not location.is_dir():
        raise UsageError(f"{location}: there is no such file or directory; check the path")
    raise DataError(f"{location}: it has no {path.name}; specify a directory that augctl wrote")


def has_final_newline(path: Path) -> bool:
    """Return whether `path` exists and ends with a newline, as a completely written manifest does."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"
    return False


def read_manifest(path: Path) -> tuple[ManifestHeader, list[Record]]:
    """Read a manifest of any released format, and return it in the current format."""
    header, records = None, []
    try:
        with path.open("rb") as file:
            header_line = file.readline()
            format_version = msgspec.json.decode(header_line, type=_FormatHeader).format
            if format_version != FORMAT and format_version not in MIGRATIONS:
                raise DataError(
                    f"{path}: it has format {format_version}, and this augctl reads up to {FORMAT};"
                    " upgrade augctl"
                )
            stored_lines = itertools.chain([header_line], filter(bytes.strip, file))
            current_lines = migrate_lines(format_version, stored_lines)
            header = msgspec.json.decode(next(current_lines), type=ManifestHeader)
            for record in map(msgspec.json.Decoder(Record).decode, current_lines):
                records.append(record)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if not is_own_manifest(path):
            raise DataError(
                f"{path}: it is not an augctl manifest; specify a directory that augctl wrote"
            ) from None
        if not has_final_newline(path) or b"\0" in path.read_bytes():
            raise TruncatedManifestError(
                f"{path}: it is truncated, as after a power failure; {RESTORE_REMEDY}"
            ) from None
        line_number = len(records) + 2 if header else 1
        raise DataError(f"{path}: line {line_number} is invalid ({error}); restore the file") from None
    if len(records) != header.records:
        error_type = TruncatedManifestError if len(records) < header.records else DataError
        raise error_type(f"{path}: it lists {len(records)} of its {header.records} cases; {RESTORE_REMEDY}")
    return header, records


def index_files(header: ManifestHeader, records: Iterable[Record]) -> dict[str, FileEntry]:
    """Return, by path, the files of `records` and those that belong to no case."""
    record_files = (file for record in records for file in record.files)
    return {file.path: file for file in (*header.files, *record_files)}


def build_lineage(header: ManifestHeader, records: Iterable[Record]) -> Lineage:
    origins = {record.id: record.origins for record in records if record.origins}
    return Lineage(
        origins, header.patients, header.held_out, header.evidence, header.categories, header.twins or ()
    )


def build_lineage_by_label(header: ManifestHeader, records: Sequence[Record]) -> Lineage:
    """Return the recorded lineage keyed by label path, because a layout may give a case another id."""
    origins = {
        file.path: record.origins for record in records if record.origins for file in record.label_files
    }
    return replace(build_lineage(header, ()), origins=origins)


def get_recorded_roles(records: Iterable[Record]) -> dict[str, tuple[Role, str]]:
    """Return each file's role and name by path, so that discovery need not infer them again."""
    roles: dict[str, tuple[Role, str]] = {}
    for record in records:
        roles |= {file.path: ("image", "") for file in record.images}
        roles |= {file.path: ("label", file.name) for file in record.label_files}
        roles |= {file.path: ("mask", file.name) for file in record.masks}
    return roles


def read_own_manifest(root: Path) -> tuple[ManifestHeader, list[Record]] | None:
    """Read the manifest of the dataset at `root`, or return None if augctl did not write one there."""
    return read_manifest(root / MANIFEST_FILE) if is_own_manifest(root / MANIFEST_FILE) else None
