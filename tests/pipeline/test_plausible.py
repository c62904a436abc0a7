"""Samples are anatomically and physically plausible."""

import json
from pathlib import Path

import numpy as np
import plausibility
import pytest
from helpers import (
    load_array,
    read_file_contents,
    read_manifest,
    read_samples,
    save_array,
    write_case_arrays,
    write_recipe,
    write_text_file,
)
from phantoms import make_phantom_arrays, make_relative_ball_mask, write_phantom_dataset
from PIL import Image, ImageDraw
from scipy import ndimage

from augctl import UsageError
from augctl.pipeline.recipes import BUILT_IN_RECIPES


def count_components(mask):
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[1]


def get_volume_scale(record):
    return np.prod([np.prod(step["factor"]) for step in record["steps"] if step["op"] == "scale"])


def make_tissue_image(label, seed=0):
    """Return an image with tissue at every edge. Labelled voxels are 240, and all others at most 120."""
    return (
        np.random.default_rng(seed).uniform(20, 120, label.shape) * (label == 0) + 240 * (label > 0)
    ).astype(np.uint8)


@pytest.mark.parametrize("name", ["default", "mri", "rigid", "kerfoot"])
@pytest.mark.parametrize("shape", [(60, 70), (36, 40, 32)])
def test_border_does_not_duplicate_a_labelled_structure(run_cli, name, shape):
    label = make_relative_ball_mask(shape, (0.17, 0.8, 0.2), 4.5).astype(np.uint8)
    run_cli(
        "expand",
        write_case_arrays(make_tissue_image(label), label, ".png" if len(shape) == 2 else ".nii.gz"),
        "out",
        "-n",
        30,
        "-r",
        name,
    )
    for record, image, new_label in read_samples():
        assert (
            count_components(new_label) <= 1
            and new_label.sum() < 1.6 * get_volume_scale(record) * label.sum()
        )
        assert name == "mri" or not (image > 190)[~ndimage.binary_dilation(new_label, iterations=2)].any()


def test_auto_border_mirrors_if_no_label_is_reflected(run_cli):
    label = make_relative_ball_mask((60, 70), (0.5, 0.5), 5).astype(np.uint8)
    image = make_tissue_image(label)
    run_cli(
        "expand",
        write_case_arrays(image, label, ".png"),
        "out",
        "-r",
        write_recipe({"op": "shift", "max": "9px"}),
    )
    for record, new_image, _ in read_samples():
        x, y, _ = record["steps"][0]["voxels"]
        assert np.array_equal(new_image, np.pad(image, 9, "reflect")[9 - y : 69 - y, 9 - x : 79 - x])


def test_labels_are_mirrored_for_a_texture_or_an_explicit_mirror_border(run_cli):
    cells = (ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(96, 96)), 2) > -0.05).astype(
        np.uint8
    )
    organ = make_relative_ball_mask((96, 96), (0.1, 0.5), 8).astype(np.uint8)
    for output_directory, label, border in (("cells", cells, "auto"), ("organ", organ, "mirror")):
        steps = write_recipe({"op": "shift", "max": "9px"}, border=border)
        run_cli(
            "expand",
            write_case_arrays(make_tissue_image(label), label, ".png"),
            output_directory,
            "-r",
            steps,
        )
        for record, _, new_label in read_samples(output_directory):
            x, y, _ = record["steps"][0]["voxels"]
            assert np.array_equal(new_label, np.pad(label, 9, "reflect")[9 - y : 105 - y, 9 - x : 105 - x])


def test_border_fill_value_differs_from_labelled_intensities(run_cli):
    label = (~make_relative_ball_mask((60, 60), (0.5, 0.1), 20)).astype(np.uint8)
    run_cli(
        "expand",
        write_case_arrays(label * 200 + 20, label, ".png"),
        "out",
        "--background-label",
        0,
        "-r",
        write_recipe({"op": "shift"}),
    )
    assert all(np.array_equal(image > 100, new_label) for _, image, new_label in read_samples())


