"""The manifest, verify and replay."""

import hashlib
import json
import random
import re
import shutil
import zlib
from pathlib import Path

import msgspec
import pytest
from helpers import (
    BRAINS_DIRECTORY,
    CELLS_DIRECTORY,
    REPOSITORY_ROOT,
    load_array,
    read_file_contents,
    read_manifest,
    read_samples,
    write_random_case,
    write_random_dataset,
)

from augctl.cli import run_command_line
from augctl.core.errors import DataError
from augctl.output import manifest as manifest_io
from augctl.output import schema, step_codec

DOCS_PAGES = ("manifest.md", "operations.md")
FIXTURES = Path(__file__).parent / "manifests"


def write_edited_manifest(edit_lines):
    header, records = read_manifest()
    edit_lines(header, records)
    Path("edited.jsonl").write_text("".join(json.dumps(line) + "\n" for line in (header, *records)))
    return "edited.jsonl"


def test_the_manifest_records_options_hashes_and_checksums(run_cli):
    run_cli("carvemix", write_random_dataset().absolute(), "out", "-r", "default", "--seed", 7)
    header, records = read_manifest()
    assert (header["format"], header["seed"], header["recipe"]["steps"][0]["degrees"]) == (2, 7, [-15, 15])
    assert {file["path"]: file["sha256"] for file in header["inputs"]} == {
        path: hashlib.sha256(data).hexdigest() for path, data in read_file_contents("data").items()
    }
    assert str(Path.cwd()) not in Path("out/manifest.jsonl").read_text()
    for record in records:
        assert record["id"].startswith(record["sources"][0]) and bool(record["steps"]) == (
            "mix" in record["id"]
        )
        for file in (*record["images"], record["label"]):
            assert file["sha256"] == hashlib.sha256(Path("out", file["path"]).read_bytes()).hexdigest()
            assert file["crc32"] == zlib.crc32(load_array(f"out/{file['path']}").tobytes("F"))


def test_verify_reports_missing_changed_and_untracked_files(run_cli):
    run_cli("expand", write_random_dataset(), "out", "-n", 1)
    assert run_cli("verify", "out/manifest.jsonl").out == ""
    Path("out/images/c0.nii.gz").rename("out/images/other.nii.gz")
    Path("out/labels/c1_aug001.nii.gz").write_bytes(b"x")
    assert run_cli("verify", "out", status=1).out.splitlines() == [
        "missing: images/c0.nii.gz",
        "changed: labels/c1_aug001.nii.gz",
        "stray: images/other.nii.gz",
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ("carvemix", BRAINS_DIRECTORY, "-r", "mri", "--save-regions"),
        ("expand", CELLS_DIRECTORY, "--layout", "nnunet"),
    ],
)
def test_replay_needs_no_recipe_and_gives_the_same_bytes(run_cli, arguments):
    command, data, *options = arguments
    run_cli(command, data, "out", "-n", 2, *options)
    run_cli("replay", "out/manifest.jsonl", data, "again")
    assert read_file_contents("again") == read_file_contents("out")
    [(record, *_), *_] = read_samples()
    run_cli(
        "replay",
        write_edited_manifest(lambda header, _: header.update(recipe={}, seed=99)),
        data,
        "one",
        "--only",
        record["id"],
    )
    assert read_manifest("one")[1] == [record]
    run_cli("verify", "one")
    run_cli("replay", "out", data, "none", "--only", "nobody", status=2)


def test_replay_checks_the_sources_first(run_cli):
    run_cli("expand", write_random_dataset(), "out", "-n", 1)
    write_random_case("data/images/c1.nii.gz", None, seed=5)
    Path("data/labels/c2.nii.gz").unlink()
    message = run_cli("replay", "out", "data", "again", status=1).err
    assert (
        "images/c1.nii.gz" in message and "lacks labels/c2.nii.gz" in message and not Path("again").exists()
    )


def test_replay_distinguishes_a_byte_mismatch_from_a_voxel_mismatch(run_cli):
    def simulate_other_compressor(header, records):
        header["versions"]["isal"], records[1]["label"]["sha256"] = "0.1", "0" * 64

    run_cli("expand", write_random_dataset(), "out", "-n", 1)
    message = run_cli("replay", write_edited_manifest(simulate_other_compressor), "data", "again").err
    assert "the voxels are equal" in message and "isal 0.1" in message
    run_cli("verify", "again")
    edited_path = write_edited_manifest(lambda _, records: records[1]["steps"][0].update(degrees=[1, 2, 3]))
    assert (
        "the voxels of images/c0_aug001.nii.gz"
        in run_cli("replay", edited_path, "data", "wrong", status=1).err
    )
    assert not Path("wrong/manifest.jsonl").exists()


