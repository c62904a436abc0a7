"""NIfTI-1 and NIfTI-2, as single files or pairs. nibabel parses the header; this module streams voxels."""

import math
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, override

import numpy as np
from isal import igzip

from augctl.core import limits
from augctl.core.errors import UnreadableError
from augctl.core.grid import REVERSED_AFFINE_ORDER, Array, Grid, Regrid, to_affine_rows, to_triple
from augctl.core.imports import hide_module
from augctl.core.scaling import UNSCALED, Scaling
from augctl.io.formats import get_voxel_path
from augctl.io.formats.base import (
    MAX_DEFLATE_RATIO,
    Destination,
    Header,
    ImageWriter,
    StoredImage,
    check_signature,
    check_size,
    make_unsupported_error,
)
from augctl.io.formats.deflate import GZIP_HEADER, BlockWriter, EncodedBlock
from augctl.resampling.geometry import Geometry

# nibabel would load pydicom, which takes 0.1 s, only to parse a header extension that is copied here as
# bytes.
with hide_module("pydicom"):
    import nibabel
    from nibabel.quaternions import quat2mat

READ_BUFFER_BYTES = 2**19
HEADER_CLASSES = {348: nibabel.Nifti1Header, 540: nibabel.Nifti2Header}  # The keys are values of sizeof_hdr.
CIFTI_INTENT_CODES = range(3000, 3100)

# Replay depends on these values.
MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # The keys are the xyzt_units codes for metres and micrometres.
# The largest out-of-plane step of an axial slice, as a fraction of the largest spacing. The value is a
# judgement that separates float32 rounding, about 1e-7, from a true tilt.
MAX_AXIAL_TILT = 1e-6
SROW_FIELDS = ("srow_x", "srow_y", "srow_z")
QOFFSET_FIELDS = ("qoffset_x", "qoffset_y", "qoffset_z")
QUATERNION_FIELDS = ("quatern_b", "quatern_c", "quatern_d")
AFFINE_FIELDS = ("qform_code", "sform_code", *QUATERNION_FIELDS, *QOFFSET_FIELDS, *SROW_FIELDS)
SLICE_TIMING_FIELDS = ("slice_code", "slice_start", "slice_end", "slice_duration")
VALUE_RANGE_FIELDS = ("glmin", "glmax")  # cal_min and cal_max are a display window, which stays valid.
GRID_EXTENSION_CODES = (2, 4)  # The DICOM and AFNI header extensions repeat the size and the position.
DCMSTACK_MARKER = b'"dcmmeta_affine"'  # So does dcmstack's header extension, which has no code of its own.
CARET_LABEL_PATTERN = re.compile(rb'<Label Key="(\d+)"[^>]*>(?:<!\[CDATA\[)?([^<\]]+)')


