"""Users' puzzle files: Shah's pickles, and tables with a `tokens` column."""

import logging
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from softrl_jax.data.tables import read_rows
from softrl_jax.errors import UserError
from softrl_jax.tasks.grid import Puzzles
from softrl_jax.tasks.zebra.spelling import Malformed, from_tokens

_NUMPY_NAMES = {"_reconstruct", "ndarray", "dtype", "scalar", "_frombuffer"}


class _Inert:
    """Stands in for NumPy's objects. The tokens say all that they say, so not even NumPy's code need run."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array = module.split(".")[0] == "numpy" and name in _NUMPY_NAMES
        if is_array or (module, name) == ("_codecs", "encode"):  # The latter is how protocol 2 writes bytes.
            return _Inert
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only lists, strings and NumPy arrays are allowed")


def _pickled_tokens(path: str) -> Iterator[tuple[str, Any]]:
    with open(path, "rb") as file:
        try:
            entries = _RestrictedUnpickler(file).load()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(f"{path} is not a puzzle pickle: {error}") from None
    if not isinstance(entries, list):
        raise UserError(f"{path} is not a list of [tokens, table, order]")
    for number, entry in enumerate(entries, 1):
        yield f"{path}, row {number}", entry[0] if isinstance(entry, list | tuple) and entry else None


def read(path: str, houses: int, attributes: int) -> tuple[Puzzles, list[str]]:
    """The puzzles of one size, and where each is."""
    if Path(path).suffix.lower() in (".pkl", ".pickle"):
        entries = _pickled_tokens(path)
    else:
        entries = ((row.where, row.structured("tokens")) for row in read_rows(path, ["tokens"]))
    kept = []
    places = []
    others = 0
    for where, tokens in entries:
        try:
            size, puzzle = from_tokens(tokens)
        except Malformed as error:
            raise UserError(f"{where}: malformed puzzle: {error}") from None
        if size == (houses, attributes):
            kept.append(puzzle)
            places.append(where)
        else:
            others += 1
    if not kept:
        raise UserError(f"{path} has no {houses}x{attributes} puzzle, the model's size ({others} of other sizes)")
    if others:
        logging.getLogger(__name__).warning("%s: kept %d puzzles, left out %d of other sizes", path, len(kept), others)
    return Puzzles.join(kept), places
