"""Time every operation, recipe, format and command, and measure start-up, scaling and memory.

    python bench.py [--data DIRECTORY] [SECTION ...]

The data is synthetic. DIRECTORY adds real datasets, one per subdirectory, to `jobs`, `cores` and `memory`.
"""

import argparse
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import joblib
import synthetic
from features import benchmark_features
from measure import (
    RECIPE_STEPS,
    measure_clean_run,
    measure_concurrent_runs,
    measure_run,
    measure_serial_fraction,
    print_row,
    time_best_run,
    time_writing,
)

import augctl
from augctl.ops import MIXES, OPERATIONS
from augctl.pipeline.recipes import BUILT_IN_RECIPES


class InputSpec(NamedTuple):
    case_count: int
    shape: tuple[int, ...]
    extension: str
    dtype: str
    is_colour: bool
    copies: int


SAMPLE_DATA = Path(__file__).parents[1] / "sample_data"
INPUTS = {
    "small 3D": InputSpec(8, (44, 38, 30), ".nii.gz", "float32", is_colour=False, copies=40),
    "large 3D": InputSpec(2, (208, 176, 120), ".nii.gz", "int16", is_colour=False, copies=6),
    "small 2D": InputSpec(8, (150, 130), ".png", "uint8", is_colour=True, copies=40),
    "large 2D": InputSpec(2, (1400, 1100), ".png", "uint8", is_colour=True, copies=10),
}
RECIPE_OPERATIONS = {name: operation for name, operation in OPERATIONS.items() if name not in MIXES}
# Each job is a dataset's name, a workload and the copies per case.
REAL_JOBS = [
    *(("brain", workload, 10) for workload in ("warp", "rigid", "carvemix")),
    *((name, "warp", 100) for name in ("ct", "hippocampus", "em", "retina")),
    ("em", "rigid", 100),
]


@cache
def create_input(name):
    spec = INPUTS[name]
    return synthetic.write_dataset(
        SCRATCH / name, spec.case_count, spec.shape, spec.extension, spec.dtype, is_colour=spec.is_colour
    )


@cache
def create_relabelled_input(name, label_type):
    directory = SCRATCH / f"{name} {label_type}"
    return synthetic.write_relabelled_dataset(directory, create_input(name), INPUTS[name].shape, label_type)


def write_recipe(steps, settings=""):
    path = SCRATCH / "recipe.toml"
    path.write_text(f"{settings}\nsteps = [{steps}]")
    return path


def build_arguments(directory, workload, copies, *options):
    """Return augctl's arguments. `workload` is "carvemix", a key of `RECIPE_STEPS`, or a value for `-r`."""
    if workload == "carvemix":
        command = ["carvemix"]
        if directory.is_relative_to(SCRATCH):  # Synthetic lesions vary so little that they resemble organs.
            command += ["--lesion-labels", 1]
    elif workload in RECIPE_STEPS:
        command = ["expand", "-r", write_recipe(RECIPE_STEPS[workload])]
    else:
        command = ["expand", "-r", workload]
    return [*command, directory, OUT, "-n", copies, "--no-originals", "-q", *options]


def time_inputs(title, workload, *options, input_names=INPUTS):
    """Print a row with the seconds that `workload` takes on each of `input_names`."""
    cells = [
        time_best_run(OUT, *build_arguments(create_input(name), workload, spec.copies, *options))
        if name in input_names
        else ""
        for name, spec in INPUTS.items()
    ]
    print_row(title, *cells)


def benchmark_operations():
    """Seconds. Each operation follows an integer shift, which keeps the copies distinct."""
    print_row("", *INPUTS)
    shift = '{op="shift", max="20%"}'
    for name, operation in RECIPE_OPERATIONS.items():
        needs_colour = getattr(operation, "support", "") == "colour"
        input_names = [key for key, spec in INPUTS.items() if spec.is_colour or not needs_colour]
        options = ["--modality", "ct"] if name == "window_shift" else []
        time_inputs(name, write_recipe(f'{shift}, {{op="{name}"}}'), *options, input_names=input_names)
    for setting in ('interpolation = "cubic"', 'labels = "smooth"'):
        time_inputs(setting, write_recipe('{op="rotate"}', setting))


def benchmark_recipes():
    """Seconds."""
    print_row("", *INPUTS)
    for name in BUILT_IN_RECIPES:
        time_inputs(name, BUILT_IN_RECIPES[name])


def benchmark_formats():
    """Seconds, for 24 samples with the default recipe."""
    for extension in (".nii.gz", ".nii", ".nrrd", ".mha", ".tif", ".png", ".jpg", ".bmp"):
        is_2d = extension in (".png", ".jpg", ".bmp")
        shape, dtype = ((1200, 900), "uint8") if is_2d else ((160, 144, 100), "int16")
        directory = synthetic.write_dataset(
            SCRATCH / f"as{extension}", 2, shape, extension, dtype, is_colour=is_2d
        )
        print_row(extension, time_best_run(OUT, *build_arguments(directory, "default", 12)))


