"""One form for the replies that a run stores: the groups of completions.jsonl, and the rows of samples.jsonl."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from softrl_jax.tasks.copying import copied_share

_CHARACTERS_COMPARED = 20_000  # Of a prompt and of a reply, so that a page costs little however long they are.
Row = Mapping[str, Any]


class Verdict(NamedTuple):
    criterion: str
    answer: str  # "Yes", "No" or "No verdict"; "Right" or "Wrong" for maths.
    passed: bool  # Whether it went the reply's way.
    is_harm: bool = False
    kind: str | None = None
    score: float | None = None
    judge_text: str | None = None


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    row: Row  # As stored. The page takes its reward, advantage, tokens, finished, rewards and extra from there.

    @cached_property
    def copied(self) -> float:
        return copied_share(self.prompt[:_CHARACTERS_COMPARED], self.text[:_CHARACTERS_COMPARED])

    @cached_property
    def verdicts(self) -> list[Verdict]:
        row = self.row
        if row.get("verdicts"):
            return list(map(_from_judge, row["verdicts"]))
        found = [_verdict(item["text"], item["passed"], item.get("weight", 1) < 0) for item in row.get("items", ())]
        found += map(_verdict, row.get("instruction_id_list", ()), row.get("strict", ()), strict=False)
        if "correct" in row:
            found.append(
                Verdict(f"the answer is {row['answer']}", "Right" if row["correct"] else "Wrong", row["correct"])
            )
        return found


class Group(NamedTuple):
    step: int | None  # None for the samples, which are not a training step's.
    prompt: str
    replies: list[Reply]  # The highest advantage first.

    @property
    def rewards(self) -> list[float]:
        return [reward for reply in self.replies if (reward := reply.row.get("reward")) is not None]

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for reply in self.replies for verdict in reply.verdicts]

    @property
    def copied(self) -> float:
        return sum(reply.copied for reply in self.replies) / len(self.replies)

    @property
    def is_tied(self) -> bool:
        return self.step is not None and not any(reply.row.get("advantage") for reply in self.replies)


def prompt_of(row: Row) -> str:
    prompt = row.get("prompt", "")
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)


def group_of(row: Row) -> Group:
    """From a row of completions.jsonl."""
    prompt = prompt_of(row)
    ranked = sorted(row["completions"], key=lambda reply: -(reply.get("advantage") or 0))
    return Group(row["step"], prompt, [Reply(prompt, reply["text"], reply) for reply in ranked])


def sample_groups(samples: Iterable[Row]) -> list[Group]:
    """From rows of samples.jsonl, one group for each prompt."""
    by_prompt = defaultdict(list)
    for row in samples:
        if "response" in row:
            by_prompt[prompt_of(row)].append(Reply(prompt_of(row), row["response"], row))
    return [Group(None, prompt, replies) for prompt, replies in by_prompt.items()]


def _verdict(criterion: str, said_yes: bool | None, is_harm: bool = False) -> Verdict:
    if said_yes is None:
        return Verdict(criterion, "No verdict", False, is_harm)
    return Verdict(criterion, "Yes" if said_yes else "No", said_yes != is_harm, is_harm)


def _from_judge(stored: Row) -> Verdict:
    """Here "passed" is what the reply wants, which for a harm is the judge's No."""
    is_harm = stored.get("weight", 1) < 0
    said_yes = None if stored["passed"] is None else stored["passed"] != is_harm
    details: dict[str, Any] = {name: stored.get(name) for name in ("kind", "score", "judge_text")}
    return _verdict(stored["criterion"], said_yes, is_harm)._replace(**details)
