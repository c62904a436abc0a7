"""In every format, a header field that describes the grid or the voxels is updated or dropped.

Each format is written and read back with libraries other than those that augctl writes it with.
"""

import io
import json
import re
import struct
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import png
import pytest
import SimpleITK as sitk
import slicerio
import tifffile
from helpers import read_file_contents, read_manifest, write_recipe, write_text_file
from PIL import Image

SHAPE, SPACING = (16, 12, 6), np.array([0.5, 0.75, 5.0])  # The order is (x, y, z), and the spacing is in mm.
ORIGIN = np.array([10.0, -20.0, 30.0])
STEPS = {
    "flip": {"op": "flip", "axes": "y"},
    "transpose": {"op": "transpose", "axes": ["x", "y"]},
    "crop": {"op": "crop", "size": [10, 8], "labelled": 1},
    "resample": {"op": "resample", "spacing": ["0.5px", "0.25px"]},
}


def compute_expected(step, array):
    """Return the voxels in (x, y, z) order, the spacing and the origin after `step`."""
    if step["op"] == "flip":
        return array[:, ::-1], SPACING, ORIGIN
    if step["op"] == "transpose":
        return array.swapaxes(0, 1), SPACING[[1, 0, 2]], ORIGIN
    if step["op"] == "crop":
        x, y, _ = step["start"]
        return array[x : x + 10, y : y + 8], SPACING, ORIGIN + SPACING * step["start"]
    new_spacing = SPACING / (2, 4, 1)
    return array.repeat(2, 0).repeat(4, 1), new_spacing, ORIGIN - (SPACING - new_spacing) / 2


class Nifti:
    extension, is_2d, image_class = ".nii.gz", False, nibabel.Nifti1Image

    def write(self, path, array):
        affine = np.diag([*SPACING, 1])
        affine[:3, 3] = ORIGIN
        image = self.image_class(array, affine)
        image.header.set_dim_info(freq=0, phase=1, slice=2)
        image.header.set_slice_times([0, 1, 2, 3, 4, 5])
        image.header["glmax"] = array.max()
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("afni", b"DATASET_DIMENSIONS 16 12 6"))
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"mine"))
        image.to_filename(path)

    def read(self, path, op):
        image, header = sitk.ReadImage(path), nibabel.load(path).header
        assert header.get_dim_info() == ((1, 0, 2) if op == "transpose" else (0, 1, 2))
        assert header.get_slice_times() == (0, 1, 2, 3, 4, 5)
        assert header.extensions.get_codes() == ([4, 6] if op == "flip" else [6])
        array = sitk.GetArrayFromImage(image).T
        assert header["glmax"] in (0, array.max())
        return array, image.GetSpacing(), np.multiply(image.GetOrigin(), (-1, -1, 1))


class NiftiPair(Nifti):
    extension, image_class = ".hdr", nibabel.Nifti1Pair

    def write(self, path, array):
        """Write a pair whose voxels start at byte 64 of the voxel file."""
        super().write(path, array)
        header, voxels = bytearray(path.read_bytes()), path.with_suffix(".img")
        struct.pack_into("<f", header, 108, 64)
        path.write_bytes(header)
        voxels.write_bytes(b"\xff" * 64 + voxels.read_bytes())


class Nrrd:
    extension, is_2d = ".nrrd", False

    def write(self, path, array):
        fields = {"space": "right-anterior-superior", "space units": ["mm"] * 3, "space origin": ORIGIN}
        fields |= {"space directions": np.diag(SPACING), "thicknesses": SPACING, "max": array.max()}
        nrrd.write(str(path), array, fields | {"pixdim[1]": "0.5", "Scanner": "mine"})

    def read(self, path, op):
        array, fields = nrrd.read(str(path))
        assert (fields["space"], fields["space units"]) == ("right-anterior-superior", ["mm"] * 3)
        spacing = np.diag(fields["space directions"])
        assert np.array_equal(fields.get("thicknesses", spacing), spacing) and fields["Scanner"] == "mine"
        assert float(fields.get("pixdim[1]", spacing[0])) == spacing[0]
        assert fields.get("max", array.max()) == array.max()
        return array, spacing, fields["space origin"]


class DetachedNrrd(Nrrd):
    extension = ".nhdr"


