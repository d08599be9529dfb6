"""Which form of attention runs, how it is spread over the mesh, and the memory that it needs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from softrl_jax.errors import UserError
from softrl_jax.models.attention import Cache, Forks, Packed, Reach, Step, Tree
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.fused import blockwise, cudnn, splash
from softrl_jax.models.fused.tokens import padded
from softrl_jax.models.paged import Paged, Pool

FORMS = ("auto", "plain", "blockwise", "splash", "cudnn")
LONGEST_PLAIN = 1024  # Of a trunk and one row. Up to here, the scores are no larger than other activations.
_KERNELS = {"tpu": "splash", "cuda": "cudnn"}

Kernel = Callable[[Tree, jax.Array, jax.Array, jax.Array], jax.Array]
Layout = Tree | Forks | Packed | Step | Paged
AnyCache = Cache | Pool | None


class Window(NamedTuple):
    """A layer's sliding window. Within a loop over layers, which kind it is of is known only at run time."""

    sizes: tuple[int | None, ...]  # For each kind of layer.
    kind: jax.Array | int

    @property
    def reach(self) -> Reach:
        if len(set(self.sizes)) == 1:
            return self.sizes[0]
        return jnp.array([size or 2**30 for size in self.sizes])[self.kind]


def platform_of(device: Any) -> str:
    """The device's platform, except that a GPU with cuDNN's flash attention (NVIDIA's, from Ampere on) is "cuda"."""
    if device.platform != "gpu":
        return device.platform
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's read "gfx942".
    return "cuda" if major.isdigit() and int(major) >= 8 else "gpu"


@dataclasses.dataclass(frozen=True)
class Attention:
    """A layout's `attend`, in the chosen form. The forms differ only by rounding, and in what padding's outputs are."""

    choice: str = "auto"  # One of `FORMS`. Off its own platform a kernel is emulated, which is only good for checking.
    platform: str = "cpu"  # From `platform_of`: what the program is lowered for.
    sharding: jax.sharding.Sharding | None = None  # Of activations [B, N, width].

    def __post_init__(self) -> None:
        if self.choice not in FORMS:
            raise UserError(f"attention is {self.choice!r}, but must be one of: {', '.join(FORMS)}")

    def form(self, trunk: int, rows: int, width: int, head_dim: int, dtype: str) -> str:
        """What runs for trunks of this length with `rows` rows of `width`. Blockwise does what a kernel cannot."""
        form = self.choice
        if form == "auto":
            form = "plain" if trunk + width <= LONGEST_PLAIN else _KERNELS.get(self.platform, "blockwise")
        if form == "cudnn" and not (dtype in cudnn.DTYPES and head_dim <= cudnn.MAX_HEAD_DIM):
            return "blockwise"
        if form == "splash" and not (dtype in splash.DTYPES and splash.Geometry(trunk, rows, width).fits):
            return "blockwise"
        return form

    def __call__(
        self,
        layout: Layout,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: Any,
        window: Window,
        with_trunk: bool,
    ) -> tuple[jax.Array, AnyCache]:
        if isinstance(layout, Packed):
            q, k, v = map(layout.in_tree, (q, k, v))
            out, _ = self(layout.tree, q, k, v, None, window, with_trunk)
            return layout.from_tree(out, with_trunk), None
        if not isinstance(layout, Tree):
            return layout.attend(q, k, v, cache, window.reach, with_trunk)
        trunk = layout.trunk.ids.shape[1]
        _, rows, width = layout.branches.ids.shape
        form = self.form(trunk, rows, width, q.shape[-1], q.dtype.name)
        if form == "plain":
            return layout.attend(q, k, v, cache, window.reach, with_trunk)

        # A kernel is built for one window.
        sizes = [size if size is not None and size < trunk + width else None for size in window.sizes]
        distinct = list(dict.fromkeys(sizes))
        kernels = [self._kernel(form, size) for size in distinct]
        if isinstance(self.sharding, NamedSharding):
            kernels = [functools.partial(_Split(self.sharding).run, kernel) for kernel in kernels]
        chosen = jnp.array([distinct.index(size) for size in sizes])[window.kind]
        out = jax.lax.switch(chosen, kernels, layout, q if with_trunk else layout.branch_part(q), k, v)
        return out, layout.cache(k, v)

    def scratch_bytes(self, config: ModelConfig, dtype: str, trunk: int, rows: int, width: int) -> int:
        """One layer's peak on one device, gradient included, for each of a tree's `trunk + rows * width` tokens.

        The factors are rounded up from the compiler's figures for CPUs and H100s. Splash's are counted from its source.
        """
        kv_heads = config.kv_heads
        group = config.heads // kv_heads
        if isinstance(self.sharding, NamedSharding):
            split = _Split(self.sharding)
            group = math.ceil(group / split.copies(kv_heads))
            kv_heads = kv_heads * split.copies(kv_heads) // split.shards(split.head_axes)
        heads = kv_heads * group
        tokens = trunk + rows * width
        form = self.form(trunk, rows, width, config.head_dim, dtype)
        if form == "splash":
            channels = math.ceil(config.head_dim / splash.LANES) * splash.LANES
            return 12 * (heads + kv_heads) * channels + 4 * splash.LANES * (heads + 4)
        if form == "cudnn":
            # Each run of queries leaves a gradient for all its row's keys and values.
            arrays = (8 * heads + (8 + 4 * math.ceil(width / cudnn.QUERIES)) * kv_heads) * config.head_dim
            joined = width * cudnn.rows_a_call(rows, width)
            return arrays + 5 * min(joined, cudnn.QUERIES) * (trunk + joined) // tokens
        arrays = (16 * heads + 24 * kv_heads) * config.head_dim
        if form == "blockwise":
            return arrays + 24 * heads * min(blockwise.BLOCK, tokens) ** 2 // tokens
        return arrays + 16 * heads * (trunk + width)

    def _kernel(self, form: str, window: int | None) -> Kernel:
        native = _KERNELS.get(self.platform) == form
        if form == "splash":
            return functools.partial(splash.attend, window=window, interpret=not native)
        if form == "cudnn":
            return functools.partial(cudnn.attend, window=window, implementation="cudnn" if native else "xla")
        return functools.partial(blockwise.attend, window=window)


