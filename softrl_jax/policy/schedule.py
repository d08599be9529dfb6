"""Which rows the sampler works on, and in which pages their tokens are. All on the host, for one shard of the batch.

Prompts are cut into pages, and those that begin alike share them: a repeated prompt shares all, and a system prompt
its own. A finished row's slot and pages go to a waiting one.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from softrl_jax.models.attention import PAD, Array, Span
from softrl_jax.models.paged import PAGE, PrefixGroups, Tables

GROUP_ROWS = 8  # In a prefix group, whose rows read their common pages together.


@dataclass(eq=False)
class Page:
    ids: Sequence[int]  # Of a prompt. A row's own pages have none.
    start: int
    before: Page | None = None
    rows: int = 0  # That have yet to finish with it.
    number: int = 0  # In the pool. 0 until it has a place there.

    def with_earlier(self) -> list[Page]:
        pages = [self]
        while (earlier := pages[-1].before) is not None:
            pages.append(earlier)
        return pages[::-1]


@dataclass(eq=False)
class Row:
    number: int  # In the whole request. With the key and a token's place, it decides the draw.
    prompt: tuple[int, ...]
    trunk: Sequence[Page] = ()  # The prompt's first pages, which are best read by a group.
    stem: Sequence[Page] = ()  # The others. None holds the prompt's last token, which is the row's first input.
    own: list[Page] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class Prefill(NamedTuple):
    """C pages of prompts to encode."""

    tokens: Span  # [C · PAGE]
    pages: Array  # [C]
    tables: Tables


class Slots(NamedTuple):
    """The rows being sampled. Arrays are [slots] unless they say otherwise."""

    live: Array
    rows: Array  # Their numbers.
    tokens: Array  # The next input.
    positions: Array
    drawn: Array
    pages: Array  # [slots, 2]: where that input is written, and the page after.
    own: Tables
    groups: PrefixGroups


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Schedule:
    def __init__(self, rows: Sequence[Row], max_new_tokens: int, most_pages: int) -> None:
        """Rows start in the order given, in which like prompts should be neighbours."""
        self.live: list[Row] = []
        self.waiting = collections.deque(rows)
        self.pages_used = 1  # The size of pool that it needs.
        self._unencoded = collections.deque(_share_pages(rows))
        self._free: list[int] = []
        self._own_pages = pages_for(max_new_tokens)
        self._unreserved = most_pages

    def start_rows(self, slots: int, at_once: int) -> list[Page]:
        """Fills the slots, and returns the pages to encode first. Those of waiting rows fill up the last `at_once`."""
        new: list[Page] = []
        while self.waiting and len(self.live) < slots:
            row = self.waiting[0]
            missing = sum(not page.number for page in (*row.trunk, *row.stem))
            # A row reserves pages for its longest reply, so that none ever has to give way.
            if self.live and missing + self._own_pages > self._unreserved:
                break
            self._unreserved -= self._own_pages
            new += [self._next_to_encode() for _ in range(missing)]
            self.live.append(self.waiting.popleft())
        while len(new) % at_once and self._unencoded and self._unreserved > 0:
            new.append(self._next_to_encode())
        for row in self.live:
            while len(row.own) < min(pages_for(len(row.ids) + PAGE), self._own_pages):
                row.own.append(self._placed(Page((), len(row.prompt) - 1 + PAGE * len(row.own))))
        # Neighbours are read together, as far as the longest of them.
        self.live.sort(key=lambda row: -len(row.stem) * PAGE - len(row.ids))
        return new

    def finish(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._free += [page.number for page in row.own]
            self._unreserved += self._own_pages
            for page in (*row.trunk, *row.stem):
                page.rows -= 1
                if not page.rows:
                    self._free.append(page.number)
                    self._unreserved += 1
        finished = set(rows)
        self.live = [row for row in self.live if row not in finished]

    def slots(self, count: int, group_count: int, entries: int) -> Slots:
        """For the live rows, in their order. Tables have `entries` for each reader."""
        groups = self._prefix_groups()[:group_count]
        members = np.full((group_count, GROUP_ROWS), -1, np.int32)
        places = np.full(count, -1, np.int32)
        for index, group in enumerate(groups):
            members[index, : len(group)] = group
            places[group] = index * GROUP_ROWS + np.arange(len(group))
        rows, tokens, positions, drawn = np.zeros((4, count), np.int32)
        written = np.zeros((count, 2), np.int32)
        read = []
        for slot, row in enumerate(self.live):
            rows[slot] = row.number
            tokens[slot] = row.ids[-1] if row.ids else row.prompt[-1]
            positions[slot] = len(row.prompt) - 1 + len(row.ids)
            drawn[slot] = len(row.ids)
            written[slot] = row.own[len(row.ids) // PAGE].number, row.own[-1].number
            read.append([*(row.trunk if places[slot] < 0 else ()), *row.stem, *row.own])
        trunks = _tables([self.live[group[0]].trunk for group in groups], group_count, entries)
        return Slots(
            live=np.arange(count) < len(self.live),
            rows=rows,
            tokens=tokens,
            positions=positions,
            drawn=drawn,
            pages=written,
            own=_tables(read, count, entries),
            groups=PrefixGroups(trunks, members, places),
        )

    def _prefix_groups(self) -> list[list[int]]:
        """Slots whose rows have one trunk, the longest trunks first."""
        by_trunk = collections.defaultdict(list)
        for slot, row in enumerate(self.live):
            if row.trunk:
                by_trunk[row.trunk[-1]].append(slot)
        longest_first = [by_trunk[page] for page in sorted(by_trunk, key=lambda page: -page.start)]
        return [
            slots[first : first + GROUP_ROWS] for slots in longest_first for first in range(0, len(slots), GROUP_ROWS)
        ]

    def _next_to_encode(self) -> Page:
        self._unreserved -= 1
        return self._placed(self._unencoded.popleft())

    def _placed(self, page: Page) -> Page:
        if self._free:
            page.number = self._free.pop()
        else:
            page.number = self.pages_used
            self.pages_used += 1
        return page


def prefill_of(pages: Sequence[Page], count: int, entries: int) -> Prefill:
    ids = np.full((count, PAGE), PAD, np.int32)
    positions = np.zeros((count, PAGE), np.int32)
    numbers = np.zeros(count, np.int32)
    for index, page in enumerate(pages):
        ids[index, : len(page.ids)] = page.ids
        positions[index] = page.start + np.arange(PAGE)
        numbers[index] = page.number
    tokens = Span(ids.ravel(), positions.ravel(), (ids != PAD).astype(np.int32).ravel())
    return Prefill(tokens, numbers, _tables([page.with_earlier() for page in pages], count, entries))


def _tables(read: Sequence[Sequence[Page]], readers: int, entries: int) -> Tables:
    tables = np.zeros((readers, entries, 3), np.int32)
    for reader, pages in enumerate(read):
        tables[reader, : len(pages)] = [(page.number, page.start, len(page.ids) or PAGE) for page in pages]
    return Tables(*np.moveaxis(tables, -1, 0))


def _share_pages(rows: Sequence[Row]) -> list[Page]:
    """Gives each row its trunk and stem, and returns the distinct pages in the order in which they are first needed."""
    pages: dict[tuple[Page | None, tuple[int, ...]], Page] = {}
    of_prompt: dict[tuple[int, ...], list[Page]] = {}
    for prompt, count in collections.Counter(row.prompt for row in rows).items():
        of_prompt[prompt] = []
        before = None
        encoded = prompt[:-1]
        for start in range(0, len(encoded), PAGE):
            ids = encoded[start : start + PAGE]
            before = pages.setdefault((before, ids), Page(ids, start, before))
            before.rows += count
            of_prompt[prompt].append(before)
    split = {prompt: _split(own) for prompt, own in of_prompt.items()}
    for row in rows:
        row.trunk, row.stem = split[row.prompt]
    return list(pages.values())


def _split(pages: list[Page]) -> tuple[list[Page], list[Page]]:
    """Into trunk and stem, at the point where a group saves the most reading."""
    saved = [0, *((page.start + PAGE) * (1 - 1 / min(page.rows, GROUP_ROWS)) for page in pages)]
    shared = saved.index(max(saved))
    return pages[:shared], pages[shared:]
