"""Mixed precision: matrices and their products are narrow, and sums are float32."""

import functools

import jax
import jax.numpy as jnp

from softrl_jax.runtime import products
from softrl_jax.runtime.weights import is_matrix


def matmul(left: jax.Array, right: jax.Array, dtype: str, transposed: bool = False) -> jax.Array:
    """left [*batch, ..., K] @ right [*batch, K, N], or [*batch, N, K] if `transposed`.

    The operands are rounded to `dtype` and summed in float32, in the backward pass too.
    """
    rows = left.reshape(*right.shape[:-2], -1, left.shape[-1])
    return products.product(rows, right, dtype, transposed).reshape(*left.shape[:-1], -1)


def cast_matrices[Weights](variables: Weights, dtype: str) -> Weights:
    """A copy for inference: matrices in `dtype`, norms and biases as they are. It gives the same outputs."""
    return jax.tree.map_with_path(lambda path, leaf: leaf.astype(dtype) if is_matrix(path, leaf) else leaf, variables)


@functools.partial(jax.jit, static_argnums=1)
def snapshot[Weights](variables: Weights, dtype: str) -> Weights:
    """`cast_matrices` into new buffers, which outlive the donation of `variables`."""
    return jax.tree.map(jnp.copy, cast_matrices(variables, dtype))
