"""LoRA: a matrix W of a block becomes W + scale · b·a. Each expert has an adapter of its own.

The "lora" collection of the variables holds a [layers, rank, in] and b [layers, out, rank] for each adapted matrix.
The scales are not trained, so they are a collection of their own, which is left out where they are all 1.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from softrl_jax.runtime.weights import LAYERS

SCALES = "lora_scales"
# Where a checkpoint fuses several matrices, PEFT gives them one `a`. The first holds it, and the others have only `b`.
FUSED_WITH = {"key": "query", "value": "query", "up": "gate"}


class Size(NamedTuple):
    rank: int
    alpha: float


@dataclass(frozen=True)
class Adapter:
    """Everything about an adapter but its weights.

    Its arrays have the largest rank of any layer. What a layer does not use is 0 in both, so it gets no gradient.
    """

    sizes: Mapping[str, Mapping[int, Size]]  # By matrix, then by layer, for those that are adapted.
    layers: int
    sharing: frozenset[str] = frozenset()  # The matrices that have no `a` of their own.
    rslora: bool = False  # The scale is alpha / √rank, not alpha / rank.

    @property
    def distinct_sizes(self) -> set[Size]:
        return {size for by_layer in self.sizes.values() for size in by_layer.values()}

    @property
    def rank(self) -> int:
        return max(self.distinct_sizes).rank

    def ranks(self, matrix: str) -> np.ndarray:
        """[layers]."""
        return np.array([self.sizes[matrix].get(layer, Size(0, 0)).rank for layer in range(self.layers)])

    def scales(self) -> dict[str, Any]:
        """The variables that hold them, on the host."""
        scales = {matrix: np.ones(self.layers, np.float32) for matrix in self.sizes}
        for matrix, by_layer in self.sizes.items():
            for layer, (rank, alpha) in by_layer.items():
                scales[matrix][layer] = alpha / (math.sqrt(rank) if self.rslora else rank)
        if all((values == 1).all() for values in scales.values()):
            return {}
        return {SCALES: {LAYERS: {matrix: {"scale": values} for matrix, values in scales.items()}}}

    def initial(self, params: Mapping[str, Any], key: jax.Array) -> dict[str, Any]:
        """A "lora" collection that changes nothing yet."""
        found = {}
        for index, (path, weight) in enumerate(sorted(flatten_dict(params).items())):
            if path[0] != LAYERS or path[1] not in self.sizes or path[2] != "weight":
                continue
            *leading, outputs, inputs = weight.shape
            ranks = self.ranks(matrix := path[1])
            found[matrix] = {"b": jnp.zeros((*leading, outputs, ranks.max()))}
            if matrix not in self.sharing:
                noise = jax.random.normal(jax.random.fold_in(key, index), (*leading, ranks.max(), inputs))
                used = np.arange(ranks.max())[:, None] < np.expand_dims(ranks, tuple(range(1, noise.ndim)))
                found[matrix]["a"] = jnp.where(used, noise / inputs**0.5, 0)
        return {LAYERS: found}


def factors(collections: Mapping[str, Any], matrix: str) -> dict[str, Any]:
    """One matrix's "a", "b" and any "scale", from the blocks' part of each collection. Empty if it has no adapter."""
    adapters = collections.get("lora", {})
    if matrix not in adapters:
        return {}
    holder = matrix if "a" in adapters[matrix] else FUSED_WITH[matrix]
    return {"a": adapters[holder]["a"], "b": adapters[matrix]["b"], **collections.get(SCALES, {}).get(matrix, {})}


def change(own: Mapping[str, np.ndarray]) -> np.ndarray:
    """What the `factors` of one layer's matrix add to it, on the host."""
    return own.get("scale", 1) * (own["b"] @ own["a"])
