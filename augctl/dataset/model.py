"""The result of `load_dataset`."""

from collections.abc import Collection
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from augctl.analysis.case_analysis import Storage
from augctl.analysis.case_stats import CaseStats
from augctl.core.notices import Notice
from augctl.core.problems import Problem, ProblemType, format_problems, make_error
from augctl.dataset.alignment_checks import AlignmentReport
from augctl.dataset.analysis import DatasetAnalysis
from augctl.dataset.class_checks import list_resolved_entries
from augctl.dataset.class_map import map_class_names
from augctl.dataset.inventory import Inventory
from augctl.dataset.label_analysis import get_hashed_files
from augctl.discovery.description import Description
from augctl.discovery.model import CaseFiles, list_training_cases
from augctl.io.source_files import SourceFiles
from augctl.splits.folds import Folds
from augctl.splits.lineage import Lineage


@dataclass(frozen=True)
class Dataset:
    """`inventory` and `analysis` cover every case of DATA. All else covers only `cases`."""

    inventory: Inventory
    analysis: DatasetAnalysis
    cases: tuple[CaseFiles, ...]
    lineage: Lineage
    near_duplicates: tuple[tuple[str, ...], ...]  # sets of ids, those of `excluded_ids` included
    excluded_ids: tuple[str, ...]  # the training cases that would leak a held-out patient or image
    predefined_folds: Folds | None  # None if a run has to assign the folds
    alignment: AlignmentReport
    notices: tuple[Notice, ...]
    problems: tuple[Problem, ...]

    @property
    def root(self) -> Path:
        return self.inventory.discovery.root

    @property
    def description(self) -> Description:
        return self.inventory.discovery.description

    @property
    def background(self) -> int:
        return self.analysis.labels.background

    @cached_property
    def stats(self) -> dict[str, CaseStats]:
        """By id, for the cases that could be analyzed."""
        analyses = self.analysis.cases
        return {case.id: analyses[case.id].stats for case in self.cases if case.id in analyses}

    @cached_property
    def storage(self) -> dict[str, Storage]:
        return {case_id: self.analysis.cases[case_id].storage for case_id in self.stats}

    @cached_property
    def training_cases(self) -> list[CaseFiles]:
        """The training cases that could be analyzed. Only they decide how samples are generated."""
        return [case for case in list_training_cases(self.cases) if case.id in self.stats]

    @cached_property
    def training_stats(self) -> list[CaseStats]:
        return [self.stats[case.id] for case in self.training_cases]

    @cached_property
    def training_class_ids(self) -> list[int]:
        return sorted({class_id for stats in self.training_stats for class_id in stats.class_voxel_counts})

    @cached_property
    def class_ids(self) -> list[int]:
        """The classes in any label, held-out ones included."""
        labelled = (self.stats[case.id] for case in self.cases if case.labels and case.id in self.stats)
        return sorted({class_id for stats in labelled for class_id in stats.class_voxel_counts})

    @property
    def structures(self) -> dict[int, str]:
        """The classes identified by name. One may be covered by smaller ones, or absent from every case."""
        options = self.analysis.labels.options
        names = options.structure_names
        return map_class_names(names, dict(options.class_map))

    @cached_property
    def class_names(self) -> dict[int, str]:
        in_headers: dict[int, str] = {}
        for storage in self.storage.values():
            in_headers |= storage.class_names
        in_headers = map_class_names(in_headers, dict(self.analysis.labels.options.class_map))
        return (self.structures or in_headers) | self.analysis.labels.class_names

    @property
    def resolved_entries(self) -> dict[str, Any]:
        """The entries of OUT's description that differ from DATA's. None removes an entry."""
        return list_resolved_entries(self.inventory, self.analysis)

    @cached_property
    def max_case_bytes(self) -> int:
        """The size of the largest case once it is decoded."""
        return max(storage.decoded_bytes for storage in self.storage.values())

    @cached_property
    def read_errors(self) -> dict[str, str]:
        """The error of each unreadable case, by id."""
        return {
            problem.case_id: problem.cause
            for problem in self.problems
            if problem.type == ProblemType.UNREADABLE_CASE and problem.case_id
        }

    @cached_property
    def _cases_by_id(self) -> dict[str, CaseFiles]:
        return {case.id: case for case in self.inventory.cases}

    def get_source(self, case_id: str) -> SourceFiles:
        files = get_hashed_files(self.inventory, self._cases_by_id[case_id], self.analysis.labels.options)
        return SourceFiles(str(self.root), files, self.stats[case_id].image_stats)

    def format_problems(self) -> list[str]:
        return format_problems(self.problems, self.root)

    def raise_problems(self, allow_unreadable: bool = False) -> None:
        """Raise a `DataError` that lists the problems, if there are any.

        With `allow_unreadable`, unreadable cases alone raise no error while a training case remains.
        """
        has_only_unreadable = all(problem.type == ProblemType.UNREADABLE_CASE for problem in self.problems)
        if self.problems and not (allow_unreadable and has_only_unreadable and self.training_cases):
            raise make_error(self.problems, self.root)

    def select_training_cases(self, case_ids: Collection[str]) -> Dataset:
        """Return a dataset of these cases alone. Class ids and the background stay those of the whole."""
        cases = tuple(case for case in self.training_cases if case.id in case_ids)
        return replace(self, cases=cases, lineage=self.lineage.select_cases(case_ids), predefined_folds=None)
