"""From the sections that every config has to typed settings."""

import dataclasses

from ml_collections import ConfigDict

from softrl_jax.errors import UserError
from softrl_jax.objectives.grpo import Grpo, PolicyLoss, grpo_loss
from softrl_jax.policy.distribution import Sampling
from softrl_jax.runtime.references import resolve
from softrl_jax.training.optimizer import Optimizer
from softrl_jax.training.settings import Compute, GrpoSettings, SupervisedSettings


def compute(config: ConfigDict) -> Compute:
    keys = "dtype", "remat", "attention", "checkpoint_every", "evaluate_every", "cache_dir", "profile"
    return Compute(**config.mesh, **{key: config[key] for key in keys}, token_budget=config.get("token_budget", 0))


def optimizer(section: ConfigDict, decay_steps: int = 0) -> Optimizer:
    return Optimizer(
        learning_rate=section.learning_rate,
        weight_decay=section.weight_decay,
        max_grad_norm=section.max_grad_norm,
        warmup_steps=section.warmup_steps,
        decay_steps=decay_steps,
        name=section.optimizer,
        micro_batches=section.micro_batches,
    )


def supervised(section: ConfigDict) -> SupervisedSettings:
    return SupervisedSettings(section.steps, section.batch_size, optimizer(section, decay_steps=section.steps))


def grpo(section: ConfigDict, loss: PolicyLoss | None = None) -> GrpoSettings:
    if section.warmup_ratio and section.warmup_steps:
        raise UserError(f"grpo.warmup_ratio and grpo.warmup_steps ({section.warmup_steps}) are both set; set one to 0")
    betas = section.adam_beta1, section.adam_beta2
    objective = {key: section[key] for key in ("beta", "clip_low", "clip_high", "scale", "average", "ratio")}
    return GrpoSettings(
        steps=section.steps,
        prompts=section.prompts,
        group_size=section.group_size,
        optimizer=dataclasses.replace(optimizer(section), schedule=section.schedule, adam_betas=betas),
        objective=Grpo(**objective, entropy_coef=section.entropy_coef or None),
        sampling=Sampling(section.temperature, section.top_p, section.top_k),
        updates_per_batch=section.updates_per_batch,
        loss=loss or (resolve(section.loss, "grpo.loss") if section.loss else grpo_loss),
        warmup_ratio=section.warmup_ratio,
        **{key: section[key] for key in ("overlap", "epochs", "mask_truncated_completions") if key in section},
    ).lasting(section.steps)
