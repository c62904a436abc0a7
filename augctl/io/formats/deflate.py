"""Deflate compression in independent blocks, which concatenate to a gzip or zlib stream."""

import struct
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from xxhash import xxh3_128_digest

from augctl.core.cache import Caches, CacheSpec
from augctl.core.grid import Array
from augctl.io.formats.base import Sink

# Replay depends on these values for identical output bytes.
GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # It has no timestamp, file name or operating system.
FINAL_BLOCK = b"\x03\x00"  # An empty block that ends the stream.
STORED_PREFIX_BYTES = 8
COMPRESSION_LEVEL = 1


def compress_block(data: bytes | memoryview, window_bits: int = 15) -> bytes:
    """Compress one block of a stream. Equal `data` always gives equal bytes.

    When isal starts a stream without history, its output occasionally depends on the memory address of its
    state. So the first bytes are stored uncompressed, and passed to isal as a preset dictionary.
    """
    view = memoryview(data).cast("B")
    prefix = bytes(view[:STORED_PREFIX_BYTES])
    stored_block = struct.pack("<BHH", 0, len(prefix), len(prefix) ^ 0xFFFF) + prefix
    if len(view) <= STORED_PREFIX_BYTES:
        return stored_block
    compressor = isal_zlib.compressobj(COMPRESSION_LEVEL, isal_zlib.DEFLATED, -window_bits, zdict=prefix)
    compressed = compressor.compress(view[STORED_PREFIX_BYTES:])
    return b"".join((stored_block, compressed, compressor.flush(isal_zlib.Z_SYNC_FLUSH)))


class EncodedBlock(NamedTuple):
    data: bytes
    crc: int  # The CRC-32 of the uncompressed bytes.
    uncompressed_size: int

    def extend_crc(self, crc: int) -> int:
        """Return the CRC-32 of the bytes that `crc` covers, followed by those of this block."""
        return isal_zlib.crc32_combine(crc, self.crc, self.uncompressed_size)


# Empty chunks, and the chunks of a host that a mix does not change, recur in many samples.
ENCODED_BLOCKS: CacheSpec[EncodedBlock] = CacheSpec(12 * 2**20, lambda block: len(block.data) + 400)


class BlockWriter:
    """A writer of consecutive blocks, either uncompressed or as a gzip stream."""

    def __init__(self, sink: Sink, caches: Caches, use_gzip: bool) -> None:
        self._sink, self._caches, self._use_gzip = sink, caches, use_gzip
        self._crc = 0
        self._uncompressed_size = 0
        if self._use_gzip:
            self._sink.write(GZIP_HEADER)

    def encode_array(self, array: Array, dtype: np.dtype[Any]) -> EncodedBlock:
        """Encode `array` as `dtype` in C order. Compressed blocks are cached by their content."""

        def encode_block() -> EncodedBlock:
            data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
            encoded = compress_block(data) if self._use_gzip else bytes(data)
            return EncodedBlock(encoded, isal_zlib.crc32(data), len(data))

        if not self._use_gzip:
            return encode_block()
        if any(array.strides):
            array = np.ascontiguousarray(array)
            content_key: object = xxh3_128_digest(array.data)
        else:  # The array is one broadcast value.
            content_key = array.flat[0], array.size
        return self._caches.get_or_compute(ENCODED_BLOCKS, (content_key, array.dtype, dtype), encode_block)

    def write(self, block: EncodedBlock) -> None:
        self._sink.write(block.data)
        self._crc = block.extend_crc(self._crc)
        self._uncompressed_size += block.uncompressed_size

    def close(self) -> None:
        if self._use_gzip:
            self._sink.write(FINAL_BLOCK + struct.pack("<II", self._crc, self._uncompressed_size % 2**32))
