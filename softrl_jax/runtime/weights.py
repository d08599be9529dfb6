"""How weights are laid out. Those of the blocks are stacked: under "layers", each array has a first axis of layers.

A matrix is [out, in], and those of a block's experts are one array [experts, out, in].
"""

from typing import Any

import jax

LAYERS = "layers"


def is_stacked(path: jax.tree_util.KeyPath) -> bool:
    return any(getattr(part, "key", None) == LAYERS for part in path)


def is_matrix(path: jax.tree_util.KeyPath, leaf: Any) -> bool:
    """As opposed to a norm's scale or a bias."""
    return leaf.ndim > (2 if is_stacked(path) else 1)
