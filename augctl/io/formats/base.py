"""The interface of a file format: a header, the stored voxels, and a writer that takes chunks of slices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from isal import isal_zlib

from augctl.core import limits
from augctl.core.cache import Caches
from augctl.core.case import Image
from augctl.core.errors import UnreadableError
from augctl.core.grid import Array, Grid, Regrid, Shape, Vector
from augctl.core.scaling import UNSCALED, Scaling
from augctl.io.formats.units import MM_UNITS
from augctl.resampling.geometry import Geometry

MAX_DEFLATE_RATIO = 1032  # No deflate stream decompresses to a larger multiple of its size.


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Destination(Protocol):
    """The directory in which a writer creates its files."""

    @property
    def caches(self) -> Caches: ...

    def create(self, path: str) -> Sink: ...


class ImageWriter(Protocol):
    def add_chunk(self, frame_index: int, chunk: Array) -> None:
        """Append the next slices of a frame, shaped (z, y, x, bands)."""

    def finish_file(self) -> int:
        """Complete the file, and return the CRC-32 of its voxels."""


class Segment(NamedTuple):
    """A structure of a 3D Slicer segmentation, with the layer and the value that store it."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Header(ABC):
    """The metadata of an image file. A writer applies these fields, and preserves the format's others."""

    grid: Grid
    dtype: np.dtype[Any]
    frame_count: int = 1  # The count of consecutive volumes, which are time points or channels of a 4D file.
    is_time_series: bool = False  # Whether the file declares that its frames are time points.
    band_count: int = 1  # The count of interleaved values in a voxel: colours, then alpha.
    has_alpha: bool = False
    scaling: Scaling = UNSCALED
    max_value: int | None = None  # The largest storable value, if the file has fewer bits than `dtype`.
    palette: bytes | None = None  # RGB triples, if the values are palette indices.
    is_lossy: bool = False
    has_further_images: bool = False  # Whether the file has images that are neither read nor thumbnails.
    class_names: Mapping[int, str] = field(default_factory=dict)
    segments: tuple[Segment, ...] = ()
    orientation: int = 1  # The EXIF orientation code, from 1 to 8.
    # The file's length unit along the world's x, y and z. ITK ignores it, so `read_image` scales `grid`.
    mm_per_unit: Vector = MM_UNITS

    @abstractmethod
    def create_writer(self, path: str, destination: Destination) -> ImageWriter: ...

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """`dtype` in the byte order of the file."""
        return self.dtype

    @property
    def has_gradients(self) -> bool:
        """Whether the header has the gradient directions of a diffusion series."""
        return False

    def apply_regrid(self, regrid: Regrid) -> Self:
        return replace(self, grid=self.grid.apply_regrid(regrid))

    def update_for_sample(self, geometry: Geometry, has_new_values: bool) -> Self:
        """Update or drop the fields that a sample invalidates. `grid` must already be the sample's."""
        return self

    def to_2d(self) -> Self:
        """Return the header of a 2D image, for a volume that has length 1 along any axis."""
        return self

    def drop_pixel_size(self) -> Self:
        return self

    def copy_grid_from(self, reference: Header) -> Self:
        return replace(self, grid=reference.grid)

    def with_grid(self, grid: Grid) -> Self:
        """Return the header with a corrected `grid`, such as one with a user-specified spacing."""
        return replace(self, grid=grid)

    def with_segments(self, segments: Sequence[Segment]) -> Self:
        return replace(self, segments=tuple(segments))

    def convert_pages_to_channels(self, voxels: Array, shape: Shape) -> StoredImage | None:
        """Reinterpret `voxels` as a multichannel 2D image of `shape`, or return None if that is invalid."""
        return None

    def to_mask_header(self) -> Self:
        """Return the header of a single-band uint8 volume with the same grid and format."""
        return replace(
            self,
            dtype=np.dtype(np.uint8),
            frame_count=1,
            band_count=1,
            has_alpha=False,
            max_value=None,
            palette=None,
        )

    def extend_palette(self, size: int) -> Self:
        """Pad the palette to `size` entries with distinct colours, or drop it if `size` exceeds 256."""
        if self.palette is None or size > 256:
            return replace(self, palette=None)
        # Replay depends on these values. Each step is odd, so no colour repeats within 256 entries.
        colours = bytes(index * step % 256 for index in range(size) for step in (97, 57, 157))
        return replace(self, palette=self.palette + colours[len(self.palette) :])


