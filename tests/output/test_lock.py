"""Passing OUT's lock from one run to the next. The other run is simulated at the critical system call."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import read_file_contents, write_random_dataset, write_text_file

fcntl = pytest.importorskip("fcntl")
ARGUMENTS = ("expand", "data", "out", "-n", 1, "-r", "rigid", "-j", 1)


@pytest.mark.parametrize("removed_directory", ["out/.augctl", "out"])
def test_a_waiting_run_proceeds_when_the_holder_removes_the_lock(run_cli, monkeypatch, removed_directory):
    write_random_dataset(2, ".png")
    flock = fcntl.flock

    def release_on_contention(*arguments):
        try:
            flock(*arguments)
        except BlockingIOError:
            shutil.rmtree(removed_directory)
            holder.close()
            raise

    with write_text_file("out/.augctl/lock", "").open() as holder:
        flock(holder, fcntl.LOCK_EX)
        monkeypatch.setattr(fcntl, "flock", release_on_contention)
        run_cli(*ARGUMENTS)
        assert holder.closed and not Path("out/.augctl").exists()
    run_cli("verify", "out")


def test_a_finished_run_keeps_the_files_of_the_next_lock_holder(run_cli, monkeypatch):
    write_random_dataset(2, ".png")
    unlink, expected = os.unlink, {"lock": b"", "journal.jsonl": b"", "run-next/0.tmp": b""}

    def start_next_run_after_unlink(path, **keywords):
        unlink(path, **keywords)
        if Path(path).name == "lock":
            monkeypatch.setattr(os, "unlink", unlink)
            for name in expected:
                write_text_file(f"out/.augctl/{name}", "")

    monkeypatch.setattr(os, "unlink", start_next_run_after_unlink)
    run_cli(*ARGUMENTS)
    assert read_file_contents("out/.augctl") == expected
