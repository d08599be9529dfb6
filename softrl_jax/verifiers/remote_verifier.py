"""A server's model as the verifier. Each host asks about its own share of the cases."""

from collections.abc import Sequence
from pathlib import Path

from softrl_jax.objectives.checklist import FAILED, INVALID
from softrl_jax.runtime.hosts import host_count, own_share, share_work
from softrl_jax.verifiers.interface import Case, Verdicts, from_votes, shown_reply
from softrl_jax.verifiers.judges import RemoteJudge
from softrl_jax.verifiers.server import Reply, Server
from softrl_jax.verifiers.templates import questions
from softrl_jax.verifiers.verdicts import parse_verdict


class RemoteVerifier:
    def __init__(self, judge: RemoteJudge, cache: Path | None = None) -> None:
        self.judge = judge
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
        )

    def begin(self, cases: Sequence[Case], whole: bool) -> None:
        """Starts on the cases of a call that will soon come, or on a part of them."""
        if whole or host_count() == 1:  # The hosts' shares are of the whole.
            self._server.start(questions(self.judge.question, cases[own_share(len(cases))]))

    def __call__(self, cases: Sequence[Case], seed: int) -> Verdicts:
        def ask(share: slice) -> list[list[Reply] | None]:
            prompts = [case.prompt for case in cases[share] for _ in case.items]
            return self._server.ask(questions(self.judge.question, cases[share]), prompts)

        answers = share_work(ask, len(cases))
        votes = [list(map(self._vote, replies)) if replies else [FAILED] * self.judge.votes for replies in answers]
        unread = (
            shown_reply(*replies[row.index(INVALID)])
            for replies, row in zip(answers, votes, strict=True)
            if INVALID in row
        )
        texts = [[text for text, _ in replies] if replies else [None] * self.judge.votes for replies in answers]
        return from_votes(cases, votes, next(unread, None), texts)

    def close(self) -> None:
        self._server.close()

    def _vote(self, reply: Reply) -> int:
        return parse_verdict(*reply, self.judge.direct)
