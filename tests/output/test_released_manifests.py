"""Manifests that earlier releases wrote are still read, replayed and verified."""

import json
import platform
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import BRAINS_DIRECTORY, CELLS_DIRECTORY, load_array, read_manifest
from llvmlite import binding
from scipy import ndimage

import augctl
from augctl.cli import run_command_line
from augctl.core.options import RenderingVersion
from augctl.ops import OPERATIONS
from augctl.output import manifest as manifest_io
from augctl.output import serialization

FIXTURES = Path(__file__).parent / "manifests"
# The source dataset of each manifest. These interpolate nothing, so every processor gives the same voxels.
EXACT_MANIFESTS = {
    "1-brains": BRAINS_DIRECTORY,
    "1-cells": CELLS_DIRECTORY,
    "1-stacks": FIXTURES / "stacks",
    "2-leaking": CELLS_DIRECTORY,
}
INTERPOLATING_MANIFESTS = {
    "1-colour": FIXTURES / "colour",
    "1-ct": BRAINS_DIRECTORY,
    "1-operations": BRAINS_DIRECTORY,
    "2-cells": CELLS_DIRECTORY,
    "2-colour": FIXTURES / "colour",
    "2-ct": BRAINS_DIRECTORY,
    "2-fitted": BRAINS_DIRECTORY,
    "2-operations": BRAINS_DIRECTORY,
    "2-splice": BRAINS_DIRECTORY,
    "2-v3-added": BRAINS_DIRECTORY,
    "2-v3-cells": CELLS_DIRECTORY,
    "2-v3-colour": FIXTURES / "polyps",
    "2-v3-contrast": BRAINS_DIRECTORY,
    "2-v3-replaced": BRAINS_DIRECTORY,
    "2-v3-splice": BRAINS_DIRECTORY,
}
ALL_MANIFESTS = EXACT_MANIFESTS | INTERPOLATING_MANIFESTS
FORMAT_1_OPERATIONS = {
    *("flip", "transpose", "rot90", "shift", "rotate", "scale", "shear", "elastic", "simard", "crop"),
    *("resample", "gamma", "curve", "brightness", "contrast", "invert", "window_shift", "noise", "rician"),
    *("cutout", "blur", "sharpen", "low_resolution", "bias_field", "motion", "ghosting", "spike", "gibbs"),
    *("hue_saturation", "stain", "pca_colour", "carvemix", "cutmix", "mixup"),
}


def get_path(name):
    return FIXTURES / f"format-{name}.jsonl"


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def read_checksums(path):
    _, records = manifest_io.read_manifest(Path(path))
    return {file.path: file.crc32 for record in records for file in record.files}


def detect_processor_type():
    """Return what selects the machine code: the maths library, numba's target and NumPy's SIMD kernels."""
    return {
        "system": platform.system(),
        "llvm_cpu": binding.get_host_cpu_name(),
        "numpy_simd": np.show_config("dicts")["SIMD Extensions"].get("found", []),
    }


@pytest.mark.parametrize("name", ALL_MANIFESTS)
def test_replay_reproduces_the_recorded_voxel_checksums(run_cli, name):
    recorded_type = json.loads((FIXTURES / "processor.json").read_text())
    if name in INTERPOLATING_MANIFESTS and detect_processor_type() != recorded_type:
        pytest.skip(f"the checksums hold on the processor type {recorded_type}")
    run_cli("replay", get_path(name), ALL_MANIFESTS[name], "out")
    assert read_checksums("out/manifest.jsonl") == read_checksums(get_path(name))
    run_cli("verify", "out", status=1 if name == "2-leaking" else 0)


@pytest.mark.parametrize("name", INTERPOLATING_MANIFESTS)
def test_replay_reproduces_the_recorded_moments(name):
    """On another processor type the last bit may differ, so `replay` may fail and still write the files."""
    status = run_command_line(["replay", str(get_path(name)), str(ALL_MANIFESTS[name]), "out", "-q"])
    assert Path("out/manifest.jsonl").exists() == (status == 0)
    for path, expected in json.loads(get_path(name).with_suffix(".moments.json").read_text()).items():
        voxels = load_array(f"out/{path}").astype(float)
        moments = [voxels.mean(), voxels.std(), *ndimage.center_of_mass(voxels)]
        assert moments == pytest.approx(expected, rel=2e-3, abs=5e-5)


@pytest.mark.parametrize(("format_version", "expected"), [(1, FORMAT_1_OPERATIONS), (2, set(OPERATIONS))])
def test_the_fixtures_cover_every_released_operation(format_version, expected):
    paths = [get_path(name) for name in ALL_MANIFESTS if name.startswith(f"{format_version}-")]
    records = [record for path in paths for record in read_lines(path)[1:]]
    assert {step["op"] for record in records for step in record["steps"]} == expected


@pytest.mark.parametrize("name", ALL_MANIFESTS)
def test_a_release_has_one_rendering_version_and_its_options_round_trip(name):
    header, _ = manifest_io.read_manifest(get_path(name))
    decode_options = serialization.deserialize_decode_options(header.reading)
    render_options = serialization.deserialize_render_options(header)
    expected_version = RenderingVersion(3 if "-v3-" in name else int(name[0]))
    assert decode_options.version == render_options.version == expected_version
    assert serialization.serialize_decode_options(decode_options) == header.reading
    assert serialization.serialize_render_options(render_options) == header.style


@pytest.mark.parametrize("name", [name for name in ALL_MANIFESTS if name.startswith("2-")])
def test_format_2_options_are_encoded_as_the_release_stored_them(name):
    header, _ = manifest_io.read_manifest(get_path(name))
    stored_line = get_path(name).read_bytes()
    assert b'"options":' + msgspec.json.encode(header.options) in stored_line
    assert b'"mix":' + msgspec.json.encode(header.mix) in stored_line


def test_format_1_stacks_are_decoded_as_that_release_decoded_them(run_cli):
    """It read time as depth, and ignored orientation tags, animations, units and further images."""
    run_cli("replay", get_path("1-stacks"), FIXTURES / "stacks", "out")
    shapes = [case.image.shape for case in augctl.open("out").cases[::2]]
    assert shapes == [(1, 8, 7), (1, 6, 8, 7), (1, 6, 8, 7), (1, 6, 8, 7), (1, 8, 7)]


def test_a_format_1_output_can_be_verified_opened_expanded_and_rerun(run_cli):
    run_cli("replay", get_path("1-brains"), BRAINS_DIRECTORY, "old")
    lines = read_lines(get_path("1-brains"))
    for record, rebuilt in zip(
        lines[1:], read_manifest("old")[1], strict=True
    ):  # Compression may differ here.
        record.update(images=rebuilt["images"], label=rebuilt["label"])
    Path("old/manifest.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    run_cli("verify", "old")
    assert len(augctl.open("old").cases) == 12
    run_cli("expand", "old", "chained", "-n", 1, "-r", "rigid")
    origins = {record["id"]: record["origins"] for record in read_manifest("old")[1]}
    assert all(record["origins"] == origins[record["sources"][0]] for record in read_manifest("chained")[1])
    run_cli("carvemix", BRAINS_DIRECTORY, "old", "-n", 1, "--exact", "-r", "rigid")
    assert read_manifest("old")[0]["format"] == 2
    run_cli("verify", "old")
