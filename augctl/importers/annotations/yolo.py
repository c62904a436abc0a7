"""YOLO's text files: one for each image, with a class index and normalized coordinates on each line."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import yaml

from augctl.discovery.layouts.names import SPLIT_WORDS, get_stem
from augctl.importers.annotations.model import BOX, POINT, Annotation, read_document
from augctl.importers.model import Source, report_damage

CONFIGURATION_EXTENSIONS = (".yaml", ".yml")
NAME_LIST_PATTERN = re.compile(r"classes\.txt|.*\.names|.*\.labels", re.IGNORECASE)
BOX_VALUE_COUNTS = (4, 5)  # The fifth is a confidence.
MAX_COORDINATE = 2  # A shape may extend beyond the image, but a larger value is in pixels.


@dataclass
class Configuration:
    names: dict[int, str] = field(default_factory=dict)
    directories: dict[str, str] = field(default_factory=dict)  # the split of each directory of images
    has_keypoints: bool = False


def list_files(source: Source) -> list[str]:
    """Add the label files that lack the signature, because they are empty or damaged, and lists of names."""
    stems = {get_stem(path) for path in source.files}
    label_directories = {posixpath.dirname(path) for path in source.format_files} - {""}

    def is_yolo_file(path: str) -> bool:
        directory, name = posixpath.split(path)
        is_label = name[:-4] in stems or (directory in label_directories and name[0].isdigit())
        return bool(NAME_LIST_PATTERN.fullmatch(name)) or (name.lower().endswith(".txt") and is_label)

    return sorted({*source.format_files, *filter(is_yolo_file, source.files)})


def _is_configuration(path: str) -> bool:
    return path.lower().endswith(CONFIGURATION_EXTENSIONS) or bool(
        NAME_LIST_PATTERN.fullmatch(posixpath.basename(path))
    )


def _read_configuration(source: Source, path: str) -> Configuration:
    with report_damage(source.root / path, "YOLO"):
        text = read_document(source.root / path)
        if not path.lower().endswith(CONFIGURATION_EXTENSIONS):
            return Configuration(dict(enumerate(filter(None, map(str.strip, text.splitlines())))))
        entries = yaml.load(text, yaml.BaseLoader)  # It builds only strings, so a class named `no` is kept.
        names = msgspec.convert(entries["names"], list[str] | dict[int, str], strict=False)
        directories: dict[str, str] = {}
        for key in sorted(entries.keys() & SPLIT_WORDS.keys(), key=lambda key: not key.startswith("train")):
            values = msgspec.convert(entries[key], list[str] | str)
            for value in [values] if isinstance(values, str) else values:
                # A directory that is listed for training and for validation is not held out.
                directories.setdefault(_normalize_directory(value), key)
        directories.pop("", None)
        return Configuration(
            names if isinstance(names, dict) else dict(enumerate(names)), directories, "kpt_shape" in entries
        )


def _normalize_directory(path: str) -> str:
    """Drop the parts in which the directories of images and labels differ, and those that are relative."""
    parts = re.split(r"[/\\]", path.lower())
    return "/".join(part for part in parts if part not in ("", ".", "..", "images", "labels"))


def read_all_annotations(source: Source) -> Iterator[Annotation]:
    configurations: dict[str, Configuration] = {}  # by directory; a YAML file overrides a list of names
    for path in sorted(filter(_is_configuration, source.format_files), key=lambda path: path.endswith("ml")):
        configurations[posixpath.dirname(path)] = configuration = _read_configuration(source, path)
        yield Annotation([], class_order=[name for _, name in sorted(configuration.names.items())], path=path)
    for path in source.format_files:
        if not _is_configuration(path):
            nearest = max(configurations, key=lambda name: _rank_directory(name, path), default="")
            with report_damage(source.root / path, "YOLO"):
                yield _read_label(source, path, configurations.get(nearest, Configuration()))


def _rank_directory(directory: str, path: str) -> tuple[int, int]:
    return len(posixpath.commonpath([directory, path])), -len(directory)


def _read_label(source: Source, path: str, configuration: Configuration) -> Annotation:
    annotation = Annotation([posixpath.basename(path)[:-4]], is_normalized=True, path=path)
    directory = _normalize_directory(posixpath.dirname(path))
    for listed, split in sorted(configuration.directories.items(), key=lambda item: len(item[0])):
        if directory and (f"/{listed}/" in f"/{directory}/" or listed.endswith(f"/{directory}")):
            annotation.subset = split
    for line_number, line in enumerate(read_document(source.root / path).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            index, *values = map(float, line.split())
        except ValueError:
            raise ValueError(f"line {line_number} is not a list of numbers with spaces between") from None
        is_listed = index in configuration.names or (not configuration.names and index >= 0)
        if not (index.is_integer() and is_listed):
            raise ValueError(f"line {line_number} has the class {index:g}, which is not among the names")
        if configuration.has_keypoints or len(values) in BOX_VALUE_COUNTS:
            annotation.skipped_shapes.append(POINT if configuration.has_keypoints else BOX)
        elif len(values) < 6 or len(values) % 2 or max(map(abs, values)) > MAX_COORDINATE:
            raise ValueError(f"line {line_number} is neither a box nor pairs of coordinates from 0 to 1")
        else:
            annotation.add_polygon(configuration.names.get(int(index), f"class {index:.0f}"), values)
    return annotation
