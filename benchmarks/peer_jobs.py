"""Do a job of race.py with the fastest other library:  python peer_jobs.py WORKLOAD DATA OUT COPIES

It has one single-threaded worker per core, decodes each case once for all its copies, resamples a volume
once, and caches each donor's distance map. It validates nothing, and keeps no manifest.
"""

import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache
from itertools import batched, product
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"):
    os.environ[variable] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import numpy as np  # noqa: E402

WORKLOAD, DATA, OUT, COPIES = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
LABEL_PATHS = sorted(DATA.glob("labels*/*"))
IS_2D = LABEL_PATHS[0].suffix == ".png"
# Only the libraries that the job needs are imported, before the workers are forked.
if IS_2D:
    import albumentations as alb
    import cv2

    cv2.setNumThreads(1)
else:
    import SimpleITK as sitk

    if "carvemix" in WORKLOAD:
        from scipy import ndimage
    if "warp" in WORKLOAD:
        import torch
        from monai import transforms as mt


def list_image_paths(label_path):
    directory = DATA / label_path.parent.name.replace("labels", "images")
    case_id, _, extension = label_path.name.partition(".")
    return sorted(directory.glob(f"{case_id}_0???.{extension}")) or [directory / label_path.name]


def read_volumes(index):
    """Return the channels and the label as (z, y, x) arrays, and the label as ITK's image."""
    reference = sitk.ReadImage(LABEL_PATHS[index])
    channels = [sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in list_image_paths(LABEL_PATHS[index])]
    return [*channels, sitk.GetArrayFromImage(reference)], reference


read_host_volumes = lru_cache(1)(read_volumes)


def permute_and_shift(arrays, rng):
    axes, turns = np.flatnonzero(rng.random(3) < 0.5).tolist(), rng.integers(4)
    fractions, results = rng.uniform(-0.1, 0.1, 3), []
    for array in arrays:
        view = np.rot90(np.flip(array, axes), turns, (1, 2))
        offsets = (fractions * view.shape).astype(int)
        target, source = (
            tuple(
                slice(max(offset, 0), length + min(offset, 0))
                for offset, length in zip(sign * offsets, view.shape, strict=True)
            )
            for sign in (1, -1)
        )
        results.append(np.zeros(view.shape, view.dtype))
        results[-1][target] = view[source]
    return results


def warp_with_monai(arrays, rng):
    """Rand3DElastic smooths a dense field, which is several times slower than upsampling a coarse one."""
    *channels, label = (torch.from_numpy(array).float() for array in arrays)
    angles, factors = rng.uniform(-0.26, 0.26, 3).tolist(), rng.uniform(0.9, 1.1, 3).tolist()
    grid, _ = mt.AffineGrid(rotate_params=angles, scale_params=factors)(label.shape)
    nodes = torch.from_numpy(rng.normal(0, 4, (1, 3, 4, 4, 4)).astype(np.float32))
    grid[:3] += torch.nn.functional.interpolate(nodes, label.shape, mode="trilinear")[0]
    resampler = mt.Resample(padding_mode="reflection", dtype=torch.float32)
    image = resampler(torch.stack(channels), grid, mode="bilinear").numpy()
    for channel in image:
        low, high = channel.min(), channel.max()
        channel[...] = ((channel - low) / (high - low)) ** np.float32(rng.uniform(0.7, 1.5)) * (
            high - low
        ) + low
    return [*image, resampler(label[None], grid, mode="nearest").numpy()[0]]


@cache
def crop_donor(index):
    """Return the box of the widest mix mask, and the donor's arrays and signed distances in it."""
    arrays, reference = read_volumes(index)
    mask, spacing = arrays[-1] > 0, reference.GetSpacing()[::-1]
    [lesion_box] = ndimage.find_objects(mask.astype(np.uint8))
    depth = ndimage.distance_transform_edt(np.pad(mask[lesion_box], 1), spacing).max()
    margins = [math.ceil(depth / step) for step in spacing]
    box = tuple(
        slice(max(span.start - margin, 0), span.stop + margin)
        for span, margin in zip(lesion_box, margins, strict=True)
    )
    outside, inside = (ndimage.distance_transform_edt(region, spacing) for region in (~mask[box], mask[box]))
    return box, [array[box].copy() for array in arrays], outside - inside


def paste_lesion(arrays, host_index, rng):
    donor_index = rng.choice([index for index in range(len(LABEL_PATHS)) if index != host_index])
    box, crops, distances = crop_donor(int(donor_index))
    mask = distances <= rng.random() * distances.min() * rng.choice([0.5, -1])
    results = [array.copy() for array in arrays]
    for result, crop in zip(results, crops, strict=True):
        np.copyto(result[box], crop, where=mask)
    return results


def write_volume_sample(index, copy, rng):
    sources, reference = read_host_volumes(index)
    arrays = paste_lesion(sources, index, rng) if "carvemix" in WORKLOAD else sources
    arrays = warp_with_monai(arrays, rng) if "warp" in WORKLOAD else arrays
    arrays = permute_and_shift(arrays, rng) if WORKLOAD == "rigid" else arrays
    for file_index, (array, source) in enumerate(zip(arrays, sources, strict=True)):
        volume = sitk.GetImageFromArray(array.astype(source.dtype, copy=False))
        volume.SetOrigin(reference.GetOrigin())
        volume.SetSpacing(reference.GetSpacing())
        volume.SetDirection(reference.GetDirection())
        sitk.WriteImage(volume, OUT / f"{index}_{copy}_{file_index}.nii.gz")


@cache
def build_albumentations():
    """GridDistortion is the library's fastest smooth warp."""
    spatial, gamma = {"border_mode": cv2.BORDER_REFLECT_101, "p": 1}, alb.RandomGamma((70, 150), p=1)
    transforms = {
        "rigid": [alb.D4(), alb.Affine(translate_px=(-50, 50), interpolation=cv2.INTER_NEAREST, **spatial)],
        "warp": [
            alb.Affine((0.9, 1.1), rotate=(-15, 15), **spatial),
            alb.GridDistortion(3, 0.1, **spatial),
            gamma,
        ],
        "colour": [
            alb.HorizontalFlip(),
            alb.GaussianBlur(sigma_limit=(0.4, 1), p=1),
            alb.HueSaturationValue(val_shift_limit=0, p=1),
            alb.RandomBrightnessContrast(p=1),
            gamma,
        ],
    }
    return alb.Compose(transforms[WORKLOAD], seed=os.getpid())


@lru_cache(1)
def read_images(index):
    paths = {"image": list_image_paths(LABEL_PATHS[index])[0], "mask": LABEL_PATHS[index]}
    return {key: cv2.imread(path, cv2.IMREAD_UNCHANGED) for key, path in paths.items()}


def write_samples(samples):
    for index, copy in samples:
        if IS_2D:
            for key, array in build_albumentations()(**read_images(index)).items():
                cv2.imwrite(OUT / f"{index}_{copy}_{key}.png", array)
        else:
            write_volume_sample(index, copy, np.random.default_rng([index, copy]))


if __name__ == "__main__":
    OUT.mkdir()
    all_samples, worker_count = list(product(range(len(LABEL_PATHS)), range(COPIES))), os.process_cpu_count()
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork")) as executor:
        list(
            executor.map(
                write_samples, batched(all_samples, math.ceil(len(all_samples) / worker_count), strict=False)
            )
        )
