"""`--reject` removes samples for good, replaces them, and changes nothing else."""

import itertools
import shutil
from pathlib import Path

import pytest
from helpers import (
    read_file_contents,
    read_manifest,
    read_modification_times,
    read_splits,
    run_cli_subprocess,
    run_until_crash,
    write_random_case,
    write_random_dataset,
    write_recipe,
    write_text_file,
)

import augctl

EXPAND = ("expand", "data", "out", "-r", "rigid", "-n", 2)


def list_sample_ids(out="out"):
    return [record["id"] for record in read_manifest(out)[1] if record["steps"]]


def index_checksums(out="out"):
    return {record["id"]: record["images"][0]["crc32"] for record in read_manifest(out)[1]}


def write_list(*names):
    return write_text_file("bad.txt", "".join(f"{name}\n" for name in names))


@pytest.mark.parametrize(
    "options",
    [
        ("expand", "-n", 2),
        ("expand", "--count", 7, "-r", "rigid"),
        ("expand", "-n", 2, "-r", "rigid", "--layout", "nnunet"),
        ("carvemix", "-n", 2, "--exact", "--save-regions"),
        ("carvemix", "-n", 2),
    ],
    ids=lambda options: " ".join(map(str, options)),
)
def test_only_the_rejected_samples_change_and_a_new_output_is_equal(run_cli, options):
    command, *options = options
    tag = "aug" if command == "expand" else "mix"
    write_random_dataset()
    write_text_file("data/LICENSE.txt", "CC0")
    write_text_file("data/augctl.toml", 'classes = { 1 = "tumour" }')
    run_cli(command, "data", "out", *options)
    contents, times, old_ids = read_file_contents("out"), read_modification_times("out"), list_sample_ids()

    run_cli(command, "data", "out", *options, "--reject", write_list(f"c1_{tag}001"))
    [replacement_id] = {*list_sample_ids()} - {*old_ids}
    assert {*old_ids} - {*list_sample_ids()} == {f"c1_{tag}001"}
    assert replacement_id.startswith("c1_") and replacement_id > max(name for name in old_ids if "c1" in name)
    new_times = read_modification_times("out")
    changed_paths = {path for path in contents if new_times.get(path) != times[path]}
    rejected_paths = {path for path in contents if f"c1_{tag}001" in path}
    assert changed_paths - {"dataset.json"} == {"manifest.jsonl", "splits_final.json", *rejected_paths}
    assert rejected_paths.isdisjoint(new_times)
    assert {replacement_id, f"c1_{tag}001"} & {name for fold in read_splits() for name in fold["train"]} == {
        replacement_id
    }

    run_cli(command, "data", "out", *options, "--reject", write_list(replacement_id, f"c0_{tag}002"))
    assert len(list_sample_ids()) == len(old_ids)
    run_cli("verify", "out")
    run_cli("replay", "out", "data", "replayed")
    run_cli(command, "data", "new", *options, "--reject", write_list(*read_manifest()[0]["rejected"]))
    assert read_file_contents("out") == read_file_contents("replayed") == read_file_contents("new")


def test_no_rerun_restores_a_rejected_sample_under_any_name(run_cli):
    """Each case has only seven distinct samples, so an unguarded replacement would repeat a rejected one."""
    write_random_dataset()
    command = ("expand", "data", "out", "-r", write_recipe({"op": "flip", "axes": ["x", "y", "z"], "p": 0.5}))
    run_cli(*command, "-n", 3)
    rejected = {name: checksum for name, checksum in index_checksums().items() if name.startswith("c0_")}
    run_cli(*command, "-n", 3, "--reject", write_list(*rejected))
    assert "up to date" in run_cli(*command, "-n", 3, "--reject", "bad.txt").err
    assert "up to date" in run_cli(*command, "-n", 3).err
    write_random_case("data/images/c9.nii.gz", "data/labels/c9.nii.gz")
    for options in (("-n", 4), ("-n", 4, "--overwrite", "--layout", "nnunet"), ("-n", 1, "--overwrite")):
        run_cli(*command, *options)
        assert rejected.keys().isdisjoint(index_checksums())
        assert {*rejected.values()}.isdisjoint(index_checksums().values())
    assert "(3 of them rejected)" in run_cli(*command, "-n", 5, status=1).err

    run_cli("expand", "out", "chained", "-r", "recipe.toml", "-n", 2)
    assert rejected.keys().isdisjoint(index_checksums("chained"))


@pytest.mark.parametrize("options", [(), ("--exact",)])
def test_a_replacement_has_another_donor_than_the_rejected_mix(run_cli, options):
    """With two donors and two copies, the round robin would give number 3 the donor of number 1."""

    def index_donors():
        return {record["id"]: record["sources"][-1] for record in read_manifest()[1]}

    command = ("carvemix", write_random_dataset(), "out", "-n", 2, *options)
    run_cli(*command)
    replaced_ids = ["c0_mix001", "c0_mix003", "c1_mix002", "c1_mix001"]
    for count, replaced_id in enumerate(replaced_ids, 1):
        old_donors = index_donors()
        run_cli(*command, "--reject", write_list(*replaced_ids[:count]))
        [replacement_id] = index_donors().keys() - old_donors.keys()
        assert index_donors()[replacement_id] != old_donors[replaced_id]
    expected = read_file_contents("out")
    shutil.rmtree("out")
    run_cli(*command, "--reject", "bad.txt")
    assert read_file_contents("out") == expected


