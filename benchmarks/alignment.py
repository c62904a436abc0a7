"""Count the false alarms and detections of the label alignment test:  python alignment.py DATASET ...

Each trial draws cases from a dataset whose labels are right, and tests them as they are and with each fault.
"""

import random
import sys
from collections import Counter
from copy import replace
from pathlib import Path

import numpy as np

from augctl.analysis.edges import stack_contours
from augctl.core.keywords import InspectKeywords
from augctl.core.orientation import parse_orientation
from augctl.dataset.alignment_checks import check_alignment
from augctl.dataset.load import load_dataset
from augctl.workflows.job import start_job
from augctl.workflows.options import ParsedOptions

CASE_COUNTS = (6, 12, 24, 48)
TRIAL_COUNT = 20


def mirror_contour(sample):
    positions, normals = stack_contours([sample]).reorient(parse_orientation("x,-y"), sample.shape)
    return np.array([positions[:, 0], normals[:, 0]]).tobytes()


def list_contours_by_fault(samples, other_samples, rng):
    contours = [sample.contour for sample in samples]
    faults = {
        "none": contours,
        "offset": contours[1:] + contours[:1],
        "shuffled": rng.sample(contours, len(contours)),
        "mirrored": list(map(mirror_contour, samples)),
    }
    if len(other_samples) >= len(samples):
        faults["other cases'"] = [sample.contour for sample in rng.sample(other_samples, len(samples))]
    return faults


def count_stops(path, stop_counts, trial_counts):
    with start_job(ParsedOptions({}, InspectKeywords)) as job:
        dataset = load_dataset(job.scan_dataset(path), job.pool)
    samples = {case_id: case.edges for case_id, case in dataset.analysis.cases.items() if case.edges}
    print(path.name, len(samples), "cases, mean rank", dataset.alignment.mean_rank)
    rng = random.Random(0)
    for case_count in (count for count in CASE_COUNTS if count <= len(samples)):
        for _ in range(TRIAL_COUNT):
            case_ids = sorted(rng.sample(sorted(samples), case_count))
            cases = tuple(case for case in dataset.inventory.cases if case.id in case_ids)
            inventory = replace(dataset.inventory, cases=cases)
            others = [sample for case_id, sample in samples.items() if case_id not in case_ids]
            for fault, contours in list_contours_by_fault([*map(samples.get, case_ids)], others, rng).items():
                changed = {
                    case_id: replace(samples[case_id], contour=contour)
                    for case_id, contour in zip(case_ids, contours, strict=True)
                }
                report = check_alignment(inventory, changed, dataset.lineage)
                stop_counts[fault, case_count] += report.problem is not None
                trial_counts[fault, case_count] += 1


if __name__ == "__main__":
    stops, trials = Counter(), Counter()
    for argument in sys.argv[1:]:
        count_stops(Path(argument), stops, trials)
    for key in sorted(trials):
        print(*key, f"{stops[key]} of {trials[key]} stop: {stops[key] / trials[key]:.0%}", sep="\t")
