"""Recovery from crashes and partial writes, with no loss of the user's files."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import (
    AUGCTL_COMMAND,
    make_random_case,
    read_file_contents,
    read_manifest,
    run_until_crash,
    write_case_arrays,
    write_random_dataset,
    write_recipe,
    write_text_file,
)

import augctl
from augctl.output import atomic_files, disk, journal
from augctl.workflows import sampling

fcntl = pytest.importorskip("fcntl", reason="needs POSIX locks and fork")
ARGUMENTS = ("expand", "data", "out", "-n", 2, "-r", "rigid", "-j", 1)
SAMPLE_PATH = Path("out/images/c1_aug001.nii.gz")


@pytest.fixture
def expected_files(run_cli):
    """The files of an uninterrupted run, which is left in `out`."""
    write_random_dataset(3)
    run_cli(*ARGUMENTS)
    return read_file_contents("out")


def test_a_partial_replay_only_adds_or_repairs_cases(run_cli, expected_files):
    SAMPLE_PATH.unlink()
    write_text_file("out/mine.txt", "mine")
    run_cli("replay", "out/manifest.jsonl", "data", "out", "--only", "c1_aug001")
    assert read_file_contents("out") == expected_files | {"mine.txt": b"mine"}
    for name in ("c2", "c0_aug002"):
        run_cli("replay", "out", "data", "some", "--only", name)
    assert [record["id"] for record in read_manifest("some")[1]] == ["c0_aug002", "c2"]
    run_cli("verify", "some")
    run_cli("replay", "out", "data", "some")
    assert read_file_contents("some") == expected_files


def test_replay_preserves_another_dataset_and_an_edited_file(run_cli, expected_files):
    run_cli("expand", "data", "other", "-n", 3, "--seed", 5)
    before = read_file_contents("other")
    for options in (["--only", "c1"], ["--only", "c1", "--overwrite"], []):
        assert "does not describe" in run_cli("replay", "out", "data", "other", *options, status=1).err
    assert read_file_contents("other") == before
    SAMPLE_PATH.write_bytes(b"my corrections")
    run_cli("replay", "out", "data", "out", "--only", "c1_aug001", status=1)
    run_cli("replay", "out", "data", "out", "--only", "c0")
    assert SAMPLE_PATH.read_bytes() == b"my corrections" and read_manifest()[0]["records"] == 9


@pytest.mark.parametrize("options", [[], ["--only", "c1_aug001"]])
def test_an_interrupted_replay_in_place_resumes(run_cli, expected_files, options):
    SAMPLE_PATH.unlink()
    arguments = ("replay", "out/manifest.jsonl", "data", "out", "-j", 1, *options)
    assert run_until_crash(arguments, rename_count=3) and not Path("out/manifest.jsonl").exists()
    run_cli(*arguments)
    assert read_file_contents("out") == expected_files


def test_a_partial_replay_is_rejected_during_an_unfinished_run(run_cli, expected_files):
    assert run_until_crash(("replay", "out", "data", "half", "-j", 1), rename_count=5)
    assert "has not finished" in run_cli("replay", "out", "data", "half", "--only", "c0", status=1).err


def test_replay_checks_the_voxel_file_of_a_pair_and_the_metadata(run_cli):
    for directory, array in zip(("images", "labels"), make_random_case(), strict=True):
        Path("data", directory).mkdir(parents=True)
        nibabel.Nifti1Pair(array, np.eye(4)).to_filename(f"data/{directory}/a.hdr")
    write_text_file("data/dataset.json", {"labels": {"background": 0, "spot": 1}})
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe({"op": "gamma", "gamma": 0.5}))
    text = Path("out/manifest.jsonl").read_text()
    head, _, tail = text.partition("\n")
    write_text_file("m", f"{head}\n{tail.replace('[0.5]', '[0.6]')}")
    assert "the voxels of images/a_aug001.hdr differ" in run_cli("replay", "m", "data", "one", status=1).err
    write_text_file("m", text.replace("spot", "stop"))
    assert "its text of dataset.json" in run_cli("replay", "m", "data", "two", status=1).err


def test_each_file_and_directory_is_flushed_before_the_manifest_appears(run_cli, monkeypatch):
    flushed_inodes = set()

    def record_flush(descriptor):
        if not Path("out/manifest.jsonl").exists():
            flushed_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_flush)
    run_cli("expand", write_random_dataset(3), "out", "-n", 20)
    paths = [Path("out"), *Path("out").rglob("*")]
    assert len(paths) == 131 and {path.stat().st_ino for path in paths} <= flushed_inodes


@pytest.mark.skipif(sys.platform != "linux", reason="syncfs is Linux's")
@pytest.mark.parametrize(("max_files", "uses_syncfs"), [(1000, False), (100, True)])
def test_the_file_system_is_flushed_only_for_many_files(run_cli, monkeypatch, max_files, uses_syncfs):
    file_counts = []

    def record_flush(root):
        assert not Path("out/manifest.jsonl").exists()
        file_counts.append(len(list(root.glob("*/*.nii.gz"))))

    monkeypatch.setattr(disk, "MAX_FILES_FLUSHED_SINGLY", max_files)
    monkeypatch.setattr(disk, "_flush_file_system", record_flush)
    run_cli("expand", write_random_dataset(3), "out", "-n", 20)
    assert file_counts[-1:] == ([126] if uses_syncfs else [])


def test_a_failed_flush_leaves_no_manifest(run_cli, monkeypatch):
    def fail_on_sample(descriptor):
        if any(path.stat().st_ino == os.fstat(descriptor).st_ino for path in Path("out").glob("*/*_aug*")):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_on_sample)
    assert "Input/output error" in run_cli("expand", write_random_dataset(3), "out", status=1).err
    assert not Path("out/manifest.jsonl").exists()


PARTIAL_WRITES = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "truncated at a line": lambda data: data[: data.find(b"\n", 1) + 1],
    "zeroed": lambda data: data[:9] + bytes(len(data) - 9),
}


@pytest.mark.parametrize("write_partially", PARTIAL_WRITES.values(), ids=PARTIAL_WRITES)
@pytest.mark.parametrize("finished", [True, False])
def test_a_rerun_repairs_partially_written_files(run_cli, expected_files, write_partially, finished):
    if not finished:
        shutil.rmtree("out")
        assert run_until_crash(ARGUMENTS, rename_count=12)
    damaged = [Path("out/manifest.jsonl")] if finished else list(Path("out/.augctl").rglob("*.jsonl"))
    for path in (*damaged, *sorted(Path("out").glob("*/*.nii.gz"))[::3]):
        path.write_bytes(write_partially(path.read_bytes()))
    run_cli("verify", "out", status=1)
    run_cli(*ARGUMENTS)
    assert read_file_contents("out") == expected_files


@pytest.mark.parametrize("crash", ["manifest", "kill"])
def test_crash_recovery_preserves_an_edited_file(run_cli, expected_files, crash):
    arguments = (*ARGUMENTS, "-n", 3 if crash == "kill" else 2)
    if crash == "kill":
        assert run_until_crash(arguments, rename_count=3)
    else:
        Path("out/manifest.jsonl").write_bytes(b"")
    SAMPLE_PATH.write_bytes(b"my corrections")
    assert f"{SAMPLE_PATH}: it has content" in run_cli(*arguments, status=1).err
    assert SAMPLE_PATH.read_bytes() == b"my corrections"
    SAMPLE_PATH.unlink()
    run_cli(*arguments)
    run_cli("verify", "out")


def test_extended_folds_are_preserved_when_the_manifest_is_lost(run_cli, expected_files):
    write_random_dataset(8)
    run_cli(*ARGUMENTS)
    extended_files = read_file_contents("out")
    Path("out/manifest.jsonl").write_bytes(b"")
    run_cli(*ARGUMENTS)
    assert read_file_contents("out") == extended_files


def test_overwrite_hashes_a_file_older_than_the_manifest(run_cli, expected_files):
    SAMPLE_PATH.write_bytes(SAMPLE_PATH.read_bytes()[::-1])
    later = SAMPLE_PATH.stat().st_ctime + 60
    os.utime("out/manifest.jsonl", (later, later))
    run_cli(*ARGUMENTS, "--overwrite")
    assert read_file_contents("out") == expected_files


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_run_resumes_after_a_worker_is_killed_while_sending_its_result(run_cli, monkeypatch):
    from multiprocessing.connection import Connection

    from augctl.parallel import processes

    parent, send = os.getpid(), Connection._send

    def send_half_and_exit(pipe, data, *rest):
        if os.getpid() != parent and b"sha256" in bytes(data) and b"steps" in bytes(data):
            send(pipe, data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        send(pipe, data, *rest)

    write_random_dataset(3)
    with monkeypatch.context() as patch:
        patch.setattr(processes, "STARTUP_SECONDS", 0)
        patch.setattr(Connection, "_send", send_half_and_exit)
        assert "a worker process was killed" in run_cli(*ARGUMENTS, "-j", 2, status=1).err
    run_cli(*ARGUMENTS)
    run_cli("verify", "out")


def test_a_worker_publishes_nothing_after_another_run_takes_the_lock(run_cli, expected_files):
    output_paths = atomic_files.OutputPaths(
        "out", str(journal.create_scratch_directory(write_text_file("out/.augctl/lock", "").parent))
    )
    with (
        pytest.raises(augctl.DataError, match="has lost its lock"),
        atomic_files.write_atomically(output_paths, "x", None) as pending_files,
    ):
        pending_files.create("images/c1_aug001.nii.gz").write(b"stale")
        run_cli(*ARGUMENTS)
    assert read_file_contents("out") == expected_files


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_a_file_system_without_locks_gives_a_warning(run_cli, monkeypatch, error_code):
    def raise_os_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", raise_os_error)
    write_random_dataset(3)
    assert "has no locks" in run_cli(*ARGUMENTS).err
    run_cli("verify", "out")


def test_insufficient_disk_space_is_detected_before_sampling_completes(run_cli, monkeypatch):
    calls, sample_steps = [], sampling.sample_steps
    monkeypatch.setattr(
        sampling, "sample_steps", lambda *arguments: calls.append(1) or sample_steps(*arguments)
    )
    usage = shutil.disk_usage(".")._replace(free=3_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert (
        "MB free" in run_cli("expand", write_random_dataset(4), "out", "-n", 20_000, "-j", 1, status=1).err
        and len(calls) < 50
    )
    run_cli(
        "expand", "data", "out", "-n", 260, "-r", write_recipe({"op": "crop", "size": 3})
    )  # These are small.


def test_an_input_deleted_during_the_run_is_reported(run_cli):
    def remove_input(results, label, total):
        if label == "writing":
            Path("data/labels/c1.nii.gz").unlink()
        return results

    with pytest.raises(augctl.DataError, match=r"data/labels/c1\.nii\.gz: No such file"):
        augctl.expand(write_random_dataset(3), "out", jobs=1, progress=remove_input)


def test_an_overlong_output_name_is_rejected_before_writing(run_cli):
    message = run_cli("expand", write_case_arrays(*make_random_case(), name="n" * 245), "out", status=1).err
    assert "shorten its case's name" in message and not Path("out").exists()


@pytest.mark.parametrize("module", ["click", "numpy", "joblib", "nibabel"])
def test_sigint_during_import_exits_without_a_traceback(module):
    script = (
        "import os, signal, sys; from augctl.__main__ import main\n"
        "class Finder:\n"
        f"    def find_spec(name, *_): name == {module!r} and os.kill(os.getpid(), signal.SIGINT); None\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.meta_path.insert(0, Finder); main()"
    )
    process = subprocess.run(
        [AUGCTL_COMMAND[0], "-c", script, "expand", write_random_dataset(), "out"],
        capture_output=True,
        text=True,
    )
    assert (
        process.returncode == 130
        and process.stderr.strip().startswith("error: interrupted")
        and "Traceback" not in process.stderr
    )


@pytest.mark.parametrize(
    ("steps", "status", "expected_message"),
    [
        ([{"op": "scale", "factor": 0.1}] * 12, 2, "a zoom over the limit"),
        (
            [{"op": "scale", "factor": 10}] * 40 + [{"op": "shift", "keep_labels": True}],
            2,
            "a zoom over the limit",
        ),
        ([{"op": "brightness", "factor": 100}] * 30, 2, "together overflow float32"),
        ([{"op": "sharpen", "sigma": "0px"}], 1, "change nothing"),
        ([{"op": "blur", "sigma": "0.1px"}], 1, "change nothing"),
        ([{"op": "low_resolution", "factor": 1.01}], 1, "change nothing"),
        ([{"op": "noise", "std": 1e-12}], 0, "changed no voxel"),
    ],
)
def test_extreme_or_ineffective_steps_are_reported(run_cli, steps, status, expected_message):
    assert (
        expected_message
        in run_cli(
            "expand", write_random_dataset(), "out", "-n", 1, "-r", write_recipe(*steps), status=status
        ).err
    )
    assert all(np.isfinite(nibabel.load(path).get_fdata()).all() for path in Path().glob("out/images/*"))
