"""Fitted CarveMix: the position and intensity of pasted lesions, and the host voxels that are preserved."""

import json
from collections import Counter
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import (
    CELLS_DIRECTORY,
    load_array,
    read_file_contents,
    read_manifest,
    read_samples,
    save_array,
    write_text_file,
)
from mixes import count_components, load_mixes, make_perilesional_mask, save_noisy_case
from phantoms import make_ball_mask, write_head_phantom
from scipy import ndimage

SHAPE = (48, 48, 40)


def measure_contrast(image, mask, label):
    return np.median(image[mask]) / np.median(image[make_perilesional_mask(mask, label)])


def compute_volume_factors(step):
    """Return each component's host voxel count over its donor voxel count; negative if it is mirrored."""
    return [1 / np.linalg.det(np.array(component["transform"])[:, :3]) for component in step["pieces"]]


@pytest.mark.parametrize("gain", [1.3, 3000, 1 / 3000])
def test_harmonization_matches_the_lesion_intensity_to_the_host(run_cli, gain):
    write_head_phantom("donor", gain=gain)
    write_head_phantom("host", radius=0)
    for options, expected in (((), 200), (("--no-harmonize", "--overwrite"), 200 * gain)):
        run_cli("carvemix", "data", "out", *options)
        for _, image, *_, pasted in load_mixes():
            assert np.median(image[pasted]) == pytest.approx(expected, rel=0.04)


def test_pasted_floats_are_rounded_so_that_they_compress(run_cli):
    write_head_phantom("donor")
    host, _ = write_head_phantom("host", radius=0)
    run_cli("carvemix", "data", "out", "-n", 1)
    [(_, image, *_)] = load_mixes()
    step = np.diff(np.unique(image[image != host])).min()
    assert host[host > 0].std() / 1024 < step < host[host > 0].std() / 128


def test_output_equals_the_recorded_transform_and_intensity_map(run_cli):
    """The reference is the donor, resampled by SciPy with the step's parameters."""
    donor, lesion = write_head_phantom("donor")
    write_head_phantom("host", radius=0, gain=2)
    run_cli("carvemix", "data", "out", "-n", 12, "--save-regions")
    for record, image, _, host_image, _, pasted in load_mixes():
        (component,) = record["steps"][0]["pieces"]
        matrix, (gain, offset) = np.vstack([component["transform"], (0, 0, 0, 1)]), component["intensity"][0]
        expected_lesion = ndimage.affine_transform(lesion, matrix, order=0)
        assert (expected_lesion != pasted).sum() <= 0.02 * expected_lesion.sum()
        mix_mask, expected = (
            load_array(f"out/{record['region']['path']}") > 0,
            ndimage.affine_transform(donor, matrix),
        )
        assert np.abs(image - (gain * expected + offset))[pasted].mean() < 8
        assert np.array_equal(image[~mix_mask], host_image[~mix_mask]) and mix_mask.sum() > pasted.sum()
        assert not image[host_image == 0].any()
    volume_factors = np.array([compute_volume_factors(record["steps"][0]) for record, *_ in read_samples()])
    assert volume_factors.min() < 0 < volume_factors.max() and np.ptp(np.abs(volume_factors)) > 0.3
    run_cli("replay", "out", "data", "replayed")
    run_cli("carvemix", "data", "rerun", "-n", 12, "--save-regions", "-j", 1)
    assert read_file_contents("out") == read_file_contents("replayed") == read_file_contents("rerun")


def test_margin_is_feathered(run_cli):
    """The donor's tissue is striped and the host's is uniform, so the stripes show the donor's weight."""
    stripes, lesion = 10 * np.sin(np.indices(SHAPE)[0]), make_ball_mask(SHAPE, (24, 24, 20), 8)
    save_noisy_case("donor", 100 + stripes * ~lesion + 60 * lesion, lesion, noise=0.1)
    save_noisy_case("host", np.full(SHAPE, 100.0), lesion & False, noise=0.1)
    run_cli("carvemix", "data", "out", "--save-regions", "-n", 8)
    for record, image, label, host_image, _, pasted in load_mixes():
        mix_mask = load_array(f"out/{record['region']['path']}") > 0
        boundary = mix_mask & ~ndimage.binary_erosion(mix_mask, border_value=1)
        assert (
            np.abs(image - host_image)[boundary].mean()
            < 0.5 * np.abs(image - host_image)[make_perilesional_mask(pasted, label, 0, 2)].mean()
        )


