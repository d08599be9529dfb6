"""What the fused forms share: a tree as one flat sequence, and ways to pad and move its tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from softrl_jax.models.attention import Tree

TRUNK = 1  # The trunk's segment in a flat sequence.


class Tokens(NamedTuple):
    """[B, N]. Segment 0 is padding, `TRUNK` is the trunk, and each branch has its own, which rises with its row."""

    positions: jax.Array
    segments: jax.Array

    @classmethod
    def of(cls, tree: Tree) -> Tokens:
        segments = tree.branches.segments
        first_of_row = TRUNK + segments.max() * jnp.arange(segments.shape[1])[:, None]
        trunk = tree.trunk._replace(segments=jnp.where(tree.trunk.segments > 0, TRUNK, 0))
        branches = tree.branches._replace(segments=jnp.where(segments > 0, first_of_row + segments, 0))
        flat = Tree(trunk, branches).flat()
        return cls(jnp.asarray(flat.positions), jnp.asarray(flat.segments))

    def see(self, keys: Tokens, window: int | None) -> jax.Array:
        """[B, queries, keys]. Padding sees nothing."""
        own = self.segments[:, :, None]
        other = keys.segments[:, None]
        distance = self.positions[:, :, None] - keys.positions[:, None]
        visible = (own > 0) & ((other == TRUNK) | (other == own)) & (distance >= 0)
        return visible if window is None else visible & (distance < window)


def padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """With zeros at the end of `axis`, up to a multiple. Zeros are padding as segments, and add nothing as channels."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths)


def in_blocks(x: jax.Array, size: int) -> jax.Array:
    """[B, N, ...] -> [blocks, B, size, ...], padded at the end."""
    return padded(x, 1, size).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)


def from_blocks(x: jax.Array, length: int) -> jax.Array:
    """[blocks, B, size, ...] -> [B, length, ...]."""
    return jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length]


def rolled(x: jax.Array, shifts: jax.Array) -> jax.Array:
    """x [B, P, ...], with each trunk moved to the right by its own shift [B]."""
    return jax.vmap(lambda trunk, shift: jnp.roll(trunk, shift, 0))(x, shifts)
