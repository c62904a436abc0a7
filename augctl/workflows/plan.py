"""The plan that a run or a replay writes: every case of OUT with its steps, and every other file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from augctl.io import formats
from augctl.io.source_files import SourceFiles
from augctl.output import serialization
from augctl.output.atomic_files import OutputPaths
from augctl.output.sample import FileCopy, Sample
from augctl.output.schema import ManifestHeader, SourceEntry
from augctl.output.write import WriteTask


@dataclass(frozen=True)
class Plan:
    """The contents of OUT. Rendering uses only what `header` records, so a replay equals its run."""

    root: Path  # DATA's directory
    header: ManifestHeader
    samples: list[Sample]  # in manifest order
    files: dict[str, FileCopy | str]  # by path, the source or the text of each file that belongs to no case
    estimated_sizes: dict[str, int]  # bytes on disk, by sample id
    host_ids: list[str]  # in rendering order
    max_case_bytes: int  # decoded size
    failures: dict[str, str]  # error messages by case id
    is_partial: bool = False  # If True, files of OUT that are not in the plan are kept.

    def make_write_tasks(
        self, output_paths: OutputPaths, samples: Sequence[Sample], batch_size: int
    ) -> Iterator[WriteTask]:
        """Yield tasks of up to `batch_size` samples of one host, so that one large case can use all cores."""
        header, hashes = self.header, {file.path: file.sha256 for file in self.header.inputs}
        root, options = str(self.root), serialization.deserialize_render_options(header)
        summary_options = serialization.deserialize_summary_options(header)
        samples_by_host: dict[str, list[Sample]] = {host_id: [] for host_id in self.host_ids}
        for sample in samples:
            samples_by_host.setdefault(sample.host, []).append(sample)
        sources = {}
        for case_id in {case_id for sample in samples for case_id in sample.sources}:
            if stats_entry := (entry := header.cases[case_id]).image_stats:
                source_hashes = {path: hashes[path] for path in list_source_paths(entry, self.root)}
                files = serialization.deserialize_source(entry, header.reading, source_hashes)
                stats = serialization.deserialize_image_stats(stats_entry)
                sources[case_id] = SourceFiles(root, files, stats)
        for host_samples in samples_by_host.values():
            host_samples.sort(key=lambda sample: sample.sources)
            for batch in batched(host_samples, batch_size, strict=False):
                source_ids = (case_id for sample in batch for case_id in sample.sources)
                batch_sources = {case_id: sources[case_id] for case_id in source_ids if case_id in sources}
                yield WriteTask(
                    root, output_paths, options, summary_options, header.conversion, batch_sources, batch
                )


def list_source_paths(entry: SourceEntry, root: Path) -> list[str]:
    """Return the path of every file that a case is read from, including detached voxel files."""
    return [part for path in filter(None, entry.paths) for part in formats.list_image_files(root, path)]
