"""Read what is needed of each DICOM file to sort it into a series, or to link it to one."""

import re
from pathlib import Path
from typing import Literal

from msgspec import Struct
from pydicom import uid
from pydicom.dataset import Dataset

from augctl.core.cache import Caches
from augctl.core.errors import UnreadableError
from augctl.core.grid import Vector
from augctl.importers.dicom import rtstruct, segmentation
from augctl.importers.dicom.files import (
    FrameAttributes,
    Instance,
    Plane,
    count_frames,
    get_numbers,
    get_text,
    iter_items,
    list_instances,
    open_dataset,
)
from augctl.importers.dicom.pixels import check_pixel_size
from augctl.importers.model import report_damage

LABEL_READERS = {"RTSTRUCT": rtstruct, "SEG": segmentation}
# These attributes differ between the phases of a series. Each is a sequence of an enhanced file, the keyword
# there, and the keyword in a classic file. The first are constant within a phase.
CONSTANT_PHASE_ATTRIBUTES = (
    ("FrameContentSequence", "TemporalPositionIndex", "TemporalPositionIdentifier"),
    ("MREchoSequence", "EffectiveEchoTime", "EchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue", "DiffusionBValue"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase", "NominalPercentageOfCardiacPhase"),
    ("FrameContentSequence", "FrameAcquisitionNumber", "AcquisitionNumber"),
)
TIME_ATTRIBUTES = (
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime", "TriggerTime"),
    ("FrameContentSequence", "FrameReferenceTime", "FrameReferenceTime"),
)
TIME_INCREMENT_TAGS = {0x00181063, 0x00181065}  # Frame Time and Frame Time Vector
IDENTIFYING_KEYWORDS = (
    *("PatientName", "OtherPatientNames", "PatientBirthName", "ReferringPhysicianName", "OperatorsName"),
    *("PerformingPhysicianName", "ReviewerName", "ContentCreatorName", "InstitutionName"),
    *("PatientID", "OtherPatientIDs", "AccessionNumber", "StudyID", "ClinicalTrialSubjectID"),
    *("PatientBirthDate", "StudyDate", "SeriesDate", "AcquisitionDate", "ContentDate", "StructureSetDate"),
    *("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"),
)
# MR has no image type for a localiser, so in these modalities its description counts too.
STACK_MODALITIES = ("CT", "MR")
AUXILIARY_PATTERN = re.compile(
    r"locali[sz]er|scout|topogram|\bsurvey\b|screen ?save|dose.?(report|info)", re.IGNORECASE
)


class Frame(Struct, frozen=True, array_like=True):
    plane: Plane | None
    spacing: tuple[float, float] | None  # between rows, and between columns
    thickness: float  # 0 if unknown
    slope: float
    intercept: float
    frame_type: str
    phase: tuple[float, ...]  # by CONSTANT_PHASE_ATTRIBUTES
    time: tuple[float, ...]  # It increases from phase to phase at one position.


class ImageHeader(Struct, frozen=True):
    size: tuple[int, int]  # rows and columns
    is_8_bit: bool
    frames: list[Frame]
    frame_spacing: float  # between frames that have no position; 0 if they are time points
    has_one_position: bool  # whether it has several frames, but no position for each
    is_auxiliary: bool  # a localiser or a screenshot
    may_show_text: bool


class LabelHeader(Struct, frozen=True):
    instances: list[Instance]  # those on which a contour or a frame was drawn
    listed_instances: list[Instance]
    series_uids: list[str]
    frame_of_reference_uids: list[str]
    points: list[Vector]  # one on each of some planes


class FileHeader(Struct, frozen=True):
    path: str
    role: Literal["image", "label", "other", "damaged"]
    modality: str = ""
    description: str = ""  # or the error, if it is damaged
    sop_uid: str = ""
    attributes: dict[str, str] = {}  # by IDENTIFYING_KEYWORDS, if they are set
    image: ImageHeader | None = None
    label: LabelHeader | None = None

    @property
    def patient(self) -> str:
        """The patient's id or, if it was erased, the next best identifier."""
        keywords = "PatientID", "PatientName", "StudyInstanceUID", "SeriesInstanceUID"
        return next(
            (self.attributes[keyword] for keyword in keywords if keyword in self.attributes), self.path
        )


def read_file_header(root: Path, path: str, caches: Caches) -> FileHeader:
    try:
        with report_damage(root / path, "DICOM"):
            return _parse_header(root, path, open_dataset(root / path, has_pixels=False))
    except UnreadableError as error:
        return FileHeader(path, "damaged", description=str(error))


def _parse_header(root: Path, path: str, dataset: Dataset) -> FileHeader:
    sop_class = uid.UID(get_text(dataset, "SOPClassUID")).name
    modality = get_text(dataset, "Modality").upper() or ("DICOMDIR" if "FileSetID" in dataset else "")
    if "Segmentation Storage" in sop_class or "SegmentSequence" in dataset:
        modality = "surface" if "Surface" in sop_class else "SEG"
    elif "RT Structure Set" in sop_class:
        modality = "RTSTRUCT"
    elif "Dose" in sop_class or modality == "RTDOSE":
        modality = "RTDOSE"
    is_image = "Image Storage" in sop_class or ("BitsAllocated" in dataset and modality != "RTDOSE")
    if modality not in LABEL_READERS and not is_image:
        return FileHeader(path, "other", modality or sop_class)
    description, image_type = get_text(dataset, "SeriesDescription"), get_text(dataset, "ImageType")
    attributes = {
        keyword: text for keyword in IDENTIFYING_KEYWORDS if (text := get_text(dataset, keyword).strip("^ "))
    }
    fields = modality, description, get_text(dataset, "SOPInstanceUID"), attributes
    if modality != "RTSTRUCT":
        check_pixel_size(dataset, (root / path).stat().st_size)
    if modality in LABEL_READERS:
        return FileHeader(path, "label", *fields, label=_parse_label(dataset, modality))
    frames = [_parse_frame(dataset, index, image_type) for index in range(count_frames(dataset))]
    is_time_series = bool(TIME_INCREMENT_TAGS & {*map(int, get_numbers(dataset, "FrameIncrementPointer"))})
    frame_spacing = (
        abs(next(iter(get_numbers(dataset, "SpacingBetweenSlices")), 0)) or frames[0].thickness or 1
    )
    burned_in = get_text(dataset, "BurnedInAnnotation")
    image = ImageHeader(
        (dataset.Rows, dataset.Columns),
        dataset.BitsAllocated == 8 and not dataset.get("PixelRepresentation"),
        frames,
        0 if is_time_series else frame_spacing,
        len(frames) > 1 and "PerFrameFunctionalGroupsSequence" not in dataset,
        bool(AUXILIARY_PATTERN.search(f"{image_type} {description if modality in STACK_MODALITIES else ''}")),
        burned_in == "YES" or (modality == "US" and burned_in != "NO"),
    )
    return FileHeader(path, "image", *fields, image=image)


def _parse_frame(dataset: Dataset, index: int, image_type: str) -> Frame:
    attributes = FrameAttributes(dataset, index)
    is_enhanced = "PerFrameFunctionalGroupsSequence" in dataset

    def read_values(table: tuple[tuple[str, str, str], ...]) -> tuple[float, ...]:
        return tuple(
            attributes.get_number(sequence, keywords[not is_enhanced]) for sequence, *keywords in table
        )

    slope = attributes.get_number("PixelValueTransformationSequence", "RescaleSlope", 1)
    intercept = attributes.get_number("PixelValueTransformationSequence", "RescaleIntercept")
    return Frame(
        attributes.read_plane(),
        attributes.read_pixel_spacing(),
        abs(attributes.get_number("PixelMeasuresSequence", "SliceThickness")),
        slope or 1,
        intercept,
        get_text(attributes.find_item("MRImageFrameTypeSequence"), "FrameType")
        if is_enhanced
        else f"{image_type}\\{_read_b_value(dataset)}",
        read_values(CONSTANT_PHASE_ATTRIBUTES),
        (
            *read_values(TIME_ATTRIBUTES),
            _read_acquisition_time(dataset),
            *get_numbers(dataset, "InstanceNumber")[:1],
            index,
        ),
    )


def _read_b_value(dataset: Dataset) -> str:
    """Return the b-value that Siemens puts in the sequence's name, padded so that it sorts as text."""
    match = re.search(r"_b(\d+)", get_text(dataset, "SequenceName"))
    return match[1].zfill(6) if match else ""


def _read_acquisition_time(dataset: Dataset) -> float:
    digits = re.sub(r"[^\d.]", "", get_text(dataset, "AcquisitionTime"))
    return float(digits) if re.fullmatch(r"\d+\.?\d*", digits) else 0


def _parse_label(dataset: Dataset, modality: str) -> LabelHeader:
    instances, points = LABEL_READERS[modality].list_references(dataset)
    series_path = (
        "ReferencedFrameOfReferenceSequence",
        "RTReferencedStudySequence",
        "RTReferencedSeriesSequence",
    )
    series_items = [*iter_items(dataset, *series_path), *iter_items(dataset, "ReferencedSeriesSequence")]
    frame_uids = [
        *(
            get_text(item, "ReferencedFrameOfReferenceUID")
            for item in iter_items(dataset, "StructureSetROISequence")
        ),
        *(get_text(item, "FrameOfReferenceUID") for item in (dataset, *iter_items(dataset, series_path[0]))),
    ]
    return LabelHeader(
        sorted(set(instances)),
        [
            instance
            for item in series_items
            for sequence in ("ContourImageSequence", "ReferencedInstanceSequence")
            for instance in list_instances(item, sequence)
        ],
        [get_text(item, "SeriesInstanceUID") for item in series_items],
        sorted(set(frame_uids) - {""}),
        points,
    )
