"""A server's model as the verifier. Each host asks about its own share of the cases."""

import itertools
import logging
from collections.abc import Hashable, Sequence
from pathlib import Path

from softrl_jax.errors import UserError
from softrl_jax.objectives.checklist import FAILED, INVALID
from softrl_jax.runtime.hosts import host_count, own_share, share_work
from softrl_jax.verifiers.interface import Case, Verdicts, from_votes, shown_reply
from softrl_jax.verifiers.judges import RemoteJudge
from softrl_jax.verifiers.server import Reply, Server
from softrl_jax.verifiers.templates import cell_text, questions
from softrl_jax.verifiers.usage import BudgetSpent, Meter
from softrl_jax.verifiers.verdicts import parse_verdict


class RemoteVerifier:
    def __init__(self, judge: RemoteJudge, cache: Path | None = None, meter: Meter | None = None) -> None:
        self.judge = judge
        self.meter = meter or Meter()
        self._begun: dict[Hashable, list[str]] = {}  # The questions of the cases that are yet to be called for.
        self._server = Server(
            judge.base_url,
            judge.model,
            cache,
            max_tokens=judge.max_new_tokens,
            temperature=judge.temperature,
            choices=judge.votes,
            concurrency=judge.concurrency,
            retries=judge.retries,
            timeout=judge.timeout,
            max_failed_share=judge.max_failed_share,
            extra_body=judge.extra_body,
            usable=lambda reply: self._vote(reply) != INVALID,
            key_variable=judge.key_variable,
            meter=self.meter,
            budget=judge.budget,
        )

    def begin(self, cases: Sequence[Case], whole: bool) -> None:
        """Starts on the cases of a call that will soon come, or on a part of them."""
        if whole or host_count() == 1:  # The hosts' shares are of the whole.
            self._server.start(self._questions(cases[own_share(len(cases))]))

    def __call__(self, cases: Sequence[Case], seed: int) -> Verdicts:
        answers = self._answers(cases)
        votes = [list(map(self._vote, replies)) if replies else [FAILED] * self.judge.votes for replies in answers]
        unread = (
            shown_reply(*replies[row.index(INVALID)])
            for replies, row in zip(answers, votes, strict=True)
            if replies and INVALID in row
        )
        texts = [[text for text, _ in replies] if replies else [None] * self.judge.votes for replies in answers]
        return from_votes(cases, votes, next(unread, None), texts)

    def close(self) -> None:
        self._server.close()
        if (spent := self.meter.spent).requests:
            logging.getLogger(__name__).info("judge %s: used %s in all", self.judge.model, spent.describe())

    def _answers(self, cases: Sequence[Case]) -> list[list[Reply] | None]:
        """For every item of every case. At the budget it raises, so that no unasked item is taken for a failed one."""

        def ask(share: slice) -> list[list[Reply] | None]:
            asked = self._questions(cases[share])
            for case in cases[share]:
                self._begun.pop(_key(case), None)
            return self._server.ask(asked, [case.prompt for case in cases[share] for _ in case.items])

        try:
            answers = share_work(ask, len(cases))
        except BudgetSpent as limit:
            self.meter.settle(stopped=True)
            raise BudgetSpent(
                f"stopped at the budget of the judge {self.judge.model}, which has used {self.meter.spent.describe()}: "
                f"{limit}. Raise that, and run the same command again"
            ) from None
        except UserError:  # Every host gets it.
            self.meter.settle()
            raise
        self.meter.settle()
        return answers

    def _questions(self, cases: Sequence[Case]) -> list[str]:
        keys = list(map(_key, cases))
        new = {key: case for key, case in zip(keys, cases, strict=True) if key not in self._begun}
        written = iter(questions(self.judge.question, list(new.values())))
        for key, case in new.items():
            self._begun[key] = list(itertools.islice(written, len(case.items)))
        return [question for key in keys for question in self._begun[key]]

    def _vote(self, reply: Reply) -> int:
        return parse_verdict(*reply, self.judge.direct)


def _key(case: Case) -> Hashable:
    return case.prompt, case.response, case.items, tuple(map(cell_text, case.columns.values()))
