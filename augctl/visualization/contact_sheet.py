"""Plot a contact sheet: a row per host, with the original first, and a caption under each tile."""

import io
import textwrap
from pathlib import Path
from typing import Any

import msgspec
import PIL.Image
from PIL import ImageDraw, ImageFont, PngImagePlugin

from augctl.core.class_ids import format_class_id
from augctl.core.errors import DataError, UsageError
from augctl.core.step import IntensityStep, Step
from augctl.dataset.inventory import Inventory
from augctl.dataset.model import Dataset
from augctl.output import disk
from augctl.output.atomic_files import OutputPaths
from augctl.output.sample import Sample
from augctl.output.schema import NO_STEPS
from augctl.output.step_codec import decode_steps
from augctl.parallel.pool import Pool
from augctl.visualization import planes, tiles
from augctl.visualization.destination import check_replaceable
from augctl.workflows import summary
from augctl.workflows.decisions import load_for_request, make_decisions
from augctl.workflows.job import Job
from augctl.workflows.plan import Plan
from augctl.workflows.planning import make_plan
from augctl.workflows.sampling import Subset

SOFTWARE_TAG = "augctl preview"  # The PNG's "Software" text, which identifies an earlier preview.
MARGIN, LINE_HEIGHT, CHARACTER_WIDTH = 8, 16, 7  # in pixels
BACKGROUND_COLOUR = (24, 24, 28)
TEXT_COLOUR = (240, 240, 240)
SECONDARY_TEXT_COLOUR = (170, 170, 176)
MAX_LEGEND_CLASSES = 12
MAX_CAPTION_LINES = 6
# These fields of steps are too long or too uninformative for a caption.
OMITTED_STEP_FIELDS = {
    "channel",
    "seed",
    "nodes",
    "weights",
    "transform",
    "boxes",
    "moves",
    "frequency",
    "phase",
    "order",
    "intensity",
    "pieces",
    "tissue",
    "split",
    "classes",
    "slope",
    "invert",
    "level",
}


def write_contact_sheet(job: Job, data_path: Path, png_path: Path) -> None:
    """Write a contact sheet of the samples that a run with the same options would write."""
    options = job.options
    if not options["carvemix"]:
        options.reject_mix_options("`carvemix=True`")
    if options["copies"] == 0:
        raise UsageError("`copies`: expected an integer of at least 1, as a preview shows samples; found 0")
    _check_png_path(png_path, options["overwrite"])
    inventory, request = job.prepare_run(data_path, options["carvemix"])
    _check_outside_case_directories(png_path, inventory)
    decisions = make_decisions(load_for_request(inventory, request, job.pool), request, job.pool, {})
    plan, decisions, _ = make_plan(decisions, "", job.pool, Subset(options["rows"], options["columns"]))
    job.notify_all(summary.summarize_dataset(decisions))
    _plot_sheet(plan, decisions.dataset, options["channel"], job.pool, png_path)
    if plan.failures:
        raise DataError(*plan.failures.values())


def _check_png_path(png_path: Path, overwrite: bool) -> None:
    if png_path.suffix.lower() != ".png":
        raise UsageError(f"{png_path}: a contact sheet is a PNG; use a name that ends in .png")
    check_replaceable(png_path, SOFTWARE_TAG, "preview", overwrite)


def _check_outside_case_directories(png_path: Path, inventory: Inventory) -> None:
    root = inventory.discovery.root
    directories = {(root / path).parent for case in inventory.cases for path in case.files}
    if png_path.parent.resolve() in {directory.resolve() for directory in directories}:
        raise UsageError(
            f"{png_path}: this directory contains DATA's images, so the sheet would be read as one;"
            " choose a path outside it"
        )


