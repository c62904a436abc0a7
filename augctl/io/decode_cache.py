"""The cache that passes a decoded image from discovery to the case reader, which removes it."""

from pathlib import Path
from typing import NamedTuple

from augctl.core.cache import Caches, CacheSpec
from augctl.io import formats
from augctl.io.formats.base import StoredImage

ENTRY_OVERHEAD_BYTES = 20_000  # An allowance for the header, so that the count of tiny entries is bounded.

type _FileStatus = tuple[tuple[int, ...], ...]


class _CachedImage(NamedTuple):
    image: StoredImage
    file_status: _FileStatus  # The status from before the image was decoded.


DECODED_IMAGES: CacheSpec[_CachedImage] = CacheSpec(
    256 * 2**20, lambda entry: entry.image.voxels.nbytes + ENTRY_OVERHEAD_BYTES
)


def read_and_cache_image(path: Path, caches: Caches) -> StoredImage:
    """Decode `path` as `formats.read_image` does, and cache it for a later call or for the case reader.

    The voxels are shared, so the caller must not modify them. An image over the capacity is not cached.
    """
    file_status = _read_file_status(path)
    entry = caches.pop(DECODED_IMAGES, path)
    if entry is None or entry.file_status != file_status:
        entry = _CachedImage(formats.read_image(path), file_status)
    if entry.image.voxels.nbytes <= DECODED_IMAGES.capacity:
        caches.put(DECODED_IMAGES, path, entry)
    return entry.image


def pop_cached_image(path: Path, caches: Caches) -> StoredImage | None:
    """Remove and return the image that `read_and_cache_image` cached, unless its files have changed since."""
    entry = caches.pop(DECODED_IMAGES, path)
    return entry.image if entry and entry.file_status == _read_file_status(path) else None


def _read_file_status(path: Path) -> _FileStatus:
    """Return the inode, size and times of `path` and of its voxel file, or () if either is inaccessible."""
    try:
        names = formats.list_image_files(path.parent, path.name)
        stats = [formats.resolve_file_path(path.parent, name).stat() for name in names]
    except OSError:
        return ()
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
