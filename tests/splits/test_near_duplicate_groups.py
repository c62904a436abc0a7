"""How near-duplicates affect folds, held-out cases and reruns."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_manifest, read_splits, save_array, write_case_arrays
from scipy import ndimage


def make_tissue_image(seed, shape=(96, 120)):
    """Return a 2D image with a texture that depends on `seed`, in a constant field of view on black."""
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    field_of_view = (np.abs(np.indices(shape).T / shape - 0.5) < 0.42).all(axis=-1).T
    return (field_of_view * np.clip(130 + 25 * texture / texture.std(), 1, 255)).astype(np.uint8)


def write_labelled_case(name, image, extension=".png"):
    label = np.zeros(image.shape[: 3 if "nii" in extension else 2], np.uint8)
    label[tuple(slice(length // 2 - 4, length // 2 + 4) for length in label.shape)] = 1
    write_case_arrays(np.ascontiguousarray(image), label, extension, name)


def list_near_duplicates(run_cli, data="data", *options):
    return json.loads(run_cli("inspect", data, *options, "--json").out)["twins"]


def test_near_duplicates_share_a_fold_and_are_never_mixed_in_chained_runs(run_cli):
    for seed in range(6):
        write_labelled_case(f"c{seed}", make_tissue_image(seed))
        write_labelled_case(f"d{5 - seed}", np.flipud(make_tissue_image(seed)))
    duplicate_by_case = {f"c{index}": f"d{5 - index}" for index in range(6)} | {
        f"d{5 - index}": f"c{index}" for index in range(6)
    }
    run_cli("carvemix", "data", "out", "-n", 12, "--no-originals", "--lesion-labels", 1)
    assert all(
        duplicate_by_case[record["sources"][0]] != record["sources"][1] for record in read_manifest()[1]
    )
    run_cli("carvemix", "out", "next", "--count", 30, "--lesion-labels", 1)
    for out in ("out", "next"):
        origins = {record["id"]: record["origins"] for record in read_manifest(out)[1]}
        for fold in read_splits(out):
            assert {duplicate_by_case[name] for name in fold["val"]} == {*fold["val"]}
            assert all({*origins.get(name, [name])}.isdisjoint(fold["val"]) for name in fold["train"])
        assert "12 patients, one for each case; 6 sets of near-duplicates" in run_cli("verify", out).err
    folds = read_splits()
    folds[0]["train"].append(folds[0]["val"].pop())
    Path("out/splits_final.json").write_text(json.dumps(folds))
    assert "fold 0 leaks" in run_cli("verify", "out", status=1).out


@pytest.mark.parametrize("options", [[], ["--no-originals"]])
def test_near_duplicate_of_held_out_case_is_listed_first_and_excluded(run_cli, options):
    for name, seed in {"train/a": 0, "train/b": 0, "train/y": 1, "train/c": 2, "test/z": 1}.items():
        save_array(f"data/{name}.png", make_tissue_image(seed))
        save_array(f"data/{name}_mask.png", (make_tissue_image(seed) > 150).astype(np.uint8))
    assert list_near_duplicates(run_cli) == [["y", "z"], ["a", "b"]]
    assert "near-duplicates y (train), z (test)\nnear-duplicates a, b" in run_cli("inspect", "data").out
    assert "so y will be excluded" in run_cli("expand", "data", "out", "-n", 1, "-q", *options).err
    assert not list(Path("out").rglob("y*"))
    run_cli("verify", "out")


def test_suggested_distinct_key_separates_pair_in_data_and_output(run_cli):
    for name, seed in {"a": 0, "b": 0, "c": 1, "d": 2, "e": 2}.items():
        write_labelled_case(name, make_tissue_image(seed))
    remedy = re.search(r"distinct = .*", run_cli("expand", "data", "out", "-n", 1).err)[0]
    for data in ("data", "out"):
        Path(data, "augctl.toml").write_text(remedy)
        assert list_near_duplicates(run_cli, data) == [["d", "e"]]


def test_near_duplicate_of_unlabelled_held_out_image_is_excluded(run_cli):
    for seed in range(3):
        write_labelled_case(f"c{seed}", make_tissue_image(seed))
    save_array("data/images/extra.png", np.fliplr(make_tissue_image(0)))
    Path("data/augctl.toml").write_text('held_out = "extra"')
    assert "so c0 will be excluded" in run_cli("expand", "data", "out", "-n", 1, "-q").err


def test_rerun_regroups_folds_with_new_near_duplicates(run_cli):
    for seed in range(10):
        write_labelled_case(f"c{seed}", make_tissue_image(seed))
    run_cli("expand", "data", "out", "-n", 1)
    old_val_sets = [fold["val"] for fold in read_splits()]
    copied_id, replaced_id = old_val_sets[0][0], old_val_sets[1][0]
    shutil.copy(f"data/images/{copied_id}.png", f"data/images/{replaced_id}.png")
    assert "would move to another fold" in run_cli("expand", "data", "out", "-n", 1, status=1).err
    assert "so they are regrouped" in run_cli("expand", "data", "out", "-n", 1, "-q", "--overwrite").err
    new_val_sets = [fold["val"] for fold in read_splits()]
    assert (
        any({copied_id, replaced_id} <= {*val} for val in new_val_sets)
        and new_val_sets[2:] == old_val_sets[2:]
    )
