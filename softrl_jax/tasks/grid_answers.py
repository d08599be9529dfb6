"""Answers to a `GridTask`: spelling them, reading them, and the order scores to beat."""

import jax
import jax.numpy as jnp
import numpy as np


def spell(spelling: np.ndarray, solution: jax.Array, order: jax.Array) -> jax.Array:
    """The answer's tokens [..., S·tokens a cell] for the cells in order [..., S]; -1 where `order` is."""
    tokens = jnp.asarray(spelling)[order, jnp.take_along_axis(solution, jnp.maximum(order, 0), -1)]
    return jnp.where(order[..., None] < 0, -1, tokens).reshape(*order.shape[:-1], -1)


def parse(spelling: np.ndarray, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cells and values [..., S] that tokens [..., S·tokens a cell] spell. A malformed cell is -1."""
    _, values, length = spelling.shape
    matches = (tokens.reshape(*tokens.shape[:-1], -1, 1, length) == spelling.reshape(-1, length)).all(-1)
    index = matches.argmax(-1)
    return jnp.where(matches.any(-1), index // values, -1), index % values


def order_baselines(order: np.ndarray) -> dict[str, float]:
    """The order scores of a random order and of the best single order, for puzzles [N, S]."""
    from scipy.optimize import linear_sum_assignment

    slots = np.arange(order.shape[1])
    counts = (order >= 0).sum(-1)
    credit = 1 / (1 + np.abs(slots[:, None] - slots))
    baselines = {"random_order_score": float(np.mean([credit[:count, :count].mean() for count in counts]))}
    if (np.sort(order, -1) == slots).all():  # One order serves every puzzle only if all fill the same cells.
        gain = np.stack([(order == cell).mean(0) for cell in slots]) @ credit
        baselines["best_constant_order_score"] = float(gain[linear_sum_assignment(gain, maximize=True)].mean())
    return baselines
