"""What the notebooks share: random arrays, an error and a clock."""

import os
import pathlib
import statistics
import tempfile
import time
import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jax_ltblas as lt

ON_GPU = jax.default_backend() == "gpu"

_ROUNDS, _TURN_SECONDS, _MOST_CALLS = 7, 0.02, 20

_rng = np.random.default_rng(0)
_folder = tempfile.TemporaryDirectory()


def start():
    """Names the device, and sets the reader's own tuning aside by naming an empty table."""
    os.environ["JAX_LTBLAS_TABLE"] = str(empty_table("untuned.json"))
    plt.rcParams.update({"figure.dpi": 90, "figure.constrained_layout.use": True, "font.size": 9})
    warnings.filterwarnings("ignore", "IProgress not found")
    # Outputs are committed, so they name no files.
    warnings.formatwarning = lambda message, category, *_: f"{category.__name__}: {message}\n"
    sizes = "full" if ON_GPU else "small"
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {sizes} sizes")


def empty_table(name):
    """Its file lasts as long as the process."""
    path = pathlib.Path(_folder.name, name)
    lt.tuning.Table().save(path)
    return path


def normal(*shape, dtype=jnp.bfloat16, scale=1.0):
    values = _rng.standard_normal(shape, np.float32)
    values *= scale
    return jax.device_put(values.astype(dtype))


def float64(x):
    return np.asarray(x).astype(np.float64)


def error(actual, expected):
    """Relative, in the Frobenius norm."""
    actual, expected = float64(actual), float64(expected)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def microseconds(contenders):
    """Takes `{name: (function, *arguments)}`, and gives each name's time a call.

    After a warm-up they take turns, and the median turn counts. The clock is the wall's, so under
    about 200 µs a call it measures the host as much as the device.
    """

    def turn(name, calls):
        function, *arguments = contenders[name]
        begin = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - begin) / calls

    calls = {}
    for name in contenders:
        turn(name, 1)
        calls[name] = min(int(_TURN_SECONDS / turn(name, 1)) + 1, _MOST_CALLS)
    samples, names = {name: [] for name in contenders}, list(contenders)
    for _ in range(_ROUNDS):
        for index in _rng.permutation(len(names)):
            samples[names[index]].append(turn(names[index], calls[names[index]]))
    return {name: 1e6 * statistics.median(turns) for name, turns in samples.items()}