def test_noisy_air_is_excluded_from_intensity_matching(run_cli):
    for name, air, level, radius in (("donor", 6, 60, 5), ("host", 0.5, 90, 0)):
        lesion = make_ball_mask(SHAPE, (27, 24, 20), radius) & (radius > 0)
        noise = np.random.default_rng(radius).rayleigh(air, SHAPE)
        noise[:3], noise[-3:], noise[:, :3], noise[:, -3:] = 0, 0, 0, 0
        save_noisy_case(
            name,
            np.where(make_ball_mask(SHAPE, (24, 24, 20), 14), level * (1 + 0.8 * lesion), noise),
            lesion,
            1,
            dtype=np.int16,
        )
    for method in ("carvemix", "cutmix", "splice"):
        run_cli("carvemix", "data", method, "--method", method, "-n", 8, "--no-originals")
        values = np.concatenate([image[label > 0] for record, image, label in read_samples(method)])
        assert np.median(values) == pytest.approx(90 * 1.8, rel=0.06)


def test_gain_is_lowered_to_avoid_saturation(run_cli):
    lesion = make_ball_mask(SHAPE, (24, 24, 20), 6)
    save_noisy_case(
        "donor", 50 + 55.0 * lesion + 5 * np.sin(np.indices(SHAPE)[0]) * lesion, lesion, 1, dtype=np.uint8
    )
    save_noisy_case("host", np.full(SHAPE, 130.0), lesion & False, 1, dtype=np.uint8)
    run_cli("carvemix", "data", "out")
    for _, image, *_, pasted in load_mixes():
        assert (image[pasted] == 255).mean() < 0.3 and np.median(image[pasted]) > 215


def test_components_are_placed_independently_and_outside_fluid(run_cli):
    brain, centres = (
        make_ball_mask(SHAPE, (24, 24, 20), 19),
        [(14, 24, 20), (24, 14, 20), (33, 26, 22), (24, 30, 10)],
    )
    lesions = sum(make_ball_mask(SHAPE, centre, 3) for centre in centres)
    fluid = sum(make_ball_mask(SHAPE, centre, 4) for centre in centres[:2]) > 0
    save_noisy_case("donor", brain * (100.0 + 60 * lesions), lesions)
    save_noisy_case("host", brain * (100.0 - 80 * fluid), lesions * 0)
    run_cli("carvemix", "data", "out", "-n", 8)
    for record, *_, pasted in load_mixes():
        assert len({str(component["transform"]) for component in record["steps"][0]["pieces"]}) == 4
        assert fluid[pasted].mean() < 0.03 and brain[pasted].all()


def test_added_lesion_leaves_the_hosts_unchanged_and_apart(run_cli):
    write_head_phantom("a", radius=6)
    write_head_phantom("b", radius=7, offset=(4, 2, 0), gain=1.5)
    run_cli("carvemix", "data", "out", "-n", 8, "--lesion-mode", "add")
    for _, image, label, host_image, host_label, pasted in load_mixes():
        assert count_components(label) == 2
        assert (
            np.array_equal(image[host_label > 0], host_image[host_label > 0])
            and label[host_label > 0].all()
            and pasted.any()
        )


def save_trunk_ct(name, liver_z, length=60, enhancement=0, tumour=True):
    """Save a CT with a liver and, below it, a muscle of similar density. Return the liver's mask."""
    shape = (48, 44, length)
    x, y, _ = np.indices(shape)
    liver, muscle = (
        make_ball_mask(shape, (19, 22, liver_z), 12),
        make_ball_mask(shape, (28, 22, liver_z - 26), 6),
    )
    lesion = make_ball_mask(shape, (19, 22, liver_z + 2), 4) & tumour
    body = np.hypot((x - 24) / 22, (y - 22) / 19) < 1
    image = np.where(
        liver, 70.0 + enhancement - 45 * lesion, np.where(muscle, 55, np.where(body, -90, -1000))
    )
    save_noisy_case(name, image, lesion, 8, (3, 3, 3), np.int16)
    return liver


