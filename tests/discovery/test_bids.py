"""The output of a valid BIDS dataset is valid, according to the official validator."""

import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import (
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    read_splits,
    save_array,
    write_random_case,
    write_recipe,
    write_text_file,
)

import augctl

DATASET_DESCRIPTION = {"Name": "test", "BIDSVersion": "1.10.0", "Authors": ["a", "b"], "License": "CC0"}
PET_SIDECAR = {
    **dict.fromkeys(("Manufacturer", "ManufacturersModelName", "TracerName", "TracerRadionuclide"), "x"),
    **dict.fromkeys(
        ("AcquisitionMode", "ReconMethodName", "ReconFilterType", "AttenuationCorrection"), "none"
    ),
    **dict.fromkeys(("InjectedRadioactivity", "InjectedMass", "SpecificRadioactivity"), 1),
    **dict.fromkeys(("InjectedRadioactivityUnits", "InjectedMassUnits", "SpecificRadioactivityUnits"), "MBq"),
    **dict.fromkeys(("ScanStart", "InjectionStart", "ImageDecayCorrectionTime"), 0),
    "Units": "Bq/mL",
    "ModeOfAdministration": "bolus",
    "TimeZero": "12:00:00",
    "ImageDecayCorrected": True,
    "FrameTimesStart": [0],
    "FrameDuration": [60],
    "ReconMethodParameterLabels": ["none"],
}


def write_bids_dataset(images, labels, subjects=("01", "02")):
    """Write a BIDS dataset. `images` and `labels` are relative to a subject, without the `sub` entity."""
    write_text_file("data/dataset_description.json", DATASET_DESCRIPTION)
    write_text_file("data/README", "A dataset for a test. " * 20)
    derivative_fields = {"DatasetType": "derivative", "GeneratedBy": [{"Name": "Manual"}]}
    write_text_file(
        "data/derivatives/labels/dataset_description.json", DATASET_DESCRIPTION | derivative_fields
    )
    write_text_file(
        "data/participants.tsv", "participant_id\n" + "".join(f"sub-{subject}\n" for subject in subjects)
    )
    for subject in subjects:
        for dataset_root, paths, array_index in (("data", images, 0), ("data/derivatives/labels", labels, 1)):
            for path in paths:
                full_path = f"{dataset_root}/sub-{subject}/" + path.replace("/", f"/sub-{subject}_")
                shape = (14, 12, 10) if ".nii" in path else (14, 12)
                save_array(full_path, make_random_case(zlib.crc32(full_path.encode()), shape)[array_index])


def list_validator_errors(directory, *options):
    validator = Path(sys.executable).with_name("bids-validator-deno")
    process = subprocess.run(
        [validator, directory, "--format", "json", *options], capture_output=True, text=True
    )
    report = json.loads(process.stdout)
    reports = [report, *report.get("derivativesSummary", {}).values()]
    return [
        issue
        for dataset_report in reports
        for issue in dataset_report["issues"]["issues"]
        if issue["severity"] == "error"
    ]


def read_image_stems_by_case():
    return {
        record["id"]: [Path(file["path"]).name.partition(".")[0] for file in record["images"]]
        for record in read_manifest()[1]
    }


def test_runs_are_cases_and_the_dataset_stays_valid(run_cli):
    names = [f"anat/rec-norm_run-{run}_{{}}.nii.gz" for run in (1, 2)]
    write_bids_dataset(
        [n.format(s) for n in names for s in ("T1w", "FLAIR")], [n.format("label-L_mask") for n in names]
    )
    write_random_case("data/sub-01/anat/sub-01_acq-scout_T2w.nii.gz", None)
    write_text_file("data/rec-norm_T1w.json", {"EchoTime": 0.003, "PhaseEncodingDirection": "j-"})
    write_text_file("data/sub-01/anat/sub-01_rec-norm_run-1_T1w.json", {"FlipAngle": 9})
    write_text_file("data/notes.doc", "x")
    write_text_file("data/.bidsignore", "*.doc")
    rows = (
        "filename\tsite",
        "anat/sub-01_rec-norm_run-1_T1w.nii.gz\tA",
        "anat/sub-01_acq-scout_T2w.nii.gz\tB",
    )
    write_text_file("data/sub-01/sub-01_scans.tsv", "\n".join(rows) + "\n")
    assert list_validator_errors("data", "--recursive") == []
    images = [word for name in ("T1w", "FLAIR") for word in ("--images", f"**/{{case}}_{name}.nii.gz")]
    steps = write_recipe({"op": "flip", "axes": "y"}, {"op": "transpose"})
    run_cli("expand", "data", "out", "-n", 1, "-r", steps, *images)
    assert list_validator_errors("out", "--recursive") == []
    assert len(read_image_stems_by_case()) == 8 and read_image_stems_by_case()["sub-01_run-2_aug001"] == [
        f"sub-01_rec-normaug001_run-2_{name}" for name in ("FLAIR", "T1w")
    ]
    assert {tuple(fold["val"]) for fold in read_splits()} == {
        (f"sub-0{n}_run-1", f"sub-0{n}_run-2") for n in (1, 2)
    }
    files = read_file_contents("out")
    assert "derivatives/labels/dataset_description.json" in files and files[".bidsignore"].startswith(
        b"*.doc\n"
    )
    assert files["sub-01/sub-01_scans.tsv"].decode().splitlines() == [
        *rows[:2],
        rows[1].replace("norm", "normaug001"),
    ]
    assert json.loads(files["sub-01/anat/sub-01_rec-normaug001_run-1_T1w.json"]) == {
        "EchoTime": 0.003,
        "PhaseEncodingDirection": "i",
        "FlipAngle": 9,
    }
    run_cli("verify", "out")
    run_cli("expand", "out", "chained", "-n", 1, "-r", "rigid")
    assert (
        len(read_manifest("chained")[1]) == 16
        and read_file_contents("chained")[".bidsignore"] == files[".bidsignore"]
    )


