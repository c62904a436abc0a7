"""Splits and patients from tables, lists and directories. Ambiguous cases are not trained on."""

import json
from pathlib import Path

import openpyxl
import pytest
from helpers import read_manifest, write_random_case, write_text_file
from remedies import get_stop, to_arguments

import augctl
from augctl.core import limits

RIGID_OPTIONS = ("-r", "rigid", "-n", 1)
CASE_IDS = [f"c{index:02}" for index in range(12)]


def write_cases(names, template="{role}/{name}"):
    for name in names:
        write_random_case(
            *(f"data/{template.format(role=role, name=name)}.png" for role in ("images", "masks"))
        )


def write_table(headings, rows, path="meta.csv"):
    write_text_file(
        f"data/{path}", "".join(",".join(map(str, row)) + "\n" for row in (headings, *rows) if row)
    )


def list_training_ids(**keywords):
    return [case["id"] for case in augctl.inspect("data", **keywords)["cases"] if case["split"] == "train"]


def list_groups(**keywords):
    groups = {}
    for case in augctl.inspect("data", **keywords)["cases"]:
        groups.setdefault(*case["patients"], []).append(case["id"])
    return sorted(groups.values())


DOCUMENTS_HOLDING_OUT_LAST_FOUR = {
    "an unknown word": {
        "cases.csv": "case,split\n"
        + "".join(f"{case_id},{'train' if case_id < 'c08' else 'holdout'}\n" for case_id in CASE_IDS)
    },
    "only the test cases": {
        "cases.csv": "case,split\n" + "".join(f"{case_id},test\n" for case_id in CASE_IDS[8:])
    },
    "only the training cases": {"train.txt": "\n".join(CASE_IDS[:8])},
    "blank cells": {
        "a.csv": "id,set\n"
        + "".join(f"{case_id},{'Train' if case_id < 'c08' else ''}\n" for case_id in CASE_IDS)
    },
    "any heading": {
        "a.csv": "Bild;Zweck\n"
        + "".join(f"{case_id};{'train' if case_id < 'c08' else 'test'}\n" for case_id in CASE_IDS)
    },
    "no heading": {
        "a.tsv": "".join(f"{case_id}\t{'train' if case_id < 'c08' else 'test'}\n" for case_id in CASE_IDS)
    },
    "a flag": {"a.csv": "id,is_test\n" + "".join(f"{case_id},{case_id >= 'c08'}\n" for case_id in CASE_IDS)},
    "subset beside split": {
        "a.csv": "id,subset,split\n"
        + "".join(f"{case_id},train,{'train' if case_id < 'c08' else 'test'}\n" for case_id in CASE_IDS)
    },
    "a column for each split": {
        "a.csv": "train,test\n"
        + "".join(
            f"{train_id},{test_id}\n"
            for train_id, test_id in zip(CASE_IDS[:8], CASE_IDS[8:] + [""] * 4, strict=True)
        )
    },
    "a table of pairs for each split": {
        f"{split}.csv": "image,mask\n"
        + "".join(f"images/{case_id}.png,masks/{case_id}.png\n" for case_id in ids)
        for split, ids in (("train", CASE_IDS[:8]), ("test", CASE_IDS[8:]))
    },
    "lists that conflict": {"train.txt": "\n".join(CASE_IDS[:9]), "test_ids.txt": "\n".join(CASE_IDS[8:])},
    "tables that conflict": {
        f"v{version}.csv": "id,split\n"
        + "".join(f"{case_id},{'test' if case_id in ids else 'train'}\n" for case_id in CASE_IDS)
        for version, ids in enumerate((CASE_IDS[8:10], CASE_IDS[10:]))
    },
    "one line": {"test.txt": ",".join(CASE_IDS[8:])},
    "Windows paths": {
        "lists/test.txt": "".join(f"C:\\study\\images\\{case_id.upper()}.JPG\r\n" for case_id in CASE_IDS[8:])
    },
    "no leading zeros": {"holdout.txt": "c8\nc9\nc10\nc11\n"},
    "only numbers": {"test.txt": "8\n9\n10\n11\n"},
    "a JSON mapping": {"a.json": {case_id: "train" if case_id < "c08" else "test" for case_id in CASE_IDS}},
    "JSON records": {
        "a.json": [
            {"case_id": case_id, "split": "train" if case_id < "c08" else "test"} for case_id in CASE_IDS
        ]
    },
    "an unknown JSON key": {"a.json": {"train": CASE_IDS[:8], "challenge": CASE_IDS[8:]}},
    "a test key in folds": {
        "splits_final.json": [{"train": CASE_IDS[:6], "val": CASE_IDS[6:8], "test": CASE_IDS[8:]}]
    },
    "patients from another table": {
        "people.csv": "file,PID\n"
        + "".join(f"{case_id}.png,K{index // 2}\n" for index, case_id in enumerate(CASE_IDS)),
        "split.json": {"test": ["K4", "K5"]},
    },
}


