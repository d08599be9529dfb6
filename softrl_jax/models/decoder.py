"""The decoder: every supported family is a setting of one Flax module."""

import functools
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.models import layers
from softrl_jax.models.attention import Array, Tree
from softrl_jax.models.block import Block, BlockInputs, Norm, Rotation, normal
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.fused.switch import AnyCache, Attention, Layout
from softrl_jax.models.paged import Pool
from softrl_jax.models.precision import matmul
from softrl_jax.runtime.weights import LAYERS

Collection = dict[str, Any]  # Arrays, nested by module. Those under "layers" have a first axis of layers.
Variables = dict[str, Any]  # Collections by name: "params", and an adapter's (see `lora.py`).
Caches = Any  # A `Pool`, or each layer's `Cache` as `layers.over_layers` returns them.


@functools.partial(jax.jit, static_argnums=0)
def _run_block(block: Block, variables: Variables, inputs: BlockInputs) -> tuple[jax.Array, AnyCache]:
    """Jitted, so that a block is traced once."""
    return cast(tuple[jax.Array, AnyCache], block.apply(variables, inputs))


class Decoder(nn.Module):
    config: ModelConfig
    dtype: str = "bfloat16"
    remat: bool = False  # Recompute each block in the backward pass instead of storing its activations.
    activation_sharding: jax.sharding.Sharding | None = None
    attention: str = "auto"  # "plain", "blockwise", "splash" or "cudnn". "auto" goes by length and `platform`.
    platform: str = "cpu"  # What the program is lowered for, as `fused.switch.platform_of` names it.

    @nn.compact
    def __call__(self, layout: Layout, caches: Caches = None) -> tuple[jax.Array, Caches]:
        """The branches' final hidden states [B, G·T, width], and every layer's keys and values."""
        config = self.config
        tokens = layout.flat()
        x = self._look_up("embedding", config.vocab_size, jnp.maximum(tokens.ids, 0)) * config.embedding_scale
        if config.learned_positions:
            x += self._look_up("position_embedding", config.max_length, tokens.positions)
        if not config.tied_head:
            self.param("head", normal, (config.vocab_size, config.width))
        x, caches = self._blocks(x, layout, self._rotations(tokens.positions), caches)
        return Norm(config, name="final_norm")(x), caches

    @nn.nowrap
    def _blocks(
        self, x: jax.Array, layout: Layout, rotations: Rotation | None, caches: Caches
    ) -> tuple[jax.Array, Caches]:
        config = self.config
        attend = Attention(self.attention, self.platform, self.activation_sharding)

        def inputs(x: jax.Array, kind: Any, cache: AnyCache) -> BlockInputs:
            return BlockInputs(x, layout, jax.tree.map(lambda of_kinds: of_kinds[kind], rotations), kind, cache)

        def run(carry: tuple[jax.Array, Pool | None], layer: Any, cache: AnyCache, last: bool) -> Any:
            x, pool = carry
            variables, kind = layer
            if self.activation_sharding is not None:
                x = jax.lax.with_sharding_constraint(x, self.activation_sharding)
            block = Block(config, self.dtype, attend, last, parent=None)
            x, cache = _run_block(block, variables, inputs(x, kind, pool or cache))
            return ((x, cache), None) if pool else ((x, None), cache)

        if self.is_initializing():
            block = Block(config, self.dtype, attend, last=False, parent=None)
            keys = jnp.stack([self.make_rng("params") for _ in config.layers])
            self.put_variable("params", LAYERS, jax.vmap(block.init, (0, None))(keys, inputs(x, 0, None))["params"])
        weights = {name: own[LAYERS] for name, own in self.variables.items()}
        kinds = np.array([config.kinds.index(layer) for layer in config.layers], np.int32)
        # A pool is one array for all the layers, so it is carried through them. Other caches are a layer's own.
        pool, own = (caches, None) if isinstance(caches, Pool) else (None, caches)
        unrolled = layers.is_shallow(len(kinds)) and not pool
        (x, pool), own = layers.over_layers(run, (x, pool), (weights, kinds), own, unrolled, self.remat, self.platform)
        if not unrolled:
            x = layout.branch_part(x)
        return x, pool.rewound() if pool else own

    @nn.nowrap
    def _rotations(self, positions: Array) -> Rotation | None:
        """With a first axis of the kinds of layer. One with no rotary positions turns by 0."""
        kinds = self.config.kinds
        still = (0.0,) * max(len(kind.rope or ()) for kind in kinds)
        if not still:
            return None
        rotations = [Rotation.at(positions, kind.rope or still, kind.rope_scale) for kind in kinds]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *rotations)

    @nn.nowrap
    def _look_up(self, name: str, count: int, ids: Array) -> jax.Array:
        rows = jnp.take(self.param(name, normal, (count, self.config.width)), ids, 0, mode="clip")
        # Rounded, so that float32 weights and their `cast_matrices` copy are one and the same policy.
        bits = jnp.finfo(self.dtype)
        return jax.lax.reduce_precision(rows.astype(jnp.float32), bits.nexp, bits.nmant)

    @nn.nowrap
    def hidden(self, variables: Variables, layout: Layout, caches: Caches = None) -> tuple[jax.Array, Caches]:
        return cast(tuple[jax.Array, Caches], self.apply(variables, layout, caches))

    @nn.nowrap
    def for_decoding(self, variables: Variables) -> Variables:
        """The same policy for `hidden`, for many calls that take no gradient."""
        return {name: own | {LAYERS: layers.sliceable(own[LAYERS], self.platform)} for name, own in variables.items()}

    @nn.nowrap
    def logits(self, variables: Variables, hidden: jax.Array, only: jax.Array | None = None) -> jax.Array:
        """hidden [B, N, width] -> float32 logits [B, N, vocabulary], or those of the ids in `only`."""
        head = self.head(variables)
        return self.logits_with(head if only is None else head[only], hidden)

    @nn.nowrap
    def head(self, variables: Variables) -> jax.Array:
        return variables["params"]["embedding" if self.config.tied_head else "head"]

    @nn.nowrap
    def logits_with(self, head: jax.Array, hidden: jax.Array) -> jax.Array:
        """`logits` for a head [V, width], or for one of its own [B, V, width] for each trunk."""
        return matmul(hidden, head, self.dtype, transposed=True) * self.config.logit_scale

    @nn.nowrap
    def random_variables(self, key: jax.Array) -> Variables:
        ids = jnp.zeros((1, 1, 1), jnp.int32)
        return dict(self.clone(activation_sharding=None, attention="plain").init(key, Tree.from_ids(ids[0], ids)))
