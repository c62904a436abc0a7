"""The declaration of every option, as a keyword of the public functions.

A field of these TypedDicts gives the keyword, the flag, the default, the validation, and the entries in
docs/commands.md and docs/python.md. Its type selects the validator in `workflows/options.py` and the click
type in `cli/options.py`. The CLI imports this module at start-up, so it must not import NumPy.
"""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args, get_origin

from augctl.core import limits
from augctl.core.notices import NoticeCallback, ProgressCallback

type PathLike = str | os.PathLike[str]
type RecipeSource = str | PathLike  # the name of a built-in recipe, or the path of a TOML file
type DatasetPath = PathLike  # a directory, or a table of pairs
type SampleList = PathLike | Sequence[PathLike]  # a text file, or the names themselves
type PathPatterns = str | Sequence[str]
type ModalityNames = str | Sequence[str]
type ClassValue = int | str  # a class id, or a colour such as "#ff0000"
type ClassValues = ClassValue | Sequence[ClassValue]
type ClassSwaps = str | Sequence[tuple[ClassValue, ClassValue]]
type MixMethod = Literal["carvemix", "splice", "cutmix", "mixup"]
type LesionMode = Literal["auto", "replace", "add"]
type Alignment = Literal["auto", "centre", "register"]
type LayoutName = Literal["same", "nnunet"]
type ExportFormatName = Literal[
    "dicom", "coco", "yolo", "labelme", "cvat", "label-studio", "via", "qupath", "imagej", "arrays"
]
type SeriesSelectors = str | Sequence[str]
type ClassPatterns = str | Sequence[str] | Mapping[str, str | Sequence[str]]  # such as "tumour=GTV*,CTV"
type AxisLetters = str


class Option(NamedTuple):
    help: str  # If `default` is True, this describes the effect of False.
    default: Any = None
    fallback: Any = None  # replaces None in a run, where code must know whether the user set the option
    default_text: str | None = None  # describes a default that depends on the data or the machine
    bounds: tuple[int, int] | None = None  # inclusive; required for an integer
    metavar: str | None = None
    short_flag: str | None = None
    flag: str | None = None  # replaces the keyword as the flag's name
    value_type: Any = None  # the field's type without None, set by `get_options`

    @property
    def choices(self) -> tuple[str, ...]:
        aliased_type = getattr(self.value_type, "__value__", None)
        return get_args(aliased_type) if get_origin(aliased_type) is Literal else ()

    @property
    def has_flag(self) -> bool:
        return self.value_type not in (NoticeCallback, ProgressCallback)


class DiscoveryKeywords(TypedDict, total=False):
    images: Annotated[
        PathPatterns | None, Option("Path pattern of the images, with {case}; one per channel.", ())
    ]
    labels: Annotated[
        PathPatterns | None,
        Option("Path pattern of the labels, with {case} and optionally {class}; one per structure.", ()),
    ]
    masks: Annotated[
        PathPatterns | None,
        Option("Path pattern of masks that are transformed with the label but are not targets.", ()),
    ]
    dataset: Annotated[PathLike | None, Option("The description of DATA.", default_text="DATA/augctl.toml")]
    pairs: Annotated[PathLike | None, Option("A CSV file that lists images and labels.")]
    cases: Annotated[PathLike | None, Option("Use only the cases that this file lists; - is stdin.")]
    skip_unpaired: Annotated[bool, Option("Skip files that lack their image or label.", False)]
    group_by: Annotated[
        str | None, Option("Matches the patient id in a case's name or path.", metavar="REGEX")
    ]
    modality: Annotated[
        ModalityNames | None,
        Option(
            "ct, mri, pet, adc, relative or quantitative; one, or one per channel.",
            (),
            default_text="detected",
            metavar="NAME[,...]",
        ),
    ]
    background_label: Annotated[
        ClassValue | None,
        Option("The background class.", default_text="the class that fills the borders", metavar="V"),
    ]


