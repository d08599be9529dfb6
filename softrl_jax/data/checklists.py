"""Checklists and rubrics in users' data: which column holds them, and what a cell may be."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from softrl_jax.data import criteria
from softrl_jax.data.checklist_text import LIST_MARKER, parse_list, with_points
from softrl_jax.data.examples import Example, Item
from softrl_jax.data.messages import transposed
from softrl_jax.data.prompts import read_prompts
from softrl_jax.data.responses import RESPONSE_COLUMNS
from softrl_jax.data.rows import Row, is_identifier, label_of, parse_structure
from softrl_jax.data.tables import Source
from softrl_jax.errors import UserError

__all__ = [
    "ITEM_COLUMNS",
    "LIST_COLUMNS",
    "LIST_MARKER",
    "MAX_ITEMS",
    "Collection",
    "checklist_of",
    "collect",
    "items_of",
    "prompt_key",
    "read_checklists",
]

MAX_ITEMS = 256
LIST_COLUMNS = ("checklist", "items", "requirements", "rubric", "rubrics", "criteria", "decomposed_questions")
ITEM_COLUMNS = ("criterion", "item", "constraint")
_NAMES_A_CHECKLIST = re.compile(r"(?:[a-z0-9]+_)*(?:checklists?|rubrics?|criteria|criterion|pitfalls)(?:_?\d+)?")


def read_checklists(source: Source) -> dict[str, tuple[Item, ...]]:
    return collect(read_prompts(source, (*LIST_COLUMNS, *ITEM_COLUMNS)))


def prompt_key(example: Example) -> str:
    return " ".join(example.text.split())


def collect(examples: Iterable[Example]) -> dict[str, tuple[Item, ...]]:
    """Checklists by `prompt_key`."""
    collection = Collection()
    for example in examples:
        collection.add(prompt_key(example), example.row)
    return collection.checklists()


class Collection:
    """Rows with the same key add up, so a sheet may have one item a row. An earlier row's item is not added again."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[Item, ...]] = {}
        self._weightless: dict[str, str] = {}  # Where the checklists are whose first item has the weight 0.

    def add(self, key: str, row: Row) -> None:
        checklist = self._found.get(key, ())
        items = items_of(row)
        if checklist:
            if len(items) == 1:
                _require_one_weight(items[0], checklist, row.where)
            known = {(item.text, item.weight) for item in checklist}
            items = [item for item in items if (item.text, item.weight) not in known]
        self._found[key] = checklist = (*checklist, *items)
        _require_within_limit(checklist, row.where)
        if checklist and not checklist[0].weight:
            self._weightless.setdefault(key, row.where)

    def checklists(self) -> dict[str, tuple[Item, ...]]:
        for key, where in self._weightless.items():
            _checked(self._found[key], where)
        return self._found


def _require_one_weight(item: Item, checklist: Sequence[Item], where: str) -> None:
    """A row that repeats a criterion with another weight may be a correction as well as an addition."""
    for earlier in checklist:
        if earlier.text == item.text and earlier.weight != item.weight:
            raise UserError(
                f"{where}: '{item.text[:60]}' has the weight {item.weight:g} here and {earlier.weight:g} in an "
                "earlier row for the same prompt; keep one"
            )


def _require_within_limit(items: Sequence[Item], where: str) -> None:
    if len(items) > MAX_ITEMS:
        raise UserError(f"{where}: a checklist has more than the limit of {MAX_ITEMS} items")


def _checked(items: Sequence[Item], where: str) -> tuple[Item, ...]:
    _require_within_limit(items, where)
    if items and not any(item.weight for item in items):
        raise UserError(f"{where}: every item of the checklist has the weight 0")
    return tuple(items)


def checklist_of(value: Any, where: str) -> tuple[Item, ...]:
    """The items in one cell: a list or an array of texts, objects or (text, weight) pairs; that as JSON; or text."""
    return _checked(_cell_items(Row(where, {"checklist": value}), "checklist"), where)


def items_of(row: Row) -> list[Item]:
    """A row's whole checklist, or its one item, or nothing."""
    single = row.find(*ITEM_COLUMNS)
    if single and _is_labelled(row):
        # The label answers the criterion as it is worded, and a score is the response's.
        return [criteria.criterion(row, row.text(single), criteria.weight_column(row, with_score=False))]
    _refuse_unknown_checklist(row)
    column, items = _listed_items(row)
    if column and single and not _is_beside_the_checklist(row, single):
        raise _competing(row, single, column)
    if column:
        return _with_row_weights(row, column, items)
    if single == "item" and is_identifier(row.require(single)):
        single = row.find("constraint", "description")
    elif single is None and all(name in row.cells for name in ("title", "description", "weight")):
        single = row.find("description")  # Rubrics as Rewards, one item a row.
    if single is None:
        if "criterion" in row.cells and (name := row.find("weight", "points")):
            raise UserError(f"{row.where} has a value in '{name}' and no criterion; if it is a total, delete the row")
        return []
    item = criteria.criterion(row, row.text(single), criteria.weight_column(row))
    return [criteria.oriented(criteria.tagged(item, row))]


