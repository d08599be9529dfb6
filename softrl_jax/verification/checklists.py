"""Checklists in files, and the job that has a model write them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from softrl_jax.data.prompts import Example, read_prompts
from softrl_jax.data.tables import Row
from softrl_jax.data.writing import json_line
from softrl_jax.errors import UserError
from softrl_jax.verification.interface import Item
from softrl_jax.verification.templates import as_data

MAX_ITEMS = 256
LIST_COLUMNS = ("checklist", "items", "requirements")
ITEM_COLUMNS = ("criterion", "item", "constraint")
WRITER_TEMPLATE = (
    "<prompt>\n{prompt}\n</prompt>\n"
    "Do not answer this prompt. List the separate things that a good response to it must do, as at most {count} "
    "short Yes/No questions about the response, where Yes is good. Number them, one a line."
)
_MARKER = re.compile(r"^[ \t]*(?:\d+[.)]|[-*•])[ \t]+", re.MULTILINE)
_IMPORTANCE = re.compile(r"\(importance:\s*(\d+(?:\.\d+)?)\s*/\s*100\)", re.IGNORECASE)


def parse_list(text: str) -> list[Item]:
    """Items from WildChecklists' `1) text (importance: 90/100)`, from a numbered or bulleted list, or one a line."""
    if _IMPORTANCE.search(text):
        *parts, rest = _IMPORTANCE.split(text)
        entries = [
            (_MARKER.sub("", entry.strip(), count=1), float(w) / 100)
            for entry, w in zip(parts[::2], parts[1::2], strict=True)
        ]
        return [Item(" ".join(entry.split()), weight) for entry, weight in entries] + parse_list(rest)
    entries_text = _MARKER.split(text)[1:] or text.splitlines()
    return [Item(" ".join(entry.split())) for entry in entries_text if entry.strip()]


def _item(row: Row, *text_columns: str) -> Item:
    written = row.cells["weight"] if row.find("weight") else 1
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", str(written).strip()):
        raise UserError(f"{row.where}: the weight '{written}' could be a decimal or thousands; write it with a point")
    try:
        weight = float(str(written).replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise UserError(f"{row.where}: the weight '{written}' is not a number of 0 or more")
    if not (text := row.text(*text_columns).strip()):
        raise UserError(f"{row.where}: an item has no text")
    return Item(text, weight, row.text("kind").strip() if row.find("kind") else "other")


def items_of(row: Row) -> list[Item]:
    """A row's whole checklist, or its one item, or nothing."""
    if row.find(*ITEM_COLUMNS):
        return [_item(row, *ITEM_COLUMNS)]
    entries: Any = row.structured(*LIST_COLUMNS) if row.find(*LIST_COLUMNS) else []
    if not isinstance(entries, list):
        return parse_list(str(entries))
    rows = [Row.of(row.where, entry if isinstance(entry, Mapping) else {"text": entry}) for entry in entries]
    return [_item(entry, "text", *ITEM_COLUMNS) for entry in rows]


def prompt_key(example: Example) -> str:
    return " ".join(example.text.split())


def collect(examples: Sequence[Example]) -> dict[str, tuple[Item, ...]]:
    """Checklists by `prompt_key`. Rows with the same prompt add up, so a sheet may have one item a row."""
    found: dict[str, dict[str, Item]] = defaultdict(dict)
    for example in examples:
        items = found[prompt_key(example)]
        items.update({item.text: item for item in items_of(example.row) if item.weight})
        if len(items) > MAX_ITEMS:
            raise UserError(f"{example.row.where}: a checklist has more than the limit of {MAX_ITEMS} items")
    return {key: tuple(items.values()) for key, items in found.items()}


def read_checklists(path: str | Path) -> dict[str, tuple[Item, ...]]:
    return collect(read_prompts(path, (*LIST_COLUMNS, *ITEM_COLUMNS)))


def written_items(reply: str | None, finished: bool, count: int) -> list[Item]:
    """The list in a model's reply, without the chatter around it, or an item that the token limit cut."""
    lines = (reply or "").rpartition("</think>")[2].split("\n")
    listed = [_MARKER.sub("", line).strip() for line in (lines if finished else lines[:-1]) if _MARKER.match(line)]
    return [Item(text) for text in dict.fromkeys(listed) if text][:count]


def writer_question(example: Example, count: int, special_tokens: tuple[str, ...] = ()) -> str:
    return WRITER_TEMPLATE.format(prompt=as_data(example.text, WRITER_TEMPLATE, special_tokens), count=count)


def write_checklists(
    examples: Sequence[Example], write: Callable[[Sequence[Example]], list[list[Item]]], path: Path, batch_size: int
) -> tuple[int, list[Example]]:
    """Appends a checklist for each prompt that has none in `path`. Returns how many, and the prompts that got none."""
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0).acquire()
    except Timeout:
        raise UserError(f"another job is writing {path}") from None
    with lock:
        done = _resume(path)
        waiting = list(
            {prompt_key(example): example for example in examples if prompt_key(example) not in done}.values()
        )
        empty = []
        for start in tqdm(range(0, len(waiting), batch_size), desc="checklists"):
            batch = waiting[start : start + batch_size]
            checklists = write(batch)
            with path.open("a", encoding="utf-8") as file:
                for example, items in zip(batch, checklists, strict=True):
                    entries = [{"text": item.text, "weight": item.weight} for item in items]
                    if entries:
                        file.write(json_line({"prompt": example.prompt, "checklist": entries}))
                    else:
                        empty.append(example)
    return len(waiting) - len(empty), empty


def _resume(path: Path) -> set[str]:
    """The prompts already in the file, which is left ready to append to."""
    content = path.read_bytes() if path.exists() else b""
    tail = content.rpartition(b"\n")[2]
    if tail:
        with path.open("r+b") as file:
            if tail.startswith(b'{"prompt": ') and not tail.rstrip().endswith(b"]}") and not _is_json(tail):
                content = content[: -len(tail)]  # A kill cut our own last line short.
                file.truncate(len(content))
    done = {key for key, items in read_checklists(path).items() if items} if content.strip() else set()
    if content and not content.endswith(b"\n"):  # An editor left the last line open.
        with path.open("ab") as file:
            file.write(b"\n")
    return done


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
