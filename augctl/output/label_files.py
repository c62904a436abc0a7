"""Map a sample's labels and masks to output files that keep the encoding of their sources."""

from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from augctl.core.case import LABEL, Chunk, list_frame_labels
from augctl.core.grid import Array
from augctl.core.label_maps import count_classes, remap_classes
from augctl.core.options import DecodeOptions
from augctl.io import structures
from augctl.io.case_reader import StoredCase
from augctl.io.formats.base import Header
from augctl.io.label_encoding import DecodedLabel, choose_label_encoding, widen_header
from augctl.io.structures import PlaneEncoding, StructureFile


@dataclass(frozen=True, eq=False)
class OutputFile[Content = Chunk]:
    header: Header
    extract_frames: Callable[[Content], Sequence[Array]]  # stored values, one (z, y, x, band) array per frame


@dataclass(frozen=True, eq=False)
class StructureMaps:
    """One chunk of the class maps that hold a sample's structures, and the class ids that occur in it."""

    arrays: list[Array]
    class_ids: frozenset[int]

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> StructureMaps:
        arrays = list(chunk.labels.values())
        box = ((0, 0, 0), arrays[0].shape[:3])
        class_ids = (class_id for array in arrays for class_id in count_classes(array[..., 0], box, 0))
        return cls(arrays, frozenset(class_ids))


def make_class_map_file(
    label: DecodedLabel,
    class_ids: Sequence[int],
    options: DecodeOptions,
    select_maps: Callable[[Chunk], Sequence[Array]],
) -> OutputFile:
    """Return a file, encoded like `label`, for the class maps that `select_maps` takes from a chunk."""
    header, pixels = choose_label_encoding(label, class_ids, options)
    if pixels is None:
        return OutputFile(header, select_maps)
    return OutputFile(
        header,
        lambda chunk: [remap_classes(array[..., 0], pixels, header.dtype) for array in select_maps(chunk)],
    )


def make_label_file(stored: StoredCase, class_ids: Sequence[int], is_soft: bool) -> OutputFile:
    """Return the file of a label that is one class map, or one class map per frame."""

    def select_maps(chunk: Chunk) -> Sequence[Array]:
        return list_frame_labels(chunk.labels) or [chunk.labels[LABEL]]

    if is_soft:  # Replay depends on this dtype.
        header = replace(stored.label.header, dtype=np.dtype(np.float32), max_value=None)
        return OutputFile(header, select_maps)
    return make_class_map_file(stored.label, class_ids, stored.options, select_maps)


def make_structure_files(stored: StoredCase, class_ids: Sequence[int]) -> list[OutputFile[StructureMaps]]:
    files = stored.structures
    if len(files) == 1:
        class_names = stored.options.structure_names
        files = (structures.add_missing_classes(files[0], class_ids, class_names),)
    return list(map(_make_structure_file, files))


def _make_structure_file(file: StructureFile) -> OutputFile[StructureMaps]:
    header = file.header
    if header.band_count == 1:
        stored_values = [value for plane in file.planes for (value,) in plane.stored_pixels.values()]
        header = widen_header(header, [0, *stored_values])

    def extract_frames(maps: StructureMaps) -> Sequence[Array]:
        planes = [_encode_plane(plane, maps, header.dtype) for plane in file.planes]
        return [np.concatenate(planes, axis=-1)] if file.has_planes_in_bands else planes

    return OutputFile(header, extract_frames)


def _encode_plane(plane: PlaneEncoding, maps: StructureMaps, dtype: np.dtype[np.generic]) -> Array:
    """Return the stored values of `plane` for one chunk, shaped (z, y, x, band). It may be read-only."""
    background = _broadcast_pixel(plane.background_pixel, maps.arrays[0].shape[:3], dtype)
    class_ids = [class_id for class_id in plane.stored_pixels if class_id in maps.class_ids]
    if not class_ids:  # Most structures are absent from most chunks.
        return background
    is_binary = plane.background_pixel == (0,) and plane.stored_pixels[class_ids[0]] == (1,)
    if is_binary and len(class_ids) == len(maps.arrays) == 1:
        return np.asarray((maps.arrays[0] == class_ids[0]).view(np.uint8))
    encoded = background.copy()
    for array in maps.arrays[:1] if plane.is_background else reversed(maps.arrays):
        for class_id in class_ids:
            np.copyto(encoded, np.array(plane.stored_pixels[class_id], dtype), where=array == class_id)
    return encoded


@lru_cache(maxsize=4)
def _broadcast_pixel(pixel: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Return a constant chunk with zero strides, which a writer recognizes without reading its voxels."""
    return np.broadcast_to(np.array(pixel, dtype), (*shape, len(pixel)))
