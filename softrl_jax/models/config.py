"""One description that covers every supported decoder."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """What may differ from layer to layer."""

    window: int | None = None  # A query sees this many positions, its own included. None: all of them.
    rope: tuple[float, ...] | None = None  # Rotary frequencies, one for each pair of a head's first channels.
    rope_scale: float = 1.0  # Of the rotated channels, in queries and keys alike.


@dataclasses.dataclass(frozen=True)
class Experts:
    """Each block has `count` MLPs, and a router sends each token to `used` of them."""

    count: int
    used: int
    normalised: bool  # The chosen experts' weights are scaled to sum to 1.


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A decoder's architecture. The defaults are Llama's."""

    vocab_size: int
    width: int
    mlp_width: int  # With experts, of each one.
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    max_length: int
    learned_positions: bool = False
    interleaved_rope: bool = False  # Rotate neighbouring channels, not the two halves of a head.
    centred_norm: bool = False  # LayerNorm, not RMSNorm.
    norm_eps: float = 1e-5
    norm_bias: bool = False
    norm_offset: float = 0.0  # Added to each norm's stored scale.
    qk_norm: bool = False  # Normalise each head's query and key.
    whole_qk_norm: bool = False  # Normalise them over all the heads together.
    input_norms: bool = True  # Normalise what attention and the MLP read.
    output_norms: bool = False  # Normalise what attention and the MLP add to the residual stream.
    parallel_block: bool = False  # Attention and the MLP read the same input.
    gated_mlp: bool = True
    activation: str = "silu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    query_scale: float | None = None  # None: head_dim ** -0.5.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    tied_head: bool = True
    experts: Experts | None = None

    @property
    def kinds(self) -> tuple[LayerConfig, ...]:
        """The distinct layers."""
        return tuple(dict.fromkeys(self.layers))

    def first_layers(self, count: int) -> ModelConfig:
        return dataclasses.replace(self, layers=self.layers[:count])


def gpt2(vocab_size: int, layers: int, width: int, heads: int, max_length: int, **changes: Any) -> ModelConfig:
    """GPT-2's architecture at a given size."""
    config = ModelConfig(
        vocab_size=vocab_size,
        width=width,
        mlp_width=4 * width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        layers=(LayerConfig(),) * layers,
        max_length=max_length,
        learned_positions=True,
        centred_norm=True,
        norm_bias=True,
        gated_mlp=False,
        activation="gelu_tanh",
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
    return dataclasses.replace(config, **changes)
