"""Resuming after real signals and write failures. Tests wait for files and exits, never for a duration."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
from helpers import (
    AUGCTL_COMMAND,
    BRAINS_DIRECTORY,
    CELLS_DIRECTORY,
    read_file_contents,
    read_modification_times,
    run_cli_subprocess,
)

from augctl.parallel import memory

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
ARGUMENTS = ("expand", CELLS_DIRECTORY, "out", "-r", "microscopy", "-n", 100, "-j", 2)


@contextmanager
def start_process(command, **options):
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, *processes):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.002)


def have_exited(processes):
    return not any(process.is_running() and process.status() != "zombie" for process in processes)


def count_written_images():
    return len(os.listdir("out/images")) if Path("out/images").exists() else 0


@contextmanager
def start_run(image_count, arguments=ARGUMENTS):
    with start_process(
        [*AUGCTL_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        wait_until(lambda: count_written_images() >= image_count, process)
        yield process


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    run_cli_subprocess(*ARGUMENTS, cwd=directory)
    return read_file_contents(directory / "out")


def test_a_run_resumes_after_sigkill_at_random_points(expected_files):
    for image_count in sorted(random.Random(0).sample(range(1, 420), 3)):
        with start_run(image_count) as process:
            workers = psutil.Process(process.pid).children()
            process.kill()  # Only the parent is killed, so the workers must exit by themselves.
            process.wait()
            wait_until(partial(have_exited, workers))
        assert not Path("out/manifest.jsonl").exists()
        assert all(
            expected_files[path] == data
            for path, data in read_file_contents("out").items()
            if not path.startswith(".")
        )
    before = {
        path: mtime for path, mtime in read_modification_times("out").items() if path.startswith("images")
    }
    run_cli_subprocess("verify", "out", status=1)
    run_cli_subprocess(*ARGUMENTS)
    assert read_file_contents("out") == expected_files and not Path("out/.augctl").exists()
    assert len(before.items() & read_modification_times("out").items()) > len(before) / 2


def test_a_run_resumes_after_sigint(expected_files):
    with start_run(50) as process:
        os.killpg(process.pid, signal.SIGINT)
        message = process.communicate()[1]
    assert (
        process.returncode == 130 and "Traceback" not in message and not Path("out/manifest.jsonl").exists()
    )
    run_cli_subprocess(*ARGUMENTS)
    assert read_file_contents("out") == expected_files


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere so small a job runs on threads")
def test_a_run_resumes_after_a_worker_is_killed(expected_files):
    with start_run(50) as process:
        psutil.Process(process.pid).children()[0].kill()
        message = process.communicate()[1]
    assert process.returncode == 1 and "a worker process was killed" in message and "Traceback" not in message
    run_cli_subprocess(*ARGUMENTS)
    assert read_file_contents("out") == expected_files


def test_a_locked_output_directory_is_rejected():
    with start_run(1) as process:
        os.killpg(process.pid, signal.SIGSTOP)
        assert "another augctl is writing" in run_cli_subprocess(*ARGUMENTS, status=1).err
        os.killpg(process.pid, signal.SIGCONT)
        process.communicate()
    run_cli_subprocess("verify", "out")


@pytest.mark.parametrize("limit", [3_000, 50_000], ids=["in the journal", "in a sample"])
def test_a_run_resumes_after_a_write_error(run_cli, limit):
    import resource

    arguments = ("carvemix", BRAINS_DIRECTORY, "out", "-n", 2)
    run_cli(*arguments[:2], "reference", *arguments[3:])
    message = run_cli_subprocess(
        *arguments, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    ).err
    assert (
        "File too large" in message and "Traceback" not in message and not Path("out/manifest.jsonl").exists()
    )
    run_cli(*arguments)
    assert read_file_contents("out") == read_file_contents("reference")


def test_samples_that_are_published_together_do_not_hold_their_files_open():
    import resource

    arguments = ("expand", BRAINS_DIRECTORY, "out", "--count", 200, "-r", "rigid", "-j", 1)
    run_cli_subprocess(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)))
    assert len(list(Path("out/labelsTr").glob("*_aug*"))) == 200


@contextmanager
def start_cluster():
    """Yield a local scheduler's address, its process, and the processes of two workers."""
    dask, quiet = [sys.executable, "-m", "dask"], {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            start_process([*dask, "scheduler", *local, "--port", 0, "--scheduler-file", "s.json"], **quiet)
        )
        wait_until(lambda: Path("s.json").exists() and '"address"' in Path("s.json").read_text(), scheduler)
        address = re.search(r'"address": "(.+?)"', Path("s.json").read_text())[1]
        command = [
            *dask,
            "worker",
            address,
            *local,
            "--nthreads",
            1,
            "--no-nanny",
            "--local-directory",
            Path.cwd(),
        ]
        yield (
            address,
            scheduler,
            [stack.enter_context(start_process(command, cwd=CELLS_DIRECTORY, **quiet)) for _ in range(2)],
        )


