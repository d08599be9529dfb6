"""The update, and the text step around it."""

import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softrl_jax.data.examples import Example
from softrl_jax.models.attention import PAD
from softrl_jax.models.precision import snapshot
from softrl_jax.objectives.grpo import Grpo
from softrl_jax.policy.bins import in_bins
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.chat import Chat, Reply
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.sampler import Completions, Prompts
from softrl_jax.policy.scoring import Sequences
from softrl_jax.runtime.mesh import build_sharded, make_mesh
from softrl_jax.training.grpo_terms import grpo_term
from softrl_jax.training.learner import Fixed, Learner, Rollouts
from softrl_jax.training.optimizer import Optimizer, gradient_of, sum_over_micro_batches
from softrl_jax.training.passes import Term, Updater
from softrl_jax.training.text_steps import GroupSampler, Rewarded, TextStep
from tests.support import adapter_for, flat, language_model_of, tiny_decoder


def test_micro_batches_of_uneven_lengths_give_one_gradient():
    (model, variables), rng = tiny_decoder(), np.random.default_rng(0)
    ids = np.where(np.arange(6) < rng.integers(1, 7, (4, 3, 1)), rng.integers(11, size=(4, 3, 6)), PAD)
    sequences = Sequences.unpacked(Prompts.repeated(rng.integers(11, size=(4, 5)), 3), ids)
    rewards = np.where(np.eye(4, 3), np.nan, rng.random((4, 3)))

    def gradient(count):
        learner = Learner(model, 6, Optimizer(0.1, micro_batches=count), Grpo(beta=0.1), Sampling())
        reference = learner.score_reference(Fixed({}, tiny_decoder(seed=1)[1]), sequences)
        batch = learner.prepare(variables, Rollouts(sequences, np.zeros(ids.shape), rewards, reference))
        return sum_over_micro_batches(lambda part: gradient_of(learner.loss, variables, part)[0], batch, count)

    whole, *split = (flat(jax.jit(gradient, static_argnums=0)(count)) for count in (1, 2, 4))
    assert np.abs(whole).max() > 0.01
    np.testing.assert_allclose(split, [whole, whole], atol=1e-5)


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_the_update_does_not_depend_on_the_token_budget(average):
    (model, variables), rng = tiny_decoder(), np.random.default_rng(0)
    ids = np.where(np.arange(6) < rng.integers(1, 7, (3, 5, 1)), rng.integers(11, size=(3, 5, 6)), PAD)
    prompts, rewards = (
        rng.integers(11, size=(3, 5)).tolist(),
        np.where(np.eye(3, 5), np.nan, rng.random((3, 5))),
    )
    learner = Learner(model, 6, Optimizer(0.1), Grpo(beta=0.1, average=average), Sampling())
    completions, reference = Completions(ids, np.zeros(ids.shape, np.float32)), -rng.random(ids.shape, np.float32)

    def in_passes_of(budget):
        lm = language_model_of(model, None, budget)
        scored = [(part, part.arranged(reference)) for part in in_bins(lm.budget, prompts, ids)]
        moments, metrics = first_moments(lm, learner, variables, prompts, completions, rewards, scored)
        return len(scored), np.append(moments, [metrics[name] for name in sorted(metrics)])

    (one, whole), (several, divided) = map(in_passes_of, (1000, 22))
    assert (one, several) == (1, 4) and np.abs(whole[:-9]).max() > 1e-3
    np.testing.assert_allclose(divided, whole, atol=1e-5)


def first_moments(lm, learner, variables, *arguments):
    """They are a tenth of the gradient."""
    state = build_sharded(lm.mesh, learner.optimizer.init, variables)
    terms = [grpo_term(lm, learner, *arguments), Term(None, [], name="empty")]
    state, metrics = Updater(lm, learner.optimizer, {}, state)(state, terms, 0)
    return flat(state.optimizer[0].mu), metrics


def test_completions_with_no_advantage_are_left_out_and_the_gradient_stays():
    (model, variables), rng = tiny_decoder(), np.random.default_rng(0)
    ids = np.where(np.arange(6) < rng.integers(1, 7, (3, 3, 1)), rng.integers(11, size=(3, 3, 6)), PAD)
    lm, learner = language_model_of(model, None), Learner(model, 6, Optimizer(0.1), Grpo(), Sampling())
    prompts, completions = rng.integers(11, size=(3, 5)).tolist(), Completions(ids, np.zeros(ids.shape, np.float32))
    rewards = np.array([[1, 1, 1], [0, 1, 2], [np.nan, 0, 5]])

    def tokens(learner):
        return grpo_term(lm, learner, prompts, completions, rewards).passes[0].sequences.mask.sum()

    lengths = (ids != PAD).sum(-1)
    assert tokens(learner) == lengths[1, [0, 2]].sum() + lengths[2, 1:].sum()
    assert tokens(learner.replace(grpo=Grpo(entropy_coef=0.1))) == lengths.sum()
    assert tokens(learner.replace(policy_loss=lambda *_: 0)) == lengths.sum()
    everything = [(part, None) for part in in_bins(lm.budget, prompts, ids)]
    whole, _ = first_moments(lm, learner, variables, prompts, completions, rewards, everything)
    np.testing.assert_allclose(
        first_moments(lm, learner, variables, prompts, completions, rewards)[0], whole, atol=1e-7
    )
    moments, metrics = first_moments(lm, learner, variables, prompts, completions, np.ones((3, 3)))
    assert np.abs(whole).max() > 1e-3 and not moments.any() and metrics == {"loss": 0, "grad_norm": 0, "empty": 0}


