"""A label's values mean the same in every case, whatever its files, layers or anti-aliasing."""

import io
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import (
    load_array,
    read_file_contents,
    read_manifest,
    read_samples,
    save_array,
    write_recipe,
    write_text_file,
)
from label_encodings import (
    STRUCTURE_NAMES,
    make_palette_image,
    read_slicer_segments,
    write_slicer_segmentation,
    write_structure_dataset,
)
from phantoms import (
    load_voxels,
    make_phantom_arrays,
    make_relative_ball_mask,
    save_voxels,
    write_phantom_dataset,
)
from PIL import ExifTags, Image, ImageOps

import augctl

FLIP = {"op": "flip", "axes": "x"}
SHIFT = {"op": "shift", "max": "6px"}
CASE_IDS = "abcd"


def write_2d_dataset(make_label, extension=".png", case_ids=CASE_IDS, **options):
    """`make_label(phantom, index)` returns a case's label, as an array or a PIL image."""
    write_phantom_dataset({"images/{0}.png": "image"}, case_ids)
    Path("data/labels").mkdir()
    for index, case in enumerate(case_ids):
        label = make_label(make_phantom_arrays(case), index)
        if extension == ".tif":
            tifffile.imwrite(f"data/labels/{case}.tif", label, photometric="minisblack")
        else:
            label = label if isinstance(label, Image.Image) else Image.fromarray(label)
            label.save(f"data/labels/{case}{extension}", **options)


def convert_to_nnunet(run_cli, *options):
    """Expand into nnU-Net's layout, and return the class ids by name and the labels by case id."""
    run_cli("expand", "data", "nn", "-n", 1, "--layout", "nnunet", *options)
    labels = {
        record["id"]: load_array(Path("nn", record["label"]["path"])) for record in read_manifest("nn")[1]
    }
    return json.loads(Path("nn/dataset.json").read_text())["labels"], labels


def assert_replay_matches(run_cli, output_directory="out"):
    run_cli("replay", output_directory, "data", "replayed")
    assert read_file_contents("replayed") == read_file_contents(output_directory)


