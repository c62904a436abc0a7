"""Replacing the host's lesion or adding to it, and the lesion count and load that result."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    load_array,
    read_file_contents,
    read_manifest,
    read_samples,
    save_array,
    write_recipe,
    write_text_file,
)
from mixes import count_components, load_mixes, save_noisy_case
from phantoms import make_ball_mask, write_head_phantom
from scipy import ndimage

SHAPE = (56, 56, 48)


def save_blob_case(name, seed, shape=SHAPE):
    """Save a bright, blurred lesion of irregular shape in uniform tissue. Its label omits the blur."""
    rng = np.random.default_rng(seed)
    centre = np.array(shape) / 2 + rng.uniform(-8, 8, len(shape))
    lesion = (
        sum(
            make_ball_mask(shape, centre + rng.uniform(-3, 3, len(shape)), rng.uniform(4, 8))
            for _ in range(3)
        )
        > 0
    )
    image = 100 + 100 * ndimage.gaussian_filter(ndimage.binary_dilation(lesion).astype(float), 0.5)
    save_noisy_case(name, np.atleast_3d(image), np.atleast_3d(lesion))
    write_text_file("data/dataset.json", {"labels": {"background": 0, "tumour": 1}})
    return lesion.sum()


@pytest.mark.parametrize("shape", [SHAPE, (64, 64)])
def test_replacement_takes_the_hosts_position_and_leaves_no_unlabelled_rest(run_cli, shape):
    sizes = {f"p{seed}": save_blob_case(f"p{seed}", seed, shape) for seed in range(4)}
    run_cli("carvemix", "data", "out", "-n", 3, "--save-regions")
    for record, image, label, host_image, host_label, _ in load_mixes():
        smaller, larger = sorted(sizes[name] for name in record["sources"])
        assert count_components(label) == 1 and 0.85 * smaller < label.sum() < 1.15 * larger
        assert (label & host_label).sum() > 0.5 * min(label.sum(), host_label.sum())
        assert image[label > 0].mean() > 190
        is_distant = ndimage.distance_transform_edt(label == 0) > 3
        assert (image[is_distant] > 150).sum() <= 0.002 * host_label.sum()
        mix_mask = load_array(f"out/{record['region']['path']}") > 0
        assert np.array_equal(image[~mix_mask], host_image[~mix_mask]) and mix_mask[label != host_label].all()
    run_cli("replay", "out", "data", "replayed")
    assert read_file_contents("out") == read_file_contents("replayed")


def test_part_of_the_hosts_lesion_that_its_label_omits_is_erased_too(run_cli):
    for index, (radius, visible_radius) in enumerate([(9, 13), (5, 5)]):
        lesion, visible = (
            make_ball_mask(SHAPE, (26 + 4 * index, 28, 24), size) for size in (radius, visible_radius)
        )
        save_noisy_case(
            f"p{index}", make_ball_mask(SHAPE, (28, 28, 24), 27) * (100 + 100.0 * visible), lesion
        )
    run_cli("carvemix", "data", "out", "-n", 3)
    for record, image, label in read_samples():
        if record["sources"][0] == "p0":
            assert image[ndimage.distance_transform_edt(label == 0) > 3].max() < 150


@pytest.mark.parametrize(
    ("mode", "expected_counts"),
    [
        ("auto", {"a": 1, "b": 1, "healthy": 1}),
        ("add", {"a": 2, "b": 2, "healthy": 1}),
        ("replace", {"a": 1, "b": 1}),
    ],
)
def test_lesion_mode_sets_the_lesion_count(run_cli, mode, expected_counts):
    write_head_phantom("a", offset=(7, 0, 0), radius=4)
    write_head_phantom("b", offset=(-6, 3, 0))
    write_head_phantom("healthy", radius=0)
    stderr = run_cli("carvemix", "data", "out", "-n", 2, "--lesion-mode", mode).err
    assert {
        (record["sources"][0], count_components(label)) for record, _, label in read_samples()
    } == expected_counts.items()
    assert ("no donor fits 1 case (healthy); rejected 48 attempts: 48 for no lesion of the" in stderr) == (
        mode == "replace"
    )


def save_rgb_cases(tint, radius=9):
    for index, centre in enumerate([(25, 25), (25, 70), (70, 25), (70, 70)]):
        lesion = make_ball_mask((96 + 2 * index, 96), centre if radius < 20 else (48, 48), radius)
        grey = 100 + 60 * lesion + np.random.default_rng(index).normal(0, 2, lesion.shape)
        grey += 15 * np.sin(np.arange(96) / 12 + index / 2)  # The alignment search matches this pattern.
        save_array(f"data/images/p{index}.png", (grey[..., None] * tint).astype(np.uint8))
        save_array(f"data/labels/p{index}.png", lesion.astype(np.uint8))
    write_text_file("data/dataset.json", {"labels": {"background": 0, "polyp": 1}})


@pytest.mark.parametrize(
    ("tint", "radius", "options", "expected_counts"),
    [
        pytest.param((1, 0.6, 0.5), 9, (), [1, 2, 1, 2], id="colour"),
        pytest.param((1, 0.99, 1), 9, (), [1] * 4, id="grey-as-rgb"),
        pytest.param((1, 0.6, 0.5), 40, (), [1] * 4, id="no-room"),
        pytest.param((1, 0.6, 0.5), 9, ("--lesion-mode", "replace"), [1] * 4, id="forced"),
    ],
)
def test_every_second_colour_sample_gains_a_lesion(run_cli, tint, radius, options, expected_counts):
    save_rgb_cases(tint, radius)
    run_cli("carvemix", "data", "out", "-n", 4, *options)
    assert [count_components(label) for _, _, label in read_samples()] == 4 * expected_counts


def test_sample_does_not_depend_on_the_modes_of_the_hosts_other_samples(run_cli):
    """With three donors, one replaces and then adds, and another does the reverse."""
    save_rgb_cases((1, 0.6, 0.5))
    for copies in (2, 6):
        run_cli("carvemix", "data", f"out{copies}", "-n", copies)
    run_cli("carvemix", "data", "out2", "-n", 6)
    assert read_file_contents("out2") == read_file_contents("out6")


@pytest.mark.parametrize("option", [("--exact",), ("--method", "splice")])
def test_lesion_mode_excludes_other_methods(run_cli, option):
    write_head_phantom("a")
    stderr = run_cli("carvemix", "data", "out", "--lesion-mode", "add", *option, status=2).err
    assert f"--lesion-mode add applies to a fitted carvemix, so it excludes {' '.join(option)}" in stderr


def test_lesion_replaces_only_one_of_its_own_class(run_cli):
    """Each class has its own site, as a primary tumour and a lymph node do."""
    sites = {1: make_ball_mask(SHAPE, (16, 28, 24), 7), 2: make_ball_mask(SHAPE, (42, 28, 24), 5)}
    for index, class_ids in enumerate([(1, 2), (1,), (2,), (1, 2)]):
        label = sum(class_id * np.roll(sites[class_id], 2 * index, 1) for class_id in class_ids)
        save_noisy_case(f"p{index}", 100 + 80.0 * (label > 0), label)
    run_cli("carvemix", "data", "out", "-n", 4, "--lesion-labels", "1,2")
    for _, image, label, host_image, host_label, _ in load_mixes():
        assert {*np.unique(label)} == {*np.unique(host_label)} and (image != host_image).any()
        assert not (label[29:] == 1).any() and not (label[:29] == 2).any()


def test_other_lesions_of_the_host_are_unchanged(run_cli):
    for name, centres in (
        ("two", [(16, 16, 24), (40, 40, 24)]),
        ("one", [(28, 20, 20)]),
        ("other", [(20, 30, 26)]),
    ):
        lesion = sum(make_ball_mask(SHAPE, centre, 5 + len(name) % 2) for centre in centres)
        save_noisy_case(name, 100 + 80.0 * lesion, lesion)
    run_cli("carvemix", "data", "out", "-n", 4)
    for _, image, label, host_image, host_label, _ in load_mixes():
        component_ids, count = ndimage.label(host_label)
        changed_ids = np.unique(component_ids[(image != host_image) & (host_label > 0)])
        assert count_components(label) == count and len(changed_ids) == 1


@pytest.mark.parametrize("mode", ["auto", "replace"])
def test_scattered_lesions_get_additions_of_a_part_of_the_real_load(run_cli, mode):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        centres = 12 + 20 * np.indices((4, 4)).reshape(2, -1).T[rng.permutation(16)[:10]]
        lesion = sum(make_ball_mask((96, 96), centre, rng.uniform(2, 5)) for centre in centres)[..., None]
        save_noisy_case(f"p{seed}", 100 + 80.0 * lesion, lesion)
    run_cli("carvemix", "data", "out", "-n", 3, "--lesion-mode", mode)
    for _, _, label, _, host_label, pasted in load_mixes():
        if mode == "auto":
            assert label[host_label > 0].all() and 12 <= count_components(label) <= 16
        else:
            assert count_components(label) == 10 and pasted.any()
        assert 0.6 < label.sum() / host_label.sum() < 1.9


def test_mask_of_a_replaced_lesion_is_replaced_too(run_cli):
    for seed in range(3):
        save_blob_case(f"p{seed}", seed)
        label = load_array(f"data/labels/p{seed}.nii.gz")
        save_array(f"data/second/p{seed}.nii.gz", ndimage.binary_erosion(label).astype(np.uint8))
    write_text_file("data/augctl.toml", "masks = { second = 'second/{case}.nii.gz' }")
    run_cli("carvemix", "data", "out", "-n", 2)
    for record, _, label in read_samples():
        mask = load_array(Path("out", record["masks"][0]["path"])) > 0
        assert label[mask].mean() > 0.99 and mask.sum() > 0.5 * label.sum()


def test_crop_after_a_replacement_keeps_the_new_lesion(run_cli):
    for seed in range(3):
        save_blob_case(f"p{seed}", seed)
    run_cli("carvemix", "data", "out", "-n", 3, "-r", write_recipe({"op": "crop", "size": 10, "labelled": 1}))
    assert all(label.any() for _, _, label in read_samples()) and len(read_manifest()[1]) == 12


def test_real_gliomas_stay_solitary_and_near_the_hosts_position(run_cli, real_data):
    run_cli("carvemix", real_data / "heads", "out", "-n", 2, "--no-originals")
    for _, _, label, _, host_label, _ in load_mixes(real_data / "heads"):
        assert count_components(label) <= count_components(host_label)
        assert ((label > 0) & (host_label > 0)).sum() > 0.35 * min(map(np.count_nonzero, (label, host_label)))
