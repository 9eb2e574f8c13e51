"""NVIDIA's math libraries inside `jax.jit`."""

from jax_ltblas import tuning
from jax_ltblas._accelerate.api import accelerate
from jax_ltblas._choice.explain import explain
from jax_ltblas._core.errors import TuningMissError, UnsupportedError
from jax_ltblas._core.options import options
from jax_ltblas._ops.matmul.api import dot_general, gemm, linear, matmul
from jax_ltblas._ops.policies import dots_saveable
from jax_ltblas.tuning._tune import tune

__all__ = [
    "TuningMissError",
    "UnsupportedError",
    "accelerate",
    "dot_general",
    "dots_saveable",
    "explain",
    "gemm",
    "linear",
    "matmul",
    "options",
    "tune",
    "tuning",
]
