"""Runs each batch norm call many times on changing data, for a caller that has turned graphs on."""

import json
import sys

import jax
import numpy as np

import jax_ltblas as lt
from jax_ltblas._runtime import target
from jax_ltblas._runtime.extension import statistics

from support.norms import Arguments, Reference, inference, training, with_gradients
from support.numbers import assert_all_close

STEPS = 40

if sys.argv[1] == "cold":
    # As for a program that was lowered elsewhere: the first call makes cuDNN's handle and plans.
    target.current_target = lambda _: target.Target(None, None)

LAYERS = [("add_relu", -1), ("relu", 1)]
first = Arguments.draw((24, 8, 50, 8), epilogue="add_relu")


@jax.jit
def step(shift, first):
    arguments = first._replace(x=first.x + shift)
    results = []
    for epilogue, axis in LAYERS:
        given = arguments if "add" in epilogue else arguments._replace(residual=None)
        y, moments = training(epilogue, axis=axis)(given)
        trained = with_gradients(training(epilogue, axis=axis))(given, y)
        results.append((trained, inference(moments, epilogue, axis=axis)(given)))
    return shift + 0.25, results


shift, on_device = jax.device_put((np.float32(0), first))
with lt.options(implementation="ffi"):
    for _ in range(STEPS):
        shift, layers = jax.block_until_ready(step(shift, on_device))
last = first._replace(x=first.x + 0.25 * (STEPS - 1))
for (epilogue, axis), results in zip(LAYERS, layers, strict=True):
    expected = Reference(
        last if "add" in epilogue else last._replace(residual=None), epilogue, axis
    )
    wanted = expected.y, expected.mean, expected.var, expected.gradients(expected.y), expected.y
    assert_all_close(results, wanted, 1e-4)
print(json.dumps({"calls": 3 * len(LAYERS) * STEPS, **statistics()}))
