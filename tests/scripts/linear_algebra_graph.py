"""Runs inverses, gemv and geam on changing data, for a caller that has turned graphs on."""

import json
import sys

import jax
import numpy as np

import jax_ltblas as lt
from jax_ltblas._runtime import target
from jax_ltblas._runtime.extension import statistics

from support.matrices import conditioned
from support.numbers import assert_all_close, wide

STEPS, ORDERS = 40, (3, 20, 70)

if sys.argv[1] == "cold":
    # As for a program that was lowered elsewhere: the first call compiles and loads the kernels.
    target.current_target = lambda _: target.Target(None, None)


@jax.jit
def step(alpha, batches):
    inverses = (lt.inv(lt.geam(a, alpha=alpha, trans_a=True)) for a in batches)
    pairs = zip(inverses, batches, strict=True)
    return alpha + 1, [lt.gemv(x, a[:, 0], a[:, 1], beta=1 / alpha) for x, a in pairs]


batches = [conditioned((5, order)) for order in ORDERS]
alpha, on_device = jax.device_put((np.float32(1), batches))
with lt.options(implementation="ffi"):
    for _ in range(STEPS):
        alpha, results = jax.block_until_ready(step(alpha, on_device))
expected = [np.linalg.solve(wide(a).mT, a[:, 0, :, None])[..., 0] + a[:, 1] for a in batches]
assert_all_close([STEPS * each for each in results], expected)
print(json.dumps({"calls": 3 * len(ORDERS) * STEPS, **statistics()}))
