"""Read each annotation tool's shapes."""

import base64
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import roifile
import tifffile
from exports import (
    assert_structures,
    find_file,
    join_notices,
    load_voxels,
    read_structures,
    read_table,
    run_convert,
    write_coco,
    write_image,
)
from helpers import write_text_file
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from remedies import get_stop, to_arguments

import augctl

HEIGHT, WIDTH = 30, 40
Y, X = np.mgrid[:HEIGHT, :WIDTH] + 0.5
BOX, BOX_MASK = [(4, 6), (20, 6), (20, 15), (4, 15)], (X > 4) & (X < 20) & (Y > 6) & (Y < 15)
HOLE, HOLE_MASK = [(8, 8), (12, 8), (12, 11), (8, 11)], (X > 8) & (X < 12) & (Y > 8) & (Y < 11)
NOISE_MASK = np.random.default_rng(0).random((HEIGHT, WIDTH)) < np.where(X > 25, 0.5, X > 18)


def make_ellipse_mask(x, y, radius_x, radius_y, degrees=0):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    along, across = (X - x) * cosine + (Y - y) * sine, (Y - y) * cosine - (X - x) * sine
    return (along / radius_x) ** 2 + (across / radius_y) ** 2 < 1


def count_runs(values):
    """Return the lengths of alternating runs, starting with False."""
    bounds = np.flatnonzero(np.diff(values, prepend=False))
    return np.diff([0, *bounds, len(values)]).tolist()


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_compressed", [False, True])
def test_coco_run_lengths(is_compressed):
    counts = (
        coco_mask.encode(np.asfortranarray(NOISE_MASK))["counts"].decode()
        if is_compressed
        else count_runs(NOISE_MASK.T.ravel())
    )
    write_image("src/a.png")
    parts = [np.ravel(BOX).tolist(), np.ravel(HOLE).tolist()]
    write_coco(
        "src/a.json",
        {"a.png": [("noise", {"size": [HEIGHT, WIDTH], "counts": counts}), ("0", parts), ("0", [])]},
    )
    assert "1 box" in join_notices(run_convert())
    assert_structures({"noise": NOISE_MASK, "0": BOX_MASK})


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [HEIGHT, WIDTH], "counts": [5, 10**12]},
        {"size": [10**6, 10**6], "counts": [0, 10**12]},
        {"size": [HEIGHT, WIDTH], "counts": "~~"},
        [[1, 2, 3, 4, 5, 6, 7]],
        [[1, 2, 3, 4, 5, 1e300]],
        [[1, 2, 3, 4, 5, float("nan")]],
        "text",
    ],
)
def test_damaged_coco_is_named(segmentation):
    write_image("src/a.png")
    write_coco("src/a.json", {"a.png": [("cell", segmentation)]})
    assert "src/a.json: " in str(get_stop(augctl.convert, "src"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.yaml", "path: /home/x\ntrain: images/a\nval: images/b\nnames:\n  0: no\n  1: cyst\n"),
        ("data.yaml", "\ufeffnames: ['no', cyst]\r\ntrain: ../images/a\r\nval: [../images/b]\r\ntest:\r\n"),
        ("classes.txt", "no\r\ncyst\r\n\r\n"),
    ],
)
def test_yolo_class_0_is_a_class(name, content):
    write_text_file(f"src/{name}", content)
    line = "0 " + " ".join(map(str, np.ravel(np.divide(BOX, (WIDTH, HEIGHT)))))
    for path, text in {
        "a/x1": f"\r\n{line}\r\n1 .5 .5 .1 .1",
        "b/y1": line,
        "a/empty1": "",
        "a/none1": None,
    }.items():
        write_image(f"src/images/{path}.JPG")
        if text is not None:
            write_text_file(f"src/labels/{path}.txt", text)
    conversion = run_convert()
    assert_structures({"no": BOX_MASK}, "x1")
    assert [row["split"] for row in read_table()] == ["train", "val" if "val" in content else "train"]
    assert len(conversion.omitted) == 2
    for text in ("7" + line[1:], "0 10 10 20 10 20 20", line + " 0.9", "0 a b"):
        write_text_file("src/labels/b/y1.txt", text)
        assert "y1.txt: " in str(get_stop(augctl.convert, "src"))


def test_labelme_embedded_image_and_background():
    pixels = write_image("original.png")
    shapes = [
        {"label": "cell", "points": BOX[2::-2], "shape_type": "rectangle"},
        {"label": "_background_", "points": HOLE},
        {
            "label": "__ignore__",
            "points": [(38, 28), (41, 31)],
            "shape_type": "mask",
            "mask": encode_png(np.ones((4, 4), bool)),
        },
    ]
    write_text_file(
        "src/a.json", {"shapes": shapes, "imagePath": "..\\gone\\a.png", "imageData": encode_png(pixels)}
    )
    run_convert()
    assert_structures({"cell": BOX_MASK & ~HOLE_MASK, "__ignore__": (X > 38) & (Y > 28)})
    np.testing.assert_array_equal(load_voxels("data/images/a.png"), pixels)
    assert "ignore = 1" in Path("data/augctl.toml").read_text()


