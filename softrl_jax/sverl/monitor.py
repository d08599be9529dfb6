"""Stops a run whose self-verifier has collapsed to one answer. It needs no oracle."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from softrl_jax.models.decoder import Variables
from softrl_jax.training.evaluation import Evaluator

_UNANIMOUS = 0.99


@dataclass
class CollapseMonitor(Evaluator):
    gold_rates: Callable[[Variables, int], Mapping[str, float] | None]
    min_recall: float
    yes_rate: float = 0.5  # Of the latest step.
    can_stop = True

    def reason_to_stop(self, variables: Variables, step: int) -> str | None:
        return collapse(self.gold_rates(variables, step), self.yes_rate, self.min_recall)


def collapse(held_out: Mapping[str, float] | None, yes_rate: float, min_recall: float) -> str | None:
    """The cause, if the verifier has collapsed, from its `audit.rates` on held-out gold.

    The Yes rate on the policy's samples decides only where there is no gold, as a policy that improves raises it too.
    """
    if held_out is None:
        if 1 - _UNANIMOUS < yes_rate < _UNANIMOUS or math.isnan(yes_rate):
            return None
        return f"the verifier has collapsed to {'Yes' if yes_rate > 0.5 else 'No'}: its Yes rate is {yes_rate:.2f}"
    for verdict, name in (("Yes", "specificity"), ("No", "sensitivity")):
        if held_out[name] < min_recall:
            return f"the verifier has collapsed to {verdict}: its {name} on held-out gold is {held_out[name]:.2f}"
    return None