def read_metadata(image_path, dataset_root):
    """Merge the root sidecar and the file's own, as BIDS's inheritance principle does."""
    name = Path(image_path).name.partition(".")[0]
    paths = (
        Path(dataset_root, name.rpartition("_")[2] + ".json"),
        Path(image_path).with_name(name + ".json"),
    )
    return {
        key: value for path in paths if path.exists() for key, value in json.loads(path.read_text()).items()
    }


def test_provenance_fields_describe_the_output(run_cli):
    write_bids_dataset(["anat/T1w.nii.gz"], ["anat/space-study_res-1_label-L_mask.nii.gz"])
    doi, labels = "doi:10.1000/182", "derivatives/labels"
    write_text_file(
        "data/dataset_description.json", DATASET_DESCRIPTION | {"DatasetType": "raw", "DatasetDOI": doi}
    )
    write_text_file("data/T1w.json", {"EchoTime": 0.003, "B0FieldSource": "fieldmap"})
    references = {"SpatialReference": "orig", "Sources": ["bids:raw:sub-01/anat/sub-01_T1w.nii.gz"]}
    write_text_file(f"data/{labels}/mask.json", references | {"Type": "Lesion", "Resolution": "1 mm"})
    assert list_validator_errors("data", "--recursive") == []
    steps = write_recipe({"op": "resample", "spacing": "0.5mm"})
    run_cli("expand", "data", "out", "-n", 1, "-r", steps)
    run_cli("expand", "out", "chained", "-n", 1, "-r", "rigid")
    for out, run_count in (("out", 1), ("chained", 2)):
        assert list_validator_errors(out, "--recursive") == []
        description = json.loads(Path(out, "dataset_description.json").read_text())
        assert [step["Name"] for step in description.pop("GeneratedBy")] == ["augctl"] * run_count
        assert description == DATASET_DESCRIPTION | {
            "DatasetType": "derivative",
            "SourceDatasets": [{"DOI": doi}],
        }
        for record in read_manifest(out)[1]:
            image = read_metadata(Path(out, record["images"][0]["path"]), out)
            mask = read_metadata(Path(out, record["label"]["path"]), Path(out, labels))
            assert image["EchoTime"] == 0.003 and mask["Type"] == "Lesion"
            if "aug" in record["id"]:
                assert "B0FieldSource" not in image and "Sources" not in mask
                assert mask["SpatialReference"] == record["label"]["path"].replace(f"{labels}/", "bids::")
            else:
                assert "B0FieldSource" in image and references.items() <= mask.items()
    resampled = json.loads(next(Path("out", labels).rglob("*aug001*.json")).read_text())
    assert "0.5 x 0.5 x 0.5 mm" in resampled["Resolution"]


def test_only_standard_images_get_a_root_sidecar(run_cli):
    write_bids_dataset(
        [f"anat/{name}.nii.gz" for name in ("T1w", "custom", "defacemask")], ["anat/label-L_mask.nii.gz"]
    )
    write_text_file("data/.bidsignore", "*_custom.nii.gz\n")
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid")
    assert list_validator_errors("data") == list_validator_errors("out") == []


def test_microscopy_samples_are_tagged_in_acq(run_cli):
    names = [f"micr/sample-{sample}_stain-LFB_{{}}.png" for sample in "AB"]
    write_bids_dataset(
        [name.format("BF") for name in names], [name.format("BF_seg-manual") for name in names]
    )
    write_text_file("data/BF.json", {"PixelSize": [0.5, 0.5], "PixelSizeUnits": "um"})
    rows = (f"sample-{sample}\tsub-0{n}\ttissue\n" for n in (1, 2) for sample in "AB")
    write_text_file("data/samples.tsv", "sample_id\tparticipant_id\tsample_type\n" + "".join(rows))
    assert list_validator_errors("data") == []
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe({"op": "resample", "spacing": "0.00025mm"}))
    assert list_validator_errors("out") == []
    assert read_image_stems_by_case()["sub-02_sample-B_aug001"] == ["sub-02_sample-B_acq-aug001_stain-LFB_BF"]
    sidecar = Path("out/sub-02/micr/sub-02_sample-B_acq-aug001_stain-LFB_BF.json")
    assert json.loads(sidecar.read_text())["PixelSize"] == [0.25, 0.25]


