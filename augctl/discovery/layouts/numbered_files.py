"""Classify the numbered files of a case as channels, structures, raters, parts of a class, or instances."""

import re
from collections.abc import Collection, Iterable

from augctl.core.grouping import group_by_key
from augctl.discovery.layouts.file_groups import FileGroup
from augctl.discovery.layouts.matching import SplitPath, WordGroup
from augctl.io.formats import split_extension

CHANNEL_NUMBER = re.compile(r"\d{4}")  # nnU-Net's channel suffix


class MatchedGroup(FileGroup):
    """A file group of the generic layout, with the split path of each file."""

    def __init__(
        self, word_group: WordGroup, split_paths: list[SplitPath], has_instance_files: bool = False
    ) -> None:
        role, name = word_group.user_role or ("label" if word_group.is_label else "image", "")
        super().__init__(name.strip("\0"), role, is_user_specified=bool(word_group.user_role))
        self.has_instance_files = has_instance_files
        self.words = frozenset(word for _, word in word_group.words)
        is_named_by_directory = all(0 not in split_path.key_spans for split_path in split_paths)
        self.is_known_channel = is_named_by_directory or all(map(_has_channel_number, split_paths))
        self.split_paths = sorted(
            split_paths, key=lambda item: (len(item.dropped_tokens), len(item.file.path), item.file.path)
        )
        for split_path in self.split_paths:
            self.files.setdefault(split_path.key, []).append(split_path.file.path)


def _has_channel_number(split_path: SplitPath) -> bool:
    return any(
        not token.depth and CHANNEL_NUMBER.fullmatch(token.text) for token in split_path.dropped_tokens[-1:]
    )


def list_file_groups(word_group: WordGroup) -> list[MatchedGroup]:
    """Return one group, unless a case has several files that are neither parts nor instances of one label."""
    split_paths = word_group.split_paths
    cases = group_by_key(split_paths, lambda split_path: split_path.key).values()
    if len(cases) == len(split_paths):
        return [MatchedGroup(word_group, split_paths)]
    if any(len({split_path.dropped_texts for split_path in case}) < len(case) for case in cases):
        variants = group_by_key(
            split_paths, lambda item: (item.dropped_texts, split_extension(item.file.path)[1])
        )
        return [MatchedGroup(word_group, paths) for paths in variants.values()]
    file_ids = _compute_file_ids(cases)
    paths_by_file_id = group_by_key(split_paths, lambda split_path: file_ids[split_path.file.path])
    if word_group.is_label and _are_parts(cases):
        return [MatchedGroup(word_group, split_paths)]
    if word_group.is_label and _are_instances(cases, len(paths_by_file_id)):
        return [MatchedGroup(word_group, split_paths, has_instance_files=True)]
    return [MatchedGroup(word_group, paths_by_file_id[file_id]) for file_id in sorted(paths_by_file_id)]


def _compute_file_ids(cases: Iterable[list[SplitPath]]) -> dict[str, tuple[tuple[int, str], ...]]:
    """Return the (index, text) of each path's dropped tokens, without those that identify its case."""
    tokens_by_case = [
        {split_path.file.path: {*enumerate(split_path.dropped_texts)} for split_path in case}
        for case in cases
    ]
    common_tokens = set.intersection(*(tokens for case in tokens_by_case for tokens in case.values()))
    file_ids: dict[str, tuple[tuple[int, str], ...]] = {}
    for case in tokens_by_case:
        case_tokens = set.intersection(*case.values()) - common_tokens if len(case) > 1 else set()
        file_ids |= {path: tuple(sorted(tokens - case_tokens)) for path, tokens in case.items()}
    return file_ids


def _are_parts(cases: Iterable[list[SplitPath]]) -> bool:
    """Return whether one file of each case lacks the others' number, as in `_mask` and `_mask_1`."""
    token_counts = (sorted(len(split_path.dropped_tokens) for split_path in case) for case in cases)
    return all(counts[0] < counts[1] for counts in token_counts if len(counts) > 1)


def _are_instances(cases: Collection[list[SplitPath]], distinct_id_count: int) -> bool:
    """Return whether the files are instances: their ids rarely recur, or count up to a varying number."""
    file_counts = list(map(len, cases))

    def is_consecutive(case: list[SplitPath]) -> bool:
        numbers = {item.dropped_texts[-1].lstrip("0") or "0" for item in case if item.dropped_tokens}
        return any(numbers == {*map(str, range(first, first + len(case)))} for first in (0, 1))

    are_ids_rare = distinct_id_count > min(max(2, sum(file_counts) / 2 + 1), 2 * max(file_counts))
    return are_ids_rare or (len(set(file_counts)) > 1 and all(map(is_consecutive, cases)))
