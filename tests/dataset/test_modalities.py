"""The modality of each case, the name of a channel that has several, and clusters of similar cases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_manifest, save_array, write_recipe, write_text_file
from remedies import get_stop, list_runnable_remedies, to_arguments

import augctl

SHAPE = 16, 14, 6
CONVERSION = {"layout": "nnunet", "copies": 0, "jobs": 1}
CONVERSION_FLAGS = "--layout", "nnunet", "-n", 0, "-j", 1


def make_scan(technique, seed):
    noise = np.random.default_rng(seed).normal(size=SHAPE)
    air, tissue, std = {"ct": (-1000, 40, 15), "crop": (40, 40, 20), "mr": (0, 400, 60)}[technique]
    image = tissue + std * noise
    if technique != "crop":
        image[:3] = air
    return image.astype(np.float32)


def write_scans(techniques_by_name):
    label = np.zeros(SHAPE, np.uint8)
    label[6:10, 5:9, 2:4] = 1
    for seed, (name, technique) in enumerate(techniques_by_name.items()):
        save_array(f"data/images/{name}.nii.gz", make_scan(technique, seed))
        save_array(f"data/labels/{name}.nii.gz", label)


def read_conversion(out):
    """Return the channel names and the count of original cases."""
    metadata = json.loads(Path(out, "dataset.json").read_text())
    originals = [record for record in read_manifest(out)[1] if not record["steps"]]
    return list(metadata["channel_names"].values()), len(originals)


def list_channel_values(key, data="data"):
    cases = augctl.inspect(data, jobs=1)["cases"]
    return [channel[key] for case in cases for channel in case["channels"]]


def apply_each_remedy(run_cli, error, data="data", flags=CONVERSION_FLAGS):
    results = []
    for index, remedy in enumerate(list_runnable_remedies(error)):
        run_cli("expand", data, f"out{index}", *flags, *to_arguments(remedy))
        results.append(read_conversion(f"out{index}"))
    return results


def test_sarcoma_offers_each_modality_and_a_neutral_name(run_cli, real_data):
    data = real_data / "sarcoma"
    error = get_stop(augctl.expand, data, **CONVERSION)
    assert error.remedies[0].entries == {"skipped_cases": ["*_MR_T1", "*_PET"]}
    assert apply_each_remedy(run_cli, error, data) == [
        (["CT"], 18),
        (["MRI"], 8),
        (["PET"], 8),
        (["image"], 34),
    ]


@pytest.mark.parametrize("declaration", [None, "dataset.json", "description"])
def test_modalities_that_only_the_voxels_show_stop_a_conversion(run_cli, declaration):
    write_scans({"a1": "ct", "b2": "mr", "c3": "ct", "d4": "mr", "e5": "ct"})
    flags, keywords = CONVERSION_FLAGS, CONVERSION
    if declaration == "dataset.json":  # OUT names the channel in DATA's layout too.
        write_text_file("data/dataset.json", {"channel_names": {"0": "CT"}})
        flags, keywords = ("-n", 1, "-r", "rigid"), {}
    elif declaration:
        write_text_file("data/augctl.toml", 'modality = "ct"')
    results = apply_each_remedy(run_cli, get_stop(augctl.expand, "data", **keywords), flags=flags)
    assert results == [
        (["CT"], 3),
        (["channel_0" if not declaration else "image"], 2),
        (["image"], 5),
        (["CT"], 5),
    ]
    assert augctl.inspect("out2")["problems"] == []


def test_sidecars_distinguish_pet_from_mri(run_cli):
    write_scans(dict.fromkeys(("a1", "b2", "c3"), "mr"))
    for name, code in (("a1", "MR"), ("b2", "PT"), ("c3", "MR")):
        write_text_file(f"data/images/{name}.json", {"Modality": code})
    assert list_channel_values("kind") == ["relative", "quantitative", "relative"]
    error = get_stop(augctl.expand, "data", **CONVERSION)
    assert apply_each_remedy(run_cli, error) == [(["MRI"], 2), (["PET"], 1), (["image"], 3)]


@pytest.mark.parametrize(
    ("scans", "expected"),
    [
        ({"a_T1": "mr", "b_T2": "mr", "c_FLAIR": "mr"}, "MRI"),
        ({"a1": "crop", "b2": "ct", "c3": "crop"}, "CT"),
        ({"MR_1": "ct", "AB_2": "ct", "pt_3": "ct"}, "CT"),
        ({"a_t1": "ct", "b_t2": "crop", "c_t1": "ct"}, "CT"),
    ],
)
def test_one_modality_is_named_without_a_stop(scans, expected):
    write_scans(scans)
    augctl.expand("data", "out", **CONVERSION)
    assert read_conversion("out") == ([expected], 3)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("a1_PT", "b2_PT"), [True, True]),
        (("MR_01", "PT_02"), [False, True]),
        (("pt_01", "pt_02"), [False, False]),
        (("pt01", "pt02"), [False, False]),
        (("pt_jones", "pt_smith"), [False, False]),
        (("s1_hc", "s2_pt"), [False, False]),
    ],
)
def test_pt_is_pet_unless_it_means_patient(names, expected):
    write_scans(dict.fromkeys(names, "mr"))
    assert [kind == "quantitative" for kind in list_channel_values("kind")] == expected


def test_a_pt_channel_gets_no_gamma():
    for index in range(2):
        save_array(f"data/imagesTr/HN-{index}__CT.nii.gz", make_scan("ct", index))
        save_array(f"data/imagesTr/HN-{index}__PT.nii.gz", make_scan("mr", index))
        save_array(f"data/labelsTr/HN-{index}.nii.gz", (make_scan("mr", index) > 450).astype(np.uint8))
    result = augctl.expand("data", "out", copies=1, recipe=write_recipe({"op": "gamma"}))
    assert [step["channels"] for record in result.records for step in record["steps"]] == [[0], [0]]
    assert list_channel_values("modality") == ["CT", "PET"] * 2


def test_inspect_names_a_constant_channel(run_cli):
    for index in range(3):
        save_array(f"data/imagesTr/c{index}_0000.nii.gz", make_scan("mr", index))
        save_array(f"data/imagesTr/c{index}_0001.nii.gz", make_scan("ct", index) * (index != 1))
        save_array(f"data/labelsTr/c{index}.nii.gz", (make_scan("mr", index) > 450).astype(np.uint8))
    assert "channel 1 is constant, as if it was not acquired, in c1\n" in run_cli("inspect", "data").out
    assert list_channel_values("constant") == [False, False, False, True, False, False]
    augctl.expand("data", "out", **CONVERSION)
    assert read_conversion("out") == (["channel_0", "CT"], 3)


def test_the_count_of_channel_names_is_checked(run_cli):
    write_scans({"a1": "ct"})
    write_text_file("data/augctl.toml", 'channel_names = ["a", "b"]')
    assert "expected 1 name" in run_cli("inspect", "data", status=2).err


@pytest.mark.parametrize(
    ("image_patterns", "min_agreement"),
    [
        (("sites/ssfp/images/*", "sites/lge/images/*"), 0.95),
        (("sarcoma/*/MR_T1_image*", "sarcoma/*/PET_image*"), 1),
        (("study/glioma/images/*",), 1),
        (("study/breast/images/*",), 1),
    ],
)
def test_clusters_recover_pooled_sets_and_keep_one_set_whole(real_data, image_patterns, min_agreement):
    set_indices = []
    for set_index, pattern in enumerate(image_patterns):
        for image in sorted(real_data.glob(pattern)):
            label = str(image.relative_to(real_data)).replace("images/", "labels/").replace("_image", "_mask")
            for directory, source in (("images", image), ("labels", real_data / label)):
                Path("data", directory).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, f"data/{directory}/s{len(set_indices):03}{''.join(image.suffixes)}")
            set_indices.append(set_index)
    clusters = np.array([case["cluster"] for case in augctl.inspect("data", jobs=1)["cases"]])
    assert len(set(clusters)) == len(image_patterns)
    assert max(np.mean(clusters == set_indices), np.mean(clusters != set_indices)) >= min_agreement
