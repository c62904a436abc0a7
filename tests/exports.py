"""Write DICOM exports with pydicom alone, and read a converted dataset with nibabel and Pillow."""

import csv
import tomllib
import zlib
from pathlib import Path

import nibabel
import numpy as np
from helpers import load_array, write_text_file
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

import augctl

SOP_CLASSES = {
    "CT": uid.CTImageStorage,
    "MR": uid.MRImageStorage,
    "PT": uid.PositronEmissionTomographyImageStorage,
    "DX": uid.DigitalXRayImageStorageForPresentation,
    "US": uid.UltrasoundImageStorage,
    "RTDOSE": uid.RTDoseStorage,
    "RTPLAN": uid.RTPlanStorage,
    "RTSTRUCT": uid.RTStructureSetStorage,
    "SEG": uid.SegmentationStorage,
}


def run_convert(source="src", out="data", **keywords):
    return augctl.convert(source, out, notify=lambda notice: None, **keywords)


def join_notices(conversion):
    return "\n".join(map(str, conversion.notices))


def make_uid(*parts):
    return uid.generate_uid(entropy_srcs=list(map(str, parts)))


def make_item(**attributes):
    item = Dataset()
    item.update({key: value for key, value in attributes.items() if value is not None})
    return item


def save_instance(path, modality="CT", pixels=None, interpretation="MONOCHROME2", bits=None, **attributes):
    """Write a DICOM file, and return its dataset."""
    patient = attributes.setdefault("PatientID", "PID-48213")
    defaults = {
        "SOPClassUID": SOP_CLASSES[modality],
        "SOPInstanceUID": make_uid(path),
        "StudyInstanceUID": make_uid("study", patient),
        "SeriesInstanceUID": make_uid(Path(path).parent, modality),
        "FrameOfReferenceUID": make_uid("frame", patient),
    }
    dataset = make_item(Modality=modality, **defaults | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if pixels is not None:
        dataset.set_pixel_data(
            pixels, interpretation, bits or 8 * pixels.itemsize, generate_instance_uid=False
        )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def format_numbers(values):
    return [f"{value:.8g}" for value in np.ravel(values)]


def make_affine(spacing=(0.8, 0.9, 2.5), origin=(-10, -12, 30), degrees=(0, 0, 0)):
    """Return an affine from (column, row, slice) to LPS."""
    affine = np.eye(4)
    affine[:3, :3] = nibabel.eulerangles.euler2mat(*np.radians(degrees)) * spacing
    affine[:3, 3] = origin
    return affine


def describe_plane(affine, z):
    """Return the position, the orientation and the pixel spacing of slice `z`."""
    spacing = np.linalg.norm(affine[:3, :2], axis=0)
    values = (affine @ (0, 0, z, 1))[:3], (affine[:3, :2] / spacing).T, spacing[::-1]
    return dict(
        zip(
            ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"),
            map(format_numbers, values),
            strict=True,
        )
    )


def make_voxels(seed=0, shape=(6, 30, 26)):
    return np.random.default_rng(seed).integers(0, 2000, shape, np.int16)


def write_series(directory, voxels=None, affine=None, indices=None, prefix="", per_slice=None, **attributes):
    """Write `voxels`, shaped (z, y, x), at slice `indices`. Names and instance numbers are shuffled."""
    voxels, affine = make_voxels() if voxels is None else voxels, make_affine() if affine is None else affine
    numbers = np.random.default_rng(1).permutation(len(voxels)).tolist()
    return [
        save_instance(
            f"{directory}/{prefix}{number}",
            pixels=pixels,
            **{"InstanceNumber": number, **describe_plane(affine, z), **attributes}
            | {key: values[index] for key, values in (per_slice or {}).items()},
        )
        for index, (z, pixels, number) in enumerate(
            zip(indices or range(len(voxels)), voxels, numbers, strict=True)
        )
    ]


def make_reference(image, **attributes):
    return make_item(
        ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID, **attributes
    )


def outline_box(slices, rows=(5, 15), columns=(4, 12), affine=None):
    """Return a contour in LPS for each of `slices`, around the pixels from each start to each stop."""
    corners = [(columns[i] - 0.5, rows[j] - 0.5) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))]
    affine = make_affine() if affine is None else affine
    return [nibabel.affines.apply_affine(affine, [(x, y, z) for x, y in corners]) for z in slices]


def make_box(slices, rows=(5, 15), columns=(4, 12), shape=(6, 30, 26)):
    mask = np.zeros(shape, bool)
    mask[list(slices), slice(*rows), slice(*columns)] = True
    return mask


