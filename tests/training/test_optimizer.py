"""Clipping and the learning rate's schedule, alone and mapped over a sweep's members."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict

from softrl_jax.recipes import sections, settings
from softrl_jax.training.optimizer import Optimizer

WEIGHTS = {"params": {"weight": np.zeros((1, 2), np.float32)}}


def first_update(optimizer):
    """The gradient is [3, 4]."""

    def loss(trainable, batch):
        return (trainable["params"]["weight"] * batch).sum(), {}

    return optimizer.update(optimizer.init(WEIGHTS), loss, jnp.array([[3.0, 4.0]]), 0)


def test_each_member_clips_to_its_own_norm_and_reports_the_norm_before_clipping():
    members = Optimizer(np.full(3, 0.1), np.zeros(3), np.array([1.0, 10.0, np.inf]), np.array([0, 1, 4]))
    state, metrics = jax.jit(jax.vmap(first_update))(members)
    first_moments = optax.tree.get(state.optimizer, "mu")["params"]["weight"]
    np.testing.assert_allclose(first_moments[:, 0] / 0.1, [[0.6, 0.8], [3, 4], [3, 4]], rtol=1e-5)
    np.testing.assert_allclose(metrics["grad_norm"], 5)
    # Adam's first step is the rate itself.
    np.testing.assert_allclose(state.trainable["params"]["weight"][:, 0, 0], [-0.1, -0.05, -0.02], rtol=1e-4)


def test_the_rate_warms_up_then_stays_level_then_falls():
    rates = Optimizer(2.0, warmup_steps=3, decay_steps=10).rate_at(np.arange(11))
    np.testing.assert_allclose(rates, [0.5, 1, 1.5, 2, 2, 2, 1.6, 1.2, 0.8, 0.4, 0], atol=1e-6)
    assert Optimizer(2.0).rate_at(np.array([0, 10**6])).tolist() == [2, 2]


def grpo_of(steps, **changes):
    return sections.grpo(ConfigDict(settings.grpo(steps, 8, 2.0, **changes)))


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [("constant", [2, 2, 2, 2]), ("linear", [2, 1.5, 1, 0.5]), ("cosine", [2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5])],
)
def test_grpos_rate_follows_its_schedule_after_a_share_of_the_steps(schedule, after_warm_up):
    optimizer = grpo_of(7, schedule=schedule, warmup_ratio=0.3).optimizer  # 2.1 steps are 3, as in transformers.
    np.testing.assert_allclose(optimizer.rate_at(np.arange(7)), [0.5, 1, 1.5, *after_warm_up], rtol=1e-5)


def test_epochs_come_to_the_fewest_steps_that_cover_them():
    assert [grpo_of(5, epochs=epochs).over(400).steps for epochs in (0, 1, 1.1, 1.11, 1e-4)] == [5, 50, 55, 56, 1]
    optimizer = grpo_of(5, epochs=2, schedule="linear", warmup_ratio=0.1).over(400).optimizer
    assert (optimizer.warmup_steps, optimizer.decay_steps) == (10, 100)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_adams_betas_weigh_its_moments(name):
    optimizer = grpo_of(1, optimizer=name, adam_beta1=0.5, adam_beta2=0.75, max_grad_norm=10.0).optimizer
    moments = [leaf for leaf in jax.tree.leaves(jax.jit(first_update)(optimizer)[0].optimizer) if leaf.shape == (1, 2)]
    np.testing.assert_allclose(moments, [[[1.5, 2]], [[9 / 4, 16 / 4]]])


def test_optax_cannot_map_a_warm_up_over_its_length():
    """If it ever can, `rate_at` should use it."""
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.vmap(lambda steps: optax.linear_schedule(0.0, 1.0, steps)(1))(jnp.array([2, 4]))


def test_the_state_has_the_structure_that_checkpoints_hold():
    state = Optimizer(0.1, warmup_steps=3, decay_steps=10).init(WEIGHTS).optimizer
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(state)]
    assert paths == ["0.count", "0.mu.params.weight", "0.nu.params.weight"]