def test_entropy_and_kl_are_means_over_tokens_however_the_loss_averages():
    (model, variables), rng = tiny_decoder(), np.random.default_rng(0)
    ids = np.where(np.arange(6) < rng.integers(1, 7, (2, 3, 1)), rng.integers(11, size=(2, 3, 6)), PAD)
    sequences = Sequences.unpacked(Prompts.repeated(rng.integers(11, size=(2, 5)), 3), ids)
    learner = Learner(model, 50, Optimizer(0.1), Grpo(), Sampling())
    own, reference = (np.asarray(learner.score(x, sequences)) for x in (variables, tiny_decoder(seed=1)[1]))
    gap = (reference - own)[ids != PAD]
    for average in ("token", "sequence", "constant"):
        learner = learner.replace(grpo=Grpo(beta=0.1, average=average))
        batch = learner.prepare(variables, Rollouts(sequences, own, rng.random((2, 3)), reference))
        metrics = learner.loss(variables, batch)[1]
        expected = [-own[ids != PAD].mean(), (np.exp(gap) - gap - 1).mean()]
        np.testing.assert_allclose([metrics["entropy"], metrics["kl"]], expected, rtol=1e-4)


class Silent(Chat):
    def replies(self, prompt, completions):
        return [Reply(row.tolist(), "", "", False) for row in completions]


def steps(model, frozen, trainable, count, reward, learning_rate=0.1, **fields):
    """Each step's samples and metrics."""
    mesh, seen, history = make_mesh(), [], []
    learner = Learner(model, 4, Optimizer(learning_rate), Grpo(beta=0.01), Sampling(), **fields)
    state = build_sharded(mesh, learner.optimizer.init, trainable)
    fixed = Fixed(frozen, snapshot(state.trainable, model.dtype))

    def judge(samples):
        seen.append(np.array([[reply.ids for reply in group] for group in samples.replies]))
        return Rewarded(reward(seen[-1]), {})

    sampler = GroupSampler(language_model_of(model, Silent(None, ())), learner, [Example("", None, ids=[1, 2])], 8)
    step = TextStep(
        sampler, fixed, lambda _: np.zeros(4, int), 0, SimpleNamespace(preview=lambda *_: None, reward=judge)
    )
    for index in range(count):
        state, metrics = step(state, index, index + 1)
        history.append(metrics)
    return seen, history


def threes(ids):
    return (ids == 3).mean(-1)


def test_in_bfloat16_the_gap_is_logged_nothing_clips_and_samples_follow_the_new_weights():
    model, variables = tiny_decoder(dtype="bfloat16")
    seen, history = steps(model, {}, variables, 8, threes)
    assert abs(history[0]["kl"]) < 1e-6 < history[1]["kl"]
    assert all(metrics["clipped"] == 0 and metrics["sampler_gap"] < 0.05 for metrics in history)
    assert threes(seen[0]).mean() < 0.3 and threes(seen[-1]).mean() > 0.7


def test_further_updates_on_a_batch_are_clipped():
    model, variables = tiny_decoder()
    assert steps(model, {}, variables, 1, threes, updates_per_batch=3)[1][0]["clipped"] > 0


def test_from_a_trained_adapter_the_kl_starts_at_zero():
    model, base = tiny_decoder()
    adapter = jax.tree.map(lambda x: x + 0.2, adapter_for(model.config, 2).initial(base["params"], jax.random.key(0)))
    history = steps(model, base, {"lora": adapter}, 2, lambda ids: ids.mean(-1))[1]
    assert history[0]["kl"] == pytest.approx(0, abs=1e-6) and history[1]["kl"] > 1e-4


def test_a_uniform_model_differs_across_rows_and_steps_and_compiles_once(caplog, monkeypatch):
    monkeypatch.setattr(Budget, "repays_a_program", lambda self, tokens: tokens > 1000)  # The update compiles ahead.
    model, variables = tiny_decoder(vocab_size=1000)
    caplog.set_level(logging.DEBUG, "jax._src.dispatch")
    seen, _ = steps(model, {}, jax.tree.map(np.zeros_like, variables), 3, threes, learning_rate=0.0)
    assert len(np.unique(np.reshape(seen, (-1, 4)), axis=0)) == 3 * 4 * 8
    for program in ("gradient", "apply", "decode", "prefill", "log_probs"):
        assert caplog.text.count(f"Finished XLA compilation of jit({program})") == 1


def test_a_reward_for_each_move_credits_only_its_own_tokens():
    model, _ = tiny_decoder()
    learner = Learner(model, 4, Optimizer(0.0), Grpo(scale="none"), Sampling())
    rewards = np.array([[[1, 0], [0, 0], [np.nan, 3]]])  # Three answers of two moves.
    advantage, weights, _ = learner.weigh(rewards, np.ones((1, 3, 4), bool))
    zeros = jnp.zeros((1, 3, 4))
    gradient = jax.grad(lambda x: learner._policy_loss(x, zeros, None, advantage, weights)[0])(zeros)
    np.testing.assert_allclose(-10 * gradient[0], np.repeat([[0.5, -1], [-0.5, -1], [0, 2]], 2, -1), atol=1e-6)
