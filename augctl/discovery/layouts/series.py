"""Split a labelled 4D series into a case for each frame, which is the only form that nnU-Net accepts."""

from collections.abc import Sequence
from contextlib import suppress
from copy import replace

from augctl.core.case import list_frame_labels
from augctl.core.errors import DataError
from augctl.core.options import DecodeOptions
from augctl.discovery.model import BY_NAMES, CaseFiles, list_training_cases
from augctl.discovery.tree import FileTree
from augctl.io import formats
from augctl.io.case_files import HashedFiles
from augctl.io.case_reader import read_labels


def split_series(cases: Sequence[CaseFiles], tree: FileTree) -> dict[str, list[CaseFiles]]:
    """Return, by case id, a case for each frame whose label is not empty, or else the case itself."""
    with suppress(DataError):  # The analysis reports a damaged file.
        first_label = next((case.label for case in list_training_cases(cases) if case.label), None)
        if not first_label or formats.read_header(tree.root / first_label).frame_count == 1:
            return {case.id: [case] for case in cases}
    return {case.id: _list_labelled_frames(case, tree) or [case] for case in cases}


def _list_labelled_frames(case: CaseFiles, tree: FileTree) -> list[CaseFiles]:
    labels = []
    with suppress(DataError):
        files = HashedFiles(case.images, case.labels, options=DecodeOptions((), trust_label_grid=True))
        labels = list_frame_labels(read_labels(tree.root, files, tree.caches).case.labels)
    patient, evidence = case.patient or case.id, case.evidence or BY_NAMES
    return [
        replace(case, id=f"{case.id}_frame{index:03}", frame=index, patient=patient, evidence=evidence)
        for index, label in enumerate(labels)
        if label.any()
    ]
