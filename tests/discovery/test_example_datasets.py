"""Synthetic datasets in the layouts of public ones, from cases/make.py beside the real test data."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import load_array, read_manifest, read_samples, read_splits, write_text_file
from phantoms import load_voxels, parse_suggested_options
from PIL import Image
from remedies import get_stop, list_runnable_remedies, to_arguments
from scipy import ndimage

import augctl


@pytest.fixture
def example_factory(real_data):
    """A function that writes the named example dataset, and returns its path."""
    script = real_data.parent / "cases/make.py"
    if not script.exists():
        pytest.skip("there is no cases/make.py beside AUGCTL_TEST_DATA")

    def write_example(name):
        subprocess.run([sys.executable, "-B", script, ".", name], check=True)
        return name

    return write_example


def expand_for_nnunet(run_cli, data, *options):
    run_cli("expand", data, "nn", "-n", 1, "--layout", "nnunet", *options)
    return json.loads(Path("nn/dataset.json").read_text())


def compute_area_ratios(data, value):
    """Return, for each sample, the ratio of its area of grey level `value` to its source's."""
    sources = read_manifest()[0]["cases"]

    def count_pixels(path):
        with Image.open(path) as image:
            return (np.asarray(image.convert("L")) == value).sum()

    return [
        count_pixels(Path("out", record["label"]["path"]))
        / count_pixels(Path(data, sources[record["sources"][0]]["label"]))
        for record, _, _ in read_samples()
    ]


# The expected counts of training cases, held-out cases, patients, channels, label files, masks and classes
# (including the background).
EXPECTED_COUNTS = {
    "brain_mask_beside": (5, 0, 5, 1, 1, 1, 2),
    "busi": (18, 0, 18, 3, 1, 0, 2),
    "channels_first_tiff": (5, 0, 5, 2, 1, 0, 25),
    "class_folders": (18, 0, 18, 1, 1, 0, 2),
    "cvc": (10, 0, 5, 3, 1, 0, 2),
    "drive": (6, 2, 6, 3, 1, 1, 2),
    "exif": (5, 0, 5, 3, 1, 0, 2),
    "glas": (8, 5, 5, 3, 1, 0, 21),
    "isic2018": (6, 4, 6, 3, 1, 0, 2),
    "itk_vector_nifti": (5, 0, 5, 2, 1, 0, 2),
    "lesion_name_suffix": (8, 0, 8, 4, 1, 0, 3),
    "labelme_export": (6, 0, 6, 3, 1, 0, 2),
    "lgg": (18, 0, 6, 3, 1, 0, 2),
    "montgomery": (6, 0, 6, 1, 2, 0, 3),
    "numbered_slices": (24, 0, 6, 3, 1, 0, 2),
    "original_and_ground_truth": (6, 0, 6, 3, 1, 0, 2),
    "outlines": (12, 0, 6, 1, 1, 0, 2),
    "qupath_one_folder": (6, 0, 6, 3, 1, 0, 2),
    "roboflow": (18, 0, 6, 3, 1, 0, 2),
    "science_bowl": (5, 0, 5, 4, 4, 0, 9),
    "slicer_cropped": (5, 0, 5, 1, 1, 0, 2),
    "smoothed_edges": (6, 0, 6, 3, 1, 0, 2),
    "smoothed_edges_small": (6, 0, 6, 3, 1, 0, 2),
    "stare": (6, 0, 6, 3, 1, 0, 2),
    "structure_per_file": (5, 0, 5, 1, 3, 0, 4),
    "studies_in_patients": (12, 0, 6, 1, 1, 0, 2),
    "voc": (6, 2, 6, 3, 1, 0, 4),
}


@pytest.mark.parametrize("name", EXPECTED_COUNTS)
def test_example_is_discovered_without_options(run_cli, example_factory, name):
    report = augctl.inspect(example_factory(name))
    training = [case for case in report["cases"] if case["split"] == "train"]
    assert EXPECTED_COUNTS[name] == (
        len(training),
        len(report["cases"]) - len(training),
        len(report["patients"]),
        *(len(training[0][key]) for key in ("channels", "labels", "masks")),
        len(report["classes"]),
    )
    run_cli("expand", name, "out", "-n", 1)
    run_cli("verify", "out")
    assert len(augctl.inspect("out")["cases"]) == len(read_manifest()[1])


