"""Keeps freed memory in the process, within bounds, and in huge pages. The plain twin is glibc left alone.

XLA's CPU backend allocates a program's scratch memory anew at each call, and faulting that in is slow.
All of this saves 16% of a Zebra step's time, and 26% of its peak memory.
The gains are from `python -m benchmarks.workarounds`, on 2 cores of an AMD Zen 5 with JAX 0.10.2.
"""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import platform
from collections.abc import Iterator
from pathlib import Path

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_MOST_CORES = 16  # Larger hosts are not measured, and are often shared, so they go without.
_GROWTH = 1.15
_HUGE_PAGE_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")

_is_tuned = False


@contextlib.contextmanager
def tuned() -> Iterator[None]:
    """It acts on the main thread's heap. Where tuning does not apply, or is already on, it does nothing."""
    global _is_tuned
    if _is_tuned or not applies():
        yield
        return
    with _freed_blocks_kept(), _huge_pages():
        _is_tuned = True
        try:
            yield
        finally:
            _is_tuned = False


def applies() -> bool:
    """Whether JAX will compute on a few CPU cores, with a glibc allocator that the user has not configured."""
    if platform.libc_ver()[0] != "glibc" or (os.cpu_count() or 1) > _MOST_CORES:
        return False
    if any(name.startswith("MALLOC_") for name in os.environ) or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return False
    # Asking JAX for its backend would start it, which must wait until the hosts have joined.
    has_accelerator_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator_plugin


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL("libc.so.6")
    libc.malloc.restype = libc.realloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.malloc.argtypes = libc.malloc_trim.argtypes = [ctypes.c_size_t]
    libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


@contextlib.contextmanager
def _freed_blocks_kept() -> Iterator[None]:
    """Large blocks come from the heap, and stay in it when they are freed."""
    libc = _libc()
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, 65536)
        # glibc raises its two thresholds as a program frees large blocks, but never again after a `mallopt`.
        # These are the values that it rises to. At its first ones, every array over 128 kB would be faulted in anew.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)


@contextlib.contextmanager
def _huge_pages() -> Iterator[None]:
    """Grows the heap by address space alone, and marks it. Huge pages save 7% of a language model's step."""
    if not _HUGE_PAGE_MODE.exists() or "[madvise]" not in _HUGE_PAGE_MODE.read_text():
        yield  # The kernel gives them unasked, or not at all.
        return
    libc = _libc()
    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    reserved = libc.malloc(size)
    # A block in use above the range keeps a trim from giving it back. It starts too large to land in a hole below.
    stopper = libc.realloc(libc.malloc(size), mmap.PAGESIZE)
    libc.malloc_trim(0)
    libc.free(reserved)
    _advise_heap(mmap.MADV_HUGEPAGE)
    try:
        yield
    finally:
        _advise_heap(mmap.MADV_NOHUGEPAGE)
        libc.free(stopper)


def _advise_heap(advice: int) -> None:
    start = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[44])  # `start_brk` in proc(5).
    _libc().madvise(start, _libc().sbrk(0) - start, advice)


def release() -> None:
    """Gives freed memory back, before work that could not use it: a checkpoint is written by other threads."""
    if _is_tuned:
        _libc().malloc_trim(0)


def release_if_grown(usual: int | None) -> int | None:
    """Call after each step, with what it last returned: the resident size after the first step since a release."""
    if not _is_tuned:
        return None
    resident = int(Path("/proc/self/statm").read_text().split()[1])
    if usual and resident > _GROWTH * usual:
        release()
        return None
    return usual or resident
