"""The cases and metadata that a layout finds in DATA, before they are split or analyzed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from augctl.core.grid import Vector
from augctl.core.problems import Problem
from augctl.discovery.description import Description
from augctl.io.case_files import LabelFiles
from augctl.io.tables import Row, TableFile

type Split = Literal["train", "val", "test"]
TRAIN: Split = "train"
VAL: Split = "val"
TEST: Split = "test"
# The evidence for a case's patient. Manifests store these values, and messages put "from" before them.
BY_TABLE, BY_PATTERN, BY_OPTION = "a table", "a pattern", "an expression"
BY_DIRECTORIES, BY_NAMES, BY_EARLIER_RUN = "folders", "names", "an earlier run"
# In a MONAI datalist, the key of the list of samples, and of each item's flag.
AUGMENTED_KEY = "augmented"
# Stem suffixes for an image and a label whose paths would be equal after conversion to PNG.
COLLISION_SUFFIXES = "_image", "_mask"
type ByteRanges = tuple[tuple[int, int], ...]  # (start, stop) offsets in a file


class CaseFiles(Struct, frozen=True):
    """The files of one case. Paths are relative to DATA, with forward slashes."""

    id: str
    images: tuple[str, ...]
    labels: tuple[LabelFiles, ...]  # only a held-out case may lack them
    # The paths of its samples' images, labels and masks in DATA's layout, with a placeholder for the tag.
    templates: tuple[str, ...]
    patient: str | None = None
    split: Split = TRAIN
    channel_names: tuple[str, ...] = ()
    sidecars: tuple[tuple[str, str], ...] = ()  # (path, template) of each sidecar
    own_grids: bool = False  # whether the layout allows channels on different grids
    evidence: str = ""  # how `patient` was inferred: one of the BY_* values
    category: str = ""  # the directories above the patient's, such as a diagnosis or a site
    masks: tuple[LabelFiles, ...] = ()
    frame: int | None = None  # the frame's index, if the case is one frame of a 4D series
    spacing: Vector | None = None  # in mm and (z, y, x) order, if a sidecar specifies it
    # The original's label paths in OUT, if the description gives it another case's label or an empty one.
    assigned_label_paths: tuple[str, ...] = ()

    @property
    def label(self) -> str | None:
        """The path of the first label file, which identifies the case in a manifest."""
        return next((path for label in self.labels for path in label.paths), None)

    @property
    def is_negative(self) -> bool:
        """Whether the description gives the case an empty label, in place of a file."""
        return bool(self.labels) and not self.label

    @property
    def is_diffusion(self) -> bool:
        """Whether the case has a sidecar of gradient directions."""
        return any(path.lower().endswith(".bvec") for path, _ in self.sidecars)

    @property
    def files(self) -> tuple[str, ...]:
        return *self.images, *(path for part in (*self.labels, *self.masks) for path in part.paths)

    @property
    def decoded_files(self) -> tuple[str, ...]:
        """`files`, and the label of another case whose encoding a negative case's label takes."""
        return *self.files, *(label.blank_like for label in self.labels[:1] if label.blank_like)

    @property
    def input_paths(self) -> tuple[str, ...]:
        """The first input path for each template; empty for a structure that the case lacks."""
        return *self.images, *(next(iter(part.paths), "") for part in (*self.labels, *self.masks))


def make_case_files(
    case_id: str, images: Iterable[str], labels: Mapping[str, str], split: Split
) -> CaseFiles:
    """Return the files of a case of OUT, without templates. `labels` maps label names to paths."""
    label_files = tuple(LabelFiles(name, (path,)) for name, path in labels.items())
    return CaseFiles(case_id, tuple(images), label_files, (), split=split)


def make_single_label(path: str | None) -> tuple[LabelFiles, ...]:
    return (LabelFiles("", (path,)),) if path else ()


type Role = Literal["image", "label", "mask", "none"]
AS_GIVEN = "as given"  # the evidence for a user-specified role


class FileRole(Struct, frozen=True):
    """The role that was assigned to one file group, with the evidence for it."""

    name: str
    role: Role
    evidence: str
    files: tuple[str, ...]
    pattern: str = ""  # a pattern that matches `files`; empty if there is none


class OutputCase(Struct, frozen=True):
    """A case of OUT, as metadata files list it."""

    id: str
    host: CaseFiles
    paths: tuple[str, ...]  # one for each of its host's templates; empty for a file that it lacks
    is_sample: bool = False  # of this run or an earlier one
    fold_splits: tuple[str, ...] = ()  # its split in each fold; empty in a fold that does not use it
    fold: int | None = None  # the value for a fold column; None if it trains in every fold
    spans_folds: bool = False  # whether its origins are in different folds

    @property
    def images(self) -> tuple[str, ...]:
        return self.paths[: len(self.host.images)]

    @property
    def label(self) -> str | None:
        return next(filter(None, self.paths[len(self.host.images) :][: len(self.host.labels)]), None)


class MetadataWriter(Protocol):
    """A writer of some of a layout's metadata files, for the cases of OUT."""

    def format_files(self, output_cases: Sequence[OutputCase]) -> dict[str, str]:
        """Return the text of each file, by its path in OUT."""


@dataclass(frozen=True)
class PairsTable:
    """The table that lists DATA's files."""

    path: str  # in OUT
    file: TableFile
    headings: tuple[str, ...]
    header_row_count: int
    name_columns: tuple[int, ...]  # the columns of paths, then the column of case ids if there is one
    case_ids: list[str | None]  # for each row below the header
    # Converts a host's row to the row of an output case.
    rename_cells: Callable[[list[str], OutputCase], list[str]]
    finish_rows: Callable[[list[Row]], list[Row]]  # drops title rows and unused columns


@dataclass(frozen=True)
class Discovery:
    """The result of discovery. Cases have only the splits and patients that the layout implies."""

    root: Path
    layout: str
    cases: tuple[CaseFiles, ...]
    unpaired: tuple[Problem, ...] = ()  # Each has one path.
    description: Description = field(default_factory=Description)
    roles: tuple[FileRole, ...] = ()
    class_names: Mapping[int, str] = field(default_factory=dict)
    label_name: str = ""  # the class name in the file name of each case's only label
    has_instance_files: bool = False  # whether each label has one file per instance
    pairs_table: PairsTable | None = None
    metadata: Mapping[str, object] = field(default_factory=dict)  # the content of a dataset.json or a table
    metadata_writers: tuple[MetadataWriter, ...] = ()
    rewritten_paths: frozenset[str] = frozenset()  # the files of DATA that are rewritten for OUT


def list_training_cases(cases: Iterable[CaseFiles]) -> list[CaseFiles]:
    return [case for case in cases if case.split == TRAIN]
