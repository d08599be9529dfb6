"""A verifier's warm-up: supervised training on gold labels, since small models are poor verifiers as they come."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Variables
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.models.sizes import parameters
from softrl_jax.policy.language_model import narrowed
from softrl_jax.policy.loading import language_model
from softrl_jax.rewards.base import Scorer, Setup
from softrl_jax.rewards.checklist import ChecklistReward
from softrl_jax.runtime.digests import digest_of_files
from softrl_jax.sverl.terms import VerifierLoss, direct_term
from softrl_jax.training import reuse
from softrl_jax.training.batches import shuffled_batches
from softrl_jax.training.keys import step_seed
from softrl_jax.training.learner import first_state
from softrl_jax.training.loop import Phase
from softrl_jax.training.passes import Term
from softrl_jax.training.policy import Policy, training_memory
from softrl_jax.training.settings import SupervisedSettings
from softrl_jax.training.supervised import imitation_term, supervised_steps
from softrl_jax.verifiers.gold import Gold, balanced_weights
from softrl_jax.verifiers.judges import InProcessJudge, LocalJudge
from softrl_jax.verifiers.local_verifier import LocalVerifier


@dataclass(frozen=True, eq=False, kw_only=True)
class WarmedUpChecklist(ChecklistReward):
    """A checklist judged by a local model, or by a copy of the policy, that is warmed up and then frozen."""

    warmup: SupervisedSettings
    shared: bool = False  # The policy starts from the warmed-up weights too.
    depth: int = 0  # The verifier keeps only so many of the model's first layers. With 0, it keeps all.

    def local_architecture(self, policy: ModelConfig) -> ModelConfig:
        return verifier_architecture(super().local_architecture(policy), self.depth)

    def start(self, setup: Setup) -> Scorer:
        judge = self.judge
        model = setup.policy
        assert isinstance(judge, LocalJudge)
        parts = self.gold_parts(setup, trains=bool(self.warmup.steps))
        if judge.model:
            model = _own_model(judge.model, setup)
        elif not self.shared:
            model = dataclasses.replace(model, trainable=jax.tree.map(jnp.copy, model.trainable))
        if self.depth:
            model = model.first_layers(self.depth)
        if (gold := self.as_judged(parts.training)) and self.warmup.steps:
            model.trainable = warmed_up(setup, judge, model, self.warmup, gold, self.shared)
        verifier = LocalVerifier(judge, model.lm, model.frozen | narrowed(model.lm.model, model.trainable))
        return self.scorer(setup, lambda variables: verifier, parts.held_out)


def verifier_architecture(whole: ModelConfig, depth: int) -> ModelConfig:
    if depth > len(whole.layers):
        raise UserError(f"warmup.depth is {depth}, but the verifier's model has {len(whole.layers)} layers")
    return whole.first_layers(depth) if depth else whole


def _own_model(name: str, setup: Setup) -> Policy:
    """A verifier's, ready to train. Its own adapter goes on training; else it gets a new one if the policy has."""
    compute = setup.compute
    policy = setup.policy
    pretrained = Pretrained.open(name)
    adapter = pretrained.adapter.adapter if pretrained.adapter else None
    if adapter is None and policy.adapter:
        adapter = pretrained.modules.new_adapter(policy.adapter.rank)
    mesh = policy.lm.mesh
    budget = policy.lm.budget
    others = parameters(budget.model.config) * 2  # The policy's weights wait in float32.
    memory = training_memory(pretrained.architecture, compute, mesh, budget.memory.accelerator, adapter, False, others)
    memory = dataclasses.replace(memory, kept=max(memory.kept, budget.beside_sampler().kept))
    lm = language_model(
        pretrained, mesh, compute.dtype, compute.remat, compute.attention, memory, now=policy.lm.chat.now
    )
    return Policy.of(lm, pretrained.load(mesh), adapter, setup.seed, digest_of_files(pretrained.files(), compute.cache))


def warmed_up(
    setup: Setup, judge: InProcessJudge, model: Policy, settings: SupervisedSettings, gold: Gold, shared: bool
) -> Variables:
    """The model's trainable weights after the warm-up, which consumes the present ones."""
    assert setup.training
    compute = setup.compute
    verifier = LocalVerifier(judge, model.lm, {})
    batches = _WarmupBatches(verifier, model, settings, gold, shared, setup.seed)
    state = first_state(model.lm.mesh, settings.optimizer, model.trainable)
    advance = supervised_steps(model.lm, settings.optimizer, model.frozen, batches.at, state)
    phase = Phase("warmup", settings.steps, advance, 10 * compute.checkpoint_every, stride=10)
    # One encoded case stands for the templates, their options and the date.
    spelling = verifier.contexts(gold.cases[:1]), model.lm.chat.encode_plain([gold.cases[0].prompt]), judge.question
    key = [model.origin, model.lora_rank, compute.dtype, setup.seed, repr(settings), shared, judge.mode, spelling]
    entry = reuse.cache_entry(compute.cache, "warmup", [*key, list(gold.rows())])
    return reuse.train_once(phase, state, setup.training.run, entry, compute.profile).trainable


class _WarmupBatches:
    """Gold verdicts. Weights that the policy shares also imitate the gold responses, so that it can still write."""

    def __init__(
        self, verifier: LocalVerifier, model: Policy, settings: SupervisedSettings, gold: Gold, shared: bool, seed: int
    ) -> None:
        self._verifier = verifier
        self._chat = model.lm.chat
        self._gold = gold
        self._shared = shared
        self._indices = shuffled_batches(len(gold.cases), settings.batch_size, step_seed(seed, "warmup"))

    def at(self, step: int) -> list[Term]:
        verifier = self._verifier
        lm = self._verifier.lm
        batch = self._gold.take(self._indices(step))
        weights = balanced_weights(batch.labels)
        known = ~np.isnan(batch.labels)
        prompts = []
        replies = []
        shares = []
        terms = []
        if verifier.judge.direct:
            term = direct_term(VerifierLoss(lm.model, verifier.yes_no), verifier, batch, weights)
            terms.append(term._replace(name="verifier_loss"))
        else:  # Gold has no reasoning to imitate, so the target is the bare verdict.
            prompts = [ids for family in verifier.contexts(batch.cases) for ids in family]
            replies = lm.chat.encode_reply(["Yes" if label else "No" for label in batch.labels[known]])
            shares = list(weights[known])
        if self._shared:
            responses = self._chat.encode_reply([case.response for case in batch.cases])
            prompts += self._chat.encode_plain([case.prompt for case in batch.cases])
            replies += responses
            shares += [1 / sum(map(len, responses))] * len(responses)
        if prompts:
            terms.append(imitation_term(lm, prompts, replies, shares))
        return terms
