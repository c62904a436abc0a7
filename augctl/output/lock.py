"""Lock OUT for one run, and revoke write access from the workers of any earlier run."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from augctl.core.errors import DataError, UsageError
from augctl.core.notices import NoticeCallback, WarningNotice
from augctl.core.strings import format_list
from augctl.discovery.tree import IGNORED_NAMES, MANIFEST_FILE, WORK_DIRECTORY, get_data_root, is_own_manifest
from augctl.output import journal
from augctl.output.store import OutputStore
from augctl.parallel.pool import Pool

LOCK_NAME = "lock"
LOCK_TIMEOUT = 1.0  # in seconds; a judgement, which allows the workers of a killed run time to exit
MAX_LOCK_ATTEMPTS = 5
UNSUPPORTED_LOCK_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


def check_output_directory(output_directory: Path, data_path: Path) -> None:
    """Raise `UsageError` if `output_directory` contains DATA or files that augctl did not write."""
    if get_data_root(data_path).resolve().is_relative_to(output_directory.resolve()):
        raise UsageError(
            f"{output_directory}: OUT must not be or contain DATA ({data_path}), which is never modified;"
            " specify a new directory"
        )
    is_file = output_directory.exists() and not output_directory.is_dir()
    if is_file or (output_directory / WORK_DIRECTORY).is_symlink():
        raise UsageError(
            f"{output_directory}: OUT must be a directory, with no link named {WORK_DIRECTORY};"
            " specify a new one"
        )
    if os.path.lexists(output_directory / MANIFEST_FILE):
        is_own_output = is_own_manifest(output_directory / MANIFEST_FILE)
    else:
        is_own_output = not output_directory.is_dir() or (output_directory / WORK_DIRECTORY).is_dir()
    if is_own_output:
        return
    untracked = sorted(name for name in os.listdir(output_directory) if name.lower() not in IGNORED_NAMES)
    if untracked:
        raise UsageError(
            f"{output_directory}: it contains files that augctl did not write"
            f" ({format_list(untracked, 3)}); specify a new or empty directory"
        )


@contextmanager
def lock_output_directory(
    output_directory: Path, pool: Pool, notify: NoticeCallback
) -> Iterator[OutputStore]:
    """Lock OUT and yield its store. If the run writes nothing, the directories created here are removed."""
    work_directory, created_directories = output_directory / WORK_DIRECTORY, set[Path]()
    with ExitStack() as stack:
        for remaining_attempts in reversed(range(MAX_LOCK_ATTEMPTS)):
            created_directories.update(path for path in work_directory.parents if not path.exists())
            try:
                work_directory.mkdir(parents=True, exist_ok=True)
                lock_error = _acquire_lock(work_directory / LOCK_NAME, stack)
                break
            except FileNotFoundError, FileExistsError:  # The previous holder removed the directories.
                if not remaining_attempts:
                    raise
        if lock_error:
            message = (
                f"{output_directory}: its file system has no locks ({lock_error}),"
                " so a second run there would stop this one"
            )
            notify(WarningNotice(message))
        journal.remove_scratch_directories(work_directory)
        scratch_directory = journal.create_scratch_directory(work_directory)
        owns_output = True
        try:
            with pool:
                try:
                    yield OutputStore(output_directory, scratch_directory)
                finally:  # Revoke write access first, as stopping the workers can be slow or fail.
                    # Without locks, another run may have taken over.
                    owns_output = scratch_directory.exists()
                    with suppress(OSError):  # On a full disk, the next run does this.
                        if owns_output:  # A complete manifest makes the workers' journals redundant.
                            is_unfinished = journal.has_unfinished_run(output_directory)
                            journal.remove_scratch_directories(work_directory, merge_journals=is_unfinished)
        finally:
            if owns_output and not journal.has_unfinished_run(output_directory):
                _release_lock(work_directory, stack)
                for directory in (work_directory, *sorted(created_directories, reverse=True)):
                    with suppress(OSError):
                        directory.rmdir()


def _release_lock(work_directory: Path, stack: ExitStack) -> None:
    """Empty `work_directory`. The lock file is removed last, as another run may then own the directory."""
    for path in set(work_directory.glob("*")) - {work_directory / LOCK_NAME}:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
    with suppress(OSError):
        (work_directory / LOCK_NAME).unlink()
    stack.close()  # NFS keeps an unlinked file until it is closed.
    if sys.platform == "win32":  # An open file cannot be unlinked there, whichever run has it open.
        with suppress(OSError):
            (work_directory / LOCK_NAME).unlink()


def _acquire_lock(path: Path, stack: ExitStack) -> str | None:
    """Hold the lock until `stack` closes. If the file system has no locks, return its error message."""
    try:
        stack.enter_context(filelock.FileLock(path, timeout=LOCK_TIMEOUT, fallback_to_soft=False))
    except filelock.Timeout:
        raise DataError(
            f"{path.parents[1]}: another augctl is writing there; wait for it, or specify another directory"
        ) from None
    except OSError as error:
        if error.errno not in UNSUPPORTED_LOCK_ERRNOS:
            raise
        return error.strerror
    return None
