"""95% confidence intervals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit


def wilson(share: float, count: int) -> list[float]:
    """For a share of `count` independent prompts. Several verdicts a prompt only make it conservative."""
    z = ndtri(0.975)
    centre = share + z**2 / (2 * count)
    spread = z * np.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    return [float(np.clip((centre + sign * spread) / (1 + z**2 / count), 0, 1)) for sign in (-1, 1)]


def mean_and_margin(values: ArrayLike) -> tuple[float, float]:
    """The mean, and the half-width of Student's t interval, which is NaN for one value."""
    array = np.asarray(values, float)
    if len(array) < 2:
        return float(array[0]) if len(array) else np.nan, np.nan
    return float(array.mean()), float(stdtrit(len(array) - 1, 0.975) * array.std(ddof=1) / np.sqrt(len(array)))


class Ratio(NamedTuple):
    """A figure that is Σ totals / Σ counts over prompts, such as items passed over items, or a mean reward."""

    totals: np.ndarray  # [prompts]
    counts: np.ndarray  # [prompts], 0 where the figure is missing.
    is_share: bool = False

    @classmethod
    def of(cls, values: np.ndarray, is_share: bool = False) -> Ratio:
        """From values [prompts, ...], with NaN where there is none."""
        rows = np.asarray(values, float).reshape(len(values), -1)
        return cls(np.nansum(rows, -1), np.isfinite(rows).sum(-1), is_share)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Ratio:
        return cls(np.asarray(fields["totals"]), np.asarray(fields["counts"]), fields["is_share"])

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.counts.sum()) if self.counts.any() else np.nan

    def interval(self) -> list[float]:
        if self.is_share and self.counts.any():
            return wilson(self.mean, int(np.count_nonzero(self.counts)))
        return [self.mean - self.margin(), self.mean + self.margin()]

    def margin(self) -> float:
        """The half-width of Student's t interval over prompts, by the delta method."""
        if not (known := self.counts > 0).any():
            return np.nan
        totals = self.totals[known]
        counts = self.counts[known]
        return mean_and_margin((totals - self.mean * counts) / counts.mean())[1]

    def minus(self, other: Ratio) -> Ratio:
        """The difference, paired over the prompts that both measured alike."""
        paired = self.counts == other.counts
        return Ratio(paired * (self.totals - other.totals), paired * self.counts)
