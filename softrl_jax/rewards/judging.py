"""A judge within a job: opening it, the prompts that it is probed on, and what the job will ask of it."""

import functools
import math
from collections.abc import Callable, Sequence

from softrl_jax.data.examples import Example
from softrl_jax.data.splits import unencoded
from softrl_jax.models.decoder import Variables
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.policy.thinking import answer_of
from softrl_jax.rewards.base import Setup, Training
from softrl_jax.rewards.ledger import ledger_name, open_ledger
from softrl_jax.rewards.sampling import sample_of
from softrl_jax.training.text_steps import TRAINING
from softrl_jax.verifiers.forecast import Workload
from softrl_jax.verifiers.interface import Case, Verifier
from softrl_jax.verifiers.judges import Judge, PolicyJudge, RemoteJudge, RuleJudge
from softrl_jax.verifiers.local_verifier import LocalVerifier
from softrl_jax.verifiers.opening import open_verifier
from softrl_jax.verifiers.oracle import RuleVerifier
from softrl_jax.verifiers.probe_responses import Probe, ProbedPrompt, probes_of

CaseOf = Callable[[Example, str], Case]  # From an example and a response to it.
_ANSWER_COLUMNS = ("reference_answer", "solution", "response", "completion")


def verifier_in(setup: Setup, judge: Judge) -> Callable[[Variables], Verifier]:
    """The result is given the policy's weights, which only a self-verifier reads."""
    lm = setup.policy.lm
    training = setup.training
    if isinstance(judge, PolicyJudge):
        return functools.partial(LocalVerifier, judge, lm)
    if isinstance(judge, RuleJudge):
        verifier: Verifier = RuleVerifier(list(unencoded(*setup.splits)))
    elif isinstance(judge, RemoteJudge) and training:
        name = ledger_name(judge.model)
        if name not in training.ledgers:
            training.ledgers[name] = open_ledger(training.run, name)
        meter, replies = training.ledgers[name]
        verifier = open_verifier(judge, setup.stack, replies=setup.compute.cache / "replies" / replies, meter=meter)
    else:
        verifier = open_verifier(judge, setup.stack, setup.compute.dtype, lm)
    return lambda variables: verifier


def probes_for(examples: Sequence[Example], count: int, case_of: CaseOf) -> list[Probe]:
    """For `count` of the prompts."""
    sample = sample_of(examples, count)
    return probes_of([ProbedPrompt(case_of(x, ""), x.checklist, x.constraints, _answer_in(x)) for x in sample])


def _answer_in(example: Example) -> str:
    cells = (example.row.cells[name] for name in example.row.filled(*_ANSWER_COLUMNS))
    return next((answer_of(cell) for cell in cells if isinstance(cell, str)), "")


def workloads(
    setup: Setup, training: Training, case_of: CaseOf, mixture: Mixture, scale_prompts: int
) -> dict[str, Workload]:
    """What is left of a run, from its newest checkpoint."""
    grpo = training.grpo
    splits = setup.splits
    saved = training.run.checkpoints(TRAINING).steps()
    steps = range(saved[0] if saved else 0, grpo.steps)

    evaluations = 0 if saved else 1
    if steps:  # After the last step, and every so often before it.
        evaluations += 1 + _multiples(setup.compute.evaluate_every, steps[1:])
    scalings = 0
    if mixture.combine == "bootstrap":  # At the first step, and then every so often.
        scalings = _multiples(mixture.refresh_every or grpo.steps, steps)

    def workload(examples: Sequence[Example], responses: int) -> Workload:
        return Workload([case_of(example, "") for example in sample_of(examples)], responses, training.max_new_tokens)

    step = workload(splits.training, grpo.prompts * grpo.group_size)
    return {
        "training": step._replace(responses=len(steps) * step.responses),
        "scales": step._replace(responses=scalings * math.ceil(scale_prompts / grpo.prompts) * step.responses),
        "held-out prompts": workload(splits.held_out, evaluations * len(splits.held_out)),
        "validation": workload(splits.validation, evaluations * len(splits.validation)),
    }


def _multiples(period: int, steps: range) -> int:
    """How many of the steps are multiples of `period`, where 0 means never."""
    return len(steps[-steps.start % period :: period]) if period else 0
