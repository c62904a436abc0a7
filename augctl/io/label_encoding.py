"""A decoded label, and the encoding of its class ids as the pixels of its source file."""

from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field

import numpy as np

from augctl.core.grid import Array
from augctl.core.label_maps import COLOUR_CLASS_OFFSET, is_colour_class
from augctl.core.options import DecodeOptions
from augctl.io.formats.base import Header, Segment

type Pixel = tuple[int, ...]  # One stored value for each band.


@dataclass(frozen=True, eq=False)
class DecodedLabel:
    """One volume of a label or mask file, with the information needed to encode it again."""

    classes: Array  # Class ids, shaped (z, y, x), in a small integer type.
    header: Header  # The header with which the label is written.
    # The stored pixel of each class id. This may be empty if the file stores the ids themselves.
    stored_pixels: Mapping[int, Pixel] = field(default_factory=dict)
    repair: str = ""  # The repair that was applied, if the file cannot be copied unchanged.
    fringe_voxel_count: int = 0  # How many voxels were assigned to the nearest class.


def choose_label_encoding(
    label: DecodedLabel, class_ids: Sequence[int], options: DecodeOptions
) -> tuple[Header, dict[int, Pixel] | None]:
    """Return a header like that of `label` that can store `class_ids`, and the stored pixel of each id.

    The second item is None if the file stores the ids themselves.
    """
    header, pixels = label.header, label.stored_pixels
    if header.segments and options.structure_class_ids:  # A donor may add a structure that the host lacks.
        missing_ids = {*class_ids} - {segment.value for segment in header.segments}
        added = [
            Segment(name, 0, class_id)
            for name, class_id in options.structure_class_ids
            if class_id in missing_ids
        ]
        if added:
            header = header.with_segments([*header.segments, *added])
    if header.band_count == 1 and pixels:
        if all(class_id in pixels for class_id in class_ids):
            return header, {class_id: pixels[class_id] for class_id in class_ids}
        header, pixels = replace(header, palette=None, max_value=None), {}
    header = widen_header(header, class_ids)
    if header.band_count == 1:
        return header, None
    if header.band_count != label.header.band_count:
        pixels = {}
    return header, {
        class_id: pixels.get(class_id) or encode_class(class_id, header) for class_id in class_ids
    }


def widen_header(header: Header, class_ids: Iterable[int]) -> Header:
    """Return `header` with enough bands, bits and palette entries to store `class_ids`."""
    class_ids = list(class_ids)
    min_id, max_id = min(class_ids), max(class_ids)
    supports_colour = header.band_count > 1 or (header.grid.is_2d_image and header.dtype == np.uint8)
    if supports_colour and max_id >= COLOUR_CLASS_OFFSET:
        if header.band_count >= 3:
            return header
        return replace(header, band_count=header.band_count + 2, palette=None, max_value=None)
    if header.max_value is not None and max_id > header.max_value:
        header = replace(header, max_value=None)
    if header.palette and 3 * max_id >= len(header.palette):
        header = header.extend_palette(max_id + 1)
    dtype = header.dtype
    if dtype.kind != "f" and not np.iinfo(dtype).min <= min_id <= max_id <= np.iinfo(dtype).max:
        header = replace(header, dtype=np.result_type(dtype, *map(np.min_scalar_type, (min_id, max_id))))
    return header


def encode_class(class_id: int, header: Header) -> Pixel:
    """Return `class_id` as an opaque grey or colour pixel with the bands of `header`."""
    if is_colour_class(class_id):
        rgb = (class_id >> 16 & 255, class_id >> 8 & 255, class_id & 255)
    else:
        rgb = (class_id, class_id, class_id)
    if header.has_alpha:
        return (*rgb[: header.band_count - 1], np.iinfo(header.dtype).max)
    return rgb[: header.band_count]
