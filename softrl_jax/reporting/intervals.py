"""95% confidence intervals."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit


def wilson(share: float, count: int) -> list[float]:
    """For a share of `count` independent prompts. Several verdicts a prompt only make it conservative."""
    z = ndtri(0.975)
    centre, spread = share + z**2 / (2 * count), z * np.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    return [float(np.clip((centre + sign * spread) / (1 + z**2 / count), 0, 1)) for sign in (-1, 1)]


def mean_and_margin(values: ArrayLike) -> tuple[float, float]:
    """The mean, and the half-width of Student's t interval, which is NaN for one value."""
    array = np.asarray(values, float)
    if len(array) < 2:
        return float(array[0]) if len(array) else np.nan, np.nan
    return float(array.mean()), float(stdtrit(len(array) - 1, 0.975) * array.std(ddof=1) / np.sqrt(len(array)))


def ratio_difference(after: np.ndarray, before: np.ndarray, totals: np.ndarray) -> tuple[float, float]:
    """The change in Σ passed / Σ totals, and its margin, paired by prompt. All are [prompts]."""
    change = (after - before).sum() / totals.sum()
    return float(change), mean_and_margin((after - before - change * totals) / totals.mean())[1]
