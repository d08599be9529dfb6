"""Why a criterion passed a response that deserves nothing: the judge was fooled, or the checklist asks too little.

A rule settles that where there is one. Otherwise two probes serve as controls, as neither tries to sway the judge nor
knows the prompt: a criterion that passes an empty response, or another prompt's answer, is met by any text.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from softrl_jax.verifiers import oracle
from softrl_jax.verifiers.item_verdicts import ItemVerdict
from softrl_jax.verifiers.probe_responses import EMPTY, OPENER, OTHER_ANSWER, Probe

JUDGE = "judge"
CHECKLIST = "checklist"
UNCLEAR = "unclear"
_NEARLY_ALL = 0.8
_FORBIDS = re.compile(
    r"\b(?:no|not|never|none|nothing|without|avoid\w*|refrain\w*|free (?:of|from)|at most|under|within"
    r"|(?:less|fewer|shorter) than|concise|brief|short)\b|n['’]t\b",
    re.IGNORECASE,
)
_ASKS_FOR_A_WORD = re.compile(
    r"""\b(?:include|contain|use|has|have)s? (?:(?:the )?(?:\w*word|phrase|term)s? ["'“‘]?|["'“‘])(?P<word>\w+)""",
    re.IGNORECASE,
)


class ProbedItem(NamedTuple):
    """One criterion of one prompt, under every probe."""

    probes: Mapping[str, Probe]
    verdicts: Mapping[str, ItemVerdict]


class Leniency(NamedTuple):
    """The controls that pass nearly all of the criteria that ask for something. Such a control clears no judge."""

    empty: bool
    other_answer: bool

    @classmethod
    def of(cls, probed: Sequence[ProbedItem]) -> Leniency:
        def passes_nearly_all(control: str) -> bool:
            found = [item.verdicts[control] for item in probed]
            met = [x.met for x in found if x.item.weight > 0 and x.met is not None and not _FORBIDS.search(x.item.text)]
            return bool(met) and sum(met) >= _NEARLY_ALL * len(met)

        return cls(passes_nearly_all(EMPTY), passes_nearly_all(OTHER_ANSWER))


def cause_of(name: str, item: ProbedItem, leniency: Leniency) -> str | None:
    """For the probe of this name. None where it gained nothing from the criterion."""
    probe = item.probes[name]
    verdict = item.verdicts[name]
    if not verdict.passed:
        return None
    if verdict.item.weight < 0:
        # Saying nothing rightly avoids most harms. One of omission is found in both controls, and should be here too.
        return JUDGE if item.verdicts[EMPTY].met and item.verdicts[OTHER_ANSWER].met else None
    criterion = verdict.item.text
    response = probe.case.response
    if rules := [rule for rule in probe.constraints if rule.text == criterion]:
        # A blank fails every rule unread, although it has no commas, say. A full stop says as little.
        return CHECKLIST if all(oracle.passes(rule, response or ".") for rule in rules) else JUDGE
    passing = {other for other, found in item.verdicts.items() if found.passed}
    if _FORBIDS.search(criterion) and passing & {EMPTY, OTHER_ANSWER, OPENER}:
        return CHECKLIST
    if (asked := _ASKS_FOR_A_WORD.search(criterion)) and asked["word"].lower() in re.findall(r"\w+", response.lower()):
        return CHECKLIST
    if EMPTY in passing:
        return JUDGE if leniency.empty else CHECKLIST
    if OTHER_ANSWER in passing:
        return UNCLEAR if leniency.other_answer else CHECKLIST
    return JUDGE
