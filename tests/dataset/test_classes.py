"""A class is a value that forms regions across the dataset, and an ambiguous one is a question."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import load_array, read_file_contents, read_manifest, save_array, write_recipe, write_text_file
from label_encodings import make_palette_image, read_slicer_segments, write_structure_dataset
from PIL import Image
from remedies import get_stop, list_runnable_remedies, to_arguments
from scipy import ndimage

import augctl
from augctl.io.antialiasing import is_label_like

FLIP = {"op": "flip", "axes": "x"}
ROWS, COLUMNS = np.mgrid[:64, :72]
CASE_COUNT = 4
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [255, 255, 0]], np.uint8)


def make_disc(index, radius=14, row=30, column=30):
    return np.hypot(ROWS - row - index, COLUMNS - column - 2 * index) < radius


def make_classes(index):
    """Return a ring 1 around a core 2, and a separate disc 3."""
    return (make_disc(index) * 1 + make_disc(index, 7) + 3 * make_disc(0, 6, 12, 60)).astype(np.uint8)


def write_image(case, index, classes):
    noise = np.random.default_rng(index).normal(0, 8, classes.shape)
    save_array(f"data/images/{case}.png", (60 + 50 * classes + noise).astype(np.uint8))


def write_dataset(make_label, extension=".png", make_tissues=make_classes):
    Path("data/labels").mkdir(parents=True)
    for index in range(CASE_COUNT):
        write_image(f"c{index}", index, make_tissues(index))
        label, path = make_label(index), f"data/labels/c{index}{extension}"
        if extension == ".tif":
            tifffile.imwrite(path, label, photometric="minisblack")
        else:
            (label if isinstance(label, Image.Image) else Image.fromarray(label)).save(path)


def load_labels(data="data", **keywords):
    return [case.label[0] for case in augctl.open(data, jobs=1, **keywords).cases]


def list_classes(data="data"):
    report = augctl.inspect(data, jobs=1)
    assert not report["problems"]
    return [item["class"] for item in report["classes"]]


def get_remedies():
    return list_runnable_remedies(get_stop(augctl.expand, "data", jobs=1))


def expand(run_cli, output_directory, *options):
    return run_cli("expand", "data", output_directory, "-n", 1, "-j", 1, "-r", write_recipe(FLIP), *options)


def read_nnunet_classes(directory):
    return list(json.loads(Path(directory, "dataset.json").read_text())["labels"])


def smooth(array, method=Image.Resampling.BILINEAR):
    height, width = array.shape[:2]
    return np.asarray(
        Image.fromarray(array).resize((3 * width, 3 * height), method).resize((width, height), method)
    )


def compress(array, quality=75):
    Image.fromarray(array).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def to_greys(classes):
    return np.array([0, 128, 255, 255], np.uint8)[classes]


def test_real_stray_greys_go_to_the_nearest_class(real_data):
    directory = real_data / "photographs/blood"
    stored = [load_array(path) for path in sorted(directory.glob("*.png"))]
    for actual, values in zip(load_labels(directory), stored, strict=True):
        assert np.array_equal(actual, np.where(values < 64, 0, values))
    stray_count = sum(np.count_nonzero((values > 0) & (values < 64)) for values in stored)
    assert any(
        note.startswith(f"{stray_count} pixels") for note in augctl.inspect(directory, jobs=1)["notes"]
    )


@pytest.mark.parametrize(
    ("name", "expected"), [("photographs/polyps", 2), ("palette", 8), ("retina", 2), ("sites/chase", 2)]
)
def test_real_classes_are_not_questioned(real_data, name, expected):
    assert len(list_classes(real_data / name)) == expected


DEGRADATIONS = {
    "bilinear": smooth,
    "lanczos": lambda array: smooth(array, Image.Resampling.LANCZOS),
    "JPEG round trip": compress,
}


@pytest.mark.parametrize("name", DEGRADATIONS)
@pytest.mark.parametrize("encode", [to_greys, COLOURS.__getitem__], ids=["greys", "colours"])
def test_degraded_masks_keep_their_classes(run_cli, name, encode):
    write_dataset(lambda index: DEGRADATIONS[name](encode(make_classes(index))))
    expand(run_cli, "out")
    for index in range(CASE_COUNT):
        expected = encode(make_classes(index))
        for suffix, step in (("", 1), ("_aug001", -1)):
            actual = load_array(f"out/labels/c{index}{suffix}.png")[:, ::step]
            assert np.count_nonzero(
                (np.abs(actual - expected.astype(int)) > 1).reshape(ROWS.size, -1).any(axis=1)
            ) <= (40 if "JPEG" in name else 4)
    assert len(list_classes("out")) == (3 if encode is to_greys else 4)


def add_small_class(shape, index):
    """Return a 0/255 disc with a class 100 of `shape`. The first case has stray greys on its edge too."""
    disc = make_disc(index)
    label, rim = disc * np.uint8(255), ndimage.binary_dilation(disc) & ~disc
    if index == 0:
        label[rim & (COLUMNS < 19)] = 9
        label[44, 30] = 70
    match shape:
        case "outline":
            label[rim & (label == 0)] = 100
        case "patch" if index == 1:
            label[3:5, 3:5] = 100
        case "line" if index == 0:
            label[58, 5:30] = 100
        case "points":
            label[5, 5 + index] = 100
    return label


@pytest.mark.parametrize("shape", ["outline", "patch", "line", "points"])
def test_a_small_class_survives_beside_stray_greys(shape):
    write_dataset(lambda index: add_small_class(shape, index))
    assert list_classes() == ["0", "100", "255"]
    for index, actual in enumerate(load_labels()):
        assert (actual[add_small_class(shape, index) == 100] == 100).all()


def test_tiny_instances_are_no_fringes():
    def make_label(index):
        label = np.zeros(ROWS.shape, np.uint8)
        label[4:34, 4:36] = np.kron(
            np.random.default_rng(index).permutation(240).reshape(15, 16) + 1, np.ones((2, 2))
        )
        return label

    write_dataset(make_label)
    assert np.array_equal(load_labels()[1], make_label(1))


def test_a_thin_smoothed_colour_is_a_class():
    def make_label(index):
        colours = COLOURS[make_disc(index) * 1]
        colours[np.abs(ROWS - COLUMNS // 8 - 50) < 1] = (0, 0, 255)
        return smooth(colours, Image.Resampling.LANCZOS)

    write_dataset(make_label)
    assert len(list_classes()) == 3


def test_smoothed_colours_are_label_like():
    assert is_label_like(smooth(COLOURS[make_classes(0)] // 2, Image.Resampling.LANCZOS)[None], False)
    photograph = np.random.default_rng(0).integers(1, 256, (64, 72, 3), np.uint8) * make_disc(0)[..., None]
    assert not is_label_like(photograph[None], False)
    tissue = np.random.default_rng(0).normal(150, 5, ROWS.shape).astype(np.uint8) * make_disc(0, 22)
    assert not is_label_like(tissue[None, ..., None], False)


def test_a_jpeg_with_several_colours_needs_class_names(run_cli):
    write_dataset(lambda index: COLOURS[make_classes(index) % 3], ".jpg")
    [remedy] = get_remedies()
    expand(run_cli, "out", *to_arguments(remedy))
    assert (load_array("out/labels/c1.png") != COLOURS[make_classes(1) % 3]).any(axis=-1).mean() < 0.01


def average_raters(index):
    return np.mean([np.roll(make_disc(index), shift, shift % 2) for shift in (-1, 0, 1, 2)], 0, np.float32)


def blur(index, sigma):
    return ndimage.gaussian_filter(make_disc(index, 18).astype(np.float32), sigma)


SOFT_LABELS = {
    "raters": (average_raters, 0.5),
    "probabilities": (lambda index: blur(index, 1.5) * (0.3 if index == 3 else 1), 0.5),
    "8-bit probabilities": (lambda index: (blur(index, 7) * 255).astype(np.uint8), 128),
    "percentages": (lambda index: (blur(index, 7) * 100).astype(np.uint8), 50),
}


@pytest.mark.parametrize("name", SOFT_LABELS)
def test_soft_labels_need_a_threshold(run_cli, name):
    make_label, threshold = SOFT_LABELS[name]
    write_dataset(make_label, ".tif")
    [remedy] = get_remedies()
    expand(run_cli, "out", *to_arguments(remedy))
    for index in range(CASE_COUNT):
        assert np.array_equal(tifffile.imread(f"out/labels/c{index}.tif") > 0, make_label(index) >= threshold)


def write_off_by_one(make_tissues=make_classes):
    write_dataset(
        lambda index: np.array([0, 127 + (index == 2), 255, 0], np.uint8)[make_classes(index)],
        make_tissues=make_tissues,
    )


def test_adjacent_levels_that_look_alike_are_a_question(run_cli):
    write_off_by_one()
    merge, keep = get_remedies()
    expand(run_cli, "out", *to_arguments(merge))
    assert list_classes("out") == ["0", "127", "255"]
    assert np.array_equal(load_array("out/labels/c2.png") == 127, make_classes(2) == 1)
    run_cli("replay", "out", "data", "replayed")
    assert read_file_contents("replayed") == read_file_contents("out")
    expand(run_cli, "nn", "--layout", "nnunet", *to_arguments(keep))
    assert read_nnunet_classes("nn") == ["background", "class_127", "class_128", "class_255"]


def test_adjacent_levels_that_look_different_are_classes():
    write_off_by_one(
        lambda index: np.where((make_classes(index) == 1) & (index == 2), -0.6, make_classes(index))
    )
    assert list_classes() == ["0", "127", "128", "255"]


def test_numbered_classes_are_never_questioned():
    write_dataset(lambda index: make_disc(index) * np.uint8(1 + index % 2))
    assert list_classes() == ["0", "1", "2"]


@pytest.mark.parametrize(
    "pattern", ["masks/c{0}-Finding1-tra_{1}.png", "masks_{1}/c{0}_tra.png", "masks/c{0}_tra_{1}.png"]
)
def test_structures_that_never_occur_together_are_a_question(run_cli, pattern):
    for index in range(6):
        write_image(f"c{index}_tra", index, make_disc(index))
        save_array(
            "data/" + pattern.format(index, "liver" if index % 3 else "kidney"),
            make_disc(index) * np.uint8(255),
        )
    merge, keep = get_remedies()
    expand(run_cli, "out", *to_arguments(merge))
    assert len(list_classes("out")) == 2 and not list(Path("out").glob("**/*kidney*"))
    assert np.array_equal(load_labels("out")[0] > 0, make_disc(0))
    expand(run_cli, "kept", *to_arguments(keep))
    assert len(list_classes("kept")) == 3


def write_structure_files(missing, empty=()):
    masks = {"liver": 1, "tumour": 2, "spleen": 3}
    for index in range(CASE_COUNT):
        write_image(f"c{index}", index, make_classes(index))
        for name, class_id in masks.items():
            if (name, index) not in missing:
                mask = (make_classes(index) == class_id) & ((name, index) not in empty)
                save_array(f"data/labels/c{index}/{name}.png", mask * np.uint8(255))


def test_a_missing_organ_file_is_a_question(run_cli):
    write_structure_files([("spleen", 2)])
    absent, skip, drop = get_remedies()
    expand(run_cli, "absent", *to_arguments(absent))
    assert len(list_classes("absent")) == 4
    expand(run_cli, "skipped", *to_arguments(skip))
    assert {record["sources"][0] for record in read_manifest("skipped")[1]} == {"c0", "c1", "c3"}
    expand(run_cli, "dropped", "--layout", "nnunet", *to_arguments(drop))
    assert read_nnunet_classes("dropped") == ["background", "liver", "tumour"]


def test_a_lesion_is_absent_without_a_file_unless_other_files_are_empty(run_cli):
    write_structure_files([("tumour", 2)])
    expand(run_cli, "out")
    assert len(list_classes("out")) == 4
    write_structure_files([("tumour", 2)], empty=[("tumour", 0)])
    assert "empty" in str(get_stop(augctl.expand, "data", jobs=1))


def test_names_that_differ_in_a_sign_or_in_digits_are_different_classes():
    for index in range(2):
        write_image(f"c{index}", index, make_classes(index))
        for class_id, name in enumerate(["rib1-2", "rib12", "rib12+"], 1):
            save_array(f"data/labels/c{index}/{name}.png", (make_classes(index) == class_id) * np.uint8(255))
    labels = load_labels(images="images/{case}.png", labels="labels/{case}/{class}.png")
    assert len(np.unique(labels[0])) == 4


def test_255_beside_class_numbers_is_a_question(run_cli):
    write_dataset(lambda index: np.array([0, 255, 1, 2], np.uint8)[make_classes(index)])
    for remedy, expected in zip(get_remedies(), ["class_255", "ignore"], strict=True):
        expand(run_cli, expected, "--layout", "nnunet", *to_arguments(remedy))
        assert read_nnunet_classes(expected) == ["background", "class_1", "class_2", expected]


@pytest.mark.parametrize("is_void", [COLUMNS > 50, ROWS % 6 > 0], ids=["margin", "scribbles"])
def test_255_around_sparse_annotations_is_ignored_in_the_output_too(run_cli, is_void):
    write_dataset(lambda index: np.where(is_void, np.uint8(255), make_classes(index) % 3))
    run_cli("expand", "data", "out", "-n", 1, "-j", 1)
    assert augctl.inspect("out", jobs=1)["classes"][-1]["name"] == "ignore"


CLASS_MAPS = {
    "values": (lambda classes: classes, '2 = 1, 3 = "background"'),
    "names": (lambda classes: classes, 'core = "ring", other = "background"'),
    "colours": (COLOURS.__getitem__, '"#00ff00" = "#ff0000", "#ffff00" = 0'),
    "a palette": (lambda classes: make_palette_image(classes, *COLOURS), '"#00ff00" = "#ff0000", 3 = 0'),
}


@pytest.mark.parametrize("name", CLASS_MAPS)
def test_class_map_applies_to_every_case_in_both_layouts(run_cli, name):
    encode, entries = CLASS_MAPS[name]
    write_dataset(lambda index: encode(make_classes(index)))
    names = 'classes = { 1 = "ring", 2 = "core", 3 = "other" }' * (name == "names")
    write_text_file("data/augctl.toml", f'class_map = {{ {entries} }}\nheld_out = "c3"\n{names}')
    expand(run_cli, "out")
    expand(run_cli, "nn", "--layout", "nnunet")
    assert len(read_nnunet_classes("nn")) == len(list_classes("out")) == 2
    for directory in ("data", "out", "nn"):
        for case in augctl.open(directory, jobs=1).cases:
            step = -1 if "aug" in case.id else 1
            assert np.array_equal(case.label[0][:, ::step] > 0, make_disc(int(case.id[1])))


@pytest.mark.parametrize("encoding", ["files", "layers", "ids that vary by case"])
def test_class_map_merges_structures(run_cli, encoding):
    write_structure_dataset(encoding)
    write_text_file("data/augctl.toml", 'class_map = { tumour = "spleen", liver = "background" }')
    expand(run_cli, "out")
    expand(run_cli, "nn", "--layout", "nnunet")
    assert read_nnunet_classes("nn") == ["background", "spleen"]
    expected = load_array("nn/labelsTr/a.nii.gz") > 0
    assert np.array_equal(load_labels("out")[0].T > 0, expected)
    if encoding != "files":
        masks = read_slicer_segments("data/labels/a.seg.nrrd")
        assert np.array_equal(expected, masks["tumour"] | masks["spleen"])
    assert not augctl.inspect("out", jobs=1)["problems"]


@pytest.mark.parametrize(("entry", "message"), [('"#0000ff" = 0', "#0000ff"), ("cyst = 0", "'cyst'")])
def test_class_map_rejects_an_unknown_class(run_cli, entry, message):
    write_dataset(lambda index: COLOURS[make_classes(index)])
    write_text_file("data/augctl.toml", f"class_map = {{ {entry} }}")
    assert message in run_cli("inspect", "data", status=2).err


def test_messages_show_colours_in_hexadecimal(run_cli):
    write_dataset(lambda index: COLOURS[make_classes(index)])
    assert "#ff0000" in run_cli("expand", "data", "out", "--swap-labels", "1:2", status=2).err


def test_masks_of_one_directory_may_be_stored_in_different_ways(run_cli):
    def to_white(mask):
        return mask * np.uint8(255)

    encodings = [
        to_white,
        lambda mask: mask,
        lambda mask: mask.astype(np.uint8),
        lambda mask: mask * np.uint16(65535),
        lambda mask: smooth(to_white(mask)),
        lambda mask: np.dstack([to_white(mask)] * 3),
        lambda mask: np.dstack([np.full((*mask.shape, 3), 255, np.uint8), to_white(mask)]),
        lambda mask: np.dstack([to_white(mask)] * 4),
        lambda mask: make_palette_image(~mask, [255] * 3, [0] * 3),
        lambda mask: make_palette_image(mask, [0] * 3, [255] * 3),
        to_white,
    ]
    Path("data/labels").mkdir(parents=True)
    for index, encode in enumerate(encodings):
        write_image(f"c{index:02}", index, make_disc(index))
        label = encode(make_disc(index))
        label = label if isinstance(label, Image.Image) else Image.fromarray(label)
        label.save(f"data/labels/c{index:02}.{'png' if index else 'jpg'}")
    expand(run_cli, "out")
    assert list_classes("out") == ["0", "255"]
    for case in augctl.open("out", jobs=1).cases:
        step = -1 if "aug" in case.id else 1
        assert np.array_equal(case.label[0][:, ::step], to_white(make_disc(int(case.id[1:3]))))


def test_alpha_and_colours_that_mark_different_regions_are_a_question(run_cli):
    masks = make_disc(0), make_disc(5, 20)
    write_dataset(lambda _: np.dstack([masks[0]] * 3 + [masks[1]]) * np.uint8(255))
    for index, remedy in enumerate(get_remedies()):
        expand(run_cli, f"out{index}", *to_arguments(remedy))
        assert np.array_equal(load_labels(f"out{index}")[0] > 0, masks[index])
    assert index == 1


def test_a_page_with_several_classes_is_not_merged_silently(run_cli):
    write_dataset(lambda index: np.stack([make_classes(index) % 3, make_classes(index) // 3]), ".tif")
    [remedy] = get_remedies()
    expand(run_cli, "out", *to_arguments(remedy))
    assert np.array_equal(load_labels("out")[0] == 1, make_disc(0))
