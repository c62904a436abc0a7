"""The plausibility check of a fitted CarveMix, and the host's tissue that a mix preserves."""

import json
import re
import shutil

import nibabel
import numpy as np
import pytest
from helpers import load_array, read_manifest, read_samples, save_array, write_text_file
from mixes import count_components, load_mixes, save_noisy_case
from phantoms import make_ball_mask, write_head_phantom
from scipy import ndimage

SHAPE = (64, 64, 40)


def save_limb_ct(name, tumour_centre, radius):
    """Save a limb of fat and muscle around a hollow bone, with a tumour that abuts the bone."""
    x, y, _ = np.indices(SHAPE)
    distance = np.hypot(x - 32, y - 32)
    lesion = make_ball_mask(SHAPE, tumour_centre, radius) & (distance > 6)
    image = np.select(
        [lesion, distance < 3, distance <= 6, distance < 25, distance < 30], [25, -60, 900, 55, -100], -1000
    )
    save_noisy_case(name, image, lesion, 10, (2, 2, 2), np.int16)


@pytest.mark.parametrize("mode", ["replace", "add"])
def test_bone_and_air_are_neither_covered_nor_pasted(run_cli, mode):
    for index, (centre, radius) in enumerate([((44, 32, 12), 8), ((32, 19, 26), 9), ((22, 40, 12), 7)]):
        save_limb_ct(f"p{index}", centre, radius)
    run_cli("carvemix", "data", "out", "-n", 3, "--lesion-mode", mode)
    for _, image, label, host_image, host_label, _ in load_mixes():
        assert np.array_equal(image > 200, host_image > 200) and np.array_equal(
            image < -500, host_image < -500
        )
        assert np.median(image[label > 0]) == pytest.approx(25, abs=4)
        assert count_components(label) == count_components(host_label) + (mode == "add")


def test_lesions_as_dense_as_bone_are_replaced_whole(run_cli):
    x, y, _ = np.indices(SHAPE)
    for index, peak in enumerate((500, 900, 1400)):
        distance = ndimage.distance_transform_edt(make_ball_mask(SHAPE, (24 + 7 * index, 32, 20), 4 + index))
        body = np.select([np.hypot(x - 32, y - 32) < radius for radius in (24, 30)], [40, -100], -1000)
        save_noisy_case(
            f"p{index}", body + peak * np.sqrt(distance / distance.max()), distance > 0, 5, dtype=np.int16
        )
    run_cli("carvemix", "data", "out", "-n", 2)
    assert len(load_mixes()) == 6
    for _, image, label, *_ in load_mixes():
        assert np.array_equal(ndimage.binary_fill_holes(label), label)
        assert image[ndimage.distance_transform_edt(label == 0) > 2].max() < 150


def save_chest_ct(name, tumour_centre, radius):
    x, y, _ = np.indices(SHAPE)
    is_lung = (np.hypot((np.abs(x - 32) - 13) / 10, (y - 32) / 17) < 1) & (np.hypot(x - 32, y - 32) < 25)
    lesion = make_ball_mask(SHAPE, tumour_centre, radius) & is_lung & (radius > 0)
    image = np.select(
        [lesion, is_lung, np.hypot(x - 32, y - 32) < 26, np.hypot(x - 32, y - 32) < 30],
        [20, -850, 45, -100],
        -1000,
    )
    save_noisy_case(name, image, lesion, 15, (4, 4, 4), np.int16)
    return is_lung


def test_tumours_that_lie_in_lung_are_placed_in_lung(run_cli):
    for index, (centre, radius) in enumerate([((45, 32, 20), 4), ((13, 30, 15), 5), ((0, 0, 0), 0)]):
        is_lung = save_chest_ct(f"p{index}", centre, radius)
    write_text_file("data/augctl.toml", 'distinct = "*"')
    run_cli("carvemix", "data", "out", "-n", 4)
    assert len(load_mixes()) == 12
    for _, image, label, *_ in load_mixes():
        assert (
            is_lung[label > 0].mean() > 0.85
            and not (image[~is_lung & (label == 0)] < -500).sum() > (image[~is_lung] < -900).sum()
        )
        assert (image[is_lung & (ndimage.distance_transform_edt(label == 0) > 2)] < -500).mean() > 0.998


