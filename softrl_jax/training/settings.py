"""The typed settings that every job shares. docs/config.md explains each value."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp

from softrl_jax.errors import UserError, blaming
from softrl_jax.models.decoder import Decoder
from softrl_jax.objectives.grpo import Grpo, PolicyLoss, grpo_loss
from softrl_jax.policy.distribution import Sampling
from softrl_jax.runtime.cache import cache_folder
from softrl_jax.runtime.fingerprints import fingerprint
from softrl_jax.runtime.mesh import Mesh, make_mesh
from softrl_jax.training.learner import Learner
from softrl_jax.training.optimizer import Optimizer


@dataclass(frozen=True)
class Compute:
    """Where and how a job is computed, and how often it saves and evaluates."""

    dtype: str = "bfloat16"
    remat: bool = False
    fsdp: int = -1
    tensor: int = 1
    checkpoint_every: int = 0
    evaluate_every: int = 0
    cache_dir: str = ""
    profile: bool = False
    attention: str = "auto"
    token_budget: int = 0  # Text only.

    @property
    def cache(self) -> Path:
        return cache_folder(self.cache_dir)

    def mesh(self, sweep: int = 1) -> Mesh:
        return make_mesh(self.fsdp, self.tensor, sweep)


@dataclass(frozen=True)
class SupervisedSettings:
    steps: int
    batch_size: int
    optimizer: Optimizer


@dataclass(frozen=True)
class GrpoSettings:
    steps: int
    prompts: int
    group_size: int
    optimizer: Optimizer
    objective: Grpo
    sampling: Sampling
    updates_per_batch: int = 1
    loss: PolicyLoss = grpo_loss
    warmup_ratio: float = 0.0  # Of the steps, in place of the optimiser's `warmup_steps`.
    # Text only:
    overlap: bool = False
    epochs: float = 0.0  # In place of `steps`, once the prompts have been counted.
    mask_truncated_completions: bool = False

    def lasting(self, steps: int) -> GrpoSettings:
        """With the rate's warm-up and decay laid over `steps`."""
        optimizer = self.optimizer
        if self.warmup_ratio:
            optimizer = replace(optimizer, warmup_steps=math.ceil(steps * self.warmup_ratio))
        if optimizer.schedule != "constant":
            optimizer = replace(optimizer, decay_steps=steps)
        return replace(self, steps=steps, optimizer=optimizer)

    def over(self, examples: int) -> GrpoSettings:
        """With `epochs`, the fewest steps that make that many passes over the training prompts."""
        if not self.epochs:
            return self
        return self.lasting(math.ceil(round(self.epochs * examples / self.prompts, 9)))  # 1.1 * 50 is above 55.

    def loss_fingerprint(self) -> dict[str, str]:
        """A user's loss is part of a run's identity."""
        return {} if self.loss is grpo_loss else fingerprint(self.loss, "loss")

    def check_loss(self) -> None:
        """Traces a user's loss and its gradient, so that a fault in it is one line, and comes early."""
        shape = 3, self.group_size, 7  # Any numbers of prompts and tokens.

        def loss(log_probs: jax.Array, objective: Grpo) -> jax.Array:
            zeros = jnp.zeros(shape)
            found = self.loss(log_probs, zeros, zeros if self.objective.beta else None, zeros[..., 0], zeros, objective)
            value, by_token = found if isinstance(found, tuple) else (found, {})
            if getattr(value, "shape", None) != ():
                given = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
                raise UserError(
                    f"grpo.loss must return a scalar, or a scalar and a dict of metrics [B, G, T], not {given}"
                )
            for metric in by_token.values():
                jnp.broadcast_to(metric, shape)
            return value

        if self.loss is not grpo_loss:
            with blaming("grpo.loss cannot be traced by JAX:"):
                jax.eval_shape(jax.grad(loss), jax.ShapeDtypeStruct(shape, jnp.float32), self.objective)

    def learner(self, model: Decoder, max_new_tokens: int) -> Learner:
        return Learner(
            model, max_new_tokens, self.optimizer, self.objective, self.sampling, self.updates_per_batch, self.loss
        )
