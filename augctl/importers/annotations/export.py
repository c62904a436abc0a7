"""Read the files of an annotation format, and make a case of each image."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import ModuleType

import msgspec

from augctl.core.errors import DataError, UnreadableError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.strings import format_list
from augctl.discovery.layouts import names
from augctl.discovery.model import TEST, TRAIN, VAL, Split
from augctl.importers.annotations.case import AnnotatedImage
from augctl.importers.annotations.model import Annotation, read_json_document
from augctl.importers.annotations.pairing import pair_annotations
from augctl.importers.detection import ExportFormat
from augctl.importers.model import Export, Source, make_exclusion_remedy, report_damage
from augctl.io import formats
from augctl.splits.columns import HELD_OUT_WORD, normalize_heading

IMAGE_MODULES = ("png", "tiff", "pillow")
# The files of these extensions are only ever annotations, so one without the signature is damaged.
ANNOTATION_EXTENSIONS = (".roi", ".geojson")
DECODED_BYTES_PER_FILE_BYTE = 10  # a typical ratio of JPEG, for the pool's estimate of the work


def read_export(source: Source, export_format: ExportFormat, module: ModuleType) -> Export:
    """Read an export with `module`, which reads either one file at a time or all of them together."""
    if hasattr(module, "list_files"):
        source = replace(source, format_files=module.list_files(source))
    if hasattr(module, "read_all_annotations"):
        annotations = list(module.read_all_annotations(source))
    else:
        annotations = list(_read_each_file(source, export_format, module))
    for annotation in annotations:
        with report_damage(source.root / annotation.path, export_format.title):
            msgspec.json.encode(annotation)  # JSON may have text that is not Unicode, which no task can hold.
        annotation.layer = annotation.path if annotation.layer is None else annotation.layer
    image_paths = [
        path
        for path in source.files
        if formats.split_extension(path)[1] and formats.get_format(path).module_name in IMAGE_MODULES
    ]
    annotations_by_image, unpaired = pair_annotations(annotations, image_paths)
    has_training_subset = any(_parse_subset(annotation) == TRAIN for annotation in annotations)
    default_exif = source.exif or next((item.exif for item in annotations if item.references), "shown")
    format_files = set(source.format_files)
    cases, unknown_subsets = [], set()
    for path in sorted({*image_paths, *annotations_by_image}):
        own_annotations = annotations_by_image.get(path, [])
        split = _choose_split(own_annotations)
        subsets = {annotation.subset for annotation in own_annotations if annotation.subset}
        is_in_split_directory = any(map(names.infer_split_from_name, path.split("/")[:-1]))
        if (
            not (split or is_in_split_directory)
            and subsets
            and (has_training_subset or _is_held_out(subsets))
        ):
            split = TEST
            unknown_subsets |= subsets
        stem = posixpath.splitext(path)[0] if path in format_files else formats.split_extension(path)[0]
        cases.append(
            AnnotatedImage(
                path=path,
                key=stem,
                name_parts=tuple(stem.split("/")),
                is_named_by_stem=True,
                virtual_path=stem,
                has_annotation=any(item.regions or item.skipped_shapes for item in own_annotations),
                decoded_bytes=_estimate_bytes(source, path),
                split=split,
                patient=next((item.patient for item in own_annotations if item.patient), ""),
                annotations=tuple(own_annotations),
                exif=default_exif,
            )
        )
    notices: list[Notice] = []
    if unknown_subsets:
        listing = format_list(sorted(unknown_subsets))
        text = f"held out for testing, as they are not known to be for training: {listing}"
        notices.append(WarningNotice(f"{text}; to train on them, change their split in cases.csv"))
    class_order = [name for annotation in annotations for name in annotation.class_order]
    return Export(cases, {*format_files, *image_paths}, unpaired, notices, class_order=class_order)


def _read_each_file(source: Source, export_format: ExportFormat, module: ModuleType) -> Iterator[Annotation]:
    errors = {}
    format_files = set(source.format_files)
    for path in source.files:
        extension = posixpath.splitext(path)[1].lower()
        if extension not in export_format.extensions:
            continue
        try:
            with report_damage(source.root / path, export_format.title):
                if path in format_files or extension in ANNOTATION_EXTENSIONS:
                    for annotation in module.read_annotations(source, path):
                        annotation.path = path
                        yield annotation
                elif extension == ".json":
                    # A damaged annotation may have lost its signature.
                    read_json_document(source.root / path, object)
        except UnreadableError as error:
            errors[path] = str(error)
    if errors:
        raise DataError(*errors.values(), remedies=[make_exclusion_remedy(errors)])


def _estimate_bytes(source: Source, path: str) -> int:
    file = source.root / path
    is_lossy = formats.get_output_path(path) != path if formats.split_extension(path)[1] else False
    return file.stat().st_size * (DECODED_BYTES_PER_FILE_BYTE if is_lossy else 2) if file.exists() else 0


def _parse_subset(annotation: Annotation) -> Split | None:
    """Return the split that the annotation's subset names or, failing that, its directory."""
    candidates = (annotation.subset or "", *annotation.path.split("/")[-2::-1])
    return next(filter(None, map(names.infer_split_from_name, candidates)), None)


def _is_held_out(subsets: set[str]) -> bool:
    return any(HELD_OUT_WORD.search(normalize_heading(subset)) for subset in subsets)


def _choose_split(annotations: Sequence[Annotation]) -> Split | None:
    """Return the split of an image's annotations. If they disagree, the image is held out."""
    splits = set(map(_parse_subset, annotations))
    return next((split for split in (TEST, VAL, TRAIN) if split in splits), None)
