"""Apply the description's `channel_names`, `channel_grid` and `case_spacing` to the cases."""

from collections.abc import Sequence
from copy import replace

from augctl.core.errors import UsageError
from augctl.core.grid import Vector
from augctl.core.strings import format_list
from augctl.discovery.description import Description
from augctl.discovery.model import CaseFiles
from augctl.splits.held_out import select_case_ids


def apply_case_settings(cases: Sequence[CaseFiles], description: Description) -> list[CaseFiles]:
    if description.spacing and description.case_spacing:
        raise UsageError(
            'spacing and case_spacing are mutually exclusive; in case_spacing, "*" is every case'
        )
    for pattern, _ in description.case_spacing:
        if not select_case_ids(pattern, cases):
            examples = format_list(case.id for case in cases)
            raise UsageError(f"case_spacing: '{pattern}' matches no case; the cases are {examples}")
    spacings, names = get_described_spacings(cases, description), description.channel_names
    return [
        replace(
            case,
            spacing=spacings.get(case.id, case.spacing),
            channel_names=names or case.channel_names,
            own_grids=case.own_grids or bool(description.channel_grid),
        )
        for case in cases
    ]


def get_described_spacings(cases: Sequence[CaseFiles], description: Description) -> dict[str, Vector]:
    """Return the spacing of each case that `case_spacing` selects, by id. The last pattern prevails."""
    return {
        case_id: spacing
        for pattern, spacing in description.case_spacing
        for case_id in select_case_ids(pattern, cases)
    }
