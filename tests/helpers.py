"""Run augctl, and write and read test datasets independently of augctl's own writers."""

import itertools
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from PIL import Image

REPOSITORY_ROOT = Path(__file__).parents[1]
BRAINS_DIRECTORY, CELLS_DIRECTORY = (
    REPOSITORY_ROOT / "sample_data/brains",
    REPOSITORY_ROOT / "sample_data/cells",
)
AUGCTL_COMMAND = [sys.executable, "-m", "augctl"]


class CommandOutput(NamedTuple):
    """The text of stdout and stderr, under the names that pytest's capture fixtures use."""

    out: str
    err: str


def run_cli_subprocess(*arguments, status=0, **run_options):
    """Run augctl in a subprocess, assert its exit `status` and return its output."""
    process = subprocess.run(
        [*AUGCTL_COMMAND, *map(str, arguments)], capture_output=True, text=True, **run_options
    )
    assert process.returncode == status, process.stderr
    return CommandOutput(process.stdout, process.stderr)


def run_until_crash(arguments, rename_count):
    """Run augctl in a fork that exits without clean-up at a call of `os.replace`; return whether it did.

    The call is number `rename_count`. The fork exits just before it if that is even, and just after if odd.
    """
    from augctl.cli import run_command_line

    if child_pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == 9
    counter, original_replace = itertools.count(1), os.replace

    def replace_or_crash(*paths):
        should_crash = next(counter) == rename_count
        if not should_crash or rename_count % 2:
            original_replace(*paths)
        if should_crash:
            os._exit(9)

    os.replace = replace_or_crash
    try:
        run_command_line(list(map(str, arguments)))
    finally:
        os._exit(0)


def save_array(path, array, spacing=(1, 1, 1), affine=None):
    """Save `array` as NIfTI, with axes (x, y, z), or as a 2D image, with axes (row, column)."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name.lower():
        affine = np.diag([*spacing, 1.0]) if affine is None else affine
        nibabel.Nifti1Image(array, affine, dtype=array.dtype).to_filename(path)
    else:
        Image.fromarray(array).save(path)
    return path


def write_text_file(path, content):
    """Write `content` as UTF-8, encoded as JSON unless it is a string, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8", newline="")
    return path


def load_array(path):
    """Load a NIfTI file or a 2D image, in the axis order of `save_array`."""
    if ".nii" in Path(path).name.lower():
        return np.asarray(nibabel.load(path, mmap=False).dataobj)
    with Image.open(path) as image:
        return np.asarray(image)


def make_random_case(seed=0, shape=(14, 12, 10)):
    """Return a noise image without a background, and a label map with a box of class 1."""
    rng = np.random.default_rng(seed)
    label = np.zeros(shape, np.uint8)
    label[tuple(slice(length // 3, length // 3 + 3 + seed % 2) for length in shape)] = 1
    label = np.roll(label, (0, 4, -3)[seed % 3], axis=0)  # A fixed position would be detected as an organ.
    image = rng.uniform(20, 200, shape) + 40 * label
    return image.astype(np.float32 if len(shape) == 3 else np.uint8), label


def write_random_case(image_path, label_path, seed=None):
    """Write a small random case. Either path may be None, and the default `seed` depends on the path."""
    seed = zlib.crc32(str(label_path or image_path).encode()) if seed is None else seed
    arrays = make_random_case(seed) if ".nii" in str(image_path).lower() else make_random_case(seed, (14, 12))
    for path, array in zip((image_path, label_path), arrays, strict=True):
        if path:
            save_array(path, array)


def write_random_dataset(case_count=3, extension=".nii.gz", root="data"):
    """Write the cases c0, c1, ... to `root`/images and `root`/labels, and return `root` as a path."""
    for index in range(case_count):
        write_random_case(f"{root}/images/c{index}{extension}", f"{root}/labels/c{index}{extension}", index)
    return Path(root)


def write_decathlon_task(root="Task04_Hippocampus"):
    entries = [
        {"image": f"./imagesTr/c{index}.nii.gz", "label": f"./labelsTr/c{index}.nii.gz"} for index in range(9)
    ]
    for entry in entries:
        write_random_case(*(f"{root}/{path}" for path in entry.values()))
    metadata = dict.fromkeys(("name", "description", "reference", "licence", "tensorImageSize"), "")
    metadata |= {"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "lesion"}}
    metadata |= {"numTraining": 9, "numTest": 0, "training": entries, "test": []}
    write_text_file(f"{root}/dataset.json", metadata)
    return root


def write_case_arrays(image, label=None, extension=".nii.gz", name="a", **geometry):
    """Write `image` and `label`, which is empty by default, as a case in data/, and return that directory."""
    if label is None:
        label = np.zeros(image.shape[: 3 if "nii" in extension else 2], np.uint8)
    save_array(f"data/images/{name}{extension}", image, **geometry)
    save_array(f"data/labels/{name}{extension}", label, **geometry)
    return Path("data")


def write_recipe(*steps, **settings):
    """Write recipe.toml from `steps`, which are dicts, and top-level `settings`, and return its path."""

    def format_toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(format_toml, value)) + "]"
        return json.dumps(value)

    table = settings | {"steps": steps}
    return write_text_file(
        "recipe.toml", "".join(f"{key} = {format_toml(value)}\n" for key, value in table.items())
    )


def read_manifest(out="out"):
    """Return the header and the list of records of the manifest in the output directory `out`."""
    header, *records = map(json.loads, Path(out, "manifest.jsonl").read_text("utf-8").splitlines())
    return header, records


def rewrite_as_format_1(out, **options):
    """Rewrite the manifest in `out` without the keys that format 1 lacks, and with `options` overridden."""
    header, records = read_manifest(out)
    header |= {"format": 1, "options": header["options"] | options, "key": "old"}
    newer_keys = {"split", "held_out", "evidence", "categories", "twins", "held_back"}
    entries = (
        {key: value for key, value in entry.items() if key not in newer_keys} for entry in (header, *records)
    )
    Path(out, "manifest.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def read_samples(out="out"):
    """Return the record, the first image and the label map of each generated sample in `out`."""
    _, records = read_manifest(out)
    return [
        (
            record,
            load_array(Path(out, record["images"][0]["path"])),
            load_array(Path(out, record["label"]["path"])),
        )
        for record in records
        if record["steps"]
    ]


def read_file_contents(directory):
    """Return the bytes of every file under `directory`, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in sorted(Path(directory).rglob("*"))
        if path.is_file()
    }


def read_modification_times(directory):
    """Return the modification time in ns of every file under `directory`, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.stat().st_mtime_ns
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def read_splits(out="out"):
    return json.loads(Path(out, "splits_final.json").read_text())
