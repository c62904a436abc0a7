"""Decode the frames of a DICOM file. pydicom reads uncompressed pixels, and imagecodecs all others."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np
from pydicom import encaps, uid
from pydicom.dataset import Dataset
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, convert_color_space
from pydicom.pixels.utils import iter_pixels

from augctl.core.errors import UnreadableError
from augctl.core.grid import Array
from augctl.importers.dicom.files import count_frames, get_text
from augctl.io.formats.base import MAX_DEFLATE_RATIO, check_size

JPEG_SYNTAXES = {*uid.JPEGTransferSyntaxes}
JPEG_XL_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112)}
DEFLATED_FRAMES_SYNTAX = "1.2.840.10008.1.2.8.1"
JPEG_END = b"\xff\xd9"
# A compressed frame needs at least this many bytes, which bounds the frames that a file can declare.
MIN_FRAME_BYTES = 16


def _is_native(syntax: uid.UID) -> bool:
    return syntax in uid.UncompressedTransferSyntaxes


def check_pixel_size(dataset: Dataset, file_bytes: int) -> None:
    """Reject dimensions that are over the limits or that the file cannot hold, before any allocation."""
    if not all(keyword in dataset for keyword in ("Rows", "Columns", "BitsAllocated")):
        raise ValueError("it is an image without a size, so it is truncated")
    syntax, frame_count = dataset.file_meta.TransferSyntaxUID, count_frames(dataset)
    required_bytes = frame_count * MIN_FRAME_BYTES
    if _is_native(syntax):
        required_bytes = frame_count * dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8
    ratio = MAX_DEFLATE_RATIO if syntax == uid.DeflatedExplicitVRLittleEndian else 1
    check_size((dataset.Columns, dataset.Rows), 0, 0)
    if dataset.BitsAllocated > 1 or required_bytes > file_bytes * ratio:  # A SEG has frames for each segment.
        check_size((dataset.Columns, dataset.Rows, frame_count), required_bytes, file_bytes * ratio)


def decode_frames(dataset: Dataset, indices: Sequence[int]) -> Iterator[Array]:
    """Yield the stored values of the frames at `indices`, shaped (y, x, bands). Colour is RGB."""
    syntax = dataset.file_meta.TransferSyntaxUID
    shape = dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel") or 1
    if not any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("it has no pixel data, so it is truncated")
    if _is_native(syntax) and dataset.BitsAllocated == 1:
        yield from (_unpack_bits(dataset, index).reshape(shape) for index in indices)
    elif _is_native(syntax) and syntax.is_little_endian and shape[2] == 1 and "PixelData" in dataset:
        dtype, count = _get_dtype(dataset), math.prod(shape)  # pydicom takes five times as long for these.
        for index in indices:
            frame = np.frombuffer(dataset.PixelData, dtype, count, index * count * dtype.itemsize)
            yield _drop_unused_bits(frame.reshape(shape), dataset)
    elif _is_native(syntax):
        for frame in iter_pixels(dataset, indices=indices):
            yield frame.astype(frame.dtype.newbyteorder("="), copy=False).reshape(shape)
    else:
        encoded = list(encaps.generate_frames(dataset.PixelData, number_of_frames=count_frames(dataset)))
        yield from (_decompress_frame(dataset, encoded[index], shape) for index in indices)


def _get_dtype(dataset: Dataset) -> np.dtype[Any]:
    return np.dtype(
        f"{'i' if dataset.get('PixelRepresentation') else 'u'}{math.ceil(dataset.BitsAllocated / 8)}"
    )


def _drop_unused_bits(frame: Array, dataset: Dataset) -> Array:
    """Clear the bits above Bits Stored, or extend the sign into them."""
    bit_count = 8 * frame.itemsize - (dataset.get("BitsStored") or dataset.BitsAllocated)
    return np.asarray(frame << bit_count >> bit_count) if bit_count else frame


def _unpack_bits(dataset: Dataset, index: int) -> Array:
    """Unpack one frame. Frames are not aligned to bytes, although some writers pad them."""
    pixel_count, frame_count = dataset.Rows * dataset.Columns, count_frames(dataset)
    data = np.frombuffer(dataset.PixelData, np.uint8)
    unpadded_bytes = math.ceil(pixel_count * frame_count / 16) * 2
    is_padded = len(data) > unpadded_bytes and len(data) >= frame_count * math.ceil(pixel_count / 8)
    start, offset = divmod(index * (math.ceil(pixel_count / 8) * 8 if is_padded else pixel_count), 8)
    bits = np.unpackbits(data[start : start + pixel_count // 8 + 2], bitorder="little")
    return bits[offset : offset + pixel_count]


def _decompress_frame(dataset: Dataset, data: bytes, shape: tuple[int, int, int]) -> Array:
    syntax, colour_space = dataset.file_meta.TransferSyntaxUID, get_text(dataset, "PhotometricInterpretation")
    dtype = _get_dtype(dataset)
    # A stream that declares more than the header does overflows this buffer, and is rejected.
    buffer: Any = bytearray(math.prod(shape) * max(dtype.itemsize, 2) + shape[2] * dtype.itemsize)
    if syntax in JPEG_SYNTAXES:
        if JPEG_END not in data[-16:] and not data.rstrip(b"\0").endswith(JPEG_END):
            raise ValueError("its JPEG stream is truncated")
        # Without a JFIF marker, only the header shows that the components were not transformed.
        is_rgb = shape[2] == 3 and colour_space == "RGB" and b"JFIF" not in data[:32]
        is_lossless = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1)
        space = "RGB" if is_rgb or (is_lossless and shape[2] == 3) else None
        frame = imagecodecs.jpeg_decode(data, colorspace=space, outcolorspace=space, out=buffer)
        colour_space = colour_space if is_lossless else "RGB"
    elif syntax in uid.JPEGLSTransferSyntaxes:
        frame = imagecodecs.jpegls_decode(data, out=buffer)
    elif syntax in uid.JPEG2000TransferSyntaxes:
        frame = imagecodecs.jpeg2k_decode(data, out=buffer)
    elif syntax in JPEG_XL_SYNTAXES:
        frame, colour_space = imagecodecs.jpegxl_decode(data, out=buffer), "RGB"
    elif syntax == uid.RLELossless:
        bands = np.frombuffer(imagecodecs.dicomrle_decode(data, dtype, out=buffer), dtype)[: math.prod(shape)]
        frame = np.moveaxis(bands.reshape(shape[2], *shape[:2]), 0, 2)
    elif syntax == DEFLATED_FRAMES_SYNTAX:
        frame = np.frombuffer(imagecodecs.deflate_decode(data, raw=True, out=buffer), dtype)
        frame = (np.unpackbits(frame, bitorder="little") if dataset.BitsAllocated == 1 else frame)[
            : math.prod(shape)
        ]
    else:
        raise UnreadableError(f"its transfer syntax, {syntax.name}, is not read; export it uncompressed")
    if frame.ndim > 1 and frame.shape[:2] != shape[:2]:
        raise ValueError(f"its pixel data has {frame.shape[0]} rows of {frame.shape[1]}, unlike its header")
    frame = _drop_unused_bits(frame.reshape(shape).astype(dtype), dataset)
    if colour_space.startswith("YBR_FULL"):
        return np.asarray(convert_color_space(frame, "YBR_FULL", "RGB"))
    return np.asarray(frame)


def decode_display_frames(dataset: Dataset, indices: Sequence[int]) -> Iterator[Array]:
    """Yield frames in which a higher value is brighter, with any lookup table applied, but no rescale."""
    interpretation = get_text(dataset, "PhotometricInterpretation")
    for frame in decode_frames(dataset, indices):
        if interpretation == "PALETTE COLOR":
            colours = apply_color_lut(frame[..., 0], dataset)[..., :3]
            frame = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        bit_count = dataset.get("BitsStored") or dataset.BitsAllocated
        if dataset.get("ModalityLUTSequence"):
            frame = apply_modality_lut(frame, dataset)
            bit_count = dataset.ModalityLUTSequence[0].LUTDescriptor[2]
        # Presentation LUT Shape repeats this inversion, and is not a second one.
        if interpretation == "MONOCHROME1":
            frame = (2**bit_count - 1 if frame.dtype.kind == "u" else -1) - frame
        yield frame
