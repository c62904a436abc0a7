import json
from collections.abc import Iterator, Sequence
from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.keywords import ConvertKeywords


@click.command("convert", params=options.build_options(ConvertKeywords, options.JSON_LINES))
@click.argument("source", type=options.EXISTING_PATH)
@click.argument("out", type=options.ANY_PATH, metavar="DATA")
def command(**parameters: Any) -> None:
    """Make a dataset from the export of a scanner or an annotation tool.

    SOURCE has DICOM with RTSTRUCT or SEG; images with COCO, YOLO, labelme, CVAT, Label Studio, VIA, QuPath
    or ImageJ annotations; or HDF5, npz or npy arrays. The other commands read DATA with no option.

    \b
    augctl convert exports data --dry-run
    augctl convert dicom data --series ct --class 'tumour=GTV*'
    augctl convert dicom data --channels ct,pet
    """
    conversion = augctl.convert(**options.to_keywords(parameters))
    if parameters["as_json"]:
        console.print_lines(map(json.dumps, conversion.records))
    else:
        console.print_lines(
            [str(conversion.table)] if conversion.table else _format_records(conversion.records)
        )


def _format_records(records: Sequence[dict[str, Any]]) -> Iterator[str]:
    rows = [("case", "patient", "split", "size", "source", "structures")]
    for record in records:
        size = " x ".join(map(str, record["size"][: 2 if record["size"][2] == 1 else 3]))
        structures = ", ".join(f"{name} ({count:,})" for name, count in record["structures"].items())
        source = f"{record['source']} {record['description']}".strip()
        rows.append((record["case"], str(record["patient"]), record["split"], size, source, structures))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
