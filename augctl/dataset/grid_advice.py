"""Where the grids of a case's files disagree, try each interpretation, and advise those that align."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec import Struct

from augctl.analysis.alignment import score_orientations
from augctl.analysis.edges import EdgeSample, sample_edges
from augctl.analysis.label_stats import LabelTask
from augctl.core.cache import Caches
from augctl.core.errors import DataError
from augctl.core.grouping import group_by_key
from augctl.core.orientation import (
    IDENTITY,
    Orientation,
    describe_orientation,
    format_orientation,
    list_orientations,
    parse_orientation,
)
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.dataset.alignment_checks import check_alignment, make_orientation_entry
from augctl.dataset.analysis import DatasetAnalysis, estimate_case_bytes
from augctl.dataset.case_patterns import make_skip_entry
from augctl.dataset.inventory import Inventory
from augctl.dataset.label_analysis import get_hashed_files
from augctl.discovery.model import CaseFiles
from augctl.io.case_files import HashedFiles
from augctl.io.case_reader import read_case, read_labels
from augctl.io.conform import RESAMPLED_CHANNEL_REPAIR
from augctl.parallel.pool import Pool
from augctl.splits.lineage import Lineage

# An interpretation is one of these names, or the text of an orientation. Each has the change to the decode
# options that tries it, and its remedy.
SETTINGS: dict[str, tuple[dict[str, Any], Remedy]] = {
    "image": (
        {"trust_label_grid": True},
        Remedy("if only the label's header is wrong", {"label_grid": "image"}),
    ),
    "header": (
        {"label_resampling": "header"},
        Remedy("to resample the label by its header", {"label_grid": "header"}),
    ),
    "resize": (
        {"label_resampling": "resize"},
        Remedy("if the label was resized, and covers the whole image", {"label_grid": "resize"}),
    ),
    "shown": ({"exif": "shown"}, Remedy("if they were labelled as a viewer shows them", {"exif": "shown"})),
    "stored": ({"exif": "stored"}, Remedy("if they were labelled as they are stored", {"exif": "stored"})),
}
NAMES_BY_TYPE = {
    ProblemType.GRID_MISMATCH: ("image", "header", "resize"),
    ProblemType.AMBIGUOUS_ORIENTATION: ("shown", "stored"),
}
# Two scores differ clearly by this much: twice the standard deviation of a decoy on a typical real image.
# The limit for a mean shrinks with the square root of the case count.
MIN_SCORE_DIFFERENCE = 0.6
# A mean score below this shows no alignment. The lowest median of 20 real datasets is 0.7.
MIN_ALIGNED_SCORE = 0.5
# A resampled channel may show the label faintly or not at all, so this limit is lower. It is a judgement.
MIN_CHANNEL_SCORE = 0.2
# These counts bound the time that an error takes. The other cases are assumed to be alike.
MAX_TRIED_CASES, MAX_RESAMPLED_CASES = 64, 8


class InterpretationTask(Struct, frozen=True):
    root: str
    files: HashedFiles
    names: tuple[str, ...]  # keys of `SETTINGS`


class Trial(Struct, frozen=True):
    """The result of trying each interpretation on one case."""

    scores: dict[str, float]  # of those under which it can be read; an empty label scores 0
    resized: EdgeSample | None  # with the label stretched over the image, whatever its grid


def add_grid_remedies(
    problems: Sequence[Problem], inventory: Inventory, analysis: DatasetAnalysis, lineage: Lineage, pool: Pool
) -> list[Problem]:
    """Return `problems`, with remedies for those of grids and of EXIF orientations.

    Labels that belong to other cases have other grids too. One problem about their pairing replaces those.
    """
    cases, result = {case.id: case for case in inventory.cases}, []
    for problem_type, group in group_by_key(problems, lambda problem: problem.type).items():
        case_ids, remedies = [problem.case_id or "" for problem in group], None
        if problem_type == ProblemType.CHANNEL_GRID_MISMATCH:
            remedies = _list_channel_remedies(
                [cases[case_id] for case_id in case_ids], inventory, analysis, pool
            )
        elif names := NAMES_BY_TYPE.get(problem_type):
            root, options = str(inventory.discovery.root), analysis.labels.options
            tasks = [
                InterpretationTask(root, get_hashed_files(inventory, cases[case_id], options), names)
                for case_id in case_ids[:MAX_TRIED_CASES]
            ]
            results = pool.map_tasks(
                try_interpretations, tasks, Trial, estimate_case_bytes(inventory), label="aligning"
            )
            trials = dict(zip(case_ids[:MAX_TRIED_CASES], results, strict=True))
            resized = {case_id: trial.resized for case_id, trial in trials.items() if trial.resized}
            finding = (
                check_alignment(inventory, analysis.edges | resized, lineage).problem if resized else None
            )
            if finding and finding.type == ProblemType.MISPAIRED_LABELS:
                result.append(finding)
                continue
            scores = {case_id: trial.scores for case_id, trial in trials.items() if trial.scores}
            remedies = _choose_remedies(case_ids, scores, inventory)
        if remedies and len(case_ids) < len(inventory.cases) / 2:
            remedies += (Remedy("to go on without those cases", make_skip_entry(case_ids, inventory)),)
        result += (replace(problem, remedies=remedies or problem.remedies) for problem in group)
    return result


def _list_channel_remedies(
    cases: Sequence[CaseFiles], inventory: Inventory, analysis: DatasetAnalysis, pool: Pool
) -> tuple[Remedy, ...]:
    """Return the remedies for `cases`, whose channels are on different grids."""
    root, options = str(inventory.discovery.root), analysis.labels.options
    sampled = cases[:: math.ceil(len(cases) / MAX_RESAMPLED_CASES)]
    tasks = [
        LabelTask(root, replace(get_hashed_files(inventory, case, options), own_grids=True))
        for case in sampled
    ]
    results = pool.map_tasks(
        score_resampled_channels, tasks, dict[str, float], estimate_case_bytes(inventory), label="aligning"
    )
    scores = {path: score for result in results for path, score in result.items()}
    remedies = [Remedy("register the channels to each other")]
    if scores and fmean(scores.values()) > MIN_CHANNEL_SCORE:
        remedies = [
            Remedy(
                "to resample the channels onto the label's grid by their headers", {"channel_grid": "header"}
            )
        ]
    roles = [role for role in inventory.discovery.roles if role.role == "image"]
    kept = [role.pattern for role in roles if scores.keys().isdisjoint(role.files)]
    if 0 < len(kept) < len(roles) and all(kept):
        remedies.append(Remedy("to use only the channels on the label's grid", options={"images": kept}))
    return tuple(remedies)


def score_resampled_channels(task: LabelTask, caches: Caches) -> dict[str, float]:
    """Return, by path, the label's score on each image file that has to be resampled."""
    scores = {}
    with suppress(DataError):
        stored = read_case(Path(task.root), task.files)
        images = iter(stored.case.images)
        for path, header in zip(task.files.images, stored.headers, strict=True):
            frames = tuple(itertools.islice(images, header.frame_count))
            if stored.diagnostics.repairs.get(path) == RESAMPLED_CHANNEL_REPAIR:
                scores[path] = _score_sample(sample_edges(replace(stored.case, images=frames)))
    return scores