@dataclasses.dataclass(frozen=True)
class _Split:
    """How trunks and heads are shared out among the devices."""

    sharding: NamedSharding

    @property
    def batch_axes(self) -> tuple[str, ...]:
        return tuple(jax.tree.leaves(tuple(self.sharding.spec)[:1]))

    @property
    def head_axes(self) -> tuple[str, ...]:
        return tuple({"tensor"}.intersection(self.sharding.mesh.axis_names).difference(self.batch_axes))

    def shards(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.sharding.mesh.shape[axis] for axis in axes)

    def copies(self, kv_heads: int) -> int:
        """Key-value heads that do not divide among the devices are copied, and the copies share out their queries."""
        return math.lcm(kv_heads, self.shards(self.head_axes)) // kv_heads

    def run(self, kernel: Kernel, tree: Tree, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """`kernel` on each device's own trunks and heads: the compiler cannot split a kernel by itself."""
        trunks, count, kv_heads, group, channels = q.shape
        copies = self.copies(kv_heads)
        q = padded(q, 3, copies).reshape(trunks, count, kv_heads * copies, -1, channels)
        k, v = (jnp.repeat(x, copies, 2) for x in (k, v))

        by_head = PartitionSpec(self.batch_axes, None, self.head_axes)
        specs = (PartitionSpec(self.batch_axes), by_head, by_head, by_head)
        local = jax.shard_map(kernel, mesh=self.sharding.mesh, in_specs=specs, out_specs=by_head, check_vma=False)
        out = local(*jax.tree.map(lambda x: padded(x, 0, self.shards(self.batch_axes)), (tree, q, k, v)))
        return out[:trunks].reshape(trunks, count, kv_heads, -1, channels)[:, :, :, :group]
