"""Runs training steps many times on changing data, for a caller that has turned graphs on."""

import json
import sys

import jax
import numpy as np

import jax_ltblas as lt
from jax_ltblas._runtime import target
from jax_ltblas._runtime.extension import statistics

from support.numbers import assert_all_close
from support.quantized import reference_step, step, uneven

STEPS, RECIPES = 40, ("fp8_row", "fp8_block")

if sys.argv[1] == "cold":
    # As for a program that was lowered elsewhere: the first call compiles and loads the kernels.
    target.current_target = lambda _: target.Target(None, None)


@jax.jit
def shrinking(size, x, w, dy):
    """Maxima that a replay failed to reset would be too large."""
    return size / 2, [step(lt.quantized_dot_general(name))(size * x, w, dy) for name in RECIPES]


arrays = uneven((256, 384)), uneven((384, 512)), uneven((256, 512))
size, on_device = jax.device_put((np.float32(2 ** (STEPS - 1)), arrays))
with lt.options(implementation="ffi"):
    for _ in range(STEPS):
        size, results = jax.block_until_ready(shrinking(size, *on_device))
assert_all_close(results, [reference_step(name, *arrays) for name in RECIPES], 1e-3)
print(json.dumps({"calls": 15 * STEPS, **statistics()}))
