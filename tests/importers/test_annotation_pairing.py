"""Pair annotations with their images, and carry splits and patients over."""

from pathlib import Path

import pytest
from exports import join_notices, read_structures, read_table, run_convert, write_coco, write_image
from helpers import read_manifest, read_splits, write_text_file
from remedies import get_stop, to_arguments

import augctl

SHAPES = [("cell", [[4, 6, 20, 6, 20, 15]])]


def write_labelme(path, image_path):
    write_text_file(
        path, {"shapes": [{"label": "cell", "points": [(4, 6), (20, 6), (20, 15)]}], "imagePath": image_path}
    )


def test_unannotated_image_is_no_negative_unless_the_user_says_so(run_cli):
    for name in ("lesion1", "normal1", "forgotten1"):
        write_image(f"src/{name}.png")
    write_coco("src/coco.json", {"lesion1.png": SHAPES, "normal1.png": []})
    assert "forgotten1.png, normal1.png" in run_cli("convert", "src", "data").err
    assert [row["case"] for row in read_table()] == ["lesion1"]
    assert [row["status"] for row in read_table("data.sources.csv")] == ["converted", *["no annotation"] * 2]
    run_cli("convert", "src", "data", "--negative-cases", "normal*")
    assert read_structures("normal1") == {} and len(read_table()) == 2


def test_export_without_annotations_gives_images_and_one_of_boxes_stops():
    write_image("src/a.png")
    write_coco("src/coco.json", {"a.png": []})
    run_convert()
    assert (
        Path("data/images/a.png").read_bytes() == Path("src/a.png").read_bytes()
        and not Path("data/labels").exists()
    )
    write_coco("src/coco.json", {"a.png": [("cell", [])]})
    with pytest.raises(augctl.DataError, match="no image has a region"):
        run_convert()


@pytest.mark.parametrize(
    ("annotation_path", "reference"),
    [
        ("train/coco.json", "1.png"),
        ("annotations/instances_train.json", "train/1.png"),
        ("coco.json", "../outside/3.png"),
        ("coco.json", "{cwd}/outside/3.png"),
    ],
)
def test_missing_image_is_not_replaced_by_a_namesake(run_cli, annotation_path, reference):
    for path in ("src/train/2.png", "src/test/1.png", "outside/3.png"):
        write_image(path)
    write_coco(f"src/{annotation_path}", {reference.format(cwd=Path.cwd()): SHAPES, "2.png": SHAPES})
    error = get_stop(augctl.convert, "src")
    assert f"{annotation_path}: its image" in str(error)
    run_cli("convert", "src", "data", *to_arguments(error.remedies[0]))
    assert [row["case"] for row in read_table()] == ["2"]


def test_namesakes_are_paired_by_directory_or_reported():
    for patient in ("p1", "p2"):
        write_image(f"src/images/{patient}/1.png")
    write_labelme("src/json/p2/1.json", "D:\\work\\1.png")
    assert [record["source"] for record in run_convert().records] == ["images/p2/1.png"]
    write_labelme("src/json/1.json", "1.png")
    assert "could be any of images/p1/1.png, images/p2/1.png" in str(get_stop(augctl.convert, "src"))


def test_renamed_labelme_pair_follows_its_name():
    for name, old_name in (("1", "2"), ("2", "old")):
        write_image(f"src/{name}.png")
        write_labelme(f"src/{name}.json", f"{old_name}.png")
    assert len(run_convert().records) == 2


def test_resized_or_damaged_files_are_named(run_cli):
    for name in "abc":
        write_image(f"src/{name}.jpg")
    write_coco("src/coco.json", {"a.jpg": SHAPES}, (80, 60))
    assert "a.jpg: it has 40 x 30 pixels, but coco.json was drawn on 80 x 60" in str(
        get_stop(augctl.convert, "src")
    )
    write_coco("src/coco.json", {"a.jpg": SHAPES, "b.jpg": SHAPES})
    Path("src/b.jpg").write_bytes(Path("src/b.jpg").read_bytes()[:-300])
    error = get_stop(augctl.convert, "src", notify=print)
    assert "b.jpg: not a readable JPEG" in str(error)
    run_cli("convert", "src", "data", *to_arguments(error.remedies[0]))
    write_text_file("src/more.json", '{"ima')
    assert "more.json: not valid JSON" in str(get_stop(augctl.convert, "src"))


def test_roboflow_copies_are_one_patient_across_splits(run_cli):
    paths = {
        "train": ["a_png.rf.01ab.jpg", "a_png.rf.77cd.jpg", "b_png.rf.9f3e.jpg", "c_png.rf.5d21.jpg"],
        "valid": ["b_png.rf.c0de.jpg"],
    }
    for split, names in paths.items():
        write_coco(f"src/{split}/_annotations.coco.json", dict.fromkeys(names, SHAPES))
        for name in names:
            write_image(f"src/{split}/{name}")
    run_convert()
    assert [(row["patient"], row["split"]) for row in read_table()] == list(
        zip("11223", ["train"] * 3 + ["val", "train"], strict=True)
    )
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid")
    assert not any(record["id"].startswith("b_png.rf.9f3e") for record in read_manifest()[1])


