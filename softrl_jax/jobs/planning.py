"""What a run needs of each device when every sequence is at its longest, from shapes alone.

The work is divided by the code that divides a real step's, so the programs are the ones that would run.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.models.config import ModelConfig
from softrl_jax.models.lora import Adapter
from softrl_jax.models.paged import PAGE
from softrl_jax.policy import streaming
from softrl_jax.policy.budget import Budget, Shape
from softrl_jax.policy.chat import Chat
from softrl_jax.policy.decoding import Decoding
from softrl_jax.policy.language_model import LanguageModel, narrowed
from softrl_jax.policy.loading import decoder
from softrl_jax.policy.padding import doubled_to
from softrl_jax.policy.sampler import Prompts
from softrl_jax.policy.schedule import Schedule, pages_for, prefill_of
from softrl_jax.policy.scoring import Sequences
from softrl_jax.policy.streaming import Sizes
from softrl_jax.runtime.accelerators import Accelerator
from softrl_jax.runtime.compiling import Usage, usage_of
from softrl_jax.runtime.mesh import Mesh, batch_sharding, batch_shards, weight_shardings
from softrl_jax.sverl.terms import Contexts, TracedPenalty, Traces, VerifierLoss, direct_passes
from softrl_jax.training.grpo_terms import longest_grpo_term
from softrl_jax.training.passes import Term, Updater, in_passes
from softrl_jax.training.policy import training_memory
from softrl_jax.training.settings import Compute, GrpoSettings
from softrl_jax.verifiers.judges import PolicyJudge

_PROCESS = 1_500_000_000  # Bytes. On a CPU, the same memory holds Python, the libraries and the compiler.
_QUESTION = 96  # Tokens that a verifier's question adds to the prompt and the response.
_ITEMS = 8  # Of a checklist, for a direct verifier.
_ITEM_TOKENS = 32


@dataclass(frozen=True)
class Workload:
    architecture: ModelConfig
    compute: Compute
    grpo: GrpoSettings
    prompt_tokens: int
    new_tokens: int
    adapter: Adapter | None = None
    verifier_parameters: int = 0  # Of a local verifier.
    self_verifier: PolicyJudge | None = None
    verifier_batch: int = 0  # Responses in each of a self-verifier's terms.


class TracedProgram(NamedTuple):
    stage: str  # "update" or "sampling"
    name: str
    beside: int  # The bytes that a device holds while it runs, and that are not its arguments.
    traced: jax.stages.Traced


class Program(NamedTuple):
    """One compiled program of a step."""

    stage: str  # "update" or "sampling"
    name: str
    peak: int  # Bytes on a device while it runs, with all else that is held there.
    usage: Usage


class Plan:
    def __init__(self, workload: Workload, mesh: Mesh, accelerator: Accelerator) -> None:
        self.workload = workload
        config = workload.architecture
        compute = workload.compute
        held = workload.adapter, bool(workload.grpo.objective.beta), workload.verifier_parameters
        memory = training_memory(config, compute, mesh, accelerator, *held)
        model = decoder(config, mesh, compute.dtype, compute.remat, compute.attention, accelerator.platform)
        self.budget = Budget(model, mesh, memory)
        self.lm = LanguageModel(model, Chat(None, (0,)), mesh, self.budget)
        self.learner = workload.grpo.learner(model, workload.new_tokens)
        self.terms = list(self._terms())

    def estimate(self) -> dict[str, int]:
        """Bytes a device: what is kept throughout, and what sampling and the update each add to that."""
        budget = self.budget
        memory = self.budget.memory
        work = self.workload
        each = budget.backward_bytes(Shape(work.prompt_tokens, work.grpo.group_size, work.new_tokens))
        tokens = max(_tokens_in(term.passes[0]) for term in self.terms) // batch_shards(self.lm.mesh)
        sampling = []
        for _, sizes, pages in self._sampled():
            pool = (pages + _pages_before(sizes, pages)) * PAGE * budget.cache_token
            sampling.append(
                pool + sizes.prefill_pages * PAGE * budget.forward_bytes(Shape(PAGE, 1, sizes.tile.pages[0] * PAGE))
            )
        return {
            "kept": memory.kept + (_PROCESS if memory.accelerator.platform == "cpu" else 0),
            "sampling": budget.sampling_weights + max(sampling),
            "update": budget.update_overhead - memory.gradients // 2 + self._summed_gradients + tokens * each,
        }

    def lowered(self) -> Iterator[TracedProgram]:
        """Each large program of a step."""
        lm = self.lm
        kept = self.budget.memory.kept
        key = jax.eval_shape(jax.random.key, 0)
        trainable, frozen = self._weights()
        state = jax.eval_shape(self.learner.optimizer.init, trainable)
        state = _placed(state, weight_shardings(lm.mesh, state))
        updater = Updater(lm, self.learner.optimizer, frozen, state)
        beside = kept + self._summed_gradients - _bytes_each((state.trainable, frozen))
        for term in self.terms:
            part = _placed(term.passes[0], batch_sharding(lm.mesh))
            traced = updater.gradient.trace(term.loss, state.trainable, frozen, part, 1.0)
            yield TracedProgram("update", term.name or "GRPO", beside, traced)

        narrow = narrowed.eval_shape(lm.model, frozen | trainable)
        lm = lm.sampler
        variables = _placed(narrow, weight_shardings(lm.mesh, narrow))
        shards = batch_shards(lm.mesh)

        def on_each_shard(arrays: Any) -> Any:
            return _placed(jax.tree.map(lambda x: np.stack([x] * shards), arrays), batch_sharding(lm.mesh))

        for name, sizes, pages in self._sampled():
            decoding = Decoding(lm.model, (0,), sizes.tile)
            slots = sizes.slots[0]
            pool = streaming.empty_pool.eval_shape(decoding, shards, pages)
            pool = _placed(pool, decoding.shardings() or weight_shardings(lm.mesh, pool))
            # While a pool grows, the old one is held beside the new one.
            beside = kept + _pages_before(sizes, pages) * PAGE * self.budget.cache_token
            prompts = on_each_shard(prefill_of([], sizes.prefill_pages, sizes.entries))
            traced = streaming.prefill.trace(decoding, variables, pool, prompts)
            yield TracedProgram("sampling", f"{name}, prompts", beside, traced)
            rows = on_each_shard(Schedule([], 1, pages).slots(slots, sizes.groups(slots), sizes.entries))
            traced = streaming.decode.trace(decoding, variables, pool, rows, self.learner.sampling, key, 1, 0)
            yield TracedProgram("sampling", f"{name}, decoding", beside, traced)

    def compiled(self) -> Iterator[Program]:
        for stage, name, beside, traced in self.lowered():
            usage = usage_of(traced.lower().compile())
            yield Program(stage, name, beside + usage.arguments + usage.further, usage)

    @property
    def pass_count(self) -> int:
        return sum(len(term.passes) for term in self.terms)

    @property
    def _summed_gradients(self) -> int:
        """The bytes of the earlier passes' gradients, which are held beside a pass's own."""
        return self.budget.memory.gradients // 2 if self.pass_count > 1 else 0

    def _terms(self) -> Iterator[Term]:
        work = self.workload
        grpo = self.workload.grpo
        judge = self.workload.self_verifier
        yield self._grpo_term(grpo.prompts, grpo.group_size, work.prompt_tokens, work.new_tokens)
        count = work.verifier_batch
        question = work.prompt_tokens + work.new_tokens + _QUESTION
        if judge and count and judge.direct:  # Its two terms are of one size.
            family = [[0] * question + [item] * _ITEM_TOKENS for item in range(_ITEMS)]
            passes = direct_passes(self.lm, [family] * count, *[np.ones(count * _ITEMS)] * 2)
            yield Term(VerifierLoss(self.lm.model, (1, 2)), passes, name="the verifier's terms")
        elif judge and count:
            term = self._grpo_term(count, judge.votes, question, judge.max_new_tokens)
            yield term._replace(name="the verifier's loss")
            ids = np.ones((count, judge.votes, judge.max_new_tokens), np.int32)
            sequences = Sequences.unpacked(Prompts.repeated(np.ones((count, question), np.int32), judge.votes), ids)
            traces = Traces(sequences, np.ones((count, judge.votes), np.float32), np.ones(count, np.float32))
            loss = TracedPenalty(self.lm.model, self.learner.sampling, "probability")
            yield Term(loss, in_passes(self.lm, traces, question + ids[0].size), name="the partition penalty")

    def _grpo_term(self, groups: int, group_size: int, prompt: int, new: int) -> Term:
        learner = dataclasses.replace(self.learner, max_new_tokens=new)
        prompts = [[1] * prompt] * groups
        return longest_grpo_term(self.lm, learner, prompts, group_size, bool(self.workload.grpo.objective.beta))

    def _sampled(self) -> Iterator[tuple[str, Sizes, int]]:
        """The sampler's sizes and its largest pool in pages, for the policy and for a reasoned self-verifier."""
        work = self.workload
        grpo = self.workload.grpo
        judge = self.workload.self_verifier
        prompts = math.ceil(grpo.prompts / grpo.optimizer.micro_batches)
        wanted = {"responses": (prompts, grpo.group_size, work.prompt_tokens, work.new_tokens)}
        if judge and not judge.direct:
            question = work.prompt_tokens + work.new_tokens + _QUESTION + _ITEMS * _ITEM_TOKENS
            wanted["verdicts"] = judge.batch_size, _ITEMS * judge.votes, question, judge.max_new_tokens
        for name, (groups, group_size, prompt, new) in wanted.items():
            sizes = self.lm.sampling_sizes(groups * group_size, prompt, new)
            slots = sizes.slots[0]
            least = pages_for(prompt) + pages_for(new)
            used = slots * pages_for(new) + min(math.ceil(slots / group_size) + 1, groups) * pages_for(prompt)
            yield name, sizes, sizes.pool_pages(max(min(used, sizes.most_pages), least) + 1)

    def _weights(self) -> tuple[Any, Any]:
        """The trainable and the frozen ones, as shapes."""
        model = self.lm.model
        adapter = self.workload.adapter
        key = jax.random.key(0)
        base = jax.eval_shape(model.random_variables, key)
        if adapter is None:
            return base, {}
        frozen = narrowed.eval_shape(model, base)
        trainable = {"lora": jax.eval_shape(adapter.initial, base["params"], key)}
        return trainable, _placed(frozen, weight_shardings(self.lm.mesh, frozen))


def _tokens_in(batch: Any) -> int:
    """Of one pass, padding included."""
    layout = batch.layout if isinstance(batch, Contexts) else batch.sequences.layout
    return jax.eval_shape(lambda own: own.flat(), layout).ids.size


def _pages_before(sizes: Sizes, pages: int) -> int:
    """At most, in the pool that one of this size grew from."""
    return doubled_to(pages, sizes.first_pages) // 2 if pages > sizes.first_pages else 0


def _placed(tree: Any, shardings: Any) -> Any:
    """Shapes with shardings, of which there may be one for all."""

    def place(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), sharding=sharding)

    return jax.tree.map(place, tree, jax.tree.broadcast(shardings, tree))


def _bytes_each(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(tree))
