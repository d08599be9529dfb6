"""Matrix products with low-precision operands and float32 sums, in the backward pass too."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

# XLA's CPU kernels repack the right operand at each call. These few rows pack well, and are far less than the weights.
_TURNED_ROWS = (32,), (64,)


def matmul(left: jax.Array, right: jax.Array, dtype: str, transposed: bool = False) -> jax.Array:
    """left [*batch, ..., K] @ right [*batch, K, N], or [*batch, N, K] if `transposed`. In `dtype`, summed in float32.

    Plain autodiff would multiply the float32 cotangent by the operands in float32, at half the speed or less.
    """
    rows = left.reshape(*right.shape[:-2], -1, left.shape[-1])  # With more axes, XLA's CPU backend copies `right`.
    return _matmul(dtype, transposed, (left.dtype, right.dtype), rows, right).reshape(*left.shape[:-1], -1)


def _product(left: jax.Array, right: jax.Array, transposed: bool) -> jax.Array:
    # Accelerators round float32 operands unless told not to.
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    spec = "...mk,...nk->...mn" if transposed else "...mk,...kn->...mn"
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


def _flipped(x: jax.Array) -> jax.Array:
    """x.mT. On a CPU it is really moved: folded into the product, it would send that down a float32 path."""
    if x.dtype == jnp.float32:
        return x.mT
    return jax.lax.platform_dependent(x.mT, cpu=_row_major, default=lambda y: y)


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _matmul(dtype: str, transposed: bool, stored: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    """Where no gradient is taken, as in decoding."""
    operands, plain = (left.astype(dtype), right.astype(dtype)), functools.partial(_product, transposed=transposed)
    if transposed and dtype == "bfloat16" and left.shape[:-1] in _TURNED_ROWS:
        return jax.lax.platform_dependent(*operands, cpu=_weights_first, default=plain)
    return plain(*operands)


def _weights_first(left: jax.Array, right: jax.Array) -> jax.Array:
    # Each layout is fixed: a transpose folded into this product or the next has no bfloat16 kernel.
    return _row_major(_row_major(_product(right, _row_major(left.mT), False)).mT)


def _forward(dtype: str, transposed: bool, stored: Any, left: jax.Array, right: jax.Array) -> tuple[jax.Array, Any]:
    operands = left.astype(dtype), right.astype(dtype)
    return _product(*operands, transposed), operands


def _backward(dtype: str, transposed: bool, stored: Any, operands: Any, cotangent: jax.Array) -> tuple[Any, Any]:
    (left, right), cotangent = operands, cotangent.astype(dtype)
    first, second = (cotangent, left) if transposed else (left, cotangent)
    return (
        _product(cotangent, right, not transposed).astype(stored[0]),
        _product(_flipped(first), second, False).astype(stored[1]),
    )


_matmul.defvjp(_forward, _backward)


def cast_matrices(variables: Any, dtype: str) -> Any:
    """A copy for inference: matrices in `dtype`, norms and biases as they are. It gives the same outputs."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.ndim > 1 else leaf, variables)


@functools.partial(jax.jit, static_argnums=1)
def snapshot(variables: Any, dtype: str) -> Any:
    """`cast_matrices` into new buffers, which outlive the donation of `variables`."""
    return jax.tree.map(jnp.copy, cast_matrices(variables, dtype))
