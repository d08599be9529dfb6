"""The loop over a decoder's layers, and what its backward pass keeps of each.

A deep model is one block in a `scan`, so its programs compile as fast as a shallow one's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from softrl_jax.runtime.workarounds import as_bits, from_bits

_MOST_UNROLLED = 4  # Here the last block is a large share of the work, and it can leave out the trunks.
_KEPT = "kept"


def is_shallow(layers: int) -> bool:
    return layers <= _MOST_UNROLLED


def kept(x: jax.Array) -> jax.Array:
    """x, stored for the backward pass of a deep model. All else is worked out again, so mark each product's result."""
    return _kept_as_bits(x) if x.dtype == jnp.bfloat16 else checkpoint_name(x, _KEPT)


def _named_bits(x: jax.Array) -> jax.Array:
    return from_bits(checkpoint_name(as_bits(x), _KEPT))


# Bits have no derivative, so the first is given here. Take higher ones in float32.
_kept_as_bits = jax.custom_jvp(_named_bits)
_kept_as_bits.defjvp(lambda primals, tangents: (_named_bits(*primals), tangents[0]))


def sliceable(stacked: Any, platform: str) -> Any:
    """In the form from which a layer is quickest to take. On a CPU that is a copy, so make it outside any loop."""
    return jax.tree.map(as_bits, stacked) if platform == "cpu" else stacked


def over_layers[Carry](
    run: Callable[..., tuple[Carry, Any]],
    carry: Carry,
    layers: Any,
    caches: Any,
    unrolled: bool,
    remat: bool,
    platform: str,
) -> tuple[Carry, Any]:
    """carry, cache = run(carry, layer, cache, last), for each layer in turn.

    Args:
        run: `last` is true only when unrolled.
        carry: What one layer hands to the next.
        layers: Arrays with a first axis of layers. Those in bfloat16 may be given as raw bits.
        caches: None, or what an earlier call returned: a list when unrolled, and otherwise stacked arrays.
        unrolled: Whether each layer is compiled by itself.
        remat: Whether the backward pass keeps nothing but each layer's input.
        platform: What the program is lowered for.
    """
    count = len(jax.tree.leaves(layers)[0])

    def step(carry: Carry, inputs: Any, last: bool = False) -> tuple[Carry, Any]:
        return run(carry, *jax.tree.map(from_bits, inputs), last)

    if unrolled:
        found = []
        leaves, structure = jax.tree.flatten(layers)
        for index, own in enumerate(zip(*map(_unstacked, leaves), strict=True)):
            this_step = functools.partial(step, last=index == count - 1)
            inputs = jax.tree.unflatten(structure, own), caches[index] if caches else None
            carry, cache = (jax.checkpoint(this_step) if remat else this_step)(carry, inputs)
            found.append(cache)
        return carry, found

    def scanned(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        carry, cache = step(carry, inputs)
        return carry, sliceable(cache, platform)

    policy = None if remat else jax.checkpoint_policies.save_only_these_names(_KEPT)
    body = jax.checkpoint(scanned, prevent_cse=False, policy=policy)
    carry, caches = jax.lax.scan(body, carry, sliceable((layers, caches), platform))
    return carry, jax.tree.map(from_bits, caches)


def _unstacked(x: Any) -> Sequence[Any]:
    """The gradient of `unstack` is one concatenation. Arrays on the host stay there."""
    return jnp.unstack(x) if isinstance(x, jax.Array) else list(x)
