"""`replay` rejects an invalid manifest before it changes OUT, and lets programming errors propagate."""

import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import msgspec
import pytest
from helpers import BRAINS_DIRECTORY, read_file_contents, write_text_file

import augctl
from augctl.ops import OPERATIONS
from augctl.output import migrate, step_schema
from augctl.output import write as sample_writer

FIXTURES = Path(__file__).parent / "manifests"
SINGULAR = [[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]]
NEGATIVE_CLASS_CONVERSION = {
    "ending": ".nii",
    "channels": 2,
    "colour": False,
    "classes": {0: -1},
    "others": 0,
}
CHANNEL = ("cases", "synth01", "look", "channels", 1)


def write_edited(keys, value, name="2-operations", line_index=1):
    """Copy a stored manifest with `value` at the path `keys` of one line, and return the copy's path."""
    lines = [json.loads(line) for line in (FIXTURES / f"format-{name}.jsonl").read_text().splitlines()]
    *parent_keys, last_key = keys
    reduce(getitem, parent_keys, lines[line_index])[last_key] = value
    return write_text_file("edited.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


def assert_rejected(run_cli, path, location, field):
    message = run_cli("replay", path, BRAINS_DIRECTORY, "out", status=1).err
    assert re.search(rf"edited\.jsonl: {location} is invalid \(.*\$\.{re.escape(field)}", message), message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("step", "key"),
    [
        ({"op": "spin"}, "op"),
        ({"op": "rotate", "degrees": "10"}, "degrees"),
        ({"op": "rotate", "degrees": [1, 2]}, "degrees"),
        ({"op": "rotate", "degrees": [1, 2, 1e308]}, "degrees"),
        ({"op": "scale", "factor": [1, 0, 1]}, "factor"),
        ({"op": "shear", "degrees": {"xx": 1}}, "degrees"),
        ({"op": "flip", "axes": ["w"]}, "axes"),
        ({"op": "transpose", "axes": ["x", "x"]}, "axes"),
        ({"op": "rot90", "axes": ["x", "y"], "turns": 4}, "turns"),
        ({"op": "crop", "start": [0, 0, 0], "size": [2000, 2000, 2000]}, "size"),
        ({"op": "elastic", "nodes": [[[[0, 1]]], [[[0, 1]]], [[[0]]]]}, "nodes"),
        ({"op": "gamma", "channels": [2], "gamma": [1]}, "channels"),
        ({"op": "gamma", "channels": [-1], "gamma": [1]}, "channels"),
        ({"op": "gamma", "channels": [0, 1], "gamma": [1]}, "gamma"),
        ({"op": "noise", "channels": [0], "std": [1], "seed": [-1]}, "seed"),
        ({"op": "blur", "channels": [0], "sigma": [[1, 1, 10**6]]}, "sigma"),
        ({"op": "bias_field", "channels": [0], "order": [2], "weights": [[1, 1, 1]]}, "weights"),
        ({"op": "pca_colour", "channels": [0], "weights": [[1, 1, 1]]}, "channels"),
        ({"op": "mixup", "donor": "synth03", "weight": 0.5}, "op"),
    ],
    ids=lambda value: value["op"] if isinstance(value, dict) else value,
)
def test_an_invalid_step_is_rejected(run_cli, step, key):
    assert_rejected(run_cli, write_edited(("steps", 1), step), "record synth01_mix001", f"steps[1].{key}")


@pytest.mark.parametrize(
    ("keys", "value", "field"),
    [
        (("steps",), None, "steps"),
        (("steps", 0, "donor"), "synth01", "steps[0].donor"),
        (("steps", 0, "transform"), SINGULAR, "steps[0].transform"),
        (("steps", 0, "intensity"), [[1, 0]], "steps[0].intensity"),
        (("sources", 1), "unknown", "sources"),
        (("images",), [{"path": "a.nii", "sha256": "", "size": 1}], "images"),
        (("masks",), [{"path": "a.nii", "sha256": "", "size": 1, "name": "body"}], "masks[0].name"),
        (("label", "path"), "a.hdr", "parts"),
    ],
)
def test_an_invalid_record_is_rejected(run_cli, keys, value, field):
    assert_rejected(run_cli, write_edited(keys, value), "record synth01_mix001", field)


@pytest.mark.parametrize(
    ("keys", "value", "location", "field"),
    [
        (("style", "border"), "wrap", "the header", "style.border"),
        (("style", "label_fill"), 10**30, "line 1", "style.label_fill"),
        (("cases", "synth01", "label"), "notes.txt", "the header", "cases.synth01"),
        ((*CHANNEL, "band"), 3, "the header", "cases.synth01.look.channels[1]"),
        ((*CHANNEL, "slope"), 0, "the header", "cases.synth01.look.channels[1].slope"),
        (("cases", "synth01", "look"), None, "record synth01_mix001", "sources"),
        (("conversion",), NEGATIVE_CLASS_CONVERSION, "the header", "conversion"),
        (("mix",), None, "record synth01_mix001", "steps[0].op"),
    ],
)
def test_an_invalid_header_is_rejected(run_cli, keys, value, location, field):
    assert_rejected(run_cli, write_edited(keys, value, line_index=0), location, field)


@pytest.mark.parametrize(
    ("keys", "value", "field"),
    [(("recipe", "steps", 0), 1, "recipe.steps[0]"), (("patients",), [], "patients")],
)
def test_an_invalid_format_1_header_is_rejected(run_cli, keys, value, field):
    assert_rejected(run_cli, write_edited(keys, value, "1-brains", line_index=0), "line 1", field)


def test_a_negative_margin_is_rejected_in_a_fitted_mix(run_cli):
    path = write_edited(("steps", 0, "lambda_mm"), -99, "2-fitted")
    assert_rejected(run_cli, path, r"record \w+", "steps[0].lambda_mm")


def test_an_existing_output_is_unchanged_by_an_invalid_manifest(run_cli):
    run_cli("replay", FIXTURES / "format-1-brains.jsonl", BRAINS_DIRECTORY, "out")
    expected = read_file_contents("out")
    Path("out/labelsTr/synth01.nii.gz").unlink()
    path = write_edited(("steps",), [{"op": "shift", "voxels": [1]}], "1-brains", line_index=-1)
    run_cli("replay", path, BRAINS_DIRECTORY, "out", "--overwrite", status=1)
    del expected["labelsTr/synth01.nii.gz"]
    assert read_file_contents("out") == expected


@pytest.mark.parametrize("error_type", [TypeError, KeyError, ValueError])
@pytest.mark.parametrize(
    ("module", "function_name"), [(sample_writer, "decode_steps"), (migrate, "_update_step_defaults")]
)
def test_a_programming_error_propagates(monkeypatch, error_type, module, function_name):
    def raise_error(*_):
        raise error_type("simulated bug")

    monkeypatch.setattr(module, function_name, raise_error)
    with pytest.raises(error_type, match="simulated bug"):
        augctl.replay(FIXTURES / "format-1-brains.jsonl", BRAINS_DIRECTORY, "out", jobs=1)


def test_every_constraint_names_a_stored_key():
    for name, constraints in step_schema.CONSTRAINED_KEYS.items():
        stored_keys = {field.encode_name for field in msgspec.structs.fields(OPERATIONS[name].step)}
        assert constraints.keys() <= stored_keys, name
