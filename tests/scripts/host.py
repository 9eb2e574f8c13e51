"""One of two hosts in a `jax.distributed` job on loopback: `host.py PORT INDEX`.

It prints a sharded training step's results, and a digest of the program that it compiled.
"""

import hashlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltblas as lt

from support.meshes import as_on_cuda, make_mesh, sharding
from support.numbers import small_integers
from support.replay import replayed_calls

address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=int(sys.argv[2]),
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    initialization_timeout=120,
)
mesh = make_mesh()


def spread(shape, text):
    whole = small_integers(shape)
    return jax.make_array_from_callback(shape, sharding(mesh, text), whole.__getitem__)


def loss(weights, x):
    return jnp.sum(jax.nn.relu(x @ weights[0] + weights[1]) @ weights[2])


def lowered(loss):
    step = jax.jit(jax.value_and_grad(loss), out_shardings=sharding(mesh, ""))
    return step.lower(weights, x)


def results(program):
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(program.compile()(weights, x))]


weights = [spread((8, 16), "x,y"), spread((16,), "y"), spread((16, 8), "y,x")]
x = spread((4, 8), "x,_")
report = {"jnp": results(lowered(loss))}
with as_on_cuda():
    program = lowered(lt.accelerate(loss))
    report["ours"] = results(program)
    try:
        lt.tune(lt.accelerate(loss), weights, x)
    except lt.UnsupportedError as error:
        report["tune"] = str(error)
report["digest"] = hashlib.sha256(program.as_text().encode()).hexdigest()
report["calls"] = len(replayed_calls)
print(json.dumps(report))
