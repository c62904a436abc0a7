"""Convert a label of several files, layers or one-hot channels to a few class maps.

The first map has the smallest structure at each voxel, the second map the next smallest, and so on. So a
hundred disjoint structures are resampled as one map, and each file can still be written back completely.
A plane is one volume of a label file: a layer, a one-hot channel or a frame.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from augctl.core.class_ids import format_class_ids, get_class_key
from augctl.core.errors import DataError
from augctl.core.grid import Array, Box, Shape, find_bounding_box, to_slices, to_triple
from augctl.core.label_maps import count_border_classes, count_classes
from augctl.core.options import DecodeOptions, RenderingVersion
from augctl.core.remedies import Remedy
from augctl.io.antialiasing import BINARY_FOREGROUND_VALUES
from augctl.io.formats.base import Header, Segment, StoredImage
from augctl.io.label_encoding import DecodedLabel, Pixel, encode_class

# A mask is inverted if over this fraction of its border voxels are white. The value is a judgement that
# separates a white background from a structure that touches the border. Replay depends on this value.
MIN_INVERTED_BORDER_FRACTION = 0.95


class _StructureCrop(NamedTuple):
    """The voxels of one structure or instance."""

    class_id: int
    box: Box
    mask: Array  # It has the shape of `box`.


@dataclass(frozen=True)
class PlaneEncoding:
    """The pixels that one plane of a label file stores for each of its class ids, and for other voxels."""

    stored_pixels: Mapping[int, Pixel]
    background_pixel: Pixel
    is_background: bool = False  # Whether this is the one-hot channel that is set where no other is.


@dataclass(frozen=True, eq=False)
class StructureFile:
    """The header of a label file, and the encoding of each of its planes."""

    header: Header
    planes: tuple[PlaneEncoding, ...]

    @property
    def has_planes_in_bands(self) -> bool:
        """Whether the planes are interleaved as bands, rather than consecutive as frames."""
        return len(self.planes) > self.header.frame_count


def split_planes(image: StoredImage) -> list[StoredImage]:
    """Split a label file into its layers or one-hot channels. The bands of a colour stay one plane."""
    header, voxels = image.header, image.voxels
    may_be_colour = header.band_count - header.has_alpha in (1, 3) and not header.segments
    if header.band_count > 1 and (not may_be_colour or (header.grid.affine and voxels.max() == 1)):
        voxels = np.concatenate(np.split(voxels, header.band_count, -1))
        header = replace(header, band_count=1)
    return [StoredImage(replace(header, frame_count=1), plane[None]) for plane in voxels]


def detect_background_value(label: DecodedLabel) -> int:
    """Return the value outside the structure of a mask: 0, or white if the mask is inverted."""
    white = 1 if label.header.max_value == 1 else 255
    if label.classes.flat[0] != white:
        return 0
    counts = count_border_classes(label.classes)
    return white if counts.get(white, 0) > MIN_INVERTED_BORDER_FRACTION * sum(counts.values()) else 0


def _crop_structures(values: Array, box: Box, class_ids: Mapping[int, int]) -> Iterator[_StructureCrop]:
    """Yield a crop for each key of `class_ids` that occurs within `box` of `values`."""
    values_in_box, offset = values[to_slices(box)], box[0]
    for value, class_id in class_ids.items():
        mask = values_in_box == value
        if inner_box := find_bounding_box(mask):
            start, stop = (to_triple(map(sum, zip(corner, offset, strict=True))) for corner in inner_box)
            yield _StructureCrop(class_id, (start, stop), mask[to_slices(inner_box)].copy())


def _stack_crops(crops: Iterable[_StructureCrop], shape: Shape, max_class_id: int) -> list[Array]:
    """Paste `crops` from largest to smallest, into as many class maps as their overlaps require."""
    maps = [np.zeros(shape, np.min_scalar_type(max_class_id))]
    for crop in sorted(crops, key=lambda crop: (-np.count_nonzero(crop.mask), -crop.class_id)):
        region = to_slices(crop.box)
        displaced = maps[0][region][crop.mask]
        maps[0][region][crop.mask] = crop.class_id
        displaced[displaced == crop.class_id] = 0
        map_index = 1
        while displaced.any():  # Each overwritten class id moves to the next map.
            if map_index == len(maps):
                maps.append(np.zeros_like(maps[0]))
            previous = maps[map_index][region][crop.mask]
            maps[map_index][region][crop.mask] = np.where(displaced > 0, displaced, previous)
            displaced = previous * (displaced > 0)
            map_index += 1
    return maps


def merge_label_parts(parts: Iterable[DecodedLabel], as_instances: bool) -> DecodedLabel:
    """Merge the files of one label into their union or, if `as_instances`, a map with an id for each file."""
    parts = iter(parts)
    first = next(parts)
    if as_instances:
        crops = [
            _StructureCrop(instance_id, box, mask[to_slices(box)].copy())
            for instance_id, part in enumerate(itertools.chain([first], parts), 1)
            if (box := find_bounding_box(mask := part.classes != detect_background_value(part)))
        ]
        header = replace(first.header.to_mask_header(), dtype=np.min_scalar_type(max(256, len(crops))))
        maps = _stack_crops(crops, first.header.grid.shape, max((crop.class_id for crop in crops), default=0))
        return DecodedLabel(maps[0], header, repair="the files of a case's objects became one map")
    union, background = first.classes, detect_background_value(first)
    for part in parts:
        class_ids = set(np.unique(union).tolist()) - {background}
        is_added = (part.classes != detect_background_value(part)) & (union == background)
        # Binary masks have the same class, whatever the bit depth that each part was saved with.
        is_same_class = len(class_ids) == 1 and (
            class_ids | set(np.unique(part.classes[is_added]).tolist()) <= {*BINARY_FOREGROUND_VALUES}
        )
        union = np.where(is_added, union.dtype.type(min(class_ids)) if is_same_class else part.classes, union)
    return replace(first, classes=union, repair="the parts of a label were merged into one file")


class StructureCollector:
    """Collects the label files of a case one at a time, and keeps only a crop of each structure in memory."""

    def __init__(self, options: DecodeOptions) -> None:
        self._dataset_names = options.structure_names
        self._class_ids = {
            get_class_key(name, options.version): class_id for class_id, name in self._dataset_names.items()
        }
        self._multiclass_values = dict(options.multiclass_labels)
        self._class_map, self._version = dict(options.class_map), options.version
        self._crops: list[_StructureCrop] = []
        self._files: list[StructureFile | int] = []  # A missing file is represented by its class id.
        self.class_names: dict[int, str] = {}  # The names of the classes that this case's files define.
        self.stored_values: dict[str, list[int]] = {}  # The foreground values in each file, by label name.

    def _assign_class_id(self, name: str) -> int:
        next_id = max(self._class_ids.values(), default=0) + 1
        class_id = self._class_ids.setdefault(get_class_key(name, self._version), next_id)
        self.class_names[class_id] = self._dataset_names.get(class_id, name)
        return class_id

    def add_missing_file(self, name: str) -> None:
        self._files.append(self._assign_class_id(name) if name not in self._multiclass_values else 0)

    def add_file(self, name: str, header: Header, planes: Sequence[DecodedLabel]) -> None:
        """Add the `planes` of the label `name`, which is empty for the only label file of a case."""
        background_index = None if header.segments else _find_background_plane(planes)
        encodings = []
        for index, plane in enumerate(planes):
            background = 0 if len(planes) > 1 else detect_background_value(plane)
            box = find_bounding_box(plane.classes != background if background else plane.classes)
            counts = count_classes(plane.classes, box, background)
            present = [value for value in counts if value != background]
            foreground_values = present or [0 if background else _get_default_foreground(plane.header)]
            background_pixel = _get_stored_pixel(plane, background)
            if index == background_index:
                pixels = {0: _get_stored_pixel(plane, foreground_values[0])}
                encodings.append(PlaneEncoding(pixels, background_pixel, is_background=True))
                continue
            is_strict = self._version == RenderingVersion.CURRENT
            if header.segments:
                names = {segment.value: segment.name for segment in header.segments if segment.layer == index}
                if is_strict and (unnamed := [value for value in present if value not in names]):
                    cause = f"its layer {index} has the value {unnamed[0]}, which no segment has"
                    raise DataError(cause, remedies=[Remedy("save the segmentation again in 3D Slicer")])
            elif len(planes) > 1:
                if is_strict and len(present) > 1:
                    raise DataError(
                        f"its channel or page {index} has the values {format_class_ids(present)}, but"
                        " each of several must be one structure",
                        remedies=[Remedy("if all nonzero values of each are one class", {"threshold": 0.5})],
                    )
                suffix = index if background_index == 0 else index + 1
                names = dict.fromkeys(foreground_values, f"{name or 'class'}_{suffix}")
            elif name in self._multiclass_values:
                values = self._multiclass_values[name]
                names = {value: header.class_names.get(value, f"{name}_{value}") for value in values}
            else:
                names = dict.fromkeys(foreground_values, name)
                self.stored_values[name] = present
            class_ids = {value: self._assign_class_id(class_name) for value, class_name in names.items()}
            if box:
                # A merged structure's voxels go to its target, so its own plane is written empty.
                target_ids = {value: self._class_map.get(old, old) for value, old in class_ids.items()}
                self._crops += (
                    crop for crop in _crop_structures(plane.classes, box, target_ids) if crop.class_id
                )
            pixels = {class_id: _get_stored_pixel(plane, value) for value, class_id in class_ids.items()}
            encodings.append(PlaneEncoding(pixels, background_pixel))
        self._files.append(StructureFile(header if len(planes) > 1 else planes[0].header, tuple(encodings)))

    def build_maps(self, shape: Shape) -> tuple[list[Array], tuple[StructureFile, ...]]:
        """Return the class maps and the encoding of each file. A missing file copies another's header."""
        header = next(file.header for file in self._files if not isinstance(file, int)).to_mask_header()
        files = tuple(
            _make_empty_file(header, file) if isinstance(file, int) else file for file in self._files
        )
        return _stack_crops(self._crops, shape, max(self._class_ids.values(), default=0)), files


