"""What a piece of work is expected to ask of a server's judge, before any of it is paid for."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from softrl_jax.verifiers.interface import Case
from softrl_jax.verifiers.judges import RemoteJudge
from softrl_jax.verifiers.templates import questions
from softrl_jax.verifiers.usage import Usage, tokens_in


class Workload(NamedTuple):
    cases: Sequence[Case]  # A sample, with empty responses where those are yet to be written.
    responses: int  # How many will be judged.
    response_tokens: int = 0  # The most that will be added to each.


class Forecast(NamedTuple):
    requests: int
    least_prompt_tokens: int
    most_prompt_tokens: int
    most_completion_tokens: int


def forecast(judge: RemoteJudge, work: Workload) -> Forecast:
    """One request for each item of each response, however many votes it asks for."""
    asked = questions(judge.question, work.cases)
    scale = work.responses / max(len(work.cases), 1)
    requests = round(len(asked) * scale)
    tokens = round(sum(map(tokens_in, asked)) * scale)
    votes = judge.votes if judge.temperature else 1
    return Forecast(requests, tokens, tokens + requests * work.response_tokens, requests * votes * judge.reply_limit)


def announce(judge: RemoteJudge, workloads: Mapping[str, Workload], spent: Usage) -> None:
    """`workloads` are named by what they are for."""
    parts = {name: forecast(judge, work) for name, work in workloads.items() if work.cases and work.responses}
    if not parts:
        return
    total = Forecast(*map(sum, zip(*parts.values(), strict=True)))
    shares = ", ".join(f"{part.requests:,} for {name}" for name, part in parts.items())
    prompt_tokens = f"{total.least_prompt_tokens:,}"
    if total.most_prompt_tokens > total.least_prompt_tokens:
        prompt_tokens += f" to {total.most_prompt_tokens:,}"
    logging.getLogger(__name__).info(
        f"judge {judge.model}: expect about {total.requests:,} requests ({shares}), {prompt_tokens} prompt tokens and "
        f"at most {total.most_completion_tokens:,} completion tokens. {_outlook(judge, total, spent)}"
    )


def _outlook(judge: RemoteJudge, total: Forecast, spent: Usage) -> str:
    so_far = f"It has used {spent.describe()} so far. " if spent.requests else ""
    if judge.budget_requests is None and judge.budget_tokens is None:
        return f"{so_far}No budget_requests or budget_tokens is set"
    most = Usage(total.requests, total.most_prompt_tokens, total.most_completion_tokens)
    if limit := judge.budget.reached_by(spent.plus(most)):
        return f"{so_far}The budget may stop it first: {limit}"
    return f"{so_far}That is within its budget"
