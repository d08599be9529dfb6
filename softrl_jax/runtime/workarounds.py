"""Detours around slow paths of XLA's CPU backend, each beside the plain function that it equals.

Those for matrix products are in `products.py`, and those for the process's memory in `heap.py`.
The gains are from `python -m benchmarks.workarounds`, on 2 cores of an AMD Zen 5 with JAX 0.10.2.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass(eq=False)
class Workaround[Result]:
    """A function of arrays, written twice. The choice is made at lowering, so a trace serves any platform."""

    plain: Callable[..., Result]
    on_cpu: Callable[..., Result]

    def __call__(self, *arrays: object) -> Result:
        return jax.lax.platform_dependent(*arrays, cpu=self.on_cpu, default=self.plain)


def _cos_and_sin(angles: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.cos(angles), jnp.sin(angles)


def _cos_and_sin_once(angles: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA stores a quotient, whereas it works a bare sine out again for each head of each layer."""
    cos, sin = _cos_and_sin(angles)
    one = cos**2 + sin**2
    return cos / one, sin / one


cos_and_sin = Workaround(_cos_and_sin, _cos_and_sin_once)  # Saves 12% of decoding 64 rows.


def _write_slot(cache: jax.Array, new: jax.Array, slot: jax.Array) -> jax.Array:
    """cache [B, H, G, T, D] with new [B, H, G, D] at `slot` along T."""
    return jax.lax.dynamic_update_index_in_dim(cache, new, slot, 3)


def as_bits(x: Any) -> Any:
    """To slice or write a part of a bfloat16 array, XLA converts the whole to float32. Raw bits it leaves alone."""
    return x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_bits(x: Any) -> Any:
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def _scatter_slot(cache: jax.Array, new: jax.Array, slot: jax.Array) -> jax.Array:
    """XLA fuses a slice's update into its reader, and then copies the cache twice. A scatter stays in place."""
    rows = jnp.arange(cache.shape[2])
    written = as_bits(cache).at[:, :, rows, slot].set(as_bits(new), mode="promise_in_bounds")
    return written.view(cache.dtype)


write_slot = Workaround(_write_slot, _scatter_slot)  # Saves 14% of decoding 16 rows.


def _while_loop_on_bits[Carry](
    going_on: Callable[[Carry], jax.Array], step: Callable[[Carry], Carry], first: Carry
) -> Carry:
    """Saves 14% of decoding, for one more copy of the cache while the loop runs."""
    stored = functools.partial(jax.tree.map, as_bits)
    readable = functools.partial(jax.tree.map, from_bits)
    last = jax.lax.while_loop(
        lambda bits: going_on(readable(bits)), lambda bits: stored(step(readable(bits))), stored(first)
    )
    return readable(last)


def while_loop[Carry](going_on: Callable[[Carry], jax.Array], step: Callable[[Carry], Carry], first: Carry) -> Carry:
    """`jax.lax.while_loop`, for a loop that carries caches and changes them by `write_slot`."""
    step = jax.jit(step)  # Traced once for both twins.
    plain = functools.partial(jax.lax.while_loop, going_on, step)
    return Workaround(plain, functools.partial(_while_loop_on_bits, going_on, step))(first)


def _argmax(values: jax.Array) -> jax.Array:
    return values.argmax(-1)


def _argmax_by_blocks(values: jax.Array) -> jax.Array:
    """A maximum is vectorised and an argmax is not, so the argmax reads only the best block."""
    size = min(256, values.shape[-1])
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % size)]
    blocks = jnp.pad(values, padding, constant_values=-jnp.inf).reshape(*values.shape[:-1], -1, size)
    best = blocks.max(-1).argmax(-1)
    return best * size + jnp.take_along_axis(blocks, best[..., None, None], -2)[..., 0, :].argmax(-1)


argmax = Workaround(_argmax, _argmax_by_blocks)  # Saves 10% of greedy decoding of 64 rows.


def update_options(sharding: jax.sharding.Sharding) -> dict[str, str]:
    """Compiler options for an update of weights that are placed by `sharding`. The twin is none.

    The CPU's default schedule runs many branches of the graph at once. This one saves 8% of a Zebra run's peak memory.
    """
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    devices: set[Any] = set() if is_abstract else sharding.device_set
    if {device.platform for device in devices} != {"cpu"}:
        return {}
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
