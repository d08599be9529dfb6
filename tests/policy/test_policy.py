"""Trunk-and-branch attention, the sampler and log-probabilities, against the plain computation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softrl_jax.models.precision import cast_matrices
from softrl_jax.policy import padding
from softrl_jax.policy.bins import in_bins
from softrl_jax.policy.distribution import Sampling, draw, shape_logits
from softrl_jax.policy.sampler import Prompts, sample
from softrl_jax.policy.scoring import FirstPass, Sequences, log_probs
from tests.support import flat, language_model_of, tiny_decoder

PROMPTS = [[1, 2, 3, 4, 5, 6, 0], [7], [0, 9, 3]]
COMPLETIONS = [[[1, 2, 3, 4, 5, 0], [0], [4, 4]], [[9], [3, 1, 0], [2, 2]], [[5, 6, 7, 8, 9, 10], [1], [0, 0, 0]]]
KEY = jax.random.key(0)


def plain_logits(model, variables, ids):
    """One row, with one causal mask: a second implementation that shares no code with the decoder."""
    params, config, steps = variables["params"], model.config, np.arange(len(ids))

    def norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * scale["weight"]

    x = params["embedding"][jnp.asarray(ids)]
    for index, layer in enumerate(config.layers):
        weights = jax.tree.map(lambda x, index=index: x[index], params["layers"])
        normed = norm(x, weights["attention_norm"])
        q, k, v = ((normed @ weights[name]["weight"].T).reshape(len(ids), -1, 4) for name in ("query", "key", "value"))
        turn = np.exp(1j * steps[:, None, None] * np.array(layer.rope))
        q, k = ((part[..., :2] + 1j * part[..., 2:]) * turn for part in (q, k))
        scores = jnp.einsum("qhd,khd->hqk", q, k.conj().repeat(2, 1)).real / 2
        back = steps[:, None] - steps
        attention = jax.nn.softmax(jnp.where((back >= 0) & (back < (layer.window or 99)), scores, -jnp.inf))
        x += jnp.einsum("hqk,khd->qhd", attention, v.repeat(2, 1)).reshape(len(ids), -1) @ weights["out"]["weight"].T
        gate, up = (norm(x, weights["mlp_norm"]) @ weights[name]["weight"].T for name in ("gate", "up"))
        x += (jax.nn.silu(gate) * up) @ weights["down"]["weight"].T
    return norm(x, params["final_norm"]) @ params["embedding"].T


def plain_log_probs(model, variables, prompt, completion, temperature=1.0):
    logits = plain_logits(model, variables, prompt + completion)[len(prompt) - 1 : -1]
    return jax.nn.log_softmax(logits / temperature)[np.arange(len(completion)), np.array(completion)]


def arrays(prompt_width=7, completion_width=6):
    completions = np.stack([padding.pad_right(group, 3, completion_width) for group in COMPLETIONS])
    return Prompts.repeated(padding.pad_left(PROMPTS, 3, prompt_width), 3), completions


def value_and_gradient(function, variables):
    def total(variables):
        values = function(variables)
        return (values * np.cos(np.arange(len(values)))).sum(), values

    (_, values), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(variables)
    return np.asarray(values), flat(gradient)


@functools.cache
def expected(depth):
    model, variables = tiny_decoder(depth=depth)
    pairs = [(prompt, row) for prompt, group in zip(PROMPTS, COMPLETIONS, strict=True) for row in group]
    ids = np.maximum(padding.pad_right([prompt + row for prompt, row in pairs], 9, 13), 0)  # Causality hides the end.
    rows, places = np.transpose(
        [(n, len(prompt) + t) for n, (prompt, row) in enumerate(pairs) for t in range(len(row))]
    )

    def score(variables):
        logits = jax.vmap(functools.partial(plain_logits, model, variables))(ids)
        return jax.nn.log_softmax(logits)[rows, places - 1, ids[rows, places]]

    return value_and_gradient(score, variables)


@pytest.mark.parametrize(
    ("depth", "variant"),
    [
        *((2, variant) for variant in ("shared", "forks", "extra padding", "bins", "remat and chunks", "bfloat16")),
        *((6, variant) for variant in ("bins", "remat and chunks", "bfloat16")),
    ],
)
def test_values_and_gradients_equal_the_row_by_row_ones(depth, variant):
    dtype = variant if variant == "bfloat16" else "float32"
    model, variables = tiny_decoder(remat=variant == "remat and chunks", dtype=dtype, depth=depth)
    limit = 150 if variant == "remat and chunks" else 10**6
    sequences = Sequences.unpacked(*(arrays(12, 9) if variant == "extra padding" else arrays()))
    mask = np.asarray(sequences.mask)

    def score(variables):
        if variant == "forks":
            first_pass = FirstPass.over(model, jax.lax.stop_gradient(variables), arrays()[0], 6)
            return log_probs(model, variables, sequences.continuing(first_pass), Sampling())[mask]
        if variant != "bins":
            return log_probs(model, variables, sequences, Sampling(), limit)[mask]
        passes, found = in_bins(language_model_of(model, None, 24).budget, PROMPTS, arrays()[1]), jnp.zeros((9, 6))
        assert len(passes) == 3
        for part in passes:
            found = found.at[part.sources].add(log_probs(model, variables, part.sequences, Sampling()))
        return found.reshape(mask.shape)[mask]

    for ours, plain in zip(value_and_gradient(score, variables), expected(depth), strict=True):
        assert np.linalg.norm(ours - plain) < (0.04 * depth if variant == "bfloat16" else 2e-5) * np.linalg.norm(plain)


@pytest.mark.parametrize(
    ("depth", "sampling"), [(6, Sampling(0.6)), (2, Sampling(0.8, top_p=0.7)), (2, Sampling(top_k=3))]
)
def test_sampler_and_loss_use_one_distribution(depth, sampling):
    (model, variables), prompts = tiny_decoder(depth=depth), arrays()[0]
    drawn = jax.jit(sample, static_argnums=(0, 3))(model, variables, prompts, 7, sampling, KEY)
    scored = jax.jit(log_probs, static_argnums=0)(model, variables, Sequences.unpacked(prompts, drawn.ids), sampling)
    np.testing.assert_allclose(drawn.log_probs, scored, atol=1e-4)
    ids = drawn.ids[0, 0].tolist()
    plain = jax.jit(lambda v: plain_log_probs(model, v, PROMPTS[0], ids, sampling.temperature))
    assert np.allclose(scored[0, 0], plain(variables), atol=1e-4) == (sampling.temperature == 0.6)


def test_truncation_by_hand():
    logits = jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05]))
    np.testing.assert_allclose(
        jax.nn.softmax(shape_logits(logits, Sampling(top_p=0.7))), [0.625, 0.375, 0, 0], atol=1e-6
    )
    assert np.isfinite(shape_logits(logits, Sampling(top_k=1), keep=jnp.array(3))).tolist() == [
        True,
        False,
        False,
        True,
    ]


def test_draws_follow_the_distribution_across_blocks():
    chances = np.full(600, 1e-9)
    chances[[3, 255, 256, 599]] = 0.1, 0.2, 0.3, 0.4
    tokens, log_prob = jax.jit(draw)(KEY, np.tile(np.log(chances), (8000, 1)), Sampling())
    np.testing.assert_allclose(np.bincount(tokens, minlength=600) / 8000, chances, atol=0.02)
    np.testing.assert_allclose(np.exp(log_prob), chances[tokens], rtol=1e-4)


def test_a_cast_copy_is_the_same_policy():
    model, variables = tiny_decoder(dtype="bfloat16")
    score = jax.jit(lambda v: log_probs(model, v, Sequences.unpacked(*arrays()), Sampling()))
    np.testing.assert_allclose(score(variables), score(cast_matrices(variables, "bfloat16")), atol=1e-6)


def test_greedy_takes_the_first_maximum_across_blocks():
    logits = np.full((3, 600), -5.0)
    logits[0, 599], logits[1, [256, 300, 512]], logits[2, 0] = -1, -1, -1
    assert draw(KEY, logits, Sampling(greedy=True))[0].tolist() == [599, 256, 0]


def test_memory_follows_the_chunk_at_a_large_vocabulary():
    model, variables = tiny_decoder(256_000)
    sequences = Sequences.unpacked(Prompts.repeated(np.ones((2, 4), int), 8), np.ones((2, 8, 64), int))

    def scratch_bytes(limit):
        gradient = jax.grad(lambda v, s: log_probs(model, v, s, Sampling(), limit).sum())
        return jax.jit(gradient).lower(variables, sequences).compile().memory_analysis().temp_size_in_bytes

    all_logits = 2 * 8 * 64 * 256_000 * 4
    assert scratch_bytes(2**22) < scratch_bytes(2**24) < all_logits / 3
