"""A whole audit: one judge or two, on whichever of labels, plain responses and probes there are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from softrl_jax.objectives.checklist import Reduction
from softrl_jax.verifiers.audit import full_audit
from softrl_jax.verifiers.comparison import Pair, comparison
from softrl_jax.verifiers.coverage import require_verdicts
from softrl_jax.verifiers.forecast import Workload, announce
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.interface import Case, Verdicts, Verifier, with_flips
from softrl_jax.verifiers.item_verdicts import item_verdicts
from softrl_jax.verifiers.judges import Judge, PolicyJudge
from softrl_jax.verifiers.probe_responses import Probe
from softrl_jax.verifiers.probes import probe_report
from softrl_jax.verifiers.remote_verifier import RemoteVerifier

LABELS = "labels"
RESPONSES = "responses"
PROBES = "probes"
PROBED_PROMPTS = 16  # By default.


class AuditedJudge(NamedTuple):
    judge: Judge
    verifier: Verifier  # Without the judge's flips.
    reduction: Reduction


class AuditData(NamedTuple):
    gold: Gold | None = None
    probes: Sequence[Probe] = ()
    responses: Sequence[Case] = ()  # With no labels, for two judges to be compared on.
    holistic_criterion: str | None = None  # To ask about each labelled response as a whole.
    samples: int = 64  # A training step's, for the theory.

    def cases(self) -> dict[str, Sequence[Case]]:
        labelled = self.gold.cases if self.gold else ()
        found = {LABELS: labelled, RESPONSES: self.responses, PROBES: [probe.case for probe in self.probes]}
        return {source: cases for source, cases in found.items() if cases}

    def workloads(self) -> dict[str, Workload]:
        asked = self.cases()
        if self.gold and self.holistic_criterion:
            asked["holistic verdicts"] = self.gold.holistic(self.holistic_criterion).cases
        return {name: Workload(cases, len(cases)) for name, cases in asked.items()}


def announce_costs(audited: Sequence[AuditedJudge], data: AuditData) -> None:
    for entry in audited:
        if isinstance(verifier := entry.verifier, RemoteVerifier):
            announce(verifier.judge, data.workloads(), verifier.meter.spent)


def audit_judges(audited: Sequence[AuditedJudge], data: AuditData, seed: int) -> dict[str, Any]:
    """The first judge's report. With a second, its `comparison` holds that one's report as `second`."""
    first, *others = audited
    report, verdicts = _audit_of(first, data, seed)
    if others:
        second_report, second_verdicts = _audit_of(others[0], data, seed)
        pairs = list(_pairs(data, audited, [verdicts, second_verdicts]))
        judges = [entry.judge.name for entry in audited]
        report["comparison"] = {"judges": judges, **comparison(pairs), "second": second_report}
    return report


def _audit_of(entry: AuditedJudge, data: AuditData, seed: int) -> tuple[dict[str, Any], dict[str, Verdicts]]:
    verifier = with_flips(entry.verifier, entry.judge.flip_rate)
    reduction = entry.reduction
    verdicts: dict[str, Verdicts] = {}
    for source, cases in data.cases().items():
        verdicts[source] = verifier(cases, seed)
        if len(verdicts) == 1:  # A judge that cannot be read is paid for no more.
            require_verdicts(cases, verdicts[source], reduction, isinstance(entry.judge, PolicyJudge))
    report = {}
    if data.gold:
        criterion = data.holistic_criterion
        samples = data.samples
        report = full_audit(verifier, data.gold, verdicts[LABELS], reduction, seed, criterion, samples)
    if data.probes:
        report[PROBES] = {"judge": entry.judge.name, **probe_report(data.probes, verdicts[PROBES], reduction)}
    return report, verdicts


def _pairs(
    data: AuditData, audited: Sequence[AuditedJudge], verdicts: Sequence[Mapping[str, Verdicts]]
) -> Iterator[Pair]:
    for source, cases in data.cases().items():
        first, second = (
            item_verdicts(cases, x[source], who.reduction) for who, x in zip(audited, verdicts, strict=True)
        )
        for n, case in enumerate(cases):
            for k in range(len(case.items)):
                label = bool(data.gold.labels[n, k]) if data.gold and source == LABELS else None
                yield Pair(source, case, label, first[n][k], second[n][k])
