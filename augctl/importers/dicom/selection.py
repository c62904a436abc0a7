"""Select series by their modality, their description or their directory, and combine them as channels."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from augctl.core.errors import DataError, UsageError
from augctl.core.grouping import group_by_key
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list
from augctl.discovery.description import match_pattern
from augctl.importers.dicom.headers import FileHeader
from augctl.importers.dicom.series import Stack
from augctl.splits.case_index import tokenize_name

# The words for DICOM's modality codes, as a description spells them.
MODALITY_WORDS = {"CT": "ct", "MR": "mri", "PT": "pet"}


@dataclass(frozen=True, eq=False)
class Series:
    """A stack, as the user refers to it."""

    stack: Stack

    @property
    def file(self) -> FileHeader:
        return self.stack.slices[0].file

    @cached_property
    def directory(self) -> str:
        return posixpath.commonpath([posixpath.dirname(item.file.path) for item in self.stack.slices])

    @cached_property
    def path(self) -> str:
        """Its only file, or else its directory."""
        return self.file.path if all(item.file is self.file for item in self.stack.slices) else self.directory

    @property
    def phase_name(self) -> str:
        return f"phase{self.stack.phase}" if self.stack.phase else ""

    @property
    def title(self) -> str:
        description = self.file.description and f"'{self.file.description}'"
        return " ".join(filter(None, (self.file.modality, description, self.phase_name)))

    @property
    def location(self) -> str:
        return f"{self.path or '.'} ({self.title})"

    @property
    def modality_word(self) -> str:
        """The channel's modality for the description, or "" if it is to be detected."""
        word = MODALITY_WORDS.get(self.file.modality, "")
        is_adc = word == "mri" and "ADC" in self.stack.slices[0].frame.frame_type.split("\\")
        return "adc" if is_adc else word

    def matches_selector(self, selector: str, modality_words: set[str]) -> bool:
        """Return whether `selector` is the description, or each of its terms is the modality or a word."""
        texts = self.file.description, self.phase_name, *self.path.split("/")

        def has_term(term: str) -> bool:
            # The description of a PET often mentions its CT, so a modality is never matched as a word.
            if term in modality_words:
                return term in (self.file.modality.lower(), MODALITY_WORDS.get(self.file.modality))
            if "*" in term or "?" in term:
                return match_pattern(term, *texts, self.path)
            tokens = " ".join(("", *tokenize_name(term), ""))
            return any(tokens in " ".join(("", *tokenize_name(text), "")) for text in filter(None, texts))

        terms = selector.casefold().split()
        if len(terms) > 1 and match_pattern(selector, self.file.description):
            return True
        return all(map(has_term, terms))


def select_series(all_series: Sequence[Series], selector: str, keyword: str) -> list[Series]:
    modality_words = {*MODALITY_WORDS.values(), *map(str.lower, MODALITY_WORDS)}
    modality_words |= {series.file.modality.lower() for series in all_series}
    if not (
        selected := [series for series in all_series if series.matches_selector(selector, modality_words)]
    ):
        titles = format_list(dict.fromkeys(series.title for series in all_series), 12)
        raise UsageError(f"`{keyword}`: no series matches '{selector}'; there are {titles}")
    return selected


def make_series_remedies(candidates: Sequence[Series]) -> list[Remedy]:
    """Return a selection for each of `candidates` that can be selected alone."""
    remedies = []
    for series in candidates:
        selectors = (
            series.file.modality.lower(),
            series.phase_name,
            series.file.description,
            posixpath.basename(series.path),
        )
        if selector := next(
            (s for s in filter(None, selectors) if select_series(candidates, s, "series") == [series]), None
        ):
            remedies.append(Remedy(f"for {series.title}", options={"series": selector}))
    return remedies


def combine_channels(
    series_by_channel: dict[str, list[Series]], labelled: set[Series]
) -> tuple[list[list[Series]], list[str]]:
    """Return the series of each case, and a message for each set of series that lacks a channel.

    The series of a case have one frame of reference, as only then do their coordinates agree.
    """

    def get_frame(series: Series) -> tuple[str, str]:
        return series.file.patient.casefold(), series.file.attributes.get("FrameOfReferenceUID") or get_study(
            series
        )

    def get_study(series: Series) -> str:
        return series.file.attributes.get("StudyInstanceUID", "")

    # If a frame has one channel in several studies, each study is a case.
    repeated_frames = {
        frame
        for channel_series in series_by_channel.values()
        for frame, members in group_by_key(channel_series, get_frame).items()
        if len(set(map(get_study, members))) > 1
    }

    def get_frame_key(series: Series) -> tuple[str, ...]:
        return *get_frame(series), get_study(series) if get_frame(series) in repeated_frames else ""

    groups = [group_by_key(channel_series, get_frame_key) for channel_series in series_by_channel.values()]
    cases, incomplete, errors = [], [], []
    for key in dict.fromkeys(key for group in groups for key in group):
        members = [group.get(key, []) for group in groups]
        # Of several reconstructions, the one that was annotated is meant.
        members = [
            [series for series in candidates if series in labelled] or candidates for candidates in members
        ]
        present = [series for candidates in members for series in candidates]
        if missing := [
            name for name, candidates in zip(series_by_channel, members, strict=True) if not candidates
        ]:
            incomplete.append(
                f"{present[0].location} has no {' or '.join(missing)} in its frame of reference"
            )
        elif len(present) > len(members) or len(set(present)) < len(members):
            name, candidates = max(
                zip(series_by_channel, members, strict=True), key=lambda item: len(item[1])
            )
            locations = format_list(series.location for series in candidates)
            errors.append(f"`channels`: '{name}' does not select one series of its own, but {locations}")
        else:
            cases.append(present)
    if errors or not cases:
        raise DataError(
            *(errors or incomplete),
            remedies=[
                Remedy("name each channel by a modality and words of its description, such as 'mr t1'")
            ],
        )
    return cases, incomplete