def test_tumour_is_placed_in_the_liver_across_fields_of_view_and_contrast_phases(run_cli):
    save_trunk_ct("donor", 14, length=30)
    liver = save_trunk_ct("host", 72, length=90, enhancement=40, tumour=False)
    run_cli("carvemix", "data", "out", "-n", 8)
    for record, image, label, _, _, pasted in load_mixes():
        assert liver[pasted].all() and record["steps"][0]["pieces"][0]["intensity"][0][0] == 1
        assert np.median(image[pasted]) == pytest.approx(65, abs=6)
        assert image[make_perilesional_mask(pasted, label, 1.5, 3) & liver].mean() == pytest.approx(
            110, abs=4
        )


def test_host_without_a_fitting_donor_is_reported_and_the_count_is_preserved(run_cli):
    save_trunk_ct("donor", 30)
    save_trunk_ct("fits", 34, tumour=False)
    save_trunk_ct("legs", 120, tumour=False)
    stderr = run_cli("carvemix", "data", "out", "--count", 6).err
    assert (
        "no donor fits 1 case (legs)" in stderr and "no lesion to paste from 2 cases (fits, legs)" in stderr
    )
    assert [record["sources"] for record, *_ in read_samples()] == [["fits", "donor"]] * 6
    for directory in ("images", "labels"):
        Path(f"data/{directory}/fits.nii.gz").unlink()
    assert "no donor fits any host" in run_cli("carvemix", "data", "none", status=1).err


def test_donor_that_fits_no_host_is_reported(run_cli):
    for name, offset in (("a", (6, 0, 0)), ("b", (-5, 4, 0))):
        write_head_phantom(name, offset=offset)
    huge = make_ball_mask((100,) * 3, (50,) * 3, 36)
    save_noisy_case("huge", make_ball_mask((100,) * 3, (50,) * 3, 48) * (100.0 + 100 * huge), huge)
    assert "huge could not be a donor" in run_cli("carvemix", "data", "out", "--lesion-labels", 1).err


def test_mri_is_not_mixed_with_ct_despite_equal_channel_names(run_cli):
    save_trunk_ct("ct1", 30)
    save_trunk_ct("ct2", 40, enhancement=20)
    write_head_phantom("mr1")
    write_head_phantom("mr2", (40, 50, 44), offset=(-5, 3, 0), radius=4)
    write_text_file(
        "data/dataset.json", {"channel_names": {"0": "image"}, "labels": {"background": 0, "tumour": 1}}
    )
    for method in ("carvemix", "splice", "cutmix"):
        run_cli("carvemix", "data", method, "--method", method, "-n", 3)
        pairs = {tuple(name[:2] for name in record["sources"]) for record, *_ in read_samples(method)}
        assert pairs == {("ct", "ct"), ("mr", "mr")}
    write_text_file("two.txt", "ct1\nmr1\n")
    assert "differ in modality" in run_cli("carvemix", "data", "none", "--cases", "two.txt", status=1).err


def test_quantitative_channels_keep_their_values(run_cli):
    write_head_phantom("donor", gain=1.3)
    write_head_phantom("host", radius=0)
    run_cli("carvemix", "data", "out", "--modality", "pet")
    for _, image, *_, pasted in load_mixes():
        assert np.median(image[pasted]) == pytest.approx(260, rel=0.04)


