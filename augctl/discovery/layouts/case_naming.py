"""Case ids, sample path templates and group patterns, derived from matched files."""

from collections.abc import Hashable, Sequence

from augctl.core.sample_names import SUFFIX_PLACEHOLDER
from augctl.discovery.layouts import names
from augctl.discovery.layouts.file_groups import generalize_patterns, make_group_names, select_groups
from augctl.discovery.layouts.matching import SplitPath
from augctl.discovery.layouts.numbered_files import MatchedGroup
from augctl.discovery.layouts.tokens import SEPARATORS, Token, find_remaining_spans
from augctl.discovery.tree import get_parent_directories
from augctl.io.formats import get_output_path, split_extension


class CaseNaming:
    """The case ids (by key), path templates (by path) and layout name of matched file groups."""

    def __init__(self, used_groups: Sequence[MatchedGroup]) -> None:
        image_groups = select_groups(used_groups, "image")
        label_group = select_groups(used_groups, "label")[0]
        depths = {group: _find_case_depth(group.split_paths) for group in used_groups}
        self.is_named_by_directory = bool(depths[image_groups[0]])
        self.ids: dict[Hashable, str] = {}
        for group in image_groups:
            for split_path in group.split_paths:
                depth, _, end = _locate_id(split_path, depths[group])
                self.ids.setdefault(split_path.key, split_path.file.parts[depth][:end])
        # If each case has its own directory, as in BraTS, each sample gets one too.
        has_case_directories = any(depths.values()) or (
            len(image_groups) > 1 and not image_groups[0].is_known_channel
        )
        self.templates = {}
        for group in used_groups:
            for split_path in group.split_paths:
                case_id = self.ids.get(split_path.key, "") if has_case_directories else ""
                template = _make_template(split_path, depths[group], case_id, group.has_instance_files)
                self.templates[split_path.file.path] = template
        key = next((key for key in label_group.files if key in image_groups[0].files), None)
        paths = [] if key is None else [image_groups[0].files[key][0], label_group.files[key][0]]
        if self.is_named_by_directory:
            self.layout = "a folder per case"
        else:
            self.layout = "two folders" if len(get_parent_directories(paths)) > 1 else "one folder"


def infer_group_names(groups: Sequence[MatchedGroup]) -> dict[MatchedGroup, str]:
    name_parts = [_extract_name_parts(group.split_paths) for group in groups]
    return dict(zip(groups, make_group_names(name_parts), strict=True))


def _extract_name_parts(split_paths: Sequence[SplitPath]) -> list[str]:
    """Return the text of each path component that is common to a group and is not part of the key."""
    first = split_paths[0]

    def is_removed(token: Token) -> bool:
        is_in_key = any(start <= token.start < end for start, end in first.key_spans.get(token.depth, ()))
        varies = token in first.dropped_tokens and any(
            token.text not in other.dropped_texts for other in split_paths[1:50]
        )
        return token.type == "stop_word" or is_in_key or varies

    texts = []
    for depth, part in reversed(list(enumerate(first.file.parts))):
        removed = [token for token in first.file.tokens if token.depth == depth and is_removed(token)]
        spans = find_remaining_spans(part, removed)
        texts.append("_".join(part[start:end].strip(SEPARATORS + "()[]") for start, end in spans))
    return list(filter(None, texts))


def make_group_pattern(split_paths: Sequence[SplitPath]) -> str:
    """Return a pattern with `{case}` that matches the files of one group."""
    depth = _find_case_depth(split_paths)
    has_repeated_keys = len({split_path.key for split_path in split_paths}) < len(split_paths)
    patterns = set()
    for split_path in split_paths:
        id_depth, start, end = _locate_id(split_path, depth)
        id_part = split_path.file.parts[id_depth]
        parts = [
            names.make_case_pattern(part, id_part[start:end]) if depth else part
            for part in split_path.file.parts
        ]
        parts[id_depth] = id_part[:start] + "{case}" + id_part[end:]
        patterns.add("/".join(parts[::-1]) + split_extension(split_path.file.path)[1])
        if has_repeated_keys and len(patterns) > 1000:
            break
    return generalize_patterns(sorted(patterns))


def _find_case_depth(split_paths: Sequence[SplitPath]) -> int:
    """Return the depth of the path component that names the case.

    That is the file name if it contains part of the key, and otherwise the innermost directory that varies.
    """
    depths = sorted({depth for split_path in split_paths for depth in split_path.key_spans})
    if not depths or depths[0] == 0:
        return 0
    for depth in depths:
        if len({split_path.file.parts[depth : depth + 1] for split_path in split_paths}) > 1:
            return depth
    return depths[0]


def _locate_id(split_path: SplitPath, group_depth: int) -> tuple[int, int, int]:
    """Return the depth of the path component with the case id, and the (start, end) of the key in it."""
    depth = group_depth if group_depth in split_path.key_spans else min(split_path.key_spans, default=0)
    spans = split_path.key_spans.get(depth, [(0, len(split_path.file.parts[depth]))])
    return depth, spans[0][0], spans[-1][1]


def _make_template(split_path: SplitPath, group_depth: int, case_id: str, has_instance_files: bool) -> str:
    """Return the sample path, with the tag after the key and after other occurrences of `case_id`."""
    parts = list(split_path.file.parts)
    depth, _, end = _locate_id(split_path, group_depth)
    if has_instance_files:  # OUT has one file for all instances, so their numbers are removed.
        name_tokens = [token for token in split_path.dropped_tokens if not token.depth]
        removed = [token for token in name_tokens if depth or token.start >= end]
        spans = find_remaining_spans(parts[0], removed)
        parts[0] = "_".join(parts[0][start:stop] for start, stop in spans) or case_id
    for part_depth, part in enumerate(parts):
        if part_depth == depth:
            parts[part_depth] = part[:end] + SUFFIX_PLACEHOLDER + part[end:]
        elif case_id and (part == case_id or not part_depth):
            parts[part_depth] = names.compile_word_pattern(case_id).sub(
                rf"\g<0>{SUFFIX_PLACEHOLDER}", part, count=1
            )
    return "/".join(parts[::-1]) + split_extension(get_output_path(split_path.file.path))[1]
