"""Measure the Dice, precision and recall that each command adds. docs/study.md has the method and results.

DATA has the datasets that `TABLES` names. augctl must be on PATH. Scores are cached in WORK under a hash of
the training data, so a second call trains only what has changed.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import data
import nnunet_trainer
import numpy as np
import small_trainer
from metrics import METRIC_NAMES, compute_metrics, format_interval

TRAINERS = {
    "small": partial(small_trainer.train_predictor, use_augmentation=True),
    "small-plain": partial(small_trainer.train_predictor, use_augmentation=False),
    "nnunet-2d": partial(nnunet_trainer.train_predictor, configuration="2d"),
    "nnunet-3d": partial(nnunet_trainer.train_predictor, configuration="3d_fullres"),
}
LESION_DATASETS = ("study/glioma", "study/breast", "study/polyps", "sites/busi", "sites/clinics")
# Each table has its datasets and its commands.
TABLES = {
    "lesions": (LESION_DATASETS, ("carvemix --lesion-labels 1", "carvemix -r lesions --lesion-labels 1")),
    "organs": (("study/cine",), ("carvemix --method splice",)),
    "sequences": (("sites/ssfp",), ("expand -r random-contrast",)),
}
# A network that is trained on a key is scored on these datasets too.
EXTERNAL_TEST_SETS = {"sites/ssfp": ("sites/lge", "study/cine")}


class Run(NamedTuple):
    arguments: argparse.Namespace
    dataset: str
    split: int
    command: str  # It is empty for training on the originals alone.


def get_test_sets(dataset):
    return dataset, *EXTERNAL_TEST_SETS.get(dataset, ())


def score_run(run):
    """Return the metrics on the unseen cases of each test set, or NaN if the command of `run` fails."""
    arguments, directory = run.arguments, run.arguments.data / run.dataset
    training_ids = data.select_training_ids(directory, run.split)
    datasets = [data.read_cases(arguments.data / name) for name in get_test_sets(run.dataset)]
    training_cases = [case for case_id, case in datasets[0].items() if case_id in training_ids]
    class_ids = np.arange(max(case.label.max() for case in training_cases), dtype=int) + 1
    if run.command:
        if (samples := data.generate_samples(run.command, directory, training_ids, run.split)) is None:
            return np.full((len(datasets), len(METRIC_NAMES)), np.nan)
        training_cases += samples
    digest = hashlib.sha256()
    for case in training_cases:
        digest.update(case.image.tobytes() + case.label.tobytes())
    cache_path = (
        arguments.work / f"{arguments.trainer}-{directory.name}-{run.split}-{digest.hexdigest()[:16]}.json"
    )
    if not cache_path.exists():
        with cache_path.with_suffix(".log").open("w") as log:  # nnU-Net and its subprocesses are verbose.
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        predict_masks = TRAINERS[arguments.trainer](training_cases, class_ids, run.split)
        scores = []
        for cases in datasets:  # An id names the same patient in every dataset.
            test_cases = [case for case_id, case in cases.items() if case_id not in training_ids]
            scores.append(compute_metrics(predict_masks, test_cases, class_ids))
        cache_path.write_text(json.dumps(scores))
    return np.array(json.loads(cache_path.read_text()))


def submit_runs(executor, arguments, datasets, command):
    """Return a list of futures for each dataset, with one for each split."""
    return [
        [executor.submit(score_run, Run(arguments, dataset, split, command)) for split in arguments.splits]
        for dataset in datasets
    ]


def collect_scores(futures):
    """Wait for the result of `submit_runs`, and return its scores with the axes (metric, test set, split)."""
    return np.hstack([np.transpose([future.result() for future in row]) for row in futures])


def print_table(datasets, futures_by_command):
    """Print the originals' metrics and each command's gains, with a column that pools several datasets."""
    test_sets = [Path(name).name for dataset in datasets for name in get_test_sets(dataset)]
    columns = {name: index for index, name in enumerate(test_sets)}
    if len(datasets) > 1:
        columns["all"] = slice(None)
    print(f"\n| trained on | metric | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 2)}")

    def print_rows(title, scores, format_cell):
        for metric_name, values in zip(METRIC_NAMES, scores, strict=True):
            cells = (format_cell(values[index]) for index in columns.values())
            print(f"| {title} | {metric_name} | {' | '.join(cells)} |", flush=True)

    baseline = collect_scores(futures_by_command[""])
    print_rows("originals", baseline, lambda values: f"{values.mean():.1f}")
    for command in filter(None, futures_by_command):
        print_rows(f"`{command}`", collect_scores(futures_by_command[command]) - baseline, format_interval)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument(
        "--datasets", nargs="+", help="subdirectories of DATA, which replace those of a table"
    )
    parser.add_argument(
        "--commands", nargs="*", help="augctl commands without DATA and OUT, which replace those of a table"
    )
    parser.add_argument("--trainer", choices=TRAINERS, default="small")
    parser.add_argument(
        "--splits", nargs="+", type=int, default=range(20, 28), help="split seeds; tune settings on 0 to 9"
    )
    parser.add_argument("--jobs", type=int, help="the number of parallel trainings; by default one per core")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("forkserver")  # It imports PyTorch once for all runs.
    with ProcessPoolExecutor(arguments.jobs, context, max_tasks_per_child=1) as executor:
        tables = []
        for datasets, commands in map(TABLES.get, arguments.tables):
            datasets = arguments.datasets or datasets
            commands = ("", *(commands if arguments.commands is None else arguments.commands))
            tables.append(
                (datasets, {name: submit_runs(executor, arguments, datasets, name) for name in commands})
            )
        for table in tables:
            print_table(*table)


if __name__ == "__main__":
    main()
