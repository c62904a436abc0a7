"""The files that keep a BIDS dataset valid: descriptions, inherited sidecars, scan tables, .bidsignore."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from augctl.core.grouping import group_by_key
from augctl.core.sample_names import TAG_PATTERN
from augctl.discovery import sidecars
from augctl.discovery.description import DESCRIPTION_FILE
from augctl.discovery.layouts.bids_names import get_suffix, is_subject_file, parse_entities
from augctl.discovery.model import CaseFiles, Discovery, OutputCase
from augctl.discovery.tree import MANIFEST_FILE, REGIONS_DIRECTORY, SPLITS_FILE, FileTree
from augctl.io.formats import split_extension
from augctl.io.text import format_json, read_text

DESCRIPTION_JSON = "dataset_description.json"
IGNORE_FILE = ".bidsignore"
SCANS_SUFFIX = "_scans.tsv"
AUGCTL_PATHS = (f"/{MANIFEST_FILE}", f"/{SPLITS_FILE}", f"/{DESCRIPTION_FILE}", f"/{REGIONS_DIRECTORY}")
MRI_OR_PET_IMAGE = re.compile(r".*/(anat|dwi|perf|pet)/[^/]+(?<!_mask)(?<!_dseg)(?<!_probseg)\.nii(\.gz)?")


def attach_metadata(discovery: Discovery, tree: FileTree) -> Discovery:
    """Return `discovery` with a writer of the BIDS metadata."""
    roots = _find_dataset_roots(tree)
    descriptions = {
        root: sidecars.read_fields(tree.root / root, [DESCRIPTION_JSON]) for root in sorted(roots)
    }
    ignore_patterns: dict[str, list[str]] = {}
    if roots:
        for path in sorted(posixpath.join(root, IGNORE_FILE) for root in {"", *roots}):
            file = tree.root / path
            ignore_patterns[path] = read_text(file).splitlines() if file.is_file() else []
        root_patterns = ignore_patterns[IGNORE_FILE]
        root_patterns += [line for line in AUGCTL_PATHS if line not in root_patterns]
    scan_tables = {
        path: [line.split("\t") for line in read_text(tree.root / path).splitlines()]
        for path in tree.files
        if path.endswith(SCANS_SUFFIX)
    }
    return replace(
        discovery,
        metadata_writers=(_BidsWriter(tree.root, descriptions, ignore_patterns, scan_tables),),
        metadata={IGNORE_FILE: ignore_patterns, DESCRIPTION_JSON: descriptions},
        rewritten_paths=frozenset(scan_tables) | {DESCRIPTION_JSON},
    )


def _find_dataset_roots(tree: FileTree) -> set[str]:
    return {posixpath.dirname(path) for path in tree.files if posixpath.basename(path) == DESCRIPTION_JSON}


def attach_inherited_sidecars(cases: Sequence[CaseFiles], tree: FileTree) -> Sequence[CaseFiles]:
    """Return `cases` with the sidecars that BIDS applies to their files, whichever layout paired those."""
    bids_ids = {case.id for case in cases if is_subject_file(case.images[0])}
    if not bids_ids:
        return cases
    roots = _find_dataset_roots(tree)
    sidecars_by_key = group_by_key(
        (path for path in tree.files if path.endswith(sidecars.EXTENSIONS)),
        lambda path: (posixpath.dirname(path), get_suffix(path)),
    )

    def iter_inherited_sidecars(case: CaseFiles) -> Iterator[tuple[str, str]]:
        """Yield (path, template) of each sidecar that applies to a file of `case`, the nearest last."""
        for path, template in zip(case.input_paths, case.templates, strict=True):
            file_entities, stem = parse_entities(path).items(), split_extension(template)[0]
            own_prefix = split_extension(path)[0] + "."
            for directory in _list_ancestors(path, roots) if path else ():
                nearby = sidecars_by_key.get((directory, get_suffix(path)), ())
                applicable = [
                    sidecar for sidecar in nearby if parse_entities(sidecar).items() <= file_entities
                ]
                same_stem = [sidecar for sidecar in applicable if sidecar.startswith(own_prefix)]
                for sidecar in same_stem or [sidecar for sidecar in applicable if not _is_tagged(sidecar)]:
                    yield sidecar, stem + posixpath.splitext(sidecar)[1]

    return [
        replace(case, sidecars=tuple(iter_inherited_sidecars(case))) if case.id in bids_ids else case
        for case in cases
    ]


@dataclass(frozen=True)
class _BidsWriter:
    root: Path
    descriptions: dict[str, sidecars.Fields]  # by the root of the dataset or a derivative
    ignore_patterns: dict[str, list[str]]  # the lines of each .bidsignore, by path
    scan_tables: dict[str, list[list[str]]]  # by path

    def format_files(self, output_cases: Sequence[OutputCase]) -> dict[str, str]:
        texts = {path: "\n".join(lines) + "\n" for path, lines in self.ignore_patterns.items() if lines}
        hosts = {output_case.host.id: output_case.host for output_case in output_cases}.values()
        label_paths = {path for host in hosts for label in host.labels for path in label.paths}
        paths_by_root = group_by_key(
            (path for host in hosts for path in host.files),
            lambda path: _list_ancestors(path, self.descriptions)[0],
        )
        for root, description in self.descriptions.items():
            if not description or (root and root not in paths_by_root):
                continue
            patterns = self.ignore_patterns[posixpath.join(root, IGNORE_FILE)]
            images = (path for path in paths_by_root.get(root, ()) if path not in label_paths)
            images = (path for path in images if not _is_ignored(path, patterns))
            files = _make_root_sidecars(self.root / root, images, _get_dataset_type(description) == "raw")
            files[DESCRIPTION_JSON] = format_json(_describe_derivative(description))
            texts |= {posixpath.join(root, name): text for name, text in files.items()}
        return texts | _format_scan_tables(self.scan_tables, output_cases)


def _get_dataset_type(description: sidecars.Fields) -> str:
    return str(description.get("DatasetType", "derivative" if "GeneratedBy" in description else "raw"))


def _describe_derivative(description: sidecars.Fields) -> sidecars.Fields:
    """Return the dataset_description.json of OUT, given that of DATA."""
    source_type, fields = _get_dataset_type(description), dict(description)
    fields["DatasetType"] = "derivative" if source_type == "raw" else source_type
    additions = {"GeneratedBy": {"Name": "augctl"}}
    if doi := fields.pop("DatasetDOI", None):
        additions["SourceDatasets"] = {"DOI": doi}
    for key, item in additions.items():  # BIDS matches the first GeneratedBy with the directory's name.
        fields[key] = [*fields[key], item] if isinstance(fields.get(key), list) else [item]
    return fields


def _make_root_sidecars(directory: Path, paths: Iterable[str], is_raw: bool) -> dict[str, str]:
    """Return, by file name, sidecars with SkullStripped, which BIDS requires of derived images."""
    texts = {}
    for suffix in {get_suffix(path) for path in paths if MRI_OR_PET_IMAGE.fullmatch(path)}:
        name = suffix + sidecars.JSON_EXTENSION
        value = sidecars.read_fields(directory, [name]).get("SkullStripped", False if is_raw else None)
        if value is not None:
            texts[name] = format_json({"SkullStripped": value})
    return texts


def _is_ignored(path: str, patterns: Iterable[str]) -> bool:
    """Return whether .bidsignore `patterns` match `path`. Negation and anchoring are not supported."""
    globs = (pattern.strip("/").removeprefix("**/") for pattern in patterns)
    return any(fnmatchcase(f"/{path}/", f"*/{glob}/*") for glob in globs)


def _is_tagged(path: str) -> bool:
    return bool(TAG_PATTERN.search(posixpath.basename(path)))


def _list_ancestors(path: str, dataset_roots: Container[str]) -> list[str]:
    """Return the directories from the root of the dataset or derivative down to the parent of `path`."""
    parent = posixpath.dirname(path)
    if not parent or parent in dataset_roots or posixpath.basename(parent) == "derivatives":
        return [parent]
    return [*_list_ancestors(parent, dataset_roots), parent]


def _format_scan_tables(
    tables: dict[str, list[list[str]]], output_cases: Sequence[OutputCase]
) -> dict[str, str]:
    """Return the text of each scan table, by path, with a copy of the input's row for each file of OUT.

    BIDS forbids rows for files that do not exist, so all other rows are dropped.
    """
    output_paths = defaultdict(list)
    for case in output_cases:
        for source, output_path in filter(all, zip(case.host.input_paths, case.paths, strict=True)):
            output_paths[source].append(output_path)
    directories = {directory for source in output_paths for directory in _list_ancestors(source, set())}
    texts = {}
    for path, table in tables.items():
        directory = posixpath.dirname(path)
        rows = [
            [posixpath.relpath(output_path, directory or "."), *row[1:]]
            for row in table[1:]
            for output_path in output_paths.get(posixpath.join(directory, row[0]), ())
        ]
        if directory in directories:
            texts[path] = "".join("\t".join(row) + "\n" for row in (*table[:1], *rows))
    return texts