def write_rtstruct(path, series, structures, reference="instances", **attributes):
    """Write `structures`, which has the contours by name. `reference` is "instances", "series" or "frame"."""
    first = series[0]
    images = list(map(make_reference, series)) if reference == "instances" else None
    series_item = make_item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)
    studies = None if reference == "frame" else [make_item(RTReferencedSeriesSequence=[series_item])]

    def make_contour(points):
        geometry = {1: "POINT", 2: "OPEN_PLANAR"}.get(len(points), "CLOSED_PLANAR")
        return make_item(ContourGeometricType=geometry, ContourData=format_numbers(points))

    return save_instance(
        path,
        "RTSTRUCT",
        PatientID=first.PatientID,
        FrameOfReferenceUID=None,
        ReferencedFrameOfReferenceSequence=[
            make_item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=studies)
        ],
        StructureSetROISequence=[
            make_item(ROINumber=7 + index, ROIName=name) for index, name in enumerate(structures)
        ],
        ROIContourSequence=[
            make_item(ReferencedROINumber=7 + index, ContourSequence=list(map(make_contour, contours)))
            for index, contours in enumerate(structures.values())
        ][::-1],
        **attributes,
    )


def write_patient(directory, patient="PID-48213", names=("GTV",), seed=0, **attributes):
    """Write a CT with one box for each of `names`, side by side."""
    series = write_series(f"{directory}/ct", make_voxels(seed), PatientID=patient, **attributes)
    structures = {
        name: outline_box([1, 2, 3], columns=(2 + 5 * i, 6 + 5 * i)) for i, name in enumerate(names)
    }
    write_rtstruct(f"{directory}/rs.dcm", series, structures)
    return series


def make_frame_groups(affine, z, **sequences):
    """Return the functional groups of one frame of an enhanced file."""
    plane = describe_plane(affine, z)
    return make_item(
        PlanePositionSequence=[make_item(ImagePositionPatient=plane["ImagePositionPatient"])],
        PlaneOrientationSequence=[make_item(ImageOrientationPatient=plane["ImageOrientationPatient"])],
        PixelMeasuresSequence=[
            make_item(
                PixelSpacing=plane["PixelSpacing"],
                SpacingBetweenSlices=f"{np.linalg.norm(affine[:3, 2]):.6g}",
            )
        ],
        **{key: [make_item(**value)] for key, value in sequences.items()},
    )


def write_seg(path, series, mask, affine):
    """Write a boolean `mask` on the grid of `affine` as a fractional SEG of `Liver`, without empty frames."""
    indices = np.flatnonzero(mask.any(axis=(1, 2)))[::-1]
    segment = {"ReferencedSegmentNumber": 1}
    return save_instance(
        path,
        "SEG",
        np.squeeze(mask[indices].astype(np.uint8) * 255),
        SegmentationType="FRACTIONAL",
        MaximumFractionalValue=255,
        SegmentSequence=[make_item(SegmentNumber=1, SegmentLabel="Liver")],
        ReferencedSeriesSequence=[make_item(SeriesInstanceUID=series[0].SeriesInstanceUID)],
        PerFrameFunctionalGroupsSequence=[
            make_frame_groups(affine, z, SegmentIdentificationSequence=segment) for z in indices
        ],
    )


def write_image(path, **options):
    """Write a grey image of 40 x 30 pixels that depends on `path`, and return its pixels."""
    pixels = np.random.default_rng(zlib.crc32(path.encode())).integers(0, 255, (30, 40), np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return pixels


def write_coco(path, shapes_by_image, size=(40, 30)):
    """Write a COCO file. Each shape is a category's name and a segmentation."""
    names = sorted({name for shapes in shapes_by_image.values() for name, _ in shapes})
    document = {
        "images": [
            {"id": index, "file_name": name, "width": size[0], "height": size[1]}
            for index, name in enumerate(shapes_by_image)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {"image_id": index, "category_id": names.index(name), "segmentation": segmentation}
            for index, shapes in enumerate(shapes_by_image.values())
            for name, segmentation in shapes
        ],
    }
    write_text_file(path, document)


def read_table(path="data/cases.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def load_voxels(path):
    """Load a NIfTI file as (z, y, x), or a 2D image as (y, x)."""
    return load_array(path).T if ".nii" in Path(path).name else load_array(path)


def load_lps_affine(path):
    return np.diag([-1, -1, 1, 1]) @ nibabel.load(path).affine


def find_file(directory, case=None):
    """Return the file of `case` in `directory`, or its only file."""
    [path] = [path for path in Path(directory).iterdir() if not case or path.name.startswith(f"{case}.")]
    return path


def read_structures(case=None, data="data"):
    """Return the mask of each structure that `case` has, by name, from either layout of labels."""
    if not case:
        [case] = [row["case"] for row in read_table(f"{data}/cases.csv")]
    classes = tomllib.loads(Path(data, "augctl.toml").read_text("utf-8")).get("classes", {})
    if Path(data, "labels", case).is_dir():
        paths = Path(data, "labels", case).iterdir()
        masks = {
            path.name.removesuffix(".nii.gz").removesuffix(".png"): load_voxels(path) > 0 for path in paths
        }
        return {name: mask for name, mask in masks.items() if mask.any()}
    label = load_voxels(find_file(f"{data}/labels", case))
    return {classes.get(str(value), str(value)): label == value for value in np.unique(label) if value}


def assert_structures(expected, case=None, data="data"):
    structures = read_structures(case, data)
    assert structures.keys() == expected.keys()
    for name, mask in expected.items():
        np.testing.assert_array_equal(structures[name], mask, name)
