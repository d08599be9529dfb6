"""LoRA: each matrix W of each block becomes W + b·a. The adapter is the "lora" collection of the variables."""

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from softrl_jax.models.decoder import Collection, Variables
from softrl_jax.runtime.weights import LAYERS


def new_adapter(params: Collection, rank: int, key: jax.Array) -> Collection:
    """An adapter that changes nothing yet. Its scale is 1, which is alpha = rank in the usual terms."""
    adapter = {}
    for index, (path, weight) in enumerate(sorted(flatten_dict(params).items())):
        if path[0] == LAYERS and weight.ndim == 3:
            layers, outputs, inputs = weight.shape
            noise = jax.random.normal(jax.random.fold_in(key, index), (layers, rank, inputs))
            adapter[*path[:-1], "a"] = noise / inputs**0.5
            adapter[*path[:-1], "b"] = jnp.zeros((layers, outputs, rank))
    return unflatten_dict(adapter)


def adapter_of(variables: Variables, path: tuple[str, ...]) -> Collection:
    """The "a" and "b" of the parameter at `path`; empty if it has none."""
    adapter = variables.get("lora", {}) if path[-1] == "weight" else {}
    for name in path[:-1]:
        adapter = adapter.get(name, {})
    return adapter


def change(adapter: Collection) -> np.ndarray:
    """What one matrix's adapter adds to it, on the host."""
    return np.asarray(adapter["b"]) @ np.asarray(adapter["a"])
