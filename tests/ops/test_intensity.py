"""The intensity operations, run through the CLI and compared with their formulas."""

import colorsys

import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_samples,
    save_array,
    write_case_arrays,
    write_recipe,
    write_text_file,
)
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation

IMAGE = make_random_case(0, (24, 20, 18))[0]
RGB = np.random.default_rng(1).integers(60, 200, (30, 40, 3), np.uint8)
LOW, SPAN = IMAGE.min(), np.ptp(IMAGE)


@pytest.fixture
def apply_step(run_cli):
    """A function that applies one step to an image, and returns the output and the sampled parameters."""

    def run_step(step, image=IMAGE, extension=".nii.gz", options=()):
        run_cli(
            "expand",
            write_case_arrays(image, None, extension),
            "out",
            "-n",
            1,
            "-r",
            write_recipe(step),
            "--overwrite",
            *options,
        )
        [(record, actual, _)] = read_samples()
        return actual, {key: value[0] for key, value in record["steps"][0].items() if isinstance(value, list)}

    return run_step


def filter_kspace(image, axis, gain):
    """Multiply k-space by a function of each line's distance from its centre."""
    lines = np.abs(np.fft.fftfreq(image.shape[axis]) * image.shape[axis]).round()
    return np.moveaxis(np.fft.ifft(np.fft.fft(np.moveaxis(image, axis, -1)) * gain(lines)).real, -1, axis)


def blur_with_scipy(sigma):
    return ndimage.gaussian_filter(IMAGE, sigma, mode="mirror", truncate=3)


def resize_with_scipy(image, shape):
    return ndimage.zoom(image, np.divide(shape, image.shape), order=1, mode="nearest", grid_mode=True)


FORMULAS = [
    ({"op": "gamma", "gamma": 0.6}, lambda: LOW + SPAN * ((IMAGE - LOW) / SPAN) ** 0.6),
    ({"op": "brightness", "factor": 1.2, "shift": 0.5}, lambda: 1.2 * IMAGE + 0.5 * IMAGE.std()),
    ({"op": "contrast", "factor": 1.5}, lambda: np.maximum(0, IMAGE.mean() + 1.5 * (IMAGE - IMAGE.mean()))),
    ({"op": "invert"}, lambda: IMAGE.max() - (IMAGE - LOW)),
    ({"op": "blur", "sigma": "1.3px"}, lambda: blur_with_scipy(1.3)),
    (
        {"op": "sharpen", "sigma": "1mm", "amount": 0.5},
        lambda: np.maximum(0, IMAGE + 0.5 * (IMAGE - blur_with_scipy(1))),
    ),
    (
        {"op": "low_resolution", "factor": 2},
        lambda: resize_with_scipy(resize_with_scipy(IMAGE, (12, 10, 9)), IMAGE.shape),
    ),
    ({"op": "gibbs", "keep": 0.5, "axes": "y"}, lambda: np.abs(filter_kspace(IMAGE, 1, lambda k: k <= 5))),
    (
        {"op": "ghosting", "ghosts": 3, "strength": 0.4, "axes": "x"},
        lambda: np.abs(filter_kspace(IMAGE, 0, lambda k: np.where((k % 3 == 0) & (k > 0), 0.6, 1))),
    ),
]


@pytest.mark.parametrize(("step", "formula"), FORMULAS, ids=[step["op"] for step, _ in FORMULAS])
def test_operation_matches_its_formula(apply_step, step, formula):
    np.testing.assert_allclose(apply_step(step)[0], formula(), atol=2e-3)


