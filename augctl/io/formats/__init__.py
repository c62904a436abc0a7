"""The table of image file formats, and the functions that read any of them."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from pathlib import Path
from types import ModuleType

from augctl.core.errors import UnreadableError
from augctl.io.formats.base import FileFormat, Header, StoredImage
from augctl.io.formats.units import MM_UNITS, scale_grid

# Replay depends on these values.
FORMATS = (
    FileFormat("NIfTI", (".nii.gz", ".nii", ".hdr.gz", ".hdr"), "nifti", checks_header_on_read=True),
    FileFormat("PNG", (".png",), "png"),
    FileFormat("TIFF", (".ome.tif", ".ome.tiff", ".tif", ".tiff"), "tiff"),
    FileFormat("NRRD", (".seg.nrrd", ".nrrd", ".nhdr"), "nrrd"),
    FileFormat("MetaImage", (".mha", ".mhd"), "itk"),
    FileFormat("JPEG", (".jpg", ".jpeg"), "pillow", output_extension=".png"),
    FileFormat("BMP", (".bmp",), "pillow", output_extension=".png"),
    FileFormat("PPM", (".ppm", ".pgm", ".pbm", ".pnm"), "pillow", output_extension=".png"),
    FileFormat("GIF", (".gif",), "pillow", output_extension=".png"),
)
FORMATS_BY_EXTENSION = {extension: entry for entry in FORMATS for extension in entry.extensions}
# For each extension of a detached header, the extension with which its voxel file is written.
VOXEL_FILE_EXTENSIONS = {".hdr": ".img", ".hdr.gz": ".img.gz", ".mhd": ".raw", ".nhdr": ".raw"}
# Appended to a header's path, this stands for a voxel file that the header names by an absolute path.
EXTERNAL_VOXELS_SUFFIX = "/voxels"
EXIF_ORIENTATIONS = range(1, 9)

_EXTENSION_PATTERN = re.compile(rf"(?:{'|'.join(map(re.escape, FORMATS_BY_EXTENSION))})\Z", re.IGNORECASE)
_MAX_EXTENSION_LENGTH = max(map(len, FORMATS_BY_EXTENSION))
_DETACHED_HEADER_EXTENSIONS = tuple(VOXEL_FILE_EXTENSIONS)


def split_extension(path: str) -> tuple[str, str]:
    """Split `path` into its stem and its image extension. The extension is empty for any other file."""
    match = _EXTENSION_PATTERN.search(path, max(1, len(path) - _MAX_EXTENSION_LENGTH))
    return (path[: match.start()], match[0]) if match else (path, "")


def get_format(path: str) -> FileFormat:
    return FORMATS_BY_EXTENSION[split_extension(path)[1].lower()]


def get_output_path(path: str) -> str:
    """Return `path` with the extension of the format that its image is written in."""
    extension = get_format(path).output_extension
    return split_extension(path)[0] + extension if extension else path


def get_voxel_path(path: str) -> str | None:
    """Return the path of the voxel file that is written beside `path`, if that is a detached header."""
    if not path.lower().endswith(_DETACHED_HEADER_EXTENSIONS):
        return None
    stem, extension = split_extension(path)
    voxel_extension = VOXEL_FILE_EXTENSIONS.get(extension.lower())
    return voxel_extension and stem + (voxel_extension.upper() if extension == ".HDR" else voxel_extension)


def can_copy(path: str) -> bool:
    """Return whether the image can be copied to OUT: it is a single file, in a format that augctl writes."""
    return get_output_path(path) == path and not get_voxel_path(path)


def list_image_files(root: Path, path: str) -> list[str]:
    """Return `path` and the name of its voxel file, if any. `resolve_file_path` maps each name to a path."""
    voxel_file = _find_voxel_file(root, path)
    if voxel_file and Path(voxel_file).is_absolute():  # A manifest must not contain an absolute path.
        voxel_file = path + EXTERNAL_VOXELS_SUFFIX
    return [path, voxel_file] if voxel_file else [path]


def resolve_file_path(root: Path, name: str) -> Path:
    """Return the filesystem path of a `name` from `list_image_files`."""
    header_path = name.removesuffix(EXTERNAL_VOXELS_SUFFIX)
    return root / ((header_path != name and _find_voxel_file(root, header_path)) or name)


def _find_voxel_file(root: Path, path: str) -> str | None:
    """Return the voxel file of a detached header. NRRD and MetaImage headers can name any file."""
    voxel_file = get_voxel_path(path)
    if voxel_file and get_format(path).module_name != "nifti" and (root / path).is_file():
        with (root / path).open(errors="replace") as file:
            match = re.search(r"(?im)^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", file.read(2**16))
        voxel_file = match[1] if match and match[1] != "LOCAL" else None
        voxel_file = voxel_file and (Path(path).parent / voxel_file).as_posix()
    return voxel_file


def check_header(path: Path) -> None:
    """Raise `UnreadableError` if the header alone shows that the file is invalid or too large."""
    with open_reader(path) as reader:
        reader.check_header(path)


def read_image(path: Path) -> StoredImage:
    """Decode the header and the voxels of `path`. Physical lengths in the grid are in mm."""
    image = read_raw_image(path, header_only=False)
    return StoredImage(_normalize_header(path, image.header), image.voxels)


def read_header(path: Path) -> Header:
    """Return the header that `read_image` would, without decoding the voxels."""
    return _normalize_header(path, read_raw_image(path, header_only=True).header)


def read_raw_image(path: Path, header_only: bool) -> StoredImage:
    """Read `path` without applying `Header.mm_per_unit`. With `header_only`, the voxels are a placeholder."""
    with open_reader(path) as reader:
        if not get_format(path.name).checks_header_on_read:
            reader.check_header(path)
        return StoredImage.from_header(reader.read_header(path)) if header_only else reader.read_image(path)


def _normalize_header(path: Path, header: Header) -> Header:
    """Convert the grid to mm, and reset an invalid orientation code. Released versions did not run this."""
    if header.has_further_images:
        raise UnreadableError(
            f"{path}: it contains further pages or frames that are not part of its first image; save each"
            " as a file of its own or, if they are slices or channels, save them as one TIFF stack"
        )
    if header.mm_per_unit != MM_UNITS:
        header = replace(header, grid=scale_grid(header.grid, MM_UNITS, header.mm_per_unit))
    return header if header.orientation in EXIF_ORIENTATIONS else replace(header, orientation=1)


@contextmanager
def open_reader(path: Path) -> Iterator[ModuleType]:
    """Yield the module that reads `path`, and convert an exception in the block to an `UnreadableError`."""
    file_format = get_format(path.name)
    module = importlib.import_module(f"{__name__}.{file_format.module_name}")
    try:
        if path.stat().st_size == 0:
            raise UnreadableError("the file is empty (0 bytes); copy or download it again")
        yield module
    except UnreadableError as error:
        raise error.add_context(path) from None
    except FileNotFoundError as error:
        raise UnreadableError(
            f"{error.filename or path}: {error.strerror}; restore the file, or remove its case"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Each decoder raises its own exception types for a corrupt file.
        detail = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2] or repr(error)
        raise UnreadableError(
            f"{path}: not a readable {file_format.name} file ({detail}); copy or export it again"
        ) from None
