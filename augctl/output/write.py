"""The worker task that renders samples of one host and writes them to OUT."""

import os
import platform
import threading
from collections.abc import Iterator
from copy import replace

import numpy as np
from msgspec import UNSET, Struct

from augctl.analysis.class_summary import ClassSummary, SummaryOptions, summarize_batch
from augctl.analysis.label_runs import LabelRuns
from augctl.analysis.lesion_crop import get_lesion_crop
from augctl.core.cache import DEFAULT_LIMITS, PAIR_AND_COPY_LIMITS, PAIR_LIMITS, Caches
from augctl.core.case import LABEL, Chunk
from augctl.core.errors import CaseError
from augctl.core.options import RenderOptions
from augctl.core.source import Source
from augctl.discovery.tree import WORK_DIRECTORY
from augctl.io.source_files import SourceFiles
from augctl.ops.mix.carvemix_step import CarveMix
from augctl.ops.patch import MIX_MASK_NAME
from augctl.output import journal
from augctl.output.atomic_files import OutputPaths, PendingFiles, write_atomically
from augctl.output.label_files import StructureMaps
from augctl.output.sample import Sample
from augctl.output.sample_files import get_output_files
from augctl.output.schema import ConversionEntry, Record
from augctl.output.step_codec import decode_steps
from augctl.pipeline.render import Rendering, render_sample

MAX_BATCHED_CASE_BYTES = 2**20  # decoded size


class WriteTask(Struct, frozen=True):
    root: str  # DATA's directory
    output_paths: OutputPaths
    options: RenderOptions
    summary_options: SummaryOptions
    conversion: ConversionEntry | None
    sources: dict[str, SourceFiles]  # the host and the donors by case id; empty if the host is only copied
    samples: tuple[Sample, ...]

    def render_sample(self, sample: Sample, caches: Caches) -> Rendering:
        steps = decode_steps(sample.steps)
        mix_options = self.options.mix
        carve_step = steps[0] if steps and isinstance(steps[0], CarveMix) else None
        if not (mix_options and steps):
            limits = DEFAULT_LIMITS
        elif steps == [carve_step]:
            limits = PAIR_LIMITS
        else:
            limits = PAIR_AND_COPY_LIMITS

        def open_source(case_id: str) -> Source:
            return self.sources[case_id].to_source(caches, limits)

        if mix_options and carve_step and not carve_step.pieces:
            # This host is a donor to the next ones, so cache its lesion while the case is decoded.
            get_lesion_crop(open_source(sample.host), mix_options)
        return render_sample(sample.host, steps, open_source, self.options, bool(sample.mix_mask_path))


class WriteResult(Struct, frozen=True):
    records: list[Record]
    failures: dict[str, str]  # error messages by host id


type Batch = list[tuple[Sample, Rendering | None]]  # A sample that is only copied has no rendering.


def write_samples(task: WriteTask, caches: Caches) -> WriteResult:
    """Write and journal the samples of `task`. A `CaseError` ends the task, and is returned as a failure."""
    records: list[Record] = []
    worker_id = f"{platform.node()}-{os.getpid()}-{threading.get_ident()}"
    journal_path = f"{task.output_paths.scratch_directory}/{worker_id}{journal.WORKER_JOURNAL_SUFFIX}"
    try:
        for batch in _render_batches(task, caches):
            batch_records = _write_batch(task, batch, caches)
            with task.output_paths.report_write_errors(WORK_DIRECTORY):
                journal.append_entry(journal_path, journal.JournalEntry(records=batch_records))
            records += batch_records
    except CaseError as error:
        return WriteResult(records, {task.samples[0].host: str(error)})
    return WriteResult(records, {})


def _render_batches(task: WriteTask, caches: Caches) -> Iterator[Batch]:
    """Yield the samples of a small case as one batch, and those of a large case one at a time.

    Batching keeps each phase's code in the processor's cache, which matters when a sample takes a
    millisecond. The yielded list is cleared when the generator resumes.
    """
    batch: Batch = []
    for sample in task.samples:
        rendering = task.render_sample(sample, caches) if sample.needs_rendering else None
        batch.append((sample, rendering))
        if sample is task.samples[-1] or (rendering and rendering.host.nbytes > MAX_BATCHED_CASE_BYTES):
            del rendering
            yield batch
            batch.clear()  # A large mix's arrays must be freed before the next one's are allocated.


def _write_batch(task: WriteTask, batch: Batch, caches: Caches) -> list[Record]:
    samples = [sample for sample, _ in batch]
    unverified_paths = [path for sample in samples for path in sample.unverified_paths]
    with write_atomically(task.output_paths, samples[0].images[0], caches, unverified_paths) as pending_files:
        written = [_write_and_measure(task, sample, rendering, pending_files) for sample, rendering in batch]
    measured = iter(summarize_batch([runs for _, runs in written if runs], task.summary_options))
    return [
        _build_record(sample, checksums, next(measured) if runs else sample.statistics or (), pending_files)
        for sample, (checksums, runs) in zip(samples, written, strict=True)
    ]


