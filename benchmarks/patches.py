"""Time patches of 128 voxels per axis from `samples` against MONAI and batchgeneratorsv2.

    python patches.py DATA

Each side has the cases in memory, and works on one thread. It crops at random, rotates, scales and applies
a gamma curve, with one resampling: linear for the image and nearest for the label.
"""

import os
import sys
import time

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"

import tempfile
from pathlib import Path

import numpy as np
import torch
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from monai import transforms as mt

import augctl

PATCH_SIDE = 128
COPIES = 10
MAX_ROTATION_RADIANS = 0.26
STEPS = f'{{op="rotate"}}, {{op="scale"}}, {{op="crop", size={PATCH_SIDE}}}, {{op="gamma"}}'


def measure_milliseconds(generate_patch, patch_count):
    """Return the mean time per patch in the second of two passes, when caches are warm."""
    for _ in range(2):
        start = time.perf_counter()
        for index in range(patch_count):
            generate_patch(index)
    return 1000 * (time.perf_counter() - start) / patch_count


def build_monai_generator(cases):
    max_translation = np.subtract(cases[0][1].shape[1:], PATCH_SIDE) / 2
    keys = ("image", "label")
    spatial = mt.RandAffined(
        keys,
        [PATCH_SIDE] * 3,
        1,
        [MAX_ROTATION_RADIANS] * 3,
        None,
        max_translation.tolist(),
        [0.1] * 3,
        ("bilinear", "nearest"),
        "zeros",
        True,
    )
    transform = mt.Compose([spatial, mt.RandAdjustContrastd("image", 1, (0.7, 1.5))])
    return lambda index: transform(dict(zip(keys, cases[index // COPIES], strict=True)))


def build_batchgenerators_generator(cases):
    spatial = SpatialTransform(
        [PATCH_SIDE] * 3,
        [PATCH_SIDE // 2] * 3,
        True,
        p_rotation=1,
        rotation=(-MAX_ROTATION_RADIANS, MAX_ROTATION_RADIANS),
        p_scaling=1,
        scaling=(0.9, 1.1),
        mode_seg="nearest",
    )
    gamma = GammaTransform((0.7, 1.5), 0, False, 1, 0)

    def generate_patch(index):
        image, label = cases[index // COPIES]
        return gamma(**spatial(image=image, segmentation=label))

    return generate_patch


PEERS = {"monai": build_monai_generator, "batchgenerators": build_batchgenerators_generator}

if __name__ == "__main__":
    torch.set_num_threads(1)
    dataset = augctl.open(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "recipe.toml").write_text(f"steps = [{STEPS}]")
        samples = dataset.samples(recipe=Path(scratch, "recipe.toml"), copies=COPIES)
    augctl_ms = measure_milliseconds(samples.__getitem__, len(samples))
    print(f"augctl {augctl_ms:.0f} ms")
    cases = [(torch.from_numpy(case.image), torch.from_numpy(case.label).float()) for case in dataset.cases]
    for name, build_generator in PEERS.items():
        peer_ms = measure_milliseconds(build_generator(cases), len(samples))
        print(f"{name} {peer_ms:.0f} ms, {peer_ms / augctl_ms:.1f}x")
