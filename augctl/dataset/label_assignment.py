"""Apply the description's keys that give a case another label, an empty one or a corrected one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from typing import Any

from augctl.core import sample_names
from augctl.core.errors import UsageError
from augctl.core.grouping import group_by_key
from augctl.core.problems import ProblemType, make_unpaired_problem
from augctl.core.strings import format_list, normalize_name
from augctl.discovery.analogy import make_renamer
from augctl.discovery.layouts import names
from augctl.discovery.model import TRAIN, CaseFiles, Discovery
from augctl.discovery.tree import FileTree
from augctl.io.case_files import LabelFiles
from augctl.io.formats import get_output_path, split_extension
from augctl.splits.path_index import PathIndex

MAX_MODEL_CASES = 16  # labelled cases that are tried as the model for the names of an unlabelled one


def assign_labels(discovery: Discovery, tree: FileTree) -> Discovery:
    description = discovery.description
    if description.label_pairing:
        discovery = _apply_pairing(discovery, tree)
    if description.negative_cases:
        discovery = _add_negative_cases(discovery, tree)
    changes: list[tuple[str, str, dict[str, Any]]] = [
        *(
            ("label_orientation", pattern, {"orientation": text})
            for pattern, text in description.label_orientation
        ),
        *(("inverted_cases", pattern, {"inverted": True}) for pattern in description.inverted_cases),
    ]
    cases = {case.id: case for case in discovery.cases}
    index = PathIndex((case.images[0], case.id) for case in discovery.cases if changes)
    for key, pattern, fields in changes:
        if not (case_ids := {pattern} if pattern in cases else index.select_keys(pattern)):
            raise _make_no_match_error(key, pattern, "case", cases)
        for case in map(cases.__getitem__, case_ids):
            cases[case.id] = replace(case, labels=tuple(replace(label, **fields) for label in case.labels))
    return replace(discovery, cases=tuple(cases.values()))


def choose_blank_models(cases: Sequence[CaseFiles]) -> list[CaseFiles]:
    """Encode each negative's label like one of `cases`, because a manifest names no case that was omitted."""

    def get_extension(path: str) -> str:
        return split_extension(get_output_path(path))[1].lower()

    ranked = sorted(cases, key=lambda case: case.split != TRAIN)
    models = {get_extension(case.label): case.label for case in reversed(ranked) if case.label}
    result = []
    for case in cases:
        if case.labels and (path := case.labels[0].blank_like):
            if not (model := models.get(get_extension(path))):
                raise UsageError(
                    f"negative_cases: {case.id} needs a selected case with a {get_extension(path)} label"
                )
            case = replace(case, labels=tuple(replace(label, blank_like=model) for label in case.labels))
        result.append(case)
    return result


def _make_no_match_error(key: str, pattern: str, noun: str, candidates: Iterable[str]) -> UsageError:
    examples = format_list(candidates, 3)
    return UsageError(f"{key}: '{pattern}' matches no {noun}" + (f", such as {examples}" if examples else ""))


