"""Work that the hosts of a run divide among themselves."""

import concurrent.futures
import contextvars
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from softrl_jax.errors import UserError
from softrl_jax.runtime import interrupts

_sharing = contextvars.ContextVar("sharing", default=False)
_MEETING_SECONDS = 1.0


class _Outcome(NamedTuple):
    value: Any
    error: Exception | None


def host_count() -> int:
    """The hosts that new work is divided among. Asking starts no backend, which would claim an accelerator."""
    return jax.process_count() if jax.distributed.is_initialized() and not _sharing.get() else 1


def own_share(count: int) -> slice:
    hosts = host_count()
    index = jax.process_index() if hosts > 1 else 0
    return slice(count * index // hosts, count * (index + 1) // hosts)


def share_work(work: Callable[[slice], list[Any]], count: int) -> list[Any]:
    """Each host does `work` on its slice of `count` items, and all get every result. A stop on one stops all.

    This is where users' functions and servers are waited for, so a signal abandons the work.
    """
    if host_count() == 1:
        with interrupts.abandonable():
            return work(slice(0, count))
    share = own_share(count)
    token = _sharing.set(True)
    try:
        with interrupts.abandonable():
            mine: Any = work(share)
    except UserError as error:
        mine = error
    finally:
        _sharing.reset(token)
    results = []
    for theirs in from_each_host(mine):
        if isinstance(theirs, UserError):
            raise theirs
        results += theirs
    return results


def from_each_host(value: Any) -> list[Any]:
    """Every host's `value`, in their order."""
    payload = np.frombuffer(pickle.dumps(value), np.uint8)
    # A power of two, so that few shapes are compiled. Unpickling ignores the padding.
    size = 1 << int(multihost_utils.process_allgather(np.int32(len(payload))).max()).bit_length()
    parts = multihost_utils.process_allgather(np.pad(payload, (0, size - len(payload))))
    return [pickle.loads(part.tobytes()) for part in parts]


def on_first_host[Value](work: Callable[[], Value]) -> Value:
    """Every host calls this, the first does `work`, and all get its result or its error. `work` has no collectives.

    The hosts meet every second meanwhile, so that `work` may outlast the timeout of any collective or barrier.
    """
    if host_count() == 1:
        return work()
    if jax.process_index() > 0:
        while (outcome := from_each_host(None)[0]) is None:
            pass
        if outcome.error:
            raise outcome.error
        return outcome.value
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(_alone, work)
        while not concurrent.futures.wait([future], _MEETING_SECONDS).done:
            from_each_host(None)
    error = future.exception()
    from_each_host(_Outcome(None, _for_other_hosts(error)) if error else _Outcome(future.result(), None))
    return future.result()


def _alone[Value](work: Callable[[], Value]) -> Value:
    _sharing.set(True)  # In this thread only.
    return work()


def _for_other_hosts(error: BaseException) -> Exception:
    """One that can be pickled, and that the same handlers catch, so that the hosts stay in step."""
    if isinstance(error, UserError):
        return error
    kind = OSError if isinstance(error, OSError) else RuntimeError
    return kind(f"on the first host: {type(error).__name__}: {error}")
