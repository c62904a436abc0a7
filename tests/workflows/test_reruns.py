"""Output is byte-reproducible, and a rerun loses no data without --overwrite."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    BRAINS_DIRECTORY,
    CELLS_DIRECTORY,
    load_array,
    read_file_contents,
    read_manifest,
    read_modification_times,
    run_cli_subprocess,
    write_random_case,
    write_random_dataset,
    write_recipe,
    write_text_file,
)
from phantoms import write_head_phantom

from augctl.parallel import processes
from augctl.workflows import keys

FOR_EACH_COMMAND = pytest.mark.parametrize("command", ["expand", "carvemix"])


@pytest.mark.parametrize(
    "arguments", [("expand", CELLS_DIRECTORY, "-n", 40), ("carvemix", BRAINS_DIRECTORY, "-r", "mri", "-n", 2)]
)
def test_bytes_depend_on_neither_job_count_nor_paths(run_cli, arguments):
    command, data, *options = arguments
    run_cli(command, data, "one", "-j", 1, *options)
    shutil.copytree(data, "else where/copy")
    run_cli_subprocess(command, "copy", "two", "-j", 2, *options, cwd="else where")
    assert read_file_contents("one") == read_file_contents("else where/two")
    run_cli(command, data, "seeded", "--seed", 1, *options)
    _, records = read_manifest("one")
    _, reseeded_records = read_manifest("seeded")
    hashes = {record["images"][0]["sha256"] for record in records}
    assert hashes.isdisjoint(record["images"][0]["sha256"] for record in reseeded_records if record["steps"])


def test_spawned_workers_write_identical_bytes(run_cli, monkeypatch):
    """Workers are spawned, not forked, on macOS and Windows."""
    run_cli("expand", CELLS_DIRECTORY, "one", "-j", 1, "-r", "rigid")
    monkeypatch.setattr(processes, "USE_FORK", False)
    monkeypatch.setattr(processes, "STARTUP_SECONDS", 0)
    run_cli("expand", CELLS_DIRECTORY, "two", "-j", 2, "-r", "rigid")
    assert read_file_contents("one") == read_file_contents("two")


@FOR_EACH_COMMAND
def test_up_to_date_rerun_only_touches_the_manifest(run_cli, command):
    run_cli(command, write_random_dataset(), "out")
    os.utime("out/manifest.jsonl", (1, 1))
    initial_times = read_modification_times("out")
    assert run_cli(command, "data", "out").out == "out/manifest.jsonl\n"
    assert [path for path, time in read_modification_times("out").items() if time != initial_times[path]] == [
        "manifest.jsonl"
    ]


def test_adding_cases_and_copies_preserves_existing_samples(run_cli):
    run_cli("expand", write_random_dataset(3), "out", "-n", 2)
    initial_times = {path: time for path, time in read_modification_times("out").items() if "/" in path}
    run_cli("expand", write_random_dataset(4), "out", "-n", 3)
    run_cli("expand", "data", "fresh", "-n", 3)
    assert initial_times.items() <= read_modification_times("out").items()
    assert read_file_contents("out/images") == read_file_contents("fresh/images")


@FOR_EACH_COMMAND
def test_corrected_new_and_deleted_files_do_not_require_overwrite(run_cli, command):
    run_cli(command, write_random_dataset(5), "out", "-n", 2)
    write_random_case("data/images/c1.nii.gz", "data/labels/c1.nii.gz", seed=9)
    Path("out/images/c2.nii.gz").unlink()
    run_cli(command, "data", "out", "-n", 3)
    # A retained mix was checked against the lesions of the earlier dataset, so it may differ from a new one.
    run_cli(
        *(("expand", "data", "fresh", "-n", 3) if command == "expand" else ("replay", "out", "data", "fresh"))
    )
    assert read_file_contents("out") == read_file_contents("fresh")
    run_cli(command, write_random_dataset(6), "out", "-n", 3)
    run_cli("verify", "out")


def edit_output_label():
    Path("out/labels/c0.nii.gz").write_bytes(b"my corrections")


def remove_case():
    for path in Path("data").glob("*/c2.*"):
        path.unlink()


# Each value is (options of the rerun, action before the rerun, expected message).
DATA_LOSS_SCENARIOS = {
    "seed": (["--seed", 1], None, "another seed"),
    "recipe": (["-r", "rigid"], None, "another recipe"),
    "option": (["--no-originals"], None, "another originals"),
    "fewer": (["-n", 1], None, "more samples"),
    "edited": ([], edit_output_label, "labels/c0.nii.gz changed"),
    "removed": ([], remove_case, "c2, whose source is missing"),
}


@FOR_EACH_COMMAND
@pytest.mark.parametrize("scenario", DATA_LOSS_SCENARIOS)
def test_data_loss_requires_overwrite(run_cli, command, scenario):
    options, modify_files, expected_message = DATA_LOSS_SCENARIOS[scenario]
    run_cli(command, write_random_dataset(), "out", "-n", 2)
    Path("out/images/user.txt").write_text("user data")
    if modify_files:
        modify_files()
    initial_contents = read_file_contents("out")
    assert expected_message in run_cli(command, "data", "out", "-n", 2, *options, status=1).err
    assert read_file_contents("out") == initial_contents and not Path("out/.augctl").exists()
    run_cli(command, "data", "out", "-n", 2, *options, "--overwrite")
    run_cli(command, "data", "fresh", "-n", 2, *options)
    assert read_file_contents("out/images") == read_file_contents("fresh/images") | {"user.txt": b"user data"}
    assert read_file_contents("out/labels") == read_file_contents("fresh/labels")


def test_untracked_file_is_never_replaced(run_cli):
    run_cli("expand", write_random_dataset(), "out", "-n", 1)
    Path("out/images/c0_aug002.nii.gz").write_text("user data")
    assert "did not write" in run_cli("expand", "data", "out", "-n", 2, "--overwrite", status=1).err
    assert Path("out/images/c0_aug002.nii.gz").read_text() == "user data"


@pytest.mark.parametrize(
    "output_path", ["data", ".", "data/images", "link", "user", "user/notes.txt", "other_tool"]
)
def test_output_path_not_written_by_augctl_is_rejected(run_cli, output_path):
    Path("link").symlink_to(write_random_dataset())
    for path in ("user/notes.txt", "other_tool/manifest.jsonl"):
        Path(path).parent.mkdir()
        Path(path).write_text("{}")
    initial_state = sorted(Path().rglob("*")), read_file_contents(".")
    run_cli("expand", "data", output_path, "--overwrite", status=2)
    assert (sorted(Path().rglob("*")), read_file_contents(".")) == initial_state


def test_output_directory_inside_data_is_not_read_as_input(run_cli):
    run_cli("expand", write_random_dataset(), "data/out", "-n", 1)
    assert "up to date" in run_cli("expand", "data", "data/out", "-n", 1).err
    run_cli("expand", "data", "out", "-n", 1)
    assert read_file_contents("out") == read_file_contents("data/out")


@pytest.mark.parametrize(
    "path", ["../victim", "/etc/victim", "images/../../victim", "C:victim", "..\\victim", ".augctl/lock"]
)
def test_manifest_path_outside_output_directory_is_rejected(run_cli, path):
    run_cli("expand", write_random_dataset(), "out", "-n", 1)
    text = Path("out/manifest.jsonl").read_text()
    Path("out/manifest.jsonl").write_text(
        text.replace('"images/c0_aug001.nii.gz"', json.dumps(path.replace("/etc", str(Path.cwd()))))
    )
    Path("victim").write_text("safe")
    assert "does not lie within" in run_cli("expand", "data", "out", "--seed", 1, "--overwrite", status=1).err
    assert "does not lie within" in run_cli("replay", "out", "data", "again", status=1).err
    assert Path("victim").read_text() == "safe"


def test_writes_and_deletions_do_not_follow_symlinks(run_cli):
    run_cli("expand", write_random_dataset(), "out", "-n", 2)
    Path("victim").write_text("safe")
    Path("out/images/c0_aug001.nii.gz").unlink()
    Path("out/images/c0_aug001.nii.gz").symlink_to("../../victim")
    run_cli("expand", "data", "out", "-n", 2, "--overwrite")
    Path("out/labels").rename("elsewhere")
    Path("out/labels").symlink_to("../elsewhere")
    initial_contents = read_file_contents("elsewhere")
    assert "a link" in run_cli("expand", "data", "out", "-n", 1, "--overwrite", status=1).err
    assert read_file_contents("elsewhere") == initial_contents and Path("victim").read_text() == "safe"


def test_count_is_divided_evenly_and_dry_run_matches_the_run(run_cli):
    dry_run_stdout = run_cli(
        "expand", write_random_dataset(4), "out", "--count", 10, "--dry-run", "--json"
    ).out
    assert not Path("out").exists()
    run_stdout = run_cli("expand", "data", "out", "--count", 10, "--json").out
    assert list(map(json.loads, run_stdout.splitlines())) == read_manifest()[1]
    assert [json.loads(line)["steps"] for line in dry_run_stdout.splitlines()] == [
        record["steps"] for record in read_manifest()[1]
    ]
    assert sorted(len(list(Path("out/images").glob(f"c{index}_aug*"))) for index in range(4)) == [2, 2, 3, 3]


def test_insufficient_disk_space_fails_before_writing(run_cli, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert (
        "free" in run_cli("expand", write_random_dataset(), "out", status=1).err and not Path("out").exists()
    )


def test_modified_source_is_not_read_from_cache(run_cli):
    flip_recipe = write_recipe({"op": "flip", "axes": "x"})
    for seed in (1, 2):
        write_random_case("data/images/a.png", "data/labels/a.png", seed)
        write_random_case("data/images/b.png", "data/labels/b.png", 3)
        run_cli("expand", "data", "out", "-n", 1, "-r", flip_recipe)
        assert (load_array("out/images/a_aug001.png") == load_array("data/images/a.png")[:, ::-1]).all()


def test_keys_depend_on_no_internal_name(run_cli, monkeypatch):
    """These keys may change only with the manifest's schema, `OUTPUT_REVISION` or the recipe's defaults."""
    for name in keys.get_versions():
        monkeypatch.setitem(keys.get_versions(), name, "1.0")
    write_text_file("data/images/a.pgm", "P2 4 2 255 0 1 2 3 4 5 6 7\n")
    write_text_file("data/labels/a.pgm", "P2 4 2 255 0 1 1 0 0 0 1 0\n")
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe({"op": "flip", "axes": "x", "p": 1}))
    header, records = read_manifest()
    assert [line["key"] for line in (header, *records)] == [
        "1999469c5f51b1f8e2adcda8e133309c",
        "21ae8b6ba3929004b2e15aa9ad2b307b",
        "f86f0ccabadeff000824f4d4cfe92a7e",
    ]


def read_sample_hashes():
    _, records = read_manifest()
    return {record["id"]: record["images"][0]["sha256"] for record in records if record["steps"]}


def write_patients(indices):
    for index in indices:
        write_head_phantom(f"p{index}", offset=(index % 5 - 2, index % 3 * 3, 0), radius=4 + index % 2)
    write_text_file("data/dataset.json", {"labels": {"background": 0, "tumour": 1}})


@pytest.mark.parametrize("overwrite", [(), ("--overwrite",)])
@pytest.mark.parametrize("options", [(), ("--exact",), ("--method", "cutmix"), ("-r", "rigid")])
def test_added_patients_change_no_existing_mix(run_cli, options, overwrite):
    write_patients(range(6))
    run_cli("carvemix", "data", "out", "-n", 2, *options)
    hashes, times = read_sample_hashes(), read_modification_times("out/images")
    write_patients(range(6, 10))
    run_cli("carvemix", "data", "out", "-n", 3, *options, *overwrite)
    assert hashes.items() < read_sample_hashes().items() and len(set(read_sample_hashes().values())) == 30
    assert times.items() < read_modification_times("out/images").items()
    run_cli("replay", "out", "data", "replayed")
    assert read_file_contents("out") == read_file_contents("replayed")


@FOR_EACH_COMMAND
def test_added_patients_get_only_the_samples_that_count_adds(run_cli, command):
    write_patients(range(4))
    run_cli(command, "data", "out", "--count", 9)
    hashes = read_sample_hashes()
    write_patients(range(4, 6))
    assert "no sample of p4, p5" in run_cli(command, "data", "out", "--count", 9).err
    assert read_sample_hashes() == hashes
    run_cli(command, "data", "out", "--count", 13)
    assert hashes.items() < read_sample_hashes().items()
    assert sorted(name[:2] for name in read_sample_hashes().keys() - hashes) == ["p4", "p4", "p5", "p5"]


@pytest.mark.parametrize("change", ["edit", "hold out", "same patient"])
def test_only_the_mixes_that_are_outdated_or_would_leak_are_replaced(run_cli, change):
    write_patients(range(7))
    run_cli("carvemix", "data", "out", "-n", 2)
    hashes = read_sample_hashes()
    sources = {record["id"]: {*record["sources"]} for record in read_manifest()[1]}
    affected = {"p0"}
    if change == "edit":
        write_head_phantom("p0", radius=6)
    elif change == "hold out":
        write_text_file("data/augctl.toml", "held_out = 'p0'")
    else:
        affected = sources["p0_mix001"]
        rows = (f"p{index},{'both' if f'p{index}' in affected else index}\n" for index in range(7))
        write_text_file("data/cases.csv", "case,patient\n" + "".join(rows))
    run_cli("carvemix", "data", "out", "-n", 2, "--overwrite")
    retained = dict(hashes.items() & read_sample_hashes().items())
    assert retained.keys() == {name for name in hashes if not affected <= sources[name]} != hashes.keys()
    run_cli("verify", "out")
