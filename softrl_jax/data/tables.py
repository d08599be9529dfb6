"""Rows from a user's file, data set or Python object. This is the one place where they are read."""

import itertools
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from softrl_jax.data import sheets
from softrl_jax.data.files import File, file_at
from softrl_jax.data.json_values import json_values
from softrl_jax.data.rows import Row, builtin, column_name, parse_structure
from softrl_jax.errors import UserError

Source = str | Path | Iterable[Any]
_BARE_COLUMN = "prompt"  # The one column whose values may come without its name: lines, texts, lists of messages.
_BATCH_ROWS = 256  # Of a table, turned into Python's values at once.
_MAPPED_ROWS = 128 * _BATCH_ROWS  # Of a Dataset, read through one mapping of its files.


def rows_of(source: Source, columns: Sequence[str]) -> list[Row]:
    """From a file or a data set's name, as `read_rows`; or from a pandas table, a Dataset or any iterable of dicts."""
    return list(stream_rows(source, columns))


def read_rows(source: str | Path, columns: Sequence[str]) -> list[Row]:
    """Reads JSON Lines, JSON, CSV, TSV, text, Excel, Parquet, `hf:NAME[:CONFIG][@SPLIT]` or `tfds:NAME[@SPLIT]`.

    A file may be compressed. A sheet's header is the row that names some of `columns`, and its cells stay text, so
    "007" and "NA" survive.
    """
    return rows_of(str(source), columns)


def stream_rows(source: Source, columns: Sequence[str]) -> Generator[Row]:
    """As `rows_of`, one at a time. A file stays open until this is used up or closed."""
    if isinstance(source, str | Path):
        rows = _named_rows(str(source), columns)
        if_empty = f"{source} has no rows"
    else:
        rows = _numbered("", _records(source), columns)
        if_empty = "there are no prompts" if _takes_bare_values(columns) else "the data has no rows"
    if (first := next(rows, None)) is None:
        raise UserError(if_empty)
    yield first
    yield from rows


def _named_rows(source: str, columns: Sequence[str]) -> Iterator[Row]:
    is_hub_name = not Path(source).suffix and source.count("/") == 1 and not Path(source).exists()
    if source.startswith(("hf:", "tfds:")) or is_hub_name:
        yield from _numbered(f"{source}, ", _records(_data_set(source)), columns)
        return
    with file_at(source) as file:
        yield from _file_rows(file, columns)


def _file_rows(file: File, columns: Sequence[str]) -> Iterator[Row]:
    if file.suffix in (".xlsx", ".xlsm"):
        yield from sheets.workbook_rows(file, columns)
    elif file.suffix == ".parquet":
        yield from _numbered(f"{file.path}, ", _parquet(file), columns)
    elif file.suffix in _TEXT_READERS:
        with file.text() as stream:
            yield from _TEXT_READERS[file.suffix](file.path, stream, columns)
    else:
        raise UserError(
            f"{file.path}: cannot read '{file.suffix}' files; name a .jsonl, .json, .csv, .tsv, .txt, .xlsx or "
            ".parquet file, which may be compressed, as in prompts.jsonl.gz"
        )


def _records(source: Any) -> Iterable[Any]:
    # Iterating over either of these would give its keys.
    if isinstance(source, Mapping):
        raise UserError(f"the data is a mapping with the keys {list(source)[:5]}; give one split, or a list of rows")
    if hasattr(source, "iterrows"):
        return _table_records(source)
    if _is_plain_dataset(source):
        return _dataset_records(source)
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise UserError(f"the data must be a file, a table or a list of rows, not {type(source).__name__}")
    return source


