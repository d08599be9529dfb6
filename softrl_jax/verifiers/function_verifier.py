"""A user's function as the verifier."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.errors import UserError, blaming
from softrl_jax.objectives.checklist import INVALID, NO, YES, at_least
from softrl_jax.runtime.awaiting import begun
from softrl_jax.runtime.hosts import share_work
from softrl_jax.verifiers.interface import Case, Verdicts, by_item, excerpts
from softrl_jax.verifiers.judges import FunctionJudge
from softrl_jax.verifiers.verdicts import parse_verdict


class _Answer(NamedTuple):
    chance: float  # P(Yes), which is NaN without a verdict.
    shown: str  # What the function returned.
    words: str | None  # The same, if it was text.


@dataclass(frozen=True)
class FunctionVerifier:
    judge: FunctionJudge

    def __call__(self, cases: Sequence[Case], seed: int) -> Verdicts:
        answers = share_work(lambda share: self._answers(cases[share]), len(cases))
        chances = np.reshape([answer.chance for answer in answers], (-1, self.judge.votes))
        votes = np.where(np.isnan(chances), INVALID, np.where(at_least(chances, self.judge.threshold), YES, NO))
        probability = np.ma.masked_invalid(chances).mean(-1).filled(np.nan)
        unread = next((answer.shown for answer in answers if math.isnan(answer.chance)), None)
        words = np.array([answer.words for answer in answers], object).reshape(chances.shape)
        return Verdicts(
            by_item(cases, votes.astype(np.int8), INVALID),
            by_item(cases, probability, np.nan),
            unread,
            excerpts(cases, words.tolist()),
        )

    def _answers(self, cases: Sequence[Case]) -> list[_Answer]:
        """For each vote on each item."""
        names = self.judge.columns
        with blaming("the verifier's function raised"):
            waiting = [
                begun(self.judge.function(case.prompt, case.response, item.text, **self._columns(case, names)))
                for case in cases
                for item in case.items
                for _ in range(self.judge.votes)
            ]
            answers = [wait() for wait in waiting]
        return [_Answer(_chance(x), str(x), x if isinstance(x, str) else None) for x in answers]

    @staticmethod
    def _columns(case: Case, names: Sequence[str]) -> dict[str, Any]:
        """Its own, as a case that two judges share has the columns of both."""
        return copy.deepcopy({name: case.columns[name] for name in names})


def _chance(answer: Any) -> float:
    if answer is None:
        return math.nan
    if isinstance(answer, str):
        return {YES: 1.0, NO: 0.0}.get(parse_verdict(answer), math.nan)
    try:
        chance = float(answer)
    except TypeError, ValueError:
        chance = math.inf
    if chance < 0 or chance > 1:
        raise UserError(
            f"the verifier's function must return True, False, a number from 0 to 1, text or None, not {answer!r:.80}"
        )
    return chance
