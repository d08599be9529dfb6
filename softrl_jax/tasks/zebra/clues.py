"""What clues mean.

A clue is (relation, A, B, C), with -1 for what is absent. An operand is attribute·houses + value. House h is written
as value h of one attribute past the last, so it needs no special case.
"""

import functools
from typing import Any

import numpy as np

RELATIONS = ("=", "!=", "immediate-left", "left-of", "nbr", "ends", "inbetween")
EQUAL, UNEQUAL, IMMEDIATE_LEFT, LEFT_OF, NEIGHBOUR, ENDS, BETWEEN = range(len(RELATIONS))
ARITY = (2, 2, 2, 2, 2, 1, 3)
SIZES = range(3, 7)


@functools.cache
def truth_table(houses: int) -> np.ndarray:
    """[relation, house of A, house of B, house of C]."""
    a, b, c = np.indices((houses,) * 3)
    at_end = (a == 0) | (a == houses - 1)
    return np.stack([a == b, a != b, a + 1 == b, a < b, abs(a - b) == 1, at_end, (a < b) & (b < c)])


def operand_houses(solution: np.ndarray) -> np.ndarray:
    """The house of each operand [..., (attributes + 1)·houses], for grids of values [..., attributes, houses]."""
    houses = np.broadcast_to(np.arange(solution.shape[-1]), solution[..., :1, :].shape)
    return np.concatenate([solution.argsort(-1), houses], -2).reshape(*solution.shape[:-2], -1)


def pairs(clues: np.ndarray) -> np.ndarray:
    """Clues [..., 4] as two (relation, A, B) each, [..., 2, 3], in one canonical spelling. -1 pads.

    `inbetween` is two `left-of`s, `ends` repeats its operand, and a symmetric relation has its lower operand first.
    """
    relation, a, b, c = np.moveaxis(clues, -1, 0)
    swap = np.isin(relation, (EQUAL, UNEQUAL, NEIGHBOUR)) & (b < a)
    between = relation == BETWEEN
    first: list[Any] = [
        np.where(between, LEFT_OF, relation),
        np.where(swap, b, a),
        np.where(swap | (relation == ENDS), a, b),
    ]
    second = [np.where(between, part, -1) for part in (LEFT_OF, b, c)]
    return np.stack([np.stack(first, -1), np.stack(second, -1)], -2).astype(np.int8)
