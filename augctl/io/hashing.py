"""The SHA-256 digests of files, computed once per run unless a file changes."""

import hashlib
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from augctl.core.cache import Caches, CacheSpec
from augctl.core.errors import UnreadableError
from augctl.io import formats
from augctl.parallel.pool import Pool

FILE_HASHES: CacheSpec[str] = CacheSpec(4096, lambda digest: 1)
# File timestamps have a resolution of up to two seconds, so a younger file may change without them changing.
MIN_CACHED_AGE_NS = 3 * 10**9
MIN_CACHED_BYTES = 2**16  # Hashing a smaller file is as fast as a cache lookup.
MAX_UNCHECKED_BYTES = 2**28  # A larger image is slow to hash, so its header is checked first.


class Digest(Struct, frozen=True):
    sha256: str
    size: int  # The file size in bytes.


def hash_content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_sha256(path: Path, caches: Caches) -> str:
    """Return the hexadecimal digest of `path`, which is cached by the file's inode, size and timestamps."""
    stat = path.stat()
    # Any program can set st_mtime, so the cache relies on st_ctime, which on Windows is not the change time.
    is_cacheable = sys.platform != "win32" and time.time_ns() - stat.st_ctime_ns > MIN_CACHED_AGE_NS
    if not is_cacheable or stat.st_size < MIN_CACHED_BYTES:
        return hash_content(path)
    key = path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return caches.get_or_compute(FILE_HASHES, key, lambda: hash_content(path))


def _try_hash_file(task: tuple[str, str], caches: Caches) -> Digest | str:
    """Return the digest of the file of a (root, name) pair, or an error message if it is unreadable."""
    path = formats.resolve_file_path(Path(task[0]), task[1])
    try:
        size = path.stat().st_size
        if size > MAX_UNCHECKED_BYTES and formats.split_extension(str(path))[1]:
            formats.check_header(path)
        return Digest(compute_sha256(path, caches), size)
    except UnreadableError as error:
        return str(error)
    except OSError as error:
        if path.is_symlink() and not path.exists():
            return f"{path}: a link to {path.readlink()}, which does not exist; fetch it, or remove the link"
        return f"{path}: {error.strerror}; make the file readable, or remove its case"


def hash_files(root: Path, paths: Iterable[str], pool: Pool) -> tuple[dict[str, Digest], dict[str, str]]:
    """Return the digests of the readable `paths` and the error messages of the others, both by path."""
    paths = sorted(set(paths))
    tasks = [(str(root), path) for path in paths]
    hashes = pool.map_tasks(_try_hash_file, tasks, Digest | str, task_type=tuple[str, str])
    results = list(zip(paths, hashes, strict=True))
    digests = {path: result for path, result in results if isinstance(result, Digest)}
    return digests, {path: result for path, result in results if isinstance(result, str)}
