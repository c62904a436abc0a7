"""Make written files durable across a power failure, and recognize a partially written file."""

import ctypes
import errno
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path

import numpy as np

COMPARED_BLOCK_BYTES = 2**20
# A journalling file system commits concurrent flushes together. On ext4, 6,000 files of 80 kB took 3.0 s on
# one thread, 1.0 s on 16 and 0.9 s on 64.
FLUSH_THREAD_COUNT = 16
FLUSH_BATCH_SIZE = 32
# `syncfs` also waits for other users' writes on a shared disk, so it serves only above this many files.
# Flushing a file costs about 0.2 ms of CPU time, which made a run of 6,000 small files 10 to 28 % slower.
MAX_FILES_FLUSHED_SINGLY = 1000
SYNCFS_INTERVAL_SECONDS = 0.5


def flush_path(path: Path | str) -> None:
    """Write one file, or the entries of one directory, to the disk."""
    if sys.platform == "win32" and os.path.isdir(path):  # Windows cannot open a directory.
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot flush a directory.
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


@contextmanager
def flush_in_background(root: Path, file_count: int) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yield a function that starts to flush paths relative to `root`. The block ends once all are flushed.

    `file_count` is about the number of paths that will be submitted.
    """
    uses_syncfs = sys.platform == "linux" and file_count > MAX_FILES_FLUSHED_SINGLY
    executor = ThreadPoolExecutor(FLUSH_THREAD_COUNT)
    futures: list[Future[None]] = []
    last_sync_time = time.monotonic()

    def submit_paths(paths: Iterable[str]) -> None:
        nonlocal last_sync_time
        if not uses_syncfs:
            for batch in batched((f"{root}/{path}" for path in paths), FLUSH_BATCH_SIZE, strict=False):
                futures.append(executor.submit(_flush_paths, batch))
        elif time.monotonic() > last_sync_time + SYNCFS_INTERVAL_SECONDS and (
            not futures or futures[-1].done()
        ):
            futures.append(executor.submit(_flush_file_system, root))
            last_sync_time = time.monotonic()

    try:
        yield submit_paths
        for future in futures:
            future.result()
        if uses_syncfs:
            _flush_file_system(root)
    finally:
        executor.shutdown(cancel_futures=True)


def _flush_file_system(root: Path) -> None:
    descriptor = os.open(root, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(root))
    finally:
        os.close(descriptor)


def _flush_paths(paths: Sequence[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):  # `verify` and the next run detect a file that the user removed.
            flush_path(path)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file outside OUT, or the target of a link. A failure leaves the previous content."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".augctl-{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content)
        flush_path(temporary)
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def is_partially_written(path: Path, complete_path: Path | None = None) -> bool:
    """Return whether `path` is a copy of `complete_path` that is at most truncated or zeroed in parts.

    Without `complete_path`, that means a file that is empty or all zeros.
    """
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file, open(complete_path or os.devnull, "rb") as complete_file:
        while block := file.read(COMPARED_BLOCK_BYTES):
            actual = np.frombuffer(block, np.uint8)
            expected = np.frombuffer(complete_file.read(len(block)).ljust(len(block), b"\0"), np.uint8)
            if ((actual != expected) & (actual != 0)).any():
                return False
    return True
