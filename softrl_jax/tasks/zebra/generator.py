"""New puzzles: true clues are added to a random grid until the solver can finish, so the solution is unique."""

import functools

import numpy as np

from softrl_jax.tasks.grid import Puzzles
from softrl_jax.tasks.zebra.clues import ARITY, EQUAL, RELATIONS, UNEQUAL, pairs, truth_table
from softrl_jax.tasks.zebra.solver import blank_domains, is_single, propagate, solve

_RELATION_SHARES = np.array([3, 1, 2, 1, 1, 1, 1]) / 10  # Strong clues are favoured, which keeps puzzles short.
_HOUSE_SHARE = 0.4  # How often `=` and `!=` name a house.


@functools.cache
def _true_houses(houses: int) -> list[np.ndarray]:
    return [np.argwhere(table) for table in truth_table(houses)]


def _random_clues(rng: np.random.Generator, solution: np.ndarray) -> np.ndarray:
    """One true clue [N, 4] for each grid [N, attributes, houses]."""
    count, attributes, houses = solution.shape
    relation = rng.choice(len(RELATIONS), count, p=_RELATION_SHARES)
    house = np.empty((count, 3), np.intp)
    for index, options in enumerate(_true_houses(houses)):
        house[relation == index] = options[rng.integers(len(options), size=np.count_nonzero(relation == index))]
    attribute = rng.integers(attributes, size=(count, 3))
    # Within one attribute, `=` and `!=` would say nothing.
    compares = (relation == EQUAL) | (relation == UNEQUAL)
    other = (attribute[:, 0] + rng.integers(1, attributes, size=count)) % attributes
    attribute[:, 1] = np.where(compares, other, attribute[:, 1])
    operands = attribute * houses + solution[np.arange(count)[:, None], attribute, house]
    names_house = compares & (rng.random(count) < _HOUSE_SHARE)
    operands[:, 1] = np.where(names_house, attributes * houses + house[:, 1], operands[:, 1])
    operands[np.arange(3) >= np.array(ARITY)[relation, None]] = -1
    return np.column_stack([relation, operands]).astype(np.int8)


def _is_new(clue: np.ndarray, clues: np.ndarray, placed: np.ndarray) -> np.ndarray:
    """Whether clue [N, 4] is not among clues [N, K, 4], and names an operand that is not placed [N, operands]."""
    open_operand = ~np.take_along_axis(placed, clue[:, 1:].astype(np.intp), 1) & (clue[:, 1:] >= 0)
    lowest = clue[:, 1:3].min(-1, keepdims=True)
    highest = clue[:, 1:3].max(-1, keepdims=True)
    first = clues[..., 1]
    second = clues[..., 2]
    repeat = (clues[..., 0] == clue[:, :1]) & (np.minimum(first, second) == lowest)
    return open_operand.any(-1) & ~(repeat & (np.maximum(first, second) == highest)).any(-1)


def generate(
    rng: np.random.Generator, count: int, houses: int, attributes: int, max_clues: int, tie_break: str = "cell"
) -> Puzzles:
    """Up to `count` puzzles: those that would need more than `max_clues` clues are discarded."""
    solution = rng.random((count, attributes, houses)).argsort(-1).astype(np.int8)
    clues = np.full((count, max_clues, 4), -1, np.int8)
    used = np.zeros(count, np.intp)

    def add_clue(rows: np.ndarray, placed: np.ndarray) -> None:
        for _ in range(100):  # A puzzle that gets no new clue in this many draws gives up a place for one.
            clue = _random_clues(rng, solution[rows])
            is_new = _is_new(clue, clues[rows], placed)
            clues[rows[is_new], used[rows[is_new]]] = clue[is_new]
            used[rows[is_new]] += 1
            rows = rows[~is_new]
            placed = placed[~is_new]
            if not len(rows):
                return
        used[rows] += 1

    # All clues at once can deduce whatever three can, so until they suffice the costly solver need not be asked.
    rows = np.arange(count)
    domains = blank_domains(count, houses, attributes)
    for length in range(1, max_clues + 1):
        add_clue(rows, is_single(domains).reshape(-1, len(rows)).T)
        domains = propagate(domains, pairs(clues[rows, :length]).reshape(len(rows), -1, 3))
        unsolved = np.flatnonzero(~is_single(domains).all((0, 1)))
        rows = rows[unsolved]
        domains = domains.take(unsolved, -1)
        if not len(rows):
            break
    solution = np.delete(solution, rows, 0)
    clues = np.delete(clues, rows, 0)
    used = np.delete(used, rows, 0)

    order = solve(clues, solution)
    helped = order[:, -1] < 0
    while len(rows := np.flatnonzero((order[:, -1] < 0) & (used < max_clues))):
        filled = (order[rows, :, None] == np.arange(attributes * houses)).any(1).reshape(-1, attributes, houses)
        placed = np.take_along_axis(filled, solution[rows].argsort(-1), -1).reshape(len(rows), -1)
        add_clue(rows, np.pad(placed, [(0, 0), (0, houses)], constant_values=True))
        order[rows] = solve(clues[rows], solution[rows], order[rows])

    # Shuffled, since the order in which clues were added hints at the solver's.
    shuffle = np.where(clues[..., 0] < 0, 2, rng.random(clues.shape[:2])).argsort(-1)
    clues = np.take_along_axis(clues, shuffle[..., None], 1)
    solved = order[:, -1] >= 0
    # Later clues may shorten earlier steps, and the shuffle changes which value is mentioned first.
    if len(rows := np.flatnonzero(solved & (helped | (tie_break == "clue")))):
        order[rows] = solve(clues[rows], solution[rows], tie_break=tie_break)
    return Puzzles(clues, solution.reshape(len(clues), -1), order).take(solved)
