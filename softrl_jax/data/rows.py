"""One row of a user's data, and the values in its cells."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from softrl_jax.errors import UserError

_LABELS = dict.fromkeys(("yes", "y", "true", "1", "1.0"), True) | dict.fromkeys(("no", "n", "false", "0", "0.0"), False)
_SCALARS = frozenset({str, int, float, bool, type(None)})
_OPENS_A_STRUCTURE = re.compile(r"""\s*(?:\[\s*(?:[\[{"']|\]\s*$)|\{)""")
_IDENTIFIER = re.compile(r"[A-Za-z]{0,12}[-_#]?\d+(?:[-_.]\d+)*")
_PYTHONS_OWN_ESCAPE = re.compile(r"\\[^nrt\\]")
_QUOTED = re.compile("'[^']*'" + '|"[^"]*"')
# A string is matched whole, so that nothing inside one is taken for NumPy's own punctuation.
_NUMPY_PRINTING = re.compile(
    r"""(?P<element>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(?P<gap>\s+(?=['"{]))?"""
    r"""|\barray(?=\()|,\s*dtype=[^()]{1,16}(?=\))"""
)


@functools.lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


@functools.lru_cache(maxsize=256, typed=True)
def _column_names(*headers: Any) -> list[str]:
    return [column_name(str(header)) for header in headers]


def either(names: Sequence[str]) -> str:
    return " or ".join(f"'{name}'" for name in names)


def is_missing(value: Any) -> bool:
    """None, or what pandas has in its place."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_identifier(value: Any) -> bool:
    """Whether a cell only numbers its row, as 7, Q7 and 2.1 do."""
    return isinstance(value, str | int | float) and bool(_IDENTIFIER.fullmatch(str(value).strip()))


def label_of(value: Any) -> bool | None:
    return _LABELS.get(str(value).strip().lower())


def builtin(value: Any) -> Any:
    """Lists and text in place of the arrays, tuples and bytes that pandas and TFDS give."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, (list, tuple)):
        return [item if type(item) in _SCALARS else builtin(item) for item in value]
    if isinstance(value, (dict, Mapping)):
        return {key: item if type(item) in _SCALARS else builtin(item) for key, item in value.items()}
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value  # An image, say.
    return builtin(value.tolist()) if hasattr(value, "tolist") else value


def without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the fields of all the others, as None."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if not is_missing(item)}
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    return value


def parse_structure(text: str) -> Any:
    """The value that `text` spells in JSON, in Python or as NumPy prints an array. None if it spells none."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    # Python's own parser is ten times slower, and most literals differ from JSON only in their quotes.
    if not _PYTHONS_OWN_ESCAPE.search(text):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(_with_double_quotes(text))
    # pandas saves an array without commas, and Python would read ['a' 'b'] as ['ab'].
    literal = _NUMPY_PRINTING.sub(_as_python, text.strip())
    try:
        return builtin(ast.literal_eval(literal))
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None


def _with_double_quotes(text: str) -> str:
    if '"' not in text:
        return text.replace("'", '"')
    return _QUOTED.sub(lambda string: '"' + string[0][1:-1].replace('"', '\\"') + '"', text)


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:
        return match["element"] + ","
    return match["element"] or ""


@dataclass(frozen=True)
class Row:
    where: str  # The file and row, for messages.
    # Under their headers as written, and as `column_name` spells them. A run's identity holds a digest of these,
    # so they stay as the source gave them, and the methods below tidy what they return.
    cells: Mapping[str, Any]

    @classmethod
    def of(cls, where: str, record: Any) -> Row:
        if not isinstance(record, (dict, Mapping)):
            raise UserError(f"{where}: expected an object with named fields, found {type(record).__name__}")
        cells = dict(zip(_column_names(*record), record.values(), strict=True))
        cells.update(record)
        return cls(where, cells)

    def filled(self, *names: str) -> list[str]:
        """Those of these columns that are filled in."""
        cells = self.cells
        return [name for name in names if name in cells and _is_filled(cells[name])]

    def find(self, *names: str) -> str | None:
        """The first of these columns that is filled in."""
        for name in names:
            if name in self.cells and _is_filled(self.cells[name]):
                return name
        return None

    def require(self, *names: str) -> Any:
        """The first of these columns that is filled in, or else one that is there as empty text."""
        if name := self.find(*names):
            return builtin(self.cells[name])
        if any(isinstance(self.cells.get(name), str) for name in names):
            return ""
        raise UserError(f"{self.where}: no value in a column named {either(names)}; it has {list(self.cells)}")

    def text(self, *names: str) -> str:
        if type(value := self.cells.get(names[0])) is str and value:
            return value
        value = self.require(*names)
        if isinstance(value, (list, dict, bytes)):
            raise UserError(f"{self.where}: '{self.find(*names)}' must be text, not a {type(value).__name__}")
        return str(value)

    def structured(self, *names: str) -> Any:
        """A cell, parsed if it is a list or an object written as JSON or as a Python literal."""
        value = self.require(*names)
        if not isinstance(value, str) or not _OPENS_A_STRUCTURE.match(value):
            return value
        if (parsed := parse_structure(value)) is None:
            raise UserError(f"{self.where}: '{self.find(*names)}' is neither JSON nor a Python literal")
        return parsed

    def label(self, *names: str) -> bool:
        value = self.require(*names)
        if (label := label_of(value)) is None:
            raise UserError(f"{self.where}: the label '{value}' is none of Yes, No, TRUE, FALSE, 1 and 0")
        return label


def _is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value != ""
    return type(value) is list or not is_missing(value)
