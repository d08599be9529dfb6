"""One block of the decoder: attention, then an MLP or a mixture of them.

Matrices are stored [out, in]. Their products run in `dtype`; the residual stream, norms and softmax are float32.
There is no dropout.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from softrl_jax.models import lora
from softrl_jax.models.attention import Array
from softrl_jax.models.config import Experts, ModelConfig
from softrl_jax.models.experts import Routing
from softrl_jax.models.fused.switch import AnyCache, Attention, Layout, Window
from softrl_jax.models.layers import kept
from softrl_jax.models.precision import matmul
from softrl_jax.runtime import workarounds
from softrl_jax.runtime.mesh import batch_shards

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    features: int
    bias: bool
    dtype: str
    experts: int = 0  # With a matrix for each, it takes tokens in the tiles of a `Routing`.

    @nn.compact
    def __call__(self, x: jax.Array, adapter: Mapping[str, jax.Array], routing: Routing | None = None) -> jax.Array:
        """`adapter` is from `lora.factors`."""

        def project(x: jax.Array, weights: jax.Array) -> jax.Array:
            return matmul(x, routing.matrices(weights) if routing else weights, self.dtype, transposed=True)

        leading = x.shape[:-1]
        shape = (self.features, x.shape[-1])
        if not routing:
            x = x.reshape(-1, x.shape[-1])
        y = project(x, self.param("weight", normal, (self.experts, *shape) if self.experts else shape))
        if adapter:
            y += adapter.get("scale", 1) * project(project(x, adapter["a"]), adapter["b"])
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.reshape(*leading, -1)


class Norm(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        whole = x.shape
        shape = x.shape[-1:]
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
    def at(cls, positions: Array, frequencies: Sequence[float], scale: float = 1.0) -> Rotation:
        """For positions [B, N] and D/2 frequencies."""
        angles = positions[..., None, None, None] * jnp.asarray(frequencies)
        cos, sin = workarounds.cos_and_sin(angles)
        return cls(cos * scale, sin * jnp.array([[-scale], [scale]]))


def rotate(x: jax.Array, rotation: Rotation, interleaved: bool) -> jax.Array:
    """x [B, N, heads, D], rotated. A pair is two neighbouring channels if `interleaved`, or else one of each half."""
    if (channels := 2 * rotation.cos.shape[-1]) < x.shape[-1]:  # The rest stay as they are.
        return jnp.concatenate([rotate(x[..., :channels], rotation, interleaved), x[..., channels:]], -1)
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
        config = self.config
        x = inputs.x
        layout = inputs.layout
        normed = Norm(config, name="attention_norm")(x) if config.input_norms else x
        attended, cache = self._attention(inputs._replace(x=normed))
        if self.last:
            x = layout.branch_part(x)
            normed = layout.branch_part(normed)
        if config.output_norms:
            attended = Norm(config, name="attention_output_norm")(kept(attended))
        x += attended

        if not config.parallel_block:
            normed = Norm(config, name="mlp_norm")(kept(x)) if config.input_norms else kept(x)
        mixed = self._mixture(normed, config.experts) if config.experts else self._mlp(normed)
        if config.output_norms:
            mixed = Norm(config, name="mlp_output_norm")(kept(mixed))
        return x + mixed, cache

    @nn.nowrap
    def _attention(self, inputs: BlockInputs) -> tuple[jax.Array, AnyCache]:
        config = self.config
        x = inputs.x
        rotation = inputs.rotation

        def project(name: str, heads: int) -> jax.Array:
            """[B, N, heads, D]."""
            projected = self._linear(name, heads * config.head_dim, config.qkv_bias, x)
            if config.whole_qk_norm and name != "value":
                projected = Norm(config, name=f"{name}_norm")(kept(projected))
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
        return self._linear("out", config.width, config.out_bias, out), cache

    @nn.nowrap
    def _mlp(self, x: jax.Array, routing: Routing | None = None) -> jax.Array:
        config = self.config
        linear = functools.partial(self._linear, bias=config.mlp_bias, routing=routing)
        names = ("gate", "up") if config.gated_mlp else ("up",)
        inputs = [kept(linear(name, config.mlp_width, x=x).astype(self.dtype)) for name in names]

        @jax.checkpoint  # Only its narrow inputs are stored, which halves the memory of a backward pass.
        def activate(first: jax.Array, factor: jax.Array | int = 1) -> jax.Array:
            activated = ACTIVATIONS[config.activation](first.astype(jnp.float32)) * factor
            # Weighted before the last product, whose result the backward pass then has no need of.
            return routing.weighted(activated) if routing else activated

        return linear("down", config.width, x=activate(*inputs))

    @nn.nowrap
    def _mixture(self, x: jax.Array, experts: Experts) -> jax.Array:
        sharding = self.attend.sharding
        shards = 1
        if isinstance(sharding, jax.sharding.NamedSharding) and len(x) % batch_shards(sharding.mesh) == 0:
            shards = batch_shards(sharding.mesh)
        else:
            sharding = None
        tokens = x.reshape(shards, -1, x.shape[-1])  # Each device routes its own.
        routing = Routing.of(kept(self._linear("router", experts.count, False, tokens)), experts, sharding)
        return routing.combine(self._mlp(routing.dispatch(tokens), routing)).reshape(x.shape)

    @nn.nowrap
    def _linear(self, name: str, features: int, bias: bool, x: jax.Array, routing: Routing | None = None) -> jax.Array:
        count = self.config.experts.count if self.config.experts and routing else 0
        return Linear(features, bias, self.dtype, count, name=name)(x, lora.factors(self.variables, name), routing)
