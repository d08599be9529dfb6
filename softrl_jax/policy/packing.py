"""Ragged trunks with their branches into bins, one bin for each shard in a pass. All on the host.

A bin has N real tokens, which is what its matrix products cost. For attention they are spread over B trunks of P
tokens, each with G rows of T. Short branches share a row, and a group may take several trunks or several bins.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from softrl_jax.models.attention import PAD, Packed, Span, Tree
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.padding import Ids

SPARE_ROWS = 1.2  # Packed rows have gaps, and should not run out before the tokens do.
_FULL = 0.9  # About how much of a bin whole branches fill.
_MOST_MISSES = 256  # Groups that may not fit a bin before it is closed, so that packing takes linear time.


class BinShape(NamedTuple):
    tokens: int  # N
    trunks: int  # B
    trunk: int  # P
    rows: int  # G
    width: int  # T

    @property
    def first_tokens(self) -> int:
        """M: the most of the N tokens that can be in branches."""
        return min(self.tokens, self.trunks * self.rows * self.width)


class _Branch(NamedTuple):
    member: int
    length: int


class _Placed(NamedTuple):
    group: int
    member: int
    length: int
    trunk: int  # Among the bin's B.
    start: int  # Among that trunk's G·T.


class BranchTokens(NamedTuple):
    """Each array has an entry for every token of a bin's branches, in the order of its first tokens."""

    group: np.ndarray
    member: np.ndarray
    offset: np.ndarray  # Within its branch.
    trunk: np.ndarray  # Among the bin's B.
    place: np.ndarray  # Among that trunk's P + G·T.


@dataclass
class Bin:
    shape: BinShape
    groups: list[int] = field(default_factory=list)  # Of each trunk.
    branches: list[_Placed] = field(default_factory=list)
    used: int = 0

    def add(self, group: int, trunk_tokens: int, branches: list[_Branch]) -> list[_Branch]:
        """Gives each the first of the group's rows that has space, and returns those that do not fit."""
        shape = self.shape
        first_trunk = len(self.groups)
        filled: list[int] = []  # Of each row.
        left = []
        for member, length in branches:
            row = next((row for row, used in enumerate(filled) if used + length <= shape.width), len(filled))
            trunk = first_trunk + row // shape.rows
            needed = length if filled else length + trunk_tokens
            if self.used + needed > shape.tokens or trunk == shape.trunks:
                left.append(_Branch(member, length))
                continue
            if row == len(filled):
                filled.append(0)
            if trunk == len(self.groups):
                self.groups.append(group)
            self.branches.append(_Placed(group, member, length, trunk, row % shape.rows * shape.width + filled[row]))
            filled[row] += length
            self.used += needed
        return left

    def branch_tokens(self) -> BranchTokens:
        branches = np.array(self.branches, np.int32).reshape(-1, len(_Placed._fields))
        branch, offset = np.nonzero(np.arange(self.shape.width) < branches[:, 2:3])
        group, member, _, trunk, start = branches[branch].T
        return BranchTokens(group, member, offset, trunk, self.shape.trunk + start + offset)

    def layout(self, trunks: Sequence[Ids], tokens: BranchTokens, branch_ids: np.ndarray) -> Packed:
        """For one shard. The branches' tokens come first, so that only the first tokens need logits."""
        shape = self.shape
        ids = np.full(shape.tokens, PAD, np.int32)
        positions, places = np.zeros((2, shape.tokens), np.int32)
        tokens_at, segments = np.zeros((2, shape.trunks, shape.trunk + shape.rows * shape.width), np.int32)
        trunk_lengths = np.array([len(trunks[group]) for group in self.groups], np.int32)

        used = len(branch_ids)
        ids[:used] = branch_ids
        positions[:used] = trunk_lengths[tokens.trunk] + tokens.offset
        tokens_at[tokens.trunk, tokens.place] = np.arange(used)
        segments[tokens.trunk, tokens.place] = tokens.member + 1

        for index, length in enumerate(trunk_lengths.tolist()):
            if index == 0 or self.groups[index] != self.groups[index - 1]:
                ids[used : used + length] = trunks[self.groups[index]]
                positions[used : used + length] = np.arange(length)
                used += length
            tokens_at[index, shape.trunk - length : shape.trunk] = np.arange(used - length, used)
            segments[index, shape.trunk - length : shape.trunk] = 1
        real = segments > 0
        places[tokens_at[real]] = np.flatnonzero(real)

        spread = Span(np.where(real, ids[tokens_at], PAD), np.where(real, positions[tokens_at], 0), segments)
        tree = Tree(
            Span(*(x[:, : shape.trunk] for x in spread)),
            Span(*(x[:, shape.trunk :].reshape(-1, shape.rows, shape.width) for x in spread)),
        )
        flat = np.stack([ids, positions, ids != PAD], dtype=np.int32)[:, None]
        first = shape.first_tokens
        return Packed(Span(*flat[..., :first]), Span(*flat[..., first:]), tree, tokens_at, places[None])


def filled_bins(
    trunks: Sequence[int], lengths: Sequence[Sequence[int]], shards: int, shape_for: Callable[[int, int], BinShape]
) -> Iterator[list[Bin]]:
    """The bins of each pass, from the length of each group's trunk and of its branches. An empty branch is left out.

    `shape_for` is given the longest trunk that is left, and the tokens that are left for each shard.
    """

    def size(group: int, branches: list[_Branch]) -> int:
        return trunks[group] + sum(branch.length for branch in branches) if branches else 0

    # A bin's trunks are as wide as its first one needs, so the long ones go together.
    longest_first = sorted(range(len(trunks)), key=lambda group: -trunks[group])
    waiting = deque((group, _branches(lengths[group])) for group in longest_first if any(lengths[group]))
    tokens = sum(size(*entry) for entry in waiting)
    while waiting:
        shape = shape_for(trunks[waiting[0][0]], math.ceil(tokens / shards))
        bins = [Bin(shape) for _ in range(shards)]
        for own in bins:
            missed: list[tuple[int, list[_Branch]]] = []
            while waiting and len(missed) < _MOST_MISSES:
                group, branches = waiting.popleft()
                if left := own.add(group, trunks[group], branches):
                    missed.append((group, left))
                tokens -= size(group, branches) - size(group, left)
            waiting.extendleft(reversed(missed))
        yield bins


def _branches(lengths: Sequence[int]) -> list[_Branch]:
    """The longest first, which packs the tightest."""
    return sorted((_Branch(*pair) for pair in enumerate(lengths) if pair[1]), key=lambda branch: -branch.length)


def tokens_for_the_rest(budget: Budget, whole: int, left: int, fewest: int) -> int:
    """A half or a quarter of a bin, where that makes less padding of the tokens that are left."""
    half = whole // 2
    quarter = whole // 4
    if half < fewest or not budget.repays_a_program(half):
        return whole
    if quarter < fewest or not budget.repays_a_program(quarter):
        return half if left <= half else whole
    if left <= quarter:
        return quarter
    return half if left <= _FULL * (half + quarter) else whole


def fewest_tokens(trunk: int, width: int) -> int:
    """Of a bin. Past the point where the trunk is most of it, a smaller one would only repeat the trunk."""
    return trunk + max(width, trunk // 4)


def joined[Arrays](of_shards: Sequence[Arrays]) -> Arrays:
    whole: Arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *of_shards)
    return whole