class Slicer:
    extension, is_2d = ".nrrd", False

    def write(self, path, array):
        fields = {"space": "left-posterior-superior", "kinds": ["domain"] * 3, "space origin": ORIGIN}
        fields["space directions"] = np.diag(SPACING)
        if path.parent.name == "labels":
            fields |= {"Segment0_ID": "s", "Segment0_Name": "lesion", "Segment0_LabelValue": "1"}
            fields |= {"Segment0_Layer": "0", "Segment0_Extent": "9 12 1 3 2 3"}
            fields["Segmentation_ReferenceImageExtentOffset"] = "0 0 0"
            fields["Segmentation_ConversionParameters"] = (
                "Joint smoothing|0|a\\nb&Reference image geometry|"
                "-0.5;0;0;-10;0;-0.75;0;20;0;0;5;30;0;0;0;1;0;15;0;11;0;5;|c&"
            )
        nrrd.write(str(path), array, fields)

    def read(self, path, op):
        array, fields = nrrd.read(str(path))
        if path.parent.name == "labels":
            segmentation = slicerio.read_segmentation(str(path))
            bounds = np.reshape(segmentation["segments"][0]["extent"], (3, 2))
            assert array[tuple(slice(low, high + 1) for low, high in bounds)].sum() == array.sum() > 0
            assert (bounds[:, 1] < array.shape).all()
            smoothing, reference = segmentation["conversionParameters"]
            geometry = np.array(reference["value"].split(";")[:22], float)
            np.testing.assert_allclose(
                geometry[:16].reshape(4, 4), np.diag([-1, -1, 1, 1]) @ segmentation["ijkToLPS"]
            )
            assert tuple(geometry[17::2] + 1) == array.shape and smoothing["description"] == "a\\nb"
        return array, np.diag(fields["space directions"]), fields["space origin"]


class MetaImage:
    extension, is_2d = ".mha", False

    def write(self, path, array):
        fields = {"NDims": 3, "DimSize": "16 12 6", "ElementSpacing": "0.5 0.75 5", "Offset": "10 -20 30"}
        fields |= {"0028|0010": 12, "ElementType": "MET_UCHAR", "ElementDataFile": "LOCAL"}
        text = "".join(f"{key} = {value}\n" for key, value in fields.items())
        path.write_bytes(text.encode() + array.tobytes("F"))

    def read(self, path, op):
        text, voxels = path.read_bytes().split(b"LOCAL\n", 1)
        fields = dict(line.split(" = ") for line in text.decode().splitlines())
        size, spacing, origin = (
            np.array(fields[key].split(), float) for key in ("DimSize", "ElementSpacing", "Offset")
        )
        assert int(fields.get("0028|0010", size[1])) == size[1]
        return np.frombuffer(voxels, np.uint8).reshape(size.astype(int), order="F"), spacing, origin


def read_tiff_pages(path):
    """Return the voxels of a TIFF and the tags of its first page, as Pillow reads them."""
    with Image.open(path) as image:
        tags = dict(image.tag_v2)
        return np.stack([image.seek(index) or np.asarray(image) for index in range(image.n_frames)]).T, tags


class ImageJ:
    extension, is_2d = ".tif", False

    def write(self, path, array):
        metadata = {"axes": "ZYX", "unit": "microns", "zunit": "nanometer", "spacing": 5e6}
        tifffile.imwrite(path, array.T, imagej=True, resolution=(1 / 500, 1 / 750), metadata=metadata)

    def read(self, path, op):
        array, tags = read_tiff_pages(path)
        metadata = dict(line.split("=") for line in tags[270].split())
        assert (metadata["unit"], metadata["zunit"]) == ("microns", "nanometer")
        return array, (1e-3 / tags[282], 1e-3 / tags[283], float(metadata["spacing"]) * 1e-6), None


class Ome:
    extension, is_2d = ".ome.tif", False

    def write(self, path, array):
        metadata = {"axes": "ZYX", "PhysicalSizeX": 5e5, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 750}
        tifffile.imwrite(path, array.T, metadata=metadata | {"PhysicalSizeZ": 5, "PhysicalSizeZUnit": "mm"})

    def read(self, path, op):
        array, tags = read_tiff_pages(path)
        metadata = dict(re.findall(r'PhysicalSize(\w+)="(.+?)"', tags[270].encode("latin-1").decode()))
        mm_per_unit = {"nm": 1e-6, "µm": 1e-3, "mm": 1}
        return array, [float(metadata[axis]) * mm_per_unit[metadata[f"{axis}Unit"]] for axis in "XYZ"], None


class NnunetTiff:
    extension, is_2d = ".tif", False

    def get_sidecar_path(self, path):
        return path.with_name(path.stem.removesuffix("_0000") + ".json")

    def write(self, path, array):
        tifffile.imwrite(path, array.T)
        write_text_file(self.get_sidecar_path(path), {"spacing": SPACING[::-1].tolist()})

    def read(self, path, op):
        return (
            read_tiff_pages(path)[0],
            json.loads(self.get_sidecar_path(path).read_text())["spacing"][::-1],
            None,
        )


