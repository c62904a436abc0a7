"""COCO's JSON: polygons, and run lengths as a list or as a compressed string."""

import posixpath
from collections.abc import Iterator

from msgspec import Struct

from augctl.importers.annotations.model import BOX, POINT, Annotation, read_json_document
from augctl.importers.model import Source
from augctl.importers.runs import encode_counts

type Id = int | str


class RunLengths(Struct):
    size: tuple[int, int]  # height and width
    counts: list[int] | str


class Image(Struct):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class Category(Struct):
    id: Id
    name: str | int


class Instance(Struct):
    image_id: Id
    category_id: Id
    segmentation: list[list[float] | float] | RunLengths | None = None
    keypoints: list[float] | None = None


class Document(Struct):
    images: list[Image]
    categories: list[Category] = []
    annotations: list[Instance] = []


def read_annotations(source: Source, path: str) -> Iterator[Annotation]:
    document = read_json_document(source.root / path, Document)
    names = {str(category.id): str(category.name) for category in document.categories}
    subset = posixpath.splitext(posixpath.basename(path))[0]
    annotations = {}
    for image in document.images:
        if str(image.id) in annotations:
            raise ValueError(f"two images have the id {image.id}")
        size = (image.width, image.height) if image.width and image.height else None
        annotations[str(image.id)] = Annotation([image.file_name], size=size, subset=subset)
    for instance in document.annotations:
        unlisted = Annotation([f"the unlisted image id {instance.image_id}"])
        annotation = annotations.setdefault(str(instance.image_id), unlisted)
        if (name := names.get(str(instance.category_id))) is None:
            raise ValueError(f"an annotation has the category {instance.category_id}, which is not listed")
        _add_instance(annotation, name, instance)
    yield Annotation([], class_order=list(names.values()))
    yield from annotations.values()


def _add_instance(annotation: Annotation, name: str, instance: Instance) -> None:
    match instance.segmentation:
        case RunLengths((height, width), counts):
            runs = encode_counts(_parse_counts(counts) if isinstance(counts, str) else counts, height * width)
            annotation.add_bitmap(name, runs, (width, height), is_column_major=True)
        case [float(), *_] as ring:
            annotation.add_polygon(name, ring)
        case [*rings] if any(rings):
            for part in filter(None, rings):  # COCO has no holes: an object is the union of its polygons.
                annotation.add_polygon(name, part)
        case _:
            annotation.skipped_shapes.append(POINT if instance.keypoints else BOX)


def _parse_counts(text: str) -> list[int]:
    """Parse signed integers of five bits a character.

    From the fourth, each is relative to the last but one.
    """
    counts: list[int] = []
    value = bit_count = 0
    for code in (ord(character) - ord("0") for character in text):
        if not 0 <= code < 64 or bit_count > 64:
            raise ValueError("a mask's compressed run lengths are invalid")
        value |= (code & 0x1F) << bit_count
        bit_count += 5
        if not code & 0x20:  # This is the integer's last character.
            value -= bool(code & 0x10) << bit_count
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = bit_count = 0
    return counts