def test_background_is_the_class_that_fills_the_borders(run_cli):
    write_2d_dataset(lambda phantom, _: 255 - phantom["organ"] // 255 * 127 - phantom["lesion"] // 255 * 128)
    run_cli("expand", "data", "out", "-r", write_recipe(SHIFT, border="background"))
    assert all(
        (label == 0).sum() == (make_phantom_arrays(record["sources"][0])["lesion"] > 0).sum()
        for record, _, label in read_samples()
    )
    class_ids, labels = convert_to_nnunet(run_cli)
    assert np.array_equal(labels["a"] == class_ids["class_0"], make_phantom_arrays("a")["lesion"] > 0)
    run_cli("expand", "data", "specified", "-n", 1, "--background-label", "0")
    assert read_manifest("specified")[0]["style"]["background"] == 0


BINARY_ENCODINGS = {
    "1 bit and 8": lambda mask, index: mask > 0 if index % 2 else mask,
    "1 bit and RGB": lambda mask, index: mask > 0 if index % 2 else np.dstack([mask] * 3),
    "1 and 255": lambda mask, index: mask // (255 if index % 2 else 1),
    "8 bits and 16": lambda mask, index: mask.astype(np.uint16) * 257 if index % 2 else mask,
    "a palette": lambda mask, index: make_palette_image(mask > 0, [0] * 3, [255] * 3) if index % 2 else mask,
    "palettes in either order": lambda mask, index: (
        make_palette_image(mask == 0, [255] * 3, [0] * 3)
        if index % 2
        else make_palette_image(mask > 0, [0] * 3, [255] * 3)
    ),
}


@pytest.mark.parametrize("name", BINARY_ENCODINGS)
def test_different_binary_foreground_values_are_one_class(run_cli, name):
    write_2d_dataset(lambda phantom, index: BINARY_ENCODINGS[name](phantom["lesion"], index))
    class_ids, labels = convert_to_nnunet(run_cli)
    assert len(class_ids) == 2 and all(
        np.array_equal(labels[case], make_phantom_arrays(case)["lesion"] > 0) for case in CASE_IDS
    )
    run_cli("carvemix", "data", "out", "-n", 2, "-r", write_recipe(SHIFT, border="background"))
    for record in read_manifest()[1]:
        with (
            Image.open(Path("out", record["label"]["path"])) as actual,
            Image.open(f"data/labels/{record['sources'][0]}.png") as source,
        ):
            displayed = [
                np.asarray(mask.convert("L") if mask.mode == "P" else mask) for mask in (actual, source)
            ]
            assert (
                actual.mode == source.mode
                and np.array_equal(*map(np.unique, displayed))
                and (displayed[0] > 0).mean() < 0.2
            )
    assert {int(value) for case in augctl.open("out").cases for value in np.unique(case.label)} == {0, 255}
    assert_replay_matches(run_cli)


def antialias_by_resizing(mask, method=Image.Resampling.BILINEAR):
    return Image.fromarray(np.kron(mask, np.ones((5, 5), np.uint8))).resize(mask.shape[::-1], method)


def round_trip_jpeg(mask):
    Image.fromarray(mask).save(buffer := io.BytesIO(), "JPEG", quality=80)
    return Image.open(buffer)


ANTIALIASED_ENCODINGS = {
    "resized": (".png", antialias_by_resizing),
    "resized with overshoot": (".png", lambda mask: antialias_by_resizing(mask, Image.Resampling.LANCZOS)),
    "resized in colour": (".png", lambda mask: antialias_by_resizing(mask).convert("RGB")),
    "JPEG round trip": (".png", round_trip_jpeg),
    "as floats": (".tif", lambda mask: np.asarray(antialias_by_resizing(mask), np.float32) / 255),
}


@pytest.mark.parametrize("name", ANTIALIASED_ENCODINGS)
@pytest.mark.parametrize("structure", ["organ", "lesion"])
def test_antialiased_binary_masks_are_thresholded_and_recorded(run_cli, name, structure):
    extension, antialias = ANTIALIASED_ENCODINGS[name]
    write_2d_dataset(lambda phantom, _: antialias(phantom[structure]), extension)
    class_ids, labels = convert_to_nnunet(run_cli)
    assert len(class_ids) == 2 and all(
        np.array_equal(labels[case], make_phantom_arrays(case)[structure] > 0) for case in CASE_IDS
    )
    run_cli("expand", "data", "out", "-n", 1)
    assert ["thresholded" in repair for repair in read_manifest()[0]["repairs"].values()] == [True] * 4
    assert all(len(np.unique(load_array(path))) == 2 for path in Path("out/labels").iterdir())
    assert_replay_matches(run_cli)


@pytest.mark.parametrize(("void", "dtype"), [(255, np.uint8), (-1, np.int16)])
def test_void_value_is_the_ignore_class(run_cli, void, dtype):
    write_2d_dataset(
        lambda phantom, index: np.where(
            phantom["rim"], void, (phantom["organ"] > 0) * (1 + index % 2)
        ).astype(dtype),
        ".tif",
    )
    class_ids, labels = convert_to_nnunet(run_cli)
    assert class_ids == {"background": 0, "class_1": 1, "class_2": 2, "ignore": 3}
    assert np.array_equal(labels["a"] == 3, make_phantom_arrays("a")["rim"] > 0)
    write_text_file("data/augctl.toml", "ignore = false")
    assert "ignore" not in run_cli("inspect", "data").out


def make_instance_label(seed, instance_count, dtype, first_id=1):
    """Return a label with discs at random positions of a 6 x 7 grid. An odd `seed` varies their radii."""
    grid_indices = np.random.default_rng(seed).permutation(42)[:instance_count]
    label = np.zeros((64, 72), dtype)
    for instance_id, grid_index in enumerate(grid_indices, first_id):
        row, column = divmod(grid_index, 7)
        radius = 3 + instance_id % 2 * (seed % 2)
        label[make_relative_ball_mask(label.shape, ((row + 0.5) / 6, (column + 0.5) / 7), radius)] = (
            instance_id
        )
    return label


# Each value is a function that makes a label, and whether the labels must be detected as instances.
INSTANCE_SCENARIOS = {
    "objects in 8 bits": (lambda phantom, index: make_instance_label(index, 9 + 3 * index, np.uint8), True),
    "same object count in every case": (
        lambda phantom, index: make_instance_label(index, 20, np.uint8),
        True,
    ),
    "a few objects": (lambda phantom, index: make_instance_label(index, 2 + index, np.uint16), True),
    "ids unique across the dataset": (
        lambda phantom, index: make_instance_label(index, 12, np.uint16, 100 * index + 1),
        True,
    ),
    "classes in 16 bits": (lambda phantom, index: phantom["classes"].astype(np.uint16), False),
    "classes of several cells each": (
        lambda phantom, index: (make_instance_label(index, 40, np.uint16) + 3) // 4,
        False,
    ),
    "many organs at fixed positions": (
        lambda phantom, index: np.roll(make_instance_label(0, 12, np.uint16), index, 1),
        False,
    ),
}


@pytest.mark.parametrize("name", INSTANCE_SCENARIOS)
def test_instance_ids_are_distinguished_from_class_ids(name):
    make_label, expected = INSTANCE_SCENARIOS[name]
    write_2d_dataset(make_label)
    assert augctl.inspect("data")["instances"] == expected


def test_ignore_class_is_not_an_instance(run_cli):
    write_2d_dataset(
        lambda phantom, index: np.where(
            np.arange(72) > 51, -1, make_instance_label(index, 20 + index, np.int32)
        ).astype(np.int32),
        ".tif",
    )
    class_ids, labels = convert_to_nnunet(run_cli)
    assert class_ids == {"background": 0, "foreground": 1, "ignore": 2} and (labels["a"][:, 52:] == 2).all()
    run_cli("carvemix", "data", "out", "-n", 2)
    assert all(not (label[:, 60:] > 0).any() for _, _, label in read_samples())


def read_structure_masks(record):
    if "label" in record:
        return read_slicer_segments(Path("out", record["label"]["path"]))
    return {file["name"]: load_voxels(Path("out", file["path"])) > 0 for file in record["labels"]}


@pytest.mark.parametrize("encoding", ["files", "layers", "ids that vary by case"])
def test_structures_are_identified_by_name_and_smaller_ones_take_precedence(run_cli, encoding):
    write_structure_dataset(encoding)
    class_ids, labels = convert_to_nnunet(run_cli)
    assert sorted(class_ids) == ["background", "liver", "spleen", "tumour"]
    opened_labels = {case.id: case.label[0].T for case in augctl.open("data").cases}
    for case in "abc":
        phantom = make_phantom_arrays(case, True)
        assert np.array_equal(labels[case] == class_ids["tumour"], phantom["lesion"])
        liver = np.isin(labels[case], class_ids["liver"])  # It is a region if the files overlap.
        assert np.array_equal(
            liver & (labels[case] != class_ids["tumour"]), phantom["organ"] - phantom["lesion"]
        )
        assert np.array_equal(opened_labels[case], labels[case])


@pytest.mark.parametrize("encoding", ["files", "layers"])
def test_each_structure_is_resampled_like_a_single_label(run_cli, encoding):
    write_structure_dataset(encoding)
    run_cli("expand", "data", "out", "-n", 2, "-r", "mri")
    records = {record["id"]: record for record in read_manifest()[1]}
    assert all(
        ("label" in record) == (encoding == "layers") != ("labels" in record) for record in records.values()
    )
    for structure, name in STRUCTURE_NAMES.items():
        write_phantom_dataset({"images/{0}.nrrd": "image", "labels/{0}.nrrd": structure}, "abc", name)
        run_cli("expand", name, f"{name}_out", "-n", 2, "-r", "mri")
        for record in read_manifest(f"{name}_out")[1]:
            assert np.array_equal(
                read_structure_masks(records[record["id"]])[name],
                load_voxels(Path(f"{name}_out", record["label"]["path"])),
            )
    assert_replay_matches(run_cli)


@pytest.mark.parametrize("encoding", ["files", "layers", "ids that vary by case"])
def test_a_host_gains_the_structure_that_it_lacked(run_cli, encoding):
    write_structure_dataset(encoding)
    assert "(tumour), within class" in run_cli("carvemix", "data", "out", "-n", 3).err
    opened_labels = {case.id: case.label[0].T for case in augctl.open("out").cases}
    tumour_id = dict(read_manifest()[0]["reading"]["by_name"])["tumour"]
    mixes = [record for record in read_manifest()[1] if record["id"].startswith("d_mix")]
    for record in mixes:
        masks = read_structure_masks(record)
        assert masks["tumour"].any() and np.array_equal(
            opened_labels[record["id"]] == tumour_id, masks["tumour"]
        )
        assert encoding == "ids that vary by case" or masks["liver"][masks["tumour"]].all()
    assert len(mixes) == 3


def test_a_mirror_exchanges_the_files_of_left_and_right(run_cli):
    write_phantom_dataset(
        {"x/{0}.png": "image", "leftMask/{0}.png": "lesion", "rightMask/{0}.png": "other"}, "ab"
    )
    options = [
        "-n",
        1,
        "-r",
        write_recipe(FLIP),
        "--images",
        "x/{case}.png",
        "--labels",
        "leftMask/{case}.png",
        "--labels",
        "rightMask/{case}.png",
    ]
    assert "--swap-labels 1:2" in run_cli("expand", "data", "out", *options, status=2).err
    run_cli("expand", "data", "out", *options, "--swap-labels", "1:2")
    assert np.array_equal(load_array("out/leftMask/a_aug001.png"), make_phantom_arrays("a")["other"][:, ::-1])


def test_each_label_file_may_have_several_classes(run_cli):
    for case in CASE_IDS:
        phantom = make_phantom_arrays(case)
        save_array(f"data/{case}/x.png", phantom["image"])
        save_array(
            f"data/{case}/organs.png",
            (phantom["organ"] // 255 * (case != "a") + phantom["other"] // 255 * 2).astype(np.uint8),
        )
        save_array(f"data/{case}/tumour.png", phantom["lesion"])
    options = ["--labels", "{case}/organs.png", "--labels", "{case}/tumour.png"]
    class_ids, labels = convert_to_nnunet(run_cli, *options)
    assert sorted(class_ids) == ["background", "organs_1", "organs_2", "tumour"]
    assert np.array_equal(labels["a"] == class_ids["organs_2"], make_phantom_arrays("a")["other"] > 0)
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP), *options)
    assert np.array_equal(load_array("out/b_aug001/organs.png"), load_array("data/b/organs.png")[:, ::-1])


