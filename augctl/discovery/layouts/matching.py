"""Match files into cases, given which are images and which are labels.

A word that only images or only labels use, such as `images`, `flair` or `mask`, identifies a file's group.
The rest of its path is its key. Numbers may identify a group too, as in `t1`, `_0000` or `mask_2`, so keys
are also computed without the tokens at some positions. The choice that pairs the most cases is used,
and of several such the one whose labels align best with their images.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, combinations, product
from typing import NamedTuple

from augctl.analysis.modality import MODALITY_BY_WORD
from augctl.core.strings import normalize_name
from augctl.discovery.layouts import names
from augctl.discovery.layouts.tokens import ParsedPath, Token, find_remaining_spans, parse_path
from augctl.discovery.model import TRAIN, Role

# These thresholds are judgements, not measurements.
# The fraction of files that counts as all: a word in that many belongs to a group, and not to case ids.
NEARLY_ALL_FRACTION = 0.9
# The search for positions to drop stops once this fraction of the smaller group's files is paired.
SUFFICIENT_PAIRED_FRACTION = 0.6
# Loose keys may also pair unrelated files, so they must pair this many times more cases or files.
MIN_LOOSE_KEY_GAIN = 1.2
# A label group lacks a word if at least this many of its files do, as a fraction of the split's images.
MIN_LABEL_GROUP_FRACTION = 0.8
MAX_POSITIONS = 12  # per group, to bound the search

# A position selects tokens in every path of a group. It is one of:
#   ("after", depth, word, index)  the number with that index after `word`
#   ("before", depth, word)        the number directly before `word`, as in `1st`
#   ("last",)                      the number that ends the file name
#   ("constant",)                  the numbers that are equal in all files
#   ("whole", depth)               all tokens of a path component
type TokenPosition = tuple[Hashable, ...]
type DroppedPositions = frozenset[TokenPosition]
type CaseKey = tuple[Hashable, ...]
type PairingScorer = Callable[[Sequence[tuple[str, str]]], float]  # takes (image, label) paths
type UserRoles = Mapping[str, tuple[Role, str]]  # the user-specified role and name, by path


class SplitPath(NamedTuple):
    """A path, split into the key of its case and the remaining tokens."""

    file: ParsedPath
    key: CaseKey
    key_spans: dict[int, list[tuple[int, int]]]  # by depth, the (start, end) offsets of the key
    dropped_tokens: tuple[Token, ...]  # the tokens that are neither in the key nor words of the group

    @property
    def dropped_texts(self) -> tuple[str, ...]:
        """The texts that distinguish the file within its case and group."""
        return tuple(token.text for token in self.dropped_tokens)


@dataclass(eq=False)
class WordGroup:
    """The images, or the labels, that have the same distinguishing words."""

    is_label: bool
    words: frozenset[tuple[bool, str]]  # (is in a directory name, word) pairs
    user_role: tuple[Role, str] | None
    files: list[ParsedPath] = field(default_factory=list)
    split_paths: list[SplitPath] = field(default_factory=list)  # set by `match_files`
    _split_cache: dict[tuple[DroppedPositions, bool], list[SplitPath]] = field(default_factory=dict)

    def is_group_token(self, token: Token) -> bool:
        """Return whether `token` is a stop word or one of `words`, and so never part of a key."""
        return token.type == "stop_word" or (
            token.type == "word" and (token.depth > 0, token.text) in self.words
        )

    @cached_property
    def _token_positions(self) -> list[list[set[TokenPosition]]]:
        """The positions that select each token, indexed by file and then by token."""
        common_words = _find_common_words(_count_files_by_word(self.files), len(self.files))
        positions_by_file, values_by_position = [], defaultdict(set)
        for file in self.files:
            positions: list[set[TokenPosition]] = []
            depth, word, number_index = -1, "", 0
            for token in file.tokens:
                if token.depth != depth or token.type in ("word", "stop_word"):
                    depth, word, number_index = token.depth, token.text if token.type == "word" else "", 0
                positions.append(set() if self.is_group_token(token) else {("whole", depth)})
                if token.type == "number":
                    if not word or word in common_words:
                        positions[-1].add(position := ("after", depth, word, number_index))
                        values_by_position[position].add(token.text)
                    for following in file.tokens[len(positions) :][:1]:
                        if following.start == token.end and self.is_group_token(following):
                            positions[-1].add(("before", depth, following.text))
                    if token is file.tokens[-1] and not depth:
                        positions[-1].add(("last",))
                    number_index += 1
            positions_by_file.append(positions)
        constant_positions = {position for position, values in values_by_position.items() if len(values) == 1}
        if len(constant_positions) > 1:
            for token_positions in chain(*positions_by_file):
                if token_positions & constant_positions:
                    token_positions.add(("constant",))
        return positions_by_file

    def iter_drop_candidates(self, size: int) -> Iterator[DroppedPositions]:
        """Yield each set of `size` positions that may be dropped, the most specific positions first."""
        if not size:
            yield frozenset()
            return
        counts = Counter(position for positions in chain(*self._token_positions) for position in positions)
        type_order = ["last", "after", "before", "constant", "whole"]
        # The limit excludes positions after a word first, and then those that select the fewest tokens.
        ranked = sorted(
            counts, key=lambda position: (position[0] == "after", -counts[position], str(position))
        )
        positions = ranked[:MAX_POSITIONS]
        positions.sort(key=lambda position: (type_order.index(str(position[0])), str(position)))
        yield from map(frozenset, combinations(positions, size))

    def compute_split_paths(self, dropped: DroppedPositions, is_loose: bool) -> list[SplitPath]:
        """Split each file's path, without the tokens at the `dropped` positions.

        A loose key has only the words and the values of the numbers, so that `p1/007` matches `p1_7`.
        """
        if (dropped, is_loose) not in self._split_cache:
            indices = range(len(self.files))
            self._split_cache[dropped, is_loose] = [
                self._split_path(index, dropped, is_loose) for index in indices
            ]
        return self._split_cache[dropped, is_loose]

    def compute_keys(self, dropped: DroppedPositions, is_loose: bool) -> list[CaseKey]:
        return [split_path.key for split_path in self.compute_split_paths(dropped, is_loose)]

    def _split_path(self, file_index: int, dropped: DroppedPositions, is_loose: bool) -> SplitPath:
        file = self.files[file_index]
        token_positions = zip(file.tokens, self._token_positions[file_index], strict=True) if dropped else ()
        dropped_tokens = [token for token, positions in token_positions if positions & dropped]
        removed_by_depth: dict[int, list[Token]] = defaultdict(list)
        key_tokens: list[Token] = []
        for token in file.tokens:
            if self.is_group_token(token) or token in dropped_tokens:
                removed_by_depth[token.depth].append(token)
            else:
                key_tokens.append(token)
        key_spans = {}
        for depth in reversed(range(len(file.parts))):
            if spans := find_remaining_spans(file.parts[depth], removed_by_depth[depth]):
                key_spans[depth] = spans
        key: list[Hashable]
        if is_loose:
            key = [frozenset(token.text for token in key_tokens if token.type == "word")]
            key += [token.text.lstrip("0") for token in key_tokens if token.type != "word"]
        else:
            key = [
                normalize_name("_".join(file.parts[depth][start:end] for start, end in part_spans))
                for depth, part_spans in key_spans.items()
            ]
        return SplitPath(file, (names.infer_split(file.path), *key), key_spans, tuple(dropped_tokens))


def match_files(
    image_paths: Sequence[str],
    label_paths: Sequence[str],
    user_roles: UserRoles,
    score_pairing: PairingScorer,
) -> list[WordGroup] | None:
    """Group the files, and split their paths so that the files of a case have equal keys.

    Return None if no image pairs with a label.
    """
    images, labels = list(map(parse_path, image_paths)), list(map(parse_path, label_paths))
    groups = _group_by_words(
        _ignore_role_suffix(images, labels), _ignore_role_suffix(labels, images), user_roles
    )
    image_sizes = [len(group.files) for group in groups if not group.is_label]
    label_sizes = [len(group.files) for group in groups if group.is_label]
    max_case_count = min(max(image_sizes), max(label_sizes))
    best: dict[WordGroup, list[SplitPath]] = {}
    best_case_count = best_file_count = 0
    for is_loose in (False, True):
        split_paths = _split_all_groups(groups, is_loose, score_pairing)
        paired_keys = find_paired_keys(split_paths)
        case_count = len(paired_keys)
        file_count = sum(split_path.key in paired_keys for split_path in chain(*split_paths.values()))
        if case_count > MIN_LOOSE_KEY_GAIN * best_case_count or (
            case_count >= best_case_count and file_count > MIN_LOOSE_KEY_GAIN * best_file_count
        ):
            best, best_case_count, best_file_count = split_paths, case_count, file_count
        pairs_all_cases = case_count >= NEARLY_ALL_FRACTION * max_case_count
        if pairs_all_cases and file_count >= NEARLY_ALL_FRACTION * sum(label_sizes) * 2:
            break
    if not best:
        return None
    for group in groups:
        group.split_paths = best[group]
    return groups


def _count_files_by_word(files: Sequence[ParsedPath]) -> Counter[str]:
    return Counter(word for file in files for word in file.words)


def _find_common_words(word_counts: Counter[str], file_count: int) -> set[str]:
    return {word for word, count in word_counts.items() if count >= NEARLY_ALL_FRACTION * file_count}


def find_paired_keys(split_paths: Mapping[WordGroup, Sequence[SplitPath]]) -> set[CaseKey]:
    """Return the keys that both an image and a label have."""
    keys_by_role: dict[bool, set[CaseKey]] = {False: set(), True: set()}
    for group, group_paths in split_paths.items():
        keys_by_role[group.is_label].update(split_path.key for split_path in group_paths)
    return keys_by_role[False] & keys_by_role[True]


def _ignore_role_suffix(files: list[ParsedPath], other_files: list[ParsedPath]) -> list[ParsedPath]:
    """Make a suffix of all `files`, such as `_mask`, a stop word if some case ids contain it too."""
    last_words = {file.tokens[-1].text if file.tokens and not file.tokens[-1].depth else "" for file in files}
    if len(last_words) > 1 or not names.infer_role(word := last_words.pop()):
        return files
    # In `a_image` and `a_image_mask`, the word `image` is part of the case id.
    other_tokens = [[token.text for token in file.tokens] for file in other_files]
    if all(word not in texts for texts in other_tokens) or all(word in texts[-2:] for texts in other_tokens):
        return files
    return [
        file._replace(tokens=(*file.tokens[:-1], file.tokens[-1]._replace(type="stop_word")))
        for file in files
    ]


def _group_by_words(
    images: list[ParsedPath], labels: list[ParsedPath], user_roles: UserRoles
) -> list[WordGroup]:
    """Group the images and the labels by their distinguishing words and user-specified roles."""
    files_by_role = images, labels
    word_counts = list(map(_count_files_by_word, files_by_role))
    common_image_words = _find_common_words(word_counts[0], len(images))
    common_label_words = _find_common_words(word_counts[1], len(labels))
    directory_words = {token.text for file in (*images, *labels) for token in file.tokens if token.depth}
    # A word such as `ct` in `ct_mask` distinguishes no cases, although both roles use it.
    shared_group_words = {
        word
        for word in common_image_words ^ common_label_words
        if (names.infer_role(word) and word in directory_words)
        or (word in MODALITY_BY_WORD and word in common_label_words)
    }
    shared_group_words |= _find_partial_label_words(images, labels)
    groups: dict[Hashable, WordGroup] = {}
    for is_label, files in enumerate(files_by_role):
        group_words = word_counts[is_label].keys() - word_counts[not is_label].keys()
        unique_words = {
            word for word in group_words if word_counts[is_label][word] == 1 and not names.infer_role(word)
        }
        # So many unique words are names of cases or instances, and not of groups.
        if len(unique_words) > max(8, 3 * (len(group_words) - len(unique_words))):
            group_words -= unique_words
        # A held-out image may have no label, so its own name must not make it a group.
        if not is_label:
            training_files = (file for file in files if names.infer_split(file.path) == TRAIN)
            training_words = {token.text for file in training_files for token in file.tokens}
            group_words &= training_words | names.SPLIT_WORDS.keys()
        group_words |= shared_group_words
        for file in files:
            words = frozenset(
                (token.depth > 0, token.text)
                for token in file.tokens
                if token.type == "word" and token.text in group_words
            )
            identity = bool(is_label), words, user_roles.get(file.path)
            if identity not in groups:
                groups[identity] = WordGroup(*identity)
            groups[identity].files.append(file)
    return list(groups.values())


def _find_partial_label_words(images: list[ParsedPath], labels: list[ParsedPath]) -> set[str]:
    """Return the words that all images of a split have but a label group lacks, as in DRIVE's names.

    For example, `training` is in `21_training.tif` and `21_training_mask.gif`, but not in `21_manual1.gif`.
    """
    partial_words = set()
    for split in {names.infer_split(file.path) for file in images}:
        image_words = [file.words for file in images if names.infer_split(file.path) == split]
        label_words = [file.words for file in labels if names.infer_split(file.path) == split]
        for word in set.intersection(*image_words) if len(image_words) > 1 else ():
            lacking_count = sum(word not in words for words in label_words)
            if max(2, MIN_LABEL_GROUP_FRACTION * len(image_words)) <= lacking_count < len(label_words):
                partial_words.add(word)
    return partial_words


def _split_all_groups(
    groups: list[WordGroup], is_loose: bool, score_pairing: PairingScorer
) -> dict[WordGroup, list[SplitPath]]:
    """Pair the largest image and label groups, and then fit every group to the keys of that pair."""
    ranked = sorted(groups, key=lambda group: (not group.user_role, -len(group.files)))
    image_groups = [group for group in ranked if not group.is_label][:3]
    label_groups = [group for group in ranked if group.is_label][:3]
    best_count = 0
    best_dropped: dict[WordGroup, DroppedPositions] = {}
    for image_group, label_group in product(image_groups, label_groups):
        if min(len(image_group.files), len(label_group.files)) > best_count:
            case_count, dropped_by_group = _pair_groups(image_group, label_group, is_loose, score_pairing)
            if case_count > best_count:
                best_count, best_dropped = case_count, dropped_by_group
    if not best_count:
        return {}
    keys_by_role = [set(group.compute_keys(dropped, is_loose)) for group, dropped in best_dropped.items()]
    split_paths = {}
    # New keys of either role may pair further groups of the other role.
    for is_label in (False, True, False):
        for group in (group for group in groups if group.is_label == is_label):
            partner_keys = keys_by_role[not is_label]
            split_paths[group] = _fit_group(group, best_dropped.get(group), partner_keys, is_loose)
            keys_by_role[is_label] |= {split_path.key for split_path in split_paths[group]}
    return split_paths


def _pair_groups(
    image_group: WordGroup, label_group: WordGroup, is_loose: bool, score_pairing: PairingScorer
) -> tuple[int, dict[WordGroup, DroppedPositions]]:
    """Return the most cases that two groups can pair, and the positions that each drops to do so."""
    best_count = 0
    best_candidates: list[dict[WordGroup, DroppedPositions]] = []
    compute_keys = cache(lambda group, dropped: set(group.compute_keys(dropped, is_loose)))
    for drop_counts in ([(0, 0)], [(1, 0), (0, 1)], [(1, 1), (2, 0), (0, 2)], [(2, 1), (1, 2), (2, 2)]):
        for image_drop_count, label_drop_count in drop_counts:
            for image_dropped, label_dropped in product(
                image_group.iter_drop_candidates(image_drop_count),
                label_group.iter_drop_candidates(label_drop_count),
            ):
                candidate = {image_group: image_dropped, label_group: label_dropped}
                keys = compute_keys(image_group, image_dropped) & compute_keys(label_group, label_dropped)
                if len(keys) > best_count and (len(keys) > 1 or _is_credible_pair(candidate, keys, is_loose)):
                    best_count, best_candidates = len(keys), [candidate]
                elif len(keys) == best_count > 1:
                    best_candidates.append(candidate)
        if best_count >= SUFFICIENT_PAIRED_FRACTION * min(len(image_group.files), len(label_group.files)):
            break
    if len(best_candidates) < 2:
        return best_count, next(iter(best_candidates), {})
    # Names such as `task-8-annotation-3` pair equally many cases by either number, so the voxels decide.
    pairings = {_list_pairs(candidate, is_loose): candidate for candidate in reversed(best_candidates)}
    best_pairs = max(reversed(pairings), key=score_pairing) if len(pairings) > 1 else next(iter(pairings))
    return best_count, pairings[best_pairs]


def _list_pairs(candidate: dict[WordGroup, DroppedPositions], is_loose: bool) -> tuple[tuple[str, str], ...]:
    """Return an (image, label) pair of paths for each key that the two groups of `candidate` share."""
    images, labels = (
        {split_path.key: split_path.file.path for split_path in group.compute_split_paths(dropped, is_loose)}
        for group, dropped in candidate.items()
    )
    return tuple((path, labels[key]) for key, path in images.items() if key in labels)


def _is_credible_pair(
    candidate: dict[WordGroup, DroppedPositions], keys: set[CaseKey], is_loose: bool
) -> bool:
    """Return whether a single paired key is credible. Any two paths match if enough is dropped."""
    images, labels = (
        [split_path for split_path in group.compute_split_paths(dropped, is_loose) if split_path.key in keys]
        for group, dropped in candidate.items()
    )
    if not (labels[0].dropped_tokens and images[0].dropped_tokens) and labels[0].key_spans:
        return len(images) == 1 or not labels[0].dropped_tokens
    last_tokens = [split_path.file.tokens[-1:] for split_path in (images[0], labels[0])]
    is_numbered = all(tokens and tokens[0].type == "number" for tokens in last_tokens) or any(
        split_path.file.parts[0][0].isdigit() for split_path in labels
    )
    return len(labels) == 1 and images[0].file.parts[1:] == labels[0].file.parts[1:] and not is_numbered


def _fit_group(
    group: WordGroup, initial_dropped: DroppedPositions | None, partner_keys: set[CaseKey], is_loose: bool
) -> list[SplitPath]:
    """Return the split paths that pair the most files with `partner_keys`, without merging cases."""

    def count_paired(dropped: DroppedPositions) -> tuple[int, int]:
        """Return the number of distinct paired keys, and of paired files."""
        keys = [key for key in group.compute_keys(dropped, is_loose) if key in partner_keys]
        return len(set(keys)), len(keys)

    best_dropped = initial_dropped or frozenset()
    best_case_count, best_file_count = count_paired(best_dropped)
    # The count of number tokens in each file, by whether the file is paired.
    number_counts: dict[bool, list[int]] = {True: [], False: []}
    for file, key, *_ in group.compute_split_paths(best_dropped, is_loose):
        number_counts[key in partner_keys].append(sum(token.type == "number" for token in file.tokens))
    has_extra_numbers = min(number_counts[False], default=0) > max(number_counts[True], default=0)
    for size in (1, 2) if initial_dropped is None else (1,):
        if best_file_count == len(group.files) or (
            initial_dropped is not None and not group.is_label and best_file_count > len(group.files) / 2
        ):
            break
        for added in group.iter_drop_candidates(size):
            dropped = added | (initial_dropped or frozenset())
            case_count, file_count = count_paired(dropped)
            # A few numbered files are parts of a label if the number follows a word such as `mask`,
            # or if no paired file has that many numbers.
            are_parts = group.is_label and all(
                position[0] == "after" and (names.infer_role(str(position[2])) or has_extra_numbers)
                for position in added
            )
            min_gain = 0 if are_parts else len(group.files) / 4
            if case_count >= best_case_count and file_count > best_file_count + min_gain:
                best_dropped, best_case_count, best_file_count = dropped, case_count, file_count
    return group.compute_split_paths(best_dropped, is_loose)
