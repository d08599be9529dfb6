"""Rotary frequencies, from the `rope_parameters` of a transformers config."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.errors import UserError

Parameters = Mapping[str, Any]


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # One for each pair of the channels that are rotated.
    scale: float  # Of those channels, in queries and keys alike.


def rope_of(rope: Parameters, head_dim: int, max_positions: int) -> Rope:
    """As they are for sequences of up to `exact_length` tokens."""
    kind = rope["rope_type"]
    scale = 1.0
    channels = int(head_dim * rope.get("partial_rotary_factor", 1))
    frequencies = 1 / rope["rope_theta"] ** (np.arange(0, channels, 2) / channels)
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Waves that turn few times in the original context are slowed, fast ones are kept, and the rest blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind == "yarn":
        kept = _kept_by_yarn(rope, channels)
        factor = _stretch(rope, max_positions)
        frequencies *= kept + (1 - kept) / factor
        scale = rope.get("attention_factor") or _yarn_scale(rope, factor)
    elif kind == "longrope":
        frequencies /= rope["short_factor"]
        growth = math.log(max(_stretch(rope, max_positions), 1), rope["original_max_position_embeddings"])
        scale = rope.get("attention_factor") or math.sqrt(1 + growth)
    elif kind not in ("default", "dynamic"):  # The dynamic kind changes nothing within `max_positions`.
        raise UserError(f"the model's setting rope_type = {kind!r} is not supported")
    return Rope(tuple(frequencies.tolist()), scale)


def exact_length(rope: Parameters, max_positions: int) -> int:
    """The longest sequence that `rope_of` holds for.

    Past its original context, LongRoPE changes the frequencies of every token, the earlier ones included, so no prefix
    could be shared or cached. Ministral 3 starts to scale its queries there.
    """
    if rope["rope_type"] == "longrope" or rope.get("llama_4_scaling_beta"):
        return min(rope["original_max_position_embeddings"], max_positions)
    return max_positions


def _stretch(rope: Parameters, max_positions: int) -> float:
    return rope.get("factor") or max_positions / rope["original_max_position_embeddings"]


def _kept_by_yarn(rope: Parameters, channels: int) -> np.ndarray:
    """For each pair of channels: 1 if it keeps its frequency, 0 if it is slowed in full, and a ramp between."""

    def pair_with(turns: float) -> float:
        """The pair that turns this often in the original context."""
        wavelength = rope["original_max_position_embeddings"] / turns
        return channels / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first = pair_with(rope.get("beta_fast") or 32)
    last = pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, channels - 1)
    return 1 - np.clip((np.arange(channels // 2) - first) / ((last - first) or 1e-3), 0, 1)


def _yarn_scale(rope: Parameters, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth)
    return 1 + growth
