"""The signature of an image, for detecting near-duplicates: a grey thumbnail and its keypoints."""

import zlib
from typing import NamedTuple

import numpy as np

from augctl.analysis.keypoints import KEYPOINT_DTYPES, THUMBNAIL_SIDES, detect_keypoints
from augctl.analysis.separable import resize_cells
from augctl.core.case import Image
from augctl.core.grid import Array, find_nonsingleton_axes

CHUNK_SIZE = 2**20  # values to convert to floats at a time
CHECKSUM_SIZE = 4  # bytes
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # JPEG preserves luma best.
# A row is a margin if it varies by at most this fraction of the image's range, which allows for the ringing
# of JPEG in black padding. The value decides only what the thumbnail covers.
MAX_MARGIN_RANGE = 0.03


class Signature(NamedTuple):
    cells: Array  # uint8, at most `THUMBNAIL_SIDES[cells.ndim]` along each axis
    keypoints: Array  # records of `KEYPOINT_DTYPES[cells.ndim]`


def compute_signature(image: Image) -> bytes:
    """Return the encoded signature of `image`. It is empty if the image is constant or has under 2 axes."""
    ndim = len(find_nonsingleton_axes(image.voxels.shape[:3]))
    if ndim not in THUMBNAIL_SIDES:
        return b""
    with np.errstate(all="ignore"):
        grey = _sum_blocks(image, 2 * THUMBNAIL_SIDES[ndim])
        value_range = np.ptp(grey)
    if not 1e-5 * np.abs(grey).max() < value_range < np.inf:
        return b""
    content = _trim_margins((grey - grey.min()) / value_range)
    cells = resize_cells(content, np.minimum(content.shape, THUMBNAIL_SIDES[ndim]).tolist())
    cells = np.rint((cells - cells.min()) * (255 / max(np.ptp(cells), 1e-3))).astype(np.uint8)
    # The checksum separates different images whose thumbnails are equal after their margins are trimmed.
    checksum = zlib.crc32(grey.tobytes()).to_bytes(CHECKSUM_SIZE)
    keypoints = detect_keypoints(cells)
    return b"".join([checksum, bytes([ndim, *cells.shape]), cells.tobytes(), keypoints.tobytes()])


def decode_signature(encoded: bytes) -> Signature:
    """Decode a non-empty result of `compute_signature`. The arrays are views of `encoded`."""
    ndim = encoded[CHECKSUM_SIZE]
    start = CHECKSUM_SIZE + 1 + ndim
    cells = np.ndarray(tuple(encoded[start - ndim : start]), np.uint8, encoded, start)
    return Signature(cells, np.frombuffer(encoded, KEYPOINT_DTYPES[ndim], offset=start + cells.size))


def _sum_blocks(image: Image, min_length: int) -> Array:
    """Sum blocks of voxels to grey cells, so that each long axis keeps `min_length` cells or more."""
    shape = [length for length in image.voxels.shape[:3] if length > 1]
    voxels = image.voxels.reshape(*shape, image.band_count)
    factors = [max(1, length // min_length) for length in shape]
    voxels = voxels[*(slice(length - length % factor) for length, factor in zip(shape, factors, strict=True))]

    def sum_chunk(values: Array) -> Array:
        for axis, factor in enumerate(factors):
            values = _sum_interleaved(values, axis, factor)
        colours = values[..., : values.shape[-1] - image.has_alpha]
        return np.asarray(colours @ LUMA_WEIGHTS if colours.shape[-1] == 3 else colours.sum(axis=-1))

    step, sums = factors[0] * max(1, CHUNK_SIZE // voxels[: factors[0]].size), []
    for start in range(0, len(voxels), step):
        chunk = image.apply_palette(voxels[start : start + step])
        total = sum_chunk(chunk)
        if not np.isfinite(total).all():
            total = sum_chunk(np.nan_to_num(chunk, posinf=0, neginf=0))
        sums.append(total)
    return np.concatenate(sums)


def _sum_interleaved(values: Array, axis: int, factor: int) -> Array:
    """Sum each `factor` consecutive values along `axis`. It is faster than `sum` over a short axis."""
    first, *others = (
        values[(slice(None),) * axis + (slice(start, None, factor),)] for start in range(factor)
    )
    total = first.astype(np.float32)
    for other in others:
        total += other
    return total


def _trim_margins(grey: Array) -> Array:
    """Remove constant rows and slices at both ends of each axis, so that padding changes nothing."""
    for axis in 2 * list(range(grey.ndim)):  # Trimming one axis may expose a margin of an earlier one.
        other_axes = tuple(other for other in range(grey.ndim) if other != axis)
        if min(np.ptp(grey.take(end, axis)) for end in (0, -1)) > MAX_MARGIN_RANGE:
            continue
        varying = np.flatnonzero(np.ptp(grey, axis=other_axes) > MAX_MARGIN_RANGE)
        if len(varying) > 1:
            grey = grey[(slice(None),) * axis + (slice(varying[0], varying[-1] + 1),)]
    return grey
