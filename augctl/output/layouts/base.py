"""The protocol of an output layout: where the files of OUT go, and which metadata goes with them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from msgspec import Raw

from augctl.core.notices import Notice
from augctl.core.options import RenderOptions
from augctl.dataset.model import Dataset
from augctl.discovery.description import Description
from augctl.discovery.model import CaseFiles, OutputCase
from augctl.output.sample import FileCopy
from augctl.output.schema import ConversionEntry
from augctl.splits.folds import Folds

type OtherFiles = dict[str, FileCopy | str]  # by path in OUT, a file of DATA to copy or a text to write


@dataclass(frozen=True)
class CasePaths:
    """The files of one case of OUT. Paths are relative to OUT."""

    paths: tuple[str, ...]  # as in `OutputCase`
    images: tuple[str, ...]
    labels: dict[str, str]  # by name, which is empty for a case's only label
    masks: dict[str, str]
    copies: dict[str, FileCopy] = field(default_factory=dict)  # by path, the files that need no rendering
    sidecars: OtherFiles = field(default_factory=dict)


class OutputLayout(Protocol):
    # Whether files keep the form of their sources, with soft labels, instance ids and gradient directions.
    keeps_encoding: ClassVar[bool]

    conversion: ConversionEntry | None  # how a worker encodes the files, if not like their sources
    description: Description  # the one that OUT will have
    is_for_nnunet: bool
    notices: list[Notice]

    def __init__(self, dataset: Dataset, render: RenderOptions, instances: bool, originals: bool) -> None: ...

    def adapt_folds(self, folds: Folds) -> Folds:
        """Return the folds as this layout states them."""

    def locate_original(self, case: CaseFiles) -> CasePaths: ...

    def locate_sample(self, host: CaseFiles, suffix: str, steps: Raw) -> CasePaths: ...

    def list_other_files(self, output_cases: Sequence[OutputCase], sidecars: OtherFiles) -> OtherFiles:
        """Return `sidecars` together with the metadata and the documents."""

    def list_omitted_files(self) -> list[str]:
        """Return the files of DATA of which OUT has nothing, apart from the cases that the user omitted."""


def copy_input(dataset: Dataset, source: str) -> FileCopy | None:
    """Return the copy of a file of DATA, or of its redacted rows. A file that is unreadable has none."""
    inventory = dataset.inventory
    if source in inventory.redaction.partial_copies:
        ranges, content = inventory.redaction.partial_copies[source]
        return FileCopy(source, hashlib.sha256(content).hexdigest(), ranges=ranges)
    digest = inventory.inputs.digests.get(source)
    return FileCopy(source, digest.sha256) if digest else None


def copy_inputs(dataset: Dataset, paths: Iterable[str]) -> OtherFiles:
    return {path: copy for path in paths if (copy := copy_input(dataset, path))}
