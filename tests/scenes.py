"""Textured images with a bright lesion of varying position, whose labels follow real edges."""

from pathlib import Path

import numpy as np
from helpers import save_array
from scipy import ndimage


def make_scene(seed, shape=(64, 64), contrast=80):
    """Return a uint8 image and its 0/1 label, which is an oblique ellipsoid away from every mirror plane."""
    rng = np.random.default_rng(seed)
    centre = 0.5 + rng.choice([-1, 1], len(shape)) * rng.uniform(0.08, 0.25, len(shape))
    offsets = np.moveaxis(np.indices(shape), 0, -1) / shape - centre
    axes = np.linalg.qr(rng.normal(size=(len(shape), len(shape))))[0] / rng.uniform(0.1, 0.25, len(shape))
    label = np.linalg.norm(offsets @ axes, axis=-1) < 1
    texture = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    image = 100 + 12 * texture / texture.std() + contrast * label
    return np.clip(image, 1, 255).astype(np.uint8), label.astype(np.uint8)


def write_scenes(case_count, templates=("images/c{:02}.png", "labels/c{:02}.png"), change=None, **keywords):
    """Write scenes to data/, and return their true labels.

    `change(index, labels)` returns the label that is stored for a case, or None for no file.
    """
    images, labels = zip(*(make_scene(index, **keywords) for index in range(case_count)), strict=True)
    for index, image in enumerate(images):
        save_array(Path("data", templates[0].format(index)), image)
        if (label := change(index, labels) if change else labels[index]) is not None:
            save_array(Path("data", templates[1].format(index)), np.ascontiguousarray(label))
    return labels
