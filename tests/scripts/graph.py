"""Runs fused products many times on changing data, for a caller that has turned CUDA graphs on."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltblas as lt
from jax_ltblas._runtime import target
from jax_ltblas._runtime.extension import statistics

STEPS = 60

if sys.argv[1] == "cold":
    # As for a program that was lowered elsewhere: the first call loads the library and plans.
    target.current_target = lambda _: target.Target(None, None)

rng = np.random.default_rng(0)
x, w, bias = (rng.integers(-2, 3, s).astype(np.float32) for s in ((64, 64), (64, 64), (64,)))


def step(state, x, w, bias):
    alpha, total = state
    hidden = lt.linear(x + alpha, w, bias, activation="relu", precision="highest")
    return alpha + 1, lt.gemm(hidden, w, total, alpha=alpha, precision="highest")


state, expected = (jnp.zeros(()), jnp.zeros((64, 64))), np.zeros((64, 64))
operands = jax.device_put((x, w, bias))
with lt.options(implementation="ffi"):
    program = jax.jit(step, donate_argnums=0)
    for alpha in range(STEPS):
        state = jax.block_until_ready(program(state, *operands))
        expected += alpha * np.maximum((x + alpha) @ w + bias, 0).astype(np.float64) @ w
np.testing.assert_allclose(state[1], expected, atol=1e-5 * abs(expected).max())
print(json.dumps({"calls": 2 * STEPS, **statistics()}))