class SamplingKeywords(TypedDict, total=False):
    copies: Annotated[
        int | None,
        Option(
            "New samples per case; 0 only converts to `layout='nnunet'`.",
            fallback=5,
            bounds=(0, limits.MAX_SAMPLES),
            short_flag="-n",
        ),
    ]
    count: Annotated[
        int | None,
        Option("New samples in total, divided evenly among the cases.", bounds=(1, limits.MAX_SAMPLES)),
    ]
    balance: Annotated[
        bool,
        Option(
            "Give more of the samples to cases with rare classes,"
            f" up to {limits.MAX_BALANCE_FACTOR} times the even allocation.",
            False,
        ),
    ]
    recipe: Annotated[
        RecipeSource | None,
        Option("A built-in recipe, a TOML file, or - for stdin.", metavar="NAME|FILE", short_flag="-r"),
    ]
    seed: Annotated[int, Option("The random seed.", 0, bounds=(0, 2**63 - 1))]
    swap_labels: Annotated[
        ClassSwaps | None,
        Option("Classes to exchange in mirrored samples, such as left and right.", metavar="A:B,...|none"),
    ]
    instances: Annotated[
        bool | None, Option("Whether label values are instance ids, not class ids.", default_text="detected")
    ]


class MixKeywords(TypedDict, total=False):
    method: Annotated[
        MixMethod | None,
        Option("Paste a donor's lesion, half or box into the host, or blend the two.", fallback="carvemix"),
    ]
    lesion_labels: Annotated[
        ClassValues | None,
        Option("The lesion classes.", (), default_text="inferred from names and shapes", metavar="V,..."),
    ]
    lesion_mode: Annotated[
        LesionMode | None,
        Option(
            "Whether the donor's lesion replaces one of the host's, or is added to them.", fallback="auto"
        ),
    ]
    align: Annotated[Alignment | None, Option("How a donor is aligned to its host.", fallback="auto")]
    harmonize: Annotated[bool, Option("Keep the donor's intensities.", True)]
    exact: Annotated[bool, Option("Apply only the paper's equations.", False)]


class MixOutputKeywords(MixKeywords, total=False):
    save_regions: Annotated[bool, Option("Also write each mix mask, the paper's M, under regions/.", False)]


class ExecutionKeywords(TypedDict, total=False):
    jobs: Annotated[
        int | None,
        Option(
            "The number of workers.",
            default_text="one per core, limited by memory",
            bounds=(1, 1024),
            short_flag="-j",
        ),
    ]
    notify: Annotated[NoticeCallback | None, Option("Called with each `Notice`.")]
    progress: Annotated[
        ProgressCallback | None, Option("Wraps the results of each phase, as `tqdm.tqdm` does.")
    ]


class OpenKeywords(DiscoveryKeywords, ExecutionKeywords, total=False):
    splits: Annotated[PathLike | None, Option("The folds to use, in the format of splits_final.json.")]


class ReportKeywords(OpenKeywords, total=False):
    data: Annotated[
        DatasetPath | None,
        Option("The dataset that supplies the originals where OUT lacks them.", metavar="DATA"),
    ]
    overwrite: Annotated[bool, Option("Replace the HTML file even if it is not an earlier report.", False)]


class InspectKeywords(DiscoveryKeywords, ExecutionKeywords, total=False):
    describe: Annotated[bool, Option("Report DATA's description, to save as augctl.toml and edit.", False)]


class SampleKeywords(SamplingKeywords, MixKeywords, ExecutionKeywords, total=False):
    pass


class WriteKeywords(ExecutionKeywords, total=False):
    overwrite: Annotated[bool, Option("Replace the contents of OUT even if data is lost.", False)]
    scheduler: Annotated[
        str | None, Option("Run on this Dask cluster, which shares the file system.", metavar="ADDRESS")
    ]


