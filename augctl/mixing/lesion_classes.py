"""Decide which classes are the lesion, and which organ or mask is its placement region."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from augctl.analysis import class_roles, class_shapes
from augctl.analysis.case_stats import CaseStats
from augctl.analysis.lesion_stats import LesionStats, measure_lesions
from augctl.core.cache import Caches
from augctl.core.class_ids import format_class_id, format_class_ids
from augctl.core.errors import DataError, UsageError
from augctl.core.notices import Notice
from augctl.core.options import MixOptions, MixRequest
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list, normalize_class_name, suggest_choice
from augctl.dataset.model import Dataset
from augctl.discovery.model import Discovery
from augctl.io.source_files import SourceFiles
from augctl.ops import MIXES
from augctl.parallel.pool import Pool

# Each class of a lesion's organ has at least this fraction of the largest contact area of any class.
# The value is a judgement: it separates the parts of an organ from neighbours that a lesion rarely touches.
MIN_RELATIVE_CONTACT = 0.2
# If the median case has more than this fraction of its tissue labelled, the labels are objects on an empty
# field, and a mix is not confined to tissue. It is 0.79 and 0.86 in two microscopy datasets (ISBI 2012 and
# the 2018 Data Science Bowl), and 0.02 to 0.38 in ten datasets of CT, MRI and ultrasound.
MAX_LABELLED_TISSUE_FRACTION = 0.5
# With more classes of unknown role than this, shapes alone do not identify the lesion. The value is a
# judgement: it separates tumour datasets (BraTS has 4 classes) from multi-organ ones.
MAX_UNNAMED_CLASSES = 5
ORGAN_REMEDIES = (
    Remedy("if there are only organs, to join halves of two cases", options={"method": "splice"}),
    Remedy("if there are only organs, to paste boxes", options={"method": "cutmix"}),
)
EXPAND_REMEDY = Remedy("to augment the cases without mixing them, use expand")


@dataclass(frozen=True)
class LesionSelection:
    options: MixOptions
    stats: dict[str, LesionStats]  # The keys are the ids of the training cases.
    donor_ids: set[str]  # These cases have foreground that the mix method can paste.
    notices: list[Notice]


class _LesionTask(Struct, frozen=True):
    source: SourceFiles
    stats: CaseStats
    options: MixOptions


def _run_lesion_task(task: _LesionTask, caches: Caches) -> LesionStats:
    return measure_lesions(task.source.to_source(caches), task.stats, task.options)


def predict_mix_options(discovery: Discovery, request: MixRequest) -> MixOptions:
    """Predict the mix options from the metadata, so that the dataset analysis can measure the lesions."""
    background = discovery.description.background or 0
    foreground_ids = sorted({*discovery.class_names} - {background})
    return _build_initial_options(request, background, discovery.class_names, foreground_ids, instances=False)


def find_lesions(dataset: Dataset, request: MixRequest, instances: bool, pool: Pool) -> LesionSelection:
    """Select the lesion and organ classes, and the cases that can be donors.

    `instances` is whether the labels hold instance ids. Raise `DataError` if no lesion can be identified.
    """
    root, description = dataset.root, dataset.description
    if not request.lesion_labels:
        request = replace(request, lesion_labels=_resolve_class_ids("lesion", description.lesion, dataset))
    known_ids = sorted({*dataset.training_class_ids, *dataset.class_names} - {dataset.background})
    if unknown_ids := [class_id for class_id in request.lesion_labels if class_id not in known_ids]:
        raise DataError(
            f"`lesion_labels`: {root} has no foreground class {format_class_ids(unknown_ids)};"
            f" it has {format_class_ids(known_ids, 12) or 'none'}"
        )
    class_ids = {*dataset.training_class_ids, *dataset.analysis.labels.class_names, *dataset.structures}
    foreground_ids = sorted(class_ids - {dataset.background})
    options = _build_initial_options(
        request, dataset.background, dataset.class_names, foreground_ids, instances
    )
    stats = _collect_lesion_stats(dataset, options, pool)

    needs_lesion, note = MIXES[request.method].needs_lesion, ""
    labelled_stats = [case_stats for case_stats in stats.values() if case_stats.label_extent]
    if labelled_stats and not options.exact:
        if description.region and needs_lesion:
            options = _apply_placement_region(options, dataset)
        # A single patient has no donor, whichever class is the lesion, and `find_donors` reports that.
        if not (request.lesion_labels or instances) and len(dataset.lineage.originals_by_group) > 1:
            candidate_ids = _list_candidate_ids(foreground_ids, options)
            options, note = _infer_lesion_classes(options, candidate_ids, stats, dataset, needs_lesion)
        if options.may_exceed_organ:  # Otherwise the description specifies the organ.
            options = _infer_surrounding_tissue(options, labelled_stats, dataset)

    def can_be_donor(case_id: str) -> bool:
        if not needs_lesion:
            return stats[case_id].label_extent is not None
        is_lesion = options.is_lesion(np.array(list(dataset.stats[case_id].class_voxel_counts)))
        return bool(is_lesion.any() and not is_lesion.all())

    lesion_ids = options.lesion_class_ids or _list_candidate_ids(foreground_ids, options)
    lesion_text = _format_classes(dataset, lesion_ids)
    if not (donor_ids := {case.id for case in dataset.training_cases if can_be_donor(case.id)}):
        other_ids = set(_list_candidate_ids(dataset.training_class_ids, options)) - {*lesion_ids}
        raise DataError(
            f"{root}: no case can be a donor, because none has both a lesion ({lesion_text}) and other"
            " tissue",
            remedies=[
                *_list_lesion_remedies(dataset, sorted(other_ids - {dataset.background})),
                EXPAND_REMEDY,
            ],
        )
    if instances and not options.lesion_class_ids:
        lesion_text = "each instance"
    if options.placement_region:
        lesion_text += f", within the mask {options.placement_region}"
    elif options.organ_class_ids:
        lesion_text += f", within {_format_classes(dataset, options.organ_class_ids)}"
    notices = [Notice(f"lesion: {lesion_text}{note}")] if needs_lesion else []
    return LesionSelection(options, stats, donor_ids, notices)


def _collect_lesion_stats(dataset: Dataset, options: MixOptions, pool: Pool) -> dict[str, LesionStats]:
    """Return the statistics of each training case, from the dataset analysis if those suit `options`."""
    # Measure in reverse analysis order, so that the cases decoded last are still cached.
    case_ids = [case.id for case in reversed(dataset.training_cases)]
    stats = {case_id: lesions for case_id in case_ids if (lesions := dataset.analysis.cases[case_id].lesions)}
    if not stats or (options.exact and options != dataset.analysis.mix):
        tasks = [
            _LesionTask(dataset.get_source(case_id), dataset.stats[case_id], options) for case_id in case_ids
        ]
        results = pool.map_tasks(
            _run_lesion_task, tasks, LesionStats, dataset.max_case_bytes, label="lesions"
        )
        stats = dict(zip(case_ids, results, strict=True))
    return stats


def _list_candidate_ids(foreground_ids: list[int], options: MixOptions) -> list[int]:
    excluded_ids = (options.ignore_class_id, *options.organ_class_ids)
    return [class_id for class_id in foreground_ids if class_id not in excluded_ids]


def _resolve_class_ids(key: str, entries: Sequence[int | str], dataset: Dataset) -> tuple[int, ...]:
    """Return the class ids of `entries`, which are the ids or names under `key` in the description."""
    ids_by_name = {normalize_class_name(name): class_id for class_id, name in dataset.class_names.items()}
    for entry in entries:
        if isinstance(entry, str) and normalize_class_name(entry) not in ids_by_name:
            mask_names = [mask.name for mask in dataset.training_cases[0].masks if key == "region"]
            known_names = [*dataset.class_names.values(), *mask_names]
            if known_names:
                hint = suggest_choice(entry, known_names)
            else:
                hint = "name the classes in augctl.toml, or use a class id"
            noun = "class or mask" if key == "region" else "class"
            raise UsageError(f"{key}: {dataset.root} has no {noun} named '{entry}'; {hint}")
    class_ids = {
        ids_by_name[normalize_class_name(entry)] if isinstance(entry, str) else entry for entry in entries
    }
    return tuple(sorted(class_ids))


def _apply_placement_region(options: MixOptions, dataset: Dataset) -> MixOptions:
    """Return `options` with the description's `region`, which is one mask or any number of classes."""
    entries = dataset.description.region
    mask_names = {
        normalize_class_name(mask.name): mask.name for case in dataset.training_cases for mask in case.masks
    }
    if len(entries) == 1 and (mask_name := mask_names.get(normalize_class_name(str(entries[0])))):
        return replace(options, placement_region=mask_name, confine_to_tissue=True)
    organ_ids = _resolve_class_ids("region", entries, dataset)
    lesion_ids = tuple(class_id for class_id in options.lesion_class_ids if class_id not in organ_ids)
    return replace(
        options,
        lesion_class_ids=lesion_ids,
        organ_class_ids=organ_ids,
        confine_to_tissue=True,
        may_exceed_organ=False,
    )