def test_infarcts_replace_only_the_myocardium(run_cli):
    x, y, z = np.indices((72, 72, 6))
    for index in range(5):
        distance, angle = np.hypot(x - 36, y - 36), np.angle((x - 36 + 1j * (y - 36)) * np.exp(1.3j * index))
        label = np.select([distance < 14 + index, distance < 21 + index], [1, 2])
        label[(label == 2) & (np.abs(angle) < 0.35 + 0.2 * index) & (z < 2 + index // 2) & (index < 4)] = 3
        save_noisy_case(f"p{index}", np.array([60.0, 180, 40, 170])[label], label, 4, (1.5, 1.5, 10))
    names = {"background": 0, "cavity": 1, "myocardium": 2, "infarct": 3}
    write_text_file("data/dataset.json", {"labels": names})
    assert "lesion: class 3 (infarct)" in run_cli("carvemix", "data", "out", "-n", 2).err
    assert len(load_mixes()) == 10
    for _, _, label, _, host_label, pasted in load_mixes():
        assert pasted.any() and np.array_equal(label >= 2, host_label >= 2)
        assert np.array_equal(label == 1, host_label == 1)


def save_colour_case(name, tissue, lesion_colour, centre):
    lesion = make_ball_mask((80, 80), centre, 14)
    noise = np.random.default_rng(sum(name.encode())).normal(0, 2, (80, 80, 1))
    image = np.where(lesion[..., None], lesion_colour, tissue) + noise
    save_array(f"data/images/{name}.png", image.clip(0, 255).astype(np.uint8))
    save_array(f"data/labels/{name}.png", lesion.astype(np.uint8))


def test_colour_is_brightened_without_clipping_or_changing_its_hue(run_cli):
    save_colour_case("dark", (120, 60, 50), (190, 110, 90), (30, 40))
    save_colour_case("bright", (200, 115, 100), (235, 165, 145), (45, 35))
    run_cli("carvemix", "data", "out", "-n", 3)
    for record, image, label in read_samples():
        red, green, blue = np.median(image[label > 0], axis=0)
        assert red > 1.25 * green > 1.3 * blue and image.max() < 250
        assert (red > 220) == (record["sources"][0] == "bright")


def test_unlike_lesion_is_rejected_and_counted_by_reason(run_cli):
    """The host's tissue is so bright that the donors' lesions would lose their contrast, or be clipped."""
    for index, level in enumerate((60, 64, 68, 235)):
        lesion = make_ball_mask(SHAPE, (25 + 5 * index, 30, 20), 6) & (level < 200)
        save_noisy_case(f"p{index}", level * (1 + 1.0 * lesion), lesion, dtype=np.uint8)
    stderr = run_cli("carvemix", "data", "out", "-n", 2).err
    assert re.search(r"no donor fits 1 case \(p3\); rejected 48 attempts: 48 for (clipping|contrast)", stderr)
    assert len(read_samples()) == 6


def test_outlier_score_is_recorded_for_fitted_mixes_only(run_cli):
    write_head_phantom("a")
    write_head_phantom("b", offset=(-5, 3, 0), radius=4)
    lines, _ = run_cli("carvemix", "data", "out", "-n", 3, "--dry-run", "--json")
    run_cli("carvemix", "data", "out", "-n", 3)
    scores = [record.get("outlier_score") for record in read_manifest()[1]]
    assert scores == [json.loads(line).get("outlier_score") for line in lines.splitlines()]
    assert scores[0] is scores[4] is None and all(0 <= score <= 1 for score in scores[1:4] + scores[5:])
    run_cli("carvemix", "data", "exact", "-n", 1, "--exact")
    assert not any("outlier_score" in record for record in read_manifest("exact")[1])


def test_held_out_lesions_do_not_affect_the_samples(run_cli):
    for index in range(3):
        write_head_phantom(f"p{index}", offset=(index, 4 - 3 * index, 0), radius=4 + index)
    write_text_file("data/dataset.json", {"labels": {"background": 0, "tumour": 1}})
    run_cli("carvemix", "data", "without", "-n", 2)
    write_head_phantom("test", offset=(0, 0, 0), radius=13)
    write_text_file("data/augctl.toml", "held_out = 'test'")
    run_cli("carvemix", "data", "with", "-n", 2)
    expected, actual = (
        [(record["steps"], record["outlier_score"]) for record, *_ in read_samples(out)]
        for out in ("without", "with")
    )
    assert actual == expected


def test_real_sarcomas_keep_bone_and_hounsfield_units(run_cli, real_data):
    patterns = ("--images", "{case}/CT_image.nii.gz", "--labels", "{case}/CT_mask.nii.gz")
    stderr = run_cli(
        "carvemix", real_data / "sarcoma", "out", *patterns, "--lesion-labels", 1, "-n", 2, "--no-originals"
    ).err
    assert re.search(r"^rejected \d+ attempts: \d+ for ", stderr, re.MULTILINE)
    faults, volume_ratios = [], []
    for record, image, label in read_samples():
        (host, host_label), (donor, donor_label) = (
            [load_array(real_data / f"sarcoma/{name}/CT_{role}.nii.gz") for role in ("image", "mask")]
            for name in record["sources"]
        )
        voxel_ml = np.prod(nibabel.load(f"out/{record['label']['path']}").header.get_zooms()) / 1000
        erased_ml, pasted_ml = (
            voxel_ml * ((host > 200) & (image < 150)).sum(),
            voxel_ml * ((image > 200) & (host < 150) & (label == 0)).sum(),
        )
        shift = np.median(image[label > 0]) - np.median(donor[donor_label > 0])
        faults.append(
            (
                erased_ml > 2,
                pasted_ml > 1,
                abs(shift) > 30,
                count_components(label) > count_components(host_label),
            )
        )
        volume_ratios.append(np.count_nonzero(label) / min(map(np.count_nonzero, (host_label, donor_label))))
    assert len(faults) >= 27 and np.sum(faults, axis=0).max() <= 2 and min(volume_ratios) > 0.5


@pytest.mark.parametrize("mode", ["replace", "add"])
def test_real_lung_tumours_land_in_lung_and_bring_no_air(run_cli, real_data, mode):
    shutil.copytree(real_data / "lungs", "data")
    run_cli("carvemix", "data", "out", "-n", 1, "--lesion-mode", mode)
    assert read_samples()
    for record, image, label in read_samples():
        host, host_label = (
            load_array(f"out/{role}/{record['sources'][0]}.nii.gz") for role in ("images", "labels")
        )
        assert ((host < -400) | (host_label > 0))[label > 0].mean() > 0.8
        assert not ((host > -200) & (image < -500) & (host_label == 0)).any()


def test_real_polyps_are_neither_off_colour_nor_clipped(run_cli, real_data):
    run_cli("carvemix", real_data / "photographs/polyps", "out", "-n", 3, "--no-originals")
    samples, polyps = read_samples(), []
    for _, image, label in samples:
        component_ids, count = ndimage.label(label.reshape(*image.shape[:2], -1)[..., 0] > 0)
        components = (image[component_ids == index + 1] for index in range(count))
        polyps += [pixels for pixels in components if len(pixels) > 500]
    assert len(polyps) >= len(samples) >= 66
    assert all(polyp.mean(axis=0).argmax() == 0 for polyp in polyps)
    assert sum((polyp.max(axis=1) >= 253).mean() > 0.25 for polyp in polyps) <= 2  # One real one is.
    # An overexposed polyp that is darkened too far turns grey with a red rim. A real, bleeding one spans
    # 0.89, and trimming or a gain can add a tenth to that.
    hues = (np.log((polyp[:, 1] + 8.0) / (polyp[:, 0] + 8.0)) for polyp in polyps)
    assert max(np.ptp(np.quantile(hue, (0.1, 0.9))) for hue in hues) < 1
