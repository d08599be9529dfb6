"""Rewards for answers to a `GridTask`. Each is a JAX function from `Answers` to scores.

A score is for a whole answer, [B, G], or for each of its moves, [B, G, S]. A move's score credits only its own tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.errors import UserError, blaming
from softrl_jax.tasks.grid import GridTask, Puzzles
from softrl_jax.tasks.grid_answers import parse


class Answers(NamedTuple):
    """G answers to each of B puzzles, as int32. S is the most cells that any puzzle leaves to fill."""

    cells: jax.Array  # [B, G, S]: the cell that each move fills; -1 if it is malformed, or past the answer's end.
    values: jax.Array  # [B, G, S]: the value that it writes there; -1 where `cells` is.
    solution: jax.Array  # [B, G, cells]: each cell's true value.
    order: jax.Array  # [B, G, S]: the cells to fill, in the solver's order, then -1.
    clues: jax.Array  # [B, G, ...]: as in `Puzzles`.

    @classmethod
    def read(cls, spelling: np.ndarray, tokens: jax.Array, puzzles: Puzzles) -> Answers:
        """From tokens [B, G, T] that answer puzzles [B, ...]."""

        def for_each_answer(array: jax.Array) -> jax.Array:
            return jnp.repeat(jnp.asarray(array, jnp.int32)[:, None], tokens.shape[1], 1)

        cells, values = parse(spelling, tokens)
        puzzles = Puzzles(*map(for_each_answer, puzzles))
        return cls(cells, jnp.where(cells < 0, -1, values), puzzles.solution, puzzles.order, puzzles.clues)


def solve_reward(answers: Answers) -> jax.Array:
    """1 if every cell is filled correctly, in any order.

    There are as many moves as cells to fill, so a repeated or malformed move leaves one missing.
    """
    return (_filled_correctly(answers) | (answers.order < 0)).all(-1)


def cells_reward(answers: Answers) -> jax.Array:
    """The share of the cells to fill that are correct. A cell's first move counts, so guessing twice never pays."""
    return _filled_correctly(answers).sum(-1) / (answers.order >= 0).sum(-1)


def order_reward(answers: Answers) -> jax.Array:
    """The mean, over the cells to fill, of 1 / (1 + |solver's position − emitted position|).

    A cell's emitted position is its rank among the distinct valid cells emitted. A missing cell scores 0.
    """
    first = _first_moves(answers)
    rank = jnp.cumsum(first.any(-2), -1) - 1
    distance = jnp.abs(jnp.arange(answers.order.shape[-1])[:, None] - rank[..., None, :])
    return (first / (1 + distance)).sum((-2, -1)) / (answers.order >= 0).sum(-1)


def right_moves_reward(answers: Answers) -> jax.Array:
    """For each move, 1 if it writes the right value in an open cell."""
    return (_first_moves(answers) & _filled_correctly(answers)[..., None]).any(-2)


@runtime_checkable
class Deducible(Protocol):
    def forced_cells(self, clues: jax.Array, solution: jax.Array, filled: jax.Array) -> jax.Array:
        """bool [cells]: the open cells of one puzzle that follow in one step from its clues and `filled` [cells]."""


@dataclass(frozen=True)
class ForcedMovesReward:
    """For each move, 1 if it is right and its cell is forced by the moves before it. Where none is, any cell will do.

    Unlike `order_reward`, it leaves the choice among forced cells free, so no arbitrary tie-break has to be learnt.
    """

    task: Deducible

    def __call__(self, answers: Answers) -> jax.Array:
        moves = jax.nn.one_hot(answers.cells, answers.solution.shape[-1], dtype=bool)  # [B, G, S, cells]
        filled_before = jnp.cumsum(moves, -2) > moves
        of_each_move = jax.vmap(self.task.forced_cells, (None, None, 0))
        forced = jax.vmap(jax.vmap(of_each_move))(answers.clues, answers.solution, filled_before)
        return right_moves_reward(answers) & ((forced & moves).any(-1) | ~forced.any(-1))


