"""What each case's images are: their acquisition, the channels that are constant, and the similar cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from augctl.analysis import appearance, modality
from augctl.analysis.case_analysis import CaseAnalysis
from augctl.analysis.modality import Acquisition, parse_acquisition
from augctl.core.grouping import group_by_key
from augctl.dataset.analysis import DatasetAnalysis
from augctl.discovery.model import TRAIN, CaseFiles
from augctl.splits.lineage import Lineage


@dataclass(frozen=True)
class CaseProfile:
    acquisitions: tuple[Acquisition, ...]  # one for each of `Case.images`
    constant_channels: tuple[int, ...]  # indices in `ImageStats.channels`, usually of what was not acquired
    # The cases of a cluster have equal acquisitions and constant channels, and look alike. 0 is the largest.
    cluster: int


def build_case_profiles(
    cases: Sequence[CaseFiles], analysis: DatasetAnalysis, lineage: Lineage
) -> dict[str, CaseProfile]:
    """Return the profile of each of `cases` that was analyzed, by id. Training cases define the clusters."""
    analyses, acquisitions = analysis.cases, resolve_acquisitions(cases, analysis)

    def get_group_key(case: CaseFiles) -> object:
        return list_modalities(acquisitions[case.id]), analyses[case.id].constant_channels

    clusters: list[list[str]] = []
    for group in group_by_key((case for case in cases if case.id in analyses), get_group_key).values():
        features = np.array([analyses[case.id].texture for case in group], float)
        patient_ids = np.array([min(lineage.get_group_ids(lineage.get_origins(case.id))) for case in group])
        # Negative cases define no cluster, as it would have no donor.
        is_reference = np.array(
            [case.split == TRAIN and bool(analyses[case.id].stats.label_extent) for case in group]
        )
        for indices in appearance.cluster_features(features, patient_ids, is_reference):
            clusters.append([group[index].id for index in indices])
    clusters.sort(key=lambda case_ids: (-len(case_ids), case_ids))
    return {
        case_id: CaseProfile(acquisitions[case_id], analyses[case_id].constant_channels, cluster)
        for cluster, case_ids in enumerate(clusters)
        for case_id in case_ids
    }


def list_modalities(acquisitions: Sequence[Acquisition]) -> tuple[str, ...]:
    """Return the distinct modalities of a case's images. A series has one, whatever its frame count.

    MRI without a sequence equals an unknown modality, as `MR` in one name may be a patient's initials.
    """
    names = (item.sequence or (item.technique if item.technique != "MRI" else None) for item in acquisitions)
    return tuple(dict.fromkeys(name or "other" for name in names))


def resolve_acquisitions(
    cases: Sequence[CaseFiles], analysis: DatasetAnalysis
) -> dict[str, tuple[Acquisition, ...]]:
    """Return, by case id, the acquisition of each image. Each is judged beside that image of other cases."""
    analyses = {case.id: analysis.cases[case.id] for case in cases if case.id in analysis.cases}
    acquisitions: dict[str, list[Acquisition]] = {case_id: [] for case_id in analyses}
    for index in range(max((len(case.images) for case in analyses.values()), default=0)):
        analyses = {case_id: case for case_id, case in analyses.items() if index < len(case.images)}
        for case_id, acquisition in _resolve_image(analyses, index).items():
            acquisitions[case_id].append(acquisition)
    return {case_id: tuple(items) for case_id, items in acquisitions.items()}


def _resolve_image(analyses: Mapping[str, CaseAnalysis], index: int) -> dict[str, Acquisition]:
    """A sidecar overrules the voxels, which overrule a path, which overrules the name of the channel."""
    images = {case_id: case.images[index] for case_id, case in analyses.items()}
    channels = {
        case_id: case.stats.image_stats.channels[images[case_id].channel_index]
        for case_id, case in analyses.items()
    }
    ct_ids = [case_id for case_id, image in images.items() if image.has_ct_intensities]
    has_cropped_ct = any(not modality.has_air(channels[case_id]) for case_id in ct_ids)
    # A word that every path has, or that CT has too, such as initials or the `t1` of a visit, shows nothing.
    named_techniques = {image.named.technique for image in images.values()}
    misleading = {images[case_id].named.technique for case_id in ct_ids} - {"CT"}
    if len(named_techniques) == 1:
        misleading = named_techniques

    def resolve_case(case_id: str) -> Acquisition:
        image, channel = images[case_id], channels[case_id]
        named = Acquisition(image.named.technique, image.named.sequence)
        if image.named.is_stated and not (ct_ids and named_techniques == {"CT"}):
            return named
        if image.has_ct_intensities:
            return Acquisition("CT")
        if named.technique and named.technique not in misleading:
            return named
        if ct_ids and modality.can_be_ct(channel, has_cropped_ct):
            return Acquisition("CT")
        declared = parse_acquisition(image.channel_name)
        specified = Acquisition("CT" if channel.modality == "ct" else None)
        for candidate in (declared, named, specified):
            if candidate.technique and not (ct_ids and candidate.technique == "CT"):
                return candidate
        return Acquisition("colour" if image.is_colour else None)

    return {case_id: resolve_case(case_id) for case_id in images}
