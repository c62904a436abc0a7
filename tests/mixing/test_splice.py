"""Splices: half of an aligned, intensity-matched donor, blended across a feathered edge."""

import numpy as np
import pytest
from helpers import load_array, read_file_contents, read_samples, save_array, write_text_file
from phantoms import make_ball_mask, write_head_phantom
from scipy import interpolate, ndimage

SPLICE_COMMAND = ("carvemix", "data", "out", "--method", "splice", "--save-regions")


def load_mix_mask(record):
    return load_array(f"out/{record['region']['path']}") > 0


def test_exact_splice_follows_its_spline_with_a_feathered_image_and_a_hard_label(run_cli):
    shape = (150, 200)
    for name, level, class_id in (("a", 50, 1), ("b", 150, 2)):
        save_array(
            f"data/images/{name}.png",
            np.random.default_rng(class_id).integers(level, level + 2, shape, np.uint8),
        )
        save_array(f"data/labels/{name}.png", np.pad(np.full((148, 198), class_id, np.uint8), 1))
    run_cli(*SPLICE_COMMAND, "--exact", "--background-label", 0)
    for record, image, label in read_samples():
        heights = np.array(record["steps"][0]["nodes"])[0]
        for axis, length in enumerate(shape):
            knots = np.linspace(0, length - 1, heights.shape[axis])
            heights = interpolate.CubicSpline(knots, heights, axis, "natural")(np.arange(length))
        donor_weight = (image - 50.5) / 100 if record["sources"][0] == "a" else (150.5 - image) / 100
        from_donor = label == 1 + (record["sources"][0] == "a")
        assert (from_donor != (heights > 0))[1:-1, 1:-1].mean() < 0.01 and 0.45 < from_donor.mean() < 0.55
        assert donor_weight[from_donor].min() > 0.48 and donor_weight[~from_donor & (label > 0)].max() < 0.52
        assert 0.02 < ((donor_weight > 0.1) & (donor_weight < 0.9)).mean() < 0.4
        assert np.percentile(np.abs(np.diff(donor_weight)), 99.9) < 0.25
        assert np.abs(donor_weight[~load_mix_mask(record)]).max() < 0.01
    run_cli("replay", "out", "data", "replayed")
    assert read_file_contents("out") == read_file_contents("replayed")


def test_organs_are_aligned_and_intensity_matched(run_cli):
    shape = (90, 100)
    for index, (centre, gain) in enumerate(
        [((30, 35), 1), ((58, 62), 1.5), ((40, 60), 0.7), ((55, 40), 1.2)]
    ):
        label = make_ball_mask(shape, centre, 18 + index).astype(np.uint8) + make_ball_mask(
            shape, centre, 10 + index / 2
        )
        save_array(
            f"data/images/p{index}.png",
            (np.random.default_rng(index).normal(60 + 45 * label, 2) * gain).astype(np.uint8),
        )
        save_array(f"data/labels/p{index}.png", label)
    run_cli(*SPLICE_COMMAND, "-n", 6)
    for record, image, label in read_samples():
        host_image, host_label = (
            load_array(f"data/{directory}/{record['sources'][0]}.png") for directory in ("images", "labels")
        )
        assert ndimage.label(label > 0)[1] == 1 and (label == host_label).mean() > 0.95
        for class_id in range(3):
            assert np.median(image[label == class_id]) == pytest.approx(
                np.median(host_image[host_label == class_id]), rel=0.08
            )
        assert 0.15 < load_mix_mask(record).mean() < 0.9


def save_torso(name, half_width, slope, seed):
    """Save a radiograph's stand-in, whose sides are straight lines and whose two lungs are labelled."""
    y, x = np.indices((128, 128)) - 64
    lungs = ((np.abs(x) - 18) / 12) ** 2 + (y / 30) ** 2 < 1
    image = 12 + 140 * (np.abs(x) < half_width + slope * y) - 70 * lungs
    save_array(f"data/images/{name}.png", np.random.default_rng(seed).normal(image, 2).astype(np.uint8))
    save_array(f"data/labels/{name}.png", lungs.astype(np.uint8))
    write_text_file("data/augctl.toml", 'classes = { 1 = "lung" }')


def test_body_outline_is_not_broken(run_cli):
    for index, (half_width, slope) in enumerate([(40, 0), (46, 0.1), (52, -0.1), (43, -0.08), (49, 0)]):
        save_torso(f"p{index}", half_width, slope, index)
    run_cli(*SPLICE_COMMAND, "-n", 4, "-j", 1)
    step_sizes, rows = [], np.arange(128)
    for record, image, _ in read_samples():
        assert 0 <= record["outlier_score"] <= 1
        edges = (image > 50).argmax(axis=1), (image > 50)[:, ::-1].argmax(axis=1)
        step_sizes.append(max(np.ptp(edge - np.polyval(np.polyfit(rows, edge, 1), rows)) for edge in edges))
    assert len(step_sizes) == 20 and np.count_nonzero(np.array(step_sizes) > 4) <= 2


