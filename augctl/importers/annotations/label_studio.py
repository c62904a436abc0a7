"""Label Studio's JSON and JSON-MIN: polygons, ellipses and brush masks. Predictions are not annotations."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from augctl.core.grid import Array
from augctl.importers.annotations.model import (
    BOX,
    LINE,
    POINT,
    Annotation,
    Size,
    decode_png_mask,
    join_names,
    read_json_document,
    threshold_alpha,
)
from augctl.importers.model import Source
from augctl.importers.polygons import make_ellipse, parse_points
from augctl.importers.runs import Runs, merge_runs
from augctl.io.formats import split_extension
from augctl.io.formats.base import check_size
from augctl.splits.columns import PATIENT_HEADING, SPLIT_HEADING, is_missing, normalize_heading

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to the name of an uploaded file.
BAND_COUNT = 4  # A brush mask is RGBA.

type Json = dict[str, Any]


def read_annotations(source: Source, path: str) -> Iterator[Annotation]:
    document: Any = read_json_document(source.root / path, object)
    items_by_task: dict[object, list[tuple[Json, Json]]] = {}
    for index, item in enumerate(document if isinstance(document, list) else [document]):
        if isinstance(item.get("task"), dict):  # Cloud storage has a file for each annotation.
            item = item["task"] | {"annotations": [item]}
        if "data" in item:
            submissions = item.get("annotations") or item.get("completions") or [{}]
        else:  # JSON-MIN has an item for each annotation, with the task's data and the results side by side.
            lists = (value for value in item.values() if isinstance(value, list))
            results = [
                entry | {"value": entry} for values in lists for entry in values if isinstance(entry, dict)
            ]
            submissions, item = [item | {"result": results}], item | {"data": item}
        key = str(item.get("id", index)), *_list_paths(item["data"], 0).values()
        items_by_task.setdefault(key, []).extend((item, submission) for submission in submissions)
    for items in items_by_task.values():
        yield from _read_task(items[0][0], [submission for _, submission in items])


def _read_task(task: Json, submissions: Sequence[Json]) -> Iterator[Annotation]:
    submissions = [entry for entry in submissions if entry.get("result") and not entry.get("was_cancelled")]
    chosen: Json = max(
        reversed(submissions),
        key=lambda entry: (bool(entry.get("ground_truth")), str(entry.get("updated_at", ""))),
        default={"result": []},
    )
    # Where a control only draws, a second result with the same id has the class.
    names = {result.get("id"): name for result in chosen["result"] if (name := _get_name(result))}
    annotations: dict[
        tuple[str | None, ...], Annotation
    ] = {}  # by references, as a task may have several images
    for result in chosen["result"]:
        if result.get("type") == "labels" or "original_width" not in result:
            continue
        references = _list_references(task, result)
        size = int(result["original_width"]), int(result["original_height"])
        annotation = annotations.setdefault(tuple(references), Annotation(references, size=size))
        annotation.patient = _find_field(task, PATIENT_HEADING)
        annotation.subset = _find_field(task, SPLIT_HEADING) or None
        name = _get_name(result) or (result.get("id") and names.get(result["id"])) or ""
        _add_result(annotation, name, result["value"], size)
    if len(submissions) > 1 and not chosen.get("ground_truth"):
        for annotation in annotations.values():
            annotation.warnings.append(f"of its {len(submissions)} annotations, only the latest is used")
    yield from annotations.values()


def _get_name(result: Json) -> str:
    values = result.get("value", {})
    return join_names(name for key, names in values.items() if key.endswith("labels") for name in names)


def _find_field(task: Json, heading: re.Pattern[str]) -> str:
    values = (str(value) for key, value in task["data"].items() if heading.fullmatch(normalize_heading(key)))
    return next((value for value in values if not is_missing(value)), "")


def _list_paths(data: Json, index: int) -> dict[str, str]:
    """Return the image paths among a task's fields, by key. `index` selects from a field that is a list."""
    paths = {}
    for key, value in data.items():
        if isinstance(text := value[index] if isinstance(value, list) and index < len(value) else value, str):
            url = urlsplit(text)
            query = parse_qs(url.query)
            paths[key] = (query.get("d") or query.get("filepath") or [unquote(url.path)])[0]
    images = {key: path for key, path in paths.items() if split_extension(path)[1]}
    return images or {key: path for key, path in paths.items() if "/" in path}


def _list_references(task: Json, result: Json) -> list[str | None]:
    paths_by_key = _list_paths(task["data"], result.get("item_index") or 0)
    # The export names the tag that showed an image, which by convention has the name of its field.
    key = result.get("to_name", "image")
    paths = [paths_by_key[key]] if key in paths_by_key else list(dict.fromkeys(paths_by_key.values()))
    if len(paths) > 1:
        raise ValueError(
            f"a region is on '{key}', which is none of its task's images: {', '.join(paths_by_key)}"
        )
    # A task that was imported from a table has the table as its upload.
    paths += [
        path for path in [task.get("file_upload")] if isinstance(path, str) and split_extension(path)[1]
    ]
    original_names = (UPLOAD_PREFIX.sub("", path.rpartition("/")[2]) for path in paths)
    return list(dict.fromkeys([*paths, *original_names]))


def _add_result(annotation: Annotation, name: str, value: Json, size: Size) -> None:
    scale = np.array(size) / 100  # Coordinates are percentages.
    match value:
        case {"rle": rle}:
            annotation.add_bitmap(name, _decode_brush(bytes(rle), size), size)
        case {"imageDataURL": url}:
            annotation.add_mask(name, decode_png_mask(url))
        case {"points": points}:
            annotation.add_polygon(name, parse_points(points) * scale)
        case {"radiusX": radius_x, "radiusY": radius_y, "x": x, "y": y}:
            radians = math.radians(value.get("rotation", 0))
            annotation.add_polygon(name, make_ellipse((x, y) * scale, (radius_x, radius_y) * scale, radians))
        case {"vertices": _}:
            annotation.skipped_shapes.append(LINE)
        case {"x": _}:
            annotation.skipped_shapes.append(BOX if "height" in value else POINT)
        case _:
            annotation.skipped_shapes.append("other shape")


def _decode_brush(data: bytes, size: Size) -> Runs:
    """Decode the bit stream of a brush mask, whose blocks either repeat one value or list several."""
    check_size(size)
    bits, position = f"{int.from_bytes(data):0{8 * len(data)}b}", 0

    def read_integer(bit_count: int) -> int:
        nonlocal position
        position += bit_count
        if position > len(bits):
            raise ValueError("a brush mask is truncated")
        return int(bits[position - bit_count : position], 2)

    value_count, value_bits = read_integer(32), read_integer(5) + 1
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    if value_count != BAND_COUNT * math.prod(size):
        raise ValueError(f"a brush mask has {value_count // BAND_COUNT:,} pixels, not {size[0]} x {size[1]}")
    bounds, values = [0], []
    while bounds[-1] < value_count:
        is_repeated, length = read_integer(1), read_integer(length_bits[read_integer(2)]) + 1
        for _ in range(1 if is_repeated else length):
            values.append(read_integer(value_bits))
            bounds.append(bounds[-1] + (length if is_repeated else 1))
    # Alpha is a pixel's last value, so a block has it for the pixels that end in the block.
    pixels: Array = np.minimum(bounds, value_count) // BAND_COUNT
    blocks = np.stack([pixels[:-1], pixels[1:]], axis=1)
    has_alpha = blocks[:, 0] < blocks[:, 1]
    return merge_runs([blocks[has_alpha][threshold_alpha(np.array(values)[has_alpha])]])
