"""Which cells of a Zebra puzzle follow from the filled cells and one clue. It is JAX code, for rewards."""

import jax
import jax.numpy as jnp

from softrl_jax.tasks.zebra.clues import truth_table


def forced_cells(clues: jax.Array, solution: jax.Array, filled: jax.Array) -> jax.Array:
    """bool [attributes, houses], for one puzzle's clues [K, 4], and its solution and filled cells of that shape."""
    attributes, houses = solution.shape
    # A domain says which houses a value may still be in: [attributes, values, houses].
    is_true = solution[:, None, :] == jnp.arange(houses)[:, None]
    is_placed = (is_true & filled[:, None, :]).any(-1, keepdims=True)
    domains = jnp.where(is_placed, is_true, ~filled[:, None, :])

    narrowed = jax.vmap(_narrowed_by, (0, None))(clues, domains)
    only_house = narrowed.sum(-1, keepdims=True) == 1
    only_value = narrowed.sum(-2, keepdims=True) == 1
    return (narrowed & (only_house | only_value)).any((0, 2)) & ~filled


def _narrowed_by(clue: jax.Array, domains: jax.Array) -> jax.Array:
    """Without the houses in which one of the clue's operands would make it false."""
    relation = clue[0]
    operands = clue[1:]
    houses = domains.shape[-1]
    of_values = domains.reshape(-1, houses)
    # The values are followed by the houses, and last by what an absent operand, which is -1, may be: anything.
    a, b, c = jnp.concatenate([of_values, jnp.eye(houses, dtype=bool), jnp.ones((1, houses), bool)])[operands]
    holds = jnp.asarray(truth_table(houses))[relation] | (relation < 0)
    possible = holds & a[:, None, None] & b[:, None] & c
    supported = jnp.stack([possible.any((1, 2)), possible.any((0, 2)), possible.any((0, 1))])
    is_operand = operands[:, None] == jnp.arange(len(of_values))
    ruled_out = (is_operand[..., None] & ~supported[:, None]).any(0)
    return domains & ~ruled_out.reshape(domains.shape)
