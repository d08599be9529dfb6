"""Any number of examples as a sequence, with a few bytes of memory for each."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from softrl_jax.data.examples import Example, Item
from softrl_jax.data.prompt_keys import KEY_BYTES, keys_of
from softrl_jax.data.rows import Row
from softrl_jax.data.spool import Spool
from softrl_jax.runtime.digests import ListDigest, digest

_ENCODED_AT_ONCE = 256


class Store:
    """Examples on disk, with what one pass over them tells."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._spool = Spool()
        self.has_checklists = True  # Every example came with one.
        cells = ListDigest()
        keys = bytearray()
        columns = dict[Any, Any]()
        for example in examples:
            row = example.row
            items = [(item.text, item.weight, item.kind) for item in example.checklist]
            # Plain tuples are pickled several times faster than instances of a class.
            self._spool.append(
                (example.prompt, row.where, row.cells, items, example.constraints, example.tools, example.ids)
            )
            cells.add(row.cells)
            columns.update(row.cells)
            keys += b"".join(keys_of(example.text))
            if not items:
                self.has_checklists = False
        self.digest = cells.result()  # Of the rows' cells.
        self.columns = list(columns)
        self.keys = np.frombuffer(keys, f"<u{KEY_BYTES}").reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, position: int) -> Example:
        prompt, where, cells, items, constraints, tools, ids = self._spool[position]
        checklist = tuple(Item(*item) for item in items) if items else ()
        return Example(prompt, Row(where, cells), checklist, constraints, tools, ids)


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """Some of a store's examples. Each is read, given its checklist and encoded when it is asked for."""

    store: Store
    positions: np.ndarray  # [N], in the store.
    read_checklist: Callable[[Example], Example] | None = None  # Gives an example the checklist in its row.
    encode: Callable[[Sequence[Example]], Sequence[Example]] | None = None  # Gives examples their ids.

    @classmethod
    def of(cls, examples: Iterable[Example]) -> Examples:
        if isinstance(examples, Examples):
            return examples
        store = Store(examples)
        return cls(store, np.arange(len(store)))

    def __len__(self) -> int:
        return len(self.positions)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> Examples: ...

    def __getitem__(self, index: int | slice) -> Example | Examples:
        if isinstance(index, slice):
            return self.select(index)
        example = self._read(self.positions[index])
        return self.encode([example])[0] if self.encode else example

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), _ENCODED_AT_ONCE):
            examples = map(self._read, self.positions[start : start + _ENCODED_AT_ONCE].tolist())
            yield from self.encode(list(examples)) if self.encode else examples

    def select(self, which: np.ndarray | slice) -> Examples:
        """Those that a mask [N], an array of indices or a slice picks."""
        return dataclasses.replace(self, positions=self.positions[which])

    def with_checklists_by(self, read_checklist: Callable[[Example], Example]) -> Examples:
        return dataclasses.replace(self, read_checklist=read_checklist)

    def encoded_by(self, encode: Callable[[Sequence[Example]], Sequence[Example]] | None) -> Examples:
        return dataclasses.replace(self, encode=encode)

    @property
    def keys(self) -> np.ndarray:
        """[N], equal where the prompts are the same but for case and spacing."""
        return self.store.keys[self.positions, 0]

    @property
    def bare_keys(self) -> np.ndarray:
        """[N], as `keys`, without the prompts' system messages."""
        return self.store.keys[self.positions, 1]

    @property
    def digest(self) -> str:
        """Of every row that was read, and of which of them these are."""
        return digest(self.store.digest.encode(), self.positions.astype("<i8"))

    def _read(self, position: int) -> Example:
        example = self.store[position]
        return self.read_checklist(example) if self.read_checklist else example
