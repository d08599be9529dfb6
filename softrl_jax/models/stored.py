"""Tensors in safetensors files, read a block at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from softrl_jax.errors import UserError

_BLOCK_VALUES = 2**23
DTYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # Ours, for each that we read.


class StoredTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    kind: str  # Its type, as safetensors names it.
    within: tuple[int, ...] = ()  # For a part of a larger tensor: the indices along its first axes,
    first_row: int = 0  # and the start along the next.

    def read(self, index: tuple[slice, ...] = (), dtype: str = "float32") -> np.ndarray:
        index = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        rows, *others = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
        values = np.empty((len(rows), *map(len, others)), jnp.dtype(dtype))
        for block in self._blocks(rows):
            # Opened for each block: the pages of a mapped file count as this process's memory until it is closed.
            with safe_open(self.path, framework="numpy") as file:
                held = slice(self.first_row + block.start, self.first_row + block.stop)
                part = file.get_slice(self.name)[*self.within, held, *(slice(x.start, x.stop) for x in others)]
            values[block.start - rows.start : block.stop - rows.start] = part
        return values

    def equals(self, other: StoredTensor) -> bool:
        if self == other or self.shape != other.shape:
            return self == other
        return all(np.array_equal(self.read((x,)), other.read((x,))) for x in self._blocks(range(self.shape[0])))

    def _blocks(self, rows: range) -> Iterator[slice]:
        step = max(_BLOCK_VALUES // math.prod(self.shape[1:]), 1)
        return (slice(start, min(start + step, rows.stop)) for start in rows[::step])


def save_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    usual_mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(usual_mode)  # safetensors lets only the owner read it, and a server often runs as another user.


def tensors_in(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a mapping)
            return [StoredTensor(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in slices.items()]
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}; weights must be whole safetensors files: {error}") from None
