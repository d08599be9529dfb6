"""Ordered tasks: fill a grid cell by cell, where a solver gives the canonical order."""

from typing import Any, NamedTuple, Protocol

import numpy as np


class Puzzles(NamedTuple):
    clues: Any  # [N, ...]: the task's own description, as integers. -1 pads it.
    solution: Any  # [N, cells]: each cell's value.
    order: Any  # [N, cells]: the cells to fill, in the solver's order, then -1.

    def take(self, index: Any) -> Puzzles:
        return Puzzles(*(field[index] for field in self))

    @classmethod
    def join(cls, parts: list[Puzzles]) -> Puzzles:
        width = max(part.clues.shape[1] for part in parts)

        def widened(part: Puzzles) -> Puzzles:
            padding = [(0, 0), (0, width - part.clues.shape[1])] + [(0, 0)] * (part.clues.ndim - 2)
            return part._replace(clues=np.pad(part.clues, padding, constant_values=-1))

        return cls(*(np.concatenate(fields) for fields in zip(*map(widened, parts), strict=True)))


class GridTask(Protocol):
    """All that a puzzle job asks of a task, in NumPy. A user's task needs `read` only if a config names a file.

    A built-in task is a frozen dataclass, whose repr keys the caches. `UserTask` does that for any other object.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns. Cells are numbered row by row."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def spelling(self) -> np.ndarray:
        """[cells, values, tokens a cell]: how the model writes each value in each cell."""

    def generate(self, rng: np.random.Generator) -> Puzzles:
        """One block of new puzzles, of whatever count suits the generator. All its randomness is from `rng`."""

    def read(self, path: str) -> tuple[Puzzles, list[str]]:
        """The puzzles of this size in a user's file, and where in it each one is."""

    def prompts(self, puzzles: Puzzles) -> np.ndarray:
        """Token ids [N, P], with -1 as padding anywhere. The last token asks for the answer."""

    def fingerprints(self, puzzles: Puzzles) -> np.ndarray:
        """uint64 [N], equal for puzzles that are the same."""

    def describe(self, clues: np.ndarray) -> list[str]:
        """One puzzle's clues, for people."""


def compact_spelling(cells: int, values: int, cell_first: bool) -> np.ndarray:
    """[cells, values, 1]: a token for each value in each cell. With `cell_first`, the cell's own token precedes it.

    A model that names the cell first must choose where to write before it knows what, as with Shah's triples.
    """
    moves = np.arange(cells * values).reshape(cells, values)
    if cell_first:
        return np.stack([cells * values + moves // values, moves], -1)
    return moves[..., None]


def names_cell_first(spelling: np.ndarray) -> bool:
    """Whether a move has several tokens, of which the last alone tells its cell and its value."""
    last = spelling[..., -1]
    return spelling.shape[-1] > 1 and len(np.unique(last)) == last.size


def narrowed(array: np.ndarray) -> np.ndarray:
    """Integers in the smallest signed type that holds them."""
    largest = max(int(array.max(initial=0)), -int(array.min(initial=0)))
    return array.astype(np.min_scalar_type(-largest - 1))


def hash_sets(members: np.ndarray) -> np.ndarray:
    """uint64 [N] for the sets of non-negative integers in members [N, K]: order and repeats do not count."""
    members = np.sort(members, -1).astype(np.int64)
    counted = (members >= 0) & (np.diff(members, prepend=-1) != 0)
    mixed = (members + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64's finaliser.
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed * counted).sum(-1, dtype=np.uint64)
