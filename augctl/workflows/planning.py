"""Build the plan of a run from its decisions."""

import functools
import math
from copy import replace
from typing import NamedTuple

from msgspec import Raw

from augctl.core import sample_names
from augctl.core.cache import Caches
from augctl.dataset.model import Dataset
from augctl.discovery.model import TRAIN, CaseFiles, OutputCase
from augctl.discovery.tree import REGIONS_DIRECTORY, SPLITS_FILE
from augctl.io import formats
from augctl.io.text import format_json
from augctl.output import serialization
from augctl.output.layouts.base import CasePaths, OtherFiles
from augctl.output.sample import Sample
from augctl.output.schema import FORMAT, NO_STEPS, InputEntry, ManifestHeader
from augctl.output.store import OutputStore
from augctl.parallel.pool import Pool
from augctl.splits.statements import Splits
from augctl.workflows import rejection, retention
from augctl.workflows.decisions import Decisions
from augctl.workflows.keys import compute_record_key, compute_source_keys, get_versions
from augctl.workflows.plan import Plan
from augctl.workflows.reruns import list_changed_options
from augctl.workflows.sampling import PlannedSample, Subset, make_sampling_tasks, sample_all_hosts

TRIAL_SAMPLE_COUNT = 32
PNG_TO_JPEG_SIZE_RATIO = 8  # an estimate for a JPEG that is rewritten as a PNG


class PlannedRun(NamedTuple):
    plan: Plan
    decisions: Decisions  # includes the notices from sampling
    splits: Splits


def make_plan(
    decisions: Decisions,
    request_key: str,
    pool: Pool,
    subset: Subset | None = None,
    store: OutputStore | None = None,
) -> PlannedRun:
    """Sample all steps and assign all paths. With `subset`, plan only those samples.

    The samples of an earlier run into `store` are retained where they are still valid.
    """
    dataset, include_originals = decisions.dataset, decisions.request.options.originals
    cases = [case for case in dataset.cases if case.split == TRAIN or include_originals]
    header = _make_header(decisions, cases, request_key)
    builder = _PlanBuilder(decisions, compute_source_keys(header, dataset.inventory.inputs.case_hashes))
    samples_by_host: dict[str, dict[int, PlannedSample]] = {}
    recorded_steps = rejection.get_recorded_steps(store) if decisions.request.rejected else {}
    if store and store.header and not list_changed_options(store.header, header):
        decisions = replace(decisions, request=rejection.fill_steps(decisions.request, recorded_steps))
        samples_by_host = retention.find_retained_samples(
            decisions, store.get_current_records().values(), builder.compute_sample_key
        )
    decisions, results = sample_all_hosts(decisions, pool, subset, retained=samples_by_host)
    was_retained = bool(samples_by_host)
    for task, result in results:
        for planned in result.samples:
            sample_id = decisions.request.format_sample_id(task.stats.id, planned.sample_index)
            if sample_id in decisions.request.rejected:
                recorded_steps[sample_id] = planned.steps
            else:
                samples_by_host.setdefault(task.stats.id, {})[planned.sample_index] = planned
    rejected = rejection.require_steps(rejection.fill_steps(decisions.request, recorded_steps))
    for case in cases:
        if include_originals and case.id not in dataset.read_errors:
            builder.add_original(case)
        for _, planned in sorted(samples_by_host.get(case.id, {}).items()):
            builder.add_sample(case, planned)
    if was_retained:
        decisions = replace(
            decisions,
            notices=[*decisions.notices, *retention.report_unused_hosts(decisions, samples_by_host)],
        )
    origins = {sample.id: sample.origins for sample in builder.samples if sample.origins}
    splits = decisions.folds.build_splits(dataset.lineage.origins | origins)
    plan = Plan(
        root=dataset.root,
        header=replace(header, records=len(builder.samples), rejected=rejected),
        samples=builder.samples,
        files=builder.list_other_files(splits),
        estimated_sizes=builder.sizes,
        # Unless mixing sets the order, render in reverse analysis order, so that the cases decoded last are
        # still cached.
        host_ids=list(decisions.donor_pools or (case.id for case in reversed(cases))),
        max_case_bytes=dataset.max_case_bytes,
        failures=dataset.read_errors,
    )
    return PlannedRun(plan, decisions, splits)


