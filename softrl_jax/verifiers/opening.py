"""From a judge's description to a verifier that can be called, and to its part in a run's identity."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from softrl_jax.errors import UserError
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.objectives.checklist import Reduction
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.loading import language_model, load_for_inference
from softrl_jax.runtime.digests import digest_of_files, digest_of_value
from softrl_jax.runtime.fingerprints import fingerprint
from softrl_jax.verifiers.function_verifier import FunctionVerifier
from softrl_jax.verifiers.interface import Verifier
from softrl_jax.verifiers.judges import FunctionJudge, Judge, LocalJudge, RemoteJudge
from softrl_jax.verifiers.local_verifier import LocalVerifier
from softrl_jax.verifiers.remote_verifier import RemoteVerifier
from softrl_jax.verifiers.usage import Meter

# These say how the verdicts are fetched, or have an identity of their own.
_NOT_COMPARED = (
    *("base_url", "key_variable", "concurrency", "retries", "timeout", "max_failed_share", "batch_size"),
    *("budget_requests", "budget_tokens", "function", "gold"),
)


def open_verifier(
    judge: Judge,
    stack: contextlib.ExitStack,
    dtype: str = "bfloat16",
    beside: LanguageModel | None = None,
    replies: Path | None = None,
    meter: Meter | None = None,
) -> Verifier:
    """A verifier that needs no policy. `stack` closes it, and a server's replies are kept in the folder `replies`.

    A local one shares the devices of the model that it runs `beside`.
    """
    if isinstance(judge, RemoteJudge):
        return stack.enter_context(contextlib.closing(RemoteVerifier(judge, replies, meter)))
    if isinstance(judge, FunctionJudge):
        return FunctionVerifier(judge)
    if isinstance(judge, LocalJudge) and judge.model:
        if beside is None:
            return LocalVerifier(judge, *load_for_inference(judge.model, dtype))
        pretrained = Pretrained.open(judge.model)
        lm = language_model(
            pretrained,
            beside.mesh,
            dtype,
            False,
            beside.model.attention,
            beside.budget.beside_sampler(),
            now=beside.chat.now,
        )
        return LocalVerifier(judge, lm, lm.frozen(pretrained.load(lm.mesh, dtype)))
    raise UserError("here there is no policy to judge with; use verifiers.remote, .local or .from_function")


def reduction_of(judge: Judge, partial_credit: float = 1.0, item_score: str = "pass") -> Reduction:
    return Reduction(judge.threshold, judge.min_votes, partial_credit, item_score)


def identity_of(judge: Judge, name: str, cache: Path) -> dict[str, Any]:
    """Whatever decides its verdicts, under keys that start with `name`."""
    found = {"kind": type(judge).__name__}
    found |= {x.name: getattr(judge, x.name) for x in dataclasses.fields(judge) if x.name not in _NOT_COMPARED}
    if isinstance(judge, RemoteJudge):
        found["extra_body"] = digest_of_value(judge.extra_body)
    if isinstance(judge, LocalJudge) and judge.model:
        found["model"] = digest_of_files(Pretrained.open(judge.model).files(), cache)
    code = fingerprint(judge.function, f"{name}.function") if isinstance(judge, FunctionJudge) else {}
    return {f"{name}.{key}": value for key, value in found.items()} | code