@pytest.mark.parametrize("align", ["auto", "centre", "register"])
def test_lesion_size_and_position_are_preserved_across_grids(run_cli, align):
    write_head_phantom("donor", (30, 56, 24), (1.5, 0.75, 2), centre=(13, 30, 12), offset=(7, -4, 2))
    for directory in ("images", "labels"):
        path = f"data/{directory}/donor.nii.gz"
        nibabel.load(path, mmap=False).as_reoriented([[1, -1], [2, 1], [0, -1]]).to_filename(path)
    write_head_phantom("host", (44, 40, 38), centre=(24, 19, 18), radius=0)
    run_cli("carvemix", "data", "out", "-n", 8, "--align", align)
    mixes = load_mixes()
    np.testing.assert_allclose(
        np.mean([ndimage.center_of_mass(pasted) for *_, pasted in mixes], 0), (31, 15, 20), atol=3
    )
    for record, image, *_, pasted in mixes:
        volume_factor = abs(compute_volume_factors(record["steps"][0])[0]) / (1.5 * 0.75 * 2)
        assert 0.1 < volume_factor < 2 and pasted.sum() == pytest.approx(
            volume_factor * 4 / 3 * np.pi * 5**3, rel=0.25
        )
        assert np.median(image[pasted]) > 175


def save_organ_cases(names=("kidney", "tumour"), bulge=0):
    """Save three cases with an organ, of which "a" and "c" have a tumour. Return the organ mask of "b"."""
    for name, centre, radius in (("a", (15, 20, 15), 12), ("b", (32, 22, 20), 10), ("c", (25, 24, 18), 11)):
        label = make_ball_mask(SHAPE, centre, radius).astype(np.uint8)
        label[make_ball_mask(SHAPE, np.add(centre, (radius - 7 + bulge, 0, 0)), 4) & (name != "b")] = 2
        save_noisy_case(
            name, np.array([-90, 110, 50])[label] + 60 * (label > 0) * (name == "b"), label, 3, dtype=np.int16
        )
    write_text_file(
        "data/dataset.json",
        {"labels": {name: class_id for class_id, name in enumerate(["background", *names])}},
    )
    return load_array("data/labels/b.nii.gz") > 0


def test_enclosed_tumour_stays_within_the_host_organ(run_cli):
    organ = save_organ_cases()
    assert "class 2 (tumour), within class 1 (kidney)" in run_cli("carvemix", "data", "out").err
    for record, image, label, host_image, _, pasted in load_mixes():
        if record["sources"][0] == "b":
            assert np.array_equal(label > 0, organ) and np.array_equal(image[~organ], host_image[~organ])
            assert np.median(image[pasted]) == pytest.approx(110, abs=6)
            assert image[label == 1].mean() == pytest.approx(170, abs=3)


def test_tumour_bulges_from_the_organ_unless_a_placement_region_is_set(run_cli):
    organ = save_organ_cases(bulge=7)
    run_cli("carvemix", "data", "out")
    outside_fractions = [
        (~organ[pasted]).mean() for record, *_, pasted in load_mixes() if record["sources"][0] == "b"
    ]
    assert 0.05 < min(outside_fractions) <= max(outside_fractions) < 0.85
    write_text_file("data/augctl.toml", "region = 'kidney'")
    run_cli("carvemix", "data", "out", "--overwrite")
    for _, _, label, _, host_label, _ in load_mixes():
        assert host_label[label == 2].all() and (label == 2).any()


def test_placement_mask_and_organ_both_constrain_the_lesion(run_cli):
    organ = save_organ_cases()
    for name in "abc":
        save_array(f"data/half/{name}.nii.gz", (np.indices(SHAPE)[1] >= 17).astype(np.uint8))
    write_text_file("data/augctl.toml", "masks = { half = 'half/{case}.nii.gz' }\nregion = 'half'")
    run_cli("carvemix", "data", "out")
    pasted_masks = [pasted for record, *_, pasted in load_mixes() if record["sources"][0] == "b"]
    assert pasted_masks and all(
        pasted.any() and organ[pasted].all() and not pasted[:, :17].any() for pasted in pasted_masks
    )


def test_margin_excludes_other_donor_organs(run_cli):
    lesion, other_organ = make_ball_mask(SHAPE, (20, 24, 20), 7), make_ball_mask(SHAPE, (33, 24, 20), 4)
    save_noisy_case("donor", 100 + 50.0 * lesion + 200 * other_organ, lesion + 2 * other_organ)
    save_noisy_case("host", np.full(SHAPE, 100.0), 2 * make_ball_mask(SHAPE, (5, 5, 5), 4))
    run_cli("carvemix", "data", "out", "--lesion-labels", 1, "-n", 8)
    assert all(image[label == 0].max() < 160 for _, image, label, *_ in load_mixes())