@pytest.mark.parametrize("name", ["default", "unet", "rigid"])
def test_reflected_instances_get_new_ids(run_cli, name):
    label = np.zeros((160, 160), np.uint8)
    for instance_id, (y, x) in enumerate(np.ndindex(16, 16)):
        label[10 * y + 2 : 10 * y + 8, 10 * x + 2 : 10 * x + 8] = instance_id
    run_cli("expand", write_case_arrays(make_tissue_image(label), label, ".png"), "out", "-n", 8, "-r", name)
    for _, image, new_label in read_samples():
        assert all(
            count_components(new_label[box] == new_id) == 1
            for new_id, box in enumerate(ndimage.find_objects(new_label), 1)
            if box
        )
        assert np.mean((image > 155) == (new_label > 0)) > 0.9
    assert max(new_label.max() for _, _, new_label in read_samples()) > 255
    run_cli("replay", "out", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")


@pytest.mark.parametrize("name", ["default", "mri", "unet"])
@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((108, 128, 10), (1, 1, 1)), ((128, 128, 20), (2.8, 2.8, 2)), ((128, 44, 128), (1, 1, 1))],
)
def test_displacement_across_a_slab_is_limited(run_cli, name, shape, spacing):
    axis = int(np.argmin(np.multiply(shape, spacing)))
    label = np.indices(shape)[axis].astype(np.uint8) + 1
    write_case_arrays(
        np.random.default_rng(0).uniform(50, 99, shape).astype(np.float32), label, spacing=spacing
    )
    # Each class is one slice thick, and reconnecting them all would take most of the time.
    recipe = write_text_file("recipe.toml", 'labels = "nearest"\n' + run_cli("recipes", name).out)
    run_cli("expand", "data", "out", "-n", 6, "-r", recipe, "--background-label", 1, "--no-instances")
    for _, _, new_label in read_samples():
        displacement = np.abs(new_label.astype(int) - label)[new_label > 1]
        assert displacement.max() <= 0.2 * shape[axis] and displacement.mean() < 0.08 * shape[axis]


def test_explicit_axes_disable_the_slab_tilt_limit(run_cli):
    write_case_arrays(np.random.default_rng(0).uniform(50, 99, (64, 64, 10)).astype(np.float32))
    run_cli(
        "expand", "data", "out", "-n", 1, "-r", write_recipe({"op": "rotate", "degrees": 15, "axes": "x"})
    )
    assert read_samples()[0][0]["steps"][0]["degrees"] == [15, 0, 0]


def make_outline():
    canvas = Image.new("L", (200, 160))
    ImageDraw.Draw(canvas).ellipse((50, 45, 150, 115), outline=1)
    return np.asarray(canvas)


def make_vessels(shape):
    """Return lines, one voxel wide, that radiate from the centre."""
    label, rng = np.zeros(shape, np.uint8), np.random.default_rng(0)
    for _ in range(12):
        endpoint = rng.uniform(-0.22, 0.22, len(shape)) * shape
        fractions = np.linspace(0, 1, int(np.abs(endpoint).max()) + 2)[:, None]
        label[tuple(np.rint(np.divide(shape, 2) + fractions * endpoint).astype(int).T)] = 1
    return label


def make_hollow_sphere():
    sphere = make_relative_ball_mask((64, 64, 64), (0.5, 0.5, 0.5), 14)
    return (sphere & ~ndimage.binary_erosion(sphere)).astype(np.uint8)


THIN_STRUCTURES = {
    "an outline": make_outline,
    "vessels": lambda: make_vessels((200, 200)),
    "vessels in 3D": lambda: make_vessels((80, 80, 80)),
    "vessels across several chunks": lambda: make_vessels((260, 260, 140)),
    "vessels in an organ": lambda: np.maximum(
        2 * make_vessels((200, 200)), make_relative_ball_mask((200, 200), (0.5, 0.5), 62)
    ).astype(np.uint8),
    "a hollow sphere": make_hollow_sphere,
}


