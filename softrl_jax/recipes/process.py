"""Settings of the whole process: its log, its compilation cache and its heap."""

import ctypes
import logging
import os
import platform

from softrl_jax.recipes.settings import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def keep_compilations(cache_dir: str = "") -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set one."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache_dir) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def keep_freed_memory() -> None:
    """Has glibc keep freed memory, which XLA's CPU backend would otherwise fault in anew at every step.

    It works if called before JAX starts its threads. It takes one shared heap, so hosts with many cores go without.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= 16:
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def show_log() -> None:
    """Our messages on standard error, without the libraries' chatter."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Or it warns that PyTorch is absent.
    logging.getLogger("absl").setLevel(logging.ERROR)
    ours = logging.getLogger("softrl_jax")
    ours.handlers, ours.propagate = [logging.StreamHandler()], False
    ours.setLevel(logging.INFO)
