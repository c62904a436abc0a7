"""A recipe's `mix_fraction` leaves some samples of a mixing run unmixed."""

from pathlib import Path

import numpy as np
import pytest
from helpers import read_file_contents, read_samples, write_text_file
from phantoms import write_head_phantom

import augctl

ARGUMENTS = ("carvemix", "data", "out", "-r", "lesions")


@pytest.fixture(autouse=True)
def write_cases():
    for name, offset in zip("abc", [(7, 0, 0), (-6, 3, 0), (0, -6, 2)], strict=True):
        write_head_phantom(name, offset=offset)


def list_records(host_id="a"):
    records = [record for record, _, _ in read_samples() if record["sources"][0] == host_id]
    return sorted(records, key=lambda record: record["id"][-3:])


@pytest.mark.parametrize("method", ["carvemix", "cutmix"])
@pytest.mark.parametrize(
    ("fraction", "expected_indices"),
    [(0.5, [1, 3, 5, 7, 9]), (0.3, [1, 4, 7]), (0.1, [1]), (1, range(1, 11))],
)
def test_mixes_are_evenly_spaced_and_named(run_cli, method, fraction, expected_indices):
    write_text_file("recipe.toml", f'mix_fraction = {fraction}\n[[steps]]\nop = "rotate"')
    run_cli("carvemix", "data", "out", "-r", "recipe.toml", "-n", 10, "--method", method)
    assert [(record["id"], len(record["sources"])) for record in list_records()] == [
        (f"a_mix{index:03}", 2) if index in expected_indices else (f"a_aug{index:03}", 1)
        for index in range(1, 11)
    ]


def test_mixes_use_every_donor_and_only_they_have_a_region(run_cli):
    run_cli(*ARGUMENTS, "-n", 4, "--save-regions")
    records = list_records()
    assert {donor_id for record in records for donor_id in record["sources"][1:]} == {"b", "c"}
    assert ["region" in record for record in records] == [True, False, True, False]
    run_cli("verify", "out")
    run_cli("replay", "out", "data", "replayed")
    assert read_file_contents("out") == read_file_contents("replayed")


def test_in_memory_samples_equal_the_files(run_cli):
    run_cli(*ARGUMENTS, "-n", 6)
    expected = {record["id"]: image for record, image, _ in read_samples()}
    samples = augctl.open("data").samples(method="carvemix", recipe="lesions", copies=6)
    assert {sample.id for sample in samples} == expected.keys()
    assert all(
        np.isclose(sample.image.sum(dtype=float), expected[sample.id].sum(dtype=float)) for sample in samples
    )


def test_rejections_give_the_same_output_in_a_rerun_and_in_a_new_directory(run_cli):
    run_cli(*ARGUMENTS, "-n", 4)
    write_text_file("rejected.txt", "a_mix003\na_aug002\n")
    for output_directory in ("out", "out", "new"):
        run_cli("carvemix", "data", output_directory, "-r", "lesions", "-n", 4, "--reject", "rejected.txt")
    assert [record["id"] for record in list_records()] == ["a_mix001", "a_aug004", "a_mix005", "a_aug006"]
    assert read_file_contents("out") == read_file_contents("new")


def test_report_counts_the_mixes(run_cli):
    run_cli(*ARGUMENTS, "-n", 3)
    run_cli("report", "out", "report.html", "--data", "data")
    text = Path("report.html").read_text()
    assert "For 6 of the samples, a lesion" in text and "was added" not in text
