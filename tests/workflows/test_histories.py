"""Random sequences of runs, kills, file corruption, reruns, chained runs and replays.

`History.check_invariants` must pass after each action.
"""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    read_splits,
    run_until_crash,
    write_case_arrays,
)

import augctl
from augctl.cli import run_command_line

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
PATIENT_COUNT = 7


def write_case(case_index):
    """Write a case whose patient index is `voxel // 1000`.

    The cases of an even patient are linked by name, and those of an odd patient only as near-duplicates.
    """
    visit, patient = divmod(case_index, PATIENT_COUNT)
    if patient % 2:
        image, label = (np.rot90(array, visit).copy() for array in make_random_case(patient))
        case_id = f"scan{case_index}"
    else:
        image, label = make_random_case(case_index + 100)
        case_id = f"p{patient}_visit{visit}"
    write_case_arrays(image + 1000 * patient, label, name=case_id)


def assert_no_leakage(directory):
    """Assert, from the voxels alone, that no fold trains on a value of one of its validation patients."""
    _, records = read_manifest(directory)
    patients_by_case = {
        record["id"]: set(
            np.unique(load_array(f"{directory}/{record['images'][0]['path']}") // 1000).tolist()
        )
        for record in records
    }
    for fold in read_splits(directory) if Path(directory, "splits_final.json").exists() else ():
        validation_patients = {
            patient
            for case_id in fold["val"]
            for patient in patients_by_case.get(case_id) or [read_original_patient(case_id)]
        }
        for case_id in fold["train"]:
            assert validation_patients.isdisjoint(patients_by_case.get(case_id, ()))


def read_original_patient(case_id):
    return int(load_array(f"data/images/{case_id}.nii.gz").max() // 1000)


class History:
    def __init__(self, seed):
        self.rng, self.case_count = random.Random(seed), PATIENT_COUNT + 2
        self.user_files = {}  # contents by path, which must never change
        self.corrupted_directories = set()  # those in which the test itself invalidated the manifest
        self.last_commands = {}  # by output directory
        for case_index in range(self.case_count):
            write_case(case_index)

    def list_complete_directories(self):
        return [
            directory
            for directory in self.last_commands
            if Path(directory, "manifest.jsonl").exists() and directory not in self.corrupted_directories
        ]

    def run_with_random_crash(self, directory, arguments, repairs_files=True):
        """Run a command. Half are killed, some with a power failure, and a rerun must then complete them."""
        self.last_commands[directory] = arguments
        arguments, initial_contents = [*map(str, arguments), "-q", "-j", "1"], read_file_contents(directory)
        shutil.rmtree("backup", ignore_errors=True)
        if Path(directory).exists():
            shutil.copytree(directory, "backup")
        status, expected_contents = run_command_line(arguments), read_file_contents(directory)
        assert status in (0, 1)
        if self.rng.random() < 0.5:
            shutil.rmtree(directory, ignore_errors=True)
            if Path("backup").exists():
                Path("backup").rename(directory)
            if run_until_crash(arguments, rename_count=self.rng.randrange(1, 25)):
                self.check_invariants()
                if self.rng.random() < 0.2:
                    return
                if not Path(directory, "manifest.jsonl").exists() and self.rng.random() < 0.6:
                    self.simulate_power_failure(directory, initial_contents)
            assert run_command_line(arguments) == status and (
                status or read_file_contents(directory) == expected_contents
            )
        if status == 0 and repairs_files:
            self.corrupted_directories.discard(directory)

    def simulate_power_failure(self, directory, flushed_contents):
        """Randomly empty, truncate or partly zero each file that the killed run wrote."""
        for path, content in read_file_contents(directory).items():
            if path not in flushed_contents or (flushed_contents[path] != content and "journal" not in path):
                half_size = len(content) // 2
                outcomes = [
                    content,
                    content,
                    b"",
                    content[:half_size],
                    content[:half_size] + bytes(half_size),
                ]
                Path(directory, path).write_bytes(
                    content if "previous" in path else self.rng.choice(outcomes)
                )

    def run_new_command(self):
        rng = self.rng
        directory_pairs = [("data", "a"), ("data", "a")]
        if "a" in self.list_complete_directories():
            directory_pairs.append(("a", "b"))
        data_directory, directory = rng.choice(directory_pairs)
        command = rng.choice([["expand", "-r", "rigid"], ["carvemix", "--exact"]])
        options = rng.choice([[], [], ["--no-originals"], ["--seed", 1]]) + rng.choice([[], ["--overwrite"]])
        self.run_with_random_crash(
            directory, [*command, data_directory, directory, "--count", rng.choice([6, 9]), *options]
        )

    def rerun_command(self):
        if self.last_commands:
            directory = self.rng.choice(sorted(self.last_commands))
            arguments = self.last_commands[directory]
            self.run_with_random_crash(directory, arguments, repairs_files="--only" not in arguments)

    def run_replay(self):
        if Path("a/manifest.jsonl").exists():
            directory = self.rng.choice("ac")
            _, records = read_manifest("a")
            only_option = self.rng.choice([[], ["--only", self.rng.choice(records)["id"]]])
            must_keep_files = only_option and Path(directory, "manifest.jsonl").exists()
            initial_paths = read_file_contents(directory).keys() if must_keep_files else set()
            self.run_with_random_crash(
                directory,
                ["replay", "a/manifest.jsonl", "data", directory, *only_option],
                repairs_files=not only_option,
            )
            case_paths = {path for path in initial_paths if "/" in path and not path.startswith(".")}
            assert case_paths <= read_file_contents(directory).keys()

    def corrupt_label(self):
        for directory in self.list_complete_directories()[:1]:
            _, records = read_manifest(directory)
            path = Path(directory, self.rng.choice(records)["label"]["path"])
            if self.rng.random() < 0.5:
                path.unlink()
            else:
                path.write_bytes(b"")
            self.corrupted_directories.add(directory)

    def add_user_file(self):
        """Save a file in OUT, possibly at a path that a later run needs."""
        for directory in self.list_complete_directories()[-1:]:
            path = Path(
                directory, self.rng.choice(["notes.txt", "images/scan1_aug002.nii.gz", "labels/user.nii.gz"])
            )
            if not path.exists():
                path.write_bytes(b"user data")
                self.user_files[path.as_posix()] = b"user data"

    def add_case(self):
        write_case(self.case_count)
        self.case_count += 1

    def check_invariants(self):
        """Assert that user files are intact, that a manifest implies a valid OUT, and that no fold leaks."""
        assert all(Path(path).read_bytes() == content for path, content in self.user_files.items())
        for directory in self.list_complete_directories():
            assert {
                f"{directory}/{error.removeprefix('stray: ')}" for error in augctl.verify(directory, jobs=1)
            } <= self.user_files.keys()
            assert_no_leakage(directory)


@pytest.mark.parametrize("seed", range(10))
def test_invariants_hold_after_random_actions(seed):
    history = History(seed)
    actions = (
        [history.run_new_command] * 4
        + [history.rerun_command, history.run_replay] * 2
        + [history.corrupt_label, history.add_user_file, history.add_case]
    )
    for action in (history.run_new_command, *history.rng.choices(actions, k=14)):
        data_contents = read_file_contents("data")
        action()
        assert data_contents.items() <= read_file_contents("data").items()
        history.check_invariants()
    for path in history.user_files:
        Path(path).unlink()
    assert run_command_line(["expand", "data", "a", "-r", "rigid", "--overwrite", "-q"]) == 0
    assert augctl.verify("a") == []
