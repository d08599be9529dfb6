"""Measure a config's verifier, as training would find it at its first step.

It is probed with responses that deserve nothing. It is also scored on labels, if there are any: --config.gold.file,
or else the model's samples labelled by the prompts' rules.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from softrl_jax import cli
from softrl_jax.errors import UserError
from softrl_jax.recipes import settings

_LISTED = 10


def main() -> None:
    parser = cli.config_parser(__doc__)
    parser.add_argument("--probes", type=int, metavar="N", help="how many prompts to probe (default: 16)")
    parser.add_argument(
        "--compare",
        action="append",
        metavar="verifier.KEY=VALUE",
        help="compare with a second judge that differs in this key; give it once for each key",
    )
    config, flags = cli.parse_config(parser, "instruct")
    from softrl_jax.recipes import instruct
    from softrl_jax.rewards.base import AuditOptions
    from softrl_jax.verifiers.whole_audit import PROBED_PROMPTS

    probes = PROBED_PROMPTS if flags.probes is None else flags.probes
    if probes < 0:
        raise UserError("--probes must be 0 or more")
    second = instruct.judge(_changed(config, flags.config, flags.compare).verifier) if flags.compare else None
    report = instruct.job(config).audit(flags.workdir, AuditOptions(probes, second))
    if "probes" in report:
        _show_probes(report["probes"])
    if "comparison" in report:
        _show_comparison(report["comparison"])
    if "overall" in report:
        print(f"The theory favours: {report['theory']['favours']}")
    cli.show({"overall": report.get("overall"), **report.get("by_kind", {})}, flags.workdir)


def _changed(config: Any, spec: str, assignments: Sequence[str]) -> Any:
    if not all(text.startswith("verifier.") and "=" in text for text in assignments):
        raise UserError("--compare takes a verifier's key and its value, such as --compare=verifier.model=NAME")
    overrides = dict(text.split("=", 1) for text in assignments)
    typed = cli.load_config(spec, overrides)[0]
    second = settings.change(copy.deepcopy(config), {key: settings.require_key(typed, key) for key in overrides})
    settings.check(second)
    return second


def _show_probes(probes: Mapping[str, Any]) -> None:
    print(f"Probes on {probes['prompts']} prompts: the reward, and the share of criteria passed, by cause")
    columns = ("reward", "passed", "judge", "unclear", "checklist", "no_verdict")
    print(" " * 15, *(f"{name:>10}" for name in columns))
    for name, figures in probes["by_probe"].items():
        print(f"  {name:13}", *(f"{figures[column]:10.2f}" for column in columns))
    print(*probes["findings"], sep="\n")
    for cause in ("judge", "unclear", "checklist"):
        entries = [entry for entry in probes["criteria"] if entry["cause"] == cause]
        lines = [f"{cause}: {_quoted(entry['criterion'])} passes {', '.join(entry['probes'])}" for entry in entries]
        _show_some(lines, "probes.json")


def _show_comparison(found: Mapping[str, Any]) -> None:
    first, second = found["judges"]
    print(f"Judges: first {first}, second {second}")
    for source, figures in found["by_source"].items():
        print(
            f"On the {source} they agree on {figures['agreement']:.0%} of {figures['items']} items "
            f"(kappa {figures['kappa']:.2f}); {figures['no_verdict']} more lack a verdict."
        )
    if "labels" in found["by_source"]:
        print(
            f"Where they differ, the first is right {found['first_right']} times, the second {found['second_right']}."
        )
    lines = [
        f"only the {'first' if entry['first']['verdict'] else 'second'} says Yes: "
        f"{_quoted(entry['criterion'])} of {_quoted(entry['response'])}"
        for entry in found["disagreements"]
    ]
    _show_some(lines, "comparison.json")
    for finding in found["second"].get("probes", {}).get("findings", ()):
        print(f"The second: {finding}")


def _show_some(lines: Sequence[str], file: str) -> None:
    for line in lines[:_LISTED]:
        print(f"  {line}")
    if len(lines) > _LISTED:
        print(f"  and {len(lines) - _LISTED} more in {file}")


def _quoted(text: str) -> str:
    """On one line, with any control character escaped."""
    return repr(text if len(text) <= 70 else text[:69] + "…")


if __name__ == "__main__":
    cli.run(main)
