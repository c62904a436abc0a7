"""Check for leakage on random cohorts with known patients, splits and folds, in random layouts."""

import csv
import io
import json
import random
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import read_manifest, read_splits, write_random_case, write_text_file

import augctl

COHORTS_PER_TEST = 12
# All templates but the last two include the patient.
NAME_TEMPLATES = [
    "{role}/patient{patient}_slice{index}",
    "K{patient:03}/{role}/{index}",
    "{role}/{series}/Study-{patient:04}",
    "{series}_{role}/case{patient:02}",
    "{role}/{serial:04}",
    "{role}/img_{serial}",
]


class CohortCase(NamedTuple):
    patient: int
    split: str
    fold: int
    image: str  # relative to DATA


def generate_cases(rng, template, has_split_directories):
    patients = rng.sample(range(2, 60), rng.randint(8, 11))
    split_names = [rng.choice(["test", "val", "external"]) for _ in range(2)] + ["train"] * 9
    serials, cases_per_patient = iter(rng.sample(range(1, 200), 40)), rng.randint(2, 3)
    cases = []
    for patient_index, (patient, split) in enumerate(zip(patients, split_names, strict=False)):
        for index, series in zip(range(cases_per_patient), ("ADC", "T2", "DWI"), strict=False):
            fields = {"patient": patient, "index": index, "series": series, "serial": next(serials)}
            prefix = f"{split}/" if has_split_directories else ""
            image, label = (
                f"{prefix}{template.format(role=role, **fields)}.png" for role in ("images", "masks")
            )
            write_random_case(f"data/{image}", f"data/{label}", rng.getrandbits(32))
            cases.append(CohortCase(patient, split, patient_index % 3, image))
    return cases


def write_table(rng, path, headings, rows):
    rows = [list(row) for row in rng.sample(rows, len(rows))]
    if rng.random() < 0.3:
        headings, rows = ["", *headings], [[index, *row] for index, row in enumerate(rows)]
    if rng.random() < 0.5:
        headings, rows = (
            [*headings, "sex", "age"],
            [[*row, rng.choice("FM"), rng.randint(40, 60)] for row in rows],
        )
    text = io.StringIO()
    writer = csv.writer(text, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"]))
    title_rows = [["Étude 7"], []] if rng.randint(0, 1) else []
    writer.writerows([*title_rows, list(map(rng.choice([str, str.upper]), headings)), *rows])
    Path("data", path).write_bytes(
        text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    )


def write_cohort(rng):
    """Write a random cohort, and return its cases and the format of its folds."""
    template = rng.choice(NAME_TEMPLATES)
    split_form = rng.choice(["directories", "column", "held-out rows", "lists", "json", "patient column"])
    fold_form = rng.choice(["none", "column", "lists"])
    cases = generate_cases(rng, template, split_form == "directories")
    path_formatters = [lambda path: path, lambda path: "D:\\x\\" + path.replace("/", "\\").upper()]
    if len({Path(case.image).stem for case in cases}) == len(cases):
        path_formatters += [lambda path: Path(path).name, lambda path: Path(path).stem.lstrip("0")]
    format_path = rng.choice(path_formatters)
    if "serial" in template or split_form == "patient column" or rng.random() < 0.3:
        headings = ["image", rng.choice(["PID", "Patient No", "subject_id"])]
        write_table(
            rng, "people.csv", headings, [(format_path(case.image), f"Q{case.patient}") for case in cases]
        )
    names_by_split = {}
    for case in cases:
        names_by_split.setdefault(case.split, []).append(format_path(case.image))
    if split_form == "patient column":
        write_table(
            rng, "parts.csv", ["patient", "set"], sorted({(f"Q{case.patient}", case.split) for case in cases})
        )
    elif split_form in ("column", "held-out rows"):
        rows = [
            (format_path(case.image), case.split.title())
            for case in cases
            if split_form == "column" or case.split != "train"
        ]
        write_table(rng, "parts.csv", ["file", "split"], rows)
    elif split_form == "json":
        write_text_file("data/parts.json", names_by_split)
    elif split_form == "lists":
        for split, names in names_by_split.items():
            write_text_file(f"data/lists/{split}.txt", "\n".join(names))
    training_cases = [case for case in cases if case.split == "train"]
    if fold_form == "column":
        write_text_file(
            "data/cv.csv", "image,fold\n" + "".join(f"{case.image},{case.fold}\n" for case in training_cases)
        )
    for index in range(3) if fold_form == "lists" else ():
        for split in ("train", "val"):
            listed_paths = (case.image for case in training_cases if (case.fold == index) == (split == "val"))
            write_text_file(f"data/fold{index}_{split}.txt", "\n".join(listed_paths))
    return cases, fold_form


def check_output(cases, fold_form):
    header, records = read_manifest()
    cases_by_image = {case.image: case for case in cases}
    sources = {
        record["id"]: [cases_by_image[header["cases"][case_id]["images"][0]] for case_id in record["sources"]]
        for record in records
    }
    id_by_path = {record["images"][0]["path"]: record["id"] for record in records}
    sample_ids = {record["id"] for record in records if record["steps"]}
    assert sample_ids and all(case.split == "train" for case_id in sample_ids for case in sources[case_id])

    def check_fold(train, val, allows_samples=False):
        train_patients, val_patients = (
            {case.patient for case_id in names for case in sources[case_id]} for names in (train, val)
        )
        assert train_patients and val_patients and train_patients.isdisjoint(val_patients)
        assert all(case.split == "train" for case_id in train for case in sources[case_id])
        assert allows_samples or sample_ids.isdisjoint(val)

    has_own_validation = fold_form == "none" and any(case.split == "val" for case in cases)
    for index, fold in enumerate([] if has_own_validation else read_splits()):
        check_fold(fold["train"], fold["val"])
        assert fold_form == "none" or {sources[case_id][0].fold for case_id in fold["val"]} == {index % 3}
    for index in range(3) if fold_form == "lists" else ():
        paths = (Path(f"out/fold{index}_{split}.txt").read_text().split() for split in ("train", "val"))
        check_fold(*([id_by_path[path] for path in fold_paths] for fold_paths in paths))
    if fold_form == "column":
        folds = {
            id_by_path[path]: int(fold)
            for path, fold in csv.reader(Path("out/cv.csv").read_text().split()[1:])
        }
        assert sample_ids <= folds.keys()
        for index in range(3):
            check_fold(
                *(
                    [case_id for case_id in folds if (folds[case_id] == index) == is_val]
                    for is_val in (False, True)
                ),
                allows_samples=True,
            )
    if Path("out/parts.json").exists():
        assert len(json.loads(Path("out/parts.json").read_text())["train"]) == sum(
            "origins" in record for record in records
        )


@pytest.mark.parametrize("first_seed", range(0, 4 * COHORTS_PER_TEST, COHORTS_PER_TEST))
def test_random_cohort_has_no_leakage_or_is_rejected(first_seed, tmp_path, monkeypatch):
    errors = []
    for seed in range(first_seed, first_seed + COHORTS_PER_TEST):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        cases, fold_form = write_cohort(random.Random(seed))
        try:
            augctl.carvemix("data", "out", copies=1, method="cutmix", jobs=1, notify=print)
        except augctl.DataError as error:
            errors.append((seed, str(error)))
            continue
        check_output(cases, fold_form)
        assert augctl.verify("out", notify=print) == []
    assert len(errors) <= 1, errors  # Rejecting every cohort would also leak nothing.
