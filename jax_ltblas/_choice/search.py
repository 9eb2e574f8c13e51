"""Runs a search handler from inside a lowering rule."""

import concurrent.futures
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

_REPORT = jax.ShapeDtypeStruct((16 * 1024,), np.uint8)

# Searches that overlapped would time each other.
_one_at_a_time = threading.Lock()


class Trial(NamedTuple):
    algorithm: str
    workspace_bytes: int
    microseconds: float
    failure: str


def parse_trials(report: bytes) -> list[Trial]:
    rows = (line.split("\t") for line in report.rstrip(b"\0").decode().splitlines())
    return [Trial(name, int(space), float(time), failure) for name, space, time, failure in rows]


def run_search(gpu: Any, target: str, attributes: Mapping[str, Any]) -> list[Trial]:
    def search() -> bytes:
        with jax.default_device(gpu):
            program = jax.jit(lambda: jax.ffi.ffi_call(target, _REPORT)(**attributes))
            return jax.device_get(program.lower().compile()()).tobytes()

    # A fresh thread is outside the caller's trace, mesh and other thread-local contexts.
    with _one_at_a_time, concurrent.futures.ThreadPoolExecutor(1) as thread:
        return parse_trials(thread.submit(search).result())
