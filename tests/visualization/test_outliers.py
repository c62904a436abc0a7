"""Bad samples rank first, whether a run wrote them or their files were edited."""

import json
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import load_array, read_manifest, save_array, write_case_arrays, write_recipe, write_text_file
from report_pages import get_text, write_disc_dataset, write_report
from scipy import ndimage

import augctl
from augctl.visualization.report import gallery


def remove_class(image, label):
    return image, np.where(label == label.max(), 0, label)


def duplicate_structure(image, label):
    moved_image, moved_label = (np.roll(array, len(label) // 2, axis=0) for array in (image, label))
    return np.where(moved_label, moved_image, image), np.where(moved_label, moved_label, label)


def shift_label(image, label):
    return image, np.roll(label, len(label) // 6, axis=0)


def invert_intensities(image, label):
    return image.max() - image, label


def shrink_structure(image, label):
    depths = ndimage.distance_transform_edt(label)
    return image, np.where(depths > np.quantile(depths[label > 0], 0.6), label, 0)


FAULTS = (remove_class, duplicate_structure, shift_label, invert_intensities, shrink_structure)


def inject_faults():
    """Edit five evenly spaced samples of OUT, and return their names."""
    samples = [record for record in read_manifest()[1] if record["steps"]]
    selected = samples[3 :: len(samples) // len(FAULTS)]
    for record, apply_fault in zip(selected, FAULTS, strict=True):
        paths = [Path("out", file["path"]) for file in (record["images"][0], record["label"])]
        for path, array in zip(paths, apply_fault(*map(load_array, paths)), strict=True):
            save_array(path, array, affine=nibabel.load(path).affine if ".nii" in path.name else None)
    return [record["id"] for record in selected]


def remove_recorded_statistics():
    """Without them, a fault is found only by comparison with the originals, as if the run had written it."""
    header, records = read_manifest()
    lines = [header, *({key: record[key] for key in record.keys() - {"statistics"}} for record in records)]
    write_text_file("out/manifest.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.fixture(autouse=True)
def few_plotted_samples(monkeypatch):
    monkeypatch.setattr(gallery, "MAX_SHOWN_SAMPLES", 29)  # the first twenty, and a random selection


@pytest.mark.parametrize(("name", "recipe"), [("hippocampus", "mri"), ("study/cine", "default")])
def test_five_bad_samples_among_200_real_ones_rank_in_the_first_twenty(real_data, name, recipe):
    augctl.expand(real_data / name, "out", count=200, recipe=recipe, notify=lambda notice: None)
    bad_ids = inject_faults()
    assert set(bad_ids) <= set(list(write_report().cards)[:20])
    remove_recorded_statistics()
    assert set(bad_ids) <= set(list(write_report().cards)[:20])


@pytest.mark.parametrize("has_originals", [True, False])
def test_bad_samples_rank_first_with_their_reasons(has_originals):
    augctl.expand(write_disc_dataset(), "out", count=60, originals=has_originals)
    assert "no sample scores above 1" in write_report().get_section_text("attention")
    bad_ids = inject_faults()
    remove_recorded_statistics()
    page = write_report()
    assert set(list(page.cards)[:5]) == set(bad_ids)
    assert "class 1 is missing" in get_text(page.cards[bad_ids[0]])


def test_edited_mixes_rank_first():
    augctl.carvemix(write_disc_dataset(), "out", count=30, notify=lambda notice: None)
    bad_ids = inject_faults()
    assert set(list(write_report().cards)[:5]) == set(bad_ids)


def test_a_recipe_that_damages_every_sample_scores_above_the_limit():
    augctl.expand(
        write_disc_dataset(), "out", count=30, recipe=write_recipe({"op": "shift"}, {"op": "invert"})
    )
    assert "30 of 30 samples score above 1" in write_report().get_section_text("attention")


def test_exchanged_classes_of_mirrored_samples_are_not_outliers():
    for seed, name in enumerate("abc"):
        label = np.zeros((64, 64), np.uint8)
        label[20:44, 6:26], label[28:36, 44:52] = 1, 2
        noise = np.random.default_rng(seed).integers(40, 80, label.shape)
        write_case_arrays((noise + 70 * label).astype(np.uint8), label, ".png", name)
    recipe = write_recipe({"op": "flip", "axes": ["x"], "p": 0.5}, {"op": "shift", "max": "3%"})
    augctl.expand("data", "out", count=12, recipe=recipe, swap_labels="1:2", notify=lambda notice: None)
    assert "no sample scores above 1" in write_report().get_section_text("attention")


def test_only_files_whose_content_changed_count_as_edited():
    augctl.expand(write_disc_dataset(), "out", copies=1, recipe="rigid")
    os.utime("out/manifest.jsonl", (0, 0))  # Every file is now newer, as after a copy.
    Path("out/labels/b_aug001.png").unlink()
    page = write_report()
    assert "1 case differ from those that the run wrote: b_aug001;" in page.get_section_text("attention")
    assert "b_aug001 unreadable" in get_text(next(iter(page.cards.values())))
