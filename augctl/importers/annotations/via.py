"""The VGG Image Annotator's JSON and CSV exports and its projects, in versions 1 and 2."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from augctl.core.errors import DataError
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list, normalize_name, suggest_choice
from augctl.importers.annotations.model import BOX, LINE, POINT, Annotation, join_names, read_json_document
from augctl.importers.model import Source, report_damage
from augctl.importers.polygons import make_ellipse
from augctl.io.tables import find_header, parse_tables
from augctl.io.text import read_bytes

SKIPPED_TYPES = {"rect": BOX, "polyline": LINE, "point": POINT}
FILE_HEADING, ATTRIBUTE_HEADING = "filename", "region_attributes"
HEADINGS = (FILE_HEADING, "region_shape_attributes", ATTRIBUTE_HEADING)

type Json = dict[str, Any]
type Entry = tuple[str, list[tuple[Json, dict[str, str]]]]  # a file name, and each shape with its attributes


def read_all_annotations(source: Source) -> Iterator[Annotation]:
    entries_by_path = {}
    for path in source.format_files:
        with report_damage(source.root / path, "VIA"):
            read_entries = _read_json if path.lower().endswith(".json") else _read_table
            entries_by_path[path] = list(read_entries(source, path))
    attributes = [
        attributes
        for entries in entries_by_path.values()
        for _, regions in entries
        for shape, attributes in regions
        if shape.get("name") not in SKIPPED_TYPES
    ]
    key = _choose_class_attribute(source, attributes)
    for path, entries in entries_by_path.items():
        for file_name, regions in entries:
            annotation = Annotation([file_name], path=path, subset=path.rpartition("/")[2].rpartition(".")[0])
            with report_damage(source.root / path, "VIA"):
                for shape, values in regions:
                    _add_shape(annotation, values.get(key, ""), shape)
            yield annotation


def _choose_class_attribute(source: Source, attributes: Sequence[dict[str, str]]) -> str:
    """Return the region attribute that has the class.

    Users define the attributes, so it has no fixed name.
    """
    counts = Counter(key for values in attributes for key in values)
    if source.attribute:
        if (key := normalize_name(source.attribute.strip())) not in counts:
            raise DataError(f"`attribute`: no region has '{source.attribute}'; {suggest_choice(key, counts)}")
        return key
    values_by_key = {key: sorted({values[key] for values in attributes if key in values}) for key in counts}
    # The class is set for the most regions. Of several such attributes, one that never varies adds nothing.
    candidates = [key for key, count in counts.items() if 2 * count > max(counts.values())]
    varying = [key for key in candidates if len(values_by_key[key]) > 1]
    if len(candidates) > 1 and varying:
        remedies = [
            Remedy(f"if the classes are {format_list(values_by_key[key])}", options={"attribute": key})
            for key in candidates
        ]
        raise DataError(
            f"{source.root}: VIA's regions have several attributes that could be the class", remedies=remedies
        )
    return candidates[0] if candidates else ""


def _parse_attributes(attributes: Json, definitions: Json | None = None) -> dict[str, str]:
    """Return the text of each attribute that is set.

    A checkbox's value is an object of the ticked options.
    """
    # A project stores the id of a chosen option, and its text apart.
    options = {key: definition.get("options", {}) for key, definition in (definitions or {}).items()}
    attributes = {
        key: (str(value).isdecimal() and options.get(key, {}).get(value)) or value
        for key, value in attributes.items()
    }
    texts = {
        normalize_name(key.strip()): join_names(
            sorted(filter(value.get, value)) if isinstance(value, dict) else ["" if value is None else value]
        )
        for key, value in attributes.items()
    }
    return {key: text for key, text in texts.items() if text}


def _read_json(source: Source, path: str) -> Iterator[Entry]:
    document: Json = read_json_document(source.root / path, dict[str, Any])
    if "vid_list" in document.get("project", {}):
        raise DataError("it is a project of VIA 3, which is not read; export it as COCO")
    definitions = document.get("_via_attributes", {}).get("region")
    for entry in document.get("_via_img_metadata", document).values():
        regions = entry["regions"].values() if isinstance(entry["regions"], dict) else entry["regions"]
        yield (
            str(entry[FILE_HEADING]),
            [
                (
                    region["shape_attributes"],
                    _parse_attributes(region.get(ATTRIBUTE_HEADING, {}), definitions),
                )
                for region in filter(None, regions)
            ],
        )


def _read_table(source: Source, path: str) -> Iterator[Entry]:
    def normalize_heading(cell: str) -> str:
        return "_".join(cell.lower().lstrip("#").split())

    table = parse_tables(
        path, read_bytes(source.root / path), lambda cell: normalize_heading(cell) in HEADINGS
    )
    rows = (row.cells for row in table.tables[0].rows)
    headings = find_header(rows, {*HEADINGS}, normalize_heading)
    if not headings:
        raise DataError(f"expected the columns {', '.join(HEADINGS)}, as VIA 2 writes them")
    regions_by_file: dict[str, list[tuple[Json, dict[str, str]]]] = {}
    for row in rows:
        file_name, shape, attributes = (row[headings.index(heading)] for heading in HEADINGS)
        # Concatenated files repeat the header.
        if normalize_heading(file_name) != FILE_HEADING and (fields := json.loads(shape or "{}")):
            region = fields, _parse_attributes(json.loads(attributes or "{}"))
            regions_by_file.setdefault(file_name, []).append(region)
    yield from regions_by_file.items()


def _add_shape(annotation: Annotation, name: str, shape: Json) -> None:
    match shape["name"]:
        case "polygon":
            annotation.add_polygon(name, list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
        case "circle":
            annotation.add_polygon(name, make_ellipse((shape["cx"], shape["cy"]), [shape["r"]] * 2))
        case "ellipse":
            radians = math.fmod(float(shape.get("theta", 0)), math.tau)
            annotation.add_polygon(
                name, make_ellipse((shape["cx"], shape["cy"]), (shape["rx"], shape["ry"]), radians)
            )
        case shape_type:
            annotation.skipped_shapes.append(SKIPPED_TYPES.get(shape_type, str(shape_type)))