@pytest.mark.parametrize(
    ("shape", "coarse_shape"),
    [
        ((31, 47, 1), (12, 19, 1)),
        ((31, 1, 47), (12, 1, 19)),
        ((40, 33, 4), (16, 13, 4)),
        ((2, 2, 3), (1, 1, 1)),
    ],
)
def test_low_resolution_of_thin_and_tiny_volumes(apply_step, shape, coarse_shape):
    image = np.random.default_rng(2).uniform(1, 99, shape)
    actual, _ = apply_step({"op": "low_resolution", "factor": 2.5}, image)
    np.testing.assert_allclose(
        actual, resize_with_scipy(resize_with_scipy(image, coarse_shape), shape), atol=2e-3
    )


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_integers_round_and_saturate(apply_step, dtype):
    max_value = np.iinfo(dtype).max
    image = (IMAGE.astype(float) / 241 * min(max_value, 4000 if dtype == "int16" else max_value)).astype(
        dtype
    )
    actual, _ = apply_step({"op": "brightness", "factor": 9.3 if dtype == "int16" else 1.7}, image)
    expected = np.minimum(image * (9.3 if dtype == "int16" else 1.7), max_value)
    assert actual.dtype == dtype and actual.max() == max_value
    np.testing.assert_allclose(actual, expected, atol=0.51, rtol=0)


def test_curve_is_increasing_and_preserves_the_range(apply_step):
    actual, _ = apply_step({"op": "curve", "strength": 1})
    curve = actual.ravel()[np.argsort(IMAGE.ravel())]
    assert np.diff(curve).min() > -1e-3 and np.abs(actual - IMAGE).max() > 1
    np.testing.assert_allclose(curve[[0, -1]], [IMAGE.min(), IMAGE.max()], rtol=1e-5)


def test_noise_is_gaussian_and_independent_between_chunks(apply_step):
    image = make_random_case(0, (256, 256, 24))[0]
    noise = (apply_step({"op": "noise", "std": 0.2}, image)[0] - image) / (0.2 * image.std())
    assert stats.kstest(noise.ravel(), "norm").statistic < 0.01
    assert np.abs(np.corrcoef(noise.reshape(-1, 24).T) - np.eye(24)).max() < 0.05


def test_rician_noise_follows_the_rice_distribution(apply_step):
    sigma = 0.8 * IMAGE.std()
    actual, _ = apply_step({"op": "rician", "std": 0.8})
    assert (
        stats.kstest(stats.rice.cdf(actual, IMAGE / sigma, scale=sigma).ravel(), "uniform").statistic < 0.02
    )


def test_cutout_fills_only_its_boxes(apply_step):
    image = np.pad(make_random_case(0, (240, 240, 8))[0], 8, constant_values=-4)
    actual, sampled = apply_step({"op": "cutout", "count": 3, "size": "50%"}, image)
    for box in sampled["boxes"]:
        assert box["size"] == [128, 128, 12]
        image[
            tuple(slice(start, start + size) for start, size in zip(box["start"], box["size"], strict=True))
        ] = -4
    assert np.array_equal(actual, image)


def test_bias_field_is_the_exponential_of_a_polynomial(apply_step):
    image = make_random_case(0, (256, 256, 20))[0]
    actual, sampled = apply_step({"op": "bias_field", "order": 2}, image)
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in image.shape), indexing="ij")
    terms = [x, x * x, y, y * x, y * y, z, z * x, z * y, z * z]
    np.testing.assert_allclose(actual, image * np.exp(np.tensordot(sampled["weights"], terms, 1)), rtol=1e-4)


def test_spike_is_a_plane_wave(apply_step):
    actual, sampled = apply_step({"op": "spike", "strength": 0.3})
    wave = np.exp(
        2j * np.pi * (np.tensordot(sampled["frequency"], np.indices(IMAGE.shape), 1) + sampled["phase"])
    )
    np.testing.assert_allclose(actual, np.abs(IMAGE + 0.3 * IMAGE.mean() * wave), atol=2e-3)