@pytest.mark.parametrize("arguments", [["expand", "--no-originals"], ["carvemix", "--save-regions"]])
def test_omitted_files_leave_no_invalid_metadata(run_cli, arguments):
    write_bids_dataset(
        ["dwi/dwi.nii.gz", "func/task-rest_bold.nii.gz"], ["dwi/label-L_mask.nii.gz"], ("01", "02", "03")
    )
    shutil.rmtree("data/derivatives/labels/sub-03")
    for path in Path("data").glob("sub-*/*/*"):
        series = nibabel.Nifti1Image(np.stack([load_array(path)] * 2, -1), np.eye(4))
        series.header.set_xyzt_units("mm", "sec")
        series.to_filename(path)
    write_text_file("data/task-rest_bold.json", {"TaskName": "rest", "RepetitionTime": 1})
    write_text_file("data/dwi.bval", "0 1000\n")
    write_text_file("data/dwi.bvec", "0 1\n0 0\n0 0\n")
    assert list_validator_errors("data", "--recursive") == []
    run_cli(*arguments, "data", "out", "-n", 1, "--skip-unpaired", "-r", write_recipe({"op": "transpose"}))
    assert list_validator_errors("out", "--recursive") == []
    [directions_path] = Path("out/sub-01/dwi").glob("*001_dwi.bvec")
    assert np.abs(np.loadtxt(directions_path)[:, 1]).tolist() == [0, 1, 0]


def test_pet_output_is_valid(run_cli):
    write_bids_dataset(["pet/trc-FDG_rec-acdyn_pet.nii.gz"], ["pet/trc-FDG_label-L_mask.nii.gz"])
    write_text_file("data/pet.json", PET_SIDECAR)
    for path in Path("data").glob("sub-*/pet/*"):
        image = nibabel.load(path)
        nibabel.Nifti1Image(image.get_fdata()[..., None], image.affine).to_filename(path)
    assert list_validator_errors("data") == []
    run_cli("expand", "data", "out", "-n", 1)
    assert list_validator_errors("out") == []
    assert Path("out/derivatives/labels/sub-01/pet/sub-01_trc-FDG_rec-aug001_label-L_mask.nii.gz").exists()


@pytest.mark.parametrize(
    ("images", "labels", "expected"),
    [
        ("run-1_T1w run-2_FLAIR", "mask", {"": "run-2_FLAIR run-1_T1w"}),
        ("T1w ce-gad_T1w", "ce-gad_mask", {"": "T1w ce-gad_T1w"}),
        (
            "acq-ax_T2w acq-sag_T2w",
            "acq-ax_mask acq-sag_mask",
            {"_acq-ax": "acq-ax_T2w", "_acq-sag": "acq-sag_T2w"},
        ),
        ("run-01_T1w run-02_T1w FLAIR", "run-2_mask", {"_run-2": "FLAIR run-02_T1w"}),
    ],
)
def test_entities_group_files_into_cases(run_cli, images, labels, expected):
    write_bids_dataset(
        *([f"anat/{name}.nii.gz" for name in names.split()] for names in (images, labels)), ["01"]
    )
    run_cli("expand", "data", "out", "-n", 1, "--skip-unpaired")
    originals = {name: files for name, files in read_image_stems_by_case().items() if "aug" not in name}
    assert originals == {
        f"sub-01{key}": [f"sub-01_{n}" for n in names.split()] for key, names in expected.items()
    }


def test_a_label_without_a_run_entity_is_ambiguous(run_cli):
    write_bids_dataset(["anat/run-1_T1w.nii.gz", "anat/run-2_T1w.nii.gz"], ["anat/mask.nii.gz"])
    assert "which of run-1, run-2" in run_cli("expand", "data", "out", status=1).err


def test_scans_that_differ_in_any_entity_are_cases_of_one_patient():
    for split, subject, entity in (
        *(("training", f"a{number}", "") for number in (1, 2)),
        *(("training", "a3", f"_split-{number}") for number in (90, 155)),
        *(("test", f"a{number}", "") for number in (4, 5)),
    ):
        stem = f"sub-{subject}/sub-{subject}{entity}"
        write_random_case(
            f"data/spine19{split}/rawdata/{stem}_ct.nii.gz",
            f"data/spine19{split}/derivatives/{stem}_seg-vert_msk.nii.gz",
        )
    report = augctl.inspect("data")
    assert len(report["cases"]) == 6 and report["patients"] == ["sub-a1", "sub-a2", "sub-a3"]
