"""The ancillary chunks of a PNG: which remain valid for a sample, the pixel size, and the orientation."""

import struct
from collections.abc import Iterator
from contextlib import suppress

import PIL.ExifTags
import PIL.Image

from augctl.core.grid import Vector

type PngChunks = tuple[tuple[bytes, bytes], ...]  # The type and the body of each chunk.

# Replay depends on these values.
# These chunks are marked unsafe to copy, but only define how pixel values are interpreted.
COLOUR_SPACE_TYPES = {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV"}
INTERPRETATION_TYPES = {b"PLTE", b"tRNS", b"sBIT", b"bKGD", b"pCAL", *COLOUR_SPACE_TYPES}
PIXEL_SIZE_TYPES = {b"pHYs", b"sCAL"}
# These chunks are marked safe to copy, but contain a position, a size or a thumbnail.
FIELD_OF_VIEW_TYPES = {b"oFFs", b"vpAg", b"caNv", b"eXIf"}
TEXT_TYPES = {b"tEXt", b"zTXt", b"iTXt"}
EXIF_TEXT_PREFIXES = (b"XML:com.adobe.xmp", b"Raw profile type", b"exif:")
PHYS_BODY = struct.Struct(">IIB")  # The pixels per unit along x and y, and 1 if the unit is the metre.
UNITLESS_DENSITY = 100_000  # The pixels per unit along x, if pHYs stores only a non-integer aspect ratio.


def can_copy_chunk(chunk_type: bytes, body: bytes) -> bool:
    """Return whether the chunk remains valid for a sample, or can be updated to be."""
    if chunk_type in PIXEL_SIZE_TYPES:
        return _parse_pixel_size(chunk_type, body) is not None
    is_exif_text = chunk_type in TEXT_TYPES and body.startswith(EXIF_TEXT_PREFIXES)
    if chunk_type in FIELD_OF_VIEW_TYPES or is_exif_text:
        return False
    # A lower-case last letter marks a chunk as safe to copy.
    return chunk_type in INTERPRETATION_TYPES or chunk_type[3:].islower()


def _parse_pixel_size(chunk_type: bytes, body: bytes) -> tuple[float, float] | None:
    """Return the width and height of a pixel in the chunk's unit, or None if it has no valid size."""
    with suppress(struct.error, ValueError, ZeroDivisionError):
        if chunk_type == b"pHYs":
            x_density, y_density, _ = PHYS_BODY.unpack(body)
            return 1 / x_density, 1 / y_density
        if chunk_type == b"sCAL":
            width, height = map(float, body[1:].split(b"\0"))
            return (width, height) if 1e-99 < width < 1e99 and 1e-99 < height < 1e99 else None
    return None


def parse_relative_spacing(chunks: PngChunks) -> Vector:
    """Return the (z, y, x) spacing in multiples of the pixel width."""
    width, height = next(filter(None, (_parse_pixel_size(*chunk) for chunk in chunks)), (1, 1))
    return 1.0, height / width, 1.0


def make_density_chunk(x_density: float, y_density: float, per_metre: bool) -> tuple[bytes, bytes]:
    """Return a pHYs chunk. Unless `per_metre`, only the ratio of the densities is significant."""
    densities = (x_density, y_density)
    if not per_metre and max(abs(density - round(density)) for density in densities) > 1e-6:
        if x_density == y_density:
            densities = (1, 1)
        else:
            densities = (UNITLESS_DENSITY, UNITLESS_DENSITY * y_density / x_density)
    return b"pHYs", PHYS_BODY.pack(*(min(max(round(value), 1), 2**31 - 1) for value in densities), per_metre)


def scale_pixel_size(chunks: PngChunks, scale: Vector) -> Iterator[tuple[bytes, bytes]]:
    """Yield `chunks` with their pixel sizes multiplied by `scale`, which is in (z, y, x) order."""
    for chunk_type, body in chunks:
        if scale[1:] != (1, 1) and (pixel_size := _parse_pixel_size(chunk_type, body)):
            width, height = pixel_size[0] * scale[2], pixel_size[1] * scale[1]
            if chunk_type == b"pHYs":
                _, body = make_density_chunk(1 / width, 1 / height, bool(body[-1]))
            else:
                body = body[:1] + f"{width:.9g}\0{height:.9g}".encode()
        yield chunk_type, body


def parse_orientation(chunks: PngChunks) -> int:
    exif = PIL.Image.Exif()
    with suppress(SyntaxError, struct.error):  # Image viewers also ignore a corrupt eXIf chunk.
        exif.load(dict(chunks).get(b"eXIf", b""))
    return int(exif.get(PIL.ExifTags.Base.Orientation, 1))


def make_orientation_chunk(orientation: int) -> tuple[bytes, bytes]:
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    return b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")
