"""Analyze every case: the labels alone until their decode options are final, then each image once."""

import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path

from augctl.analysis.case_analysis import CaseAnalysis, CaseTask, analyze_case, read_thumbnail
from augctl.analysis.edges import EdgeSample
from augctl.core.errors import UsageError
from augctl.core.options import MixOptions, Modality
from augctl.core.problems import Problem, ProblemType
from augctl.core.strings import suggest_choice
from augctl.dataset.inventory import Inventory
from augctl.dataset.label_analysis import LabelAnalysis, analyze_labels, get_hashed_files
from augctl.dataset.named_acquisitions import infer_named_acquisitions
from augctl.discovery.model import TRAIN, CaseFiles, list_training_cases
from augctl.io.case_reader import release_decoded_files
from augctl.parallel.pool import Pool

# With more cases than this, too few would stay cached from analysis to rendering to be worth keeping.
MAX_CACHED_CASES = 64
# This ratio of decoded to stored bytes estimates memory use before any case has been decoded.
ASSUMED_COMPRESSION_RATIO = 8
# Label alignment is tested on at most this many evenly spaced cases, which bounds its time and memory.
MAX_ALIGNMENT_CASES = 1024
ANALYSIS_SECONDS = 0.012  # about the time to analyze a tiny case, for which threads would wait for the GIL


@dataclass(frozen=True)
class DatasetAnalysis:
    labels: LabelAnalysis
    cases: dict[str, CaseAnalysis]  # by id, those that could be analyzed
    problems: list[Problem]  # one for each of the others
    mix: MixOptions | None  # the options by which the lesions were measured, if they were

    @property
    def edges(self) -> dict[str, EdgeSample]:
        """By id, for the cases that take part in the test of label alignment."""
        return {case_id: case.edges for case_id, case in self.cases.items() if case.edges}


def estimate_case_bytes(inventory: Inventory) -> int:
    digests, case_hashes = inventory.inputs.digests, inventory.inputs.case_hashes
    stored_sizes = (sum(digests[path].size for path in hashes) for hashes in case_hashes.values())
    return ASSUMED_COMPRESSION_RATIO * max(stored_sizes, default=0)


def analyze_dataset(inventory: Inventory, pool: Pool, mix: MixOptions | None) -> DatasetAnalysis:
    discovery, inputs = inventory.discovery, inventory.inputs
    cases = [case for case in inventory.cases if case.id in inputs.case_hashes]
    case_bytes = estimate_case_bytes(inventory)
    pool.caches.working_set_only = len(cases) > MAX_CACHED_CASES
    modalities = discovery.description.unnamed_modalities
    modalities_by_name = {} if modalities else _get_modalities_by_name(inventory)

    labels = analyze_labels(inventory, [case for case in cases if case.label], pool, case_bytes)
    mix = mix and replace(mix, background=labels.background)
    acquisitions = infer_named_acquisitions(discovery.root, cases)
    tasks = [
        CaseTask(
            id=case.id,
            root=str(discovery.root),
            files=get_hashed_files(inventory, case, labels.options),
            background=labels.background,
            modalities=modalities,
            modalities_by_name=modalities_by_name,
            channel_names=case.channel_names,
            acquisitions=acquisitions[case.id],
            mix=mix if case.split == TRAIN else None,
            is_diffusion=case.is_diffusion,
            samples_edges=index % math.ceil(len(cases) / MAX_ALIGNMENT_CASES) == 0,
            compared_class_ids=tuple(class_id for group in labels.similar_groups for class_id in group),
        )
        for index, case in enumerate(cases)
    ]
    result_type = tuple[CaseAnalysis | None, Problem | None]
    results = list(
        pool.map_tasks(
            analyze_case, tasks, result_type, case_bytes, label="reading", item_seconds=ANALYSIS_SECONDS
        )
    )
    release_decoded_files(pool.caches)
    problems = [
        Problem((), error, ProblemType.UNREADABLE_CASE, case_id=case_id)
        for case_id, error in inputs.errors.items()
    ]
    problems += [problem for _, problem in results if problem]
    analyses = {analysis.stats.id: analysis for analysis, _ in results if analysis}
    return DatasetAnalysis(labels, analyses, problems, mix)


def read_thumbnails(
    root: Path, cases: Sequence[CaseFiles], pool: Pool
) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return, by case id, the thumbnails of cases that are not analyzed, and their read errors."""
    paths = [root / case.images[0] for case in cases]
    stored_sizes = (path.stat().st_size for path in paths if path.exists())
    case_bytes = ASSUMED_COMPRESSION_RATIO * max(stored_sizes, default=0)
    tasks = list(map(str, paths))
    results = pool.map_tasks(read_thumbnail, tasks, tuple[bytes, str], case_bytes, label="comparing")
    results_by_id = {case.id: result for case, result in zip(cases, results, strict=True)}
    errors = {case_id: error for case_id, (_, error) in results_by_id.items() if error}
    return {case_id: thumbnail for case_id, (thumbnail, _) in results_by_id.items()}, errors


def _get_modalities_by_name(inventory: Inventory) -> dict[str, Modality]:
    discovery = inventory.discovery
    modalities = {name.casefold(): modality for name, modality in discovery.description.modality if name}
    channels = [name.casefold() for name in list_training_cases(inventory.cases)[0].channel_names]
    if unknown_names := [name for name in modalities if name not in channels and not name.isdigit()]:
        hint = "its channels are unnamed, so use their indices"
        if channels:
            hint = suggest_choice(unknown_names[0], channels)
        raise UsageError(f"modality: {discovery.root} has no channel '{unknown_names[0]}'; {hint}")
    return modalities
