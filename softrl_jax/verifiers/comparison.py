"""Two judges on the same responses: how far they agree, and each item on which they do not."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.verifiers.interface import Case
from softrl_jax.verifiers.item_verdicts import ItemVerdict


class Pair(NamedTuple):
    """Both judges on one item."""

    source: str  # "labels", "responses" or "probes".
    case: Case
    label: bool | None
    first: ItemVerdict
    second: ItemVerdict

    @property
    def decided(self) -> bool:
        return self.first.met is not None and self.second.met is not None


def comparison(pairs: Sequence[Pair]) -> dict[str, Any]:
    differing = [pair for pair in pairs if pair.decided and pair.first.met != pair.second.met]
    return {
        **_agreement(pairs),
        "first_right": sum(pair.first.met == pair.label for pair in differing),
        "second_right": sum(pair.second.met == pair.label for pair in differing),
        "by_source": _grouped(pairs, lambda pair: pair.source),
        "by_kind": _grouped(pairs, lambda pair: pair.first.item.kind),
        "disagreements": list(map(_disagreement, differing)),
    }


def _agreement(pairs: Sequence[Pair]) -> dict[str, float]:
    """Over the items on which both gave a verdict. Cohen's kappa is 0 for the agreement that chance would give."""
    met = np.array([(pair.first.met, pair.second.met) for pair in pairs if pair.decided], bool).reshape(-1, 2)
    counts = {"items": len(met), "no_verdict": len(pairs) - len(met)}
    if not len(met):
        return {**counts, "agreement": np.nan, "kappa": np.nan}
    agreement = np.mean(met[:, 0] == met[:, 1])
    yes_rates = met.mean(0)
    chance = yes_rates.prod() + (1 - yes_rates).prod()
    return {**counts, "agreement": agreement, "kappa": (agreement - chance) / (1 - chance) if chance < 1 else np.nan}


def _grouped(pairs: Sequence[Pair], name_of: Callable[[Pair], str]) -> dict[str, dict[str, float]]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[name_of(pair)].append(pair)
    return {name: _agreement(group) for name, group in groups.items()}


def _disagreement(pair: Pair) -> dict[str, Any]:
    return {
        "source": pair.source,
        "prompt": pair.case.prompt,
        "response": pair.case.response,
        "criterion": pair.first.item.text,
        "kind": pair.first.item.kind,
        "label": pair.label,
        "first": {"verdict": pair.first.met, "judge_text": pair.first.judge_text},
        "second": {"verdict": pair.second.met, "judge_text": pair.second.judge_text},
    }
