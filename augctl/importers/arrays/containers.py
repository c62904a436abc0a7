"""List and open the numeric arrays of a file. Pickles, and links to other files, are never followed."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from msgspec import Struct

from augctl.core.cache import PAIR_LIMITS, Caches, CacheSpec
from augctl.core.errors import UnreadableError
from augctl.core.grid import Array
from augctl.importers.model import report_damage
from augctl.io.formats.base import MAX_DEFLATE_RATIO, check_size

FORMAT_NAME = "HDF5 or NumPy"
# The cases of one stack share an npz member, which can only be decompressed whole.
NPZ_MEMBERS: CacheSpec[Array] = CacheSpec(2**28, lambda array: array.nbytes, working_set_size=2)


class ArrayRef(Struct, frozen=True):
    path: str
    key: str  # empty in an npy file
    shape: tuple[int, ...]
    is_8_bit: bool

    @property
    def name(self) -> str:
        return f"{self.path}/{self.key}" if self.key else self.path


def list_arrays(root: Path, path: str) -> tuple[list[ArrayRef], list[str]]:
    """Return the arrays that could be images, and the keys of all others."""
    arrays, other_keys = [], []
    with report_damage(root / path, FORMAT_NAME):
        for key, shape, dtype, available_bytes in _iter_headers(root / path):
            if dtype.hasobject and not key:
                raise UnreadableError("it holds pickled objects, which are not trusted; save plain arrays")
            if dtype.kind in "biuf" and sum(length > 1 for length in shape) > 1:
                check_size(shape, math.prod(shape) * dtype.itemsize, available_bytes)
                arrays.append(ArrayRef(path, key, shape, dtype == np.uint8))
            else:
                other_keys.append(f"{key} (pickled, so not trusted)" if dtype.hasobject else key)
    return arrays, other_keys


def _iter_headers(path: Path) -> Iterator[tuple[str, tuple[int, ...], np.dtype[Any], int]]:
    """Yield each array's key, shape and type, and the most bytes that the file can hold for it."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            yield "", *_read_npy_header(file), path.stat().st_size
    elif path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                with archive.open(member) as file:
                    available_bytes = min(member.file_size, path.stat().st_size * MAX_DEFLATE_RATIO)
                    yield member.filename.removesuffix(".npy"), *_read_npy_header(file), available_bytes
    else:
        import h5py

        with h5py.File(path, "r", locking=False) as file:
            items: dict[str, Any] = {}
            file.visititems(items.__setitem__)  # It visits no soft or external link.
            for key, item in items.items():
                if isinstance(item, h5py.Dataset):
                    if item.external or item.is_virtual:
                        raise UnreadableError(
                            f"'{key}' is stored in another file, which is not trusted; copy it in"
                        )
                    # Chunks that were never written take no space, so the file's size is no bound.
                    yield key, item.shape or (), item.dtype, 2**63


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape, dtype


@contextmanager
def open_array(root: Path, ref: ArrayRef, caches: Caches) -> Iterator[Any]:
    """Yield the array, or an object that reads only the part that is indexed."""
    path = root / ref.path

    def read_member() -> Array:
        with np.load(path, allow_pickle=False) as archive:
            return np.asarray(archive[ref.key])

    with report_damage(path, FORMAT_NAME):
        if path.suffix.lower() == ".npy":
            yield np.load(path, "r", allow_pickle=False)
        elif path.suffix.lower() == ".npz":
            yield caches.get_or_compute(NPZ_MEMBERS, ref, read_member, PAIR_LIMITS)
        else:
            import h5py

            with h5py.File(path, "r", locking=False) as file:
                yield file[ref.key]