@pytest.mark.parametrize("with_background", [False, True])
@pytest.mark.parametrize("extension", [".nii.gz", ".tif", ".mha"])
def test_one_hot_channels_are_classes(run_cli, with_background, extension):
    for case in CASE_IDS:
        phantom = make_phantom_arrays(case, extension != ".tif")
        one_hot = [phantom["organ"] > 0, phantom["other"] > 0]
        one_hot = np.stack([~(one_hot[0] | one_hot[1])] * with_background + one_hot, -1).astype(np.uint8)
        save_voxels(f"data/images/{case}{extension}", phantom["image"])
        Path("data/labels").mkdir(exist_ok=True)
        if extension == ".tif":
            tifffile.imwrite(f"data/labels/{case}.tif", np.moveaxis(one_hot, -1, 0), photometric="minisblack")
        elif extension == ".mha":
            sitk.WriteImage(
                sitk.GetImageFromArray(one_hot.transpose(2, 1, 0, 3), isVector=True),
                f"data/labels/{case}.mha",
            )
        else:
            save_array(f"data/labels/{case}.nii.gz", one_hot)
    assert np.array_equal(
        convert_to_nnunet(run_cli)[1]["d"], (phantom["organ"] > 0) + 2 * (phantom["other"] > 0)
    )
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    read_array, axis = {".tif": (tifffile.imread, 2), ".mha": (load_voxels, 1), ".nii.gz": (load_array, 0)}[
        extension
    ]
    assert np.array_equal(
        read_array(f"out/labels/d_aug001{extension}"), np.flip(read_array(f"data/labels/d{extension}"), axis)
    )


