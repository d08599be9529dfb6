"""From the sections that text configs share to a text job."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from softrl_jax.data.splits import Splits
from softrl_jax.errors import UserError
from softrl_jax.jobs import testbed
from softrl_jax.jobs.base_model import ModelSettings, ModelSource, StoredModel
from softrl_jax.jobs.own_template import WithTemplate, template_in
from softrl_jax.jobs.text import TextJob
from softrl_jax.jobs.text_data import DataSettings
from softrl_jax.objectives.grpo import PolicyLoss
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.policy.generation import Generation
from softrl_jax.recipes import sections
from softrl_jax.rewards.base import Reward
from softrl_jax.rewards.checklist import ChecklistReward
from softrl_jax.rewards.gold_labels import RuleLabels
from softrl_jax.sverl.cotraining import Stabilisers
from softrl_jax.sverl.reward import SoftSverl
from softrl_jax.sverl.warmup import WarmedUpChecklist
from softrl_jax.verifiers.judges import InProcessJudge, LocalJudge, PolicyJudge, RemoteJudge


def job(
    config: ConfigDict,
    read: Callable[[], Splits],
    paths: Sequence[str | Path],
    rewards: Sequence[Reward],
    mixture: Mixture,
    loss: PolicyLoss | None = None,
    **fields: Any,
) -> TextJob:
    rewards = [_with_training(reward, config) for reward in rewards]
    data = config.data
    trained = [x for x in rewards if isinstance(x, SoftSverl | WarmedUpChecklist)]
    if len(trained) > 1:
        raise UserError("only one reward of a run can have a verifier that is trained")
    if config.keep_best and not config.evaluate_every:
        raise UserError("keep_best chooses among evaluations, so it needs evaluate_every")
    if config.model.stop_strings and any(map(_reasons_as_the_policy, rewards)):
        raise UserError("stop_strings would cut the verifier's reasoning too, as it is the policy or a copy of it")
    record = config.to_dict()
    record["model"]["chat_template"] = template_in(config.model.chat_template)  # Not a file, which may change.
    return TextJob(
        config=record,
        seed=config.seed,
        compute=sections.compute(config),
        model=model(config),
        data=DataSettings(
            read, paths, data.max_prompt_tokens, data.skip_long, data.exclude_held_out, config.evaluation.benchmarks
        ),
        rewards=rewards,
        mixture=mixture,
        grpo=sections.grpo(config.grpo, loss),
        max_new_tokens=config.grpo.max_new_tokens,
        evaluation=Generation.from_flags({**config.evaluation, "seed": config.seed}),
        stop_strings=tuple(config.model.stop_strings),
        keep_best=config.keep_best,
        **fields,
    )


def model(config: ConfigDict) -> ModelSettings:
    section = config.model
    source: ModelSource = StoredModel(section.name)
    if section.name == testbed.NAME and "testbed" in config:
        source = testbed.Testbed(**config.testbed, sft=sections.supervised(config.sft), seed=config.seed)
    if section.chat_template:
        if isinstance(source, testbed.Testbed):
            raise UserError("the testbed has its own chat template; leave model.chat_template empty")
        source = WithTemplate(section.name, template_in(section.chat_template))
    if (section.lora_alpha or section.lora_targets) and not (section.lora_rank or section.adapter):
        raise UserError("model.lora_alpha and model.lora_targets need model.lora_rank")
    template_options = json.loads(section.chat_template_kwargs)
    lora = {"lora_alpha": section.lora_alpha, "lora_targets": tuple(section.lora_targets), "adapter": section.adapter}
    return ModelSettings(source, section.lora_rank, section.chat, template_options, section.export_dtype, **lora)


def rule_labels(section: ConfigDict) -> RuleLabels:
    return RuleLabels(section.prompts, section.held_out_prompts, section.samples, section.edit_share)


def verifier_depth(section: ConfigDict) -> int:
    """With no warm-up a verifier keeps all its layers, as only training makes a part of them useful."""
    return section.depth if section.steps else 0


def _with_training(reward: Reward, config: ConfigDict) -> Reward:
    """A checklist whose verifier is to be trained becomes the reward that trains it."""
    if not isinstance(reward, ChecklistReward) or "warmup" not in config:
        return reward
    judge = reward.judge
    warmup = sections.supervised(config.warmup)
    fields = {field.name: getattr(reward, field.name) for field in dataclasses.fields(reward)}
    labels = (getattr(judge, "gold", None), reward.gold, rule_labels(config.gold))
    fields["gold"] = next(source for source in labels if source is not None)
    depth = verifier_depth(config.warmup)
    if depth and (isinstance(judge, PolicyJudge) or config.warmup.shared):
        raise UserError("warmup.depth must be 0 where the policy shares the verifier's weights")
    if isinstance(judge, PolicyJudge):
        min_recall = config.monitor.min_recall if config.monitor.enabled else None
        return SoftSverl(**fields, stabilisers=_stabilisers(config.sverl, judge), warmup=warmup, min_recall=min_recall)
    if isinstance(judge, LocalJudge) and judge.model and config.warmup.shared:
        raise UserError("verifier.model must be empty where the verifier is the policy")
    if isinstance(judge, LocalJudge) and (warmup.steps or not judge.model):
        return WarmedUpChecklist(**fields, warmup=warmup, shared=config.warmup.shared, depth=depth)
    if isinstance(judge, RemoteJudge) and warmup.steps and config.recipe == "instruct":
        raise UserError("only a local or self verifier can be warmed up; set warmup.steps to 0")
    return reward


def _reasons_as_the_policy(reward: Reward) -> bool:
    """Whether a verifier writes traces with the policy's own chat settings."""
    judge = reward.judge if isinstance(reward, ChecklistReward) else None
    has_own_model = isinstance(judge, LocalJudge) and judge.model
    return isinstance(judge, InProcessJudge) and not judge.direct and not has_own_model


def _stabilisers(section: ConfigDict, judge: PolicyJudge) -> Stabilisers:
    if section.no_below >= section.yes_above:
        raise UserError("sverl.no_below must be under sverl.yes_above")
    learns = section.verifier_weight or section.partition_weight
    if learns and not judge.direct and (judge.votes < 2 or not judge.temperature):
        raise UserError(
            "a reasoned self-verifier learns by comparing traces, so it needs 2 votes or more and a temperature"
        )
    return Stabilisers(**section)