def _apply_pairing(discovery: Discovery, tree: FileTree) -> Discovery:
    """Give each listed image its label. A case whose label goes to another becomes an unpaired image."""
    builder = _CaseBuilder(discovery, tree)
    cases_by_name = {
        normalize_name(name): case for case in discovery.cases for name in (*case.images, case.id)
    }
    owners = {path: case for case in discovery.cases for label in case.labels for path in label.paths}
    assigned = []
    for name, label_names in discovery.description.label_pairing:
        paths = tuple(tree.find_file(path) or "" for path in label_names)
        if not all(paths):
            raise _make_no_match_error("label_pairing", label_names[paths.index("")], "label file", owners)
        case = cases_by_name.get(normalize_name(name))
        if not (case and case.labels):
            if not (image_path := case.images[0] if case else tree.find_file(name)):
                raise _make_no_match_error("label_pairing", name, "case or image file", cases_by_name)
            case = builder.derive_case(image_path, "label_pairing")
        if len(paths) == 1 and paths[0] in owners:
            labels = owners[paths[0]].labels
        elif len(case.labels) == 1:
            labels = (LabelFiles("", paths),)
        else:
            raise UsageError(
                f"label_pairing: a case has {len(case.labels)} label files, so rename {paths[0]} instead"
            )
        assigned.append(_replace_labels(case, labels))
    taken = [path for case in assigned for label in case.labels for path in label.paths]
    if len({*taken}) < len(taken):
        repeated = next(path for path in taken if taken.count(path) > 1)
        raise UsageError(f"label_pairing: {repeated} is given to several images; keep one")
    displaced = {owners[path].id for path in taken if path in owners} - {case.id for case in assigned}
    problems = (
        make_unpaired_problem(case.images[0], False) for case in discovery.cases if case.id in displaced
    )
    remaining = tuple(case for case in discovery.cases if case.id not in displaced)
    return _merge_cases(
        replace(discovery, cases=remaining, unpaired=(*discovery.unpaired, *problems)), assigned
    )


def _list_label_paths(case: CaseFiles) -> tuple[str, ...]:
    """Return the path of each of the original's labels. One of no or many files is named by its template."""
    return case.assigned_label_paths or tuple(
        label.paths[0] if len(label.paths) == 1 else sample_names.fill_template(template, "")
        for label, template in zip(case.labels, case.templates[len(case.images) :], strict=False)
    )


def _replace_labels(case: CaseFiles, labels: tuple[LabelFiles, ...]) -> CaseFiles:
    """Return `case` with `labels`. Its label paths keep their stems, and get the new files' extensions."""
    default_source = next(path for label in labels for path in (*label.paths, label.blank_like) if path)
    sources = [get_output_path(label.paths[0] if label.paths else default_source) for label in labels]

    def change_extensions(paths: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            split_extension(path)[0] + split_extension(source)[1]
            for path, source in zip(paths, sources, strict=True)
        )

    start, stop = len(case.images), len(case.images) + len(labels)
    templates = (
        *case.templates[:start],
        *change_extensions(case.templates[start:stop]),
        *case.templates[stop:],
    )
    return replace(
        case,
        labels=labels,
        templates=templates,
        assigned_label_paths=change_extensions(_list_label_paths(case)),
    )


def _add_negative_cases(discovery: Discovery, tree: FileTree) -> Discovery:
    builder = _CaseBuilder(discovery, tree)
    cases = {case.id: case for case in discovery.cases}
    unpaired = [
        problem.paths[0] for problem in discovery.unpaired if problem.type == ProblemType.IMAGE_WITHOUT_LABEL
    ]
    case_index = PathIndex((case.images[0], case.id) for case in discovery.cases)
    unpaired_index, unused_index = (
        PathIndex((path, path) for path in paths) for paths in (unpaired, builder.list_unused_images())
    )
    negatives: list[CaseFiles] = []
    used_paths: set[str] = set()
    for pattern in discovery.description.negative_cases:
        matches = [cases[case_id] for case_id in case_index.select_keys(pattern)]
        paths = {case.images[0] for case in matches if not case.labels} | unpaired_index.select_keys(pattern)
        # A directory of images in which none has a label is not reported as unpaired.
        paths = paths or unused_index.select_keys(pattern)
        if not (paths or matches):
            raise _make_no_match_error("negative_cases", pattern, "image without a label", unpaired)
        for path in sorted(paths):
            if path not in used_paths:
                negatives.append(builder.derive_case(path, "negative_cases"))
                used_paths.update(negatives[-1].images)
    return _merge_cases(discovery, negatives)


def _merge_cases(discovery: Discovery, cases: Sequence[CaseFiles]) -> Discovery:
    """Return `discovery` with `cases`, which replace the cases and unpaired files that they include."""
    paths = {path for case in cases for path in case.files}
    replaced = {(case.images, case.id) for case in cases}
    others = (case for case in discovery.cases if (case.images, case.id) not in replaced)
    unpaired = tuple(problem for problem in discovery.unpaired if paths.isdisjoint(problem.paths))
    return replace(discovery, cases=names.finalize_cases([*others, *cases]), unpaired=unpaired)


