"""Check whether two cases can be mixed."""

from augctl.analysis.lesion_stats import LesionStats
from augctl.core.options import MixOptions
from augctl.core.strings import format_list
from augctl.dataset.case_profiles import CaseProfile, list_modalities


def find_mismatch(
    host: LesionStats, donor: LesionStats, profiles: tuple[CaseProfile, CaseProfile], options: MixOptions
) -> str | None:
    """Return what prevents mixing `host` with `donor`, as a predicate of both, or None."""
    if not len(host.body.tissue) == len(donor.body.tissue) > 0:
        return "differ in channels"
    if (host.grid.shape[0] == 1) != (donor.grid.shape[0] == 1):
        return "differ in dimensions"
    if options.exact:
        is_same_size = host.grid.shape == donor.grid.shape
        return None if is_same_size else "differ in size (drop `exact` to mix across grids)"
    first, second = profiles
    if indices := {*first.constant_channels} ^ {*second.constant_channels}:
        return f"differ in which channels are constant (channel {format_list(map(str, sorted(indices)))})"
    if first.cluster != second.cluster:
        names = sorted({"+".join(list_modalities(profile.acquisitions)) for profile in profiles})
        if len(names) > 1:
            return f"differ in modality ({' and '.join(names)})"
        return "differ in appearance (inspect lists the clusters)"
    tissue_pairs = zip(host.body.tissue, donor.body.tissue, strict=True)
    if any(first.is_hounsfield != second.is_hounsfield for first, second in tissue_pairs):
        return "differ in modality (only one is in Hounsfield units)"
    if not options.confine_to_tissue and _compute_polarity(host) * _compute_polarity(donor) < 0:
        return "differ in modality (bright-field and dark-field)"
    return None


def _compute_polarity(stats: LesionStats) -> float:
    """Return a positive value for bright objects on a dark background, and a negative one for the reverse."""
    return sum(
        tissue.labelled_median - tissue.unlabelled_median
        for tissue in stats.body.tissue
        if tissue.labelled_median is not None
    )
