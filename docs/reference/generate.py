"""Writes docs/config.md and docs/python.md from the code. Run it with `make reference`."""

import dataclasses
import functools
import inspect
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

import softrl_jax
from softrl_jax import api, verifiers
from softrl_jax.objectives import grpo
from softrl_jax.recipes import puzzle_config, settings, sweep_config, text_config
from softrl_jax.tasks import copying, grid, grid_rewards
from softrl_jax.verifiers import judges

HERE = Path(__file__).parent
MEANINGS: dict[str, str] = flatten_dict(tomllib.loads((HERE / "keys.toml").read_text(encoding="utf-8")), sep=".")
_NOTE = "<!-- Generated. Edit the code or reference/keys.toml, and run `make reference`. -->"
_TYPES = {str: "text", int: "integer", float: "number", bool: "boolean", tuple: "list"}
_CONFIG_INTRODUCTION = """\
# Config keys

A config is a Python file whose `get_config(size)` takes a recipe's defaults and changes what differs. The defaults are
locked, so a misspelt key is an error. `--config=NAME` has the paper's size, `--config=NAME:small` is made for 2 CPU
cores, and `--config.KEY=VALUE` changes one key. A config never changes with the hardware that it finds.

In Python, `train` takes the same keys as `config={"grpo.steps": 200}`, or without their section, as `steps=200`.
An empty cell below means that the default to its left holds, and a dash that there is no such key."""
_JUDGES = {
    "remote": judges.RemoteJudge,
    "local": judges.LocalJudge,
    "policy": judges.PolicyJudge,
    "from_function": judges.FunctionJudge,
}
_FOR_EXTENDING = (
    *(grid_rewards.Answers, grid.Puzzles, grid.GridTask, grid.hash_sets, grid.compact_spelling),
    *(grpo.grpo_loss, grpo.Grpo, copying.copied_share, sweep_config.defaults),
)


def entry_for(key: str) -> str:
    """The name under which keys.toml explains a key."""
    section, _, name = key.partition(".")
    return f"optimizer.{name}" if key not in MEANINGS and section in ("sft", "warmup", "grpo") else key


def recipes() -> dict[str, dict[str, dict[str, Any]]]:
    """By a recipe's heading and then by a column's, the flat config whose defaults that column shows."""
    sweep = sweep_config.defaults(puzzle_config.defaults())
    return {
        "Puzzles: `softrl zebra`": {
            "default": settings.flatten(puzzle_config.defaults()),
            "`:small`": settings.flatten(puzzle_config.defaults("small")),
        },
        "Text: `softrl_jax.train` and `softrl instruct`": {
            "`train`": settings.flatten(text_config.api_defaults(trains_verifier=True)),
            "`instruct`": settings.flatten(text_config.defaults()),
            "`:small`": settings.flatten(text_config.defaults("small")),
        },
        "Sweeps: `softrl sweep`": {"default": {key: value for key, value in sweep.items() if key != "base"}},
    }


def config_page() -> str:
    parts = [_NOTE, _CONFIG_INTRODUCTION]
    for heading, columns in recipes().items():
        keys = {key: value for config in columns.values() for key, value in config.items()}
        rows = [
            [f"`{key}`", _type_of(key, keys[key]), *_defaults(key, columns), MEANINGS[entry_for(key)]]
            for key in sorted(keys, key=lambda key: ("." in key, key))
        ]
        parts += [f"## {heading}", _table(["key", "type", *columns, "meaning"], rows)]
    return "\n\n".join(parts) + "\n"


def _type_of(key: str, default: Any) -> str:
    if choices := settings.choices_for(key):
        return ", ".join(map(_shown, choices))
    return _TYPES[type(default)]


