"""The manifest's schema. docs/manifest.md describes it for users.

Every field is a key of the format, so adding or removing one needs a new format and a step in `migrate`.
`serialization` converts between these structs and the internal types, which can therefore change freely.
The exceptions are `RunOptions`, `MixRequest`, `MixOptions` and `ClassSummary`, which pin their own keys.
"""

from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field

from augctl.analysis.class_summary import ClassSummary
from augctl.core.options import ClassId, ClassPairs, MixOptions, RunOptions
from augctl.discovery.tree import MANIFEST_FILE, WORK_DIRECTORY

FORMAT = 2
_INVALID_PATH_COMPONENTS = {"", ".", ".."}
NO_STEPS = Raw(b"[]")
_StoredModality = Literal["relative", "ct", "quantitative", "fixed", "binary", "raw"]
_StoredInterpolation = Literal["nearest", "linear", "cubic", "smooth"]
type _NonEmpty[T] = Annotated[tuple[T, ...], Meta(min_length=1)]
type _Offset = Annotated[int, Meta(ge=0, le=2**63 - 1)]  # in bytes
type _Length = Annotated[float, Meta(gt=0)]
type _Spacing = tuple[_Length, _Length, _Length]  # in mm, in (x, y, z) order


# Replay depends on these values: the default of every field in this module stands for an absent key.


class FileEntry(Struct, frozen=True, omit_defaults=True):
    """A file of OUT."""

    path: str
    sha256: str
    size: _Offset
    crc32: int | None = None  # of the voxels
    source: str | None = None  # for a copy, the path in DATA
    text: str | None = None  # the content of a generated metadata file
    ranges: tuple[tuple[_Offset, _Offset], ...] = ()  # for a partial copy, the byte ranges of `source`
    name: str = ""  # of a mask, or of one of several labels

    def __post_init__(self) -> None:
        validate_output_path(self.path)


