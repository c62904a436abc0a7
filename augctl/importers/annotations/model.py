"""The shapes that an annotation file has for one image."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import PIL.Image
from msgspec import Struct
from numpy.typing import ArrayLike

from augctl.core.grid import Array
from augctl.importers.polygons import parse_points
from augctl.importers.runs import Runs, encode_mask, pack_runs
from augctl.io.formats.base import check_size
from augctl.io.text import decode_text, parse_json, read_bytes

type Size = tuple[int, int]  # width and height

# The types of shapes that are counted, and never rasterized.
BOX, LINE, POINT = "box", "line", "point"


class Bitmap(Struct, frozen=True):
    runs: bytes  # packed
    size: Size
    corner: tuple[int, int] | None = None  # its first column and row; None if it has the image's size
    is_column_major: bool = False


class Region(Struct, frozen=True):
    """A polygon or a bitmap."""

    name: str  # empty if the tool gave it none
    rings: tuple[bytes, ...] = ()  # Each has float64 pairs of x and y.
    bitmap: Bitmap | None = None
    z: int | None = None  # the slice, in a stack


class Annotation(Struct):
    # The paths that the image may have, as the tool recorded them, with the most specific first. None
    # stands for the only image nearby.
    references: list[str | None]
    regions: list[Region] = []  # from the bottom to the top
    skipped_shapes: list[str] = []
    size: Size | None = None  # of the image that the tool showed
    is_normalized: bool = False  # whether coordinates are fractions of the image's width and height
    exif: Literal["shown", "stored"] = "shown"  # whether the tool applies an image's orientation tag
    subset: str | None = None  # the name of its split or its list, if the format has one
    patient: str = ""
    default_z: int | None = None  # the slice of a stack for a region that names none
    has_embedded_image: bool = False
    warnings: list[str] = []
    class_order: list[str] = []  # the export's class names; only one annotation needs to have them
    path: str = ""  # of the annotation file
    layer: str | None = None  # Annotations with equal values are one rater's work. The default is `path`.

    def add_polygon(self, name: str, *rings: ArrayLike, z: int | None = None) -> None:
        points = list(map(parse_points, rings))
        if (point_count := max(map(len, points), default=0)) < 3:
            self.skipped_shapes.append(LINE if point_count == 2 else POINT)
        else:
            self.regions.append(Region(name, tuple(ring.tobytes() for ring in points), z=z))

    def add_bitmap(
        self,
        name: str,
        runs: Runs,
        size: Size,
        corner: tuple[int, int] | None = None,
        is_column_major: bool = False,
    ) -> None:
        check_size(size)
        self.regions.append(Region(name, bitmap=Bitmap(pack_runs(runs), size, corner, is_column_major)))

    def add_mask(self, name: str, mask: Array, corner: tuple[int, int] | None = None) -> None:
        self.add_bitmap(name, encode_mask(mask[None]), (mask.shape[1], mask.shape[0]), corner)


def read_document(path: Path) -> str:
    return decode_text(str(path), read_bytes(path))


def read_json_document[T](path: Path, document_type: type[T]) -> T:
    """Parse a JSON file, and validate it as `document_type`. A number in quotes is accepted."""
    document: T = msgspec.convert(parse_json(str(path), read_document(path)), document_type, strict=False)
    return document


def decode_png_mask(text: str) -> Array:
    """Return the opaque pixels of a PNG in base64 or, if it has no transparency, its nonzero ones."""
    with PIL.Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])), formats=["PNG"]) as image:
        pixels = np.atleast_3d(np.asarray(image))
        if image.mode.endswith("A") and pixels[..., -1].min() < pixels[..., -1].max():
            return threshold_alpha(pixels[..., -1])
        return np.asarray(pixels[..., : 1 if image.mode == "LA" else 3].any(axis=2))


def threshold_alpha(alpha: Array) -> Array:
    """Return the pixels that a brush covers by more than half. The brush itself may be translucent."""
    return np.asarray(alpha > alpha.max() // 2)


def join_names(names: Iterable[object]) -> str:
    return " ".join(filter(None, (str(name).strip() for name in names)))
