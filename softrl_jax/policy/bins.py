"""Ragged groups of completions into bins of a few fixed shapes, one bin for each shard in a pass. All on the host.

A bin has N real tokens, which is what its matrix products cost. For attention they are spread over B trunks of P
tokens, each with G rows of T. Short completions share a row, and a group may take several trunks or several bins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from softrl_jax.models.attention import PAD, Packed, Span, Tree
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.padding import Ids, bucket, doubled_to
from softrl_jax.policy.scoring import Sequences
from softrl_jax.runtime.mesh import batch_shards

_USUAL_WIDTH = 256  # Rows are this wide, or as wide as the limit if that is less, until a completion is longer.
_NARROWEST_TRUNK = 16
_LONGEST_DOUBLED = 512
_SPARE_ROWS = 1.2  # Packed rows have gaps, and should not run out before the tokens do.
_FULL = 0.9  # About how much of a bin whole completions fill.


class BinShape(NamedTuple):
    tokens: int  # N
    trunks: int  # B
    trunk: int  # P
    rows: int  # G
    width: int  # T


class _Branch(NamedTuple):
    member: int
    length: int


class _Placed(NamedTuple):
    group: int
    member: int
    length: int
    trunk: int  # Among the bin's B.
    start: int  # Among that trunk's G·T.


@dataclass
class _Bin:
    shape: BinShape
    groups: list[int] = field(default_factory=list)  # Of each trunk.
    branches: list[_Placed] = field(default_factory=list)
    used: int = 0

    def add(self, group: int, prompt_tokens: int, branches: list[_Branch]) -> list[_Branch]:
        """Gives each the first of the group's rows that has space, and returns those that do not fit."""
        shape = self.shape
        first_trunk = len(self.groups)
        filled: list[int] = []  # Of each row.
        left = []
        for member, length in branches:
            row = next((row for row, used in enumerate(filled) if used + length <= shape.width), len(filled))
            trunk = first_trunk + row // shape.rows
            needed = length if filled else length + prompt_tokens - 1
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


class Pass(NamedTuple):
    sequences: Sequences
    sources: np.ndarray  # [trunks, group size]: each completion's place among all, or PAD.

    def arranged(self, values: ArrayLike) -> np.ndarray:
        """Values for each completion [groups, group size] or token [..., limit], as the sequences have them."""
        array = np.asarray(values)
        picked = array.reshape(-1, *array.shape[2:])[self.sources]
        picked[self.sources == PAD] = 0
        return picked if picked.ndim == 2 else picked[..., : self.sequences.slots.shape[-1]]


def in_bins(budget: Budget, prompts: Sequence[Ids], completions: np.ndarray, least_passes: int = 1) -> list[Pass]:
    """Passes over completions [groups, group size, limit], padded on the right. One that is all PAD is left out."""
    lengths = (completions != PAD).sum(-1)
    shards = batch_shards(budget.mesh)
    groups, group_size, limit = completions.shape
    shapes = Shapes(budget, groups, group_size, limit, int(lengths.max()), shards * least_passes)
    # A bin's trunks are as wide as its first prompt needs, so the long prompts go together.
    longest_first = sorted(np.flatnonzero(lengths.any(-1)).tolist(), key=lambda group: -len(prompts[group]))
    left = {group: _branches(lengths[group].tolist()) for group in longest_first}
    passes = []
    while left:
        tokens = sum(len(prompts[group]) - 1 + sum(x.length for x in branches) for group, branches in left.items())
        shape = shapes.next(len(prompts[next(iter(left))]), math.ceil(tokens / shards))
        bins = [_Bin(shape) for _ in range(shards)]
        for own in bins:
            left = {group: own.add(group, len(prompts[group]), branches) for group, branches in left.items()}
            left = {group: branches for group, branches in left.items() if branches}
        laid_out = [_laid_out(own, prompts, completions) for own in bins]
        passes.append(jax.tree.map(lambda *of_shards: np.concatenate(of_shards), *laid_out))
    return passes


def _branches(lengths: list[int]) -> list[_Branch]:
    """The longest first, which packs the tightest."""
    return sorted((_Branch(*pair) for pair in enumerate(lengths) if pair[1]), key=lambda branch: -branch.length)


