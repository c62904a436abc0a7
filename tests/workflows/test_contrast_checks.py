"""The channels that `random_contrast` refuses, and its warning about lesions."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_manifest,
    save_array,
    write_random_dataset,
    write_recipe,
    write_text_file,
)
from remedies import list_runnable_remedies, to_arguments

import augctl

LESION_WARNING = "the labels seem to include lesions"


def write_two_channel_dataset():
    for seed in range(2):
        image, label = make_random_case(seed)
        save_array(f"data/imagesTr/c{seed}_0000.nii.gz", image)
        save_array(f"data/imagesTr/c{seed}_0001.nii.gz", image + 1)
        save_array(f"data/labelsTr/c{seed}.nii.gz", label)


@pytest.mark.parametrize("modality", ["ct", "pet", "adc"])
def test_physical_channel_is_refused_with_working_remedies(run_cli, modality):
    write_text_file(write_random_dataset() / "augctl.toml", f'modality = "{modality}"')
    with pytest.raises(augctl.UsageError, match=f"channel 0 .*{modality.upper()}") as raised:
        augctl.expand("data", "out", recipe="random-contrast")
    assert not list(Path().glob("out/**/*.nii.gz"))
    remedies = list_runnable_remedies(raised.value)
    assert len(remedies) == 2
    for remedy in remedies:
        run_cli("expand", "data", "out", "-r", "random-contrast", "--overwrite", *to_arguments(remedy))


@pytest.mark.parametrize("keys", [{}, {"channels": [1]}])
def test_physical_channel_beside_mri_is_unchanged(run_cli, keys):
    write_two_channel_dataset()
    recipe = write_recipe({"op": "random_contrast"} | keys)
    output = run_cli("expand", "data", "out", "-n", 1, "-r", recipe, "--modality", "pet,mri")
    assert ("physical unit of channel 0" in output.err) == (not keys)
    record = next(record for record in read_manifest()[1] if record["id"] == "c0_aug001")
    is_unchanged = [
        np.array_equal(load_array(f"out/{entry['path']}"), load_array(f"data/imagesTr/c0_000{index}.nii.gz"))
        for index, entry in enumerate(record["images"])
    ]
    assert is_unchanged == [True, False]


@pytest.mark.parametrize("channels", ["all", [0, 1]])
def test_listed_physical_channel_is_refused(run_cli, channels):
    write_two_channel_dataset()
    recipe = write_recipe({"op": "one_of", "steps": [{"op": "random_contrast", "channels": channels}]})
    output = run_cli("expand", "data", "out", "-r", recipe, "--modality", "mri,ct", status=2)
    assert "channel 1 (CT)" in output.err and "channels key" in output.err


@pytest.mark.parametrize(
    ("description", "should_warn"),
    [
        ("", False),  # Three cases are too few to compare their shapes.
        ('classes = { 1 = "liver" }', False),
        ('classes = { 1 = "tumour" }', True),
        ("lesion = 1", True),
    ],
)
def test_named_or_declared_lesion_causes_a_warning(run_cli, description, should_warn):
    write_text_file(write_random_dataset() / "augctl.toml", description)
    assert (LESION_WARNING in run_cli("expand", "data", "out", "-r", "random-contrast").err) == should_warn
    assert LESION_WARNING not in run_cli("expand", "data", "other", "--dry-run").err


@pytest.mark.parametrize("is_lesion", [False, True])
def test_varying_size_and_position_cause_a_warning(run_cli, is_lesion):
    rng = np.random.default_rng(0)
    for index in range(8):
        label = np.zeros((30, 30, 30), np.uint8)
        start, size = (rng.integers(2, 18, 3), 2 + index) if is_lesion else ((10, 10, 10), 8)
        label[tuple(slice(first, first + size) for first in start)] = 1
        save_array(f"data/images/c{index}.nii.gz", np.float32(rng.uniform(20, 60, label.shape) + 90 * label))
        save_array(f"data/labels/c{index}.nii.gz", label)
    output = run_cli("expand", "data", "out", "-r", "random-contrast", "--dry-run")
    assert (LESION_WARNING in output.err) == is_lesion


@pytest.mark.parametrize(
    ("name", "should_warn"), [("study/breast", True), ("hippocampus", False), ("heart", False)]
)
def test_warning_matches_real_labels(run_cli, real_data, name, should_warn):
    output = run_cli("expand", real_data / name, "out", "-r", "random-contrast", "--dry-run", "-n", 1)
    assert (LESION_WARNING in output.err) == should_warn
