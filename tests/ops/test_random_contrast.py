"""The `random_contrast` operation, compared with its formula and with the sample's own label."""

import nibabel
import numpy as np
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
from scipy import ndimage

import augctl

SHAPE = (24, 20, 16)
# With these keys, each class and the unlabelled voxels are one region each, and a region becomes constant.
CONSTANT_REGIONS = {"op": "random_contrast", "clusters": 1, "split": 0, "classes": 1, "slope": 0}
CONSTANT_REGIONS |= {"sigma": "0px"}


def make_case_arrays(seed=0, class_ids=(1, 2), shape=SHAPE):
    """Return a noise image, and a label with two adjacent boxes that are invisible in it."""
    label = np.zeros(shape, np.uint16)
    label[5:11, 5:14], label[11:18, 5:14] = class_ids
    return np.random.default_rng(seed).uniform(100, 200, shape).astype(np.float32), label


def assert_same_partition(image, regions):
    """Assert that `image` is constant in each of `regions`, and differs between them."""
    pairs = np.unique([image.ravel(), regions.ravel()], axis=1)
    assert pairs.shape[1] == len(np.unique(image)) == len(np.unique(regions))


@pytest.fixture
def generate_samples(run_cli):
    """A function that applies `CONSTANT_REGIONS`, updated with `keys`, to data/ and returns the samples."""

    def run_step(*options, command="expand", copies=1, spatial_steps=(), **keys):
        recipe = write_recipe(*spatial_steps, CONSTANT_REGIONS | keys)
        run_cli(command, "data", "out", "-n", copies, "-r", recipe, "--overwrite", *options)
        return read_samples()

    return run_step


@pytest.mark.parametrize(("invert", "gain"), [(0, 0.5), (1, -0.5)])
@pytest.mark.parametrize("slice_spacing", [1, 8])
def test_regions_are_scaled_about_their_means_and_blurred(generate_samples, invert, gain, slice_spacing):
    image, label = make_case_arrays()
    image[label == 1] = image[label == 1] / 2 + 60
    write_case_arrays(image, label, spacing=(1, 1, slice_spacing))
    [(_, actual, _)] = generate_samples(slope=0.5, invert=invert, level=0, sigma="0.8px")
    means = ndimage.mean(image, label, range(3))[label]
    sigma = (0.8, 0.8, 0.8 if slice_spacing == 1 else 0)
    expected = ndimage.gaussian_filter(means + gain * (image - means), sigma, mode="mirror", truncate=3)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_clusters_are_the_modes_of_the_histogram(generate_samples):
    rng = np.random.default_rng(0)
    modes = rng.integers(2, size=(40, 30, 20))  # This is larger than the subsample.
    write_case_arrays((100 + 80 * modes + rng.uniform(0, 20, modes.shape)).astype(np.float32))
    for _, actual, _ in generate_samples(clusters=2, copies=4):
        assert_same_partition(actual, modes)


def test_planes_divide_clusters_into_convex_regions_but_not_classes(generate_samples):
    image, label = make_case_arrays()
    write_case_arrays(image, label)
    for _, actual, _ in generate_samples(split=1, copies=4):
        assert np.ptp(actual[label == 1]) == np.ptp(actual[label == 2]) == 0
        assert 3 <= len(np.unique(actual[label == 0])) <= 4
        for line in actual[:, :5].reshape(SHAPE[0], -1).T:
            assert np.count_nonzero(np.diff(line)) == len(np.unique(line)) - 1


def test_classes_levels_and_slopes_follow_their_distributions():
    image, label = make_case_arrays()
    data, recipe = write_case_arrays(image, label), write_recipe(CONSTANT_REGIONS | {"classes": 0.25})
    samples = [sample.image[0] for sample in augctl.open(data).samples(recipe=recipe, copies=200)]
    background_levels, class_levels = np.transpose([(sample[0, 0, 0], sample[8, 8, 8]) for sample in samples])
    assert np.mean(class_levels != background_levels) == pytest.approx(0.25, abs=0.08)
    assert np.percentile(background_levels, [1, 50, 99]) == pytest.approx([100, 150, 200], abs=8)

    recipe = write_recipe(CONSTANT_REGIONS | {"slope": [0.2, 0.6], "invert": 0.25, "level": 0, "classes": 0})
    samples = augctl.open(data).samples(recipe=recipe, copies=200)
    slopes = np.array([np.polyfit(image.ravel(), sample.image.T.ravel(), 1)[0] for sample in samples])
    assert np.mean(slopes < 0) == pytest.approx(0.25, abs=0.08)
    assert np.percentile(abs(slopes), [0, 50, 100]) == pytest.approx([0.2, 0.4, 0.6], abs=0.04)


