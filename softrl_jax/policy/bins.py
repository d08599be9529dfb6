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
from softrl_jax.policy.padding import Ids, doubled_to
from softrl_jax.policy.scoring import Sequences
from softrl_jax.runtime.mesh import batch_shards

_USUAL_WIDTH = 256  # Rows are this wide, or as wide as the limit if that is less, until a completion is longer.
_NARROWEST_TRUNK = 16
_SPARE_ROWS = 1.2  # Packed rows have gaps, and should not run out before the tokens do.
_FULL = 0.9  # About how much of a bin whole completions fill.


class BinShape(NamedTuple):
    tokens: int  # N
    trunks: int  # B
    trunk: int  # P
    rows: int  # G
    width: int  # T


class _Branch(NamedTuple):
    group: int
    member: int
    length: int


@dataclass
class _Trunk:
    group: int
    rows: list[list[_Branch]]
    free: list[int]  # In each row.


@dataclass
class _Bin:
    shape: BinShape
    trunks: list[_Trunk] = field(default_factory=list)
    used: int = 0

    def add(self, branch: _Branch, prompt_tokens: int) -> bool:
        """Whether it found a place: in the first row of its group that has space, or under one more trunk."""
        own = [trunk for trunk in self.trunks if trunk.group == branch.group]
        needed = branch.length if own else branch.length + prompt_tokens - 1
        if self.used + needed > self.shape.tokens or prompt_tokens - 1 > self.shape.trunk:
            return False
        trunk = next((trunk for trunk in own if max(trunk.free) >= branch.length), None)
        if trunk is None:
            if len(self.trunks) == self.shape.trunks:
                return False
            trunk = _Trunk(branch.group, [[] for _ in range(self.shape.rows)], [self.shape.width] * self.shape.rows)
            self.trunks.append(trunk)
        row = next(row for row, free in enumerate(trunk.free) if free >= branch.length)
        trunk.rows[row].append(branch)
        trunk.free[row] -= branch.length
        self.used += needed
        return True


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
    lengths, shards = (completions != PAD).sum(-1), batch_shards(budget.mesh)
    shapes = Shapes(budget, *completions.shape, int(lengths.max()), shards * least_passes)
    # A bin's trunks are as wide as its first prompt needs, so the long prompts go together.
    left = {
        group: [_Branch(group, member, int(lengths[group, member])) for member in np.argsort(-lengths[group])]
        for group in sorted(range(len(prompts)), key=lambda group: -len(prompts[group]))
    }
    passes = []
    while left := {group: found for group, all_ in left.items() if (found := [x for x in all_ if x.length])}:
        tokens = sum(len(prompts[group]) - 1 + sum(x.length for x in branches) for group, branches in left.items())
        shape = shapes.next(len(prompts[next(iter(left))]), math.ceil(tokens / shards))
        bins = [_Bin(shape) for _ in range(shards)]
        for own in bins:
            for group, branches in left.items():
                left[group] = [branch for branch in branches if not own.add(branch, len(prompts[group]))]
        laid_out = [_laid_out(own, prompts, completions) for own in bins]
        passes.append(jax.tree.map(lambda *of_shards: np.concatenate(of_shards), *laid_out))
    return passes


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
        width = min(doubled_to(self.longest, _USUAL_WIDTH), self.limit)
        trunk = doubled_to(prompt_tokens - 1, doubled_to(min(width, _USUAL_WIDTH) // 2, _NARROWEST_TRUNK))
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
        half, quarter = whole // 2, whole // 4
        if half < fewest or not self.budget.repays_a_program(half):
            return whole
        if quarter < fewest or not self.budget.repays_a_program(quarter):
            return half if left <= half else whole
        if left <= quarter:
            return quarter
        return half if left <= _FULL * (half + quarter) else whole


def _laid_out(own: _Bin, prompts: Sequence[Ids], completions: np.ndarray) -> Pass:
    """As a pass for one shard."""
    shape, group_size = own.shape, completions.shape[1]
    each = shape.trunk + shape.rows * shape.width
    ids, targets = np.full(shape.tokens, PAD, np.int32), np.full(shape.tokens, PAD, np.int32)
    positions, places = np.zeros(shape.tokens, np.int32), np.zeros(shape.tokens, np.int32)
    tokens_at, segments = np.zeros((2, shape.trunks, each), np.int32)
    slots = np.full((shape.trunks, group_size, shape.width), PAD, np.int32)
    sources = np.full((shape.trunks, group_size), PAD, np.int32)
    used = 0

    def added(inputs: Ids, position: int) -> np.ndarray:
        nonlocal used
        new = np.arange(used, used + len(inputs))
        ids[new], positions[new] = inputs, position + np.arange(len(inputs))
        used += len(inputs)
        return new

    def put(tokens: np.ndarray, trunk: int, start: int, segment: int) -> None:
        at = start + np.arange(len(tokens))
        tokens_at[trunk, at], segments[trunk, at], places[tokens] = tokens, segment, trunk * each + at

    # The branches come first, so that only the first tokens need logits.
    for index, trunk in enumerate(own.trunks):
        prompt = prompts[trunk.group]
        for row, branches in enumerate(trunk.rows):
            start = shape.trunk + row * shape.width
            for group, member, length in branches:
                completion = completions[group, member, :length]
                tokens = added([prompt[-1], *completion[:-1]], len(prompt) - 1)
                put(tokens, index, start, member + 1)
                targets[tokens] = completion
                slots[index, member, :length] = tokens
                sources[index, member] = group * group_size + member
                start += length
    of_group = {group: added(prompts[group][:-1], 0) for group in dict.fromkeys(trunk.group for trunk in own.trunks)}
    for index, trunk in enumerate(own.trunks):
        put(of_group[trunk.group], index, shape.trunk - len(of_group[trunk.group]), 1)

    spread = [np.where(segments > 0, x[tokens_at], empty) for x, empty in ((ids, PAD), (positions, 0))] + [segments]
    tree = Tree(
        Span(*(x[:, : shape.trunk] for x in spread)),
        Span(*(x[:, shape.trunk :].reshape(-1, shape.rows, shape.width) for x in spread)),
    )
    flat = np.stack([ids, positions, ids != PAD], dtype=np.int32)[:, None]
    scored = min(shape.tokens, shape.trunks * shape.rows * shape.width)
    layout = Packed(Span(*flat[..., :scored]), Span(*flat[..., scored:]), tree, tokens_at, places[None])
    return Pass(Sequences(layout, targets[None, :scored], slots), sources)
