"""Runs a training step several times, and prints digests of its results' bits."""

import hashlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltblas as lt
from jax_ltblas._runtime.extension import statistics

rng = np.random.default_rng(0)
# A long K and a small result invite split-K, whose order of summing shows in the last bits.
shapes = (24, 16384), (16384, 136), (136,), (136, 1001)
arrays = [rng.standard_normal(shape, np.float32) / 8 for shape in shapes]


def loss(x, w, bias, head):
    hidden = lt.linear(x, w, bias, activation="gelu").astype(jnp.bfloat16)
    return lt.matmul(hidden, head.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def step(*arrays):
    result, pullback = jax.vjp(loss, *arrays)
    return result, *pullback(result)


if "fill-the-cache" in sys.argv:
    with lt.options(implementation="ffi", deterministic=False):
        lt.explain(step, *arrays)

lowered, events = jax.jit(step).lower(*arrays), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
program = lowered.compile()
cache_hit = "/jax/compilation_cache/cache_hits" in events
digests = [
    " ".join(hashlib.sha256(x.tobytes()).hexdigest()[:8] for x in jax.device_get(program(*arrays)))
    for _ in range(5)
]
runs_on = sorted({entry.implementation for entry in lt.explain(step, *arrays)})
print(json.dumps({"digests": digests, "cache_hit": cache_hit, "runs_on": runs_on, **statistics()}))
