"""From a puzzle config to its job."""

import inspect
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from softrl_jax.errors import UserError, blaming
from softrl_jax.jobs.puzzle_data import PuzzleData
from softrl_jax.jobs.puzzles import PuzzleJob
from softrl_jax.models.config import ModelConfig, gpt2
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.recipes import sections, settings
from softrl_jax.runtime.digests import digest, digest_of_value
from softrl_jax.runtime.fingerprints import fingerprint, signature_of
from softrl_jax.runtime.references import is_reference, resolve
from softrl_jax.tasks.grid import GridTask
from softrl_jax.tasks.grid_rewards import BUILT_IN, PuzzleReward, built_in
from softrl_jax.tasks.sudoku import Sudoku
from softrl_jax.tasks.user_task import UserTask
from softrl_jax.tasks.zebra.task import Zebra

_TASK_SETTINGS = {"size": str, "encoding": str, "max_clues": int}


def job(config: ConfigDict) -> PuzzleJob:
    settings.check(config)
    task = make_task(config.puzzles)
    data = {key: config.puzzles[key] for key in ("train", "validation", "test", "seed", "train_file", "test_file")}
    rewards = _rewards(config.reward.functions, task)
    grpo = sections.grpo(config.grpo)
    references = filter(is_reference, (config.puzzles.task, *config.reward.functions, config.grpo.loss))
    return PuzzleJob(
        seed=config.seed,
        data=PuzzleData(task, **data),
        architecture=_architecture(config.model, task),
        sft=sections.supervised(config.sft),
        sft_order=config.sft.order,
        grpo=grpo,
        rewards=rewards,
        mixture=_mixture(config.reward),
        compute=sections.compute(config),
        log_every=config.log_every,
        config=config.to_dict(),
        code_files=tuple(dict.fromkeys(filter(None, map(_file_of, references)))),
    )


def architecture(config: ConfigDict) -> ModelConfig:
    return _architecture(config.model, make_task(config.puzzles))


def make_task(section: ConfigDict) -> GridTask:
    if is_reference(section.task):
        return _user_task(section)
    if section.task == "zebra":
        return Zebra.of_size(section.size, section.encoding, section.max_clues, section.tie_break)
    if section.task == "sudoku":
        return Sudoku.of_size(section.size, section.encoding, section.max_clues)
    raise UserError(f"config key 'puzzles.task' must be zebra, sudoku or FILE.py:NAME, not {section.task!r}")


def _architecture(section: ConfigDict, task: GridTask) -> ModelConfig:
    if section.width % section.heads:
        raise UserError(f"model.width ({section.width}) must be a multiple of model.heads ({section.heads})")
    return gpt2(task.vocab_size, **section)


def _user_task(section: ConfigDict) -> UserTask:
    """Calls a factory, a class, or the class's `of_size`, with those of the section's task settings that it names."""
    found = resolve(section.task, "puzzles.task")
    factory = getattr(found, "of_size", found)
    with blaming(f"the task {section.task} cannot be built:"):
        parameters = signature_of(factory).parameters.values()
        task = factory(**{parameter.name: section[parameter.name] for parameter in parameters if _is_ours(parameter)})
    parts = fingerprint(task, "task")
    # Runs compare the parts that both have, so a method that is added must show in one of those.
    parts["task (its members)"] = digest_of_value(sorted({path.partition(" (")[0] for path in parts}))
    file = _file_of(section.task)
    return UserTask(section.task, parts, digest(Path(file).read_bytes()) if file else "", task)


def _is_ours(parameter: inspect.Parameter) -> bool:
    """`size: int = 4` only shares its name with `puzzles.size`, which is text, and so keeps its default."""
    kind = _TASK_SETTINGS.get(parameter.name)
    if kind is None:
        return False
    return parameter.default is parameter.empty or isinstance(parameter.default, kind | None)


def _file_of(reference: str) -> str | None:
    """The file of a reference that has been resolved. A notebook's `__main__` has none."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return str(Path(source).expanduser())
    file = getattr(sys.modules[source], "__file__", None)
    return file if file and Path(file).is_file() else None


def _rewards(entries: Sequence[str], task: GridTask) -> tuple[PuzzleReward, ...]:
    """A user's reward is known by its NAME, or by FILE_NAME if a built-in reward or another entry has that."""
    if not entries:
        raise UserError("config key 'reward.functions' must name one or more rewards")
    for entry in entries:
        if not isinstance(entry, str) or not (entry in BUILT_IN or is_reference(entry)):
            raise UserError(f"config key 'reward.functions' takes {', '.join(BUILT_IN)} or FILE.py:NAME, not {entry!r}")
    names = [entry.rpartition(":")[2] for entry in entries]
    rewards = dict[str, PuzzleReward]()
    for entry, name in zip(entries, names, strict=True):
        if entry in BUILT_IN:
            reward = built_in(entry, task)
        else:
            if name in BUILT_IN or names.count(name) > 1:
                module = Path(entry.rpartition(":")[0].removesuffix(".py")).name
                name = f"{module.replace('.', '_')}_{name}"
            function = resolve(entry, "reward.functions")
            reward = PuzzleReward(name, function, fingerprint(function, f"reward {name}"))
        if name in rewards:
            raise UserError(f"config key 'reward.functions' has two rewards named '{name}'")
        rewards[name] = reward
    return tuple(rewards.values())


def _mixture(section: ConfigDict) -> Mixture:
    count = len(section.functions)
    weights = section.weights or _default_weights(section.solve_weight, count)
    are_numbers = all(isinstance(weight, int | float) and math.isfinite(weight) for weight in weights)
    if len(weights) != count or not are_numbers or not any(weights):
        raise UserError(
            f"config key 'reward.weights' must be {count} finite number(s), one for each of reward.functions "
            f"and not all 0, not {weights!r}"
        )
    combine = "normalize" if section.normalize_each else "bootstrap"
    return Mixture(tuple(map(float, weights)), combine, section.refresh_every)


def _default_weights(first: float, count: int) -> tuple[float, ...]:
    if count == 1:
        return (1.0,)
    rest = 1 - np.float32(first)  # Rounded as on the device, so that stored runs go on with the very same weights.
    return first, *[float(rest) / (count - 1)] * (count - 1)