def _is_plain_dataset(source: Any) -> bool:
    """Whether it is a `datasets.Dataset` with no format or transform, either of which may treat a batch differently."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and type(source) is datasets.Dataset and source.format["type"] is None


def _dataset_records(data_set: Any) -> Iterator[dict[str, Any]]:
    files = [Path(file["filename"]) for file in data_set.cache_files]
    for start in range(0, len(data_set), _MAPPED_ROWS):
        # Pages that were read count as memory until their mapping closes. A pickled Dataset maps its files anew.
        part = pickle.loads(pickle.dumps(data_set)) if start and files and all(map(Path.exists, files)) else data_set
        for first in range(start, min(start + _MAPPED_ROWS, len(data_set)), _BATCH_ROWS):
            batch = part[first : first + _BATCH_ROWS]  # Several times faster than its rows one by one.
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _takes_bare_values(columns: Sequence[str]) -> bool:
    return _BARE_COLUMN in columns[:1]


def _numbered(prefix: str, records: Iterable[Any], columns: Sequence[str]) -> Iterator[Row]:
    return (_row(f"{prefix}row {number}", record, columns) for number, record in enumerate(records, 1))


def _row(where: str, record: Any, columns: Sequence[str]) -> Row:
    if not isinstance(record, dict) and _takes_bare_values(columns):
        value = builtin(record)
        if isinstance(value, str | list):
            record = {_BARE_COLUMN: value}
    return Row.of(where, record)


def _table_records(frame: Any) -> Iterator[dict[str, Any]]:
    if frame.columns.has_duplicates:
        raise UserError(f"the table's column '{frame.columns[frame.columns.duplicated()][0]}' appears twice")
    for start in range(0, len(frame), 16 * _BATCH_ROWS):  # pandas takes a millisecond for each call.
        part = frame.iloc[start : start + 16 * _BATCH_ROWS]
        yield from part.astype(object).where(part.notna(), None).to_dict("records")


def _text_rows(path: str, stream: IO[str], columns: Sequence[str]) -> Iterator[Row]:
    """JSON Lines or a table under another name, or else one prompt a line."""
    first_line = next(filter(None, map(str.strip, stream)), "")
    stream.seek(0)
    if first_line.startswith('{"') and _has_column(parse_structure(first_line), columns):
        return _json_rows(path, stream, columns)
    is_table = not _takes_bare_values(columns) or sheets.is_table(stream, columns)
    stream.seek(0)
    if is_table:
        return sheets.csv_rows(path, stream, columns)
    lines = enumerate(map(str.strip, stream), 1)
    return (Row(f"{path}, row {number}", {_BARE_COLUMN: line}) for number, line in lines if line)


def _has_column(record: Any, columns: Sequence[str]) -> bool:
    return isinstance(record, dict) and any(column_name(str(key)) in columns for key in record)


def _json_rows(path: str, stream: IO[str], columns: Sequence[str]) -> Iterator[Row]:
    """One list of objects, or objects one after another, however they are spread over lines."""
    values = json_values(path, stream)
    first = list(itertools.islice(values, 2))
    is_alone = len(first) == 1
    for line, value in itertools.chain(first, values):
        if is_alone and isinstance(value, dict):
            value = _unwrapped(value, columns)
        if not isinstance(value, list) or _is_conversation(value, columns):
            yield _row(f"{path}, row {line}", value, columns)
        elif is_alone or all(isinstance(record, dict) for record in value):
            yield from _numbered(f"{path}, ", value, columns)
        else:
            raise UserError(f"{path}, row {line}: expected an object with named fields, found a list of values")


_TEXT_READERS: dict[str, Callable[[str, IO[str], Sequence[str]], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), sheets.csv_rows),
    ".txt": _text_rows,
}


def _unwrapped(document: dict[str, Any], columns: Sequence[str]) -> Any:
    """The rows in a file such as {"version": 1, "data": [...]}."""
    lists = [value for value in document.values() if isinstance(value, list) and value]
    tables = [value for value in lists if _has_column(value[0], columns)]
    return tables[0] if len(tables) == 1 and not _has_column(document, columns) else document


def _is_conversation(values: list[Any], columns: Sequence[str]) -> bool:
    return bool(values) and _has_column(values[0], ("role", "from")) and not _has_column(values[0], columns)


def _parquet(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with file.open() as stream:
            # A page at a time, as one group of rows may be the whole file.
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            if repeated := [name for name in names if names.count(name) > 1]:
                raise UserError(f"{file.path}: the column '{repeated[0]}' appears twice")
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file.path} is not a Parquet file: {error}") from None


def _data_set(source: str) -> Iterable[Any]:
    name, _, split = source.removeprefix("hf:").removeprefix("tfds:").partition("@")
    try:
        if source.startswith("tfds:"):
            import tensorflow_datasets as tfds

            return map(builtin, tfds.data_source(name, split=split or "train"))
        import datasets

        return datasets.load_dataset(*name.split(":", 1), split=split or "train")
    except Exception as error:  # Each library has many of its own, and all mean the same to the user.
        raise UserError(f"{source} is not a file, and could not be loaded as a data set: {error}") from None