class Record(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A case of OUT."""

    id: Annotated[str, Meta(min_length=1)]
    sources: _NonEmpty[str]  # the host, then any donor
    images: _NonEmpty[FileEntry]
    # With several labels this key is absent, so that a loader which knows only `label` fails.
    label: FileEntry | UnsetType | None = UNSET
    labels: tuple[FileEntry, ...] = ()
    masks: tuple[FileEntry, ...] = ()
    steps: Raw  # The steps stay JSON until a worker decodes them with `step_codec`.
    key: str  # a hash of everything that determines its bytes
    origins: tuple[str, ...] = ()  # the original cases whose data it contains; empty if it is held out
    region: FileEntry | None = None  # the mix mask
    parts: tuple[FileEntry, ...] = ()  # the voxel files of detached headers
    split: Literal["train", "val", "test"] = "train"
    outlier_score: Annotated[float, Meta(ge=0)] | None = None  # of a fitted mix; 1 is the real cases' limit
    statistics: tuple[ClassSummary, ...] = ()  # empty for a held-out case, and in releases up to 0.2.0

    @property
    def label_files(self) -> tuple[FileEntry, ...]:
        return self.labels if self.label is UNSET or self.label is None else (self.label,)

    @property
    def files(self) -> list[FileEntry]:
        region = (self.region,) if self.region else ()
        return [*self.images, *self.label_files, *self.masks, *region, *self.parts]


class InputEntry(Struct, frozen=True):
    """A file of DATA."""

    path: str
    sha256: str
    size: int


class ChannelEntry(Struct, frozen=True):
    """The stored form of `ChannelStats`, with the same attribute names apart from its scaling."""

    image_index: int = field(name="layer")
    band_index: int = field(name="band")
    group_id: int = field(name="group")
    modality: _StoredModality = field(name="kind")
    min_value: float = field(name="low")
    max_value: float = field(name="high")
    mean: float
    std: float = field(name="spread")
    background: float | None
    has_constant_background: bool = field(name="flat")
    tolerance: float
    is_finite: bool = field(name="finite")
    slope: float = 1.0
    intercept: float = 0.0
    fill: float | None = None


class ImageStatsEntry(Struct, frozen=True):
    """The stored form of `ImageStats`."""

    channels: tuple[ChannelEntry, ...]
    clear: tuple[bool, bool, bool]
    border_class: ClassId | None = None


class LabelEntry(Struct, frozen=True, omit_defaults=True):
    """The stored form of `LabelFiles`."""

    name: str
    paths: tuple[str, ...]
    class_names: tuple[str, ...] = ()
    orientation: str = ""
    inverted: bool = False
    blank_like: str = ""


class SourceEntry(Struct, frozen=True, omit_defaults=True):
    """A case of DATA."""

    images: _NonEmpty[str]
    label: str | None
    image_stats: ImageStatsEntry | None = field(default=None, name="look")  # None if the case was only copied
    own_grids: bool = False
    labels: tuple[LabelEntry, ...] = ()  # replaces `label` unless that is one plain file
    masks: tuple[LabelEntry, ...] = ()
    frame: Annotated[int, Meta(ge=0)] | None = None
    spacing: _Spacing | None = None  # from a sidecar

    @property
    def paths(self) -> list[str]:
        label_paths = (
            path for label in (*self.labels, *self.masks) for path in (*label.paths, label.blank_like) if path
        )
        return [*self.images, *(() if self.label is None else (self.label,)), *label_paths]


class DecodeOptionsEntry(Struct, frozen=True, omit_defaults=True):
    """The stored form of `DecodeOptions`, with the same attribute names."""

    structure_class_ids: tuple[tuple[str, ClassId], ...] | None = field(default=None, name="by_name")
    multiclass_labels: tuple[tuple[str, tuple[ClassId, ...]], ...] = field(default=(), name="numbered")
    by_colour: bool = False
    foreground_value: ClassId | None = field(default=None, name="white")
    threshold: float | None = None
    files_are_instances: bool = field(default=False, name="objects")
    pages_are_channels: bool = False
    exif: Literal["shown", "stored"] | None = None
    trust_label_grid: bool = False
    label_resampling: Literal["header", "resize"] | None = None
    blank_class_id: ClassId = field(default=0, name="blank_class")
    spacing: _Spacing | None = None
    class_values: tuple[ClassId, ...] = ()
    class_map: ClassPairs = ()
    alpha: Literal["mask", "ignore"] | None = None
    # `version_flags` interprets the remaining fields.
    basic_headers: bool = False
    length_units: bool = False


class RenderOptionsEntry(Struct, frozen=True):
    """The stored form of `RenderOptions`, with the same attribute names."""

    border: str | float
    interpolation: _StoredInterpolation
    label_interpolation: _StoredInterpolation = field(name="labels")
    background: ClassId
    label_fill: ClassId
    swapped_classes: ClassPairs = field(name="swaps")
    ignore_class_id: ClassId | None = field(default=None, name="ignore")
    avoid_mirrored_labels: bool = field(default=False, name="no_copies")
    renumber_mirrored_instances: bool = field(default=False, name="number_copies")
    reconnect_thin_labels: bool = field(default=False, name="keep_thin")
    # `version_flags` interprets the remaining fields.
    keep_possible: bool = False
    round_at_curves: bool = False
    trim_background: bool = False
    rater_masks: tuple[str, ...] | None = None


class ConversionEntry(Struct, frozen=True):
    ending: str
    channels: int
    colour: bool
    classes: dict[int, int]
    others: int | None
    flat: bool = False


class ManifestHeader(Struct, frozen=True):
    """The first line of a manifest."""

    format: int
    versions: dict[str, str]
    seed: int
    options: RunOptions
    recipe: dict[str, Any]
    inputs: tuple[InputEntry, ...]
    key: str  # a hash of the run's inputs and options
    style: RenderOptionsEntry
    mix: MixOptions | None
    conversion: ConversionEntry | None
    cases: dict[str, SourceEntry]
    repairs: dict[str, str]
    patients: dict[str, str]
    folds: dict[str, int]
    records: int  # the number of lines that follow
    files: tuple[FileEntry, ...] = ()  # the files of OUT that belong to no case
    held_out: dict[str, str] = {}  # the patient of each held-out case
    evidence: dict[str, str] = {}  # by patient, how it was identified
    categories: dict[str, str] = {}  # by original, its diagnosis or site
    twins: tuple[tuple[str, ...], ...] | None = None  # groups of near-duplicates; None if not searched for
    # The training cases excluded for leakage: each shares a patient or an image with a held-out case.
    held_back: tuple[str, ...] = ()
    reading: DecodeOptionsEntry = DecodeOptionsEntry()
    # Whether `Record.statistics` summarizes the label values as the instances of one class.
    has_instances: bool = field(default=False, name="instances")
    warnings: tuple[str, ...] = ()  # with paths relative to DATA
    rejected: dict[str, Raw] = {}  # by id, the steps of each sample that the user rejected


def validate_output_path(path: str) -> None:
    """Raise `ValueError` if `path` could resolve, on any system, outside OUT or to a reserved name."""
    components = path.replace("\\", "/").split("/")
    if (
        components[0].lower() in (WORK_DIRECTORY, MANIFEST_FILE)
        or not _INVALID_PATH_COMPONENTS.isdisjoint(components)
        or "\0" in path
        or (":" in components[0] and PureWindowsPath(path).drive)
    ):
        raise ValueError(f"the path {path!r} does not lie within the dataset")
