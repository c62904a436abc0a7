"""List and hash the files of DATA. That is enough to detect that OUT is up to date, with no analysis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from augctl.core.errors import DataError, UsageError
from augctl.core.notices import Notice
from augctl.core.problems import Problem, ProblemType, format_problem
from augctl.core.strings import format_count, format_list
from augctl.dataset.case_settings import apply_case_settings
from augctl.dataset.label_assignment import assign_labels, choose_blank_models
from augctl.dataset.unpaired import add_unpaired_remedies
from augctl.discovery.description import Description
from augctl.discovery.layouts import other_files, role_detection
from augctl.discovery.layouts.series import split_series
from augctl.discovery.merged_labels import merge_label_files
from augctl.discovery.model import TEST, TRAIN, CaseFiles, Discovery, Role, Split, list_training_cases
from augctl.discovery.search import discover_cases
from augctl.discovery.tree import (
    MAX_LFS_POINTER_SIZE,
    SPLITS_FILE,
    FileTree,
    check_not_lfs_pointers,
    get_data_root,
    scan_tree,
)
from augctl.io import formats
from augctl.io.hashing import Digest, hash_files
from augctl.parallel.pool import Pool
from augctl.splits.case_selection import CaseSelection, omit_skipped_cases, select_listed_cases
from augctl.splits.documents import select_documents
from augctl.splits.lineage import Lineage, trace_lineage
from augctl.splits.redaction import Redaction, redact_documents
from augctl.splits.resolve import ResolvedSplits, resolve_splits
from augctl.splits.rewriting import list_rewritable_tables
from augctl.splits.statements import FoldSet, SplitStatements


@dataclass(frozen=True)
class Selection:
    """The user's options that select the cases of DATA."""

    description: Description
    pairs: Path | None = None
    cases: Path | None = None
    skip_unpaired: bool = False
    splits: Path | None = None
    by_frame: bool = False  # whether each frame of a series becomes a case


@dataclass(frozen=True)
class Provenance:
    """What DATA's own manifest records, if augctl wrote DATA."""

    lineage: Lineage = field(default_factory=lambda: Lineage({}, {}))  # with training cases by label path
    roles: Mapping[str, tuple[Role, str]] = field(default_factory=dict)  # by path, with the file's name
    splits: Mapping[str, Split] = field(default_factory=dict)  # by the path of a case's first image


@dataclass(frozen=True)
class InputFiles:
    """The files that a run reads. Paths are relative to DATA."""

    digests: dict[str, Digest]  # by path
    case_hashes: dict[str, dict[str, str]]  # by case id, the SHA-256 of each file that it is decoded from
    errors: dict[str, str]  # by the id of a case, or the path of a held-out image, that cannot be hashed


@dataclass(frozen=True)
class Inventory:
    discovery: Discovery
    cases: tuple[CaseFiles, ...]  # the selected ones, with their splits, patients and sidecars
    lineage: Lineage  # Near-duplicates need the voxels, so it has only those of `Provenance`.
    # Held-out images that are not cases of this run. Their patients and near-duplicates are held out too.
    other_held_out: tuple[CaseFiles, ...]
    held_out_images: tuple[str, ...]  # held-out files that belong to no case, and are copied to OUT
    statements: SplitStatements
    fold_sets: tuple[FoldSet, ...]
    has_chosen_folds: bool  # whether the first of `fold_sets` overrules the others
    other_paths: tuple[str, ...]  # all files that belong to no case, except the unpaired ones
    rewritten_paths: frozenset[str]  # the files of DATA that OUT has in a rewritten form
    redaction: Redaction
    inputs: InputFiles
    unpaired: tuple[Problem, ...]
    notices: tuple[Notice, ...]


