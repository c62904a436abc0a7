"""The CarveMix step. A fitted one records each of its decisions, so applying it depends on no inference."""

from collections.abc import Sequence

from msgspec import Struct

from augctl.core.errors import CaseError
from augctl.core.grid import Box, Shape, reverse_axes, to_triple
from augctl.core.step import MatrixRows, MixStep

type Interval = tuple[float | None, float | None]  # in the host's real units; None is unbounded


class LesionLocation(Struct, frozen=True, forbid_unknown_fields=True):
    """One lesion of a case: the lesion voxels from `start` to `stop` that are connected to one of `seeds`."""

    start: Shape
    stop: Shape
    seeds: tuple[Shape, ...]
    context_mm: float  # the distance from the lesion within which the case's voxels are used

    @property
    def box(self) -> Box:
        return to_triple(reverse_axes(self.start)), to_triple(reverse_axes(self.stop))


class Replacement(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A lesion of the host, which is filled with the tissue around it before the donor's is pasted."""

    lesion: LesionLocation
    rim_mm: float  # the width of its unlabelled rim, which is filled too
    classes: tuple[int, ...]  # of the voxels that are copied into it
    values: tuple[Interval, ...]  # the range of those voxels in each channel
    # It includes the unlabelled voxels within `halo_mm` that are in `halo_values` and connected to it.
    halo_mm: float = 0
    halo_values: tuple[Interval, ...] = ()


class TissueRule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How one channel decides which voxels of the host a fitted mix changes."""

    values: Interval  # Voxels outside this range are preserved.
    tolerance: float | None  # The margin is not blended where the two cases differ by more.
    # In CT, bone within a replaced lesion is preserved, and air in the donor's lesion replaces only air.
    is_ct: bool = False
    white: float | None = None  # If set, a gain scales the odds v / (white - v), so that nothing is clipped.


class PlacedComponent(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One lesion of a fitted mix. `transform` and `intensity` are as in `MixStep`."""

    transform: MatrixRows
    intensity: Sequence[tuple[float, float]]
    lesion: LesionLocation | None = None  # in the donor
    # The donor fades out over `margin_mm` from its lesion, and the first `rim_mm` of that belong to the
    # lesion's blurred edge. Both are lengths in the donor.
    margin_mm: float = 0
    rim_mm: float = 0
    classes: tuple[int, ...] = ()  # the host's classes that it may cover
    replaces: Replacement | None = None
    piece: int | None = None  # Release 0.2.0 records this index instead of the five keys above.


class CarveMix(MixStep, frozen=True, tag="carvemix"):
    # Without `pieces`, the mix mask is the voxels whose signed distance from the lesion is at most this.
    # With `pieces`, their margins were derived from it.
    lambda_mm: float
    pieces: Sequence[PlacedComponent] = ()  # the lesions of a fitted mix
    tissue: Sequence[TissueRule] = ()  # one for each channel; absent from release 0.2.0's fitted mixes


def make_step_error(field: str, value: object, expectation: str) -> CaseError:
    """Return the error for a step that does not fit its cases' voxels, as in an edited manifest."""
    return CaseError(f"carvemix step: {field} is {value!r}, expected {expectation}; restore the manifest")
