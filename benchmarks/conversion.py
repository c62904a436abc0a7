"""Time `augctl convert` against SimpleITK with rt-utils, and dcm2niix, on a synthetic cohort of CT series.

    python conversion.py DIRECTORY [--patients 20] [--slices 200]

DIRECTORY keeps the cohort between runs. Every tool uses all cores, and writes gzip-compressed NIfTI.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

SIZE, SPACING, STEP = 512, 0.98, 2.0
# The centre and the radii of each ellipsoid, as fractions of the volume along x, y and z, and its mean in HU.
STRUCTURES = {
    "Body": ((0.5, 0.5, 0.5), (0.42, 0.3, 3), 20),
    "Lung_L": ((0.67, 0.47, 0.7), (0.13, 0.18, 0.27), -800),
    "Lung_R": ((0.33, 0.47, 0.7), (0.13, 0.18, 0.27), -800),
    "Heart": ((0.52, 0.42, 0.62), (0.1, 0.1, 0.12), 45),
    "Liver": ((0.38, 0.47, 0.33), (0.18, 0.16, 0.17), 60),
    "Kidney_L": ((0.65, 0.6, 0.2), (0.05, 0.06, 0.13), 35),
    "Kidney_R": ((0.35, 0.62, 0.14), (0.05, 0.06, 0.13), 35),
    "Cord": ((0.5, 0.7, 0.5), (0.012, 0.012, 3), 30),
    "Oesophagus": ((0.5, 0.58, 0.7), (0.018, 0.014, 0.3), 10),
    "GTV": ((0.7, 0.45, 0.75), (0.04, 0.04, 0.05), 30),
}


def make_item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


def save_instance(path, dataset):
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_patient(root, slice_count, index):
    rng, directory = np.random.default_rng(index), root / f"patient{index:02}"
    series_uid, frame_uid = uid.generate_uid(), uid.generate_uid()
    common = {
        "PatientID": f"ID{7000 + index}",
        "PatientName": "Doe^Jo",
        "StudyInstanceUID": uid.generate_uid(),
    }
    y, x = np.mgrid[:SIZE, :SIZE] / SIZE
    scales = {name: rng.uniform(0.9, 1.1) for name in STRUCTURES}
    contours, references = {name: [] for name in STRUCTURES}, []
    for z in range(slice_count):
        sop_uid, values = uid.generate_uid(), np.full((SIZE, SIZE), -1000.0, np.float32)
        reference = make_item(ReferencedSOPClassUID=uid.CTImageStorage, ReferencedSOPInstanceUID=sop_uid)
        references.append(reference)
        for name, ((cx, cy, cz), (rx, ry, rz), mean) in STRUCTURES.items():
            if (square := 1 - ((z / slice_count - cz) / rz) ** 2) > 0.01:
                rx, ry = (radius * scales[name] * square**0.5 for radius in (rx, ry))
                values[((x - cx) / rx) ** 2 + ((y - cy) / ry) ** 2 < 1] = mean
                angles = np.linspace(0, 2 * np.pi, 16 + int(1500 * rx), False)  # a point every two pixels
                points = np.c_[cx + rx * np.cos(angles), cy + ry * np.sin(angles)] * SIZE * SPACING
                data = np.c_[points, np.full(len(points), z * STEP)].round(2).ravel().tolist()
                contour = make_item(ContourGeometricType="CLOSED_PLANAR", ContourData=data)
                contour.update({"NumberOfContourPoints": len(points), "ContourImageSequence": [reference]})
                contours[name].append(contour)
        values += 1024 + 12 * rng.standard_normal(values.shape, np.float32)
        values[(x - 0.5) ** 2 + (y - 0.5) ** 2 > 0.25] = 0
        image = make_item(
            **common,
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=sop_uid,
            Modality="CT",
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            SeriesInstanceUID=series_uid,
            SeriesNumber=2,
            InstanceNumber=z + 1,
            FrameOfReferenceUID=frame_uid,
            ImagePositionPatient=[0, 0, z * STEP],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[SPACING, SPACING],
            SliceThickness=STEP,
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
        image.file_meta = FileMetaDataset()
        image.set_pixel_data(values.clip(0).astype(np.uint16), "MONOCHROME2", 12, generate_instance_uid=False)
        save_instance(directory / "ct" / f"{z:04}.dcm", image)
    series = make_item(SeriesInstanceUID=series_uid, ContourImageSequence=references)
    study = make_item(RTReferencedSeriesSequence=[series])
    numbers = dict(enumerate(STRUCTURES, start=1))
    structure_set = make_item(
        **common,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            make_item(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            make_item(ROINumber=number, ROIName=name) for number, name in numbers.items()
        ],
        ROIContourSequence=[
            make_item(ReferencedROINumber=number, ContourSequence=contours[name])
            for number, name in numbers.items()
        ],
        RTROIObservationsSequence=[make_item(ReferencedROINumber=number) for number in numbers],
    )
    save_instance(directory / "structures.dcm", structure_set)


def convert_with_peer(output_directory, patient):
    import SimpleITK
    from rt_utils import RTStructBuilder

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(patient / "ct"))
    SimpleITK.WriteImage(image, output_directory / f"{patient.name}.nii.gz", True, 1)
    structure_set = RTStructBuilder.create_from(str(patient / "ct"), str(patient / "structures.dcm"))
    for name in structure_set.get_roi_names():
        mask = SimpleITK.GetImageFromArray(
            structure_set.get_roi_mask_by_name(name).transpose(2, 0, 1).view(np.uint8)
        )
        mask.CopyInformation(image)
        SimpleITK.WriteImage(mask, output_directory / f"{patient.name}_{name}.nii.gz", True, 1)


def run_program(name, *arguments):
    subprocess.run([Path(sys.executable).with_name(name), *arguments], check=True, capture_output=True)


def run_peer(patients, output_directory):
    with ProcessPoolExecutor(os.process_cpu_count()) as executor:
        list(executor.map(partial(convert_with_peer, output_directory), patients))


def run_dcm2niix(patients, output_directory):
    def convert_patient(patient):
        run_program(
            "dcm2niix", "-z", "i", "-1", "-b", "n", "-f", patient.name, "-o", output_directory, patient / "ct"
        )

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        list(executor.map(convert_patient, patients))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--patients", type=int, default=20)
    parser.add_argument("--slices", type=int, default=200)
    parsed = parser.parse_args()
    cohort = parsed.directory / f"cohort-{parsed.patients}x{parsed.slices}"
    if not cohort.exists():
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(write_patient, cohort, parsed.slices), range(parsed.patients)))
    tools = {
        "augctl": lambda _, out: run_program("augctl", "convert", cohort, out),
        "SimpleITK with rt-utils": run_peer,
        "dcm2niix, images only": run_dcm2niix,
    }
    for title, run_tool in tools.items():
        out = parsed.directory / "out"
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        start = time.perf_counter()
        run_tool(sorted(cohort.iterdir()), out)
        seconds, size = time.perf_counter() - start, sum(path.stat().st_size for path in out.rglob("*.gz"))
        print(f"{title:24} {seconds:6.1f} s {size / 1e6:6.0f} MB", flush=True)
