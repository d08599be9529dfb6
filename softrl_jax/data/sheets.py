"""Rows under a header: CSV and its kin, plain text, and Excel workbooks."""

import contextlib
import csv
import datetime
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from softrl_jax.data.files import File
from softrl_jax.data.headers import (
    TITLE_ROWS,
    Grid,
    Header,
    find_header,
    has_usual_name,
    looks_like_names,
    require_header,
)
from softrl_jax.data.rows import Row, column_name
from softrl_jax.errors import UserError

_NOT_CALCULATED = "#NOT CALCULATED"  # Only a spreadsheet program stores a formula's value.
_FAILED_FORMULAS = (_NOT_CALCULATED, "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A")


def csv_rows(path: str, lines: Iterator[str], columns: Sequence[str]) -> Iterator[Row]:
    first = list(itertools.islice(lines, TITLE_ROWS))
    with _long_fields():
        header = require_header(path, find_header(_first_rows(first), columns), columns)
        body = itertools.chain(first[header.position + 1 :], lines)
        yield from _rows_under(header, path, _csv_records(path, body, header))


def is_table(lines: Iterable[str], columns: Sequence[str]) -> bool:
    """Whether a text file has a header, be it one without any of `columns`, and not a value on every line."""
    with _long_fields():
        grids = _first_rows(lines)
    header = find_header(grids, columns)
    if header and looks_like_names(header.cells):
        return True
    for grid in grids.values():
        first = next((cells for cells in grid if any(cell.strip() for cell in cells)), [])
        if has_usual_name(first, columns) and (looks_like_names(first) or _is_rectangular(grid)):
            return True
    return header is not None and _is_rectangular(grids[header.separator][header.position :])


def _is_rectangular(grid: Grid) -> bool:
    widths = [len(cells) for cells in grid if cells]
    return len(widths) > 1 and len(set(widths)) == 1


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    """The csv module has one limit for the whole process."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _first_rows(lines: Iterable[str]) -> dict[str, Grid]:
    first = [line.removesuffix("\n") for line in itertools.islice(lines, TITLE_ROWS)]
    return {separator: [next(csv.reader([line], delimiter=separator), []) for line in first] for separator in ",;\t|"}


def _csv_records(path: str, body: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header that is not blank, with its number."""
    names = header.cells
    # One column has no separator, so its commas are text, quoted or not.
    separator = header.separator if len(names) > 1 else "\x1f"
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in names[1:])  # Typed as "a, b".
    records = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    number = header.position + 1
    try:
        for number, cells in enumerate(records, header.position + 2):
            if not "".join(cells).strip():
                continue
            too_many = "".join(cells[len(names) :]).strip()
            too_few = len(cells) < len(names) and names[len(cells)].strip()
            if too_many or too_few:
                raise UserError(
                    f"{path}, row {number}: {len(cells)} cells under {len(names)} headers; "
                    f"put quotes around text that holds {separator!r} or a line break"
                )
            yield number, cells
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}; a quote inside quotes must be doubled") from None


def _rows_under(header: Header, where: str, records: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Row]:
    seen = set()
    for name in filter(None, map(column_name, header.cells)):
        if name in seen:
            raise UserError(f"{where}: the column '{name}' appears twice")
        seen.add(name)
    names = [cell.strip() for cell in header.cells]
    for number, cells in records:
        if cells != header.cells:  # Files that were joined repeat their header.
            named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row.of(f"{where}, row {number}", named)


def workbook_rows(file: File, columns: Sequence[str]) -> list[Row]:
    """From the one visible sheet that has a header. Cells become text, as they would in a CSV file."""
    grids = _sheet_grids(file)
    headers = {title: find_header({"": grid[:TITLE_ROWS]}, columns) for title, grid in grids.items()}
    titles = [title for title, header in headers.items() if header and not header.could_be_data]
    if len(titles) > 1:
        raise UserError(f"{file.path}: the sheets {titles} could each be the data; hide or delete all but one")
    if not (titles := titles or [title for title, header in headers.items() if header]):
        require_header(file.path, None, columns)
    where = f"{file.path}, sheet '{titles[0]}'"
    grid = grids[titles[0]]
    header = require_header(where, headers[titles[0]], columns)
    below = enumerate(grid[header.position + 1 :], header.position + 2)
    rows = list(_rows_under(header, where, ((number, cells) for number, cells in below if "".join(cells).strip())))
    for row in rows:
        for name in row.filled(*columns):
            if row.cells[name] in _FAILED_FORMULAS:
                raise UserError(f"{row.where}: '{name}' is a formula with no value ({row.cells[name]})")
    return rows


def _sheet_grids(file: File) -> dict[str, list[list[str]]]:
    sheets = [sheet for sheet in _workbook(file, values=False).worksheets if sheet.sheet_state == "visible"]
    calculated = None
    grids = {}
    for sheet in sheets:
        grid = []
        for cells in sheet.iter_rows():
            texts = [_cell_text(cell.value) for cell in cells]
            for formula in (cell for cell in cells if cell.data_type == "f"):
                calculated = calculated or _workbook(file, values=True)
                result = calculated[sheet.title][formula.coordinate]
                never_calculated = result.value is None and result.data_type == "n"
                texts[formula.column - 1] = _NOT_CALCULATED if never_calculated else _cell_text(result.value)
            grid.append(texts)
        # A prompt that is merged down over its criteria belongs to each of their rows.
        for merged in sheet.merged_cells.ranges:
            for texts in grid[merged.min_row : merged.max_row]:
                texts[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
        grids[sheet.title] = grid
    return grids


def _workbook(file: File, values: bool) -> Any:
    import openpyxl

    try:
        with file.open() as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About styles and drop-down lists, which are not read.
            return openpyxl.load_workbook(stream, data_only=values)
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise UserError(f"{file.path} is not an Excel workbook: {error}") from None


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")  # The former is how Excel stores a carriage return.
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # The digits that Excel shows.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)