def test_cvat_masks_ellipses_and_tracks():
    crop = NOISE_MASK[3:20, 20:]
    points = ";".join(f"{x},{y}" for x, y in BOX)
    write_text_file(
        "src/annotations.xml",
        f"""<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>
        <image id="0" name="a.png" width="40" height="30">
          <mask label="noise" rle="{", ".join(map(str, count_runs(crop.ravel())))}"
                left="20" top="3" width="20" height="17"/>
          <ellipse label="cyst" cx="12.3" cy="14" rx="9" ry="4" rotation="30.00"/><tag label="good"/>
        </image>
        <track label="cyst"><polygon frame="7" outside="0" points="{points}"/>
          <polygon frame="8" outside="1" points="{points}"/></track>
        </annotations>""",
    )
    for name in ("a.png", "frame_000007.PNG", "frame_000008.PNG"):
        write_image(f"src/images/{name}")
    assert len(run_convert().records) == 2
    assert_structures(
        {"noise": NOISE_MASK & (X > 20) & (Y > 3) & (Y < 20), "cyst": make_ellipse_mask(12.3, 14, 9, 4, 30)},
        "a",
    )
    assert_structures({"cyst": BOX_MASK}, "frame_000007")


def test_xml_entities_are_refused():
    write_text_file(
        "src/annotations.xml",
        '<!DOCTYPE a [<!ENTITY e "cyst">]><annotations><image name="&e;"/></annotations>',
    )
    assert "annotations.xml: not a readable CVAT file (it has a DOCTYPE" in str(
        get_stop(augctl.convert, "src")
    )


def encode_brush(rgba):
    """Encode rows alternately as lists of values and as repeated values."""
    bits = f"{rgba.size:032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for index, row in enumerate(rgba.reshape(len(rgba), -1)):
        if index % 2:
            bits += f"010{len(row) - 1:08b}" + "".join(f"{value:08b}" for value in row)
        else:
            runs = np.split(row, np.flatnonzero(np.diff(row)) + 1)
            bits += "".join(f"111{len(run) - 1:016b}{run[0]:08b}" for run in runs)
    return list(np.packbits(list(map(int, bits))).tobytes())


@pytest.mark.parametrize(
    "url",
    ["/data/upload/3/0a1b2c3d-my%20a.png", "/data/local-files/?d=set/my%20a.png", "s3://bucket/my a.png"],
)
@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio(url, is_minimal):
    write_image("src/images/my a.png")
    rgba = np.dstack([np.full((HEIGHT, WIDTH, 3), (200, 0, 9)), np.where(NOISE_MASK, 255, 20 * (Y > 25))])
    values = [
        {"format": "rle", "rle": encode_brush(rgba), "brushlabels": ["noise"]},
        {"points": (np.divide(BOX, (WIDTH, HEIGHT)) * 100).tolist(), "polygonlabels": ["box"]},
        {"x": 50, "y": 50, "radiusX": 25, "radiusY": 10, "rotation": 20, "ellipselabels": ["cyst"]},
        {"x": 1, "y": 1, "width": 50, "height": 50, "rectanglelabels": ["cyst"]},
    ]
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    results = [{"from_name": "label", "value": value, **size} for value in values]
    annotations = [
        {"result": results[:1], "updated_at": "2024-01-01"},
        {"result": results, "updated_at": "2024-02-01"},
        {"result": results[:1], "updated_at": "2024-03-01", "was_cancelled": True},
    ]
    task = {"id": 1, "data": {"image": url}, "annotations": annotations, "predictions": annotations[:1]}
    minimal_task = {"image": url, "id": 1, "annotation_id": 4, "label": [value | size for value in values]}
    write_text_file("src/project.json", [minimal_task if is_minimal else task])
    assert ("only the latest" in join_notices(run_convert())) != is_minimal
    assert_structures({"noise": NOISE_MASK, "box": BOX_MASK, "cyst": make_ellipse_mask(20, 15, 10, 3, 20)})


