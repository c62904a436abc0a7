"""Patient detection from names, directories and tables."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
from helpers import read_manifest, read_splits, write_random_case, write_text_file

RIGID_OPTIONS = ("-r", "rigid", "-n", 1)
# The path of case {n} of patient {p}, without its extension.
GROUPED_TEMPLATES = {
    "roboflow": "train/scan{p}_png.rf.{hash}",
    "roboflow, in words": "train/{word}_jpg.rf.{hash}",
    "numbered slices": "TCGA_CS_494{p}_1996090{p}_{n}",
    "slices that start anywhere": "vol{p}_{serial}",
    "HC18": "00{p}_{repeat}HC",
    "a letter after the number": "img{p}{letter}",
    "letter case and zeros": "{Patient}{p}_{letter}",
    "the patient last": "slice{n}_p0{p}",
    "a named patient last": "t{n}_subject-{p}",
    "the patient as a scan": "scan{p}_{n}",
    "scans of a patient": "{p}_scan{serial}",
    "visits": "{p}_visit{n}",
    "dates": "MS{p}_2020010{serial}",
    "tiles": "slide{p} [x={n},y=0]",
    "copies": "scan{p}{copy}",
    "words with counters": "{word}_{n}",
    "a directory each": "kaggle_3m/TCGA_CS_494{p}/TCGA_CS_494{p}_{n}",
    "directories named in words": "{word}/{n}",
    "directories with a role's word": "scan_0{p}/{hash}",
    "directories with a diagnosis and a number": "tumor_00{p}/{n}",
    "patients within diagnoses": "{diagnosis}/p{p}/{n}",
    "named patients within diagnoses": "{diagnosis}/p{p}_{n}",
    "patients within sites": "site{site}/p{p}/{n}",
    "named patients within anything": "{vendor}/patient{p}/{n}",
    "a directory for each time point": "BraTS-GLI-0000{p}-00{n}/t",
}
# Paths in which no part identifies a patient with several cases.
UNGROUPED_TEMPLATES = [
    "ISIC_000000{p}{n}",
    "2007_0000{p}{n}",
    "20{site}7_0000{p}{n}",
    "site{site}_0{p}{n}",
    "liver_scan{p}{n}",
    "BraTS2021_000{p}{n}",
    "MCUCXR_00{p}{n}_{site}",
    "{diagnosis} ({p}{n})",
    "{diagnosis}/{diagnosis} ({p}{n})",
    "{diagnosis}/{p}{n}",
    "frame_{p}{n}",
    "{hash}",
]


def write_patients(template, patient_count=6, cases_per_patient=3):
    """Write a dataset from `template`, and return the set of image paths of each patient."""
    patient_images = []
    for patient in range(patient_count):
        stems = [
            template.format(
                p=patient,
                n=index,
                serial=cases_per_patient * patient + index,
                hash=f"{(cases_per_patient * patient + index + 1) * 0x9E3779B97F4A7C15**2 % 16**32:032x}",
                word=["ada", "bo", "cy", "di", "ed", "flo"][patient],
                repeat=["", "2", "3"][index],
                letter="abc"[index],
                Patient=["Patient0", "patient0", "PATIENT_"][index],
                copy=["", " - Copy", " copy 2"][index],
                diagnosis=["benign", "malignant", "normal"][patient % 3],
                vendor=["Siemens", "Philips"][patient % 2],
                site=patient % 2,
            )
            for index in range(cases_per_patient)
        ]
        for stem in stems:
            write_random_case(f"data/{stem}.png", f"data/{stem}_mask.png")
        patient_images.append({f"{stem}.png" for stem in stems})
    return patient_images


def list_patient_images(run_cli, *arguments):
    groups = {}
    for case in json.loads(run_cli("inspect", *arguments, "--json").out)["cases"]:
        groups.setdefault(*case["patients"], set()).add(case["images"][0])
    return sorted(groups.values(), key=sorted)


@pytest.mark.parametrize("name", GROUPED_TEMPLATES)
def test_patient_is_inferred_from_path(run_cli, name):
    patient_images = sorted(write_patients(GROUPED_TEMPLATES[name]), key=sorted)
    assert list_patient_images(run_cli, "data") == patient_images
    assert (
        list_patient_images(run_cli, "data", "--images", "**/{case}.png", "--labels", "**/{case}_mask.png")
        == patient_images
    )
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    paths = {record["id"]: record["images"][0]["path"] for record in read_manifest()[1]}
    for fold in read_splits():
        val_paths = {paths[name] for name in fold["val"]}
        assert val_paths and all(images <= val_paths or not images & val_paths for images in patient_images)
    assert "6 patients, from" in run_cli("verify", "out").err
    assert len(list_patient_images(run_cli, "out")) == 6


@pytest.mark.parametrize("template", UNGROUPED_TEMPLATES)
def test_names_without_patient_id_are_not_grouped(run_cli, template):
    write_patients(template)
    assert len(list_patient_images(run_cli, "data")) == 18


def test_visit_directories_are_grouped_by_patient(run_cli):
    for patient in range(6):
        for visit in (1, 2):
            write_random_case(
                f"data/MS_0{patient}ab/visit{visit}/flair.nii.gz",
                f"data/MS_0{patient}ab/visit{visit}/seg.nii.gz",
            )
    run_cli("expand", "data", "out", *RIGID_OPTIONS)
    assert read_manifest()[0]["patients"] == {
        f"MS_0{patient}ab_visit{visit}": f"MS_0{patient}ab" for patient in range(6) for visit in (1, 2)
    }
    assert (
        Path("out/MS_03ab/visit2_aug001/seg.nii.gz").exists()
        and len(list_patient_images(run_cli, "out")) == 6
    )
    patterns = ("--images", "*/{case}/flair.nii.gz", "--labels", "*/{case}/seg.nii.gz")
    assert list_patient_images(run_cli, "data", *patterns) == list_patient_images(run_cli, "data")


def test_folds_are_stratified_by_diagnosis(run_cli):
    for diagnosis, case_count in (("benign", 15), ("malignant", 10), ("normal", 5)):
        for index in range(case_count):
            write_random_case(
                f"data/{diagnosis}/{diagnosis} ({index}).png",
                f"data/{diagnosis}/{diagnosis} ({index})_mask.png",
            )
    assert "30 patients" in run_cli("expand", "data", "out", *RIGID_OPTIONS).err
    for fold in read_splits():
        assert Counter(name.split()[0] for name in fold["val"]) == {"benign": 3, "malignant": 2, "normal": 1}


def test_few_unknown_directories_are_treated_as_patients_with_warning(run_cli):
    write_patients("{vendor}/{p}{n}")
    assert "--group-by '.*'" in run_cli("expand", "data", "out", *RIGID_OPTIONS, "-q").err
    assert len({*read_manifest()[0]["patients"].values()}) == 2


def test_group_by_matches_image_path(run_cli):
    patient_images = write_patients("{vendor}/x{serial}/{hash}")
    assert len(list_patient_images(run_cli, "data", "--group-by", r"/(x\d+)/")) == 18
    assert list_patient_images(run_cli, "data", "--group-by", r"^(\w+)/") == sorted(
        (set().union(*patient_images[start::2]) for start in (0, 1)), key=sorted
    )
    assert "neither the name nor the path" in run_cli("inspect", "data", "--group-by", "zzz", status=1).err


def write_pairs_table(patient_cells, path_prefix=""):
    for index in range(len(patient_cells)):
        write_random_case(f"store/data/x/c{index}.png", f"store/data/y/c{index}.png")
    rows = [
        f"{path_prefix}x/c{index}.png,{path_prefix}y/c{index}.png,{cell}"
        for index, cell in enumerate(patient_cells)
    ]
    write_text_file("store/data/pairs.csv", "\n".join(["image,label,patient", *rows]))


def test_patient_cells_are_normalized(run_cli):
    write_pairs_table(["P 01", "p01.", "\uff30\uff10\uff11", "P01\u00a0", "P02", "P0.2"])
    assert sorted(map(len, list_patient_images(run_cli, "store/data"))) == [1, 1, 4]
    assert list_patient_images(
        run_cli, "store/data", "--images", "x/{case}.png", "--labels", "y/{case}.png"
    ) == list_patient_images(run_cli, "store/data")


@pytest.mark.parametrize(
    "link_type", ["DATA is a link", "the table goes through a link", "a directory is a link"]
)
def test_absolute_paths_in_table_resolve_through_symlinks(run_cli, link_type):
    Path("link").symlink_to("store/data")
    data, listed_directory = (
        ("link", "store/data") if link_type == "DATA is a link" else ("store/data", "link")
    )
    write_pairs_table("aabb", f"{Path(listed_directory).absolute()}/")
    if link_type == "a directory is a link":
        data = "view"
        os.mkdir("view")
        for name in ("x", "y", "pairs.csv"):
            Path("view", name).symlink_to(f"../store/data/{name}")
    run_cli("expand", data, "out", *RIGID_OPTIONS)
    assert read_manifest()[0]["patients"] == {"c0": "a", "c1": "a", "c2": "b", "c3": "b"}
    assert (
        Path("out/x/c0_aug001.png").exists() and str(Path.cwd()) not in Path("out/manifest.jsonl").read_text()
    )


def test_pairs_table_rejects_missing_paths_and_accepts_file_names(run_cli):
    for index in range(4):
        write_random_case(f"data/images/c{index}.png", f"data/masks/c{index}_m.png")
    table_template = "image,mask,patient\n" + "".join(
        f"{{0}}c{index}.png,{{0}}c{index}_m.png,p{index // 2}\n" for index in range(4)
    )
    write_text_file("data/pairs.csv", table_template.format("/another/machine/"))
    assert "pairs.csv: it lists pairs, but none" in run_cli("expand", "data", "out", status=1).err
    write_text_file("data/pairs.csv", table_template.format(""))
    assert len(list_patient_images(run_cli, "data")) == 2


def test_patients_are_read_from_metadata_table(run_cli):
    write_patients("{hash}", 2, 2)
    names = sorted(path.stem for path in Path("data").glob("*") if "mask" not in path.name)
    write_text_file(
        "data/info.csv",
        "Study\nAge;File;Patient ID\n"
        + "".join(f"61;{name}.png;{index % 2}\n" for index, name in enumerate(names)),
    )
    assert list_patient_images(run_cli, "data") == [
        {f"{name}.png" for name in names[start::2]} for start in (0, 1)
    ]
