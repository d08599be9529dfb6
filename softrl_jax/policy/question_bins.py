"""A direct verifier's questions in bins, so that a checklist costs its own tokens, however long the others are.

The questions about one response are a family. What they share is a trunk, and the rest of each is a branch.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from softrl_jax.models.attention import PAD, Packed
from softrl_jax.models.fused.switch import LONGEST_PLAIN
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.packing import SPARE_ROWS, Bin, BinShape, fewest_tokens, filled_bins, joined, tokens_for_the_rest
from softrl_jax.policy.padding import Ids, bucket, doubled_to

Family = Sequence[Ids]  # The whole token ids of the question about each item of one case.

_USUAL_WIDTH = 64  # A row holds a few criteria, so that its gaps are small.
_USUAL_TRUNK = 128
_CPU_TOKENS = 6144  # A CPU is no faster on more, and the trunks of a small bin are closer in length.
_SCORES_A_TOKEN = 1.5 * LONGEST_PLAIN  # The most that a bin of completions has, and so what the budget leaves room for.


class QuestionPass(NamedTuple):
    layout: Packed
    sources: np.ndarray  # [S, M]: at a question's last token, its place among all the families' questions. Else PAD.

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """A value for each question, at its last token [S, M], with 0 elsewhere."""
        return np.where(self.sources == PAD, 0, values[self.sources]).astype(np.float32)


def in_question_bins(
    budget: Budget, families: Sequence[Family], shards: int, most_tokens: int, at_once: int
) -> Iterator[QuestionPass]:
    """Passes of about `at_once` families, as far as `most_tokens` for each shard allow."""
    if not families:
        return
    trunks = [family[0][: _shared_length(family)] for family in families]
    lengths = [[len(ids) - len(trunk) for ids in family] for family, trunk in zip(families, trunks, strict=True)]
    trunk_lengths = list(map(len, trunks))
    checklists = list(map(sum, lengths))
    each = (sum(trunk_lengths) + sum(checklists)) / len(families)
    tokens = min(bucket(math.ceil(each * math.ceil(min(at_once, len(families)) / shards))), most_tokens)
    shapes = _Shapes(
        budget=budget,
        tokens=min(tokens, _CPU_TOKENS) if budget.on_cpu else tokens,
        most_tokens=most_tokens,
        narrowest_trunk=min(bucket(max(trunk_lengths)), _USUAL_TRUNK),
        width=doubled_to(max(map(max, lengths)), min(bucket(max(checklists)), _USUAL_WIDTH)),
        longest_checklist=max(checklists),
        mean_checklist=sum(checklists) / len(families),
    )
    firsts = np.array([0, *itertools.accumulate(map(len, families))])
    for bins in filled_bins(trunk_lengths, lengths, shards, shapes.next):
        shape = shapes.of_filled(bins)
        yield joined([_laid_out(dataclasses.replace(own, shape=shape), families, trunks, firsts) for own in bins])


@dataclass(frozen=True)
class _Shapes:
    """All sizes are in tokens."""

    budget: Budget
    tokens: int
    most_tokens: int
    narrowest_trunk: int
    width: int
    longest_checklist: int
    mean_checklist: float

    def next(self, longest_trunk: int, tokens_left: int) -> BinShape:
        """With as many trunks as memory allows, since how many fill a bin depends on the checklists in it."""
        trunk = self._padded(longest_trunk, self.narrowest_trunk)
        # A longer checklist takes further trunks, and attention within each of those is repeated.
        held = min(self.longest_checklist, max(SPARE_ROWS * self.mean_checklist, trunk / 2))
        rows = self._padded(math.ceil(held / self.width), 1)
        fewest = fewest_tokens(trunk, self.width)
        tokens = tokens_for_the_rest(self.budget, max(self.tokens, fewest), tokens_left, fewest)
        trunks = tokens
        if trunk + self.width <= LONGEST_PLAIN:  # Plain attention holds the scores of padding too.
            scores = (trunk + rows * self.width) * (trunk + self.width)
            trunks = math.ceil(_SCORES_A_TOKEN * self.most_tokens / scores)
        return BinShape(tokens, trunks, trunk, rows, self.width)

    def of_filled(self, bins: Sequence[Bin]) -> BinShape:
        """With the trunks that they need. One that is partly empty gets a full one's, which spares a program."""
        shape = bins[0].shape
        of_a_full_bin = shape.tokens // (shape.trunk + shape.rows * shape.width)
        needed = max(of_a_full_bin, *(len(own.groups) for own in bins))
        return shape._replace(trunks=min(self._padded(needed, 1), shape.trunks))

    def _padded(self, size: int, smallest: int) -> int:
        """Attention on padding costs a CPU more than further programs do, and an accelerator less."""
        return bucket(size, smallest) if self.budget.on_cpu else doubled_to(size, smallest)


def _shared_length(family: Family) -> int:
    """Of the longest common prefix that leaves every question a token."""
    # What the lexically first and last sequences share, all share.
    first = min(family, key=tuple)
    last = max(family, key=tuple)
    most = min(map(len, family)) - 1
    return next((index for index in range(most) if first[index] != last[index]), most)


def _laid_out(own: Bin, families: Sequence[Family], trunks: Sequence[Ids], firsts: np.ndarray) -> QuestionPass:
    """As a pass for one shard. `firsts` has the place of each family's first question."""
    branches = [families[x.group][x.member][len(trunks[x.group]) :] for x in own.branches]
    ids = np.fromiter(itertools.chain.from_iterable(branches), np.int32)
    sources = np.full((1, own.shape.first_tokens), PAD, np.int32)
    ends = np.cumsum([x.length for x in own.branches], dtype=int)
    sources[0, ends - 1] = [firsts[x.group] + x.member for x in own.branches]
    return QuestionPass(own.layout(trunks, own.branch_tokens(), ids), sources)
