"""Fine-tuning on a grid's cells in any order. Shapes: B puzzles, S moves of L tokens each, a vocabulary of V."""

import jax
import jax.numpy as jnp


def open_shares(is_move: jax.Array) -> jax.Array:
    """[B, S, S], for is_move [B, S]: the chance that a random order makes each of the remaining moves next."""
    remaining = jnp.triu(is_move[:, None, :] & is_move[:, :, None])
    return remaining / jnp.maximum(remaining.sum(-1, keepdims=True), 1)


def next_move_loss(logits: jax.Array, moves: jax.Array, shares: jax.Array) -> jax.Array:
    """Each token's cross-entropy [B, S, L], for logits [B, S, L, V], tokens [B, S, L] and `open_shares`.

    A move's first token is scored against every remaining move's, and not only against the one that was drawn. Over
    random orders the mean is the same, and the gradient is far less noisy.
    """
    log_probs = jax.nn.log_softmax(logits)
    drawn = jnp.take_along_axis(log_probs, moves[..., None], -1)[..., 0]
    of_each_move = jnp.take_along_axis(log_probs[:, :, 0], moves[:, None, :, 0], -1)
    return -drawn.at[..., 0].set((shares * of_each_move).sum(-1))


def open_values_loss(logits: jax.Array, options: jax.Array, values: jax.Array, shares: jax.Array) -> jax.Array:
    """At each token [B, S, L], the mean cross-entropy of the remaining cells' values, each among its own options.

    `options` [B, S, values] holds the tokens that write each value in each move's cell, and `values` [B, S] the true
    ones. Where a move names its cell first, this teaches every open cell's value at once, as a one-token move does.
    """
    count, moves, _ = options.shape
    chosen = jnp.take_along_axis(logits, options.reshape(count, 1, 1, -1), -1)
    log_probs = jax.nn.log_softmax(chosen.reshape(*logits.shape[:-1], moves, -1))
    of_true_values = jnp.take_along_axis(log_probs, values[:, None, None, :, None], -1)[..., 0]
    return -(shares[:, :, None] * of_true_values).sum(-1)
