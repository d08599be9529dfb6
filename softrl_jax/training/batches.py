"""Which examples each step sees."""

from collections.abc import Callable

import numpy as np


def shuffled_batches(examples: int, batch_size: int, seed: int) -> Callable[[int], np.ndarray]:
    """step -> indices [batch_size], a new order each epoch. It keeps no state, so any host count resumes alike."""
    import grain

    batches = grain.MapDataset.range(examples).shuffle(seed=seed).repeat().batch(batch_size, batch_fn=np.array)
    return batches.__getitem__