EXPECTED_CLASSES = {
    "antialiased_colour_masks": ["class_#00ff00", "class_#ff0000"],
    "classes_in_16_bits": ["class_1", "class_2", "class_3"],
    "montgomery": ["left", "right"],
    "one_bit_and_eight_bit": ["class_255"],
    "refuge": ["class_0", "class_128"],
    "roboflow": ["polyp"],
    "slicer_three_layers": ["kidney", "tumour", "cyst"],
    "slicer_two_layers": ["kidney", "tumour"],
    "stardist_sparse": ["foreground", "ignore"],
    "structure_per_file": ["aorta", "liver", "spleen"],
    "voc": ["class_1", "class_2", "ignore"],
}


@pytest.mark.parametrize("name", EXPECTED_CLASSES)
def test_nnunet_output_has_the_expected_classes(run_cli, example_factory, name):
    classes = expand_for_nnunet(run_cli, example_factory(name))["labels"]
    classes = {class_name: np.min(class_ids) for class_name, class_ids in classes.items()}  # of a region
    assert classes == {
        class_name: class_id for class_id, class_name in enumerate(["background", *EXPECTED_CLASSES[name]])
    }
    assert {value for path in Path("nn/labelsTr").iterdir() for value in np.unique(load_array(path))} == {
        *classes.values()
    }


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("colour_jpeg_mask", "a JPEG mask must be black and white"),
        ("label_lost_its_affine", 'label_grid = "image"'),
        ("class_value_off_by_one", "class_map = { 128 = 127 }"),
        ("series_name_in_mask_name", "class_map = { Finding_DYN_MIX_ADC_ROI = "),
        ("soft_labels", "threshold = 0.5"),
        ("monuseg", "XML files"),
        ("synapse_npz", ".npz"),
    ],
)
def test_unsupported_example_is_rejected_with_the_cause(run_cli, example_factory, name, expected_message):
    assert expected_message in run_cli("expand", example_factory(name), "out", status=1).err


def test_masks_numbered_by_task_are_paired_by_the_remedy(run_cli, example_factory):
    data = example_factory("task_numbered_masks")
    run_cli("expand", data, "out", "-n", 1, *to_arguments(get_stop(augctl.expand, data).remedies[0]))
    for case_id, case in read_manifest()[0]["cases"].items():
        assert case["label"].startswith(f"masks/task-{(5 * int(case_id[3:]) + 2) % 12 + 1}-")


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [("unlabelled_negatives", [(12, 1), (8, 1)]), ("saturated_channel", [(8, 2), (8, 1)])],
)
def test_each_remedy_gives_its_cases_and_channels(run_cli, example_factory, name, expected_counts):
    counts = []
    for remedy in list_runnable_remedies(get_stop(augctl.expand, example_factory(name))):
        run_cli("expand", name, "out", "-n", 1, "-r", "rigid", "--overwrite", *to_arguments(remedy))
        cases = [case for case in augctl.inspect("out")["cases"] if "aug" not in case["id"]]
        counts.append((len(cases), len(cases[0]["channels"])))
    assert counts == expected_counts


def test_remedy_for_a_split_that_leaks_entirely(run_cli, example_factory):
    data = example_factory("covid_qu_ex")
    labels = get_stop(augctl.expand, data).remedies[0].options
    [remedy] = list_runnable_remedies(get_stop(augctl.expand, data, **labels))
    run_cli(
        "expand", data, "out", "-n", 1, "-r", "rigid", "--labels", labels["labels"], *to_arguments(remedy)
    )
    assert len(read_manifest()[0]["cases"]) == 27


def test_remedies_for_left_and_right_classes(run_cli, example_factory):
    data, swaps = example_factory("montgomery"), []
    for remedy in get_stop(augctl.expand, data, recipe="rigid").remedies:
        run_cli("expand", data, "out", "-n", 1, "-r", "rigid", "--overwrite", *to_arguments(remedy))
        swaps.append(read_manifest()[0]["style"]["swaps"])
    assert swaps == [[[1, 2]], []]


def test_label_grid_remedy_preserves_label_voxels(run_cli, example_factory):
    run_cli(
        "expand",
        example_factory("label_lost_its_affine"),
        "out",
        "--dataset",
        write_text_file("d.toml", 'label_grid = "image"'),
    )
    assert np.array_equal(
        load_array("out/segmentation-3.nii"), load_array("label_lost_its_affine/segmentation-3.nii")
    )


