"""From the shared parts of a config to the objects that train."""

from typing import Any

import jax
from ml_collections import ConfigDict

from softrl_jax.mesh import Mesh, batch_sharding
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Decoder
from softrl_jax.objectives.grpo import Grpo
from softrl_jax.policy.distribution import Sampling
from softrl_jax.recipes.settings import cache_folder
from softrl_jax.training.learner import Learner
from softrl_jax.training.optimizer import Optimizer


def keep_compilations(cache_dir: str = "") -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set one."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache_dir) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def decoder(architecture: ModelConfig, mesh: Mesh, dtype: str, remat: bool = False) -> Decoder:
    return Decoder(architecture, dtype, remat, batch_sharding(mesh) if mesh.size > 1 else None)


def optimizer(section: ConfigDict, **fields: Any) -> Optimizer:
    return Optimizer(
        learning_rate=section.learning_rate,
        weight_decay=section.weight_decay,
        max_grad_norm=section.max_grad_norm,
        warmup_steps=section.warmup_steps,
        name=section.optimizer,
        micro_batches=section.micro_batches,
        **fields,
    )


def learner(model: Decoder, grpo: ConfigDict, max_new_tokens: int) -> Learner:
    return Learner(
        model,
        max_new_tokens,
        optimizer(grpo),
        Grpo(grpo.beta, grpo.clip_low, grpo.clip_high, grpo.scale, grpo.average, grpo.ratio),
        Sampling(grpo.temperature, grpo.top_p, grpo.top_k),
        grpo.updates_per_batch,
    )
