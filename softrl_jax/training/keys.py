"""Random keys. Each derives from the seed, a purpose and a step, so none is stored and none is shared."""

import zlib
from typing import Any

import jax
import numpy as np


def step_key(seed: Any, purpose: str, step: Any = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _number(purpose)), step)


def step_seed(seed: int, purpose: str, step: int = 0) -> int:
    """The same, for randomness on the host."""
    return int(np.random.default_rng([seed, _number(purpose), step]).integers(2**31))


def _number(purpose: str) -> int:
    return zlib.crc32(purpose.encode()) >> 1