@pytest.mark.parametrize("method", ["carvemix", "splice"])
def test_nan_background_is_preserved_and_does_not_propagate(run_cli, method):
    for name, offset in (("a", (10, 0, 0)), ("b", (-8, 5, 0))):
        image = write_head_phantom(name, offset=offset)[0]
        save_array(f"data/images/{name}.nii.gz", np.where(image > 0, image, np.nan))
    run_cli("carvemix", "data", "out", "--method", method)
    assert all(
        np.array_equal(np.isnan(image), np.isnan(host_image)) for _, image, _, host_image, *_ in load_mixes()
    )


@pytest.mark.parametrize("method", ["carvemix", "splice"])
@pytest.mark.parametrize("axis", range(3))
def test_single_slice_along_any_axis(run_cli, method, axis):
    for name, centre in (("a", (12, 20)), ("b", (26, 14))):
        lesion = np.expand_dims(make_ball_mask((40, 36), centre, 5), axis)
        save_noisy_case(name, 100 + 60.0 * lesion, lesion)
    run_cli("carvemix", "data", "out", "--method", method)
    assert all(((image > 130) != (label > 0)).mean() < 0.02 for _, image, label, *_ in load_mixes())


def test_components_are_not_mirrored_if_class_names_have_sides(run_cli):
    save_organ_cases(("kidney_left", "tumour"))
    run_cli("carvemix", "data", "out", "-n", 10)
    assert (
        min(factor for record, *_ in read_samples() for factor in compute_volume_factors(record["steps"][0]))
        > 0
    )


@pytest.mark.parametrize("padded", [False, True])
def test_truncated_lesion_is_rounded_off(run_cli, padded):
    shape = (120, 120)
    for name, radius in (("donor", 18), ("host", 0)):
        lesion = make_ball_mask(shape, (60, 60), radius) & (radius > 0)
        image = make_ball_mask(shape, (60, 60), 56) * np.random.default_rng(radius).normal(
            100 + 80 * lesion, 2
        )
        if radius:
            image[60:], lesion[60:] = 0, False
        rows = slice(None) if padded or not radius else slice(60)
        save_array(f"data/images/{name}.png", image[rows].astype(np.uint8))
        save_array(f"data/labels/{name}.png", lesion[rows].astype(np.uint8))
    run_cli("carvemix", "data", "out", "-n", 6)
    for record, *_, pasted in load_mixes(path_template="{}/{}.png"):
        matrix = np.array(record["steps"][0]["pieces"][0]["transform"])
        rows, columns = np.nonzero(pasted)
        x, y = matrix[:2, :2] @ [columns, rows] + matrix[:2, 3:]
        assert np.ptp(x[y > 58.5]) < 0.6 * 36 if (y > 58.5).any() else y.max() > 50


def test_instances_get_new_ids_and_do_not_overlap_the_hosts(run_cli):
    run_cli("carvemix", CELLS_DIRECTORY, "out", "-n", 3)
    for record, _, label in read_samples():
        host_label = load_array(CELLS_DIRECTORY / f"masks/{record['sources'][0]}.png")
        assert np.array_equal(label[host_label > 0], host_label[host_label > 0])
        new_ids = np.unique(label[label != host_label])
        assert new_ids.min() > host_label.max() and len(record["steps"][0]["pieces"]) >= len(new_ids) > 3


def test_donors_are_used_equally_often(run_cli):
    rng = np.random.default_rng(0)
    for index in range(7):
        lesion = make_ball_mask(SHAPE, rng.uniform(14, 26, 3), 4)
        texture = ndimage.gaussian_filter(rng.normal(0, 100, SHAPE), 3)
        save_noisy_case(f"p{index}", 100 + texture + 60 * lesion, lesion)
    lines, stderr = run_cli("carvemix", "data", "out", "-n", 4, "--dry-run", "--json", "--no-originals")
    assert "twins" not in stderr
    assert [*Counter(json.loads(line)["sources"][1] for line in lines.splitlines()).values()] == [4] * 7


