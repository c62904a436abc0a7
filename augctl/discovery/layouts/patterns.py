"""User-specified path patterns of images, labels and masks."""

import posixpath
import re
from collections.abc import Hashable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path

from augctl.core.errors import DataError, UsageError
from augctl.core.grouping import group_by_key
from augctl.core.problems import Problem, ProblemType
from augctl.core.sample_names import SUFFIX_PLACEHOLDER
from augctl.core.strings import format_list, normalize_name
from augctl.discovery.description import Description, NamedPatterns
from augctl.discovery.layouts import names, roles
from augctl.discovery.layouts.file_groups import FileGroup, assemble_cases, make_group_names, select_groups
from augctl.discovery.model import BY_PATTERN, TRAIN, Discovery, Role
from augctl.discovery.tree import FileTree
from augctl.io.formats import get_output_path, split_extension

SPECIAL_PART_PATTERN = re.compile(r"(\{case\}|\{patient\}|\{class\}|\*\*/|\*|\?)")
WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class RoleOverrides:
    """The file roles that the user's patterns or an earlier run's manifest specify."""

    roles: Mapping[str, tuple[Role, str]] = field(default_factory=dict)  # (role, group name) by path
    matches: Mapping[str, re.Match[str]] = field(default_factory=dict)
    are_images_specified: bool = False
    are_masks_specified: bool = False