def test_a_cluster_stops_writing_on_sigint_and_reports_a_lost_scheduler(expected_files):
    with start_cluster() as (address, scheduler, workers):
        with start_run(20, (*ARGUMENTS, "--seed", 1, "-q", "--scheduler", address)) as process:
            for worker in workers:  # Suspend them during a task, and resume them during the next run.
                worker.send_signal(signal.SIGSTOP)
            process.send_signal(signal.SIGINT)
            wait_until(lambda: not list(Path("out/.augctl").glob("run-*")))
        with start_run(0, (*ARGUMENTS, "--overwrite")) as process:
            wait_until(lambda: count_written_images() > 300 or process.poll() is not None)
            for worker in workers:
                worker.send_signal(signal.SIGCONT)
            process.communicate()
        # This returns only after the workers have finished their old tasks.
        run_cli_subprocess("expand", CELLS_DIRECTORY, "later", "-n", 1, "--scheduler", address)
        assert read_file_contents("out") == expected_files
        shutil.rmtree("out")
        with start_run(20, (*ARGUMENTS, "-q", "--scheduler", address)) as process:
            scheduler.kill()
            message = process.communicate()[1]
    assert (
        process.returncode == 1
        and len(message.splitlines()) == 1
        and "scheduler stopped responding" in message
    )


def test_a_lost_cluster_result_raises_instead_of_blocking(monkeypatch):
    from augctl.parallel.cluster import Client, ClusterWorkers

    async def raise_connection_reset(*_, **__):
        raise ConnectionResetError

    with start_cluster() as (address, *_):
        workers = ClusterWorkers(address)
        try:
            assert workers.executor.submit(abs, -1).result(60) == 1
            monkeypatch.setattr(Client, "_gather", raise_connection_reset)
            assert isinstance(workers.executor.submit(abs, -2).exception(20), ConnectionResetError)
        finally:
            workers.close(wait=False)


def test_a_cluster_gives_the_same_bytes_even_when_a_worker_is_killed(expected_files):
    with start_cluster() as (address, _, workers):
        with start_run(150, (*ARGUMENTS, "--scheduler", address)) as process:
            workers[0].kill()
            message = process.communicate()[1]
        assert process.returncode == 0, message
        run_cli_subprocess(
            "carvemix", os.path.relpath(BRAINS_DIRECTORY), "remote", "-n", 1, "--scheduler", address
        )
    run_cli_subprocess("carvemix", BRAINS_DIRECTORY, "local", "-n", 1)
    assert read_file_contents("out") == expected_files and read_file_contents("remote") == read_file_contents(
        "local"
    )


@pytest.mark.parametrize(
    ("line", "directory", "files"),
    [
        (
            "0::/job/step",
            "job",
            {
                "memory.max": 9000,
                "memory.current": 5000,
                "memory.stat": "inactive_file 300 active_file 700 anon 4000",
            },
        ),
        (
            "4:memory:/job",
            "memory/job",
            {"memory.limit_in_bytes": 9000, "memory.usage_in_bytes": 4000, "memory.stat": "rss 1"},
        ),
    ],
)
def test_available_memory_respects_the_cgroup_limit(line, directory, files):
    Path("cgroup").write_text(f"2:cpu:/\n{line}\n")
    Path("sys", directory).mkdir(parents=True)
    for name, text in files.items():
        Path("sys", directory, name).write_text(f"{text}\n")
    assert memory.get_available_bytes(Path("cgroup"), Path("sys")) == 5000
