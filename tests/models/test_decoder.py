"""The decoder under JAX's transformations."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softrl_jax.models.attention import Tree
from tests.support import ROOT, flat, tiny_decoder

TREE = Tree.from_ids(np.array([[1, 2, 3], [-1, 4, 5]]), np.array([[[6, 7], [8, -1]], [[9, 1], [2, 3]]]))


def loss_of(model):
    def loss(variables):
        hidden, _ = model.hidden(variables, TREE)
        return jax.nn.log_softmax(model.logits(variables, hidden))[..., 0].mean()

    return loss


@pytest.mark.parametrize(("dtype", "remat", "tolerance"), [("float32", False, 1e-4), ("bfloat16", True, 0.05)])
def test_forward_mode_agrees_with_reverse_mode(dtype, remat, tolerance):
    model, variables = tiny_decoder(dtype=dtype, remat=remat)
    loss = loss_of(model)
    gradient = jax.jit(jax.grad(loss))(variables)

    def along_gradient(length):
        return loss(jax.tree.map(lambda weight, change: weight + length[0] * change, variables, gradient))

    slopes = jax.jit(jax.jacfwd(along_gradient))(np.zeros(2, np.float32))
    np.testing.assert_allclose(slopes, [np.square(flat(gradient)).sum(), 0], rtol=tolerance)


def test_a_hessian_vector_product_equals_a_difference_of_gradients():
    model, variables = tiny_decoder()
    direction = tiny_decoder(seed=1)[1]
    curved = jax.jit(lambda at: jax.jvp(jax.grad(loss_of(model)), (at,), (direction,)))

    def gradient_at(length):
        return flat(curved(jax.tree.map(lambda weight, change: weight + length * change, variables, direction))[0])

    expected = (gradient_at(1e-3) - gradient_at(-1e-3)) / 2e-3
    assert np.linalg.norm(flat(curved(variables)[1]) - expected) < 0.01 * np.linalg.norm(expected)


def compare_sharded_members_with_one():
    from softrl_jax.runtime.mesh import batch_sharding, make_mesh, weight_shardings

    model, variables = tiny_decoder(dtype="bfloat16")
    mesh = make_mesh(fsdp=2, sweep=2)

    def derivatives(model, variables):
        return jax.jvp(jax.value_and_grad(loss_of(model)), (variables,), (variables,))

    members = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), variables)
    members = jax.device_put(members, weight_shardings(mesh, members, stacked=True))
    sharded = model.clone(activation_sharding=batch_sharding(mesh))
    found = jax.jit(jax.vmap(lambda member: derivatives(sharded, member), spmd_axis_name="sweep"))(members)
    expected = flat(jax.jit(derivatives, static_argnums=0)(model, variables))
    print(np.linalg.norm(flat(jax.tree.map(lambda x: x[0], found)) - expected) / np.linalg.norm(expected))


@pytest.mark.slow
def test_both_modes_work_on_a_sweep_over_several_devices(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    code = f"import {__name__} as tests; tests.compare_sharded_members_with_one()"
    assert float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < 0.05
