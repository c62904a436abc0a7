"""Write files to OUT atomically, by renaming temporary files."""

import hashlib
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from augctl.core.cache import Caches
from augctl.core.errors import CaseError, DataError, UnreadableError
from augctl.io import formats
from augctl.output import disk
from augctl.output.sample import FileCopy
from augctl.output.schema import FileEntry

COPY_BLOCK_BYTES = 2**20
WRITE_BUFFER_BYTES = 2**15


class OutputPaths(Struct, frozen=True):
    """The directories that a run writes to."""

    output_directory: str
    scratch_directory: str  # It is deleted when the run loses the lock on OUT.

    @contextmanager
    def report_write_errors(self, path: str) -> Iterator[None]:
        """Convert an `OSError` from writing `path`, which is relative to OUT, to a `DataError`."""
        try:
            yield
        except OSError as error:
            if not os.path.isdir(self.scratch_directory):
                raise DataError(
                    f"{self.output_directory}: this run has lost its lock to another run"
                ) from None
            raise DataError(
                f"{self.output_directory}/{path}: cannot write it ({error.strerror}); correct that,"
                " and run the command again"
            ) from None


class PendingFile:
    """A file that is hashed while it is written under a temporary name."""

    def __init__(self, temporary_path: str) -> None:
        self.temporary_path = temporary_path
        self.file = open(temporary_path, "wb", WRITE_BUFFER_BYTES)  # noqa: SIM115
        self.hash = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes, /) -> None:
        self.file.write(data)
        self.hash.update(data)
        self.size += len(data)


class PendingFiles:
    """The temporary files of one `write_atomically` block. Each `path` is a destination relative to OUT."""

    def __init__(self, scratch_directory: str, caches: Caches) -> None:
        self._prefix = f"{scratch_directory}/{uuid.uuid4().hex}"
        self.caches = caches
        self.by_path: dict[str, PendingFile] = {}

    def create(self, path: str) -> PendingFile:
        self.by_path[path] = PendingFile(f"{self._prefix}-{len(self.by_path)}.tmp")
        return self.by_path[path]

    def close(self, path: str) -> None:
        """Close a complete file early, because a sample's files may exceed the limit on open files."""
        for part_path in filter(None, (path, formats.get_voxel_path(path))):
            self.by_path[part_path].file.close()

    def copy_file(self, path: str, root: str, file_copy: FileCopy) -> None:
        """Copy `file_copy.source`, which is relative to `root`, and check its hash."""
        pending_file, source_path = self.create(path), Path(root, file_copy.source)
        for block in _read_blocks(source_path, file_copy):
            pending_file.write(block)
        pending_file.file.close()
        if pending_file.hash.hexdigest() != file_copy.sha256:
            raise UnreadableError(f"{source_path}: it changed during the run; run the command again")

    def list_hashes(self) -> dict[str, tuple[str, str]]:
        """Return the temporary path and the SHA-256 of each file."""
        return {path: (file.temporary_path, file.hash.hexdigest()) for path, file in self.by_path.items()}

    def build_entry(
        self, path: str, crc32: int | None = None, copy: FileCopy | None = None, text: str | None = None
    ) -> FileEntry:
        pending_file = self.by_path[path]
        source, ranges = (copy.source, copy.ranges) if copy else (None, ())
        return FileEntry(path, pending_file.hash.hexdigest(), pending_file.size, crc32, source, text, ranges)


def _read_blocks(source_path: Path, file_copy: FileCopy) -> Iterator[bytes]:
    try:
        with source_path.open("rb") as file:
            for start, stop in file_copy.ranges:
                file.seek(start)
                yield file.read(stop - start)
            while not file_copy.ranges and (block := file.read(COPY_BLOCK_BYTES)):
                yield block
    except OSError as error:
        raise UnreadableError(
            f"{source_path}: {error.strerror}; correct that, and run the command again"
        ) from None


@contextmanager
def write_atomically(
    output_paths: OutputPaths, reported_path: str, caches: Caches, unverified_paths: Collection[str] = ()
) -> Iterator[PendingFiles]:
    """Yield a set of temporary files, and rename them all into OUT if the block succeeds.

    Write errors name `reported_path`. Each path in `unverified_paths` has an existing file of unknown origin,
    which is replaced only if it could be a partially written copy of the new file.
    """
    pending_files = PendingFiles(output_paths.scratch_directory, caches)
    with output_paths.report_write_errors(reported_path):
        try:
            yield pending_files
        finally:
            for pending_file in pending_files.by_path.values():
                pending_file.file.close()
        for path in unverified_paths:
            temporary_path = Path(pending_files.by_path[path].temporary_path)
            if not disk.is_partially_written(Path(output_paths.output_directory, path), temporary_path):
                raise CaseError(
                    f"{output_paths.output_directory}/{path}: it has content that augctl did not write;"
                    " move it away or, to discard an edit of a file that it did write, add `overwrite=True`"
                )
        for path, pending_file in pending_files.by_path.items():
            os.replace(pending_file.temporary_path, f"{output_paths.output_directory}/{path}")
