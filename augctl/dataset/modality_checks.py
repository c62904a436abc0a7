"""Find a channel that has several modalities, to which one name would give one normalization."""

from collections.abc import Iterator

from augctl.analysis.modality import Technique, parse_acquisition
from augctl.core.grouping import group_by_key
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list
from augctl.dataset.analysis import DatasetAnalysis
from augctl.dataset.case_patterns import make_skip_entry
from augctl.dataset.case_profiles import resolve_acquisitions
from augctl.dataset.inventory import Inventory
from augctl.discovery.model import TRAIN, CaseFiles

NEUTRAL_NAME = "image"  # nnU-Net z-scores each image of a channel whose name it does not know.
type CasesByTechnique = dict[Technique | None, list[CaseFiles]]


def group_by_technique(inventory: Inventory, analysis: DatasetAnalysis) -> list[CasesByTechnique]:
    """Return the cases of each technique for each channel, or nothing if any image has several bands.

    The technique None is known not to be CT. Cases whose technique is unknown, or whose channel is constant,
    are omitted.
    """
    analyses = analysis.cases
    cases = [case for case in inventory.cases if case.id in analyses]
    if not cases or any(file.band_count > 1 for case in analyses.values() for file in case.storage.images):
        return []
    acquisitions = resolve_acquisitions(cases, analysis)
    channel_count = 1 if analysis.labels.is_series else min(map(len, acquisitions.values()))

    def group_channel(index: int) -> CasesByTechnique:
        acquired = [case for case in cases if index not in analyses[case.id].constant_channels]
        groups = group_by_key(acquired, lambda case: acquisitions[case.id][index].technique)
        has_ct = any(analyses[case.id].images[index].has_ct_intensities for case in acquired)
        return {key: group for key, group in groups.items() if key != "colour" and (key or has_ct)}

    return list(map(group_channel, range(channel_count)))


def check_modalities(inventory: Inventory, analysis: DatasetAnalysis, needs_name: bool) -> Iterator[Problem]:
    """Yield a problem for each channel of several modalities that is declared under the name of one.

    With `needs_name`, so it does for such a channel that has no declared name.
    """
    description, metadata = inventory.discovery.description, inventory.discovery.metadata
    is_declared = bool(description.channel_names or metadata.get("channel_names") or metadata.get("modality"))
    if not (is_declared or needs_name) or (description.channel_names and description.modality):
        return
    channels = group_by_technique(inventory, analysis)
    names = list(inventory.cases[0].channel_names)
    if len(names) != len(channels):
        names = [f"channel_{index}" for index in range(len(channels))]
    mixed_indices = [index for index, groups in enumerate(channels) if len(groups) > 1]

    def rename_channels(index: int, name: str) -> dict[str, list[str]]:
        renamed = dict.fromkeys(mixed_indices, NEUTRAL_NAME) | {index: name}
        return {"channel_names": [renamed.get(position, old) for position, old in enumerate(names)]}

    for index in mixed_indices:
        groups = dict(sorted(channels[index].items(), key=lambda item: -len(item[1])))
        if is_declared and not parse_acquisition(names[index]).technique:
            continue
        remedies = []
        for technique, cases in groups.items():
            if any(case.split == TRAIN for case in cases):
                other_ids = {case.id for case in inventory.cases} - {case.id for case in cases}
                entries = make_skip_entry(other_ids, inventory)
                if is_declared or description.modality:
                    entries |= rename_channels(index, technique or NEUTRAL_NAME)
                remedies.append(Remedy(f"to keep only {technique or 'those that are not CT'}", entries))
        text = "to keep all under a neutral name, by which nnU-Net z-scores each image"
        remedies.append(Remedy(text, rename_channels(index, NEUTRAL_NAME)))
        if groups.keys() == {"CT", None} and len(channels) == 1:
            remedies.append(Remedy("if all are CT", {"modality": "ct", "channel_names": ["CT"]}))
        counts = "; ".join(
            f"{technique or 'not CT in Hounsfield units'} in {len(cases):,}"
            f" ({format_list((case.id for case in cases), 2)})"
            for technique, cases in groups.items()
        )
        reason = f"is named {names[index]}, but" if is_declared else "needs one name for nnU-Net, but"
        cause = f"channel {index} {reason} its modality differs between cases: {counts}"
        yield Problem(("",), cause, ProblemType.MIXED_MODALITIES, tuple(remedies))
        return  # Its remedies name the other mixed channels too.
