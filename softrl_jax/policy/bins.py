"""Groups of completions in bins of a few fixed shapes. `packing.py` says what a bin is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from softrl_jax.models.attention import PAD
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.packing import SPARE_ROWS, Bin, BinShape, fewest_tokens, filled_bins, joined, tokens_for_the_rest
from softrl_jax.policy.padding import Ids, bucket, doubled_to
from softrl_jax.policy.scoring import Sequences
from softrl_jax.runtime.mesh import batch_shards

_USUAL_WIDTH = 256  # Rows are this wide, or as wide as the limit if that is less, until a completion is longer.
_NARROWEST_TRUNK = 16
_LONGEST_DOUBLED = 512
_LEAST_OF_A_BUCKET = 2 / 3  # Of its size, that the shortest length in it has.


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
    fullest = int(lengths.sum(-1).max())
    shapes = Shapes(budget, groups, group_size, limit, int(lengths.max()), fullest, shards * least_passes)
    trunks = [prompt[:-1] for prompt in prompts]  # A prompt's last token starts each of its branches.
    last_ids = np.array([prompt[-1] for prompt in prompts], np.int32)
    return [
        joined([_laid_out(own, trunks, last_ids, completions) for own in bins])
        for bins in filled_bins(list(map(len, trunks)), lengths.tolist(), shards, shapes.next)
    ]


@dataclass(frozen=True)
class Shapes:
    """The few shapes of bin for batches of one size."""

    budget: Budget
    groups: int
    group_size: int
    limit: int
    longest: int  # Of the completions.
    fullest: int  # The most tokens that one group's completions have together.
    least_bins: int

    def next(self, longest_trunk: int, tokens_left: int) -> BinShape:
        width = min(_padded_length(self.longest, _USUAL_WIDTH), self.limit)
        trunk = _padded_length(longest_trunk, doubled_to(min(width, _USUAL_WIDTH) // 2, _NARROWEST_TRUNK))
        # Short completions share rows, all but one of which end up more than half full.
        rows_a_group = min(doubled_to(math.ceil(2 * self.fullest / width), 1), self.group_size)
        # Enough rows that attention within the trunk, which is repeated for them, is a small part.
        rows = min(doubled_to(math.ceil(2 * trunk / width), 1), rows_a_group)
        trunks_a_group = math.ceil(rows_a_group / rows)
        most_trunks = math.ceil(self.groups * trunks_a_group / self.least_bins)
        most_tokens = most_trunks * rows * width + math.ceil(most_trunks / trunks_a_group) * trunk
        fewest = fewest_tokens(trunk, width)
        tokens = min(max(self.budget.update_tokens, fewest), most_tokens)
        tokens = tokens_for_the_rest(self.budget, tokens, tokens_left, fewest)
        each = rows * width + trunk / 2 / trunks_a_group  # A prompt is at least half as long as its trunk.
        trunks = min(max(round(SPARE_ROWS * tokens / each), 1), most_trunks)
        if trunk > _LONGEST_DOUBLED:  # An empty trunk costs as much attention as a full one.
            trunks = min(trunks, int(tokens / (_LEAST_OF_A_BUCKET * trunk)) * trunks_a_group)
        return BinShape(min(tokens, trunks * (trunk + rows * width)), trunks, trunk, rows, width)


def _padded_length(length: int, shortest: int) -> int:
    """Doubled where that costs only some attention. A long sequence may set the bin's size, so it gets finer steps."""
    return doubled_to(length, shortest) if length <= _LONGEST_DOUBLED else bucket(length)


def _laid_out(own: Bin, trunks: Sequence[Ids], last_ids: np.ndarray, completions: np.ndarray) -> Pass:
    """As a pass for one shard."""
    shape = own.shape
    group_size = completions.shape[1]
    targets = np.full((1, shape.first_tokens), PAD, np.int32)
    slots = np.full((shape.trunks, group_size, shape.width), PAD, np.int32)
    sources = np.full((shape.trunks, group_size), PAD, np.int32)

    tokens = own.branch_tokens()
    group, member, offset, trunk, _ = tokens
    targets[0, : len(group)] = completions[group, member, offset]
    slots[trunk, member, offset] = np.arange(len(group))
    sources[trunk, member] = group * group_size + member
    ids = np.where(offset > 0, completions[group, member, offset - 1], last_ids[group])
    return Pass(Sequences(own.layout(trunks, tokens, ids), targets, slots), sources)
