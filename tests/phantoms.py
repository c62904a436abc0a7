"""Small synthetic cases with several structures, and datasets of them in any layout."""

import re
import shlex
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from helpers import load_array, save_array
from scipy import interpolate, ndimage

VOLUME_EXTENSIONS = (".nii", ".nii.gz", ".nrrd", ".mha")
ITK_EXTENSIONS = (".nrrd", ".mha")


def make_relative_ball_mask(shape, centre, radius):
    """Return the mask of a ball. `centre` is a fraction of each axis, and `radius` is in voxels."""
    offsets = np.indices(shape).T - np.multiply(shape, centre[: len(shape)])
    return (np.linalg.norm(offsets, axis=-1) <= radius).T


def make_phantom_arrays(case_id, is_volume=False):
    """Return the images and the masks of one case by name, seeded by `case_id`."""
    rng = np.random.default_rng(zlib.crc32(str(case_id).encode()))
    shape = (32, 30, 24) if is_volume else (64, 72)
    scale = shape[0] / 32
    centre = np.array([0.38, 0.5, 0.5]) + rng.uniform(-0.04, 0.04, 3)
    arrays = {
        "body": make_relative_ball_mask(shape, (0.5, 0.5, 0.5), 14 * scale),
        "organ": make_relative_ball_mask(shape, centre, 6 * scale),
        "rater": make_relative_ball_mask(shape, centre + 0.02, 6 * scale),
        "lesion": make_relative_ball_mask(shape, centre, rng.uniform(2.1, 3) * scale),
        "other": make_relative_ball_mask(shape, (0.75, 0.5, 0.5), 3 * scale),
        "empty": np.zeros(shape, bool),
    }
    arrays["rim"] = ndimage.binary_dilation(arrays["organ"]) & ~arrays["organ"]
    arrays = {name: mask.astype(np.uint8) * (1 if is_volume else 255) for name, mask in arrays.items()}
    organ, lesion, other = (arrays[name] > 0 for name in ("organ", "lesion", "other"))
    arrays["classes"] = (organ.astype(np.uint8) + lesion + 3 * other).astype(np.uint8)
    texture = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    for name, contrast in (("image", 1), ("second", -0.6)):
        values = 110 + contrast * (25 * texture / texture.std() + 40 * organ + 30 * lesion)
        values = np.clip(values + rng.normal(0, 6, shape), 10, 255) * (arrays["body"] > 0)
        arrays[name] = values.astype(np.int16 if is_volume else np.uint8)
    arrays["colour"] = (arrays["image"][..., None] * (1, 0.7, 0.5)).astype(np.uint8)
    for name, mask, opacity in (("painted", organ, 0.5), ("outlined", arrays["rim"] > 0, 1)):
        tinted = (1 - opacity) * arrays["colour"] + opacity * np.array([0, 255, 0])
        arrays[name] = np.where(mask[..., None], tinted, arrays["colour"]).astype(np.uint8)
    arrays["thumbnail"] = arrays["image"][::2, ::2]
    return arrays


def save_voxels(path, array):
    """Save `array` as NRRD or MetaImage, with axes (x, y, z), or in any format of `save_array`."""
    if str(path).endswith(ITK_EXTENSIONS):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(sitk.GetImageFromArray(array.T), str(path), True)
    else:
        save_array(path, array)


def load_voxels(path):
    """Load a file in any format that `save_voxels` writes."""
    if str(path).endswith(ITK_EXTENSIONS):
        return sitk.GetArrayFromImage(sitk.ReadImage(str(path))).T
    return load_array(path)


def write_phantom_dataset(templates, cases, root="data"):
    """Write a phantom for each of `cases`, and return `root`.

    `templates` maps each path template to a key of `make_phantom_arrays`. `{0}`, `{1}`, ... in a template are
    the parts of a case id, which are separated by `|`.
    """
    for case_id in cases:
        parts = case_id.split("|")
        arrays = make_phantom_arrays(case_id, next(iter(templates)).endswith(VOLUME_EXTENSIONS))
        for template, array_name in templates.items():
            save_voxels(Path(root, template.format(*parts)), arrays[array_name])
    return root


def parse_suggested_options(text):
    """Return the arguments that each line of the error message `text` suggests."""
    option_lines = re.findall(r"^error: (?:to train on|.* as input)[^\n]*?, pass (--.*)$", text, re.MULTILINE)
    return list(map(shlex.split, option_lines))


def make_ball_mask(shape, centre, radius, spacing=(1, 1, 1)):
    """Return the mask of a ball. `centre` is a voxel index, and `radius` is in the unit of `spacing`."""
    offsets = (np.moveaxis(np.indices(shape), 0, -1) - centre) * spacing[: len(shape)]
    return np.linalg.norm(offsets, axis=-1) <= radius


def write_head_phantom(
    name, shape=(40, 40, 40), spacing=(1, 1, 1), centre=None, offset=(6, 0, 0), gain=1, radius=5
):
    """Write a ball of intensity 100 with a lesion of 200 at `offset` mm, and return the image and mask."""
    centre = np.array(centre or (np.array(shape) - 1) / 2)
    lesion = make_ball_mask(shape, centre + np.divide(offset, spacing), radius, spacing) & (radius > 0)
    noise = np.random.default_rng(sum(name.encode())).normal(1, 0.02, shape)
    body = make_ball_mask(shape, centre, 16, spacing)
    image = (body * (100 + 100 * lesion) * noise * gain).astype(np.float32)
    save_array(f"data/images/{name}.nii.gz", image, spacing)
    save_array(f"data/labels/{name}.nii.gz", lesion.astype(np.uint8), spacing)
    return image, lesion


def evaluate_spline_field(nodes, shape, points):
    """Evaluate natural cubic splines through `nodes`, shaped (3, z, y, x), at `points`, shaped (3, n)."""
    weights = []
    for node_count, length, coordinates in zip(nodes.shape[1:], shape, points, strict=True):
        if node_count == 1:
            weights.append(np.ones((len(coordinates), 1)))
        else:
            spline = interpolate.CubicSpline(
                np.linspace(0, length - 1, node_count), np.eye(node_count), bc_type="natural"
            )
            weights.append(spline(np.clip(coordinates, 0, length - 1)))
    return np.einsum("cijk,ni,nj,nk->cn", nodes, *weights)
