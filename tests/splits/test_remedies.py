"""Each remedy of a stop or a warning about splits is applied as printed, and has its stated effect."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_manifest, read_splits, write_case_arrays, write_random_case, write_text_file
from remedies import get_stop, list_runnable_remedies, to_arguments
from scipy import ndimage

import augctl
from augctl.core.remedies import format_remedy
from augctl.core.reports import RemedyWarning

CASE_IDS = ("c0", "c1", "c2", "c3")
SEPARATE_FOLDS = "c0 | c1 | c2 | c3"


def write_cases(*paths):
    """Write a case for each of `paths`, in which `{}` is the directory of the images or the masks."""
    for path in paths:
        write_random_case(*(f"data/{path.format(role)}.png" for role in ("images", "masks")))


def make_directory_writer(directories, names, *other_paths):
    paths = [f"{directory}/{{}}/{name}" for directory in directories for name in names]
    return lambda: write_cases(*paths, *other_paths)


def make_document_writer(documents, case_ids=CASE_IDS):
    def write_dataset():
        write_cases(*(f"{{}}/{case_id}" for case_id in case_ids))
        for path, content in documents.items():
            write_text_file(f"data/{path}", content)

    return write_dataset


def make_texture_writer(**seeds):
    """Return a writer of a case for each keyword. Cases with equal seeds are duplicates."""

    def write_dataset():
        for name, seed in seeds.items():
            texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(64, 64)), 2)
            image = np.clip(130 + 25 * texture / texture.std(), 0, 255).astype(np.uint8)
            write_case_arrays(image, np.pad(np.ones((8, 8), np.uint8), 28), ".png", name)

    return write_dataset


def format_table(headings, *rows):
    return "\n".join([f"id,{headings}", *map(",".join, zip(CASE_IDS, rows, strict=True))])


def summarize_output():
    """Return the distinct validation sets of out/, followed by `-` and its held-out cases, if it has any."""
    folds = read_splits() if Path("out/splits_final.json").exists() else []
    summary = " | ".join(sorted({" ".join(sorted(fold["val"])) for fold in folds}))
    held_out_ids = sorted(read_manifest()[0]["held_out"])
    return f"{summary} - {' '.join(held_out_ids)}" if held_out_ids else summary


# By name: part of the message, a function that writes data/, and the expected summary after each remedy.
STOPS = {
    "recurring numbers": (
        "patient level is ambiguous",
        make_directory_writer(("east", "west"), (1, 2)),
        [
            "east_1 east_2 | west_1 west_2",
            "east_1 west_1 | east_2 west_2",
            "east_1 | east_2 | west_1 | west_2",
        ],
    ),
    "recurring words": (
        "patient level is ambiguous",
        make_directory_writer(("e", "w"), ("ann", "bob")),
        ["e_ann e_bob | w_ann w_bob", "e_ann w_ann | e_bob w_bob", "e_ann | e_bob | w_ann | w_bob"],
    ),
    "recurring numbers, and a case outside the directories": (
        "patient level is ambiguous",
        make_directory_writer(("east", "west"), (1, 2), "{}/x"),
        ["east_1 | east_2 | west_1 | west_2 | x"],
    ),
    "repeated ids": (
        "may be group ids",
        make_document_writer({"a.csv": "id,Proband\na,K1\nb,K1\nc,K2\nd,K2\ne,K3"}, "abcde"),
        ["a b | c d | e", "a | b | c | d | e"],
    ),
    "a split name in a note": (
        "contains the split names test",
        make_document_writer({"a.csv": format_table("note", "", "blurred", "small", "test")}),
        [" - c1 c2 c3", SEPARATE_FOLDS],
    ),
    "three split columns": (
        "holds out cases that",
        make_document_writer(
            {
                "a.csv": format_table(
                    "split,subset,set", *["train,train,train"] * 2, "train,test,train", "train,train,test"
                )
            }
        ),
        ["c0 | c1 - c2 c3", SEPARATE_FOLDS],
    ),
    "three key columns": (
        "key column is ambiguous",
        make_document_writer(
            {"a.csv": "id,case,image,split\n11,12,13,train\n12,13,11,train\n13,11,12,test"}, (11, 12, 13)
        ),
        ["11 | 12 - 13", "12 | 13 - 11", "11 | 13 - 12"],
    ),
    "three unusable documents": (
        "it may specify held-out cases",
        make_document_writer(
            {
                "a.csv": "id,split\nx,train\ny,test\n",
                "split.json": '{"test": ["c1"',
                "folds.json": [CASE_IDS[:2], CASE_IDS[2:]],
            }
        ),
        [SEPARATE_FOLDS],
    ),
    "numbered splits": (
        "no case is known to be for training",
        make_document_writer({"a.csv": format_table("split", *"0011")}),
        ["c0 | c1 - c2 c3", "c2 | c3 - c0 c1"],
    ),
    "three fold sets": (
        "specify different folds",
        make_document_writer(
            {
                "a.csv": format_table("fold", *"0011"),
                "b.csv": format_table("fold", *"0101"),
                "splits_final.json": [{"train": ["c1", "c2"], "val": ["c0", "c3"]}],
            }
        ),
        ["c0 c3", "c0 c1 | c2 c3", "c0 c2 | c1 c3"],
    ),
    "a held-out row with the name of a sample": (
        "a.csv leaks",
        make_document_writer({"a.csv": format_table("split", *["train"] * 4) + "\nc0_aug001,test"}),
        [SEPARATE_FOLDS],
    ),
    "one patient": (
        "there are no folds",
        make_texture_writer(patient1_a=0, patient1_b=1),
        ["patient1_a | patient1_b", ""],
    ),
    "one image": ("there are no folds", make_texture_writer(a=0, b=0), ["a | b", ""]),
    "one patient and one image": (
        "there are no folds",
        make_texture_writer(patient1_a=0, patient1_b=0),
        ["patient1_a | patient1_b", ""],
    ),
}
WARNINGS = {
    "an unknown split": (
        "unknown split 'extra'",
        make_document_writer({"a.csv": format_table("split", "train", "train", "extra", "test")}),
        ["c0 | c1 | c2 - c3"],
    ),
    "an unknown JSON key, and an unlisted case": (
        "lists them under 'extra'",
        make_document_writer({"split.json": {"train": ["c0", "c1"], "extra": ["c2"]}}),
        ["c0 | c1 | c2 - c3", "c0 | c1 | c3 - c2"],
    ),
    "a directory beside train": (
        "next to train/",
        make_directory_writer(["train"], "ab", "more/{}/c"),
        ["a | b | more_c"],
    ),
    "an unsupported document": (
        "splits.yaml is not used",
        make_document_writer({"splits.yaml": "test: [c0]"}),
        [SEPARATE_FOLDS],
    ),
    "few directories": (
        "are treated as patients",
        make_directory_writer(["east"], "abc", "west/{}/d", "west/{}/e"),
        ["east_a | east_b | east_c | west_d | west_e"],
    ),
}


def check_remedies(run_cli, remedies, expected_summaries, layout="same"):
    summaries = []
    for remedy in remedies:
        shutil.rmtree("out", ignore_errors=True)
        options = ("-r", "rigid", "-n", 1, "--layout", layout, *to_arguments(remedy))
        assert format_remedy(remedy) not in run_cli("expand", "data", "out", *options).err
        run_cli("verify", "out")
        summaries.append(summarize_output())
    assert summaries == expected_summaries


@pytest.mark.parametrize("name", STOPS)
def test_each_remedy_of_a_stop_gives_its_splits(run_cli, name):
    cause, write_dataset, expected_summaries = STOPS[name]
    write_dataset()
    layout = "nnunet" if "no folds" in cause else "same"
    error = get_stop(augctl.expand, "data", layout=layout, notify=print)
    assert cause in str(error) and all(format_remedy(remedy) in str(error) for remedy in error.remedies)
    check_remedies(run_cli, list_runnable_remedies(error), expected_summaries, layout)


@pytest.mark.parametrize("name", WARNINGS)
def test_remedy_of_each_warning_gives_its_splits(run_cli, name):
    cause, write_dataset, expected_summaries = WARNINGS[name]
    write_dataset()
    notices = augctl.expand("data", "out", copies=1, dry_run=True, notify=print).notices
    warnings = [notice for notice in notices if isinstance(notice, RemedyWarning)]
    assert cause in warnings[0].text
    check_remedies(run_cli, [warning.remedy for warning in warnings], expected_summaries)
