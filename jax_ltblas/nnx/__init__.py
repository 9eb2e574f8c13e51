"""Flax NNX layers that run on this package. They need the `flax` extra."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError('jax_ltblas.nnx needs Flax: install the "flax" extra', name="flax")

from jax_ltblas.nnx._batch_norm import BatchNorm
from jax_ltblas.nnx._convert import convert
from jax_ltblas.nnx._linear import Linear

__all__ = ["BatchNorm", "Linear", "convert"]