def test_motion_takes_outer_kspace_lines_from_a_transformed_copy(apply_step):
    actual, sampled = apply_step({"op": "motion", "moves": 1, "axes": "y", "shift": "2px", "degrees": 8})
    [move], centre = sampled["moves"], (np.array(IMAGE.shape) - 1) / 2
    inverse_rotation = Rotation.from_euler("xyz", move["degrees"], degrees=True).inv().as_matrix()
    transformed = ndimage.affine_transform(
        IMAGE,
        inverse_rotation,
        centre - inverse_rotation @ (centre + move["voxels"]),
        order=1,
        mode="nearest",
    )
    last_static_line = int(move["at"] * 11)
    expected = filter_kspace(IMAGE, 1, lambda k: k <= last_static_line) + filter_kspace(
        transformed, 1, lambda k: k > last_static_line
    )
    np.testing.assert_allclose(actual, np.abs(expected), atol=0.01)


def test_hue_rotation_preserves_luma(apply_step):
    actual = apply_step({"op": "hue_saturation", "hue": 30, "saturation": 0.5}, RGB, ".png")[0].astype(float)
    np.testing.assert_allclose(actual @ (0.299, 0.587, 0.114), RGB @ (0.299, 0.587, 0.114), atol=0.6)
    hue_changes = [
        colorsys.rgb_to_hsv(*output_pixel)[0] - colorsys.rgb_to_hsv(*input_pixel)[0]
        for output_pixel, input_pixel in zip(actual[0], RGB[0] * 1.0, strict=True)
    ]
    assert np.median(np.array(hue_changes) % 1 * 360) == pytest.approx(30, abs=2)
    assert actual.std(axis=-1).mean() == pytest.approx(RGB.std(axis=-1).mean() / 2, rel=0.02)


def test_stain_scales_the_optical_density_of_each_stain(apply_step):
    stains = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
    concentrations = np.random.default_rng(0).uniform(0.1, 0.6, (20, 20, 3))
    actual, sampled = apply_step(
        {"op": "stain"}, np.rint(256 * np.exp(-concentrations @ stains) - 1).astype(np.uint8), ".png"
    )
    np.testing.assert_allclose(
        actual, 256 * np.exp(-(concentrations * sampled["factor"] + sampled["shift"]) @ stains) - 1, atol=1.2
    )


def test_pca_colour_shifts_along_the_principal_axis(apply_step):
    direction = np.array([2, 1, 2]) / 3
    projections = np.random.default_rng(0).uniform(-70, 70, (30, 30, 1))
    image = np.rint(128 + projections * direction).astype(np.uint8)
    actual, sampled = apply_step({"op": "pca_colour", "std": 9}, image, ".png")
    expected = sampled["weights"][2] * (projections / 255).var() * 255 * direction
    assert np.abs(expected).max() > 2
    np.testing.assert_allclose(actual, image + expected, atol=0.6)


def make_ct_image():
    rng = np.random.default_rng(0)
    image = rng.normal(-1000, 6, (40, 40, 30))
    image[5:-5, 5:-5] = -100
    image[8:-8, 8:-8] = rng.normal(46, 10, (24, 24, 30))
    image[18:22, 18:22] = 1500
    return np.rint(image).astype(np.int16)


def test_window_shift_changes_only_soft_tissue(apply_step):
    change = apply_step({"op": "window_shift", "hu": 12}, make_ct_image())[0] - make_ct_image()
    assert (change[np.abs(make_ct_image()) < 200] == 12).all() and not change[
        np.abs(make_ct_image()) > 900
    ].any()


def test_ct_change_is_limited_unless_the_channel_is_specified(apply_step):
    soft_tissue = np.abs(make_ct_image()) < 200
    assert (
        1
        <= np.abs(apply_step({"op": "gamma", "gamma": 0.7}, make_ct_image())[0] - make_ct_image())[
            soft_tissue
        ].max()
        <= 5
    )
    assert (
        np.abs(
            apply_step({"op": "gamma", "gamma": 0.7, "channels": 0}, make_ct_image())[0] - make_ct_image()
        )[soft_tissue].min()
        > 200
    )
    assert (
        np.abs(
            apply_step({"op": "gamma", "gamma": 0.7}, make_ct_image(), options=["--modality", "mri"])[0]
            - make_ct_image()
        )[soft_tissue].min()
        > 200
    )


