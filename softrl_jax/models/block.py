"""One block of the decoder: attention, then an MLP.

Matrices are stored [out, in]. Their products run in `dtype`; the residual stream, norms and softmax are float32.
There is no dropout.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from softrl_jax.models.attention import Array
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.fused.switch import AnyCache, Attention, Layout, Window
from softrl_jax.models.layers import kept
from softrl_jax.models.precision import matmul
from softrl_jax.runtime import workarounds

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    features: int
    bias: bool
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        project = functools.partial(matmul, dtype=self.dtype, transposed=True)
        leading, x = x.shape[:-1], x.reshape(-1, x.shape[-1])
        y = project(x, self.param("weight", normal, (self.features, x.shape[-1])))
        if self.has_variable("lora", "a"):
            y += project(project(x, self.get_variable("lora", "a")), self.get_variable("lora", "b"))
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.reshape(*leading, -1)


class Norm(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        whole, shape = x.shape, x.shape[-1:]
        x = jax.lax.collapse(x, 0, 2)  # The scale's gradient is a sum over tokens, which is far quicker along one axis.
        if config.centred_norm:
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_eps)
        x *= self.param("weight", nn.initializers.constant(1 - config.norm_offset), shape) + config.norm_offset
        if config.norm_bias:
            x += self.param("bias", nn.initializers.zeros, shape)
        return x.reshape(whole)


class Rotation(NamedTuple):
    """Rotary positions: each pair of a head's channels (x, y) becomes (x cos - y sin, y cos + x sin)."""

    cos: jax.Array  # [B, N, 1, 1, D/2]
    signed_sin: jax.Array  # [B, N, 1, 2, D/2]: -sin, then sin.

    @classmethod
    def at(cls, positions: Array, frequencies: Sequence[float]) -> "Rotation":
        """For positions [B, N] and D/2 frequencies."""
        angles = positions[..., None, None, None] * jnp.asarray(frequencies)
        cos, sin = workarounds.cos_and_sin(angles)
        return cls(cos, sin * jnp.array([[-1], [1]]))


def rotate(x: jax.Array, rotation: Rotation, interleaved: bool) -> jax.Array:
    """x [B, N, heads, D], rotated. A pair is two neighbouring channels if `interleaved`, or else one of each half."""
    # Queries and keys are reordered alike, so interleaved channels need not be put back.
    pairs = x.reshape(*x.shape[:-1], -1, 2).mT if interleaved else x.reshape(*x.shape[:-1], 2, -1)
    return (pairs * rotation.cos + pairs[..., ::-1, :] * rotation.signed_sin).reshape(x.shape)


class BlockInputs(NamedTuple):
    x: jax.Array  # [B, N, width]: the residual stream.
    layout: Layout
    rotation: Rotation | None
    kind: jax.Array | int  # The layer's place in `ModelConfig.kinds`.
    cache: AnyCache


class Block(nn.Module):
    config: ModelConfig
    dtype: str
    attend: Attention
    last: bool  # Nothing reads the last block's trunk outputs, so they are not computed.

    @nn.compact
    def __call__(self, inputs: BlockInputs) -> tuple[jax.Array, AnyCache]:
        config, x, layout = self.config, inputs.x, inputs.layout
        normed = Norm(config, name="attention_norm")(x)
        attended, cache = self._attention(inputs._replace(x=normed))
        if self.last:
            x = layout.branch_part(x)
            normed = layout.branch_part(normed)
        if config.output_norms:
            attended = Norm(config, name="attention_output_norm")(kept(attended))
        x += attended

        if not config.parallel_block:
            normed = Norm(config, name="mlp_norm")(kept(x))
        mixed = self._mlp(normed)
        if config.output_norms:
            mixed = Norm(config, name="mlp_output_norm")(kept(mixed))
        return x + mixed, cache

    @nn.nowrap
    def _attention(self, inputs: BlockInputs) -> tuple[jax.Array, AnyCache]:
        config, x, rotation = self.config, inputs.x, inputs.rotation

        def project(name: str, heads: int) -> jax.Array:
            """[B, N, heads, D]."""
            projected = Linear(heads * config.head_dim, config.qkv_bias, self.dtype, name=name)(x)
            return projected.reshape(*x.shape[:2], heads, config.head_dim)

        q = project("query", config.heads)
        k = project("key", config.kv_heads)
        v = project("value", config.kv_heads)
        if config.qk_norm:
            q = Norm(config, name="query_norm")(kept(q))
            k = Norm(config, name="key_norm")(kept(k))
        if rotation is not None:
            q = rotate(q, rotation, config.interleaved_rope)
            k = rotate(k, rotation, config.interleaved_rope)
        q = q.reshape(*k.shape[:3], -1, config.head_dim)  # Grouped by key-value head.
        q *= config.query_scale or config.head_dim**-0.5
        q, k, v = (kept(part.astype(self.dtype)) for part in (q, k, v))
        window = Window(tuple(kind.window for kind in config.kinds), inputs.kind)
        out, cache = self.attend(inputs.layout, q, k, v, inputs.cache, window, with_trunk=not self.last)
        out = kept(out.reshape(*out.shape[:2], -1).astype(self.dtype))
        return Linear(config.width, config.out_bias, self.dtype, name="out")(out), cache

    @nn.nowrap
    def _mlp(self, x: jax.Array) -> jax.Array:
        config = self.config
        linear = functools.partial(Linear, bias=config.mlp_bias, dtype=self.dtype)
        names = ("gate", "up") if config.gated_mlp else ("up",)
        inputs = [kept(linear(config.mlp_width, name=name)(x).astype(self.dtype)) for name in names]

        @jax.checkpoint  # Only its narrow inputs are stored, which halves the memory of a backward pass.
        def activate(first: jax.Array, factor: jax.Array | int = 1) -> jax.Array:
            return ACTIVATIONS[config.activation](first.astype(jnp.float32)) * factor

        return linear(config.width, name="down")(activate(*inputs))
