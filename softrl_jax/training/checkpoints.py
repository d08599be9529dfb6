"""Orbax checkpoints: one folder a step, holding the state's arrays and the host's memory as JSON."""

import functools
import json
import logging
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from softrl_jax.errors import UserError
from softrl_jax.models.decoder import Variables
from softrl_jax.runtime import buckets, heap
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.runtime.mesh import to_host
from softrl_jax.training import unstacked
from softrl_jax.training.optimizer import State

KEPT = 2  # The one before the newest is there in case the newest is damaged.
_STEP = re.compile(r"0|[1-9][0-9]*")
_MARK = "commit_success.txt"  # In a bucket, Orbax writes this last.
_LEFT_BY_A_KILL = re.compile(r"[0-9]+\.(being-deleted|orbax-checkpoint-tmp.*)")


class NotSaved(UserError):
    """A checkpoint could not be written."""


class Checkpoint(NamedTuple):
    step: int
    state: State
    memory: dict[str, Any]  # What the host remembers, as JSON.


@jax.jit
def _inspect(state: State) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Whether all of a state's 32-bit leaves are finite, and a checksum of each part that is the same on any mesh."""
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
    checksums = {}
    for name, part in state._asdict().items():
        if leaves := jax.tree.leaves(part):
            checksums[name] = jnp.stack([leaf.view(jnp.uint32).sum() for leaf in leaves]).sum()
    return finite, checksums


def is_finite(state: State) -> bool:
    return bool(to_host(_inspect(state)[0]))


def _checksums(state: State) -> dict[str, int]:
    return {name: int(total) for name, total in to_host(_inspect(state)[1]).items()}


def _parts(state: State) -> dict[str, Any]:
    """Each part is stored by itself, so that the weights can be read without the optimiser."""
    return {name: {"tree": part} for name, part in state._asdict().items() if part is not None}


def _load(path: epath.Path, abstract: State) -> State:
    loaded = ocp.load_checkpointables(path, _parts(abstract))
    return abstract._replace(**{name: loaded[name]["tree"] for name in _parts(abstract)})


class Checkpoints:
    """One phase's checkpoints. Every process calls each method."""

    def __init__(self, folder: epath.PathLike) -> None:
        self.folder = buckets.absolute(folder)
        self._in_bucket = buckets.is_remote(folder)

    def steps(self) -> list[int]:
        """Newest first. Orbax renames a folder when it is whole, or on Cloud Storage marks it so."""
        if not self.folder.exists():
            return []
        paths = [path for path in self.folder.iterdir() if _STEP.fullmatch(path.name) and path.is_dir()]
        whole = [path for path in paths if not self._in_bucket or (path / _MARK).exists()]
        return sorted((int(path.name) for path in whole), reverse=True)

    def save(self, step: int, state: State, memory: dict[str, Any]) -> None:
        # One string, or Orbax would store each of its values as an array.
        host = {"step": step, "json": json.dumps({"checksums": _checksums(state), "memory": memory, "stacked": True})}
        heap.release()
        context = ocp.Context()
        context.array.saving.use_compression = False  # Trained weights and moments shrink by less than a tenth.
        try:
            with context:
                ocp.save_checkpointables(self.folder / str(step), {**_parts(state), "host": host}, overwrite=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise NotSaved(f"could not save step {step} in {self.folder}; earlier checkpoints stay: {error}") from None
        on_first_host(self._delete_old)

    def _delete_old(self) -> None:
        """Orbax's own rotation deletes in place, so that a kill can leave half a checkpoint under a step's name."""
        paths = [self.folder / str(step) for step in self.steps()]
        for path in list(self.folder.iterdir()):
            unmarked = self._in_bucket and _STEP.fullmatch(path.name) and path not in paths
            if (unmarked or _LEFT_BY_A_KILL.fullmatch(path.name)) and path.is_dir():
                path.rmtree()
        ours = [path for path in paths if (path / "host").is_dir() and (path / "_CHECKPOINT_METADATA").exists()]
        for path in ours[KEPT:]:
            self._withdraw(path, "being-deleted").rmtree()

    def _withdraw(self, path: epath.Path, why: str) -> epath.Path:
        """Makes a checkpoint count as none, in one step, and returns where it is. A bucket renames by copying."""
        if self._in_bucket:
            (path / _MARK).unlink(missing_ok=True)
            return path
        aside = self.folder / f"{path.name}.{why}"
        buckets.delete(aside)
        return path.rename(aside)

    def restore(self, like: State) -> Checkpoint:
        """The newest sound checkpoint, placed as the arrays of `like` are."""
        abstract = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), like)
        damaged: dict[int, Exception] = {}
        for step in self.steps():
            try:
                path = self.folder / str(step)
                host = json.loads(ocp.load_checkpointables(path, {"host": None})["host"]["json"])
                if host.get("stacked"):
                    state = _load(path, abstract)
                else:
                    state = unstacked.stacked_like(abstract, _load(path, unstacked.layer_by_layer(abstract)))
                if not _checksums(state).items() <= host["checksums"].items():
                    raise ValueError("its checksum is wrong")
            except Exception as error:  # Damage surfaces as whatever the parser that meets it raises.
                damaged[step] = error
                continue
            for bad, cause in damaged.items():
                logging.getLogger(__name__).warning("checkpoint %d is damaged, so %d is used: %.200s", bad, step, cause)
                if like.optimizer is not None:  # Only a resuming run tidies up.
                    on_first_host(functools.partial(self._withdraw, self.folder / str(bad), "damaged"))
            return Checkpoint(step, state, host["memory"])
        cause_text = "".join(f"; step {step}: {error!s:.300}" for step, error in damaged.items())
        raise UserError(f"{self.folder} has no checkpoint that can be read{cause_text}")

    def restore_weights(self, like: Variables) -> tuple[int, Variables]:
        checkpoint = self.restore(State(like, None))
        return checkpoint.step, checkpoint.state.trainable
