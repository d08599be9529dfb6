"""Time one whole GRPO step: sampling, the reference pass, and a full AdamW update, with random weights and rewards."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np
import tokenizers
import transformers
from ml_collections import ConfigDict

from benchmarks.workloads import BETA, STEPS, WORKLOADS, Workload, random_prompts, report
from softrl_jax import cli
from softrl_jax.data.examples import Example
from softrl_jax.data.tables import Row
from softrl_jax.models.architectures import translate
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.chat import Chat
from softrl_jax.policy.language_model import LanguageModel, narrowed
from softrl_jax.policy.loading import decoder
from softrl_jax.policy.padding import pad_left
from softrl_jax.recipes import sections, settings
from softrl_jax.runtime.accelerators import accelerator_of
from softrl_jax.runtime.mesh import build_sharded, make_mesh
from softrl_jax.tasks.grid_rewards import Answers, PuzzleReward
from softrl_jax.training.device_phase import Member, device_phase
from softrl_jax.training.learner import Fixed, first_state
from softrl_jax.training.policy import training_memory
from softrl_jax.training.puzzle_steps import Batch, GrpoStep, PuzzlePolicy
from softrl_jax.training.settings import Compute
from softrl_jax.training.text_steps import GroupSampler, Rewarded, Samples, TextStep


@dataclasses.dataclass(frozen=True)
class _ThreeTokensACell:
    spelling = np.zeros((1, 1, 3))


def _random_reward(answers: Answers) -> jax.Array:
    return jax.random.uniform(jax.random.key(answers.cells.sum()), answers.cells.shape[:2])


@dataclasses.dataclass(frozen=True)
class _RandomRewards:
    rng: np.random.Generator

    def preview(self, samples: Samples, whole: bool) -> None:
        pass

    def reward(self, samples: Samples) -> Rewarded:
        return Rewarded(self.rng.random(samples.shape), {})


def random_model(workload: Workload) -> tuple[LanguageModel, Any]:
    architecture = translate(transformers.AutoConfig.for_model(**workload.model))
    mesh = make_mesh()
    words = tokenizers.models.WordLevel({f"t{index}": index for index in range(architecture.vocab_size)})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    model = decoder(architecture, mesh, "bfloat16")
    memory = training_memory(architecture, Compute(), mesh, accelerator_of(mesh), None, True, 0)
    budget = Budget(model, mesh, memory)
    variables = build_sharded(mesh, model.random_variables, jax.random.key(0))
    return LanguageModel(model, Chat(tokenizer, tuple(range(workload.stop_ids))), mesh, budget), variables


def stepper(workload: Workload) -> tuple[Any, Any]:
    """The `advance` that the training loop would call, and its first state."""
    rng = np.random.default_rng(0)
    policy, variables = random_model(workload)
    grpo = ConfigDict(settings.grpo(STEPS, workload.prompts, 1e-6, beta=BETA))
    learner = sections.grpo(grpo).learner(policy.model, workload.new_tokens)
    fixed = Fixed({}, narrowed(policy.model, variables))
    state = first_state(policy.mesh, learner.optimizer, variables, np.ones(2, np.float32))
    prompts = random_prompts(workload)
    longest = workload.prompt_tokens[1]

    def indices_at(step: int) -> np.ndarray:
        return np.arange(workload.prompts) + step * workload.prompts

    if workload.model["model_type"] != "gpt2":
        examples = [Example("", Row("a random prompt", {}), ids=ids) for ids in prompts]
        sampler = GroupSampler(policy, learner, examples, workload.group_size)
        return TextStep(sampler, fixed, indices_at, 0, _RandomRewards(rng)), state

    ids = pad_left(prompts, len(prompts), longest)
    cells = np.zeros((workload.prompts, workload.new_tokens // 3), int)
    task: Any = _ThreeTokensACell()
    rewards = PuzzleReward("solve", _random_reward), PuzzleReward("order", _random_reward)
    mixture = Mixture((0.99, 0.01), "bootstrap")
    step = GrpoStep(PuzzlePolicy(policy.model, task), rewards, workload.group_size, mixture, learner, 0)
    member = Member(step, state, fixed, lambda step: Batch(ids[indices_at(step)], cells, cells, cells))
    no_validation = Batch(None, None, None, None)
    phase, state = device_phase([member], no_validation, 0, policy.mesh, 1, name="", steps=STEPS, checkpoint_every=0)
    return phase.advance, state


def main() -> None:
    flags = cli.parser(__doc__)
    flags.add_argument("workload", choices=list(WORKLOADS))
    workload = WORKLOADS[flags.parse_args().workload]
    cli.set_up_jax()
    advance, state = stepper(workload)
    # Lengths that vary call for several shapes, so the same steps first run untimed, to compile them.
    for _ in range(2 if workload.stop_ids else 1):
        ends = []
        for step in range(STEPS):
            state, metrics = jax.block_until_ready(advance(state, step, step + 1))
            ends.append(time.perf_counter())
            print({name: round(float(x), 2) for name, x in metrics.items() if name.endswith(("seconds", "length"))})
    report(ends, (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


if __name__ == "__main__":
    cli.run(main)
