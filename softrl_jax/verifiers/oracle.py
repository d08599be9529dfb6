"""The rule checkers: as labels, as a measure of progress, and as a verifier for the baseline."""

from collections.abc import Sequence

import numpy as np

from softrl_jax.data.examples import Constraint, Example, Item
from softrl_jax.runtime.hosts import share_work
from softrl_jax.tasks import words
from softrl_jax.tasks.instructions import content, rules
from softrl_jax.verifiers.interface import HOLISTIC, Case, Verdicts, from_votes

_RULES = rules.RULES | content.RULES | words.RULES


def items_of(constraints: Sequence[Constraint]) -> tuple[Item, ...]:
    """Their wording, without their rules."""
    return tuple(Item(constraint.text, kind=constraint.kind) for constraint in constraints)


def passes(constraint: Constraint, response: str) -> bool:
    return bool(response.strip()) and _RULES[constraint.kind](response, **constraint.arguments)


def labels(examples: Sequence[Example], responses: Sequence[str]) -> list[np.ndarray]:
    """For each example and its response, whether each of the example's constraints is met."""

    def check(share: slice) -> list[np.ndarray]:
        pairs = zip(examples[share], responses[share], strict=True)
        return [np.array([passes(x, response) for x in example.constraints], float) for example, response in pairs]

    return share_work(check, len(examples))


class RuleVerifier:
    """It keeps the rules to itself, so that the cases which other verifiers get need hold none."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._by_prompt = {example.text: example.constraints for example in examples}
        # An ablation may give a prompt another's item.
        self._by_text = {x.text: x for constraints in self._by_prompt.values() for x in constraints}

    def rules_for(self, prompt: str, item: Item) -> Sequence[Constraint]:
        """The item is true when all of these are. There are none for an item in plain text."""
        own = self._by_prompt[prompt]
        if item.kind == HOLISTIC:
            return own
        borrowed = [self._by_text[item.text]] if item.text in self._by_text else []
        return [constraint for constraint in own if constraint.text == item.text] or borrowed

    def __call__(self, cases: Sequence[Case], seed: int) -> Verdicts:
        votes = [
            [int(all(passes(rule, case.response) for rule in self.rules_for(case.prompt, item)))]
            for case in cases
            for item in case.items
        ]
        return from_votes(cases, votes)
