"""The contents of the report, for each type of DATA and OUT."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    BRAINS_DIRECTORY,
    CELLS_DIRECTORY,
    REPOSITORY_ROOT,
    load_array,
    read_manifest,
    read_splits,
    save_array,
    write_case_arrays,
    write_recipe,
    write_text_file,
)
from phantoms import make_ball_mask
from report_pages import ReportPage, get_text, write_disc_dataset, write_report
from scipy import ndimage

import augctl
from augctl.ops import OPERATIONS
from augctl.visualization.report import gallery, step_text

MANIFESTS = REPOSITORY_ROOT / "tests/output/manifests"


def list_roles(card):
    return [figure.get("class") for figure in card.iter("figure") if figure.get("class") != "close-up"]


def read_scores(page):
    return [float(get_text(card.find("header/span[2]"))) for card in page.cards.values()]


def test_mixes_are_ranked_beside_their_sources_with_steps_and_methods(run_cli):
    run_cli("carvemix", BRAINS_DIRECTORY, "out", "-n", 1, "-r", "kerfoot", "--seed", 41)
    assert run_cli("report", "out", "report.html").out == "report.html\n"
    page = ReportPage("report.html")
    assert "images of patients" in get_text(page.root.find("body")[0])
    section_ids = [section.get("id") for section in page.root.iter("section")]
    assert section_ids == ["attention", "samples", "classes", "folds", "methods"]
    samples = {record["id"]: record for record in read_manifest()[1] if record["steps"]}
    scores = read_scores(page)
    assert page.cards.keys() == samples.keys() and scores == sorted(scores, reverse=True)
    for (name, card), score in zip(page.cards.items(), scores, strict=True):
        host, donor = samples[name]["sources"]
        assert [get_text(caption) for caption in card.iter("figcaption")][:2] == [
            f"Host {host}",
            f"Donor {donor}",
        ]
        assert len(card.find("ol")) == len(samples[name]["steps"]) and donor in get_text(card.find("ol"))
        assert score >= round(samples[name]["outlier_score"], 2)
    methods = page.get_section_text("methods")
    for text in (f"augctl {augctl.__version__} (seed 41)", "6 samples", "up to 5px", "Zhang X", "Kerfoot E"):
        assert text in methods
    assert "Ronneberger" not in methods and {"oedema", "tumour core"} < page.read_fold_table().keys()


def test_methods_have_the_parameters_of_a_custom_recipe():
    recipe = write_recipe(
        {"op": "rotate", "degrees": [-7, 23], "p": 0.9}, {"op": "simard"}, {"op": "blur", "p": 0}
    )
    augctl.expand(write_disc_dataset(), "out", recipe=recipe, count=4)
    methods = write_report().get_section_text("methods")
    assert "rotation (\u22127 to 23°, probability 0.9)" in methods and "4 samples from 4 of them" in methods
    assert "Simard PY" in methods and "blur" not in methods and "recipe" not in methods


def test_every_operation_has_a_description():
    assert step_text.OPERATION_TEXTS.keys() == OPERATIONS.keys()


@pytest.mark.parametrize("name", ["1-operations", "1-cells", "1-stacks", "2-fitted", "2-colour", "2-splice"])
def test_outputs_of_earlier_releases_are_measured_and_plotted(name):
    data = {"1-cells": CELLS_DIRECTORY, "1-stacks": MANIFESTS / "stacks", "2-colour": MANIFESTS / "colour"}
    path = MANIFESTS / f"format-{name}.jsonl"
    records = [json.loads(line) for line in path.read_text("utf-8").splitlines()[1:]]
    data_path = data.get(name, BRAINS_DIRECTORY)
    try:
        augctl.replay(path, data_path, "out", notify=lambda notice: None)
    except augctl.DataError as error:  # Another processor type may round differently.
        assert "differ from the recorded ones" in str(error)
        shutil.rmtree("out/.augctl", ignore_errors=True)
        shutil.copy(path, "out/manifest.jsonl")
    page = write_report(data=data_path)
    assert page.cards.keys() == {record["id"] for record in records if record["steps"]}
    assert all(list_roles(card)[0] == "host" for card in page.cards.values()) and max(read_scores(page)) > 0


def test_a_leak_is_reported_and_not_denied_by_the_methods():
    augctl.expand(write_disc_dataset(), "out", copies=1, recipe="rigid")
    assert "no sample that derives from a validation patient" in write_report().get_section_text("methods")
    splits = read_splits()
    splits[0]["train"].append(f"{splits[0]['val'][0]}_aug001")
    write_text_file("out/splits_final.json", splits)
    page = write_report()
    assert "Error:" in page.get_section_text("attention") and "validation" not in page.get_section_text(
        "methods"
    )


@pytest.mark.parametrize("layout", ["same", "nnunet"])
def test_data_supplies_the_originals_that_out_lacks(layout):
    data = write_disc_dataset()
    for path in data.glob("labels/*"):
        save_array(path, 7 * load_array(path))  # nnU-Net's layout renumbers this class.
    augctl.expand(data, "full", copies=1, layout=layout, notify=lambda notice: None)
    augctl.expand(data, "out", copies=1, layout=layout, originals=False, notify=lambda notice: None)
    page = write_report()
    assert all(list_roles(card) == ["sample"] for card in page.cards.values())
    assert "--data" in page.get_section_text("attention")
    expected, page = write_report("full"), write_report(data=data)
    assert page.get_section_text("samples") == expected.get_section_text("samples")
    assert page.read_fold_table() == expected.read_fold_table()
    for role in ("host", "sample"):
        outlines = page.read_figure(page.cards["a_aug001"], role)[1]
        assert (outlines == (86, 180, 233, 255)).all(axis=2).any()  # the colour of the first class

    save_array("data/labels/a.png", np.zeros((64, 64), np.uint8))
    with pytest.raises(augctl.DataError, match=r"labels/a\.png"):
        write_report(data=data)


def test_fold_table_counts_classes_and_names_those_that_a_fold_lacks():
    data = write_disc_dataset()
    save_array("data/labels/c.png", 2 * load_array("data/labels/c.png"))
    write_text_file("data/augctl.toml", 'classes = { 1 = "disc", 2 = "rare" }')
    augctl.expand(data, "out", copies=2, recipe="rigid", notify=lambda notice: None)
    page, splits = write_report(), read_splits()
    table, parts = page.read_fold_table(), [fold[part] for fold in splits for part in ("train", "val")]
    assert table["Patients"] == [str(len({name[0] for name in part})) for part in parts]
    assert table["Samples"] == [str(sum("_aug" in name for name in part)) for part in parts]
    assert table["rare"] == [str(sum(name[0] == "c" for name in part)) for part in parts]
    [index] = (index for index, fold in enumerate(splits) if "c" in fold["val"])
    other_indices = ", ".join(str(other) for other in range(5) if other != index)
    assert f"Fold {index} never trains on rare." in page.get_section_text("attention")
    assert f"Folds {other_indices} never validate on rare." in page.get_section_text("attention")


def test_plain_data_and_its_output_show_misaligned_labels_and_near_duplicates():
    data = write_disc_dataset(list("abcdefghijkl"))
    save_array("data/labels/e.png", np.roll(load_array("data/labels/e.png"), 25, axis=0))
    write_case_arrays(load_array("data/images/a.png") + 1, load_array("data/labels/a.png"), ".png", "copy")
    augctl.expand(data, "out", copies=1, recipe="rigid", notify=lambda notice: None)
    for dataset in ("out", data):
        page = write_report(dataset)
        captions = [get_text(caption) for caption in page.find_by_id("attention").iter("figcaption")]
        assert captions[0].startswith("e beats") and captions[-2:] == ["a", "copy"]
    assert (
        not page.cards
        and page.find_by_id("methods") is None
        and "13 of 13" in page.get_section_text("classes")
    )


def test_held_out_cases_are_neither_plotted_as_originals_nor_omitted_from_the_folds():
    data = write_disc_dataset(["a", "b", "c", "val_d", "val_e"])
    for path in data.glob("*/*.png"):
        target = data / ("val" if "val" in path.name else "train") / path.parent.name / path.name
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    augctl.expand(data, "out", copies=1, recipe="rigid")
    page = write_report()
    assert "in 3 of 3 originals" in page.get_section_text("classes")
    assert page.read_fold_table()["class 1"][:2] == ["6", "2"] and "2 held-out cases" in get_text(page.root)


@pytest.mark.parametrize(
    ("surroundings_hu", "name", "low", "high"), [(-800, "lung", -1350, 150), (60, "soft tissue", -200, 300)]
)
def test_ct_is_shown_in_three_planes_to_scale_in_the_window_of_its_lesion(surroundings_hu, name, low, high):
    shape, spacing = (48, 48, 12), (2, 2, 8)
    lesion = make_ball_mask(shape, (30, 18, 7), 14, spacing)
    image = np.full(shape, -1000, np.int16)
    image[6:42, 6:42] = surroundings_hu
    image[lesion] = 0
    data = write_case_arrays(image, lesion.astype(np.uint8), spacing=spacing)
    recipe = write_recipe({"op": "shift", "max": "4%"})
    augctl.expand(data, "out", copies=1, recipe=recipe, modality="ct", notify=lambda notice: None)
    page = write_report()
    card = page.cards["a_aug001"]
    assert f"{name} window" in get_text(card) and "no folds" in page.get_section_text("folds")
    pixels, outlines = page.read_figure(card, "sample")
    for plane, plane_outlines in zip(
        *(np.array_split(array, 3, axis=1) for array in (pixels, outlines)), strict=True
    ):
        rows, columns = np.nonzero(plane_outlines[..., 3] == 255)
        assert 0.7 < np.ptp(rows) / np.ptp(columns) < 1.4  # The voxels are 4 times as thick as wide.
        assert plane[int(rows.mean()), int(columns.mean()), 0] == pytest.approx(
            255 * -low / (high - low), abs=6
        )


def test_the_planes_of_a_mix_pass_through_the_added_lesion():
    shape = (40, 40, 40)
    for name, centre, radius in (("a", (11, 11, 11), 6), ("b", (28, 28, 28), 4)):
        lesion = make_ball_mask(shape, centre, radius)
        image = np.random.default_rng(radius).uniform(50, 70, shape) + 100 * lesion
        write_case_arrays(image.astype(np.float32), (lesion * radius).astype(np.uint8), name=name)
    augctl.carvemix("data", "out", copies=1, exact=True, lesion_labels=[4, 6], notify=lambda notice: None)
    page = write_report()
    outlines = page.read_figure(page.cards["a_mix001"], "sample")[1]
    for plane in np.array_split(outlines, 3, axis=1):  # The host's larger lesion has the second colour.
        assert {*map(tuple, plane[plane[..., 3] == 255].tolist())} == {(86, 180, 233, 255)}


def test_a_series_is_shown_at_its_first_labelled_frame_with_that_frames_label():
    labels = np.zeros((32, 32, 8, 3), np.uint8)
    labels[4:12, 4:12, 2:6, 1:] = labels[18:28, 18:28, 2:6, 2] = 1
    image = np.random.default_rng(0).uniform(20, 30, labels.shape) + 100 * labels
    data = write_case_arrays(image.astype(np.float32), labels)
    augctl.expand(data, "out", copies=1, recipe="rigid", notify=lambda notice: None)
    page = write_report()
    pixels, outlines = page.read_figure(page.cards["a_aug001"], "sample")
    is_inside = ndimage.binary_erosion(ndimage.binary_fill_holes(outlines[..., 3] > 0), iterations=6)
    assert is_inside.any() and pixels[is_inside].mean() > 180


def test_only_some_samples_are_plotted_and_the_others_are_listed(monkeypatch):
    monkeypatch.setattr(gallery, "MAX_SHOWN_SAMPLES", 10)
    augctl.expand(write_disc_dataset(), "out", count=40, recipe="rigid")
    page = write_report()
    ranks = [get_text(card.find("header/span")) for card in page.cards.values()]
    assert ranks[:7] == [f"#{rank}" for rank in range(1, 8)] and len(ranks) <= 10
    assert sum("data-random" in card.attrib for card in page.cards.values()) == 3
    assert f"shown for {len(ranks)} of the 40 samples" in page.get_section_text("samples")
    assert len(page.find_by_id("unplotted").findall(".//tbody/tr")) == 40 - len(ranks)

    monkeypatch.setattr(gallery, "MAX_IMAGE_BYTES", 30_000)
    page = write_report()
    assert 0 < len(page.cards) < len(ranks)
    assert sum(len(image.get("href")) for image in page.root.iter("image")) < 41_000


def test_names_are_text_and_nothing_refers_outside_the_file():
    names = ["<script>alert(1)", "\"'><img src=x onerror=alert(1)>", "&amp;{{ 7 }}", "plain"]
    data = write_disc_dataset(names)
    write_text_file("data/augctl.toml", 'classes = { 1 = "</svg></style><script>\\u202e" }')
    augctl.expand(data, "<b>out", copies=1, recipe="rigid", notify=lambda notice: None)
    page = write_report("<b>out")
    assert page.cards.keys() == {f"{name}_aug001" for name in names}
    assert "</svg></style><script>\\u202e" in page.read_fold_table()
    assert len(page.root.findall(".//script")) == 1 and page.root.find(".//img") is None
    attributes = [item for element in page.root.iter() for item in element.items()]
    assert not [name for name, _ in attributes if name == "src" or name.startswith("on")]
    assert all(re.match("#|data:", value) for name, value in attributes if name == "href")
    assert page.root.find(".//meta[@http-equiv]").get("content").startswith("default-src 'none';")


def test_only_an_earlier_report_is_replaced_without_overwrite(run_cli):
    data = write_disc_dataset(["a", "b"])
    write_text_file("notes.html", "<p>notes</p>")
    assert "--overwrite" in run_cli("report", data, "notes.html", status=2).err
    assert Path("notes.html").read_text() == "<p>notes</p>"
    run_cli("report", data, "notes.html", "--overwrite")
    content = Path("notes.html").read_bytes()
    run_cli("report", data, "notes.html")
    assert Path("notes.html").read_bytes() == content
    run_cli("report", data, "data/images/a.png", "--overwrite", status=2)
    assert "--data" in run_cli("report", data, "report.html", "--data", data, status=2).err
    run_cli("expand", data, "out", "-r", "rigid", "-n", 1)
    assert "--group-by" in run_cli("report", "out", "report.html", "--group-by", "a", status=2).err