def test_splits_of_annotation_files_and_patients_of_directories(run_cli):
    names = {
        name: [f"patient{index}/{n}.png" for n in (1, 2)]
        for index, name in enumerate(["train2017", "val2017", "extra"])
    }
    for name, paths in names.items():
        write_coco(f"src/annotations/{name}.json", dict.fromkeys(paths, SHAPES))
        for path in paths:
            write_image(f"src/images/{path}")
    assert "not known to be for training: extra" in join_notices(run_convert())
    assert [tuple(row.values()) for row in read_table()[::2]] == [
        ("patient0_1", "1", "train"),
        ("patient1_1", "2", "val"),
        ("patient2_1", "3", "test"),
    ]
    assert [row["patient"] for row in read_table()[1::2]] == ["1", "2", "3"]


def test_names_that_look_like_roles_or_splits_stay_cases(run_cli):
    paths = ["train/scan.png", "train/scan_mask.png", "train/x_0000.jpg", "train/x_0001.jpg", "test/scan.png"]
    for path in paths:
        write_image(f"src/{path}")
    write_coco("src/coco.json", dict.fromkeys(paths, (*SHAPES, ("test image", [[0, 0, 30, 0, 30, 30]]))))
    run_convert()
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid")
    assert len(read_manifest()[1]) == 9
    assert len(augctl.open("out").cases) == 9 and not augctl.inspect("out")["problems"]


def test_numbers_and_split_words_as_names_keep_their_patients(run_cli):
    patients = {"1": "K3", "2": "K3", "3": "K2", "4": "K1", "5": "K2", "train": "K1"}
    for name in patients:
        write_image(f"src/{name}.png")
    write_coco("src/coco.json", {f"{name}.png": SHAPES for name in patients})
    write_text_file(
        "src/patients.csv",
        "file,patient\n" + "".join(f"{name}.png,{key}\n" for name, key in patients.items()),
    )
    run_convert()
    run_cli("expand", "data", "out", "-n", 1, "-r", "rigid")
    assert {tuple(fold["val"]) for fold in read_splits()} == {("1", "2"), ("3", "5"), ("4", "case001")}


def test_running_numbers_are_not_confused_with_numbers_in_names():
    paths = [f"{patient}_slice{index}.png" for patient in (2, 3, 4) for index in (1, 2)]
    for path in paths:
        write_image(f"src/{path}")
    write_coco("src/coco.json", dict.fromkeys(paths, SHAPES))
    assert [record["patient"] for record in run_convert().records] == [1, 1, 2, 2, 3, 3]
    assert augctl.inspect("data")["patients"] == ["1", "2", "3"]


def test_several_formats_need_a_choice(run_cli):
    write_image("src/a.png")
    write_coco("src/coco.json", {"a.png": SHAPES})
    write_labelme("src/a.json", "a.png")
    for index, remedy in enumerate(get_stop(augctl.convert, "src").remedies):
        run_cli("convert", "src", f"data{index}", *to_arguments(remedy))
    assert read_table("data0/cases.csv") == read_table("data1/cases.csv")
    assert len(run_convert("src/coco.json").records) == 1


def test_ambiguous_patients_offer_an_expression(run_cli):
    paths = [f"{directory}/{number}.png" for directory in ("alpha", "beta") for number in (1, 2, 3)]
    for path in paths:
        write_image(f"src/{path}")
    write_coco("src/coco.json", dict.fromkeys(paths, SHAPES))
    for index, (remedy, count) in enumerate(
        zip(get_stop(augctl.convert, "src").remedies, (2, 3, 6), strict=False)
    ):
        run_cli("convert", "src", f"data{index}", *to_arguments(remedy))
        assert len({row["patient"] for row in read_table(f"data{index}/cases.csv")}) == count


def test_missing_directory_is_not_replaced_by_its_sibling():
    for name in "12":
        write_image(f"src/images/left/{name}.png")
    write_coco("src/coco.json", {"left/2.png": SHAPES, "right/1.png": SHAPES})
    assert "'right/1.png' is missing" in str(get_stop(augctl.convert, "src"))


def test_directories_of_a_year_are_splits_and_not_patients():
    for split in ("train2017", "val2017"):
        for name in "12":
            write_image(f"src/{split}/{name}.png")
        write_coco(f"src/annotations/instances_{split}.json", {"1.png": SHAPES, "2.png": SHAPES})
    records = run_convert().records
    assert [(record["patient"], record["split"]) for record in records] == [
        (1, "train"),
        (2, "train"),
        (3, "val"),
        (4, "val"),
    ]
