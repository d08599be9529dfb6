"""Stops a run whose verifier gives next to no verdicts. Its items would all count against the policy, in silence."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from softrl_jax.errors import UserError
from softrl_jax.objectives.checklist import Reduction, Tally, tally
from softrl_jax.verifiers.interface import Case, Verdicts, item_mask

_LEAST_SHARE = 0.1
# A verdict on a verifier needs this many prompts and items, so that one odd prompt cannot stop a run.
_PROMPTS = 8
_ITEMS = 16


class _Call(NamedTuple):
    prompts: int
    items: int  # That the verifier replied to.
    verdicts: int


class VerdictCoverage:
    """A verifier that `learns` is rewarded for the verdicts that it does give, so it is stopped only for none."""

    def __init__(self, learns: bool = False) -> None:
        self._least_share = 0.0 if learns else _LEAST_SHARE
        self._recent: deque[_Call] = deque()
        self._unread: str | None = None

    def note(self, prompts: int, answered: Tally, verdicts: Verdicts) -> None:
        """`answered` holds a call's real items that the verifier replied to."""
        self._recent.append(_Call(prompts, answered.counted.size, int(answered.counted.sum())))
        self._unread = self._unread if verdicts.unread is None else verdicts.unread
        while self._is_enough(list(self._recent)[1:]):
            self._recent.popleft()
        if self._is_enough(list(self._recent)):
            self.require()
        elif answered.counted.size and not answered.counted.any():
            logging.getLogger(__name__).warning("no reply of the verifier had a verdict. One was: %s", self._unread)

    def require(self) -> None:
        """Judges by what has been seen, however little."""
        items = sum(call.items for call in self._recent)
        verdicts = sum(call.verdicts for call in self._recent)
        if items and verdicts < max(self._least_share * items, 1):
            raise UserError(
                f"the verifier gave a Yes or No verdict on only {verdicts} of its last {items} items; see to its "
                f"template, mode or max_new_tokens. One reply was: {self._unread}"
            )

    @staticmethod
    def _is_enough(calls: list[_Call]) -> bool:
        return sum(call.prompts for call in calls) >= _PROMPTS and sum(call.items for call in calls) >= _ITEMS


def require_verdicts(cases: Sequence[Case], verdicts: Verdicts, reduction: Reduction, learns: bool) -> None:
    """The same test, of one call."""
    items = tally(verdicts.votes, reduction)
    coverage = VerdictCoverage(learns)
    coverage.note(len(cases), items.where(item_mask(cases) & ~items.missing), verdicts)
    coverage.require()
