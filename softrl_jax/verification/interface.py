"""What every verifier takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

YES, NO = 1, 0
INVALID = -1  # The verifier answered without a verdict. Padding items hold this too.
FAILED = -2  # The verifier could not be reached, so the reward is missing.


@dataclass(frozen=True)
class Item:
    """One Yes/No criterion of a checklist."""

    text: str
    weight: float = 1.0
    kind: str = "other"  # Groups items in the audit. For an item with a rule, the rule's id.
    rule: Mapping[str, Any] | None = None  # The rule checker's arguments, where `kind` names one.


@dataclass(frozen=True)
class Case:
    """A response to judge against each item of a checklist."""

    prompt: str
    response: str
    items: tuple[Item, ...]


class Verdicts(NamedTuple):
    """For N cases, padded to the longest checklist K, with J votes an item."""

    votes: np.ndarray  # [N, K, J] int8: YES, NO, INVALID or FAILED
    probability: np.ndarray  # [N, K] float32: P(Yes), or the valid votes' share of Yes; NaN with none


class Verifier(Protocol):
    def __call__(self, cases: Sequence[Case], seed: int) -> Verdicts:
        """Judges every item of every case. `seed` fixes the votes of a verifier that draws them locally."""


def from_votes(votes: np.ndarray) -> Verdicts:
    """Verdicts for a verifier that gives votes [N, K, J] and no probability."""
    valid = (votes >= NO).sum(-1)
    share = np.where(valid > 0, (votes == YES).sum(-1) / np.maximum(valid, 1), np.nan)
    return Verdicts(votes.astype(np.int8), share.astype(np.float32))
