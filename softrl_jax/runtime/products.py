"""The matrix product, with narrow operands and float32 sums in every pass. `plain_product` says what it computes.

The gains are from `python -m benchmarks.workarounds`, on 2 cores of an AMD Zen 5 with JAX 0.10.2.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from softrl_jax.runtime.workarounds import Workaround


def plain_product(left: jax.Array, right: jax.Array, dtype: str, transposed: bool) -> jax.Array:
    """left [*batch, M, K] @ right [*batch, K, N], or [*batch, N, K] if `transposed`. In `dtype`, summed in float32."""
    # Accelerators round float32 operands unless told not to.
    precision = jax.lax.Precision.HIGHEST if dtype == "float32" else None
    spec = "...mk,...nk->...mn" if transposed else "...mk,...kn->...mn"
    left = left.astype(dtype)
    right = right.astype(dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _moved_transpose(x: jax.Array) -> jax.Array:
    """Really moved in memory: folded into the next product, a transpose sends that down a float32 path."""
    return _row_major(x.mT)


transpose = Workaround(jnp.matrix_transpose, _moved_transpose)  # Saves 8% of a gradient's time.


def _rows_first(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """rows [M, K] @ weights [N, K]ᵀ in bfloat16."""
    return plain_product(rows, weights, "bfloat16", transposed=True)


def _weights_first(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """XLA's kernels repack the right operand at each call, and a few rows are far less to repack than the weights."""
    # Each layout is fixed: a transpose folded into this product or the next has no bfloat16 kernel.
    flipped = plain_product(weights, rows, "bfloat16", transposed=True)
    return _moved_transpose(_row_major(flipped))


project_few_rows = Workaround(_rows_first, _weights_first)  # Saves 4% of decoding 64 rows.
_ROWS_THAT_PACK_WELL = 32, 48, 64


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def product(left: jax.Array, right: jax.Array, dtype: str, transposed: bool) -> jax.Array:
    """`plain_product`, with a backward pass whose operands are in `dtype` too.

    Plain autodiff multiplies by the float32 cotangent in float32, which no backend does as fast, so this holds on all.
    It saves 26% of a gradient's time, and 14% of its peak memory.
    """
    if transposed and dtype == "bfloat16" and left.ndim == 2 and len(left) in _ROWS_THAT_PACK_WELL:
        return project_few_rows(left.astype(dtype), right.astype(dtype))
    return plain_product(left, right, dtype, transposed)


def _product_jvp(
    dtype: str, transposed: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[Any, Any]
) -> tuple[jax.Array, jax.Array]:
    left, right = (operand.astype(dtype) for operand in primals)  # The backward pass stores these narrow copies.
    left_tangent, right_tangent = tangents
    terms = []
    if not isinstance(left_tangent, SymbolicZero):
        terms.append(_tangent_product.bind(left_tangent, right, dtype=dtype, transposed=transposed))
    if not isinstance(right_tangent, SymbolicZero):
        terms.append(_tangent_product.bind(left, right_tangent, dtype=dtype, transposed=transposed))
    return plain_product(left, right, dtype, transposed), functools.reduce(jnp.add, terms)


def _pull_back(
    cotangent: Any, left: Any, right: Any, *, dtype: str, transposed: bool
) -> tuple[jax.Array | None, jax.Array | None]:
    """The cotangent of whichever operand is the tangent."""
    cotangent = ad.instantiate_zeros(cotangent).astype(dtype)
    if ad.is_undefined_primal(left):
        return plain_product(cotangent, right, dtype, not transposed).astype(left.aval.dtype), None
    first, second = (cotangent, left) if transposed else (left, cotangent)
    first = first.mT if dtype == "float32" else transpose(first)
    return None, plain_product(first, second, dtype, transposed=False).astype(right.aval.dtype)


def _batched(operands: tuple[jax.Array, jax.Array], axes: tuple[Any, Any], **options: Any) -> Any:
    """A mapped axis joins the rows if the right operand lacks it, so that shared weights are never copied."""
    left, right = operands
    left_axis, right_axis = axes
    if right_axis is None:
        left = jnp.moveaxis(left, left_axis, -3)
        rows = _tangent_product.bind(jax.lax.collapse(left, -3, -1), right, **options)
        return rows.reshape(*left.shape[:-1], -1), left.ndim - 3
    right = jnp.moveaxis(right, right_axis, 0)
    left = jax.lax.broadcast(left, [len(right)]) if left_axis is None else jnp.moveaxis(left, left_axis, 0)
    return _tangent_product.bind(left, right, **options), 0


def _result_type(left: Any, right: Any, **options: Any) -> Any:
    return jax.make_jaxpr(functools.partial(plain_product, **options))(left, right).out_avals[0]


# `plain_product`, transposed by `_pull_back`. It takes a primitive: `custom_vjp` refuses forward mode, and
# `linear_call` refuses `vmap`.
_tangent_product = Primitive("tangent_product")
_tangent_product.def_impl(plain_product)
_tangent_product.def_abstract_eval(_result_type)
mlir.register_lowering(_tangent_product, mlir.lower_fun(plain_product, multiple_results=False))
ad.defjvp(
    _tangent_product,
    lambda tangent, left, right, **options: _tangent_product.bind(tangent, right, **options),
    lambda tangent, left, right, **options: _tangent_product.bind(left, tangent, **options),
)
ad.primitive_transposes[_tangent_product] = _pull_back
batching.primitive_batchers[_tangent_product] = _batched
product.defjvp(_product_jvp, symbolic_zeros=True)
