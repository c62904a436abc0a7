"""Exact CarveMix and its baselines against the equations on whole volumes, and behaviour common to mixes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    BRAINS_DIRECTORY,
    load_array,
    read_manifest,
    read_samples,
    save_array,
    write_random_dataset,
    write_recipe,
)
from phantoms import make_ball_mask, write_head_phantom
from scipy import ndimage, stats

from augctl.core.cache import CacheSpec
from augctl.io import case_reader, formats
from augctl.ops.mix import lesion_region


def compute_signed_distance(lesion, spacing):
    return ndimage.distance_transform_edt(~lesion, spacing) - ndimage.distance_transform_edt(lesion, spacing)


def test_exact_carvemix_matches_the_papers_equations(run_cli):
    rng, shape, spacing = np.random.default_rng(0), (30, 26, 14), (0.8, 1.1, 2.5)
    labels = {name: np.zeros(shape, np.uint8) for name in ("classes", "border", "voxel", "healthy")}
    labels["classes"] = make_ball_mask(shape, (14, 12, 6), 7, spacing) * rng.integers(1, 4, shape, np.uint8)
    labels["classes"][27, 2, 1] = 2
    labels["border"][:9, -8:, :4], labels["voxel"][20, 9, 7] = 1, 3
    images = {name: rng.integers(-500, 500, (2, *shape), np.int16) for name in labels}
    for name, label in labels.items():
        save_array(f"data/labels/{name}.nii.gz", label, spacing)
        for channel in (0, 1):
            save_array(f"data/images/{name}_000{channel}.nii.gz", images[name][channel], spacing)
    run_cli("carvemix", "data", "out", "--exact", "-n", 12, "--save-regions")
    assert {record["sources"][1] for record, *_ in read_samples()} == {"classes", "border", "voxel"}
    for record, _, label in read_samples():
        (host, donor), lambda_mm = record["sources"], record["steps"][0]["lambda_mm"]
        distance = compute_signed_distance(labels[donor] > 0, spacing)
        mix_mask = distance <= lambda_mm
        assert host != donor and distance.min() / 2 <= lambda_mm <= -distance.min()
        assert np.array_equal(load_array(f"out/regions/{record['id']}.nii.gz"), mix_mask)
        assert np.array_equal(label, np.where(mix_mask, labels[donor], labels[host]))
        assert np.array_equal(
            [load_array(f"out/{file['path']}") for file in record["images"]],
            np.where(mix_mask, images[donor], images[host]),
        )
    assert len({image.tobytes() for _, image, _ in read_samples()}) == 48


def test_lambda_follows_the_papers_distribution(run_cli):
    shape = (256, 256)
    disc = make_ball_mask(shape, (128, 128), 100)
    for index in range(150):
        save_array(f"data/images/{index}.png", np.zeros(shape, np.uint8))
        save_array(f"data/labels/{index}.png", disc * np.uint8(index == 0))
    lines = run_cli(
        "carvemix", "data", "out", "--exact", "-n", 4, "--dry-run", "--json", "--no-originals"
    ).out.splitlines()
    relative_lambdas = (
        np.array([float(line.split('"lambda_mm":')[1].split("}")[0]) for line in lines])
        / -compute_signed_distance(disc, 1).min()
    )
    assert len(relative_lambdas) == 596 and not Path("out").exists()
    assert stats.kstest(relative_lambdas, lambda x: np.where(x < 0, 0.5 + x, 0.5 + x / 2)).pvalue > 0.01


def test_host_label_dtype_is_widened_for_the_donor_class_ids(run_cli):
    for name, dtype, class_id in (("a", bool, 1), ("b", np.uint16, 700)):
        save_array(
            f"data/images/{name}.png", np.random.default_rng(class_id).integers(0, 255, (30, 30), np.uint8)
        )
        save_array(
            f"data/labels/{name}.png",
            (make_ball_mask((30, 30), (9 + 12 * (class_id > 1), 15), 5) * class_id).astype(dtype),
        )
    run_cli("carvemix", "data", "out", "-n", 2, "--lesion-labels", "1,700")
    assert [set(np.unique(label)) for _, _, label in read_samples()] == [{0, 1, 700}] * 4


def test_missing_donor_error_states_the_reason(run_cli):
    write_head_phantom("a", radius=0)
    write_head_phantom("b", radius=0)
    assert "no case can be a donor" in run_cli("carvemix", "data", "out", status=1).err
    write_head_phantom("b", (40, 40, 41))
    assert "drop --exact" in run_cli("carvemix", "data", "out", "--exact", status=1).err
    assert (
        "another patient"
        in run_cli("carvemix", write_random_dataset(3, root="one"), "out", "--group-by", "c", status=1).err
    )


@pytest.mark.parametrize(
    ("options", "field", "value"),
    [
        (["--exact"], "lambda_mm", -99.0),
        ([], "piece", 9),
        (["--exact"], "donor", "a"),
        ([], "seeds", [[0, 0, 0]]),
    ],
)
def test_replay_names_the_step_field_that_does_not_fit_the_donor(run_cli, options, field, value):
    write_head_phantom("a", radius=0)
    write_head_phantom("b")
    run_cli("carvemix", "data", "out", "-n", 1, "--no-originals", *options)
    header, record = map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())
    step = record["steps"][0]
    piece = step.get("pieces", [{}])[0]
    {"piece": piece, "seeds": piece.get("lesion")}.get(field, step)[field] = value
    record["sources"][1] = step["donor"]
    Path("edited.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(record)}\n")
    assert f"step: {field} is " in run_cli("replay", "edited.jsonl", "data", "rebuilt", status=1).err


def test_cutmix_pastes_a_box(run_cli):
    run_cli("carvemix", write_random_dataset(3), "out", "--method", "cutmix", "--exact")
    for record, image, label in read_samples():
        box = tuple(map(slice, record["steps"][0]["start"], record["steps"][0]["stop"], strict=True))
        for directory, actual in (("images", image), ("labels", label)):
            host, donor = (load_array(f"data/{directory}/{name}.nii.gz") for name in record["sources"])
            host[box] = donor[box]
            assert np.array_equal(actual, host)


def test_mixup_blends_and_rejects_datasets_that_cannot_store_soft_labels(run_cli):
    run_cli("carvemix", write_random_dataset(3), "out", "--method", "mixup", "--exact")
    for record, image, label in read_samples():
        weight = record["steps"][0]["weight"]
        for directory, actual in (("images", image), ("labels", label)):
            host, donor = (load_array(f"data/{directory}/{name}.nii.gz") for name in record["sources"])
            np.testing.assert_allclose(actual, weight * donor + (1 - weight) * host, rtol=1e-5, atol=1e-6)
    assert (
        "one foreground class"
        in run_cli("carvemix", BRAINS_DIRECTORY, "o2", "--method", "mixup", status=2).err
    )
    assert (
        "floats"
        in run_cli(
            "carvemix", write_random_dataset(2, ".png", "flat"), "o2", "--method", "mixup", status=2
        ).err
    )


def test_recipe_is_applied_after_the_mix(run_cli):
    run_cli("carvemix", BRAINS_DIRECTORY, "plain", "-n", 1, "--save-regions")
    run_cli(
        "carvemix",
        BRAINS_DIRECTORY,
        "out",
        "-n",
        1,
        "--save-regions",
        "-r",
        write_recipe({"op": "flip", "axes": "x"}),
    )
    for path in Path("plain").glob("*/*mix*"):
        assert np.array_equal(load_array(path)[::-1], load_array("out" / path.relative_to("plain")))
    run_cli("expand", "out", "chained", "--count", 1)


def test_cases_are_decoded_about_four_times_with_small_caches(run_cli, monkeypatch):
    """With caches of 3 cases and 24 lesions, a case is decoded to analyze, measure, fit and render it."""
    decoded_paths, original_read = [], formats.read_image
    monkeypatch.setattr(
        formats,
        "read_image",
        lambda path, *arguments: decoded_paths.append(path) or original_read(path, *arguments),
    )
    monkeypatch.setattr(case_reader, "DECODED_CASES", CacheSpec(3, lambda value: 1))
    monkeypatch.setattr(lesion_region, "REGION_CACHE", CacheSpec(24, lambda value: 1))
    run_cli("carvemix", write_random_dataset(60), "out", "-j", 1, "-n", 5)
    assert len(decoded_paths) / 120 < 4.3


def test_carvemix_on_real_brains(run_cli, real_data):
    shutil.copytree(real_data / "brain", "data", ignore=shutil.ignore_patterns("pat0003*", "pat0004*"))
    run_cli(
        "carvemix", "data", "out", "-n", 1, "--no-originals", "--save-regions", "--lesion-labels", "1,2,3,4"
    )
    for record, image, label in read_samples():
        host, donor = (load_array(f"data/imagesTr/{name}_0000.nii.gz") for name in record["sources"])
        mix_mask = load_array(f"out/{record['region']['path']}") > 0
        assert np.array_equal(image[~mix_mask], host[~mix_mask])
        host_label, donor_label = (load_array(f"data/labelsTr/{name}.nii.gz") for name in record["sources"])
        assert {*np.unique(label)} == {*np.unique(donor_label)} and mix_mask[label != host_label].all()
        assert np.median(image[label > 0]) == pytest.approx(np.median(donor[donor_label > 0]), abs=1)
    assert read_manifest()[0]["mix"]["confine"]
