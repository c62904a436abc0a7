"""JPEG, BMP, GIF and PPM, which are read with Pillow and written as PNG."""

import threading
from pathlib import Path

import numpy as np
import PIL.ExifTags
import PIL.Image
from PIL.ImageFile import ImageFile

from augctl.core.grid import Grid
from augctl.io.formats.base import StoredImage, check_size, make_unsupported_error
from augctl.io.formats.png import PngHeader

MAX_PIXELS_PER_BYTE = 4096  # A single-colour GIF, which compresses best of these formats, is below this.
MPO_ENTRIES_TAG = 0xB002
_PIXEL_LIMIT_LOCK = threading.Lock()

# Replay depends on these values.
SIXTEEN_BIT_MODES = ("I", "I;16")
UNCONVERTED_MODES = (*SIXTEEN_BIT_MODES, "1", "L", "LA", "P", "RGBA")  # Any other mode is converted to RGB.


def _open_image(path: Path) -> ImageFile:
    """Open `path` without Pillow's limit on the pixel count, because `check_size` enforces a higher one.

    Pillow's limit is global to the process, so it is disabled only while the header is parsed.
    """
    with _PIXEL_LIMIT_LOCK:
        limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            return PIL.Image.open(path)
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = limit


def check_header(path: Path) -> None:
    with _open_image(path) as image:
        if image.format == "GIF" and getattr(image, "is_animated", False):
            raise make_unsupported_error("an animation")
        check_size(image.size, image.width * image.height, path.stat().st_size * MAX_PIXELS_PER_BYTE)


def read_header(path: Path) -> PngHeader:
    with _open_image(path) as image:
        return _build_header(image)


def read_image(path: Path) -> StoredImage:
    with _open_image(path) as image:
        # Pillow rescales a PPM whose maxval is not 255 or 65535, which would change its class ids.
        ppm_maxval = image.tile[0].args[-1] if image.tile[0].codec_name.startswith("ppm") else None  # type: ignore[index]
        is_16_bit = image.mode in SIXTEEN_BIT_MODES
        pixels = np.asarray(image if image.mode in UNCONVERTED_MODES else image.convert("RGB"))
        if isinstance(ppm_maxval, int) and (is_16_bit or ppm_maxval < 255):
            pixels = np.rint(pixels * (ppm_maxval / (65535 if is_16_bit else 255)))
        header = _build_header(image)
    return StoredImage(header, pixels.astype(header.dtype).reshape(1, *header.grid.shape, header.band_count))


def _build_header(image: ImageFile) -> PngHeader:
    mode = image.mode if image.mode in UNCONVERTED_MODES else "RGB"
    palette = _read_palette(image) if mode == "P" else None
    return PngHeader(
        grid=Grid((1, image.height, image.width)),
        dtype=np.dtype(np.uint16 if mode in SIXTEEN_BIT_MODES else np.uint8),
        band_count=PIL.Image.getmodebands(mode),
        has_alpha=mode.endswith("A"),
        max_value=1 if mode == "1" else None,
        palette=palette,
        chunks=((b"PLTE", palette),) if palette else (),
        is_lossy=image.format in ("JPEG", "MPO"),
        orientation=image.getexif().get(PIL.ExifTags.Base.Orientation, 1),
        has_further_images=_has_further_images(image),
    )


def _has_further_images(image: ImageFile) -> bool:
    """Detect a stereo pair, or a file of another format under this extension, which Pillow also opens."""
    if image.format == "MPO":  # A camera's preview or depth map is of another type, or of none.
        entries = getattr(image, "mpinfo", {}).get(MPO_ENTRIES_TAG, ())
        return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries[1:])
    return getattr(image, "is_animated", False)


def _read_palette(image: ImageFile) -> bytes:
    """Return the palette as RGB triples, without the decoding of pixels that `image.getpalette` triggers."""
    if image.palette is None or not image.tile:  # Pillow empties `tile` once the pixels are decoded.
        return bytes(image.getpalette() or ())
    blank_image = PIL.Image.new("P", (1, 1))
    blank_image.putpalette(image.palette)
    return bytes(blank_image.getpalette() or ())
