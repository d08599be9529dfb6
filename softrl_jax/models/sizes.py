"""How large a model is, from its config alone."""

import math
from collections.abc import Collection

from softrl_jax.models.config import ModelConfig
from softrl_jax.models.experts import MOST_TILES_PER_EXPERT


def block_matrices(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shapes of one block's matrices: [out, in], or [experts, out, in]."""
    width = config.width
    queries = config.heads * config.head_dim
    keys = config.kv_heads * config.head_dim
    attention = {"query": (queries, width), "key": (keys, width), "value": (keys, width), "out": (width, queries)}
    mlp = {"up": (config.mlp_width, width), "down": (width, config.mlp_width)}
    if config.gated_mlp:
        mlp["gate"] = mlp["up"]
    if config.experts is None:
        return {**attention, **mlp}
    count = config.experts.count
    return {**attention, "router": (count, width), **{name: (count, *shape) for name, shape in mlp.items()}}


def parameters(config: ModelConfig) -> int:
    """In the matrices, beside which norms and biases are nothing."""
    embedded = config.vocab_size if config.tied_head else 2 * config.vocab_size
    if config.learned_positions:
        embedded += config.max_length
    return embedded * config.width + len(config.layers) * sum(map(math.prod, block_matrices(config).values()))


def active_parameters(config: ModelConfig) -> int:
    """Those that one token uses."""
    idle = config.experts.count - config.experts.used if config.experts else 0
    return parameters(config) - len(config.layers) * idle * _mlp_parameters(config)


def adapter_parameters(config: ModelConfig, rank: int, matrices: Collection[str]) -> int:
    shapes = block_matrices(config)
    return rank * len(config.layers) * sum(math.prod(shapes[name][:-2]) * sum(shapes[name][-2:]) for name in matrices)


def mlp_activations(config: ModelConfig) -> int:
    """The values that a block's MLP holds for each token, with a float32 one counted twice."""
    inner = (3 if config.gated_mlp else 2) * config.mlp_width
    if config.experts is None:
        return inner
    return MOST_TILES_PER_EXPERT * config.experts.used * (inner + 3 * config.width)


def tiled_parameters(config: ModelConfig) -> int:
    """In the copies of one block's experts that its grouped products make."""
    return MOST_TILES_PER_EXPERT * config.experts.count * _mlp_parameters(config) if config.experts else 0


def _mlp_parameters(config: ModelConfig) -> int:
    return (3 if config.gated_mlp else 2) * config.mlp_width * config.width