def _format_classes(dataset: Dataset, class_ids: Collection[int]) -> str:
    items = [
        format_class_id(class_id) + (f" ({name})" if (name := dataset.class_names.get(class_id)) else "")
        for class_id in class_ids
    ]
    if not items:
        return "any class but the background"
    return f"{'classes' if len(items) > 1 else 'class'} {format_list(items, 8)}"


def _build_initial_options(
    request: MixRequest,
    background: int,
    class_names: Mapping[int, str],
    foreground_ids: list[int],
    instances: bool,
) -> MixOptions:
    """Return the mix options that need no measurement.

    The lesion is `request.lesion_labels`. If that is empty, an exact mix selects it by the class names where
    those are conclusive, and otherwise takes all the foreground.
    """
    ignore_id, lesion_ids = class_roles.find_lowest_ignored_id(class_names), list(request.lesion_labels)
    ignored_ids = class_roles.find_ignored_class_ids(class_names)
    candidate_ids = [class_id for class_id in foreground_ids if class_id not in ignored_ids]
    if foreground_ids and not (candidate_ids or lesion_ids or instances):
        raise DataError("no case can be a donor, because the only foreground class is `ignore`")
    if request.exact and not (lesion_ids or instances):
        roles = class_roles.infer_roles_from_names(class_names, candidate_ids)
        if {*roles.values()} == {"lesion", "organ"}:
            lesion_ids = [class_id for class_id in candidate_ids if roles[class_id] == "lesion"]
    return MixOptions(
        exact=request.exact,
        background=background,
        lesion_class_ids=tuple(lesion_ids),
        instances=instances and not request.exact,
        confine_to_tissue=not (request.exact or instances),
        ignore_class_id=ignore_id,
    )