@dataclass(frozen=True, eq=False, kw_only=True)
class NiftiHeader(Header):
    nibabel_header: Any  # It has no header extensions.
    extension_bytes: bytes = b"\0\0\0\0"  # The header extensions and the padding that precede the voxels.

    @override
    def create_writer(self, path: str, destination: Destination) -> ImageWriter:
        use_gzip = path.lower().endswith(".gz")
        stream = BlockWriter(destination.create(path), destination.caches, use_gzip)
        stream.write(stream.encode_array(np.frombuffer(self._header_bytes, np.uint8), np.dtype(np.uint8)))
        if voxel_file := get_voxel_path(path):
            stream.close()
            stream = BlockWriter(destination.create(voxel_file), destination.caches, use_gzip)
        return _NiftiWriter(self, stream)

    @override
    def apply_regrid(self, regrid: Regrid) -> Self:
        fields = self.nibabel_header.copy()
        index_map = regrid.to_matrix()[REVERSED_AFFINE_ORDER][:, REVERSED_AFFINE_ORDER]
        sform, qform = fields.get_sform() @ index_map, _compute_qform(fields) @ index_map
        for axis in range(3):
            fields[SROW_FIELDS[axis]] = sform[axis]
            if any(regrid.offset):
                fields[QOFFSET_FIELDS[axis]] = qform[axis, 3]
        fields["pixdim"][1:4] *= np.array(regrid.scale[::-1])
        return self._replace_grid(self.grid.apply_regrid(regrid), fields)

    @override
    def update_for_sample(self, geometry: Geometry, has_new_values: bool) -> Self:
        if not self._has_voxel_dependent_fields:
            return self
        fields = self.nibabel_header.copy()
        # dim_info has two bits each for the frequency, phase and slice axis, which count from 1 for x.
        source_axes = [3 - (int(fields["dim_info"]) >> shift & 3) for shift in (0, 2, 4)]
        targets = [geometry.find_output_axis(axis) if axis < 3 else None for axis in source_axes]
        fields["dim_info"] = sum(3 - target[0] << 2 * index for index, target in enumerate(targets) if target)
        if not geometry.has_same_slices(source_axes[2] % 3):
            _clear_fields(fields, SLICE_TIMING_FIELDS)
        if has_new_values:
            _clear_fields(fields, VALUE_RANGE_FIELDS)
        return replace(self, nibabel_header=fields)

    @cached_property
    def _has_voxel_dependent_fields(self) -> bool:
        """Whether any field that `update_for_sample` changes is nonzero, which is rare."""
        names = {"dim_info", *SLICE_TIMING_FIELDS, *VALUE_RANGE_FIELDS}.intersection(self.nibabel_header)
        return any(self.nibabel_header[name] for name in names)

    @override
    def to_2d(self) -> Self:
        grid, normal_axis = self.grid, self.grid.shape.index(1)
        order = [normal_axis, *(axis for axis in range(3) if axis != normal_axis)]
        world = grid.get_world_affine()[:, [*order, 3]]
        # ITK reads a 2D image's directions from the first two rows, and rejects them unless orthogonal.
        is_tilted = np.abs(world[2, 1:3]).max() > MAX_AXIAL_TILT * max(grid.spacing)
        affine = None if is_tilted else to_affine_rows(world)
        shape, spacing = (to_triple(values[axis] for axis in order) for values in (grid.shape, grid.spacing))
        header = self.with_grid(Grid(to_triple(map(int, shape)), spacing, grid.is_metric, affine))
        header.nibabel_header["dim"][0] = 2
        return header

    def _replace_grid(self, grid: Grid, fields: Any) -> Self:
        """Return the header with `grid` and `fields`, without the extensions that describe the old grid."""
        byte_order: Literal["little", "big"] = "little" if fields.endianness == "<" else "big"
        data, offset, retained = self.extension_bytes, 4, b""
        while data[:1].strip(b"\0") and (size := int.from_bytes(data[offset : offset + 4], byte_order)) >= 16:
            extension = data[offset : offset + size]
            offset += size
            code = int.from_bytes(extension[4:8], byte_order)
            if code not in GRID_EXTENSION_CODES and DCMSTACK_MARKER not in extension:
                retained += extension
        if len(retained) < offset - 4:
            data = bytes([bool(retained), 0, 0, 0]) + retained
            if fields["vox_offset"]:
                fields["vox_offset"] = fields.sizeof_hdr + len(data)
        return replace(self, grid=grid, nibabel_header=fields, extension_bytes=data)

    @override
    def copy_grid_from(self, reference: Header) -> Self:
        template = reference if isinstance(reference, NiftiHeader) else create_nifti_header(reference)
        fields = self.nibabel_header.copy()
        for name in (*AFFINE_FIELDS, "xyzt_units"):
            fields[name] = template.nibabel_header[name]
        fields["pixdim"][:4] = template.nibabel_header["pixdim"][:4]
        return self._replace_grid(reference.grid, fields)

    @override
    def with_grid(self, grid: Grid) -> Self:
        return self.copy_grid_from(create_nifti_header(replace(self, grid=grid)))

    @cached_property
    @override
    def stored_dtype(self) -> np.dtype[Any]:
        return self.dtype.newbyteorder(self.nibabel_header.endianness)

    @cached_property
    def _header_bytes(self) -> bytes:
        fields = self.nibabel_header.copy()
        dim = fields["dim"]
        min_dimension_count = 3 if self.grid.shape[0] > 1 else 2 if self.grid.shape[1] > 1 else 1
        if dim[0] < min_dimension_count:
            dim[dim[0] + 1 : min_dimension_count + 1] = 1
            dim[0] = min_dimension_count
        dim[1 : min(dim[0], 3) + 1] = self.grid.shape[::-1][: dim[0]]
        if self.frame_count == 1:
            dim[4 : dim[0] + 1] = 1
        if self.band_count == 1 and fields.get_data_dtype() != self.stored_dtype:
            fields.set_data_dtype(self.dtype)
        if self.scaling != _parse_scaling(fields):
            fields["scl_slope"], fields["scl_inter"] = self.scaling.slope, self.scaling.intercept
        return bytes(fields.binaryblock) + self.extension_bytes


