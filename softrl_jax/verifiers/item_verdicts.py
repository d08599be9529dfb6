"""A verifier's votes as people read them: for each item one verdict, with the judge's own words."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from softrl_jax.data.examples import Item
from softrl_jax.objectives.checklist import NO, YES, Reduction, tally
from softrl_jax.verifiers.interface import Case, Verdicts


class ItemVerdict(NamedTuple):
    item: Item
    met: bool | None  # None where there is no verdict.
    score: float | None  # What the reward multiplies the item's points by.
    judge_text: str | None  # None for a judge that writes nothing.

    @property
    def passed(self) -> bool | None:
        """Whether it went the response's way: a criterion was found met, or a harm was found absent."""
        return None if self.met is None else self.met != (self.item.weight < 0)


def item_verdicts(cases: Sequence[Case], verdicts: Verdicts, reduction: Reduction) -> list[list[ItemVerdict]]:
    """For each case, one for each of its items."""
    items = tally(verdicts.votes, reduction)
    scores = {"pass": items.passed, "votes": items.share, "probability": verdicts.probability}[reduction.item_score]

    def verdict(n: int, k: int, item: Item) -> ItemVerdict:
        if not items.counted[n, k]:
            return ItemVerdict(item, None, None, _words(verdicts, n, k, verdicts.votes[n, k] < NO))
        met = bool(items.passed[n, k])
        agreeing = verdicts.votes[n, k] == (YES if met else NO)
        return ItemVerdict(item, met, float(scores[n, k]), _words(verdicts, n, k, agreeing))

    return [[verdict(n, k, item) for k, item in enumerate(case.items)] for n, case in enumerate(cases)]


def _words(verdicts: Verdicts, n: int, k: int, chosen: np.ndarray) -> str | None:
    """Of the first of the `chosen` votes [J] that has any."""
    return None if verdicts.texts is None else next(filter(None, verdicts.texts[n, k][chosen]), None)
