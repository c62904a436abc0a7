"""Rebuild the synthetic sample data: python sample_data/make.py [DIRECTORY]

Every voxel comes from the seeded generator below. No person was scanned.
"""

import json
import sys
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage

SHAPE, SPACING = (64, 76, 56), 2.5
# CSF, grey matter, white matter, oedema, tumour core
TONES = {"FLAIR": (25, 120, 95, 190, 150), "T1c": (30, 85, 125, 95, 215)}


def smooth_noise(rng, shape, sigma):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), sigma, mode="wrap")
    return noise / noise.std()


def make_brain(rng):
    """A map of tissues, with -1 outside the brain, and the label."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in SHAPE), indexing="ij")
    width, length, height = np.array([0.78, 0.84, 0.76]) * rng.uniform(0.94, 1.04, 3)
    radius = np.sqrt((x / (width - 0.06 * y)) ** 2 + (y / length) ** 2 + (z / height) ** 2)
    folds = np.abs(smooth_noise(rng, SHAPE, 2.2))
    tissue = np.where((radius > 0.9) | ((radius > 0.62) & (folds < 0.6)) | (np.abs(x) < 0.06), 1, 2)
    tissue[((radius > 0.74) & (folds < 0.14)) | ((np.abs(x) < 0.025) & (radius > 0.4))] = 0
    horns = ((np.abs(x) - 0.1 - 0.7 * y**2) / 0.07) ** 2 + (y / 0.4) ** 2 + ((z - 0.1 + y**2) / 0.13) ** 2
    tissue[horns < 1] = 0
    centre = rng.choice([-1, 1]) * rng.uniform(0.3, 0.42), rng.uniform(-0.42, 0.42), rng.uniform(-0.2, 0.25)
    away = np.sqrt((x - centre[0]) ** 2 + (y - centre[1]) ** 2 + (z - centre[2]) ** 2) / rng.uniform(0.2, 0.3)
    label = (away + 0.16 * smooth_noise(rng, SHAPE, 3) < 1).astype(np.uint8)
    label[(away + 0.08 * smooth_noise(rng, SHAPE, 2) < 0.5) & (label > 0)] = 2
    label[radius > 0.97] = 0
    return np.where(radius > 1, -1, np.where(label > 0, label + 2, tissue)), label


def write_brains(directory, rng, count=6):
    affine = np.diag([SPACING, SPACING, SPACING, 1])
    affine[:3, 3] = -SPACING * (np.array(SHAPE) - 1) / 2

    def save_volume(array, path):
        image = nibabel.Nifti1Image(array, affine)
        image.header["descrip"] = b"synthetic"
        image.header.set_xyzt_units("mm")
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        image.to_filename(directory / path)

    for number in range(1, count + 1):
        tissue, label = make_brain(rng)
        save_volume(label, f"labelsTr/synth{number:02}.nii.gz")
        for channel, tones in enumerate(TONES.values()):
            clean = ndimage.gaussian_filter(np.take(tones, np.maximum(tissue, 0)).astype(float), 0.6)
            scan = (
                clean * (1 + 0.04 * smooth_noise(rng, SHAPE, 12)) + rng.normal(0, 3, SHAPE)
            ) * rng.uniform(0.7, 1.5)
            voxels = np.where(tissue < 0, 0, np.maximum(np.rint(scan), 1)).astype(np.int16)
            save_volume(voxels, f"imagesTr/synth{number:02}_{channel:04}.nii.gz")
    metadata = {
        "name": "SyntheticBrains",
        "description": "Synthetic brains with lesions, drawn by a program. Not patient data.",
        "channel_names": {str(number): name for number, name in enumerate(TONES)},
        "labels": {"background": 0, "oedema": 1, "tumour core": 2},
        "numTraining": count,
        "file_ending": ".nii.gz",
    }
    (directory / "dataset.json").write_text(json.dumps(metadata, indent=2) + "\n")


def write_cells(directory, rng, count=6, side=192):
    rows, columns = np.indices((side, side))
    for number in range(1, count + 1):
        label, glow = np.zeros((side, side), np.uint16), np.zeros((side, side))
        for _ in range(rng.integers(18, 34)):
            row, column, turn = *rng.uniform(0, side, 2), rng.uniform(0, np.pi)
            along = (rows - row) * np.cos(turn) + (columns - column) * np.sin(turn)
            across = (columns - column) * np.cos(turn) - (rows - row) * np.sin(turn)
            radius = np.hypot(along / rng.uniform(9, 15), across / rng.uniform(7, 10))
            cell = radius + 0.05 * smooth_noise(rng, label.shape, 4) < 1
            if cell.sum() > 60 and not label[cell].any():
                label[cell] = label.max() + 1
                glow[cell] = rng.uniform(100, 190) * (1 - 0.25 * radius[cell] ** 2)
        glow = ndimage.gaussian_filter(glow * (1 + 0.13 * smooth_noise(rng, label.shape, 1.3)), 0.9)
        image = 18 + 3 * smooth_noise(rng, label.shape, 25) + glow + rng.normal(0, 2.5, label.shape)
        for name, array in (("images", np.rint(image).clip(0, 255).astype(np.uint8)), ("masks", label)):
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(directory / name / f"synth{number:02}.png")


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    write_brains(root / "brains", np.random.default_rng(1))
    write_cells(root / "cells", np.random.default_rng(2))
