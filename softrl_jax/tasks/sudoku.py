"""Sudoku as a `GridTask`. The prompt is the givens; the answer is the other cells. Values count from 0 inside."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.tasks.grid import Puzzles, compact_spelling, hash_sets


@functools.cache
def _units(side: int) -> np.ndarray:
    """[rows + columns + boxes, cells]: membership, as float32 so that counting is a matrix product."""
    box = math.isqrt(side)
    row, column = np.divmod(np.arange(side**2), side)
    kinds = row, column, row // box * box + column // box
    return np.concatenate([kind == np.arange(side)[:, None] for kind in kinds]).astype(np.float32)


def _candidates[Array: (np.ndarray, jax.Array)](grid: Array, side: int) -> Array:
    """[N, values, cells]: what each empty cell (-1) of grids [N, cells] may still hold."""
    units = _units(side)
    placed = grid[:, None] == np.arange(side)[:, None]
    seen = placed.reshape(-1, side**2) @ (units.T @ units)
    return (seen.reshape(placed.shape) == 0) & (grid[:, None] < 0)


def _singles[Array: (np.ndarray, jax.Array)](grid: Array, side: int) -> tuple[Array, Array]:
    """[N, cells] twice: the cells with one candidate, and those that alone can hold a value in some unit."""
    units = _units(side)
    candidates = _candidates(grid, side)
    only_place = ((candidates.reshape(-1, side**2) @ units.T == 1) @ units).reshape(candidates.shape) > 0
    return candidates.sum(1) == 1, (candidates & only_place).any(1)


def _next_cell(grid: np.ndarray, side: int) -> np.ndarray:
    """The lowest cell of the first kind of `_singles`; else the lowest of the second; else -1."""
    forced = np.concatenate(_singles(grid, side), -1)
    return np.where(forced.any(-1), forced.argmax(-1) % side**2, -1)


def _random_grids(rng: np.random.Generator, count: int, side: int) -> np.ndarray:
    """Fills the tightest cell at random until the grid is full. Dead ends are discarded."""
    grid = np.full((count, side**2), -1, np.int8)
    for _ in range(side**2):
        candidates = _candidates(grid, side)
        rows = np.arange(len(grid))
        cell = np.where(grid < 0, candidates.sum(1) + rng.random(grid.shape), np.inf).argmin(-1)
        options = candidates[rows, :, cell]
        grid[rows, cell] = (options * (1 + rng.random(options.shape))).argmax(-1)
        grid = grid[options.any(-1)]
    return grid


@dataclass(frozen=True)
class Sudoku:
    side: int
    encoding: str = "shah"  # A move is `row column value`, from value 1. "compact" has one token, and "split" two.
    max_clues: int = 0  # The most givens of a generated puzzle. 0: no limit.

    @classmethod
    def of_size(cls, size: str, encoding: str = "shah", max_clues: int = 0) -> Sudoku:
        if size not in ("4x4", "9x9"):
            raise UserError(f"a Sudoku size is 4x4 or 9x9, not '{size}'")
        return cls(int(size[0]), encoding, max_clues)

    @property
    def shape(self) -> tuple[int, int]:
        return self.side, self.side

    @property
    def vocab_size(self) -> int:
        return int(self.spelling.max()) + 2  # The last token asks for the answer.

    @property
    def spelling(self) -> np.ndarray:
        side = self.side
        if self.encoding != "shah":
            return compact_spelling(side**2, side, cell_first=self.encoding == "split")
        return np.moveaxis(np.indices((side,) * 3), 0, -1).reshape(side**2, side, 3) + [0, 0, 1]

    def generate(self, rng: np.random.Generator) -> Puzzles:
        """Whenever the solver is stuck, a random cell becomes a given. Then it solves from those for the order."""
        solution = _random_grids(rng, 2**20 // self.side**4, self.side)
        rows = np.arange(len(solution))
        grid = np.full_like(solution, -1)
        givens = np.full_like(solution, -1)
        for _ in range(self.side**2):
            forced = _next_cell(grid, self.side)
            cell = np.where(forced < 0, (rng.random(grid.shape) + (grid < 0)).argmax(-1), forced)
            grid[rows, cell] = solution[rows, cell]
            givens[rows, cell] = np.where(forced < 0, solution[rows, cell], -1)
        grid = givens.copy()
        order = np.full_like(solution, -1)
        for step in range(self.side**2):
            order[:, step] = cell = _next_cell(grid, self.side)
            grid[rows, cell] = solution[rows, cell]  # A finished grid rewrites its last cell, to no effect.
        return Puzzles(givens, solution, order).take((givens >= 0).sum(-1) <= (self.max_clues or self.side**2))

    def read(self, path: str) -> tuple[Puzzles, list[str]]:
        """Shah's .npy: the number of givens, then (row, column, value, strategy) for each cell, givens first."""
        side = self.shape[0]
        cells = self.side**2
        try:
            table = np.load(path, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is not a NumPy file of numbers: {error}") from None
        if not isinstance(table, np.ndarray) or table.shape[1:] != (1 + 4 * cells,) or not len(table):
            raise UserError(f"{path}: {side}x{side} Sudoku needs an array of shape (N, {1 + 4 * cells})")
        row, column, value, _ = np.moveaxis(table[:, 1:].reshape(len(table), cells, 4), -1, 0)
        counts = table[:, :1].astype(int)
        cell = (row * side + column).astype(int)
        sound = (np.sort(cell) == np.arange(cells)).all(-1) & np.isin(column, range(side)).all(-1)
        solution = np.take_along_axis(value - 1, cell.argsort(-1), -1)
        for digit in range(side):
            sound &= ((solution == digit) @ _units(side).T == 1).all(-1)
        if not (sound := sound & (counts[:, 0] > 0) & (counts[:, 0] < cells)).all():
            raise UserError(
                f"{path}, row {sound.argmin() + 1}: malformed puzzle: it is not a valid grid with some givens"
            )
        later = counts + np.arange(cells)
        order = np.where(later < cells, np.take_along_axis(cell, later % cells, -1), -1)
        givens = np.where(cell.argsort(-1) < counts, solution, -1)
        puzzles = Puzzles(*(field.astype(np.int8) for field in (givens, solution, order)))
        return puzzles, [f"{path}, row {number + 1}" for number in range(len(table))]

    def prompts(self, puzzles: Puzzles) -> np.ndarray:
        givens = puzzles.clues
        spelling = self.spelling[..., -1:] if self.encoding == "split" else self.spelling  # That token says it all.
        tokens = np.where(givens[..., None] < 0, -1, spelling[np.arange(self.side**2), givens])
        return np.pad(tokens.reshape(len(givens), -1), [(0, 0), (0, 1)], constant_values=self.vocab_size - 1)

    def fingerprints(self, puzzles: Puzzles) -> np.ndarray:
        return hash_sets(np.where(puzzles.clues < 0, -1, self.side * np.arange(self.side**2) + puzzles.clues))

    def forced_cells(self, clues: jax.Array, solution: jax.Array, filled: jax.Array) -> jax.Array:
        grid = jnp.where(filled, solution, clues)[None]
        naked, hidden = _singles(grid, self.side)
        return (naked | hidden)[0]

    def describe(self, clues: np.ndarray) -> list[str]:
        return [f"{(clues >= 0).sum()} givens, in white; values count from 0"]
