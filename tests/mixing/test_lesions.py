"""Distinguishing lesion classes from organ classes, by their names and by their shapes."""

import numpy as np
import pytest
from helpers import load_array, read_samples, save_array, write_text_file
from phantoms import make_ball_mask, write_head_phantom
from remedies import get_stop, list_runnable_remedies, to_arguments
from scipy import ndimage

import augctl

DRY_RUN = ("--dry-run", "-n", 1)


def write_class_names(names):
    write_text_file(
        "data/dataset.json",
        {"labels": {name: class_id for class_id, name in enumerate(["background", *names])}},
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["edema", "non-enhancing tumor", "enhancing tumour"], "lesion: classes 1 (edema), 2 (non-enhancing"),
        (["kidney", "tumor", "cyst"], "lesion: classes 2 (tumor), 3 (cyst)"),
        (["pancreas", "cancer", "ignore"], "lesion: class 2 (cancer)"),
        (["ductus", "LiverMets", "ignore"], "lesion: class 2 (LiverMets)"),
        (["Spleen", "kidney_left", "RV"], "only organs, by name"),
        (["anterior", "posterior", "ignore"], "only organs, as each has a similar size"),
    ],
)
def test_lesion_classes_are_inferred_from_names(run_cli, names, expected):
    for name in "ab":
        lesion = write_head_phantom(name)[1]
        save_array(f"data/labels/{name}.nii.gz", lesion * (1 + np.indices((40,) * 3, np.uint8)[1] // 3 % 3))
    write_class_names(names)
    assert expected in run_cli("carvemix", "data", "out", *DRY_RUN, status=int("organs" in expected)).err


def save_disc_cases(*samplers, case_count=6):
    """Save 2D cases with one disc per class. Each of `samplers` returns a disc's centre and radius."""
    shape, rng = (96, 96), np.random.default_rng(0)
    for case_index in range(case_count):
        label = np.zeros(shape, np.uint8)
        for class_id, sample_disc in enumerate(samplers, 1):
            label[make_ball_mask(shape, *sample_disc(rng, case_index))] = class_id
        image = make_ball_mask(shape, (48, 48), 45) * rng.normal(80 + 40 * label, 3)
        save_array(f"data/images/p{case_index}.png", image.astype(np.uint8))
        save_array(f"data/labels/p{case_index}.png", label)


def sample_organ(rng, case_index):
    return rng.normal((40, 40), 1), rng.uniform(19, 22)


def sample_small_organ(rng, case_index):
    return rng.normal((70, 64), 1), rng.uniform(8, 9)


def sample_tumour(rng, case_index):
    return rng.uniform(33, 47, 2), (3, 8, 4, 9)[case_index % 4]


def sample_varying_size(rng, case_index):
    return (70, 64), (3, 12)[case_index % 2]


def sample_varying_position(rng, case_index):
    return (72, 64 - 30 * (case_index % 2)), 7


@pytest.mark.parametrize(
    ("samplers", "expected"),
    [
        ([sample_tumour], "lesion: class 1\n"),
        ([sample_organ, sample_tumour], "lesion: class 2, within class 1 (inferred from size and position"),
        ([sample_organ, sample_small_organ, sample_tumour], "lesion: class 3, within class 1 "),
        ([sample_organ], "label only organs"),
        ([sample_organ, sample_small_organ], "label only organs"),
        ([sample_organ, sample_varying_size], "whether the lesion includes class 2"),
        ([sample_organ, sample_varying_position], "label only organs"),
    ],
)
def test_lesion_classes_are_inferred_from_shapes(run_cli, samplers, expected):
    save_disc_cases(*samplers)
    is_rejected = not expected.startswith("lesion:")
    stderr = run_cli("carvemix", "data", "out", *DRY_RUN, status=int(is_rejected)).err
    assert expected in stderr


def save_slices(class_ids, case_name="patient{patient}_slice{slice}", radii=(14, 12, 8, 4)):
    """Save slices of tapering ventricles at random positions: 1 is cavity, 2 wall and 3 infarct."""
    for patient_index in range(8):
        rng = np.random.default_rng(patient_index)
        offsets = np.indices((96, 96)) - rng.uniform(24, 72, (2, 1, 1))
        distance, angle = np.hypot(*offsets), np.arctan2(*offsets)
        for slice_index, radius in enumerate(np.multiply(radii, rng.uniform(0.9, 1.1))):
            label = np.select([distance < radius, distance < radius + 5], [1, 2]).astype(np.uint8)
            label[(label == 2) & (np.cos(angle - patient_index) > 0.6) & (patient_index % 2 == 1)] = 3
            image = rng.normal(np.choose(label, [110, 190, 50, 220]), 8).astype(np.uint8)
            name = case_name.format(patient=patient_index, slice=slice_index)
            save_array(f"data/images/{name}.png", image)
            save_array(f"data/labels/{name}.png", label * np.isin(label, class_ids))


@pytest.mark.parametrize("case_name", ["patient{patient}_slice{slice}", "{slice}{patient}"])
@pytest.mark.parametrize("class_ids", [[1], [1, 2], [1, 2, 3]])
def test_tapering_organ_at_varying_positions_is_not_a_lesion(class_ids, case_name):
    save_slices(class_ids, case_name)
    remedies = get_stop(augctl.carvemix, "data", jobs=1).remedies
    assert {"lesion_labels": str(class_ids[-1])} in [remedy.options for remedy in remedies]


def test_remedies_for_unclear_classes_duplicate_no_organ(run_cli):
    save_slices([1, 2, 3], radii=(14, 8))
    remedies = list_runnable_remedies(get_stop(augctl.carvemix, "data", jobs=1))
    expected_options = [{"lesion_labels": "3"}, {"method": "splice"}, {"method": "cutmix"}]
    assert [remedy.options for remedy in remedies] == expected_options
    for remedy in remedies:
        run_cli("carvemix", "data", "out", "--count", 4, "--jobs", 1, "--overwrite", *to_arguments(remedy))
        samples = list(read_samples())
        assert len(samples) == 4
        for record, _, label in samples:
            host_label = load_array(f"data/labels/{record['sources'][0]}.png")
            if "lesion_labels" in remedy.options:
                assert set(label[(label != host_label) & (host_label != 3)].tolist()) <= {3} and 3 in label
            else:
                assert ndimage.distance_transform_edt(host_label == 0)[label > 0].max() < 15


def test_remedy_names_a_colour_class(run_cli):
    save_disc_cases(sample_organ, sample_varying_size)
    for index in range(6):
        path = f"data/labels/p{index}.png"
        save_array(path, np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)[load_array(path)])
    remedy = get_stop(augctl.carvemix, "data", jobs=1).remedies[0]
    assert "lesion: class #00ff00" in run_cli("carvemix", "data", "out", *DRY_RUN, *to_arguments(remedy)).err


def test_remedy_for_an_absent_lesion_class_selects_a_present_one(run_cli):
    save_disc_cases(sample_tumour, case_count=3)
    write_class_names(["tumour", "cyst"])
    [remedy] = list_runnable_remedies(get_stop(augctl.carvemix, "data", lesion_labels=2))
    assert (
        "lesion: class 1 (tumour)" in run_cli("carvemix", "data", "out", *DRY_RUN, *to_arguments(remedy)).err
    )


def test_remedy_for_soft_labels_keeps_the_classes(run_cli):
    save_disc_cases(sample_organ, sample_tumour, case_count=3)
    [remedy] = get_stop(augctl.carvemix, "data", method="mixup").remedies
    run_cli("carvemix", "data", "out", "-n", 1, "--method", "mixup", *to_arguments(remedy))
    assert {value for _, _, label in read_samples() for value in np.unique(label)} == {0, 1, 2}


def test_organ_that_the_field_of_view_truncates_is_not_a_lesion():
    rng = np.random.default_rng(0)
    for index in range(8):
        tube = make_ball_mask((32, 32), rng.uniform(10, 22, 2), 4)
        label = np.repeat(tube[..., None], (6, 12, 24, 48)[index % 4], axis=2).astype(np.uint8)
        image = rng.normal(100 + 80 * ndimage.gaussian_filter(1.0 * label, 2), 3)
        save_array(f"data/images/p{index}.nii", image.astype(np.float32))
        save_array(f"data/labels/p{index}.nii", label)
    assert "label only organs" in str(get_stop(augctl.carvemix, "data", jobs=1))


@pytest.mark.parametrize("class_count", [1, 2])
def test_class_that_moves_within_the_anatomy_is_a_lesion(run_cli, class_count):
    """Its size varies no more than an organ's."""
    rng, shape = np.random.default_rng(0), (96, 96)
    anatomy = 100 + 300 * ndimage.gaussian_filter(rng.normal(size=shape), 5)
    for index in range(8):
        centre, radius = rng.uniform(20, 76, 2), rng.uniform(6, 10)
        parts = [make_ball_mask(shape, centre, radius / divisor) for divisor in range(1, 1 + class_count)]
        label = np.sum(parts, axis=0, dtype=np.uint8)
        save_array(
            f"data/images/p{index}.png", rng.normal(anatomy + 40 * label, 12).clip(0, 255).astype(np.uint8)
        )
        save_array(f"data/labels/p{index}.png", label)
    expected = "lesion: class 1\n" if class_count == 1 else "lesion: classes 1, 2\n"
    assert expected in run_cli("carvemix", "data", "out", *DRY_RUN).err


def test_position_variance_identifies_a_lesion_in_2d_images_of_different_sizes(run_cli):
    rng = np.random.default_rng(0)
    for case_index in range(10):
        shape = (60 + 15 * case_index, 200 - 12 * case_index)
        lesion = make_ball_mask(shape, rng.uniform(0.25, 0.75, 2) * shape, rng.uniform(7, 10))
        save_array(f"data/images/p{case_index}.png", rng.normal(80 + 60 * lesion, 3).astype(np.uint8))
        save_array(f"data/labels/p{case_index}.png", lesion.astype(np.uint8))
    assert "lesion: class 1" in run_cli("carvemix", "data", "out", *DRY_RUN).err


def test_lesion_labels_option_overrides_names_and_shapes(run_cli):
    save_disc_cases(sample_organ, sample_small_organ)
    write_class_names(["liver", "spleen"])
    assert (
        "lesion: class 2 (spleen)" in run_cli("carvemix", "data", "out", *DRY_RUN, "--lesion-labels", 2).err
    )


def test_single_class_in_few_cases_defaults_to_lesion(run_cli):
    save_disc_cases(sample_small_organ, case_count=3)
    assert "lesion: class 1" in run_cli("carvemix", "data", "out", *DRY_RUN).err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("brain", "lesion: classes 1, 2, 3, 4\n"),
        ("heads", "lesion: class 1\n"),
        ("sclerosis", "lesion: class 1\n"),
        ("ultrasound", "lesion: class 1\n"),
        ("study/breast", "lesion: class 1\n"),
        ("study/polyps", "lesion: class 1\n"),
        ("study/cine", "label only organs"),
        ("hippocampus", "label only organs"),
        ("em", "label only organs"),
        ("retina", "label only organs"),
        ("sites/drive", "label only organs"),
    ],
)
def test_lesion_classes_of_real_datasets(run_cli, real_data, name, expected):
    assert (
        expected
        in run_cli(
            "carvemix", real_data / name, "out", "--dry-run", "--count", 2, status=int("organs" in expected)
        ).err
    )


