"""Steps are sampled for the grid that they apply to, from streams that are stable across Python versions."""

import random

import numpy as np
import pytest
from helpers import load_array, read_samples, write_case_arrays, write_recipe
from scipy import ndimage, stats

from augctl.core.random import RandomStream


def write_host_and_donor(shape=(48, 40, 24)):
    """Write a healthy host and a donor with a lesion near one corner, and return the lesion mask."""
    noise = np.random.default_rng(0).normal(100, 2, shape).astype(np.float32)
    lesion = np.zeros(shape, np.uint8)
    lesion[4:10, 5:11, 4:10] = 1
    write_case_arrays(noise + 80 * lesion, lesion, name="donor")
    write_case_arrays(noise[::-1].copy(), name="host")
    return lesion


@pytest.mark.parametrize("options", [[], ["--exact"], ["--method", "cutmix"], ["--method", "mixup"]])
def test_keep_labels_keeps_a_pasted_lesion_in_view(run_cli, options):
    write_host_and_donor()
    shift = write_recipe({"op": "shift", "max": "45%", "keep_labels": True}, border="background")
    run_cli("carvemix", "data", "out", "-n", 8, "-r", shift, "--save-regions", *options)
    run_cli("carvemix", "data", "unshifted", "-n", 8, *options)
    unshifted_labels = {record["id"]: label for record, _, label in read_samples("unshifted")}
    lesion, shifted_count = load_array("data/labels/donor.nii.gz") > 0, 0
    for record, _, label in read_samples():
        mix, *spatial_steps = record["steps"]
        expected_lesion = lesion
        if "pieces" in mix:
            expected_lesion = unshifted_labels[record["id"]]
        elif "lambda_mm" in mix:
            expected_lesion = ndimage.distance_transform_edt(lesion) >= max(1, -mix["lambda_mm"])
        elif "start" in mix:
            expected_lesion = lesion[tuple(map(slice, mix["start"], mix["stop"], strict=True))]
        assert np.count_nonzero(label) == expected_lesion.sum()
        shifted_count += bool(spatial_steps)
    assert shifted_count > 5


@pytest.mark.parametrize("options", [[], ["--exact"], ["--align", "register"], ["--method", "mixup"]])
def test_labelled_crop_contains_a_pasted_lesion(run_cli, options):
    write_host_and_donor()
    crop = write_recipe({"op": "flip", "p": 0.5}, {"op": "crop", "size": 6, "labelled": True})
    run_cli("carvemix", "data", "out", "-n", 10, "-r", crop, *options)
    assert [(label.shape, label.any()) for _, _, label in read_samples()] == [((6, 6, 6), True)] * 10


def test_labelled_crop_ignores_a_label_that_cutmix_removed(run_cli):
    lesion = write_host_and_donor()
    write_case_arrays(load_array("data/images/host.nii.gz"), lesion[::-1, ::-1].copy(), name="host")
    crop = write_recipe({"op": "crop", "size": 4, "labelled": True})
    run_cli("carvemix", "data", "out", "-n", 40, "-r", crop, "--method", "cutmix", "--exact")
    checked_count = 0
    for record, _, label in read_samples():
        host, donor = (load_array(f"data/labels/{name}.nii.gz") for name in record["sources"])
        box = tuple(map(slice, record["steps"][0]["start"], record["steps"][0]["stop"], strict=True))
        host[box] = donor[box]
        if host.sum() > lesion.sum() / 2:
            checked_count += 1
            assert label.any()
    assert checked_count > 40


def test_cutout_listed_before_crop_is_inside_the_crop(run_cli):
    image = np.pad(np.full((90, 90), 200, np.uint8), 1)
    steps = write_recipe({"op": "cutout", "count": 1, "size": "5px"}, {"op": "crop", "size": 12})
    run_cli("expand", write_case_arrays(image, None, ".png"), "out", "-n", 20, "-r", steps)
    assert all(
        ndimage.binary_erosion(new_image == 0, np.ones((5, 5))).any() for _, new_image, _ in read_samples()
    )


@pytest.mark.parametrize("blur_first", [True, False])
def test_blur_sigma_in_mm_is_independent_of_step_order(run_cli, blur_first):
    image = np.zeros((61, 61, 61), np.float32)
    image[28:33, 28:33, 28:33] = 100
    steps = [{"op": "blur", "sigma": "4mm", "keep_background": False}, {"op": "resample", "spacing": "2mm"}]
    run_cli(
        "expand",
        write_case_arrays(image),
        "out",
        "-n",
        1,
        "-r",
        write_recipe(*(steps if blur_first else steps[::-1])),
    )
    profile = read_samples()[0][1].sum(axis=(1, 2))
    millimetres = 2 * (np.arange(len(profile)) - (len(profile) - 1) / 2)
    cube_variance = 5**2 / 12
    assert np.average(millimetres**2, weights=profile) - cube_variance == pytest.approx(4**2, rel=0.08)


def test_random_stream_values_are_stable():
    """The values derive from `Random.random`, the only sequence that Python guarantees to keep."""
    reference = random.Random()
    reference.seed("7/a", version=2)
    uniforms = [reference.random() for _ in range(5)]
    rng = RandomStream(7, "a")
    assert rng.sample_uniform(2, 6) == 2 + 4 * uniforms[0]
    assert rng.sample_integer(-3, 3) == int(7 * uniforms[1]) - 3
    assert rng.choose_item("abcde") == "abcde"[int(5 * uniforms[2])]
    assert rng.sample_normal() == pytest.approx(stats.norm.ppf(uniforms[3]))
    assert rng.sample_seed() == int(uniforms[4] * 2**48)


def test_random_stream_has_the_expected_distributions():
    rng = RandomStream(0)
    assert stats.kstest([rng.sample_normal() for _ in range(4000)], "norm").pvalue > 0.01
    assert (
        stats.kstest([rng.sample_symmetric_beta(0.2) for _ in range(4000)], stats.beta(0.2, 0.2).cdf).pvalue
        > 0.01
    )
    values, counts = np.unique([rng.sample_integer(-2, 2) for _ in range(4000)], return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1, 2] and stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("method", ["carvemix", "splice", "cutmix", "mixup"])
def test_sampling_uses_only_the_stable_random_method(run_cli, monkeypatch, method):
    from augctl.core import random as streams
    from augctl.ops import MIXES, OPERATIONS

    class StableRandom:
        def __init__(self, seed):
            self.random = random.Random(seed).random

    write_host_and_donor()
    all_operations = write_recipe(*({"op": name} for name in OPERATIONS if name not in MIXES))
    arguments = (
        "carvemix",
        "data",
        "out",
        "--method",
        method,
        "-r",
        all_operations,
        "--dry-run",
        "--json",
        "-j",
        1,
    )
    expected = run_cli(*arguments).out
    monkeypatch.setattr(streams, "Random", StableRandom)
    assert run_cli(*arguments).out == expected
