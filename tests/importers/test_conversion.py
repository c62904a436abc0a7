"""Classes, names, privacy and reruns of a conversion."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from exports import (
    assert_structures,
    join_notices,
    make_box,
    make_uid,
    make_voxels,
    outline_box,
    read_structures,
    read_table,
    run_convert,
    save_instance,
    write_patient,
    write_rtstruct,
    write_series,
)
from helpers import (
    read_file_contents,
    read_manifest,
    read_modification_times,
    read_splits,
    run_until_crash,
    write_random_dataset,
    write_text_file,
)
from remedies import get_stop, to_arguments

import augctl


def write_cohort(names_by_patient):
    for index, names in enumerate(names_by_patient):
        write_patient(f"src/p{index}", f"MRN-7730{index}", names, index)


def test_names_are_merged_only_by_a_rule(run_cli):
    write_cohort([("GTV-1", "Lung_L", "Lung_R"), ("GTV_Mass_CT", "lung l", "Lung_R"), ("GTV-1", "Lung_L")])
    conversion = run_convert()
    assert [list(record["structures"]) for record in conversion.records] == [
        ["GTV-1", "Lung_L", "Lung_R"],
        ["GTV_Mass_CT", "Lung_L", "Lung_R"],
        ["GTV-1", "Lung_L"],
    ]
    assert "GTV-1: 2 of 3 cases, 240 voxels" in (text := join_notices(conversion))
    assert "Lung_R is missing from p2" in text
    [remedy] = [notice.remedy for notice in conversion.notices if hasattr(notice, "remedy")]
    run_cli("convert", "src", "data", *to_arguments(remedy), "--class", "background=lung*")
    for case in ("p0", "p1", "p2"):
        assert_structures({"GTV": make_box([1, 2, 3], columns=(2, 6))}, case)


def test_patient_with_only_dropped_structures_is_no_negative():
    write_cohort([("GTV", "Body"), ("CTV1", "Body")])
    conversion = run_convert(classes={"tumour": ["GTV*", "unused synonym"], "background": "*"})
    assert [entry["source"] for entry in conversion.omitted] == ["p1/ct"]
    run_convert(classes=["tumour=GTV*", "background=*"], negative_cases="p1")
    assert read_structures("p1") == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "tumour=GVT*"}, r"no structure matches 'GVT\*' of tumour; there are GTV"),
        ({"classes": "tumour"}, "a name and patterns"),
        ({"negative_cases": "p7"}, "matches no image"),
        ({"exclude": "p7"}, "matches nothing"),
        ({"axes": "zyx"}, "applies to HDF5"),
        ({"channels": "ct,ct"}, "distinct series"),
    ],
)
def test_invalid_options(options, message):
    write_cohort([("GTV",)])
    with pytest.raises(augctl.UsageError, match=message):
        run_convert(**options)
    assert sorted(path.name for path in Path().iterdir()) == ["src"]


def test_names_from_files_stay_inside_data_and_stay_text(run_cli):
    names = ["../../evil", "/tmp/x", "=1+1", "CD8+", "CD8-", 'a"b\nc', "..", "é" * 30, "{case}"]
    series = write_series("src/=cmd|calc", PatientID="@SUM(A1)")
    write_rtstruct(
        "src/rs.dcm",
        series,
        {name: outline_box([1], (0, 3 + i)) for i, name in enumerate(names)},
        SpecificCharacterSet="ISO_IR 192",
    )
    run_convert()
    assert sorted(path.name for path in Path().iterdir()) == ["data", "data.sources.csv", "src"]
    assert sorted(mask.sum() for mask in read_structures().values()) == [
        8 * (3 + i) for i in range(len(names))
    ]
    assert len(json.loads(run_cli("inspect", "data", "--json").out)["classes"]) == 1 + len(names)
    for row in (*read_table(), *read_table("data.sources.csv")):
        assert not any(cell.startswith(tuple("=+-@")) for cell in row.values())


@pytest.mark.parametrize(
    "directory",
    [
        *(
            "MRN-0048213",
            "mrn48213_ct",
            "Müller",
            "mueller_j",
            "JoannaMuller",
            "Li",
            "x/ACC5521/y",
            "St Olave",
        ),
        *("2019-03-07", "07Mar2019", "190307", "19611130", "3.000000-NA-{tail}", "{uid}", "Okafor"),
        *("48-213", "StOlave", "Walesa"),
    ],
)
def test_no_identifier_reaches_data(directory):
    series_uid = make_uid("series")
    attributes = {"PatientName": "Müller^Joanna^Li", "PatientBirthDate": "19611130", "StudyDate": "20190307"}
    attributes |= {
        "AccessionNumber": "ACC5521",
        "InstitutionName": "St. Olave Hospital",
        "ReferringPhysicianName": "Okafor^Wałęsa",
    }
    attributes |= {
        "SeriesInstanceUID": series_uid,
        "SeriesDescription": "Muller thorax",
        "SpecificCharacterSet": "ISO_IR 192",
    }
    directory = directory.format(tail=series_uid[-5:], uid=series_uid)
    write_patient(
        f"src/{directory}", "MRN-0048213", ("Liver", "GTV Muller 07.03.2019", "GTV_mrn48213"), **attributes
    )
    write_patient("src/liver study", "MRN-7", ("Liver",))
    run_convert()
    assert [row["case"] for row in read_table()] == ["case001", "liver_study_ct"]
    assert len(read_structures("case001")) == 3
    for path, content in read_file_contents("data").items():
        text = path.encode() + (gzip.decompress(content)[:352] if path.endswith(".gz") else content)
        assert not re.search(rb"(?i)ller|48213|2019|1\.2\.826", re.sub(rb"[0-9a-f]{64}", b"", text))
    assert f"{directory}/ct" in {row["source"] for row in read_table("data.sources.csv")}


def test_file_names_of_2d_images_are_checked_too():
    for index, name in enumerate(["Smith_pa", "chest1"]):
        save_instance(
            f"src/{name}.dcm", "DX", make_voxels()[0], PatientID=f"X-77{index}", PatientName="Smith^Al"
        )
    run_convert()
    assert [row["case"] for row in read_table()] == ["case001", "chest1"]


def test_numbers_are_stable_when_patients_are_added_or_removed():
    def get_identities():
        return {record["source"]: (record["case"], record["patient"]) for record in run_convert().records}

    for patient in ("MRN-5000", "MRN-7000"):
        write_patient(f"src/{patient}", patient)
    assert get_identities() == {"MRN-5000/ct": ("case001", 1), "MRN-7000/ct": ("case002", 2)}
    table = Path("data.sources.csv")
    table.write_text("Key\r\n\r\n" + table.read_text().replace(",", ";").replace("\n", ";note\r\n"), "utf-16")
    shutil.rmtree("src/MRN-5000")
    write_patient("src/MRN-1000", "MRN-1000")
    write_patient("src/MRN-7000/later", "MRN-7000")
    assert get_identities() == {
        "MRN-1000/ct": ("case003", 3),
        "MRN-7000/ct": ("case002", 2),
        "MRN-7000/later/ct": ("case004", 2),
    }
    assert not list(Path("data").rglob("case001*")) and read_table(table)[0]["note"] == "note"


def test_splits_and_patients_hold_in_the_folds(run_cli):
    for index in range(7):
        for visit in "ab":
            write_patient(
                f"src/{'test' if index == 6 else 'train'}/{visit}{index}",
                f"MRN-{index}000",
                seed=2 * index + (visit == "a"),
            )
    run_convert()
    assert {row["case"] for row in read_table() if row["split"] == "test"} == {"a6", "b6"}
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid")
    for fold in read_splits():
        assert {name[1] for name in fold["train"]}.isdisjoint(name[1] for name in fold["val"])
        assert not any(name[1] == "6" for name in fold["train"])


def test_table_in_source_holds_out_patients():
    write_cohort([("GTV",)] * 4)
    write_text_file(
        "src/split.csv",
        "PatientID;Set\n" + "".join(f"MRN-7730{i};{'test' if i == 2 else 'train'}\n" for i in range(4)),
    )
    assert [record["split"] for record in run_convert().records] == ["train", "train", "test", "train"]


def test_dry_run_lists_cases_and_writes_nothing(run_cli):
    write_cohort([("GTV",)])
    assert re.search(
        r"p0 +1 +train +26 x 30 x 6 +p0/ct CT +GTV \(120\)",
        run_cli("convert", "src", "data", "--dry-run").out,
    )
    assert sorted(path.name for path in Path().iterdir()) == ["src"]


def test_rerun_is_reproducible_and_keeps_edits(run_cli):
    write_cohort([("GTV",)] * 3)
    source_contents = read_file_contents("src")
    assert run_cli("convert", "src", "data", "-j", 1).out == "data/cases.csv\n"
    run_convert(out="other", jobs=2)
    assert read_file_contents("data") == read_file_contents("other")

    edits = {"augctl.toml": b"# mine\n", "labels/p1.nii.gz": b"corrected", "notes.txt": b"mine"}
    for path, content in edits.items():
        Path("data", path).write_bytes(content)
    times = read_modification_times("data/images")
    run_convert()
    assert read_file_contents("data") == read_file_contents("other") | edits
    assert read_modification_times("data/images") == times

    with pytest.raises(augctl.DataError, match=r"labels/p1.nii.gz would be replaced") as raised:
        run_convert(exclude="p1")
    assert read_file_contents("data") == read_file_contents("other") | edits
    run_cli("convert", "src", "data", "--exclude", "p1", *to_arguments(raised.value.remedies[0]))
    assert not list(Path("data").rglob("p1*")) and Path("data/notes.txt").exists()
    assert read_file_contents("src") == source_contents


def test_another_source_does_not_replace_the_dataset(run_cli):
    write_cohort([("GTV",)])
    write_patient("batch2/p9", "MRN-9999")
    run_convert()
    with pytest.raises(augctl.DataError, match="another SOURCE") as raised:
        run_convert("batch2")
    assert [row["case"] for row in read_table()] == ["p0"]
    stderr = run_cli("convert", "batch2", "data", *to_arguments(raised.value.remedies[0])).err
    assert "removed what this run does not write: images/p0.nii.gz" in stderr


def test_failed_rerun_leaves_the_dataset_as_it_was():
    write_cohort([("GTV",)] * 2)
    run_convert()
    contents = read_file_contents("data")
    Path("src/p1/ct/2").write_bytes(Path("src/p1/ct/2").read_bytes()[:-10])
    with pytest.raises(augctl.DataError, match="p1/ct/2"):
        run_convert()
    assert read_file_contents("data") == contents and not Path("data/.augctl").exists()


def test_crash_leaves_nothing_that_looks_finished(run_cli):
    write_cohort([("GTV",)] * 2)
    run_convert(out="expected", classes="tumour=GTV")
    crash_count = 0
    for has_earlier_run in (False, True):
        for rename_count in range(1, 9):
            shutil.rmtree("data", ignore_errors=True)
            if has_earlier_run:
                run_convert(exclude="p1")
            if run_until_crash(["convert", "src", "data", "--class", "tumour=GTV", "-q"], rename_count):
                crash_count += 1
                assert "has not finished" in run_cli("inspect", "data", status=1).err
            run_convert(classes="tumour=GTV")
            assert read_file_contents("data") == read_file_contents("expected")
    assert crash_count > 12


@pytest.mark.parametrize("out", ["src", "src/data", ".", "mine", "link"])
def test_unsafe_destination_is_refused(out):
    write_cohort([("GTV",)])
    write_text_file("mine/thesis.txt", "text")
    Path("link").symlink_to("src/p0")
    contents = read_file_contents(".")
    with pytest.raises(augctl.UsageError):
        run_convert(out=out, overwrite=True)
    assert read_file_contents(".") == contents


def test_printed_command_converts_the_export(run_cli):
    write_cohort([("GTV",)])
    assert run_cli("expand", "src", "out", status=1).err.endswith("run: augctl convert src src-converted\n")
    run_cli("convert", "src", "src-converted")
    assert "other commands read it as it is" in str(get_stop(augctl.convert, write_random_dataset(1)))


def test_expand_imports_no_reader():
    script = "import sys, augctl; augctl.expand('data', 'out', copies=1, recipe='rigid'); print(*sys.modules)"
    write_random_dataset(3)
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"h5py", "roifile", "yaml", "pydicom", "augctl.importers.model"} & {*modules}


@pytest.mark.parametrize("prefix", ["", "patient"])
@pytest.mark.parametrize("layout", ["same", "nnunet"])
def test_numbers_that_restart_in_each_split_are_different_patients(run_cli, prefix, layout):
    for index, (split, number) in enumerate(
        [*product(["train"], range(1, 7)), *product(["test"], range(1, 4))]
    ):
        write_patient(f"src/{split}/{prefix}{number}", f"MRN-9{index}00", seed=index)
    run_convert()
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid", "--layout", layout)
    assert [record["id"] for record in read_manifest()[1] if record["steps"]] == [
        f"train_{prefix}{number}_aug001" for number in range(1, 7)
    ]
    run_cli("verify", "out")
    assert not augctl.inspect("out")["problems"]


def test_changed_class_ids_are_reported():
    write_cohort([("GTV",)])
    run_convert()
    write_cohort([("GTV",), ("GTV", "Cord")])
    assert "class ids change: GTV from 1 to 2" in join_notices(run_convert())