def _defaults(key: str, columns: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    previous = None
    for config in columns.values():
        cell = _shown(config[key]) if key in config else "–"
        yield "" if cell == previous != "–" else cell
        previous = cell


def _shown(value: Any) -> str:
    if value in ("", ()):
        return "empty"
    return f"`{','.join(map(str, value)) if isinstance(value, tuple) else value}`"


def python_page() -> str:
    parts = [_NOTE, "# Python names", "[The rubric guide](rubrics.md) shows these at work.", "## `softrl_jax`"]
    named = {name: getattr(softrl_jax, name) for name in softrl_jax.__all__ if name != "verifiers"}
    for name in sorted(named, key=lambda name: (name != "train", not name.islower(), name)):
        parts += _described(name, named[name])
    parts += [*_described("Result", api.Result), "## `softrl_jax.verifiers`"]
    for name in verifiers.__all__:
        function = getattr(verifiers, name)
        parts += [*_described(name, function), _judge_options(_JUDGES[name], function)]
    parts += ["## For extending", "[Extending](extending.md) shows these at work."]
    for item in _FOR_EXTENDING:
        parts += _described(f"{item.__module__}.{item.__name__}", item)
    return "\n\n".join(parts) + "\n"


def _described(name: str, item: Any) -> list[str]:
    """A function's docstring with a table of its arguments, or a class's declaration."""
    if item is softrl_jax.UserError:
        return [f"### `{name}`", inspect.getdoc(item) or ""]
    if inspect.isclass(item) and item is not softrl_jax.ChecklistReward:
        return [f"### `{name}`", f"```python\n{_declaration(item)}\n```"]
    text, explained = _parsed(inspect.getdoc(item) or "")
    if item.__module__ == api.__name__:  # An argument is explained once, in the first function that has it.
        explained = _api_arguments() | explained
    rows = []
    for parameter in inspect.signature(item).parameters.values():
        shown = f"**{parameter.name}" if parameter.kind is parameter.VAR_KEYWORD else parameter.name
        default = "" if parameter.default is parameter.empty else f"`{parameter.default!r}`"
        rows.append([f"`{shown}`", _annotation(parameter.annotation), default, explained.get(shown, "")])
    returned = inspect.signature(item).return_annotation
    width = 4 if explained else 3
    table = _table(["argument", "type", "default", "meaning"][:width], [row[:width] for row in rows])
    return [f"### `{name}`", text, table, *([f"It returns {_annotation(returned)}."] if returned else [])]


@functools.cache
def _api_arguments() -> dict[str, str]:
    functions = api.evaluate, api.train
    return {key: x for function in functions for key, x in _parsed(inspect.getdoc(function) or "")[1].items()}


def _declaration(kind: type) -> str:
    """Its fields and the signatures of its methods, with their comments."""
    source = inspect.getsource(kind)
    if kind is not grid.GridTask:
        source = re.split(r"\n\n    (?:@|def )", source)[0]
    return source.strip()


def _parsed(docstring: str) -> tuple[str, dict[str, str]]:
    text, *arguments = re.split(r"\n\n(?:Args|Attributes):\n", docstring)
    return text, dict(re.findall(r"^ +(\S+): (.*)$", "".join(arguments), re.MULTILINE))


def _judge_options(kind: Any, function: Callable[..., Any]) -> str:
    rows = []
    for field in dataclasses.fields(kind):
        if field.name not in inspect.signature(function).parameters:
            default = field.default_factory() if callable(field.default_factory) else field.default
            keys = (f"verifier.{section}{field.name}" for section in ("", "server.", "server.limits."))
            meaning = next(MEANINGS[key] for key in keys if key in MEANINGS)
            rows.append([f"`{field.name}`", _annotation(field.type), f"`{default!r}`", meaning])
    return _table(["option", "type", "default", "meaning"], rows)


def _annotation(annotation: Any) -> str:
    """With `Data` spelt out, and without module names, which differ between versions of Python."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"\bData\b", inspect.formatannotation(api.Data), text)
    return "`{}`".format(re.sub(r"\b(?:\w+\.)+(?=\w)", "", text))


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


PAGES = {"config.md": config_page, "python.md": python_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (HERE.parent / file).write_text(page(), encoding="utf-8")
