"""OUT/.augctl/, which records an unfinished run so that the same command can finish it.

    previous.jsonl   the manifest that the run withdrew
    journal.jsonl    the paths that the run may change, and the files that are complete
    run-*/           the current run's scratch directory: temporary files, and one journal per worker

A file reaches OUT only by a rename from its run's scratch directory. Removing that directory therefore stops
the run's workers from publishing anything, even if they are remote and cannot be signalled.
"""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from augctl.discovery.tree import MANIFEST_FILE, WORK_DIRECTORY
from augctl.output import manifest
from augctl.output.schema import FileEntry, ManifestHeader, Record, validate_output_path

JOURNAL_NAME = "journal.jsonl"
PREVIOUS_MANIFEST_NAME = "previous.jsonl"
WORKER_JOURNAL_SUFFIX = ".finished"


class JournalEntry(Struct, frozen=True, omit_defaults=True):
    """One line of a journal. Its field names are stored keys."""

    header: ManifestHeader | None = None
    claims: Sequence[str] = ()  # the paths that the run may write or remove
    records: Sequence[Record] = ()
    files: Sequence[FileEntry] = ()

    def __post_init__(self) -> None:
        for path in self.claims:
            validate_output_path(path)


def read_entries(work_directory: Path) -> Iterator[JournalEntry]:
    with suppress(FileNotFoundError), (work_directory / JOURNAL_NAME).open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeError):  # A crash or a full disk truncated the line.
                yield msgspec.json.decode(line, type=JournalEntry)


def append_entry(path: str | Path, entry: JournalEntry) -> None:
    # The leading newline terminates a previous line that was truncated.
    _append_bytes(path, b"\n" + msgspec.json.encode(entry))


def _append_bytes(path: str | Path, data: bytes) -> None:
    def open_without_following_links(path: str, flags: int) -> int:
        return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)

    with open(path, "ab", opener=open_without_following_links) as file:
        file.write(data)


def create_scratch_directory(work_directory: Path) -> Path:
    scratch_directory = work_directory / f"run-{uuid.uuid4().hex}"
    # The previous run may have removed `work_directory` when it released the lock.
    scratch_directory.mkdir(parents=True)
    return scratch_directory


def remove_scratch_directories(work_directory: Path, merge_journals: bool = True) -> None:
    """Delete every scratch directory, after merging its workers' journals if `merge_journals` is set.

    The directories are renamed first, so that no worker can add to them in the meantime.
    """
    renamed_directories = [
        directory.rename(work_directory / f"run-{uuid.uuid4().hex}")
        for directory in list(work_directory.glob("run-*"))
    ]
    if merge_journals:
        for worker_journal in sorted(work_directory.rglob(f"*{WORKER_JOURNAL_SUFFIX}")):
            _append_bytes(work_directory / JOURNAL_NAME, worker_journal.read_bytes())
            worker_journal.unlink()
    for directory in renamed_directories:
        shutil.rmtree(directory, ignore_errors=True)


def has_unfinished_run(output_directory: Path) -> bool:
    """Return whether OUT/.augctl/ records a run that has not written its manifest."""
    has_journal = any(
        (output_directory / WORK_DIRECTORY / name).exists() for name in (JOURNAL_NAME, PREVIOUS_MANIFEST_NAME)
    )
    manifest_path = output_directory / MANIFEST_FILE
    return has_journal and not (manifest_path.exists() and manifest.has_final_newline(manifest_path))