def _clear_fields(fields: Any, names: tuple[str, ...]) -> None:
    for name in {*names}.intersection(fields):  # NIfTI-2 lacks some of the fields.
        fields[name] = 0


def create_nifti_header(template: Header) -> NiftiHeader:
    """Return a single-volume NIfTI-1 header with the grid, data type and scaling of `template`."""
    fields = nibabel.Nifti1Header()
    fields.set_data_shape(template.grid.shape[::-1])
    world = template.grid.get_world_affine()[:, REVERSED_AFFINE_ORDER]
    world[:3, :3] = template.grid.compute_axis_directions()[:, ::-1] * template.grid.spacing[::-1]
    fields.set_qform(world, code=1)
    fields.set_sform(fields.get_qform(), code=1)  # The qform has no shear, which ITK would reject.
    fields.set_xyzt_units("mm")
    fields["vox_offset"], fields["scl_slope"], fields["scl_inter"] = 352, 1, 0
    return NiftiHeader(
        grid=template.grid, dtype=template.dtype, scaling=template.scaling, nibabel_header=fields
    )


def check_header(path: Path) -> None:
    read_header(path)


def read_header(path: Path) -> NiftiHeader:
    with ExitStack() as stack:
        header, _ = _open_voxel_stream(path, stack)
    return header


def read_image(path: Path) -> StoredImage:
    with ExitStack() as stack:
        header, file = _open_voxel_stream(path, stack)
        voxels = np.empty((header.frame_count, *header.grid.shape, header.band_count), header.dtype)
        for start in range(0, voxels.nbytes, READ_BUFFER_BYTES):
            buffer = voxels.data.cast("B")[start : start + READ_BUFFER_BYTES]
            if (byte_count := file.readinto(buffer)) < len(buffer):
                raise UnreadableError(
                    f"the file is truncated: it has {start + byte_count:,} of {voxels.nbytes:,} bytes of"
                    " voxels; copy or download it again"
                )
        while file.read(READ_BUFFER_BYTES):  # A gzip stream's checksum is verified only at its end.
            pass
    if not header.stored_dtype.isnative:
        voxels.byteswap(inplace=True)
    return StoredImage(header, voxels)


def _open_voxel_stream(path: Path, stack: ExitStack) -> tuple[NiftiHeader, Any]:
    """Return the validated header, and an open file that is positioned at the first voxel."""
    file, available_bytes = _open_file(path, stack)
    fields = _read_nibabel_header(file)
    offset = int(fields["vox_offset"])
    if voxel_file := get_voxel_path(path.name):
        fields["vox_offset"] = 0  # The bytes that precede the voxels in the voxel file are not written back.
        header = _build_header(fields, file.read(limits.MAX_TEXT_BYTES))
        file, available_bytes = _open_file(path.with_name(voxel_file), stack)
    else:
        fields["vox_offset"] = offset = max(offset, fields.sizeof_hdr + 4)
        header = _build_header(fields, file.read(min(offset - fields.sizeof_hdr, limits.MAX_TEXT_BYTES)))
    if len(header.extension_bytes) == limits.MAX_TEXT_BYTES:
        raise UnreadableError(
            f"its header's extensions are over the limit of {limits.MAX_TEXT_BYTES >> 20} MB; remove them"
        )
    extra_lengths = [length for length in (header.frame_count, header.band_count) if length != 1]
    shape = (*header.grid.shape[::-1], *extra_lengths)
    check_size(shape, offset + math.prod(shape) * header.dtype.itemsize, available_bytes)
    file.seek(offset)
    return header, file


def _open_file(path: Path, stack: ExitStack) -> tuple[Any, int]:
    """Return the open file, and an upper bound on its uncompressed size in bytes."""
    size = path.stat().st_size
    if path.suffix.lower() != ".gz":
        return stack.enter_context(path.open("rb")), size
    check_signature(path, "gzip", GZIP_HEADER[:2])
    return stack.enter_context(igzip.open(path)), size * MAX_DEFLATE_RATIO  # type: ignore[no-untyped-call]


def _read_nibabel_header(file: Any) -> Any:
    size_field = file.read(4)
    for size, header_class in HEADER_CLASSES.items():
        if byte_order := {size.to_bytes(4, "little"): "<", size.to_bytes(4, "big"): ">"}.get(size_field):
            return header_class(size_field + file.read(size - 4), byte_order, check=False)
    raise UnreadableError(
        f"its extension indicates NIfTI, but it starts with {size_field!r} instead of a header size of 348 or"
        " 540; correct its extension"
    )


