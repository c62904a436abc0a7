"""A filled border has a real colour of its source's border, and is never labelled as tissue."""

from pathlib import Path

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
from phantoms import make_relative_ball_mask
from PIL import Image

SHAPE = (48, 48)
SKIN = (200, 150, 130)
SHIFT = {"op": "shift", "max": "9px", "keep_labels": False}


def make_noise(shape, std=2):
    return np.random.default_rng(0).normal(0, std, shape)


def make_dermoscopy_case():
    """Return skin with a red lesion and a blue marker. Per band, the extremes of its border are turquoise."""
    label = make_relative_ball_mask(SHAPE, (0.5, 0.5), 18).astype(np.uint8)
    image = np.where(label[..., None], (250, 60, 50), SKIN) + make_noise((*SHAPE, 3))
    image[:8, :8] = (40, 120, 220)
    return np.clip(image, 0, 255).astype(np.uint8), label


def list_filled_values(run_cli, *steps, **settings):
    """Shift data/, and return the distinct values beyond the source: one per band and then the class."""
    run_cli("expand", "data", "out", "-n", 4, "-r", write_recipe(SHIFT, *steps, **settings))
    values = set()
    for record in (record for record in read_manifest()[1] if record["steps"]):
        arrays = [load_array(Path("out", file["path"])) for file in (*record["images"], record["label"])]
        shape, (x, y, z) = arrays[-1].shape, record["steps"][0]["voxels"]
        offsets = (y, x) if len(shape) == 2 else (x, y, z)
        indices = np.moveaxis(np.indices(shape), 0, -1) - offsets
        is_outside = ((indices < 0) | (indices >= shape)).any(axis=-1)
        values |= set(map(tuple, np.column_stack([array[is_outside] for array in arrays]).tolist()))
    return sorted(values)


