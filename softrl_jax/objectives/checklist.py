"""From votes on checklist items to one reward. Shapes: B prompts, G completions, K items, J votes.

This is NumPy: the votes are on the host, and another trainer that calls our reward keeps its devices to itself.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

YES = 1
NO = 0
INVALID = -1  # The verifier answered without a verdict. Padding items hold this too.
FAILED = -2  # The verifier could not be asked.
ITEM_SCORES = ("pass", "votes", "probability")


@dataclass(frozen=True)
class Reduction:
    threshold: float = 0.5  # An item is met when this share of its valid votes is Yes.
    min_votes: int = 1  # With fewer valid votes it counts against the response, so confusing the verifier never pays.
    partial_credit: float = 1.0
    item_score: str = "pass"  # One of ITEM_SCORES.


class Tally(NamedTuple):
    share: np.ndarray  # p̂, or 0 with too few valid votes.
    passed: np.ndarray  # The verdict is Yes.
    counted: np.ndarray  # There were enough valid votes.
    missing: np.ndarray  # There were not, because the verifier could not be asked.

    def where(self, chosen: np.ndarray) -> Tally:
        return Tally(*(field[chosen] for field in self))


def tally(votes: np.ndarray, settings: Reduction) -> Tally:
    """votes [..., J] -> fields [...]."""
    valid = (votes >= NO).sum(-1)
    counted = valid >= max(settings.min_votes, 1)
    share = np.where(counted, (votes == YES).sum(-1) / np.maximum(valid, 1), 0).astype(np.float32)
    return Tally(share, counted & at_least(share, settings.threshold), counted, ~counted & (votes == FAILED).any(-1))


def at_least(share: Any, threshold: Any) -> Any:
    """share ≥ threshold, where 3/5 reaches 0.6 however either was rounded."""
    return share >= threshold - 1e-6


def satisfied(items: Tally, weights: np.ndarray) -> np.ndarray:
    """Whether each item went the response's way: a criterion was found met, or a harm was found absent."""
    return items.counted & (items.passed != (weights < 0))


def checklist_reward(
    votes: np.ndarray, probability: np.ndarray, weights: np.ndarray, blank: np.ndarray, settings: Reduction
) -> np.ndarray:
    """c · (points met / positive points) + (1 − c) · [every item is satisfied], where c is the partial credit.

    votes [B, G, K, J], probability [B, G, K], weights [B, K] with 0 for padding, blank [B, G] -> [B, G].
    An item with a negative weight is a harm. A list of harms alone is divided by their size, and so reaches −1.
    A blank response scores 0. A response with a missing item has a missing reward, NaN.
    """
    items = tally(votes, settings)
    weights = weights[:, None].astype(np.float32)
    scores = {"pass": items.passed, "votes": items.share, "probability": probability}[settings.item_score]
    met = np.where(items.counted, scores, weights < 0).astype(np.float32)
    positive = np.maximum(weights, 0).sum(-1)
    fraction = (met * weights).sum(-1) / np.where(positive > 0, positive, -weights.sum(-1))
    flawless = satisfied(items, weights).all(-1, where=weights != 0).astype(np.float32)
    reward = settings.partial_credit * fraction + (1 - settings.partial_credit) * flawless
    return np.where(blank, 0, np.where(items.missing.any(-1, where=weights != 0), np.nan, reward))


def vote_entropy(share: np.ndarray) -> np.ndarray:
    """The entropy, in bits, of each item's share of Yes."""
    return (entr(share) + entr(1 - share)) / np.log(2)
