"""Measure the cases that have no valid recorded statistics, and rank the alignment of labels."""

from collections.abc import Collection, Mapping, Sequence
from copy import replace

from msgspec import Struct

from augctl.analysis.alignment import MIN_CASES, AlignmentTest
from augctl.analysis.class_summary import ClassSummary, SummaryOptions, summarize_case
from augctl.analysis.edges import EdgeSample, sample_edges
from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.grid import find_nonsingleton_axes
from augctl.core.grouping import group_by_key
from augctl.core.statistics import ImageStats
from augctl.dataset.alignment_checks import list_worst_ranks
from augctl.parallel.pool import Pool
from augctl.visualization.report.model import CaseSource, ReportCase


class _Task(Struct, frozen=True):
    source: CaseSource
    options: SummaryOptions
    samples_edges: bool
    is_host: bool  # whether the case is cached, as it is plotted beside its samples


class _Result(Struct, frozen=True):
    statistics: tuple[ClassSummary, ...] = ()
    edges: EdgeSample | None = None
    error: str = ""


def measure_cases(
    cases: Sequence[ReportCase],
    edge_ids: Collection[str],
    options: SummaryOptions,
    case_bytes: int,
    pool: Pool,
) -> tuple[dict[ReportCase, ReportCase], dict[str, EdgeSample]]:
    """Return each of `cases` with its statistics or its error, and the edges of those in `edge_ids`."""
    pending = [case for case in cases if not case.statistics or case.id in edge_ids]
    tasks = [_Task(case.source, options, case.id in edge_ids, not case.source_ids) for case in pending]
    results = pool.map_tasks(_measure_case, tasks, _Result, case_bytes, label="measuring")
    measured, edges = {case: case for case in cases}, {}
    for case, result in zip(pending, results, strict=True):
        measured[case] = replace(case, statistics=case.statistics or result.statistics, error=result.error)
        if result.edges:
            edges[case.id] = result.edges
    return measured, edges


def _measure_case(task: _Task, caches: Caches) -> _Result:
    try:
        case = task.source.load_case(caches if task.is_host else None)
    except DataError as error:
        return _Result(error=str(error))
    stats = ImageStats(task.source.locate_channels(case), (False, False, False))
    options = replace(task.options, has_instances=False) if task.source.merges_instances else task.options
    return _Result(summarize_case(case, stats, options), sample_edges(case) if task.samples_edges else None)


def rank_alignment(edges: Mapping[str, EdgeSample], patients: Mapping[str, str]) -> list[tuple[str, float]]:
    """Return the id and the rank of the cases whose labels align worst, as `inspect` ranks them."""
    groups = group_by_key(edges, lambda case_id: len(find_nonsingleton_axes(edges[case_id].shape)))
    case_ids = max(groups.values(), key=len, default=[])
    if len(case_ids) < MIN_CASES:
        return []
    group_ids = [patients.get(case_id, case_id) for case_id in case_ids]
    return list_worst_ranks(AlignmentTest([edges[case_id] for case_id in case_ids], group_ids), case_ids)
