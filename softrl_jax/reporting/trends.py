"""Whether a curve has moved by more than its noise. Values are [points], in the order of their steps."""

import math
from fractions import Fraction

import numpy as np

_FEWEST_PROMPTS = 16
_MOST_PROMPTS = 1000
_POINTS_FOR_SCATTER = 5


def is_share(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 + 1e-6)


def scatter(values: np.ndarray) -> float:
    """One point's standard deviation, from successive differences, so that a steady trend adds nothing."""
    return float(np.diff(values).std(ddof=1) / math.sqrt(2)) if len(values) > 2 else 0.0


def is_higher(later: np.ndarray, earlier: np.ndarray, noise: float | None = None) -> bool:
    """Whether the mean has risen by three standard errors, and by more than rounding.

    `noise` is one point's standard deviation. By default each stretch has its own.
    """
    if min(len(later), len(earlier)) < 2:
        return False
    error = math.sqrt(sum((x.var(ddof=1) if noise is None else noise**2) / len(x) for x in (later, earlier)))
    return bool(later.mean() - earlier.mean() > max(3 * error, 1e-4 * abs(later.mean()), 1e-6))


def is_rising(values: np.ndarray) -> bool:
    """Whether the second half is higher than the first."""
    half = len(values) // 2
    return is_higher(values[half:], values[:half])


def fall_from_peak(values: np.ndarray, noise: float = 0.0) -> tuple[slice, slice] | None:
    """The best stretch of some evaluations and the last stretch, if chance does not explain the fall between them.

    `noise` is a standard deviation that one evaluation is known to have at least.
    """
    count = len(values)
    if count < 2:
        return None
    width = min(max(count // 4, 1), 50)
    start = int(np.convolve(values[:-width], np.ones(width), "valid").argmax())
    peak = slice(start, start + width)
    last = slice(count - width, count)
    high = values[peak].mean()
    low = values[last].mean()

    # The best of many evaluations is partly luck, so the more there are, the more standard errors it takes.
    errors = 1.4 + math.sqrt(2 * math.log(count))
    if is_share(values):
        noise = max(noise, math.sqrt(max((high + low) / 2 * (1 - (high + low) / 2), 0) / _prompts_behind(values)))
    if count >= _POINTS_FOR_SCATTER:
        measured = scatter(values) * (1 + 4 / count)  # Few points can understate it.
        noise = measured if count >= 4 * _POINTS_FOR_SCATTER else min(noise or measured, measured)
    if high - low > errors * noise * math.sqrt(2 / width):
        return peak, last
    return None


def _prompts_behind(shares: np.ndarray) -> int:
    """The rows do not say how large an evaluation is, but shares of n prompts are all multiples of 1 / n."""
    denominators = (Fraction(share).limit_denominator(_MOST_PROMPTS).denominator for share in shares[-20:].tolist())
    return min(max(math.lcm(*denominators), _FEWEST_PROMPTS), _MOST_PROMPTS)