def _normalize_pattern(pattern: str, root: Path) -> str:
    """Return `pattern` normalized and relative to `root`."""
    if "{case}" not in pattern:
        raise UsageError(f"the pattern '{pattern}' has no {{case}}; put that in place of the case id")
    pattern = posixpath.normpath(pattern.replace("\\", "/"))
    for prefix in (root.absolute(), root):  # Shell completion puts DATA in front of a path.
        pattern = pattern.removeprefix(prefix.as_posix() + "/")
    return pattern


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` to a regular expression. A repeated placeholder must match the same text."""
    expression = ""
    for index, part in enumerate(SPECIAL_PART_PATTERN.split(pattern)):
        if part in ("{case}", "{patient}", "{class}"):
            name = part[1:-1]
            is_repeated = f"<{name}>" in expression
            expression += f"(?P<{name}{index}>(?P={name}))" if is_repeated else f"(?P<{name}>[^/]+)"
        else:
            expression += WILDCARDS.get(part) or re.escape(part)
    return re.compile(expression, re.IGNORECASE)


def _make_pattern_names(patterns: NamedPatterns, role: Role) -> list[str]:
    """Return the user-specified name of each pattern, or else a name made from its literal text."""
    name_parts = []
    for _, pattern in patterns:
        parts = split_extension(pattern)[0].split("/")
        literals = (SPECIAL_PART_PATTERN.sub("", part).strip("-_. ()[]") for part in parts)
        name_parts.append(list(filter(None, literals)))
    derived = make_group_names(name_parts)
    # A single image needs no name, and a channel number such as `_0000` is not one.
    if role == "image":
        derived = [name if len(derived) > 1 and not name[-4:].isdigit() else "" for name in derived]
    default_name = "mask" if role == "mask" else ""
    return [name or fallback or default_name for (name, _), fallback in zip(patterns, derived, strict=True)]


def match_role_patterns(tree: FileTree, description: Description) -> RoleOverrides:
    """Match the patterns of `description`.

    A file goes to the first pattern that it matches. Those with {class}, which match nearly anything, are
    last. Before them are images, and before those, longer file names precede shorter, and masks labels.
    """
    roles_by_path: dict[str, tuple[Role, str]] = {}
    matches: dict[str, re.Match[str]] = {}
    patterns_by_role: dict[Role, NamedPatterns] = {
        "mask": description.masks or (),
        "label": description.labels,
        "image": description.images,
    }
    entries = []
    for role, patterns in patterns_by_role.items():
        patterns = tuple((name, _normalize_pattern(pattern, tree.root)) for name, pattern in patterns)
        for index, name in enumerate(_make_pattern_names(patterns, role)):
            # Unnamed channels are distinguished by `index` NUL characters, which are stripped later.
            entries.append((role, name or "\0" * index, patterns[index][1]))

    def rank_entry(entry: tuple[Role, str, str]) -> tuple[bool, bool, int]:
        role, _, pattern = entry
        file_name = split_extension(pattern)[0].rpartition("/")[2]
        return "{class}" in pattern, role == "image", -len(SPECIAL_PART_PATTERN.sub("", file_name))

    ranked_matches = {}
    assigned_paths: set[str] = set()
    for entry in sorted(entries, key=rank_entry):
        unassigned = (path for path in tree.images if path not in assigned_paths)
        ranked_matches[entry] = list(filter(None, map(_compile_pattern(entry[2]).fullmatch, unassigned)))
        if not ranked_matches[entry]:
            raise DataError(
                f"{tree.root}: no file matches '{entry[2]}'; a pattern is relative to this directory,"
                f" which contains {format_list(tree.images, 3) or 'no images'}"
            )
        assigned_paths.update(match.string for match in ranked_matches[entry])
    for entry in entries:  # Channels and structures keep the order of their patterns.
        role, name, _ = entry
        for match in ranked_matches[entry]:
            roles_by_path[match.string] = role, match.groupdict().get("class") or name
            matches[match.string] = match
    return RoleOverrides(roles_by_path, matches, bool(description.images), description.masks is not None)


def _make_template(match: re.Match[str], has_instance_files: bool) -> str:
    """Return the sample path for a matched file, with the tag after each `{case}`."""
    path = get_output_path(match.string)
    ends = sorted(match.end(group_name) for group_name in match.groupdict() if group_name.startswith("case"))
    if has_instance_files:  # OUT has one file for all instances, named after the case.
        directory = path[: path.rfind("/") + 1]
        stem, extension = split_extension(path)
        if ends[-1] > len(directory):
            stem = path[: ends[-1]] + re.sub(r"[-_. ]*\d+$", "", stem[ends[-1] :])
        else:
            stem = directory + match["case"]
            ends.append(len(stem))
        path = stem + extension
    for end in reversed(ends):
        path = path[:end] + SUFFIX_PLACEHOLDER + path[end:]
    return path


def _make_case_key(match: re.Match[str], include_patient: bool, include_directories: bool) -> Hashable:
    patient = match["patient"] if include_patient else ""
    directories = names.list_grouping_directories(match.string) if include_directories else ()
    # A directory such as labels/{case}/ has no split of its own, whatever the case is named.
    split = names.infer_split(match.string[: match.start("case")] + match.string[match.end("case") :])
    return split, patient, normalize_name(match["case"]), directories


def _are_parts(paths: Sequence[str]) -> bool:
    """Return whether all stems extend the shortest one, as `_mask_1` extends `_mask`."""
    first, *others = sorted((split_extension(path)[0] for path in paths), key=len)
    return all(stem.startswith(first) and not stem[len(first) - 1 :][:2].isdigit() for stem in others)


def discover_by_patterns(tree: FileTree, overrides: RoleOverrides, instances: bool | None) -> Discovery:
    """Return the cases, if patterns specify both the images and the labels."""
    matches_by_group = group_by_key(overrides.matches.values(), lambda match: overrides.roles[match.string])
    include_patient = all("patient" in match.groupdict() for match in overrides.matches.values())
    # If a wildcard matches directories that reuse case ids, the directories become part of the key.
    include_directories = all(
        len({_make_case_key(match, include_patient, False) for match in matches}) < len(matches)
        for (role, _), matches in matches_by_group.items()
        if role == "image"
    )
    groups = []
    case_ids: dict[Hashable, str] = {}
    templates: dict[str, str] = {}
    for (role, name), matches in sorted(
        matches_by_group.items(),
        key=lambda item: (item[0][0], item[0][1] * ("class" in item[1][0].groupdict())),
    ):
        group = FileGroup(name.strip("\0"), role, is_user_specified=True)
        for match in sorted(matches, key=lambda match: (len(match.string), match.string)):
            key = _make_case_key(match, include_patient, include_directories)
            group.files.setdefault(key, []).append(match.string)
            if role == "image":
                case_ids.setdefault(key, match["case"])
        multiple_files = [paths for paths in group.files.values() if len(paths) > 1]
        if multiple_files and role == "image":
            raise DataError(
                f"{format_list(multiple_files[0])} all match as the same image of one case;"
                " make the patterns narrower"
            )
        are_numbered = bool(multiple_files) and not all(map(_are_parts, multiple_files))
        if role == "label" and multiple_files:
            group.has_instance_files = are_numbered if instances is None else instances
        templates |= {match.string: _make_template(match, are_numbered) for match in matches}
        groups.append(group)
    image_groups, incomplete_cases = select_groups(groups, "image"), []
    for key in list(case_ids):
        files = [group.files[key][0] for group in image_groups if key in group.files]
        if len(files) < len(image_groups) and names.infer_split(files[0]) == TRAIN:
            cause = f"its case has {len(files)} of the {len(image_groups)} channels"
            incomplete_cases.append(Problem((files[0],), cause, ProblemType.INCOMPLETE_CASE))
            for group in groups:
                group.files.pop(key, None)
    roles.assign_roles(tree, [group for group in groups if group.files], overrides.are_masks_specified)
    discovery = assemble_cases(tree, "patterns", groups, case_ids, templates)
    discovery = assign_pattern_patients(discovery, overrides, prefix_ids=True)
    unpaired = (*discovery.unpaired, *incomplete_cases)
    return replace(discovery, cases=names.finalize_cases(discovery.cases), unpaired=unpaired)


def assign_pattern_patients(
    discovery: Discovery, overrides: RoleOverrides, prefix_ids: bool = False
) -> Discovery:
    """Set each case's patient from a pattern's `{patient}`. With `prefix_ids`, add it to the case id too."""
    cases = []
    for case in discovery.cases:
        matches = (overrides.matches[path] for path in case.files if path in overrides.matches)
        if patient := next((match["patient"] for match in matches if "patient" in match.groupdict()), None):
            if prefix_ids and not names.compile_word_pattern(patient).search(case.id):
                case = replace(case, id=f"{patient}_{case.id}")
            case = replace(case, patient=patient, evidence=BY_PATTERN)
        cases.append(case)
    return replace(discovery, cases=tuple(cases))
