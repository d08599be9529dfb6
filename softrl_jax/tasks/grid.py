"""Ordered tasks: fill a grid cell by cell, where a solver gives the canonical order. Rewards are array code."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np


class Puzzles(NamedTuple):
    clues: Any  # [N, ...]: the task's own description. -1 pads it.
    solution: Any  # [N, cells]: each cell's value.
    order: Any  # [N, cells]: the cells to fill, in the solver's order, then -1.

    def take(self, index: Any) -> "Puzzles":
        return Puzzles(*(field[index] for field in self))

    @classmethod
    def join(cls, parts: "list[Puzzles]") -> "Puzzles":
        width = max(part.clues.shape[1] for part in parts)

        def widened(part: Puzzles) -> Puzzles:
            padding = [(0, 0), (0, width - part.clues.shape[1])] + [(0, 0)] * (part.clues.ndim - 2)
            return part._replace(clues=np.pad(part.clues, padding, constant_values=-1))

        return cls(*(np.concatenate(fields) for fields in zip(*map(widened, parts), strict=True)))


class GridTask(Protocol):
    """All that the puzzle recipe asks of a task. Implement it as a frozen dataclass: its repr keys the caches."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns. Cells are numbered row by row."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def spelling(self) -> np.ndarray:
        """[cells, values, tokens a cell]: how the model writes each value in each cell."""

    def generate(self, rng: np.random.Generator) -> Puzzles:
        """One block of new puzzles, of whatever count suits the generator."""

    def read(self, path: str) -> tuple[Puzzles, list[str]]:
        """The puzzles of this size in a user's file, and where in it each one is."""

    def prompts(self, puzzles: Puzzles) -> np.ndarray:
        """Token ids [N, P], with -1 as padding anywhere. The last token asks for the answer."""

    def fingerprints(self, puzzles: Puzzles) -> np.ndarray:
        """uint64 [N], equal for puzzles that are the same."""

    def describe(self, clues: np.ndarray) -> list[str]:
        """One puzzle's clues, for people."""


def hash_sets(members: np.ndarray) -> np.ndarray:
    """uint64 [N] for the sets of non-negative integers in members [N, K]: order and repeats do not count."""
    members = np.sort(members, -1).astype(np.int64)
    counted = (members >= 0) & (np.diff(members, prepend=-1) != 0)
    mixed = (members + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64's finaliser.
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed * counted).sum(-1, dtype=np.uint64)


def spell(spelling: np.ndarray, solution: jax.Array, order: jax.Array) -> jax.Array:
    """The answer's tokens [..., S·tokens a cell] for the cells in order [..., S]; -1 where `order` is."""
    tokens = jnp.asarray(spelling)[order, jnp.take_along_axis(solution, jnp.maximum(order, 0), -1)]
    return jnp.where(order[..., None] < 0, -1, tokens).reshape(*order.shape[:-1], -1)


def parse(spelling: np.ndarray, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cells and values [..., S] that tokens [..., S·tokens a cell] spell. A malformed cell is -1."""
    _, values, length = spelling.shape
    matches = (tokens.reshape(*tokens.shape[:-1], -1, 1, length) == spelling.reshape(-1, length)).all(-1)
    index = matches.argmax(-1)
    return jnp.where(matches.any(-1), index // values, -1), index % values


def solve_reward(cells: jax.Array, values: jax.Array, solution: jax.Array, order: jax.Array) -> jax.Array:
    """1 if the S emitted cells and values [..., S] fill each cell of order [..., S] correctly, in any order.

    There are as many emitted cells as wanted ones, so a repeated or malformed cell leaves one missing.
    """
    wanted = jnp.take_along_axis(solution, jnp.maximum(order, 0), -1)
    right = (cells[..., None, :] == order[..., None]) & (values[..., None, :] == wanted[..., None])
    return (right.any(-1) | (order < 0)).all(-1).astype(jnp.float32)


def order_reward(cells: jax.Array, order: jax.Array) -> jax.Array:
    """The mean, over the cells of order [..., S], of 1 / (1 + |solver's position − emitted position|).

    A cell's emitted position is its rank among the distinct valid cells emitted. A missing cell scores 0.
    """
    emitted = (cells[..., None, :] == order[..., None]) & (order[..., None] >= 0)  # [..., wanted, emitted]
    first = emitted & (jnp.cumsum(emitted, -1) == 1)
    rank = jnp.cumsum(first.any(-2), -1) - 1
    distance = jnp.abs(jnp.arange(order.shape[-1])[:, None] - rank[..., None, :])
    return (first / (1 + distance)).sum((-2, -1)) / (order >= 0).sum(-1)


def rewards(spelling: np.ndarray, tokens: jax.Array, solution: jax.Array, order: jax.Array) -> jax.Array:
    """Solve and order rewards [B, G, 2] for answers [B, G, T] to puzzles [B, ...]."""
    cells, values = parse(spelling, tokens)
    solution, order = solution[:, None], order[:, None]
    return jnp.stack([solve_reward(cells, values, solution, order), order_reward(cells, order)], -1)


def order_baselines(order: np.ndarray) -> dict[str, float]:
    """The order scores of a random order and of the best single order, for puzzles [N, S]."""
    from scipy.optimize import linear_sum_assignment

    slots, counts = np.arange(order.shape[1]), (order >= 0).sum(-1)
    credit = 1 / (1 + np.abs(slots[:, None] - slots))
    baselines = {"random_order_score": float(np.mean([credit[:count, :count].mean() for count in counts]))}
    if (np.sort(order, -1) == slots).all():  # One order serves every puzzle only if all fill the same cells.
        gain = np.stack([(order == cell).mean(0) for cell in slots]) @ credit
        baselines["best_constant_order_score"] = float(gain[linear_sum_assignment(gain, maximize=True)].mean())
    return baselines