def test_frames_of_a_series_share_one_transform(run_cli):
    for case in CASE_IDS:
        phantom = make_phantom_arrays(case, True)
        frame_labels = [np.roll(phantom["classes"], frame, 1) * (frame != 1) for frame in range(3)]
        save_array(f"data/images/{case}.nii.gz", np.stack([phantom["image"]] * 3, -1))
        save_array(f"data/labels/{case}.nii.gz", np.stack(frame_labels, -1).astype(np.uint8))
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP, {"op": "gamma"}))
    assert np.array_equal(load_array("out/labels/d_aug001.nii.gz"), np.stack(frame_labels, -1)[::-1])
    assert np.ptp(load_array("out/images/d_aug001.nii.gz"), axis=-1).max() == 0
    assert augctl.open("out").cases[0].label.shape == (3, 24, 30, 32)
    assert "series" in run_cli("carvemix", "data", "mixed", status=1).err
    labels = convert_to_nnunet(run_cli)[1]
    assert np.array_equal(labels["d_frame002"], frame_labels[2]) and "d_frame001" not in labels
    assert (
        load_array("nn/imagesTr/d_frame002_aug001_0000.nii.gz").ndim == 3
        and len(set(read_manifest("nn")[0]["patients"].values())) == 4
    )
    assert_replay_matches(run_cli, "nn")


