"""Which row of a sheet is its header, where titles may stand above it and data may hold a column's name."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from softrl_jax.data.rows import column_name, either
from softrl_jax.errors import UserError

TITLE_ROWS = 20  # How far down a header may be.
Grid = Sequence[Sequence[str]]
# Names that tell a header from a title or from data, beside those that the reader is asked for.
_USUAL_NAMES = frozenset(
    {"id", "key", "index", "text", "query", "input", "output", "content", "prompt", "answer", "solution", "response"}
    | {"type", "kind", "category", "tag", "tags", "topic", "label", "system", "weight", "points", "column", "field"}
)
_NAME = re.compile(r"[^\W\d][^:?!]{0,39}(?<!\.)")


class Header(NamedTuple):
    position: int
    cells: Sequence[str]
    separator: str
    could_be_data: bool


def find_header(grids: Mapping[str, Grid], columns: Sequence[str]) -> Header | None:
    """The row that best looks like a header. A title may name a column too, but it is alone.

    `grids` has the sheet's first rows as each separator splits them.
    """
    candidates = []
    for separator, grid in grids.items():
        for position, cells in enumerate(grid[:TITLE_ROWS]):
            names = _names(cells)
            if known := set(names) & set(columns):
                header = Header(position, cells, separator, _could_be_data(grid, position, columns))
                candidates.append(((header.could_be_data, -len(known), len(names) == 1, position), header))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def require_header(where: str, header: Header | None, columns: Sequence[str]) -> Header:
    if header is None:
        raise UserError(f"{where}: no header with a column named {either(columns)} in the first {TITLE_ROWS} rows")
    if header.could_be_data:
        word = next(name for name in _names(header.cells) if name in columns)
        raise UserError(
            f"{where}, row {header.position + 1} holds '{word}', and could be data or the header; "
            f"make the first row a header with a column named {either(columns)}"
        )
    return header


def looks_like_names(cells: Sequence[str]) -> bool:
    """Short, different from each other, and neither numbers nor sentences."""
    names = _names(cells)
    return len(set(names)) == len(names) and all(_NAME.fullmatch(name) for name in names)


def has_usual_name(cells: Sequence[str], columns: Sequence[str]) -> bool:
    return any(name in _USUAL_NAMES or name in columns for name in _names(cells))


def _could_be_data(grid: Grid, position: int, columns: Sequence[str]) -> bool:
    cells = grid[position]
    above = grid[:position]
    names = _names(cells)
    if len(names) == 1:
        return any(_is_no_title(row, columns) for row in above)
    if looks_like_names(cells) and all(has_usual_name([name], columns) for name in names):
        return False
    as_wide = [index for index, row in enumerate(above) if len(_names(row)) > 1 and _width(row) >= _width(cells)]
    if not looks_like_names(cells) and (as_wide or _recurs(cells, grid[position + 1 :], columns)):
        return len(set(names)) == len(names) or bool(as_wide)  # A first row that repeats a name has its own message.
    for index in as_wide:
        adjoins = all(_names(row) for row in above[index:])
        if adjoins and any(name in columns for name in _names(above[index])):
            return True
        single_words = not any(" " in cell for cell in above[index])
        if looks_like_names(above[index]) and (has_usual_name(above[index], columns) or (adjoins and single_words)):
            return True
    return False


def _is_no_title(cells: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether a row above a lone name is a header itself, or a sentence that could be a prompt."""
    if looks_like_names(cells) and has_usual_name(cells, columns):
        return True
    return "".join(cells).rstrip().endswith((".", "?", "!"))


def _recurs(cells: Sequence[str], below: Grid, columns: Sequence[str]) -> bool:
    """Whether a column's name stands again under one, as the values of a column of categories would."""
    places = [index for index, cell in enumerate(cells) if _name(cell) in columns]
    return any(_name(row[index]) in columns for row in below if row != cells for index in places if index < len(row))


def _name(cell: str) -> str:
    return column_name(cell[:200])  # Long enough to be no name, and short enough to cache.


def _names(cells: Sequence[str]) -> list[str]:
    return [_name(cell) for cell in cells if cell.strip()]


def _width(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
