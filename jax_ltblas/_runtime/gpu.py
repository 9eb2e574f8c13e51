"""The GPU that this process compiles for."""

import re
from typing import Any

import jax


def local_gpu() -> Any | None:
    """JAX's default device if that is an NVIDIA GPU, else the first such GPU. Starts JAX."""
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    default = jax.config.jax_default_device
    return default if default in gpus else next(iter(gpus), None)


def cuda_major_version(gpu: Any) -> int | None:
    """Of the CUDA libraries that XLA uses."""
    found = re.search(r"cuda (\d+)", gpu.client.platform_version)
    return int(found[1]) // 1000 if found else None


def compute_capability(gpu: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", gpu.compute_capability)))


def free_bytes(gpu: Any) -> int | None:
    """What XLA's allocator can still give, if it tells."""
    stats = gpu.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None
