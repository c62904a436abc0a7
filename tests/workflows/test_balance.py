"""`--balance` evens out the classes. The oracle reads the written label files."""

import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    read_samples,
    run_until_crash,
    save_array,
    write_text_file,
)

import augctl

EXPAND = ("expand", "data", "out", "-r", "rigid", "--balance")


def write_cases(class_lists, directory="data", first_index=0):
    """Write one 2D case for each list of class ids, with a box for each class."""
    for index, class_ids in enumerate(class_lists, first_index):
        image, label = make_random_case(index, (32, 32))[0] // 4, np.zeros((32, 32), np.uint8)
        for position, class_id in enumerate(class_ids):
            label[8 + 9 * position :, 6 + 5 * (index % 4) :][:5, :5] = class_id
        save_array(f"{directory}/images/c{index:02}.png", image + 90 * (label > 0).astype(np.uint8))
        save_array(f"{directory}/labels/c{index:02}.png", label)


def count_cases_by_class():
    labels = (load_array(f"out/{record['label']['path']}") for record in read_manifest()[1])
    return Counter(class_id for label in labels for class_id in np.unique(label).tolist() if class_id)


def count_sources(index=0):
    return Counter(record["sources"][index] for record, _, _ in read_samples())


@pytest.mark.parametrize("options", [("-n", 4), ("--count", 40)])
def test_the_classes_become_even_and_the_total_stays(run_cli, options):
    write_cases([[1]] * 8 + [[2]] * 2)
    summary = run_cli(*EXPAND, *options).err
    assert count_cases_by_class() == {1: 25, 2: 25}
    assert sorted(count_sources().values()) == [2] * 7 + [3, 11, 12]
    assert "class 2 20% to 50%, class 1 80% to 50%" in summary
    run_cli("verify", "out")
    samples = augctl.open("data").samples(copies=4, recipe="rigid", balance=True)
    assert [sample.id for sample in samples] == [record["id"] for record, _, _ in read_samples()]


def test_no_case_exceeds_four_times_the_even_allocation(run_cli):
    write_cases([[1]] * 15 + [[2]])
    assert "at most 4 times" in run_cli(*EXPAND, "-n", 2).err
    assert (count_sources()["c15"], count_sources().total()) == (8, 32)


def test_negatives_keep_their_allocation_and_other_cases_and_classes_do_not_count(run_cli):
    write_cases([[1], [1], [1, 3], [1], [2], [], []])
    write_cases([[2]] * 6, first_index=10)
    write_text_file("data/augctl.toml", 'held_out = "c1*"\nclasses = { 1 = "a", 2 = "b", 3 = "ignore" }')
    summary = run_cli(*EXPAND, "-n", 3).err
    assert count_sources() == {"c04": 9, "c05": 3, "c06": 3} | {
        f"c0{index}": pytest.approx(1.5, abs=0.5) for index in range(4)
    }
    assert "after: b 14% to 36%, a 57% to 36%\n" in summary


def test_a_class_of_every_case_leaves_the_samples_to_the_others(run_cli):
    write_cases([[1]] * 4 + [[1, 2]] * 2)
    run_cli(*EXPAND, "-n", 2)
    assert count_sources() == {"c04": 6, "c05": 6}


@pytest.mark.parametrize(
    ("class_lists", "options"),
    [([[1], [1], []], ()), ([[1, 2]] * 3, ()), ([[1], [1], [1, 2]], ("--instances",))],
)
def test_nothing_to_balance(run_cli, class_lists, options):
    write_cases(class_lists)
    assert "nothing to balance" in run_cli(*EXPAND, "-n", 2, *options).err
    assert count_sources() == {"c00": 2, "c01": 2, "c02": 2}


@pytest.mark.parametrize("options", [("--exact",), ("--lesion-mode", "replace")])
def test_rare_classes_donate_more(run_cli, options):
    write_cases([[1]] * 12 + [[2]] * 3)
    fractions = []
    for balance_options in ((), ("--balance", "--overwrite")):
        run_cli("carvemix", "data", "out", "-n", 3, "--lesion-labels", "1,2", *options, *balance_options)
        donations, counts = count_sources(1), count_cases_by_class()
        assert donations.total() == 45
        fractions.append((sum(donations[f"c{index}"] for index in (12, 13, 14)) / 45, counts[2] / counts[1]))
    assert max(fractions[0]) < 0.45 < fractions[1][0]
    assert 0.8 < fractions[1][1] < 1.25


def test_reruns_retain_samples_and_reach_a_new_output(run_cli):
    write_cases([[1]] * 6 + [[2]] * 2)
    run_cli(*EXPAND, "-n", 3)
    expected = read_file_contents("out")
    shutil.rmtree("out")
    assert run_until_crash([*EXPAND, "-n", 3, "-j", 1, "-q"], 30)
    run_cli(*EXPAND, "-n", 3)
    assert read_file_contents("out") == expected
    run_cli(*EXPAND, "-n", 5)
    assert "more samples" in run_cli(*EXPAND, "-n", 3, status=1).err
    run_cli(*EXPAND, "-n", 3, "--overwrite")
    assert read_file_contents("out") == expected
    assert "another balance" in run_cli(*EXPAND[:-1], "-n", 3, status=1).err

    counts = count_sources()
    run_cli(*EXPAND, "-n", 3, "--reject", write_text_file("bad.txt", "c07_aug002"))
    assert count_sources() == counts
    write_cases([[3]], first_index=8)
    run_cli(*EXPAND, "-n", 3)
    assert count_sources() == counts + Counter(c08=3)
