"""Read the study's cases, select the training cases, and generate samples from them with augctl."""

import random
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from PIL import Image

COPIES = 20
TRAINING_CASE_COUNTS = {"glioma": 8, "breast": 16, "polyps": 24, "cine": 4, "ssfp": 6, "hippocampus": 4}
DEFAULT_TRAINING_CASE_COUNT = 16


class Case(NamedTuple):
    image: np.ndarray  # The axes are (slice, channel, y, x), and each channel is z-scored.
    label: np.ndarray  # The axes are (slice, y, x).


def _get_case_id(path):
    return path.name.partition(".")[0]


def _read_slices(path):
    """Return the voxels of a NIfTI or PNG file, with the axes (slice, channel, y, x)."""
    if path.suffix != ".png":
        return np.asarray(nibabel.load(path).dataobj).T[:, None]
    with Image.open(path) as image:
        return np.moveaxis(np.atleast_3d(image), 2, 0)[None]


def read_cases(directory):
    """Return the cases by id, from the subdirectories images*/ and labels*/ of `directory`."""
    cases, (image_directory,) = {}, directory.glob("images*")
    for path in sorted(directory.glob("labels*/*")):
        values = _read_slices(image_directory / path.name).astype(np.float32)
        per_channel = {"axis": (0, 2, 3), "keepdims": True}
        normalized = (values - values.mean(**per_channel)) / (values.std(**per_channel) + 1e-6)
        cases[_get_case_id(path)] = Case(normalized, _read_slices(path)[:, 0])
    return cases


def select_training_ids(directory, split):
    """Return the ids of a random subset of the cases. `split` is the seed."""
    case_ids = sorted(map(_get_case_id, directory.glob("labels*/*")))
    random.Random(split).shuffle(case_ids)
    return case_ids[: TRAINING_CASE_COUNTS.get(directory.name, DEFAULT_TRAINING_CASE_COUNT)]


def generate_samples(command, directory, case_ids, seed):
    """Return the samples that `command`, such as `carvemix --exact`, generates from `case_ids` alone.

    Return None if augctl fails, as it does with `--exact` when too few cases have the same size.
    """
    with tempfile.TemporaryDirectory() as scratch:
        output_directory = Path(scratch, "out")
        options = f"--cases - --copies {COPIES} --seed {seed} --no-originals --quiet --jobs 1".split()
        arguments = map(str, ["augctl", *shlex.split(command), directory, output_directory, *options])
        process = subprocess.run([*arguments], input="\n".join(case_ids).encode(), stdout=subprocess.DEVNULL)
        return None if process.returncode else list(read_cases(output_directory).values())
