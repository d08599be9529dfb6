"""Measure each workaround in softrl_jax/runtime against its plain twin, on the work that it is for.

The two run in processes of their own and take turns, so that the machine's slow spells fall on both alike.
A workaround that saves under 3% of the time, or of the peak memory where that is its aim, should be deleted.
"""

import atexit
import contextlib
import functools
import itertools
import multiprocessing
import resource
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measuring import seconds
from benchmarks.step import random_model, stepper
from benchmarks.workloads import STEPS, WORKLOADS, Workload
from softrl_jax import cli
from softrl_jax.models import layers
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.sampler import Prompts
from softrl_jax.policy.scoring import Sequences, log_probs
from softrl_jax.runtime import heap, process, products, workarounds

Work = Callable[[], Any]


def _shallow(workload: Workload, depth: int) -> Workload:
    return workload._replace(model=workload.model | {"num_hidden_layers": depth})


def _decoding(trunks: int, group_size: int, greedy: bool = False) -> Work:
    """SmolLM2-135M's shape draws 16 tokens a row, after prompts of 2."""
    policy, variables = random_model(WORKLOADS["smol"])
    prompts = [[1, trunk] for trunk in range(trunks)]
    sampling = Sampling(greedy=greedy)
    request = prompts, 16, sampling, jax.random.key(0), group_size
    return functools.partial(policy.complete, policy.for_sampling(variables), *request)


def _gradient() -> Work:
    workload = _shallow(WORKLOADS["smol"], 10)
    policy, variables = random_model(workload)
    prompts = Prompts.repeated(np.ones((workload.prompts, workload.prompt_tokens[1]), np.int32), workload.group_size)
    completions = jnp.ones((workload.prompts, workload.group_size, workload.new_tokens), int)
    gradient = jax.grad(lambda weights, sequences: log_probs(policy.model, weights, sequences, Sampling()).sum())
    return functools.partial(jax.jit(gradient), variables, Sequences.unpacked(prompts, completions))


def _training(workload: Workload) -> Work:
    advance, state = stepper(workload)
    steps = itertools.cycle(range(2 * STEPS - 1))
    usual_memory = None

    def take_step() -> None:
        nonlocal state, usual_memory
        step = next(steps)
        state, _ = jax.block_until_ready(advance(state, step, step + 1))
        usual_memory = heap.release_if_grown(usual_memory)

    return take_step


WORK: dict[str, Callable[[], Work]] = {
    "decoding 2 x 8 rows": lambda: _decoding(2, 8),
    "greedy decoding, 64 rows": lambda: _decoding(64, 1, greedy=True),
    "the gradient of `smol`, 10 layers": _gradient,
    "`zebra` steps": lambda: _training(WORKLOADS["zebra"]),
    "`smol` steps, 10 layers": lambda: _training(_shallow(WORKLOADS["smol"], 10)),
    "`smol_varied` steps, 2 layers": lambda: _training(_shallow(WORKLOADS["smol_varied"], 2)),
}


class ProbedItem(NamedTuple):
    """Setting `owner.attribute` to `twin` turns a workaround off."""

    work: str
    owner: object
    attribute: str
    twin: object


def _plain(work: str, workaround: workarounds.Workaround[Any]) -> ProbedItem:
    return ProbedItem(work, workaround, "on_cpu", workaround.plain)


TRIALS = {
    "narrow_backward": ProbedItem("the gradient of `smol`, 10 layers", products, "product", products.plain_product),
    "transpose": _plain("the gradient of `smol`, 10 layers", products.transpose),
    "sliceable": ProbedItem("decoding 2 x 8 rows", layers, "sliceable", lambda stacked, platform: stacked),
    "project_few_rows": _plain("greedy decoding, 64 rows", products.project_few_rows),
    "cos_and_sin": _plain("greedy decoding, 64 rows", workarounds.cos_and_sin),
    "write_slot": _plain("`zebra` steps", workarounds.write_slot),
    "while_loop": ProbedItem("`zebra` steps", workarounds, "while_loop", jax.lax.while_loop),
    "argmax": _plain("greedy decoding, 64 rows", workarounds.argmax),
    "update_options": ProbedItem("`zebra` steps", workarounds, "update_options", lambda sharding: {}),
    "heap": ProbedItem("`zebra` steps", heap, "applies", lambda: False),
    "huge_pages": ProbedItem("`smol` steps, 10 layers", heap, "_huge_pages", contextlib.nullcontext),
    "inline_dispatch": ProbedItem("`zebra` steps", process, "_inline_dispatch", contextlib.nullcontext),
    "release_if_grown": ProbedItem("`smol_varied` steps, 2 layers", heap, "release_if_grown", lambda usual: None),
}


@functools.cache
def _prepared(work: str, without: str | None) -> Work:
    if without:
        trial = TRIALS[without]
        setattr(trial.owner, trial.attribute, trial.twin)
    until_the_worker_ends = contextlib.ExitStack()
    atexit.register(until_the_worker_ends.close)
    until_the_worker_ends.enter_context(process.settings())
    return WORK[work]()


class Reading(NamedTuple):
    seconds: float
    peak_gb: float


def _read(work: str, without: str | None) -> Reading:
    """Runs in a worker."""
    elapsed = seconds(_prepared(work, without), warm_ups=0, repeats=1)
    return Reading(elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def _take_turns(work: str, names: Sequence[str], rounds: int) -> dict[str | None, list[Reading]]:
    """Readings with every workaround on, under None, and with each of `names` off."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in (None, *names)}
        workers[None].submit(_read, work, None).result()  # First, so that the others find most programs compiled.
        for compiling in [worker.submit(_read, work, name) for name, worker in workers.items() if name]:
            compiling.result()
        readings: dict[str | None, list[Reading]] = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                readings[name].append(worker.submit(_read, work, name).result())
    return readings


def _savings(on: Sequence[float], off: Sequence[float]) -> str:
    """Both medians, then the median of the share saved in each pair, with its quartiles."""
    low, middle, high = np.quantile(1 - np.divide(on, off), [0.25, 0.5, 0.75])
    return f"{statistics.median(on):.3g}, {statistics.median(off):.3g} | {middle:.1%} ({low:.1%} to {high:.1%})"


def main() -> None:
    flags = cli.parser(__doc__)
    flags.add_argument("--only", nargs="+", choices=list(TRIALS), default=list(TRIALS), metavar="NAME")
    flags.add_argument("--rounds", type=int, default=9, help="timed turns of each process (default: %(default)s)")
    flags.add_argument("--runs", type=int, default=3, help="fresh processes, each with one peak (default: %(default)s)")
    arguments = flags.parse_args()
    print(
        "| workaround | work | seconds: on, off | time saved | peak GB: on, off | memory saved |\n" + "|---" * 6 + "|"
    )
    for work in WORK:
        names = [name for name in arguments.only if TRIALS[name].work == work]
        if not names:
            continue
        runs = [_take_turns(work, names, arguments.rounds) for _ in range(arguments.runs)]
        times = {name: [reading.seconds for run in runs for reading in run[name]] for name in runs[0]}
        peaks = {name: [run[name][-1].peak_gb for run in runs] for name in runs[0]}
        for name in names:
            cells = name, work, _savings(times[None], times[name]), _savings(peaks[None], peaks[name])
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    cli.run(main)
