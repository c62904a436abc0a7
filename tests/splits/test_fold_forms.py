"""Every fold format in OUT is free of leakage as its consumer reads it, including after a rerun."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest
from helpers import (
    CELLS_DIRECTORY,
    REPOSITORY_ROOT,
    read_manifest,
    read_splits,
    run_until_crash,
    write_decathlon_task,
    write_random_case,
    write_random_dataset,
    write_text_file,
)
from remedies import get_stop, to_arguments

import augctl
from augctl.core.reports import RemedyWarning

RIGID_OPTIONS = ("-r", "rigid", "-n", 1)
FOLD_BY_CASE = {f"c{index}": index % 3 for index in range(9)}


def get_origins(out="out"):
    return {record["id"]: {*record.get("origins", ())} for record in read_manifest(out)[1]}


def list_fold_cases(index, is_val, folds=FOLD_BY_CASE):
    return [name for name, fold in folds.items() if (fold == index) == is_val]


def write_fold_lists(template, folds=FOLD_BY_CASE):
    for index in range(3):
        for split in ("train", "val"):
            write_text_file(
                "data/" + template.format(index, split),
                "\n".join(list_fold_cases(index, split == "val", folds)),
            )


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def check_fold(train, val, index, out="out"):
    origins = get_origins(out)
    assert sorted(val) == list_fold_cases(index, True) == read_splits(out)[index]["val"]
    assert sorted(train) == [name for name in sorted(origins) if origins[name].isdisjoint(val)]


@pytest.mark.parametrize("template", ["fold{}_{}.txt", "splits/{}/{}.csv", "{1}_cv{0}.lst"])
def test_fold_lists_are_rewritten_without_leakage(run_cli, template):
    write_random_dataset(9, ".png")
    write_fold_lists(template)
    for data, out in (("data", "out"), ("out", "next")):
        run_cli("carvemix", data, out, "-n", 2)
        for index in range(3):
            train, val = (
                Path(out, template.format(index, split)).read_text().split() for split in ("train", "val")
            )
            check_fold(train, val, index, out)
        run_cli("verify", out)


def test_json_folds_and_per_fold_columns_are_rewritten(run_cli):
    write_random_dataset(9, ".png")
    write_text_file(
        "data/cv.json",
        {
            f"fold_{index}": {"train": list_fold_cases(index, False), "test": list_fold_cases(index, True)}
            for index in range(3)
        },
    )
    rows = (
        f"{name}," + ",".join("val" if fold == index else "train" for index in range(3))
        for name, fold in FOLD_BY_CASE.items()
    )
    write_text_file("data/cv.csv", "\n".join(["id,fold1,fold2,fold3", *rows]))
    run_cli("carvemix", "data", "out", "-n", 2)
    for index, fold in enumerate(json.loads(Path("out/cv.json").read_text()).values()):
        check_fold(fold["train"], fold["test"], index)
        cells = {row["id"]: row[f"fold{index + 1}"] for row in read_rows("out/cv.csv")}
        check_fold(*([name for name in cells if cells[name] == split] for split in ("train", "val")), index)


@pytest.mark.parametrize("heading", ["image,label,fold", "id,kfold"])
def test_fold_column_restricts_donors_to_host_fold(run_cli, heading):
    write_random_dataset(9, ".png")
    row_template = "images/{0}.png,labels/{0}.png,{1}" if "label" in heading else "{0},{1}"
    write_text_file(
        "data/a.csv",
        "\n".join([heading, *(row_template.format(name, fold + 1) for name, fold in FOLD_BY_CASE.items())]),
    )
    run_cli("carvemix", "data", "out", "-n", 3)
    rows, origins = [list(row.values()) for row in read_rows("out/a.csv")], get_origins()
    assert len(rows) == 36
    assert [fold["val"] for fold in read_splits()[:3]] == [list_fold_cases(index, True) for index in range(3)]
    for row in rows:
        assert {FOLD_BY_CASE[origin] + 1 for origin in origins[Path(row[0]).stem]} == {int(row[-1])}


@pytest.mark.parametrize("form", ["directories", "lists of patients"])
def test_inherited_folds_restrict_donors_to_host_fold(run_cli, form):
    folds = {}
    for name, fold in FOLD_BY_CASE.items():
        for index in (0, 1):
            directory = f"fold{fold}/" if form == "directories" else ""
            stem = f"{directory}{name}_slice{index}"
            write_random_case(f"data/{stem}.png", f"data/{stem}_mask.png")
            folds[stem.replace("/", "_")] = fold
    if form != "directories":
        write_fold_lists("fold{}_{}.txt")
    run_cli("carvemix", "data", "out", "-n", 2)
    assert all(len({folds[origin] for origin in origins}) == 1 for origins in get_origins().values())
    assert {folds[name] for name in read_splits()[1]["val"]} == {1}
    run_cli("verify", "out")


def test_conflicting_fold_sets_are_rewritten_from_chosen_set(run_cli):
    write_random_dataset(9, ".png")
    other_folds = {name: index // 3 for index, name in enumerate(FOLD_BY_CASE)}
    write_fold_lists("fold{}_{}.txt", other_folds)
    write_text_file(
        "data/a.csv", "id,fold\n" + "".join(f"{name},{fold}\n" for name, fold in FOLD_BY_CASE.items())
    )
    remedies = get_stop(augctl.carvemix, "data").remedies
    for remedy, expected in zip(remedies, (FOLD_BY_CASE, other_folds), strict=True):
        run_cli("carvemix", "data", "out", "-n", 1, "--overwrite", *to_arguments(remedy))
        assert sorted(Path("out/fold1_val.txt").read_text().split()) == list_fold_cases(1, True, expected)
        assert read_splits()[1]["val"] == list_fold_cases(1, True, expected)
        assert all(int(row["fold"]) == expected[row["id"][:2]] for row in read_rows("out/a.csv"))
        run_cli("verify", "out")


def test_nested_folds_exclude_their_test_cases_from_training(run_cli):
    write_random_dataset(9, ".png")
    keys = ("train", "val", "test")
    nested_folds = [
        {key: list_fold_cases((index + offset) % 3, True) for offset, key in enumerate(keys)}
        for index in range(3)
    ]
    run_cli("carvemix", "data", "out", "-n", 2, "--splits", write_text_file("nested.json", nested_folds))
    for fold, expected in zip(read_splits(), nested_folds, strict=False):
        assert fold["test"] == expected["test"]
        assert set().union(*map(get_origins().get, fold["train"])) == {*expected["train"]}


def test_table_with_one_row_per_case_and_fold_is_read(run_cli):
    rows = (
        f"{name},{index},{'val' if fold == index else 'train'}"
        for index in range(3)
        for name, fold in FOLD_BY_CASE.items()
    )
    write_text_file(write_random_dataset(9, ".png") / "cv.csv", "\n".join(["id,fold,split", *rows]))
    run_cli("carvemix", "data", "out", "-n", 1)
    assert [fold["val"] for fold in read_splits()[:3]] == [list_fold_cases(index, True) for index in range(3)]


def test_fold_lists_keep_indices_when_one_fold_is_empty(run_cli):
    write_random_dataset(9, ".png")
    write_fold_lists("fold{}_{}.txt")
    run_cli("carvemix", "data", "out", "-n", 1, "--cases", "data/fold0_train.txt")
    assert sorted(Path("out/fold0_train.txt").read_text().split()) == sorted(get_origins())
    assert Path("out/fold1_val.txt").read_text().split() == list_fold_cases(1, True)


def test_nnunet_dataset_with_decathlon_list_keeps_samples_in_images_tr(run_cli):
    for name in FOLD_BY_CASE:
        write_random_case(f"data/imagesTr/{name}_0000.png", f"data/labelsTr/{name}.png")
    items = [{"image": f"./imagesTr/{name}.png", "label": f"./labelsTr/{name}.png"} for name in FOLD_BY_CASE]
    write_text_file(
        "data/dataset.json", {"labels": {"background": 0, "x": 1}, "file_ending": ".png", "training": items}
    )
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert (
        json.loads(Path("out/dataset.json").read_text())["numTraining"]
        == len([*Path("out/imagesTr").iterdir()])
        == 18
    )


def test_leaking_workbook_is_not_copied(run_cli):
    write_random_dataset(9, ".png")
    workbook = openpyxl.Workbook()
    for row in [
        ("id", "fold", "patient"),
        *((name, fold, f"K{index // 2}") for index, (name, fold) in enumerate(FOLD_BY_CASE.items())),
    ]:
        workbook.active.append(row)
    workbook.save("data/a.xlsx")
    assert "a.xlsx is not copied" in run_cli("expand", "data", "out", *RIGID_OPTIONS, "-q").err
    assert not Path("out/a.xlsx").exists()
    run_cli("verify", "out")


def test_decathlon_samples_are_separate_and_conversion_command_works(run_cli):
    message = run_cli("carvemix", write_decathlon_task(), "out", "-n", 2).err
    for path in ("imagesTr", "labelsTr", "dataset.json"):
        assert "mix" not in str([*Path("out", path).glob("*")])
        assert "mix" not in str(json.loads(Path("out/dataset.json").read_text())["training"])
    command = re.search(r"augctl (expand .*) &&", message)[1].replace("$nnUNet_raw", "raw")
    run_cli(*shlex.split(command))
    assert read_splits("raw/Dataset504_Hippocampus") == read_splits()
    assert len([*Path("raw/Dataset504_Hippocampus/imagesTr").iterdir()]) == 27


def test_verify_detects_leakage_in_every_format(run_cli):
    write_random_dataset(9, ".png")
    write_fold_lists("fold{}_{}.txt")
    run_cli("carvemix", "data", "out", "-n", 1)
    mix_id, origins = next(
        (name, case_origins)
        for name, case_origins in get_origins().items()
        if len({*map(FOLD_BY_CASE.get, case_origins)}) > 1
    )
    host_fold = FOLD_BY_CASE[mix_id[:2]]
    [donor] = origins - {mix_id[:2]}
    leaking_documents = {
        f"fold{FOLD_BY_CASE[donor]}_train.txt": f"{mix_id}\n",
        f"fold{host_fold}_val.txt": f"{mix_id}\n",
        "a.csv": "id,fold\n" + "".join(f"{name},{FOLD_BY_CASE[name[:2]]}\n" for name in get_origins()),
        "cases.csv": f"id,split\n{mix_id[:2]},holdout\n",
        "people.csv": "id,patient\n" + "".join(f"{name},K\n" for name in FOLD_BY_CASE),
        "b.json": json.dumps({"train": [mix_id], "test": [donor]}),
        "c.json": json.dumps(
            {"training": [{"image": f"images/{mix_id}.png", "label": f"labels/{mix_id}.png"}]}
        ),
    }
    for path, text in leaking_documents.items():
        shutil.copytree("out", "edited")
        write_text_file(f"edited/{path}", text)
        assert any(
            "leaks" in line and mix_id in line
            for line in run_cli("verify", "edited", status=1).out.splitlines()
        )
        shutil.rmtree("edited")


def test_replay_of_leaking_manifest_warns(run_cli):
    """Release 0.2.0 wrote this manifest, with fold lists that its donors ignore."""
    path = REPOSITORY_ROOT / "tests/output/manifests/format-2-leaking.jsonl"
    assert (
        "is rebuilt as it was recorded, but fold" in run_cli("replay", path, CELLS_DIRECTORY, "out", "-q").err
    )
    output = run_cli("verify", "out", status=1)
    assert "files match the manifest" in output.err and all(
        " leaks" in line for line in output.out.splitlines()
    )


@pytest.mark.parametrize(
    ("option", "content", "reason"),
    [
        ("--dataset", 'held_out = "c8"', "c8 would no longer be held out"),
        ("--splits", [{"train": [*FOLD_BY_CASE][:8], "val": ["c8"]}], "would move to another fold"),
    ],
)
def test_rerun_that_changes_splits_requires_overwrite(run_cli, option, content, reason):
    run_cli(
        "expand",
        write_random_dataset(9, ".png"),
        "out",
        *RIGID_OPTIONS,
        option,
        write_text_file("option", content),
    )
    assert reason in run_cli("expand", "data", "out", *RIGID_OPTIONS, status=1).err
    run_cli("verify", "out")
    run_cli("expand", "data", "out", *RIGID_OPTIONS, "--overwrite")


def test_rerun_does_not_train_on_cases_missing_from_split_table(run_cli):
    write_text_file(
        write_random_dataset(6, ".png") / "a.csv",
        "id,split\nc0,test\n" + "".join(f"c{index},train\n" for index in range(1, 6)),
    )
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    first_splits = read_splits()
    assert (
        "c6, c7 will not be trained on"
        in run_cli("expand", write_random_dataset(8, ".png"), "out", *RIGID_OPTIONS).err
    )
    assert read_splits() == first_splits


def test_different_dataset_with_same_ids_does_not_replace_output(run_cli):
    run_cli("expand", write_random_dataset(3, ".png"), "out", *RIGID_OPTIONS)
    for index in range(3):
        write_random_case(f"other/images/c{index}.png", f"other/labels/c{index}.png", index + 6)
    assert "another DATA" in run_cli("expand", "other", "out", *RIGID_OPTIONS, status=1).err


def test_interrupted_overwrite_leaves_no_stale_metadata(run_cli):
    command = (
        "carvemix",
        write_random_dataset(5),
        "out",
        "-n",
        1,
        "--layout",
        "nnunet",
        "-j",
        1,
        "--overwrite",
    )
    run_cli(*command)
    assert run_until_crash((*command, "--seed", 1), rename_count=5)
    assert not any(
        Path("out", name).exists() for name in ("dataset.json", "splits_final.json", "manifest.jsonl")
    )
    run_cli(*command, "--seed", 1)
    run_cli("verify", "out")


def test_preprocessed_nnunet_folds_cause_warning_without_changing_output(run_cli, monkeypatch):
    command = ("expand", write_decathlon_task(), "Dataset504_H", *RIGID_OPTIONS, "--layout", "nnunet")
    run_cli(*command[:2], "plain", *command[3:])
    monkeypatch.setenv("nnUNet_preprocessed", "pre")
    nnunet_folds = [
        {"train": list_fold_cases(index, False), "val": list_fold_cases(index, True)} for index in range(3)
    ]
    for name in ("Dataset004_Hippocampus", "Dataset504_H"):
        write_text_file(f"pre/{name}/splits_final.json", nnunet_folds)
    for _ in range(2):  # The second run finds OUT up to date.
        message = run_cli(*command, "-q").err
        assert "rm pre/Dataset504_H/splits_final.json && nnUNetv2_plan_and_preprocess -d 504" in message
    assert read_manifest("plain") == read_manifest("Dataset504_H")
    notices = augctl.expand(*command[1:3], recipe="rigid", copies=1, layout="nnunet", notify=print).notices
    [remedy] = (notice.remedy for notice in notices if isinstance(notice, RemedyWarning))
    message = run_cli(*command, "-q", *to_arguments(remedy)).err
    assert read_splits("Dataset504_H")[2]["val"] == nnunet_folds[2]["val"] and "for DATA" not in message