@dataclass(frozen=True, eq=False)
class StoredImage:
    """The header and the voxels of one image file."""

    header: Header
    voxels: Array  # Unscaled values, shaped (frames, z, y, x, bands), in native byte order.

    @classmethod
    def from_header(cls, header: Header) -> Self:
        """Return an image whose voxels are a placeholder."""
        shape = (header.frame_count, *header.grid.shape, header.band_count)
        return cls(header, make_placeholder(shape, header.dtype))

    def split_frames(self) -> list[Image]:
        """Return each volume of the file as an `Image` that shares its voxels."""
        header = self.header
        return [
            Image(frame, header.scaling, header.has_alpha, header.max_value, header.palette)
            for frame in self.voxels
        ]

    def compute_checksum(self) -> int:
        """Return the CRC-32 that `ImageWriter.finish_file` would return for these voxels."""
        stored_voxels = np.ascontiguousarray(self.voxels, self.header.stored_dtype)
        return isal_zlib.crc32(stored_voxels.view(np.uint8).data)


def make_placeholder(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return a read-only, zero-stride array of zeros, which stands for voxels that were not decoded."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


def is_placeholder(voxels: Array) -> bool:
    return not any(voxels.strides)


def make_contiguous(voxels: Array) -> Array:
    """Return `voxels` in C order. A placeholder is never copied."""
    return voxels if is_placeholder(voxels) else np.ascontiguousarray(voxels)


@dataclass(frozen=True)
class FileFormat:
    name: str
    extensions: tuple[str, ...]
    # The module defines `check_header`, `read_header` and `read_image`. It is imported on first use, because
    # its library may load slowly.
    module_name: str
    output_extension: str | None = None  # For a read-only format, the extension that is written instead.
    checks_header_on_read: bool = False  # If so, a read skips `check_header`, and parses the header once.


class BufferedImageWriter:
    """A writer that collects all chunks, for a format whose encoder needs the complete array."""

    def __init__(self, header: Header, encode: Callable[[Array], None]) -> None:
        self._header, self._encode = header, encode
        self._voxels: Array | None = None
        self._slice_counts = [0] * header.frame_count

    def add_chunk(self, frame_index: int, chunk: Array) -> None:
        header, start = self._header, self._slice_counts[frame_index]
        if header.frame_count == 1 and len(chunk) == header.grid.shape[0]:
            self._voxels = np.ascontiguousarray(chunk[None], header.dtype)
            return
        if self._voxels is None:
            self._voxels = np.empty((header.frame_count, *header.grid.shape, header.band_count), header.dtype)
        self._voxels[frame_index, start : start + len(chunk)] = chunk
        self._slice_counts[frame_index] += len(chunk)

    def finish_file(self) -> int:
        assert self._voxels is not None
        self._encode(self._voxels)
        return isal_zlib.crc32(self._voxels.data)


def check_size(shape: tuple[int, ...], required_bytes: int = 0, available_bytes: int = 0) -> None:
    """Reject a `shape` that is empty, over the limits or too large for its file, before any allocation."""
    size = " x ".join(map(str, shape))
    if min(shape) < 1:
        raise UnreadableError(
            f"its header gives the size {size}, but each axis must have at least 1 voxel; export it again"
        )
    if math.prod(shape) > limits.MAX_VOXELS:
        raise UnreadableError(f"its size {size} is over the limit of {limits.MAX_VOXELS:,} voxels; crop it")
    if max(shape) > limits.MAX_AXIS_LENGTH:
        raise UnreadableError(
            f"its size {size} is over the limit of {limits.MAX_AXIS_LENGTH:,} per axis; crop it"
        )
    if required_bytes > available_bytes:
        raise UnreadableError(
            f"its header gives the size {size}, which needs {required_bytes:,} bytes, more than the file"
            f" holds (at most {available_bytes:,}); copy or download it again"
        )


def make_unsupported_error(content: str) -> UnreadableError:
    """Return the error for a valid file whose `content` is not an image."""
    return UnreadableError(
        f"it contains {content}, not a 2D or 3D image to segment; convert it or leave it out"
    )


def check_signature(path: Path, format_name: str, *signatures: bytes) -> None:
    """Raise `UnreadableError` unless the file starts with one of `signatures`."""
    with path.open("rb") as file:
        file_start = file.read(16)
    if not file_start.startswith(signatures):
        raise UnreadableError(
            f"its extension indicates {format_name}, but it starts with {file_start[:8]!r} instead of the"
            f" {format_name} signature; correct its extension"
        )
