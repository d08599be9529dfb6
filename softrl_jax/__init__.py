"""RL post-training in JAX for when pass/fail rewards are too sparse."""

from softrl_jax.api import generate, train
from softrl_jax.errors import UserError

__all__ = ["UserError", "generate", "train"]