def get_struct_definitions():
    """Return the JSON schema of every stored struct, by struct name."""
    return msgspec.json.schema_components([schema.ManifestHeader, schema.Record, step_codec.ANY_STEP])[1]


def test_stored_keys_are_pinned():
    """A renamed field would break stored datasets. An intended change needs a format and a migration."""
    keys = sorted(" ".join(entry["properties"]) for entry in get_struct_definitions().values())
    assert keys == (FIXTURES / f"format-{schema.FORMAT}.keys").read_text().splitlines()


def test_every_stored_key_is_documented():
    """A step's key may instead be documented for that operation, or for all, in docs/operations.md."""
    manifest_page, operations_page = (
        (REPOSITORY_ROOT / "docs" / name).read_text("utf-8") for name in DOCS_PAGES
    )
    table_rows = "".join(re.findall(r"(?m)^\|.*", manifest_page))
    documented_keys = {"op", *re.findall(r"`(\w+)`", table_rows)}
    common_section = operations_page.partition("## Common keys")[2].partition("\n## ")[0]
    for name, definition in get_struct_definitions().items():
        [operation] = definition["properties"].get("op", {}).get("enum", [None])
        recipe_section = operations_page.partition(f"### `{operation}`")[2].partition("\n#")[0]
        recipe_keys = re.findall(r"(?m)^\| `(\w+)`", common_section + recipe_section) if operation else []
        # A step's `channel` is stored in the list `channels`.
        stored_keys = {"channels" if key == "channel" else key for key in definition["properties"]}
        assert stored_keys - documented_keys - {*recipe_keys} == set(), f"document these keys of {name}"


def test_a_newer_format_is_rejected(run_cli):
    run_cli("expand", write_random_dataset(), "out", "-n", 1)
    assert (
        "upgrade augctl"
        in run_cli("verify", write_edited_manifest(lambda header, _: header.update(format=3)), status=1).err
    )


MUTATION_VALUES = [None, -1, 0, 2.5, 10**30, 1e308, "", "x", "../x", [], [[]], [1, 2], {}, {"op": "x"}, True]


def mutate_value(rng, value):
    """Return a copy of the JSON `value` with one nested value replaced or deleted."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(MUTATION_VALUES)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutate_value(rng, value[key])
    return copy


def test_reading_a_mutated_manifest_succeeds_or_raises_data_error(run_cli):
    run_cli("carvemix", write_random_dataset(), "out", "-n", 1, "-r", "default")
    rng, original_bytes, rejected_count = random.Random(0), Path("out/manifest.jsonl").read_bytes(), 0
    for _ in range(600):
        lines = mutate_value(rng, list(map(json.loads, original_bytes.splitlines())))
        text = "".join(
            json.dumps(line) + "\n" for line in (lines if isinstance(lines, list) else [lines])
        ).encode()
        Path("m").write_bytes(
            rng.choice(
                [text, text, original_bytes[: rng.randrange(len(original_bytes) - 1)], rng.randbytes(99)]
            )
        )
        try:
            assert len(manifest_io.read_manifest(Path("m"))[1]) == 6
        except DataError as error:
            assert str(error).startswith("m: ")
            rejected_count += 1
    assert 300 < rejected_count < 600


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_replay_of_mutated_steps_fails_or_gives_the_original_bytes(run_cli):
    run_cli("carvemix", write_random_dataset(2), "out", "-n", 1, "-r", "mri", "--no-originals")
    rng, statuses = random.Random(1), set()
    for _ in range(120):
        shutil.rmtree("again", ignore_errors=True)
        edited_path = write_edited_manifest(
            lambda _, records: records[0].update(steps=mutate_value(rng, records[0]["steps"]))
        )
        statuses.add(status := run_command_line(["replay", edited_path, "data", "again", "-q", "-j", "1"]))
        assert status or read_file_contents("again/images") == read_file_contents("out/images")
    assert 1 in statuses
