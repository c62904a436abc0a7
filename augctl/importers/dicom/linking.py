"""Link each RTSTRUCT and SEG to its series: by reference, or else by frame of reference."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from augctl.core.errors import DataError
from augctl.core.notices import Notice
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list
from augctl.importers.dicom.files import Instance
from augctl.importers.dicom.headers import FileHeader, LabelHeader
from augctl.importers.dicom.placement import LabelLink
from augctl.importers.dicom.selection import Series, make_series_remedies
from augctl.importers.dicom.volume import MAX_JITTER_MM
from augctl.importers.model import make_exclusion_remedy

type Links = dict[Series, list[LabelLink]]


@dataclass
class Linking:
    links: Links = field(default_factory=lambda: defaultdict(list))
    unpaired: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


class _SeriesIndex:
    def __init__(self, all_series: Sequence[Series]) -> None:
        self._by_key: dict[Instance | str, dict[Series, None]] = defaultdict(dict)
        for series in all_series:
            for item in series.stack.slices:
                for number in (0, item.frame_index + 1):
                    self._by_key[item.file.sop_uid, number][series] = None
            for keyword in ("SeriesInstanceUID", "FrameOfReferenceUID"):
                self._by_key[series.file.attributes.get(keyword, "")][series] = None

    def find_series(
        self, keys: Sequence[Instance | str], label: FileHeader, is_other_patient_allowed: bool
    ) -> list[Series]:
        """Return the series that `keys` refer to. An anonymizer may have given several patients one UID."""
        valid_keys = (key for key in keys if key and key[0])
        matches = list(dict.fromkeys(series for key in valid_keys for series in self._by_key.get(key, ())))
        own_matches = [
            series for series in matches if series.file.patient.casefold() == label.patient.casefold()
        ]
        return own_matches or (matches if is_other_patient_allowed else [])


def link_labels(
    labels: Sequence[FileHeader], all_series: Sequence[Series], selected: Collection[Series]
) -> Linking:
    """Link `labels` to the `selected` series.

    A label whose own series is absent or not selected goes to a selected one in its frame of reference.
    If its own is present, that one must have no label.
    """
    index, linking = _SeriesIndex(all_series), Linking()
    remaining, ambiguities = [], {}
    for file in labels:
        assert file.label
        drawn_on = index.find_series(file.label.instances, file, True)
        listed = index.find_series(file.label.listed_instances, file, True)
        referenced = drawn_on or listed or index.find_series(file.label.series_uids, file, True)
        if not (targets := [series for series in referenced if series in selected]):
            remaining.append((file, bool(referenced)))
        elif drawn_on or len(targets := _prefer_own_slices(file.label, targets)) == 1:
            for series in targets:
                linking.links[series].append(LabelLink(file.path, file.modality, True, len(referenced) > 1))
        else:
            ambiguities[file.path] = targets
    labelled, unselected_paths, indirect_paths = set(linking.links), [], []
    for file, has_own_series in remaining:
        assert file.label
        neighbours = index.find_series(
            file.label.frame_of_reference_uids, file, "PatientID" not in file.attributes
        )
        candidates = [series for series in neighbours if series in selected and not series.stack.is_auxiliary]
        if has_own_series:
            # The phases of a series differ in anatomy, so one's label does not fit another.
            own_uids = set(file.label.series_uids)
            candidates = [
                c
                for c in candidates
                if c not in labelled and c.file.attributes.get("SeriesInstanceUID") not in own_uids
            ]
        targets = _prefer_own_slices(file.label, candidates)
        if len(targets) > 1:
            ambiguities[file.path] = targets
        elif targets:
            linking.links[targets[0]].append(LabelLink(file.path, file.modality, False, False))
            indirect_paths.append(file.path)
        elif has_own_series or any(not series.stack.is_auxiliary for series in neighbours):
            unselected_paths.append(file.path)
        else:
            linking.unpaired.append(f"{file.path}: the series that this {file.modality} refers to is missing")
    if ambiguities:
        raise _make_ambiguity_error(ambiguities)
    for paths, outcome in (
        (indirect_paths, "placed by frame of reference"),
        (unselected_paths, "not used, as they belong to other series"),
    ):
        if paths:
            linking.notices.append(
                Notice(f"{format_count(len(paths), 'label file')} {outcome}: {format_list(paths, 3)}")
            )
    return linking


def _prefer_own_slices(label: LabelHeader, candidates: list[Series]) -> list[Series]:
    """Return the candidates on whose slices the label's planes lie, or all if there is none."""

    def has_planes(series: Series) -> bool:
        if not (label.points and (plane := series.stack.slices[0].frame.plane)):
            return False
        offsets = np.array([item.offset for item in series.stack.slices])
        points = np.array(label.points) @ plane.normal
        points = points[(points > offsets[0] - MAX_JITTER_MM) & (points < offsets[-1] + MAX_JITTER_MM)]
        return bool(len(points) and (np.abs(points[:, None] - offsets).min(axis=1) < MAX_JITTER_MM).all())

    return list(filter(has_planes, candidates)) or candidates


def _make_ambiguity_error(ambiguities: dict[str, list[Series]]) -> DataError:
    causes = [
        f"{path}: it does not refer to one series, and fits"
        f" {format_list(series.location for series in candidates)}"
        for path, candidates in ambiguities.items()
    ]
    remedies: list[Remedy] = make_series_remedies(next(iter(ambiguities.values())))
    return DataError(*causes, remedies=[*remedies, make_exclusion_remedy(ambiguities)])