def test_a_cropped_label_is_padded(run_cli):
    write_phantom_dataset({"images/{0}.nrrd": "image"}, "a")
    organ = make_phantom_arrays("a", True)["organ"]
    write_slicer_segmentation(
        "data/labels/a.seg.nrrd", [organ[3:22, 5:25, 2:22]], [("liver", 0, 1)], (3, 5, 2)
    )
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    assert np.array_equal(load_voxels("out/labels/a.seg.nrrd"), organ) and np.array_equal(
        load_voxels("out/labels/a_aug001.seg.nrrd"), organ[::-1]
    )
    for origin in ((3.5, 5, 2), (25, 5, 2)):  # One is off the grid, and one partly outside the image.
        write_slicer_segmentation(
            "data/labels/a.seg.nrrd", [organ[3:22, 5:25, 2:22]], [("liver", 0, 1)], origin
        )
        assert "resample" in run_cli("inspect", "data", status=1).err


@pytest.mark.parametrize("axis", [0, 2])
def test_tiff_pages_are_channels_if_the_label_has_one_page(run_cli, axis):
    write_2d_dataset(lambda phantom, _: phantom["organ"], case_ids="ab")
    for path in ("images/a", "images/b", "test/images/t"):
        Path(f"data/{path}.png").unlink(missing_ok=True)
        write_text_file(f"data/{path}.tif", "")
        tifffile.imwrite(
            f"data/{path}.tif",
            np.stack([make_phantom_arrays(path)["image"], make_phantom_arrays(path)["second"]], axis),
        )
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    assert np.array_equal(
        tifffile.imread("out/images/a_aug001.tif"),
        np.flip(tifffile.imread("data/images/a.tif"), 1 + (axis == 0)),
    )
    run_cli("expand", "data", "nn", "-n", 1, "--layout", "nnunet")
    assert np.array_equal(
        load_array("nn/imagesTs/t_0001.png"), make_phantom_arrays("test/images/t")["second"]
    )


def test_itk_vector_nifti_is_read_as_channels(run_cli):
    phantom = make_phantom_arrays("a", True)
    write_phantom_dataset({"labels/{0}.nii.gz": "organ"}, "a")
    channels = np.stack([phantom["image"], phantom["second"]], -1)
    save_array("data/images/a.nii.gz", channels[:, :, :, None])
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    assert np.array_equal(nibabel.load("out/images/a_aug001.nii.gz").dataobj, channels[::-1, :, :, None])


