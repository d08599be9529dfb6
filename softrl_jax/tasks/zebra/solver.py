"""The solver that gives the canonical order. It never guesses, and works on many puzzles at once.

Each step fills a cell that follows, by elimination, from the filled cells and the fewest clues (0 to 3). Among several,
the tie-break "cell" takes the lowest-numbered, and "clue" the one whose value the clues mention first.

Domains are [attributes + 1, values, N] uint8: for each operand, a bit for each house it may still be in.
"""

import functools
import itertools

import numpy as np

from softrl_jax.tasks.zebra.clues import ENDS, pairs, truth_table

MAX_CLUES_A_STEP = 3


def blank_domains(count: int, houses: int, attributes: int) -> np.ndarray:
    domains = np.full((attributes + 1, houses, count), 2**houses - 1, np.uint8)
    domains[-1] = 1 << np.arange(houses)[:, None]
    return domains


def is_single(domains: np.ndarray) -> np.ndarray:
    return (domains & (domains - 1)) == 0


@functools.cache
def _supports(houses: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat tables by (relation, the other operand's domain): where A may be, and where B may be."""
    holds = truth_table(houses)[: ENDS + 1, :, :, 0]
    members = (np.arange(2**houses)[:, None] >> np.arange(houses) & 1).astype(bool)
    for_a, for_b = (
        ((table[:, None] & members[:, None]).any(-1) << np.arange(houses)).sum(-1).astype(np.uint8).ravel()
        for table in (holds, holds.swapaxes(1, 2))
    )
    return for_a, for_b


def _eliminate(domains: np.ndarray) -> None:
    """Within an attribute, a taken house is closed to other values, and a house open to one value alone is its."""
    grid = domains[:-1]
    single = is_single(grid)
    grid &= ~(np.bitwise_or.reduce(grid * single, 1, keepdims=True) * ~single)
    once = np.zeros_like(grid[:, 0])
    twice = np.zeros_like(grid[:, 0])
    for value in grid.swapaxes(0, 1):
        twice |= once & value
        once |= value
    only = grid & ~twice[:, None]
    grid &= only | (only == 0) * np.uint8(255)


def propagate(domains: np.ndarray, constraints: np.ndarray) -> np.ndarray:
    """Narrows the domains until the pairs [N, K, 3] and elimination have nothing more to say."""
    houses, count = domains.shape[1:]
    for_a, for_b = _supports(houses)
    domains = domains.copy()
    passes = []
    flat = domains.reshape(-1)
    for column in constraints.transpose(1, 2, 0):  # One pair of each puzzle at a time, so writes never collide.
        rows = np.flatnonzero(column[0] >= 0)
        relation, a, b = column[:, rows].astype(np.intp)
        passes.append((relation << houses, a * count + rows, b * count + rows))
    while True:
        before = domains.copy()
        for table, a, b in passes:
            flat[a] &= for_a[table + flat[b]]
            flat[b] &= for_b[table + flat[a]]
        _eliminate(domains)
        if np.array_equal(before, domains):
            return domains


@functools.cache
def _subsets(clues: int, size: int) -> np.ndarray:
    return np.array(list(itertools.combinations(range(clues), size)), np.intp).reshape(-1, size)


def _forced(domains: np.ndarray, constraints: np.ndarray, size: int) -> np.ndarray:
    """Which operands [operands, N] some `size` of the clues [N, K, 2, 3] pin to one house."""
    count = len(constraints)
    single = is_single(domains).reshape(-1, len(constraints))
    # A clue whose operands are all placed has nothing left to give.
    unplaced = ~single[constraints[..., 1:], np.arange(count)[:, None, None, None]] & (constraints[..., 1:] >= 0)
    useful = unplaced.reshape(count, constraints.shape[1], -1).any(-1)
    ranked = np.argsort(~useful, -1, kind="stable")
    totals = useful.sum(-1)
    subsets = _subsets(totals.max(), size)
    puzzle, subset = np.nonzero(subsets[:, -1] < totals[:, None])
    if len(puzzle):
        chosen = constraints[puzzle[:, None], ranked[puzzle[:, None], subsets[subset]]]
        pinned = is_single(propagate(domains.take(puzzle, -1), chosen.reshape(len(puzzle), -1, 3)))
        starts = np.flatnonzero(np.diff(puzzle, prepend=-1))
        single[:, puzzle[starts]] = np.logical_or.reduceat(pinned.reshape(len(single), -1), starts, 1)
    return single


def _first_mentions(clues: np.ndarray, operand_of_cell: np.ndarray) -> np.ndarray:
    """[N, cells]: where in the clues [N, K, 4] each cell's value first appears. One that never does comes last."""
    mentioned = clues[..., 1:].reshape(len(clues), 1, -1) == operand_of_cell[..., None]
    return np.where(mentioned.any(-1), mentioned.argmax(-1), mentioned.shape[-1])


def solve(
    clues: np.ndarray, solution: np.ndarray, order: np.ndarray | None = None, tie_break: str = "cell"
) -> np.ndarray:
    """The order [N, cells] for true clues [N, K, 4]. From where the solver is stuck, it is -1.

    Propagation finds which operand is pinned; `solution` [N, attributes, houses] only names that operand's cell.
    Given an unfinished `order`, the solver goes on from it.
    """
    count, attributes, houses = solution.shape
    cells = attributes * houses
    constraints = pairs(clues)
    operand_of_cell = (solution + houses * np.arange(attributes)[:, None]).reshape(count, cells).astype(np.intp)
    ranks = _first_mentions(clues, operand_of_cell) if tie_break == "clue" else np.zeros((count, cells))
    order = np.full((count, cells), -1, np.int8) if order is None else order.copy()
    domains = blank_domains(count, houses, attributes)
    filled = np.zeros((count, cells), bool)
    for step in range(cells):
        waiting = np.flatnonzero((order[:, step] < 0) & (filled.sum(-1) == step))
        for size in range(MAX_CLUES_A_STEP + 1):
            if not len(waiting):
                break
            known = domains.take(waiting, -1)
            pinned = _forced(known, constraints[waiting], size) if size else is_single(known).reshape(-1, len(waiting))
            ready = np.take_along_axis(pinned.T, operand_of_cell[waiting], 1) & ~filled[waiting]
            found = ready.any(-1)
            order[waiting[found], step] = np.where(ready, ranks[waiting], np.inf).argmin(-1)[found]
            waiting = waiting[~found]
        rows = np.flatnonzero(order[:, step] >= 0)
        cell = order[rows, step]
        filled[rows, cell] = True
        domains.reshape(-1, count)[operand_of_cell[rows, cell], rows] = 1 << (cell % houses)
        _eliminate(domains)
    return order
