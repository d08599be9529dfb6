"""Checkpoints of format version 1 hold each block's arrays apart, under "layer_0", "layer_1" and so on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from softrl_jax.runtime.weights import LAYERS
from softrl_jax.training.optimizer import State


def layer_by_layer(abstract: State) -> State:
    """The shapes and shardings in which such a checkpoint holds this state."""
    axis = _layer_axis(abstract)

    def one_layer(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = leaf.sharding
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=(*sharding.spec[:axis], *sharding.spec[axis + 1 :]))
        return jax.ShapeDtypeStruct(leaf.shape[:axis] + leaf.shape[axis + 1 :], leaf.dtype, sharding=sharding)

    def split(node: Any) -> Any:
        if not _has_layers(node):
            return node
        others = {name: part for name, part in node.items() if name != LAYERS}
        return others | dict.fromkeys(_names(abstract), jax.tree.map(one_layer, node[LAYERS]))

    return jax.tree.map(split, abstract, is_leaf=_has_layers)


def stacked_like(abstract: State, stored: State) -> State:
    """The state that was read in the shapes of `layer_by_layer`, whose arrays this consumes."""

    def stack(like: jax.ShapeDtypeStruct, *layers: jax.Array) -> jax.Array:
        join = functools.partial(jnp.stack, axis=_layer_axis(abstract))
        stacked = jax.jit(join, out_shardings=like.sharding)(layers).block_until_ready()
        for layer in layers:
            layer.delete()
        return stacked

    def joined(like: Any, node: Any) -> Any:
        if not _has_layers(like):
            return node
        layers = jax.tree.map(stack, like[LAYERS], *(node[name] for name in _names(abstract)))
        return {name: layers if name == LAYERS else node[name] for name in like}

    return jax.tree.map(joined, abstract, stored, is_leaf=_has_layers)


def _has_layers(node: Any) -> bool:
    return isinstance(node, dict) and LAYERS in node


def _query(abstract: State) -> jax.ShapeDtypeStruct:
    """The largest of the query's arrays, which is a matrix: [layers, out, in], after any axis of sweep members."""
    (collection,) = abstract.trainable.values()
    return max(jax.tree.leaves(collection[LAYERS]["query"]), key=lambda leaf: leaf.ndim)


def _layer_axis(abstract: State) -> int:
    return _query(abstract).ndim - 3


def _names(abstract: State) -> list[str]:
    return [f"layer_{index}" for index in range(_query(abstract).shape[-3])]
