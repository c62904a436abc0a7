"""Test that many workers share what they decode, instead of each decoding it again."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import BRAINS_DIRECTORY, read_file_contents

import augctl
from augctl.core.cache import Caches, CacheSpec
from augctl.ops.mix import lesion_region
from augctl.parallel import pool, processes


def test_worker_caches_keep_inherited_entries_beyond_their_working_set():
    spec, parent = CacheSpec(3, len, working_set_size=1), Caches()
    for key in "abc":
        parent.put(spec, key, "P")
    worker = parent.create_worker_caches()
    assert [worker.get_or_compute(spec, key, lambda: "W") for key in "deabc"] == list("WWPPP")
    assert [worker.pop(spec, key) for key in "deaa"] == [None, "W", "P", None]


def test_evicted_value_is_reused_only_while_it_is_referenced():
    spec, caches = CacheSpec(1, lambda _: 1), Caches()

    def get_array(key, value):
        return caches.get_or_compute(spec, key, lambda: np.array([value]))

    referenced = get_array("a", 1)
    get_array("b", 1)
    assert get_array("a", 2) is referenced
    assert get_array("b", 2).tolist() == [2]


@pytest.mark.parametrize(("jobs", "expected_count"), [(1, 4), (2, 4), (6, 8)])
def test_cache_capacity_grows_with_the_worker_count(jobs, expected_count):
    spec = CacheSpec(4, lambda _: 1)
    with pool.Pool(jobs) as workers:
        workers.get_worker_count(0)
        for key in range(20):
            workers.caches.put(spec, key, True)
        assert sum(bool(workers.caches.pop(spec, key)) for key in range(20)) == expected_count


@pytest.mark.skipif(not processes.USE_FORK, reason="a spawned worker inherits nothing")
def test_lesions_of_large_cases_are_cropped_only_in_the_parent(monkeypatch):
    def record_calls(module, name):
        function = getattr(module, name)

        def call_function(*arguments):
            with open(f"{name}.log", "a") as log:
                print(os.getpid(), file=log)
            return function(*arguments)

        monkeypatch.setattr(module, name, call_function)
        return lambda: set(map(int, Path(f"{name}.log").read_text().split()))

    augctl.carvemix(BRAINS_DIRECTORY, "serial", lesion_labels=2, copies=2, jobs=1)
    monkeypatch.setattr(pool, "LARGE_CASE_BYTES", 1)
    monkeypatch.setattr(pool, "MAX_THREADS", 2)
    monkeypatch.setattr(processes, "STARTUP_SECONDS", 0)
    read_cropping_pids = record_calls(lesion_region, "_crop_region")
    read_worker_pids = record_calls(processes, "_run_worker")
    augctl.carvemix(BRAINS_DIRECTORY, "out", lesion_labels=2, copies=2, jobs=3)
    assert read_cropping_pids() == {os.getpid()}
    assert len(read_worker_pids()) == 6  # three before the lesions are measured, and three after
    assert read_file_contents("out") == read_file_contents("serial")
