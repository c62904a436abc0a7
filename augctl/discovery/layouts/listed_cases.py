"""Cases whose files a table or a dataset.json lists by path."""

import os
from collections.abc import Sequence
from pathlib import Path

from augctl.core.errors import DataError
from augctl.core.sample_names import SUFFIX_PLACEHOLDER
from augctl.core.strings import CONTROL_CHARACTER
from augctl.discovery.layouts import names
from augctl.discovery.tree import FileTree
from augctl.io.formats import get_output_path, split_extension


def resolve_listed_path(tree: FileTree, text: object, listing_path: str) -> str:
    """Return the path `text` from the file `listing_path`, relative to DATA and spelled as on disk."""
    if not isinstance(text, str) or not split_extension(text.strip())[1] or CONTROL_CHARACTER.search(text):
        raise DataError(f"{listing_path}: expected the path of an image, found {text!r}; correct it")
    full_path = tree.root / text.strip().replace("\\", "/")
    path = _get_relative_path(full_path, tree.root)
    if path and not path.startswith("../"):
        return path if full_path.exists() else tree.find_file(path) or tree.find_by_path_suffix(path) or path
    # DATA or the listed path may contain a symbolic link, so compare the resolved paths.
    real_path = _get_relative_path(full_path.parent.resolve() / full_path.name, tree.root.resolve())
    linked_path = (real_path and tree.find_file(real_path)) or tree.find_link_target(full_path)
    if relative_path := linked_path or real_path or path:
        return relative_path
    raise DataError(
        f"{listing_path}: {full_path} is on another drive than {tree.root}, and a manifest records only"
        " relative paths; link its directory into DATA (mklink /D), or copy it to DATA's drive and list"
        " that path"
    )


def _get_relative_path(path: Path, start: Path) -> str | None:
    """Return `path` relative to `start`, or None if they are on different Windows drives."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return None


def make_listed_templates(
    case_id: str, files: Sequence[str], channel_count: int, listing_path: str
) -> tuple[str, ...]:
    """Return a template for each of `files`, of which the first `channel_count` are images.

    If any file is outside DATA, all get nnU-Net's paths, so that no template points outside OUT.
    """
    if not case_id.strip(". ") or CONTROL_CHARACTER.search(case_id) or {"/", "\\"} & {*case_id}:
        raise DataError(
            f"{listing_path}: the case id {case_id!r} cannot be part of a file's name; change the id"
        )
    if not any(path.startswith("../") for path in files):
        return tuple(names.make_template(path, case_id) for path in files)
    stems = [f"imagesTr/{case_id}{SUFFIX_PLACEHOLDER}_{index:04}" for index in range(channel_count)]
    label_count = len(files) - channel_count
    stems += [f"labelsTr{index or ''}/{case_id}{SUFFIX_PLACEHOLDER}" for index in range(label_count)]
    extensions = (split_extension(get_output_path(path))[1] for path in files)
    return tuple(stem + extension for stem, extension in zip(stems, extensions, strict=True))
