"""The state of OUT: which files augctl owns, which are complete, and how to update them crash-safely.

The manifest is withdrawn before any file changes, and is written again only after every file is flushed.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from augctl.core.errors import DataError
from augctl.discovery.tree import MANIFEST_FILE, WORK_DIRECTORY, get_parent_directories
from augctl.io.hashing import hash_files
from augctl.output import disk, journal, manifest
from augctl.output.atomic_files import OutputPaths
from augctl.output.journal import JOURNAL_NAME, PREVIOUS_MANIFEST_NAME, JournalEntry
from augctl.output.schema import FileEntry, ManifestHeader, Record
from augctl.parallel.pool import Pool


class OutputStore:
    """The files and records of OUT. All paths are relative to OUT."""

    def __init__(self, output_directory: Path, scratch_directory: Path | None = None) -> None:
        """Read OUT's state without changing it. Only a run that holds the lock has a `scratch_directory`."""
        self.output_directory = output_directory
        self._work_directory = output_directory / WORK_DIRECTORY
        self.scratch_directory = scratch_directory
        self.header: ManifestHeader | None = None  # of the last run, finished or not
        self.records: dict[str, Record] = {}  # by key
        self.files: dict[str, FileEntry | None] = {}  # every path that augctl owns; None until it is written
        self._previous_hashes: dict[str, set[str]] = defaultdict(set)  # of earlier versions, by path
        self.recorded_texts: dict[str, str] = {}  # by path, the last text that augctl wrote there
        self._flushed_paths: set[str] = set()
        self.is_complete = self._load_manifest(output_directory / MANIFEST_FILE)
        self._manifest_mtime_ns = (
            (output_directory / MANIFEST_FILE).stat().st_mtime_ns if self.is_complete else 0
        )
        if not self.is_complete:
            self._load_manifest(self._work_directory / PREVIOUS_MANIFEST_NAME)
            for entry in journal.read_entries(self._work_directory):
                self._apply_entry(entry)

    @property
    def output_paths(self) -> OutputPaths:
        assert self.scratch_directory
        return OutputPaths(str(self.output_directory), str(self.scratch_directory))

    def _load_manifest(self, path: Path) -> bool:
        """Apply the manifest at `path`, and return False if it is missing or truncated."""
        if not path.exists():
            return False
        try:
            header, records = manifest.read_manifest(path)
        except manifest.TruncatedManifestError:
            return False
        self._apply_entry(JournalEntry(header, (), records, header.files))
        return True

    def _apply_entry(self, entry: JournalEntry) -> None:
        self.header = entry.header or self.header
        self.records |= {record.key: record for record in entry.records}
        for path in entry.claims:
            self._set_file(path, None)
        for files in (entry.files, *(record.files for record in entry.records)):
            for file in files:
                self._set_file(file.path, file)

    def _set_file(self, path: str, file: FileEntry | None) -> None:
        if previous_file := self.files.get(path):
            self._previous_hashes[path].add(previous_file.sha256)
        self.files[path] = file
        if file and file.text:
            self.recorded_texts[path] = file.text

    def get_current_records(self) -> dict[str, Record]:
        """Return, by key, the records whose files no later run has claimed or replaced."""
        return {
            key: record
            for key, record in self.records.items()
            if all(self.files[file.path] == file for file in record.files)
        }

    def check_files(
        self, paths: Iterable[str], pool: Pool, skip_hash_if_unmodified: bool
    ) -> tuple[set[str], list[str]]:
        """Return those of `paths` that match their record, and those whose content augctl did not write.

        With `skip_hash_if_unmodified`, a file of the recorded size that is older than the manifest is
        assumed to match.
        """
        intact_paths: set[str] = set()
        paths_to_hash: set[str] = set()
        for path in self.files.keys() & paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                stat, file = os.stat(f"{self.output_directory}/{path}"), self.files[path]
                is_unmodified = max(stat.st_mtime_ns, stat.st_ctime_ns) < self._manifest_mtime_ns
                if skip_hash_if_unmodified and is_unmodified and file and stat.st_size == file.size:
                    intact_paths.add(path)
                else:
                    paths_to_hash.add(path)
        digests, _ = hash_files(self.output_directory, paths_to_hash, pool)
        outdated_paths = set()
        for path, digest in digests.items():
            if (file := self.files[path]) and digest.sha256 == file.sha256:
                intact_paths.add(path)
            elif digest.sha256 in self._previous_hashes[path]:
                outdated_paths.add(path)
        unknown_paths = paths_to_hash - intact_paths - outdated_paths
        return intact_paths, sorted(
            path for path in unknown_paths if not disk.is_partially_written(self.output_directory / path)
        )

    def check_directories(self, paths: Iterable[str]) -> None:
        """Raise `DataError` if a parent directory of one of `paths` is a link."""
        for directory in sorted(get_parent_directories(paths)):
            if (
                target := (self.output_directory / directory).resolve()
            ) != self.output_directory.resolve() / directory:
                raise DataError(
                    f"{self.output_directory / directory}: it is a link to {target},"
                    " and augctl does not write through"
                    " links; make it a regular directory"
                )

    def find_untracked_files(self, paths: Collection[str]) -> list[str]:
        """Return those of `paths` that exist, but of which augctl has no record."""
        existing_directories = {
            name for name in get_parent_directories(paths) if os.path.lexists(self.output_directory / name)
        }
        return [
            path
            for path in paths
            if path not in self.files
            and path.rpartition("/")[0] in existing_directories
            and os.path.lexists(f"{self.output_directory}/{path}")
        ]

    def begin_update(
        self, header: ManifestHeader, written_paths: Collection[str], removed_paths: Collection[str]
    ) -> None:
        """Withdraw the manifest, journal the paths, delete `removed_paths` and create the directories."""
        journal_path = self._work_directory / JOURNAL_NAME
        if self.is_complete:
            journal_path.unlink(missing_ok=True)
            os.replace(self.output_directory / MANIFEST_FILE, self._work_directory / PREVIOUS_MANIFEST_NAME)
            self.is_complete = False
        self._append_entry(JournalEntry(header, [*written_paths, *removed_paths]))
        (self.output_directory / MANIFEST_FILE).unlink(
            missing_ok=True
        )  # A crash may have left a truncated one.
        for path in (journal_path, self._work_directory, self.output_directory):
            disk.flush_path(path)
        for name in removed_paths:
            (self.output_directory / name).unlink(missing_ok=True)
        for directory in {(self.output_directory / name).parent for name in removed_paths}:
            with suppress(OSError):  # It stops at the first directory that is not empty.
                os.removedirs(directory)
        if removed_paths:  # After a power failure, a deleted split list must not reappear beside new samples.
            disk.flush_path(self.output_directory)
        for name in get_parent_directories(written_paths):
            (self.output_directory / name).mkdir(parents=True, exist_ok=True)

    @contextmanager
    def collect_records(self) -> Iterator[Callable[[Sequence[Record]], None]]:
        """Yield a function that adds the records of finished samples, and flushes their files meanwhile.

        They are added in memory only, because the workers that wrote them have journalled them.
        """

        def add_records(records: Sequence[Record]) -> None:
            self._apply_entry(JournalEntry(records=records))
            paths = [file.path for record in records for file in record.files]
            submit_paths(paths)
            self._flushed_paths.update(paths)

        with disk.flush_in_background(self.output_directory, len(self.files)) as submit_paths:
            yield add_records

    def add_file(self, file: FileEntry) -> None:
        self._append_entry(JournalEntry(files=[file]))

    def _append_entry(self, entry: JournalEntry) -> None:
        journal.append_entry(self._work_directory / JOURNAL_NAME, entry)
        self._apply_entry(entry)

    def write_manifest(self, header: ManifestHeader, records: Iterable[Record]) -> None:
        """Flush every file to disk, then write the manifest atomically."""
        temporary_path = Path(self.output_paths.scratch_directory, MANIFEST_FILE)
        with self.output_paths.report_write_errors(MANIFEST_FILE):
            with temporary_path.open("xb") as file:
                file.writelines(manifest.encode_lines(header, records))
            paths = {path for path, file in self.files.items() if file}
            directories = {
                parent
                for name in get_parent_directories(paths)
                for parent in (name, *PurePosixPath(name).parents)
            }
            disk.flush_path(temporary_path)
            remaining_paths = [*(paths - self._flushed_paths), *map(str, directories)]
            with disk.flush_in_background(self.output_directory, len(remaining_paths)) as submit_paths:
                submit_paths(remaining_paths)
            os.replace(temporary_path, self.output_directory / MANIFEST_FILE)
            disk.flush_path(self.output_directory)
        self.is_complete = True

    def touch_manifest(self) -> None:
        """Update the manifest's modification time, so that make considers the target up to date."""
        os.utime(
            self.output_directory / MANIFEST_FILE, follow_symlinks=os.utime not in os.supports_follow_symlinks
        )
