"""What a run has spent on a server's judge. It is kept apart from the checkpoints, since a resume refunds nothing."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from softrl_jax.data.writing import json_line, whole_lines, write_json_lines
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.training.run_folder import Run
from softrl_jax.verifiers.usage import Meter, MeterState, Usage


class Ledger(NamedTuple):
    meter: Meter
    replies: str  # Names the cache of the replies that were paid for.


def ledger_name(model: str) -> str:
    plain_name = re.sub(r"[^\w.-]", "_", model, flags=re.ASCII)[-100:]
    return f"judge_usage/{plain_name}.jsonl"


def open_ledger(run: Run, name: str) -> Ledger:
    """The file's last line is the total. A line is added with each reply, so a kill loses only requests in flight."""
    earlier = on_first_host(lambda: _last_line(run, name))
    spent = Usage(*(earlier.get(field, 0) for field in Usage._fields))
    # Replies belong to one run, as another judge may be served under the same name tomorrow. A start that the budget
    # stopped before the first checkpoint leaves no run to resume, but the next start takes its replies over.
    goes_on = earlier.get("stopped") or earlier.get("run") == run.record["id"]
    replies = earlier["replies"] if goes_on else run.record["id"]

    def line(usage: Usage, stopped: bool) -> dict[str, Any]:
        return {**usage._asdict(), "stopped": stopped, "run": run.record["id"], "replies": replies}

    def record(state: MeterState) -> None:
        if run.leads:
            _write(run.local / name, line(state.usage, state.stopped), replace=state.settled)

    run.write(name, write_json_lines, [line(spent, earlier.get("stopped", False))])
    return Ledger(Meter(spent, record), replies)


def _last_line(run: Run, name: str) -> dict[str, Any]:
    path: Any = epath.Path(run.folder) / name
    lines = whole_lines(path) if name in run.record["written"] else []
    return lines[-1] if lines else {}


def _write(path: Path, line: dict[str, Any], replace: bool) -> None:
    if replace:
        write_json_lines(path, [line])
    else:
        with path.open("a", encoding="utf-8") as file:
            file.write(json_line(line))
