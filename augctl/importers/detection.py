"""The table of export formats. A format is detected from the start of its files, with no parser loaded."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.keywords import ExportFormatName
from augctl.core.strings import quote_argument
from augctl.discovery.layouts import names
from augctl.discovery.tree import get_data_root, scan_tree
from augctl.io.formats import split_extension

SIGNATURE_BYTES = 2**16
DICOM_SIGNATURE_BYTES = 132
DICOM_EXTENSIONS = (".dcm", ".ima", ".dicom")


class ExportFormat(NamedTuple):
    title: str
    # The module under `importers`. It defines `read_export` or, under `annotations`, `read_annotations`.
    module_name: str
    extensions: tuple[str, ...]  # empty for DICOM, whose files have any name
    signature: bytes = b""  # a regular expression for the start of a file, without its NUL bytes

    @property
    def has_shapes(self) -> bool:
        """Whether its files annotate ordinary image files."""
        return self.module_name.startswith("annotations.")


# A JSON file belongs to the first format whose signature it has.
FORMATS: dict[ExportFormatName, ExportFormat] = {
    "dicom": ExportFormat("DICOM", "dicom.export", ()),
    "labelme": ExportFormat("labelme", "annotations.labelme", (".json",), rb'"(shapes|imageData)"\s*:'),
    "label-studio": ExportFormat(
        "Label Studio",
        "annotations.label_studio",
        (".json",),
        rb'"(from_name|total_annotations|annotation_id|polygonlabels|brushlabels|completed_by)"\s*:',
    ),
    "via": ExportFormat(
        "VIA",
        "annotations.via",
        (".json", ".csv", ".tsv"),
        rb"(?i)shape[_ ]attributes|_via_settings|file_attributes|spatial_coordinates|\"vid_list\"",
    ),
    "qupath": ExportFormat(
        "GeoJSON", "annotations.qupath", (".geojson", ".json"), rb'"type"\s*:\s*"Feature(Collection)?"'
    ),
    "coco": ExportFormat(
        "COCO",
        "annotations.coco",
        (".json",),
        rb'(?s)"(category_id|segmentation|iscrowd)"\s*:|"images"\s*:\s*\[.*"file_name"\s*:|"annotations"\s*:\s*\[.*"image_id"',
    ),
    "cvat": ExportFormat("CVAT", "annotations.cvat", (".xml",), rb"<annotations[\s>]"),
    "yolo": ExportFormat(
        "YOLO",
        "annotations.yolo",
        (".txt", ".yaml", ".yml"),
        rb"(?m)\A\W*\d+(\.0*)?([ \t,;]+-?([01]([.,]\d*)?|\.\d+|\d(\.\d+)?[eE]-\d+)\b){4}"
        rb"|(^|\r)\W{0,3}names\s*:",
    ),
    "imagej": ExportFormat("ImageJ ROI", "annotations.imagej", (".roi", ".zip"), rb"\AIout|(?i:\.roi)"),
    "arrays": ExportFormat(
        "HDF5 or NumPy", "arrays.export", (".h5", ".hdf5", ".hdf", ".he5", ".npz", ".npy")
    ),
}
_OTHER_EXTENSIONS = tuple(extension for entry in FORMATS.values() for extension in entry.extensions)


def _read_start(path: Path, byte_count: int) -> bytes:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return file.read(byte_count)
    return b""


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` has DICOM's extension or preamble, or starts with the tag of an old file."""
    if path.name.lower().endswith(DICOM_EXTENSIONS):
        return True
    start = _read_start(path, DICOM_SIGNATURE_BYTES)
    return start[128:] == b"DICM" or bool(re.match(rb"[\x02\x08]\0[\0-\x18]\0([A-Z]{2}|.\0\0\0)", start))


def detect_format(root: Path, path: str) -> ExportFormatName | None:
    name = path.lower()
    if split_extension(path)[1]:
        return None
    if not name.endswith(_OTHER_EXTENSIONS):
        return "dicom" if is_dicom_file(root / path) else None
    start = _read_start(root / path, SIGNATURE_BYTES).replace(b"\0", b"")  # UTF-16 then reads as ASCII.
    matches = (
        key
        for key, entry in FORMATS.items()
        if name.endswith(entry.extensions) and re.search(entry.signature, start)
    )
    return next(matches, None)


def find_exports(root: Path, paths: Sequence[str]) -> dict[ExportFormatName, list[str]]:
    """Return the files of each format that `paths` contain."""
    paths_by_format: dict[ExportFormatName, list[str]] = {}
    for path in paths:
        if key := detect_format(root, path):
            paths_by_format.setdefault(key, []).append(path)
    if any(split_extension(path)[1] for path in paths):
        return paths_by_format
    # Without any image file, lines of numbers beside DICOM or arrays are not YOLO's labels.
    return {key: files for key, files in paths_by_format.items() if key != "yolo"} or paths_by_format


def describe_exports(source: Path, paths_by_format: dict[ExportFormatName, list[str]]) -> Iterator[str]:
    """Yield a line for each format in `source`, which ends with the command that converts it."""
    destination = source.resolve().with_name(f"{source.resolve().name}-converted")
    if not source.is_absolute() and source.name not in ("", ".."):
        destination = source.with_name(destination.name)
    for key, paths in paths_by_format.items():
        arguments: Iterable[str] = (
            str(source),
            str(destination),
            *(["--format", key] * (len(paths_by_format) > 1)),
        )
        yield (
            f"{source}: it has {FORMATS[key].title} files, such as {paths[0]}; to make a dataset of them,"
            f" run: augctl convert {' '.join(map(quote_argument, arguments))}"
        )


@contextmanager
def suggest_conversion(data_path: Path, output_directory: Path | None) -> Iterator[None]:
    """Add the `convert` command to an error from discovering a dataset, if `data_path` is an export."""
    try:
        yield
    except DataError as error:
        root, paths = get_data_root(data_path), [data_path.name]
        if data_path.is_dir():
            paths = list(scan_tree(root, output_directory, Caches()).files)
        if not (lines := list(describe_exports(data_path, find_exports(root, paths)))):
            raise
        # If some images are labels, the dataset may be usable as it is, so the error still matters.
        if not any(split_extension(path)[1] and names.infer_role(path) == "label" for path in paths):
            raise DataError(*lines) from None
        error.args += tuple(lines)
        raise
