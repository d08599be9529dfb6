"""A decoder with its tokenizer and mesh: prompts in, text out."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh
from tqdm import tqdm

from softrl_jax.errors import UserError
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.models.precision import snapshot
from softrl_jax.policy.budget import Budget
from softrl_jax.policy.chat import Chat, Reply
from softrl_jax.policy.decoding import Decoding
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.padding import Ids
from softrl_jax.policy.sampler import Completions
from softrl_jax.policy.schedule import Row
from softrl_jax.policy.streaming import Sizes, Stream
from softrl_jax.runtime.mesh import (
    Mesh,
    batch_sharding,
    batch_shards,
    mesh_shape,
    to_devices,
    weight_shardings,
)


class Group(NamedTuple):
    """A prompt's completions, all finished."""

    prompt: int  # Its place in the request.
    completions: Completions[np.ndarray]  # [samples, max_new_tokens]


@functools.partial(jax.jit, static_argnums=0)
def narrowed(model: Decoder, variables: Variables) -> Variables:
    """A copy that takes no gradient and gives the same outputs, in new buffers."""
    return model.for_decoding(snapshot(variables, model.dtype))


@dataclass(frozen=True)
class LanguageModel:
    model: Decoder
    chat: Chat
    mesh: Mesh
    budget: Budget

    def place[Batch](self, batch: Batch) -> Batch:
        """A pytree whose arrays have a first axis of trunks, on the devices."""
        return to_devices(batch, batch_sharding(self.mesh))

    def require_fit(self, prompt_tokens: int, new_tokens: int, where: str) -> None:
        if prompt_tokens + new_tokens > (limit := self.model.config.max_length):
            raise UserError(
                f"{where}: the prompt is too long: {prompt_tokens} tokens and {new_tokens} new ones "
                f"exceed the model's {limit} positions"
            )

    @functools.cached_property
    def sampler(self) -> LanguageModel:
        """This model as it samples and verifies. FSDP would gather every weight for every token, so there is none."""
        shape = mesh_shape(self.mesh.size, tensor=self.budget.sampling_tensor)
        if shape == self.mesh.axis_sizes:
            return self
        if isinstance(self.mesh, AbstractMesh):
            mesh: Mesh = AbstractMesh(shape, self.mesh.axis_names, self.mesh.axis_types)
        else:
            mesh = jax.sharding.Mesh(self.mesh.devices.reshape(shape), self.mesh.axis_names, self.mesh.axis_types)
        return dataclasses.replace(self, model=self.model.clone(activation_sharding=batch_sharding(mesh)), mesh=mesh)

    def for_sampling(self, variables: Variables) -> Variables:
        """The weights in the sampler's layout and dtype. A collection that is in them already is not copied."""
        return {name: self._moved({name: collection})[name] for name, collection in variables.items()}

    def frozen(self, variables: Variables) -> Variables:
        """`narrowed`, of weights that it consumes an array at a time, so that the model is never held twice."""
        wanted = narrowed.eval_shape(self.model, variables)

        def converted(leaf: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            if leaf.dtype == like.dtype:
                return leaf
            new = leaf.astype(self.model.dtype).view(like.dtype).block_until_ready()
            leaf.delete()
            return new

        return jax.tree.map(converted, variables, wanted)

    def _moved(self, weights: Variables) -> Variables:
        wanted = jax.tree.leaves(narrowed.eval_shape(self.model, weights))
        if any(leaf.dtype != like.dtype for leaf, like in zip(jax.tree.leaves(weights), wanted, strict=True)):
            weights = narrowed(self.model, weights)  # First, so that only the narrow copy travels.
        if self.mesh.size == 1:
            return weights
        return jax.device_put(weights, weight_shardings(self.sampler.mesh, weights))

    def sampling_sizes(self, rows: int, longest_prompt: int, max_new_tokens: int) -> Sizes:
        """For as many as `rows` at a time, over all the devices."""
        return Sizes.of(self.budget, math.ceil(rows / batch_shards(self.sampler.mesh)), longest_prompt, max_new_tokens)

    def stream(
        self,
        variables: Variables,
        prompts: Sequence[Ids],
        max_new_tokens: int,
        sampling: Sampling,
        key: jax.Array,
        samples: int = 1,
        most_rows: int | None = None,
    ) -> Iterator[list[Group]]:
        """`samples` completions of each prompt, as they finish. They do not depend on `most_rows` or on the budget."""
        if not prompts:
            return
        rows = [
            Row(index * samples + sample, prompt)
            for index, prompt in enumerate(map(tuple, prompts))
            for sample in range(samples)
        ]
        sizes = self.sampling_sizes(min(len(rows), most_rows or len(rows)), max(map(len, prompts)), max_new_tokens)
        decoding = Decoding(self.sampler.model, self.chat.stop_ids, sizes.tile)
        request = self.for_sampling(variables), max_new_tokens, sampling, key, self.chat.stop_length
        unfinished = [samples] * len(prompts)
        for finished in Stream(decoding, sizes, self.sampler.mesh, *request).finished(rows):
            groups = []
            for index in (row.number // samples for row in finished):
                unfinished[index] -= 1
                if not unfinished[index]:
                    groups.append(Group(index, _taken(rows[index * samples : (index + 1) * samples], max_new_tokens)))
            if groups:
                yield groups

    def complete(
        self,
        variables: Variables,
        prompts: Sequence[Ids],
        max_new_tokens: int,
        sampling: Sampling,
        key: jax.Array,
        samples: int = 1,
        most_rows: int | None = None,
    ) -> Completions[np.ndarray]:
        """All of `stream`, as [prompts, samples, max_new_tokens]."""
        parts = self.stream(variables, prompts, max_new_tokens, sampling, key, samples, most_rows)
        return in_order([group for groups in parts for group in groups])

    def generate(
        self,
        variables: Variables,
        prompts: Sequence[Ids],
        max_new_tokens: int,
        sampling: Sampling,
        key: jax.Array,
        samples: int = 1,
        batch_size: int = 64,
    ) -> list[list[Reply]]:
        """`samples` replies for each prompt, with about `batch_size` rows under way at a time."""
        replies: list[list[Reply]] = [[] for _ in prompts]
        with tqdm(desc="generating", total=len(prompts), leave=False, delay=5, disable=jax.process_index() > 0) as bar:
            for groups in self.stream(variables, prompts, max_new_tokens, sampling, key, samples, batch_size):
                for index, completions in groups:
                    replies[index] = self.chat.replies(prompts[index], completions.ids)
                bar.update(len(groups))
        return replies


def in_order(groups: Sequence[Group]) -> Completions[np.ndarray]:
    """[prompts, samples, max_new_tokens]."""
    ordered = [group.completions for group in sorted(groups, key=lambda group: group.prompt)]
    return Completions(*map(np.stack, zip(*ordered, strict=True)))


def _taken(rows: Sequence[Row], width: int) -> Completions[np.ndarray]:
    """The rows' tokens, which they then drop, so that a large request does not hold them all."""
    completions = Completions.padded([row.ids for row in rows], [row.log_probs for row in rows], width)
    for row in rows:
        row.ids = []
        row.log_probs = []
        row.own = []
    return completions
