"""labelme's JSON: one file for each image, which it may embed. Its rectangles are regions."""

import base64
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from msgspec import Struct

from augctl.importers.annotations.model import LINE, POINT, Annotation, decode_png_mask, read_json_document
from augctl.importers.model import Source
from augctl.importers.polygons import make_ellipse, make_rectangle

SKIPPED_TYPES = {"line": LINE, "linestrip": LINE, "point": POINT, "points": POINT}


class Shape(Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    mask: str | None = None


class Document(Struct, rename="camel"):
    shapes: list[Shape]
    image_path: str | None = None
    image_data: str | None = None
    image_width: int | None = None
    image_height: int | None = None


def read_annotations(source: Source, path: str) -> Iterator[Annotation]:
    document = read_json_document(source.root / path, Document)
    width, height = document.image_width, document.image_height
    stem, image_path = PurePosixPath(path).stem, document.image_path or ""
    # Users rename an image and its annotation together, which leaves `imagePath` stale.
    is_stale = PureWindowsPath(image_path).stem != stem
    annotation = Annotation(
        [*filter(None, (f"./{stem}" if is_stale else "", image_path, stem))],
        size=(width, height) if width and height else None,
        has_embedded_image=bool(document.image_data),
    )
    for shape in document.shapes:
        name = str(shape.label)
        match shape.shape_type or "polygon", shape.points:
            case "rectangle", [first, second]:
                annotation.add_polygon(name, make_rectangle(*first, *second))
            case "polygon" | "rectangle" | "oriented_rectangle" | "rotation", points:
                annotation.add_polygon(name, points)
            case "circle", [centre, point]:
                annotation.add_polygon(name, make_ellipse(centre, [math.dist(centre, point)] * 2))
            case "mask", [(left, top), *_] if shape.mask:
                annotation.add_mask(name, decode_png_mask(shape.mask), (int(left), int(top)))
            case shape_type, _:
                annotation.skipped_shapes.append(SKIPPED_TYPES.get(shape_type, shape_type))
    yield annotation


def read_embedded_image(path: Path) -> bytes:
    return base64.b64decode(read_json_document(path, Document).image_data or "")