@pytest.mark.parametrize("method", ["splice", "cutmix"])
def test_classes_are_those_after_the_mix_and_the_spatial_steps(generate_samples, method):
    for index, class_ids in enumerate([(1, 2), (2, 1)]):
        image, label = make_case_arrays(index, class_ids)
        write_case_arrays(image, np.roll(label, index, axis=1), name=f"c{index}")
    spatial_steps = [{"op": "rotate", "degrees": [20, 40]}, {"op": "flip"}]
    options = ["--method", method, "--swap-labels", "1:2"]
    samples = generate_samples(*options, command="carvemix", copies=2, spatial_steps=spatial_steps)
    assert len(samples) == 4
    for _, actual, label in samples:
        assert_same_partition(actual, label)


def test_large_2d_image_has_one_level_per_class(generate_samples):
    image, label = make_case_arrays(shape=(900, 700))
    label[-20:, :20] = 1
    write_case_arrays((300 * image).astype(np.uint16), label, ".png")
    [(_, actual, _)] = generate_samples()
    assert_same_partition(actual, label)


def test_each_of_many_classes_has_a_level(generate_samples):
    image, _ = make_case_arrays()
    label = np.kron(np.arange(120).reshape(6, 5, 4), np.ones((4, 4, 4))).astype(np.uint16)
    write_case_arrays(image.astype(np.float64), label)
    write_text_file("data/augctl.toml", "instances = false")
    [(_, actual, new_label)] = generate_samples(level=0.5)
    assert np.array_equal(new_label, label)
    assert_same_partition(actual, label)


def test_instances_are_one_class(generate_samples, run_cli):
    image, label = make_case_arrays()
    write_case_arrays(image, label)
    [(_, actual, _)] = generate_samples("--instances")
    assert_same_partition(actual, label > 0)
    run_cli("replay", "out/manifest.jsonl", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")


def test_ignore_class_is_not_a_region(generate_samples):
    image, label = make_case_arrays()
    write_case_arrays(image, label)
    write_text_file("data/augctl.toml", 'classes = { 1 = "liver", 2 = "ignore" }')
    [(_, actual, _)] = generate_samples()
    assert_same_partition(actual, label == 1)


def test_smaller_of_overlapping_structures_is_the_region(run_cli):
    image, label = make_case_arrays()
    for name in "ab":
        save_array(f"data/images/{name}.nii.gz", image + ord(name))
        save_array(f"data/labels/{name}/liver.nii.gz", (label > 0).astype(np.uint8))
        save_array(f"data/labels/{name}/vein.nii.gz", (label == 1).astype(np.uint8))
    labels = ["--labels", "labels/{case}/{class}.nii.gz"]
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(CONSTANT_REGIONS), *labels)
    assert_same_partition(load_array("out/images/a_aug001.nii.gz"), label)


def test_each_frame_uses_its_own_label(generate_samples):
    image, label = make_case_arrays()
    labels = np.stack([np.roll(label, shift, axis=1) for shift in range(3)], axis=-1)
    write_case_arrays(np.stack([image, image + 1, image + 2], axis=-1), labels)
    [(_, actual, _)] = generate_samples()
    for frame in range(3):
        assert_same_partition(actual[..., frame], labels[..., frame])


def test_label_on_its_own_grid_is_aligned_first(generate_samples):
    image, label = make_case_arrays()
    save_array("data/images/a.nii.gz", image)
    save_array("data/labels/a.nii.gz", label[::2, ::2, ::2], spacing=(2, 2, 2))
    write_text_file("data/augctl.toml", 'label_grid = "resize"')
    [(_, actual, _)] = generate_samples()
    assert_same_partition(actual, np.kron(label[::2, ::2, ::2], np.ones((2, 2, 2), int)))


