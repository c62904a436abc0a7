"""The layout in which a CSV file lists the image and label paths of each case."""

import os
import re
from collections import ChainMap
from collections.abc import Hashable
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from augctl.core.errors import DataError
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.core.strings import split_words
from augctl.discovery.layouts import file_groups, names, roles
from augctl.discovery.layouts.file_groups import FileGroup, select_groups
from augctl.discovery.layouts.listed_cases import make_listed_templates, resolve_listed_path
from augctl.discovery.layouts.names import find_split_word, parse_split
from augctl.discovery.layouts.patterns import RoleOverrides
from augctl.discovery.model import TEST, VAL, Discovery, OutputCase, PairsTable, Role, Split
from augctl.discovery.tree import FileTree
from augctl.io import tables
from augctl.io.formats import FORMATS_BY_EXTENSION, split_extension
from augctl.io.tables import Row, TableFile
from augctl.io.text import read_bytes

ID_HEADING = re.compile(r"case(id|name)?|id|name")


@dataclass(frozen=True)
class _ParsedTable:
    file: TableFile
    header: tuple[str, ...]  # empty if there is none
    header_row_count: int
    image_columns: list[int]
    label_columns: list[int]
    id_column: int | None

    @cached_property
    def rows(self) -> list[tuple[str, ...]]:
        return [row.cells for row in self.file.tables[0].rows[self.header_row_count :]]


def _is_image_path(cell: str) -> bool:
    return bool(split_extension(cell)[1])


def _parse_table(path: Path) -> _ParsedTable | None:
    """Parse the table at `path`. Return None if no row has two image paths."""
    if path.suffix.lower() in (*tables.WORKBOOK_EXTENSIONS, tables.JSON_EXTENSION):
        raise DataError(
            f"{path}: expected CSV, because a table of pairs gains a row per sample; save it as CSV"
        )
    file = tables.parse_tables(str(path), read_bytes(path), _is_image_path)
    rows = [row.cells for row in file.tables[0].rows]
    if not (pair_rows := [row for row in rows if sum(map(_is_image_path, row)) > 1]):
        return None
    path_columns = sorted(
        {index for row in pair_rows for index, cell in enumerate(row) if _is_image_path(cell)}
    )
    header_row_count = 0
    for row_count, row in enumerate(rows[: rows.index(pair_rows[0])], start=1):
        if all(row[column] and not _is_image_path(row[column]) for column in path_columns):
            header_row_count = row_count
    header = rows[header_row_count - 1] if header_row_count else ()
    headings = header or [cell.replace("\\", "/") for cell in pair_rows[0]]
    label_columns = [column for column in path_columns if names.infer_role(headings[column]) == "label"]
    if not label_columns or len(label_columns) == len(path_columns):
        candidates = " and ".join(f"'{headings[column]}'" for column in label_columns or path_columns)
        raise DataError(
            f"{path}: any of the columns {candidates} could be the label column;"
            " head exactly one with 'label'"
        )
    id_columns = (
        column
        for column, heading in enumerate(header)
        if column not in path_columns
        and ID_HEADING.fullmatch("".join(names.extract_words(heading)))
        and any(row[column] for row in pair_rows)
    )
    image_columns = [column for column in path_columns if column not in label_columns]
    return _ParsedTable(file, header, header_row_count, image_columns, label_columns, next(id_columns, None))


def read_pairs_table(tree: FileTree, path: Path, overrides: RoleOverrides) -> Discovery:
    table = _parse_table(path)
    if table is None:
        raise DataError(f"{path}: no row names an image and a label; expected columns such as image,label")
    return _build_discovery(tree, path, table, overrides)


