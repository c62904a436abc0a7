"""Read the images, labels and masks of a case from their files, decoded and on one grid."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from augctl.core.cache import DEFAULT_LIMITS, Caches, CacheSpec, EvictionLimits
from augctl.core.case import LABEL, Case, format_frame_label_name
from augctl.core.errors import DataError, UnreadableError
from augctl.core.grid import Array, Shape
from augctl.core.options import DecodeOptions, RenderingVersion
from augctl.io import conform, formats, labels, legacy, structures
from augctl.io.case_files import HashedFiles, LabelFiles
from augctl.io.decode_cache import DECODED_IMAGES, ENTRY_OVERHEAD_BYTES, pop_cached_image
from augctl.io.formats.base import Header, StoredImage, is_placeholder
from augctl.io.hashing import compute_sha256
from augctl.io.label_edits import CLASS_MAP_REPAIR, apply_class_map, invert_mask, renumber_classes
from augctl.io.label_encoding import DecodedLabel
from augctl.io.structures import StructureCollector, StructureFile

# The relative difference up to which a file's pixel aspect ratio is that of its case. The value is a
# judgement that allows for PNG's integer count of pixels per metre. Replay depends on this value.
ASPECT_RATIO_TOLERANCE = 1e-3


@dataclass
class ReadDiagnostics:
    """Diagnostics from decoding one case: repairs and checksums by path, and the label encoding."""

    repairs: dict[str, str] = field(default_factory=dict)  # Why each file cannot be copied unchanged.
    checksums: dict[str, int] = field(default_factory=dict)  # The CRC-32 of each file's stored voxels.
    class_names: dict[int, str] = field(default_factory=dict)  # The names that the files give to classes.
    stored_values: dict[str, list[int]] = field(default_factory=dict)  # The foreground values by label name.
    fringe_voxel_counts: dict[str, int] = field(default_factory=dict)  # By the path of a label file.
    exif_mode: str = ""  # "shown" or "stored", if the orientation tag of a labelled case was resolved.
    pages_are_channels: bool = False


@dataclass(frozen=True, eq=False)
class StoredCase:
    """A case, with the headers and encodings that are needed to write its samples in its own formats."""

    case: Case
    headers: tuple[Header, ...]  # There is one for each image file.
    label: DecodedLabel
    structures: tuple[StructureFile, ...]  # There is one for each label file, unless the label is one map.
    masks: dict[str, DecodedLabel]
    options: DecodeOptions
    diagnostics: ReadDiagnostics


class _DecodedLabelFile(NamedTuple):
    """A decoded label or mask file, on its own grid."""

    header: Header
    planes: list[DecodedLabel]
    checksum: int  # The CRC-32 of the stored voxels.


class _CaseLabel(NamedTuple):
    """The label of a case, assembled from all of its files."""

    label: DecodedLabel
    maps: dict[str, Array]  # As in `Case.labels`.
    structure_files: tuple[StructureFile, ...] = ()


DECODED_CASES: CacheSpec[StoredCase] = CacheSpec(
    340 * 2**20, lambda stored: stored.case.nbytes + ENTRY_OVERHEAD_BYTES, working_set_size=4
)
_DECODED_LABEL_FILES: CacheSpec[_DecodedLabelFile] = CacheSpec(
    64 * 2**20,
    lambda file: sum(plane.classes.nbytes for plane in file.planes) + ENTRY_OVERHEAD_BYTES,
    DECODED_CASES.working_set_size,
)


def load_case(
    root: str, files: HashedFiles, caches: Caches, limits: EvictionLimits = DEFAULT_LIMITS
) -> StoredCase:
    """Return the case from `caches`, or else read it and cache it."""
    key = files.make_cache_key(root)
    return caches.get_or_compute(DECODED_CASES, key, lambda: read_case(Path(root), files, caches), limits)


def read_case(root: Path, files: HashedFiles, caches: Caches | None = None) -> StoredCase:
    """Decode a case, and verify that its files still have their expected digests.

    Files that `read_labels` or `read_and_cache_image` left in `caches` are taken from there and removed.
    """
    caches = caches or Caches()
    stored = _CaseReader(root, files, caches, labels_only=False).read()
    _check_unchanged(root, files.sha256, caches)
    return stored


def read_labels(root: Path, files: HashedFiles, caches: Caches) -> StoredCase:
    """Read a case as `read_case` does, but only the headers of its images.

    The images' voxels are placeholders, and their files are neither checksummed nor hashed. The decoded
    label and mask files stay in `caches` for the next read with the same options.
    """
    stored = _CaseReader(root, files, caches, labels_only=True).read()
    image_paths = {name for path in files.images for name in formats.list_image_files(root, path)}
    digests = {path: digest for path, digest in files.sha256.items() if path not in image_paths}
    _check_unchanged(root, digests, caches)
    return stored


def release_decoded_files(caches: Caches) -> None:
    """Free the files that `read_labels` and `read_and_cache_image` cached and `read_case` did not take."""
    caches.clear(DECODED_IMAGES)
    caches.clear(_DECODED_LABEL_FILES)


def _check_unchanged(root: Path, expected_digests: dict[str, str], caches: Caches) -> None:
    for name, digest in expected_digests.items():
        path = formats.resolve_file_path(root, name)
        with suppress(OSError):
            if compute_sha256(path, caches) == digest:
                continue
        raise UnreadableError(f"{path}: it changed during the run; run the command again")


def _extract_frame(image: StoredImage, frame_index: int) -> StoredImage:
    """Return one frame of a series, copied so that the other frames can be freed."""
    if image.header.frame_count == 1:
        return image
    voxels = image.voxels[frame_index, None]
    header = replace(image.header, frame_count=1)
    return StoredImage(header, voxels if is_placeholder(voxels) else voxels.copy())


class _CaseReader:
    """Reads the first label file, then the images, whose interpretation may depend on it, then the rest."""

    def __init__(self, root: Path, files: HashedFiles, caches: Caches, labels_only: bool) -> None:
        self._root, self._files, self._options = root, files, files.options
        self._caches, self._labels_only = caches, labels_only
        self._diagnostics = ReadDiagnostics()
        # The stored voxels of the label, which are often floats, are freed before any image is decoded.
        self._preloaded_labels = {path: self._load_label_file(path, LABEL) for path in files.label_paths[:1]}
        label_header = next((file.header for file in self._preloaded_labels.values()), None)
        images = list(map(self._read_image_file, files.images))

        headers, paths = [image.header for image in images], (*files.images, *files.label_paths)
        with self._add_path_to_errors(files.images[0]):
            can_keep_tags = all(formats.get_output_path(path) == path for path in paths)
            self._exif_mode = conform.choose_exif_mode(headers, label_header, self._options, can_keep_tags)
        self._first_orientation = headers[0].orientation
        label_header = label_header and conform.orient_header(label_header, self._exif_mode)
        images = [
            self._interpret_pages(self._orient_image(path, image), label_header)
            for path, image in zip(files.images, images, strict=True)
        ]

        reference_index = self._choose_reference_index(images, label_header)
        self._reference = images[reference_index].header
        self._reference_path = root / files.images[reference_index]
        self._ignores_aspect_ratios = self._options.version == RenderingVersion.V1
        label_grid = label_header.grid if label_header and not self._ignores_aspect_ratios else None
        spacing = self._options.spacing or files.spacing
        self._grid = conform.choose_case_grid(self._reference.grid, label_grid, spacing)
        self._images = [
            self._conform_image(path, image) for path, image in zip(files.images, images, strict=True)
        ]

    def read(self) -> StoredCase:
        files, images = self._files, self._images
        if files.labels and (model_path := files.labels[0].blank_like):
            files = self._files = replace(
                files, labels=(replace(files.labels[0], paths=(model_path,)), *files.labels[1:])
            )
        structure_files: tuple[StructureFile, ...] = ()
        if any(label.name for label in files.labels):
            label, maps, structure_files = self._read_named_labels()
        elif files.labels:
            label, maps, structure_files = self._read_unnamed_label(files.labels[0])
        else:
            label = DecodedLabel(np.zeros(images[0].header.grid.shape, np.uint8), images[0].header)
            maps = {LABEL: label.classes}
        masks = {mask.name: self._read_single_volume(mask, "mask") for mask in files.masks}
        if files.frame_index is not None:
            images = [_extract_frame(image, files.frame_index) for image in images]
            label = replace(label, classes=maps[format_frame_label_name(files.frame_index)].copy())
            maps = {LABEL: label.classes}
        frames = tuple(frame for image in images for frame in image.split_frames())
        case = Case(self._grid, frames, maps, {name: mask.classes for name, mask in masks.items()})
        headers = tuple(image.header for image in images)
        return StoredCase(case, headers, label, structure_files, masks, self._options, self._diagnostics)

    @contextmanager
    def _add_path_to_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise error.add_context(self._root / path) from None

    def _record_repair(self, path: str, repair: str) -> None:
        if repair:
            self._diagnostics.repairs[path] = repair

    def _decode_file(self, path: str) -> StoredImage:
        if self._options.version != RenderingVersion.CURRENT:
            return legacy.read_image(self._root / path, self._options.version)
        return pop_cached_image(self._root / path, self._caches) or formats.read_image(self._root / path)

    def _read_image_file(self, path: str) -> StoredImage:
        if self._labels_only and self._options.version == RenderingVersion.CURRENT:
            return StoredImage.from_header(formats.read_header(self._root / path))
        image = self._decode_file(path)
        self._diagnostics.checksums[path] = image.compute_checksum()
        return image

    def _orient_image(self, path: str, image: StoredImage) -> StoredImage:
        exif_mode, orientation = self._exif_mode, image.header.orientation
        if not exif_mode and orientation != self._first_orientation:
            error = conform.make_exif_mode_error([orientation, self._first_orientation])
            raise error.add_context(self._root / path)
        if exif_mode and orientation != 1:
            self._record_repair(
                path, f"pictures with an EXIF turn were taken as {exif_mode}, the way that their labels lie"
            )
            self._diagnostics.exif_mode = exif_mode if self._files.labels else ""
        return conform.orient_image(image, exif_mode)

    def _interpret_pages(self, image: StoredImage, label_header: Header | None) -> StoredImage:
        """Convert the pages of a TIFF to channels, if the label is 2D or the decode options require it."""
        shape = image.header.grid.shape
        if label_header:
            target_shape = label_header.grid.shape
        elif self._options.pages_are_channels:
            target_shape = (1, *shape[1:]) if shape[0] <= shape[2] else (1, *shape[:2])
        else:
            return image
        if target_shape[0] == 1 < shape[0] and (
            converted := image.header.convert_pages_to_channels(image.voxels, target_shape)
        ):
            self._diagnostics.pages_are_channels = True
            is_time_series = bool(label_header and label_header.is_time_series)
            return StoredImage(replace(converted.header, is_time_series=is_time_series), converted.voxels)
        return image

    def _choose_reference_index(self, images: list[StoredImage], label_header: Header | None) -> int:
        """Return the index of the image whose grid the case takes: the first on the label's grid, or 0."""
        if self._files.own_grids and label_header:
            for index, image in enumerate(images):
                if conform.find_exact_index_map(image.header.grid, label_header.grid) is not None:
                    return index
        return 0

    def _conform_image(self, path: str, image: StoredImage) -> StoredImage:
        with self._add_path_to_errors(path):
            image, repair = conform.conform_image(
                image, self._reference, self._reference_path, self._files.own_grids
            )
        header = self._reconcile_spacing(path, image.header)
        self._record_repair(path, repair)
        return StoredImage(header, image.voxels)

    def _reconcile_spacing(self, path: str, header: Header) -> Header:
        """Apply a user-specified spacing, or drop a pixel size whose aspect ratio contradicts the case's."""
        grid, spacing = header.grid, self._options.spacing
        # OUT has the spacing of one case in a sidecar if its images are TIFF or PNG, and else in its headers.
        if formats.get_format(formats.get_output_path(self._files.images[0])).name not in ("TIFF", "PNG"):
            spacing = spacing or self._files.spacing
        if spacing is not None and spacing != grid.spacing:
            self._record_repair(path, "files were given the description's spacing")
            return header.with_grid(conform.with_spacing(grid, spacing))
        if grid.spacing == self._grid.spacing or self._ignores_aspect_ratios:
            return header
        ratios, case_ratios = map(conform.compute_relative_spacing, (grid, self._grid))
        has_same_ratio = np.allclose(ratios, case_ratios, rtol=ASPECT_RATIO_TOLERANCE)
        return header if has_same_ratio else header.drop_pixel_size()

    def _load_label_file(self, path: str, role: str, shape_2d: Shape | None = None) -> _DecodedLabelFile:
        """Decode a label or mask file, or take it from the cache, and record its diagnostics.

        With `shape_2d`, the pages of a TIFF are read as the channels of a 2D image of that shape.
        """
        options = self._options
        is_only_label = role == LABEL and not self._files.labels[0].name and not options.files_are_instances
        file_role: labels.FileRole = "label" if is_only_label else "structure" if role == LABEL else "mask"
        if not is_only_label:  # The label's class options do not apply to a mask or to a single structure.
            threshold = options.threshold if role == LABEL else None
            options = DecodeOptions((), by_colour=options.by_colour, threshold=threshold, alpha=options.alpha)
        is_soft = self._files.has_soft_label and role == LABEL
        key = (
            self._root,
            path,
            tuple(self._files.sha256.values()),
            self._options,
            file_role,
            is_soft,
            shape_2d,
        )
        file = self._caches.pop(_DECODED_LABEL_FILES, key)
        file = file or self._decode_label_file(path, options, file_role, is_soft, shape_2d)
        if self._labels_only:
            self._caches.put(_DECODED_LABEL_FILES, key, file)
        diagnostics = self._diagnostics
        diagnostics.checksums[path] = file.checksum
        for plane in file.planes:
            self._record_repair(path, plane.repair)
        if role == LABEL:
            diagnostics.fringe_voxel_counts[path] = sum(plane.fringe_voxel_count for plane in file.planes)
        return file

    def _decode_label_file(
        self, path: str, options: DecodeOptions, role: labels.FileRole, is_soft: bool, shape_2d: Shape | None
    ) -> _DecodedLabelFile:
        image = self._decode_file(path)
        checksum = image.compute_checksum()
        if shape_2d:
            image = image.header.convert_pages_to_channels(image.voxels, shape_2d) or image
        if is_soft:
            planes = [DecodedLabel(image.voxels[0, ..., 0], image.header)]
        else:
            may_have_planes = self._options.structure_class_ids is not None
            volumes = structures.split_planes(image) if may_have_planes else [image]
            with self._add_path_to_errors(path):
                if self._options.version != RenderingVersion.CURRENT:
                    planes = [legacy.decode_label(volume, options) for volume in volumes]
                else:
                    role = "structure" if role == "label" and len(volumes) > 1 else role
                    planes = [labels.decode_label(volume, options, role) for volume in volumes]
        return _DecodedLabelFile(image.header, planes, checksum)

    def _read_conformed_planes(self, path: str, role: str) -> tuple[Header, list[DecodedLabel]]:
        """Return the header and the planes of a label or mask file, on the grid of the case."""
        file = self._preloaded_labels.pop(path, None) or self._load_label_file(path, role)
        shape = self._reference.grid.shape
        if shape[0] == 1 < file.header.grid.shape[0]:  # The image is 2D, so pages may be one-hot channels.
            file = self._load_label_file(path, role, shape)
        label_files = self._files.labels[0] if role == LABEL else LabelFiles("", ())
        planes = []
        for plane in file.planes:
            if label_files.blank_like:
                is_structure = (
                    bool(label_files.name) or len(file.planes) > 1 or self._options.files_are_instances
                )
                planes.append(self._make_blank_plane(plane, is_structure))
                continue
            if label_files.inverted:
                plane = invert_mask(plane)
                self._record_repair(path, plane.repair)
            image = self._orient_image(path, StoredImage(plane.header, plane.classes[None, ..., None]))
            with self._add_path_to_errors(path):
                image, repair = conform.conform_label(
                    image, self._reference, self._reference_path, self._options, label_files.orientation
                )
            self._record_repair(path, repair)
            header = self._reconcile_spacing(path, image.header)
            planes.append(replace(plane, classes=image.voxels[0, ..., 0], header=header))
        frame_count, band_count = file.header.frame_count, file.header.band_count
        return replace(planes[0].header, frame_count=frame_count, band_count=band_count), planes

    def _make_blank_plane(self, model: DecodedLabel, is_structure: bool) -> DecodedLabel:
        """Return a plane of background on the grid of the case, with the encoding of `model`."""
        class_id = structures.detect_background_value(model) if is_structure else self._options.blank_class_id
        dtype = np.result_type(model.classes, np.min_scalar_type(class_id))
        header = replace(
            model.header.copy_grid_from(self._reference), orientation=self._reference.orientation
        )
        return replace(model, classes=np.full(self._reference.grid.shape, class_id, dtype), header=header)

    def _read_single_volume(self, files: LabelFiles, role: str) -> DecodedLabel:
        """Read a label or mask that must be one volume, and merge its files if it has several."""

        def read_parts() -> Iterator[DecodedLabel]:
            for path in files.paths:
                _, planes = self._read_conformed_planes(path, role)
                if len(planes) > 1:
                    raise DataError(
                        f"{self._root / path}: it contains {len(planes)} volumes, but a mask or a part of a"
                        " label must contain 1; merge them, or specify the file as a separate label"
                    )
                yield planes[0]

        as_instances = role == LABEL and self._options.files_are_instances
        if len(files.paths) == 1 and not as_instances:
            return next(read_parts())
        label = structures.merge_label_parts(read_parts(), as_instances)
        self._record_repair(files.paths[0], label.repair)
        return label

    def _read_unnamed_label(self, files: LabelFiles) -> _CaseLabel:
        """Read the only label of a case, which is one class map, a series of maps, or several layers."""
        if len(files.paths) > 1 or self._options.files_are_instances:
            planes = [self._read_single_volume(files, LABEL)]
            header = planes[0].header
        else:
            header, planes = self._read_conformed_planes(files.paths[0], LABEL)
        if len(planes) == 1:
            sidecar_names = dict(enumerate(files.class_names[1:], 1))
            class_names = sidecar_names or {segment.value: segment.name for segment in header.segments}
            label = renumber_classes(planes[0], class_names, self._options)
            label = apply_class_map(label, dict(self._options.class_map))
            self._record_repair(files.paths[0], label.repair)
            self._diagnostics.class_names = class_names
            return _CaseLabel(label, {LABEL: label.classes})
        image_frame_count = max(image.header.frame_count for image in self._images)
        has_plane_per_frame = header.frame_count == len(planes) == image_frame_count
        is_time_series = header.is_time_series or any(image.header.is_time_series for image in self._images)
        if has_plane_per_frame and not header.segments and (is_time_series or structures.are_frames(planes)):
            planes = [apply_class_map(plane, dict(self._options.class_map)) for plane in planes]
            self._record_repair(files.paths[0], max(plane.repair for plane in planes))
            # Analysis and parameter sampling use one map that combines the classes of all frames.
            maps = {LABEL: np.maximum.reduce([plane.classes for plane in planes])}
            maps |= {format_frame_label_name(index): plane.classes for index, plane in enumerate(planes)}
            header = replace(header, is_time_series=is_time_series)
            return _CaseLabel(replace(planes[0], classes=maps[LABEL], header=header), maps)
        collector = StructureCollector(self._options)
        with self._add_path_to_errors(files.paths[0]):
            collector.add_file("", header, planes)
        return self._stack_structures(collector)

    def _read_named_labels(self) -> _CaseLabel:
        collector = StructureCollector(self._options)
        for files in self._files.labels:
            if len(files.paths) == 1:
                header, planes = self._read_conformed_planes(files.paths[0], LABEL)
                with self._add_path_to_errors(files.paths[0]):
                    collector.add_file(files.name, header, planes)
            elif files.paths:
                union = self._read_single_volume(files, LABEL)
                collector.add_file(files.name, union.header, [union])
            else:
                collector.add_missing_file(files.name)
        return self._stack_structures(collector)

    def _stack_structures(self, collector: StructureCollector) -> _CaseLabel:
        maps, structure_files = collector.build_maps(self._reference.grid.shape)
        for path in self._files.label_paths if self._options.class_map else ():
            self._record_repair(path, CLASS_MAP_REPAIR)
        self._diagnostics.class_names = collector.class_names
        self._diagnostics.stored_values = collector.stored_values
        named_maps = {f"{LABEL} {index}" if index else LABEL: classes for index, classes in enumerate(maps)}
        return _CaseLabel(DecodedLabel(maps[0], structure_files[0].header), named_maps, structure_files)
