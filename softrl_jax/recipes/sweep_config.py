"""A sweep's config: a base config, the arms that change it, a grid over more keys, and seeds."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from softrl_jax.errors import UserError
from softrl_jax.recipes import settings
from softrl_jax.runtime.fingerprints import name_of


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
    if config.together < 1:
        raise UserError("config key 'together' must be above 0")
    arms = {label: dict(changes) for label, changes in config.arms}
    found = []
    for label, overrides in combinations(arms, dict(config.grid), config.seeds):
        member = settings.change(ConfigDict(config.base.to_dict()).lock(), overrides)
        settings.check(member)
        found.append(Member(label, overrides, member))
    return found


def combinations(
    arms: Mapping[str, Mapping[str, Any]], grid: Mapping[str, Sequence[Any]], seeds: Sequence[int]
) -> list[tuple[str, dict[str, Any]]]:
    """Each member's label and overrides: every arm, at every point of the grid, with every seed."""
    if lone := [key for key, values in grid.items() if isinstance(values, str) or not isinstance(values, Iterable)]:
        raise UserError(f"the grid's '{lone[0]}' must be a list of values")
    points = [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]
    found = []
    # A grid over the seed takes the place of the seeds.
    for (name, changes), point, seed in itertools.product(
        (arms or {"": {}}).items(), points, [0] if "seed" in grid else seeds
    ):
        parts = [name, *(f"{key}={shown(value)}" for key, value in point.items() if key != "seed")]
        found.append((", ".join(filter(None, parts)) or "base", {"seed": seed, **changes, **point}))
    if not found:
        raise UserError("a sweep needs a seed, and a value for each key of its grid")
    return found


def shown(value: Any) -> Any:
    """An override as a label and results.json can hold it."""
    if isinstance(value, list | tuple):
        return type(value)(map(shown, value))
    if isinstance(value, Path):
        return str(value)
    return name_of(value) if callable(value) else value


def of_five_seeds(base: ConfigDict, size: str, arms: Mapping[str, Mapping[str, Any]], **more: Any) -> ConfigDict:
    """A shipped sweep. One puzzle run fills a laptop's cores, so at a small size they take turns."""
    config = defaults(base, arms, seeds=range(5), **more)
    return settings.change(config, {"together": 1}) if size else config