def discover_pairs_table(tree: FileTree, overrides: RoleOverrides) -> Discovery | None:
    """Return the cases of a table of pairs in DATA's root directory, or None if there is none.

    This layout is tried first, because the table may also specify patients and splits.
    """
    candidates = {}
    for name in tree.files:
        if "/" in name or not name.lower().endswith(tables.CSV_EXTENSIONS):
            continue
        if not _has_image_pairs(path := tree.root / name) or not (table := _parse_table(path)):
            continue
        labels = [row[column] for row in table.rows for column in table.label_columns]
        labels = list(filter(_is_image_path, labels))
        if any(os.path.lexists(tree.root / resolve_listed_path(tree, label, name)) for label in labels):
            candidates[path] = table
        elif labels:
            raise DataError(
                f"{path}: it lists pairs, but none of its labels exists (such as {labels[0]}); make its"
                " paths relative to its directory, or find the cases with `images` and `labels`"
            )
    # Tables such as train.csv and val.csv each list one split, so another layout must find the cases.
    splits = {find_split_word(path.stem) for path in candidates}
    if None not in splits and (len(candidates) > 1 or splits & {VAL, TEST}):
        return None
    if len(candidates) > 1:
        first, second, *_ = candidates
        remedies = [Remedy(f"to use {path.name}", options={"pairs": str(path)}) for path in candidates]
        raise DataError(f"both {first} and {second} could be the list of pairs", remedies=remedies)
    return _build_discovery(tree, *candidates.popitem(), overrides) if candidates else None


def _has_image_pairs(path: Path) -> bool:
    """Return whether a line in the first 64 KiB has two image paths, to avoid parsing unrelated tables."""
    with path.open("rb") as file:
        lines = file.read(2**16).replace(b"\0", b"").splitlines()
    rows = (re.split(r'[,;\t|"]', line.decode("latin-1").strip()) for line in lines)
    return any(sum(map(_is_image_path, row)) > 1 for row in rows)


def _make_column_groups(
    tree: FileTree, path: Path, table: _ParsedTable, overrides: RoleOverrides
) -> dict[int, FileGroup]:
    """Return a file group for each used column, by column index. Its keys are row indices."""
    groups: dict[int, FileGroup] = {}
    columns_by_role: dict[Role, list[int]] = {"image": table.image_columns, "label": table.label_columns}
    for role, columns in columns_by_role.items():
        headings = [table.header[column] if table.header else "" for column in columns]
        stems = [re.sub(r"(?i)[-_ ]*(path|file(name)?)s?$", "", heading) or heading for heading in headings]
        short_names = file_groups.make_group_names([[stem] for stem in stems])
        named_columns = zip(columns, headings, short_names, strict=True)
        # PNG columns come first, so that PNG, which every reader supports, is the format that is kept.
        for column, heading, name in sorted(named_columns, key=lambda item: "png" not in item[1].lower()):
            files: dict[Hashable, list[str]] = {
                row_index: [resolve_listed_path(tree, row[column], str(path))]
                for row_index, row in enumerate(table.rows)
                if row[column] and any(map(_is_image_path, row))
            }
            if not files:
                continue
            group = FileGroup(heading if role == "image" else name, role, files, is_known_channel=True)
            group.words = frozenset(split_words(heading))
            group.evidence = f"the column '{heading or column + 1}' of {path.name}"
            group.pattern = file_groups.generalize_patterns(
                names.make_case_pattern(file, names.get_stem(file)) for [file] in files.values()
            )
            if group.paths[0] in overrides.roles:
                group.role, group.is_user_specified = overrides.roles[group.paths[0]][0], True
            # Some tables list each image in two formats, which the headings name. Only one is used.
            is_duplicate = any(_are_format_variants(other, group) for other in groups.values())
            is_selected = group.is_user_specified or role == "label" or not overrides.are_images_specified
            if is_selected and not is_duplicate:
                groups[column] = group
    images_first = sorted(groups.values(), key=lambda group: group.role != "image")
    roles.assign_roles(tree, images_first, overrides.are_masks_specified)
    return {column: group for column, group in groups.items() if group.role != "none"}


def _are_format_variants(first: FileGroup, second: FileGroup) -> bool:
    """Return whether two groups have one role, and headings that differ only in file extensions."""
    extensions = {"." + word for word in first.words ^ second.words}
    return first.role == second.role and bool(extensions) and extensions <= FORMATS_BY_EXTENSION.keys()


