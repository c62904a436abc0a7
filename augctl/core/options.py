"""The options of a run: those that the user specifies, and those resolved from the dataset analysis."""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from augctl.core.grid import Array, Vector
from augctl.core.keywords import Alignment, LayoutName, LesionMode, MixMethod
from augctl.core.label_maps import make_class_mask

# What a channel's values mean. "relative" intensities have no physical unit, as in MRI, while "ct" and
# "quantitative" (PET, ADC) ones do. A "fixed" channel has alpha or palette indices, and a "binary" one is a
# mask that is an input of the network. A "raw" one is nnU-Net's noNorm, which gets only spatial steps.
type Modality = Literal["relative", "ct", "quantitative", "fixed", "binary", "raw"]
type Interpolation = Literal["nearest", "linear", "cubic", "smooth"]
type ClassId = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
type ClassPairs = tuple[tuple[ClassId, ClassId], ...]


class RenderingVersion(IntEnum):
    """How files are decoded and samples are rendered. Only a replay of an old manifest uses an old one."""

    # Replay depends on the order of these values.
    # Release 0.1.0 ignores a header's time axis, orientation tag, further images and pixel aspect ratio. It
    # neither clips intensities to possible values, nor rounds them at curves, nor skips background by row.
    V1 = 1
    # Release 0.2.0 reads the lengths of NRRD and MetaImage as mm whatever their unit, and detects a rater's
    # mask in each case alone. It computes gamma in base 2.
    V2 = 2
    CURRENT = 3


class DecodeOptions(Struct, frozen=True):
    """The options for decoding DATA's files, so that a label's values mean the same in every case."""

    # Pairs of a structure's name and its class id. With None, a file is decoded as a plain map of class ids,
    # with no detection of layers, one-hot channels or anti-aliasing.
    structure_class_ids: tuple[tuple[str, int], ...] | None = None
    # Pairs of a label's name and its class ids, for each of a case's label files that has several classes.
    multiclass_labels: tuple[tuple[str, tuple[int, ...]], ...] = ()
    by_colour: bool = False  # whether a palette's colour identifies the class, instead of its index
    foreground_value: int | None = None  # the foreground's class id in two-class masks
    threshold: float | None = None  # the smallest foreground value of a soft label
    files_are_instances: bool = False  # whether the files of one label are instances, not parts of one class
    pages_are_channels: bool = False  # applies to a TIFF that has no label to infer it from
    exif: Literal["shown", "stored"] | None = None  # the labels' orientation, if their shape is ambiguous
    trust_label_grid: bool = False  # whether a label of its image's shape is assumed to share its grid
    label_resampling: Literal["header", "resize"] | None = None  # how a label on another grid is resampled
    blank_class_id: int = 0  # the class that fills the label of a negative case
    spacing: Vector | None = None  # in mm, in (z, y, x) order
    # The classes to which fringe values are assigned, in a case's only label. Empty if it has no such values.
    class_values: tuple[int, ...] = ()
    class_map: ClassPairs = ()  # pairs of a decoded class id and the id that replaces it
    alpha: Literal["mask", "ignore"] | None = None  # the role of a label's alpha band, if it is ambiguous
    version: RenderingVersion = RenderingVersion.CURRENT

    @property
    def structure_names(self) -> dict[int, str]:
        """The name of each structure, by class id."""
        return {class_id: name for name, class_id in self.structure_class_ids or ()}


# The manifest stores the next three structs as they are. `field(name=...)` pins each stored key, so an
# attribute can be renamed freely. Adding, removing or reordering a field changes the format.


class MixRequest(Struct, frozen=True):
    """The mixing options that the user specified."""

    method: MixMethod = field(default="carvemix", name="method")
    exact: bool = field(default=False, name="exact")
    align: Alignment = field(default="auto", name="align")
    harmonize: bool = field(default=True, name="harmonize")
    lesion_labels: tuple[int, ...] = field(default=(), name="lesion_labels")
    save_regions: bool = field(default=False, name="save_regions")
    lesion_mode: LesionMode | UnsetType = field(default=UNSET, name="lesion_mode")  # unset for "auto"


class RunOptions(Struct, frozen=True):
    """Every option that affects a run's output, apart from its seed and its recipe."""

    copies: int | None = field(default=5, name="copies")
    count: int | None = field(default=None, name="count")
    originals: bool = field(default=True, name="originals")
    layout: LayoutName = field(default="same", name="layout")
    modality: tuple[Modality, ...] = field(default=(), name="modality")
    # The next four are None if the user did not specify them.
    background_label: int | None = field(default=None, name="background_label")
    swap_labels: ClassPairs | None = field(default=None, name="swap_labels")
    instances: bool | None = field(default=None, name="instances")
    group_by: str | None = field(default=None, name="group_by")
    mix: MixRequest | None = field(default=None, name="mix")
    balance: bool | UnsetType = field(default=UNSET, name="balance")


class MixOptions(Struct, frozen=True):
    """The resolved options of every mix in a run."""

    exact: bool = field(name="exact")
    background: ClassId = field(name="background")
    # If this is empty, the lesion is every class but the background, the organ and the ignore class.
    lesion_class_ids: tuple[ClassId, ...] = field(name="lesion")
    organ_class_ids: tuple[ClassId, ...] = field(default=(), name="organ")  # classes around the lesion
    instances: bool = field(default=False, name="instances")
    # Whether the mix mask is restricted to the tissue. It is False where the labels cover all the tissue.
    confine_to_tissue: bool = field(default=True, name="confine")
    # Format 1 lacks the next three keys. Replay depends on these values.
    ignore_class_id: ClassId | None = field(default=None, name="ignore")  # the class of unlabelled voxels
    placement_region: str | None = field(default=None, name="region")  # the name of the region's mask
    # Whether a lesion may extend beyond its organ. It is False if the user specified a placement region.
    may_exceed_organ: bool = field(default=True, name="bulge")

    def is_lesion(self, classes: Array) -> Array:
        """Return the mask of the lesion's voxels in the label map `classes`."""
        if self.lesion_class_ids:
            return make_class_mask(classes, self.lesion_class_ids)
        other_class_ids = [self.background, *self.organ_class_ids]
        if self.ignore_class_id is not None:
            other_class_ids.append(self.ignore_class_id)
        return ~make_class_mask(classes, tuple(other_class_ids))

    def is_replaceable(self, classes: Array) -> Array:
        """Return the mask of the host voxels that a lesion may replace: background and the lesion's organ."""
        return make_class_mask(classes, (self.background, *self.organ_class_ids))


class RenderOptions(Struct, frozen=True):
    """The resolved options for rendering every sample of a run."""

    border: str | float = "auto"
    interpolation: Interpolation = "linear"
    label_interpolation: Interpolation = "nearest"
    background: int = 0
    label_fill: int = 0  # the class id of a filled border
    swapped_classes: ClassPairs = ()  # the class ids to exchange in a mirrored sample
    mix: MixOptions | None = None
    ignore_class_id: int | None = None  # the class id of unlabelled voxels
    # Whether a border is filled where mirroring it would duplicate a labelled structure.
    avoid_mirrored_labels: bool = False
    renumber_mirrored_instances: bool = False  # whether instances in a mirrored border get new ids
    reconnect_thin_labels: bool = False  # whether thin structures are reconnected after resampling
    rater_masks: tuple[str, ...] = ()  # the names of the masks to which `swapped_classes` applies
    has_instances: bool = False  # whether the label values are the instances of one class
    version: RenderingVersion = RenderingVersion.CURRENT