def test_another_seed_skips_the_rejected_numbers_as_a_new_output_does(run_cli):
    write_random_dataset()
    run_cli(*EXPAND, "--reject", write_list("c0_aug001"))
    run_cli(*EXPAND, "--seed", 1, "--overwrite")
    run_cli("expand", "data", "new", *EXPAND[3:], "--seed", 1, "--reject", "bad.txt")
    assert list_sample_ids()[:2] == ["c0_aug002", "c0_aug003"]
    assert read_file_contents("out") == read_file_contents("new")


def test_an_interrupted_rejection_is_finished_without_the_flag(run_cli):
    write_random_dataset()
    run_cli(*EXPAND)
    shutil.copytree("out", "before")
    run_cli(*EXPAND, "--reject", write_list("c0_aug001", "c2_aug002"))
    expected = read_file_contents("out")
    for rename_count in itertools.count(2):  # The first rename withdraws the manifest, and changes no file.
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        if not run_until_crash([*EXPAND, "--reject", "bad.txt", "-j", 1, "-q"], rename_count):
            break
        run_cli(*EXPAND)
        assert read_file_contents("out") == expected
    assert rename_count > 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("c0_aug001\nc0_aug009", "no sample c0_aug009"),
        ("c0_aug003", "no sample c0_aug003"),  # This would be the first replacement.
        ("c0_mix001", "no sample c0_mix001"),
        ("c0_aug001\nc7_aug001", "line 2: 'c7_aug001' is not a sample"),
        ("c0_agu002\nc0_aug001", "line 1: 'c0_agu002' is not a sample"),
        ("c0_aug001\nnonsense", "line 2: 'nonsense' is not a sample"),
        ("nonsense", "'nonsense' is not a sample"),
        ("c1\nc0_aug001", "'c1' is an original"),
        ("out/images/c1.nii.gz", "is an original"),
    ],
)
def test_an_unknown_name_is_an_error_that_changes_nothing(run_cli, content, message):
    write_random_dataset()
    assert message in run_cli(*EXPAND, "--reject", write_list(content), status=1).err
    assert not Path("out").exists()
    run_cli(*EXPAND)
    times = read_modification_times("out")
    assert message in run_cli(*EXPAND, "--reject", "bad.txt", "--overwrite", status=1).err
    assert read_modification_times("out") == times


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfc0_aug001\r\n\r\n c1_aug002 \r\n",
        "c0_aug001\r\nc1_aug002".encode("utf-16"),
        b"Rejected on 2027-01-08\n\nSample\nC0_AUG001\n# c2_aug001\nc1_aug002  # blurred",
        b'"C:\\my work\\out\\images\\c0_aug001.nii.gz"\nimagesTr/c1_aug002_0001.nii.gz',
        b"out/labels/c0_aug001.nii.gz out/labels/c1_aug002.nii.gz",
        b"c0_aug001,c1_aug002;c0_aug001\t",
    ],
)
def test_the_list_is_read_as_users_save_it(run_cli, content):
    write_random_dataset()
    Path("bad.txt").write_bytes(content)
    result = augctl.expand("data", "out", copies=2, recipe="rigid", reject="bad.txt", dry_run=True)
    sample_ids = [record["id"] for record in result.records if record["steps"]]
    assert sample_ids == ["c0_aug002", "c0_aug003", "c1_aug001", "c1_aug003", "c2_aug001", "c2_aug002"]
    assert not Path("out").exists()


def test_the_list_may_be_stdin_a_sequence_or_empty(run_cli):
    write_random_dataset()
    run_cli(*EXPAND, "--reject", write_list())
    run_cli_subprocess(*EXPAND, "--reject", "-", input="c0_aug001\n")
    augctl.expand("data", "out", copies=2, recipe="rigid", reject=["c1_aug001", Path("c2_aug002.nii.gz")])
    assert list(read_manifest()[0]["rejected"]) == ["c0_aug001", "c1_aug001", "c2_aug002"]
    with pytest.raises(augctl.DataError, match="'sample' is not a sample"):
        augctl.expand("data", "out", copies=2, recipe="rigid", reject=["sample", "c0_aug002"])


def test_a_path_is_resolved_where_the_tag_is_not_at_its_end(run_cli):
    for case_id in ("p1", "p2"):
        write_random_case(f"data/{case_id}/{case_id}_flair.nii.gz", f"data/{case_id}/{case_id}_seg.nii.gz")
    run_cli(*EXPAND)
    path = next(record["label"]["path"] for record in read_manifest()[1] if record["id"] == "p2_aug001")
    for _ in range(2):
        run_cli(*EXPAND, "--reject", write_list(f"out/{path}"))
        assert list_sample_ids() == ["p1_aug001", "p1_aug002", "p2_aug002", "p2_aug003"]
    assert not Path("out", path).parent.exists()
