"""Settings of the whole process: its log, its compilation cache and its heap."""

import logging
import os
import sys

from softrl_jax.recipes.settings import cache_folder


def keep_compilations(cache_dir: str = "") -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set one."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache_dir) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def restart_with_huge_pages() -> None:
    """Starts this command again, with glibc told to back large blocks by huge pages. It reads that only at start-up.

    XLA's CPU backend allocates a program's scratch memory anew at each call, and would fault it in 4 KB at a time.
    """
    is_own_process = sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] == sys.argv[1:] != []
    if sys.platform == "linux" and is_own_process and "GLIBC_TUNABLES" not in os.environ:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})


def show_log() -> None:
    """Our messages on standard error, without the libraries' chatter."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Or it warns that PyTorch is absent.
    logging.getLogger("absl").setLevel(logging.ERROR)
    ours = logging.getLogger("softrl_jax")
    ours.handlers, ours.propagate = [logging.StreamHandler()], False
    ours.setLevel(logging.INFO)
