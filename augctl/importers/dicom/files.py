"""Open a DICOM file, and read the attributes of its frames."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from msgspec import Struct
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from augctl.core.grid import Array, Vector, to_triple

LPS_TO_RAS = np.array([-1.0, -1.0, 1.0])
PLAIN_TEXT = re.compile(rb"[ -~]*\0*")
UNDEFINED_LENGTH = 0xFFFFFFFF
MAX_AXIS_COSINE = 0.01  # Rounded direction cosines are orthogonal within this.

type Instance = tuple[str, int]  # a SOP Instance UID, and a frame number from 1, or 0 for all its frames


class Plane(Struct, frozen=True, array_like=True):
    """The position of a frame in the patient."""

    origin: Vector  # of its first pixel's centre
    x_direction: Vector  # along a row
    y_direction: Vector

    @property
    def normal(self) -> Array:
        return np.cross(self.x_direction, self.y_direction)

    def build_affine(self, spacing: Vector) -> Array:
        """Return the 4 x 4 affine from (z, y, x) indices, with z along the normal."""
        affine = np.eye(4)
        affine[:3] = np.column_stack([self.normal, self.y_direction, self.x_direction, self.origin])
        return affine * (*spacing, 1)


def open_dataset(path: Path, has_pixels: bool = True) -> Dataset:
    """Read `path`, without its pixels unless `has_pixels`. pydicom alone accepts most truncated files."""
    with io.BytesIO(path.read_bytes()) if has_pixels else path.open("rb") as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=not has_pixels, force=True)
    if not (dataset.get("SOPClassUID") or "DirectoryRecordSequence" in dataset or "Rows" in dataset):
        raise ValueError("it has no SOP class, so it is empty, truncated or in another format")
    last = dataset.get_item(max(dataset.keys()))
    if isinstance(last, RawDataElement) and len(last.value or b"") < last.length < UNDEFINED_LENGTH:
        raise ValueError("it is truncated")
    if "TransferSyntaxUID" not in dataset.file_meta:  # An old file has no meta information.
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return dataset


@cache
def _get_tag(keyword: str) -> BaseTag:
    return Tag(keyword)


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return a text attribute, or "". Plain ASCII is decoded here, at a fraction of pydicom's cost."""
    if (element := dataset.get_item(_get_tag(keyword))) is None:
        return ""
    if isinstance(element, RawDataElement) and PLAIN_TEXT.fullmatch(data := element.value or b""):
        return data.decode().strip("\0 ")
    value = dataset.get(keyword)
    values = value if isinstance(value, MultiValue) else [] if value is None else [value]
    return "\\".join(map(str, values)).strip()


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return the values of a numeric attribute. Text is parsed here, at a fraction of pydicom's cost."""
    if (element := dataset.get_item(_get_tag(keyword))) is None:
        return []
    if isinstance(element, RawDataElement) and pydicom.datadict.dictionary_VR(element.tag) in ("DS", "IS"):
        text = (element.value or b"").strip(b" \0")
        return list(map(float, text.replace(b",", b".").split(b"\\"))) if text else []
    value: Any = dataset[keyword].value
    return list(
        map(float, value if isinstance(value, MultiValue | list) else [] if value in (None, "") else [value])
    )


def iter_items(dataset: Dataset, *keywords: str) -> Iterator[Dataset]:
    """Yield the items at the end of a path of nested sequences."""
    if not keywords:
        yield dataset
        return
    for item in dataset.get(keywords[0]) or ():
        yield from iter_items(item, *keywords[1:])


def list_instances(dataset: Dataset, *keywords: str) -> list[Instance]:
    """Return the images that the items at the end of a path of sequences refer to."""
    return [
        (get_text(item, "ReferencedSOPInstanceUID"), int(number))
        for item in iter_items(dataset, *keywords)
        for number in get_numbers(item, "ReferencedFrameNumber") or [0]
    ]


class FrameAttributes:
    """The attributes of one frame, from its own functional groups, the shared ones, or the top level."""

    def __init__(self, dataset: Dataset, index: int) -> None:
        own_groups = dataset.get("PerFrameFunctionalGroupsSequence")
        self._dataset = dataset
        self._groups = [
            *([own_groups[index]] if own_groups else ()),
            *iter_items(dataset, "SharedFunctionalGroupsSequence"),
        ]

    def find_item(self, sequence: str) -> Dataset:
        return next((item for group in self._groups for item in iter_items(group, sequence)), self._dataset)

    def get_numbers(self, sequence: str, keyword: str) -> list[float]:
        item = self.find_item(sequence)
        numbers = get_numbers(item, keyword) or (
            [] if item is self._dataset else get_numbers(self._dataset, keyword)
        )
        if not all(map(math.isfinite, numbers)):
            raise ValueError(f"its {keyword} is not finite")
        return numbers

    def get_number(self, sequence: str, keyword: str, default: float = 0) -> float:
        return next(iter(self.get_numbers(sequence, keyword)), default)

    def read_plane(self) -> Plane | None:
        origin = self.get_numbers("PlanePositionSequence", "ImagePositionPatient")
        cosines = self.get_numbers("PlaneOrientationSequence", "ImageOrientationPatient")
        if not (origin and any(cosines)):
            return None
        x_direction, y_direction = _normalize_vector(cosines[:3]), _normalize_vector(cosines[3:])
        if abs(cosine := math.sumprod(x_direction, y_direction)) > MAX_AXIS_COSINE:
            raise ValueError("the directions of its rows and columns are not orthogonal")
        y_direction = _normalize_vector(
            [y - cosine * x for x, y in zip(x_direction, y_direction, strict=True)]
        )
        return Plane(*((-x, -y, z) for x, y, z in (origin, x_direction, y_direction)))

    def read_pixel_spacing(self) -> tuple[float, float] | None:
        """Return the distances between rows and between columns, in mm."""
        for keyword in ("PixelSpacing", "ImagerPixelSpacing"):
            if (spacing := self.get_numbers("PixelMeasuresSequence", keyword)) and min(spacing) > 0:
                return spacing[0], spacing[-1]
        return None


def _normalize_vector(vector: Sequence[float]) -> Vector:
    length = math.hypot(*vector)
    return to_triple(value / length for value in vector)


def count_frames(dataset: Dataset) -> int:
    return int(next(iter(get_numbers(dataset, "NumberOfFrames")), 0)) or 1
