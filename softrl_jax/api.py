"""The Python API. Each function builds a job and runs it. The slow imports wait for the first call."""

from __future__ import annotations  # So that `inspect.signature` needs none of the names that are imported late.

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from softrl_jax.runtime import process

if TYPE_CHECKING:
    from softrl_jax.rewards.base import Reward
    from softrl_jax.rewards.functions import RewardFunction
    from softrl_jax.verifiers.judges import Judge

    Rewards = Reward | RewardFunction | Sequence[Reward | RewardFunction]

Data = str | Path | Iterable[Any]


class Result(NamedTuple):
    model: str  # A folder that transformers loads, and that `train` and `generate` take as a model.
    results: dict[str, Any]  # As in results.json.


def _hosts_joined(*call: Any) -> contextlib.AbstractContextManager[None]:
    """Under srun or on a TPU pod, the hosts that make the same `call` work as one."""
    from softrl_jax.runtime import cluster

    return cluster.joined(*call)


def _spelled(workdir: str | Path) -> str:
    from softrl_jax.runtime import buckets

    return str(buckets.absolute(workdir))


def _chat_options(chat: bool, template_options: Mapping[str, Any] | None, stop_strings: Any) -> dict[str, Any]:
    from softrl_jax.recipes import settings

    stops = settings.texts(stop_strings, "stop_strings")
    return {"wrap_text": chat, "template_options": template_options or {}, "stop_strings": stops}


def train(
    model: str | Path,
    data: Data,
    rewards: Rewards,
    workdir: str | Path,
    *,
    weights: Sequence[float] | None = None,
    held_out: Data | int | None = None,
    validation: Data | int | None = None,
    config: Mapping[str, Any] | None = None,
    reward_was_fixed: bool = False,
    tune_process: bool = True,
    **options: Any,
) -> Result:
    """Runs GRPO and exports the model. Calling it again on the same `workdir` resumes.

    Args:
        model: A hub name or a folder.
        data: A file, a data set's name, a pandas table, or texts, lists of messages or dicts with a `prompt`.
        rewards: `ChecklistReward`s, and functions that take `prompts`, `completions` and columns, as in TRL.
        workdir: The run's folder.
        weights: One for each reward. The default is 1.
        held_out: Test prompts, or how many of `data`'s to set aside. Every reward is scored on them.
        validation: The same, for prompts to tune on.
        config: Dotted keys from docs/config.md, such as {"mesh.fsdp": 4}.
        reward_was_fixed: Resume although the rewards' code or parameters have changed.
        tune_process: With False, the allocator, JAX's settings and logging are not touched, even during the call.
        **options: The same keys without their section, such as steps=200, learning_rate=1e-5 or lora_rank=16.
    """
    options = {**options, **(config or {})}
    with process.settings(tune_process, str(options.get("cache_dir", ""))), _hosts_joined(_spelled(workdir)):
        from softrl_jax.recipes import calls

        calls.refuse_other_names(options)
        prompts = calls.Data.read(data, held_out, validation)
        call = calls.Call(model, prompts, calls.rewards_in(rewards), weights, options, reward_was_fixed)
        return Result(f"{workdir}/model", call.job(str(workdir)).run(str(workdir)))


