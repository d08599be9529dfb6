"""The decoder: GPT-2, Llama, Qwen, Gemma and Cohere are settings of one Flax module.

Matrices are stored [out, in]. Their products run in `dtype`; the residual stream, norms and softmax are float32.
There is no dropout.
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from softrl_jax.models.attention import Cache, Step, Tree
from softrl_jax.models.config import LayerConfig, ModelConfig
from softrl_jax.models.precision import matmul

Variables = dict[str, Any]  # Flax collections: "params", and "lora" where there is an adapter.
ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True)}
_normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    features: int
    bias: bool
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        project = functools.partial(matmul, dtype=self.dtype, transposed=True)
        y = project(x, self.param("weight", _normal, (self.features, x.shape[-1])))
        if self.has_variable("lora", "a"):
            y += project(project(x, self.get_variable("lora", "a")), self.get_variable("lora", "b"))
        return y + self.param("bias", nn.initializers.zeros, (self.features,)) if self.bias else y


class Norm(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config, shape = self.config, x.shape[-1:]
        if config.centred_norm:
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_eps)
        x *= self.param("weight", nn.initializers.constant(1 - config.norm_offset), shape) + config.norm_offset
        return x + self.param("bias", nn.initializers.zeros, shape) if config.norm_bias else x


def rotate(x: jax.Array, turn: tuple[jax.Array, jax.Array], interleaved: bool) -> jax.Array:
    """Rotary positions for x [B, N, heads, D], given cosines [B, N, 1, 1, D/2] and signed sines [B, N, 1, 2, D/2]."""
    cos, sin = turn
    # Queries and keys are reordered alike, so interleaved channels need not be put back.
    halves = x.reshape(*x.shape[:-1], -1, 2).mT if interleaved else x.reshape(*x.shape[:-1], 2, -1)
    return (halves * cos + halves[..., ::-1, :] * sin).reshape(x.shape)


def _turn(positions: jax.Array, frequencies: Sequence[float]) -> tuple[jax.Array, jax.Array]:
    """What `rotate` needs for positions [B, N]."""
    angles = positions[..., None, None, None] * jnp.asarray(frequencies)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # The length is 1. XLA keeps a quotient, whereas it would work a bare sine out again for each head of each layer.
    length = cos**2 + sin**2
    return cos / length, sin / length * jnp.array([[-1], [1]])


class Block(nn.Module):
    config: ModelConfig
    layer: LayerConfig
    dtype: str
    last: bool  # Nothing reads the last block's trunk outputs, so they are not computed.

    @nn.compact
    def __call__(self, x: jax.Array, layout: Tree | Step, turn: Any, cache: Any) -> tuple[jax.Array, Cache]:
        config = self.config
        normed = Norm(config, name="attention_norm")(x)
        attended, cache = self._attention(normed, layout, turn, cache)
        if self.last:
            x, normed = layout.branch_part(x), layout.branch_part(normed)
        x += Norm(config, name="attention_output_norm")(attended) if config.output_norms else attended
        mixed = self._mlp(normed if config.parallel_block else Norm(config, name="mlp_norm")(x))
        return x + (Norm(config, name="mlp_output_norm")(mixed) if config.output_norms else mixed), cache

    @nn.nowrap
    def _attention(self, x: jax.Array, layout: Tree | Step, turn: Any, cache: Any) -> tuple[jax.Array, Cache]:
        config, size = self.config, self.config.head_dim
        q, k, v = (
            Linear(heads * size, config.qkv_bias, self.dtype, name=name)(x).reshape(*x.shape[:2], heads, size)
            for name, heads in (("query", config.heads), ("key", config.kv_heads), ("value", config.kv_heads))
        )
        if config.qk_norm:
            q, k = Norm(config, name="query_norm")(q), Norm(config, name="key_norm")(k)
        if turn is not None:
            q, k = rotate(q, turn, config.interleaved_rope), rotate(k, turn, config.interleaved_rope)
        q = q.reshape(*k.shape[:3], -1, size) * (config.query_scale or size**-0.5)
        q, k, v = (part.astype(self.dtype) for part in (q, k, v))
        out, cache = layout.attend(q, k, v, cache, self.layer.window, not self.last)
        return Linear(config.width, config.out_bias, self.dtype, name="out")(out.reshape(*out.shape[:2], -1)), cache

    @nn.nowrap
    def _mlp(self, x: jax.Array) -> jax.Array:
        config, activation = self.config, ACTIVATIONS[self.config.activation]
        linear = functools.partial(Linear, bias=config.mlp_bias, dtype=self.dtype)
        names = ("gate", "up") if config.gated_mlp else ("up",)
        inputs = [linear(config.mlp_width, name=name)(x).astype(self.dtype) for name in names]

        @jax.checkpoint  # Only its narrow inputs are stored, which halves the memory of a backward pass.
        def activate(first: jax.Array, factor: Any = 1) -> jax.Array:
            return activation(first.astype(jnp.float32)) * factor

        return linear(config.width, name="down")(activate(*inputs))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_block(block: Block, remat: bool, *arguments: Any) -> Any:
    """Jitted, so that a deep model traces each kind of block once."""
    return (jax.checkpoint(block.apply) if remat else block.apply)(*arguments)


_init_block = jax.jit(Block.init, static_argnums=0)


class Decoder(nn.Module):
    config: ModelConfig
    dtype: str = "bfloat16"
    remat: bool = False  # Recompute each block in the backward pass instead of storing its activations.
    activation_sharding: Any = None

    @nn.compact
    def __call__(self, layout: Tree | Step, caches: Sequence[Cache] | None = None) -> tuple[jax.Array, list[Cache]]:
        """The branches' final hidden states [B, G·T, width], and every layer's keys and values."""
        config, tokens = self.config, layout.flat()
        x = self._look_up("embedding", config.vocab_size, jnp.maximum(tokens.ids, 0)) * config.embedding_scale
        if config.learned_positions:
            x += self._look_up("position_embedding", config.max_length, tokens.positions)
        if not config.tied_head:
            self.param("head", _normal, (config.vocab_size, config.width))
        turns: dict[Any, Any] = {None: None}
        kept = []
        for index, layer in enumerate(config.layers):
            if layer.rope and layer.rope not in turns:
                turns[layer.rope] = _turn(tokens.positions, layer.rope)
            if self.activation_sharding is not None:
                x = jax.lax.with_sharding_constraint(x, self.activation_sharding)
            block = Block(config, layer, self.dtype, index == len(config.layers) - 1, parent=None)
            inputs = x, layout, turns[layer.rope], caches[index] if caches else None
            x, cache = _run_block(block, self.remat, self._block_variables(f"layer_{index}", block, inputs), *inputs)
            kept.append(cache)
        return Norm(config, name="final_norm")(x), kept

    @nn.nowrap
    def _block_variables(self, name: str, block: Block, inputs: Any) -> Variables:
        if self.is_initializing():
            self.put_variable("params", name, _init_block(block, self.make_rng("params"), *inputs)["params"])
        return {kind: self.get_variable(kind, name) for kind in ("params", "lora") if self.has_variable(kind, name)}

    @nn.nowrap
    def _look_up(self, name: str, count: int, ids: jax.Array) -> jax.Array:
        rows = jnp.take(self.param(name, _normal, (count, self.config.width)), ids, 0, mode="clip")
        # Rounded, so that float32 weights and their `cast_matrices` copy are one and the same policy.
        bits = jnp.finfo(self.dtype)
        return jax.lax.reduce_precision(rows.astype(jnp.float32), bits.nexp, bits.nmant)

    @nn.nowrap
    def hidden(self, variables: Variables, layout: Tree | Step, caches: Any = None) -> tuple[jax.Array, list[Cache]]:
        outputs: Any = self.apply(variables, layout, caches)
        return outputs

    @nn.nowrap
    def logits(self, variables: Variables, hidden: jax.Array, only: jax.Array | None = None) -> jax.Array:
        """hidden [B, N, width] -> float32 logits [B, N, vocabulary], or those of the ids in `only`."""
        head = variables["params"]["embedding" if self.config.tied_head else "head"]
        head = head if only is None else head[only]
        return matmul(hidden, head, self.dtype, transposed=True) * self.config.logit_scale

    @nn.nowrap
    def random_variables(self, key: jax.Array) -> Variables:
        ids = jnp.zeros((1, 1, 1), jnp.int32)
        return dict(self.clone(activation_sharding=None).init(key, Tree.from_ids(ids[0], ids)))
