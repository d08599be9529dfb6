"""What the commands share: flags, config files, and one-line errors. `softrl <name>` starts here."""

import argparse
import ast
import contextlib
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from softrl_jax.errors import Interrupted, UserError
from softrl_jax.recipes import settings
from softrl_jax.runtime import process

_PACKAGE = Path(__file__).parent
_until_the_command_ends = contextlib.ExitStack()


def bundled(name: str) -> Path:
    """`configs` or `experiments`: inside the package when installed, beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)


def config_parser(description: str | None, trains: bool = True) -> argparse.ArgumentParser:
    flags = parser(description)
    flags.epilog = "Set any config key with --config.KEY=VALUE, such as --config.grpo.steps=100."
    flags.add_argument("--config", required=True, help="a config file or a packaged config's name, and maybe :small")
    flags.set_defaults(workdir=None, distributed=False, coordinator=None, num_processes=None, process_id=None)
    if not trains:
        return flags
    flags.add_argument("--workdir", help="the run's folder, local or gs:// (default: runs/<config name>)")
    add_host_flags(flags)
    return flags


def add_host_flags(flags: argparse.ArgumentParser) -> None:
    hosts = flags.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="join the other hosts of a TPU pod or Slurm job")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: the address that process 0 listens on")
    hosts.add_argument("--num_processes", type=int)
    hosts.add_argument("--process_id", type=int)


def add_generation_flags(flags: argparse.ArgumentParser, max_new_tokens: int) -> None:
    flags.add_argument("--max_new_tokens", type=int, default=max_new_tokens, help="default: %(default)s")
    flags.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    flags.add_argument("--batch_size", type=int, default=64, help="responses written at once (default: %(default)s)")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    flags.add_argument("--no_chat", action="store_true", help="give text prompts as they are, without the template")
    flags.add_argument(
        "--chat_template_kwargs",
        type=lambda text: settings.json_object(text, "--chat_template_kwargs"),
        default="{}",
        help='a JSON object for the chat template, such as {"enable_thinking": false}',
    )


def set_up_jax(cache_dir: str = "") -> None:
    """For the rest of the command. Call it once the flags are read, so that --help need not import JAX."""
    _until_the_command_ends.enter_context(process.settings(cache_dir=cache_dir))


def parse_config(flags: argparse.ArgumentParser, recipe: str | None = None) -> tuple[Any, argparse.Namespace]:
    """The config with its overrides, and the other flags. Joins the other hosts, if there are any."""
    arguments, rest = flags.parse_known_args()
    overrides = {}
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("--config.") or not (equals or rest):
            raise UserError(f"cannot read the flag '{flag}'; config keys are set with --config.KEY=VALUE")
        overrides[flag.removeprefix("--config.")] = value if equals else rest.pop(0)
    config, name = load_config(arguments.config, overrides, recipe)
    arguments.workdir = arguments.workdir or f"runs/{name}"
    if recipe:
        set_up_jax(config.get("base", config).cache_dir)
        join_hosts(arguments)
        from softrl_jax.recipes.resuming import as_started

        config = as_started(config, arguments.workdir, overrides)
    return config, arguments


def load_config(spec: str, overrides: dict[str, str] | None = None, recipe: str | None = None) -> tuple[Any, str]:
    """The config that `FILE_OR_NAME[:SIZE]` gives, with overrides as typed on a command line, and its name."""
    name, _, size = spec.partition(":")
    path = Path(name) if name.endswith(".py") else bundled("configs") / f"{name}.py"
    if not path.is_file():
        known = ", ".join(sorted(path.stem for path in bundled("configs").glob("[a-z]*.py")))
        raise UserError(f"no config '{name}'; give a .py file, or one of {known}")
    try:
        config = runpy.run_path(str(path))["get_config"](size)
    except (AttributeError, KeyError, TypeError) as error:  # How a locked ConfigDict refuses a key or a type.
        raise UserError(f"{path}: {error}") from None
    if recipe and config.recipe != recipe:
        command = {"puzzles": "zebra"}.get(config.recipe, config.recipe)
        raise UserError(f"{spec} is a config for the '{command}' command")
    for key, text in (overrides or {}).items():
        if key.startswith("grid.") and "grid" in config:
            key = key.removeprefix("grid.")
            parts = re.findall(r"\(.*?\)|\[.*?\]|[^,]+", text)  # A value that is itself a list stands in brackets.
            values = tuple(_typed(part, settings.require_key(config.base, key)) for part in parts)
            config.grid = tuple((dict(config.grid) | {key: values}).items())
            continue
        # A sweep passes on to its members the keys that are not its own.
        target = config.base if "base" in config and key not in settings.flatten(config) else config
        settings.change(target, {key: _typed(text, settings.require_key(target, key))})
    return config, path.stem + (f"_{size}" if size else "")


def _typed(text: str, current: Any) -> Any:
    if isinstance(current, str):
        return text
    try:
        value = ast.literal_eval(text.capitalize() if isinstance(current, bool) else text)
    except ValueError, SyntaxError:
        value = tuple(text.split(",")) if isinstance(current, tuple) else text
    return (value,) if isinstance(current, tuple) and not isinstance(value, tuple | list) else value


def join_hosts(arguments: argparse.Namespace) -> None:
    """For the rest of the command, after `set_up_jax`."""
    from softrl_jax.runtime import buckets, cluster

    place = cluster.Place(arguments.coordinator, arguments.num_processes, arguments.process_id)
    if None in place and set(place) != {None}:
        raise UserError("--coordinator, --num_processes and --process_id go together")
    workdir = str(buckets.absolute(arguments.workdir))
    hosts = cluster.joined(workdir, asked=arguments.distributed, place=None if None in place else place)
    _until_the_command_ends.enter_context(hosts)


def show(results: dict[str, Any], folder: str) -> None:
    for name, value in results.items():
        if name.endswith("_gain") and name not in ("reward_gain", "oracle_item_pass_gain"):
            continue
        figures = value if isinstance(value, dict) else {"": value}
        if shown := [f"{key} {x:.3f}".strip() for key, x in figures.items() if isinstance(x, float)]:
            print(f"{name}:", *shown, sep="  ")
    print(f"Saved in {folder}")


def run(command: Callable[[], None]) -> None:
    """Runs a command, so that a user's mistake ends in one line and a non-zero status."""
    try:
        with process.settings(with_jax=False), _until_the_command_ends:
            command()
    except Interrupted as error:
        print(error, file=sys.stderr)
        sys.exit(128 + error.signal_number)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))


def main() -> None:
    commands = {path.stem: path for path in sorted(bundled("experiments").glob("[a-z]*.py"))}
    flags = parser("RL post-training in JAX. `softrl COMMAND --help` describes each command.")
    flags.add_argument("command", choices=list(commands))
    name = flags.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"softrl {name}"]
    run(runpy.run_path(str(commands[name]))["main"])
