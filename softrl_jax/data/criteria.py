"""One criterion of a rubric, from named fields: its text, its signed weight and its kind."""

import functools
import math
import re
import unicodedata
from typing import Any, NamedTuple

from softrl_jax.data.checklist_text import with_plain_minus
from softrl_jax.data.examples import Item
from softrl_jax.data.rows import Row, column_name, either
from softrl_jax.errors import UserError

_TEXT_FIELDS = ("text", "criterion", "item", "constraint", "criteria", "description", "requirement", "question")
_WEIGHT_NAME = re.compile(
    r"(?:(?:item|criterion|criteria|rubric|max)_)?(?P<word>weights?|weighting|points?|pts|scores?|importance)"
    r"(?:_value|_?\(.*\))?"
)
_HINTS_AT_WEIGHT = re.compile(r"weight|points|penalt|deduct")
_NUMBERS_AN_ENTRY = re.compile(r"(?:.*_)?(?:id|idx|index|key|n|no|num|number|order|position|step|turn|version)")
_CATEGORY = re.compile(r"(essential|important|optional|pitfall) criteri(?:a|on):\s*", re.IGNORECASE)
_AXIS = re.compile(r"\baxis:\s*([\w-]+)")
_REQUIREMENT = re.compile(
    r"(?:(?:the|a) (?:\w+ )?(?:response|answer|solution|explanation) )?(?:should|must|avoids?)\b", re.IGNORECASE
)
_FAILURE = re.compile(r"(?:does not mention|fails to|omits|recommends(?! against))\b", re.IGNORECASE)
_PITFALL_QUESTION = "Does the response make the mistake that this note is about? "


def entry_item(fields: dict[Any, Any], where: str) -> Item:
    """From one object in a list of criteria."""
    if names := _plain_names(tuple(fields)):
        text = fields[names.text]
        weight = fields[names.weight]
        # Nearly every entry is so, and a large file has millions. The rest take the slower reading.
        if type(text) is str and type(weight) in (int, float) and abs(weight) < 2**53 and (text := text.strip()):
            if not names.has_kind:
                return oriented(Item(text, float(weight), _category_of(text)))
            row = Row(where, fields)
            return oriented(tagged(Item(text, float(weight), kind_of(row, text)), row))
    return _any_entry_item(Row.of(where, fields))


class _PlainNames(NamedTuple):
    text: str
    weight: str
    has_kind: bool


@functools.lru_cache(maxsize=256)
def _plain_names(names: tuple[Any, ...]) -> _PlainNames | None:
    """Where an entry's names leave no doubt which field is its text and which its weight."""
    if any(name != column_name(str(name)) for name in names):
        return None
    texts = [name for name in _TEXT_FIELDS if name in names]
    weights, scores, _ = _weight_names(names)
    if len(texts) != 1 or len(weights or scores) != 1:
        return None
    return _PlainNames(texts[0], (weights or scores)[0], not {"kind", "category", "tag", "tags"}.isdisjoint(names))


def _any_entry_item(entry: Row) -> Item:
    field = entry.find(*_TEXT_FIELDS, "title")
    if field is None:
        raise UserError(f"{entry.where}: an item has no text in {either(_TEXT_FIELDS)}; it has {list(entry.cells)}")
    text = entry.text(field)
    if field in ("criterion", "criteria") and entry.find("description") and entry.text("description") != text:
        text = f"{text}: {entry.text('description')}"  # The first is then only a name, such as "Accuracy".
    column = weight_column(entry)
    if column is None:
        for name in entry.filled(*entry.cells):
            if _number(entry.cells[name]) is not None and name != field and not _is_numbering(name):
                raise _unknown_weight(entry, name)
    return oriented(tagged(criterion(entry, text, column), entry))


def tagged(item: Item, row: Row) -> Item:
    """An item of no other kind takes its row's category, or its first tag."""
    if item.kind != "other" or not (name := row.find("category", "tag", "tags")):
        return item
    tag = re.search(r"""[^\s\[\]"',;][^\[\]"',;]*""", str(row.require(name)))
    return Item(item.text, item.weight, tag[0].strip()) if tag else item