def _score_sample(sample: EdgeSample | None) -> float:
    return float(score_orientations([sample], [IDENTITY])[0, 0]) if sample else 0.0


def try_interpretations(task: InterpretationTask, caches: Caches) -> Trial:
    root, samples = Path(task.root), {}
    for name in task.names:
        with suppress(DataError):
            files = replace(task.files, options=replace(task.files.options, **SETTINGS[name][0]))
            samples[name] = sample_edges(read_case(root, files).case)
    scores = {name: _score_sample(sample) for name, sample in samples.items()}
    for axes in itertools.permutations(range(3)) if "image" in task.names else ():
        with suppress(DataError):
            first = Orientation(axes)
            labels = tuple(
                replace(label, orientation=format_orientation(first)) for label in task.files.labels
            )
            files = replace(task.files, labels=labels)
            shape = read_labels(root, files, caches).case.grid.shape  # This fails quickly if no shape fits.
            sample, orientations = sample_edges(read_case(root, files).case), list_orientations([shape])
            values = (
                score_orientations([sample], orientations)[0].tolist() if sample else itertools.repeat(0.0)
            )
            texts = (format_orientation(first.compose(orientation)) for orientation in orientations)
            scores |= dict(zip(texts, values, strict=False))
            break
    return Trial(scores, samples.get("image") or samples.get("resize"))


def _choose_remedies(
    case_ids: Sequence[str], scores: dict[str, dict[str, float]], inventory: Inventory
) -> tuple[Remedy, ...]:
    """Return the remedies for `case_ids`. `scores` are by the id of a tried case, then by interpretation."""
    names = [
        name for name in next(iter(scores.values()), ()) if all(name in case for case in scores.values())
    ]
    means = {name: fmean(case[name] for case in scores.values()) for name in names}
    best_score = max(means.values(), default=0)
    min_score = best_score - MIN_SCORE_DIFFERENCE / math.sqrt(len(scores) or 1)
    if best_score < MIN_ALIGNED_SCORE:
        # The edges show nothing, so offer only what the shapes or the headers support.
        tied = [name for name in names if name in SETTINGS and name != "resize"]
    else:
        tied = [name for name in names if means[name] >= min_score and name in SETTINGS]
        tied = tied or [max(names, key=means.__getitem__)]
    exceptions = {
        case_id: max(case, key=case.__getitem__)
        for case_id, case in scores.items()
        if max(case.values()) > max((case[name] for name in tied), default=0) + 2 * MIN_SCORE_DIFFERENCE
    }
    remedies = []
    for name in tied or [""]:
        choices = dict.fromkeys(case_ids, name) | exceptions
        if remedy := _make_remedy(choices, inventory):
            remedies.append(remedy)
    if not remedies:
        remedies.append(Remedy("export each label on its image's grid, and check that they belong together"))
    return tuple(remedies)


def _make_remedy(choices: dict[str, str], inventory: Inventory) -> Remedy | None:
    """Return the remedy that gives each case id its interpretation, or None if no description does."""
    settings = {name for name in choices.values() if name in SETTINGS}
    # One description has one `label_grid`, but an orientation implies the image's grid.
    if len(settings) > 1:
        settings.discard("image")
    orientations = {
        case_id: orientation
        for case_id, name in choices.items()
        if name not in settings and (orientation := parse_orientation("x,y" if name == "image" else name))
    }
    if len(settings) > 1 or "" in choices.values():
        return None
    remedy = SETTINGS[settings.pop()][1] if settings else Remedy("")
    if not orientations:
        return remedy
    phrases = " or ".join(dict.fromkeys(map(describe_orientation, orientations.values())))
    text = f"the labels' voxels follow the images' edges when they are {phrases}; to correct them in OUT"
    return Remedy(text, remedy.entries | make_orientation_entry(orientations, inventory))
