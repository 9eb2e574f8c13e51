"""Flax NNX layers that run on this package. They need the `flax` extra."""

import importlib.util

import jax

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError('jax_ltblas.nnx needs Flax: install the "flax" extra', name="flax")
try:
    importlib.import_module("flax.nnx")
except (ImportError, AttributeError) as error:
    # Flax relies on private names, so a new JAX can break it until its own next release.
    raise ImportError(
        f"jax_ltblas.nnx needs flax.nnx, which fails to import on JAX {jax.__version__} ({error}). "
        "Install a Flax and a JAX that work together, such as flax==0.12.12 and jax==0.11.2.",
        name="flax.nnx",
    ) from error

from jax_ltblas.nnx._convert import convert
from jax_ltblas.nnx._linear import Linear
from jax_ltblas.nnx._norms import BatchNorm, GroupNorm

__all__ = ["BatchNorm", "GroupNorm", "Linear", "convert"]