@pytest.mark.parametrize("version", ["1", "2", "project"])
def test_via_json(run_cli, version):
    write_image("src/a.png")
    x, y = np.transpose(BOX).tolist()
    shapes = {
        "box": {"name": "polygon", "all_points_x": x, "all_points_y": y},
        "cyst": {"name": "ellipse", "cx": 30, "cy": 20, "rx": 8, "ry": 3, "theta": np.radians(40)},
        "dot": {"name": "circle", "cx": 5, "cy": 25, "r": 3.2},
        "other": {"name": "rect", "x": 1, "y": 1, "width": 5, "height": 5},
    }
    regions = [
        {
            "shape_attributes": shape,
            "region_attributes": {"Type": {name: True}, "quality": "good", "note": ""},
        }
        for name, shape in shapes.items()
    ]
    entries = {
        "a.png123": {"filename": "a.png", "regions": dict(enumerate(regions)) if version == "1" else regions}
    }
    write_text_file(
        "src/via.json",
        {"_via_settings": {}, "_via_img_metadata": entries} if version == "project" else entries,
    )
    run_cli("convert", "src", "data", *to_arguments(get_stop(augctl.convert, "src").remedies[0]))
    assert_structures(
        {
            "box": BOX_MASK,
            "cyst": make_ellipse_mask(30, 20, 8, 3, 40),
            "dot": make_ellipse_mask(5, 25, 3.2, 3.2),
        }
    )


def test_qupath_holes_and_classifications():
    write_image("src/images/slide 1.ome.tif")
    features = [
        (
            {"classification": {"name": "Tumor"}, "name": "x"},
            {"type": "MultiPolygon", "coordinates": [[BOX, HOLE]]},
        ),
        ({"classification": {"names": ["Tumor", "Positive"]}}, {"type": "Polygon", "coordinates": [HOLE]}),
        ({"objectType": "tile"}, {"type": "Polygon", "coordinates": [BOX]}),
        ({}, {"type": "LineString", "coordinates": BOX}),
    ]
    document = [
        {"type": "Feature", "properties": properties, "geometry": geometry}
        for properties, geometry in features
    ]
    write_text_file("src/geojson/slide 1.ome.tif - Series 0.geojson", document)
    run_convert()
    assert_structures({"Tumor": BOX_MASK & ~HOLE_MASK, "Tumor: Positive": HOLE_MASK})
    assert [case.label.sum() > 0 for case in augctl.open("data").cases] == [True]


def write_roi_set(path, rois):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, roi in rois.items():
            archive.writestr(f"{name}.roi", roi.tobytes())


def make_roi(points, name="", **attributes):
    roi = roifile.ImagejRoi.frompoints(points)
    for key, value in (attributes | {"name": name}).items():
        setattr(roi, key, value)
    return roi


def test_imagej_archives_are_named_by_their_selections_or_their_file():
    for name in ("a", "b/image"):
        write_image(f"src/{name}.tif")
    write_roi_set("src/a_cell_RoiSet.zip", {"../../0010-0012": make_roi(BOX)})
    write_roi_set("src/a_nucleus.zip", {"0009-0010": make_roi(HOLE)})
    write_roi_set("src/b/RoiSet.zip", {"cell": make_roi(HOLE), "cell-1": make_roi(BOX)})
    run_convert()
    assert_structures({"cell": BOX_MASK, "nucleus": HOLE_MASK}, "a")
    assert_structures({"cell": BOX_MASK}, "image")


def test_imagej_curves():
    write_image("src/a.png")
    circle = [(20 + 10 * np.cos(angle), 15 + 10 * np.sin(angle)) for angle in np.radians(range(0, 360, 45))]
    k = 10 * 0.5523  # Four cubic curves with handles of this length are a circle.
    quarter = np.array([10 + k * 1j, k + 10j, 10j])
    curves = [
        [3, *np.c_[(points := quarter * 1j**turn + 20 + 15j).real, points.imag].ravel()] for turn in range(4)
    ]
    path = np.array([0, 30, 15, *np.ravel(curves), 4], np.float32)
    bounds = {"left": 10, "top": 5, "right": 30, "bottom": 25, "roitype": roifile.ROI_TYPE.RECT}
    rois = {
        "spline": make_roi(
            circle, options=roifile.ROI_OPTIONS.SPLINE_FIT | roifile.ROI_OPTIONS.SUB_PIXEL_RESOLUTION
        ),
        "curves": roifile.ImagejRoi(multi_coordinates=path, shape_roi_size=len(path), **bounds),
        "rounded": roifile.ImagejRoi(rounded_rect_arc_size=20, **bounds),
    }
    write_roi_set("src/a.zip", rois)
    run_convert()
    assert_structures(dict.fromkeys(rois, make_ellipse_mask(20, 15, 10, 10)))


