"""A case in memory: arrays on one grid, independent of the files that they were read from."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from augctl.core.grid import Array, Grid
from augctl.core.label_maps import find_values
from augctl.core.scaling import UNSCALED, Scaling

# The key of the main label map in `Case.labels`. A case has further label maps if its structures overlap,
# and one for each frame if it is a 4D series.
LABEL = "label"
FRAME_LABEL_PREFIX = "frame "
MAX_MEMO_ENTRIES = 64


def format_frame_label_name(frame_index: int) -> str:
    """Return the key of a frame's label map in `Case.labels`."""
    return f"{FRAME_LABEL_PREFIX}{frame_index}"


def list_frame_labels(labels: Mapping[str, Array]) -> list[Array]:
    """Return the label map of each frame of a 4D series, or an empty list for any other case."""
    return [label for name, label in labels.items() if name.startswith(FRAME_LABEL_PREFIX)]


@dataclass(frozen=True, eq=False)
class Image:
    """One channel, or all bands of a colour image, with its values as stored in the file."""

    voxels: Array  # shaped (z, y, x, band); the grey or colour bands come first, then any alpha band
    scaling: Scaling = UNSCALED
    has_alpha: bool = False
    max_value: int | None = None  # the largest representable value, if it is below the dtype's maximum
    palette: bytes | None = None  # RGB triples, if the voxels are palette indices

    @property
    def band_count(self) -> int:
        return int(self.voxels.shape[-1])

    @property
    def value_range(self) -> tuple[int, int]:
        """The minimum and maximum representable values. The dtype must be an integer type."""
        dtype_info = np.iinfo(self.voxels.dtype)
        return dtype_info.min, self.max_value or dtype_info.max

    def apply_palette(self, voxels: Array) -> Array:
        """Return `voxels` with palette indices replaced by RGB bands, or unchanged without a palette."""
        if not self.palette:
            return voxels
        return np.frombuffer(self.palette, np.uint8).reshape(-1, 3).take(voxels[..., 0], axis=0, mode="clip")


@dataclass(frozen=True, eq=False)
class Case:
    """Images, label maps and auxiliary masks on one grid.

    `labels` are training targets. `masks` are resampled like labels, but are not targets. The arrays of both
    are shaped (z, y, x).
    """

    grid: Grid
    images: tuple[Image, ...]
    labels: Mapping[str, Array]
    masks: Mapping[str, Array] = field(default_factory=dict)
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _lock: Any = field(default_factory=threading.RLock, init=False, repr=False)

    @property
    def label(self) -> Array:
        return self.labels[LABEL]

    @property
    def class_ids(self) -> set[int]:
        """The class ids that occur in any label."""
        return self.get_or_compute("classes", lambda: set().union(*map(find_values, self.labels.values())))

    @property
    def nbytes(self) -> int:
        arrays = (*(image.voxels for image in self.images), *self.labels.values(), *self.masks.values())
        return sum(array.nbytes for array in arrays)

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, memoized under `key` for all samples of this case. The value must be small."""
        if key not in self._memo:
            if len(self._memo) >= MAX_MEMO_ENTRIES:  # Some keys never repeat, such as those of random crops.
                return compute()
            with self._lock:  # Threads start on a case together and request the same keys.
                if key not in self._memo:
                    self._memo[key] = compute()
        return cast(T, self._memo[key])


class Chunk(NamedTuple):
    """The same consecutive slices of each array of a case, all shaped (z, y, x, band)."""

    images: list[Array]
    labels: dict[str, Array]
    masks: dict[str, Array]

    def list_arrays(self) -> list[Array]:
        return [*self.images, *self.labels.values(), *self.masks.values()]

    def with_arrays(self, arrays: list[Array]) -> Chunk:
        """Return a chunk with the same keys that contains `arrays`, ordered as in `list_arrays`."""
        remaining = iter(arrays[len(self.images) :])
        labels = dict(zip(self.labels, remaining, strict=False))
        return Chunk(arrays[: len(self.images)], labels, dict(zip(self.masks, remaining, strict=True)))

    def split_by_depth(self, max_depth: int) -> Iterator[tuple[int, Chunk]]:
        """Yield views of at most `max_depth` slices, each after the index of its first slice."""
        depth = len(self.images[0])
        if max_depth >= depth:
            yield 0, self
            return
        for start in range(0, depth, max_depth):
            yield start, self.with_arrays([array[start : start + max_depth] for array in self.list_arrays()])

    @staticmethod
    def concatenate_chunks(chunks: Iterable[Chunk]) -> Chunk:
        """Concatenate consecutive `chunks` along z, into new arrays."""
        chunks = list(chunks)
        corresponding_arrays = zip(*(chunk.list_arrays() for chunk in chunks), strict=True)
        return chunks[0].with_arrays(list(map(np.concatenate, corresponding_arrays)))
