"""Masks whose values mean something other than they seem to: inverted ones, and means of raters."""

import numpy as np
import pytest
from helpers import load_array, read_file_contents, save_array
from remedies import get_stop, list_runnable_remedies, to_arguments
from scenes import make_scene, write_scenes
from scipy import ndimage

import augctl


@pytest.mark.parametrize("inverted_indices", [{2}, {0, 1, 2, 3, 4}])
def test_inverted_masks_stop_and_are_corrected(run_cli, inverted_indices):
    labels = write_scenes(7, change=lambda index, labels: (labels[index] ^ (index in inverted_indices)) * 255)
    correction, override = get_stop(augctl.expand, "data").remedies
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(correction))
    assert all(
        np.array_equal(load_array(f"out/labels/c{index:02}.png"), labels[index] * 255) for index in range(7)
    )
    run_cli("replay", "out/manifest.jsonl", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")
    run_cli("inspect", "data", *to_arguments(override))


def test_tiles_whose_class_covers_any_part_of_the_border_are_not_inverted():
    def cover_rows(index, labels):
        return np.where(np.arange(64)[:, None] < 8 * index, 1 - labels[index], labels[index]).astype(np.uint8)

    write_scenes(9, change=cover_rows)
    assert augctl.inspect("data")["problems"] == []


@pytest.mark.parametrize(("shift", "max_value"), [(1, 255), (2, 255), (1, 100)])
def test_an_integer_mean_of_raters_stops(run_cli, shift, max_value):
    def count_votes(label):
        return sum(np.roll(label, step, axis) for step, axis in ((0, 0), (shift, 0), (shift, 1), (-shift, 0)))

    labels = write_scenes(
        4,
        change=lambda index, labels: np.rint(count_votes(labels[index]) * (max_value / 4)).astype(np.uint8),
        shape=(128, 128),
    )
    threshold, classes = get_stop(augctl.expand, "data").remedies
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", *to_arguments(threshold))
    assert np.array_equal(load_array("out/labels/c01.png") > 0, count_votes(labels[1]) >= 2)
    run_cli("expand", "data", "classes", "-n", 1, "-r", "rigid", *to_arguments(classes))
    assert np.array_equal(load_array("classes/labels/c01.png"), load_array("data/labels/c01.png"))


def test_a_thin_numbered_class_in_one_case_is_no_fringe():
    def add_classes(index, labels):
        label = labels[index].copy()
        label[:8, :8] = 200
        label[8, 2:4] = 2 * (index == 1)
        return label

    write_scenes(4, change=add_classes)
    assert [entry["class"] for entry in augctl.inspect("data")["classes"]] == ["0", "1", "2", "200"]


def test_a_mask_that_was_halved_by_averaging_is_binary():
    def halve_mask(index, labels):
        large = make_scene(index, (128, 128))[1]
        return np.rint(255 * large.reshape(64, 2, 64, 2).mean(axis=(1, 3))).astype(np.uint8)

    write_scenes(4, change=halve_mask)
    report = augctl.inspect("data")
    assert report["problems"] == [] and len(report["classes"]) == 2


def test_real_heart_classes_in_even_greys_are_not_soft(real_data):
    for path in sorted((real_data / "study/cine/labels").iterdir())[:12]:
        for directory, gain in (("images", 1), ("labels", 85)):
            middle = load_array(path.parents[1] / directory / path.name)[..., 4]
            save_array(f"data/{directory}/{path.name}", gain * middle[..., None])
    report = augctl.inspect("data")
    assert report["problems"] == [] and len(report["classes"]) == 4


def test_a_remedy_selects_a_label_whose_name_ends_that_of_another(run_cli):
    labels = write_scenes(4, ("f{}.png", "f{}_mask.png"))
    for index, label in enumerate(labels):
        save_array(f"data/f{index}_wide_mask.png", ndimage.binary_dilation(label).astype(np.uint8))
    expected_sizes = [labels[1].sum(), ndimage.binary_dilation(labels[1]).sum()]
    sizes = []
    for remedy in list_runnable_remedies(get_stop(augctl.expand, "data"))[:2]:
        run_cli("expand", "data", "out", "-n", 0, "--layout", "nnunet", "--overwrite", *to_arguments(remedy))
        sizes.append(load_array("out/labelsTr/f1.png").sum())
    assert sorted(sizes) == expected_sizes
