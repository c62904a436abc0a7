"""The channels of an nnU-Net dataset: how many there are, and their names, which select a normalization."""

from collections.abc import Sequence

from augctl.core.errors import DataError
from augctl.core.grouping import group_by_key
from augctl.core.notices import Notice, WarningNotice
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list
from augctl.dataset.case_patterns import make_skip_entry
from augctl.dataset.modality_checks import group_by_technique
from augctl.dataset.model import Dataset

COLOURS = ("R", "G", "B")
# nnU-Net selects a normalization by these channel names, as it does by "CT".
NORMALIZATIONS = ("nonorm", "zscore", "rescale_to_0_1", "rgb_to_0_1")


def plan_channels(dataset: Dataset, is_png: bool) -> tuple[int, bool, list[Notice]]:
    """Return the channel count, whether the channels share one RGB file, and any notice about alpha."""
    storages = dataset.storage
    ids_by_count = group_by_key(storages, lambda case_id: storages[case_id].count_channels())
    files = [storage.images for storage in storages.values()]
    is_one_byte_file = all(
        len(case) == case[0].frame_count == 1 and case[0].dtype == "uint8" for case in files
    )
    is_colour = is_png and is_one_byte_file and ids_by_count.keys() in ({3}, {1, 3})
    if len(ids_by_count) > 1 and not is_colour:
        training_ids = {case.id for case in dataset.training_cases}
        remedies = [Remedy("convert them to one count")]
        for count, case_ids in ids_by_count.items():
            if not training_ids.isdisjoint(case_ids):
                entries = make_skip_entry(storages.keys() - case_ids, dataset.inventory)
                remedies.append(Remedy(f"to keep only those with {count}", entries))
        raise DataError(
            f"{dataset.root}: its cases have {format_list(sorted(ids_by_count))} channels,"
            " but nnU-Net needs the same channel count in every case",
            remedies=remedies,
        )
    return _plan_alpha(dataset, max(ids_by_count), is_colour)


def _plan_alpha(dataset: Dataset, channel_count: int, is_colour: bool) -> tuple[int, bool, list[Notice]]:
    """Keep or drop alpha bands. One that varies may be a further channel, transparency, or the label."""
    analyses = [dataset.analysis.cases[case_id] for case_id in dataset.stats]
    varying_ids = [case.stats.id for case in analyses if case.has_varying_alpha]
    full_counts = {case.storage.count_channels(include_alpha=True) for case in analyses}
    names, full_count = dataset.training_cases[0].channel_names, max(full_counts)
    can_keep = len(full_counts) == 1 and full_count > channel_count
    described_count = len(dataset.description.channel_names)
    if can_keep and len(names) == full_count and (varying_ids or described_count):
        return full_count, False, []
    if not varying_ids or described_count == channel_count:
        return channel_count, is_colour, []
    cause = (
        f"the alpha band varies in {format_count(len(varying_ids), 'case')} ({format_list(varying_ids, 3)})"
    )
    # Where the other cases are opaque or have no alpha, it is transparency.
    if not can_keep or 2 * len(varying_ids) <= len(analyses):
        hint = f"; to keep it, give `channel_names` {full_count} names" if can_keep else ""
        return channel_count, is_colour, [WarningNotice(f"{cause}, and is dropped as transparency{hint}")]
    names = tuple(choose_channel_names(dataset, channel_count, is_colour))
    numbered_names = [f"channel_{index}" for index in range(full_count)]
    raise DataError(
        f"{dataset.root}: {cause}, and nnU-Net has no transparency",
        remedies=[
            Remedy(
                "if it is a channel, which images have at inference too", {"channel_names": numbered_names}
            ),
            Remedy("to drop it", {"channel_names": list(names)}),
        ],
    )


def choose_channel_names(dataset: Dataset, channel_count: int, is_colour: bool) -> Sequence[str]:
    """nnU-Net selects a channel's normalization by its name, so a name that was chosen for that is kept."""
    case = dataset.training_cases[0]
    names, files = case.channel_names, dataset.storage[case.id].images
    if len(names) == channel_count + 1 and files[-1].has_alpha:
        names = names[:-1]
    is_chosen = dataset.description.channel_names or "channel_names" in dataset.inventory.discovery.metadata
    if len(names) == 1 and (is_chosen or names[0].lower() in NORMALIZATIONS):
        names *= channel_count  # One name stood for all of a file's colours or frames.
    if len(names) == channel_count and is_chosen:
        return names
    if is_colour and len(names) != channel_count:
        return COLOURS
    if len(names) != channel_count or any(other.channel_names != names for other in dataset.training_cases):
        names = ("",) * channel_count
    channels = group_by_technique(dataset.inventory, dataset.analysis)

    def choose_name(index: int, name: str) -> str:
        groups = channels[index] if len(channels) == channel_count else {}
        technique = next(iter(groups)) if len(groups) == 1 else None
        stats = (stats.image_stats.channels[index : index + 1] for stats in dataset.training_stats)
        ct_count = sum(channel.modality == "ct" for channels in stats for channel in channels)
        # A technique that only a few paths name is not that of the channel.
        is_common = 2 * sum(map(len, groups.values())) > len(dataset.training_stats)
        is_ct = 2 * ct_count > len(dataset.training_stats) or (technique == "CT" and ct_count and is_common)
        if is_ct and len(groups) < 2 and name.lower() not in NORMALIZATIONS:
            return "CT"
        return name or (technique if technique in ("MRI", "PET") and is_common else f"channel_{index}")

    return [choose_name(index, name) for index, name in enumerate(names)]
