"""Rows from a user's file or data set. This is the one place where such files are read."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from softrl_jax.errors import UserError

MAX_FILE_BYTES = 4 * 2**30
_TITLE_ROWS = 20  # How far down a header may be.
_LABELS = dict.fromkeys(("yes", "y", "true", "1", "1.0"), True) | dict.fromkeys(("no", "n", "false", "0", "0.0"), False)


def column_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


@dataclass(frozen=True)
class Row:
    where: str  # The file and row, for messages.
    cells: Mapping[str, Any]  # Under their headers as written, and as `column_name` spells them.

    @classmethod
    def of(cls, where: str, record: Any) -> "Row":
        if not isinstance(record, Mapping):
            raise UserError(f"{where}: expected an object with named fields, found {type(record).__name__}")
        return cls(where, {**{column_name(str(key)): value for key, value in record.items()}, **record})

    def find(self, *names: str) -> str | None:
        """The first of these columns that is filled in."""
        return next((name for name in names if self.cells.get(name) not in (None, "")), None)

    def require(self, *names: str) -> Any:
        """The first of these columns that is filled in, or else one that is there as empty text."""
        name = self.find(*names) or next((name for name in names if self.cells.get(name) == ""), None)
        if name is None:
            raise UserError(f"{self.where}: no value in a column named {_either(names)}; it has {list(self.cells)}")
        return self.cells[name]

    def text(self, *names: str) -> str:
        value = self.require(*names)
        if isinstance(value, list | Mapping):
            raise UserError(f"{self.where}: {_either(names)} must be text, not a {type(value).__name__}")
        return str(value)

    def structured(self, *names: str) -> Any:
        """A cell, parsed if it is a list or an object written as JSON or as a Python literal."""
        value = self.require(*names)
        if not isinstance(value, str) or not re.match(r"\s*(\[\s*[\[\]{\"']|\{)", value):
            return value
        try:
            return json.loads(value)
        except ValueError:
            try:
                return ast.literal_eval(value.strip())
            except (ValueError, SyntaxError):
                raise UserError(f"{self.where}: {_either(names)} is neither JSON nor a Python literal") from None

    def label(self, *names: str) -> bool:
        value = self.require(*names)
        if (label := _LABELS.get(str(value).strip().lower())) is None:
            raise UserError(f"{self.where}: the label '{value}' is none of Yes, No, TRUE, FALSE, 1 and 0")
        return label


def _either(names: Sequence[str]) -> str:
    return " or ".join(f"'{name}'" for name in names)


def read_rows(source: str | Path, columns: Sequence[str]) -> list[Row]:
    """Reads JSON Lines, JSON, CSV, TSV, Parquet, `hf:NAME[:CONFIG][@SPLIT]` or `tfds:NAME[@SPLIT]`.

    A table's header is its first row that names one of `columns`. CSV cells stay text, so "007" and "NA" survive.
    """
    source = str(source)
    suffix = Path(source).suffix.lower()
    if source.startswith(("hf:", "tfds:")) or (not suffix and source.count("/") == 1 and not Path(source).exists()):
        rows = _numbered(source, _data_set(source))
    elif not Path(source).is_file():
        raise UserError(f"{source}: no such file")
    elif Path(source).stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB; split it")
    elif suffix == ".parquet":
        rows = _numbered(source, _parquet(source))
    elif suffix in (".jsonl", ".ndjson", ".json"):
        rows = _json_rows(source, _text(source))
    elif suffix in (".csv", ".tsv", ".txt"):
        rows = _csv_rows(source, _text(source), columns)
    else:
        raise UserError(f"{source}: cannot read '{suffix}' files; save it as CSV (UTF-8), JSON Lines, JSON or Parquet")
    if not (found := list(rows)):
        raise UserError(f"{source} has no rows")
    return found


def _numbered(source: str, records: Iterable[Any]) -> Iterator[Row]:
    return (Row.of(f"{source}, row {number}", record) for number, record in enumerate(records, 1))


def _text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def _json_rows(path: str, text: str) -> Iterator[Row]:
    """One list of objects, or objects one after another, however they are spread over lines."""
    decoder, content, position, line = json.JSONDecoder(), re.compile(r"\S"), 0, 1
    while start := content.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, row {line}: not valid JSON: {error.msg} (line {error.lineno})") from None
        yield from _numbered(path, value) if isinstance(value, list) else [Row.of(f"{path}, row {line}", value)]
        line += text.count("\n", start.start(), position)


def _csv_rows(path: str, text: str, columns: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    skipped, separator, header = _find_header(path, text, columns)
    if len(header) == 1:
        separator = "\x1f"  # One column has no separator, so its commas are text, quoted or not.
    names = [column_name(cell) for cell in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}: the column '{repeated[0]}' appears twice")
    lines = text.split("\n", skipped + 1)[skipped + 1 :]
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # Typed as "a, b".
    records = csv.reader(io.StringIO("".join(lines)), delimiter=separator, skipinitialspace=spaced, strict=True)
    number = skipped + 1
    try:
        for number, cells in enumerate(records, skipped + 2):
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]) or (len(cells) < len(header) and names[len(cells)]):
                raise UserError(
                    f"{path}, row {number}: {len(cells)} cells under {len(header)} headers; "
                    f"put quotes around text that holds {separator!r} or a line break"
                )
            named = {name.strip(): cell for name, cell in zip(header, cells, strict=False) if name.strip()}
            yield Row.of(f"{path}, row {number}", named)
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}; a quote inside quotes must be doubled") from None


def _find_header(path: str, text: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line, separator and cells that best look like a header. A title may name a column too, but it is alone."""
    candidates = []
    for index, line in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator), [])
            if known := {column_name(cell) for cell in cells} & set(columns):
                alone = sum(bool(cell.strip()) for cell in cells) == 1
                candidates.append(((-len(known), alone, index), (index, separator, cells)))
    if not candidates:
        raise UserError(f"{path}: no header with a column named {_either(columns)} in the first {_TITLE_ROWS} rows")
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _parquet(path: str) -> list[Any]:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a Parquet file: {error}") from None


def _data_set(source: str) -> Iterable[Any]:
    name, _, split = source.removeprefix("hf:").removeprefix("tfds:").partition("@")
    try:
        if source.startswith("tfds:"):
            import tensorflow_datasets as tfds

            return map(_plain, tfds.data_source(name, split=split or "train"))
        import datasets

        return datasets.load_dataset(*name.split(":", 1), split=split or "train")
    except Exception as error:  # Each library has many of its own, and all mean the same to the user.
        raise UserError(f"{source} is not a file, and could not be loaded as a data set: {error}") from None


def _plain(value: Any) -> Any:
    """TFDS gives bytes and arrays where the other sources give text and lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