def test_soft_label_has_no_regions(generate_samples):
    for index in range(2):
        image, label = make_case_arrays(index, (1, 1))
        write_case_arrays(image, np.roll(label, 3 * index, axis=0), name=f"c{index}")
    samples = generate_samples("--method", "mixup", command="carvemix")
    assert [(np.ptp(actual), label.max()) for _, actual, label in samples] == [(0, 1), (0, 1)]


@pytest.mark.parametrize("background", [0, np.nan])
def test_background_is_unchanged_and_excluded_from_the_means(generate_samples, background):
    image, label = (np.pad(array, 4) for array in make_case_arrays())
    is_tissue = image > 0
    image[~is_tissue] = background
    write_case_arrays(image, label)
    [(_, actual, _)] = generate_samples(level=0)
    means = ndimage.mean(image[is_tissue], label[is_tissue], range(3))
    np.testing.assert_allclose(actual, np.where(is_tissue, means[label], background), rtol=1e-5)


def test_background_is_remapped_without_keep_background(generate_samples):
    image, label = (np.pad(array, 4) for array in make_case_arrays())
    write_case_arrays(image, label)
    [(_, actual, _)] = generate_samples(keep_background=False)
    assert_same_partition(actual, label)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.float64])
def test_values_stay_in_the_range_of_the_tissue(generate_samples, dtype):
    image, label = make_case_arrays()
    write_case_arrays(image.astype(dtype), label)
    for _, actual, _ in generate_samples(slope=5, clusters=2, copies=3):
        assert actual.dtype == dtype
        assert 100 <= actual.min() < 102 and 198 < actual.max() <= 200


@pytest.mark.parametrize("scaling_slope", [0.01, -0.01])
def test_scaled_integers_are_remapped_as_their_real_values(generate_samples, scaling_slope):
    image, label = make_case_arrays()
    write_case_arrays(image, label)
    stored = nibabel.Nifti1Image(np.int16((image - 50) / scaling_slope), np.eye(4))
    stored.header.set_slope_inter(scaling_slope, 50)
    stored.to_filename("data/images/a.nii.gz")
    [(_, actual, _)] = generate_samples("--modality", "mri", slope=0.5, invert=1, level=0)
    means = ndimage.mean(image, label, range(3))[label]
    np.testing.assert_allclose(actual, means - 0.5 * (image - means), atol=0.03)


def test_structure_of_few_voxels_is_not_clipped_as_an_outlier(generate_samples):
    image, label = np.full(SHAPE, 50, np.float32), np.zeros(SHAPE, np.uint8)
    image[9, 9, 4:9], label[9, 9, 4:9] = [80, 85, 90, 95, 100], 1
    write_case_arrays(image, label)
    [(_, actual, _)] = generate_samples(keep_background=False, level=0)
    np.testing.assert_allclose(actual, np.where(label, 90, 50))


def test_colour_image_keeps_its_hue_and_alpha(generate_samples):
    image, label = make_case_arrays(shape=(40, 30))
    colours = np.random.default_rng(1).integers(-30, 30, (40, 30, 4))
    rgba = (image[..., None] + colours).astype(np.uint8)
    write_case_arrays(rgba, label.astype(np.uint8), ".png")
    [(_, actual, _)] = generate_samples(level=0)
    brightness = rgba[..., :3].mean(axis=-1)
    change = ndimage.mean(brightness, label, range(3))[label] - brightness
    np.testing.assert_allclose(actual[..., :3], rgba[..., :3] + change[..., None], atol=0.501)
    assert np.array_equal(actual[..., 3], rgba[..., 3])


def test_recipe_gives_the_same_voxels_at_every_entry_point(run_cli):
    for index in range(2):
        write_case_arrays(*make_case_arrays(index), name=f"c{index}")
    for job_count in (1, 2):
        arguments = ["-r", "random-contrast", "-n", 4, "-j", job_count, "--no-originals"]
        run_cli("expand", "data", f"out{job_count}", *arguments)
    run_cli("replay", "out1/manifest.jsonl", "data", "again")
    assert read_file_contents("out1") == read_file_contents("out2") == read_file_contents("again")
    assert "random_contrast" in {
        step["op"] for record in read_manifest("out1")[1] for step in record["steps"]
    }
    in_memory = augctl.open("data").samples(recipe="random-contrast", copies=4)
    for sample, (_, image, _) in zip(in_memory, read_samples("out1"), strict=True):
        assert np.array_equal(sample.image[0].T, image)