def estimate_min_bytes(decisions: Decisions) -> int:
    """Return a low estimate of the new samples' size from a few trials. Sampling all can take minutes."""
    tasks = make_sampling_tasks(decisions)
    trial_tasks = (tasks[index * len(tasks) // TRIAL_SAMPLE_COUNT] for index in range(TRIAL_SAMPLE_COUNT))
    size_ratios = [
        math.prod(sampled.shape) / task.stats.grid.voxel_count
        for index, task in enumerate(trial_tasks)
        if (sampled := replace(task, donor_pool=None).run_attempt(index, 0, {}, Caches()))
    ]
    total_bytes = sum(
        len(task.sample_indices) * _estimate_case_bytes(decisions.dataset, task.stats.id) for task in tasks
    )
    return int(total_bytes * min(size_ratios, default=bool(decisions.donor_pools)))


def _estimate_case_bytes(dataset: Dataset, case_id: str) -> int:
    """Estimate the size in OUT of one sample of a case."""
    inputs = dataset.inventory.inputs
    return sum(
        inputs.digests[path].size
        * (PNG_TO_JPEG_SIZE_RATIO if path.lower().endswith((".jpg", ".jpeg")) else 1)
        for path in inputs.case_hashes[case_id]
    )


class _PlanBuilder:
    def __init__(self, decisions: Decisions, source_keys: dict[str, str]) -> None:
        self._dataset, self._layout, self._folds = decisions.dataset, decisions.layout, decisions.folds
        self._mix_request, self._source_keys = decisions.request.options.mix, source_keys
        self._estimate_bytes = functools.cache(functools.partial(_estimate_case_bytes, decisions.dataset))
        self._output_cases: list[OutputCase] = []
        self._sidecars: OtherFiles = {}
        self.samples: list[Sample] = []
        self.sizes: dict[str, int] = {}  # by sample id, an estimate of its bytes on disk

    def add_original(self, case: CaseFiles) -> None:
        paths = self._layout.locate_original(case)
        self._add_case(case, self._build_case(case, case.id, (case.id,), paths, NO_STEPS), paths, 1)

    def compute_sample_key(self, host: CaseFiles, planned: PlannedSample) -> str:
        return self._build_sample(host, planned)[0].key

    def _build_sample(self, host: CaseFiles, planned: PlannedSample) -> tuple[Sample, CasePaths]:
        suffix = sample_names.format_suffix(planned.sample_index, is_mixed=bool(planned.donor))
        sample_id, sources = host.id + suffix, (host.id, planned.donor) if planned.donor else (host.id,)
        paths = self._layout.locate_sample(host, suffix, planned.steps)
        mix_mask_path = None
        if planned.donor and self._mix_request and self._mix_request.save_regions:
            _, extension = formats.split_extension(next(iter(paths.labels.values())))
            mix_mask_path = f"{REGIONS_DIRECTORY}/{sample_id}{extension}"
        sample = self._build_case(host, sample_id, sources, paths, planned.steps, mix_mask_path)
        return replace(sample, outlier_score=planned.outlier_score), paths

    def add_sample(self, host: CaseFiles, planned: PlannedSample) -> None:
        size_ratio = planned.voxel_count / self._dataset.stats[host.id].grid.voxel_count
        self._add_case(host, *self._build_sample(host, planned), size_ratio)

    def list_other_files(self, splits: Splits) -> OtherFiles:
        """Return the files that belong to no case. Text replaces a copy with the same lower-case path."""
        files = self._layout.list_other_files(self._output_cases, self._sidecars)
        if splits:
            files[SPLITS_FILE] = format_json(splits)
        text_paths = {path.lower() for path, content in files.items() if isinstance(content, str)}
        return {
            path: files[path]
            for path in sorted(files)
            if isinstance(files[path], str) or path.lower() not in text_paths
        }

    def _build_case(
        self,
        host: CaseFiles,
        case_id: str,
        sources: tuple[str, ...],
        paths: CasePaths,
        steps: Raw,
        mix_mask_path: str | None = None,
    ) -> Sample:
        known_origins = self._dataset.lineage.origins
        origins = tuple(
            dict.fromkeys(origin for source in sources for origin in known_origins.get(source, ()))
        )
        sample = Sample(
            id=case_id,
            sources=sources,
            images=paths.images,
            labels=paths.labels,
            masks=paths.masks,
            steps=steps,
            origins=origins,
            mix_mask_path=mix_mask_path,
            file_copies=paths.copies,
            split=host.split,
            statistics=None if host.split == TRAIN else (),
        )
        key = compute_record_key(sample, [self._source_keys[source] for source in sources])
        return replace(sample, key=key)

    def _add_case(self, host: CaseFiles, sample: Sample, paths: CasePaths, size_ratio: float) -> None:
        case_id, origins = sample.id, sample.origins
        self.samples.append(sample)
        fold_indices = set(map(self._folds.fold_indices.get, origins))
        self._output_cases.append(
            OutputCase(
                case_id,
                host,
                paths.paths,
                is_sample=origins not in ((), (case_id,)),
                fold_splits=self._folds.list_case_splits(case_id, origins),
                fold=next(iter(fold_indices)) if len(fold_indices) == 1 else None,
                spans_folds=len(fold_indices) > 1,
            )
        )
        self._sidecars |= paths.sidecars
        self.sizes[case_id] = int(self._estimate_bytes(host.id) * size_ratio)


def _make_header(decisions: Decisions, cases: list[CaseFiles], request_key: str) -> ManifestHeader:
    """Return the manifest's header, without its record count and its file entries."""
    request, dataset, render_options = decisions.request, decisions.dataset, decisions.render_options
    lineage, digests = dataset.lineage, dataset.inventory.inputs.digests
    image_stats = {case_id: stats.image_stats for case_id, stats in dataset.stats.items()}
    storages = [dataset.storage[case.id] for case in cases if case.id in dataset.storage]
    return ManifestHeader(
        format=FORMAT,
        versions=get_versions(),
        seed=request.seed,
        options=serialization.serialize_run_options(request.options),
        recipe=serialization.serialize_recipe(request.recipe),
        inputs=tuple(InputEntry(path, digest.sha256, digest.size) for path, digest in digests.items()),
        key=request_key,
        style=serialization.serialize_render_options(render_options),
        mix=render_options.mix,
        conversion=decisions.layout.conversion,
        cases={case.id: serialization.serialize_source(case, image_stats.get(case.id)) for case in cases},
        repairs={path: repair for storage in storages for path, repair in storage.repairs.items()},
        patients=lineage.patients,
        held_out=lineage.held_out,
        evidence=lineage.evidence,
        categories=lineage.categories,
        twins=lineage.near_duplicates,
        held_back=dataset.excluded_ids,
        folds=decisions.folds.fold_by_patient,
        records=0,
        reading=serialization.serialize_decode_options(dataset.analysis.labels.options),
        has_instances=decisions.has_instances,
    )
