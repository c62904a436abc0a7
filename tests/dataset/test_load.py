"""Every entry point reports the same problems, and loading decodes each image at most once."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import make_random_case, save_array, write_random_case, write_random_dataset, write_text_file

import augctl
from augctl.io.formats import png

ENTRY_POINTS = {
    "open": lambda: augctl.open("data").cases,
    "folds": lambda: augctl.open("data").folds,
    "samples": lambda: augctl.open("data").samples(),
    "expand": lambda: augctl.expand("data", "out"),
    "nnunet": lambda: augctl.expand("data", "out", layout="nnunet"),
    "carvemix": lambda: augctl.carvemix("data", "out"),
    "preview": lambda: augctl.contact_sheet("data", "sheet.png"),
}


def write_photograph_as_label():
    write_random_dataset(3, ".png")
    rng = np.random.default_rng(0)
    for directory in ("images", "labels"):
        save_array(f"data/{directory}/c1.png", rng.integers(0, 255, (64, 64), np.uint8))
    return "labels/c1.png"


def write_red_and_green_jpeg_masks():
    for index in range(3):
        mask = np.zeros((64, 64, 3), np.uint8)
        mask[5:25, 5 + index : 25, 0] = mask[35:55, 35:55, 1] = 255
        save_array(f"data/images/c{index}.png", make_random_case(index, (64, 64))[0])
        save_array(f"data/labels/c{index}.jpg", mask)
    return "labels/c0.jpg"


def write_validation_label_of_wrong_size():
    write_random_dataset(3, ".png", "data/train")
    write_random_case("data/val/images/v.png", None)
    save_array("data/val/labels/v.png", np.zeros((20, 20), np.uint8))
    return "val/labels/v.png"


def write_disagreeing_folds():
    write_random_dataset(4, ".png")
    write_text_file("data/splits_final.json", [{"train": ["c0", "c1"], "val": ["c2", "c3"]}])
    write_text_file("data/cases.csv", "case,fold\nc0,0\nc1,1\nc2,0\nc3,1\n")
    return "different folds"


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    "write_dataset",
    [
        write_photograph_as_label,
        write_red_and_green_jpeg_masks,
        write_validation_label_of_wrong_size,
        write_disagreeing_folds,
    ],
)
def test_entry_points_raise_the_problems_that_inspect_lists(write_dataset, entry_point):
    expected_fragment = write_dataset()
    problems = augctl.inspect("data")["problems"]
    assert expected_fragment in problems[0]
    with pytest.raises(augctl.DataError) as error:
        ENTRY_POINTS[entry_point]()
    assert [line.replace(f"{Path.cwd()}/", "") for line in error.value.args] == problems
    assert not Path("out").exists()


def write_binary_labels(index, label):
    save_array(f"data/labels/c{index}.png", label)


def write_labels_with_two_foreground_values(index, label):
    save_array(f"data/labels/c{index}.png", label * (255 if index % 2 else 1))


def write_inverted_labels(index, label):
    save_array(f"data/labels/c{index}.png", 255 - 255 * label)


def write_labels_and_masks(index, label):
    write_binary_labels(index, label)
    save_array(f"data/fov/c{index}.png", np.pad(np.ones((28, 28), np.uint8), 2))


def write_instance_labels(index, label):
    instances = np.zeros_like(label)
    for instance_id, cell in enumerate(np.random.default_rng(index).permutation(25)[: 9 + index % 9], 1):
        row, column = 6 * np.array(divmod(cell, 5)) + 1
        instances[row : row + 4, column : column + 4] = instance_id
    save_array(f"data/labels/c{index}.png", instances)


@pytest.mark.parametrize(
    "write_labels",
    [
        write_binary_labels,
        write_labels_with_two_foreground_values,
        write_inverted_labels,
        write_labels_and_masks,
        write_instance_labels,
    ],
)
def test_loading_decodes_each_image_once(write_labels, monkeypatch):
    """There are more cases than stay cached, so a second read of a case would decode it again."""
    for index in range(70):
        image, label = make_random_case(index, (32, 32))
        save_array(f"data/images/c{index}.png", image)
        write_labels(index, label)
    decode_counts, read_png = Counter(), png.read_image
    monkeypatch.setattr(png, "read_image", lambda path: decode_counts.update([path]) or read_png(path))
    assert augctl.inspect("data", jobs=1)["problems"] == []
    assert [decode_counts[path] for path in Path("data/images").iterdir()] == [1] * 70


def test_held_out_and_training_labels_share_class_ids():
    write_random_dataset(3, ".png", "data/train")
    image, label = make_random_case(7, (14, 12))
    save_array("data/val/images/v.png", image)
    save_array("data/val/labels/v.png", 255 * label)
    assert {class_id for case in augctl.open("data").cases for class_id in np.unique(case.label)} == {0, 255}
    assert [entry["class"] for entry in augctl.inspect("data")["classes"]] == ["0", "255"]
