"""Parse delimited text, a workbook or a JSON file as tables of text cells, and serialize edited rows."""

import copy
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from augctl.core import limits
from augctl.io.text import DocumentError, decode_text, format_json, parse_json

CSV_EXTENSIONS = (".csv", ".tsv")
LIST_EXTENSIONS = (".txt", ".lst", ".list")
WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_EXTENSION = ".json"
EXTENSIONS = (*CSV_EXTENSIONS, *LIST_EXTENSIONS, *WORKBOOK_EXTENSIONS, JSON_EXTENSION)
DELIMITERS = ",;\t|"
DELIMITER_SAMPLE_ROWS = 200
# A longer list inside a record is data, such as a polygon, and gives no cells. The length is a judgement.
MAX_JSON_LIST_CELLS = 16
MAX_JSON_DEPTH = 8
FORMULA_PATTERN = re.compile(r"[=@\t\r]|[-+](?![\d.,]*$)")  # A spreadsheet would evaluate such a cell.

type JsonPath = tuple[str | int, ...]
type CellScorer = Callable[[str], int]


@dataclass(frozen=True, slots=True)
class Row:
    cells: tuple[str, ...]  # There is one stripped cell for each column of the table.
    line_range: tuple[int, int] = (0, 0)  # The start and stop line indices, in delimited text.
    item: Any = None  # In JSON, the value that the cells come from.
    paths: tuple[JsonPath | None, ...] = ()  # The path of each cell in `item`, or None for its key.


@dataclass(frozen=True, eq=False)
class Table:
    rows: list[Row]  # These include titles and the header, but no empty rows.
    keys: JsonPath = ()  # The sheet name, or the path in a JSON document.
    headings: tuple[str, ...] | None = None  # Only JSON has headings apart from the rows.


@dataclass(frozen=True, eq=False)
class TableFile:
    tables: list[Table]
    delimiter: str = ""  # This is empty unless the file is delimited text.
    json_value: Any = None

    @property
    def is_writable(self) -> bool:
        return bool(self.delimiter) or self.json_value is not None


def parse_tables(
    name: str,
    content: bytes,
    score_cell: CellScorer = lambda cell: 0,
    is_section_key: Callable[[str], object] = lambda key: False,
) -> TableFile:
    """Parse `content` by the file extension of `name`; a file with an unknown extension is delimited text.

    The delimiter is the one whose cells get the highest total from `score_cell`. A JSON object with a key
    for which `is_section_key` is true contains tables, and is not a row.
    """
    if name.lower().endswith(WORKBOOK_EXTENSIONS):
        return TableFile(_parse_workbook(name, content))
    text = decode_text(name, content)
    if name.lower().endswith(JSON_EXTENSION):
        value = parse_json(name, text)
        return TableFile(list(_find_json_tables(value, (), is_section_key)), json_value=value)
    # A cell may hold an encoded mask.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TEXT_BYTES))
    delimiter = _detect_delimiter(text, score_cell, allow_space=name.lower().endswith(LIST_EXTENSIONS))
    return TableFile([Table(_pad_rows(list(_parse_rows(text, delimiter))))], delimiter)


def find_header(
    rows: Iterator[Sequence[str]], required: set[str], normalize_heading: Callable[[str], str]
) -> list[str]:
    """Consume `rows` up to the first with all `required` headings, and return it normalized, or []."""
    candidates = (list(map(normalize_heading, row)) for row in rows)
    return next((headings for headings in candidates if required <= {*headings}), [])


def _parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    start = 0
    for fields in reader:
        cells = tuple(_unescape_formula(field.strip()) for field in fields)
        if any(cells):
            yield Row(cells, (start, reader.line_num))
        start = reader.line_num


def _detect_delimiter(text: str, score_cell: CellScorer, allow_space: bool) -> str:
    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = list(islice(_parse_rows(text, delimiter), DELIMITER_SAMPLE_ROWS))
        [(width, row_count)] = Counter(len(row.cells) for row in rows).most_common(1) or [(1, 0)]
        score = sum(score_cell(cell) for row in rows for cell in row.cells)
        if delimiter == " ":  # Names and prose contain spaces, so require equal widths and lose ties.
            return (score if row_count == len(rows) else 0), -1
        return score, (row_count if width > 1 else 0)

    candidates = [delimiter for delimiter in DELIMITERS if delimiter in text] or [","]
    if allow_space:
        candidates.append(" ")
    return max(candidates, key=score_delimiter)


def _pad_rows(rows: Sequence[Row]) -> list[Row]:
    width = max((len(row.cells) for row in rows), default=0)
    return [Row(row.cells + ("",) * (width - len(row.cells)), row.line_range) for row in rows]


def _format_cell(value: object) -> str:
    is_integral = isinstance(value, float) and value.is_integer()
    return "" if value is None else f"{value:.0f}" if is_integral else str(value).strip()


