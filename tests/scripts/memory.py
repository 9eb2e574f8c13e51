"""Prints how much memory grows: `memory.py {calls | shapes | unsearched-shapes} COUNT`."""

import functools
import gc
import json
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp

import jax_ltblas as lt
from jax_ltblas._runtime import target
from jax_ltblas._runtime.extension import statistics

SHAPES_PER_PROGRAM = 50

multiply = functools.partial(lt.matmul, implementation="ffi")
a = jnp.ones((64, 64), jnp.float32)


def used_mib():
    gc.collect()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    device = jax.devices()[0].memory_stats()["bytes_in_use"]
    # This also counts what the libraries allocate, and so what other processes do.
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    card = sum(map(int, subprocess.check_output(query).split()))
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, device // 2**20, card


def run_calls(_, count):
    for _ in range(count):
        result = multiply(a, a)
    assert result[0, 0] == 64


def run_shapes(first, count):
    # Each shape has its own M and N. Operands are made on the host, so XLA has no kernel to build.
    for start in range(first, first + count, SHAPES_PER_PROGRAM):
        lhs = jax.device_put(jax.device_get(a)[:1].repeat(2 + start // SHAPES_PER_PROGRAM, 0))
        rhs = [jax.device_get(a)[:, : 2 + i] for i in range(SHAPES_PER_PROGRAM)]
        results = jax.jit(lambda lhs, rhs: [multiply(lhs, each) for each in rhs])(lhs, rhs)
        assert all((result == 64).all() for result in jax.device_get(results))


mode, count = sys.argv[1], int(sys.argv[2])
if mode == "unsearched-shapes":
    target.current_target = lambda _: target.Target(None, None)
work = run_calls if mode == "calls" else run_shapes
warm_up = count // 10
work(0, warm_up)
before = used_mib()
work(warm_up, count)
host, device, card = (now - then for now, then in zip(used_mib(), before, strict=True))
print(json.dumps({"host_mib": host, "device_mib": device, "card_mib": card, **statistics()}))
