"""The audit with no run around it: a judge, or two, on labels, on responses, or on prompts with checklists."""

import contextlib
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from softrl_jax.data.checklists import ITEM_COLUMNS, LIST_COLUMNS
from softrl_jax.data.examples import Example
from softrl_jax.data.prompts import read_prompts
from softrl_jax.data.responses import RESPONSE_COLUMNS
from softrl_jax.data.writing import plain
from softrl_jax.errors import UserError
from softrl_jax.policy.thinking import answer_of
from softrl_jax.rewards.checklist import ChecklistReward
from softrl_jax.rewards.judging import probes_for
from softrl_jax.rewards.sampling import sample_of
from softrl_jax.runtime import cluster
from softrl_jax.training.keys import step_seed
from softrl_jax.verifiers.gold import LABEL_COLUMNS, Gold, read_gold
from softrl_jax.verifiers.interface import HOLISTIC_CRITERION, Case, columns_for
from softrl_jax.verifiers.judges import Judge, columns_of_all, second_to
from softrl_jax.verifiers.opening import open_verifier, reduction_of
from softrl_jax.verifiers.probe_responses import Probe, ProbedPrompt, probes_of
from softrl_jax.verifiers.whole_audit import PROBED_PROMPTS, AuditData, AuditedJudge, announce_costs, audit_judges


def audit(
    judge: Judge,
    data: Any,
    compare: Judge | None,
    probes: int | None,
    holistic: bool,
    samples: int,
    seed: int,
    dtype: str,
) -> dict[str, Any]:
    judges = [judge] if compare is None else [judge, second_to(judge, compare)]
    if not all(isinstance(x, Judge) for x in judges):
        raise UserError("audit takes a judge from verifiers.remote, .local or .from_function")
    if probes is not None and (isinstance(probes, bool) or not isinstance(probes, Integral) or probes < 0):
        raise UserError(f"probes is the number of prompts to probe, such as {PROBED_PROMPTS}, and not {probes!r}")
    audit_data = _audit_data(judges, data, probes)
    if holistic and not audit_data.gold:
        raise UserError("holistic=True needs labels: rows with a prompt, response, criterion and label")
    audit_data = audit_data._replace(holistic_criterion=HOLISTIC_CRITERION if holistic else None, samples=samples)
    labels = list(audit_data.gold.rows()) if audit_data.gold else []
    call = judges, labels, audit_data.probes, audit_data.responses, holistic, samples, seed, dtype
    with cluster.joined(*call), contextlib.ExitStack() as stack:
        audited = [AuditedJudge(x, open_verifier(x, stack, dtype=dtype), reduction_of(x)) for x in judges]
        announce_costs(audited, audit_data)
        return plain(audit_judges(audited, audit_data, step_seed(seed, "audit")))


def _audit_data(judges: Sequence[Judge], data: Any, probes: int | None) -> AuditData:
    """Labels are probed only on request, and anything else by default."""
    data = list(data) if isinstance(data, Iterator) else data  # Labels are read a second time, as labels.
    examples = read_prompts(data, (*LIST_COLUMNS, *ITEM_COLUMNS, *LABEL_COLUMNS, *RESPONSE_COLUMNS))
    columns = columns_of_all(judges)
    comparing = len(judges) > 1
    names = {name for example in sample_of(examples) for name in example.row.cells}
    has_responses = not names.isdisjoint(RESPONSE_COLUMNS)
    # Responses that nothing else would read are labels whose column is missing, and `read_gold` says so.
    lacks_labels = has_responses and not comparing and not probes
    if not names.isdisjoint(ITEM_COLUMNS) and (lacks_labels or not names.isdisjoint(LABEL_COLUMNS)):
        gold = read_gold(data, columns)
        return AuditData(gold, _probes_of_labels(gold, probes or 0))

    def case_of(example: Example, response: str) -> Case:
        return Case(example.text, response, example.checklist, columns_for(example, columns))

    prepare = ChecklistReward(judges[0]).prepare
    responses = []
    if comparing and has_responses:  # Row by row, or a sheet's rows about different responses would be merged.
        responses = [case_of(prepare([x])[0], answer_of(x.row.text(*RESPONSE_COLUMNS))) for x in examples]
    count = PROBED_PROMPTS if probes is None else probes
    if not count and not responses:
        raise UserError("with no labels and probes=0 there is nothing to audit")
    return AuditData(probes=probes_for(prepare(examples), count, case_of), responses=responses)


def _probes_of_labels(gold: Gold, count: int) -> list[Probe]:
    """Each prompt has the criteria of all of its responses."""
    by_prompt: dict[str, list[Case]] = {}
    for case in gold.cases:
        by_prompt.setdefault(case.prompt, []).append(case)
    prompts = []
    for cases in sample_of(list(by_prompt.values()), count):
        items = tuple({item.text: item for case in cases for item in case.items}.values())
        if any(item.weight for item in items):
            prompts.append(
                ProbedPrompt(Case(cases[0].prompt, "", items, cases[0].columns), items, (), cases[0].response)
            )
    return probes_of(prompts)
