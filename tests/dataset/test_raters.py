"""A mirrored sample exchanges the classes of a second rater's mask, and leaves binary masks binary."""

import json

import numpy as np
import pytest
from helpers import load_array, read_manifest, save_array, write_recipe, write_text_file

LEFT, RIGHT = np.zeros((2, 24, 32), np.uint8)
LEFT[6:16, 3:14], RIGHT[6:16, 18:27] = 1, 2
BOTH = LEFT + RIGHT
SWAPPED = np.array([0, 2, 1])


def expand_mirrored(run_cli, labels, masks):
    for index, (label, mask) in enumerate(zip(labels, masks, strict=True)):
        save_array(
            f"data/x/c{index}.png", np.random.default_rng(index).integers(0, 256, label.shape, np.uint8)
        )
        save_array(f"data/y/c{index}.png", label)
        save_array(f"data/z/c{index}.png", mask)
    write_text_file(
        "data/augctl.toml", 'images = "x/{case}.png"\nlabels = "y/{case}.png"\nmasks = "z/{case}.png"\n'
    )
    run_cli(
        "expand",
        "data",
        "out",
        "-n",
        1,
        "-r",
        write_recipe({"op": "flip", "axes": "x"}),
        "--swap-labels",
        "1:2",
    )
    return [load_array(f"out/z/c{index}_aug001.png")[:, ::-1] for index in range(len(masks))]


@pytest.mark.parametrize(
    ("labels", "masks"),
    [
        pytest.param([BOTH, BOTH, BOTH], [LEFT, RIGHT, 0 * BOTH], id="one side each"),
        pytest.param([BOTH, BOTH], [LEFT, np.roll(LEFT, 1, 0)], id="only class 1"),
        pytest.param([BOTH, BOTH], [LEFT > 0, LEFT > 0], id="1-bit file"),
        pytest.param([LEFT, RIGHT], [BOTH, LEFT], id="a side that the label lacks"),
    ],
)
def test_classes_of_a_rater_mask_are_exchanged(run_cli, labels, masks):
    for actual, mask in zip(expand_mirrored(run_cli, labels, masks), masks, strict=True):
        assert np.array_equal(actual, SWAPPED[mask.astype(int)])


@pytest.mark.parametrize("mask", [BOTH > 0, np.indices(BOTH.shape)[0] > 2], ids=["both sides", "body"])
def test_a_binary_mask_keeps_its_values(run_cli, mask):
    for actual in expand_mirrored(run_cli, [BOTH, BOTH, LEFT], [mask.astype(np.uint8)] * 3):
        assert np.array_equal(actual, mask)


def test_a_manifest_without_rater_masks_exchanges_only_masks_with_both_sides(run_cli):
    expand_mirrored(run_cli, [BOTH, BOTH], [BOTH, LEFT])
    header, records = read_manifest()
    # Without `length_units`, the manifest selects the rendering version of release 0.2.0.
    del header["reading"]["length_units"], header["style"]["rater_masks"]
    write_text_file("old.jsonl", "".join(json.dumps(line) + "\n" for line in (header, *records)))
    assert "voxels of z/c1_aug001.png differ" in run_cli("replay", "old.jsonl", "data", "old", status=1).err
    assert np.array_equal(load_array("old/z/c1_aug001.png")[:, ::-1], LEFT)
