"""Move a conversion's files into DATA. A file that the user added or edited there is never lost."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from augctl.core.errors import DataError, UsageError
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list
from augctl.discovery.tree import IGNORED_NAMES, WORK_DIRECTORY
from augctl.io.hashing import hash_content
from augctl.output import disk
from augctl.output.journal import JOURNAL_NAME

CASES_FILE = "cases.csv"  # It appears last, so it serves as a Makefile's target.
# The SHA-256 of each file that convert wrote, by path. While files are replaced, it has the old and the new.
RECORD_FILE = ".augctl-converted.json"

type Record = dict[str, list[str]]


def check_data_directory(data_directory: Path, source_path: Path) -> None:
    """Raise `UsageError` unless DATA is new, empty or an earlier conversion, and apart from SOURCE."""
    source_path = source_path.resolve()
    if source_path.is_relative_to(data_directory.resolve()) or data_directory.resolve().is_relative_to(
        source_path
    ):
        raise UsageError(
            f"{data_directory}: DATA must neither contain SOURCE ({source_path}) nor lie in it, as"
            " SOURCE is never changed; specify a directory beside it"
        )
    if not data_directory.exists():
        return
    if not data_directory.is_dir():
        raise UsageError(f"{data_directory}: DATA must be a directory; specify a new one")
    entries = [path for path in data_directory.iterdir() if path.name.lower() not in IGNORED_NAMES]
    untracked = sorted(path.name for path in entries if path.name != WORK_DIRECTORY or path.is_symlink())
    if untracked and (RECORD_FILE not in untracked or WORK_DIRECTORY in untracked):
        raise UsageError(
            f"{data_directory}: it contains files that convert did not write ({format_list(untracked, 3)});"
            " specify a new or empty directory"
        )


def _read_record(data_directory: Path) -> Record:
    with suppress(FileNotFoundError, msgspec.DecodeError):  # Without it, every file counts as the user's.
        return msgspec.json.decode((data_directory / RECORD_FILE).read_bytes(), type=Record)
    return {}


def _hash_file(path: Path) -> str:
    return "" if path.is_symlink() else hash_content(path)


class Update:
    """The changes that bring DATA up to date. `files` has each temporary path and hash, by path in DATA."""

    def __init__(self, data_directory: Path, files: Mapping[str, tuple[str, str]], overwrite: bool) -> None:
        self._directory, self._files, self._record = data_directory, files, _read_record(data_directory)
        present = {
            (directory / name).relative_to(data_directory).as_posix()
            for directory, _, file_names in data_directory.walk()  # A link to a directory counts as a file.
            for name in file_names
        }
        if blocked := sorted(
            present & {str(parent) for path in files for parent in PurePosixPath(path).parents}
        ):
            raise DataError(
                f"{data_directory / blocked[0]}: expected a directory, not a link or a file; move it away"
            )
        hashes = {path: _hash_file(data_directory / path) for path in present & {*files, *self._record}}
        current = {path for path in hashes if path in files and hashes[path] == files[path][1]}
        edited = {path for path in hashes.keys() - current if hashes[path] not in self._record.get(path, ())}
        # An edit stays valid while the conversion of its file is the same as before.
        self.kept_edits = sorted(
            path
            for path in edited
            if not overwrite and path in files and [files[path][1]] == self._record.get(path)
        )
        if (conflicts := sorted(edited - {*self.kept_edits})) and not overwrite:
            raise DataError(
                f"{data_directory}: {format_list(conflicts)} would be replaced, but differs from what"
                " convert wrote",
                remedies=[Remedy("move it away or, to discard the edits", options={"overwrite": True})],
            )
        self._new_paths = sorted(files.keys() - current - {*self.kept_edits} - {CASES_FILE})
        self.stale_paths = sorted(hashes.keys() - files.keys())

    def apply_changes(self) -> None:
        """Apply the changes. If that is interrupted, `.augctl/` stays, and no command reads DATA."""
        directory, files = self._directory, self._files
        new_record = {path: [digest] for path, (_, digest) in sorted(files.items())}
        marker = directory / WORK_DIRECTORY / JOURNAL_NAME
        marker.touch()
        both = {
            path: sorted({*self._record.get(path, ()), *new_record.get(path, ())})
            for path in self._record | new_record
        }
        self._write_record(both, marker.parent)
        if CASES_FILE not in self.kept_edits:
            (directory / CASES_FILE).unlink(missing_ok=True)
        for path in self.stale_paths:
            (directory / path).unlink()
            for parent in PurePosixPath(path).parents[:-1]:
                with suppress(OSError):
                    (directory / parent).rmdir()
        with disk.flush_in_background(directory, len(self._new_paths)) as flush_paths:
            for path in self._new_paths:
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                os.replace(files[path][0], directory / path)
            flush_paths([*self._new_paths, *{str(PurePosixPath(path).parent) for path in self._new_paths}])
        self._write_record(new_record, marker.parent)
        if CASES_FILE not in self.kept_edits:
            disk.flush_path(files[CASES_FILE][0])
            os.replace(files[CASES_FILE][0], directory / CASES_FILE)
        (directory / CASES_FILE).touch()
        marker.unlink()

    def _write_record(self, record: Record, work_directory: Path) -> None:
        temporary_path = work_directory / RECORD_FILE
        temporary_path.write_bytes(msgspec.json.encode(record))
        disk.flush_path(temporary_path)
        os.replace(temporary_path, self._directory / RECORD_FILE)
