"""Schedule donors in proportion to their weights, for a balanced run."""

import itertools
from collections.abc import Mapping
from copy import replace

from augctl.core.grouping import group_by_key
from augctl.core.random import RandomStream
from augctl.mixing.context import RejectedMixError
from augctl.mixing.donors import MAX_CANDIDATES_PER_HOST, DonorAssignment
from augctl.mixing.lesion_classes import LesionSelection
from augctl.mixing.sampling import DonorPool


def schedule_donors(
    assignment: DonorAssignment, lesions: LesionSelection, weights: Mapping[str, int], seed: int
) -> dict[str, DonorPool]:
    """Return the pools of `assignment`, each with a schedule. Their own donors remain as fallbacks.

    A donor occurs in its cluster's cycle as often as its weight, at even distances. The hosts take their
    schedules from evenly spaced positions of that cycle.
    """

    def is_suitable(host_id: str, donor_id: str) -> bool:
        if assignment.find_obstacle(host_id, donor_id):
            return False
        pool = replace(assignment.donors[host_id], donors={donor_id: lesions.stats[donor_id]})
        try:
            pool.choose_lesion_mode(donor_id, is_lenient=False)
        except RejectedMixError:
            return False
        return True

    pools = dict(assignment.donors)
    donors_by_cluster = group_by_key(sorted(lesions.donor_ids), assignment.clusters.__getitem__)
    for cluster, host_ids in group_by_key(pools, assignment.clusters.__getitem__).items():
        positions = sorted(
            ((repeat + RandomStream(seed, donor_id).random()) / weights[donor_id], donor_id)
            for donor_id in donors_by_cluster[cluster]
            for repeat in range(weights[donor_id])
        )
        for host_index, host_id in enumerate(host_ids):
            start = host_index * len(positions) // len(host_ids)
            candidate_ids = (
                positions[(start + offset) % len(positions)][1]
                for offset in range(min(len(positions), MAX_CANDIDATES_PER_HOST))
            )
            suitable_ids = (donor_id for donor_id in candidate_ids if is_suitable(host_id, donor_id))
            pool = pools[host_id]
            schedule = tuple(itertools.islice(suitable_ids, len(pool.donors)))
            donors = {donor_id: lesions.stats[donor_id] for donor_id in schedule} | pool.donors
            pools[host_id] = replace(pool, donors=donors, schedule=schedule)
    return pools