def _is_labelled(row: Row) -> bool:
    """Whether the row judges a response, as gold labels do."""
    names = ("label", "verdict")
    if row.cells.keys().isdisjoint(RESPONSE_COLUMNS):
        return any(label_of(row.cells[name]) is not None for name in row.filled(*names))
    return bool(row.find(*names)) or label_of(row.cells.get("score")) is not None


def _is_beside_the_checklist(row: Row, column: str) -> bool:
    """Whether a column that could hold an item only numbers the row, or words the rules in `ground_truth`."""
    return is_identifier(row.require(column)) or (column == "constraint" and "ground_truth" in row.cells)


def _competing(row: Row, first: str, second: str) -> UserError:
    return UserError(
        f"{row.where}: the columns '{first}' and '{second}' could each be the checklist; "
        "join them in one column, or rename the one that is not"
    )


def _refuse_unknown_checklist(row: Row) -> None:
    for name in row.filled(*_unknown_checklist_names(tuple(row.cells))):
        value = row.require(name)
        if isinstance(value, str | list | dict) and value and not is_identifier(value):
            raise UserError(
                f"{row.where}: the column '{name}' looks like a checklist, and would not be judged; "
                "put all the items in one column named 'checklist', or give this one another name"
            )


@functools.lru_cache(maxsize=256)
def _unknown_checklist_names(names: tuple[Any, ...]) -> list[str]:
    known = (*LIST_COLUMNS, *ITEM_COLUMNS)
    return [name for name in names if name not in known and _NAMES_A_CHECKLIST.fullmatch(str(name))]


def _listed_items(row: Row) -> tuple[str | None, list[Item]]:
    """The column that holds a whole checklist, and its items."""
    columns = row.filled(*LIST_COLUMNS)
    if len(columns) > 1:
        columns = [column for column in columns if not is_identifier(row.require(column))]
    found: tuple[str | None, list[Item]] = (None, [])
    for column in columns:
        items = _cell_items(row, column)
        if found[0] and items and items != found[1]:
            raise _competing(row, found[0], column)
        if items and not found[0]:
            found = (column, items)
    return found


def _with_row_weights(row: Row, column: str, items: list[Item]) -> list[Item]:
    """Applies a column of weights: a list with one for each item, or one number for the criteria typed in the cell."""
    cell = row.cells[column]
    is_typed = isinstance(cell, str) and not cell.lstrip().startswith(("[", "{"))
    is_one_criterion = is_typed and len(items) == 1
    if is_one_criterion:
        items = [Item(items[0].text, items[0].weight, criteria.kind_of(row, items[0].text))]
    weights = _listed_weights(row)
    if weights is None and is_typed and (name := criteria.weight_column(row, with_score=is_one_criterion)):
        weights = [row.require(name)] * len(items)
    if weights is None:
        return items
    if len(weights) != len(items):
        raise UserError(f"{row.where}: there are {len(weights)} weights for the {len(items)} items in '{column}'")
    factors = [criteria.weight_of(weight, row.where) for weight in weights]
    if any(item.weight != 1 for item in items):  # The cell has weights of its own.
        if min(factors) < 0 and factors != [item.weight for item in items]:
            raise UserError(f"{row.where}: the items in '{column}' have weights both there and in another column")
        return items
    weighted = (Item(item.text, factor, item.kind) for item, factor in zip(items, factors, strict=True))
    return [criteria.oriented(item) for item in weighted]


def _listed_weights(row: Row) -> list[Any] | None:
    for name in row.filled("weights", "weight", "points"):
        value = row.require(name)
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_structure(value) or value.strip("[] ").split()  # The latter is how NumPy prints numbers.
        if isinstance(value, list):
            return value
    return None


def _cell_items(row: Row, column: str) -> list[Item]:
    if not row.find(column):
        return []
    value = row.structured(column)
    if isinstance(value, dict):
        value = _entries_in(value, row.where)
    if isinstance(value, str):
        return parse_list(value, row.where)
    if not isinstance(value, list):
        raise UserError(f"{row.where}: '{column}' must be a list of criteria or text, not {value!r:.60}")
    if all(isinstance(entry, str) and entry.strip() for entry in value):
        return with_points([entry.strip() for entry in value], row.where)
    return [criteria.entry_item(_fields(entry, row.where), row.where) for entry in value]


def _entries_in(value: dict[str, Any], where: str) -> list[Any]:
    """From {"rubrics": [...]}, from an object of lists, from one entry, or from {text: weight}."""
    if len(value) == 1 and isinstance(inner := next(iter(value.values())), list):
        if (name := next(iter(value))) not in (*LIST_COLUMNS, *ITEM_COLUMNS, "text"):
            raise UserError(f"{where}: the checklist's items are under '{name}'; give the list itself")
        return inner
    if value and all(isinstance(weight, int | float) for weight in value.values()):
        return [[text, weight] for text, weight in value.items()]
    return transposed(value) or ([value] if value else [])


def _fields(entry: Any, where: str) -> dict[str, Any]:
    if isinstance(entry, dict):
        return entry
    if not isinstance(entry, list):
        return {"text": entry}
    if len(entry) != 2:
        raise UserError(f"{where}: an item that is a list must be a text and its weight, not {entry!r:.60}")
    return {"text": entry[0], "weight": entry[1]}  # As RLCF stores them.
