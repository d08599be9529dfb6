"""The device mesh, and where each array lives on it."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from softrl_jax.errors import UserError
from softrl_jax.runtime.weights import is_stacked

AXES = ("sweep", "data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")
_SPLIT_BY_INPUT = {"out", "down"}  # These sum over what the matrix before them split, as in Megatron.

Mesh = Any  # A `jax.sharding.Mesh`, or an `AbstractMesh` when planning.


def mesh_shape(devices: int, fsdp: int = 1, tensor: int = 1, sweep: int = 1) -> tuple[int, ...]:
    """The devices that the other axes leave over are data-parallel. fsdp = -1 takes all of them instead."""
    if fsdp == -1:
        fsdp = max(devices // (tensor * sweep), 1)
    if devices % (fsdp * tensor * sweep):
        raise UserError(f"mesh.fsdp x mesh.tensor is {fsdp} x {tensor}, which does not divide the {devices} device(s)")
    return sweep, devices // (fsdp * tensor * sweep), fsdp, tensor


def make_mesh(fsdp: int = 1, tensor: int = 1, sweep: int = 1) -> Mesh:
    shape = mesh_shape(jax.device_count(), fsdp, tensor, sweep)
    return jax.sharding.Mesh(arrange(jax.devices(), shape), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def arrange(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """The devices in `shape`, with the later axes, which exchange the most, on the fastest links.

    A slice is what fast links join: a TPU slice, or the GPUs of a host. The earliest axes that can span the slices do.
    Not `jax.make_mesh`, which refuses several slices.
    """
    from jax.experimental import mesh_utils

    sizes = Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(sizes) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if len(set(sizes.values())) > 1:
        return np.array(sorted(devices, key=lambda device: (device.slice_index, device.id))).reshape(shape)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, len(sizes) // math.prod(across)))
    if across[-1] > 1:
        message = "mesh.tensor is %d, which does not divide the %d devices of a host or slice, so it will be slow"
        logging.getLogger(__name__).warning(message, shape[-1], len(devices) // len(sizes))
    within = [size // slices for size, slices in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def batch_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def batch_sharding(mesh: Mesh, *leading: str | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*leading, BATCH_AXES))


def weight_shardings(mesh: Mesh, tree: Any, stacked: bool = False) -> Any:
    """Shardings for weights, or for anything that holds arrays under their names, such as optimiser state.

    With `stacked`, each array has a first axis of sweep members.
    """

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        leading: list[str | None] = ["sweep"] if stacked else []
        if is_stacked(path):
            leading.append(None)
        shape = leaf.shape[len(leading) :]
        axes = list[str | None]()
        if len(shape) >= 2:  # Each expert's matrix is split as any other, so a token finds its experts on any device.
            by_input = _SPLIT_BY_INPUT & {getattr(part, "key", None) for part in path}
            wanted = ("fsdp", "tensor") if by_input else ("tensor", "fsdp")
            axes = [None] * (len(shape) - 2)
            axes += [None if size % mesh.shape[axis] else axis for size, axis in zip(shape[-2:], wanted, strict=True)]
        return NamedSharding(mesh, PartitionSpec(*leading, *axes))

    return jax.tree.map_with_path(sharding, tree)


def build_sharded(mesh: Mesh, build: Callable[..., Any], *arguments: Any, stacked: bool = False) -> Any:
    """Runs `build` so that the weights it returns are born in their shards."""
    shardings = weight_shardings(mesh, jax.eval_shape(build, *arguments), stacked)
    return jax.jit(build, out_shardings=shardings)(*arguments)


def to_devices(tree: Any, sharding: NamedSharding) -> Any:
    """Places arrays that every host holds whole. Each host uploads only its own shards."""

    def place(leaf: Any) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(place, tree)


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays, on every host."""

    def fetch(leaf: Any) -> np.ndarray:
        spread = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True) if spread else leaf)

    return jax.tree.map(fetch, tree)