def test_error_names_the_anatomy_if_no_outlines_match(run_cli):
    x, y, _ = np.indices((40, 40, 12)) - 20
    for index, body in enumerate([np.abs(x) + np.abs(y) < 8, np.maximum(np.abs(x), np.abs(y)) < 17]):
        lesion = make_ball_mask(body.shape, (20, 20, 6), 2)
        image = np.random.default_rng(index).normal(-1000 + 1040 * body + 60 * lesion, 10)
        save_array(f"data/images/p{index}.nii.gz", image.astype(np.int16))
        save_array(f"data/labels/p{index}.nii.gz", lesion.astype(np.uint8))
    stderr = run_cli(*SPLICE_COMMAND, "-j", 1, status=1).err
    assert "no donor fits any host" in stderr and "different anatomy at the seam (body outlines)" in stderr


def test_end_of_the_field_of_view_cuts_no_lesion(run_cli):
    radii = {"large": 16, "crop": 9}
    for name, size, centre in (("large", 120, (40, 60)), ("crop", 70, (35, 20))):
        lesion = make_ball_mask((size, size), centre, radii[name])
        image = np.random.default_rng(size).normal(100 + 60 * lesion, 5)
        save_array(f"data/images/{name}.png", image.astype(np.uint8))
        save_array(f"data/labels/{name}.png", lesion.astype(np.uint8))
    run_cli(*SPLICE_COMMAND, "-n", 12, "-j", 1, "--lesion-labels", 1)
    for record, _, label in read_samples():
        assert not 0.02 < measure_replaced_fraction(record, "data/labels/{}.png") < 0.98
        area_scale = abs(np.linalg.det(np.array(record["steps"][0]["transform"])[:, :3]))
        pasted_fraction = (
            label[load_mix_mask(record)].sum() * area_scale / (np.pi * radii[record["sources"][1]] ** 2)
        )
        assert not 0.05 < pasted_fraction < 0.9


def measure_replaced_fraction(record, label_template):
    return load_mix_mask(record)[load_array(label_template.format(record["sources"][0])) > 0].mean()


@pytest.mark.parametrize("options", [(), ("--lesion-labels", 1)])
def test_at_most_one_sarcoma_in_18_is_cut(run_cli, real_data, monkeypatch, options):
    """No two of these limbs have matching outlines, so that check is disabled."""
    monkeypatch.setattr("augctl.mixing.seam_checks.MAX_OUTLINE_RATIO", np.inf)
    patterns = "--images", "{case}/CT_image.nii.gz", "--labels", "{case}/CT_mask.nii.gz"
    run_cli("carvemix", real_data / "sarcoma", *SPLICE_COMMAND[2:], *patterns, *options, "-n", 1, "-j", 1)
    template = f"{real_data}/sarcoma/{{}}/CT_mask.nii.gz"
    fractions = [measure_replaced_fraction(record, template) for record, *_ in read_samples()]
    assert len(fractions) == 18 and sum(0.05 < fraction < 0.95 for fraction in fractions) <= 1


def test_every_real_heart_is_spliced(run_cli, real_data):
    run_cli("carvemix", real_data / "sites/ssfp", *SPLICE_COMMAND[2:], "-n", 1, "-j", 1)
    assert len(list(read_samples())) == 35


def test_seam_does_not_cut_lesions(run_cli):
    write_head_phantom("a", offset=(8, 0, 0))
    write_head_phantom("b", offset=(-6, 5, 2), radius=4, gain=2)
    run_cli(*SPLICE_COMMAND, "-n", 16)
    component_counts = set()
    for record, image, label in read_samples():
        host_image, host_label = (
            load_array(f"data/{directory}/{record['sources'][0]}.nii.gz")
            for directory in ("images", "labels")
        )
        tissue_level, (component_ids, component_count) = (
            np.median(host_image[host_image > 0]),
            ndimage.label(label),
        )
        assert label[host_label > 0].mean() in (0, 1) or (label > host_label).any()
        assert ((image > 1.5 * tissue_level) != (label > 0)).sum() <= 0.25 * label.sum()
        assert all(np.bincount(component_ids.ravel())[1:] > 50) and not image[host_image == 0].any()
        component_counts.add(component_count)
    assert component_counts == {0, 1, 2}


@pytest.mark.parametrize("padded", [False, True])
def test_truncated_field_of_view_leaves_no_straight_seam(run_cli, padded):
    shape = (120, 120)
    for name, centre in (("cut", (30, 50)), ("whole", (80, 70))):
        lesion = make_ball_mask(shape, centre, 5)
        texture = 30 * np.sin(np.indices(shape)[1] / 4) * (name == "cut")
        image = make_ball_mask(shape, (60, 60), 55) * np.random.default_rng(centre).normal(
            100 + texture + 80 * lesion, 1
        )
        image[70:] *= name == "whole"
        rows = slice(70 if name == "cut" and not padded else None)
        save_array(f"data/images/{name}.png", image[rows].astype(np.uint8))
        save_array(f"data/labels/{name}.png", lesion[rows].astype(np.uint8))
    run_cli(*SPLICE_COMMAND, "-n", 10)
    inner = make_ball_mask(shape, (60, 60), 48)
    for record, image, label in read_samples():
        if record["sources"][0] == "whole":
            healthy = inner & ~ndimage.binary_dilation(label, iterations=3)
            healthy[:40] = False  # The donor's field of view ends at about row 70.
            assert (
                np.abs(np.gradient(image.astype(float), axis=0))[healthy].max() < 11
                and image[inner].min() > 55
            )
