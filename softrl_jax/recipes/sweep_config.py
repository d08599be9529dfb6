"""A sweep's config: a base config, the arms that change it, a grid over more keys, and seeds."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from softrl_jax.errors import UserError
from softrl_jax.recipes import puzzle_config, settings


class Member(NamedTuple):
    label: str  # Shared by the seeds of one arm.
    overrides: dict[str, Any]
    config: ConfigDict


def defaults(
    base: ConfigDict,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    paper: Mapping[str, float] | None = None,
) -> ConfigDict:
    """Every arm runs at every point of the grid, with every seed. The first is the baseline.

    `paper` has published figures by the label of an arm, or "start" for the model before GRPO.
    """
    # Pairs, as a ConfigDict's own keys cannot hold dots.
    fields = {
        "arms": tuple((label, tuple(changes.items())) for label, changes in (arms or {"": {}}).items()),
        "grid": tuple((key, tuple(values)) for key, values in (grid or {}).items()),
        "paper": tuple((paper or {}).items()),
    }
    return ConfigDict({"recipe": "sweep", "base": base, "seeds": tuple(seeds), "together": 64, **fields}).lock()


def differences(base: ConfigDict, other: ConfigDict) -> dict[str, Any]:
    """The arm that turns `base` into `other`."""
    ours = settings.flatten(base)
    return {key: value for key, value in settings.flatten(other).items() if ours[key] != value}


def members(config: ConfigDict) -> list[Member]:
    keys, found = [key for key, _ in config.grid], []
    points = list(itertools.product(*(values for _, values in config.grid)))
    if not points or not config.seeds or config.together < 1:
        raise UserError("a sweep needs a seed, a value for each key of its grid, and `together` above 0")
    for (name, changes), point, seed in itertools.product(config.arms, points, config.seeds):
        varied = dict(zip(keys, point, strict=True))
        label = ", ".join(filter(None, [name, *(f"{key}={value}" for key, value in varied.items() if key != "seed")]))
        overrides = {"seed": seed, **dict(changes), **varied}
        member = settings.change(ConfigDict(config.base.to_dict()).lock(), overrides)
        settings.check(member)
        found.append(Member(label or "base", overrides, member))
    if len({(member.label, member.config.seed) for member in found}) < len(found):
        raise UserError("two members of the sweep have the same arm and seed")
    return found


def of_puzzles(size: str, arms: Mapping[str, Mapping[str, Any]], **more: Any) -> ConfigDict:
    """A sweep of Zebra runs. At :small each is shorter than a run alone, so that a laptop gets through them all."""
    base = settings.sized(
        puzzle_config.defaults(size), size, {"": {}, "small": {"grpo.steps": 240, "grpo.prompts": 64}}
    )
    config = defaults(base, arms, seeds=range(3 if size else 5), **more)
    return settings.change(config, {"together": 7}) if size else config
