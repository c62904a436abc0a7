"""Test that the Python API matches the commands, does not leak folds, and restores process state."""

import gc
import json
import multiprocessing
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
from pathlib import Path
from typing import get_args

import nibabel
import numpy as np
import pytest
from helpers import (
    BRAINS_DIRECTORY,
    CELLS_DIRECTORY,
    load_array,
    make_random_case,
    read_file_contents,
    read_manifest,
    read_splits,
    rewrite_as_format_1,
    run_cli_subprocess,
    write_case_arrays,
    write_random_case,
    write_random_dataset,
    write_recipe,
    write_text_file,
)
from PIL import Image
from threadpoolctl import threadpool_info, threadpool_limits

import augctl
from augctl.cli import cli
from augctl.core.keywords import CarvemixKeywords
from augctl.core.options import MixRequest, RunOptions
from augctl.discovery.description import Description
from augctl.workflows.options import ParsedOptions


def load_channel_first(paths):
    """Load `paths` with nibabel or Pillow as one array of shape (channel, z, y, x) or (channel, y, x)."""
    channels = []
    for path in paths:
        array = load_array(path)
        if ".nii" in path.name:
            channels += list(array.T) if array.ndim == 4 else [array.T]
        else:
            channels += list(np.moveaxis(np.atleast_3d(array), -1, 0))
    return np.stack(channels)


def assert_equals_files(case, out, record):
    assert case.id == record["id"]
    assert np.array_equal(
        case.image, load_channel_first([Path(out, file["path"]) for file in record["images"]])
    )
    assert np.array_equal(case.label, load_channel_first([Path(out, record["label"]["path"])]))


