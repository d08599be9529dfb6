"""The weights being trained, and one update of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

Metrics = dict[str, Any]
Loss = Callable[[Any, Any], tuple[jax.Array, Metrics]]  # (trainable, batch) -> sums that add across micro-batches


class State(NamedTuple):
    """What a checkpoint holds. Keys and batches derive from the seed and the step, so they need no place here."""

    trainable: Any  # Flax collections: {"params": ...} or {"lora": ...}
    optimizer: Any
    scales: Any = None  # The rewards' bootstrapped scales [C], where they are on the device.


@struct.dataclass
class Optimizer:
    """The numbers may be traced, so a sweep can map over them."""

    learning_rate: Any
    weight_decay: Any = 0.0
    max_grad_norm: Any = 1.0
    warmup_steps: Any = 0
    decay_steps: int = struct.field(pytree_node=False, default=0)  # The rate falls to 0 by this step; 0: constant.
    name: str = struct.field(pytree_node=False, default="adamw")  # adamw or muon
    micro_batches: int = struct.field(pytree_node=False, default=1)

    def init(self, trainable: Any, scales: Any = None) -> State:
        return State(trainable, self._transform(0).init(trainable), scales)

    def update(self, state: State, loss: Loss, batch: Any, step: Any) -> tuple[State, Metrics]:
        gradients, metrics = summed_gradients(loss, state.trainable, batch, self.micro_batches)
        norm = optax.tree.norm(gradients)
        gradients = optax.tree.scale(self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm), gradients)
        changes, optimizer = self._transform(step).update(gradients, state.optimizer, state.trainable)
        state = state._replace(trainable=optax.apply_updates(state.trainable, changes), optimizer=optimizer)
        return state, {**metrics, "grad_norm": norm}

    def _transform(self, step: Any) -> optax.GradientTransformation:
        rate = self.learning_rate * jnp.minimum((step + 1) / (self.warmup_steps + 1), 1)
        if self.decay_steps:
            rate *= jnp.minimum(2 * (1 - step / self.decay_steps), 1)  # Level for the first half, then linear.
        if self.name == "adamw":
            return optax.adamw(rate, weight_decay=self.weight_decay, mask=_map_leaves(lambda _, leaf: leaf.ndim > 1))

        def dimensions(path: Any, leaf: jax.Array) -> Any:
            in_block = leaf.ndim == 2 and "layer_" in jax.tree_util.keystr(path)
            return optax.contrib.MuonDimensionNumbers(1, 0) if in_block else None

        # `consistent_rms` sizes Muon's updates like Adam's, so one rate serves the matrices and the rest.
        return optax.contrib.muon(
            rate,
            weight_decay=self.weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=_map_leaves(dimensions),
        )


def _map_leaves(function: Callable[[Any, jax.Array], Any]) -> Callable[[Any], Any]:
    return lambda tree: jax.tree.map_with_path(function, tree)


def sum_over_micro_batches(function: Callable[[Any], Any], batch: Any, count: int) -> Any:
    if count == 1:
        return function(batch)
    parts = split_batch(batch, count)
    zeros = optax.tree.zeros_like(jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(lambda total, part: (optax.tree.add(total, function(part)), None), zeros, parts)[0]


def split_batch(batch: Any, count: int) -> Any:
    """[B, ...] -> [count, B / count, ...]. Strided, so that every part stays spread over all devices."""
    return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)


def summed_gradients(loss: Loss, trainable: Any, batch: Any, micro_batches: int) -> tuple[Any, Metrics]:
    def of_part(part: Any) -> tuple[Any, Metrics]:
        (value, metrics), gradients = jax.value_and_grad(loss, has_aux=True)(trainable, part)
        return gradients, {"loss": value, **metrics}

    return sum_over_micro_batches(of_part, batch, micro_batches)


def compiled_update(update: Callable[..., Any], state: State) -> Callable[..., tuple[State, Metrics]]:
    """Jits update(settings, state, ...), so that the state is changed in place and keeps its shardings."""
    # The CPU's default schedule runs many branches of the graph at once, for a third more scratch memory.
    options = (
        {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if jax.default_backend() == "cpu" else None
    )
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    return jax.jit(update, donate_argnums=1, out_shardings=(shardings, None), compiler_options=options)