@pytest.mark.parametrize("name", THIN_STRUCTURES)
def test_thin_structure_stays_connected_and_keeps_its_size(run_cli, name):
    label = THIN_STRUCTURES[name]()
    class_id, extension = label.max(), ".png" if label.ndim == 2 else ".nii.gz"
    write_case_arrays(label * 100, label, extension)
    run_cli("expand", "data", "out", "-n", 4 if label.size > 1e6 else 12)
    assert all(count_components(new_label == class_id) == 1 for _, _, new_label in read_samples())
    # A warp changes local sizes, so sizes are measured after an affine transform.
    run_cli(
        "expand",
        "data",
        "affine",
        "-n",
        4 if label.size > 1e6 else 12,
        "-r",
        write_recipe({"op": "rotate"}, {"op": "scale", "factor": [0.85, 1.15]}),
    )
    for record, image, new_label in read_samples("affine"):
        # A line cannot get thinner than one voxel, so it shrinks only in length.
        scale = get_volume_scale(record)
        size_ratio = np.count_nonzero(new_label == class_id) / np.count_nonzero(label == class_id)
        assert count_components(new_label == class_id) == 1 and 0.88 * scale < size_ratio < 1.12 * max(
            scale, scale ** (1 / label.ndim)
        )
        assert (image[new_label == class_id] > 100 * (class_id - 1)).mean() > 0.99
    run_cli(
        "expand",
        "data",
        "nearest",
        "-n",
        4,
        "-r",
        write_recipe({"op": "rotate"}, {"op": "scale", "factor": 0.85}, labels="nearest"),
    )
    assert (
        name == "a hollow sphere"
        or max(count_components(new_label == class_id) for _, _, new_label in read_samples("nearest")) > 1
    )


def test_outline_stays_closed_when_downsampled_threefold(run_cli):
    steps = write_recipe({"op": "rotate"}, {"op": "elastic"}, {"op": "resample", "spacing": "3px"})
    run_cli("expand", write_case_arrays(make_outline() * 100, make_outline(), ".png"), "out", "-r", steps)
    assert all(ndimage.label(new_label == 0)[1] == 2 for _, _, new_label in read_samples())


@pytest.mark.parametrize("shape", [(90, 90), (48, 48, 48)])
def test_single_voxel_components_are_preserved(run_cli, shape):
    label = make_relative_ball_mask(shape, (0.5, 0.5, 0.5), 6).astype(np.uint8)
    for corner in np.ndindex(*[2] * len(shape)):
        label[tuple(int((0.33 + 0.34 * side) * size) for side, size in zip(corner, shape, strict=True))] = 1
    run_cli(
        "expand",
        write_case_arrays(label * 100, label, ".png" if len(shape) == 2 else ".nii.gz"),
        "out",
        "-n",
        25,
    )
    assert all(count_components(new_label) == count_components(label) for _, _, new_label in read_samples())


def test_auto_interpolation_of_thick_labels_equals_nearest_neighbour(run_cli):
    write_phantom_dataset({"images/{0}.nii": "image", "labels/{0}.nii": "organ"}, "ab")
    for labels in ("auto", "nearest"):
        run_cli(
            "expand", "data", labels, "-r", write_recipe({"op": "rotate"}, {"op": "elastic"}, labels=labels)
        )
    assert read_file_contents("auto/labels") == read_file_contents("nearest/labels")


def write_pet_ct_case(second_channel_name):
    """Write a CT with an uptake image as its second channel, and return the uptake."""
    phantom = make_phantom_arrays("a", True)
    ct = np.where(phantom["body"], phantom["image"] - 80, -1000).astype(np.int16)
    uptake = np.random.default_rng(0).gamma(2, 0.05, ct.shape) + 20 * phantom["lesion"]
    for index, image in enumerate((ct, uptake.astype(np.float32))):
        save_array(f"data/imagesTr/a_000{index}.nii.gz", image)
    save_array("data/labelsTr/a.nii.gz", phantom["lesion"])
    write_text_file("data/dataset.json", {"channel_names": {"0": "CT", "1": second_channel_name}})
    return uptake.astype(np.float32)


@pytest.mark.parametrize("name", sorted({*BUILT_IN_RECIPES} - {"random-contrast"}))  # That one refuses PET.
def test_uptake_stays_nonnegative(run_cli, name):
    uptake = write_pet_ct_case("PET")
    run_cli("expand", "data", "out", "-n", 12, "-r", name, "--no-originals")
    for record in read_manifest()[1]:
        ct, pet = (load_array(Path("out", file["path"])) for file in record["images"])
        assert pet.min() >= 0 and ct.min() >= -1000
        assert name != "ct" or abs(np.mean(pet[pet < 1]) / np.mean(uptake[uptake < 1]) - 1) < 0.1


def test_intensity_steps_skip_a_nonorm_channel(run_cli):
    uptake = write_pet_ct_case("noNorm")
    steps = write_recipe(
        {"op": "flip", "axes": "x"}, {"op": "noise", "channels": "all"}, {"op": "blur"}, {"op": "gamma"}
    )
    run_cli("expand", "data", "out", "-n", 1, "-r", steps, "--layout", "nnunet")
    assert np.array_equal(load_array("out/imagesTr/a_aug001_0001.nii.gz"), uptake[::-1])
    assert json.loads(Path("out/dataset.json").read_text())["channel_names"]["1"] == "noNorm"


