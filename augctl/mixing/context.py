"""The inputs to sampling one mix, and its rejection."""

from dataclasses import dataclass

from augctl.analysis.lesion_stats import LesionStats
from augctl.core.grid import Array
from augctl.core.keywords import LesionMode
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.mixing.lesion_reference import LesionReference


class RejectedMixError(Exception):
    """An attempt that gives no acceptable mix. The argument is a noun phrase, by which a run counts them."""


@dataclass(frozen=True, eq=False)
class MixContext:
    """A host, and a donor that is aligned with it."""

    host: LesionStats
    donor: LesionStats
    donor_id: str
    transform: Array  # 4 x 4, from the host's voxels to the donor's, in z, y, x order
    options: MixOptions
    host_case: Source  # The voxels of both cases are loaded only for alignment and placement.
    donor_case: Source
    harmonize: bool  # whether the donor's intensities are matched to the host's
    can_mirror: bool  # whether the donor may be mirrored
    retry_count: int  # the number of failed attempts with this donor for this sample
    # The factor on the limits of a plausible mix. It is above 1 once every donor has been rejected.
    leniency: float
    lesion_mode: LesionMode  # It is not "auto".
    reference: LesionReference | None  # None unless the mix is a fitted CarveMix
