"""Keeping the weights at which an evaluation's figure was best."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from softrl_jax.errors import UserError
from softrl_jax.models.decoder import Variables
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.training.optimizer import Metrics


@dataclass(frozen=True)
class Best:
    """The best so far is in the phase's memory, under "best"."""

    figure: str  # As it is logged. Higher is better, or with "-" in front, lower.
    export: Callable[[Variables], None]

    def consider(self, step: int, metrics: Metrics, memory: dict[str, Any]) -> None:
        """Of equal figures the earliest stays. The first evaluation only shows that the figure is measured."""
        name = self.figure.removeprefix("-")
        sign = 1 if name == self.figure else -1
        if step == 0:
            if name not in metrics:
                raise UserError(f"keep_best: no evaluation measures '{name}'; there are {', '.join(sorted(metrics))}")
            return
        value = math.nan if metrics.get(name) is None else float(metrics[name])
        value = on_first_host(lambda: value)  # The hosts save together, so they must decide alike.
        if math.isfinite(value) and ("best" not in memory or sign * value > sign * memory["best"]["value"]):
            memory["best"] = {"figure": name, "value": value, "step": step}

    def is_at(self, step: int, memory: dict[str, Any]) -> bool:
        return "best" in memory and memory["best"]["step"] == step