def _make_empty_file(header: Header, class_id: int) -> StructureFile:
    pixels = {class_id: (_get_default_foreground(header),)} if class_id else {}
    return StructureFile(header, (PlaneEncoding(pixels, (0,)),))


def _get_default_foreground(header: Header) -> int:
    return 255 if header.grid.is_2d_image and header.max_value != 1 and not header.palette else 1


def _get_stored_pixel(plane: DecodedLabel, value: int) -> Pixel:
    if pixel := plane.stored_pixels.get(value):
        return pixel
    return encode_class(value, plane.header) if plane.header.band_count > 1 else (value,)


def _find_background_plane(planes: Sequence[DecodedLabel]) -> int | None:
    """Return the index of the first or last one-hot channel, if it is set exactly where no other is."""
    if len(planes) <= 1:
        return None
    for index in (0, len(planes) - 1):
        if planes[index].classes.flat[0] or planes[index].classes.flat[-1]:
            union_of_others = np.zeros(planes[0].classes.shape, bool)
            for plane in (*planes[:index], *planes[index + 1 :]):
                union_of_others |= plane.classes != 0
            if np.array_equal(planes[index].classes == 0, union_of_others):
                return index
    return None


def are_frames(planes: Sequence[DecodedLabel]) -> bool:
    """Return whether `planes` are time points rather than one-hot channels, which are binary and disjoint."""
    union = np.zeros(planes[0].classes.shape, bool)
    for plane in planes:
        mask = plane.classes != 0
        if (union & mask).any() or np.ptp(plane.classes[mask] if mask.any() else 0) > 0:
            return True
        union |= mask
    return sum(bool(plane.classes.any()) for plane in planes) < 2


def add_missing_classes(
    file: StructureFile, class_ids: Iterable[int], class_names: Mapping[int, str]
) -> StructureFile:
    """Return a Slicer segmentation with a new layer for each of `class_ids` it lacks, such as a donor's."""
    present_ids = {0, *(class_id for plane in file.planes for class_id in plane.stored_pixels)}
    missing_ids = [class_id for class_id in class_ids if class_id not in present_ids]
    if not (missing_ids and file.header.segments):
        return file
    segments = [
        Segment(class_names.get(class_id, str(class_id)), layer, 1)
        for layer, class_id in enumerate(missing_ids, len(file.planes))
    ]
    planes = (*file.planes, *(PlaneEncoding({class_id: (1,)}, (0,)) for class_id in missing_ids))
    header = replace(file.header, band_count=len(planes)).with_segments([*file.header.segments, *segments])
    return StructureFile(header, planes)
