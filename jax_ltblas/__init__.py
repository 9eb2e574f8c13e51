"""NVIDIA's math libraries inside `jax.jit`."""

import importlib
import types
from typing import TYPE_CHECKING

from jax_ltblas import tuning
from jax_ltblas._accelerate.rewrite import accelerate
from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._autotune.recorder import explain
from jax_ltblas._checkpoints.load import load_safetensors
from jax_ltblas._core.errors import TuningMissError, UnsupportedError
from jax_ltblas._core.options import options
from jax_ltblas._ops.batch_norm.api import batch_norm, batch_norm_inference
from jax_ltblas._ops.batch_norm.group_norm import group_norm
from jax_ltblas._ops.batch_norm.reference import Moments
from jax_ltblas._ops.cross_entropy.api import linear_cross_entropy
from jax_ltblas._ops.geam import geam, matrix_transpose
from jax_ltblas._ops.invariant.forms import register_forms
from jax_ltblas._ops.linalg.cholesky import cholesky
from jax_ltblas._ops.linalg.determinant import det, slogdet
from jax_ltblas._ops.linalg.inverse import inv
from jax_ltblas._ops.linalg.solve import solve, solve_triangular
from jax_ltblas._ops.linalg.spectral import eigh, svd
from jax_ltblas._ops.mlp.api import mlp
from jax_ltblas._ops.moe import moe
from jax_ltblas._ops.policies import dots_saveable
from jax_ltblas._ops.products import dot_general, gemm, gemv, linear, matmul
from jax_ltblas._ops.quantize import quantize
from jax_ltblas._ops.ragged.api import ragged_dot, ragged_dot_general
from jax_ltblas._ops.recipes.dense import quantized_dot_general
from jax_ltblas._ops.recipes.ragged import quantized_ragged_dot
from jax_ltblas._ops.sparse.container import Sparse, prune, sparsify
from jax_ltblas.tuning._tune import tune

register_forms()

__all__ = [
    "Moments",
    "Quantized",
    "Sparse",
    "TuningMissError",
    "UnsupportedError",
    "accelerate",
    "batch_norm",
    "batch_norm_inference",
    "cholesky",
    "det",
    "dot_general",
    "dots_saveable",
    "eigh",
    "explain",
    "geam",
    "gemm",
    "gemv",
    "group_norm",
    "inv",
    "linear",
    "linear_cross_entropy",
    "load_safetensors",
    "matmul",
    "matrix_transpose",
    "mlp",
    "moe",
    "options",
    "prune",
    "quantize",
    "quantized_dot_general",
    "quantized_ragged_dot",
    "ragged_dot",
    "ragged_dot_general",
    "slogdet",
    "solve",
    "solve_triangular",
    "sparsify",
    "svd",
    "tune",
    "tuning",
]

# A pickle names a function by its module, so each gets the public one, which never moves.
for _name in __all__:
    if isinstance(globals()[_name], types.FunctionType):
        globals()[_name].__module__ = __name__

if TYPE_CHECKING:
    from jax_ltblas import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        """`nnx` is imported on first use, as Flax is optional and slow to import."""
        if name == "nnx":
            return importlib.import_module("jax_ltblas.nnx")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
