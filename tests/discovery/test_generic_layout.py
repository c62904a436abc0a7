"""The generic layout is inferred from paths, and each file's role is checked against its voxels."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import load_array, read_file_contents, read_manifest, save_array, write_recipe, write_text_file
from phantoms import (
    load_voxels,
    make_phantom_arrays,
    parse_suggested_options,
    save_voxels,
    write_phantom_dataset,
)

FLIP = {"op": "flip", "axes": "x"}
CASE_NUMBERS = "01 02 03 04"
IDRID = "A. Segmentation/2. All Segmentation Groundtruths/a. Training Set"
# Each entry maps a case's paths to "<phantom array> <expected role>", and then lists the cases.
# The first ten are the layouts of public datasets, as their loaders in torch-em read them.
TREES = {
    "CAMUS": (
        {
            "patient{0}/patient{0}_{1}_half_sequence.nii.gz": "image image",
            "patient{0}/patient{0}_{1}_half_sequence_gt.nii.gz": "classes label",
        },
        "0001|2CH 0001|4CH 0002|2CH 0002|4CH",
    ),
    "IDRiD": (
        {
            "A. Segmentation/1. Original Images/a. Training Set/IDRiD_{0}.jpg": "colour image",
            f"{IDRID}/1. Microaneurysms/IDRiD_{{0}}_MA.tif": "lesion label",
            f"{IDRID}/3. Hard Exudates/IDRiD_{{0}}_EX.tif": "rim label",
            f"{IDRID}/5. Optic Disc/IDRiD_{{0}}_OD.tif": "other label",
        },
        CASE_NUMBERS,
    ),
    "CHASE_DB1": (
        {
            "Image_{0}.jpg": "colour image",
            "Image_{0}_1stHO.png": "organ label",
            "Image_{0}_2ndHO.png": "rater mask",
        },
        "01L 01R 02L 02R",
    ),
    "CURVAS": (
        {
            "training_set/UKCHLL0{0}/image.nii.gz": "image image",
            "training_set/UKCHLL0{0}/annotation_1.nii.gz": "classes label",
            "training_set/UKCHLL0{0}/annotation_2.nii.gz": "classes mask",
            "training_set/UKCHLL0{0}/annotation_3.nii.gz": "classes mask",
        },
        CASE_NUMBERS,
    ),
    "AeroPath": (
        {
            "{0}/{0}_CT_HR.nii.gz": "image image",
            "{0}/{0}_CT_HR_label_airways.nii.gz": "lesion label",
            "{0}/{0}_CT_HR_label_lungs.nii.gz": "organ label",
        },
        "1 2 10 11",
    ),
    "BUS-BRA": (
        {"Images/bus_{0}.png": "image image", "Masks/mask_{0}.png": "organ label"},
        "0001-l 0001-r 0002-s 0003-l",
    ),
    "AtriaSeg": (
        {
            "Training Set/{0}/lgemri.nrrd": "image image",
            "Training Set/{0}/laendo.nrrd": "organ label",
            "Training Set/{0}/lawall.nrrd": "rim label",
        },
        "0RZDK210BSMWAA6467LU 1D7CUD1955YZPGK8XHJX QZCPNVMEQWJTUHKLRODA",
    ),
    "KiTS23": (
        {
            "dataset/case_000{0}/imaging.nii.gz": "image image",
            "dataset/case_000{0}/segmentation.nii.gz": "classes label",
            "dataset/case_000{0}/instances/kidney_instance-1_annotation-1.nii.gz": "organ none",
            "dataset/case_000{0}/instances/kidney_instance-1_annotation-2.nii.gz": "rater none",
            "dataset/case_000{0}/instances/tumor_instance-1_annotation-1.nii.gz": "lesion none",
        },
        CASE_NUMBERS,
    ),
    "autoPET": (
        {
            "PETCT_{0}/{1}/CT.nii.gz": "image image",
            "PETCT_{0}/{1}/PET.nii.gz": "second image",
            "PETCT_{0}/{1}/SEG.nii.gz": "lesion label",
        },
        "0011f3deaf|03-23-2003-NA-10445 01140d52d8|08-13-2005-NA-56839 01140d52d8|01-02-2006-NA-Other-3",
    ),
    "one-word names": ({"{0}.png": "image image", "{0}_gt.png": "organ label"}, "Alice Bob Carol Dave"),
    "no role word": ({"a/{0}.png": "organ label", "b/{0}.png": "image image"}, CASE_NUMBERS),
    "only the extension differs": ({"{0}.jpg": "colour image", "{0}.png": "organ label"}, CASE_NUMBERS),
    "different zero padding": ({"raw/im00{0}.png": "image image", "drawn/{0}.png": "organ label"}, "1 2 10"),
    "flat labels": (
        {"scans/p{0}/{1}.png": "image image", "gt/p{0}_{1}.png": "organ label"},
        "1|1 1|2 2|1 2|2",
    ),
    "a directory named like a role": (
        {"scan_{0}/a.nii": "image image", "scan_{0}/a_seg.nii": "organ label"},
        CASE_NUMBERS,
    ),
    "a directory per channel": (
        {"t1/{0}.nii.gz": "image image", "t2/{0}.nii.gz": "second image", "roi/{0}.nii.gz": "lesion label"},
        CASE_NUMBERS,
    ),
    "unnamed channels": (
        {"alpha/{0}.png": "image image", "beta/{0}.png": "second image", "gt/{0}.png": "lesion label"},
        CASE_NUMBERS,
    ),
    "a label named after a channel": (
        {
            "p{0}_ct.nii.gz": "image image",
            "p{0}_pet.nii.gz": "second image",
            "p{0}_ct_mask.nii.gz": "lesion label",
        },
        CASE_NUMBERS,
    ),
    "BraTS with a brain mask": (
        {
            "B{0}/B{0}_t1.nii": "image image",
            "B{0}/B{0}_flair.nii": "second image",
            "B{0}/B{0}_seg.nii": "classes label",
            "B{0}/B{0}_mask.nii": "body mask",
        },
        CASE_NUMBERS,
    ),
    "a field of view": (
        {
            "img/{0}_training.tif": "colour image",
            "1st_manual/{0}_manual1.gif": "organ label",
            "2nd_manual/{0}_manual2.gif": "rater mask",
            "mask/{0}_training_mask.gif": "body mask",
        },
        CASE_NUMBERS,
    ),
    "a mask among the images": (
        {
            "images/{0}_t2.nii": "image image",
            "images/{0}_body.nii": "body mask",
            "labels/{0}.nii": "lesion label",
        },
        CASE_NUMBERS,
    ),
    "a consensus": (
        {
            "{0}/flair.nii": "image image",
            "{0}/rater1.nii": "rater mask",
            "{0}/rater2.nii": "organ mask",
            "{0}/consensus.nii": "organ label",
        },
        CASE_NUMBERS,
    ),
    "a filled overlay": (
        {"{0}/a.png": "painted none", "{0}/b.png": "colour image", "{0}/c.png": "organ label"},
        CASE_NUMBERS,
    ),
    "an outline overlay": (
        {"{0}.png": "colour image", "{0}_check.png": "outlined none", "{0}_mask.png": "organ label"},
        CASE_NUMBERS,
    ),
    "a JPEG overlay": (
        {"{0}/img.png": "colour image", "{0}/label.png": "organ label", "{0}/result.jpg": "painted none"},
        CASE_NUMBERS,
    ),
    "a field of view on a JPEG": (
        {
            "images/{0}_h.jpg": "colour image",
            "manual1/{0}_h.tif": "lesion label",
            "mask/{0}_h_mask.tif": "body mask",
        },
        CASE_NUMBERS,
    ),
    "an unknown modality": (
        {
            "imagesTr/A-{0}__CT.nii": "image image",
            "imagesTr/A-{0}__PT.nii": "second image",
            "labelsTr/A-{0}.nii": "lesion label",
        },
        CASE_NUMBERS,
    ),
    "thumbnails": (
        {"big/{0}.png": "image image", "small/{0}.png": "thumbnail none", "gt/{0}.png": "organ label"},
        CASE_NUMBERS,
    ),
    "numbered structures": (
        {
            "s{0}/ct.nii": "image image",
            "s{0}/seg/rib_1.nii": "lesion label",
            "s{0}/seg/rib_2.nii": "other label",
            "s{0}/seg/vertebrae_S1.nii": "rim label",
        },
        CASE_NUMBERS,
    ),
    "one case": ({"ct.nii.gz": "image image", "liver.nii.gz": "organ label"}, "x"),
    "BIDS with a brain mask": (
        {
            "sub-{0}/anat/sub-{0}_T1w.nii.gz": "image image",
            "derivatives/a/sub-{0}/anat/sub-{0}_desc-brain_mask.nii.gz": "body mask",
            "derivatives/b/sub-{0}/anat/sub-{0}_label-L_mask.nii.gz": "lesion label",
        },
        CASE_NUMBERS,
    ),
}


def write_tree(name):
    """Write the dataset `TREES[name]`, and return the expected role of each path for each case."""
    files, cases = TREES[name]
    write_phantom_dataset({path: text.split()[0] for path, text in files.items()}, cases.split())
    return [
        {path.format(*case.split("|")): text.split()[1] for path, text in files.items()}
        for case in cases.split()
    ]


def get_roles_by_path(case):
    roles_by_path = dict.fromkeys(case["images"], "image") | dict.fromkeys(case["labels"], "label")
    return roles_by_path | dict.fromkeys(case["masks"].values(), "mask")


def run_inspect(run_cli, *arguments):
    return json.loads(run_cli("inspect", *arguments, "--json").out)


def list_record_files(record):
    return [*record["images"], *record.get("labels", [record.get("label")]), *record.get("masks", [])]


@pytest.mark.parametrize("name", TREES)
def test_each_file_gets_its_role_with_no_option(run_cli, name):
    expected, report = write_tree(name), run_inspect(run_cli, "data")
    used = [{path: role for path, role in case.items() if role != "none"} for case in expected]
    assert sorted(sorted(get_roles_by_path(case).items()) for case in report["cases"]) == sorted(
        sorted(case.items()) for case in used
    )
    assert {*report["left_out"]} == {
        path for case in expected for path, role in case.items() if role == "none"
    }

    # Each file of a sample is its source's file, flipped, and OUT is discovered with the same roles.
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    records = read_manifest()[1]
    for original, sample in zip(records[::2], records[1::2], strict=True):
        for before, after in zip(list_record_files(original), list_record_files(sample), strict=True):
            array = load_voxels(Path("out", before["path"]))
            axis = 1 if before["path"].endswith((".png", ".tif")) else 0
            assert np.array_equal(load_voxels(Path("out", after["path"])), np.flip(array, axis)), after[
                "path"
            ]
    Path("out/manifest.jsonl").unlink()
    rediscovered = [sorted(get_roles_by_path(case)) for case in run_inspect(run_cli, "out")["cases"]]
    assert sorted(rediscovered) == sorted(
        sorted(file["path"] for file in list_record_files(record)) for record in records
    )


@pytest.mark.parametrize("name", TREES)
def test_the_printed_description_gives_the_same_output(run_cli, name):
    write_tree(name)
    run_cli("expand", "data", "plain", "-n", 1, "-r", "rigid")
    write_text_file("description.toml", run_cli("inspect", "data", "--describe").out)
    run_cli("expand", "data", "described", "-n", 1, "-r", "rigid", "--dataset", "description.toml")
    detected, described = read_file_contents("plain"), read_file_contents("described")
    assert all(described[path] == data for path, data in detected.items() if path != "manifest.jsonl")
    assert len(run_inspect(run_cli, "described")["cases"]) == len(read_manifest("plain")[1])


AMBIGUOUS_TREES = {
    "names contradict voxels": {"p{0}/flair.nii": "image", "p{0}/mask.nii": "body", "p{0}/wmh.nii": "lesion"},
    "nested labels": {
        "{1}/images/{0}.png": "image",
        "{1}/lung masks/{0}.png": "organ",
        "{1}/infection masks/{0}.png": "lesion",
    },
    "two encodings": {
        "video{0}/frame_{0}_endo.png": "colour",
        "video{0}/frame_{0}_endo_color_mask.png": "classes",
        "video{0}/frame_{0}_endo_watershed_mask.png": "classes",
    },
    "two label directories": {
        "images/{0}.png": "image",
        "labels/{0}.png": "organ",
        "masks/{0}_m.png": "rater",
    },
    "a table": {"x/{0}.png": "image", "y/{0}.png": "organ", "z/{0}.png": "rater"},
}


@pytest.mark.parametrize("name", AMBIGUOUS_TREES)
def test_each_suggestion_for_ambiguous_labels_loads_every_case(run_cli, name):
    write_phantom_dataset(AMBIGUOUS_TREES[name], ["1|benign", "2|benign", "3|malignant", "4|normal"])
    if name == "a table":
        write_text_file(
            "data/pairs.csv",
            "image,my_label,your_label\n" + "".join(f"x/{n}.png,y/{n}.png,z/{n}.png\n" for n in "1234"),
        )
    suggestions = parse_suggested_options(run_cli("expand", "data", "out", status=1).err)
    assert len(suggestions) > 1 and not Path("out").exists()
    label_choices = set()
    for index, options in enumerate(suggestions):
        run_cli("expand", "data", f"out{index}", "-n", 1, *options)
        records = read_manifest(f"out{index}")[1]
        assert [len(list_record_files(record)) for record in records] == [
            3
        ] * 8 and "--skip-unpaired" not in options
        label_choices.add(tuple(file["path"] for file in records[0].get("labels", [records[0].get("label")])))
        assert len(run_inspect(run_cli, f"out{index}")["cases"]) == 8
    assert len(label_choices) == len(suggestions)


def test_unrelated_images_with_equal_keys_are_ambiguous(run_cli):
    write_phantom_dataset({"north/{0}.png": "image", "gt/{0}.png": "organ"}, "1234")
    for number in "1234":
        save_array(f"data/south/{number}.png", make_phantom_arrays(f"elsewhere {number}")["image"])
    suggestions = parse_suggested_options(run_cli("inspect", "data", status=1).err)
    assert [len(run_inspect(run_cli, "data", *options)["cases"][0]["images"]) for options in suggestions] == [
        1,
        1,
        2,
    ]


def test_a_suggestion_reports_the_images_that_it_omits(run_cli):
    write_phantom_dataset(
        {"{0}/t{1}.tif": "image", "{0}_ST/SEG/man_seg{1}.tif": "organ"},
        ["01|000", "01|001", "02|000", "02|001"],
    )
    write_phantom_dataset({"{0}_GT/SEG/man_seg{1}.tif": "organ"}, ["01|000", "02|000"])
    stderr = run_cli("inspect", "data", status=1).err
    assert [
        len(run_inspect(run_cli, "data", *options)["cases"])
        for options in sorted(parse_suggested_options(stderr))
    ] == [2, 4]
    assert "without the 2 images" in stderr and stderr.count("--skip-unpaired") == 1


@pytest.mark.parametrize("labels", ["labels/7{0}.png", "labels/{0}x.png", "elsewhere/gt/z{0}9.png"])
def test_unpaired_labels_are_an_error(run_cli, labels):
    write_phantom_dataset({"images/c{0}.png": "image", "fov/c{0}.png": "body"}, "1234")
    write_phantom_dataset({labels: "organ"}, "5678")
    assert "a label with no image" in run_cli("expand", "data", "out", status=1).err


@pytest.mark.parametrize("cases", ["1", "123"])
def test_names_with_nothing_in_common_are_not_paired(run_cli, cases):
    write_phantom_dataset({"images/c{0}.png": "image", "labels/c9{0}.png": "organ"}, cases)
    assert "no pairs" in run_cli("inspect", "data", status=1).err


def test_an_unlabelled_diagnosis_directory_is_not_a_channel(run_cli):
    write_phantom_dataset(
        {"benign/benign ({0}).png": "image", "benign/benign ({0})_mask.png": "organ"}, "123"
    )
    write_phantom_dataset({"normal/normal ({0}).png": "second"}, "123")
    assert run_cli("inspect", "data", status=1).err.count("an image with no label") == 3


@pytest.mark.parametrize("options", [[], ["--images", "{case}.png", "--labels", "{case}_mask*.png"]])
def test_parts_of_one_class_become_their_union(run_cli, options):
    write_phantom_dataset({"c{0}.png": "image", "c{0}_mask.png": "organ"}, "123")
    save_array("data/c2_mask_1.png", make_phantom_arrays("2")["other"] > 0)
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP), *options)
    union = make_phantom_arrays("2")["organ"] | make_phantom_arrays("2")["other"]
    assert np.array_equal(load_array("out/c2_mask.png"), union) and not list(Path("out").glob("*mask_1*"))
    assert np.array_equal(load_array("out/c2_aug001_mask.png"), union[:, ::-1])


def test_a_numbered_part_needs_no_word_before_it(run_cli):
    write_phantom_dataset({"images/c{0}.png": "image", "masks/c{0}.png": "organ"}, "12345")
    save_array("data/masks/c2_2.png", make_phantom_arrays("2")["other"])
    assert run_inspect(run_cli, "data")["cases"][1]["labels"] == ["masks/c2.png", "masks/c2_2.png"]


def test_a_name_does_not_outrank_a_label_that_more_cases_have(run_cli):
    write_phantom_dataset({"{0}/image/{0}.png": "image", "{0}/lesion/{0}_lesion.png": "organ"}, "1234")
    write_phantom_dataset({"{0}/roi/{0}_Label.png": "lesion"}, "13")
    assert len(parse_suggested_options(run_cli("inspect", "data", status=1).err)) == 3


def test_sequential_test_ids_are_not_patient_ids(run_cli):
    write_phantom_dataset(
        {"train/{0}_{1}.tif": "image", "train/{0}_{1}_mask.tif": "organ"}, ["1|1", "1|2", "2|1", "2|2"]
    )
    write_phantom_dataset({"test/{0}.tif": "image"}, "12")
    report = run_inspect(run_cli, "data")
    assert report["held_back"] == [] and report["patients"] == ["1", "2"]


@pytest.mark.parametrize(
    "label_template", ["{c}/masks/{h}.png", "{c}/masks/cell_{n}.png", "masks/{c}_{n}.png"]
)
@pytest.mark.parametrize("use_patterns", [False, True])
def test_instance_files_are_merged_into_one_label_map(run_cli, label_template, use_patterns):
    instance_counts = {"a0f3c1": 1, "b17d22": 2, "c9e0e4": 3}
    for case, instance_count in instance_counts.items():
        arrays = make_phantom_arrays(case)
        save_array(f"data/{case}/images/{case}.png", arrays["image"])
        for n, name in enumerate(["rim", "other", "lesion"][:instance_count], 1):
            save_array("data/" + label_template.format(c=case, n=n, h=f"{n}e{case[::-1]}"), arrays[name])
    pattern = re.sub("{[hn]}", "*", label_template).replace("{c}", "{case}")
    options = ["--images", "{case}/images/{case}.png", "--labels", pattern] if use_patterns else []
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP), *options)
    assert (
        run_inspect(run_cli, "data", *options)["instances"] and len(run_inspect(run_cli, "out")["cases"]) == 6
    )
    original, sample = (
        load_array(Path("out", record["label"]["path"])) for record in read_manifest()[1][-2:]
    )
    arrays = make_phantom_arrays("c9e0e4")
    assert np.array_equal(
        original, arrays["rim"] // 255 + arrays["other"] // 255 * 2 + arrays["lesion"] // 255 * 3
    )
    assert np.array_equal(sample, original[:, ::-1])


def test_a_user_specified_overlay_image_is_rejected(run_cli):
    write_phantom_dataset({"a/{0}.png": "colour", "b/{0}.png": "painted", "c/{0}.png": "organ"}, "123")
    options = ["--images", "a/{case}.png", "--images", "b/{case}.png", "--labels", "c/{case}.png"]
    assert "b/1.png is an overlay of the label" in run_cli("inspect", "data", *options, status=1).err


def test_a_binary_channel_stays_binary(run_cli):
    files = {
        "imagesTr/c{0}_0000.nii.gz": "image",
        "imagesTr/c{0}_0001.nii.gz": "organ",
        "labelsTr/c{0}.nii.gz": "lesion",
    }
    write_phantom_dataset(files, "123")
    for case in "123":
        save_voxels(
            f"data/imagesTr/c{case}_0001.nii.gz", make_phantom_arrays(case, True)["organ"].astype(np.float32)
        )
    for command in ("expand", "carvemix"):
        run_cli(
            command,
            "data",
            command,
            "-n",
            3,
            "-r",
            write_recipe({"op": "rotate"}, {"op": "noise", "channels": "all"}),
        )
        for record in read_manifest(command)[1]:
            assert np.unique(load_array(Path(command, record["images"][1]["path"]))).tolist() == [0, 1]


def test_a_table_may_list_two_formats_and_a_sequence(run_cli):
    files = {
        "PNG/Original/{0}.png": "colour",
        "PNG/Truth/{0}.png": "organ",
        "TIF/Original/{0}.tif": "colour",
        "TIF/Truth/{0}.tif": "organ",
    }
    write_phantom_dataset(files, "1234")
    rows = [
        f"{n // 3},TIF/Original/{n}.tif,TIF/Truth/{n}.tif,PNG/Original/{n}.png,PNG/Truth/{n}.png"
        for n in (1, 2, 3, 4)
    ]
    write_text_file(
        "data/m.csv",
        "\n".join(["sequence_id,tif_image_path,tif_mask_path,png_image_path,png_mask_path", *rows]),
    )
    assert "TIF/Original/1.tif" in run_cli("expand", "data", "out", "-n", 1).err
    assert (
        Path("out/m.csv").read_text().splitlines()[2] == "0,PNG/Original/1_aug001.png,PNG/Truth/1_aug001.png"
    )
    assert read_manifest()[0]["patients"] == {"1": "0", "2": "0", "3": "1", "4": "1"}


@pytest.mark.parametrize("layout", ["same", "nnunet"])
def test_every_omitted_file_is_reported(run_cli, layout):
    write_phantom_dataset({"images/{0}.png": "image", "masks/{0}.png": "organ", "fov/{0}.png": "body"}, "12")
    other_paths = [
        "images/LICENSE.txt",
        "masks/ATTRIBUTION.txt",
        "docs/paper.pdf",
        "notes/1.txt",
        "train.py",
        "a.npz",
    ]
    for path in other_paths:
        write_text_file(f"data/{path}", "text")
    stderr = run_cli("expand", "data", "out", "-n", 1, "--layout", layout).err
    assert [
        path for path in (*other_paths, "fov/1.png") if path not in stderr and not Path("out", path).exists()
    ] == []
    assert Path("out/images/LICENSE.txt").exists() == (layout == "same")


UNSUPPORTED_FILES = {
    "scans/1/IM000001": (bytes(128) + b"DICM", "DICOM.*augctl convert"),
    "scans/1.dcm": (b"", "DICOM.*augctl convert"),
    "volume_1.h5": (b"", "HDF5.*augctl convert"),
    "slice1.npz": (b"", "npz.*augctl convert"),
    "Annotations/1.xml": (b"", "XML files.*GeoJSON"),
}


@pytest.mark.parametrize("path", UNSUPPORTED_FILES)
@pytest.mark.parametrize("has_images", [False, True])
def test_an_unsupported_format_is_reported_with_a_remedy(run_cli, path, has_images):
    write_text_file(f"data/{path}", "").write_bytes(UNSUPPORTED_FILES[path][0])
    if has_images:
        write_phantom_dataset({"photos/{0}.png": "image"}, "1")
    assert re.search(UNSUPPORTED_FILES[path][1], run_cli("inspect", "data", status=1).err)


def test_inspect_shows_the_role_and_evidence_of_each_file_group(run_cli):
    write_tree("BraTS with a brain mask")
    assert re.search(
        r"\nmask +\S+_mask.nii \(4 files\): it matches the image's foreground", run_cli("inspect", "data").out
    )


@pytest.mark.parametrize(
    ("name", "channels", "classes"),
    [
        ("a directory per channel", ["t1", "t2"], ["background", "class_1"]),
        ("AtriaSeg", ["lgemri"], ["background", "laendo", "lawall"]),
        ("AeroPath", ["CT"], ["background", "airways", "lungs"]),
        ("IDRiD", ["R", "G", "B"], ["background", "Microaneurysms", "Hard Exudates", "Optic Disc"]),
        ("numbered structures", ["CT"], ["background", "rib_1", "rib_2", "vertebrae_S1"]),
        ("one case", ["CT"], ["background", "liver"]),
    ],
)
def test_channels_and_classes_keep_their_names(run_cli, name, channels, classes):
    write_tree(name)
    run_cli("expand", "data", "out", "-n", 1, "--layout", "nnunet")
    written = json.loads(Path("out/dataset.json").read_text())
    assert list(written["channel_names"].values()) == channels and sorted(written["labels"]) == sorted(
        classes
    )


def test_the_real_layouts_need_no_option(run_cli, real_data):
    report = run_inspect(run_cli, real_data / "sclerosis")
    assert [case["id"] for case in report["cases"]] == ["patient19", "patient26"]
    assert [channel["name"] for channel in report["cases"][0]["channels"]] == ["FLAIR", "T1"]
    assert "GOLD_STANDARD" in report["cases"][0]["label"]
    report = run_inspect(run_cli, real_data / "ultrasound")
    masks = {
        path.relative_to(real_data / "ultrasound").as_posix()
        for path in real_data.glob("ultrasound/*/*_mask*")
    }
    assert (
        len(report["cases"]) == 101 and {path for case in report["cases"] for path in case["labels"]} == masks
    )
    assert len(report["classes"]) == 2
