"""Fold assignment, user-specified folds, and their stability in chained runs and reruns."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_manifest, read_splits, write_random_case, write_random_dataset, write_text_file
from sklearn.model_selection import KFold

RIGID_OPTIONS = ("-r", "rigid", "-n", 2)


def read_origins(*output_directories):
    """Return each case's originals, computed only from the manifests' `sources`."""
    origins = {}
    for output_directory in output_directories:
        for record in read_manifest(output_directory)[1]:
            origins[record["id"]] = set().union(
                *(origins.get(source, {source}) for source in record["sources"])
            )
    return origins


@pytest.mark.parametrize("case_count", [5, 7, 13])
def test_default_folds_match_nnunet_kfold(run_cli, case_count):
    run_cli("expand", write_random_dataset(case_count, ".png"), "out", *RIGID_OPTIONS)
    case_ids = np.sort([f"c{index}" for index in range(case_count)])
    for fold, (train, val) in zip(
        read_splits(), KFold(5, shuffle=True, random_state=12345).split(case_ids), strict=True
    ):
        assert fold["val"] == case_ids[val].tolist()
        assert fold["train"] == sorted(
            case_id + tag for case_id in case_ids[train] for tag in ("", "_aug001", "_aug002")
        )


def test_lineage_and_patients_propagate_through_chained_runs(run_cli):
    for index in range(14):
        write_random_case(
            f"data/images/p{index // 2}-{index}.png", f"data/labels/p{index // 2}-{index}.png", index
        )
    run_cli("expand", "data", "first", *RIGID_OPTIONS, "--group-by", r"(p\d+)-")
    run_cli("carvemix", "first", "second", "-n", 1, "--lesion-labels", 1)
    run_cli("expand", "second", "third", "-r", "rigid", "-n", 1)
    patients = {
        case_id: {origin.split("-")[0] for origin in origins}
        for case_id, origins in read_origins("first", "second", "third").items()
    }
    assert all(len(case_patients) == 2 for case_id, case_patients in patients.items() if "mix" in case_id)
    for fold, first_fold in zip(read_splits("third"), read_splits("first"), strict=True):
        val_patients = {case_id.split("-")[0] for case_id in fold["val"]}
        assert fold["val"] == first_fold["val"] and len(fold["val"]) == 2 * len(val_patients)
        assert fold["train"] == sorted(
            case_id for case_id in patients if not patients[case_id] & val_patients
        )
    run_cli("verify", "third")


@pytest.mark.parametrize("splits_path", ["data/splits_final.json", "mine.json"])
def test_user_folds_are_kept_and_every_mix_is_in_a_training_set(run_cli, splits_path):
    halves = ["c0", "c1", "c2"], ["c3", "c4", "c5"]
    write_random_dataset(6)
    write_text_file(
        splits_path, [{"train": halves[0], "val": halves[1]}, {"train": halves[1], "val": halves[0]}]
    )
    options = ["--splits", splits_path] if splits_path == "mine.json" else []
    assert "repeated" in run_cli("carvemix", "data", "out", "-n", 3, *options).err
    assert [fold["val"] for fold in read_splits()] == [halves[1], halves[0]] * 2 + [halves[1]]
    assert {name for fold in read_splits() for name in fold["train"]} == {
        record["id"] for record in read_manifest()[1]
    }


def test_user_folds_with_patient_leakage_are_repaired_and_unknown_ids_rejected(run_cli):
    write_text_file(write_random_dataset(3) / "splits_final.json", [{"train": ["c0", "c1"], "val": ["c2"]}])
    write_random_case("data/images/c2b.nii.gz", "data/labels/c2b.nii.gz")
    write_text_file("data/splits_final.json", [{"train": ["c0", "c2b"], "val": ["c2"]}])
    stderr = run_cli("expand", "data", "out", *RIGID_OPTIONS, "--group-by", r"c\d").err
    assert "same patient" in stderr and "does not list c1" in stderr
    assert read_splits()[0]["train"] == ["c0", "c0_aug001", "c0_aug002"]
    write_text_file("data/splits_final.json", [{"train": ["c0"], "val": ["zz"]}])
    assert "zz" in run_cli("expand", "data", "o2", status=1).err


@pytest.mark.parametrize(
    "template", ["p{0}_slice00{1}", "Patient{0}_view{1}", "Image_0{0}{2}", "sub-{0}_ses-{1}"]
)
def test_folds_are_grouped_by_patient_in_case_name(run_cli, template):
    cases = [[template.format(patient, index, "LR"[index]) for index in (0, 1)] for patient in range(5)]
    for case in np.ravel(cases):
        write_random_case(f"data/images/{case}.png", f"data/labels/{case}.png")
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert sorted(fold["val"] for fold in read_splits()) == cases


def test_few_patients_repeat_folds_and_one_patient_has_none(run_cli):
    assert "repeated" in run_cli("expand", write_random_dataset(3), "out", *RIGID_OPTIONS).err
    assert len(read_splits()) == 5 and all(len(fold["val"]) == 1 for fold in read_splits())
    assert (
        "warning: one patient"
        in run_cli("expand", write_random_dataset(1, root="one"), "alone", *RIGID_OPTIONS, "-q").err
    )
    assert not Path("alone/splits_final.json").exists()


def test_rerun_keeps_patient_folds(run_cli):
    run_cli("expand", write_random_dataset(7, ".png"), "out", *RIGID_OPTIONS)
    first_splits = read_splits()
    run_cli("expand", write_random_dataset(10, ".png"), "out", *RIGID_OPTIONS)
    assert all(
        set(old_fold["val"]) <= set(new_fold["val"]) and len(new_fold["val"]) == 2
        for old_fold, new_fold in zip(first_splits, read_splits(), strict=True)
    )


def test_folds_list_originals_with_no_originals_option(run_cli):
    run_cli("expand", write_random_dataset(5), "with", *RIGID_OPTIONS)
    run_cli("expand", "data", "out", *RIGID_OPTIONS, "--no-originals")
    assert read_splits() == read_splits("with") and not Path("out/images/c0.nii.gz").exists()


def test_samples_without_manifest_do_not_leak(run_cli):
    run_cli("expand", write_random_dataset(5), "first", *RIGID_OPTIONS)
    run_cli("carvemix", "data", "mixes", "-n", 1)
    for out in ("first", "mixes"):
        for directory in ("images", "labels"):
            shutil.copytree(f"{out}/{directory}", f"data/{directory}", dirs_exist_ok=True)
    assert "no manifest records the donors" in run_cli("expand", "data", "out", *RIGID_OPTIONS).err
    for fold in read_splits():
        [val] = fold["val"]
        assert not any(name.startswith(val) or "mix" in name for name in fold["train"])


def test_verify_reports_leaking_fold(run_cli):
    run_cli("carvemix", write_random_dataset(5), "out", "-n", 1)
    folds = read_splits()
    mix = next(record for record in read_manifest()[1] if record["steps"])
    fold_index = next(index for index, fold in enumerate(folds) if fold["val"] == mix["sources"][1:])
    folds[fold_index]["train"].append(mix["id"])
    Path("out/splits_final.json").write_text(json.dumps(folds))
    assert f"fold {fold_index} leaks: it trains on {mix['id']}" in run_cli("verify", "out", status=1).out


def test_summary_warns_of_stale_nnunet_splits(run_cli, monkeypatch):
    monkeypatch.setenv("nnUNet_preprocessed", "pre")
    write_text_file("pre/Dataset001_A/splits_final.json", "[]")
    assert (
        "contains other folds"
        in run_cli(
            "expand", write_random_dataset(5), "Dataset001_A", *RIGID_OPTIONS, "--layout", "nnunet"
        ).err
    )
