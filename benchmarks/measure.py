"""Measure the wall time and peak memory of augctl as a separate process."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

AUGCTL_PATH = Path(sys.executable).with_name("augctl")
ROUND_COUNT = 2
RECIPE_STEPS = {
    "warp": '{op="rotate"}, {op="scale"}, {op="elastic"}, {op="gamma"}',
    "rigid": '{op="flip", p=0.5}, {op="rot90", p=0.75}, {op="shift"}',
    "colour": '{op="flip", axes=["x"], p=0.5}, {op="blur"}, {op="hue_saturation"}, {op="brightness"},'
    ' {op="contrast"}, {op="gamma"}',
}


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float  # This covers the process and its workers, and counts shared pages once.
    cpu_seconds: float  # This covers the workers too.


def print_row(title, *cells):
    texts = (f"{cell:>12.2f}" if isinstance(cell, float) else f"{cell:>12}" for cell in cells)
    print(f"{title:<34}{''.join(texts)}", flush=True)


def measure_run(*arguments, track_memory=False, env=None, program=AUGCTL_PATH):
    """Run `program` once, and exit if it fails. The peak memory is 0 without `track_memory`."""
    start, peak_bytes = time.perf_counter(), 0
    command = [program, *map(str, arguments)]
    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=stderr, env=os.environ | (env or {})
        )
        while track_memory and psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE:
            try:
                parent = psutil.Process(process.pid)
                usages = [member.memory_full_info() for member in (parent, *parent.children())]
                peak_bytes = max(peak_bytes, sum(getattr(usage, "pss", usage.rss) for usage in usages))
            except psutil.Error:  # A worker has just exited.
                continue
            time.sleep(0.02)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            stderr.seek(0)
            sys.exit(stderr.read().decode())
    return Measurement(time.perf_counter() - start, peak_bytes / 1e6, usage.ru_utime + usage.ru_stime)


def measure_clean_run(output_directory, *arguments, **options):
    """Remove `output_directory`, and then run augctl once."""
    shutil.rmtree(output_directory, ignore_errors=True)
    return measure_run(*arguments, **options)


def measure_concurrent_runs(output_directory, run_count, *arguments):
    """Start `run_count` clean runs at once, each into its own subdirectory, and return the slowest."""
    shutil.rmtree(output_directory, ignore_errors=True)

    def measure_one_run(index):
        return measure_run(
            *(value / str(index) if value == output_directory else value for value in arguments)
        )

    with ThreadPoolExecutor(run_count) as executor:
        return max(executor.map(measure_one_run, range(run_count)))


def time_best_run(output_directory, *arguments):
    """Return the seconds of the fastest of `ROUND_COUNT` clean runs. The first also fills the caches."""
    return min(measure_clean_run(output_directory, *arguments).seconds for _ in range(ROUND_COUNT))


def time_writing(output_directory):
    """Return the seconds that one core takes to compress, hash and rewrite the output files from memory."""
    from augctl.core.cache import Caches
    from augctl.io import formats
    from augctl.output.atomic_files import OutputPaths, write_atomically
    from augctl.pipeline.render import CHUNK_VOXELS

    paths = [path for path in sorted(output_directory.glob("*/*")) if formats.split_extension(path.name)[1]]
    scratch_directory = output_directory / ".augctl"
    scratch_directory.mkdir()
    output_paths = OutputPaths(str(output_directory), str(scratch_directory))
    seconds, caches = 0, Caches()
    for path in paths:
        image = formats.read_image(path)
        path.unlink()
        depth, height, width = image.header.grid.shape
        chunk_depth = max(1, CHUNK_VOXELS // (height * width))
        start = time.perf_counter()
        with write_atomically(output_paths, path.name, caches) as pending_files:
            writer = image.header.create_writer(path.relative_to(output_directory).as_posix(), pending_files)
            for z in range(0, depth, chunk_depth):
                writer.add_chunk(0, image.voxels[0, z : z + chunk_depth])
            writer.finish_file()
        seconds += time.perf_counter() - start
    return seconds


def measure_serial_fraction(output_directory, *arguments):
    """Return the fraction of a one-worker run, after its imports, that more workers could not shorten."""
    shutil.rmtree(output_directory, ignore_errors=True)
    command = [sys.executable, Path(__file__).with_name("in_tasks.py"), *map(str, arguments), "-j", "1"]
    stdout = subprocess.run(command, capture_output=True, check=True).stdout
    task_seconds, total_seconds = map(float, stdout.split()[-2:])
    return 1 - task_seconds / total_seconds