@pytest.mark.parametrize("storage", ["rgb", "rgba", "palette", "separate files"])
def test_colour_fill_is_a_typical_colour_of_the_border(run_cli, storage):
    image, label = make_dermoscopy_case()
    if storage == "rgba":
        image = np.dstack([image, np.full(SHAPE, 255, np.uint8)])
    if storage == "separate files":
        for band in range(3):
            save_array(f"data/images/a_000{band}.png", image[..., band])
        save_array("data/labels/a.png", label)
    else:
        write_case_arrays(image, label, ".png")
    if storage == "palette":
        quantized = Image.fromarray(image).quantize(64)
        quantized.save("data/images/a.png")
        image, palette = np.asarray(quantized.convert("RGB")), np.reshape(quantized.getpalette(), (-1, 3))
    [(*colour, class_id)] = list_filled_values(run_cli, border="background")
    colour = palette[colour[0]].tolist() if storage == "palette" else colour
    assert colour in np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]).tolist()
    assert np.abs(np.subtract(colour[:3], SKIN)).max() < 8 and class_id == 0
    run_cli("replay", "out", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")


def test_intensity_steps_keep_the_hue_of_a_vignette_with_one_constant_band(run_cli):
    image, label = make_dermoscopy_case()
    is_vignette = ~make_relative_ball_mask(SHAPE, (0.5, 0.5), 22)
    image[is_vignette] = np.clip(make_noise((is_vignette.sum(), 3)) + np.array([6, 6, -50]), 0, None)
    write_case_arrays(image, label, ".png")
    [(*colour, _)] = list_filled_values(run_cli, {"op": "invert"})
    assert np.ptp(colour) < 10


def make_padded_scan(padding, air=-1000):
    """Return a body in noisy air, with `padding` outside the circle of reconstruction."""
    image = np.where(make_relative_ball_mask(SHAPE, (0.5, 0.5), 14), 1040, 0) + air + make_noise(SHAPE, 5)
    return np.where(make_relative_ball_mask(SHAPE, (0.5, 0.5), 24), image, padding)


def make_tissue(index, value):
    """Return tissue of about 1000, with more contrast in its centre, and with `value` at `index`."""
    image = 1000 + make_noise(SHAPE, 10) * np.where(make_relative_ball_mask(SHAPE, (0.5, 0.5), 12), 10, 1)
    image[index] = value
    return image


# By name: the image, and the limits of the expected fill.
GREY_IMAGES = {
    "CT padded with -3024": (make_padded_scan(-3024), -1024, -980),
    "MRI padded with -32768": (make_padded_scan(-32768, air=20), 0, 40),
    "a row of zeros": (make_tissue(0, 0), 950, 1050),
    "a saturated row": (make_tissue(0, 32767), 950, 1050),
    "a dead voxel": (make_tissue((9, 9), -500), 950, 1050),
    "a masked image": (make_tissue(~make_relative_ball_mask(SHAPE, (0.5, 0.5), 18), 0), 0, 0),
}


@pytest.mark.parametrize("name", GREY_IMAGES)
def test_fill_lies_within_the_range_of_the_image(run_cli, name):
    image, low, high = GREY_IMAGES[name]
    label = make_relative_ball_mask(SHAPE, (0.5, 0.5), 4).astype(np.uint8)
    write_case_arrays(
        *(np.dstack([array] * 3) for array in (image.astype(np.int16), label)), spacing=(1, 1, 9)
    )
    [(fill, class_id)] = list_filled_values(run_cli, border="background")
    assert low <= fill <= high and class_id == 0


def test_fill_differs_from_a_structure_that_has_the_median_of_the_border(run_cli):
    label = make_relative_ball_mask(SHAPE, (0.5, 0.5), 18).astype(np.uint8)
    image = np.where(label, 120 + make_noise(SHAPE, 10), np.linspace(40, 200, SHAPE[1]))
    image[20:28, 20:28] = np.repeat([0, 255], 4)
    write_case_arrays(image.astype(np.uint8), label, ".png")
    [(fill, _)] = list_filled_values(run_cli, border="background")
    assert abs(fill - 120) > 40


def test_numeric_border_overrides_the_selected_fill(run_cli):
    write_case_arrays(*make_dermoscopy_case(), ".png")
    assert list_filled_values(run_cli, border=7) == [(7, 7, 7, 0)]


def make_cell_label():
    """Return two cells, with a membrane of class 0 between them."""
    label = np.ones(SHAPE, np.uint8)
    label[:, 20:23] = 0
    return label


@pytest.mark.parametrize("label", [make_cell_label(), np.ones(SHAPE, np.uint8)], ids=["cells", "one class"])
def test_border_that_is_mostly_labelled_is_mirrored(run_cli, label):
    image = (40 + 150 * label + make_noise(SHAPE)).astype(np.uint8)
    write_case_arrays(image, label, ".png")
    # Another case shows that 0 is the background, and that class 1 is not.
    write_case_arrays(image.T // 2, make_dermoscopy_case()[1], ".png", "b")
    write_text_file("data/augctl.toml", "check_alignment = false")  # Beside it, the first seems inverted.
    run_cli("expand", "data", "out", "-n", 4, "-r", write_recipe(SHIFT))
    for record, new_image, new_label in read_samples()[:4]:
        x, y, _ = record["steps"][0]["voxels"]
        for source, sample in ((image, new_image), (label, new_label)):
            assert np.array_equal(sample, np.pad(source, 9, "reflect")[9 - y : 57 - y, 9 - x : 57 - x])


def test_fill_is_ignored_if_the_ignore_class_covers_the_border(run_cli):
    in_view, lesion = (make_relative_ball_mask(SHAPE, (0.5, 0.5), radius) for radius in (20, 5))
    label = np.where(in_view, lesion, 9).astype(np.uint8)
    write_case_arrays((in_view * (100 + 50 * lesion + make_noise(SHAPE))).astype(np.uint8), label, ".png")
    write_text_file("data/augctl.toml", "ignore = 9")
    assert list_filled_values(run_cli) == [(0, 9)]
