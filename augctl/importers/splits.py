"""Carry the splits and the patients of SOURCE over, by the same evidence as in any other dataset."""

import re
from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

from augctl.core.errors import DataError
from augctl.core.notices import Notice
from augctl.core.remedies import Remedy
from augctl.discovery.description import Description
from augctl.discovery.layouts import names
from augctl.discovery.model import BY_TABLE, TEST, TRAIN, VAL, CaseFiles, Discovery, Split, make_single_label
from augctl.discovery.tree import FileTree
from augctl.importers.model import NIFTI, Export, Source, SourceCase
from augctl.io.formats import split_extension
from augctl.splits.lineage import Lineage, trace_lineage
from augctl.splits.resolve import resolve_splits


class CaseGroups(NamedTuple):
    splits: list[Split]
    patients: list[str]  # Equal values are one patient.
    notices: list[Notice]


def assign_groups(
    source: Source, export: Export, cases: Sequence[SourceCase], description: Description
) -> CaseGroups:
    """Return the split and the patient of each case, from its metadata, its path and SOURCE's tables."""
    case_files = [_build_case_files(case) for case in cases]
    stems = [case.id for case in case_files]
    if len(set(stems)) < len(stems):  # An id must be unique, and is otherwise what `patient` is matched with.
        case_files = [replace(case, id=split_extension(case.images[0])[0]) for case in case_files]
    if len({case.id for case in case_files}) < len(case_files):
        case_files = [replace(case, id=f"{case.id}/{index}") for index, case in enumerate(case_files)]
    documents = tuple(path for path in source.files if path not in export.used_files)
    # An expression suppresses the questions about patients, which DICOM's attributes answer.
    is_tagged = all(case.patient for case in cases) and not description.patient
    settings = replace(description, patient=".*") if is_tagged else description
    discovery = Discovery(source.root, "export", tuple(case_files), description=settings)
    try:
        resolved = resolve_splits(discovery, FileTree(source.root, documents), None, {})
    except DataError as error:
        raise _respell_remedies(error) from None
    patients = trace_lineage(resolved.cases, description.patient, Lineage({}, {}))
    patient_names = [
        case.patient if is_tagged else patients.all_patients[patients.get_origins(files.id)[0]]
        for case, files in zip(cases, resolved.cases, strict=True)
    ]
    notices = [*resolved.notices]
    if fold_sets := resolved.statements.fold_sets:
        notices.append(
            Notice(f"the folds of {fold_sets[0].name} are not carried over; add a fold column to cases.csv")
        )
    return CaseGroups([case.split for case in resolved.cases], patient_names, notices)


def _build_case_files(case: SourceCase) -> CaseFiles:
    """Return the case as if it were an image file of a dataset."""
    path = case.path if split_extension(case.path)[1] else f"{case.virtual_path}{NIFTI}"
    splits = case.split, names.infer_split(path)
    # COCO's train2017/ and val2017/ are splits, whereas a directory with a number is otherwise a patient.
    path = re.sub(
        r"(?<![^/])([^\W\d]+?)_?(?:19|20)\d\d/",
        lambda match: f"{match[1]}/" if names.parse_split(match[1]) else match[0],
        path,
    )
    split = next((split for split in (TEST, VAL) if split in splits), TRAIN)
    patient, evidence = (case.patient, BY_TABLE) if case.patient else (None, "")
    return CaseFiles(
        names.get_stem(path), (path,), make_single_label(path), (), patient, split, evidence=evidence
    )


def _respell_remedies(error: DataError) -> DataError:
    """Offer options where `convert` has them, because SOURCE is often read-only."""
    keywords = {"patient": "group_by", "ignored_tables": "exclude"}

    def respell_remedy(remedy: Remedy) -> Remedy:
        if remedy.entries and remedy.entries.keys() <= keywords.keys():
            return Remedy(
                remedy.text, options={keywords[key]: value for key, value in remedy.entries.items()}
            )
        return remedy

    remedies = list(map(respell_remedy, error.remedies))
    causes = [
        line for line in error.args if not any(line.startswith(remedy.text) for remedy in error.remedies)
    ]
    causes = [line.partition(f"; {error.remedies[0].text}")[0] if error.remedies else line for line in causes]
    if any(remedy.entries for remedy in remedies):
        remedies.append(Remedy("augctl.toml goes in SOURCE, or is passed as `dataset`"))
    return DataError(*causes, remedies=remedies)
