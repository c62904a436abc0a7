"""A description overrides detection, and an option overrides the description."""

import json
import tomllib
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    load_array,
    read_file_contents,
    read_manifest,
    read_samples,
    read_splits,
    save_array,
    write_recipe,
    write_text_file,
)
from phantoms import make_phantom_arrays, write_phantom_dataset

import augctl

FILES = {
    "{0}/{1}/flair.nii.gz": "image",
    "{0}/{1}/t1.nii.gz": "second",
    "{0}/{1}/structures/kidney.nii.gz": "organ",
    "{0}/{1}/structures/tumour.nii.gz": "lesion",
    "{0}/{1}/mask.nii.gz": "body",
}
CASES = ["anna|11_a", "anna|11_b", "ben|12_a", "cleo|13_a", "dora|test14"]


def test_documented_example_runs_and_replays(run_cli):
    text = (REPOSITORY_ROOT / "docs/description.md").read_text("utf-8").split("```toml\n")[1].split("```")[0]
    write_phantom_dataset(FILES, CASES)
    write_text_file("data/augctl.toml", text.replace("'^(\\d+)_'", "'(\\d+)_'"))
    stderr = run_cli("carvemix", "data", "out", "-n", 1).err
    header, records = read_manifest()
    assert "lesion: class 2 (tumour), within the mask brain" in stderr
    assert [record["id"] for record in records if record.get("split") == "test"] == ["dora_test14"]
    assert header["patients"]["anna_11_a"] == header["patients"]["anna_11_b"] == "11"
    assert [file["name"] for file in (*records[1]["labels"], *records[1]["masks"])] == [
        "kidney",
        "tumour",
        "brain",
    ]
    for file in (*records[0]["images"], *records[1]["labels"], *records[1]["masks"]):
        assert nibabel.load(Path("out", file["path"])).header.get_zooms() == pytest.approx((1.4, 1.4, 10))
    run_cli("verify", "out")
    run_cli("replay", "out", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")
    assert len(augctl.inspect("out")["cases"]) == len(records)


def test_describe_prints_the_detected_settings(run_cli):
    write_phantom_dataset(FILES, ["a|1", "b|2", "c|3"])
    description = tomllib.loads(run_cli("inspect", "data", "--describe").out)
    assert description == {
        "images": {"flair": "*/{case}/flair.nii.gz", "t1": "*/{case}/t1.nii.gz"},
        "labels": ["*/{case}/structures/{class}.nii.gz"],
        "masks": {"mask": "*/{case}/mask.nii.gz"},
        "classes": {"1": "kidney", "2": "tumour"},
        "background": 0,
        "instances": False,
        "modality": "relative",
    }


def test_options_override_the_description(run_cli):
    write_phantom_dataset(
        {"x/{0}.png": "image", "a/{0}.png": "organ", "b/{0}.png": "lesion"}, ["p1_s", "p1_t", "p2_s"]
    )
    write_text_file("description.toml", "labels = 'a/{case}.png'\npatient = '_(.)'\nmodality = 'pet'")
    run_cli(
        "expand",
        "data",
        "out",
        "-n",
        1,
        "--dataset",
        "description.toml",
        "--labels",
        "b/{case}.png",
        "--group-by",
        r"p\d",
    )
    assert read_manifest()[1][0]["label"]["path"] == "b/p1_s.png" and ["p1_s", "p1_t"] in [
        fold["val"] for fold in read_splits()
    ]
    assert Path("out/augctl.toml").read_text() == 'modality = "pet"\n'


def test_a_changed_description_triggers_a_rerun(run_cli):
    write_phantom_dataset({"images/{0}.png": "image", "labels/{0}.png": "classes"}, "ab")
    for name in ("liver", "lung"):
        write_text_file("data/augctl.toml", f"classes = {{ 1 = '{name}' }}")
        run_cli("expand", "data", "out", "-n", 1, "--layout", "nnunet")
        assert name in json.loads(Path("out/dataset.json").read_text())["labels"]


def test_label_grid_replaces_a_mismatched_label_affine(run_cli):
    arrays = make_phantom_arrays("a", True)
    affine = np.array([[-0.8, 0, 0, 90], [0, 0.8, 0, -7], [0, 0, 2, 3], [0, 0, 0, 1]])
    save_array("data/volume-1.nii", arrays["image"], affine=affine)
    save_array("data/segmentation-1.nii", arrays["organ"])
    assert 'label_grid = "image"' in run_cli("expand", "data", "out", status=1).err
    write_text_file("data/augctl.toml", 'label_grid = "image"')
    run_cli("expand", "data", "out", "-n", 1)
    written = nibabel.load("out/segmentation-1.nii")
    assert np.array_equal(written.dataobj, arrays["organ"]) and np.allclose(written.affine, affine)


def test_thick_slice_spacing_keeps_rotation_in_plane(run_cli):
    write_phantom_dataset({"images/{0}.nii": "image", "labels/{0}.nii": "organ"}, "a")
    write_text_file("data/augctl.toml", "spacing = [1, 1, 10]")
    run_cli("expand", "data", "out", "-n", 3, "-r", write_recipe({"op": "rotate", "degrees": [20, 40]}))
    labelled_slices = make_phantom_arrays("a", True)["organ"].any(axis=(0, 1))
    assert all(np.array_equal(label.any(axis=(0, 1)), labelled_slices) for _, _, label in read_samples())


def test_lesions_are_pasted_only_in_the_placement_region(run_cli):
    write_phantom_dataset({"{0}/x.png": "image", "{0}/seg.png": "lesion"}, "abcd")
    for case in "abcd":
        save_array(f"data/{case}/left.png", (np.arange(72) < 37) * make_phantom_arrays(case)["body"])
    write_text_file("data/augctl.toml", "region = 'left'")
    run_cli("carvemix", "data", "out", "-n", 4, "--save-regions")
    for record, _, label in read_samples():
        host_lesion = make_phantom_arrays(record["sources"][0])["lesion"]
        assert not (load_array(Path("out", record["region"]["path"])) & (host_lesion == 0))[:, 37:].any()
        assert not label[:, 37:][host_lesion[:, 37:] == 0].any()


def test_held_out_images_need_no_labels(run_cli):
    write_phantom_dataset({"images/{0}.png": "image", "labels/{0}.png": "organ"}, ["a", "b", "late1"])
    write_phantom_dataset({"images/{0}.png": "image"}, ["late2"])
    write_text_file("data/augctl.toml", "held_out = 'LATE*'")
    run_cli("expand", "data", "out", "-n", 1)
    assert sorted(path.name for path in Path("out/images").glob("late*")) == ["late1.png", "late2.png"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("lables = 'x'", "did you mean 'labels'"),
        ("labels = 3", "labels: expected text"),
        ("labels = 'labels/a.png'", "has no {case}"),
        ("spacing = [1, 0]", "spacing: expected a number"),
        ("classes = { kidney = 'one' }", "classes: expected a class"),
        ("modality = { flair = 'mri' }", "has no channel 'flair'"),
        ("held_out = 'test*'", "matches no case"),
        ("lesion = 'tumour'", "no class named 'tumour'"),
        ("background = 7", "no label contains 7"),
        ("background = ", "not valid TOML"),
    ],
)
def test_an_invalid_description_is_a_usage_error(run_cli, text, expected_message):
    write_phantom_dataset({"images/{0}.png": "image", "labels/{0}.png": "organ"}, "ab")
    write_text_file("data/augctl.toml", text)
    assert expected_message in run_cli("carvemix", "data", "out", status=2).err and not Path("out").exists()
