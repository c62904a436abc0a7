"""Load the subject of a report from a plain DATA, with the validation of every other command."""

from pathlib import Path

from augctl.analysis import class_roles
from augctl.analysis.class_summary import SummaryOptions
from augctl.core.errors import DataError
from augctl.core.notices import WarningNotice
from augctl.core.problems import format_problems
from augctl.dataset.instances import has_instance_labels
from augctl.dataset.inventory import Inventory
from augctl.dataset.label_analysis import get_hashed_files
from augctl.dataset.load import load_dataset
from augctl.parallel.pool import Pool
from augctl.splits.folds import assign_folds
from augctl.visualization.report.measurement import measure_cases
from augctl.visualization.report.model import CaseSource, ReportCase, Subject


def load_data_subject(inventory: Inventory, pool: Pool) -> Subject:
    """Problems that would stop a run become the subject's `errors`, unless no training case is readable."""
    dataset = load_dataset(inventory, pool)
    if not dataset.training_cases:
        dataset.raise_problems()
    errors = format_problems(dataset.problems, Path())
    has_instances = dataset.description.instances
    try:
        has_instances = has_instance_labels(dataset, pool) if has_instances is None else has_instances
    except DataError as error:
        errors += error.args
    ignore_class_id = class_roles.find_lowest_ignored_id(dataset.class_names)
    options = SummaryOptions(dataset.background, bool(has_instances), ignore_class_id)
    lineage, patients = inventory.lineage, inventory.lineage.all_patients
    cases = [
        ReportCase(
            case.id,
            CaseSource(
                str(dataset.root),
                get_hashed_files(inventory, case, dataset.analysis.labels.options),
                tuple(analysis.stats.image_stats.intensity_channels),
            ),
            frozenset(patients.get(origin, origin) for origin in lineage.get_origins(case.id)),
        )
        for case in inventory.cases
        if (analysis := dataset.analysis.cases.get(case.id))
    ]
    labelled = [case for case in cases if case.source.files.labels]
    measured, _ = measure_cases(labelled, (), options, dataset.max_case_bytes, pool)
    cases_by_id = {case.id: measured.get(case, case) for case in cases}
    originals = {case.id: cases_by_id.pop(case.id) for case in dataset.training_cases}
    folds = dataset.predefined_folds or assign_folds(dataset.lineage, {})
    notices = (*dataset.notices, *folds.notices)
    return Subject(
        name=dataset.root.resolve().name,
        originals=originals,
        other_cases=cases_by_id,
        samples=[],
        class_names=dataset.class_names,
        summary_options=options,
        patients=dataset.lineage.all_patients,
        splits=folds.build_splits(dataset.lineage.origins),
        near_duplicates=dataset.near_duplicates,
        alignment_ranks=dataset.alignment.worst_ranks,
        alignment_count=len(dataset.analysis.edges),
        warnings=[notice.text for notice in notices if isinstance(notice, WarningNotice)],
        case_bytes=dataset.max_case_bytes,
        grid=dataset.training_stats[0].grid,
        errors=errors,
    )
