"""A Flax model as the verifier. A prompt and response are encoded once, for all K items and J votes."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import jax
import numpy as np
from scipy.special import expit

from softrl_jax.errors import UserError
from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Variables
from softrl_jax.objectives.checklist import FAILED, INVALID
from softrl_jax.policy.chat import Reply
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.padding import Ids
from softrl_jax.policy.question_bins import Family, in_question_bins
from softrl_jax.policy.sampler import Completions
from softrl_jax.policy.scoring import yes_logits
from softrl_jax.runtime.mesh import batch_shards, to_host
from softrl_jax.verifiers.interface import Case, Verdicts, by_item, from_votes, shown_reply
from softrl_jax.verifiers.judges import InProcessJudge
from softrl_jax.verifiers.templates import questions
from softrl_jax.verifiers.verdicts import parse_verdict

_yes_logits = jax.jit(yes_logits, static_argnums=(0, 3))


class LocalVerifier:
    """Direct: one pass gives P(Yes), and the votes are draws from it. Reasoned: each vote is a sampled trace."""

    def __init__(self, judge: InProcessJudge, lm: LanguageModel, variables: Variables) -> None:
        self.judge = judge
        self.variables = variables
        # A question is a user's message, even where the policy is given its prompts raw.
        self.lm = (
            lm if lm.chat.wrap_text else dataclasses.replace(lm, chat=dataclasses.replace(lm.chat, wrap_text=True))
        )

    def __call__(self, cases: Sequence[Case], seed: int) -> Verdicts:
        """A case that is too long for the model has FAILED votes, so that it cannot block a run."""
        families = self._encode(cases)
        fitting = [index for index, family in enumerate(families) if self._fits(family)]
        if len(fitting) < len(cases):
            message = "%d of %d responses, with their prompts, exceed the verifier's %d positions, and count as missing"
            logging.getLogger(__name__).warning(
                message, len(cases) - len(fitting), len(cases), self.lm.model.config.max_length
            )
        if self.judge.direct:
            return self._direct(cases, families, fitting, seed)
        return self._reasoned(cases, families, sorted(fitting, key=lambda index: len(families[index][0])), seed)

    def contexts(self, cases: Sequence[Case]) -> list[Family]:
        """The questions of cases that are to be trained on, and so must fit."""
        families = self._encode(cases)
        longest = max(len(ids) for family in families for ids in family)
        self.lm.require_fit(longest, self._new_tokens, "the verifier's question")
        return families

    @property
    def yes_no(self) -> tuple[int, int]:
        yes, no = (ids[0] for ids in self.lm.chat.encode_reply(["Yes", "No"]))
        if yes == no:
            raise UserError("the verifier's tokenizer starts Yes and No with the same token")
        return yes, no

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.judge.temperature) if self.judge.temperature else Sampling(greedy=True)

    def trace(self, questions: Sequence[Ids], key: jax.Array) -> Completions:
        """[questions, J, T]."""
        return self.lm.complete(
            self.variables, questions, self.judge.max_new_tokens, self.sampling, key, self.judge.votes
        )

    def read(self, question: Ids, traces: np.ndarray) -> list[int]:
        """The verdict in each of a question's traces [J, T]."""
        return list(map(_verdict, self.lm.chat.replies(question, traces)))

    def _direct(self, cases: Sequence[Case], families: Sequence[Family], fitting: list[int], seed: int) -> Verdicts:
        asked = np.isin(np.arange(len(families)), fitting).repeat(list(map(len, families)))
        logits = np.full(len(asked), np.nan, np.float32)
        logits[asked] = self._logits([families[index] for index in fitting])
        chance = expit(logits / self.judge.temperature) if self.judge.temperature else logits > 0
        draws = np.random.default_rng(seed).random((len(logits), self.judge.votes)) < chance[:, None]
        votes = np.where(np.isnan(logits)[:, None], FAILED, draws).astype(np.int8)
        return Verdicts(by_item(cases, votes, INVALID), by_item(cases, expit(logits), np.nan))

    def _reasoned(self, cases: Sequence[Case], families: Sequence[Family], order: list[int], seed: int) -> Verdicts:
        judge = self.judge
        repeats = self.judge.votes
        asked = [question for index in order for question in families[index]]
        rows = judge.batch_size * max(map(len, families)) * repeats
        request = judge.max_new_tokens, self.sampling, jax.random.key(seed), repeats, rows
        traces = iter(self.lm.generate(self.variables, asked, *request))
        by_case = {index: list(itertools.islice(traces, len(families[index]))) for index in order}
        replies = [row for index, family in enumerate(families) for row in by_case.get(index, [[]] * len(family))]
        unread = (shown_reply(x.text, x.finished) for row in replies for x in row if _verdict(x) == INVALID)
        votes = [list(map(_verdict, row)) or [FAILED] * repeats for row in replies]
        texts = [[reply.text for reply in row] or [""] * repeats for row in replies]
        return from_votes(cases, votes, next(unread, None), texts)

    def _logits(self, families: Sequence[Family]) -> np.ndarray:
        """The log-odds of Yes for each question, in order."""
        sampler = self.lm.sampler
        budget = self.lm.budget
        variables = self.lm.for_sampling(self.variables)
        sizes = batch_shards(sampler.mesh), budget.forward_tokens, self.judge.batch_size
        outputs = [
            (_yes_logits(sampler.model, variables, sampler.place(layout), self.yes_no), sources)
            for layout, sources in in_question_bins(budget, families, *sizes)
        ]
        logits = np.zeros(sum(map(len, families)), np.float32)
        for found, sources in outputs:
            logits[sources[sources != PAD]] = to_host(found)[sources != PAD]
        return logits

    def _encode(self, cases: Sequence[Case]) -> list[Family]:
        texts = questions(self.judge.question, cases, self.lm.chat.special_tokens)
        remaining = iter(self.lm.chat.encode_plain(texts, direct=self.judge.direct))
        return [list(itertools.islice(remaining, len(case.items))) for case in cases]

    def _fits(self, family: Family) -> bool:
        return max(map(len, family)) + self._new_tokens <= self.lm.model.config.max_length

    @property
    def _new_tokens(self) -> int:
        return 1 if self.judge.direct else self.judge.max_new_tokens


def _verdict(trace: Reply) -> int:
    return parse_verdict(trace.answer, trace.finished)
