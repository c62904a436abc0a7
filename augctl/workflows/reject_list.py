"""Resolve the `reject` option to sample ids.

Names are resolved from DATA's cases and not from OUT, which lacks the samples that were rejected before, and
may not exist.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from augctl.core import sample_names
from augctl.core.errors import DataError
from augctl.core.notices import Notice, NoticeCallback
from augctl.discovery.model import CaseFiles, make_case_files
from augctl.io.text import decode_text, read_bytes
from augctl.splits.case_index import CaseIndex, MatchLevel

# A line that has a digit directly after a letter or an underscore is a mistyped name, and not a heading.
NAME_LIKE_PATTERN = re.compile(r"[^\W\d]\d")
NNUNET_CHANNEL_PATTERN = re.compile(r"_\d{4}(?=\.[\w.]+$|$)")
COMMENT_PATTERN = re.compile(r"(?:^|\s)#.*")
MAX_LISTED_ERRORS = 5


class _SampleResolver:
    """Finds the id of a sample, generated or not, from its name or from the path of one of its files."""

    def __init__(self, cases: Sequence[CaseFiles]) -> None:
        self._cases, self._case_ids = cases, {case.id for case in cases}
        self._indices_by_suffix: dict[str, CaseIndex] = {}

    def is_exact_id(self, name: str) -> bool:
        host_id, _, tag = name.rpartition("_")
        return host_id in self._case_ids and bool(sample_names.TAG_PATTERN.fullmatch(tag))

    def find_sample(self, name: str) -> str | None:
        sample_id = name if self.is_exact_id(name) else None
        if not sample_id and (tags := sample_names.TAG_PATTERN.findall(name.lower())):
            suffix = f"_{tags[-1]}"
            sample_id = self._find_case(name, suffix) or self._find_case(
                NNUNET_CHANNEL_PATTERN.sub("", name), suffix
            )
        return (
            None if sample_id in self._case_ids else sample_id
        )  # DATA may contain an earlier run's samples.

    def is_original(self, name: str) -> bool:
        return bool(self._find_case(name, ""))

    def _find_case(self, name: str, suffix: str) -> str | None:
        if suffix not in self._indices_by_suffix:
            self._indices_by_suffix[suffix] = CaseIndex(
                [
                    make_case_files(
                        case.id + suffix,
                        (sample_names.fill_template(template, suffix) for template in case.templates),
                        {},
                        case.split,
                    )
                    for case in self._cases
                ]
            )
        match = self._indices_by_suffix[suffix].find_cases(name)
        is_unique = match and match.level == MatchLevel.CASE and len(match.cases) == 1
        return match.cases[0].id if match and is_unique else None

    def split_line(self, line: str) -> Iterator[str]:
        """Yield the names in `line`, which may have several, quotes and a comment."""
        if self.is_exact_id(line):
            yield line
            return
        for cell in re.split("[,;\t]", COMMENT_PATTERN.sub("", line)):
            name = cell.strip().strip("\"'")
            yield from name.split() if all(map(self.find_sample, name.split())) else [name]


def resolve_rejected_ids(
    source: Path | Sequence[str], cases: Sequence[CaseFiles], notify: NoticeCallback
) -> list[str]:
    """Return the sample ids that a text file or a sequence names. Raise `DataError` for any other name."""
    resolver, is_file = _SampleResolver(cases), isinstance(source, Path)
    lines = decode_text(str(source), read_bytes(source)).splitlines() if isinstance(source, Path) else source
    sample_ids: list[str] = []
    headings: list[str] = []
    errors = []
    for line_number, line in enumerate(map(str.strip, lines), 1):
        location = f"{source}, line {line_number}" if is_file else "`reject`"
        for name in resolver.split_line(line):
            if sample_id := resolver.find_sample(name):
                sample_ids.append(sample_id)
            elif resolver.is_original(name):
                errors.append(
                    f"{location}: '{name}' is an original, and only samples can be rejected;"
                    " to leave a case out, list it under skipped_cases in the description"
                )
            elif is_file and not (sample_ids or NAME_LIKE_PATTERN.search(line)):
                headings.append(name)
            else:
                errors.append(
                    f"{location}: '{name}' is not a sample of a case of DATA; expected only names such as"
                    f" {cases[0].id}_aug001 or {cases[0].id}_mix001"
                )
    if errors:
        raise DataError(*errors[:MAX_LISTED_ERRORS])
    if headings and not sample_ids:
        raise DataError(f"{source}: '{headings[0]}' is not a sample; list one sample name per line")
    if headings:
        notify(Notice(f"{source}: skipped the heading '{', '.join(headings)}'"))
    return sample_ids
