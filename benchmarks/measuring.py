"""Timing, and the limits that a time is held against."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from softrl_jax.models.precision import matmul


class Limits(NamedTuple):
    operations: float  # A second, in a large bfloat16 product.
    bytes: float  # A second, reading a large array.


class Figure(NamedTuple):
    size: str
    seconds: float
    peer_seconds: float = 0
    peer: str = ""
    operations: float = 0  # The least that the job needs.
    bytes: float = 0
    peak_gb: float = 0

    def cells(self, limits: Limits) -> str:
        peer = f"{self.peer}: {self.peer_seconds:.3g} ({self.peer_seconds / self.seconds:.1f}x)" if self.peer else ""
        least, kind = max((self.operations / limits.operations, "matrix"), (self.bytes / limits.bytes, "memory"))
        share = f"{least / self.seconds:.0%} of {kind}" if least else ""
        size = f"{self.size} (peak {self.peak_gb:.2f} GB)" if self.peak_gb else self.size
        return f"{size} | {self.seconds:.3g} | {peer} | {share}"


def seconds(work: Callable[[], Any], warm_ups: int = 1, repeats: int = 3) -> float:
    times = []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_ups:])


def seconds_in_turn(*works: Callable[[], Any], rounds: int = 3) -> list[float]:
    """Medians after one untimed round. Taking turns gives each the same share of the machine's slow spells."""
    times = [[seconds(work, 0, 1) for work in works] for _ in range(1 + rounds)]
    return list(map(statistics.median, zip(*times[1:], strict=True)))


def machine_limits() -> Limits:
    side = 2048 if jax.default_backend() == "cpu" else 16384
    square = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    vector = jnp.ones(2**27)
    product = jax.jit(lambda x: matmul(x, x, "bfloat16"))
    total = jax.jit(jnp.sum)
    return Limits(
        2 * side**3 / seconds(lambda: product(square), 2, 9), vector.nbytes / seconds(lambda: total(vector), 2, 9)
    )
