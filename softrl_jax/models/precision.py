"""Matrix products with low-precision operands and float32 sums, in the backward pass too."""

import functools
from typing import Any

import jax
import jax.numpy as jnp


def einsum(spec: str, left: jax.Array, right: jax.Array, dtype: str) -> jax.Array:
    """A two-operand einsum in `dtype` with a float32 result.

    Plain autodiff would multiply the float32 cotangent by the operands in float32, at half the speed or less.
    """
    return _einsum(spec, dtype, (left.dtype, right.dtype), left, right)


def _product(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # Accelerators round float32 operands unless told not to.
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _einsum(spec: str, dtype: str, stored: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    return _forward(spec, dtype, stored, left, right)[0]


def _forward(spec: str, dtype: str, stored: Any, left: jax.Array, right: jax.Array) -> tuple[jax.Array, Any]:
    operands = left.astype(dtype), right.astype(dtype)
    return _product(spec, *operands), operands


def _backward(spec: str, dtype: str, stored: Any, operands: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    left, right, out = spec.replace("->", ",").split(",")
    cotangent = cotangent.astype(dtype)
    return (
        _product(f"{out},{right}->{left}", cotangent, operands[1]).astype(stored[0]),
        _product(f"{out},{left}->{right}", cotangent, operands[0]).astype(stored[1]),
    )


_einsum.defvjp(_forward, _backward)


def cast_matrices(variables: Any, dtype: str) -> Any:
    """A copy for inference: matrices in `dtype`, norms and biases as they are. It gives the same outputs."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.ndim > 1 else leaf, variables)
