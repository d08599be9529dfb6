"""Exports a text run's newest checkpoint."""

import functools

from ml_collections import ConfigDict

from softrl_jax.errors import UserError
from softrl_jax.recipes import instruct
from softrl_jax.recipes.workbench import Workbench
from softrl_jax.training.run_folder import open_run, stored_config


def run(workdir: str) -> int:
    stored = stored_config(workdir)
    if stored["recipe"] not in ("instruct", "rewards"):
        raise UserError(f"{workdir} is not a run that trained on text")
    config = ConfigDict(stored | {"mesh": {"fsdp": -1}, "evaluation": stored["evaluation"] | {"benchmarks": ()}})
    bench = Workbench(config, instruct.open_model(config))
    with open_run(workdir, stored) as folder:
        base = functools.partial(instruct.base_weights, bench, folder)
        step, trainable = folder.checkpoints("grpo").restore_weights(bench.split(base())[1])
        bench.export(base, trainable, folder.local / "model")
    return step
