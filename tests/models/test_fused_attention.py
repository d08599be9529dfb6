"""Each fused form of attention against the plain one.

On a CPU the kernels are emulated. `pytest --noconftest` on this file runs the real one on a TPU or GPU.
"""

import functools
import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from softrl_jax.errors import UserError
from softrl_jax.models.attention import PAD, Span, Tree
from softrl_jax.models.config import LayerConfig, ModelConfig
from softrl_jax.models.decoder import Decoder
from softrl_jax.models.fused import blockwise, cudnn, splash
from softrl_jax.models.fused.switch import Attention, Window, platform_of
from softrl_jax.models.fused.tokens import Tokens, in_blocks
from softrl_jax.runtime.mesh import AXES, batch_sharding, make_mesh, weight_shardings
from tests.support import ROOT, flat, tiny_decoder

FUSED = ("blockwise", "splash", "cudnn")
# Small blocks, so that small trees have many.
EMULATED = {
    "blockwise": functools.partial(blockwise.attend, block=48),
    "splash": functools.partial(splash.attend, interpret=True, block=128),
    "cudnn": functools.partial(cudnn.attend, implementation="xla", queries=64),
}


def packed_tree(length, rows, width, seed=0):
    """Four trunks: padded on the left, on both sides, wholly, and not at all. Rows hold up to three branches."""
    rng = np.random.default_rng(seed)
    index = np.arange(length)
    real = np.stack([index >= length // 3, (index >= 2) & (index < length // 2), index < 0, index >= 0]).astype(
        np.int32
    )
    segments = np.zeros((4, rows, width), np.int32)
    positions = np.zeros_like(segments)
    for trunk, row in np.ndindex(4, rows):
        cuts = (0, width) if (trunk, row) == (3, 0) else np.sort(rng.integers(0, width + 1, 4))
        for segment, (start, stop) in zip(rng.permutation(3) + 1, itertools.pairwise(cuts), strict=False):
            segments[trunk, row, start:stop] = segment
            positions[trunk, row, start:stop] = real[trunk].sum() + np.arange(stop - start)

    def span(positions, segments):
        return Span(np.where(segments > 0, rng.integers(0, 11, segments.shape), PAD), positions, segments)

    return Tree(span(real.cumsum(-1) - real, real), span(positions, segments))


def random_qkv(tree, kv_heads=2, group=2, channels=5, dtype="float32"):
    rng = np.random.default_rng(0)
    trunks, rows, width = tree.branches.ids.shape
    lead = (trunks, tree.trunk.ids.shape[1] + rows * width, kv_heads)
    q = rng.normal(0, 2 / channels**0.5, (*lead, group, channels))
    return [x.astype(jnp.dtype(dtype)) for x in (q, *rng.normal(size=(2, *lead, channels)))]


def values_and_gradients(attend, tree, q, k, v):
    """The outputs of real tokens, and the gradients of q, k and v."""

    def real_outputs(*qkv):
        out = attend(tree, *qkv).astype(jnp.float32)
        return out * (tree.flat().segments[:, -out.shape[1] :, None, None, None] > 0)  # A NaN survives this.

    out, pull_back = jax.vjp(real_outputs, q, k, v)
    return out, *pull_back(jnp.cos(3 * out + 1))


def results(attend, *inputs):
    return jax.jit(functools.partial(values_and_gradients, attend))(*inputs)


def through(attention, window, with_trunk=True):
    return lambda tree, q, k, v: attention(tree, q, k, v, None, Window((window,), 0), with_trunk)[0]


def assert_close(found, expected, tolerance):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        one, other = np.asarray(one, np.float32), np.asarray(other, np.float32)
        assert one.shape == other.shape
        assert np.abs(one - other).max() <= tolerance * np.abs(other).max()


CASES = {
    "no window": ((150, 3, 90), None, False),
    "a window across the fork": ((150, 2, 140), 37, True),
    "short rows, and a trunk that is mostly out of sight": ((300, 7, 9), 20, False),
}


@functools.cache
def plain_results(case):
    shape, window, with_trunk = CASES[case]
    tree = packed_tree(*shape)
    return results(through(Attention("plain"), window, with_trunk), tree, *random_qkv(tree))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", FUSED)
def test_values_and_gradients_equal_the_plain_ones(form, case):
    shape, window, with_trunk = CASES[case]
    tree = packed_tree(*shape)

    def attend(tree, q, k, v):
        return EMULATED[form](tree, q if with_trunk else tree.branch_part(q), k, v, window)

    with jax.default_matmul_precision("highest"):
        assert_close(results(attend, tree, *random_qkv(tree)), plain_results(case), 3e-5)


@pytest.mark.parametrize("channels", [20, 128])
@pytest.mark.parametrize(("window", "with_trunk"), [(None, True), (300, True), (300, False)])
@pytest.mark.parametrize("shape", [(701, 2, 2500), (1500, 9, 31)])
def test_the_accelerators_own_kernel_equals_the_plain_form(shape, window, with_trunk, channels):
    platform = platform_of(jax.devices()[0])
    if platform == "cpu":
        pytest.skip("needs a TPU or GPU, and --noconftest")
    tree = packed_tree(*shape)
    inputs = tree, *random_qkv(tree, channels=channels, dtype="bfloat16")
    found, expected = (
        results(through(Attention(choice, platform), window, with_trunk), *inputs) for choice in ("auto", "plain")
    )
    assert_close(found, expected, 0.05)


def loss_and_caches(model, tree, variables):
    hidden, caches = model.hidden(variables, tree)
    real = tree.branch_part(tree.flat().segments) > 0
    return (jax.nn.log_softmax(model.logits(variables, hidden))[..., 0] * real).mean(), caches


def test_a_decoder_gives_the_plain_gradients_and_caches_under_remat():
    model, variables = tiny_decoder(dtype="bfloat16", remat=True)
    tree = Tree.from_ids(np.arange(9)[None], np.array([[[1, 2, 3], [4, 5, 6]]]))
    gradient = jax.jit(jax.grad(loss_and_caches, 2, has_aux=True), static_argnums=0)
    found, caches = gradient(model.clone(attention="blockwise"), tree, variables)
    expected, expected_caches = gradient(model, tree, variables)
    assert np.linalg.norm(flat(found) - flat(expected)) < 0.05 * np.linalg.norm(flat(expected))
    assert_close(caches, expected_caches, 0.05)


def test_blockwise_has_forward_mode_and_second_derivatives():
    tree = packed_tree(60, 2, 20)
    qkv = tuple(random_qkv(tree))

    def derivatives(attend):
        return jax.jit(lambda: jax.jvp(functools.partial(values_and_gradients, attend, tree), qkv, qkv))()

    found = derivatives(functools.partial(EMULATED["blockwise"], window=30))
    assert_close(found, derivatives(through(Attention("plain"), 30)), 1e-4)


@pytest.mark.parametrize("window", [None, 1, 7, 40])
@pytest.mark.parametrize("shape", [(50, 3, 21), (13, 9, 3), (64, 2, 32)])
def test_no_tile_is_skipped_that_holds_a_visible_key(shape, window):
    tokens = jax.jit(Tokens.of)(packed_tree(*shape))
    tokens = Tokens(*(np.pad(x, [(0, 0), (0, 128 - x.shape[1])]) for x in tokens))
    seen = tokens.see(tokens, window).reshape(4, 16, 8, 16, 8).any((2, 4))
    blocks = Tokens(*(in_blocks(x, 8) for x in tokens))
    needed = np.asarray(jax.jit(blockwise.needed_tiles, static_argnums=2)(blocks, blocks, window))
    assert needed[seen.any(0)].all()
    assert needed.mean() < 0.5

    geometry = splash.Geometry(*shape, window)
    ranges = [range(start, start + 8) for start in range(0, 128, 8)]
    visited = np.array([[geometry.may_see(queries, keys) for keys in ranges] for queries in ranges])
    assert visited[seen[[0, 2, 3]].any(0)].all()  # Trunk 1 has padding at its end, which `attend` moves first.
    assert visited.mean() < 0.5


def test_splash_tells_an_index_from_an_offset_when_they_fill_the_integer():
    geometry = splash.Geometry(trunk=2**17, rows=8, width=2**14)
    assert geometry.fits
    last = geometry.length - 1
    code = jnp.int32(last) | (jnp.int32(2**14 - 1) << geometry.index_bits)
    keys = jnp.array([0, 2**17, last - 2**14, last - 2**14 + 1, last, last + 1])
    assert geometry.sees(code, keys).tolist() == [True, False, False, True, True, False]


@pytest.mark.parametrize(
    ("choice", "platform", "shape", "head_dim", "dtype", "form"),
    [
        ("auto", "tpu", (512, 8, 512), 128, "bfloat16", "plain"),
        ("auto", "tpu", (512, 8, 513), 256, "bfloat16", "splash"),
        ("auto", "tpu", (512, 8, 1024), 128, "float32", "blockwise"),
        ("auto", "tpu", (512, 8, 32768), 128, "bfloat16", "blockwise"),
        ("auto", "cuda", (512, 8, 1024), 128, "bfloat16", "cudnn"),
        ("auto", "cuda", (512, 8, 1024), 256, "bfloat16", "blockwise"),
        ("cudnn", "cuda", (512, 8, 1024), 128, "float32", "blockwise"),
        ("auto", "gpu", (512, 8, 1024), 128, "bfloat16", "blockwise"),
        ("auto", "cpu", (512, 8, 1024), 128, "bfloat16", "blockwise"),
        ("plain", "tpu", (512, 8, 1024), 128, "bfloat16", "plain"),
    ],
)
def test_the_form_follows_from_platform_shape_and_dtype(choice, platform, shape, head_dim, dtype, form):
    assert Attention(choice, platform).form(*shape, head_dim, dtype) == form


@pytest.mark.parametrize(
    ("capability", "platform"), [("7.5", "gpu"), ("8.0", "cuda"), ("12.0", "cuda"), ("gfx942", "gpu")]
)
def test_only_recent_nvidia_gpus_use_cudnn(capability, platform):
    assert platform_of(SimpleNamespace(platform="gpu", compute_capability=capability)) == platform


def test_an_unknown_form_is_refused():
    with pytest.raises(UserError, match="'flash'.*blockwise"):
        Attention("flash")


def abstract_mesh(fsdp, tensor):
    return AbstractMesh((1, 1, fsdp, tensor), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def abstract_tree(trunks, length, rows, width, sharding=None):
    def span(*shape):
        return Span(*[jax.ShapeDtypeStruct((trunks, *shape), jnp.int32, sharding=sharding)] * 3)

    return Tree(span(length), span(rows, width))


def test_blockwise_memory_is_linear_in_length_and_within_its_estimate():
    config = ModelConfig(11, 64, 64, 4, 2, 32, (LayerConfig(),), 2**18)
    attention = Attention("blockwise")
    needs = []
    for length in (2**15, 2**17):
        q, k = (jax.ShapeDtypeStruct((1, length + 256, 2, *shape), jnp.bfloat16) for shape in ((2, 32), (32,)))
        gradient = jax.jit(functools.partial(values_and_gradients, through(attention, None)))
        needs.append(gradient.lower(abstract_tree(1, length, 8, 32), q, k, k).compile().memory_analysis())
        assert needs[-1].temp_size_in_bytes < attention.scratch_bytes(config, "bfloat16", length, 8, 32) * q.shape[1]
    assert needs[1].temp_size_in_bytes < 4.1 * needs[0].temp_size_in_bytes


@pytest.mark.parametrize("form", ["plain", *FUSED])
def test_splitting_heads_among_devices_shrinks_the_estimate(form):
    config = ModelConfig(11, 64, 64, 32, 8, 128, (LayerConfig(),), 8192)
    whole, split = (
        Attention(form, sharding=batch_sharding(abstract_mesh(1, tensor))).scratch_bytes(
            config, "bfloat16", 2048, 8, 4096
        )
        for tensor in (1, 4)
    )
    assert whole / 4 - 1 <= split < whole / 3


@pytest.mark.parametrize(("fsdp", "tensor"), [(16, 4), (64, 1)])
def test_splash_lowers_for_64_tpus_with_a_gradient(fsdp, tensor):
    mesh = abstract_mesh(fsdp, tensor)
    config = ModelConfig(256, 256, 256, 8, 4, 128, (LayerConfig(1024), LayerConfig()), 8192)
    model = Decoder(config, remat=True, activation_sharding=batch_sharding(mesh), platform="tpu")
    shapes = jax.eval_shape(model.random_variables, jax.random.key(0))
    variables = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, weight_shardings(mesh, shapes))
    gradient = jax.jit(jax.grad(lambda variables, tree: loss_and_caches(model, tree, variables)[0]))
    traced = gradient.trace(variables, abstract_tree(64, 511, 8, 1024, batch_sharding(mesh)))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "num_partitions = 64" in text
    assert set(re.findall(r"splash_mha_(fwd|dq|dkv)", text)) == {"fwd", "dq", "dkv"}


def compare_sharded_with_plain():
    """Two sweep members, 2 x 2 devices each."""
    mesh = make_mesh(fsdp=2, tensor=2, sweep=2)
    tree = packed_tree(20, 2, 9)
    qkv = random_qkv(tree, dtype="bfloat16")
    expected = results(through(Attention("plain"), 7), tree, *qkv)
    members = jax.tree.map(lambda x: np.stack([x[::-1], x]), (tree, *qkv))
    by_head = NamedSharding(mesh, PartitionSpec("sweep", "fsdp", None, "tensor"))
    members = jax.device_put(members, (batch_sharding(mesh, "sweep"), by_head, by_head, by_head))
    for form in FUSED:
        attend = through(Attention(form, sharding=batch_sharding(mesh)), 7)
        mapped = jax.vmap(functools.partial(values_and_gradients, attend), spmd_axis_name="sweep")
        compiled = jax.jit(mapped).lower(*members).compile()
        assert not re.findall("all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text()), form
        assert_close([np.asarray(x)[1] for x in compiled(*members)], expected, 0.05)

    # Neither the trunks nor the heads divide among the devices.
    tree = jax.tree.map(lambda x: x[:3], tree)
    inputs = tree, *random_qkv(tree, kv_heads=3, group=3)
    found = results(through(Attention("blockwise", sharding=batch_sharding(mesh)), 7), *inputs)
    assert_close(found, results(through(Attention("plain"), 7), *inputs), 3e-5)


def test_each_form_runs_on_its_own_trunks_and_heads_with_no_collective(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    code = f"import {__name__} as tests; tests.compare_sharded_with_plain()"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
