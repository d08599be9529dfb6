"""A verifier's gold labels in a run: the user's own, or else the starting model's samples, labelled by the rules."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from softrl_jax.data.examples import Example
from softrl_jax.errors import UserError
from softrl_jax.rewards.base import Setup, Training
from softrl_jax.runtime.hosts import host_count
from softrl_jax.tasks.instructions.generator import edited_to_meet
from softrl_jax.tasks.instructions.near_misses import edited_to_miss
from softrl_jax.training import reuse
from softrl_jax.training.keys import step_key, step_seed
from softrl_jax.verifiers import oracle
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.interface import Case, by_item, columns_for

_HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class RuleLabels:
    """How to make gold labels for prompts that have rules."""

    prompts: int
    held_out_prompts: int
    samples: int
    edit_share: float  # The chance that a sample is edited to meet each constraint. With 0, nothing is edited.


class GoldParts(NamedTuple):
    training: Gold | None = None
    held_out: Gold | None = None


def gold_parts(source: Gold | RuleLabels | None, setup: Setup, columns: Sequence[str], trains: bool) -> GoldParts:
    """Unless the verifier `trains`, all of the user's labels are held out."""
    parts = GoldParts()
    training = setup.training
    if training and isinstance(source, Gold):
        parts = GoldParts(*source.split(_HELD_OUT_SHARE, training.held_out)) if trains else GoldParts(None, source)
    elif training and isinstance(source, RuleLabels):
        wanted = {
            "train": setup.splits.training[: source.prompts] if trains else [],
            "held_out": setup.splits.held_out[: source.held_out_prompts],
        }
        parts = GoldParts(*(_rule_labelled(source, setup, training, x, name, columns) for name, x in wanted.items()))
    if trains and not (parts.training and parts.training.cases):
        raise UserError(
            "training the verifier needs gold labels: give labels for 2 prompts or more that are not held out "
            "(gold.file, or gold=), or prompts with rules"
        )
    return parts


def _rule_labelled(
    settings: RuleLabels,
    setup: Setup,
    training: Training,
    examples: Sequence[Example],
    name: str,
    columns: Sequence[str],
) -> Gold | None:
    if not (examples := [example for example in examples if example.constraints]):
        return None
    rng = random.Random(step_seed(setup.seed, name))
    by_response = dict[tuple[str, str], Example]()
    for example, answers in zip(examples, _answers(settings, setup, training, examples, name), strict=True):
        for answer in answers:
            met = [constraint for constraint in example.constraints if rng.random() < settings.edit_share]
            missed = [constraint for constraint in example.constraints if constraint not in met]
            response = edited_to_miss(answer, missed, rng) if settings.edit_share else answer
            by_response[example.text, edited_to_meet(response, met)] = example
    cases = [Case(*key, oracle.items_of(x.constraints), columns_for(x, columns)) for key, x in by_response.items()]
    labels = oracle.labels(list(by_response.values()), [case.response for case in cases])
    return Gold(cases, by_item(cases, np.concatenate(labels), np.nan))


def _answers(
    settings: RuleLabels, setup: Setup, training: Training, examples: Sequence[Example], name: str
) -> list[list[str]]:
    """The starting model's answers, which runs with the same model and seed share through the cache."""
    policy = setup.policy
    ids = [example.ids for example in examples]
    request = training.max_new_tokens, training.grpo.sampling
    sizes = settings.samples, training.batch_size
    key = [policy.origin, policy.lora_rank, setup.compute.dtype, setup.seed, name, ids, repr(request), sizes]
    path = reuse.cache_entry(setup.compute.cache, "gold", key)
    if host_count() == 1 and (stored := reuse.read_value(path)) is not None:  # Hosts must all sample, or none.
        return stored
    logging.getLogger(__name__).info("sampling gold data for %d prompts", len(examples))
    replies = policy.lm.generate(policy.variables(), ids, *request, step_key(setup.seed, name), *sizes)
    answers = [[reply.answer for reply in group] for group in replies]
    reuse.write_value(path, answers)
    return answers