@dataclass(frozen=True)
class Shapes:
    """The few shapes of bin for batches of one size."""

    budget: Budget
    groups: int
    group_size: int
    limit: int
    longest: int  # Of the completions.
    least_bins: int

    def next(self, prompt_tokens: int, tokens_left: int) -> BinShape:
        """For the longest prompt that is left, and the tokens left for each shard."""
        width = min(_padded_length(self.longest, _USUAL_WIDTH), self.limit)
        trunk = _padded_length(prompt_tokens - 1, doubled_to(min(width, _USUAL_WIDTH) // 2, _NARROWEST_TRUNK))
        # Enough rows that attention within the trunk, which is repeated for them, is a small part.
        rows = min(doubled_to(math.ceil(2 * trunk / width), 1), self.group_size)
        trunks_a_group = math.ceil(self.group_size / rows)
        most_trunks = math.ceil(self.groups * trunks_a_group / self.least_bins)
        most_tokens = most_trunks * rows * width + math.ceil(most_trunks / trunks_a_group) * trunk
        # Past the point where the trunk is most of it, a smaller bin would only repeat the trunk.
        fewest = trunk + max(width, trunk // 4)
        tokens = min(max(self.budget.update_tokens, fewest), most_tokens)
        tokens = self._for_the_rest(tokens, tokens_left, fewest)
        each = rows * width + trunk / 2 / trunks_a_group  # A prompt is at least half as long as its trunk.
        return BinShape(tokens, min(max(round(_SPARE_ROWS * tokens / each), 1), most_trunks), trunk, rows, width)

    def _for_the_rest(self, whole: int, left: int, fewest: int) -> int:
        """A half or a quarter of a bin, where that makes less padding of the tokens that are left."""
        half = whole // 2
        quarter = whole // 4
        if half < fewest or not self.budget.repays_a_program(half):
            return whole
        if quarter < fewest or not self.budget.repays_a_program(quarter):
            return half if left <= half else whole
        if left <= quarter:
            return quarter
        return half if left <= _FULL * (half + quarter) else whole


def _padded_length(length: int, shortest: int) -> int:
    """Doubled where that costs only some attention. A long sequence may set the bin's size, so it gets finer steps."""
    return doubled_to(length, shortest) if length <= _LONGEST_DOUBLED else bucket(length)


def _laid_out(own: _Bin, prompts: Sequence[Ids], completions: np.ndarray) -> Pass:
    """As a pass for one shard. The branches' tokens come first, so that only the first tokens need logits."""
    shape = own.shape
    group_size = completions.shape[1]
    ids, targets = np.full((2, shape.tokens), PAD, np.int32)
    positions, places = np.zeros((2, shape.tokens), np.int32)
    tokens_at, segments = np.zeros((2, shape.trunks, shape.trunk + shape.rows * shape.width), np.int32)
    slots = np.full((shape.trunks, group_size, shape.width), PAD, np.int32)
    sources = np.full((shape.trunks, group_size), PAD, np.int32)

    # One entry for each of the branches' tokens.
    branches = np.array(own.branches, np.int32).reshape(-1, len(_Placed._fields))
    branch, offset = np.nonzero(np.arange(shape.width) < branches[:, 2:3])
    group, member, _, trunk, start = branches[branch].T
    used = len(branch)
    last_ids = np.array([prompts[group][-1] for group in own.groups], np.int32)
    trunk_lengths = np.array([len(prompts[group]) - 1 for group in own.groups], np.int32)
    targets[:used] = completions[group, member, offset]
    ids[:used] = np.where(offset > 0, completions[group, member, offset - 1], last_ids[trunk])
    positions[:used] = trunk_lengths[trunk] + offset
    place = shape.trunk + start + offset
    tokens_at[trunk, place] = slots[trunk, member, offset] = np.arange(used)
    segments[trunk, place] = member + 1
    sources[trunk, member] = group * group_size + member

    for index, length in enumerate(trunk_lengths.tolist()):
        if index == 0 or own.groups[index] != own.groups[index - 1]:
            ids[used : used + length] = prompts[own.groups[index]][:-1]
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
    scored = min(shape.tokens, shape.trunks * shape.rows * shape.width)
    layout = Packed(Span(*flat[..., :scored]), Span(*flat[..., scored:]), tree, tokens_at, places[None])
    return Pass(Sequences(layout, targets[None, :scored], slots), sources)