def _first_moves(answers: Answers) -> jax.Array:
    """[B, G, cell to fill, move]: whether that move is the first in that cell."""
    order = answers.order[..., None]
    emitted = (answers.cells[..., None, :] == order) & (order >= 0)
    return emitted & (jnp.cumsum(emitted, -1) == 1)


def _filled_correctly(answers: Answers) -> jax.Array:
    """[B, G, cell to fill]"""
    wanted = jnp.take_along_axis(answers.solution, jnp.maximum(answers.order, 0), -1)
    return (_first_moves(answers) & (answers.values[..., None, :] == wanted[..., None])).any(-1)


@dataclass(frozen=True)
class PuzzleReward:
    """A reward function under its name. It is part of a compiled program's key, whatever kind of callable it holds."""

    name: str
    function: Callable[[Answers], jax.Array] = field(hash=False)
    fingerprint: Mapping[str, str] = field(default_factory=dict, hash=False)  # Empty for a built-in reward.

    @property
    def metric(self) -> str:
        """The name of its mean. The prefix keeps it apart from `loss`, `entropy` and the other metrics."""
        return self.name if self.name in ("solve", "order") else f"reward_{self.name}"

    def __call__(self, answers: Answers) -> jax.Array:
        """float32 [B, G] or [B, G, S], with NaN where the reward does not apply."""
        with blaming(f"the reward '{self.name}' cannot be traced by JAX:"):
            found = self.function(answers)
        by_move = answers.cells.shape
        if not isinstance(found, jax.Array | np.ndarray) or found.shape not in (by_move[:2], by_move):
            given = f"shape {found.shape}" if hasattr(found, "shape") else type(found).__name__
            raise UserError(
                f"the reward '{self.name}' must return an array [B, G] or [B, G, moves], "
                f"here {by_move[:2]} or {by_move}, not {given}"
            )
        return jnp.asarray(found, jnp.float32)


SOLVE = PuzzleReward("solve", solve_reward)
ORDER = PuzzleReward("order", order_reward)
_FOR_ANY_TASK = {"solve": solve_reward, "order": order_reward, "cells": cells_reward, "right": right_moves_reward}
BUILT_IN = (*_FOR_ANY_TASK, "forced")


def built_in(name: str, task: GridTask) -> PuzzleReward:
    if name in _FOR_ANY_TASK:
        return PuzzleReward(name, _FOR_ANY_TASK[name])
    if not isinstance(task, Deducible):
        raise UserError(f"the reward '{name}' knows only Zebra and Sudoku; for the task {task}, write one of your own")
    return PuzzleReward(name, ForcedMovesReward(task))


def reported(mixed: Sequence[PuzzleReward]) -> tuple[PuzzleReward, ...]:
    """Solve, order, and then the other rewards of a mixture: the first two are reported whatever is trained on."""
    return tuple({reward.name: reward for reward in (SOLVE, ORDER, *mixed)}.values())


def score(rewards: Sequence[PuzzleReward], answers: Answers) -> jax.Array:
    """[B, G, C]"""
    return by_answer([reward(answers) for reward in rewards], answers)


def by_answer(scores: Sequence[jax.Array], answers: Answers) -> jax.Array:
    """[B, G, C], from what C rewards returned. A reward for each move counts with its mean."""
    return jnp.stack([x if x.ndim == 2 else jnp.nanmean(_on_moves(x, answers), -1) for x in scores], -1)


def by_move(scores: Sequence[jax.Array], answers: Answers) -> jax.Array:
    """[B, G, S, C], with a whole answer's score on each of its moves. S is 1 if no reward is for each move."""
    if all(x.ndim == 2 for x in scores):
        return by_answer(scores, answers)[:, :, None]
    return jnp.stack([_on_moves(x, answers) for x in scores], -1)


def _on_moves(scores: jax.Array, answers: Answers) -> jax.Array:
    """[B, G, S], with NaN past an answer's end."""
    return jnp.where(answers.order < 0, jnp.nan, jnp.atleast_3d(scores))