@pytest.mark.parametrize("name", DOCUMENTS_HOLDING_OUT_LAST_FOUR)
def test_each_document_format_holds_cases_out_in_chained_runs(run_cli, name):
    write_cases(CASE_IDS)
    for path, content in DOCUMENTS_HOLDING_OUT_LAST_FOUR[name].items():
        write_text_file(f"data/{path}", content)
    for data, out in (("data", "out"), ("out", "next")):
        run_cli("carvemix", data, out, *RIGID_OPTIONS, "--lesion-labels", 1)
        assert {origin for record in read_manifest(out)[1] for origin in record.get("origins", ())} == {
            *CASE_IDS[:8]
        }
        run_cli("verify", out)


def test_training_key_includes_ambiguous_cases_in_a_rerun_and_a_chained_run(run_cli):
    write_cases(CASE_IDS)
    write_text_file("data/cases.csv", DOCUMENTS_HOLDING_OUT_LAST_FOUR["an unknown word"]["cases.csv"])
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert list_training_ids() == CASE_IDS[:8]
    write_text_file("data/augctl.toml", 'training = "*"')
    assert "would no longer be held out" in run_cli("expand", "data", "out", *RIGID_OPTIONS, status=1).err
    run_cli("expand", "data", "out", *RIGID_OPTIONS, "--overwrite")
    run_cli("expand", "out", "next", *RIGID_OPTIONS)
    assert len(read_manifest("next")[1]) == 48


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (
            "split.csv",
            "patient,split\n"
            + "".join(f"patient{patient},{'train' if patient < 5 else 'test'}\n" for patient in range(1, 7)),
        ),
        ("split.csv", "Patient No,split\n5,test\n6,test\n"),
        ("split.json", {"test": ["Patient05", "Patient06"]}),
        ("test.txt", "patient5\npatient6\n"),
    ],
)
def test_split_can_list_patients(path, content):
    write_cases(f"patient{patient}_slice{index}" for patient in range(1, 7) for index in range(3))
    write_text_file(f"data/{path}", content)
    assert {name[7] for name in list_training_ids()} == {*"1234"}


def test_misspelled_test_case_warns(run_cli):
    write_cases(CASE_IDS)
    write_text_file("data/test.txt", "c11\nc1O\n")
    assert (
        "test.txt holds out c1O, which DATA does not contain"
        in run_cli("expand", "data", "out", *RIGID_OPTIONS, "-q").err
    )


def test_participants_table_gets_no_sample_rows(run_cli):
    for index in range(1, 5):
        write_random_case(
            *(f"data/sub-0{index}/anat/sub-0{index}_{suffix}.nii.gz" for suffix in ("T1w", "mask"))
        )
    write_text_file(
        "data/participants.tsv",
        "participant_id\tsplit\nsub-01\ttest\n" + "".join(f"sub-0{index}\ttrain\n" for index in (2, 3, 4)),
    )
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert read_manifest()[0]["held_out"].keys() == {"sub-01"}
    assert Path("out/participants.tsv").read_text() == Path("data/participants.tsv").read_text()


def test_index_column_is_not_chosen_as_key():
    write_cases(range(20))
    order = sorted(range(20), key=str)
    for suffix in (".png", ""):
        rows = [
            (row_index, f"{case_number}{suffix}", "test" if case_number > 15 else "train")
            for row_index, case_number in enumerate(order)
        ]
        write_table(("", "image", "split"), rows)
        assert sorted(map(int, list_training_ids())) == [*range(16)]


@pytest.mark.parametrize(
    "heading", ["Patient No", "PID", "patientID", "Subject #", "TCIA patient ID", "Study UID"]
)
@pytest.mark.parametrize("file_format", ["cp1252", "utf-16", "utf-8-sig", "xlsx"])
def test_spreadsheet_exports_give_patient_groups(heading, file_format):
    write_cases(f"{index:03}" for index in range(1, 19))
    rows = [("Größen der Studie",), (), ("Image", heading, "Size")]
    rows += [(index, f"Pä{index % 6}", index / 7) for index in range(1, 19)]
    if file_format == "xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save("data/cases.xlsx")
    else:
        delimiter = "\t" if file_format == "utf-16" else ";"
        text = "".join(delimiter.join(map(str, row)).replace(".", ",") + "\r\n" for row in rows)
        Path("data/cases.csv").write_bytes(text.encode(file_format))
    assert list_groups() == [[f"{index:03}" for index in range(first, 19, 6)] for first in range(1, 7)]


