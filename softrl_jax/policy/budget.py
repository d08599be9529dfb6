"""How many tokens a device works on at once. It follows from the model's shape and the device's memory.

A budget decides only how work is divided. Samples and gradients are the same under any, up to rounding.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from softrl_jax.models.decoder import Decoder
from softrl_jax.models.fused.switch import LONGEST_PLAIN, Attention
from softrl_jax.models.layers import is_shallow
from softrl_jax.models.sizes import active_parameters, mlp_activations, parameters, tiled_parameters
from softrl_jax.policy.scoring import logits_at_once
from softrl_jax.runtime.accelerators import Accelerator
from softrl_jax.runtime.mesh import Mesh

_USABLE = 0.9  # Of a device's memory. The runtime and fragmentation take the rest.
_SAMPLING_WEIGHTS = 0.3  # The most of it that the sampler's copy of the weights may take.
# A CPU is no faster on more tokens than these, or with more scratch, and its memory is shared with other programs.
_CPU_UPDATE_TOKENS = 8192
_CPU_FORWARD_TOKENS = 32768
_CPU_SCRATCH = 3e9
_CPU_UPDATE_SCRATCH = 1.05e9
_CPU_SCRATCH_A_PARAMETER = 6  # Each pass reads all the weights, so that sets a floor.
_ROUND = 256  # Tokens. A quarter of it still suits the kernels of a product.
# Tokens times parameters: 0.1 s of an update, or so.
_CPU_WORTH_A_PROGRAM = 2e10
_WORTH_A_PROGRAM = 4e12


class Shape(NamedTuple):
    """Of a trunk with its branches, in tokens."""

    trunk: int
    rows: int
    width: int


@dataclass(frozen=True)
class Memory:
    """One device's memory, and what a run holds there beside its passes' scratch."""

    accelerator: Accelerator
    kept: int = 0  # Bytes, throughout: weights, the optimiser's state, the reference, a local verifier.
    gradients: int = 0  # Bytes, in an update.
    token_budget: int = 0  # The user's own figure for an update, or 0.


@dataclass(frozen=True)
class Budget:
    """Sizes are for one device, and in bytes unless they say tokens."""

    model: Decoder
    mesh: Mesh
    memory: Memory

    @functools.cached_property
    def update_tokens(self) -> int:
        """In one pass of an update, or of the reference."""
        scratch = max(_CPU_UPDATE_SCRATCH, _CPU_SCRATCH_A_PARAMETER * parameters(self.model.config))
        fitting = self._tokens(self.update_overhead, self.backward_bytes(self._costliest), scratch)
        if fitting > _ROUND:
            fitting -= fitting % _ROUND
        return self.memory.token_budget or (min(fitting, _CPU_UPDATE_TOKENS) if self.on_cpu else fitting)

    @property
    def forward_tokens(self) -> int:
        """In one pass with no gradient: the sampler's over its prompts, or a direct verifier's."""
        # Half, as the sampler's cache is made while its first pass runs.
        fitting = self._tokens(self.sampling_weights, 2 * self.forward_bytes(self._costliest), _CPU_SCRATCH)
        return min(fitting, _CPU_FORWARD_TOKENS) if self.on_cpu else fitting

    @property
    def cache_tokens(self) -> int:
        """In the sampler's cache. While that is resized, the old one and the new are both held."""
        return self._tokens(self.sampling_weights, 2 * self.cache_token, self.memory.accelerator.memory / 2)

    @property
    def sampling_tensor(self) -> int:
        """The devices that share each matrix while sampling: as few as leave memory for the cache."""
        least = self.mesh.shape["tensor"]
        devices = self.mesh.size
        choices = [count for count in range(least, devices + 1, least) if devices % count == 0]
        allowed = _SAMPLING_WEIGHTS * self.memory.accelerator.memory
        return next(
            (count for count in choices if parameters(self.model.config) * self._width / count <= allowed), devices
        )

    @property
    def sampling_weights(self) -> int:
        config = self.model.config
        return (parameters(config) + tiled_parameters(config)) * self._width // self.sampling_tensor

    @property
    def update_overhead(self) -> int:
        """The gradients, the output head and a block's tiled experts with theirs, and a chunk of logits with theirs."""
        head = self.model.config.vocab_size * self.model.config.width + tiled_parameters(self.model.config)
        return (
            self.memory.gradients + (head * (8 + self._width) + 12 * logits_at_once(self.model.config)) // self._tensor
        )

    def backward_bytes(self, shape: Shape) -> int:
        """For each token: what every layer stores of it, and the scratch of the block that is being differentiated."""
        config = self.model.config
        block = self._block(self._tensor)
        attention = self._attention(shape)
        if self.model.remat:
            stored = 4 * config.width
        elif is_shallow(len(config.layers)):
            stored = block + attention // 2
        else:
            stored = block
        return len(config.layers) * stored + 2 * block + attention

    def forward_bytes(self, shape: Shape) -> int:
        return self._block(self.sampling_tensor) + self._attention(shape) // 2

    @property
    def cache_token(self) -> int:
        config = self.model.config
        heads = config.kv_heads // math.gcd(self.sampling_tensor, config.kv_heads)
        return 2 * len(config.layers) * heads * config.head_dim * self._width

    def repays_a_program(self, tokens: int) -> bool:
        """Whether sparing each step the work on these tokens is worth compiling one more shape for."""
        worth = _CPU_WORTH_A_PROGRAM if self.on_cpu else _WORTH_A_PROGRAM
        return tokens * active_parameters(self.model.config) >= worth

    def beside_sampler(self) -> Memory:
        """For a verifier of another model, which runs while this one's sampling weights are held."""
        return dataclasses.replace(self.memory, kept=self.memory.kept + self.sampling_weights)

    def _tokens(self, overhead: int, token: int, most_on_cpu: float) -> int:
        memory = self.memory
        free = _USABLE * memory.accelerator.memory - memory.kept - overhead
        if memory.token_budget:  # Every kind of work gets the memory that the user allows an update.
            free = memory.token_budget * self.backward_bytes(self._costliest)
        elif self.on_cpu:
            free = min(free / 2, most_on_cpu)
        return max(int(free / token), 1)

    def _block(self, tensor: int) -> int:
        """One block's activations for a token, apart from attention's."""
        config = self.model.config
        width = self._width
        inner = mlp_activations(config) + 2 * (config.heads + config.kv_heads) * config.head_dim
        return 2 * config.width * (4 + width) + inner * width // tensor

    def _attention(self, shape: Shape) -> int:
        model = self.model
        attention = Attention(model.attention, model.platform, model.activation_sharding)
        return attention.scratch_bytes(model.config, model.dtype, *shape)

    @property
    def _costliest(self) -> Shape:
        """A token costs the most in the longest sequence that attention is plain for. A CPU can go over its share."""
        half = min(LONGEST_PLAIN // (4 if self.on_cpu else 1), self.model.config.max_length) // 2
        return Shape(half, 1, half)

    @property
    def _tensor(self) -> int:
        return self.mesh.shape["tensor"]

    @property
    def _width(self) -> int:
        return jnp.dtype(self.model.dtype).itemsize

    @property
    def on_cpu(self) -> bool:
        return self.memory.accelerator.platform == "cpu"


def evenly(count: int, most: int, multiple: int = 1) -> int:
    """The size, a multiple of `multiple`, of the fewest equal parts of `count` that hold `most` or less."""
    parts = math.ceil(count / max(most - most % multiple, multiple))
    return math.ceil(count / parts / multiple) * multiple
