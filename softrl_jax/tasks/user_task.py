"""A `GridTask` from a user's file. All that it returns is checked, as JAX would clip a wrong index without a word."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from softrl_jax.errors import UserError, blaming
from softrl_jax.tasks.grid import GridTask, Puzzles

_REQUIRED = ("shape", "vocab_size", "spelling", "generate", "prompts", "fingerprints", "describe")
_INT32 = range(-(2**31), 2**31)


@dataclass(frozen=True)
class UserTask:
    """Equal and printed by its version, so that any object can key the caches and a compiled program."""

    reference: str
    fingerprint: Mapping[str, str] = field(hash=False)  # Of what the task computes with.
    source: str  # A digest of its file.
    task: GridTask = field(compare=False, repr=False)

    def __post_init__(self) -> None:
        if missing := [name for name in _REQUIRED if not self._has(name)]:
            raise UserError(f"the task {self} lacks {', '.join(missing)}, which a GridTask needs")
        spelling = self.spelling
        if len(np.unique(spelling.reshape(-1, spelling.shape[-1]), axis=0)) < spelling[..., 0].size:
            raise UserError(f"the task {self}: spelling must give each value in each cell tokens of its own")

    def __str__(self) -> str:
        return self.reference

    @property
    def shape(self) -> tuple[int, int]:
        with self._calling("shape"):
            rows, columns = self._integers("shape", self.task.shape, (2,), range(1, 2**31)).tolist()
        return rows, columns

    @property
    def vocab_size(self) -> int:
        with self._calling("vocab_size"):
            return int(self._integers("vocab_size", self.task.vocab_size, (), range(1, 2**31)))

    @property
    def spelling(self) -> np.ndarray:
        with self._calling("spelling"):
            shape = self._cells, "values", "tokens a cell"
            return self._integers("spelling", self.task.spelling, shape, range(self.vocab_size))

    def generate(self, rng: np.random.Generator) -> Puzzles:
        with self._calling("generate"):
            return self._checked(self.task.generate(rng))

    def read(self, path: str) -> tuple[Puzzles, list[str]]:
        if not self._has("read"):
            raise UserError(f"the task {self} lacks read, which it needs for {path}")
        with self._calling("read"):
            puzzles, places = self.task.read(path)
            if not len(puzzles.order):
                raise UserError(f"the task {self} found no puzzle in {path}")
            return self._checked(puzzles), places

    def prompts(self, puzzles: Puzzles) -> np.ndarray:
        with self._calling("prompts"):
            ids = self.task.prompts(_widened(puzzles))
            ids = self._integers("prompts", ids, (len(puzzles.order), "P"), range(-1, self.vocab_size))
        if not (ids >= 0).any(-1).all():
            raise UserError(f"the task {self}: prompts must give each puzzle a token that is not -1")
        return ids

    def fingerprints(self, puzzles: Puzzles) -> np.ndarray:
        with self._calling("fingerprints"):
            keys = self.task.fingerprints(_widened(puzzles))
            return self._integers("fingerprints", keys, (len(puzzles.order),), range(-(2**63), 2**64)).astype(np.uint64)

    def describe(self, clues: np.ndarray) -> list[str]:
        with self._calling("describe"):
            lines: Any = self.task.describe(clues.astype(np.int64))
            return [lines] if isinstance(lines, str) else [str(line) for line in lines]

    @property
    def _cells(self) -> int:
        rows, columns = self.shape
        return rows * columns

    def _calling(self, name: str) -> contextlib.AbstractContextManager[None]:
        return blaming(f"the task {self} failed in {name}:")

    def _has(self, name: str) -> bool:
        """What a subclass of `GridTask` inherits from it does nothing."""
        inherited = name not in getattr(self.task, "__dict__", {}) and (
            getattr(type(self.task), name, None) is getattr(GridTask, name)
        )
        return name in dir(self.task) and not inherited

    def _checked(self, puzzles: Puzzles) -> Puzzles:
        count = len(puzzles.order)
        cells = self._cells
        clues = self._integers("clues", puzzles.clues, (count, "K", *np.shape(puzzles.clues)[2:]), _INT32)
        solution = self._integers("solution", puzzles.solution, (count, cells), range(self.spelling.shape[1]))
        order = self._integers("order", puzzles.order, (count, cells), range(-1, cells))
        ascending = np.sort(order, -1)
        wanted = order >= 0
        repeats = (ascending[:, 1:] == ascending[:, :-1]) & (ascending[:, 1:] >= 0)
        gaps = wanted[:, 1:] & ~wanted[:, :-1]
        if repeats.any() or gaps.any() or not wanted[:, 0].all():
            raise UserError(f"the task {self}: order must name one or more cells, each once, and only then hold -1")
        return Puzzles(clues, solution, order)

    def _integers(self, name: str, value: Any, shape: tuple[int | str, ...], allowed: range) -> np.ndarray:
        """A named axis of `shape` may have any size."""
        array = np.asarray(value)
        sizes = zip(shape, array.shape, strict=False)
        fits = array.ndim == len(shape) and all(isinstance(wanted, str) or wanted == size for wanted, size in sizes)
        if not fits or array.dtype.kind not in "iub":
            wanted = f"integers [{', '.join(map(str, shape))}]" if shape else "an integer"
            raise UserError(f"the task {self}: {name} must be {wanted}, not {array.dtype} {list(array.shape)}")
        for extreme in (array.min(), array.max()) if array.size else ():
            if int(extreme) not in allowed:
                raise UserError(f"the task {self}: {name} must be from {allowed[0]} to {allowed[-1]}, not {extreme}")
        return array.astype(np.int64)


def _widened(puzzles: Puzzles) -> Puzzles:
    """The cache stores the narrowest integers that fit, in which the task's own arithmetic would overflow."""
    return Puzzles(*(array.astype(np.int64) for array in puzzles))