def _write_and_measure(
    task: WriteTask, sample: Sample, rendering: Rendering | None, pending_files: PendingFiles
) -> tuple[dict[str, int | None], LabelRuns | None]:
    """Return the result of `_write_sample` and, unless `sample` has statistics already, its label's runs."""
    if sample.statistics is not None:
        return _write_sample(task, sample, rendering, pending_files), None
    source, background = task.sources[sample.host], task.summary_options.background
    if not rendering:  # The samples of this host come next, so it is decoded only once.
        limits = PAIR_LIMITS if task.options.mix else DEFAULT_LIMITS
        case = source.to_source(pending_files.caches, limits).load_case()
        return _write_sample(task, sample, None, pending_files), LabelRuns.from_case(
            case, source.stats, background
        )
    runs = LabelRuns(rendering.grid, source.stats, background)

    def measure_chunk(chunk: Chunk) -> Chunk:
        label = chunk.labels[LABEL]
        if rendering.has_soft_label:  # Its values are fractions of the one foreground class.
            foreground_id = max({*rendering.class_ids} - {background}, default=background)
            label = np.where(label >= 0.5, foreground_id, background)
        runs.add_chunk(label, chunk.images)
        return chunk

    measured = replace(rendering, chunks=map(measure_chunk, rendering.chunks))
    return _write_sample(task, sample, measured, pending_files), runs


def _write_sample(
    task: WriteTask, sample: Sample, rendering: Rendering | None, pending_files: PendingFiles
) -> dict[str, int | None]:
    """Write the files of `sample`, and return the CRC-32 of their voxels by path, or None if unknown."""
    earlier_file_count = len(pending_files.by_path)
    for path, copy in sample.file_copies.items():
        pending_files.copy_file(path, task.root, copy)
    checksums = {path: copy.crc32 for path, copy in sample.file_copies.items()}
    if rendering:
        checksums |= _write_rendered_files(task, sample, rendering, pending_files)
    paths = list(pending_files.by_path)[earlier_file_count:]
    for path in paths:
        pending_files.by_path[path].file.close()
    return dict.fromkeys(paths) | checksums


def _build_record(
    sample: Sample,
    checksums: dict[str, int | None],
    statistics: tuple[ClassSummary, ...],
    pending_files: PendingFiles,
) -> Record:
    entries = {
        path: pending_files.build_entry(path, crc32, sample.file_copies.get(path))
        for path, crc32 in checksums.items()
    }
    labels, masks = (
        tuple(replace(entries.pop(path), name=name) for name, path in paths.items())
        for paths in (sample.labels, sample.masks)
    )
    has_named_labels = any(sample.labels)
    return Record(
        id=sample.id,
        sources=sample.sources,
        images=tuple(entries.pop(path) for path in sample.images),
        label=UNSET if has_named_labels else next(iter(labels), None),
        labels=labels if has_named_labels else (),
        masks=masks,
        region=entries.pop(sample.mix_mask_path) if sample.mix_mask_path else None,
        parts=tuple(entries.values()),
        steps=sample.steps,
        key=sample.key,
        origins=sample.origins,
        split=sample.split,
        outlier_score=sample.outlier_score,
        statistics=statistics,
    )


def _write_rendered_files(
    task: WriteTask, sample: Sample, rendering: Rendering, pending_files: PendingFiles
) -> dict[str, int]:
    """Write the files of `sample` that are not copies, and return the CRC-32 of their voxels by path."""
    source = task.sources[sample.host]
    stored = source.load_stored_case(pending_files.caches)
    files = get_output_files(stored, source.stats, rendering, task.conversion)
    streamed_files = dict(zip(sample.images, files.images, strict=True))
    if files.label:
        streamed_files |= dict.fromkeys(sample.labels.values(), files.label)
    streamed_files |= {
        path: files.masks[name]
        for name, path in (*sample.masks.items(), (MIX_MASK_NAME, sample.mix_mask_path))
        if path
    }
    writers = [
        (path, file, file.header.create_writer(path, pending_files))
        for path, file in streamed_files.items()
        if path not in sample.file_copies
    ]
    structure_chunks = []
    for chunk in rendering.chunks:
        for _, file, writer in writers:
            for frame_index, voxels in enumerate(file.extract_frames(chunk)):
                writer.add_chunk(frame_index, voxels)
        if files.structures:
            structure_chunks.append(StructureMaps.from_chunk(chunk))
    checksums = {path: writer.finish_file() for path, _, writer in writers}

    # To bound memory use, structure files are written one at a time from the few maps that hold them all.
    for label, structure in zip(source.files.labels, files.structures, strict=False):
        if (path := sample.labels.get(label.name, "")) and path not in sample.file_copies:
            writer = structure.header.create_writer(path, pending_files)
            for maps in structure_chunks:
                for frame_index, voxels in enumerate(structure.extract_frames(maps)):
                    writer.add_chunk(frame_index, voxels)
            checksums[path] = writer.finish_file()
            pending_files.close(path)
    return checksums
