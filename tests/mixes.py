"""Write the cases of a mixing test, and read its samples beside their hosts."""

from pathlib import Path

import numpy as np
from helpers import load_array, read_samples, save_array
from scipy import ndimage


def load_mixes(data="data", path_template="{}/{}.nii.gz"):
    """Return for each mix: record, image, label, host image, host label, and the pasted lesion's mask."""
    mixes = []
    for record, image, label in read_samples():
        host_image, host_label = (
            load_array(Path(data, path_template.format(directory, record["sources"][0])))
            for directory in ("images", "labels")
        )
        mixes.append((record, image, label, host_image, host_label, label != host_label))
    assert mixes
    return mixes


def save_noisy_case(name, image, label, noise=2, spacing=(1, 1, 1), dtype=np.float32):
    noisy = image + np.random.default_rng(sum(name.encode())).normal(0, noise, image.shape) * (image != 0)
    save_array(f"data/images/{name}.nii.gz", noisy.astype(dtype), spacing)
    save_array(f"data/labels/{name}.nii.gz", label.astype(np.uint8), spacing)


def make_perilesional_mask(mask, label, min_distance=1, max_distance=4):
    distance = ndimage.distance_transform_edt(~mask)
    return (distance > min_distance) & (distance <= max_distance) & (label == 0)


def count_components(mask):
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[1]
