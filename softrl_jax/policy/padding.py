"""Ragged token lists into arrays of a few fixed shapes, since each shape is compiled once. All on the host."""

from collections.abc import Sequence

import numpy as np

from softrl_jax.models.attention import PAD
from softrl_jax.policy.sampler import Prompts

Ids = Sequence[int]
Widths = tuple[int, int]  # Of trunks, and of what follows them.
NARROWEST = 16, 4


def bucket(size: int, smallest: int = 16, per_doubling: int = 2) -> int:
    """The next of ..., 16, 24, 32, 48, 64, ..."""
    wanted = max(size, smallest)
    next_power_of_two = 1 << (wanted - 1).bit_length()
    spacing = max(next_power_of_two // (2 * per_doubling), 1)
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


def forked(families: Sequence[Sequence[Ids]], count: int, rows: int, least: Widths = NARROWEST) -> Prompts:
    """Each family of sequences as the prefix that they share, and what is left of each: at least its last token."""
    trunks = []
    stems: list[Ids] = []
    for family in families:
        shared = _shared_length(family)
        trunks.append(family[0][:shared])
        stems += [ids[shared:] for ids in family]
        stems += [[]] * (rows - len(family))
    least_trunk, least_stem = least
    trunk_width = bucket(max(map(len, trunks)), least_trunk, per_doubling=4)
    stem_width = bucket(max(map(len, stems)), least_stem, per_doubling=4)
    return Prompts(
        pad_left(trunks, count, trunk_width), pad_left(stems, count * rows, stem_width).reshape(count, rows, -1)
    )


def _shared_length(family: Sequence[Ids]) -> int:
    """Of the longest common prefix that leaves every sequence a token."""
    # What the lexically first and last sequences share, all share.
    first = min(family, key=tuple)
    last = max(family, key=tuple)
    most = min(map(len, family)) - 1
    return next((index for index in range(most) if first[index] != last[index]), most)
