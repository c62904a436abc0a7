"""File groups, such as the FLAIR files of all cases, and the assembly of cases from them."""

import posixpath
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field

from augctl.analysis.class_roles import LESION_PATTERN
from augctl.core.problems import make_unpaired_problem
from augctl.core.strings import split_words
from augctl.discovery.analogy import make_renamer
from augctl.discovery.layouts import names
from augctl.discovery.layouts.names import find_common_prefix
from augctl.discovery.model import COLLISION_SUFFIXES, TRAIN, CaseFiles, Discovery, FileRole, Role
from augctl.discovery.tree import FileTree
from augctl.io.case_files import LabelFiles
from augctl.io.formats import split_extension

# These words describe who made a label or how, and not the structure that it shows.
NON_STRUCTURE_WORDS = re.compile(
    r"gold|standard|ground|consensus|staple|majority|final|class(es)?|object|binary|expert|rater|reader|observer"
    r"|annotator|task|data(set)?|json|nifti|tiff|jpeg|full|clean(ed)?|new|train.*|test.*|valid.*|semantic|target"
    r"|instances?|output|result|reference|true|corrected|processed|resized|original|annot|maps?"
)
ROLE_WORD = re.compile(
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{names.IMAGE_WORDS}|{names.LABEL_WORDS})(?![a-z])"
)
MAX_NAME_LENGTH = 24  # characters; if a group's name is longer, the names' common suffix is removed


@dataclass(eq=False)
class FileGroup:
    """The files that have the same function in each case: one channel, label or mask."""

    name: str
    role: Role
    files: dict[Hashable, list[str]] = field(default_factory=dict)  # by the key of their case
    is_user_specified: bool = False  # whether the role is user-specified
    evidence: str = ""
    pattern: str = ""
    has_instance_files: bool = False  # whether a case has one file per instance
    is_known_channel: bool = False  # whether the paths alone establish it as a channel
    words: frozenset[str] = frozenset()  # the words that distinguish its paths from other groups'

    @property
    def paths(self) -> list[str]:
        return [path for paths in self.files.values() for path in paths]

    @property
    def display_name(self) -> str:
        return self.pattern or self.paths[0]

    def set_role(self, role: Role, evidence: str) -> None:
        self.role, self.evidence = role, evidence


def select_groups[T: FileGroup](groups: Iterable[T], role: Role) -> list[T]:
    return [group for group in groups if group.role == role]


def make_group_names(name_parts: Sequence[Sequence[str]]) -> list[str]:
    """Return a distinct name for each group, from the parts of its paths that are not the case id."""
    common = set.intersection(*map(set, name_parts)) if len(name_parts) > 1 else set()
    # A directory name such as `3. Hard Exudates` is more descriptive than the file suffix `_EX`.
    first_parts = [next((text for text in parts if text not in common), "") for parts in name_parts]
    first_parts = [re.sub(r"^\d+\. *", "", text) for text in first_parts]
    if len({*first_parts}) == len(name_parts) > 1 and all(
        len(first) > 4 and len(parts[-1]) < 4 for parts, first in zip(name_parts, first_parts, strict=True)
    ):
        name_parts, common = [[first] for first in first_parts], set()
    full_names = [
        "_".join(dict.fromkeys(text for text in parts if text not in common)) or "".join(parts[-1:])
        for parts in name_parts
    ]
    if len(name_parts) > 1 and max(map(len, full_names)) > MAX_NAME_LENGTH:
        word_lists = [re.split("[-_. ]+", name) for name in full_names]
        suffix_length = len(find_common_prefix([words[::-1] for words in word_lists]))
        full_names = [
            "_".join(words[: len(words) - suffix_length]) or name
            for words, name in zip(word_lists, full_names, strict=True)
        ]
    short_names = [re.sub(r"[-_. ]{2,}", "_", ROLE_WORD.sub("", name)).strip("-_. ") for name in full_names]
    group_names = [
        name if re.search(r"[^\W\d_]{2}|^\D", name) and short_names.count(name) == 1 else full_name
        for name, full_name in zip(short_names, full_names, strict=True)
    ]
    return [
        name if group_names.count(name) == 1 else f"{name}_{index + 1}"
        for index, name in enumerate(group_names)
    ]


def _infer_class_name(name: str) -> str:
    """Return the label group's `name` if it describes a structure, and otherwise an empty string."""
    words = split_words(name)
    is_generic = any(NON_STRUCTURE_WORDS.fullmatch(word) or names.infer_role(word) for word in words)
    is_descriptive = not is_generic and all(len(word) > 3 and word.isalpha() for word in words)
    return name if 0 < len(words) < 4 and (is_descriptive or all(map(LESION_PATTERN.search, words))) else ""


def generalize_patterns(patterns: Iterable[str]) -> str:
    """Return one pattern that matches every path that any of `patterns` matches."""
    reversed_parts = [pattern.split("/")[::-1] for pattern in dict.fromkeys(patterns)]
    parts = []
    for variants in map(set, zip(*reversed_parts, strict=False)):
        if all("{case}" in text for text in variants):
            halves = zip(*(text.split("{case}", 1) for text in variants), strict=True)
            parts.append("{case}".join(_generalize_component(set(half)) for half in halves))
        else:
            parts.append("*" if any("{" in text for text in variants) else _generalize_component(variants))
    return ("**/" if len(set(map(len, reversed_parts))) > 1 else "") + "/".join(parts[::-1])


