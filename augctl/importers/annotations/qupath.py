"""QuPath's GeoJSON: one file for each image, in its full-resolution pixels."""

from collections.abc import Iterator
from typing import Any

from augctl.importers.annotations.model import LINE, POINT, Annotation, join_names, read_json_document
from augctl.importers.annotations.pairing import list_name_references
from augctl.importers.model import Source

SKIPPED_TYPES = {"LineString": LINE, "MultiLineString": LINE, "Point": POINT, "MultiPoint": POINT}
# These objects divide a slide, and outline no structure.
SKIPPED_OBJECTS = {"tile": "tile", "tmaCore": "TMA core", "tma_core": "TMA core"}

type Json = dict[str, Any]


def read_annotations(source: Source, path: str) -> Iterator[Annotation]:
    document: Any = read_json_document(source.root / path, object)
    annotation = Annotation(
        list_name_references(path), exif="stored", default_z=0
    )  # The first plane is omitted.
    for feature in document if isinstance(document, list) else document.get("features", [document]):
        _add_feature(annotation, feature)
    yield annotation


def _add_feature(annotation: Annotation, feature: Json) -> None:
    properties = feature.get("properties") or {}
    classification = properties.get("classification") or {}
    if not isinstance(classification, dict):
        classification = {"name": classification}
    name = classification.get("name") or ": ".join(classification.get("names", ())) or properties.get("name")
    if object_type := SKIPPED_OBJECTS.get(properties.get("objectType") or properties.get("object_type", "")):
        annotation.skipped_shapes.append(object_type)
    elif feature["geometry"]:
        _add_geometry(annotation, join_names([name or ""]), feature["geometry"], {})
    for child in properties.get("childObjects", ()):
        _add_feature(annotation, child)


def _add_geometry(annotation: Annotation, name: str, geometry: Json, plane: Json) -> None:
    plane = geometry.get("plane", plane)
    if plane.get("t"):
        raise ValueError("it annotates a later time point; save each time point as an image of its own")
    match geometry["type"]:
        case "Polygon" | "MultiPolygon" as geometry_type:
            for rings in [geometry["coordinates"]] if geometry_type == "Polygon" else geometry["coordinates"]:
                annotation.add_polygon(name, *rings, z=int(plane.get("z", 0)) or None)
        case "GeometryCollection":
            for part in geometry["geometries"]:
                _add_geometry(annotation, name, part, plane)
        case geometry_type:
            annotation.skipped_shapes.append(SKIPPED_TYPES.get(geometry_type, str(geometry_type)))