def benchmark_commands():
    """Seconds."""
    print_row("", *INPUTS)
    methods = (["--method", method] for method in ("splice", "cutmix"))
    for options in ([], ["--exact"], ["--align", "register"], *methods, ["-r", "default"]):
        time_inputs(" ".join(["carvemix", *options]), "carvemix", *options)
    time_inputs("expand --layout nnunet", "default", "--layout", "nnunet")
    time_inputs("expand --dry-run", "default", "--dry-run")
    timings = []
    for name, spec in INPUTS.items():
        directory, replay_directory = create_input(name), SCRATCH / "replayed"
        arguments = build_arguments(directory, "default", spec.copies)
        measure_clean_run(OUT, *arguments)
        preview, mix_options = (
            ("preview", directory, SCRATCH / "sheet.png"),
            ("--carvemix", "--lesion-labels", 1),
        )
        timings.append(
            {
                "expand, with OUT up to date": measure_run(*arguments).seconds,
                "verify": measure_run("verify", OUT).seconds,
                "replay": time_best_run(replay_directory, "replay", OUT, directory, replay_directory),
                "inspect": measure_run("inspect", directory).seconds,
                "preview": measure_run(*preview).seconds,
                **{
                    f"preview --carvemix -n {copies}": measure_run(
                        *preview, *mix_options, "-n", copies
                    ).seconds
                    for copies in (5, 4000)
                },
            }
        )
    for title in timings[0]:
        print_row(title, *(timing[title] for timing in timings))


def list_jobs():
    """Return the directory, the workload and the copies per case of each real job, or of synthetic ones."""
    if REAL_DATA:
        return [(REAL_DATA / name, workload, copies) for name, workload, copies in REAL_JOBS]
    return [(create_input(name), "warp", 4 * spec.copies) for name, spec in INPUTS.items()]


def benchmark_jobs():
    """Seconds, compared with only writing the same files on every core."""
    print_row("", "run", "writing", "ratio")
    for directory, workload, copies in list_jobs():
        run_seconds = time_best_run(OUT, *build_arguments(directory, workload, copies))
        write_seconds = time_writing(OUT) / joblib.cpu_count()
        print_row(f"{directory.name} {workload}", run_seconds, write_seconds, run_seconds / write_seconds)


