"""Check that the channels and the spacing of each case agree with those of the others."""

from collections import Counter
from collections.abc import Iterator

from augctl.core.errors import UsageError
from augctl.core.notices import Notice
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list
from augctl.dataset.analysis import DatasetAnalysis
from augctl.dataset.case_patterns import make_skip_entry
from augctl.dataset.inventory import Inventory
from augctl.dataset.modality_checks import check_modalities
from augctl.dataset.spacing_checks import check_spacing
from augctl.discovery.model import CaseFiles, list_training_cases


def check_channels(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem | Notice]:
    if mismatches := list(_check_channel_count(inventory, analysis)):
        yield from mismatches
    else:
        _validate_channel_names(inventory, analysis)
        yield from check_modalities(inventory, analysis, needs_name=False)
    yield from _report_constant_channels(analysis)
    yield from check_spacing(inventory, analysis)


def _validate_channel_names(inventory: Inventory, analysis: DatasetAnalysis) -> None:
    names = inventory.discovery.description.channel_names
    if not (names and analysis.cases) or analysis.labels.is_series:
        return
    storages = [case.storage for case in analysis.cases.values()]
    counts = [max(storage.count_channels(flag) for storage in storages) for flag in (False, True)]
    if len(names) not in counts:
        raise UsageError(
            f"channel_names: expected {format_count(counts[0], 'name')}, one for each channel or colour,"
            f" found {len(names)}"
        )


def _report_constant_channels(analysis: DatasetAnalysis) -> Iterator[Notice]:
    """Report each channel that is constant in some cases. A colour band may be so in an ordinary image."""
    ids_by_channel: dict[tuple[int, str], list[str]] = {}
    for case in analysis.cases.values():
        channels = case.stats.image_stats.channels
        stops = [*(image.channel_index for image in case.images[1:]), len(channels)]
        for image, stop in zip(case.images, stops, strict=True):
            if stop - image.channel_index == 1 and image.channel_index in case.constant_channels:
                ids_by_channel.setdefault((image.channel_index, image.channel_name), []).append(case.stats.id)
    for (index, name), case_ids in sorted(ids_by_channel.items()):
        channel = f"channel {index} ({name})" if name else f"channel {index}"
        yield Notice(f"{channel} is constant, as if it was not acquired, in {format_list(case_ids)}")


def _check_channel_count(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem]:
    """Sizes and data types may differ between training cases, but the channels must be the same ones.

    A sole channel may have several names, such as MR sequences. `check_modalities` compares those.
    """

    def get_channels(case: CaseFiles) -> tuple[int, tuple[str, ...]]:
        files = analysis.cases[case.id].storage.images
        names = case.channel_names if len(case.channel_names) == len(case.images) > 1 else ()
        channel_count = len(files) if is_series else sum(file.frame_count for file in files)
        return channel_count, tuple(name.lower() for name in names)

    is_series = analysis.labels.is_series
    cases = [case for case in list_training_cases(inventory.cases) if case.id in analysis.cases]
    if not cases:
        return
    channels = list(map(get_channels, cases))
    frequencies = Counter(channel_count for channel_count, _ in channels)
    expected_count = max(frequencies, key=lambda channel_count: (frequencies[channel_count], channel_count))
    [(expected, _)] = Counter(item for item in channels if item[0] == expected_count).most_common(1)
    mismatched_ids = {case.id for case, actual in zip(cases, channels, strict=True) if actual != expected}
    if not mismatched_ids:
        return
    remedies = (
        Remedy("add the missing channels"),
        Remedy("to go on without those cases", make_skip_entry(mismatched_ids, inventory)),
    )
    for case, actual in zip(cases, channels, strict=True):
        if actual != expected:
            cause = (
                f"its case has {format_count(actual[0], 'channel')} ({format_list(case.images)}),"
                f" but other cases have {format_list(expected[1]) or expected_count}"
            )
            yield Problem(case.images[:1], cause, ProblemType.CHANNEL_MISMATCH, remedies, case.id)
