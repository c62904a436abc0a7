"""Time each operation against its counterparts in TorchIO, MONAI and Albumentations.

    python operations.py [OPERATION ...]

Both sides get a decoded image and label and return transformed ones, on one thread, with no file I/O.
augctl's time includes sampling the step's parameters.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"):
    os.environ[variable] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
warnings.simplefilter("ignore")

import albumentations as alb
import cv2
import numpy as np
import synthetic
import torch
import torchio as tio
from monai import transforms as mt

from augctl.core.cache import Caches
from augctl.core.options import RunOptions
from augctl.dataset.inventory import Provenance, Selection, scan_dataset
from augctl.dataset.load import load_dataset
from augctl.discovery.description import Description
from augctl.parallel.pool import Pool
from augctl.pipeline import recipes
from augctl.pipeline.render import render_sample
from augctl.pipeline.sampling import sample_steps
from augctl.workflows.decisions import make_decisions
from augctl.workflows.request import Request

VOLUME_SHAPE, IMAGE_2D_SHAPE = (144, 144, 96), (900, 900)
BOTH_KEYS, IMAGE_KEY = ("image", "label"), "image"
MONAI_SPATIAL = {"mode": ("bilinear", "nearest"), "padding_mode": "reflection", "prob": 1}
ALB_SPATIAL = {"border_mode": cv2.BORDER_REFLECT_101, "p": 1}
PEER_TRANSFORMS = {
    "flip": [
        tio.Flip((0, 1, 2)),
        mt.Flipd(BOTH_KEYS),
        alb.Compose([alb.HorizontalFlip(p=1), alb.VerticalFlip(p=1)]),
    ],
    "transpose": [mt.Transposed(BOTH_KEYS, (0, 1, 3, 2)), alb.Transpose(p=1)],
    "rot90": [mt.Rotate90d(BOTH_KEYS, spatial_axes=(1, 2)), alb.RandomRotate90(p=1)],
    "shift": [
        mt.RandAffined(BOTH_KEYS, translate_range=[9] * 3, **MONAI_SPATIAL),
        alb.Affine(translate_px=(-90, 90), interpolation=0, **ALB_SPATIAL),
    ],
    "rotate": [
        tio.RandomAffine(0, 15),
        mt.RandRotated(BOTH_KEYS, 0.26, 0.26, 0.26, dtype=torch.float32, **MONAI_SPATIAL),
        alb.Rotate(15, **ALB_SPATIAL),
    ],
    "scale": [
        tio.RandomAffine(0.1, 0),
        mt.RandZoomd(BOTH_KEYS, 1, mode=("trilinear", "nearest")),
        alb.Affine(scale=(0.9, 1.1), **ALB_SPATIAL),
    ],
    "shear": [
        mt.RandAffined(BOTH_KEYS, shear_range=[0.1] * 3, **MONAI_SPATIAL),
        alb.Affine(shear=(-8, 8), **ALB_SPATIAL),
    ],
    "elastic": [
        tio.RandomElasticDeformation(5),
        mt.RandGridDistortiond(BOTH_KEYS, 3, **MONAI_SPATIAL),
        alb.GridDistortion(3, 0.1, **ALB_SPATIAL),
    ],
    "simard": [
        mt.Rand3DElasticd(BOTH_KEYS, (8, 8), (99, 99), **MONAI_SPATIAL),
        alb.ElasticTransform(99, 50, approximate=True, **ALB_SPATIAL),
    ],
    "crop": [
        tio.CropOrPad((77, 115, 115)),
        mt.RandSpatialCropd(BOTH_KEYS, (77, 115, 115)),
        alb.RandomCrop(720, 720),
    ],
    "resample": [
        tio.Resample(1.5),
        mt.Resized(BOTH_KEYS, (64, 96, 96), mode=("trilinear", "nearest")),
        alb.Resize(600, 600),
    ],
    "gamma": [tio.RandomGamma(), mt.RandAdjustContrastd(IMAGE_KEY, 1, (0.7, 1.5)), alb.RandomGamma(p=1)],
    "curve": [mt.RandHistogramShiftd(IMAGE_KEY, prob=1), alb.RandomToneCurve(p=1)],
    "brightness": [mt.RandScaleIntensityd(IMAGE_KEY, 0.15, 1), alb.RandomBrightnessContrast(0.15, 0, p=1)],
    "contrast": [
        mt.RandScaleIntensityFixedMeand(IMAGE_KEY, 0.2, prob=1),
        alb.RandomBrightnessContrast(0, 0.2, p=1),
    ],
    "invert": [alb.InvertImg(p=1)],
    "noise": [tio.RandomNoise(), mt.RandGaussianNoised(IMAGE_KEY, 1), alb.GaussNoise(p=1)],
    "rician": [mt.RandRicianNoised(IMAGE_KEY, 1)],
    "cutout": [mt.RandCoarseDropoutd(IMAGE_KEY, 2, 20, fill_value=0, prob=1), alb.CoarseDropout(p=1)],
    "blur": [
        tio.RandomBlur((0.4, 1)),
        mt.GaussianSmoothd(IMAGE_KEY, 0.7),
        alb.GaussianBlur(sigma_limit=(0.4, 1), p=1),
    ],
    "sharpen": [
        mt.GaussianSharpend(IMAGE_KEY, 0.7, 0.7),
        alb.Sharpen(method="gaussian", p=1),
        alb.UnsharpMask(p=1),
    ],
    "low_resolution": [
        mt.RandSimulateLowResolutiond(IMAGE_KEY, 1),
        alb.Downscale((0.5, 0.8), {"upscale": 1, "downscale": 1}, p=1),
    ],
    "bias_field": [
        tio.RandomBiasField(),
        mt.RandBiasFieldd(IMAGE_KEY, prob=1),
        alb.Illumination("gaussian", p=1),
    ],
    "motion": [tio.RandomMotion(num_transforms=1)],
    "ghosting": [tio.RandomGhosting()],
    "spike": [tio.RandomSpike(), mt.RandKSpaceSpikeNoised(IMAGE_KEY, 1)],
    "gibbs": [mt.RandGibbsNoised(IMAGE_KEY, 1)],
    "hue_saturation": [alb.HueSaturationValue(val_shift_limit=0, p=1)],
    "stain": [alb.HEStain("preset", p=1)],
    "pca_colour": [alb.FancyPCA(p=1)],
}


def measure_milliseconds(function, round_count=9):
    """Return the median time of `function(round_index)`, as the cost depends on the sampled parameters."""
    durations = []
    for round_index in range(round_count):
        start = time.perf_counter()
        function(round_index)
        durations.append(time.perf_counter() - start)
        if sum(durations) > 3 and round_index > 1:
            break
    return 1000 * sorted(durations)[len(durations) // 2]


def time_augctl(operation_name, directory):
    """Return the milliseconds per sample of the only case in `directory`, and its image and label arrays."""
    recipe, caches = recipes.parse_recipe(f'steps = [{{op = "{operation_name}"}}]'), Caches()
    with Pool(1) as pool:
        inventory = scan_dataset(directory, Selection(Description()), Provenance(), pool)
        decisions = make_decisions(load_dataset(inventory, pool), Request(0, RunOptions(), recipe), pool, {})
    [stats] = decisions.dataset.stats.values()
    source = decisions.dataset.get_source(stats.id).to_source(caches)
    case = source.load_case()

    def generate_sample(index):
        sampled = sample_steps(stats, recipe, 0, index)
        rendering = render_sample(
            stats.id, sampled.steps if sampled else [], lambda _: source, decisions.render_options
        )
        for chunk in rendering.chunks:
            list(map(np.ascontiguousarray, chunk.list_arrays()))

    return measure_milliseconds(generate_sample), case.images[0].voxels, case.label


def get_library_name(transform):
    return type(transform).__module__.partition(".")[0]


def time_peer(transform, image, label):
    """Return the milliseconds per sample. They include copying a result that is a view, as a writer would."""
    composed = alb.Compose([transform]) if get_library_name(transform) == "albumentations" else None

    def generate_sample(_):
        if composed:
            return [np.ascontiguousarray(array) for array in composed(image=image[0], mask=label[0]).values()]
        tensors = torch.from_numpy(image[None, ..., 0]), torch.from_numpy(label[None])
        if isinstance(transform, tio.Transform):
            subject = transform(
                tio.Subject(image=tio.ScalarImage(tensor=tensors[0]), label=tio.LabelMap(tensor=tensors[1]))
            )
            return [subject[key].data.contiguous() for key in BOTH_KEYS]
        outputs = transform(dict(zip(BOTH_KEYS, tensors, strict=True)))
        return [tensor.contiguous() for tensor in outputs.values()]

    return measure_milliseconds(generate_sample)


if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        directories = {
            "3D": synthetic.write_dataset(Path(scratch, "3D"), 1, VOLUME_SHAPE, ".nii", "float32"),
            "2D": synthetic.write_dataset(
                Path(scratch, "2D"), 1, IMAGE_2D_SHAPE, ".png", "uint8", is_colour=True
            ),
        }
        for name in sys.argv[1:] or PEER_TRANSFORMS:
            cells = []
            for dimensions, directory in directories.items():
                peers = [
                    transform
                    for transform in PEER_TRANSFORMS[name]
                    if (get_library_name(transform) == "albumentations") == (dimensions == "2D")
                ]
                if peers:
                    augctl_ms, image, label = time_augctl(name, directory)
                    peer_ms, library = min(
                        (time_peer(peer, image.copy(), label.copy()), get_library_name(peer))
                        for peer in peers
                    )
                    speedup = peer_ms / augctl_ms
                    cells.append(f"{dimensions} {augctl_ms:6.2f} ms, {speedup:5.1f}x {library:<15}")
            print(f"{name:<15}", *cells, flush=True)