class PlanKeywords(SamplingKeywords, OpenKeywords, total=False):
    layout: Annotated[LayoutName, Option("Write DATA's layout, or an nnU-Net v2 dataset.", "same")]
    originals: Annotated[bool, Option("Omit the originals from OUT.", True)]


class ExpandKeywords(PlanKeywords, WriteKeywords, total=False):
    reject: Annotated[
        SampleList | None,
        Option("Remove the samples that this file lists, and generate others; - is stdin.", ()),
    ]
    dry_run: Annotated[bool, Option("Plan and report, but write nothing.", False)]


class CarvemixKeywords(MixOutputKeywords, ExpandKeywords, total=False):
    pass


class SheetKeywords(MixOutputKeywords, PlanKeywords, total=False):
    carvemix: Annotated[bool, Option("Show what carvemix would write. Mix options require it.", False)]
    rows: Annotated[int, Option("Cases to show, evenly spaced.", 6, bounds=(1, 64))]
    columns: Annotated[int, Option("Samples to show per case.", 5, bounds=(1, 32))]
    channel: Annotated[int, Option("The index of the channel to show.", 0, bounds=(0, 9999))]
    overwrite: Annotated[bool, Option("Replace PNG even if it is not an earlier preview.", False)]


class ConvertKeywords(ExecutionKeywords, total=False):
    series: Annotated[
        str | None,
        Option(
            "Convert only the DICOM series with this modality, or these words in their description or path.",
            metavar="TEXT",
        ),
    ]
    channels: Annotated[
        SeriesSelectors | None,
        Option("Combine these series of each patient, on the grid of the first.", (), metavar="SERIES,..."),
    ]
    classes: Annotated[
        ClassPatterns | None,
        Option(
            "Merge the structures that match into one class; background drops them.",
            (),
            metavar="NAME=PATTERN[,...]",
            flag="class",
        ),
    ]
    negative_cases: Annotated[
        PathPatterns | None, Option("Images without annotations that show nothing to label.", ())
    ]
    exclude: Annotated[
        PathPatterns | None, Option("Files, directories, patients or series to leave out.", ())
    ]
    skip_unpaired: Annotated[bool, Option("Skip annotations that lack their image.", False)]
    group_by: Annotated[
        str | None, Option("Matches the patient id in an image's name or path.", metavar="REGEX")
    ]
    format: Annotated[ExportFormatName | None, Option("The format of SOURCE.", default_text="detected")]
    attribute: Annotated[
        str | None, Option("The attribute of VIA's regions that has their class.", metavar="NAME")
    ]
    images: Annotated[PathPatterns | None, Option("The keys or the file names of the image arrays.", ())]
    labels: Annotated[PathPatterns | None, Option("The keys or the file names of the label arrays.", ())]
    axes: Annotated[
        AxisLetters | None,
        Option(
            "The axes of an image array: n for cases, c for channels, z, y and x.",
            default_text="inferred",
            metavar="LETTERS",
        ),
    ]
    dataset: Annotated[
        PathLike | None, Option("The description of SOURCE.", default_text="SOURCE/augctl.toml")
    ]
    dry_run: Annotated[bool, Option("List the cases and their structures, but write nothing.", False)]
    overwrite: Annotated[
        bool, Option("Replace DATA even if you edited it, or it is of another SOURCE.", False)
    ]


@cache
def get_options(keywords_type: type) -> dict[str, Option]:
    """Return the options that one of these TypedDicts declares or inherits, by keyword."""
    options = {}
    for name, annotation in keywords_type.__annotations__.items():
        field_type, option = get_args(annotation)
        value_type, *_ = get_args(field_type) or [field_type]
        options[name] = option._replace(value_type=value_type)
    return options


ALL_OPTIONS = (
    get_options(ConvertKeywords)
    | get_options(SheetKeywords)
    | get_options(InspectKeywords)
    | get_options(CarvemixKeywords)
    | get_options(ReportKeywords)
)