def test_real_gliomas_keep_their_contrast_and_are_placed_in_the_brain(run_cli, real_data):
    run_cli("carvemix", real_data / "heads", "out", "-n", 1, "--no-originals", "--lesion-mode", "add")
    for record, image, label, host_image, host_label, pasted in load_mixes(real_data / "heads"):
        donor, lesion = (
            load_array(real_data / f"heads/{directory}/{record['sources'][1]}.nii.gz")
            for directory in ("images", "labels")
        )
        assert measure_contrast(image, pasted, label) == pytest.approx(
            measure_contrast(donor, lesion > 0, lesion), rel=0.25
        )
        assert (image[pasted] == 255).mean() < 0.1 and label[host_label > 0].all()
        assert (host_image[pasted] < 0.4 * np.median(host_image[pasted])).mean() < 0.15


def test_real_plaques_are_placed_outside_fluid(run_cli, real_data):
    run_cli("carvemix", real_data / "sclerosis", "out", "-n", 3, "--no-originals")
    cases = read_manifest()[0]["cases"]
    for record, _, label in read_samples():
        host_entry = cases[record["sources"][0]]
        flair, host_label = (
            load_array(real_data / "sclerosis" / path)
            for path in (host_entry["images"][0], host_entry["label"])
        )
        assert "FLAIR" in host_entry["images"][0] and len(record["steps"][0]["pieces"]) > 5
        assert (flair[label != host_label] < 0.6 * np.median(flair[flair > 0])).mean() < 0.05


@pytest.mark.parametrize("mode", ["add", "replace"])
def test_real_kidney_tumours_touch_the_host_kidney_and_all_donors_are_used(run_cli, real_data, mode):
    for index, path in enumerate(sorted((real_data / "kidneys").glob("*.nii.gz"))):
        label = load_array(path).astype(np.uint8)
        values = np.array([-80, 110, 50])[label] + 40 * (index % 3) * (label > 0)
        save_noisy_case(
            path.name.partition(".")[0], values, label, 10, nibabel.load(path).header.get_zooms(), np.int16
        )
    stderr = run_cli("carvemix", "data", "out", "-n", 2, "--no-originals", "--lesion-mode", mode).err
    assert "class 2, within class 1" in stderr
    for _, _, label, _, host_label, pasted in load_mixes():
        new_tumour = (label == 2) & (pasted | (mode == "replace"))
        assert ndimage.binary_dilation(new_tumour)[label == 1].any()
        tumour_counts = [count_components(array == 2) for array in (label, host_label)]
        assert tumour_counts[0] == tumour_counts[1] + (mode == "add")
    assert len({record["sources"][1] for record, *_ in read_samples()}) == 6


def test_tumour_is_placed_in_the_liver_of_a_real_ct(run_cli, real_data):
    image, liver = (
        load_array(real_data / "ct/imagesTr/ct.nii.gz"),
        load_array(real_data / "ct/labelsTr/ct.nii.gz") == 5,
    )
    depth = ndimage.distance_transform_edt(liver)
    lesion = make_ball_mask(liver.shape, np.unravel_index(depth.argmax(), depth.shape), 4)
    save_noisy_case("donor", (image - 50.0 * lesion)[..., 62:], lesion[..., 62:], 3, (3, 3, 3), np.int16)
    save_noisy_case("host", image + 40.0 * liver, lesion & False, 3, (3, 3, 3), np.int16)
    save_noisy_case("pelvis", image[..., :50], lesion[..., :50], 3, (3, 3, 3), np.int16)
    Path("data/augctl.toml").write_text('distinct = "*"')  # All three are derived from one scan.
    assert (
        "no donor fits 1 case (pelvis)" in run_cli("carvemix", "data", "out", "-n", 8, "--no-originals").err
    )
    for _, mixed, label, host_image, _, pasted in load_mixes():
        perilesional = make_perilesional_mask(pasted, label, 1.5, 3) & liver
        assert (
            liver[pasted].mean() > 0.95
            and abs(mixed[perilesional].mean() - host_image[perilesional].mean()) < 8
        )