class _CaseBuilder:
    """Builds the case of an image that has no label, with file names like those of a labelled case."""

    def __init__(self, discovery: Discovery, tree: FileTree) -> None:
        self._discovery, self._tree = discovery, tree
        self._unlabelled = {case.images[0]: case for case in discovery.cases if not case.labels}
        self._paths_by_stem = {split_extension(path)[0]: path for path in tree.images}
        labelled = [case for case in discovery.cases if case.label]
        by_split: Mapping[str, list[CaseFiles]] = group_by_key(labelled, lambda case: case.split)
        self._models = [
            case for cases in by_split.values() for case in cases[:: math.ceil(len(cases) / MAX_MODEL_CASES)]
        ]
        self._label_templates = {
            template for case in labelled for template in case.templates[len(case.images) :]
        }

    def list_unused_images(self) -> list[str]:
        used_paths = {path for case in self._discovery.cases for path in case.files}
        used_paths |= {path for role in self._discovery.roles if role.role != "image" for path in role.files}
        return [path for path in self._tree.images if path not in used_paths]

    def derive_case(self, path: str, key: str) -> CaseFiles:
        """Return the case of the image at `path`, with an empty label. `key` names the cause in an error."""
        candidates = [(model, index) for model in self._models for index in range(len(model.images))]
        candidates.sort(key=lambda item: -_measure_similarity(item[0].images[item[1]], path))
        for model, index in candidates:
            if case := self._derive_from_model(model, model.images[index], path):
                self._label_templates.update(case.templates[len(case.images) :])
                return _replace_labels(case, case.labels)
        raise UsageError(
            f"{key}: {path} lacks a channel, or its label would have the name of another case's;"
            " name its files as those of the labelled cases are named"
        )

    def _derive_from_model(self, model: CaseFiles, model_path: str, path: str) -> CaseFiles | None:
        rename = make_renamer(model_path, path)
        # The two paths may differ in depth, and so in the directories that `rename` does not cover.
        model_prefix, prefix = (
            "".join(f"{name}/" for name in own.split("/")[: -other.count("/") - 1])
            for own, other in ((model_path, path), (path, model_path))
        )

        def rename_image(text: str) -> str:
            return prefix + rename(text.removeprefix(model_prefix))

        images = tuple(
            self._paths_by_stem.get(split_extension(rename_image(image))[0], "") for image in model.images
        )
        image_templates = tuple(
            split_extension(rename_image(template))[0] + split_extension(get_output_path(image))[1]
            for template, image in zip(model.templates, filter(None, images), strict=False)
        )
        label_templates = tuple(map(rename, model.templates[len(images) :][: len(model.labels)]))
        label_paths = tuple(map(rename, _list_label_paths(model)))
        if (
            not all(images)
            or path not in images
            or self._label_templates & {*label_templates}
            or {*label_paths} & {*images}
        ):
            return None
        labels = tuple(LabelFiles(label.name, (), blank_like=model.label or "") for label in model.labels)
        if existing := self._unlabelled.get(images[0]):
            templates = (
                *existing.templates[: len(images)],
                *label_templates,
                *existing.templates[len(images) :],
            )
            return replace(existing, labels=labels, templates=templates, assigned_label_paths=label_paths)
        return CaseFiles(
            rename(model.id),
            images,
            labels,
            (*image_templates, *label_templates),
            patient=model.patient and rename(model.patient),
            split=names.infer_split(path),
            channel_names=model.channel_names,
            own_grids=model.own_grids,
            evidence=model.evidence,
            assigned_label_paths=label_paths,
        )


def _measure_similarity(first: str, second: str) -> int:
    """Return the length of the common prefix and suffix of two paths."""
    return sum(len(names.find_common_prefix([first[::step], second[::step]])) for step in (1, -1))