def _infer_lesion_classes(
    options: MixOptions,
    candidate_ids: list[int],
    stats: Mapping[str, LesionStats],
    dataset: Dataset,
    needs_lesion: bool,
) -> tuple[MixOptions, str]:
    """Return `options` with the lesion that the class names and shapes indicate, and a note for the user.

    If they indicate none, raise `DataError` if `needs_lesion`, and otherwise treat the classes as organs.
    """
    name_roles = class_roles.infer_roles_from_names(dataset.class_names, candidate_ids)
    known_roles = {class_id: role for class_id, role in name_roles.items() if role}
    unnamed_ids = [
        class_id
        for class_id, role in name_roles.items()
        if not role and class_id in dataset.training_class_ids
    ]
    shape_roles = class_shapes.infer_roles_from_shapes(
        unnamed_ids, known_roles, _group_by_patient(stats, dataset)
    )
    roles = {**known_roles, **shape_roles}
    lesion_ids, organ_ids, unclear_ids = (
        [class_id for class_id in candidate_ids if roles.get(class_id) == role]
        for role in ("lesion", "organ", "unclear")
    )
    inferred_ids = [class_id for class_id in lesion_ids if class_id in unnamed_ids]
    if len(unnamed_ids) > MAX_UNNAMED_CLASSES:
        lesion_ids = [class_id for class_id in lesion_ids if class_id not in inferred_ids]
        unclear_ids = sorted(unclear_ids + inferred_ids)
    if lesion_ids and not unclear_ids:
        note = ""
        if organ_ids and inferred_ids:
            note = " (inferred from size and position; `lesion_labels` overrides that)"
        return replace(options, lesion_class_ids=tuple(lesion_ids) if organ_ids else ()), note
    if not needs_lesion:
        return replace(options, organ_class_ids=tuple(sorted(organ_ids + unclear_ids))), ""
    if unclear_ids:
        cause = (
            "neither class names nor shapes determine whether the lesion includes"
            f" {_format_classes(dataset, unclear_ids)}"
        )
    else:
        reason = "as each has a similar size in every patient" if unnamed_ids else "by name"
        cause = (
            f"it seems to label only organs, {reason}: {_format_classes(dataset, organ_ids)}."
            " carvemix would duplicate them"
        )
    remedies = _list_lesion_remedies(dataset, unclear_ids or organ_ids, lesion_ids)
    raise DataError(f"{dataset.root}: {cause}", remedies=[*remedies, *ORGAN_REMEDIES])


