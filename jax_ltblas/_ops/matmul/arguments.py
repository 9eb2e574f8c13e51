"""Checks the addend, bias, scales and activation that a caller gives, and puts them in form."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import keeps_kind, scale_dtype
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.jax_internals import is_staging
from jax_ltblas._core.operands import as_operand
from jax_ltblas._ops.matmul.epilogue import ACTIVATIONS
from jax_ltblas._ops.matmul.product import Activation, Labels, Product, Terms

_INT32_LIMIT = 2**31
_LACK_PREFERRED_TYPE = ("gemv", "geam")


def check_activation(operation: str, activation: Any) -> None:
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(
            f"{operation}: activation must be None, 'relu' or 'gelu', not {activation!r}"
        )


def as_transpose(operation: str, name: str, flag: Any) -> bool:
    # BLAS's "N" is true to Python, and would transpose a square matrix with no error.
    if isinstance(flag, str | bytes):
        raise TypeError(f"{operation}: {name} must be True or False, not {flag!r}")
    return bool(flag)


def as_scale(operation: str, name: str, scale: Any) -> Any:
    """None for one, a Python number for a constant, else a scalar array."""
    if isinstance(scale, np.generic | np.ndarray) and scale.ndim == 0:
        scale = scale.item()
    if isinstance(scale, int | float | complex):
        scale = _simplest(scale)
        if scale == 1:
            return None
        # As a constant, each new value in an eager call would compile a program.
        overflows = isinstance(scale, int) and abs(scale) >= _INT32_LIMIT
        if scale == 0 or overflows or is_staging():
            return scale
    scale = as_operand(operation, name, scale)
    if scale.ndim:
        raise ValueError(f"{operation}: {name} must be a scalar, not of shape {scale.shape}")
    return scale


def _simplest(number: complex) -> complex:
    """So that 2.0 can scale integers."""
    if number.imag:
        return number
    real = number.real
    return int(real) if abs(real) < _INT32_LIMIT and real == int(real) else real


def with_epilogue(
    operation: str,
    product: Product,
    shape: Sequence[Any],
    given: Terms,
    activation: Activation | None,
    addend_name: str = "c",
) -> tuple[Product, list[jax.Array]]:
    """The product with its epilogue, and the terms that are operands. `shape` is the result's."""
    names = "alpha", addend_name, "beta", "bias"
    check_kinds(operation, "product", product.dtype, **dict(zip(names, given, strict=True)))
    _check_activation_kind(operation, activation, product.dtype)
    alpha, addend, beta, bias = given
    alpha, beta = (
        scale.astype(scale_dtype(product.dtype)) if isinstance(scale, jax.Array) else scale
        for scale in (alpha, beta)
    )
    addend_labels = bias_labels = None
    if addend is not None:
        _check_broadcast(operation, addend_name, addend, shape)
    if addend is None or (not isinstance(beta, jax.Array) and beta == 0):
        addend = beta = None
    else:
        addend, addend_labels = _labelled(addend.astype(product.dtype), shape, product.out)
    if bias is not None:
        _check_bias(operation, bias, shape)
        bias, bias_labels = bias.astype(product.dtype), product.out[-1:]

    alpha_labels, beta_labels = (() if isinstance(s, jax.Array) else s for s in (alpha, beta))
    terms = Terms(alpha_labels, addend_labels, beta_labels, bias_labels)
    arrays = [term for term in (alpha, addend, beta, bias) if isinstance(term, jax.Array)]
    return product.replace(terms=terms, activation=activation), arrays


def check_kinds(operation: str, result: str, dtype: np.dtype, **terms: Any) -> None:
    hint = ", or set preferred_element_type" * (operation not in _LACK_PREFERRED_TYPE)
    for name, term in terms.items():
        if term is not None and not keeps_kind(source := jnp.result_type(term), dtype):
            raise TypeError(
                f"{operation}: {name} is {source}, which the {dtype} {result} cannot hold; "
                f"convert the operands{hint}"
            )


def _check_activation_kind(operation: str, activation: str | None, dtype: np.dtype) -> None:
    if activation == "gelu" and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{operation}: activation 'gelu' needs a floating product, not {dtype}")
    if activation == "relu" and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{operation}: activation 'relu' needs a real product, not {dtype}")


def _check_broadcast(operation: str, name: str, term: jax.Array, shape: Sequence[Any]) -> None:
    with naming_operands(operation, **{name: term}):
        operands = (jax.ShapeDtypeStruct(s, jnp.float32) for s in (shape, term.shape))
        with jax.numpy_rank_promotion("allow"):
            summed = jax.eval_shape(jnp.add, *operands)
    if summed.shape != tuple(shape):
        raise ValueError(
            f"{operation}: {name} of shape {term.shape} does not broadcast to the product's {shape}"
        )


def _check_bias(operation: str, bias: jax.Array, shape: Sequence[Any]) -> None:
    if bias.shape != tuple(shape[-1:]):
        raise ValueError(
            f"{operation}: bias must have shape {tuple(shape[-1:])}, one element for each column "
            f"of the product, not {bias.shape}"
        )


def _labelled(term: jax.Array, shape: Sequence[Any], out: Labels) -> tuple[jax.Array, Labels]:
    """Without the axes along which it is broadcast."""
    skipped = len(shape) - term.ndim
    kept = [axis for axis, size in enumerate(term.shape) if size == shape[skipped + axis]]
    squeezed = lax.squeeze(term, [axis for axis in range(term.ndim) if axis not in kept])
    return squeezed, tuple(out[skipped + axis] for axis in kept)
