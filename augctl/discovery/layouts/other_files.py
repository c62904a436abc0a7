"""The files of DATA that are not images, labels or masks: which are copied, and how others are reported."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import replace
from typing import NamedTuple

from augctl.core.notices import Notice
from augctl.core.strings import format_list
from augctl.discovery import sidecars
from augctl.discovery.description import DESCRIPTION_FILE
from augctl.discovery.layouts import bids_files, bids_names, names
from augctl.discovery.layouts.bids import BIDS
from augctl.discovery.layouts.dataset_json import DECATHLON, NNUNET
from augctl.discovery.model import TRAIN, CaseFiles
from augctl.discovery.tree import CREDIT_FILE_PATTERN, MANIFEST_FILE, SPLITS_FILE, FileTree, is_own_manifest
from augctl.io import formats

DOCUMENT_PATTERN = re.compile(r".*\.(json|[ct]sv|txt|md|cfg|xls[xm]?|ods|ya?ml|bval|bvec)", re.IGNORECASE)
_MICROSCOPY_REMEDY = "export OME-TIFF tiles with QuPath or bfconvert"
# The name and the remedy of each unsupported format, by its space-separated extensions.
UNSUPPORTED_FORMATS = {
    "mat": ("MATLAB files (.mat)", "open them with scipy.io.loadmat, and save each array with numpy.save"),
    "xml": (
        "XML files",
        "if they are outlines, export them as CVAT's XML, COCO or GeoJSON, for augctl convert",
    ),
    "mgz mgh mnc": ("FreeSurfer or MINC volumes", "convert them to NIfTI with mri_convert or nib-convert"),
    "svs ndpi mrxs czi lif nd2 vsi": ("proprietary microscopy files", _MICROSCOPY_REMEDY),
    "avi mp4 mov": ("video", "save its frames as PNG with ffmpeg"),
    "webp heic jp2": ("WebP, HEIC or JPEG 2000 images", "convert them to PNG"),
    "zip tar gz tgz rar 7z": ("archives", "unpack them"),
}
MAX_EXAMPLES = 12  # example paths in a message


class OtherFiles(NamedTuple):
    """The files of DATA that belong to no case."""

    paths: list[str]
    documents: list[str]  # those that may be copied to OUT
    held_out_images: list[str]
    notices: list[Notice]


def attach_sidecars(cases: Sequence[CaseFiles], tree: FileTree) -> list[CaseFiles]:
    """Return `cases` with their own and their inherited sidecars, and any spacing that those specify."""
    files = set(tree.files)

    def attach_to_case(case: CaseFiles) -> CaseFiles:
        adjacent = {
            source + extension: template + extension
            for paths in zip(case.input_paths, case.templates, strict=True)
            for source, template in zip(*map(sidecars.list_stems, paths), strict=True)
            for extension in sidecars.EXTENSIONS
            if source and source + extension in files
        }
        pairs = tuple(dict.fromkeys((*case.sidecars, *adjacent.items())))
        if not pairs:
            return case
        case = replace(case, sidecars=pairs)
        spacing = sidecars.read_spacing(tree.root, case.images[0], sidecars.list_image_sidecars(case, 0))
        return replace(case, spacing=spacing)

    return list(map(attach_to_case, bids_files.attach_inherited_sidecars(cases, tree)))


def list_other_files(cases: Sequence[CaseFiles], tree: FileTree, layout: str) -> OtherFiles:
    # These layouts allow only the files of cases in the image and label directories.
    has_strict_directories = layout in (NNUNET, DECATHLON)
    scan_suffixes = bids_names.collect_scan_suffixes(tree.files) if layout == BIDS else set()

    def is_document(path: str) -> bool:
        is_credit, is_text = CREDIT_FILE_PATTERN.fullmatch(path), DOCUMENT_PATTERN.fullmatch(path)
        if layout == BIDS:  # An unused sidecar belongs to a scan that OUT lacks.
            is_orphan = path.endswith(sidecars.EXTENSIONS) and bids_names.get_suffix(path) in scan_suffixes
            return not is_orphan and bool(is_credit or is_text)
        if any(map(names.infer_role, path.split("/")[:-1])):
            return bool(is_credit) and not has_strict_directories
        return bool(is_credit or is_text)

    used_paths = {path for case in cases for path in (*case.files, *dict(case.sidecars))}
    augctl_files = (MANIFEST_FILE, SPLITS_FILE, DESCRIPTION_FILE)
    unused = [path for path in tree.files if path not in used_paths and path.lower() not in augctl_files]
    held_out_images = [
        path for path in unused if names.infer_split(path) != TRAIN and formats.split_extension(path)[1]
    ]
    notices = []
    if tree.output_directories:
        notices.append(Notice(f"skipped earlier output of augctl: {format_list(tree.output_directories, 3)}"))
    if tree.find_file(MANIFEST_FILE) and not is_own_manifest(tree.root / MANIFEST_FILE):
        message = f"{MANIFEST_FILE} is another tool's, and is not copied, as OUT's manifest has that name"
        notices.append(Notice(message))
    header_paths = filter(formats.get_voxel_path, used_paths)
    detached_files = {part for path in header_paths for part in formats.list_image_files(tree.root, path)}
    paths = [path for path in unused if path not in detached_files]
    return OtherFiles(paths, list(filter(is_document, unused)), held_out_images, notices)


def summarize_paths(paths: Iterable[str]) -> str:
    """Return a summary of `paths`: one example per directory and extension, with credit files first."""
    groups = defaultdict(list)
    for path in paths:
        directory, name = posixpath.split(re.sub(r"\d+", "0", path))
        is_numbered = name[0].isalpha() and "0" in name
        extension = name.partition(".")[2].rpartition(" ")[2][-7:] if is_numbered else name
        groups[not CREDIT_FILE_PATTERN.fullmatch(path), posixpath.basename(directory), extension].append(path)
    examples = [
        f"{similar[0]} and {len(similar) - 1} like it" if len(similar) > 1 else similar[0]
        for _, similar in sorted(groups.items())
    ]
    hint = "; inspect lists them all in its JSON" if len(examples) > MAX_EXAMPLES else ""
    return format_list(examples, MAX_EXAMPLES) + hint


def describe_unsupported_formats(tree: FileTree, paths: Iterable[str]) -> list[str]:
    """Return a message for each unsupported format among `paths`, with a way to convert it."""
    formats_by_extension = {
        extension: entry for key, entry in UNSUPPORTED_FORMATS.items() for extension in key.split()
    }
    paths_by_format: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in paths:
        entry = formats_by_extension.get(path.rpartition(".")[2].lower())
        if entry and not formats.split_extension(path)[1]:
            paths_by_format[entry].append(path)
    return [
        f"{tree.root}: found {name}, such as {files[0]}, which augctl does not read; {remedy}"
        for (name, remedy), files in sorted(paths_by_format.items(), key=lambda item: -len(item[1]))
    ]
