"""The BraTS layout: one directory per case, with a file for each sequence and one for the label."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable
from copy import replace

from augctl.core.sample_names import SUFFIX_PLACEHOLDER
from augctl.discovery.layouts import names
from augctl.discovery.layouts.file_groups import FileGroup, assemble_cases, generalize_patterns
from augctl.discovery.layouts.patterns import RoleOverrides
from augctl.discovery.model import Discovery
from augctl.discovery.tree import FileTree
from augctl.io.formats import split_extension

SEQUENCES = ("t1", "t1n", "t1ce", "t1c", "t1gd", "t2", "t2w", "flair", "t2f")  # in channel order
IMAGE_PATTERN = re.compile(f"(.+)([-_])({'|'.join(SEQUENCES)})", re.IGNORECASE)


def discover_brats(tree: FileTree, overrides: RoleOverrides) -> Discovery | None:
    """Return the cases, or None unless every file is a known sequence or the only label of a case."""
    sequence_groups = {
        name: FileGroup(name, "image", evidence="its name is a BraTS sequence") for name in SEQUENCES
    }
    label_group = FileGroup("seg", "label", evidence="its name identifies it as the label")
    ids_by_directory: dict[str, set[str]] = defaultdict(set)
    case_ids: dict[Hashable, str] = {}
    templates, other_paths = {}, []
    for path in tree.images:
        if match := IMAGE_PATTERN.fullmatch(names.get_stem(path)):
            key = posixpath.dirname(path), match[1]
            sequence_groups[match[3].lower()].files.setdefault(key, []).append(path)
            ids_by_directory[key[0]].add(match[1])
            case_ids[key], templates[path] = match[1], _make_template(path, match[1])
        else:
            other_paths.append(path)
    for path in other_paths if case_ids else ():
        directory = posixpath.dirname(path)
        if match := names.LABEL_SUFFIX.fullmatch(names.get_stem(path)):
            # One public copy has a label that is named after another case, so the directory decides.
            directory_ids = ids_by_directory.get(directory, ())
            name = min(directory_ids) if directory and len(directory_ids) == 1 else match[1]
            label_group.files.setdefault((directory, name), []).append(path)
            standard_path = posixpath.join(directory, f"{name}_seg{split_extension(path)[1]}")
            is_standard = names.get_stem(path).startswith(name)
            templates[path] = _make_template(path if is_standard else standard_path, name)
        elif directory in ids_by_directory:
            return None
    groups = [*(group for group in sequence_groups.values() if group.files), label_group]
    has_duplicates = any(len(paths) > 1 for group in groups for paths in group.files.values())
    if overrides.matches or has_duplicates or not case_ids.keys() & label_group.files.keys():
        return None
    for group in groups:
        group.pattern = generalize_patterns(
            names.make_case_pattern(paths[0], case_ids[key])
            for key, paths in group.files.items()
            if key in case_ids
        )
    discovery = assemble_cases(tree, "BraTS", groups, case_ids, templates)
    return replace(discovery, cases=names.finalize_cases(discovery.cases))


def _make_template(path: str, case_id: str) -> str:
    directory = posixpath.dirname(path)
    tag = SUFFIX_PLACEHOLDER if posixpath.basename(directory) == case_id else ""
    return directory + tag + names.make_template(path, case_id)[len(directory) :]
