"""Synthetic datasets of any size and format, with a texture that compresses like a real scan."""

import os
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
import tifffile
from PIL import Image
from scipy import ndimage

CLASS_COUNT = 117
BALL_COUNTS = {"classes": CLASS_COUNT, "files": CLASS_COUNT, "lines": 0, "lesions": 20}


def generate_case(shape, seed, dtype, is_colour=False, is_ct=False, class_count=1):
    """Return an image and its label. Tissue fills the field of view, or with `is_ct` is a body in air.

    The label is a ball. With a `class_count` above 1, ever fewer cases have each further class within it.
    """
    rng = np.random.default_rng(seed)
    coarse_shape = [max(2, length // 12) for length in shape]
    image = ndimage.zoom(rng.uniform(60, 180, coarse_shape).astype(np.float32), 12, order=1)
    padding = [(0, max(0, target - actual)) for target, actual in zip(shape, image.shape, strict=True)]
    image = np.pad(image, padding, "reflect")
    image = image[tuple(map(slice, shape))] + 4 * rng.standard_normal(shape, np.float32)
    axes = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in shape)]
    label = (sum((axis - rng.uniform(-0.2, 0.2)) ** 2 for axis in axes) < 0.09).astype(np.uint8)
    for class_id in range(2, class_count + 1):
        if seed % class_id**2 == 0:
            label[(label == class_id - 1) & (axes[class_id % len(axes)] > 0)] = class_id
    image += 50 // class_count * label
    if is_ct:
        image += np.where(axes[0] ** 2 + axes[1] ** 2 < 0.7, -100, -1120).astype(np.float32)
    if is_colour:
        image = np.stack([image, 0.6 * image, 0.8 * image[::-1]], axis=-1)
    return image.astype(dtype), label


def save_array(path, array):
    if ".nii" in path.name:
        nibabel.Nifti1Image(array, np.eye(4)).to_filename(path)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, array)
    elif path.suffix in (".nrrd", ".mha"):
        sitk.WriteImage(sitk.GetImageFromArray(array.T), path, True, 1)
    else:
        Image.fromarray(array).save(path)


def write_dataset(
    directory, case_count, shape, extension, dtype, distinct_count=8, z_repeats=1, **case_options
):
    """Write images/ and labels/ in `directory`, and return its path.

    The cases after the first `distinct_count` are hard links to those. `z_repeats` tiles a volume along z.
    """
    directory = Path(directory)
    extensions = {"images": extension, "labels": ".png" if extension == ".jpg" else extension}
    for subdirectory in extensions:
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for index in range(case_count):
        paths = [
            directory / subdirectory / f"case{index}{suffix}" for subdirectory, suffix in extensions.items()
        ]
        if index < distinct_count:
            for path, array in zip(paths, generate_case(shape, index, dtype, **case_options), strict=True):
                save_array(path, np.tile(array, z_repeats))
        else:
            for path, suffix in zip(paths, extensions.values(), strict=True):
                os.link(path.with_name(f"case{index % distinct_count}{suffix}"), path)
    return directory


def generate_label(shape, seed, label_type):
    """Return a label of random lines or balls. `label_type` is a key of `BALL_COUNTS`."""
    rng, coordinates = np.random.default_rng(seed), np.indices(shape, sparse=True)
    label = np.zeros(shape, np.uint8)
    if label_type == "lines":
        for _ in range(20):
            endpoints = rng.uniform(0, np.subtract(shape, 1), (2, len(shape)))
            label[tuple(np.linspace(*endpoints, 2 * max(shape)).round().astype(int).T)] = 1
    for class_id in range(1, BALL_COUNTS[label_type] + 1):
        centre, radius = rng.uniform(0.15, 0.85, len(shape)) * shape, rng.uniform(0.02, 0.06) * min(shape)
        squared_distance = sum((axis - offset) ** 2 for axis, offset in zip(coordinates, centre, strict=True))
        label[squared_distance <= radius**2 + 1] = 1 if label_type == "lesions" else class_id
    return label


def write_relabelled_dataset(directory, source_directory, shape, label_type):
    """Link the images of `source_directory` into `directory`, and write labels of `label_type` for them."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    # The labels are unrelated to the images, and their values are classes.
    (directory / "augctl.toml").write_text("check_alignment = false\ninstances = false\n")
    for seed, image_path in enumerate(sorted(Path(source_directory, "images").iterdir())):
        os.link(image_path, directory / "images" / image_path.name)
        case_id, _, extension = image_path.name.partition(".")
        label = generate_label(shape, seed, label_type)
        arrays_by_path = {image_path.name: label}
        if label_type == "files":
            arrays_by_path = {
                f"{case_id}/part{chr(97 + index // 26)}{chr(97 + index % 26)}.{extension}": label == index + 1
                for index in range(CLASS_COUNT)
            }
        for relative_path, array in arrays_by_path.items():
            path = directory / "labels" / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            save_array(path, array.view(np.uint8))
    return directory