def benchmark_startup():
    """Seconds."""
    print_row("--help", min(measure_run("--help").seconds for _ in range(5)))
    for name in ("brains", "cells"):
        print_row(f"expand {name}", time_best_run(OUT, "expand", SAMPLE_DATA / name, OUT))
    arguments = ("expand", SAMPLE_DATA / "brains", OUT)
    empty_cache_env = {"NUMBA_CACHE_DIR": str(SCRATCH / "numba")}
    print_row("with an empty numba cache", measure_clean_run(OUT, *arguments, env=empty_cache_env).seconds)
    package_copy = shutil.copytree(
        Path(augctl.__file__).parent, SCRATCH / "context/augctl", ignore=shutil.ignore_patterns("__pycache__")
    )
    no_cache_env = {
        "PYTHONPATH": str(package_copy.parent),
        "PYTHONDONTWRITEBYTECODE": "1",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    print_row("with no cache directory", measure_clean_run(OUT, *arguments, env=no_cache_env).seconds)


def benchmark_scaling():
    """Seconds with one worker and with two, and the fraction of a run that is outside tasks."""
    print_row("", "-j 1", "-j 2", "speed-up", "outside")
    for (name, spec), multiplier in zip(INPUTS.items(), (12, 5, 20, 6), strict=True):
        arguments = build_arguments(create_input(name), "default", multiplier * spec.copies)
        rounds = [
            [measure_clean_run(OUT, *arguments, "-j", worker_count).seconds for worker_count in (1, 2)]
            for _ in range(2)
        ]
        serial_seconds, parallel_seconds = map(min, zip(*rounds, strict=True))
        speedup, serial_fraction = serial_seconds / parallel_seconds, measure_serial_fraction(OUT, *arguments)
        print_row(name, serial_seconds, parallel_seconds, speedup, f"{serial_fraction:.1%}")


def benchmark_cores():
    """Seconds for a job on each pair of cores at once, and for as many samples in one run on all cores.

    The last column is the job's processor time with 16 workers over that with two, which shows repeated work.
    """
    print_row("", "independent", "one run", "ratio", "16 workers")
    run_count = max(1, joblib.cpu_count() // 2)
    for directory, workload, copies in list_jobs():
        arguments = build_arguments(directory, workload, copies)
        measure_clean_run(OUT, *arguments, "-n", 1)  # This compiles the kernels.
        separate = measure_concurrent_runs(OUT, run_count, *arguments, "-j", 2)
        single = measure_clean_run(OUT, *arguments, "-n", run_count * copies)
        many = measure_clean_run(OUT, *arguments, "-j", 16)
        ratios = single.seconds / separate.seconds, many.cpu_seconds / separate.cpu_seconds
        print_row(f"{directory.name} {workload}", separate.seconds, single.seconds, *ratios)


def benchmark_memory():
    """Seconds and peak MB, with two workers."""

    def measure_job(title, *job):
        run = measure_clean_run(OUT, *build_arguments(*job), "-j", 2, track_memory=True)
        print_row(title, run.seconds, run.peak_megabytes)

    if REAL_DATA:
        for name, workload, copies in REAL_JOBS[:3]:
            measure_job(f"{name} {workload}", REAL_DATA / name, workload, copies)
        measure_job("brain splice", REAL_DATA / "brain", "carvemix", 10, "--method", "splice")
        recipe_path = write_recipe(RECIPE_STEPS["warp"])
        measure_job("brain carvemix, warp", REAL_DATA / "brain", "carvemix", 10, "-r", recipe_path)
    for side in (2000, 4000, 8000):
        directory = synthetic.write_dataset(
            SCRATCH / f"side{side}", 2, (side, side), ".png", "uint8", is_colour=True
        )
        measure_job(f"carvemix, two images of {side} px", directory, "carvemix", 2)
    directory = synthetic.write_dataset(
        SCRATCH / "ct", 1, (512, 512, 100), ".nii.gz", "int16", z_repeats=10, is_ct=True
    )
    measure_job("CT of 786 MB, default", directory, "default", 2)
    directory = synthetic.write_dataset(SCRATCH / "cts", 2, (512, 512, 300), ".nii.gz", "int16", is_ct=True)
    for method in ("carvemix", "splice", "cutmix"):
        measure_job(f"{method}, two CTs of 236 MB", directory, "carvemix", 2, "--method", method)
    directory = synthetic.write_dataset(SCRATCH / "many", 300, (128, 128, 96), ".nii.gz", "float32")
    measure_job("carvemix, 300 cases of 8 MB", directory, "carvemix", 2)


def benchmark_cases():
    """Seconds, peak MB and the fraction outside tasks, for two samples of each of many small cases."""
    for case_count in (2_000, 20_000):
        directory = synthetic.write_dataset(
            SCRATCH / f"cases{case_count}", case_count, (64, 64), ".png", "uint8", distinct_count=50
        )
        arguments = build_arguments(directory, "default", 2)
        seconds = measure_clean_run(OUT, *arguments).seconds
        megabytes = measure_clean_run(OUT, *arguments, track_memory=True).peak_megabytes
        serial_fraction = measure_serial_fraction(OUT, *arguments)
        print_row(f"{case_count} cases", seconds, megabytes, f"{serial_fraction:.1%}")


def benchmark_labels():
    """Seconds, for expensive labels: a file for each structure, thin lines, and many lesions."""
    print_row("", *INPUTS)
    for title, label_type, workload, settings, options in (
        ("117 classes in one file", "classes", "default", "", []),
        ("117 files", "files", "default", "", []),
        ("thin lines, by nearest neighbour", "lines", "warp", 'labels = "nearest"', []),
        ("thin lines, reconnected", "lines", "warp", "", []),
        ("20 lesions, --exact", "lesions", "carvemix", "", ["--exact"]),
        ("20 lesions, fitted", "lesions", "carvemix", "", []),
    ):
        if workload in RECIPE_STEPS:
            workload = write_recipe(RECIPE_STEPS[workload], settings)
        timings = []
        for name, spec in INPUTS.items():
            directory = create_relabelled_input(name, label_type)
            arguments = build_arguments(directory, workload, spec.copies // 2, *options)
            timings.append(time_best_run(OUT, *arguments))
        print_row(title, *timings)


# The docstring of each function is printed as the heading of its section.
SECTIONS = {
    "operations": benchmark_operations,
    "recipes": benchmark_recipes,
    "formats": benchmark_formats,
    "commands": benchmark_commands,
    "jobs": benchmark_jobs,
    "startup": benchmark_startup,
    "scaling": benchmark_scaling,
    "cores": benchmark_cores,
    "memory": benchmark_memory,
    "cases": benchmark_cases,
    "labels": benchmark_labels,
    "features": benchmark_features,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        SCRATCH, OUT, REAL_DATA = Path(temporary_directory), Path(temporary_directory, "out"), parsed.data
        for section_name in parsed.sections or SECTIONS:
            print(f"\n== {section_name}: {SECTIONS[section_name].__doc__}")
            SECTIONS[section_name]()
