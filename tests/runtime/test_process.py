"""What a call changes in the process, and what it puts back. Each scene plays in a fresh interpreter."""

import ctypes
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from softrl_jax.runtime import heap, process

OPTIONS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs", "jax_cpu_enable_async_dispatch"
needs_glibc = pytest.mark.skipif(not heap.applies(), reason="the allocator is not tuned on this host")


def play(scene, folder, **variables):
    """Runs one of the functions below on `folder`, and returns its standard error."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRANSFORMERS_", "TF_"))}
    environment |= {"SOFTRL_CACHE": str(folder / "default"), **variables}
    code = f"import pathlib, sys, {__name__} as tests; tests.{scene.__name__}(pathlib.Path(sys.argv[1]))"
    root = Path(__file__).parents[2]
    ended = subprocess.run(
        [sys.executable, "-c", code, folder], cwd=root, env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    return ended.stderr


def host_state():
    import jax

    loggers = map(logging.getLogger, ("", "softrl_jax", "absl"))
    return {
        "environment": dict(os.environ),
        "logging": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        "options": [jax.config.values[name] for name in OPTIONS],
    }


def compiled_folder():
    import jax

    return jax.config.values["jax_compilation_cache_dir"]


def keeps_freed_blocks():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    size = 2**27
    block = ctypes.c_void_p(libc.malloc(size))
    ctypes.memset(block, 1, size)
    held = megabytes("VmRSS")
    libc.free(block)
    return held - megabytes("VmRSS") < 64


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def a_host_with_no_settings(folder):
    environment = dict(os.environ)
    with process.settings(with_jax=False):
        assert "jax" not in sys.modules
    with process.settings():
        import transformers.utils.logging
        from absl import logging as absl_logging

        absl_logging.warning("chatter")
        assert logging.getLogger().handlers
        logging.getLogger("softrl_jax.loop").info("ours, inside")
    logging.getLogger("softrl_jax.loop").info("ours, outside")
    assert dict(os.environ) == environment and not logging.getLogger().handlers
    assert transformers.utils.logging.get_verbosity() == logging.WARNING

    found = host_state()
    assert found["options"] == [None, 1, True]
    with pytest.raises(KeyboardInterrupt), process.settings():
        inside = host_state()
        assert inside["options"] == [str(folder / "default/compiled"), 0.1, False]
        with process.settings(cache_dir=str(folder / "inner")), process.settings():
            assert compiled_folder() == str(folder / "inner/compiled")
        assert host_state() == inside
        raise KeyboardInterrupt
    assert host_state() == found

    with process.settings(tune=False), process.settings(cache_dir=str(folder)):
        assert host_state() == found and heap.release_if_grown(None) is None


def test_a_call_sets_the_process_up_and_puts_it_back(tmp_path):
    assert play(a_host_with_no_settings, tmp_path) == "ours, inside\n"


def a_host_with_its_own_settings(folder):
    import jax

    logging.basicConfig(level=logging.ERROR, format="host: %(message)s")
    jax.config.update("jax_compilation_cache_dir", str(folder / "host"))
    found = host_state()
    with process.settings(cache_dir=str(folder / "ours")):
        assert host_state() == found
        assert heap.release_if_grown(None) is None
        logging.getLogger("softrl_jax").warning("below its level")
        logging.getLogger("softrl_jax").error("ours")
    assert host_state() == found


def test_the_hosts_own_choices_win(tmp_path):
    variables = {"MALLOC_ARENA_MAX": "4", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "true"}
    assert play(a_host_with_its_own_settings, tmp_path, **variables) == "host: ours\n"


def a_host_that_compiles_too(folder):
    import jax

    jax.jit(lambda x: x + 1)(1.0)
    entered, released = threading.Event(), threading.Event()

    def later_call():
        with process.settings(cache_dir=str(folder)):
            entered.set()
            released.wait()

    found = host_state()
    thread = threading.Thread(target=later_call, daemon=True)
    with process.settings():
        thread.start()
        entered.wait()
    jax.jit(lambda x: x + 2)(1.0)  # The call that began second is still under way.
    released.set()
    thread.join()
    jax.jit(lambda x: x + 3)(1.0)
    assert host_state() == found


def test_only_what_is_compiled_during_a_call_is_cached_even_if_calls_overlap(tmp_path):
    play(a_host_that_compiles_too, tmp_path, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert len(list(tmp_path.glob("compiled/*-cache"))) == 1


def a_host_that_calls_many_times(folder):
    assert not keeps_freed_blocks()
    address_space = megabytes("VmSize")
    kept = []
    for _ in range(10):
        with process.settings(with_jax=False):
            assert keeps_freed_blocks() and heap.release_if_grown(None)
            kept.append(bytes(10_000))
        assert not keeps_freed_blocks()
    assert megabytes("VmSize") < address_space + 64
    assert " hg" not in Path("/proc/self/smaps").read_text()  # Nothing is left marked for huge pages.


@needs_glibc
def test_the_allocator_is_put_back_and_address_space_does_not_leak(tmp_path):
    assert play(a_host_that_calls_many_times, tmp_path) == ""
