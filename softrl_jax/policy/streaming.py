"""Sampling text: the loop between the host's schedule and the devices' two programs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Variables
from softrl_jax.models.paged import PAGE, Pool, Tile
from softrl_jax.policy.budget import Budget, evenly
from softrl_jax.policy.decoding import Decoding
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.padding import bucket, doubled_to, round_up
from softrl_jax.policy.sampler import Completions
from softrl_jax.policy.schedule import Row, Schedule, pages_for, prefill_of
from softrl_jax.runtime.mesh import Mesh, batch_sharding, batch_shards, to_devices, to_host, weight_shardings

# The pool starts with these for each slot, and doubles. A CPU shares its memory, so it takes that only as rows grow.
_FIRST_PROMPT_TOKENS = 128
_CPU_FIRST_NEW_TOKENS = 256
_FEWEST_ENTRIES = 64  # Of a table.
_FEWEST_SLOTS = 16  # With fewer, a step's time is that of reading the weights.
# A CPU works on what its caches hold. An accelerator takes all readers at once, as each turn of a loop holds it up.
_CPU_TILE = Tile(rows=8, groups=2, pages=(8, 1))
_CPU_PREFILL_PAGES = 6, 16  # A quarter as many as there are slots, within these bounds.
_TILE = Tile(rows=1024, groups=1024, pages=(16,))
_PREFILL_PAGES = 128

empty_pool = jax.jit(Decoding.empty_pool, static_argnums=(0, 1, 2))
grown = jax.jit(Decoding.grown, static_argnums=(0, 2))
prefill = jax.jit(Decoding.prefill, static_argnums=0, donate_argnums=2)
decode = jax.jit(Decoding.decode, static_argnums=0, donate_argnums=2)


class Sizes(NamedTuple):
    """Of one shard's arrays. They follow from the budget and the number of rows, and only coarsely from lengths."""

    slots: tuple[int, ...]  # The most first. The others are for when few rows are left.
    entries: int
    first_pages: int
    most_pages: int
    prefill_pages: int
    tile: Tile

    @classmethod
    def of(cls, budget: Budget, rows: int, longest_prompt: int, max_new_tokens: int) -> Sizes:
        """For as many as `rows` at a time."""
        most_pages = budget.cache_tokens // PAGE
        own_pages = pages_for(max_new_tokens)
        slots = evenly(bucket(rows, smallest=1), most_pages // (own_pages + 1))
        fewer = {round_up(slots * quarters // 4, _FEWEST_SLOTS) for quarters in (1, 2, 3)}
        if not budget.repays_a_program(slots * max_new_tokens // 4):
            fewer = set()
        if budget.on_cpu:
            tile = _CPU_TILE
            prefill_pages = int(np.clip(slots // 4, *_CPU_PREFILL_PAGES))
            first_new_tokens = min(max_new_tokens, _CPU_FIRST_NEW_TOKENS)
        else:
            tile = _TILE
            prefill_pages = _PREFILL_PAGES
            first_new_tokens = max_new_tokens
        first_pages = slots * pages_for(first_new_tokens + _FIRST_PROMPT_TOKENS)
        return cls(
            slots=(slots, *sorted((size for size in fewer if 0 < size < slots), reverse=True)),
            entries=doubled_to(pages_for(longest_prompt) + own_pages, _FEWEST_ENTRIES),
            first_pages=first_pages + _FEWEST_ENTRIES,
            most_pages=most_pages,
            prefill_pages=max(min(prefill_pages, budget.forward_tokens // PAGE), 1),
            tile=tile,
        )

    def groups(self, slots: int) -> int:
        """Rows that find no place in one read their trunk by themselves."""
        return math.ceil(min(slots / 2, self.slots[0] / 4))

    def pool_pages(self, used: int) -> int:
        pages = doubled_to(used, self.first_pages)
        return min(pages, self.most_pages + 1) if used <= self.most_pages + 1 else pages

    def pause_at(self, live: int, slots: int) -> int:
        """The live rows at which it pays to fill slots again, or to go on with fewer."""
        next_size = max((size for size in self.slots if size < slots), default=0)
        return max(live - max(slots // 8, 1), next_size if next_size < live else 0)


@dataclass(frozen=True)
class Stream:
    """One request's sampling. Every host runs the same schedule."""

    decoding: Decoding
    sizes: Sizes
    mesh: Mesh
    variables: Variables
    max_new_tokens: int
    sampling: Sampling
    key: jax.Array
    length_at_stop: Callable[[Sequence[int]], int | None]  # Of new tokens that have come to a stop string.

    def finished(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """The rows with their tokens, a few at a time as they finish."""
        sizes = self.sizes
        shards = batch_shards(self.mesh)
        in_order = sorted(rows, key=lambda row: row.prompt)
        each = math.ceil(len(rows) / shards)
        schedules = [
            Schedule(in_order[shard * each : (shard + 1) * each], self.max_new_tokens, sizes.most_pages)
            for shard in range(shards)
        ]
        pool = None
        while any(schedule.live or schedule.waiting for schedule in schedules):
            new = [schedule.start_rows(sizes.slots[0], sizes.prefill_pages) for schedule in schedules]
            pool = self._large_enough(pool, max(schedule.pages_used for schedule in schedules))
            for start in range(0, max(map(len, new)), count := sizes.prefill_pages):
                prompts = [prefill_of(pages[start : start + count], count, sizes.entries) for pages in new]
                pool = prefill(self.decoding, self.variables, pool, self._placed(prompts))
            pool, (ids, log_probs) = self._decoded(pool, schedules)
            yield [row for own in zip(schedules, ids, log_probs, strict=True) for row in self._record(*own)]

    def _large_enough(self, pool: Pool | None, used: int) -> Pool:
        pages = self.sizes.pool_pages(used)
        if pool is None:
            return self._committed(empty_pool(self.decoding, batch_shards(self.mesh), pages))
        return pool if pool.keys.shape[3] == pages else grown(self.decoding, pool, pages)

    def _committed(self, pool: Pool) -> Pool:
        """As the programs return it, or they would be compiled once more."""
        return pool if self.mesh.size > 1 else jax.device_put(pool, weight_shardings(self.mesh, pool))

    def _decoded(self, pool: Pool, schedules: Sequence[Schedule]) -> tuple[Pool, Completions[np.ndarray]]:
        sizes = self.sizes
        live = [len(schedule.live) for schedule in schedules]
        count = min(size for size in sizes.slots if size >= max(live))
        slots = self._placed([schedule.slots(count, sizes.groups(count), sizes.entries) for schedule in schedules])
        pause_at = sum(sizes.pause_at(rows, count) for rows in live)
        request = self.sampling, self.key, self.max_new_tokens, pause_at
        pool, completions = decode(self.decoding, self.variables, pool, slots, *request)
        return pool, to_host(completions)

    def _record(self, schedule: Schedule, ids: np.ndarray, log_probs: np.ndarray) -> list[Row]:
        """Adds tokens [slots, PAGE] to the live rows, and returns those that they finish."""
        finished = []
        counts = (ids != PAD).sum(-1).tolist()
        for row, count, new, scores in zip(schedule.live, counts, ids.tolist(), log_probs.tolist(), strict=False):
            row.ids += new[:count]
            row.log_probs += scores[:count]
            if (length := self.length_at_stop(row.ids)) is not None:
                del row.ids[length:], row.log_probs[length:]
            if length is not None or row.ids[-1] in self.decoding.stop_ids or len(row.ids) == self.max_new_tokens:
                finished.append(row)
        schedule.finish(finished)
        return finished

    def _placed(self, by_shard: Sequence[Any]) -> Any:
        arrays = jax.tree.map(lambda *shards: np.stack(shards), *by_shard)
        return arrays if self.mesh.size == 1 else to_devices(arrays, batch_sharding(self.mesh))
