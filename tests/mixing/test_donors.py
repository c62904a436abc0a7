"""Donors have the host's modality, constant channels and cluster, and an error names what excludes them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_samples, save_array
from phantoms import make_ball_mask, write_head_phantom
from scipy import ndimage

MIX_COMMAND = ("carvemix", "data", "out", "--method", "cutmix", "--align", "centre", "-j", 1)


def list_source_pairs(directory="out"):
    return [tuple(record["sources"]) for record, *_ in read_samples(directory)]


def copy_cases(images, get_name):
    """Copy `images` and their labels to `data`, and return their new names."""
    names = [get_name(index, image) for index, image in enumerate(images)]
    for name, image in zip(names, images, strict=True):
        label = str(image).replace("/images/", "/labels/").replace("_image.", "_mask.")
        for directory, source in (("images", image), ("labels", label)):
            Path("data", directory).mkdir(parents=True, exist_ok=True)
            shutil.copy(source, f"data/{directory}/{name}.nii.gz")
    return names


def save_slice(name, noise, seed, contrast=60):
    lesion = make_ball_mask((48, 48), (14 + seed % 5 * 4, 24), 6) & (contrast != 0)
    rng = np.random.default_rng(seed)
    texture = ndimage.gaussian_filter(rng.normal(size=(48, 48)), 2.5)
    image = rng.normal(110 + 25 * texture / texture.std() + contrast * lesion, noise)
    save_array(f"data/images/{name}.png", image.clip(0, 255).astype(np.uint8))
    save_array(f"data/labels/{name}.png", lesion.astype(np.uint8))


@pytest.mark.parametrize("are_names_neutral", [False, True])
def test_pet_is_not_mixed_with_mri(run_cli, real_data, are_names_neutral):
    images = sorted(real_data.glob("sarcoma/*/[MP]*_image*"))
    names = copy_cases(
        images,
        lambda index, image: f"s{index:02}" if are_names_neutral else f"s{index:02}_{image.name[:-13]}",
    )
    is_pet = {name: "PET" in image.name for name, image in zip(names, images, strict=True)}
    run_cli(*MIX_COMMAND, "-n", 2)
    assert [is_pet[host] == is_pet[donor] for host, donor in list_source_pairs()] == [True] * 32


@pytest.mark.parametrize(("ssfp_count", "lge_count"), [(6, 6), (8, 8), (12, 4)])
def test_heart_sequences_are_not_mixed(run_cli, real_data, ssfp_count, lge_count):
    ssfp, lge = (sorted(real_data.glob(f"sites/{name}/images/*")) for name in ("ssfp", "lge"))
    names = copy_cases(ssfp[:ssfp_count] + lge[:lge_count], lambda index, _: f"s{index:02}")
    assert "mixed only within 2 clusters" in run_cli(*MIX_COMMAND, "-n", 2).err
    pairs, ssfp_names = list_source_pairs(), names[:ssfp_count]
    assert [(host in ssfp_names) == (donor in ssfp_names) for host, donor in pairs] == [True] * 2 * len(names)


@pytest.mark.parametrize(("name", "case_count"), [("lungs", 2), ("heads", 6)])
def test_every_pair_of_a_homogeneous_set_is_mixed(run_cli, real_data, name, case_count):
    run_cli("carvemix", real_data / name, *MIX_COMMAND[2:], "-n", case_count - 1, "--no-originals")
    assert len(set(list_source_pairs())) == case_count * (case_count - 1)


def test_a_zero_filled_channel_is_donated_only_to_hosts_that_lack_it(run_cli):
    for index in range(5):
        lesion = make_ball_mask((16, 16, 8), (5 + index, 8, 4), 3)
        for channel, gain in enumerate([1, index % 3 > 0]):
            image = gain * np.random.default_rng([index, channel]).normal(100 + 80 * lesion, 5)
            save_array(f"data/imagesTr/c{index}_000{channel}.nii.gz", image.astype(np.int16))
        save_array(f"data/labelsTr/c{index}.nii.gz", lesion.astype(np.uint8))
    run_cli(*MIX_COMMAND, "-n", 4)
    expected = [{"c0", "c3"}, {"c1", "c2"}, {"c1", "c4"}, {"c2", "c4"}]
    assert set(map(frozenset, list_source_pairs())) == set(map(frozenset, expected))
    Path("two.txt").write_text("c0\nc1\n")
    stderr = run_cli("carvemix", "data", "none", "--cases", "two.txt", status=1).err
    assert "differ in which channels are constant (channel 1)" in stderr and "patient" not in stderr


def test_only_an_exact_mix_crosses_modalities(run_cli):
    write_head_phantom("a_PET")
    write_head_phantom("b_T1", offset=(-5, 3, 0), radius=4)
    assert "differ in modality (PET and T1)" in run_cli(*MIX_COMMAND, status=1).err
    run_cli("carvemix", "data", "out", "--exact", "-n", 1)
    assert set(list_source_pairs()) == {("a_PET", "b_T1"), ("b_T1", "a_PET")}


def test_initials_are_not_a_modality(run_cli):
    write_head_phantom("MR_01")
    write_head_phantom("AB_02", offset=(-5, 3, 0), radius=4)
    assert "no donor" not in run_cli(*MIX_COMMAND).err


def test_negative_cases_join_the_cluster_that_they_resemble(run_cli):
    noises = {"sharp": 1, "noisy": 12}
    for index, (kind, contrast) in enumerate(
        [(kind, contrast) for kind in noises for contrast in (60, 0)] * 4
    ):
        save_slice(f"{kind}{index:02}", noises[kind], index, contrast)
    run_cli(*MIX_COMMAND, "-n", 2, "--group-by", r"\w+")
    assert [host[:5] == donor[:5] for host, donor in list_source_pairs()] == [True] * 32


def test_the_slices_of_one_patient_are_not_a_cluster(run_cli):
    for index in range(16):
        save_slice(f"p{index % 2}_{index:02}", 1 + 11 * (index % 2), index)
    run_cli(*MIX_COMMAND, "-n", 1, "--group-by", r"p\d")
    assert len(list_source_pairs()) == 16