def _is_numbering(name: Any) -> bool:
    return bool(_NUMBERS_AN_ENTRY.fullmatch(str(name).strip().lower().replace(" ", "_")))


def criterion(row: Row, text: str, weight_name: str | None) -> Item:
    if not (text := text.strip()):
        raise UserError(f"{row.where}: an item has no text")
    weight = weight_of(row.cells[weight_name], row.where) if weight_name else 1.0
    return Item(text, weight, kind_of(row, text))


def weight_column(row: Row, with_score: bool = True) -> str | None:
    """The column that weighs this row's criterion. A `score` does only where nothing else does."""
    weights, scores, unknown = _weight_names(tuple(row.cells))
    columns = row.filled(*weights)
    if with_score and not weights:
        columns = row.filled(*scores)
    for other in columns[1:]:
        if weight_of(row.require(other), row.where) != weight_of(row.require(columns[0]), row.where):
            raise UserError(f"{row.where}: '{columns[0]}' and '{other}' could each be the weight; rename one")
    if columns:
        return columns[0]
    for name in row.filled(*unknown):
        if _number(row.cells[name]) is not None:
            raise _unknown_weight(row, name)
    # A weight has a natural unit. Points have none, and those that are missing could be a harm's.
    if points := [name for name in weights if "weight" not in name]:
        raise UserError(f"{row.where}: a criterion has no '{points[0]}'")
    return None


@functools.lru_cache(maxsize=256)
def _weight_names(names: tuple[Any, ...]) -> tuple[list[str], list[str], list[str]]:
    """Those that name a weight, those that name a score, and those that only hint at a weight."""
    weights = []
    scores = []
    unknown = []
    for name in names:
        if not isinstance(name, str) or name != name.lower() or " " in name:
            continue  # A header as it was written, which is there in plain spelling too.
        match = _WEIGHT_NAME.fullmatch(name)
        if match and match["word"].startswith(("score", "importance")):
            scores.append(name)
        elif match:
            weights.append(name)
        elif _HINTS_AT_WEIGHT.search(name):
            unknown.append(name)
    return weights, scores, unknown


def _unknown_weight(row: Row, name: str) -> UserError:
    return UserError(
        f"{row.where}: '{name}' could be the criterion's weight; "
        "name the weight 'weight' or 'points', and make it negative for a harm"
    )


def weight_of(written: Any, where: str) -> float:
    if isinstance(written, str) and re.fullmatch(r"[-+−–]?[1-9]\d{0,2},\d{3}", written.strip()):
        raise UserError(f"{where}: the weight '{written}' could be a decimal or thousands; write it with a point")
    if (weight := _number(written)) is None:
        raise UserError(f"{where}: the weight '{written}' is not a number")
    return weight


def _number(written: Any) -> float | None:
    if type(written) is int and abs(written) < 2**53:
        return float(written)
    text = with_plain_minus(unicodedata.normalize("NFKC", str(written))).strip().replace(",", ".")
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def kind_of(row: Row, text: str) -> str:
    """Its `kind`, HealthBench's axis, or its category in Rubrics as Rewards."""
    if row.find("kind"):
        return row.text("kind").strip()
    if row.find("tags") and (axis := _AXIS.search(str(row.require("tags")))):
        return axis[1]
    return _category_of(text)


def _category_of(text: str) -> str:
    category = _CATEGORY.match(text)
    return category[1].lower() if category else "other"


def oriented(item: Item) -> Item:
    """A pitfall of Rubrics as Rewards, such that the sign of its weight is right for a Yes.

    All have negative weights, but RaR-Medicine mostly describes the failure ("Does not mention X") and RaR-Science
    mostly its avoidance ("The response should not omit X"), which the paper counts in a response's favour. Other
    wordings, such as "Does not suggest X", go either way by what X is, so the judge is asked about the mistake itself.
    """
    category = _CATEGORY.match(item.text) if item.weight < 0 else None
    if not category or category[1].lower() != "pitfall" or _FAILURE.match(item.text, category.end()):
        return item
    if _REQUIREMENT.match(item.text, category.end()):
        return Item(item.text, -item.weight, item.kind)
    return Item(_PITFALL_QUESTION + item.text, item.weight, item.kind)
