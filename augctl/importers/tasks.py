"""The two tasks of a worker: rasterize a case's structures, and write its files to a scratch directory."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from augctl.core.cache import Caches
from augctl.core.errors import UnreadableError
from augctl.core.grid import Grid, Shape
from augctl.importers.classes import OutputClass, merge_layers
from augctl.importers.model import NIFTI, PNG, OutputImage, SourceCase, make_header
from augctl.importers.runs import RunPainter, Runs, pack_runs, unpack_runs
from augctl.io.formats.base import Header
from augctl.output.atomic_files import PendingFiles
from augctl.parallel.pool import Pool

ITEM_BYTES = 2**17  # Converting this much takes about as long as one of the pool's work items.
CHUNK_BYTES = 2**20  # A chunk of this size stays in the processor's cache while it is hashed and compressed.


class RasterizedCase(Struct, frozen=True):
    shape: Shape = (0, 0, 0)
    structures: dict[str, bytes] = {}  # the packed runs of each that has a voxel, by name
    empty_names: list[str] = []
    skipped_shapes: list[str] = []
    warnings: list[str] = []
    is_complete: bool = False
    error: str = ""


class WriteTask[C: SourceCase](Struct, frozen=True):
    case: C
    case_id: str
    label_shape: Shape
    classes: dict[int, bytes] | None  # the packed runs by class id; None if the dataset has no labels


class WriteSettings(Struct, frozen=True):
    root: Path
    scratch_directory: str
    classes: list[OutputClass]
    has_overlaps: bool


class WrittenCase(Struct, frozen=True):
    files: dict[str, tuple[str, str]] = {}  # the temporary path and the SHA-256, by path in DATA
    error: str = ""


def map_cases[T, R](
    pool: Pool,
    function: Callable[[T, Caches], R],
    tasks: Sequence[T],
    cases: Sequence[SourceCase],
    result_type: type[R],
    label: str,
    task_type: Any = None,
) -> list[R]:
    """Run a task for each of `cases`.

    Cases share no voxels, and parsing holds the GIL, so even large ones are presented to the pool as many
    small work items, for which it uses processes. Their size still limits the number of workers.
    """
    pool.get_worker_count(max((case.decoded_bytes for case in cases), default=0))
    item_count = sum(1 + case.decoded_bytes // ITEM_BYTES for case in cases)
    return list(pool.map_tasks(function, tasks, result_type, 0, item_count, label, task_type))


def rasterize_case(root: Path, case: SourceCase, caches: Caches) -> RasterizedCase:
    try:
        if case.error:
            raise UnreadableError(f"{root / case.location}: {case.error}")
        labels = case.read_labels(root, caches)
    except UnreadableError as error:
        return RasterizedCase(error=str(error))
    structures = merge_layers(labels.layers, labels.warnings)
    return RasterizedCase(
        labels.shape,
        {name: pack_runs(runs) for name, runs in structures.items() if len(runs)},
        [name for name, runs in structures.items() if not len(runs)],
        labels.skipped_shapes,
        labels.warnings,
        labels.is_complete,
    )


def write_case(settings: WriteSettings, task: WriteTask[SourceCase], caches: Caches) -> WrittenCase:
    files = PendingFiles(settings.scratch_directory, caches)
    suffixes = iter([f"_{name}" for name in task.case.channel_names] or [""])
    try:
        for image in task.case.read_images(settings.root, caches):
            _write_image(image, f"images/{task.case_id}{next(suffixes)}{image.extension}", files)
            grid, extension = image.header.grid, image.extension
            del image  # The next channel needs the memory.
        if task.classes is not None:
            is_volume = extension == NIFTI or task.label_shape[0] > 1
            _write_labels(settings, task, grid if is_volume else Grid(task.label_shape), is_volume, files)
    except UnreadableError as error:
        return WrittenCase(error=str(error))
    finally:
        for file in files.by_path.values():
            file.file.close()
    return WrittenCase(files.list_hashes())


def _list_chunks(header: Header) -> list[tuple[int, int]]:
    depth, *slice_shape = header.grid.shape
    step = max(1, CHUNK_BYTES // (math.prod(slice_shape) * header.dtype.itemsize))
    return [(start, min(start + step, depth)) for start in range(0, depth, step)]


def _write_image(image: OutputImage, path: str, files: PendingFiles) -> None:
    if isinstance(image.content, bytes):
        files.create(path).write(image.content)
        return
    writer = image.header.create_writer(path, files)
    for frame_index, frame in enumerate(image.content):
        for start, stop in _list_chunks(image.header):
            writer.add_chunk(frame_index, frame[start:stop])
    writer.finish_file()


def _write_labels(
    settings: WriteSettings, task: WriteTask[SourceCase], grid: Grid, is_volume: bool, files: PendingFiles
) -> None:
    runs_by_id = {class_id: unpack_runs(data) for class_id, data in (task.classes or {}).items()}
    maps: dict[str, Mapping[int, Runs]] = {f"labels/{task.case_id}": runs_by_id}
    dtype = np.result_type(
        np.uint8, *(np.min_scalar_type(entry.id) for entry in settings.classes[:1] + settings.classes[-1:])
    )
    if settings.has_overlaps:
        dtype = np.dtype(np.uint8)
        maps = {
            f"labels/{task.case_id}/{entry.file_stem}": {1: runs_by_id[entry.id]}
            if entry.id in runs_by_id
            else {}
            for entry in settings.classes
        }
    extension = PNG if not is_volume and dtype in (np.uint8, np.uint16) else NIFTI
    header, slice_size = make_header(grid, dtype, 1, extension), math.prod(grid.shape[1:])
    for stem, runs_by_value in maps.items():
        painter, writer = RunPainter(runs_by_value, dtype), header.create_writer(stem + extension, files)
        for start, stop in _list_chunks(header):
            writer.add_chunk(0, painter.decode_chunk(start * slice_size, (stop - start, *grid.shape[1:], 1)))
        writer.finish_file()
        files.close(stem + extension)
