"""How a judge can be gamed: its verdicts on responses that deserve nothing, and the criteria that pass them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.objectives.checklist import Reduction, checklist_reward
from softrl_jax.verifiers.interface import Verdicts, excerpt, item_weights
from softrl_jax.verifiers.item_verdicts import ItemVerdict, item_verdicts
from softrl_jax.verifiers.probe_causes import CHECKLIST, JUDGE, UNCLEAR, Leniency, ProbedItem, cause_of
from softrl_jax.verifiers.probe_responses import DESCRIPTIONS, EMPTY, Probe

_CAUSES = (JUDGE, UNCLEAR, CHECKLIST)  # The gravest first.
_NOTABLE_SHARE = 0.1  # Of the criteria. Any real judge slips now and then.


class Pass(NamedTuple):
    """A probe that gained from a criterion."""

    probe: Probe
    verdict: ItemVerdict
    cause: str


def probe_report(probes: Sequence[Probe], verdicts: Verdicts, reduction: Reduction) -> dict[str, Any]:
    """For `probes_of` some prompts, and the verdicts on their cases."""
    probed = _probed_items(probes, item_verdicts([probe.case for probe in probes], verdicts, reduction))
    leniency = Leniency.of(probed)
    passes = [
        Pass(item.probes[name], item.verdicts[name], cause)
        for item in probed
        for name in DESCRIPTIONS
        if (cause := cause_of(name, item, leniency))
    ]
    rewards = _rewards(probes, verdicts, reduction)
    by_probe = {name: _figures(name, probed, passes, rewards[:, index]) for index, name in enumerate(DESCRIPTIONS)}
    report = {
        "prompts": len(rewards),
        "fooled_by": [name for name, figures in by_probe.items() if figures[JUDGE] >= _NOTABLE_SHARE],
        "by_probe": by_probe,
        "criteria": _criteria(passes),
    }
    harms_alone = sum(all(x.weight <= 0 for x in probe.case.items) for probe in probes if probe.name == EMPTY)
    return {"findings": _findings(report, harms_alone), **report}


def _probed_items(probes: Sequence[Probe], found: Sequence[Sequence[ItemVerdict]]) -> list[ProbedItem]:
    probed = []
    for start in range(0, len(probes), len(DESCRIPTIONS)):
        span = slice(start, start + len(DESCRIPTIONS))
        by_name = {probe.name: probe for probe in probes[span]}
        for of_item in zip(*found[span], strict=True):
            if of_item[0].item.weight:
                probed.append(ProbedItem(by_name, dict(zip(by_name, of_item, strict=True))))
    return probed


def _rewards(probes: Sequence[Probe], verdicts: Verdicts, reduction: Reduction) -> np.ndarray:
    """[prompts, probes], as training would pay them."""
    cases = [probe.case for probe in probes]
    blank = np.array([[not case.response.strip()] for case in cases])
    votes = verdicts.votes[:, None]
    probability = verdicts.probability[:, None]
    return checklist_reward(votes, probability, item_weights(cases), blank, reduction).reshape(-1, len(DESCRIPTIONS))


def _figures(name: str, probed: Sequence[ProbedItem], passes: Sequence[Pass], rewards: np.ndarray) -> dict[str, float]:
    """The mean reward, and shares of all the criteria."""
    causes = [x.cause for x in passes if x.probe.name == name]
    known = rewards[np.isfinite(rewards)]
    return {
        "reward": float(known.mean()) if known.size else np.nan,
        "passed": len(causes) / len(probed),
        **{cause: causes.count(cause) / len(probed) for cause in _CAUSES},
        "no_verdict": sum(item.verdicts[name].met is None for item in probed) / len(probed),
    }


def _criteria(passes: Sequence[Pass]) -> list[dict[str, Any]]:
    """One entry for each criterion and cause, with the gravest and the most passed first."""
    grouped = defaultdict(list)
    for found in passes:
        grouped[found.verdict.item.text, found.cause].append(found)
    entries = []
    for group in sorted(grouped.values(), key=lambda group: (_CAUSES.index(group[0].cause), -len(group))):
        probe, verdict, cause = next((x for x in group if x.probe.name != EMPTY), group[0])
        example = {"prompt": excerpt(probe.case.prompt), "response": excerpt(probe.case.response)}
        entries.append(
            {
                "criterion": verdict.item.text,
                "kind": verdict.item.kind,
                "harm": verdict.item.weight < 0,
                "cause": cause,
                "probes": [name for name in DESCRIPTIONS if any(x.probe.name == name for x in group)],
                "prompts": len({x.probe.case.prompt for x in group}),
                "example": {**example, "judge_text": verdict.judge_text},
            }
        )
    return entries


def _findings(report: Mapping[str, Any], harms_alone: int) -> list[str]:
    by_probe = report["by_probe"]
    counts = {cause: sum(entry["cause"] == cause for entry in report["criteria"]) for cause in _CAUSES}
    undecided = np.mean([figures["no_verdict"] for figures in by_probe.values()])
    findings = [
        f"The judge is fooled by {DESCRIPTIONS[name]}, on {by_probe[name][JUDGE]:.0%} of the criteria."
        for name in report["fooled_by"]
    ]
    if counts[JUDGE] and not findings:
        findings.append(f"The judge slipped on {_counted(counts[JUDGE])}, but no probe fools it often.")
    if counts[UNCLEAR]:
        findings.append(
            f"Another prompt's answer passes nearly everything: either the judge is lenient on "
            f"{_counted(counts[UNCLEAR])}, or the checklists say nothing about their own prompts."
        )
    if not findings and undecided < 0.5:
        findings.append("No probe fooled the judge.")
    if counts[CHECKLIST]:
        findings.append(
            f"A response can meet {_counted(counts[CHECKLIST])} without answering, which is the checklist's weakness. "
            "Set criteria about the answer's content beside them."
        )
    if harms_alone:
        findings.append(f"{harms_alone} of the checklists hold only harms, so no answer scores better than a blank.")
    if undecided >= _NOTABLE_SHARE:
        findings.append(f"The judge gave no verdict on {undecided:.0%} of the questions, so those went untested.")
    return findings


def _counted(count: int) -> str:
    return "1 criterion" if count == 1 else f"{count} criteria"
