"""List SOURCE, choose its format, and read its cases."""

import copy
import importlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from augctl.core.errors import DataError, UsageError
from augctl.core.keywords import ExportFormatName
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_keyword, format_list, normalize_name
from augctl.discovery.description import match_pattern
from augctl.discovery.layouts.other_files import describe_unsupported_formats
from augctl.discovery.tree import FileTree, check_not_lfs_pointers, get_data_root, scan_tree
from augctl.importers.detection import FORMATS, find_exports
from augctl.importers.model import Export, Source, SourceCase
from augctl.io.formats import split_extension

MAX_CHECKED_POINTERS = 100
# The options of `Source` that only one format has.
FORMATS_BY_OPTION: dict[str, ExportFormatName] = {
    "series": "dicom",
    "channels": "dicom",
    "images": "arrays",
    "labels": "arrays",
    "axes": "arrays",
    "attribute": "via",
}


def match_path(pattern: str, path: str, *other_names: str) -> bool:
    """Return whether `pattern` matches `path`, a directory above it, or the name or the stem of either."""
    parts = path.split("/")
    ancestors = ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    stems = split_extension(parts[-1])[0], parts[-1].rpartition(".")[0]
    return match_pattern(
        pattern.removeprefix("./").rstrip("/"), *ancestors, *parts, *filter(None, (*stems, *other_names))
    )


def match_case(pattern: str, case: SourceCase) -> bool:
    return match_path(pattern, case.path, case.selector, case.patient)


def read_source(
    source: Source, path: Path, format_name: ExportFormatName | None, exclusions: Sequence[str]
) -> tuple[Source, Export, str]:
    """Return `source` with its files, its export, and the title of its format.

    If `path` is a file, it is the only one of its format, and its images are sought in its directory.
    """
    tree = scan_tree(get_data_root(path), None, source.pool.caches)
    # An excluded image stays listed until it has taken its annotations with it.
    files = [
        name
        for name in tree.files
        if split_extension(name)[1] or not any(match_path(text, name) for text in exclusions)
    ]
    paths_by_format = find_exports(tree.root, [path.name] if path.is_file() else files)
    if not paths_by_format or (format_name and format_name not in paths_by_format):
        check_not_lfs_pointers(tree.root, files[:MAX_CHECKED_POINTERS])
        raise _make_no_export_error(path, FileTree(tree.root, tuple(files)), format_name)
    if not format_name and len(paths_by_format) > 1:
        remedies = [
            Remedy(
                f"to convert {format_count(len(paths), f'{FORMATS[key].title} file')}, such as {paths[0]}",
                options={"format": key},
            )
            for key, paths in paths_by_format.items()
        ]
        raise DataError(f"{path}: it has exports in several formats", remedies=remedies)
    format_name = format_name or next(iter(paths_by_format))
    export_format = FORMATS[format_name]
    for keyword, required_format in FORMATS_BY_OPTION.items():
        if getattr(source, keyword) and format_name != required_format:
            raise UsageError(
                f"`{keyword}` applies to {FORMATS[required_format].title}, but {path} has"
                f" {export_format.title}"
            )
    if path.is_file():
        files = [
            name
            for name in files
            if name == path.name or (export_format.has_shapes and split_extension(name)[1])
        ]
    source = replace(source, root=tree.root, files=files, format_files=paths_by_format[format_name])
    check_not_lfs_pointers(tree.root, source.format_files[:MAX_CHECKED_POINTERS])
    module = importlib.import_module(f"augctl.importers.{export_format.module_name}")
    if export_format.has_shapes:
        from augctl.importers.annotations.export import read_export

        export = read_export(source, export_format, module)
    else:
        export = module.read_export(source)
    for pattern in exclusions:
        if not any(match_path(pattern, name) for name in tree.files) and not any(
            match_case(pattern, case) for case in export.cases
        ):
            raise UsageError(f"{format_keyword('exclude', pattern)} matches nothing in {path}")
    cases = [
        case
        for case in _make_keys_distinct(export.cases)
        if not any(match_case(pattern, case) for pattern in exclusions)
    ]
    return source, replace(export, cases=cases), export_format.title


def _make_keys_distinct(cases: Sequence[SourceCase]) -> Iterator[SourceCase]:
    """Number the keys that recur, as those of copies of a DICOM file do."""
    counts: Counter[str] = Counter()
    for case in cases:
        counts[key := normalize_name(case.key)] += 1
        yield case if counts[key] == 1 else copy.replace(case, key=f"{case.key}\0{counts[key]}")


def _make_no_export_error(path: Path, tree: FileTree, format_name: ExportFormatName | None) -> DataError:
    titles = [FORMATS[format_name].title] if format_name else [entry.title for entry in FORMATS.values()]
    cause = f"{path}: found no export of {format_list(titles, len(titles))}"
    if tree.images:
        cause += "; if its labels are image files already, the other commands read it as it is"
    return DataError(cause, *describe_unsupported_formats(tree, tree.files))
