from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, zip_longest
from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.errors import DataError
from augctl.core.flags import convert_keywords_to_flags
from augctl.core.grouping import group_by_key
from augctl.core.keywords import InspectKeywords
from augctl.core.strings import format_count, format_list

type Row = tuple[str, str]  # a heading and its text

MAX_NEAR_DUPLICATE_GROUPS = 30
MAX_CLUSTERS = 10
JSON_REPORT = click.Option(["--json", "as_json"], is_flag=True, help="Print the report as one JSON object.")


@click.command("inspect", params=options.build_options(InspectKeywords, JSON_REPORT))
@click.argument("data", type=options.EXISTING_PATH)
def command(**parameters: Any) -> None:
    """Report the contents and problems of DATA.

    This is the analysis that expand and carvemix run before they write. The exit status is 1 if it
    finds a problem.
    """
    import msgspec

    report = augctl.inspect(**options.to_keywords(parameters))
    cli_report = report | {
        key: list(map(convert_keywords_to_flags, report[key])) for key in ("notes", "problems")
    }
    if parameters["as_json"]:
        console.print_lines([msgspec.json.encode(cli_report) + b"\n"])
    elif parameters["describe"]:
        console.print_lines(report.get("description", "").splitlines())
    else:
        console.print_lines(f"{heading:<15} {text}" for heading, text in _iter_summary_rows(cli_report))
    if report["problems"]:
        raise DataError(*report["problems"])


def _iter_summary_rows(report: dict[str, Any]) -> Iterator[Row]:
    cases = [case for case in report["cases"] if "size" in case]  # Only analyzed cases have statistics.
    split_sizes = Counter(case["split"] for case in report["cases"])
    case_ids = format_list((case["id"] for case in report["cases"]), 3)
    spacings = (
        f"{_format_dimensions(case['spacing_mm'])} mm" if case["spacing_mm"] else "unspecified"
        for case in cases
    )
    # A case's "types" are the data types of its images, followed by that of its label.
    image_types = _format_frequencies(name for case in cases for name in sorted({*case["types"][:-1]}))
    label_types = _format_frequencies(case["types"][-1] for case in cases)
    mirrored_axes = (", ".join(case["mirrored"]) for case in cases)
    borders = (f"tissue along {axes}" if axes else "background" for axes in mirrored_axes)
    yield "layout", report["layout"]
    yield from _iter_file_rows(report["files"])
    yield "cases", f"{format_list(f'{size} {split}' for split, size in split_sizes.items())}: {case_ids}"
    yield "patients", f"{report['evidence']} ({format_list(report['patients'], 3)})"
    yield from _iter_near_duplicate_rows(report)
    yield "sizes", _format_frequencies(_format_dimensions(case["size"]) for case in cases)
    yield "spacings", _format_frequencies(spacings)
    yield "data types", f"images {image_types}; labels {label_types}"
    yield "borders", _format_frequencies(borders)
    for index, channels in enumerate(zip_longest(*(case["channels"] for case in cases))):
        yield f"channel {index}", _format_channel([channel for channel in channels if channel])
    yield from _iter_cluster_rows(cases)
    if report["instances"]:
        yield "labels", f"instances, up to {len(report['classes']) - 1} per case"
    else:
        yield from ((f"class {entry['class']}", _format_class(entry)) for entry in report["classes"])
    if (rank := report["alignment"]["rank"]) is not None:
        worst = ", ".join(f"{case['id']} ({case['rank']:.0%})" for case in report["alignment"]["worst"])
        yield (
            "alignment",
            f"a label beats {rank:.0%} of the others on its image" + (worst and f"; worst: {worst}"),
        )
    yield from (("note", note) for note in report["notes"])
    yield "problems", str(len(report["problems"]) or "none")


def _iter_file_rows(file_groups: list[dict[str, Any]]) -> Iterator[Row]:
    """Yield one row for consecutive file groups with equal role and evidence, such as many structures."""
    for (role, evidence), matching in groupby(file_groups, lambda group: (group["role"], group["evidence"])):
        groups = list(matching)
        patterns = format_list((group["pattern"] for group in groups), 4)
        file_count = format_count(sum(group["files"] for group in groups), "file")
        yield "unused" if role == "none" else role, f"{patterns} ({file_count}): {evidence}"


def _iter_near_duplicate_rows(report: dict[str, Any]) -> Iterator[Row]:
    split_by_case = {case["id"]: case["split"] for case in report["cases"]}
    groups = report["twins"]
    for case_ids in groups[:MAX_NEAR_DUPLICATE_GROUPS]:
        splits = {case_id: split_by_case.get(case_id, "train") for case_id in case_ids}
        spans_splits = len(set(splits.values())) > 1
        names = (f"{case_id} ({splits[case_id]})" if spans_splits else case_id for case_id in case_ids)
        yield "near-duplicates", format_list(names, 8)
    if (omitted_count := len(groups) - MAX_NEAR_DUPLICATE_GROUPS) > 0:
        yield "near-duplicates", f"and {format_count(omitted_count, 'more group')}; --json lists them all"


def _iter_cluster_rows(cases: list[dict[str, Any]]) -> Iterator[Row]:
    clusters = group_by_key(cases, lambda case: case["cluster"])
    for index in sorted(clusters)[:MAX_CLUSTERS] if len(clusters) > 1 else ():
        case_ids = format_list((case["id"] for case in clusters[index]), 3)
        yield f"cluster {index}", f"{format_count(len(clusters[index]), 'similar case')}: {case_ids}"
    if (omitted_count := len(clusters) - MAX_CLUSTERS) > 0:
        yield "clusters", f"and {omitted_count:,} more; --json lists them all"


def _format_frequencies(values: Iterable[str]) -> str:
    """List the most common values, with their counts if they are not all equal."""
    counts = Counter(values)
    items = (f"{value} ({count})" if len(counts) > 1 else value for value, count in counts.most_common())
    return format_list(items, 4)


def _format_dimensions(dimensions: Iterable[float]) -> str:
    return " x ".join(f"{dimension:.6g}" for dimension in dimensions)


def _format_channel(entries: list[dict[str, Any]]) -> str:
    """Summarize one channel, from its entry in each case."""
    low, high = min(entry["low"] for entry in entries), max(entry["high"] for entry in entries)
    backgrounds = _format_frequencies(
        "constant background" if entry["flat"] else "no constant background" for entry in entries
    )
    modalities = _format_frequencies(map(_format_modality, entries))
    return ", ".join(filter(None, (entries[0]["name"], modalities, f"{low:.5g} to {high:.5g}", backgrounds)))


def _format_modality(entry: dict[str, Any]) -> str:
    """Return a text such as `relative T1 MRI`."""
    if entry["constant"]:
        return "constant"
    kind = None if (entry["kind"], entry["modality"]) == ("ct", "CT") else entry["kind"]
    return " ".join(filter(None, (kind, entry["sequence"], entry["modality"])))


def _format_class(entry: dict[str, Any]) -> str:
    case_count = entry["cases"]
    volume = (
        f"{entry['ml'] / case_count:,.2f} ml" if entry["ml"] else f"{entry['voxels'] // case_count:,} voxels"
    )
    return ", ".join(
        filter(None, (entry["name"], f"in {format_count(case_count, 'case')}", f"{volume} on average"))
    )
