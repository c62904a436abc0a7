"""Samples that are rendered in memory on access, and never written to disk."""

import bisect
import itertools
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec

from augctl.core.cache import DEFAULT_LIMITS, PAIR_LIMITS, Caches
from augctl.core.options import RenderOptions
from augctl.core.sample_names import format_suffix
from augctl.core.source import Source
from augctl.core.step import MixStep, Step
from augctl.dataset.model import Dataset
from augctl.io.source_files import SourceFiles
from augctl.mixing.sampling import DonorAlignments
from augctl.output.step_codec import encode_steps
from augctl.parallel import blas
from augctl.pipeline.render import render_sample
from augctl.workflows import summary
from augctl.workflows.arrays import CaseArrays, Cases, build_case_arrays
from augctl.workflows.decisions import make_decisions
from augctl.workflows.job import Job
from augctl.workflows.request import Request
from augctl.workflows.sampling import SamplingTask, make_too_few_samples_error, sample_all_hosts

PREFITTED_MIXES_PER_HOST = 4


@dataclass(frozen=True)
class _HostSamples:
    """The state from which one host's steps are sampled again, as storing them takes a kilobyte per sample.

    `attempts` has the index of each sample's accepted attempt. Fitted mixes are too slow to sample all in
    advance, and never repeat. For them, `attempts` covers only the first samples, and the others search for
    their attempt on access.
    """

    task: SamplingTask
    attempts: array[int]
    alignments: DonorAlignments


class _SampleRenderer:
    def __init__(
        self, hosts: list[_HostSamples], sources: dict[str, SourceFiles], options: RenderOptions
    ) -> None:
        self._hosts, self._sources, self._options = hosts, sources, options
        self._start_indices = [0, *itertools.accumulate(len(host.task.sample_indices) for host in hosts)]
        self._caches = Caches()

    def __len__(self) -> int:
        return self._start_indices[-1]

    @blas.limit_to_one_thread()
    def generate_steps(self, index: int) -> tuple[str, str, list[Step]]:
        """Return the sample id, the host id and the steps of the sample at `index`."""
        host_index = bisect.bisect_right(self._start_indices, index) - 1
        host, offset = self._hosts[host_index], index - self._start_indices[host_index]
        task, sample_index = host.task, host.task.sample_indices[offset]
        if offset < len(host.attempts):
            sampled = task.run_attempt(sample_index, host.attempts[offset], host.alignments, self._caches)
        else:
            accepted = task.find_valid_attempt(sample_index, (), host.alignments, self._caches, Counter())
            _, sampled = accepted or (0, None)
        if not sampled:
            raise make_too_few_samples_error(task, offset)
        return (
            task.stats.id + format_suffix(sample_index, is_mixed=bool(task.get_mix_number(sample_index))),
            task.stats.id,
            sampled.steps,
        )

    @blas.limit_to_one_thread()
    def __call__(self, index: int) -> CaseArrays:
        sample_id, host_id, steps = self.generate_steps(index)
        limits = PAIR_LIMITS if self._options.mix else DEFAULT_LIMITS

        def open_source(case_id: str) -> Source:
            return self._sources[case_id].to_source(self._caches, limits)

        rendering = render_sample(host_id, steps, open_source, self._options)
        return build_case_arrays(sample_id, rendering.grid, rendering.host.images, rendering.chunks)


class Samples(Cases):
    """A lazy sequence of new samples, in manifest order. It can be pickled, which omits its caches."""

    def __init__(self, renderer: _SampleRenderer) -> None:
        super().__init__(renderer, range(len(renderer)))
        self._renderer = renderer

    def record(self, index: int) -> dict[str, Any]:
        """Return a sample's `id`, `sources` and `steps` as in a manifest, without rendering it."""
        sample_id, host_id, steps = self._renderer.generate_steps(self._indices[index])
        donor_ids = [step.donor for step in steps if isinstance(step, MixStep)]
        stored_steps = msgspec.json.decode(encode_steps(steps))
        return {"id": sample_id, "sources": [host_id, *donor_ids], "steps": stored_steps}


def plan_samples(job: Job, dataset: Dataset, request: Request) -> Samples:
    """Sample the steps in advance, so that duplicates are rejected and errors raised before training."""
    request.count_samples(len(dataset.training_cases))
    decisions = make_decisions(dataset, request, job.pool, {})
    decisions, results = sample_all_hosts(decisions, job.pool, max_fitted_mixes=PREFITTED_MIXES_PER_HOST)
    hosts = [
        _HostSamples(task, array("H", (planned.attempt for planned in result.samples)), result.alignments)
        for task, result in results
    ]
    job.notify_all(summary.summarize_dataset(decisions))
    sources = {case.id: dataset.get_source(case.id) for case in dataset.training_cases}
    return Samples(_SampleRenderer(hosts, sources, decisions.render_options))