def scan_dataset(
    data: Path, selection: Selection, provenance: Provenance, pool: Pool, out: Path | None = None
) -> Inventory:
    """Discover the cases of `data`, split them and hash their files. `out` is not searched."""
    if data.is_file() and formats.split_extension(data.name)[1]:
        raise UsageError(f"{data} is an image file; DATA must be a directory of images and labels")
    tree = scan_tree(get_data_root(data), out, pool.caches)
    pairs_path = data if data.is_file() else selection.pairs
    try:
        discovery = discover_cases(tree, selection.description, pairs_path, provenance.roles)
    except DataError:
        # A pointer makes discovery fail for other apparent reasons.
        documents = list(filter(other_files.DOCUMENT_PATTERN.fullmatch, tree.files))
        check_not_lfs_pointers(tree.root, [*tree.images, *documents])
        raise
    discovery = assign_labels(merge_label_files(discovery), tree)
    splits_path = selection.splits or (tree.root / name if (name := tree.find_file(SPLITS_FILE)) else None)
    resolved = resolve_splits(discovery, tree, splits_path, provenance.splits)

    cases, unpaired = _separate_unpaired(discovery, resolved)
    cases = apply_case_settings(other_files.attach_sidecars(cases, tree), selection.description)
    other_listing = other_files.list_other_files(cases, tree, discovery.layout)
    notices = [*resolved.notices, *other_listing.notices]
    selected = CaseSelection(cases, [*resolved.held_out_images, *other_listing.held_out_images], unpaired)
    if selection.cases:
        selected = select_listed_cases(selected, selection.cases, tree.root)
    if selection.description.skipped_cases:
        selected = omit_skipped_cases(selected, selection.description.skipped_cases)
    if selection.description.negative_cases:
        selected = selected._replace(cases=choose_blank_models(selected.cases))
    unpaired_paths = {path for problem in selected.unpaired for path in problem.paths}
    if selected.unpaired and selection.skip_unpaired:
        examples = format_list(map(format_problem, selected.unpaired), 3)
        notices.append(Notice(f"skipped {format_count(len(selected.unpaired), 'unpaired file')}: {examples}"))
    fold_sets = resolved.statements.fold_sets
    if selection.by_frame:
        selected, fold_sets = _split_series(selected, fold_sets, tree)
        if any(case.frame is not None for case in selected.cases):
            text = "each labelled frame of a series becomes a separate case, because nnU-Net has no series"
            notices.append(Notice(text))

    other_held_out = _list_other_held_out(selected)
    lineage = trace_lineage(
        [*selected.cases, *other_held_out], selection.description.patient, provenance.lineage
    )
    lineage = lineage.add_absent_held_out(resolved.absent_held_out)
    rewritten = discovery.rewritten_paths | {
        table.path for table in list_rewritable_tables(discovery, resolved.statements)
    }
    redaction = redact_documents(tree.root, other_listing.documents, rewritten, selected, lineage)
    documents = [*redaction.documents, *(path for path in rewritten if (tree.root / path).is_file())]
    inputs = _hash_inputs(tree.root, selected, documents, pool)
    small_paths = {path for path, digest in inputs.digests.items() if digest.size <= MAX_LFS_POINTER_SIZE}
    tables = select_documents(tree.files, selection.description)
    check_not_lfs_pointers(tree.root, [*sorted(small_paths - {*documents}), *tables])
    other_paths = tuple(path for path in other_listing.paths if path not in unpaired_paths)
    unpaired = [] if selection.skip_unpaired else list(selected.unpaired)
    return Inventory(
        discovery=discovery,
        cases=tuple(selected.cases),
        lineage=lineage,
        other_held_out=other_held_out,
        held_out_images=tuple(selected.held_out_images),
        statements=resolved.statements,
        fold_sets=tuple(fold_sets),
        # The other documents of a dataset that augctl wrote were derived from its splits_final.json.
        has_chosen_folds=bool(selection.splits or (provenance.splits and (tree.root / SPLITS_FILE).exists())),
        other_paths=other_paths,
        rewritten_paths=rewritten,
        redaction=redaction,
        inputs=inputs,
        unpaired=tuple(unpaired and add_unpaired_remedies(unpaired, cases, other_paths, discovery, tree)),
        notices=(*notices, *redaction.notices),
    )


def _separate_unpaired(
    discovery: Discovery, resolved: ResolvedSplits
) -> tuple[list[CaseFiles], list[Problem]]:
    """Return the complete cases and the unpaired files. Only a held-out image needs no label."""
    held_out_images = set(resolved.held_out_images)
    unpaired = [problem for problem in discovery.unpaired if held_out_images.isdisjoint(problem.paths)]
    cases = []
    for case in resolved.cases:
        if discovery.pairs_table and case.split == TRAIN and not case.labels:
            cause = f"its row in {discovery.pairs_table.path} has no label"
            unpaired.append(Problem(case.images[:1], cause, ProblemType.IMAGE_WITHOUT_LABEL))
        else:
            cases.append(case)
    unpaired.sort(key=lambda problem: problem.paths)
    if not list_training_cases(cases):
        examples = [*map(format_problem, unpaired)] or [case.images[0] for case in cases]
        raise DataError(
            f"{discovery.root}: it has no training case, only {format_list(examples, 3)};"
            " pass a directory that contains labelled training cases",
            *map(str, resolved.notices),
        )
    return cases, unpaired


def _split_series(
    selected: CaseSelection, fold_sets: Sequence[FoldSet], tree: FileTree
) -> tuple[CaseSelection, list[FoldSet]]:
    frames = split_series(selected.cases, tree)
    frame_ids = {case_id: [case.id for case in cases] for case_id, cases in frames.items()}
    selected = selected._replace(cases=[case for cases in frames.values() for case in cases])
    return selected, [fold_set.rename_cases(frame_ids) for fold_set in fold_sets]


def _list_other_held_out(selected: CaseSelection) -> tuple[CaseFiles, ...]:
    """Return the held-out images that are unlabelled or not selected. Their patients stay held out."""
    images = [
        CaseFiles(path, (path,), (), (), split=TEST)
        for path in dict.fromkeys(selected.held_out_images)
        if "label" not in (role_detection.infer_from_directory(path), role_detection.infer_from_name(path))
    ]
    return *(case for case in selected.omitted_cases if case.split != TRAIN), *images


def _hash_inputs(root: Path, selected: CaseSelection, documents: Sequence[str], pool: Pool) -> InputFiles:
    parts = {
        case.id: [part for path in case.decoded_files for part in formats.list_image_files(root, path)]
        for case in selected.cases
    }
    paths = [
        *(part for case_parts in parts.values() for part in case_parts),
        *(path for case in selected.cases for path, _ in case.sidecars),
        *documents,
        *selected.held_out_images,
    ]
    digests, file_errors = hash_files(root, paths, pool)
    case_hashes, errors = {}, {}
    for case in selected.cases:
        if failed_paths := [path for path in (*parts[case.id], *dict(case.sidecars)) if path in file_errors]:
            errors[case.id] = file_errors[failed_paths[0]]
        else:
            case_hashes[case.id] = {part: digests[part].sha256 for part in parts[case.id]}
    errors |= {path: file_errors[path] for path in selected.held_out_images if path in file_errors}
    return InputFiles(digests, case_hashes, errors)