def _group_by_patient(stats: Mapping[str, LesionStats], dataset: Dataset) -> list[list[LesionStats]]:
    """Return the labelled cases of each patient. Samples of an earlier run count only without originals."""
    case_ids = sorted(case_id for case_id, case_stats in stats.items() if case_stats.class_shapes)
    return [[stats[case_id] for case_id in group] for group in dataset.lineage.group_originals(case_ids)]


def _list_lesion_remedies(
    dataset: Dataset, unclear_ids: Sequence[int], lesion_ids: Sequence[int] = ()
) -> list[Remedy]:
    """Return remedies that select `lesion_ids` alone, with one of `unclear_ids`, or with all of them."""
    unclear_ids = [class_id for class_id in unclear_ids if class_id in dataset.training_class_ids]
    additions = [[], *([class_id] for class_id in unclear_ids[:MAX_UNNAMED_CLASSES])]
    if 1 < len(unclear_ids) <= MAX_UNNAMED_CLASSES:
        additions.append(unclear_ids)
    return [
        Remedy(
            f"if the lesion is {_format_classes(dataset, class_ids)}",
            options={"lesion_labels": ",".join(map(format_class_id, class_ids))},
        )
        for addition in additions
        if (class_ids := sorted([*lesion_ids, *addition]))
    ]


def _infer_surrounding_tissue(
    options: MixOptions, lesion_stats: list[LesionStats], dataset: Dataset
) -> MixOptions:
    """Return `options` with the organ around the lesions, or unconfined if the labels cover the tissue."""
    face_counts = class_shapes.count_contact_faces(options.lesion_class_ids, lesion_stats)
    non_organ_ids = {options.background, *class_roles.find_ignored_class_ids(dataset.class_names)}
    organ_faces = {
        class_id: faces for class_id, faces in face_counts.items() if class_id not in non_organ_ids
    }
    if sum(organ_faces.values()) > class_shapes.MIN_ORGAN_CONTACT_FRACTION * face_counts.total():
        min_face_count = MIN_RELATIVE_CONTACT * max(organ_faces.values())
        organ_ids = [class_id for class_id, faces in organ_faces.items() if faces >= min_face_count]
        organ_ids += itertools.chain(*class_roles.find_left_right_pairs(dataset.class_names, organ_ids))
        return replace(options, organ_class_ids=tuple(sorted({*organ_ids})), confine_to_tissue=True)
    labelled_fractions = sorted(stats.body.labelled_fraction for stats in lesion_stats)
    if labelled_fractions[len(labelled_fractions) // 2] > MAX_LABELLED_TISSUE_FRACTION:
        return replace(options, confine_to_tissue=options.placement_region is not None)
    return options