@pytest.mark.parametrize(
    ("name", "case_counts"),
    [("second_mask_as_channel", [5, 5]), ("covid_qu_ex", [27] * 3), ("cell_tracking", [12, 12, 6])],
)
def test_every_suggested_option_loads_the_dataset(run_cli, example_factory, name, case_counts):
    suggestions = parse_suggested_options(run_cli("expand", example_factory(name), "out", status=1).err)
    Path(name, "augctl.toml").write_text('distinct = "*"')  # The examples repeat their images in each split.
    assert [
        len(json.loads(run_cli("inspect", name, "--json", *options).out)["cases"]) for options in suggestions
    ] == case_counts


@pytest.mark.parametrize(("name", "value"), [("refuge", 0), ("palettes_differ", 255)])
def test_voxels_from_outside_the_field_of_view_are_background(run_cli, example_factory, name, value):
    run_cli("expand", example_factory(name), "out")
    assert 0.5 < min(compute_area_ratios(name, value)) < max(compute_area_ratios(name, value)) < 1.7


def test_slicer_segments_are_matched_by_name(run_cli, example_factory):
    tumour = expand_for_nnunet(run_cli, example_factory("slicer_values_differ"))["labels"]["tumour"]
    for index in range(6):
        assert np.array_equal(
            load_array(f"nn/labelsTr/c{index}.nii.gz") == tumour,
            load_voxels(f"slicer_values_differ/images/c{index}.nrrd") > 400,
        )


def test_a_second_lesion_is_kept(run_cli, example_factory):
    run_cli("expand", example_factory("busi"), "out", "-n", 1)
    assert ndimage.label(load_array("out/benign/benign (4)_mask.png"))[1] == 2


def test_a_brain_mask_stays_a_mask(run_cli, example_factory):
    run_cli("expand", example_factory("brain_mask_beside"), "out", "-r", "mri")
    for record, image, _ in read_samples():
        mask = load_array(Path("out", record["masks"][0]["path"]))
        assert np.unique(mask).tolist() == [0, 1] and np.mean((image > 150) == mask) > 0.97


def test_licences_and_lists_are_kept(run_cli, example_factory):
    run_cli("expand", example_factory("isic2018"), "out", "-n", 1)
    assert (
        len(list(Path("out").glob("*/LICENSE.txt"))) == len(list(Path("out").glob("*/ATTRIBUTION.txt"))) == 6
    )
    run_cli("expand", example_factory("voc"), "lists", "-n", 1)
    assert Path("lists/ImageSets/Segmentation/val.txt").read_text() == "2007_000006\n2007_000007\n"


@pytest.mark.parametrize(
    ("name", "options", "label_count"),
    [
        (
            "montgomery",
            "--images CXR_png/{case}.png --labels ManualMask/leftMask/{case}.png"
            " --labels ManualMask/rightMask/{case}.png",
            2,
        ),
        ("qupath_one_folder", "--images {case}.jpg --labels {case}.png", 1),
        ("lgg", "--images kaggle_3m/*/{case}.tif --labels kaggle_3m/*/{case}_mask.tif", 1),
    ],
)
def test_example_is_discovered_by_patterns(run_cli, example_factory, name, options, label_count):
    run_cli("expand", example_factory(name), "out", "-n", 1, *options.split())
    assert all(len(record.get("labels", [1])) == label_count for record in read_manifest()[1])
    assert len(set(read_manifest()[0]["patients"].values())) == 6 and len(read_splits()) == 5


def test_channels_stored_as_tiff_pages_keep_their_axis(run_cli, example_factory):
    run_cli("expand", example_factory("channels_first_tiff"), "out", "-n", 1)
    assert tifffile.imread("out/c0_aug001.tif").shape == (2, 120, 160)


def test_outlines_stay_closed(run_cli, example_factory):
    run_cli("expand", example_factory("outlines"), "out")
    assert [ndimage.label(label == 0)[1] for _, _, label in read_samples()] == [2] * 60


def test_each_instance_id_has_one_component(run_cli, example_factory):
    run_cli("expand", example_factory("cellpose"), "out")
    for _, _, label in read_samples():
        boxes = enumerate(ndimage.find_objects(label), 1)
        assert all(ndimage.label(label[box] == n, np.ones((3, 3)))[1] == 1 for n, box in boxes if box)
