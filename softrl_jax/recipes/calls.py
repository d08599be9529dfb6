"""From the arguments of `train` and `sweep` to a config, and so to a text job."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from softrl_jax.data.checklists import ITEM_COLUMNS, LIST_COLUMNS
from softrl_jax.data.examples import Example
from softrl_jax.data.prompts import read_prompts
from softrl_jax.data.splits import Splits, set_aside
from softrl_jax.data.stored import Examples
from softrl_jax.errors import UserError
from softrl_jax.jobs.sweep import Member, Sweep
from softrl_jax.jobs.text import TextJob
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.policy.loading import name_in
from softrl_jax.recipes import settings, sweep_config, text, text_config
from softrl_jax.recipes.resuming import as_started
from softrl_jax.rewards.base import Reward
from softrl_jax.rewards.checklist import ChecklistReward
from softrl_jax.rewards.functions import FunctionReward
from softrl_jax.runtime.digests import digest
from softrl_jax.runtime.fingerprints import name_of
from softrl_jax.training.identity import Identity
from softrl_jax.verifiers.judges import InProcessJudge

# Hints, not aliases: the values or the units of several differ.
_FOR_TRL_OPTIONS = {
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "lr_scheduler_type": "schedule",
    "metric_for_best_model": "keep_best",
    "load_best_model_at_end": "keep_best",
    "log_completions": "always on",
    "run_name": "the workdir's name",
    "generation_kwargs": "stop_strings, temperature, top_p and top_k",
    "save_steps": "checkpoint_every",
    "eval_steps": "evaluate_every",
    "eval_dataset": "held_out",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "per_device_train_batch_size": "prompts",
    "gradient_accumulation_steps": "micro_batches",
    "gradient_checkpointing": "remat",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "num_iterations": "updates_per_batch",
    "scale_rewards": "scale",
    "loss_type": "average",
    "importance_sampling_level": "ratio",
    "multi_objective_aggregation": "combine",
    "reward_weights": "weights",
    "peft_config": "lora_rank, lora_alpha and lora_targets",
    "target_modules": "lora_targets",
    "bf16": "dtype",
}
# These read as settings of training, but the only keys of their names are the benchmarks'.
_AMBIGUOUS = {"batch_size": "prompts (times group_size)", "samples": "group_size"}
_RECORDED = ("recipe", "model.name", "data.source", "reward.functions", "reward.code", "reward.weights")


@dataclass(frozen=True)
class Data:
    """A call's prompts, read once however many jobs use them."""

    examples: Examples
    held_out: Sequence[Example] | int
    validation: Sequence[Example] | int
    paths: Sequence[str | Path]

    @classmethod
    def read(cls, data: Any, held_out: Any, validation: Any) -> Data:
        def part(source: Any) -> Sequence[Example] | int:
            if isinstance(source, float | bool) or (isinstance(source, Integral) and int(source) < 0):
                raise UserError(f"held_out and validation take data, or a number of prompts to set aside, not {source}")
            return int(source or 0) if source is None or isinstance(source, Integral) else examples_in(source)

        paths = [source for source in (data, held_out, validation) if isinstance(source, str | Path)]
        return cls(examples_in(data), part(held_out), part(validation), paths)

    def splits(self, validation_count: int) -> Splits:
        training = self.examples
        held_out = self.held_out
        validation = self.validation
        if isinstance(held_out, int):
            training, held_out = set_aside(training, held_out)
        if isinstance(validation, int):
            training, validation = set_aside(training, validation_count)
        if not training:
            raise UserError("held_out and validation leave no prompt to train on")
        return Splits(training, validation, held_out)


def examples_in(source: Any) -> Examples:
    return read_prompts(source, (*LIST_COLUMNS, *ITEM_COLUMNS))


def rewards_in(rewards: Any) -> list[Reward]:
    given = list(rewards) if isinstance(rewards, Iterable) and not callable(rewards) else [rewards]
    if not given or not all(isinstance(reward, Reward) or callable(reward) for reward in given):
        raise UserError("rewards must be a function or a ChecklistReward, or a list of them")
    return [reward if isinstance(reward, Reward) else FunctionReward(reward) for reward in given]


def weights_for(rewards: Sequence[Reward], weights: Sequence[float] | None) -> list[float]:
    found = [1.0] * len(rewards) if weights is None else [float(weight) for weight in weights]
    if len(found) != len(rewards) or not all(map(math.isfinite, found)) or not any(found):
        raise UserError(f"weights must be {len(rewards)} numbers, one for each reward and not all 0, not {found}")
    return found


