"""Write the report: one HTML file that embeds its images, styles and script."""

import base64
import hashlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from augctl.core.errors import UsageError
from augctl.core.flags import convert_keywords_to_flags
from augctl.core.notices import Notice, WarningNotice
from augctl.core.strings import CONTROL_CHARACTER, format_count, format_list
from augctl.discovery.tree import MANIFEST_FILE, is_own_manifest
from augctl.output import disk
from augctl.output.step_codec import decode_steps
from augctl.visualization import planes
from augctl.visualization.destination import check_replaceable
from augctl.visualization.report import folds, methods, plots, step_text
from augctl.visualization.report.data_subject import load_data_subject
from augctl.visualization.report.gallery import plot_gallery
from augctl.visualization.report.model import ReportCase, Subject
from augctl.visualization.report.outliers import rank_samples
from augctl.visualization.report.output_subject import load_output_subject
from augctl.workflows.job import Job, require_existing_path
from augctl.workflows.open_dataset import REDISCOVERY_KEYWORDS

SOFTWARE_TAG = '<meta name="generator" content="augctl report">'  # It identifies an earlier report.
MAX_LISTED_SAMPLES = 3000  # by rank, including those without images
MAX_EXPANDED_CLASSES = 8  # With more, the legend and the further plots are collapsed.


class _Operation(msgspec.Struct):
    op: str


def write_report(job: Job, dataset_path: Path, html_path: Path) -> None:
    """Write the report of `dataset_path`, which is an OUT or a plain DATA."""
    require_existing_path(dataset_path)
    if html_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{html_path}: a report is an HTML file; use a name that ends in .html")
    check_replaceable(html_path, SOFTWARE_TAG, "report", job.options["overwrite"])
    subject = _load_subject(job, dataset_path)
    context = _build_context(job, subject)
    content = _render_page(context).encode()
    disk.write_atomically(html_path, content)
    shown_count = sum(sample in context["gallery"].figures for sample in subject.samples)
    contents = f"{shown_count:,} of {format_count(len(subject.samples), 'sample')}"
    if not subject.samples:
        contents = format_count(len(context["gallery"].figures), "case")
    job.notify(Notice(f"wrote {html_path}, {len(content) / 1e6:.1f} MB, with images of {contents}"))
    if subject.header and html_path.resolve().is_relative_to(dataset_path.resolve()):
        job.notify(WarningNotice(f"{html_path} is within OUT, so verify reports it as stray; move it"))
    if subject.samples and not subject.originals:
        job.notify(Notice(f"{dataset_path} has no originals; set `data` to show and compare with them"))


def _load_subject(job: Job, dataset_path: Path) -> Subject:
    data_path = job.options["data"] and require_existing_path(Path(job.options["data"]))
    root = dataset_path.parent if dataset_path.name == MANIFEST_FILE else dataset_path
    if not is_own_manifest(root / MANIFEST_FILE):
        if data_path:
            raise UsageError(
                f"`data`: {dataset_path} has no {MANIFEST_FILE}, so it lacks no originals; omit it"
            )
        return load_data_subject(job.scan_dataset(dataset_path), job.pool)
    keywords = (*REDISCOVERY_KEYWORDS, "skip_unpaired", "modality", "background_label")
    if names := job.options.list_non_default(keywords):
        raise UsageError(
            f"{format_list(f'`{name}`' for name in names)}: {root} is read as its manifest records; omit that"
        )
    return load_output_subject(root, data_path, job.pool)


def _build_context(job: Job, subject: Subject) -> dict[str, Any]:
    outliers = rank_samples(subject, job.pool)
    gallery = plot_gallery(subject, outliers, job.pool)
    decoder = msgspec.json.Decoder(list[_Operation])
    operations = {sample: {step.op for step in decoder.decode(sample.steps)} for sample in subject.samples}
    used_operations = set().union(*operations.values())
    fold_counts = folds.count_folds(subject)
    figures = [figure for case_figures in gallery.figures.values() for figure in case_figures]
    images = {image: figure for figure in figures for image in (figure.image, figure.outlines)}
    source_ids = sorted({case_id for sample in subject.samples for case_id in sample.source_ids})

    def describe_steps(sample: ReportCase) -> list[str]:
        is_2d = bool(subject.grid and subject.grid.shape[0] == 1)
        return list(step_text.describe_steps(decode_steps(sample.steps), is_2d))

    def format_colour(class_id: int) -> str:
        return f"#{bytes(planes.get_class_colour(class_id, subject.class_ids)).hex()}"

    return {
        "subject": subject,
        "outliers": outliers,
        "gallery": gallery,
        "images": images,
        "image_ids": {image: index for index, image in enumerate(images)},
        "source_indices": {case_id: index for index, case_id in enumerate(source_ids)},
        "operations": operations,
        "operation_names": {op: step_text.OPERATION_TEXTS[op][0] for op in sorted(used_operations)},
        "class_plots": list(plots.compute_plots(subject)),
        "folds": fold_counts,
        "class_gaps": list(folds.describe_class_gaps(fold_counts, subject)),
        "methods": methods.write_methods(subject, used_operations) if subject.samples else None,
        "describe_steps": describe_steps,
        "format_colour": format_colour,
    }


def _render_page(context: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count_of": format_count,
        "base64": _encode_base64,
        "flags": convert_keywords_to_flags,
    }
    style, script = (
        resources.read_text(__package__, "templates", name, encoding="utf-8")
        for name in ("page.css", "page.js")
    )
    page = environment.get_template("page.html").render(
        context,
        software_tag=SOFTWARE_TAG,
        style=style,
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
        max_listed_samples=MAX_LISTED_SAMPLES,
        max_expanded_classes=MAX_EXPANDED_CLASSES,
    )
    # A name may contain surrogates, which UTF-8 cannot encode, or controls that reorder the text around it.
    return "\n".join(
        CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], line) for line in page.split("\n")
    )


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