def sweep(
    model: str | Path,
    data: Data,
    rewards: Rewards,
    workdir: str | Path,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: Sequence[int] | None = None,
    weights: Sequence[float] | None = None,
    held_out: Data | int | None = None,
    validation: Data | int | None = None,
    config: Mapping[str, Any] | None = None,
    reward_was_fixed: bool = False,
    tune_process: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Runs `train` for every arm, at every point of the grid, with every seed. Returns the sweep's results.json.

    Args:
        grid: The values to try for each of `train`'s options or config keys, or for `weights`, `rewards` or `model`.
        arms: Named changes of the same keys. The first arm, at the grid's first point, is the baseline.
        seeds: The default is 0, 1 and 2, or `seed` alone where that is given.
    """
    options = {**options, **(config or {})}
    if seeds is None:
        seeds = [options["seed"]] if "seed" in options else [0, 1, 2]
    with process.settings(tune_process, str(options.get("cache_dir", ""))), _hosts_joined(_spelled(workdir)):
        from softrl_jax.recipes import calls

        calls.refuse_other_names(options)
        prompts = calls.Data.read(data, held_out, validation)
        call = calls.Call(model, prompts, calls.rewards_in(rewards), weights, options, reward_was_fixed)
        return call.sweep(str(workdir), arms or {}, grid or {}, seeds).run(str(workdir))[0]


def evaluate(
    model: str | Path,
    data: Data,
    rewards: Rewards,
    *,
    weights: Sequence[float] | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    samples: int = 1,
    batch_size: int = 64,
    seed: int = 0,
    dtype: str = "bfloat16",
    chat: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    stop_strings: str | Sequence[str] = (),
    tune_process: bool = True,
) -> dict[str, Any]:
    """Scores a model's responses: `reward` is the weighted sum, and `reward_<name>` each part. Nothing is written.

    It also gives `intervals`, the share that was `cut_off`, and the `responses` with their scores.

    Args:
        max_new_tokens: The token limit of a response.
        temperature: 0 is greedy.
        samples: Responses to each prompt.
        batch_size: Responses that are written at once.
        seed: Of the samples.
        dtype: Of matrix products, "bfloat16" or "float32".
        chat: Give a text prompt as a user's message, where the model has a chat template.
        chat_template_kwargs: Variables for that template, such as {"enable_thinking": False}.
        stop_strings: Texts that end a response.
    """
    with process.settings(tune_process):
        from softrl_jax.jobs import scoring_alone
        from softrl_jax.policy.generation import Generation
        from softrl_jax.recipes import calls

        found = calls.rewards_in(rewards)
        generation = Generation(max_new_tokens, temperature, samples, batch_size, seed)
        options = _chat_options(chat, chat_template_kwargs, stop_strings)
        weights = calls.weights_for(found, weights)
        examples = calls.examples_in(data)
        rows = [example.row.cells for example in examples]
        names = [reward.name for reward in found]
        with _hosts_joined(str(model), rows, found, names, weights, generation, dtype, options):
            return scoring_alone.evaluate(model, examples, found, weights, generation, dtype, options)


def audit(
    judge: Judge,
    labels: Data,
    *,
    compare: Judge | None = None,
    probes: int | None = None,
    holistic: bool = False,
    samples: int = 64,
    seed: int = 0,
    dtype: str = "bfloat16",
    tune_process: bool = True,
) -> dict[str, Any]:
    """Measures a judge against labels, and finds the criteria that pass responses which deserve nothing.

    Args:
        judge: From `verifiers.remote`, `.local` or `.from_function`.
        labels: Rows with a prompt, `response`, `criterion` and `label`; or prompts with checklists, for probes alone.
        compare: A second judge. `comparison` then lists where the two disagree.
        probes: How many prompts are probed. The default is 16 without labels, and none with them.
        holistic: Also ask about whole responses. `theory` then says which reward should give the better gradient.
        samples: The responses in a training step, for that.
        seed: Of a local judge's votes.
    """
    with process.settings(tune_process):
        from softrl_jax.jobs import auditing

        return auditing.audit(judge, labels, compare, probes, holistic, samples, seed, dtype)


def generate(
    model: str | Path,
    data: Data,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    dtype: str = "bfloat16",
    chat: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    stop_strings: str | Sequence[str] = (),
    tune_process: bool = True,
) -> list[str]:
    """One response to each prompt. `model` and `data` are as for `train`; temperature 0 is greedy."""
    with process.settings(tune_process):
        from softrl_jax.data.prompts import read_prompts
        from softrl_jax.policy.generation import Generation, respond
        from softrl_jax.policy.loading import load_for_inference

        examples = read_prompts(data)
        generation = Generation(max_new_tokens, temperature, seed=seed)
        options = _chat_options(chat, chat_template_kwargs, stop_strings)
        with _hosts_joined(str(model), [example.row.cells for example in examples], generation, dtype, options):
            lm, variables = load_for_inference(model, dtype, **options)
            return [reply.text for (reply,) in respond(lm, variables, examples, generation)]