def test_names_match_in_either_unicode_normalization():
    write_cases(["a\u0308a", "bb", "cc"])
    write_text_file("data/test.txt", "\u00c4A\n")
    assert list_training_ids() == ["bb", "cc"]


def test_video_and_patient_groups_are_merged():
    write_cases(CASE_IDS)
    videos, patients = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5], [0, 1, 1, 2, 3, 3, 3, 3, 4, 4, 5, 6]
    write_table(("image", "video_id", "patient_id"), zip(CASE_IDS, videos, patients, strict=True))
    assert list_groups() == [CASE_IDS[:4], CASE_IDS[4:8], CASE_IDS[8:10], CASE_IDS[10:]]
    assert len(list_groups(group_by=".*")) == 12


def test_table_merges_patient_directories():
    write_cases([f"rec{patient}/{index}" for patient in range(4) for index in "ab"])
    write_table(("file", "study"), [("rec0/a.png", "S1"), ("rec1/b.png", "S1"), ("rec2/a.png", "S2")])
    assert list(map(len, list_groups())) == [4, 2, 2]


def test_merged_cells_and_per_patient_study_numbers_group_by_patient():
    write_cases(CASE_IDS)
    write_table(
        ("id", "patient"),
        [(case_id, "" if index % 3 else f"K{index}") for index, case_id in enumerate(CASE_IDS)],
    )
    expected = [CASE_IDS[start : start + 3] for start in range(0, 12, 3)]
    assert list_groups() == expected
    write_table(
        ("id", "patient", "study"),
        [(case_id, index // 3, index % 3 + 1) for index, case_id in enumerate(CASE_IDS)],
    )
    assert list_groups() == expected


def test_held_out_row_without_file_excludes_its_patient():
    write_cases(CASE_IDS[:4])
    rows = [(name, index // 2, "train") for index, name in enumerate(CASE_IDS[:4])]
    write_table(("id", "patient", "split"), [*rows, ("c09", 1, "test")])
    assert augctl.inspect("data")["held_back"] == CASE_IDS[2:4]


def test_json_object_maps_patients_to_cases():
    write_cases(CASE_IDS[:4])
    write_text_file("data/a.json", {"P1": CASE_IDS[:2], "P2": CASE_IDS[2:4]})
    assert list_groups() == [CASE_IDS[:2], CASE_IDS[2:4]]


def test_held_out_directory_is_detected_without_training_sibling():
    write_cases(CASE_IDS[:8], "main/{role}/{name}")
    write_cases(CASE_IDS[8:], "hold_out/{role}/{name}")
    assert [name[-3:] for name in list_training_ids()] == CASE_IDS[:8]


def test_attribute_columns_do_not_define_groups():
    write_cases(CASE_IDS)
    headings = ("id", "sex", "grade", "scanner", "Alter", "weight", "finding", "Patient Age", "study")
    rows = [
        (
            case_id,
            "FM"[index % 2],
            index // 3,
            f"S{index % 4}",
            [61, 47, 61, 52, 70, 47][index % 6] + index // 9,
            70.5 + index // 2,
            "abc"[index % 3],
            index // 2,
            "BUSI",
        )
        for index, case_id in enumerate(CASE_IDS)
    ]
    write_table(headings, rows)
    assert len(list_groups()) == 12
    assert any("meta.csv" in note for note in augctl.inspect("data")["notes"])


def test_patient_in_both_splits_is_excluded_for_leakage(run_cli):
    write_cases(CASE_IDS[:8], "train/{role}/{name}")
    write_cases(CASE_IDS[8:], "test/{role}/{name}")
    write_table(("name", "patient ID"), zip(CASE_IDS, [1, 1, 2, 2, 3, 4, 5, 6, 1, 2, 7, 8], strict=True))
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert [record["sources"] for record in read_manifest()[1] if record["steps"]] == [
        [name] for name in CASE_IDS[4:8]
    ]


@pytest.mark.parametrize(
    ("template", "directories", "group_sizes"),
    [
        ("{role}/DIRECTORY/Study-000{name}_DIRECTORY", ["ADC", "T2"], [2] * 6),
        ("DIRECTORY_{role}/case00{name}", ["fixed", "moving"], [2] * 6),
        ("DIRECTORY/{role}/{name}", ["t1", "t2", "flair"], [3] * 6),
        ("DIRECTORY/{role}/case{name}", ["arterial", "venous"], [2] * 6),
        ("visitDIRECTORY/{role}/{name}", ["1", "2"], [2] * 6),
        ("DIRECTORY/{role}/slice{name}", ["anna", "bert"], [6] * 2),
        ("DIRECTORY/{role}/{name}", ["CT1", "CT2"], [6] * 2),
        ("DIRECTORY/{role}/{name}", ["t1", "t2", "t1w", "t2w", "flair", "adc", "dwi"], [7] * 6),
        ("pDIRECTORY/{role}/{name}", ["1", "2"], [6] * 2),
        ("DIRECTORY/{role}/{name}", ["benign", "malignant"], [1] * 12),
        ("DIRECTORY/{role}/patient{name}", ["site1", "site2"], [1] * 12),
    ],
)
def test_recurring_names_are_grouped_by_directory_role(template, directories, group_sizes):
    for directory in directories:
        write_cases(range(1, 7), template.replace("DIRECTORY", directory))
    assert list(map(len, list_groups())) == group_sizes


@pytest.mark.parametrize(
    ("test_patients", "expected_excluded_ids"),
    [((1, 2), []), ((2, 9), ["patient2_slice0", "patient2_slice1"])],
)
def test_patient_numbers_that_restart_per_split_do_not_link_cases(test_patients, expected_excluded_ids):
    for split, patients in (("train", range(1, 6)), ("test", test_patients)):
        write_cases(
            (f"patient{patient}_slice{index}" for patient in patients for index in (0, 1)),
            split + "/{role}/{name}",
        )
    assert augctl.inspect("data")["held_back"] == expected_excluded_ids


def make_dataset_writer(path, content):
    def write_dataset():
        write_cases(CASE_IDS)
        write_text_file(f"data/{path}", content)

    return write_dataset


def format_column(heading, cells):
    return f"id,{heading}\n" + "".join(f"{name},{cell}\n" for name, cell in zip(CASE_IDS, cells, strict=True))


def test_numeric_split_column_can_be_declared_as_folds():
    make_dataset_writer("a.csv", format_column("split", [0] * 8 + [1] * 2 + [2] * 2))()
    write_text_file("data/augctl.toml", 'columns = { Split = "fold" }')
    assert [case.id for case in augctl.open("data", notify=print).fold(2, "val")] == CASE_IDS[10:]


def test_empty_or_oversized_table_is_reported(run_cli, monkeypatch):
    make_dataset_writer("cases.csv", "\r\n")()
    assert "cases.csv is not used: it is empty" in run_cli("expand", "data", "out", *RIGID_OPTIONS, "-q").err
    write_text_file("data/cases.csv", "id,split\n" * 2**17 + "c01,test\n")
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 2**20)
    error = get_stop(augctl.expand, "data")
    assert "cases.csv: over the limit of 1 MB" in str(error)
    run_cli("inspect", "data", *to_arguments(*error.remedies))


def test_settings_and_logs_are_not_read_as_splits():
    write_cases(range(1, 9))
    write_text_file(
        "data/config.json", {"split": "train", "train": {"epochs": 3, "gpus": [1, 2]}, "val": {"every": 5}}
    )
    write_table(("epoch", "loss"), [(index, 1 / index) for index in range(1, 5)], "train_log.csv")
    write_text_file("data/notes.txt", "We test case 3 and\ntrain on the others.\n")
    coco = {"images": [{"id": index, "file_name": f"{index}.png", "width": 12} for index in range(1, 9)]}
    write_text_file(
        "data/coco.json",
        coco | {"annotations": [{"id": index, "image_id": index // 2 + 1} for index in range(12)]},
    )
    assert len(list_training_ids()) == len(list_groups()) == 8


def test_held_out_patterns_match_brackets_literally_and_ignore_sample_tags(run_cli):
    write_cases(["scan1", "scan[1]", "scan001", "scan002"])
    write_text_file("data/augctl.toml", 'held_out = ["scan[1]", "*002"]')
    run_cli("expand", "data", "out", "-r", "rigid", "-n", 2)
    run_cli("expand", "out", "next", *RIGID_OPTIONS)
    assert read_manifest("next")[0]["held_out"].keys() == {"scan[1]", "scan002"}


def test_unreadable_test_image_stops_run(run_cli):
    write_cases(CASE_IDS[:4], "train/{role}/{name}")
    write_text_file("data/test/images/broken.png", "not an image")
    error = get_stop(augctl.expand, "data")
    assert "broken.png" in str(error) and not Path("stopped").exists() and augctl.inspect("data")["problems"]
    run_cli("expand", "data", "out", *RIGID_OPTIONS, *to_arguments(*error.remedies))


def test_single_group_without_folds_warns(run_cli):
    write_cases(f"patient1_slice{index}" for index in range(4))
    assert "no folds" in run_cli("expand", "data", "plain", *RIGID_OPTIONS, "-q").err
    write_text_file("data/augctl.toml", "folds = false")
    assert "fold 'all' only" in run_cli("expand", "data", "all", *RIGID_OPTIONS, "--layout", "nnunet").err
    assert json.loads(Path("all/dataset.json").read_text())["numTraining"] == 8