def _plot_sheet(plan: Plan, dataset: Dataset, channel_index: int, pool: Pool, png_path: Path) -> None:
    rows: dict[str, list[Sample]] = {}
    for sample in plan.samples:
        if sample.steps != NO_STEPS:
            host_id = sample.host
            row = rows.setdefault(host_id, [Sample(host_id, (host_id,), (), {}, {}, NO_STEPS, ())])
            row.append(sample)
    class_ids = tuple(class_id for class_id in dataset.training_class_ids if class_id != dataset.background)
    samples = [sample for row in rows.values() for sample in row]
    tasks = [
        tiles.TileTask(task, channel_index, class_ids)
        for task in plan.make_write_tasks(OutputPaths("", ""), samples, 1)
    ]
    encoded_tiles = pool.map_tasks(tiles.plot_tile, tasks, bytes, plan.max_case_bytes, label="plotting")
    tile_images = {
        task.sample.id: PIL.Image.open(io.BytesIO(png))
        for task, png in zip(tasks, encoded_tiles, strict=True)
    }

    column_widths = [
        max(tiles.TILE_SIDE, *(tile_images[row[index].id].width for row in rows.values() if index < len(row)))
        for index in range(max(map(len, rows.values())))
    ]
    captions = {
        sample.id: _format_caption(sample, channel_index, width // CHARACTER_WIDTH)
        for row in rows.values()
        for sample, width in zip(row, column_widths, strict=False)
    }
    row_heights = [
        max(tile_images[sample.id].height + LINE_HEIGHT * len(captions[sample.id]) for sample in row)
        + 2 * MARGIN
        for row in rows.values()
    ]
    sheet_width = sum(column_widths) + MARGIN * (len(column_widths) + 1)
    sheet_height = sum(row_heights) + 2 * MARGIN + LINE_HEIGHT
    sheet = PIL.Image.new("RGB", (sheet_width, sheet_height), BACKGROUND_COLOUR)
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    _plot_legend(canvas, font, plan, dataset, class_ids)
    top = 2 * MARGIN + LINE_HEIGHT
    for row, height in zip(rows.values(), row_heights, strict=True):
        left = MARGIN
        for sample, width in zip(row, column_widths, strict=False):
            tile = tile_images[sample.id]
            sheet.paste(tile, (left, top))
            for line_index, line in enumerate(captions[sample.id]):
                colour = SECONDARY_TEXT_COLOUR if line_index else TEXT_COLOUR
                canvas.text((left, top + tile.height + 2 + line_index * LINE_HEIGHT), line, colour, font)
            left += width + MARGIN
        top += height
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", SOFTWARE_TAG)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", pnginfo=metadata, compress_level=3)
    disk.write_atomically(png_path, buffer.getvalue())


def _plot_legend(
    canvas: ImageDraw.ImageDraw, font: Any, plan: Plan, dataset: Dataset, class_ids: tuple[int, ...]
) -> None:
    entries = [("outlines:", TEXT_COLOUR)]
    for class_id in class_ids[:MAX_LEGEND_CLASSES]:
        text = f"{format_class_id(class_id)} {dataset.class_names.get(class_id, '')}".strip()
        entries.append((text, planes.get_class_colour(class_id, class_ids)))
    if len(class_ids) > MAX_LEGEND_CLASSES:
        entries.append((f"and {len(class_ids) - MAX_LEGEND_CLASSES} more", SECONDARY_TEXT_COLOUR))
    if plan.header.mix:
        text = "a mix shows its host, its donor, the result with M dashed, then bare and close up"
        entries.append((text, tiles.MIX_MASK_COLOUR))
    if plan.header.recipe["steps"]:
        entries.append(("the grid shows the warp", tiles.GRID_COLOUR))
    left = float(MARGIN)
    for text, colour in entries:
        canvas.text((left, MARGIN), text, colour, font)
        left += canvas.textlength(text, font) + 2 * MARGIN


def _format_caption(sample: Sample, channel_index: int, max_line_length: int) -> list[str]:
    """Return the lines of a caption: the sample's id, then the steps that affect the plotted channel."""
    steps = [
        step
        for step in decode_steps(sample.steps)
        if not isinstance(step, IntensityStep) or step.channel == channel_index
    ]
    text = "original" if sample.steps == NO_STEPS else "; ".join(map(_format_step, steps))
    return [sample.id[:max_line_length], *textwrap.wrap(text, max_line_length, max_lines=MAX_CAPTION_LINES)]


def _format_step(step: Step) -> str:
    fields = msgspec.to_builtins(step)
    values = (value for key, value in fields.items() if key not in OMITTED_STEP_FIELDS)
    words = [_format_value(value) for value in values if value and not isinstance(value, bool)]
    return " ".join([*words, "(gentle)"] if fields.get("gentle") else words)


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return ",".join(map(_format_value, value.values() if isinstance(value, dict) else value))
    return f"{round(value, 2):.3g}" if isinstance(value, float) else str(value)
