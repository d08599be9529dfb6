"""Settings of the whole process, borrowed for the length of a call: the log, the allocator, and how JAX runs."""

import contextlib
import contextvars
import importlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator

from softrl_jax.runtime import heap, log
from softrl_jax.runtime.cache import cache_folder

_untuned = contextvars.ContextVar("untuned", default=False)
_lock = threading.RLock()


@contextlib.contextmanager
def settings(tune: bool = True, cache_dir: str = "", *, with_jax: bool = True) -> Iterator[None]:
    """Sets the process up for our work, and on leaving puts back what can be. Calls may nest, or overlap in threads.

    Enter before the slow imports and the first array. Whatever the host program has chosen for itself stays.

    Args:
        tune: False changes nothing, here or in the calls nested inside.
        cache_dir: Where compiled programs are kept. The default is that of the enclosing call, or `cache_folder()`.
        with_jax: False leaves JAX to a nested call, so that a command which needs no JAX does not import it.
    """
    with contextlib.ExitStack() as stack:
        if not tune:
            stack.callback(_untuned.reset, _untuned.set(True))
        if not _untuned.get():
            stack.enter_context(_log.held())
            stack.enter_context(_heap.held())
            if with_jax:
                stack.enter_context(_jax.held())
                stack.enter_context(_compilation_cache.kept_in(cache_dir))
        yield


class _Shared:
    """A context that the first of several overlapping calls enters, and the last one leaves."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._context = context
        self._entered = contextlib.ExitStack()
        self._holders = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with _lock:
            if not self._holders:
                self._entered.enter_context(self._context())
            self._holders += 1
        try:
            yield
        finally:
            with _lock:
                self._holders -= 1
                if not self._holders:
                    self._entered.close()


@contextlib.contextmanager
def _jax_tuned() -> Iterator[None]:
    with _jax_imported(), _inline_dispatch():
        yield


@contextlib.contextmanager
def _jax_imported() -> Iterator[None]:
    """The first import sets environment variables, which the host's child processes would inherit."""
    found = set(os.environ)
    importlib.import_module("jax")
    added = set(os.environ) - found
    try:
        yield
    finally:
        if not importlib.util.find_spec("libtpu"):  # It reads them as it starts, which may be after this call.
            for name in added:
                os.environ.pop(name, None)


@contextlib.contextmanager
def _jax_option(name: str, default: object, value: object) -> Iterator[None]:
    """Sets an option, unless the host has: by moving it from JAX's `default`, or in the environment."""
    import jax

    if name.upper() in os.environ or jax.config.values[name] != default:
        yield
        return
    jax.config.update(name, value)
    try:
        yield
    finally:
        if jax.config.values[name] == value:
            jax.config.update(name, default)


def _inline_dispatch() -> contextlib.AbstractContextManager[None]:
    """CPU programs run on the calling thread, whose heap keeps their scratch. It saves 19% of a Zebra step's time.

    JAX reads this once, as its CPU backend starts.
    """
    return _jax_option("jax_cpu_enable_async_dispatch", default=True, value=False)


class _CompilationCache:
    """JAX has one for the process. Of the calls under way, the latest that names a folder decides where it is."""

    def __init__(self) -> None:
        self._requested: dict[object, str] = {}
        self._options = contextlib.ExitStack()

    @contextlib.contextmanager
    def kept_in(self, cache_dir: str) -> Iterator[None]:
        call = object()
        try:
            with _lock:
                self._requested[call] = cache_dir
                self._apply()
            yield
        finally:
            with _lock:
                del self._requested[call]
                self._apply()

    def _apply(self) -> None:
        import jax
        from jax.experimental.compilation_cache.compilation_cache import reset_cache

        self._options.close()
        if not self._requested or jax.config.values["jax_compilation_cache_dir"] is not None:
            return
        chosen = next(filter(None, reversed(self._requested.values())), "")
        self._options.callback(reset_cache)  # JAX reads the folder's name once, and would go on writing there.
        self._options.enter_context(
            _jax_option("jax_compilation_cache_dir", None, str(cache_folder(chosen) / "compiled"))
        )
        self._options.enter_context(_jax_option("jax_persistent_cache_min_compile_time_secs", 1.0, 0.1))
        reset_cache()


_log = _Shared(log.shown)
_heap = _Shared(heap.tuned)
_jax = _Shared(_jax_tuned)
_compilation_cache = _CompilationCache()
