"""The entropy bonus, and the masking of truncated completions."""

import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.models.attention import PAD
from softrl_jax.objectives.grpo import Grpo, advantages
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.sampler import Completions, Prompts
from softrl_jax.policy.scoring import Sequences, log_probs, log_probs_and_entropies
from softrl_jax.training.grpo_terms import grpo_term
from softrl_jax.training.learner import Learner, Rollouts
from softrl_jax.training.optimizer import Optimizer
from tests.support import flat, language_model_of, tiny_decoder

PROMPT = np.array([[3, 1, 4]])


def test_the_bonus_is_the_entropy_of_the_whole_distribution_and_has_its_gradient():
    (model, variables), sampling = tiny_decoder(), Sampling(0.7)
    every_token = Sequences.unpacked(Prompts.repeated(PROMPT, 11), np.arange(11).reshape(1, 11, 1))
    sampled = Sequences.unpacked(Prompts.repeated(PROMPT, 2), np.array([[[5, PAD], [6, PAD]]]))
    learner = Learner(model, 2, Optimizer(0.1), Grpo(average="constant", entropy_coef=0.5), sampling)

    def entropy(variables):
        logs = log_probs(model, variables, every_token, sampling)
        return -(jnp.exp(logs) * logs).sum()

    def loss_when_tied(variables):
        return learner.loss(variables, learner.prepare(variables, Rollouts(sampled, np.zeros(2), np.ones((1, 2)))))

    expected, expected_gradient = jax.jit(jax.value_and_grad(entropy))(variables)
    (loss, metrics), gradient = jax.jit(jax.value_and_grad(loss_when_tied, has_aux=True))(variables)
    np.testing.assert_allclose([loss, metrics["entropy"]], [-0.5 * expected, expected], rtol=1e-5)
    np.testing.assert_allclose(flat(gradient), -0.5 * flat(expected_gradient), atol=1e-5)


def test_a_truncated_distribution_has_a_finite_entropy_and_gradient_in_chunks():
    (model, variables), sampling = tiny_decoder(), Sampling(top_k=2)
    sequences = Sequences.unpacked(Prompts.repeated(PROMPT, 2), np.array([[[5, 2], [6, PAD]]]))

    def total(variables):
        entropies = log_probs_and_entropies(model, variables, sequences, sampling, max_logits=20)[1]
        return entropies.sum(), entropies

    gradient, entropies = jax.jit(jax.grad(total, has_aux=True))(variables)
    assert entropies[0, 1, 1] == 0 and (entropies[sequences.mask] > 0).all() and entropies.max() <= np.log(3)
    assert np.isfinite(flat(gradient)).all()


def test_a_masked_completion_moves_the_baseline_but_is_neither_in_the_loss_nor_in_its_denominator():
    ids, rewards = np.array([[[5, 2, 2], [6, 0, PAD], [0, PAD, PAD]]]), np.array([[4.0, 1.0, 0.0]])
    learner = Learner(tiny_decoder()[0], 3, Optimizer(0.1), Grpo(), Sampling())
    step = language_model_of(learner.model, None), learner, PROMPT.tolist(), Completions(ids, np.zeros(ids.shape))
    (batch,) = grpo_term(*step, rewards, masked=np.array([[True, False, False]])).passes
    np.testing.assert_allclose(batch.advantages[:, 1:], advantages(rewards)[:, 1:], rtol=1e-6)
    np.testing.assert_allclose(batch.weights.sum(-1), [[0, 2 / 3, 1 / 3]], rtol=1e-6)
    assert not grpo_term(*step, rewards, masked=np.ones((1, 3), bool)).passes