def _build_header(fields: Any, extension_bytes: bytes) -> NiftiHeader:
    if not 1 <= fields["dim"][0] <= 7:
        raise UnreadableError(
            f"its header gives {fields['dim'][0]} dimensions, but NIfTI allows 1 to 7; export it again"
        )
    lengths = [*fields["dim"][1 : fields["dim"][0] + 1].tolist(), 1, 1, 1, 1]
    dtype = fields.get_data_dtype()
    band_count = len(dtype.names) if dtype.names else 1
    if fields["intent_code"] in CIFTI_INTENT_CODES:
        raise make_unsupported_error("a CIFTI matrix")
    # ITK stores vector components along the fifth axis, and leaves the fourth at length 1.
    if math.prod(lengths[5:]) != 1 or min(lengths[3:5]) > 1:
        raise make_unsupported_error(f"{fields['dim'][0]} dimensions")
    if band_count == 1 and (dtype.kind not in "iuf" or dtype.itemsize > 8):
        raise make_unsupported_error(f"{fields.get_value_label('datatype')} values")
    mm_per_unit = MM_PER_UNIT.get(int(fields["xyzt_units"]) & 7, 1.0)
    steps = [abs(step) for step in fields["pixdim"][3:0:-1].tolist()]
    spacing = to_triple(step * mm_per_unit if 0 < step < math.inf else 1.0 for step in steps)
    affine = None
    if fields["magic"].item() and (fields["sform_code"] > 0 or fields["qform_code"] > 0):
        world = fields.get_sform() if fields["sform_code"] > 0 else _compute_qform(fields)
        affine = to_affine_rows(world[:, REVERSED_AFFINE_ORDER] * mm_per_unit)
    caret_labels = CARET_LABEL_PATTERN.findall(extension_bytes)
    return NiftiHeader(
        grid=Grid(to_triple(lengths[2::-1]), spacing, True, affine),
        dtype=dtype.newbyteorder("=") if band_count == 1 else np.dtype(np.uint8),
        frame_count=lengths[3] * lengths[4],
        band_count=band_count,
        has_alpha=band_count == 4,
        scaling=_parse_scaling(fields),
        class_names={int(key): name.decode(errors="replace") for key, name in caret_labels},
        nibabel_header=fields,
        extension_bytes=extension_bytes,
    )


def _parse_scaling(fields: Any) -> Scaling:
    slope, intercept = float(fields["scl_slope"]), float(fields["scl_inter"])
    if slope == 0 or not math.isfinite(slope):
        return UNSCALED
    return Scaling(slope, intercept if math.isfinite(intercept) else 0.0)


def _compute_qform(fields: Any) -> Array:
    """Return the 4 x 4 qform, even from slightly invalid fields that nibabel's `get_qform` rejects."""
    vector = np.array([fields[name] for name in QUATERNION_FIELDS], float)
    scalar = math.sqrt(max(0.0, 1 - vector @ vector))
    steps = np.abs(fields["pixdim"][1:4]) * (1, 1, -1 if fields["pixdim"][0] < 0 else 1)
    qform = np.eye(4)
    qform[:3, :3] = quat2mat([scalar, *vector]) * np.where(steps == 0, 1, steps)
    qform[:3, 3] = [fields[name] for name in QOFFSET_FIELDS]
    return qform


class _NiftiWriter:
    """A writer that streams the first frame, and buffers the encoded blocks of the others until the end."""

    def __init__(self, header: NiftiHeader, stream: BlockWriter) -> None:
        self._dtype, self._stream, self._crc = header.stored_dtype, stream, 0
        self._pending_blocks: list[list[EncodedBlock]] = [[] for _ in range(header.frame_count)]

    def add_chunk(self, frame_index: int, chunk: Array) -> None:
        block = self._stream.encode_array(chunk, self._dtype)
        if frame_index:
            self._pending_blocks[frame_index].append(block)
        else:
            self._write_block(block)

    def finish_file(self) -> int:
        for blocks in self._pending_blocks:
            for block in blocks:
                self._write_block(block)
        self._stream.close()
        return self._crc

    def _write_block(self, block: EncodedBlock) -> None:
        self._stream.write(block)
        self._crc = block.extend_crc(self._crc)
