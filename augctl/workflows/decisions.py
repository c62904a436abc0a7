"""The decisions that apply to a whole run: render options, output layout, folds and donors."""

from copy import replace
from dataclasses import dataclass

import numpy as np

from augctl.core.errors import DataError
from augctl.core.notices import Notice
from augctl.core.options import RenderOptions
from augctl.core.random import shuffle_names
from augctl.dataset.instances import has_instance_labels
from augctl.dataset.inventory import Inventory
from augctl.dataset.load import load_dataset
from augctl.dataset.model import Dataset
from augctl.dataset.spacing_checks import find_spacing_problem
from augctl.discovery.model import list_training_cases
from augctl.mixing import donors, lesion_classes
from augctl.mixing.donor_schedule import schedule_donors
from augctl.mixing.lesion_reference import build_references
from augctl.mixing.sampling import DonorPool
from augctl.ops import MIXES
from augctl.output.layouts import OUTPUT_LAYOUTS
from augctl.output.layouts.base import OutputLayout
from augctl.parallel.pool import Pool
from augctl.splits.folds import EarlierFolds, Folds, assign_folds
from augctl.workflows import balance, contrast_checks, suitability
from augctl.workflows.render_options import build_render_options, can_mirror_borders
from augctl.workflows.request import Request

# Donors are weighted as the hosts of this many copies would be, so that `copies` does not affect a sample.
MEAN_DONOR_WEIGHT = 5


@dataclass(frozen=True)
class Decisions:
    request: Request
    dataset: Dataset
    render_options: RenderOptions
    has_instances: bool
    layout: OutputLayout
    folds: Folds
    donor_pools: dict[str, DonorPool] | None  # by host id, in rendering order; None if the run does not mix
    notices: list[Notice]
    case_classes: balance.CaseClasses  # empty unless the run balances its classes

    @property
    def copies_per_host(self) -> int | None:
        """The sample count of every host, or None if a total is divided among them."""
        return None if self.case_classes else self.request.options.copies


def load_for_request(inventory: Inventory, request: Request, pool: Pool) -> Dataset:
    """Load and validate the dataset. Unreadable cases fail later, so that the others are still written."""
    request.count_samples(len(list_training_cases(inventory.cases)))
    mix_request = request.options.mix
    if not mix_request and contrast_checks.list_contrast_steps(request.recipe):
        mix_request = contrast_checks.ROLE_ANALYSIS_REQUEST  # This saves `check_classes` a second decode.
    mix = lesion_classes.predict_mix_options(inventory.discovery, mix_request) if mix_request else None
    dataset = load_dataset(inventory, pool, mix)
    dataset.raise_problems(allow_unreadable=True)
    return dataset


def make_decisions(dataset: Dataset, request: Request, pool: Pool, earlier_folds: EarlierFolds) -> Decisions:
    options, mix_request = request.options, request.options.mix
    layout_type = OUTPUT_LAYOUTS[options.layout]
    if mix_request and dataset.analysis.labels.is_series:
        raise DataError(
            f"{dataset.root}: the cases are 4D series with a label per frame, which cannot be mixed;"
            " use expand"
        )
    compares_spacings = mix_request or not layout_type.keeps_encoding
    if compares_spacings and (problem := find_spacing_problem(dataset.inventory, dataset.analysis)):
        replace(dataset, problems=(problem,)).raise_problems()
    recipe, diffusion_notices = suitability.adapt_recipe_to_diffusion(
        request.recipe, dataset, bool(mix_request), not layout_type.keeps_encoding
    )
    request = replace(request, recipe=recipe)
    has_instances = options.instances
    if has_instances is None:
        try:
            has_instances = has_instance_labels(dataset, pool)
        except DataError:  # Ambiguous labels stop only a run whose files depend on the answer.
            if mix_request or not layout_type.keeps_encoding or can_mirror_borders(request.recipe, dataset):
                raise
            has_instances = False
    render = build_render_options(request, dataset, has_instances, pool.caches)
    layout = layout_type(dataset, render, has_instances, options.originals)
    notices = [*dataset.notices, *suitability.check_recipe_modality(request.recipe, dataset)]
    notices += contrast_checks.check_channels(recipe, dataset)
    notices += contrast_checks.check_classes(recipe, dataset, mix_request, has_instances, pool)
    notices += [*diffusion_notices, *layout.notices]
    run_folds = layout.adapt_folds(dataset.predefined_folds or assign_folds(dataset.lineage, earlier_folds))
    case_classes: balance.CaseClasses = {}
    if options.balance:
        case_classes, balance_notices = balance.list_case_classes(dataset, has_instances)
        notices += balance_notices
    if not mix_request:
        return Decisions(
            request, dataset, render, has_instances, layout, run_folds, None, notices, case_classes
        )

    if MIXES[mix_request.method].soft_label:
        donors.check_soft_labels(dataset, mix_request.method, layout.keeps_encoding)
    lesions = lesion_classes.find_lesions(dataset, mix_request, has_instances, pool)
    assignment = donors.find_donors(dataset, lesions, options, run_folds, request.seed, bool(case_classes))
    mix = lesions.options
    if not MIXES[mix_request.method].needs_lesion:
        # Such a method uses the organ only for alignment, and pastes its classes like any others.
        mix = replace(mix, organ_class_ids=())
    donor_pools = assignment.donors
    if MIXES[mix_request.method].needs_lesion and not mix.exact:
        donor_stats = {
            case_id: stats for case_id, stats in lesions.stats.items() if case_id in lesions.donor_ids
        }
        references = build_references(dataset, donor_stats, assignment.clusters, mix, pool)
        donor_pools = {
            host_id: replace(donor_pool, reference=references.get(assignment.clusters[host_id]))
            for host_id, donor_pool in donor_pools.items()
        }
    pasted_classes = {
        case_id: frozenset(
            class_id for class_id in case_classes[case_id] if mix.is_lesion(np.array(class_id))
        )
        for case_id in lesions.donor_ids & case_classes.keys()
    }
    if balance.can_balance(pasted_classes):
        donor_ids = shuffle_names(pasted_classes, request.seed)
        weights = balance.balance_hosts(pasted_classes, donor_ids, MEAN_DONOR_WEIGHT * len(donor_ids))
        donor_pools = schedule_donors(replace(assignment, donors=donor_pools), lesions, weights, request.seed)
    notices += assignment.notices
    render = replace(render, mix=mix)
    return Decisions(
        request, dataset, render, has_instances, layout, run_folds, donor_pools, notices, case_classes
    )