def write_patient_dataset(patient_count=6, visit_count=2):
    """Write a dataset in which patient `k` has intensities from `1000 * k` to `1000 * (k + 1)`."""
    for index in range(patient_count * visit_count):
        image, label = make_random_case(index)
        write_case_arrays(
            image + 1000 * (index // visit_count), label, name=f"patient{index // visit_count}_v{index}"
        )
    return "data"


def get_patient_ids(case):
    return set(np.unique(case.image // 1000).astype(int).tolist())


def test_import_loads_no_heavy_dependency():
    script = "import sys, augctl; augctl.DataError; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "augctl" in loaded and not {"numpy", "numba", "joblib", "click", "torch"} & {*loaded}
    assert all(getattr(augctl, name) for name in augctl.__all__) and not hasattr(augctl, "nonesuch")


def test_keywords_and_flags_give_identical_output(run_cli):
    run_cli(
        "carvemix",
        BRAINS_DIRECTORY,
        "cli",
        "-n",
        1,
        "-r",
        "rigid",
        "--seed",
        3,
        "--no-harmonize",
        "--no-originals",
        "--lesion-labels",
        "2,1",
        "--swap-labels",
        "1:2",
        "--modality",
        "mri,adc",
    )
    result = augctl.carvemix(
        BRAINS_DIRECTORY, "api", copies=np.int64(1), recipe="rigid", seed=3, harmonize=False, originals=False,
        lesion_labels=[2, 1], swap_labels=[(1, 2)], modality=["mri", "adc"],
    )  # fmt: skip
    assert read_file_contents("api") == read_file_contents("cli")
    assert result.manifest == Path("api/manifest.jsonl") and result.records == read_manifest("api")[1]
    assert augctl.verify("api") == []
    assert augctl.replay("api", BRAINS_DIRECTORY, "again").records == result.records
    assert json.loads(json.dumps(augctl.inspect(BRAINS_DIRECTORY))) == json.loads(
        run_cli("inspect", BRAINS_DIRECTORY, "--json").out
    )


@pytest.mark.parametrize("name", ["expand", "carvemix", "inspect", "preview", "replay", "verify"])
def test_flags_match_the_keywords_of_the_public_function(name):
    annotations = dict(getattr(augctl, "contact_sheet" if name == "preview" else name).__annotations__)
    [keywords_type] = get_args(annotations.pop("keywords"))
    expected = {*annotations, *keywords_type.__annotations__} - {"notify", "progress", "return"}
    assert {parameter.name for parameter in cli.commands[name].params} - {"as_json", "quiet"} == expected


def test_declared_defaults_equal_the_defaults_of_run_options():
    options = ParsedOptions({}, CarvemixKeywords).build_run_options(True, Description())
    assert options == RunOptions(mix=MixRequest())


INVALID_KEYWORDS = [
    ({"copies": 2, "count": 3}, "`copies=2` and `count=3`"),
    ({"copies": 0}, "`copies`: expected an integer"),
    ({"copies": True}, "`copies`: expected an integer"),
    ({"seed": 1.5}, "`seed`: expected an integer"),
    ({"no_originals": True}, "did you mean 'originals'?"),
    ({"method": "cutmix"}, "unexpected keyword 'method'"),
    ({"layout": "nnunte"}, "did you mean 'nnunet'?"),
    ({"swap_labels": [(1, 9)]}, "`swap_labels`: the dataset has no class 9"),
    ({"swap_labels": [1, 2]}, "`swap_labels`: expected pairs"),
    ({"group_by": "("}, "`group_by='('` is not a valid regular expression"),
    ({"images": "c0.png"}, "has no {case}"),
    ({"cases": ["c0"]}, "`cases`: expected a path"),
]


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    INVALID_KEYWORDS,
    ids=[expected_message for _, expected_message in INVALID_KEYWORDS],
)
def test_errors_name_keywords(keywords, expected_message):
    with pytest.raises(augctl.UsageError) as raised:
        augctl.expand(write_random_dataset(), "out", **keywords)
    assert (
        expected_message in str(raised.value) and "--" not in str(raised.value) and not Path("out").exists()
    )


def test_no_message_outside_the_commands_names_a_flag():
    command_flags = {
        "--verify_dataset_integrity",
        "--clean",
        "--method",
        "--layout",
        "--copies",
        "--data",
        "--format",
    }  # These occur in complete commands that the user can run.
    package = Path(augctl.__file__).parent
    for path in package.rglob("*.py"):
        if "cli" not in path.relative_to(package).parts and path.name != "flags.py":
            flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", path.read_text("utf-8")))
            assert flags <= command_flags, path


def test_notices_are_typed_and_warnings_reach_python():
    notices = []
    result = augctl.expand(write_random_dataset(1), "out", copies=1, notify=notices.append)
    assert notices == result.notices and "found 1 case" in notices[0].text
    [warning] = [notice for notice in notices if isinstance(notice, augctl.WarningNotice)]
    with pytest.warns(augctl.DataWarning, match=warning.text) as caught:
        augctl.expand("data", "other", copies=1)
    assert caught[0].filename == __file__


SAMPLING_CONFIGURATIONS = {
    "mri": (BRAINS_DIRECTORY, {"recipe": "mri", "copies": 3}),
    "microscopy": (CELLS_DIRECTORY, {"recipe": "microscopy", "count": 9, "seed": 4}),
    "carvemix": (BRAINS_DIRECTORY, {"method": "carvemix", "recipe": "default", "copies": 2}),
    "instances": (CELLS_DIRECTORY, {"method": "carvemix", "copies": 2}),
    "registered": (BRAINS_DIRECTORY, {"method": "carvemix", "align": "register", "count": 2}),
    "mixup": (None, {"method": "mixup", "recipe": "rigid", "copies": 2}),
}


@pytest.mark.parametrize("name", SAMPLING_CONFIGURATIONS)
def test_samples_equal_the_commands_files(run_cli, name):
    data, keywords = SAMPLING_CONFIGURATIONS[name]
    data = data or write_random_dataset(5)
    options = [item for key, value in keywords.items() for item in (f"--{key}", value)]
    run_cli("carvemix" if "method" in keywords else "expand", data, "out", "--no-originals", *options)
    generated, records = augctl.open(data).samples(**keywords), read_manifest()[1]
    assert len(generated) == len(records)
    for index in reversed(range(len(generated))):
        assert_equals_files(generated[index], "out", records[index])
        assert generated.record(index) == {key: records[index][key] for key in ("id", "sources", "steps")}
    for case, record in zip(augctl.open("out").cases, records, strict=True):
        assert_equals_files(case, "out", record)


@pytest.mark.parametrize("align", ["auto", "register"])
def test_callers_blas_thread_count_is_restored_and_changes_no_voxel(align):
    """The command uses one BLAS thread. More threads would change the order of summation."""
    for name in "ab":
        write_case_arrays(*make_random_case(ord(name), (90, 70, 50)), name=name)
    steps = write_recipe({"op": "simard"}, {"op": "bias_field"})
    run_cli_subprocess("carvemix", "data", "out", "-n", 1, "-r", steps, "--align", align, "--no-originals")
    with threadpool_limits(3, "blas"), warnings.catch_warnings(action="ignore", category=augctl.DataWarning):
        before = threadpool_info()
        augctl.carvemix("data", "api", copies=1, recipe=steps, align=align, originals=False)
        first = augctl.open("data").samples(method="carvemix", copies=1, recipe=steps, align=align)[0]
        assert all(library in threadpool_info() for library in before)
    assert read_file_contents("api") == read_file_contents("out")
    assert_equals_files(first, "out", read_manifest()[1][0])


def test_samples_reject_duplicates_as_the_command_does(run_cli):
    with warnings.catch_warnings(action="ignore", category=augctl.DataWarning):
        data = augctl.open(write_case_arrays(*make_random_case(0, (14, 14)), ".png"))
    steps = write_recipe(*({"op": op, "p": 0.5} for op in ("flip", "rot90", "transpose")))
    run_cli("expand", "data", "out", "-r", steps, "-n", 7, "--no-originals")
    for case, record in zip(data.samples(recipe=steps, copies=7), read_manifest()[1], strict=True):
        assert_equals_files(case, "out", record)
    with pytest.raises(augctl.DataError, match="only 7 distinct samples"):
        data.samples(recipe=steps, copies=8)


def test_samples_are_a_sequence_and_write_nothing():
    before = read_file_contents(write_random_dataset(5).parent)
    generated = augctl.open("data").samples(
        copies=2, recipe=write_recipe({"op": "resample", "spacing": "2mm"}, {"op": "noise"})
    )
    assert [case.id for case in generated[-3::2]] == ["c3_aug002", "c4_aug002"] and generated[
        -1
    ].id == "c4_aug002"
    assert generated[3:].record(0)["id"] == generated[np.int64(3)].id
    case = generated[0]
    assert (case.image.shape, case.label.shape, case.spacing.tolist()) == (
        (1, 5, 6, 7),
        (1, 5, 6, 7),
        [2, 2, 2],
    )
    assert (case.image.dtype, case.label.dtype) == (np.float32, np.int32)
    with pytest.raises(IndexError):
        generated[10]
    expected = case.image.copy()
    case.image[...] = 0
    assert np.array_equal(generated[0].image, expected)
    assert read_file_contents(".").keys() - before.keys() == {"recipe.toml"}


def test_arrays_have_scaling_applied_and_spacing_in_axis_order():
    image, label = make_random_case()
    for name in "ab":
        write_case_arrays(image, label, name=name, spacing=(0.5, 1, 3))
        stored = nibabel.Nifti1Image(image.astype(np.int16), np.diag([0.5, 1, 3, 1]))
        stored.header.set_slope_inter(2, -100)
        stored.to_filename(f"data/images/{name}.nii.gz")
    data = augctl.open("data")
    expected = (2 * image.astype(np.int16) - 100).T[None]
    assert np.array_equal(data.cases[0].image, expected) and data.cases[0].spacing.tolist() == [3, 1, 0.5]
    flipped = data.samples(copies=1, recipe=write_recipe({"op": "flip", "axes": "x"}))[0]
    assert np.array_equal(flipped.image, expected[..., ::-1])


def test_fold_samples_and_cases_have_the_same_class_ids():
    """Only fold 0's validation case shows that palette colours, not indices, identify the classes."""
    colours = [(0, 0, 0), (255, 0, 0), (0, 255, 0)]
    for seed in range(4):
        _, label = make_random_case(seed, (14, 12))
        label[0] = 2
        order = [0, 2, 1] if seed == 0 else [0, 1, 2]
        mask = Image.fromarray(np.array(order, np.uint8)[label])
        mask.putpalette([band for index in order for band in colours[index]])
        write_random_case(f"data/images/c{seed}.png", f"data/labels/c{seed}.png", seed)
        mask.save(f"data/labels/c{seed}.png")
    write_text_file("data/splits_final.json", [{"train": ["c1", "c2", "c3"], "val": ["c0"]}])
    augctl.expand("data", "out", copies=1, recipe="rigid", notify=print)
    for path in ("data", "out"):
        data = augctl.open(path, notify=print)
        [validation_case] = data.fold(0, "val")
        sample = data.samples(fold=0, copies=1, recipe=write_recipe({"op": "flip", "axes": "x"}))[0]
        assert np.array_equal(np.unique(sample.label), np.unique(validation_case.label))


@pytest.mark.parametrize("path", ["data", "out"])
def test_an_open_dataset_pickles(path):
    augctl.expand(write_random_dataset(5), "out", copies=1)
    data = augctl.open(path, notify=lambda notice: None)
    copy = pickle.loads(pickle.dumps(data))
    assert [case.id for case in copy.fold(1, "train")] == [case.id for case in data.fold(1, "train")]
    assert np.array_equal(copy.samples(fold=1)[0].image, data.samples(fold=1)[0].image)


def test_cases_are_float32_and_can_be_dictionaries():
    image, label = make_random_case()
    data = augctl.open(write_case_arrays(image.astype(np.float64), label), notify=print)
    for cases in (data.cases, data.samples(copies=2)):
        item = pickle.loads(pickle.dumps(cases.as_dicts()))[:1][0]
        assert item["image"].dtype == np.float32 and np.array_equal(item["label"], cases[0].label)


def test_fold_index_must_be_an_integer():
    data = augctl.open(write_random_dataset(5))
    assert data.fold(np.int64(1), "val")[0].id == data.fold(1, "val")[0].id
    for fold_index in (1.0, "1", True):
        with pytest.raises(augctl.UsageError, match="expected an integer from 0 to 4"):
            data.fold(fold_index, "val")


def send_samples(samples, indices, result_queue):
    result_queue.put([samples[index] for index in indices])


@pytest.mark.parametrize("start", multiprocessing.get_all_start_methods())
def test_samples_work_in_worker_processes(start, monkeypatch):
    shutil.copytree(BRAINS_DIRECTORY, "data")
    generated = augctl.open("data").samples(method="carvemix", recipe="default", fold=1, copies=50)
    expected = [generated[index] for index in (7, 120)]
    assert len(pickle.dumps(generated)) < 200_000  # The cache of decoded cases is not pickled.
    monkeypatch.chdir("data")
    context = multiprocessing.get_context(start)
    result_queue = context.SimpleQueue()
    worker = context.Process(target=send_samples, args=(generated, (7, 120), result_queue), daemon=True)
    worker.start()
    for actual, case in zip(result_queue.get(), expected, strict=True):
        assert actual.id == case.id and all(map(np.array_equal, actual[1:], case[1:], strict=True))
    worker.join()


@pytest.mark.parametrize("source", ["data", "out"])
def test_fold_samples_contain_no_validation_patient(source):
    augctl.carvemix(write_patient_dataset(), "out", copies=1, modality="pet", exact=True)
    data = augctl.open(source, modality="pet")
    for fold_index in range(data.folds):
        validation_patients = set().union(*map(get_patient_ids, data.fold(fold_index, "val")))
        training_patients = set().union(*map(get_patient_ids, data.fold(fold_index, "train")))
        generated = data.samples(method="carvemix", exact=True, fold=fold_index, copies=2)
        sample_patients = list(map(get_patient_ids, generated))
        assert (
            validation_patients
            and validation_patients.isdisjoint(training_patients)
            and set().union(*sample_patients) == training_patients
        )
        assert sum(len(patient_ids) > 1 for patient_ids in sample_patients) > len(sample_patients) / 2


def test_fold_samples_match_the_command_and_read_only_training_cases(run_cli):
    data = augctl.open(write_patient_dataset())
    write_text_file("train.txt", "\n".join(case.id for case in data.fold(2, "train")))
    options = ("--cases", "train.txt", "--no-originals", "--lesion-labels", 1)
    run_cli("carvemix", "data", "out", "-n", 2, "-r", "default", *options)
    for case in data.fold(2, "val"):
        Path(f"data/images/{case.id}.nii.gz").write_bytes(b"not to be read")
    generated = data.samples(method="carvemix", recipe="default", copies=2, fold=2, lesion_labels=1)
    for case, record in zip(generated, read_manifest()[1], strict=True):
        assert_equals_files(case, "out", record)


def test_data_and_out_have_the_folds_that_the_command_writes(run_cli):
    run_cli("expand", write_patient_dataset(), "out", "-n", 1)
    for fold_index, fold in enumerate(read_splits()):
        for part, names in fold.items():
            assert sorted(case.id for case in augctl.open("out").fold(fold_index, part)) == names
            originals = [name for name in names if "aug" not in name]
            assert [case.id for case in augctl.open("data").fold(fold_index, part)] == originals


def write_split_dataset(split_source):
    """Write three training cases, two validation cases and one labelled test case."""
    parts = ["train"] * 3 + ["val"] * 2 + ["test"]
    paths = [
        [
            f"{part}/{role}/c{index}.png" if split_source == "directories" else f"{role}/c{index}.png"
            for role in ("images", "labels")
        ]
        for index, part in enumerate(parts)
    ]
    for seed, files in enumerate(paths):
        write_random_case(*(f"data/{path}" for path in files), seed)
    if split_source == "table":
        rows = [",".join([*files, part]) for files, part in zip(paths, parts, strict=True)]
        write_text_file("data/pairs.csv", "\n".join(["image,label,split", *rows]))
    elif split_source == "dataset.json":
        items = [{"image": f"./{image}", "label": f"./{label}"} for image, label in paths]
        write_text_file(
            "data/dataset.json", {"training": items[:3], "validation": items[3:5], "test": items[5:]}
        )
    return "data"


@pytest.mark.parametrize("split_source", ["directories", "table", "dataset.json"])
def test_predefined_validation_split_is_used_in_every_fold(split_source):
    for out in ("out", "old", "nnunet"):
        augctl.expand(
            write_split_dataset(split_source), out, copies=1, layout="nnunet" if out == "nnunet" else "same"
        )
    rewrite_as_format_1("old")
    for source in ("data", "out", "old", "nnunet"):
        data = augctl.open(source)
        for fold_index in (0, 4):
            assert [case.id for case in data.fold(fold_index, "val")] == ["c3", "c4"]
            assert {case.id[:2] for case in data.fold(fold_index, "train")} == {"c0", "c1", "c2"}
        assert len(data.fold(0, "train")) == (3 if source == "data" else 6)
        assert {case.id[:2] for case in data.samples(fold=0, copies=1)} == {"c0", "c1", "c2"}


def test_output_opens_without_the_input_path_patterns():
    for index in range(5):
        write_random_case(f"data/a/{index}/x.png", f"data/b/{index}.png", index)
    augctl.expand("data", "out", images="a/{case}/x.png", labels="b/{case}.png", copies=1)
    assert len(augctl.open("out").fold(0, "train")) == 8


def test_invalid_open_dataset_requests_raise():
    augctl.expand(write_random_dataset(5), "out", copies=1, originals=False)
    data = augctl.open("out")
    for error, expected_message, operation in [
        (augctl.DataError, "open its DATA", lambda: data.fold(0, "val")),
        (augctl.UsageError, "no fold 5", lambda: data.fold(5, "train")),
        (augctl.UsageError, "'train' or 'val'", lambda: data.fold(0, "test")),
        (augctl.UsageError, "`method='carvemix'`", lambda: data.samples(exact=True)),
        (augctl.UsageError, "no such file", lambda: augctl.open("nowhere")),
    ]:
        with pytest.raises(error, match=expected_message):
            operation()


def test_fold_matches_a_loader_that_reads_the_manifest_directly():
    augctl.expand(BRAINS_DIRECTORY, "out", copies=2)
    names = set(json.loads(Path("out", "splits_final.json").read_bytes())[0]["train"])
    records = map(json.loads, Path("out", "manifest.jsonl").read_bytes().splitlines()[1:])
    training_records = [record for record in records if record["id"] in names]
    assert len(training_records) == 12
    for case, record in zip(augctl.open("out").fold(0, "train"), training_records, strict=True):
        assert_equals_files(case, "out", record)


def test_run_leaves_process_state_unchanged():
    """The runs start worker processes, raise an error in one, and decode a JPEG."""
    for index in range(3):
        write_random_case(f"data/images/c{index}.jpg", f"data/labels/c{index}.png", index)
    unrelated_process = multiprocessing.get_context("spawn").Process(
        target=time.sleep, args=(600,), daemon=True
    )
    unrelated_process.start()
    before = threading.active_count(), dict(os.environ), gc.get_freeze_count()
    augctl.expand("data", "out", copies=400, jobs=2)
    with pytest.raises(augctl.UsageError, match="no spacing"):
        augctl.expand("data", "other", copies=400, jobs=2, recipe=write_recipe({"op": "shift", "max": "3mm"}))
    assert multiprocessing.active_children() == [unrelated_process] and Image.MAX_IMAGE_PIXELS
    assert (threading.active_count(), dict(os.environ), gc.get_freeze_count()) == before
    unrelated_process.kill()
    unrelated_process.join()


def test_a_run_keeps_no_case_in_memory():
    augctl.carvemix(write_random_dataset(root="warm"), "warmed", copies=1, jobs=1)
    for name in "abc":
        write_case_arrays(*make_random_case(ord(name), (100, 100, 100)), name=name)
    tracemalloc.start()
    augctl.carvemix("data", "out", copies=1, jobs=1)
    gc.collect()
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 2**20 and peak_bytes > 12 * 2**20


def test_pillow_pixel_limit_does_not_apply_to_augctl(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for extension in (".jpg", ".bmp", ".gif", ".png"):
        write_random_case(f"data/images/{extension[1:]}{extension}", f"data/labels/{extension[1:]}.png")
    assert augctl.inspect("data")["problems"] == []
    assert Image.MAX_IMAGE_PIXELS == 10


def test_worker_processes_start_once_per_run(monkeypatch):
    from augctl.parallel import processes

    start_calls, original_init = [], processes.ProcessWorkers.__init__
    monkeypatch.setattr(processes, "STARTUP_SECONDS", 0)
    monkeypatch.setattr(
        processes.ProcessWorkers, "__init__", lambda *args: start_calls.append(1) or original_init(*args)
    )
    augctl.carvemix(BRAINS_DIRECTORY, "out", lesion_labels=2, copies=1, jobs=2)
    assert start_calls == [1]


def test_samples_and_the_command_reject_the_same_duplicate_mixes(run_cli):
    for name in "ab":
        write_case_arrays(*make_random_case(ord(name), (14, 12, 1)), name=name)
    arguments = ("--method", "cutmix", "-n", 200, "--dry-run", "--json", "--no-originals", "-j", 1)
    planned = [
        json.loads(line)["steps"] for line in run_cli("carvemix", "data", "out", *arguments).out.splitlines()
    ]
    generated = augctl.open("data").samples(method="cutmix", copies=200, jobs=1)
    assert [generated.record(k)["steps"] for k in range(len(generated))] == planned
