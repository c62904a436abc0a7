"""Held-out patients are never trained on, and omitted cases do not appear in OUT."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    make_random_case,
    read_file_contents,
    read_manifest,
    read_splits,
    rewrite_as_format_1,
    write_random_case,
    write_random_dataset,
    write_text_file,
)

RIGID_OPTIONS = ("-r", "rigid", "-n", 1)


def read_source_ids(out="out"):
    return {name for record in read_manifest(out)[1] if record["steps"] for name in record["sources"]}


def write_voc_dataset(**split_lists):
    for index in range(8):
        write_random_case(
            f"data/JPEGImages/2007_{index:06}.jpg", f"data/SegmentationClass/2007_{index:06}.png"
        )
    for split, text in split_lists.items():
        write_text_file(f"data/ImageSets/Segmentation/{split}.txt", text)


def format_lines(indices, template="2007_{:06}\n"):
    return "".join(template.format(index, index) for index in indices)


@pytest.mark.parametrize(
    "template",
    [
        "2007_{:06}\n",
        "2007_{:06}.JPG\r\n\r\n",
        "/JPEGImages/2007_{:06}.jpg /SegmentationClass/2007_{:06}.png\n",
    ],
)
def test_split_lists_are_applied_and_rewritten(run_cli, template):
    write_voc_dataset(
        train=format_lines(range(6), template),
        val=format_lines((6, 7), template),
        trainval=format_lines(range(8), template),
    )
    write_text_file("data/ImageSets/Main/cat_val.txt", "2007_000001 -1\n")  # a list for classification
    run_cli("carvemix", "data", "out", *RIGID_OPTIONS)
    assert (
        read_source_ids() == {f"2007_{index:06}" for index in range(6)}
        and not Path("out/splits_final.json").exists()
    )
    written_lists = {
        split: Path(f"out/ImageSets/Segmentation/{split}.txt").read_text().splitlines()
        for split in ("train", "val", "trainval")
    }
    expected_template = template.strip().lower().replace(".jpg", ".png").replace("{:06}", "{0:06}{1}")
    assert [line.lower() for line in written_lists["train"]] == [
        expected_template.format(index, tag) for index in range(6) for tag in ("", "_mix001")
    ]
    assert (len(written_lists["val"]), len(written_lists["trainval"])) == (2, 14)
    run_cli("expand", "out", "next", *RIGID_OPTIONS, "--layout", "nnunet")
    assert read_splits("next")[0]["val"] == ["2007_000006", "2007_000007"]
    assert len(read_splits("next")[0]["train"]) == 24


def test_split_table_with_encoded_masks_gets_no_sample_rows(run_cli):
    write_voc_dataset()
    write_text_file(
        "data/train.csv", "id,rle\n" + format_lines(range(6), "2007_{:06}," + "12 3 " * 200 + "\n")
    )
    Path("data/val.csv").write_bytes(format_lines((6, 7), "2007_{:06},é\r\n").encode("utf-16"))
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert len(read_source_ids()) == 6
    assert all(
        read_file_contents("out")[name] == read_file_contents("data")[name]
        for name in ("train.csv", "val.csv")
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "meta.csv",
            "image_id;age;Split\n"
            + format_lines(range(6), "2007_{:06};50;train\n")
            + format_lines((6, 7), "2007_{:06};9;Test\n"),
        ),
        (
            "split.json",
            json.dumps(
                {"train": format_lines(range(6)).split(), "val": ["2007_000006"], "test": ["2007_000007.jpg"]}
            ),
        ),
        ("test_ids.csv", ",id\n0,2007_000006\n1,2007_000007\n"),
    ],
)
def test_csv_and_json_splits_hold_cases_out(run_cli, name, text):
    write_voc_dataset()
    write_text_file(f"data/{name}", text)
    assert f"held out 2 cases listed in {name}" in run_cli("expand", "data", "out", "-n", 3).err
    run_cli("expand", "out", "next", *RIGID_OPTIONS)
    assert len(read_source_ids()) == 6 and len(read_source_ids("next")) == 24


def test_split_list_does_not_hold_out_other_cases_with_same_name(run_cli):
    for split in ("train", "test"):
        for name in "abc":
            write_random_case(f"data/{split}/{name}.png", f"data/{split}/{name}_gt.png")
    write_text_file("data/test.txt", "a\nb\nc\n")
    write_text_file(
        "data/meta.csv",
        "id,split\n" + "".join(f"{name},{split}\n" for split in ("train", "test") for name in "abc"),
    )
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert read_source_ids() == {"a", "b", "c"}
    for name in "abc":
        write_random_case(f"kits/{name}1/imaging.png", f"kits/{name}1/segmentation.png")
    write_text_file("kits/val.txt", "/mnt/kits/b1/imaging.png\n/mnt/kits/gone/imaging.png\n")
    run_cli("expand", "kits", "other", *RIGID_OPTIONS)
    assert read_source_ids("other") == {"a1", "c1"}


def test_split_list_without_matches_warns(run_cli):
    write_voc_dataset(val="scan six\nscan seven\n")
    assert (
        "val.txt is not used: it matches no case"
        in run_cli("expand", "data", "out", *RIGID_OPTIONS, "-q").err
    )


def test_case_in_both_lists_is_held_out_unless_lists_are_folds(run_cli):
    write_voc_dataset(train=format_lines(range(7)), val=format_lines((6, 7)))
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert (
        len(read_source_ids()) == 6
        and "000006" not in Path("out/ImageSets/Segmentation/train.txt").read_text()
    )
    write_voc_dataset(train_b=format_lines(range(2, 8)), val_b=format_lines((0, 1)))
    run_cli("expand", "data", "other", *RIGID_OPTIONS)
    assert len(read_source_ids("other")) == 8
    assert [fold["val"] for fold in read_splits("other")[:2]] == [
        format_lines((6, 7)).split(),
        format_lines((0, 1)).split(),
    ]


@pytest.mark.parametrize("options", [[], ["--images", "{case}.bmp", "--labels", "{case}_anno.bmp"]])
def test_splits_are_inferred_from_file_names(run_cli, options):
    for name in ("train_1", "train_2", "train_3", "testA_1", "testA_2", "testB_1"):
        write_random_case(f"data/{name}.bmp", f"data/{name}_anno.bmp")
    run_cli("expand", "data", "out", *RIGID_OPTIONS, *options)
    assert read_source_ids() == {"train_1", "train_2", "train_3"} and "test" not in json.dumps(read_splits())
    assert Path("out/testB_1_anno.png").exists()


def write_visits(template="{}_visit{}"):
    for split, patient, visit in [
        ("train", 1, 1),
        ("train", 2, 1),
        ("train", 3, 1),
        ("val", 1, 2),
        ("val", 4, 1),
    ]:
        stem = template.format(patient, visit)
        write_random_case(f"data/{split}/images/{stem}.png", f"data/{split}/labels/{stem}.png")


@pytest.mark.parametrize("layout", ["same", "nnunet"])
@pytest.mark.parametrize(("template", "options"), [("{}_visit{}", []), ("q{1}{0}", ["--group-by", r"\d$"])])
def test_cases_of_held_out_patient_are_excluded_for_leakage(run_cli, template, options, layout):
    write_visits(template)
    stderr = run_cli("carvemix", "data", "out", "-n", 2, "-q", "--layout", layout, *options).err
    assert f"so {template.format(1, 1)} will be excluded" in stderr
    assert read_source_ids() == {template.format(2, 1), template.format(3, 1)}
    assert not list(Path("out").rglob(f"{template.format(1, 1)}*"))
    assert "no held-out patient" in run_cli("verify", "out").err


def test_held_out_split_persists_through_chained_runs_in_nnunet_layout(run_cli):
    write_visits()
    run_cli("expand", "data", "first", *RIGID_OPTIONS, "--layout", "nnunet")
    run_cli("carvemix", "first", "out", "-n", 1)
    assert {name[0] for name in read_source_ids()} == {"2", "3"} and read_splits()[0]["val"] == [
        "1_visit2",
        "4_visit1",
    ]
    assert json.loads(Path("out/dataset.json").read_text())["numTraining"] == len(
        list(Path("out/imagesTr").iterdir())
    )
    run_cli("verify", "out")


def test_validation_list_becomes_folds_in_nnunet_layout(run_cli):
    for name in "abcd":
        write_random_case(f"data/imagesTr/{name}_0000.png", f"data/labelsTr/{name}.png")
    write_text_file("data/dataset.json", {"labels": {"background": 0, "x": 1}, "numTraining": 4})
    write_text_file("data/val.txt", "d\n")
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert read_splits()[4]["val"] == ["d"]
    assert json.loads(Path("out/dataset.json").read_text())["numTraining"] == 7


def test_group_by_separates_patients_renumbered_per_split(run_cli):
    for split in ("train", "test"):
        for patient in (1, 2):
            write_random_case(f"data/{split}/patient{patient}.png", f"data/{split}/patient{patient}_gt.png")
    assert "--group-by" in run_cli("expand", "data", "out", status=1).err
    run_cli("expand", "data", "out", *RIGID_OPTIONS, "--group-by", r"(.*)\d", status=1)
    run_cli("expand", "data", "out", *RIGID_OPTIONS, "--group-by", ".*")
    assert read_source_ids() == {"patient1", "patient2"}


def test_category_directories_in_each_split_exclude_no_cases(run_cli):
    for split in ("train", "val"):
        for category in ("round", "flat"):
            for index in range(2):
                write_random_case(
                    f"data/{split}/{category}/{index}.png", f"data/{split}/{category}/{index}_mask.png"
                )
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert len(read_source_ids()) == 4


def test_split_by_slice_is_rejected(run_cli):
    for split, slice_index in (("train", 0), ("val", 1)):
        for patient in ("p1", "p2"):
            write_random_case(
                f"data/{split}/{patient}/{slice_index}.png", f"data/{split}/{patient}/{slice_index}_mask.png"
            )
    assert "split DATA by patient" in run_cli("expand", "data", "out", status=1).err


def test_verify_detects_format_1_leakage_and_rerun_repairs_it(run_cli):
    """Format 1 treated each case as a patient, and had no search for near-duplicates."""
    write_visits()
    run_cli("expand", "data", "out", *RIGID_OPTIONS, "--group-by", ".*")
    rewrite_as_format_1("out", group_by=None)
    assert "the held-out split leaks: 1_visit1, 1_visit1_aug001" in run_cli("verify", "out", status=1).out
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    run_cli("verify", "out")

    for index in range(10):
        write_random_case(
            f"flat/images/scan{index // 2}_{index % 2}.png", f"flat/labels/scan{index // 2}_{index % 2}.png"
        )
    run_cli("expand", "flat", "folds", *RIGID_OPTIONS, "--group-by", ".*")
    rewrite_as_format_1("folds", group_by=None)
    output = run_cli("verify", "folds", status=1)
    assert "leaks" in output.out and "5 patients, from names" in output.err
    assert "would move to another fold" in run_cli("expand", "flat", "folds", *RIGID_OPTIONS, status=1).err
    assert "regrouped" in run_cli("expand", "flat", "folds", *RIGID_OPTIONS, "--overwrite").err
    run_cli("verify", "folds")


def test_omitted_case_is_redacted_from_output(run_cli):
    for name in ("anna7", "bert8", "carl9"):
        write_random_case(f"data/images/{name}.png", f"data/labels/{name}.png")
        write_text_file(f"data/{name}_report.txt", "no finding")
        write_text_file(f"data/images/{name}.json", "{}")
    header, rows = (
        "Study é\r\nid;note\r\n",
        ['ANNA7;"two\r\nlines é"\r\n', "bert8;secret\r\n", "dora1;secret\r\n", "carl9.png;ok\r\n"],
    )
    Path("data/clinical.csv").write_bytes((header + "".join(rows)).encode("cp1252"))
    write_text_file("data/codes.tsv", "7\tsecret\n8\tsecret\n")
    write_text_file("data/ages.json", {"anna7": 1, "bert8": "secret"})
    write_text_file("data/book.xlsx", "secret")
    write_text_file("data/LICENSE", "1. Use it.")
    write_text_file(
        "data/dataset.json", {"labels": {"background": 0, "x": 1}, "sites": {"anna7": "A", "bert8": "secret"}}
    )
    stderr = run_cli(
        "expand", "data", "out", *RIGID_OPTIONS, "--cases", write_text_file("list.txt", "anna7\ncarl9")
    ).err
    assert "ages.json, bert8_report.txt, book.xlsx, codes.tsv" in stderr
    for path, content in read_file_contents("out").items():
        assert "bert" not in path and b"bert" not in content and b"secret" not in content
    assert Path("out/clinical.csv").read_bytes() == (header + rows[0] + rows[3]).encode("cp1252")
    assert {"LICENSE", "anna7_report.txt"} <= read_file_contents("out").keys()
    assert b"lines" not in read_file_contents("out")["manifest.jsonl"]
    assert json.loads(Path("out/dataset.json").read_text())["sites"] == {"anna7": "A"}
    run_cli("replay", "out", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")


def test_omitted_held_out_case_still_excludes_its_patient(run_cli):
    write_visits()
    run_cli(
        "expand",
        "data",
        "out",
        *RIGID_OPTIONS,
        "--cases",
        write_text_file("list.txt", "1_visit1\n2_visit1\n4_visit1"),
    )
    assert [record["id"] for record in read_manifest()[1]] == ["2_visit1", "2_visit1_aug001", "4_visit1"]
    assert "1_visit2" not in Path("out/manifest.jsonl").read_text()


def test_absolute_voxel_path_is_not_recorded_in_manifest(run_cli):
    for directory, array in zip(("images", "labels"), make_random_case(), strict=True):
        Path("data", directory).mkdir(parents=True)
        sitk.WriteImage(sitk.GetImageFromArray(array), f"data/{directory}/a.mhd")
    header_path, voxel_path = (
        Path("data/images/a.mhd"),
        Path("data/images/a.raw").rename(Path("elsewhere.raw").absolute()),
    )
    header_path.write_text(header_path.read_text().replace("a.raw", str(voxel_path)))
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert all(b"elsewhere" not in content for content in read_file_contents("out").values())
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage("out/images/a.mhd")), make_random_case()[0])
    write_text_file(
        "old.jsonl", Path("out/manifest.jsonl").read_text().replace("images/a.mhd/voxels", str(voxel_path))
    )
    for index, manifest_path in enumerate(
        ("out", "old.jsonl")
    ):  # The first release recorded the absolute path.
        run_cli("replay", manifest_path, "data", f"again{index}")
    voxel_path.write_bytes(voxel_path.read_bytes()[::-1])
    run_cli("replay", "out", "data", "wrong", status=1)


@pytest.mark.parametrize("directory", ["data", "data/images"])
def test_manifest_of_another_tool_does_not_hide_cases(run_cli, directory):
    write_random_dataset(3)
    write_text_file(f"{directory}/manifest.jsonl", '{"source-ref": "s3://bucket/c0.nii.gz", "format": 1}\n')
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert len(read_source_ids()) == 3


def test_chained_runs_without_originals_keep_folds(run_cli):
    run_cli("carvemix", write_random_dataset(6), "mixed", "-n", 2, "--no-originals")
    run_cli("expand", "mixed", "once", *RIGID_OPTIONS, "--no-originals")
    assert run_cli("expand", "once", "twice", *RIGID_OPTIONS, "-q").err == ""
    for first_fold, last_fold in zip(read_splits("mixed"), read_splits("twice"), strict=True):
        assert first_fold["val"] == last_fold["val"] and any(
            "aug001_aug001" in name for name in last_fold["train"]
        )
    run_cli("verify", "twice")