def write_exif_case(case, orientation, as_shown):
    """Write a JPEG with an EXIF `orientation`, and its label. Return the image in the label's axes."""
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    write_text_file(f"data/images/{case}.jpg", "")
    Image.fromarray(make_phantom_arrays(case)["colour"]).save(f"data/images/{case}.jpg", exif=tags)
    with Image.open(f"data/images/{case}.jpg") as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored) if as_shown else stored)
    save_array(f"data/labels/{case}.png", (expected[..., 0] > 150).astype(np.uint8))
    return expected


@pytest.mark.parametrize("as_shown", [False, True])
def test_exif_mode_is_inferred_from_label_size(run_cli, as_shown):
    expected = {
        f"c{orientation}": write_exif_case(f"c{orientation}", orientation, as_shown)
        for orientation in range(1, 9)
    }
    run_cli("expand", "data", "out", "-n", 1)
    assert all(
        np.array_equal(load_array(f"out/images/{case}.png"), array) for case, array in expected.items()
    )
    assert_replay_matches(run_cli)


def test_ambiguous_exif_mode_must_be_specified(run_cli):
    expected = write_exif_case("a", 3, True)
    assert 'exif = "shown"' in run_cli("expand", "data", "out", status=1).err
    run_cli(
        "expand", "data", "out", "-n", 1, "--dataset", write_text_file("description.toml", 'exif = "shown"')
    )
    assert np.array_equal(load_array("out/images/a.png"), expected)


def test_ppm_and_pgm_keep_their_values(run_cli):
    phantom = make_phantom_arrays("a")
    image_16bit = phantom["image"].astype(">u2") * 16
    write_text_file("data/images/a.pgm", "").write_bytes(
        b"P5 72 64 4095\n" + image_16bit.astype(">u2").tobytes()
    )
    write_text_file("data/labels/a.pgm", "").write_bytes(b"P5 72 64 3\n" + phantom["classes"].tobytes())
    run_cli("expand", "data", "out", "-n", 1)
    assert np.array_equal(load_array("out/images/a.png"), image_16bit) and np.array_equal(
        load_array("out/labels/a.png"), phantom["classes"]
    )


def test_labelme_classes_are_identified_by_each_name_list(run_cli):
    for index, case in enumerate(CASE_IDS):
        phantom, order = make_phantom_arrays(case), ["liver", "spleen"][:: -1 if index % 2 else 1]
        save_array(f"data/{case}_json/img.png", phantom["colour"])
        classes = (phantom["organ"] > 0) * (order.index("liver") + 1) + (phantom["other"] > 0) * (
            order.index("spleen") + 1
        )
        make_palette_image(classes, [0, 0, 0], [128, 0, 0], [0, 128, 0]).save(f"data/{case}_json/label.png")
        write_text_file(f"data/{case}_json/label_names.txt", "\n".join(["_background_", *order]))
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(FLIP))
    for name, step in (("b_json", 1), ("b_json_aug001", -1)):
        assert Path(f"out/{name}/label_names.txt").read_text().split() == ["_background_", "liver", "spleen"]
        assert np.array_equal(
            load_array(f"out/{name}/label.png")[:, ::step] == 1, make_phantom_arrays("b")["organ"] > 0
        )


def test_held_out_labels_are_thresholded_like_training_labels(run_cli):
    write_phantom_dataset({"train/images/{0}.png": "image"}, "ab")
    write_phantom_dataset({"val/images/{0}.png": "image"}, "c")
    for path in ("train/masks/a", "train/masks/b", "val/masks/c"):
        save_array(
            f"data/{path}.png", np.asarray(antialias_by_resizing(make_phantom_arrays(path[-1])["organ"]))
        )
    run_cli("expand", "data", "out", "-n", 1)
    assert np.array_equal(load_array("out/val/masks/c.png"), make_phantom_arrays("c")["organ"])


def test_a_second_rater_gains_the_pasted_lesion(run_cli):
    write_phantom_dataset(
        {"{0}/flair.nii": "image", "{0}/rater1.nii": "lesion", "{0}/rater2.nii": "lesion"}, CASE_IDS
    )
    run_cli("carvemix", "data", "out", "-n", 2, "-r", "mri")
    for record in read_manifest()[1]:
        assert np.array_equal(
            *(load_array(Path("out", file["path"])) for file in (record["label"], *record["masks"]))
        )
