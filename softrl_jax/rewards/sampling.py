"""A few examples that stand for a split, which may be too large to read whole."""

import random
from collections.abc import Sequence

from softrl_jax.data.splits import DATA_SEED


def sample_of[Value](examples: Sequence[Value], count: int = 512) -> list[Value]:
    """The same ones every time, in their own order. Only those are read."""
    indices = random.Random(DATA_SEED).sample(range(len(examples)), min(count, len(examples)))
    return [examples[index] for index in sorted(indices)]