@dataclass(frozen=True)
class Call:
    """The arguments of `train`. `options` holds config keys, whole or without their section."""

    model: Any
    data: Data
    rewards: Sequence[Reward]
    weights: Sequence[float] | None
    options: Mapping[str, Any]
    reward_was_fixed: bool

    def job(self, workdir: str) -> TextJob:
        options = dict(self.options)
        loss = options.pop("loss") if callable(options.get("loss")) else None
        config = self._config(options | ({"grpo.loss": name_of(loss)} if loss else {}), workdir)
        settings.check(config)
        section = config.reward
        splits = self.data.splits(config.data.validation)
        mixture = Mixture(section.weights, section.combine, section.refresh_every)
        fields = {"scale_prompts": section.scale_prompts, "reward_was_fixed": self.reward_was_fixed}
        return text.job(config, lambda: splits, self.data.paths, self.rewards, mixture, loss, **fields)

    def sweep(
        self,
        workdir: str,
        arms: Mapping[str, Mapping[str, Any]],
        grid: Mapping[str, Sequence[Any]],
        seeds: Sequence[int],
    ) -> Sweep:
        members = []
        jobs = []
        for label, overrides in sweep_config.combinations(arms, grid, seeds):
            options = dict(overrides)
            arguments = {name: options.pop(name) for name in ("model", "rewards", "weights") if name in options}
            if "rewards" in arguments:
                arguments["rewards"] = rewards_in(arguments["rewards"])
            jobs.append(dataclasses.replace(self, **arguments, options={**self.options, **options}).job(workdir))
            members.append(Member(label, {key: sweep_config.shown(x) for key, x in overrides.items()}, jobs[-1]))
        # Each member checks its own config and inputs. The first one's config says how long they all are.
        config = {"recipe": "sweep", "base": jobs[0].config, "members": [[x.label, x.job.seed] for x in members]}
        paths = [*self.data.paths, *(job.model.source.name for job in jobs)]
        return Sweep(Identity(config, paths=paths, reward_was_fixed=self.reward_was_fixed), members)

    def _config(self, options: Mapping[str, Any], workdir: str) -> ConfigDict:
        judges = [reward.judge for reward in self.rewards if isinstance(reward, ChecklistReward)]
        config = text_config.api_defaults(trains_verifier=any(isinstance(x, InProcessJudge) for x in judges))
        keys = settings.flatten(config)
        changes = {_whole_key(name, keys): value for name, value in options.items()}
        if isinstance(self.data.validation, int):
            changes.setdefault("data.validation", self.data.validation)
        if changes.get("grpo.epochs") and "grpo.steps" in changes:
            raise UserError("steps and epochs both say how long to train; give one")
        if isinstance(ratio := changes.get("grpo.warmup_steps"), float) and 0 < ratio < 1:
            raise UserError(f"warmup_steps is a whole number here; for a share of the steps, give warmup_ratio={ratio}")
        settings.change(config, changes)
        rows = self.data.examples.store
        sources = [reward.source.encode() for reward in self.rewards if isinstance(reward, FunctionReward)]
        record = {
            "model.name": name_in(self.model),
            "data.source": f"{len(rows)} rows with digest {rows.digest}",
            "reward.functions": [reward.name for reward in self.rewards],
            "reward.code": digest(*sources),
            "reward.weights": weights_for(self.rewards, self.weights),
        }
        return as_started(settings.change(config, record), workdir, changes)


def refuse_other_names(options: Mapping[str, Any]) -> None:
    if hints := [f"{name} is {_FOR_TRL_OPTIONS[name]}" for name in options if name in _FOR_TRL_OPTIONS]:
        raise UserError(f"these are TRL's names; here {', '.join(hints)}. See docs/from-trl.md")
    for name in _AMBIGUOUS.keys() & options.keys():
        raise UserError(
            f"training's {name} is {_AMBIGUOUS[name]}; for the evaluation's, set 'evaluation.{name}' in config"
        )


def _whole_key(name: str, keys: Mapping[str, Any]) -> str:
    refuse_other_names({name: None})
    candidates = (f"{section}{name}" for section in ("grpo.", "model.", "reward.", "data.", "evaluation.", ""))
    key = next((key for key in candidates if key in keys), name)
    if key in _RECORDED:
        raise UserError(f"'{key}' is a record of the call's own arguments, and cannot be set")
    return key
