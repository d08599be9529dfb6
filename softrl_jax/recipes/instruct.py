"""From an `instruct` config to a text job: its prompts, and its one checklist reward."""

import functools
import json
import random
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from softrl_jax.data import checklists
from softrl_jax.data.examples import Constraint, Example
from softrl_jax.data.prompts import read_prompts
from softrl_jax.data.splits import DATA_SEED, Splits, set_aside, unencoded
from softrl_jax.data.stored import Examples
from softrl_jax.data.tables import Row
from softrl_jax.errors import UserError
from softrl_jax.jobs.text import TextJob
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.recipes import settings, text
from softrl_jax.rewards.checklist import ChecklistReward
from softrl_jax.rewards.checklist_data import Ablation, one_for_each_prompt, require_checklists, with_checklists
from softrl_jax.tasks import words
from softrl_jax.tasks.instructions import generator
from softrl_jax.verifiers import oracle
from softrl_jax.verifiers.judges import Judge, LocalJudge, PolicyJudge, RemoteJudge, RuleJudge
from softrl_jax.verifiers.server import check_address

_GENERATED = ("builtin", "testbed")
_ALWAYS_REPORTED = (
    *("oracle_item_pass", "oracle_prompt_pass", "verifier_item_pass"),
    *("verifier_balanced_accuracy", "verifier_sensitivity", "verifier_specificity"),
)


def job(config: ConfigDict) -> TextJob:
    settings.check(config)
    data = config.data
    section = config.checklists
    gold = None if config.verifier.kind == "oracle" else config.gold.file or text.rule_labels(config.gold)
    reward = ChecklistReward(
        judge(config.verifier),
        partial_credit=config.reward.partial_credit,
        item_score=config.reward.item_score,
        gold=gold,
        ablation=Ablation(
            config.reward.holistic, config.verifier.holistic_criterion, section.drop_share, section.wrong_share
        ),
    )
    if data.source in _GENERATED:
        read = functools.partial(_generated, data, section.file)
        paths = [section.file]
    else:
        read = functools.partial(_from_file, data, section.file)
        paths = [section.file, data.source]
    return text.job(config, read, paths, [reward], Mixture([1.0]), always_reported=_ALWAYS_REPORTED)


def judge(section: ConfigDict) -> Judge:
    if section.server.base_url:
        check_address(section.server.base_url)  # Used or not, it is stored with the config.
    if section.kind == "oracle":
        return RuleJudge(threshold=section.threshold, flip_rate=section.flip_rate)
    keys = "votes", "min_votes", "threshold", "flip_rate", "mode", "template", "temperature", "max_new_tokens"
    shared = {key: section[key] for key in keys}
    if section.kind == "remote":
        server = section.server
        request = {"base_url": server.base_url, "model": section.model, "extra_body": json.loads(server.extra_body)}
        limits = {key: value for key, value in server.limits.items() if value != -1}  # A budget of -1 is none.
        return RemoteJudge(**request, **limits, **shared)
    if section.kind == "local":
        return LocalJudge(model=section.model, batch_size=section.batch_size, **shared)
    if section.model:
        raise UserError("verifier.model must be empty where the verifier is the policy")
    return PolicyJudge(batch_size=section.batch_size, **shared)


def _generated(data: ConfigDict, checklist_file: str) -> Splits:
    if unknown := set(data.kinds) - set(generator.KINDS):
        raise UserError(f"data.kinds: cannot generate '{min(unknown)}'; there are {', '.join(generator.KINDS)}")

    def generate(count: int, seed: int, held_out: bool) -> list[Example]:
        if data.source == "testbed":
            return _examples(words.generate(count, seed, held_out))
        return _examples(generator.generate(count, seed, held_out, data.kinds or generator.KINDS, data.content))

    training = generate(data.train, DATA_SEED, False)
    held_out = generate(data.held_out, DATA_SEED, True)
    # Validation prompts are of the held-out kind, and none is a held-out one with its constraints in another order.
    tested = {frozenset(example.text.split()) for example in held_out}
    drawn = generate(4 * data.validation, DATA_SEED + 1, True)
    validation = [example for example in drawn if frozenset(example.text.split()) not in tested][: data.validation]
    return _checked(Splits(training, validation, held_out), checklist_file)


def _examples(prompts: Sequence[tuple[str, tuple[Constraint, ...]]]) -> list[Example]:
    row = Row("a generated prompt", {})
    return [Example(prompt, row, oracle.items_of(constraints), constraints) for prompt, constraints in prompts]


def _from_file(data: ConfigDict, checklist_file: str) -> Splits:
    """Up to a fifth of the prompts are held out, and up to a tenth are for validation."""
    rows = read_prompts(data.source, (*checklists.LIST_COLUMNS, *checklists.ITEM_COLUMNS))
    distinct = Examples.of(one_for_each_prompt(with_checklists(rows, data.skip_unknown)))
    order = list(range(len(distinct)))
    random.Random(DATA_SEED).shuffle(order)
    everything = distinct.select(np.array(order, int))
    count = min(data.held_out, -(-len(everything) // 5))
    training, validation = set_aside(everything[count:], min(data.validation, len(everything) // 10))
    if not training:
        raise UserError(f"{data.source} needs 2 different prompts or more, as some are held out")
    return _checked(Splits(training, validation, everything[:count]), checklist_file)


def _checked(splits: Splits, checklist_file: str) -> Splits:
    """With the file's checklists, if there is one, in place of their own."""
    if checklist_file:
        stored = checklists.read_checklists(checklist_file)

        def with_stored(example: Example) -> Example:
            return example._replace(checklist=stored.get(checklists.prompt_key(example), ()))

        splits = Splits(*(Examples.of(map(with_stored, split)) for split in splits))
    require_checklists(unencoded(*splits))
    return splits