def _find_held_out_split(row: tuple[str, ...]) -> Split | None:
    return next((split for split in (TEST, VAL) if split in map(parse_split, row)), None)


def _build_discovery(tree: FileTree, path: Path, table: _ParsedTable, overrides: RoleOverrides) -> Discovery:
    groups = _make_column_groups(tree, path, table, overrides)
    image_groups = select_groups(groups.values(), "image")
    ordered_groups = [
        *image_groups,
        *select_groups(groups.values(), "label"),
        *select_groups(groups.values(), "mask"),
    ]
    ids_by_row: dict[int, str] = {}
    unpaired, templates = [], {}
    for row_index, row in enumerate(table.rows):
        files = [group.files[row_index][0] for group in ordered_groups if row_index in group.files]
        if not files:
            continue
        if not all(row_index in group.files for group in image_groups):
            unpaired.append(
                Problem((files[0],), f"its row in {path.name} lacks an image", ProblemType.INCOMPLETE_CASE)
            )
            continue
        listed_id = "" if table.id_column is None else row[table.id_column]
        case_id = ids_by_row[row_index] = listed_id or re.sub(r"_0000$", "", names.get_stem(files[0]))
        row_templates = make_listed_templates(case_id, files, len(image_groups), str(path))
        templates[row_index] = dict(zip(files, row_templates, strict=True))

    # Rows may share a file, such as an image with two raters' labels, so templates are stored per row.
    all_templates = {file: template for by_file in templates.values() for file, template in by_file.items()}
    cases_by_row = {}
    for row_index, case_id in ids_by_row.items():
        case_templates = ChainMap(templates[row_index], all_templates)
        case = file_groups.build_case(row_index, case_id, ordered_groups, case_templates)
        # A held-out row may have the id of a training row, so its split is used to make the ids distinct.
        held_out_split = _find_held_out_split(table.rows[row_index])
        cases_by_row[row_index] = replace(case, split=held_out_split or case.split)
    renamed_cases = names.finalize_cases(list(cases_by_row.values()))
    cases = tuple(replace(case, split=names.infer_split(case.images[0])) for case in renamed_cases)
    case_ids = {(case.files, case.templates): case.id for case in cases}
    row_indices = {
        case_ids[case.files, case.templates]: row_index for row_index, case in cases_by_row.items()
    }
    unused_columns = {*table.image_columns, *table.label_columns} - groups.keys()

    def rename_cells(cells: list[str], output_case: OutputCase) -> list[str]:
        row_index = row_indices[output_case.host.id]
        case_groups = (
            group
            for group in ordered_groups
            if row_index in group.files or (group.role == "label" and output_case.host.labels)
        )
        paths = dict(zip(case_groups, output_case.paths, strict=True))
        for column, group in groups.items():
            file = paths.get(group, "")
            cells[column] = "./" + file if tables.FORMULA_PATTERN.match(file) else file
        if table.id_column is not None:
            cells[table.id_column] = output_case.id
        return cells

    def finish_rows(rows: list[Row]) -> list[Row]:
        return [
            Row(tuple(cell for column, cell in enumerate(row.cells) if column not in unused_columns))
            for row in rows[max(0, table.header_row_count - 1) :]
        ]

    pairs_table = PairsTable(
        path.name,
        table.file,
        table.header or ("",) * len(table.rows[0]),
        table.header_row_count,
        (*table.image_columns, *table.label_columns, *([] if table.id_column is None else [table.id_column])),
        [
            case_ids[row_case.files, row_case.templates] if row_case else None
            for row_case in map(cases_by_row.get, range(len(table.rows)))
        ],
        rename_cells,
        finish_rows,
    )
    discovery = Discovery(tree.root, f"pairs in {path.name}", cases, tuple(unpaired))
    return replace(
        file_groups.add_file_roles(discovery, ordered_groups),
        pairs_table=pairs_table,
        rewritten_paths=frozenset([path.name]),
        metadata={"table": table.rows},
    )
