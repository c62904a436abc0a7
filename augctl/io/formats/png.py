"""PNG. Libraries decode it. This module encodes it, because encoding dominates the time of a 2D run."""

import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self, cast, override

import imagecodecs
import numpy as np
from isal import isal_zlib
from PIL import PngImagePlugin

from augctl.core.errors import UnreadableError
from augctl.core.grid import Array, Grid, Regrid
from augctl.io.formats import deflate, png_chunks
from augctl.io.formats.base import (
    MAX_DEFLATE_RATIO,
    BufferedImageWriter,
    Destination,
    Header,
    ImageWriter,
    Sink,
    StoredImage,
    check_signature,
    check_size,
    make_unsupported_error,
)
from augctl.io.formats.png_chunks import PIXEL_SIZE_TYPES, PngChunks

SIGNATURE = b"\x89PNG\r\n\x1a\n"
IHDR = struct.Struct(">16xIIBB")  # The width, height, bit depth and colour type, from the start of the file.
INDEXED_COLOUR = 3
BAND_COUNTS_BY_COLOUR_TYPE = {0: 1, 4: 2, 2: 3, 6: 4, INDEXED_COLOUR: 1}
COLOUR_TYPES_BY_BAND_COUNT = {1: 0, 2: 4, 3: 2, 4: 6}

# Replay depends on these values for identical output bytes.
UP_FILTER = 2
BLOCK_BYTES = 2**19
WINDOW_BITS = 9  # After the Up filter distant matches are rare, so a small window is faster and no larger.
UNCOPIED_CHUNK_TYPES = {b"IHDR", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT", b"iDOT"}


@dataclass(frozen=True, eq=False, kw_only=True)
class PngHeader(Header):
    chunks: PngChunks = ()  # The ancillary chunks and the palette, in file order.
    source_pixel_format: tuple[int, int] | None = None  # The bit depth and colour type that `chunks` assume.

    @override
    def create_writer(self, path: str, destination: Destination) -> ImageWriter:
        return BufferedImageWriter(self, lambda voxels: _write_image(self, voxels, destination.create(path)))

    @override
    def apply_regrid(self, regrid: Regrid) -> Self:
        chunks = tuple(png_chunks.scale_pixel_size(self.chunks, regrid.scale))
        return replace(self, grid=self.grid.apply_regrid(regrid), chunks=chunks)

    @override
    def with_grid(self, grid: Grid) -> Self:
        chunk = png_chunks.make_density_chunk(1000 / grid.spacing[2], 1000 / grid.spacing[1], per_metre=True)
        return replace(self, grid=grid, chunks=(*self.drop_pixel_size().chunks, chunk))

    @override
    def drop_pixel_size(self) -> Self:
        return replace(self, chunks=tuple(chunk for chunk in self.chunks if chunk[0] not in PIXEL_SIZE_TYPES))


def check_header(path: Path) -> None:
    check_signature(path, "PNG", SIGNATURE)
    with path.open("rb") as file:
        width, height, bit_depth, colour_type = IHDR.unpack(file.read(IHDR.size))
    shape = (width, height, BAND_COUNTS_BY_COLOUR_TYPE[colour_type])
    check_size(shape, math.prod(shape) * bit_depth // 8, path.stat().st_size * MAX_DEFLATE_RATIO)


def read_header(path: Path) -> PngHeader:
    with path.open("rb") as file:
        return _parse_header(file, verify_pixels=False)


def read_image(path: Path) -> StoredImage:
    data = path.read_bytes()
    return decode_pixels(data, _parse_header(io.BytesIO(data), verify_pixels=True))


def _parse_header(file: BinaryIO, verify_pixels: bool) -> PngHeader:
    file_start = file.read(IHDR.size)
    chunks = tuple(read_chunks(file, verify_pixels))
    if any(chunk_type == b"fdAT" for chunk_type, _ in chunks):
        raise make_unsupported_error("an animation")
    return build_header(file_start, chunks)


def build_header(file_start: bytes, chunks: PngChunks) -> PngHeader:
    """Build the header from the first `IHDR.size` bytes of a file and the result of `read_chunks`."""
    width, height, bit_depth, colour_type = IHDR.unpack_from(file_start)
    band_count = BAND_COUNTS_BY_COLOUR_TYPE[colour_type]
    copied_chunks = tuple(
        (chunk_type, body)
        for chunk_type, body in chunks
        if chunk_type not in UNCOPIED_CHUNK_TYPES and png_chunks.can_copy_chunk(chunk_type, body)
    )
    return PngHeader(
        grid=Grid((1, height, width), png_chunks.parse_relative_spacing(copied_chunks)),
        dtype=np.dtype(np.uint16 if bit_depth == 16 else np.uint8),
        band_count=band_count,
        has_alpha=band_count in (2, 4),
        max_value=2**bit_depth - 1 if bit_depth < 8 else None,
        palette=dict(copied_chunks)[b"PLTE"] if colour_type == INDEXED_COLOUR else None,
        orientation=png_chunks.parse_orientation(chunks),
        chunks=copied_chunks,
        source_pixel_format=(bit_depth, colour_type),
    )


def decode_pixels(data: bytes, header: PngHeader) -> StoredImage:
    """Decode the file content `data` to its stored values, without scaling them to another bit depth."""
    _, _, bit_depth, colour_type = IHDR.unpack_from(data)
    if bit_depth == 16 and header.band_count > 1:  # Pillow would keep only the high byte.
        pixels = imagecodecs.png_decode(data)[..., : header.band_count]
    else:
        pixels = np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(data)))
    if bit_depth in (2, 4) and colour_type != INDEXED_COLOUR:  # Pillow rescales these to 0..255.
        pixels = pixels // (255 // (2**bit_depth - 1))
    return StoredImage(header, pixels.astype(header.dtype).reshape(1, *header.grid.shape, header.band_count))


