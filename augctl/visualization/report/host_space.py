"""Undo the spatial steps of samples on their statistics, so that they can be compared with their hosts'."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Raw, Struct

from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.grid import Vector
from augctl.core.grouping import group_by_key
from augctl.io.case_reader import read_labels
from augctl.output.step_codec import decode_steps
from augctl.parallel.pool import Pool
from augctl.pipeline.render import compose_geometry
from augctl.visualization.report.model import CaseSource, ReportCase, Subject

REGRIDDING_OPERATIONS = {"crop", "resample"}


class HostView(Struct, frozen=True):
    """A sample's classes in the space of its host."""

    centroids: list[Vector]  # in the order of its statistics, as (x, y, z) fractions of the host's grid
    volume_factor: float  # by which its affine steps multiply a volume
    is_mirrored: bool


class _Task(Struct, frozen=True):
    source: CaseSource  # of the host or, if that is not available, of one of its samples
    is_host: bool
    samples: list[tuple[Raw, list[Vector]]]  # the steps and the centroids of each


def map_to_hosts(samples: Sequence[ReportCase], subject: Subject, pool: Pool) -> list[HostView | None]:
    """Return the view of each of `samples`, or None if the grid of its host is unknown."""
    readable = (sample for sample in samples if sample.statistics)
    groups = group_by_key(readable, lambda sample: sample.source_ids[0])
    tasks = [
        _Task(
            subject.originals.get(host_id, group[0]).source,
            host_id in subject.originals,
            [(sample.steps, [summary.centroid for summary in sample.statistics]) for sample in group],
        )
        for host_id, group in groups.items()
    ]
    results = pool.map_tasks(_map_samples, tasks, list[HostView], subject.case_bytes)
    views = {
        sample: view
        for group, group_views in zip(groups.values(), results, strict=True)
        for sample, view in zip(group, group_views, strict=False)
    }
    return list(map(views.get, samples))


def _map_samples(task: _Task, caches: Caches) -> list[HostView]:
    """Return the view of every sample of `task`, or of none."""
    sample_steps = [decode_steps(steps) for steps, _ in task.samples]
    if not task.is_host and any(step.op in REGRIDDING_OPERATIONS for steps in sample_steps for step in steps):
        return []
    try:
        grid = read_labels(Path(task.source.root), task.source.files, Caches()).case.grid
    except DataError:
        return []
    shape, views = np.reshape(grid.shape, (3, 1)), []
    for steps, (_, centroids) in zip(sample_steps, task.samples, strict=True):
        geometry = compose_geometry(grid, steps)
        points = np.transpose(centroids)[::-1] * np.reshape(geometry.shape, (3, 1)) - 0.5
        source_fractions = (geometry.map_to_source(points) + 0.5) / shape
        views.append(
            HostView(
                source_fractions[::-1].T.tolist(),
                float(np.prod(geometry.regrid.scale) / abs(np.linalg.det(geometry.affine))),
                geometry.is_mirrored,
            )
        )
    return views