class Tiff:
    extension, is_2d = ".tif", True

    def write(self, path, array):
        Image.fromarray(array[..., 0].T).save(path, resolution_unit=3, x_resolution=20, y_resolution=40 / 3)

    def read(self, path, op):
        array, tags = read_tiff_pages(path)
        assert tags[296] == 3
        return array, (10 / tags[282], 10 / tags[283]), None


class Png:
    extension, is_2d = ".png", True

    def write(self, path, array):
        buffer = io.BytesIO()
        png.from_array(array[..., 0].T.copy(), "L").write(buffer)
        first, *rest = png.Reader(bytes=buffer.getvalue()).chunks()
        added = [(b"pHYs", struct.pack(">IIB", 2000, 1333, 1)), (b"sCAL", b"\x010.0005\x000.00075")]
        added += [(b"prVT", b"unsafe to copy"), (b"prVt", b"safe to copy"), (b"oFFs", bytes(9))]
        with path.open("wb") as file:
            png.write_chunks(file, [first, *added, *rest])

    def read(self, path, op):
        chunks = dict(png.Reader(bytes=path.read_bytes()).chunks())
        assert chunks.keys() & {b"prVT", b"prVt", b"oFFs"} == {b"prVt"}
        spacing = 1000 / np.array(struct.unpack(">II", chunks[b"pHYs"][:8]))
        np.testing.assert_allclose(
            np.array(chunks[b"sCAL"][1:].split(b"\0"), float) * 1000, spacing, rtol=1e-3
        )
        rows = png.Reader(bytes=path.read_bytes()).read()[2]
        return np.array(list(map(list, rows))).T[..., None], spacing, None


FORMAT_CLASSES = [Nifti, NiftiPair, Nrrd, DetachedNrrd, Slicer, MetaImage, ImageJ, Ome, NnunetTiff, Tiff, Png]


def write_case_files(file_format):
    image = np.random.default_rng(0).integers(9, 250, SHAPE, np.uint8)
    label = np.zeros(SHAPE, np.uint8)
    label[9:13, 1:4, 2:4] = 1
    arrays = [array[..., 2:3] if file_format.is_2d else array for array in (image, label)]
    for path, array in zip(
        (f"images/a_0000{file_format.extension}", f"labels/a{file_format.extension}"), arrays, strict=True
    ):
        Path("data", path).parent.mkdir(parents=True)
        file_format.write(Path("data", path), array)
    return arrays


@pytest.mark.parametrize("op", STEPS)
@pytest.mark.parametrize("format_class", FORMAT_CLASSES)
def test_grid_fields_are_updated_or_dropped(run_cli, format_class, op):
    file_format = format_class()
    arrays = write_case_files(file_format)
    run_cli("expand", "data", "out", "-n", 1, "-r", write_recipe(STEPS[op], labels="nearest"))
    original, sample = read_manifest()[1]
    for file, array in zip((sample["images"][0], sample["label"]), arrays, strict=True):
        voxels, spacing, origin = file_format.read(Path("out", file["path"]), op)
        expected = compute_expected(sample["steps"][0], array)
        is_interpolated = op == "resample" and array is arrays[0]
        assert voxels.shape == expected[0].shape and (is_interpolated or np.array_equal(voxels, expected[0]))
        np.testing.assert_allclose(np.array(spacing, float), expected[1][: len(spacing)], rtol=1e-3)
        if origin is not None:
            np.testing.assert_allclose(origin, expected[2], atol=1e-5)
    if not original["label"].get("source"):  # A detached header is rewritten rather than copied.
        assert np.array_equal(file_format.read(Path("out", original["label"]["path"]), "flip")[0], arrays[1])
    run_cli("verify", "out")
    run_cli("replay", "out", "data", "again")
    assert read_file_contents("again") == read_file_contents("out")


@pytest.mark.parametrize(
    "format_class", [format_class for format_class in FORMAT_CLASSES if not format_class.is_2d]
)
def test_slice_spacing_is_read_from_every_3d_format(run_cli, format_class):
    write_case_files(format_class())
    run_cli("expand", "data", "out", "-n", 3, "-r", write_recipe({"op": "rotate"}), "--layout", "nnunet")
    assert {tuple(record["steps"][0]["degrees"][:2]) for record in read_manifest()[1][1:]} == {(0, 0)}
    zooms = nibabel.load("out/labelsTr/a_aug001.nii.gz").header.get_zooms()
    np.testing.assert_allclose(zooms, SPACING, rtol=1e-6)