def _generalize_component(texts: set[str]) -> str:
    """Return a pattern for `texts`: their common prefix and suffix around `*`."""
    if len({text.lower() for text in texts}) == 1:
        return min(texts)
    token_lists = [re.findall(r"[A-Z]?[a-z]+|[^\W_]+|.", text) for text in texts]
    prefix = find_common_prefix(token_lists)
    suffix = find_common_prefix([tokens[len(prefix) :][::-1] for tokens in token_lists])[::-1]
    return re.sub(r"\*+", "*", f"{''.join(prefix)}*{''.join(suffix)}")


def assemble_cases(
    tree: FileTree,
    layout: str,
    groups: Sequence[FileGroup],
    case_ids: Mapping[Hashable, str],
    templates: Mapping[str, str],
) -> Discovery:
    """Build the cases from `groups`. `case_ids` is by key and may repeat; `templates` is by path."""
    image_groups, label_groups = select_groups(groups, "image"), select_groups(groups, "label")
    image_keys = {key for group in image_groups for key in group.files}
    paired_keys = image_keys & {key for group in label_groups for key in group.files}
    cases = [build_case(key, case_ids[key], groups, templates) for key in case_ids if key in image_keys]
    unpaired = [
        make_unpaired_problem(path, is_label=group.role == "label")
        for group in (*image_groups, *label_groups)
        for key, paths in group.files.items()
        for path in paths
        if key not in paired_keys and names.infer_split(path) == TRAIN
    ]
    complete_cases = tuple(case for case in cases if case.labels or case.split != TRAIN)
    return add_file_roles(Discovery(tree.root, layout, complete_cases, tuple(unpaired)), groups)


def add_file_roles(discovery: Discovery, groups: Sequence[FileGroup]) -> Discovery:
    label_groups = select_groups(groups, "label")
    roles = (
        FileRole(group.name, group.role, group.evidence, tuple(group.paths), group.pattern)
        for group in groups
    )
    return replace(
        discovery,
        roles=tuple(roles),
        has_instance_files=len(label_groups) == 1 and label_groups[0].has_instance_files,
        label_name=_infer_class_name(label_groups[0].name) if len(label_groups) == 1 else "",
    )


def build_case(
    key: Hashable, case_id: str, groups: Sequence[FileGroup], templates: Mapping[str, str]
) -> CaseFiles:
    case_groups = [group for group in groups if key in group.files]
    image_groups, mask_groups = select_groups(case_groups, "image"), select_groups(case_groups, "mask")
    image_paths = [path for group in image_groups for path in group.files[key]]
    label_path = next((group.files[key][0] for group in select_groups(case_groups, "label")), "")
    label_groups = select_groups(groups, "label") if label_path else []
    case_templates = [templates[path] for path in image_paths] + [
        templates[group.files[key][0]]
        if key in group.files
        else _infer_missing_template(group, image_groups[0], image_paths[0], label_path, templates)
        for group in (*label_groups, *mask_groups)
    ]
    channel_names = tuple(group.name for group in image_groups)
    return CaseFiles(
        case_id,
        tuple(image_paths),
        tuple(
            LabelFiles(group.name if len(label_groups) > 1 else "", tuple(group.files.get(key, ())))
            for group in label_groups
        ),
        _disambiguate_templates(case_templates, image_paths),
        split=names.infer_split(image_paths[0]),
        channel_names=channel_names if all(channel_names) else (),
        masks=tuple(LabelFiles(group.name, tuple(group.files[key])) for group in mask_groups),
    )


def _disambiguate_templates(templates: list[str], image_paths: Sequence[str]) -> tuple[str, ...]:
    """Rename files whose templates are equal, because their inputs differ only in the extension."""
    for index, template in enumerate(templates[: len(image_paths)]):
        if template in templates[len(image_paths) :]:
            is_image_converted = not image_paths[index].endswith(split_extension(template)[1])
            renamed_index = index if is_image_converted else templates.index(template, len(image_paths))
            suffix = COLLISION_SUFFIXES[0 if is_image_converted else 1]
            templates[renamed_index] = suffix.join(split_extension(template))
    return tuple(templates)


def _infer_missing_template(
    group: FileGroup, image_group: FileGroup, image_path: str, label_path: str, templates: Mapping[str, str]
) -> str:
    """Return the template for a structure that a case lacks, by analogy with a case that has it.

    A sample needs the file, because a donor or a reflection may introduce the structure.
    """
    key = next((key for key in group.files if key in image_group.files), None)
    model_label = group.paths[0] if key is None else group.files[key][0]
    model_image = image_group.paths[0] if key is None else image_group.files[key][0]
    template = make_renamer(model_image, image_path)(templates[model_label])
    return posixpath.normpath(split_extension(template)[0]) + split_extension(templates[label_path])[1]
