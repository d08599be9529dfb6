"""Orbax checkpoints: one folder a step, holding the state's arrays and the host's memory as JSON."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from softrl_jax.errors import UserError
from softrl_jax.mesh import to_host

KEPT = 2  # The one before the newest is there in case the newest is damaged.


@jax.jit
def _inspect(state: Any) -> tuple[jax.Array, jax.Array]:
    """Whether all of a state's 32-bit leaves are finite, and a checksum that is the same on any mesh."""
    leaves = jax.tree.leaves(state)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
    return finite, jnp.stack([leaf.view(jnp.uint32).sum() for leaf in leaves]).sum()


def is_finite(state: Any) -> bool:
    return bool(to_host(_inspect(state)[0]))


class Checkpoints:
    """One phase's checkpoints. Every process calls each method."""

    def __init__(self, folder: Any) -> None:
        self.folder = epath.Path(folder)

    def steps(self) -> list[int]:
        """Newest first. Orbax renames a folder when it is whole, or on Cloud Storage marks it so."""
        if not self.folder.exists():
            return []
        paths = [path for path in self.folder.iterdir() if path.name.isdigit()]
        remote = "://" in str(self.folder)
        whole = [path for path in paths if not remote or (path / "commit_success.txt").exists()]
        return sorted((int(path.name) for path in whole), reverse=True)

    def save(self, step: int, state: Any, memory: dict[str, Any]) -> None:
        host = {"checksum": int(to_host(_inspect(state)[1])), "memory": memory}
        try:
            ocp.save_checkpointables(self.folder / str(step), {"state": state, "host": host}, overwrite=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(f"could not save step {step} in {self.folder}; earlier checkpoints stay: {error}") from None
        if jax.process_index() == 0:
            for old in self.steps()[KEPT:]:
                # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
                (self.folder / str(old)).rename(self.folder / f"{old}.old").rmtree()
            for unfinished in self.folder.glob("*.orbax-checkpoint-tmp*"):
                unfinished.rmtree()

    def restore(self, like: Any) -> tuple[int, Any, dict[str, Any]]:
        """The newest sound checkpoint's step, state and memory, placed as the arrays of `like` are."""
        abstract = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), like)
        damaged: dict[int, Exception] = {}
        for step in self.steps():
            try:
                loaded = ocp.load_checkpointables(self.folder / str(step), {"state": abstract, "host": None})
                if np.uint32(loaded["host"]["checksum"]) != to_host(_inspect(loaded["state"])[1]):
                    raise ValueError("its checksum is wrong")
            except Exception as error:  # Damage surfaces as whatever the parser that meets it raises.
                damaged[step] = error
                continue
            for bad, cause in damaged.items():
                logging.getLogger(__name__).warning("checkpoint %d is damaged, so %d is used: %.200s", bad, step, cause)
                if jax.process_index() == 0:
                    (self.folder / f"{bad}.damaged").rmtree(missing_ok=True)
                    (self.folder / str(bad)).rename(self.folder / f"{bad}.damaged")
            return step, loaded["state"], loaded["host"]["memory"]
        cause_text = "".join(f"; step {step}: {error!s:.300}" for step, error in damaged.items())
        raise UserError(f"{self.folder} has no checkpoint that can be read{cause_text}")