def _parse_workbook(name: str, content: bytes) -> list[Table]:
    from python_calamine import CalamineError, CalamineWorkbook  # Few datasets need this import.

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {
            sheet: workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python()
            for sheet in workbook.sheet_names
        }
    except CalamineError as error:
        raise DocumentError(name, f"not a readable workbook ({error})") from None
    return [
        Table([Row(cells) for values in rows if any(cells := tuple(map(_format_cell, values)))], (sheet,))
        for sheet, rows in sheets.items()
    ]


def _is_scalar(value: object) -> bool:
    return not isinstance(value, list | dict)


def _find_json_tables(value: Any, keys: JsonPath, is_section_key: Callable[[str], object]) -> Iterator[Table]:
    """Yield the tables in `value`: each list, and each object of scalars or of flat records."""

    def is_section(item: Any) -> bool:
        return isinstance(item, dict) and any(
            is_section_key(key) and not _is_scalar(child) for key, child in item.items()
        )

    def is_flat_record(item: Any) -> bool:
        return isinstance(item, dict) and all(map(_is_scalar, item.values()))

    if _is_scalar(value) or len(keys) > MAX_JSON_DEPTH:
        return
    items = dict(enumerate(value)) if isinstance(value, list) else value
    if isinstance(value, list):
        is_table = not any(map(is_section, value))
    else:
        is_table = all(map(_is_scalar, value.values())) or all(map(is_flat_record, value.values()))
    if not is_table or is_section(value):
        for key, item in items.items():
            yield from _find_json_tables(item, (*keys, key), is_section_key)
        return
    records: list[dict[JsonPath | None, Any]] = [
        ({} if isinstance(value, list) else {None: key}) | dict(_flatten_item(item, ()))
        for key, item in items.items()
    ]
    paths = tuple(dict.fromkeys(path for record in records for path in record))
    rows = [
        Row(tuple(_format_cell(record.get(path)) for path in paths), item=item, paths=paths)
        for record, item in zip(records, items.values(), strict=True)
        if paths
    ]
    # In {"a": "train"} the values have no heading of their own, so the object's key is used.
    default_heading = str(keys[-1]) if keys and isinstance(value, dict) else ""
    headings = tuple("id" if path is None else str(path[0]) if path else default_heading for path in paths)
    yield Table(rows, keys, headings)


def _flatten_item(item: Any, path: JsonPath) -> Iterator[tuple[JsonPath | None, Any]]:
    if _is_scalar(item):
        yield path, item
    elif isinstance(item, dict) and not path:
        for key, value in item.items():
            yield from _flatten_item(value, (key,))
    elif isinstance(item, list) and len(item) <= MAX_JSON_LIST_CELLS:
        yield from (((*path, index), value) for index, value in enumerate(item) if isinstance(value, str))


def format_tables(name: str, file: TableFile, rows: Mapping[Table, Sequence[Row]]) -> str:
    """Serialize a writable `file`, with the rows of each table that is a key of `rows` replaced."""
    if file.delimiter:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=file.delimiter, lineterminator="\n")
        is_list = name.lower().endswith(LIST_EXTENSIONS)
        for row in rows[file.tables[0]]:
            writer.writerow(_trim_cells(row.cells) if is_list else map(_escape_formula, row.cells))
        return text.getvalue()
    root = [copy.deepcopy(file.json_value)]
    for table, new_rows in rows.items():
        parent, key = _find_parent(root, (0, *table.keys))
        if isinstance(parent[key], list):
            parent[key] = list(map(_build_item, new_rows))
        else:
            parent[key] = {row.cells[0]: _build_item(row) for row in new_rows}
    return format_json(root[0])


def _trim_cells(cells: Sequence[str]) -> Iterable[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _find_parent(value: Any, path: JsonPath) -> tuple[Any, Any]:
    for key in path[:-1]:
        value = value[key]
    return value, path[-1]


def _build_item(row: Row) -> Any:
    """Return the JSON value of an edited `row`. A number stays a number if its new cell is an integer."""
    root, old_values = [copy.deepcopy(row.item)], dict(_flatten_item(row.item, ()))
    for path, cell in zip(row.paths, row.cells, strict=True):
        if path is None or not (path in old_values or (len(path) == 1 and isinstance(row.item, dict))):
            continue  # The column belongs to another item, and has no position in this one.
        if cell != _format_cell(old_values.get(path)):
            parent, key = _find_parent(root, (0, *path))
            if isinstance(old_values.get(path), bool) and cell in ("True", "False"):
                parent[key] = cell == "True"
            else:
                is_number = not isinstance(old_values.get(path), str) and re.fullmatch(r"-?\d+", cell)
                parent[key] = int(cell) if is_number else cell
    return root[0]


def _escape_formula(cell: str) -> str:
    return "'" + cell if FORMULA_PATTERN.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell[1:]) else cell
