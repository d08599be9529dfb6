"""An update as a sum over passes, each of which fits the token budget.

Token weights are set on the whole batch, so the passes' gradients simply add. One program gives a pass's, and a
second applies the sum.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from softrl_jax.models.decoder import Variables
from softrl_jax.policy.budget import evenly
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.runtime.mesh import batch_shards, build_sharded, to_host
from softrl_jax.training.optimizer import Metrics, Optimizer, State, compiled_update, gradient_of


class PassLoss:
    """A loss that is a sum over trunks. Subclasses are pytrees, so that one program serves every step."""

    def __call__(self, variables: Variables, batch: Any) -> tuple[jax.Array, Metrics]:
        raise NotImplementedError

    def before_updates(self, variables: Variables, batch: Any) -> Any:
        """The batch, with whatever several updates on it need from the weights before the first."""
        return batch


class Term(NamedTuple):
    """One term of the objective."""

    loss: PassLoss
    passes: Sequence[Any]  # Batches on the host, whose first axes are shared out among the devices.
    weight: float = 1.0
    name: str = ""  # Its value is logged under this, in place of its own metrics.


def in_passes(lm: LanguageModel, batch: Any, trunk_tokens: int) -> list[Any]:
    """A batch of whole trunks in parts of one shape. The last is filled up with zeros, which must add nothing."""
    trunks = len(jax.tree.leaves(batch)[0])
    shards = batch_shards(lm.mesh)
    size = evenly(trunks, shards * (lm.budget.update_tokens // trunk_tokens), shards)
    whole = jax.tree.map(lambda x: np.pad(x, [(0, -trunks % size)] + [(0, 0)] * (np.ndim(x) - 1)), batch)
    return [jax.tree.map(lambda x, start=start: x[start : start + size], whole) for start in range(0, trunks, size)]


def gradient(
    loss: PassLoss, trainable: Variables, frozen: Variables, batch: Any, weight: ArrayLike
) -> tuple[Variables, Metrics]:
    return gradient_of(lambda own, part: loss(frozen | own, part), trainable, batch, weight)


@functools.partial(jax.jit, donate_argnums=0)
def _added(total: Variables, gradients: Variables) -> Variables:
    return optax.tree.add(total, gradients)


@jax.jit
def _before_updates(loss: PassLoss, variables: Variables, batch: Any) -> Any:
    return loss.before_updates(variables, batch)


class Updater:
    """Takes steps on any terms."""

    def __init__(self, lm: LanguageModel, optimizer: Optimizer, frozen: Variables, state: State) -> None:
        self._lm = lm
        self._optimizer = optimizer
        self._frozen = frozen
        self.gradient = compiled_update(gradient, state.trainable, in_place=False)
        self._apply = compiled_update(Optimizer.apply, state)
        self._compiling: list[Future[Any]] = []

    def compile_ahead(self, state: State, term: Term) -> None:
        """Starts compiling the term's first pass on another thread. The next update waits for that."""
        part = self._lm.place(term.passes[0])
        lowered = self.gradient.lower(term.loss, state.trainable, self._frozen, part, term.weight)
        compiler = ThreadPoolExecutor(1)
        self._compiling = [compiler.submit(lowered.compile)]
        compiler.shutdown(wait=False)

    def __call__(self, state: State, terms: Sequence[Term], step: int, updates: int = 1) -> tuple[State, Metrics]:
        """`updates` steps of the optimiser on the same terms, and their mean metrics."""
        wait(self._compiling)
        passes = [(term, self._lm.place(part)) for term in terms for part in term.passes]
        if updates > 1:
            variables = self._frozen | state.trainable
            passes = [(term, _before_updates(term.loss, variables, part)) for term, part in passes]
        # A term may have no passes, as when none of its completions has an advantage.
        totals: dict[str, Any] = defaultdict(float, {term.name: 0.0 for term in terms if term.name})
        for _ in range(updates):
            state, metrics = self._once(state, passes, step)
            for name, value in metrics.items():
                totals[name] += value / updates
        return state, dict(totals)

    def _once(self, state: State, passes: Sequence[tuple[Term, Any]], step: int) -> tuple[State, Metrics]:
        total = None
        by_pass = []
        for term, part in passes:
            gradients, metrics = self.gradient(term.loss, state.trainable, self._frozen, part, term.weight)
            total = gradients if total is None else _added(total, gradients)
            del gradients  # Before the next pass makes its own.
            by_pass.append(metrics)
        if total is None:  # The optimiser's momentum and weight decay still act.
            total = build_sharded(self._lm.mesh, optax.tree.zeros_like, state.trainable)
        state, applied = self._apply(self._optimizer, state, total, step)
        sums: dict[str, Any] = defaultdict(float, {"loss": 0.0, **to_host(applied)})
        for (term, _), metrics in zip(passes, to_host(by_pass), strict=True):
            value = metrics.pop("loss")
            sums["loss"] += term.weight * value
            for name, part_sum in ({term.name: value} if term.name else metrics).items():
                sums[name] += part_sum
        return state, sums