def test_real_sarcomas_in_differing_fields_of_view_are_a_lesion(run_cli, real_data):
    patterns = ("--images", "{case}/CT_image.nii.gz", "--labels", "{case}/CT_mask.nii.gz")
    stderr = run_cli("carvemix", real_data / "sarcoma", "out", *patterns, "--dry-run", "--count", 1).err
    assert "lesion: class 1" in stderr


def test_real_kidney_tumour_is_found_within_its_organ(run_cli, real_data):
    rng = np.random.default_rng(0)
    for path in sorted((real_data / "kidneys").glob("*.nii.gz")):
        label = load_array(path)[::2, ::2, ::2].astype(np.uint8)
        save_array(
            f"data/images/{path.stem}", rng.normal(np.choose(label, [30, 160, 80]), 9).astype(np.int16)
        )
        save_array(f"data/labels/{path.stem}", label)
    assert (
        "lesion: class 2, within class 1" in run_cli("carvemix", "data", "out", "--dry-run", "--count", 1).err
    )


def test_no_subset_of_four_real_hearts_has_a_lesion_class(run_cli, real_data):
    names = sorted(path.name.partition(".")[0] for path in (real_data / "study/cine/labels").iterdir())
    for start in range(0, len(names), 4):
        write_text_file("few.txt", "\n".join(names[start : start + 4]))
        assert (
            "--method splice"
            in run_cli("carvemix", real_data / "study/cine", "out", "--cases", "few.txt", status=1).err
        )


def test_single_unnamed_real_organ_is_not_a_lesion(run_cli, real_data):
    for path in sorted((real_data / "study/cine/labels").iterdir())[:8]:
        save_array(f"data/labels/{path.name}", (load_array(path) > 0).astype(np.uint8))
        save_array(f"data/images/{path.name}", load_array(path.parents[1] / "images" / path.name))
    assert "label only organs" in run_cli("carvemix", "data", "out", *DRY_RUN, status=1).err
