"""Convert HDF5, npz and npy arrays."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from exports import assert_structures, join_notices, load_voxels, make_box, read_table, run_convert
from remedies import get_stop, to_arguments
from scipy import ndimage

import augctl

SHAPE = 6, 30, 26
IMAGE, OTHER_IMAGE = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype(np.float32)
MASK, OTHER_MASK = make_box([1, 2]), make_box([2, 3], (20, 25))
LABEL = MASK + 4 * OTHER_MASK


def write_arrays(files):
    for name, content in files.items():
        (path := Path("src", name)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".h5":
            with h5py.File(path, "w") as file:
                file.update(content)
        elif path.suffix == ".npz":
            np.savez_compressed(path, **content)
        else:
            np.save(path, content)


@pytest.mark.parametrize(
    "make_files",
    [
        lambda n: {f"c{n}.h5": {"image": IMAGE + n, "label": LABEL, "scribble": MASK, "spacing": [1, 2, 3]}},
        lambda n: {f"c{n}.h5": {"volumes/raw": IMAGE + n, "volumes/labels/neuron_ids": LABEL.astype(">u8")}},
        lambda n: {f"c{n}.npz": {"arr_0": IMAGE + n, "arr_1": LABEL.astype(float)}},
        lambda n: {f"c{n}.npz": {"data": IMAGE[None] + n, "seg": LABEL[..., None]}},
        lambda n: {f"imagesTr/c{n}.npy": IMAGE + n, f"labelsTr/c{n}.npy": LABEL},
        lambda n: {f"data/c{n}.npy": IMAGE + n, f"gts/c{n}.npy": LABEL},
        lambda n: {f"c{n}.npy": IMAGE + n, f"c{n}_gt.npy": LABEL},
        lambda n: {f"c{n}/ct.npy": IMAGE + n, f"c{n}/mask.npy": LABEL},
        lambda n: {f"img/c{n}.h5": {"data": IMAGE + n}, f"seg/c{n}.h5": {"data": LABEL}},
        lambda n: {
            "all.h5": {
                f"c{k}/{key}": array for k in (1, 12) for key, array in (("x", IMAGE + k), ("y", LABEL))
            }
        },
        lambda n: {
            "all.h5": {
                f"{key}/c{k}": array
                for k in (1, 12)
                for key, array in (("images", IMAGE + k), ("masks", LABEL))
            }
        },
    ],
)
def test_layouts(make_files):
    write_arrays(make_files(1) | make_files(12))
    run_convert()
    for row, number in zip(read_table(), (1, 12), strict=True):
        assert f"c{number}" in row["case"]
        np.testing.assert_array_equal(load_voxels(f"data/images/{row['case']}.nii.gz"), IMAGE + number)
        assert_structures({"1": MASK, "4": OTHER_MASK}, row["case"])


@pytest.mark.parametrize(
    "files",
    [
        {"a.h5": {"t1": IMAGE, "t2": OTHER_IMAGE, "seg": MASK}},
        {"a_t1.npy": IMAGE, "a_t2.npy": OTHER_IMAGE, "a_seg.npy": MASK},
        {"a.npz": {"image": np.stack([IMAGE, OTHER_IMAGE]), "label": np.stack([~MASK, MASK])}},
        {"a.npz": {"image": np.stack([IMAGE, OTHER_IMAGE], -1), "label": MASK}},
    ],
)
def test_channels(files):
    write_arrays(files)
    run_convert()
    [case] = augctl.open("data").cases
    assert case.id == "a"
    np.testing.assert_array_equal(case.image, [IMAGE, OTHER_IMAGE])
    assert_structures({"1": MASK})


def test_structures_and_explicit_keys():
    write_arrays(
        {
            "a.h5": {
                "image": IMAGE,
                "mask_liver": MASK,
                "mask_tumour": MASK & make_box([1]),
                "pet": OTHER_IMAGE,
            }
        }
    )
    assert "not used: a.h5/pet" in join_notices(run_convert())
    assert_structures({"liver": MASK, "tumour": make_box([1])})
    run_convert(images="pet", labels="mask_liver", classes="liver=1")
    assert_structures({"liver": MASK})
    np.testing.assert_array_equal(load_voxels("data/images/a.nii.gz"), OTHER_IMAGE)


def test_2d_colour_image_and_one_hot_label():
    pixels = np.random.default_rng(0).integers(0, 255, (30, 26, 3), np.uint8)
    write_arrays(
        {
            "a.npz": {
                "image": pixels,
                "mask": np.stack([MASK[2], make_box([], shape=(1, 30, 26))[0], OTHER_MASK[2]], -1),
            }
        }
    )
    run_convert()
    np.testing.assert_array_equal(load_voxels("data/images/a.png"), pixels)
    assert_structures({"1": MASK[2], "3": OTHER_MASK[2]})


def test_stack_of_separate_images_needs_its_axes(run_cli):
    images = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(12, 30, 26)), (0, 2, 2))
    labels = images > 0.1
    write_arrays(
        {
            "X_train.npy": images[:9],
            "y_train.npy": labels[:9],
            "X_test.npy": images[9:],
            "y_test.npy": labels[9:],
        }
    )
    run_cli("convert", "src", "data", *to_arguments(get_stop(augctl.convert, "src").remedies[0]))
    assert [row["split"] for row in read_table()] == ["test"] * 3 + ["train"] * 9
    np.testing.assert_array_equal(load_voxels("data/images/train_0004.nii.gz")[0], images[4])
    assert_structures({"1": labels[4:5]}, "train_0004")


def test_unpaired_arrays(run_cli):
    write_arrays(
        {"c1.npy": IMAGE, "c1_mask.npy": MASK, "c2.npy": IMAGE, "c1_2_mask.npy": MASK, "smith_mask.npy": MASK}
    )
    error = get_stop(augctl.convert, "src")
    assert len(error.causes) == 2 and "smith_mask.npy: a label with no image" in str(error)
    assert (
        "nobody annotated: c2.npy" in run_cli("convert", "src", "data", *to_arguments(error.remedies[0])).err
    )


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (MASK * 0.5, "must have integers"),
        (MASK.transpose(2, 1, 0), "do not form one"),
        (np.array([{}, {}]), "pickled"),
    ],
)
def test_invalid_label(label, message):
    write_arrays({"a.npy": IMAGE, "a_mask.npy": label})
    assert message in str(get_stop(augctl.convert, "src"))


@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a.npy"])
def test_truncated_file_is_named(name):
    write_arrays({name: IMAGE if name.endswith("npy") else {"image": IMAGE}})
    Path("src", name).write_bytes(Path("src", name).read_bytes()[:-500])
    assert f"src/{name}: " in str(get_stop(augctl.convert, "src"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2000,) * 3, "chunks": True}, "over the limit"),
        ({"shape": (4, 4), "external": [("other", 0, 16)]}, "another file"),
    ],
)
def test_hdf5_that_is_too_large_or_refers_to_another_file(options, message):
    Path("src").mkdir()
    with h5py.File("src/a.h5", "w") as file:
        file.create_dataset("image", dtype="u1", **options)
    assert message in str(get_stop(augctl.convert, "src"))
