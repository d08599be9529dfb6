"""The testbed's model: a tiny Llama with a word-level tokenizer, trained from scratch to follow prompts half well."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from softrl_jax.data.examples import Constraint
from softrl_jax.models.decoder import Variables
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.runtime.mesh import build_sharded
from softrl_jax.sverl.objective import mean_weights
from softrl_jax.sverl.terms import VerifierLoss, direct_term
from softrl_jax.tasks import words
from softrl_jax.training import reuse
from softrl_jax.training.keys import step_key, step_seed
from softrl_jax.training.learner import first_state
from softrl_jax.training.loop import Phase
from softrl_jax.training.passes import Term
from softrl_jax.training.run_folder import Run
from softrl_jax.training.settings import Compute, SupervisedSettings
from softrl_jax.training.supervised import imitation_term, supervised_steps
from softrl_jax.verifiers import oracle
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.interface import Case, by_item, item_mask
from softrl_jax.verifiers.judges import PolicyJudge
from softrl_jax.verifiers.local_verifier import LocalVerifier

NAME = "testbed"
_SPECIAL = ("<end>", "<unknown>", "<user>", "<assistant>")
_TEMPLATE = "{% for message in messages %}<{{ message.role }}> {{ message.content }} {% endfor %}<assistant>"


@dataclass(frozen=True)
class Testbed:
    """A `ModelSource` whose weights are trained on demonstrations, where another's are downloaded."""

    layers: int
    width: int
    heads: int
    obedience: float  # How often a demonstration enforces a constraint.
    leniency: float  # Above 0, the model also learns to judge, from verdicts that lean to Yes by this much.
    sft: SupervisedSettings
    seed: int
    name = NAME

    def open(self) -> Pretrained:
        return untrained(self.layers, self.width, self.heads)

    def inputs(self, pretrained: Pretrained, compute: Compute) -> dict[str, str]:
        return {}

    def weights(self, pretrained: Pretrained, lm: LanguageModel, run: Run, compute: Compute, dtype: str) -> Variables:
        sft = self.sft

        def terms_at(step: int) -> list[Term]:
            seed = step_seed(self.seed, "sft", step)
            rng = random.Random(seed)
            prompts = words.generate(sft.batch_size, seed)
            replies = [words.demonstration(constraints, self.obedience, rng) for _, constraints in prompts]
            ids = lm.chat.encode_plain([text for text, _ in prompts]), lm.chat.encode_reply(replies)
            terms = [imitation_term(lm, *ids)]
            if self.leniency:
                judged = sft.batch_size // 2
                terms.append(self._judging_term(lm, prompts[:judged], replies[:judged]))
            return terms

        weights = build_sharded(lm.mesh, lm.model.random_variables, step_key(self.seed, "weights"))
        state = first_state(lm.mesh, sft.optimizer, weights)
        phase = Phase(
            "sft",
            sft.steps,
            supervised_steps(lm, sft.optimizer, {}, terms_at, state),
            10 * compute.checkpoint_every,
            stride=20,
        )
        entry = reuse.cache_entry(compute.cache, "sft", [repr(self), compute.dtype])
        return reuse.train_once(phase, state, run, entry, compute.profile).trainable

    def _judging_term(
        self, lm: LanguageModel, prompts: Sequence[tuple[str, tuple[Constraint, ...]]], replies: Sequence[str]
    ) -> Term:
        """It stands for what a real model brings from its pre-training: a verifier that is fair, but too kind."""
        cases = []
        chances = []
        for (prompt, constraints), reply in zip(prompts, replies, strict=True):
            cases.append(Case(prompt, reply, oracle.items_of(constraints)))
            chances += [words.lenient_verdict(constraint, reply, self.leniency) for constraint in constraints]
        verdicts = Gold(cases, by_item(cases, chances, np.nan))
        verifier = LocalVerifier(PolicyJudge(template=words.QUESTION), lm, {})
        loss = VerifierLoss(lm.model, verifier.yes_no)
        term = direct_term(loss, verifier, verdicts, mean_weights(item_mask(cases)))
        return term._replace(name="verifier_loss")


def untrained(layers: int, width: int, heads: int) -> Pretrained:
    import tokenizers
    import transformers

    vocabulary = (*_SPECIAL, *words.VOCABULARY, "response", "criterion", "everything", "Yes", "No")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unknown>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(_SPECIAL))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=_TEMPLATE
    )
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=heads,
        max_position_embeddings=128,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # Its sequences are a few dozen tokens.
        bos_token_id=None,
        eos_token_id=0,
    )
    return Pretrained(NAME, config, tokenizer, {})
