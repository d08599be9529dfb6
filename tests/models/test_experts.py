"""The grouped product equals a pass of every token through every expert, and costs only what the chosen ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from softrl_jax.models import experts, sizes
from softrl_jax.models.attention import PAD, Tree
from softrl_jax.models.block import Block
from softrl_jax.models.config import Experts, LayerConfig, ModelConfig
from softrl_jax.models.decoder import Decoder
from softrl_jax.training.optimizer import Optimizer
from tests.support import adapter_for

IDS = np.random.default_rng(0).integers(0, 11, (2, 24))


def mixture(layers=1, count=5, used=2, width=16, dtype="float32"):
    kinds = (LayerConfig(None, (1.0, 0.1)),) * layers
    model = Decoder(ModelConfig(11, width, width, 2, 1, 4, kinds, 512, experts=Experts(count, used, False)), dtype)
    rng, shapes = np.random.default_rng(0), jax.eval_shape(model.random_variables, jax.random.key(0))
    return model, jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("float32"), shapes)


def hidden(model, variables, ids=IDS):
    return model.hidden(variables, Tree.from_ids(ids[:, :3], ids[:, None, 3:]))[0]


def gradient_of(model, ids=IDS):
    return jax.jit(jax.value_and_grad(lambda variables: jnp.sin(hidden(model, variables, ids)).sum()))


def dense_mixture(block, x, config):
    router, gate, up, down = (block.variables["params"][name]["weight"] for name in ("router", "gate", "up", "down"))
    shares = jax.nn.softmax(x @ router.T)
    shares = jnp.where(shares >= jnp.sort(shares)[..., -config.used, None], shares, 0)
    inner = jax.nn.silu(jnp.einsum("bni,eoi->bneo", x, gate)) * jnp.einsum("bni,eoi->bneo", x, up)
    return jnp.einsum("bne,bnei,eoi->bno", shares, inner, down)


def test_values_and_gradients_equal_those_of_a_dense_pass(monkeypatch):
    model, variables = mixture(layers=5)
    grouped = gradient_of(model)(variables)
    monkeypatch.setattr(Block, "_mixture", dense_mixture)
    dense = gradient_of(model.clone(attention="plain"))(variables)  # Another setting, so that it is traced again.
    assert not np.array_equal(*(found[1]["params"]["embedding"] for found in (grouped, dense)))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-3, rtol=1e-3), grouped, dense)


@given(st.data())
def test_there_are_tiles_for_any_routing(data):
    count, tokens = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 300))
    used, skew = data.draw(st.integers(1, count)), data.draw(st.sampled_from([0, 0.05, 10]))
    scores = np.random.default_rng(0).random((tokens, count)) + skew * np.arange(count)
    tiles, size = experts.tiling(Experts(count, used, False), tokens)
    needed = np.ceil(np.bincount(np.argsort(-scores)[:, :used].ravel()) / size).sum()
    assert needed <= tiles <= experts.MOST_TILES_PER_EXPERT * count


def test_padding_and_other_rows_change_nothing():
    model, variables = mixture()
    padded = np.full((3, 64), PAD)  # Its padding all goes to the same experts.
    padded[0, :24], padded[1, :24] = IDS[0], 7
    run = jax.jit(lambda ids: hidden(model, variables, ids))
    np.testing.assert_allclose(run(padded)[0, :21], run(IDS)[0], atol=1e-5)


def test_the_work_follows_the_experts_that_are_used():
    def flops(count, used):
        model, variables = mixture(count=count, used=used, width=128)
        return gradient_of(model, np.ones((64, 35), int)).lower(variables).cost_analysis()["flops"]

    few = flops(8, 2)
    assert flops(64, 2) < 1.3 * few
    assert flops(64, 8) > 3 * few


def test_the_counts_are_those_of_the_arrays():
    model, variables = mixture(layers=2)
    adapter = adapter_for(model.config, 3)
    arrays = jax.eval_shape(adapter.initial, variables["params"], jax.random.key(0))
    norms = 5 * model.config.width
    assert sizes.parameters(model.config) == sum(x.size for x in jax.tree.leaves(variables)) - norms
    assert sizes.adapter_parameters(model.config, 3, adapter.sizes) == sum(x.size for x in jax.tree.leaves(arrays))


def test_muon_treats_each_expert_as_a_matrix_of_its_own():
    weights = {"params": {"layers": {"up": {"weight": np.zeros((1, 3, 8, 16), "float32")}}}}
    noise = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")
    gradients = jax.tree.map(lambda x: np.array([[noise, 100 * noise, 0 * noise]]), weights)
    optimizer = Optimizer(1.0, name="muon")
    state = jax.jit(lambda: optimizer.apply(optimizer.init(weights), gradients, 0)[0])()
    rare, common, unused = state.trainable["params"]["layers"]["up"]["weight"][0]
    np.testing.assert_allclose(rare, common, atol=1e-3)
    assert np.sqrt(np.square(common).mean()) == pytest.approx(0.2, rel=0.3) and not unused.any()
