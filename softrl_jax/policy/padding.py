"""Ragged token lists into arrays of a few fixed shapes, since each shape is compiled once. All on the host."""

from collections.abc import Sequence

import numpy as np

from softrl_jax.models.attention import PAD

Ids = Sequence[int]


def bucket(size: int, smallest: int = 16) -> int:
    """The next of ..., 16, 24, 32, 48, 64, ..."""
    wanted = max(size, smallest)
    next_power_of_two = 1 << (wanted - 1).bit_length()
    spacing = max(next_power_of_two // 4, 1)
    return round_up(wanted, spacing)


def doubled_to(size: int, smallest: int) -> int:
    """The first of `smallest`, twice that, four times that, ... to hold `size`."""
    while smallest < size:
        smallest *= 2
    return smallest


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_left(rows: Sequence[Ids], count: int, width: int) -> np.ndarray:
    """[count, width]. Rows past those given are all padding."""
    array = np.full((count, width), PAD, np.int32)
    for target, row in zip(array, rows, strict=False):
        target[width - len(row) :] = row
    return array


def pad_right(rows: Sequence[Ids], count: int, width: int) -> np.ndarray:
    return pad_left([row[::-1] for row in rows], count, width)[:, ::-1]