def test_default_recipe_shifts_soft_tissue_at_most_20_hu_and_fills_with_air(run_cli):
    image = make_ct_image()
    image[8:-8, 8:-8] = np.where(image[8:-8, 8:-8] > 1000, 1500, 46)
    label = ndimage.binary_erosion(image == 46, iterations=2, border_value=1).astype(np.uint8)
    run_cli("expand", write_case_arrays(image, label), "out", "-n", 40)
    for _, new_image, liver in read_samples():
        assert np.abs(new_image[liver == 1] - 46).max() <= 20
        assert np.median(new_image[0, 0]) < -950


@pytest.mark.parametrize("modality_source", ["name", "dataset.json", "option"])
def test_quantitative_channels_keep_their_values(run_cli, modality_source):
    write_case_arrays(IMAGE, name="a_ADC" if modality_source == "name" else "a")
    write_text_file(
        "data/dataset.json", {"channel_names": {"0": "PET" if modality_source == "dataset.json" else "x"}}
    )
    steps = write_recipe({"op": "flip"}, {"op": "gamma"}, {"op": "bias_field"})
    options = ["--modality", "adc"] if modality_source == "option" else []
    run_cli("expand", "data", "out", "-n", 1, "-r", steps, *options)
    assert np.array_equal(read_samples()[0][1], IMAGE[::-1, ::-1, ::-1])


def test_channels_key_selects_the_changed_channels(run_cli):
    for index in range(3):
        save_array(f"data/images/a_000{index}.nii.gz", IMAGE)
    save_array("data/labels/a.nii.gz", np.zeros(IMAGE.shape, np.uint8))
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe({"op": "gamma", "channels": [0, 2]}))
    first, second, third = (load_array(f"out/images/a_aug001_000{index}.nii.gz") for index in range(3))
    assert np.array_equal(second, IMAGE) and not np.allclose(first, IMAGE) and not np.allclose(first, third)
    assert (
        "no channel 3"
        in run_cli("expand", "data", "o2", "-r", write_recipe({"op": "gamma", "channels": 3}), status=2).err
    )


def test_background_changes_only_without_keep_background(apply_step):
    image = np.pad(IMAGE, 3, constant_values=-2.5)
    assert (apply_step({"op": "noise"}, image)[0][0] == -2.5).all()
    assert apply_step({"op": "noise", "keep_background": False}, image)[0][0].std() > 0


def test_alpha_gets_spatial_steps_but_no_intensity_steps(run_cli):
    image = np.dstack([RGB, RGB[..., 0]])
    steps = write_recipe({"op": "flip"}, {"op": "gamma"}, {"op": "noise"}, {"op": "hue_saturation"})
    run_cli("expand", write_case_arrays(image, None, ".png"), "out", "-n", 1, "-r", steps)
    assert np.array_equal(read_samples()[0][1][..., 3], image[::-1, ::-1, 3])


def test_nan_outside_a_mask_is_background(run_cli):
    image = np.pad(IMAGE, 8, constant_values=np.nan)
    steps = write_recipe(*({"op": op} for op in ("rotate", "gamma", "contrast", "blur", "gibbs", "noise")))
    run_cli("expand", write_case_arrays(image, np.isfinite(image).astype(np.uint8)), "out", "-r", steps)
    for _, new_image, label in read_samples():
        assert np.array_equal(np.isfinite(new_image), label == 1) and 50 < np.nanmean(new_image) < 200


def test_one_of_applies_exactly_one_choice(run_cli):
    steps = write_recipe({"op": "one_of", "steps": [{"op": "gamma"}, {"op": "rotate"}, {"op": "noise"}]})
    run_cli("expand", write_case_arrays(IMAGE), "out", "-n", 30, "-r", steps)
    assert {tuple(step["op"] for step in record["steps"]) for record, *_ in read_samples()} == {
        ("gamma",),
        ("rotate",),
        ("noise",),
    }
