"""The contract that every operation and every built-in recipe must satisfy."""

import json
import shutil

import msgspec
import numpy as np
import pytest
from helpers import (
    load_array,
    read_file_contents,
    read_manifest,
    read_samples,
    write_case_arrays,
    write_recipe,
)

from augctl.ops import MIXES, OPERATIONS
from augctl.ops.base import IntensityOp
from augctl.output.step_codec import decode_steps, encode_steps
from augctl.pipeline.recipes import BUILT_IN_RECIPES, parse_recipe

BACKGROUND = 9


def make_case_arrays(dimensionality, seed=0):
    rng = np.random.default_rng(seed)
    shape = (26, 22, 18) if dimensionality == "3d" else (30, 26)
    interior = tuple(slice(4, -4) for _ in shape)
    image = np.full(
        shape if dimensionality == "3d" else (*shape, 3),
        BACKGROUND,
        np.int16 if dimensionality == "3d" else np.uint8,
    )
    image[interior] = rng.integers(40, 220, image[interior].shape)
    label = np.zeros(shape, np.uint8)
    label[interior] = rng.choice([3, 200], label[interior].shape)
    return image, label


@pytest.mark.parametrize("dimensionality", ["3d", "2d"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_preserves_dtypes_and_replays(run_cli, name, dimensionality):
    operation, (image, label) = OPERATIONS[name], make_case_arrays(dimensionality)
    extension = ".nii.gz" if dimensionality == "3d" else ".png"
    arguments = ["expand", "data", "out", "-n", 1]
    is_soft = name in MIXES and operation.soft_label
    if is_soft:  # A soft label requires a single class and a floating-point file format.
        label = np.where(label == 3, label, 0)
    if name in MIXES and operation.needs_lesion:  # The host needs unlabelled tissue for the lesion.
        label[9:] = 0
    data = write_case_arrays(image, label, extension)
    if name in MIXES:
        write_case_arrays(
            make_case_arrays(dimensionality, 1)[0],
            np.roll(label, 8 if operation.needs_lesion else 1, axis=0),
            extension,
            name="b",
        )
        arguments = ["carvemix", *arguments[1:], "--method", name]
        if operation.needs_lesion:
            arguments += ["--lesion-labels", "3,200"]
    else:
        arguments += [
            "-r",
            write_recipe({"op": name}),
            *(["--modality", "ct"] if name == "window_shift" else []),
        ]
    if is_soft and dimensionality == "2d":
        assert "floats" in run_cli(*arguments, status=2).err
        return
    if dimensionality == "3d" and getattr(operation, "support", "") == "colour":
        assert "change nothing" in run_cli(*arguments, status=1).err
        return
    run_cli(*arguments)
    record, new_image, new_label = read_samples()[0]
    assert [step["op"] for step in record["steps"]] == [name]
    assert (new_image.dtype, new_label.dtype) == (image.dtype, np.float32 if is_soft else label.dtype)
    assert new_image.shape[: label.ndim] == new_label.shape
    assert (
        0 <= new_label.min() < new_label.max() <= 1 if is_soft else set(np.unique(new_label)) <= {0, 3, 200}
    )
    steps = decode_steps(msgspec.Raw(json.dumps(record["steps"])))
    assert {type(step) for step in steps} == {operation.step}
    assert json.loads(bytes(encode_steps(steps))) == record["steps"]
    assert not np.array_equal(new_image, image)
    if isinstance(operation, IntensityOp):
        assert np.array_equal(new_label, label) and (new_image[label == 0] == BACKGROUND).all()
    run_cli("replay", "out/manifest.jsonl", data, "again")
    assert read_file_contents("again") == read_file_contents("out")


@pytest.mark.parametrize("name", [*OPERATIONS, "one_of", *BUILT_IN_RECIPES])
def test_recipes_command_prints_valid_recipes(run_cli, name):
    assert f"  {name} " in run_cli("recipes").out
    output = run_cli("recipes", name).out
    assert f"--method {name}" in output if name in MIXES else parse_recipe(output).steps


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_built_in_recipe_handles_degenerate_shapes(run_cli, name):
    for shape in [(9, 8, 7), (12, 1, 9), (1, 10, 11), (16, 12, 2)]:
        shutil.rmtree("out", ignore_errors=True)
        image = np.random.default_rng(0).uniform(1, 9, shape).astype(np.float32)
        run_cli("expand", write_case_arrays(image, (image > 5).astype(np.uint8)), "out", "-r", name, "-n", 4)
        assert all(
            np.isfinite(new_image).all() and new_image.size == image.size
            for _, new_image, _ in read_samples()
        )


@pytest.mark.parametrize("name", ["hippocampus", "heart", "ct", "em", "retina", "nuclei", "palette", "brain"])
def test_default_recipe_preserves_dtypes_and_classes_of_real_data(run_cli, real_data, name):
    run_cli("expand", real_data / name, "out", "--count", 2, "--no-originals")
    for record, image, label in read_samples():
        source = read_manifest()[0]["cases"][record["sources"][0]]
        source_image = load_array(real_data / name / source["images"][0])
        source_label = load_array(real_data / name / source["label"])
        assert (image.dtype, image.shape, label.dtype) == (
            source_image.dtype,
            source_image.shape,
            source_label.dtype,
        )
        assert name == "nuclei" or set(np.unique(label)) <= set(np.unique(source_label))
        assert 0.5 < np.count_nonzero(label) / np.count_nonzero(source_label) < 2
        if name == "brain":
            assert (image == source_image[0, 0, 0]).mean() > 0.7
    run_cli("verify", "out")
