"""Distinguishing instance ids from class ids that number a series of similar structures."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import load_array, save_array
from remedies import get_stop, list_runnable_remedies, to_arguments
from scipy import ndimage

import augctl

SHAPE = (120, 120)


def draw_squares(centres, values, rng, half_sides=(3, 5)):
    label = np.zeros(SHAPE, np.uint8)
    for (row, column), value in zip(np.rint(centres).astype(int), values, strict=True):
        height, width = rng.integers(*half_sides, 2)
        label[row - height : row + height, column - width : column + width] = value
    return label


def make_spine(rng, first_value=None):
    """The field of view shows 8 to 10 vertebrae, from `first_value` or from a random one."""
    indices = np.arange(rng.integers(8, 11))
    centres = np.stack([8 + 11 * indices, np.full(len(indices), rng.integers(30, 90))], axis=1)
    return draw_squares(centres, indices + (first_value or rng.integers(8, 14)), rng)


def make_teeth(rng):
    """An arch in any orientation, in which two of 14 teeth are missing."""
    indices = np.sort(rng.permutation(14)[:12])
    angles = rng.uniform(0, 6) + 0.3 * indices
    centres = 60 + rng.uniform(42, 52) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return draw_squares(centres, indices + 1, rng)


def make_cells(rng, count=12):
    centres = 6 + 12 * np.stack(np.divmod(rng.permutation(100)[:count], 10), axis=1)
    return draw_squares(centres + rng.integers(-1, 2, centres.shape), range(1, count + 1), rng, (2, 5))


def make_raster_ordered_cells(rng, count_range=(9, 20)):
    return ndimage.label(make_cells(rng, rng.integers(*count_range)))[0].astype(np.uint8)


def make_size_ordered_cells(rng):
    label = make_cells(rng)
    return np.argsort(np.argsort(-np.bincount(label.ravel())))[label].astype(np.uint8)


def save_dataset(make_label, case_count):
    for index in range(case_count):
        rng = np.random.default_rng(index)
        label = make_label(rng)
        save_array(
            f"data/images/c{index}.png", rng.normal(80 + 30 * (label > 0), 20).clip(0).astype(np.uint8)
        )
        save_array(f"data/labels/c{index}.png", label)


@pytest.mark.parametrize("case_count", [1, 2, 6])
@pytest.mark.parametrize(
    ("make_label", "expected"),
    [
        (make_spine, False),
        (make_teeth, False),
        (make_cells, True),
        (make_raster_ordered_cells, True),
        (make_size_ordered_cells, True),
    ],
)
def test_anatomical_numbering_is_distinguished_from_instance_ids(make_label, expected, case_count):
    save_dataset(make_label, case_count)
    report = augctl.inspect("data", jobs=1)
    assert (report["instances"], report["problems"]) == (expected, [])


def test_few_objects_in_raster_order_are_instances():
    save_dataset(lambda rng: make_raster_ordered_cells(rng, (1, 6)), 12)
    assert augctl.inspect("data", jobs=1)["instances"]


def test_structures_of_mixed_sizes_with_gaps_in_their_values_are_not_merged():
    def make_label(rng):
        centres = 15 + 30 * np.stack(np.divmod(rng.permutation(16)[:10], 4), axis=1)
        values = 3 * rng.permutation(12)[:10] + 1
        large = draw_squares(centres[:5], values[:5], rng, (9, 14))
        return large + draw_squares(centres[5:], values[5:], rng, (2, 4))

    save_dataset(make_label, 5)
    assert len(get_stop(augctl.expand, "data", layout="nnunet", jobs=1).remedies) == 2


def test_vertebrae_keep_their_classes_in_the_nnunet_layout():
    save_dataset(make_spine, 6)
    augctl.expand("data", "out", copies=0, layout="nnunet", jobs=1)
    values = np.unique([load_array(path) for path in Path("data/labels").iterdir()])
    assert len(json.loads(Path("out/dataset.json").read_text())["labels"]) == len(values)


@pytest.mark.parametrize("case_count", [1, 5])
def test_chain_that_is_numbered_from_one_stops_with_both_remedies(run_cli, case_count):
    save_dataset(lambda rng: make_spine(rng, first_value=1), case_count)
    report = augctl.inspect("data", describe=True, jobs=1)
    assert report["instances"] is None and "numbered vertebrae" in report["problems"][0]
    assert "\n# instances = " in report["description"]
    remedies = list_runnable_remedies(get_stop(augctl.expand, "data", layout="nnunet", jobs=1))
    source = load_array("data/labels/c0.png")
    for remedy, expected in zip(remedies, [source, source > 0], strict=True):
        run_cli("expand", "data", "out", "-n", 0, "--layout", "nnunet", "--overwrite", *to_arguments(remedy))
        assert np.array_equal(load_array("out/labelsTr/c0.png"), expected)


def test_no_single_real_nuclei_case_is_read_as_classes(real_data):
    results = []
    for path in sorted((real_data / "nuclei/labels").iterdir()):
        label = load_array(path)
        save_array(f"{path.stem}/labels/a.png", label)
        save_array(f"{path.stem}/images/a.png", (50 + 99 * (label > 0)).astype(np.uint8))
        results.append(augctl.inspect(path.stem, jobs=1)["instances"])
    assert False not in results and results.count(True) >= 19
