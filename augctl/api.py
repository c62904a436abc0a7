"""The public functions. docs/python.md describes them, and each command is a thin wrapper of one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from augctl.core.keywords import (
    CarvemixKeywords,
    ConvertKeywords,
    ExecutionKeywords,
    ExpandKeywords,
    InspectKeywords,
    OpenKeywords,
    PathLike,
    ReportKeywords,
    SheetKeywords,
    WriteKeywords,
)
from augctl.importers.result import Conversion
from augctl.output.verify import verify_output
from augctl.workflows.expand import expand_dataset
from augctl.workflows.inspection import inspect_dataset
from augctl.workflows.job import Result, require_existing_path, start_job
from augctl.workflows.open_dataset import OpenDataset
from augctl.workflows.options import ParsedOptions
from augctl.workflows.replay import replay_manifest


def expand(data: PathLike, out: PathLike, **keywords: Unpack[ExpandKeywords]) -> Result:
    """Write new samples of each case to `out`, using a recipe. Repeat the call to resume or update."""
    with start_job(ParsedOptions(keywords, ExpandKeywords)) as job:
        return expand_dataset(job, job.to_worker_path(data), job.to_worker_path(out), is_mixing=False)


def carvemix(data: PathLike, out: PathLike, **keywords: Unpack[CarvemixKeywords]) -> Result:
    """Write new samples that paste a donor's lesion into a host, then apply `recipe` if it is set."""
    with start_job(ParsedOptions(keywords, CarvemixKeywords)) as job:
        return expand_dataset(job, job.to_worker_path(data), job.to_worker_path(out), is_mixing=True)


def convert(source: PathLike, out: PathLike, **keywords: Unpack[ConvertKeywords]) -> Conversion:
    """Write the export of a scanner or an annotation tool to `out`, as a dataset."""
    from augctl.workflows.convert import convert_export

    with start_job(ParsedOptions(keywords, ConvertKeywords)) as job:
        return convert_export(job, Path(source), Path(out))


def inspect(data: PathLike, **keywords: Unpack[InspectKeywords]) -> dict[str, Any]:
    """Analyze a dataset. Errors that would stop a run are listed under "problems", not raised."""
    with start_job(ParsedOptions(keywords, InspectKeywords)) as job:
        return inspect_dataset(Path(data), job.scan_dataset(Path(data)), job.pool, job.options["describe"])


def open(data: PathLike, **keywords: Unpack[OpenKeywords]) -> OpenDataset:
    """Open an input or output dataset, to read its folds and to render samples in memory."""
    return OpenDataset(Path(data), ParsedOptions(keywords, OpenKeywords))


def contact_sheet(data: PathLike, png: PathLike, **keywords: Unpack[SheetKeywords]) -> Path:
    """Plot the samples that a run would write, as `augctl preview` does, and return the PNG's path."""
    from augctl.visualization import contact_sheet

    with start_job(ParsedOptions(keywords, SheetKeywords)) as job:
        contact_sheet.write_contact_sheet(job, Path(data), Path(png))
    return Path(png)


def report(out: PathLike, html: PathLike, **keywords: Unpack[ReportKeywords]) -> Path:
    """Write a page that reviews the samples of `out`, or any dataset, and return its path."""
    from augctl.visualization.report.page import write_report

    with start_job(ParsedOptions(keywords, ReportKeywords)) as job:
        write_report(job, Path(out), Path(html))
    return Path(html)


def verify(out: PathLike, **keywords: Unpack[ExecutionKeywords]) -> list[str]:
    """Return a message for each missing, changed or untracked file in `out`, and for each leak."""
    with start_job(ParsedOptions(keywords, ExecutionKeywords)) as job:
        errors, notices = verify_output(require_existing_path(Path(out)), job.pool)
        job.notify_all(notices)
    return errors


def replay(
    manifest: PathLike,
    data: PathLike,
    out: PathLike,
    only: str | Sequence[str] = (),
    **keywords: Unpack[WriteKeywords],
) -> Result:
    """Rebuild a dataset, or the cases named in `only`, from its manifest and the originals."""
    case_ids = [only] if isinstance(only, str) else list(only)
    with start_job(ParsedOptions(keywords, WriteKeywords)) as job:
        data_path = require_existing_path(job.to_worker_path(data))
        return replay_manifest(job, Path(manifest), data_path, job.to_worker_path(out), case_ids)
