"""Runs on-device steps through the loop: one run, or a sweep's members as one program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from softrl_jax.models.decoder import Variables
from softrl_jax.policy.distribution import Sampling
from softrl_jax.runtime.mesh import Mesh, batch_sharding, build_sharded, to_devices
from softrl_jax.tasks.grid_rewards import SOLVE
from softrl_jax.training.learner import Fixed
from softrl_jax.training.loop import Phase
from softrl_jax.training.optimizer import Metrics, State, compiled_update
from softrl_jax.training.puzzle_steps import Batch, FineTuneStep, GrpoStep, PuzzlePolicy, sample_and_score, take_steps


class Member(NamedTuple):
    """One run's part in a phase."""

    step: FineTuneStep | GrpoStep
    state: State
    fixed: Fixed
    batch_at: Callable[[int], Batch]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _accuracy(policy: PuzzlePolicy, count: int, stacked: bool, trainable: Variables, validation: Batch) -> jax.Array:
    """Of greedy answers to the first `count` puzzles. The others only fill up the last batch."""

    def of_member(variables: Variables) -> jax.Array:
        greedy = Sampling(greedy=True)
        _, solved = sample_and_score(policy, (SOLVE,), variables, validation, 1, greedy, jax.random.key(0))
        return solved[:count].mean()

    return jax.vmap(of_member, spmd_axis_name="sweep")(trainable) if stacked else of_member(trainable)


_take_members_steps = jax.vmap(take_steps, (0, 0, 0, None, 0, None, None), spmd_axis_name="sweep")


def device_phase(
    members: Sequence[Member], validation: Batch, validation_count: int, mesh: Mesh, stride: int, **fields: Any
) -> tuple[Phase, State]:
    """The phase and its first state. With several members, each array gains a first axis that runs over them."""
    stacked = len(members) > 1
    member_axes = ["sweep"] if stacked else []

    def gather(trees: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees) if stacked else trees[0]

    step = to_devices(gather([member.step for member in members]), NamedSharding(mesh, PartitionSpec(*member_axes)))
    state = members[0].state
    fixed = members[0].fixed
    if stacked:
        stack = functools.partial(jax.tree.map, lambda *leaves: jnp.stack(leaves))
        state, fixed = build_sharded(mesh, stack, *[(member.state, member.fixed) for member in members], stacked=True)
    program = compiled_update(_take_members_steps if stacked else take_steps, state)
    policy = members[0].step.policy
    sources = [member.batch_at for member in members]

    @functools.lru_cache(1)
    def batches_from(start: int) -> Batch:
        blocks = [[source(index) for index in range(start, start + stride)] for source in sources]
        arrays = gather([jax.tree.map(lambda *leaves: np.stack(leaves, dtype=np.int32), *block) for block in blocks])
        return to_devices(arrays, batch_sharding(mesh, *member_axes, None))

    def advance(state: State, start: int, stop: int) -> tuple[State, Metrics]:
        outputs = program(step, state, fixed, validation, batches_from(start), start, stop)
        batches_from(stop)  # While the device works.
        return outputs

    def evaluate(state: State, _: int) -> Metrics:
        return {"validation_accuracy": _accuracy(policy, validation_count, stacked, state.trainable, validation)}

    return Phase(advance=advance, stride=stride, evaluate=evaluate, members=len(members), **fields), state