def test_imagej_stack(run_cli):
    Path("src").mkdir()
    voxels = np.random.default_rng(0).integers(0, 255, (5, HEIGHT, WIDTH), np.uint8)
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite("src/a.tif", voxels, imagej=True, resolution=(2, 2), metadata=metadata)
    write_roi_set("src/a.zip", {"1": make_roi(BOX, position=2), "2": make_roi(HOLE, z_position=5)})
    run_convert()
    [case] = augctl.open("data").cases
    np.testing.assert_array_equal(case.label[0, [1, 4]], [BOX_MASK, HOLE_MASK])
    assert case.label.sum() == BOX_MASK.sum() + HOLE_MASK.sum()


def test_archive_that_expands_past_the_limit_is_refused():
    write_image("src/a.png")
    with zipfile.ZipFile("src/a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a.roi", b"Iout" + bytes(65 * 2**20))
    assert "a.zip: its selections are over the limit" in str(get_stop(augctl.convert, "src"))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("tool", ["shown", "stored", "imagej"])
def test_exif_orientation_is_as_the_tool_showed_it(orientation, tool):
    (exif := Image.Exif())[0x0112] = orientation
    write_image("src/a.jpg", exif=exif)
    with Image.open("src/a.jpg") as image:
        is_stored = tool == "imagej" or (tool == "stored" and orientation > 4)
        expected = np.asarray(image if is_stored else ImageOps.exif_transpose(image))
    if tool == "imagej":
        make_roi(BOX).tofile("src/a.roi")
    else:
        write_coco("src/a.json", {"a.jpg": [("cell", [np.ravel(BOX).tolist()])]}, expected.shape[::-1])
    run_convert()
    with Image.open(find_file("data/images")) as image:
        np.testing.assert_array_equal(ImageOps.exif_transpose(image), expected)
    [mask] = read_structures().values()
    assert mask.shape == expected.shape and mask[6:15, 4:20].all() and mask.sum() == BOX_MASK.sum()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    write_image("src/é.png")
    write_coco("src/a.JSON", {"C:\\Users\\me\\É.PNG": [("沸苦枯酚", [np.ravel(BOX).tolist()])]})
    Path("src/a.JSON").write_text(
        json.dumps(json.loads(Path("src/a.JSON").read_text()), ensure_ascii=False), encoding
    )
    run_convert()
    assert_structures({"沸苦枯酚": BOX_MASK})


def make_task(data, to_name="image"):
    value = {"points": (np.divide(BOX, (WIDTH, HEIGHT)) * 100).tolist(), "polygonlabels": ["box"]}
    result = {
        "from_name": "a",
        "to_name": to_name,
        "original_width": WIDTH,
        "original_height": HEIGHT,
        "value": value,
    }
    return {"data": data, "annotations": [{"result": [result]}]}


def test_label_studio_task_fields():
    for name in ("a", "b", "my c"):
        write_image(f"src/{name}.png")
    tasks = [
        make_task({"left": "/a.png", "right": "/b.png", "patient_id": 7, "split": "test"}, "right"),
        make_task({"image": "/data/upload/1/0a1b2c3d-my_c.png", "patient_id": 7, "split": "test"}),
    ]
    write_text_file("src/project.json", tasks)
    run_convert()
    assert [tuple(row.values()) for row in read_table()] == [("b", "1", "test"), ("my_c", "1", "test")]
    write_text_file("src/project.json", [make_task({"left": "/a.png", "right": "/b.png"})])
    assert "none of its task's images" in str(get_stop(augctl.convert, "src"))
    write_text_file("src/project.json", [make_task({"image": f"/upload/{key * 8}-a.png"}) for key in "12"])
    assert "both match only a.png" in str(get_stop(augctl.convert, "src"))


def test_slice_of_a_region_that_has_no_position():
    for directory in ("imagej", "qupath"):
        Path(directory).mkdir()
        tifffile.imwrite(
            f"{directory}/a.tif", np.zeros((6, HEIGHT, WIDTH), np.uint8), photometric="minisblack"
        )
    write_roi_set("imagej/a.zip", {"0003-0010-0012": make_roi(BOX)})
    write_text_file(
        "qupath/a.geojson", {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [BOX]}}
    )
    for directory, z in (("imagej", 2), ("qupath", 0)):
        run_convert(directory, f"{directory}-data")
        assert_structures(
            {"unnamed": BOX_MASK & (np.arange(6) == z)[:, None, None]}, data=f"{directory}-data"
        )
    write_roi_set("imagej/a.zip", {"cell": make_roi(BOX)})
    assert "no slice of a stack of 6" in str(get_stop(augctl.convert, "imagej"))


def test_region_beyond_a_downsampled_image_is_an_error():
    write_image("src/a.png")
    write_roi_set("src/a.zip", {"1": make_roi(BOX), "2": make_roi(np.add(BOX, 100))})
    assert "wholly beyond its image of 40 x 30" in str(get_stop(augctl.convert, "src"))
