"""What a report describes. Class ids are DATA's, and channels are those of `ClassSummary`."""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import Raw, Struct

from augctl.analysis.class_roles import IGNORE_CLASS_NAME
from augctl.analysis.class_summary import ClassSummary, SummaryOptions
from augctl.core.cache import PAIR_LIMITS, Caches
from augctl.core.case import LABEL, Case
from augctl.core.class_ids import format_class_id
from augctl.core.grid import Grid
from augctl.core.label_maps import remap_classes
from augctl.core.statistics import ChannelStats
from augctl.io.case_files import HashedFiles
from augctl.io.case_reader import load_case, read_case
from augctl.output.schema import NO_STEPS, ManifestHeader
from augctl.splits.statements import Splits


class CaseSource(Struct, frozen=True):
    """The files of a case in DATA or OUT."""

    root: str
    files: HashedFiles
    channels: tuple[ChannelStats, ...]  # the intensity channels of the case, or of its host, in DATA
    class_map: dict[int, int] = {}  # from the files' class ids to DATA's, where they differ
    merges_instances: bool = False  # whether any instances are stored as one class, as in nnU-Net's layout

    def load_case(self, caches: Caches | None = None) -> Case:
        """Decode the case, through `caches` if it will be needed again."""
        if caches:
            case = load_case(self.root, self.files, caches, PAIR_LIMITS).case
        else:
            case = read_case(Path(self.root), self.files).case
        label = (case.label >= 0.5).view(np.uint8) if self.files.has_soft_label else case.label
        if self.class_map:
            mapping = {
                class_id: self.class_map.get(class_id, class_id) for class_id in np.unique(label).tolist()
            }
            label = remap_classes(label, mapping, np.result_type(*map(np.min_scalar_type, mapping.values())))
        return Case(case.grid, case.images, {**case.labels, LABEL: label})

    def locate_channels(self, case: Case) -> tuple[ChannelStats, ...]:
        """Return `channels` with their indices and scaling in `case`, which nnU-Net's layout may change."""
        bands = (
            (image_index, band_index, image.scaling)
            for image_index, image in enumerate(case.images)
            for band_index in range(0 if image.palette else image.band_count - image.has_alpha)
        )
        return tuple(
            replace(channel, image_index=image_index, band_index=band_index, scaling=scaling)
            for channel, (image_index, band_index, scaling) in zip(self.channels, bands, strict=False)
        )


class ReportCase(Struct, frozen=True, eq=False):
    """An original, a held-out case or a sample."""

    id: str  # its name in OUT, or in DATA if OUT lacks it
    source: CaseSource
    patients: frozenset[str]
    statistics: tuple[ClassSummary, ...] = ()  # empty if they are unknown
    source_ids: tuple[str, ...] = ()  # of a sample's host, then of any donor, in DATA
    steps: Raw = NO_STEPS
    mix_score: float | None = None  # the manifest's `outlier_score`
    is_edited: bool = False  # whether its files differ from those that the manifest records
    unedited_statistics: tuple[ClassSummary, ...] = ()  # of an edited case, from the manifest
    error: str = ""  # why its files cannot be read


@dataclass(frozen=True)
class Subject:
    name: str
    originals: Mapping[str, ReportCase]  # the training cases that are available, by their id in DATA
    other_cases: Mapping[str, ReportCase]  # those that are held out or excluded, likewise
    samples: Sequence[ReportCase]
    class_names: Mapping[int, str]
    summary_options: SummaryOptions
    patients: Mapping[str, str]  # by training or held-out case, even if it is not available
    splits: Splits
    near_duplicates: Sequence[Sequence[str]]
    alignment_ranks: Sequence[tuple[str, float]]  # (case id, rank) of the worst labels
    alignment_count: int  # the number of labels that were compared
    warnings: Sequence[str]
    case_bytes: int  # the decoded size of the largest case
    grid: Grid | None  # of one case, for the units of sizes; None if that is unreadable
    header: ManifestHeader | None = None  # None for a plain DATA
    errors: Sequence[str] = ()  # the leaks of an OUT, or the problems that would stop a run on DATA

    @cached_property
    def class_ids(self) -> tuple[int, ...]:
        """The classes other than the background that occur in any case."""
        cases = (*self.originals.values(), *self.other_cases.values(), *self.samples)
        class_ids = {summary.class_id for case in cases for summary in case.statistics}
        return tuple(sorted(class_ids - {self.summary_options.background}))

    @cached_property
    def channels(self) -> tuple[ChannelStats, ...]:
        """The intensity channels of the case that has most."""
        cases = (*self.originals.values(), *self.samples)
        return max((case.source.channels for case in cases), key=len, default=())

    @property
    def training_case_count(self) -> int:
        """It includes the cases that are not available."""
        if not self.header:
            return len(self.originals)
        return max(len(self.header.patients), len(self.header.cases.keys() - self.header.held_out))

    @cached_property
    def cases_by_id(self) -> dict[str, ReportCase]:
        """Every case and sample, by its id in OUT and by any id in DATA."""
        cases = {**self.other_cases, **self.originals}
        return cases | {case.id: case for case in (*cases.values(), *self.samples)}

    def get_class_name(self, class_id: int) -> str:
        options = self.summary_options
        if class_id == options.background:
            return "background"
        if class_id == options.ignore_class_id:
            return IGNORE_CLASS_NAME
        if options.has_instances and class_id == options.instance_class_id:
            return "instances"
        return self.class_names.get(class_id) or f"class {format_class_id(class_id)}"

    def get_channel_name(self, channel_index: int) -> str:
        """Return the name of a channel, or an empty string if it is the only one."""
        channels = self.channels
        if len(channels) == 3 and {(channel.image_index, channel.group_id) for channel in channels} == {
            (0, 0)
        }:
            return ("red", "green", "blue")[channel_index]
        return f"channel {channel_index}" if len(channels) > 1 else ""
