"""Zebra puzzles as a `GridTask`."""

from __future__ import annotations  # `jax.jit` reads signatures, and JAX is imported late.

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.tasks.grid import Puzzles, compact_spelling, hash_sets
from softrl_jax.tasks.zebra import files, generator, spelling
from softrl_jax.tasks.zebra.clues import ENDS, SIZES, pairs

if TYPE_CHECKING:
    import jax

_SENTENCES = (
    "{} is with {}",
    "{} is not with {}",
    "{} is just left of {}",
    "{} is left of {}",
    "{} is next to {}",
    "{} is at one end",
    "{1} is right of {0} and left of {2}",
)


@dataclass(frozen=True)
class Zebra:
    houses: int
    attributes: int
    # "compact" has one token for each pair of related operands, and one for each move. "split" has two for a move.
    encoding: str = "shah"
    max_clues: int = 0  # Of generated puzzles. 0: twice the number of cells, which next to none need.
    tie_break: str = "cell"  # Or "clue": see the solver.

    @classmethod
    def of_size(cls, size: str, encoding: str = "shah", max_clues: int = 0, tie_break: str = "cell") -> Zebra:
        match = re.fullmatch(r"(\d)x(\d)", size.strip().lower())
        if not match or not all(int(side) in SIZES for side in match.groups()):
            raise UserError(f"a Zebra size is houses x attributes, from 3x3 to 6x6, not '{size}'")
        return cls(int(match[1]), int(match[2]), encoding, max_clues, tie_break)

    @property
    def shape(self) -> tuple[int, int]:
        return self.attributes, self.houses

    @property
    def _cells(self) -> int:
        return self.houses * self.attributes

    @property
    def vocab_size(self) -> int:
        if self.encoding == "shah":
            return len(spelling.WORDS)
        return self._answer_token + 1 + int(self._pair_ids().max()) + 1

    @property
    def _answer_token(self) -> int:
        """It asks for the answer. The moves' tokens come before it, and the clues' after."""
        return int(self.spelling.max()) + 1

    @property
    def spelling(self) -> np.ndarray:
        if self.encoding == "shah":
            return spelling.triples(self.houses, self.attributes)
        return compact_spelling(self._cells, self.houses, cell_first=self.encoding == "split")

    def generate(self, rng: np.random.Generator) -> Puzzles:
        count = 2**19 // self._cells**2  # Larger puzzles have far more subsets of clues to hold at once.
        max_clues = self.max_clues or 2 * self._cells
        return generator.generate(rng, count, self.houses, self.attributes, max_clues, self.tie_break)

    def read(self, path: str) -> tuple[Puzzles, list[str]]:
        return files.read(path, self.houses, self.attributes)

    def prompts(self, puzzles: Puzzles) -> np.ndarray:
        if self.encoding == "shah":
            return spelling.prompt_ids(puzzles.clues, self.houses, self.attributes)
        answer = self._answer_token
        ids = self._pairs_as_ids(puzzles)
        return np.pad(np.where(ids < 0, -1, answer + 1 + ids), [(0, 0), (0, 1)], constant_values=answer)

    def fingerprints(self, puzzles: Puzzles) -> np.ndarray:
        return hash_sets(self._pairs_as_ids(puzzles))

    def forced_cells(self, clues: jax.Array, solution: jax.Array, filled: jax.Array) -> jax.Array:
        from softrl_jax.tasks.zebra.forced import forced_cells

        return forced_cells(clues, solution.reshape(self.shape), filled.reshape(self.shape)).ravel()

    def describe(self, clues: np.ndarray) -> list[str]:
        def name(operand: int) -> str:
            attribute, value = divmod(operand, self.houses)
            return f"house {value}" if attribute == self.attributes else f"{'ABCDEF'[attribute]}{value}"

        return [_SENTENCES[relation].format(*map(name, rest)) for relation, *rest in clues.tolist() if relation >= 0]

    def _pair_ids(self) -> np.ndarray:
        """[relation, A, B]: a dense number for each pair that `pairs` can return."""
        operands = self._cells + self.houses
        every = np.moveaxis(np.indices((ENDS + 1, operands, operands, 1)), 0, -1)[..., 0, :]
        possible = (pairs(every)[..., 0, :] == every[..., :3]).all(-1)
        return (np.cumsum(possible, dtype=np.int32) - 1).reshape(possible.shape)

    def _pairs_as_ids(self, puzzles: Puzzles) -> np.ndarray:
        relation, a, b = np.moveaxis(pairs(puzzles.clues).reshape(len(puzzles.clues), -1, 3), -1, 0)
        return np.where(relation < 0, -1, self._pair_ids()[relation, a, b])
