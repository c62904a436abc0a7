"""CVAT's XML, for images and for video frames. Its boxes are not regions."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser

from augctl.importers.annotations.model import BOX, LINE, POINT, Annotation, Size, read_document
from augctl.importers.model import Source
from augctl.importers.polygons import make_ellipse
from augctl.importers.runs import encode_counts

SKIPPED_TYPES = {"box": BOX, "cuboid": BOX, "polyline": LINE, "points": POINT, "skeleton": POINT}

type NamedShape = tuple[str, Element]


class _BuilderWithoutDoctype(TreeBuilder):
    def doctype(self, name: str, public_id: str | None, system_id: str | None) -> NoReturn:
        raise ValueError("it has a DOCTYPE, whose entities are not trusted; CVAT writes none")


def read_annotations(source: Source, path: str) -> Iterator[Annotation]:
    parser = XMLParser(target=_BuilderWithoutDoctype())
    parser.feed(read_document(source.root / path))
    root = parser.close()
    yield Annotation([], class_order=[name.text or "" for name in root.iterfind("meta//label/name")])
    task_subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset")
    for image in root.iterfind("image"):
        shapes = [(shape.get("label", ""), shape) for shape in image]
        size = _parse_size(image.get("width"), image.get("height"))
        yield _build_annotation(image.attrib["name"], image.get("subset", task_subset), size, shapes)

    shapes_by_frame: dict[tuple[str | None, int], list[NamedShape]] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track.iterfind("*[@frame]"):
            if shape.get("outside") != "1":
                key = track.get("subset", task_subset), int(shape.attrib["frame"])
                shapes_by_frame[key].append((track.get("label", ""), shape))
    for (subset, frame_index), shapes in shapes_by_frame.items():
        size = _parse_size(*(root.findtext(f"meta/*/original_size/{tag}") for tag in ("width", "height")))
        yield _build_annotation(f"frame_{frame_index:06}", subset, size, shapes)


def _parse_size(width: str | None, height: str | None) -> Size | None:
    return (int(width), int(height)) if width and height else None


def _parse_numbers(text: str) -> list[float]:
    return list(map(float, re.findall(r"[^\s,;]+", text)))


def _build_annotation(
    name: str, subset: str | None, size: Size | None, shapes: Sequence[NamedShape]
) -> Annotation:
    annotation = Annotation([f"{subset}/{name}" if subset else name], size=size, subset=subset)
    for label, shape in sorted(shapes, key=lambda item: int(item[1].get("z_order", 0))):
        fields = shape.attrib
        if shape.tag == "polygon":
            annotation.add_polygon(label, _parse_numbers(fields["points"]))
        elif shape.tag == "ellipse":
            x, y, *radii = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
            annotation.add_polygon(
                label, make_ellipse((x, y), radii, math.radians(float(fields.get("rotation", 0))))
            )
        elif shape.tag == "mask":
            left, top, width, height = (int(float(fields[key])) for key in ("left", "top", "width", "height"))
            runs = encode_counts(map(int, _parse_numbers(fields["rle"])), width * height)
            annotation.add_bitmap(label, runs, (width, height), (left, top))
        else:
            annotation.skipped_shapes.append(SKIPPED_TYPES.get(shape.tag, shape.tag))
    return annotation
