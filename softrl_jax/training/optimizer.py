"""The weights being trained, and one update of them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from softrl_jax.models.decoder import Variables
from softrl_jax.runtime import workarounds
from softrl_jax.runtime.weights import is_matrix, is_stacked

Metrics = dict[str, Any]
# (trainable, batch) -> the loss and its metrics, as sums that add across micro-batches.
Loss = Callable[[Variables, Any], tuple[jax.Array, Metrics]]
SECOND_HALF = "second half"  # The supervised phases' schedule: level, and then falling linearly.


class State(NamedTuple):
    """What a checkpoint holds. Keys and batches derive from the seed and the step, so they need no place here."""

    trainable: Variables  # Flax collections: {"params": ...} or {"lora": ...}
    optimizer: optax.OptState | None  # None where only the weights are read.
    scales: Any = None  # The rewards' bootstrapped scales [C], where they are on the device.


@struct.dataclass
class Optimizer:
    """The numbers may be traced, so a sweep can map over them."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike = 0.0
    max_grad_norm: ArrayLike = 1.0
    warmup_steps: ArrayLike = 0
    decay_steps: int = struct.field(pytree_node=False, default=0)  # The rate falls to 0 by this step; 0: constant.
    name: str = struct.field(pytree_node=False, default="adamw")  # adamw or muon
    micro_batches: int = struct.field(pytree_node=False, default=1)
    schedule: str = struct.field(pytree_node=False, default=SECOND_HALF)  # Or constant, linear or cosine.
    # Not traced: in float32, 1 − 0.999 keeps only five digits.
    adam_betas: tuple[float, float] = struct.field(pytree_node=False, default=(0.9, 0.999))

    def init(self, trainable: Variables, scales: jax.Array | None = None) -> State:
        return State(trainable, self._transform(0).init(trainable), scales)

    def update(self, state: State, loss: Loss, batch: object, step: ArrayLike) -> tuple[State, Metrics]:
        of_part = functools.partial(gradient_of, loss, state.trainable)
        gradients, metrics = sum_over_micro_batches(of_part, batch, self.micro_batches)
        state, applied = self.apply(state, gradients, step)
        return state, metrics | applied

    def apply(self, state: State, gradients: Variables, step: ArrayLike) -> tuple[State, Metrics]:
        # Not chained to the transform, which would change the structure of the state that checkpoints hold.
        clipped, _ = optax.clip_by_global_norm(self.max_grad_norm).update(gradients, optax.EmptyState())
        changes, optimizer = self._transform(step).update(clipped, state.optimizer, state.trainable)
        state = state._replace(trainable=optax.apply_updates(state.trainable, changes), optimizer=optimizer)
        metrics = {"grad_norm": optax.tree.norm(gradients)}
        if self.schedule in ("linear", "cosine"):
            metrics["learning_rate"] = self.rate_at(step)
        return state, metrics

    def rate_at(self, step: ArrayLike) -> jax.Array:
        """A linear warm-up. With `decay_steps`, the rate then falls to 0 as `schedule` says."""
        # Optax's schedules branch in Python on their number of steps, so they cannot take a sweep's `warmup_steps`.
        rate = self.learning_rate * jnp.minimum((step + 1) / (self.warmup_steps + 1), 1)
        if self.decay_steps:
            rate *= self._decay_at(step)
        return jnp.asarray(rate)

    def _decay_at(self, step: ArrayLike) -> ArrayLike:
        if self.schedule == SECOND_HALF:
            return jnp.minimum(optax.linear_schedule(2.0, 0.0, self.decay_steps)(step), 1)
        warmup = jnp.asarray(self.warmup_steps)
        progress = jnp.clip((step - warmup) / jnp.maximum(self.decay_steps - warmup, 1), 0, 1)
        if self.schedule == "cosine":
            return jnp.square(jnp.cos(jnp.pi / 2 * progress))  # (1 + cos πp) / 2, which float32 would round to 0 early.
        return 1 - progress

    def _transform(self, step: ArrayLike) -> optax.GradientTransformation:
        # A number, not a schedule, for which Optax would add a count to the state.
        rate = self.rate_at(step)
        beta1, beta2 = self.adam_betas
        if self.name == "adamw":
            return optax.adamw(rate, beta1, beta2, weight_decay=self.weight_decay, mask=_map_leaves(is_matrix))

        def dimensions(path: Any, leaf: jax.Array) -> Any:
            in_block = is_stacked(path) and is_matrix(path, leaf)
            return optax.contrib.MuonDimensionNumbers(leaf.ndim - 1, leaf.ndim - 2) if in_block else None

        # `consistent_rms` sizes Muon's updates like Adam's, so one rate serves the matrices and the rest.
        return optax.contrib.muon(
            rate,
            weight_decay=self.weight_decay,
            adam_b1=beta1,
            adam_b2=beta2,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=_map_leaves(dimensions),
        )


def _map_leaves(function: Callable[[Any, jax.Array], Any]) -> Callable[[Any], Any]:
    return lambda tree: jax.tree.map_with_path(function, tree)


def sum_over_micro_batches[Batch, Sums](function: Callable[[Batch], Sums], batch: Batch, count: int) -> Sums:
    if count == 1:
        return function(batch)
    parts = split_batch(batch, count)
    zeros = optax.tree.zeros_like(jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(lambda total, part: (optax.tree.add(total, function(part)), None), zeros, parts)[0]


def split_batch[Batch](batch: Batch, count: int) -> Batch:
    """[B, ...] -> [count, B / count, ...]. Strided, so that every part stays spread over all devices."""
    return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)


def gradient_of(loss: Loss, trainable: Variables, batch: object, weight: ArrayLike = 1) -> tuple[Variables, Metrics]:
    """Of the weighted loss. The metrics, with the loss among them, are not weighted."""

    def weighted(variables: Variables) -> tuple[jax.Array, Metrics]:
        value, metrics = loss(variables, batch)
        return value * weight, {"loss": value, **metrics}

    return jax.grad(weighted, has_aux=True)(trainable)


def compiled_update[Sums](update: Callable[..., Any], state: Sums, in_place: bool = True) -> jax.stages.Wrapped:
    """Jits update(settings, state, ...), so that what it returns first has the state's shardings."""
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    options = workarounds.update_options(jax.tree.leaves(shardings)[0])
    donated = (1,) if in_place else ()
    return jax.jit(update, donate_argnums=donated, out_shardings=(shardings, None), compiler_options=options)
