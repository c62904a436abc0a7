"""The notices that summarize what a run detected and what it wrote."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from augctl.core.class_ids import format_class_ids
from augctl.core.limits import MAX_BALANCE_FACTOR
from augctl.core.notices import Notice, WarningNotice
from augctl.core.strings import format_count, format_list, quote_argument
from augctl.dataset.model import Dataset
from augctl.discovery.model import list_training_cases
from augctl.discovery.tree import SPLITS_FILE
from augctl.output.schema import NO_STEPS, Record
from augctl.workflows import balance, file_inventory
from augctl.workflows.decisions import Decisions
from augctl.workflows.plan import Plan
from augctl.workflows.planning import PlannedRun
from augctl.workflows.run import UpdateResult
from augctl.workflows.trainers import list_next_steps

MODALITY_DESCRIPTIONS = {
    "relative": "intensities have no unit",
    "ct": "CT",
    "quantitative": "quantitative",
    "raw": "noNorm, intensities preserved",
    "binary": "binary, values preserved",
}


def _format_size(byte_count: float) -> str:
    unit, scale = ("GB", 1e9) if byte_count >= 1e9 else ("MB", 1e6) if byte_count >= 1e6 else ("kB", 1e3)
    return f"{byte_count / scale:.1f} {unit}"


def summarize_dataset(decisions: Decisions) -> list[Notice]:
    dataset = decisions.dataset
    training_count = len(list_training_cases(dataset.cases))
    cases_text = format_count(training_count, "case")
    if held_out_count := len(dataset.cases) - training_count:
        cases_text += f" and {held_out_count} held out"
    case_modalities = [
        [channel.modality for channel in stats.image_stats.intensity_channels]
        for stats in dataset.training_stats
    ]
    descriptions = {MODALITY_DESCRIPTIONS[modality] for case in case_modalities for modality in case}
    modalities_text = format_list(sorted(descriptions)) or "palette indices"
    channels_text = format_count(max(1, *map(len, case_modalities)), "channel")
    classes_text = format_class_ids(dataset.class_ids)
    layout = dataset.inventory.discovery.layout
    return [
        Notice(
            f"found {cases_text} ({layout}); {channels_text} ({modalities_text}); label values {classes_text}"
        ),
        *file_inventory.list_notices(dataset, decisions.layout.list_omitted_files()),
        *decisions.notices,
    ]


def _format_case_counts(plan: Plan) -> str:
    sample_count = sum(sample.steps != NO_STEPS for sample in plan.samples)
    text = format_count(sample_count, "new sample")
    if original_count := len(plan.samples) - sample_count:
        text += f" and {format_count(original_count, 'original')}"
    return text


def summarize_folds(planned: PlannedRun) -> Iterator[Notice]:
    plan, decisions, splits = planned
    patient_ids = format_list(sorted(set(plan.header.patients.values())), 3)
    yield Notice(f"{decisions.dataset.lineage.describe_patients()} ({patient_ids}; `group_by` changes that)")
    yield from decisions.folds.notices
    if not splits:
        return
    training_ids = {case_id for fold in splits for case_id in fold["train"]}
    if unused_ids := [
        sample.id for sample in plan.samples if len(sample.sources) > 1 and sample.id not in training_ids
    ]:
        text = f"every fold validates on a patient of {format_list(unused_ids, 3)}, so none trains on them"
        yield WarningNotice(text)
    train_counts, val_counts = (
        ", ".join(str(len(fold[part])) for fold in splits) for part in ("train", "val")
    )
    yield Notice(f"folds in {SPLITS_FILE} train on {train_counts} cases, and validate on {val_counts}")


def summarize_plan(planned: PlannedRun, output_directory: Path) -> list[Notice]:
    size_text = _format_size(sum(planned.plan.estimated_sizes.values()))
    text = f"would write {_format_case_counts(planned.plan)} to {output_directory}, about {size_text}"
    case_classes = planned.decisions.case_classes
    samples = [sample for sample in planned.plan.samples if sample.steps != NO_STEPS]
    host_classes = [case_classes.get(sample.host, ()) for sample in samples]
    steering = _summarize_steering(planned, host_classes, ", if each sample has its host's classes")
    return [Notice(text), *steering, *summarize_folds(planned)]


def _summarize_steering(
    planned: PlannedRun, sample_classes: Sequence[Iterable[int]], condition: str = ""
) -> Iterator[Notice]:
    """Yield the effects of `reject` and `balance`. `sample_classes` has the class ids of each sample."""
    plan, decisions, _ = planned
    if rejected := plan.header.rejected:
        yield Notice(f"without {format_count(len(rejected), 'rejected sample')} ({format_list(rejected, 3)})")
    if decisions.case_classes:
        fractions = balance.describe_fractions(
            decisions.case_classes, sample_classes, decisions.dataset.class_names
        )
        yield Notice(
            f"balanced; a case hosts at most {MAX_BALANCE_FACTOR} times the even allocation."
            f" Cases with each class, before and after{condition}: {fractions}"
        )


def suggest_report(output_directory: Path, data_path: Path | None) -> Notice:
    """Return the command that reviews OUT. `data_path` is None unless OUT lacks the originals."""

    def quote_path(path: Path) -> str:
        return quote_argument(f"./{path}" if str(path).startswith("-") else str(path))

    data_option = f" --data {quote_path(data_path)}" if data_path else ""
    return Notice(
        f"to review the samples: augctl report {quote_path(output_directory)} report.html{data_option}"
    )


def summarize_update(planned: PlannedRun, update: UpdateResult, output_directory: Path) -> list[Notice]:
    plan, decisions, _ = planned
    total_bytes = sum(file.size for record in update.records for file in record.files)
    text = f"wrote {_format_case_counts(plan)} to {output_directory}, {_format_size(total_bytes)}"
    if reused_count := len(update.records) - update.written_case_count:
        text += f"; {reused_count} of them already existed"
    if update.removed_file_count:
        text += f"; removed {format_count(update.removed_file_count, 'file')}"
    samples = [record for record in update.records if record.steps != NO_STEPS]
    notices = [
        Notice(text),
        *_summarize_steering(
            planned, [[entry.class_id for entry in record.statistics] for record in samples]
        ),
        *summarize_folds(planned),
        *report_exact_copies(update.records, decisions.dataset),
    ]
    return [*notices, *list_next_steps(output_directory, planned)]


def report_exact_copies(records: Iterable[Record], dataset: Dataset) -> Iterator[Notice]:
    if unchanged_ids := [record.id for record in records if _is_exact_copy(record, dataset)]:
        text = f"the steps of {format_list(unchanged_ids, 3)} changed no voxel, so each equals its original"
        yield WarningNotice(f"{text}; make the recipe stronger")


def _is_exact_copy(record: Record, dataset: Dataset) -> bool:
    """Return whether a sample has the voxels of its host.

    Sampling rejects steps that can have no effect, but cannot detect a change that is lost in rounding.
    """
    if record.steps == NO_STEPS:
        return False
    checksums = dataset.storage[record.sources[0]].checksums.values()
    return all(file.crc32 in checksums for file in (*record.images, *record.label_files))
