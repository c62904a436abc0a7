"""The listing of DATA's files, without hidden and system files."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.remedies import Remedy
from augctl.core.sample_names import TAG_PLACEHOLDER
from augctl.core.strings import format_list
from augctl.io.decode_cache import read_and_cache_image
from augctl.io.formats import split_extension
from augctl.io.formats.base import StoredImage

MANIFEST_FILE = "manifest.jsonl"
SPLITS_FILE = "splits_final.json"
DATASET_FILE = "dataset.json"
CREDIT_FILE_PATTERN = re.compile(
    r"(.*/)?(readme|licen[cs]e|copying|attribution|citation|notice|changes)[^/]*", re.IGNORECASE
)
CLASS_LIST_PATTERN = re.compile(
    r"(.*/)?(_?classes\.csv|class_dict\.csv|class_names\.txt|labelmap\.txt)", re.IGNORECASE
)
MANIFEST_PREFIX = b'{"format":,"versions":{"augctl"'  # without whitespace and digits
WORK_DIRECTORY = ".augctl"
IGNORED_NAMES = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}
# Python decodes the bytes of a name that are not valid UTF-8 as surrogates.
INVALID_NAME_PATTERN = re.compile(f"[\ud800-\udfff{TAG_PLACEHOLDER}]")
LFS_POINTER_PREFIX = b"version https://git-lfs"
MAX_LFS_POINTER_SIZE = 1024  # in bytes, by its specification
REGIONS_DIRECTORY = "regions"  # the directory of OUT for the mix masks


@dataclass(frozen=True)
class FileTree:
    root: Path
    files: tuple[str, ...]  # sorted, relative, with forward slashes
    output_directories: tuple[str, ...] = ()  # the directories that were skipped because augctl wrote them
    caches: Caches = field(default_factory=Caches)

    def read_image(self, path: str) -> StoredImage:
        """Decode a file, and keep it in `caches` for the analysis of its case."""
        return read_and_cache_image(self.root / path, self.caches)

    @cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if split_extension(path)[1]]

    @cached_property
    def directory_names(self) -> set[str]:
        """The names of all directories in the paths of `images`."""
        return {name for path in self.images for name in path.split("/")[:-1]}

    @cached_property
    def _paths_by_casefold(self) -> dict[str, str]:
        return {path.casefold(): path for path in self.files}

    @cached_property
    def _images_by_real_path(self) -> dict[str, str]:
        return {os.path.realpath(self.root / path): path for path in reversed(self.images)}

    @cached_property
    def _images_by_suffix(self) -> dict[str, str | None]:
        """Image paths by each of their case-folded suffixes; None where a suffix is ambiguous."""
        paths_by_suffix: dict[str, str | None] = {}
        for path in self.images:
            for path_suffix in list_path_suffixes(path.casefold()):
                paths_by_suffix[path_suffix] = None if path_suffix in paths_by_suffix else path
        return paths_by_suffix

    def find_link_target(self, path: Path) -> str | None:
        """Return the image of DATA that is the same file as `path` once symbolic links are resolved."""
        return self._images_by_real_path.get(os.path.realpath(path))

    def find_by_path_suffix(self, path_suffix: str) -> str | None:
        """Return the only image whose path ends in the components `path_suffix`, or None."""
        return self._images_by_suffix.get(path_suffix.casefold())

    def find_file(self, path: str) -> str | None:
        """Return the on-disk spelling of `path`, which is matched case-insensitively, or None."""
        return self._paths_by_casefold.get(path.casefold())


def get_data_root(data: Path) -> Path:
    """Return the directory that DATA's paths are relative to. `data` is that directory or a table in it."""
    return data.parent if data.is_file() else data


def is_own_manifest(path: Path) -> bool:
    """Return whether `path` is an augctl manifest, even a truncated one. Other tools use the name too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = re.sub(rb"\s", b"", file.read(200).partition(b"\0")[0])
    return MANIFEST_PREFIX.startswith(re.sub(rb"\d+", b"", start)[: len(MANIFEST_PREFIX)])


def check_not_lfs_pointers(root: Path, paths: Iterable[str]) -> None:
    """Raise `DataError` if any of `paths` is a Git LFS pointer, and not the file that it stands for."""
    pointers = []
    for path in dict.fromkeys(paths):
        with suppress(OSError), open(os.path.join(root, path), "rb", buffering=0) as file:
            if file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX:
                pointers.append(path)
    if pointers:
        raise DataError(
            f"{root}: Git LFS pointers stand in place of {format_list(pointers, 3)}",
            remedies=[Remedy("to download the files, run git lfs pull in that repository")],
        )


def scan_tree(root: Path, out: Path | None, caches: Caches) -> FileTree:
    """List the files under `root`, following links, and skipping `out` and any other output of augctl."""
    has_manifest = is_own_manifest(root / MANIFEST_FILE)
    if (root / WORK_DIRECTORY).exists() and not has_manifest:
        raise DataError(
            f"{root}: augctl has not finished writing this dataset,"
            f" which has {WORK_DIRECTORY}/ but no {MANIFEST_FILE};"
            " run its command again first"
        )
    files: list[str] = []
    output_directories: list[str] = []
    skipped_paths = {os.path.realpath(out)} if out else set()
    if has_manifest:
        skipped_paths.add(os.path.realpath(root / REGIONS_DIRECTORY))

    def scan_directory(directory: str, prefix: str, ancestors: frozenset[str]) -> None:
        real_path = os.path.realpath(directory)
        if real_path in skipped_paths or real_path in ancestors:
            return
        with os.scandir(directory) as listing:
            entries = list(listing)
        entry_names = {entry.name for entry in entries}
        is_output = MANIFEST_FILE in entry_names and is_own_manifest(Path(directory, MANIFEST_FILE))
        if prefix and (is_output or WORK_DIRECTORY in entry_names):
            output_directories.append(prefix)
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in IGNORED_NAMES:
                continue
            if INVALID_NAME_PATTERN.search(entry.name):
                raise DataError(
                    f"{entry.path}: the name is not UTF-8 text, so a manifest cannot store it; rename it"
                )
            if entry.is_dir():
                scan_directory(entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})
            elif entry.is_file() or entry.is_symlink():  # A dangling link is reported when it is read.
                files.append(prefix + entry.name)

    scan_directory(str(root), "", frozenset())
    return FileTree(root, tuple(sorted(files)), tuple(sorted(output_directories)), caches)


def list_path_suffixes(path: str) -> list[str]:
    """Return the trailing parts of `path`, longest first: `a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def get_parent_directories(paths: Iterable[str]) -> set[str]:
    return {path.rpartition("/")[0] for path in paths}
