"""Read each split in OUT as a training framework would, and check it against the lineage for leakage."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import replace

from augctl.core.errors import DataError
from augctl.core.strings import format_list
from augctl.discovery.description import Description
from augctl.discovery.layouts.dataset_json import TRAINING_KEY, is_decathlon
from augctl.discovery.layouts.names import TRAINVAL
from augctl.discovery.model import TEST, TRAIN, VAL, CaseFiles
from augctl.discovery.tree import DATASET_FILE, SPLITS_FILE
from augctl.splits.case_index import CaseIndex
from augctl.splits.datalists import is_split_by_reader
from augctl.splits.documents import scan_documents, select_documents
from augctl.splits.folds import parse_splits, split_by_index
from augctl.splits.lineage import Lineage
from augctl.splits.patients import group_by_link
from augctl.splits.statements import FoldSet, Splits, SplitStatements, collect_statements
from augctl.splits.table_groups import read_group_links


def find_leaks(
    paths: Collection[str],
    read_content: Callable[[str], bytes],
    cases: Sequence[CaseFiles],
    lineage: Lineage,
    description: Description,
    use_table_groups: bool = False,
) -> Iterator[tuple[str, str]]:
    """Yield the document path and a message for each leak. The path is empty if no document is at fault.

    `paths` are the files other than images and labels. With `use_table_groups`, the patients in the tables
    are also used, because an earlier release may have missed them.
    """
    patients = lineage.all_patients
    patient_names = {case.id: [patients.get(lineage.get_origins(case.id)[0], "")] for case in cases}
    index = CaseIndex(cases)
    index.add_patient_names(patient_names)
    documents = select_documents([*paths, *(path for case in cases for path in case.files)], description)
    scan = scan_documents(documents, read_content, index, description)
    statements = collect_statements(scan.tables, cases)
    if use_table_groups:
        links = read_group_links(scan.tables)
        groups = map(tuple, group_by_link({name: links[name] for name in links.keys() & patients}).values())
        lineage = replace(lineage, near_duplicates=(*lineage.near_duplicates, *groups))
    if SPLITS_FILE in paths:
        try:
            splits = parse_splits(SPLITS_FILE, read_content(SPLITS_FILE))
            yield from ((SPLITS_FILE, message) for message in _check_folds(SPLITS_FILE, splits, lineage))
        except DataError as error:
            yield SPLITS_FILE, str(error)
    for fold_set in statements.fold_sets:
        for message in _check_fold_set(fold_set, lineage):
            yield from ((path, message) for path in fold_set.paths or ("",))
    yield from _check_held_out(statements, lineage, description)
    yield from _check_datalists(statements, cases, lineage)
    if leaking_ids := lineage.list_excluded_for_leakage():
        yield "", f"the held-out split leaks: {format_list(leaking_ids)} share a patient or an image with it"


def _list_related(case_ids: Collection[str], other_ids: Collection[str], lineage: Lineage) -> list[str]:
    """Return the `case_ids` with an origin that is in the same group as an origin of `other_ids`."""
    other_groups = lineage.get_group_ids(lineage.collect_origins(other_ids))
    origins = {case_id: lineage.get_origins(case_id) for case_id in case_ids}
    related = {members for members in {*origins.values()} if lineage.get_group_ids(members) & other_groups}
    return [case_id for case_id, case_origins in origins.items() if case_origins in related]


def _list_samples(case_ids: Collection[str], lineage: Lineage) -> list[str]:
    return [case_id for case_id in case_ids if lineage.get_origins(case_id) != (case_id,)]


def _check_folds(
    document_name: str, splits: Splits, lineage: Lineage, allows_samples: bool = False
) -> Iterator[str]:
    for fold_index, fold in enumerate(splits):
        prefix = f"fold {fold_index} leaks: it"
        if not allows_samples and (samples := _list_samples(fold[VAL], lineage)):
            yield f"{prefix} validates on the samples {format_list(samples)} ({document_name})"
        if leaking_ids := _list_related(fold[TRAIN], [*fold[VAL], *fold.get(TEST, ())], lineage):
            yield (
                f"{prefix} trains on {format_list(leaking_ids)}, from patients or near-duplicates"
                f" that it validates or tests on ({document_name})"
            )
        if held_out := [case_id for case_id in fold[TRAIN] if case_id in lineage.held_out]:
            yield f"{prefix} trains on {format_list(held_out)}, which are held out ({document_name})"


def _check_fold_set(fold_set: FoldSet, lineage: Lineage) -> Iterator[str]:
    indices = {name: index for name, index in fold_set.indices.items() if name not in lineage.held_out}
    if fold_set.is_from_directories:  # Runs move no files, so only a mix can introduce a leak.
        origins = {case_id: lineage.origins.get(case_id, ()) for case_id in indices}
        if mixes := [
            case_id
            for case_id, index in indices.items()
            if {indices.get(origin, index) for origin in origins[case_id]} != {index}
        ]:
            yield f"the fold directories leak: {format_list(mixes)} have a donor from another fold"
        return
    fold_count = 1 + max(indices.values(), default=-1)
    splits = fold_set.splits or [split_by_index(indices, indices, index) for index in range(fold_count)]
    yield from _check_folds(fold_set.name, splits, lineage, allows_samples=fold_set.inherits_folds)


def _check_held_out(
    statements: SplitStatements, lineage: Lineage, description: Description
) -> Iterator[tuple[str, str]]:
    """Yield leaks between splits. Readers train on each row that its own document does not hold out."""
    training_by_path: dict[str, dict[str, str]] = defaultdict(dict)
    held_out_by_path: dict[str, set[str]] = defaultdict(set)
    for split_field in statements.non_fold_fields:
        for case_id, split in split_field.list_cases():
            if split in (TRAIN, TRAINVAL):
                training_by_path[split_field.table.path][case_id] = split
            elif split in (VAL, TEST) or not description.training:
                held_out_by_path[split_field.table.path].add(case_id)
    for path, case_ids in held_out_by_path.items():
        if leaking_ids := _list_related(lineage.origins, case_ids, lineage):
            listing = format_list(leaking_ids)
            yield path, f"{path} leaks: it holds out the patients of the training cases {listing}"
    evaluated_ids = set(lineage.held_out).union(*held_out_by_path.values())
    for path, splits in training_by_path.items():
        trained_ids = [name for name, split in splits.items() if split == TRAIN or name not in evaluated_ids]
        if leaking_ids := _list_related(trained_ids, evaluated_ids, lineage):
            listing = format_list(leaking_ids)
            yield path, f"{path} leaks: it trains on {listing}, from held-out patients or images"


def _check_datalists(
    statements: SplitStatements, cases: Sequence[CaseFiles], lineage: Lineage
) -> Iterator[tuple[str, str]]:
    for table in statements.tables:
        if table.table.keys != (TRAINING_KEY,):
            continue
        samples = _list_samples([case_id for ids in table.case_ids for case_id in ids], lineage)
        if samples and is_split_by_reader(table.file.json_value):
            reason = f"MONAI validates on part of '{TRAINING_KEY}'"
            yield table.path, f"{table.path} leaks: {reason}, which lists {format_list(samples)}"
        if table.path.lower() == DATASET_FILE and is_decathlon(table.file.json_value):
            converted_ids = [case.id for case in cases if case.images[0].startswith("imagesTr/")]
            if samples := _list_samples(converted_ids, lineage):
                reason = "nnU-Net's converter splits it at random, and it contains the samples"
                yield table.path, f"imagesTr/ leaks: {reason} {format_list(samples)}"