@pytest.mark.parametrize(
    ("name", "expects_warning"),
    [("histology", True), ("microscopy", True), ("mri", True), ("ct", False), ("default", False)],
)
def test_recipe_for_another_modality_warns(run_cli, name, expects_warning):
    write_pet_ct_case("PET")
    assert (
        "warning: the recipe is meant for" in run_cli("expand", "data", "out", "-n", 1, "-r", name).err
    ) == expects_warning


@pytest.mark.parametrize("handedness", [1, -1])
@pytest.mark.parametrize(
    "step", [{"op": "rotate", "degrees": [20, 50]}, {"op": "flip", "axes": "y"}, {"op": "rot90"}]
)
def test_diffusion_gradients_rotate_with_the_anatomy(run_cli, step, handedness):
    """The rod is parallel to the first gradient direction, and must remain so."""
    direction = np.array([2, 1, 2]) / 3
    offsets = np.moveaxis(np.indices((41, 41, 41)), 0, -1) - 20
    rod = (np.linalg.norm(np.cross(offsets, direction), axis=-1) < 3) & (np.abs(offsets @ direction) < 16)
    series = np.stack([rod * 100.0 + np.random.default_rng(0).uniform(1, 9, rod.shape)] * 2, -1) * (1, 0.5)
    write_case_arrays(series.astype(np.float32), rod.astype(np.uint8), spacing=(handedness, 1, 1))
    to_voxels = np.array([-handedness, 1, 1])  # FSL's convention
    np.savetxt("data/images/a.bvec", np.array([direction * to_voxels, [0, 0, 0]]).T)
    assert ".bvec" in run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(step, {"op": "gamma"})).err
    _, image, label = read_samples()[0]
    rod_direction = np.linalg.svd(np.argwhere(label) - np.argwhere(label).mean(axis=0), full_matrices=False)[
        2
    ][0]
    assert abs(rod_direction @ (np.loadtxt("out/images/a_aug001.bvec")[:, 0] * to_voxels)) > 0.999
    np.testing.assert_allclose(image[..., 1], image[..., 0] / 2, rtol=1e-4)
    assert np.array_equal(*(np.loadtxt(f"{root}/images/a.bvec") for root in ("data", "out")))


@pytest.mark.parametrize("dataset", plausibility.DATASETS)
def test_built_in_recipes_give_plausible_samples_of_real_data(real_data, dataset):
    data = plausibility.create_kidney_dataset(real_data) if dataset == "kidneys" else real_data / dataset
    for name, path in BUILT_IN_RECIPES.items():
        if name == "random-contrast" and dataset in ("ct", "kidneys"):
            with pytest.raises(UsageError, match="physical unit"):
                list(plausibility.compare_samples(data, name, case_count=2, copies=1))
            continue
        # An explicit mirror border duplicates structures, and a texture is mirrored by default.
        allows_reflections = 'border = "mirror"' in path.read_text() or dataset in ("em", "nuclei")
        # Kerfoot's 5 px displacement is for images of 144 px, and deforms smaller ones much more.
        max_volume_ratio = 2 if name == "kerfoot" else 1.35
        for comparison in plausibility.compare_samples(data, name, case_count=2, copies=1):
            description = f"{name} {comparison.sample.id}"
            source_image, new_image = comparison.source.image, comparison.sample.image
            intensity_range = np.ptp(source_image)
            assert (
                source_image.min() - 0.1 * intensity_range
                <= new_image.min()
                <= new_image.max()
                <= source_image.max() + 0.4 * intensity_range
            ), description
            assert new_image.min() >= 0 or source_image.min() < 0, description
            assert comparison.extrapolated_fraction < (
                0.6 if name in ("unet", "histology", "microscopy", "random-contrast") else 0.4
            ), description
            if not allows_reflections:
                assert all(
                    1 / max_volume_ratio < comparison.volume_ratios[class_id] < max_volume_ratio
                    for class_id in comparison.in_view
                ), description
                assert max(comparison.volume_ratios.values(), default=0) < max_volume_ratio, description
                # The source's edge may split a tortuous structure into several components.
                assert max(comparison.added_components.values(), default=0) <= (
                    2 if dataset in ("brain", "retina", "sclerosis", "palette") else 0
                ), description
