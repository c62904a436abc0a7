"""What the reader of a format yields: cases, each of which can read its structures and its images."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from augctl.core.cache import Caches
from augctl.core.errors import DataError, UnreadableError
from augctl.core.grid import REVERSED_AFFINE_ORDER, Array, Grid, Shape
from augctl.core.notices import Notice
from augctl.core.remedies import Remedy
from augctl.discovery.model import Split
from augctl.importers.runs import Runs
from augctl.io.formats.base import Header
from augctl.io.formats.nifti import create_nifti_header
from augctl.io.formats.png import PngHeader
from augctl.parallel.pool import Pool

NIFTI, PNG = ".nii.gz", ".png"
MAX_LISTED_PATHS = 20  # in one notice
MAX_DETAIL_LENGTH = 200  # characters of a library's error message
MAX_EXCLUDED_PATHS = 50


@dataclass(frozen=True)
class Source:
    """The directory to convert, and the options that its reader needs."""

    root: Path
    pool: Pool
    files: Sequence[str] = ()  # all that are not excluded, relative to `root`
    format_files: Sequence[str] = ()  # those that have the format's signature
    series: str | None = None
    channels: Sequence[str] = ()
    images: Sequence[str] = ()
    labels: Sequence[str] = ()
    attribute: str | None = None
    axes: str | None = None
    exif: str | None = None
    group_by: str | None = None


@dataclass
class CaseLabels:
    """The structures of one case, on the grid of its first image."""

    shape: Shape
    # One item for each annotation file, by structure name. A name in two items may be two raters' work.
    layers: list[dict[str, Runs]] = field(default_factory=list)
    # The type of each shape that is not a region, such as "box".
    skipped_shapes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_complete: bool = False  # whether a label without structures shows that the case has none


class OutputImage(NamedTuple):
    header: Header
    extension: str
    content: Array | bytes  # the voxels, shaped (frames, z, y, x, bands), or a complete file


class SourceCase(Struct, frozen=True, kw_only=True):
    """A case of SOURCE. The subclass of each format has what a worker needs to read it."""

    path: str  # its image, or the directory of its series
    key: str  # identifies it from one run to the next
    name_parts: tuple[str, ...] = ()  # the directories and the stem that may name it; empty if it is numbered
    has_annotation: bool
    decoded_bytes: int = 0
    title: str = ""  # describes it to the user, and never reaches DATA
    patient: str = ""  # from the file's own metadata
    split: Split | None = None  # from the export's own metadata
    modalities: tuple[str, ...] = ()  # by channel, as a description spells them; "" if unknown
    channel_names: tuple[str, ...] = ()  # empty for a single channel
    identifiers: tuple[tuple[str, str], ...] = ()  # the DICOM attributes that must not reach DATA
    is_named_by_stem: bool = False  # whether its directories are needed only to distinguish namesakes
    virtual_path: str = ""  # If it is not an image file, this stands for one, without an extension.
    selector: str = ""  # excludes it, where `path` would exclude others too
    error: str = ""  # why it cannot be converted, which matters only if it is used

    @property
    def location(self) -> str:
        return f"{self.path or '.'} ({self.title})" if self.title else self.path

    def read_labels(self, root: Path, caches: Caches) -> CaseLabels:
        raise NotImplementedError

    def read_images(self, root: Path, caches: Caches) -> Iterator[OutputImage]:
        """Yield each channel. All are on the grid of the first."""
        raise NotImplementedError


@dataclass(frozen=True)
class Export:
    cases: Sequence[SourceCase]
    used_files: set[str]  # the files that were understood, whether or not they belong to a case
    unpaired: Sequence[str] = ()  # a message for each annotation without an image
    notices: Sequence[Notice] = ()
    class_order: Sequence[str] = ()  # the structure names, if the export orders them
    has_class_ids: bool = False  # whether each structure's name is its value in a label map
    # Whether an annotated image has every visible structure outlined, so that one that it lacks is absent.
    is_exhaustive: bool = True


def make_header(grid: Grid, dtype: np.dtype[Any], band_count: int, extension: str) -> Header:
    """Return the header of a new NIfTI or PNG file, with no metadata but the grid."""
    header = PngHeader(grid=grid, dtype=dtype, band_count=band_count)
    if extension == PNG:
        return header if grid.spacing[1] == grid.spacing[2] else header.with_grid(grid)
    nifti_header = create_nifti_header(header)
    # A quaternion in float32 is imprecise near a half turn, which is the usual orientation of DICOM.
    nifti_header.nibabel_header.set_sform(grid.get_world_affine()[:, REVERSED_AFFINE_ORDER], code=1)
    if band_count == 1:
        return nifti_header
    nifti_header.nibabel_header.set_data_dtype("RGB")
    return replace(nifti_header, band_count=band_count)


def make_image(voxels: Array, grid: Grid, extension: str) -> OutputImage:
    """Return a new image of `voxels`, which are shaped (z, y, x, bands)."""
    return OutputImage(make_header(grid, voxels.dtype, voxels.shape[3], extension), extension, voxels[None])


def make_exclusion_remedy(paths: Iterable[str], text: str = "to go on without them") -> Remedy:
    """Return the remedy that omits `paths`. It takes patterns, in which a path matches itself."""
    patterns = list(dict.fromkeys(paths))[:MAX_EXCLUDED_PATHS]
    return Remedy(text, options={"exclude": patterns}) if all(patterns) else Remedy("export them again")


@contextmanager
def report_damage(path: Path, format_name: str) -> Iterator[None]:
    """Convert an exception from reading `path` to an `UnreadableError` that names the file."""
    try:
        yield
    except MemoryError:
        raise
    except DataError as error:
        causes = (cause if str(path) in cause else f"{path}: {cause}" for cause in error.causes)
        raise (DataError if error.remedies else UnreadableError)(*causes, remedies=error.remedies) from None
    except Exception as error:  # Each parser raises its own exception types for a damaged file.
        detail = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        detail = f"it lacks {detail}" if isinstance(error, KeyError) else detail
        raise UnreadableError(
            f"{path}: not a readable {format_name} file ({detail[:MAX_DETAIL_LENGTH]}); copy or"
            " export it again"
        ) from None
