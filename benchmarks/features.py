"""Time the features beyond `expand` and `carvemix`, through the command and through Python.

    python features.py [INPUT ...]

Each input is timed at its usual size and at ten times that: in cases if they are small, or else in voxels.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import synthetic
from measure import measure_clean_run, measure_run, print_row

from augctl.core.keywords import InspectKeywords
from augctl.dataset.alignment_checks import check_alignment
from augctl.dataset.analysis import analyze_dataset
from augctl.splits.near_duplicates import find_near_duplicates
from augctl.workflows.job import start_job
from augctl.workflows.options import ParsedOptions

# The case count and the shape, at both sizes.
INPUTS = {
    "small-3D": ((24, (44, 38, 30)), (240, (44, 38, 30))),
    "large-3D": ((3, (160, 144, 96)), (3, (345, 310, 207))),
    "small-2D": ((40, (150, 130)), (400, (150, 130))),
    "large-2D": ((3, (1100, 900)), (3, (3480, 2850))),
}
# Each feature's command line, if it has one, and its Python statement. `report` reads the preceding OUT.
FEATURES = {
    "convert": ("convert {export} {out}", "augctl.convert(export, out)"),
    "inspect": ("inspect {data}", "augctl.inspect(data)"),
    "random-contrast": (
        "expand {data} {out} -n 3 -r random-contrast",
        "augctl.expand(data, out, copies=3, recipe='random-contrast')",
    ),
    "--balance": ("expand {data} {out} -n 3 --balance", "augctl.expand(data, out, copies=3, balance=True)"),
    "report": ("report {out} {html}", "augctl.report(out, html)"),
    "samples": (None, "for sample in augctl.open(data).samples(copies=3): pass"),
}


def write_input(directory, case_count, shape):
    """Write a dataset and an export of it: arrays for volumes, and labelme polygons for 2D images."""
    extension, dtype = (".nii.gz", "int16") if len(shape) == 3 else (".png", "uint8")
    data, export = directory / "data", directory / "export"
    synthetic.write_dataset(
        data, case_count, shape, extension, dtype, distinct_count=case_count, class_count=3
    )
    (data / "augctl.toml").write_text("instances = false\n")
    export.mkdir()
    for index, path in enumerate(sorted((data / "images").iterdir())):
        if len(shape) == 3:
            image, label = (
                np.asarray(nibabel.load(data / name / path.name).dataobj) for name in ("images", "labels")
            )
            np.savez(export / f"case{index}.npz", image=image, label=label)
            continue
        angles = np.linspace(0, 2 * np.pi, 60, endpoint=False) + index
        points = (0.5 + 0.2 * np.column_stack([np.cos(angles), np.sin(angles)])) * shape[::-1]
        shapes = [{"label": "lesion", "shape_type": "polygon", "points": points.tolist()}]
        annotation = {
            "imagePath": path.name,
            "imageHeight": shape[0],
            "imageWidth": shape[1],
            "shapes": shapes,
        }
        (export / f"{path.stem}.json").write_text(json.dumps(annotation))
        shutil.copy(path, export)
    return {"data": data, "export": export, "out": directory / "out", "html": directory / "report.html"}


def measure_feature(name, paths):
    """Return the measurements through the command, if there is one, and through Python."""
    command, statement = FEATURES[name]
    assignments = "".join(f"{key} = {str(path)!r}\n" for key, path in paths.items())
    calls = {"Python": (("-c", f"import augctl\n{assignments}{statement}"), {"program": sys.executable})}
    if command:
        calls["command"] = [word.format(**paths) for word in command.split()], {}
    return {
        interface: measure_run(*arguments, track_memory=True, **options)
        if name == "report"
        else measure_clean_run(paths["out"], *arguments, track_memory=True, **options)
        for interface, (arguments, options) in calls.items()
    }


def time_checks(data):
    """Return the seconds of the two checks that compare cases. `inspect` includes their work on each case."""
    with start_job(ParsedOptions({}, InspectKeywords)) as job:
        inventory = job.scan_dataset(data)
        analysis = analyze_dataset(inventory, job.pool, None)
        start = time.perf_counter()
        check_alignment(inventory, analysis.edges, inventory.lineage)
        middle = time.perf_counter()
        find_near_duplicates(
            {case_id: case.thumbnail for case_id, case in analysis.cases.items()}, pool=job.pool
        )
        return {"alignment test": middle - start, "near-duplicate search": time.perf_counter() - middle}


def benchmark_features(input_names=INPUTS):
    """Seconds and peak MB, at the usual size and at ten times that."""
    for input_name in input_names:
        print_row(input_name, "s", "MB", "10x: s", "MB")
        with tempfile.TemporaryDirectory() as scratch:
            inputs = [
                write_input(Path(scratch, str(index)), *size) for index, size in enumerate(INPUTS[input_name])
            ]
            for name in FEATURES:
                usual, large = (measure_feature(name, paths) for paths in inputs)
                for interface in usual:
                    usual_run, large_run = usual[interface], large[interface]
                    print_row(
                        f"{name}, {interface}",
                        *(usual_run.seconds, usual_run.peak_megabytes),
                        *(large_run.seconds, large_run.peak_megabytes),
                    )
            usual, large = (time_checks(paths["data"]) for paths in inputs)
            for name in usual:
                print_row(name, usual[name], "", large[name])


if __name__ == "__main__":
    benchmark_features(sys.argv[1:] or INPUTS)
