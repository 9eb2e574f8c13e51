"""Stores what `contents` makes with the installed release, as FOLDER/cpu or FOLDER/gpu.

    python tests/released/write.py FOLDER

Write the CPU's with the oldest supported JAX, which cannot read a newer one's exports.
"""

import pathlib
import pickle
import sys

import contents
import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from jax import export

import jax_ltblas as lt

TARGETS = [
    *("matmul", "gemv", "geam", "inverse", "getri", "quantize", "find_maxima"),
    *("batch_norm_forward", "batch_norm_backward", "batch_norm_inference"),
    *("sparse_compress", "sparse_matmul"),
]
ALLOWED = [export.DisabledSafetyCheck.custom_call(f"ltblas_{name}") for name in TARGETS]


def store(folder, name, tree, state):
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(tree))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / f"{name}.orbax", state)
    # This marker holds the folder's path, which nothing reads.
    (folder / f"{name}.orbax" / "commit_success.txt").write_text("")


def write_weights(folder):
    weights = contents.weights()
    store(folder, "weights", weights, weights)
    np.savez(folder / "weights.npz", **{k: contents.meaning(w) for k, w in weights.items()})


def write_models(folder):
    models = {k: contents.converted(contents.dense_model(0), k) for k in contents.CONVERSIONS}
    store(folder, "models", models, {name: nnx.state(model) for name, model in models.items()})
    x = contents.pattern(4, 16)
    np.savez(folder / "models.npz", **{k: np.asarray(f(x), "f4") for k, f in models.items()})


def write_exports(folder, programs, implementation, platforms):
    exports = {}
    for name, (f, *arguments) in programs.items():
        with lt.options(implementation=implementation):
            jitted = jax.jit(lambda *arguments, f=f: f(*arguments))
            exported = export.export(jitted, platforms=platforms, disabled_checks=ALLOWED)
            program = bytes(exported(*arguments).serialize())
        with lt.options(implementation="xla"), jax.default_matmul_precision("highest"):
            results = [np.asarray(each, "f4") for each in jax.tree.leaves(jitted(*arguments))]
        exports[name] = program, jax.device_get(arguments), results
    name = f"exports_{implementation}_jax_{jax.__version__}.pickle"
    (folder / name).write_bytes(pickle.dumps(exports))


def write_table(folder, programs):
    for f, *arguments in map(programs.get, contents.TUNED):
        print(lt.tune(f, *arguments, budget=0.2, table=folder / "table.json"))


def main(root):
    # Exports would otherwise hold the paths of the sources.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    has_gpu = jax.default_backend() == "gpu"
    folder = pathlib.Path(root, "gpu" if has_gpu else "cpu").absolute()
    folder.mkdir(parents=True)
    write_weights(folder)
    write_models(folder)
    programs, sparse = contents.programs(), contents.sparse_programs()
    if has_gpu:
        write_exports(folder, programs | sparse, "ffi", ["cuda"])
        write_table(folder, programs | sparse)
    else:
        write_exports(folder, programs, "ffi", ["cuda"])
        portable = {name: programs[name] for name in ("scaled", "batch norm inference")} | sparse
        write_exports(folder, portable, "auto", ["cpu", "cuda"])


if __name__ == "__main__":
    main(*sys.argv[1:])