def read_chunks(file: BinaryIO, verify_pixels: bool) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and body of every chunk but IDAT. The CRC of IDAT is checked only if `verify_pixels`."""
    file_size = file.seek(0, io.SEEK_END)
    offset, chunk_type = len(SIGNATURE), b""
    while chunk_type != b"IEND":
        file.seek(offset)
        length, chunk_type = int.from_bytes(file.read(4)), file.read(4)
        offset += 12 + length
        if offset > file_size:
            raise UnreadableError(
                f"the file is truncated: it has {file_size:,} of at least {offset:,} bytes;"
                " copy or download it again"
            )
        if chunk_type == b"IDAT" and not verify_pixels:
            continue
        body = file.read(length)
        actual_crc = isal_zlib.crc32(body, isal_zlib.crc32(chunk_type))
        expected_crc = int.from_bytes(file.read(4))
        if actual_crc != expected_crc:
            raise UnreadableError(
                f"the file is corrupt: a chunk has the checksum {actual_crc:08x}, expected"
                f" {expected_crc:08x}; copy or download it again"
            )
        if chunk_type != b"IDAT":
            yield chunk_type, body


def _encode_chunk(chunk_type: bytes, *body_parts: bytes) -> bytes:
    crc = isal_zlib.crc32(chunk_type)
    for part in body_parts:
        crc = isal_zlib.crc32(part, crc)
    return b"".join((sum(map(len, body_parts)).to_bytes(4), chunk_type, *body_parts, crc.to_bytes(4)))


def _write_image(header: PngHeader, voxels: Array, sink: Sink) -> None:
    """Write `voxels`, shaped (1, 1, y, x, bands), with the Up filter and one IDAT chunk per block of rows."""
    height, width, band_count = voxels.shape[2:]
    bit_depth = header.max_value.bit_length() if header.max_value else 8 * header.dtype.itemsize
    colour_type = INDEXED_COLOUR if header.palette else COLOUR_TYPES_BY_BAND_COUNT[band_count]
    chunks = header.chunks
    if header.palette:
        chunks = tuple(
            (chunk_type, header.palette if chunk_type == b"PLTE" else body) for chunk_type, body in chunks
        )
    elif (bit_depth, colour_type) != header.source_pixel_format:
        chunks = tuple(chunk for chunk in chunks if chunk[0] in PIXEL_SIZE_TYPES)
    if header.orientation != 1:
        chunks += (png_chunks.make_orientation_chunk(header.orientation),)
    ihdr_chunk = _encode_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, bit_depth, colour_type))
    sink.write(b"".join((SIGNATURE, ihdr_chunk, *(_encode_chunk(*chunk) for chunk in chunks))))

    rows = _pack_rows(voxels[0, 0], bit_depth)
    rows_per_block = max(1, BLOCK_BYTES // rows.shape[1])
    buffer = np.empty((min(rows_per_block, height), 1 + rows.shape[1]), np.uint8)
    buffer[:, 0] = UP_FILTER
    adler32, zlib_header = 1, b"\x78\x01"
    for start in range(0, height, rows_per_block):
        block = rows[start : start + rows_per_block]
        scanlines = buffer[: len(block)]
        scanlines[0, 1:] = block[0] - rows[start - 1] if start else block[0]
        np.subtract(block[1:], block[:-1], out=scanlines[1:, 1:])
        adler32 = imagecodecs.deflate_adler32(cast(bytes, scanlines.data), adler32)
        zlib_trailer = deflate.FINAL_BLOCK + adler32.to_bytes(4) if start + rows_per_block >= height else b""
        compressed = deflate.compress_block(scanlines.data, WINDOW_BITS)
        sink.write(_encode_chunk(b"IDAT", zlib_header, compressed, zlib_trailer))
        zlib_header = b""
    sink.write(_encode_chunk(b"IEND"))


def _pack_rows(pixels: Array, bit_depth: int) -> Array:
    """Return each row of `pixels` as big-endian bytes, with `bit_depth` bits per value."""
    rows = pixels.reshape(len(pixels), -1)
    if bit_depth >= 8:
        return rows.astype(rows.dtype.newbyteorder(">"), copy=False).view(np.uint8)
    if bit_depth > 1:
        rows = np.unpackbits(rows[..., None], axis=-1)[..., -bit_depth:].reshape(len(rows), -1)
    return np.packbits(rows, axis=1)
