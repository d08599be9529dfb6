"""Fine-tuning on every order at once."""

import itertools

import jax
import numpy as np

from softrl_jax.objectives import any_order

IS_MOVE = np.array([[True, True, True, False]])


def test_over_all_orders_the_loss_is_that_of_the_drawn_moves():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(8, 8, 8))  # Logits that depend on the two tokens before.
    orders = np.array([[*order, 0] for order in itertools.permutations((1, 2, 3))])
    moves = np.stack([orders, orders + 4], -1)
    tokens = np.pad(moves.reshape(6, -1), [(0, 0), (2, 0)])
    logits = table[tokens[:, :-2], tokens[:, 1:-1]].reshape(6, 4, 2, 8)
    found = any_order.next_move_loss(logits, moves, any_order.open_shares(IS_MOVE.repeat(6, 0)))
    drawn = -np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), moves[..., None], -1)[..., 0]
    np.testing.assert_allclose(found.mean(0)[:3], drawn.mean(0)[:3], rtol=1e-5)
    assert found[:, 0, 0].std() < 1e-6 < drawn[:, 0, 0].std()


def test_each_open_cell_is_scored_among_its_own_values():
    options = np.arange(8).reshape(1, 4, 2)
    logits = np.broadcast_to(np.log([1, 1, 1, 3, 1, 7, 5, 5]), (1, 4, 2, 8))
    found = any_order.open_values_loss(logits, options, np.array([[0, 1, 0, 0]]), any_order.open_shares(IS_MOVE))
    each = -np.log([1 / 2, 3 / 4, 1 / 8])
    np.testing.assert_allclose(found[0, :, 1], [each.mean(), each[1:].mean(), each[2], 0], rtol=1e-6)
