"""The recorded statistics, against NumPy and SciPy on the written files."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    save_array,
    write_case_arrays,
    write_random_dataset,
    write_recipe,
    write_text_file,
)
from phantoms import make_ball_mask
from scipy import ndimage


def measure_original(run_cli, image, label, *options, **geometry):
    run_cli("expand", write_case_arrays(image, label, **geometry), "out", "-n", 1, "-r", "rigid", *options)
    return {entry["class"]: entry for entry in read_manifest()[1][0]["statistics"]}


@pytest.mark.parametrize("options", [("expand",), ("expand", "-r", "rigid"), ("carvemix", "--exact")])
def test_originals_and_samples_match_their_files(run_cli, options):
    shape, spacing = (110, 90, 70), (1, 1.5, 2)  # This is more than one chunk.
    for index in range(2):
        label = make_ball_mask(shape, (40 + 30 * index, 50, 45), 20).astype(np.uint8)
        label[make_ball_mask(shape, (30, 20, 20), 5) | make_ball_mask(shape, (70, 20, 25), 6)] = 2
        image = np.random.default_rng(index).normal(100, 10, shape) + 50 * label + np.arange(70)
        write_case_arrays(image.astype(np.float32), label, name=f"c{index}", spacing=spacing)
    run_cli(options[0], "data", "out", "-n", 2, *options[1:])
    for record in read_manifest()[1]:
        image, label = (
            load_array(Path("out", file["path"])) for file in (*record["images"], record["label"])
        )
        assert [entry["class"] for entry in record["statistics"]] == np.unique(label).tolist()
        for entry in record["statistics"]:
            mask = label == entry["class"]
            assert entry["voxels"] == mask.sum()
            assert entry["volume"] == pytest.approx(3 * mask.sum(), rel=1e-3)
            centroid = (np.array(ndimage.center_of_mass(mask)) + 0.5) / mask.shape
            assert entry["centroid"] == pytest.approx(centroid, abs=0.02)
            assert entry["mean"] == pytest.approx([image[mask].mean()], abs=0.3 * float(image[mask].std()))
            assert entry["std"] == pytest.approx([image[mask].std()], rel=0.3)
            if entry["class"]:
                sizes = np.bincount(ndimage.label(mask)[0].ravel())[1:]
                assert entry["components"] == (sizes > 0.01 * sizes.max()).sum()


@pytest.mark.parametrize("seed", range(4))
def test_component_counts_of_random_shapes(run_cli, seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 36)), 1.5)
    label = (field > 0.05).astype(np.uint8)
    statistics = measure_original(run_cli, 100 * label + 20, label, "--background-label", 0, extension=".png")
    sizes = np.bincount(ndimage.label(label, np.ones((3, 3)))[0].ravel())[1:]
    assert statistics[1]["components"] == (sizes > 0.01 * sizes.max()).sum() > 1


def test_a_single_voxel_and_a_single_slice_survive_subsampling(run_cli):
    label = np.zeros((64, 700, 8), np.uint8)
    label[5:9, 2:-2, 3] = label[15:19, 2:-2, 3] = 1
    label[41, 333, 5] = 2
    image = np.random.default_rng(0).uniform(10, 20, label.shape).astype(np.float32) + 100 * (label > 0)
    statistics = measure_original(run_cli, image, label)
    assert (statistics[1]["voxels"], statistics[1]["components"]) == (8 * 696, 2)
    assert (statistics[2]["voxels"], statistics[2]["std"]) == (1, [0])
    assert statistics[2]["mean"] == pytest.approx([image[41, 333, 5]], rel=1e-3)


@pytest.mark.parametrize("has_small_class", [False, True])
def test_a_texture_has_exact_voxel_counts(run_cli, has_small_class):
    label = np.zeros((200, 240), np.uint8)
    label[60:190, 100:230] = np.arange(130) % 6 < 2
    label[77, 13] = 2 * has_small_class
    image = np.where(label, 50 + np.arange(200)[:, None], 10).astype(np.uint8)
    statistics = measure_original(run_cli, image, label, "--no-instances", extension=".png")
    assert [entry["voxels"] for entry in statistics.values()] == np.bincount(label.ravel()).tolist()
    assert statistics[1]["centroid"] == pytest.approx([164 / 240, 125 / 200, 0.5], abs=0.04)
    assert statistics[1]["mean"] == pytest.approx([image[label == 1].mean()], rel=0.05)


def test_instances_are_one_class_and_touching_ones_count_separately(run_cli):
    label = np.zeros((40, 40), np.uint8)
    label[10:15, 5:35] = np.repeat([3, 7, 8, 20, 21, 40], 5)
    image = make_random_case(0, label.shape)[0]
    statistics = measure_original(run_cli, image, label, "--instances", extension=".png")
    assert list(statistics) == [0, 1]
    assert (statistics[1]["voxels"], statistics[1]["components"]) == (150, 6)
    assert read_manifest()[0]["instances"]


def test_values_that_are_not_finite_are_skipped(run_cli):
    image, label = make_random_case()
    image[label == 0], image[tuple(np.argwhere(label)[0])] = np.nan, np.inf
    statistics = measure_original(run_cli, image, label)
    assert statistics[0]["mean"] == [None]
    assert statistics[1]["mean"] == pytest.approx([image[np.isfinite(image)].mean()], rel=0.15)


def test_a_soft_label_is_rounded(run_cli):
    run_cli("carvemix", write_random_dataset(), "out", "-n", 2, "--method", "mixup")
    for record in read_manifest()[1]:
        is_foreground = load_array(Path("out", record["label"]["path"])) >= 0.5
        voxel_counts = Counter({entry["class"]: entry["voxels"] for entry in record["statistics"]})
        assert voxel_counts[1] == is_foreground.sum()


def test_warnings_are_recorded_independently_of_the_paths_and_of_reruns(run_cli):
    write_random_dataset(extension=".png")
    save_array("data/images/unpaired.png", make_random_case(9, (14, 12))[0])
    recipe = write_recipe({"op": "noise", "std": [1e-4, 2e-4], "p": 1})
    options = ("-n", 1, "-r", recipe, "--skip-unpaired")
    printed = run_cli("expand", "data", "out", *options, "-q").err.splitlines()
    recorded = read_manifest()[0]["warnings"]
    assert len(recorded) == len(printed) and "changed no voxel" in recorded[-1]
    expected = read_file_contents("out")
    Path("out/images/c0_aug001.png").unlink()
    run_cli("expand", "data", "out", *options)
    run_cli("expand", Path(shutil.copytree("data", "other place")).absolute(), "new", *options)
    assert read_file_contents("out") == read_file_contents("new") == expected


@pytest.mark.parametrize("path", ["data/splits_final.json", "folds/mine.json"])
def test_a_warning_about_a_file_has_no_directory_of_the_user(run_cli, path):
    write_random_dataset(4)
    write_text_file(path, [{"train": ["c0", "c1"], "val": ["c2", "gone"]}])
    options = ("--splits", Path(path).absolute()) if path.startswith("folds") else ()
    printed = run_cli("expand", Path("data").absolute(), "out", "-n", 1, "-r", "rigid", *options, "-q").err
    recorded = "".join(read_manifest()[0]["warnings"])
    assert str(Path(path).absolute()) in printed
    assert Path(path).name in recorded and str(Path.cwd()) not in recorded


@pytest.mark.parametrize(
    ("options", "expected"),
    [((), "'my out' report.html\n"), (("--no-originals",), "'my out' report.html --data 'my data'\n")],
)
def test_the_summary_names_the_report_command(run_cli, options, expected):
    summary = run_cli("expand", write_random_dataset(root="my data"), "my out", "-n", 1, *options).err
    assert summary.endswith(f"augctl report {expected}")
