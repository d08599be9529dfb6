"""Compiling for GPUs that are not there, and reading memory and collectives from the result."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

# XLA's GpuTargetConfigProto for an H100 SXM. An H200 is the same chip with more memory.
_HOPPER = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), '"12.9.0"'),
    "dnn_version": '"9.29.0"',
}
_MEMORY = {"h100": 84_942_979_072, "h200": 150_109_880_320}
_GPUS_A_HOST = 8
_COLLECTIVE = re.compile(r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")


def absent_devices(name: str, count: int) -> Sequence[jax.Device] | None:
    """Devices that can be compiled for but not run on. There are none without JAX's CUDA plugin, nor for TPUs."""
    from jax.experimental import topologies

    hosts = math.ceil(count / _GPUS_A_HOST)
    if name not in _MEMORY or count % hosts:
        return None
    device = " ".join(f"{key}: {value}" for key, value in {**_HOPPER, "device_memory_size": _MEMORY[name]}.items())
    versions = "dnn_version_info { major: 9 minor: 29 } runtime_version { major: 12 minor: 9 }"
    target = f'gpu_device_info {{ {device} }} platform_name: "CUDA" device_description_str: "{name}" {versions}'
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=target, topology=f"1x{hosts}x{count // hosts}"
        ).devices
    except NotImplementedError, RuntimeError:
        return None


class Usage(NamedTuple):
    """A compiled program's, on one device, in bytes. A collective counts by the size of its result."""

    arguments: int
    further: int  # Scratch, and results that take no argument's place.
    once: Counter[str]  # By kind of collective.
    in_loops: Counter[str]  # For one turn of each loop.


def usage_of(compiled: Any) -> Usage:
    sizes = compiled.memory_analysis()
    further = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Usage(sizes.argument_size_in_bytes, further, *collectives_in(compiled.as_text()))


def collectives_in(hlo: str) -> tuple[Counter[str], Counter[str]]:
    """The bytes of each kind of collective outside the program's loops, and inside them."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    callees: dict[str, list[str]] = defaultdict(list)
    computation = ""
    for line in hlo.splitlines():
        if header := re.match(r"(?:ENTRY )?%([\w.-]+) \(", line):
            computation = header[1]
            continue
        for called in re.findall(r"(?:calls|body|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)", line):
            callees[computation] += re.findall(r"%([\w.-]+)", called)
        if collective := _COLLECTIVE.search(line):
            found[computation][collective[2]] += _bytes_in(collective[1])
    looping = set[str]()
    waiting = re.findall(r"body=%([\w.-]+)", hlo)
    while waiting:
        if (name := waiting.pop()) not in looping:
            looping.add(name)
            waiting += callees[name]
    once = sum((sizes for name, sizes in found.items() if name not in looping), Counter[str]())
    return once, sum((found[name] for name in looping), Counter[str]())


def _bytes_in(shapes: str) -> int:
    """Of a type such as (bf16[8,4096]{1,0}, f32[])."""
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)
