"""`geam` and `matrix_transpose`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.operands import as_operand, dispatch
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._ops.geam.plain import oriented
from jax_ltblas._ops.geam.primitive import add_up
from jax_ltblas._ops.geam.summands import Summand, swapped_if
from jax_ltblas._ops.matmul.arguments import as_scale, as_transpose, check_kinds


def geam(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    trans_a: bool = False,
    trans_b: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`alpha * op(a) + beta * op(b)`, with the type and shape of `op(a) + op(b)`.

    `op` swaps the last two axes if `trans_a` or `trans_b` says so, and never conjugates. `alpha`
    and `beta` are scalars, and may be traced. A scale of zero ignores its matrix, NaN or not.

    `implementation` is `"auto"`, `"ffi"` or `"xla"`; `None` takes it from `options`.
    """
    a = as_operand("geam", "a", a)
    b = None if b is None else as_operand("geam", "b", b)
    alpha, beta = as_scale("geam", "alpha", alpha), as_scale("geam", "beta", beta)
    trans_a = as_transpose("geam", "trans_a", trans_a)
    trans_b = as_transpose("geam", "trans_b", trans_b)
    options = resolve_options(implementation)
    return dispatch(_geam, options, a, trans_a, alpha, b, trans_b, beta)


def matrix_transpose(a: ArrayLike, *, implementation: Implementation | None = None) -> jax.Array:
    """`jnp.matrix_transpose`: swaps the last two axes, and never conjugates.

    `implementation` is `"auto"`, `"ffi"` or `"xla"`; `None` takes it from `options`.
    """
    a = as_operand("matrix_transpose", "a", a)
    return dispatch(_matrix_transpose, a, resolve_options(implementation))


def _matrix_transpose(a: jax.Array, options: Options) -> jax.Array:
    with naming_operands("matrix_transpose", a=a):
        _check_rank("a", a)
    return add_up([Summand(a, True, None)], options)


def _geam(options: Options, *fields: Any) -> jax.Array:
    first, second = Summand(*fields[:3]), Summand(*fields[3:])
    summands = [first] if second.matrix is None else [first, second]
    named = dict(zip("ab", (each.matrix for each in summands), strict=False))
    with naming_operands("geam", **named):
        _check_rank("a", first.matrix)
        if second.transposed and second.matrix is not None:
            _check_rank("a transposed b", second.matrix)
        result = _result_of(summands)
    check_kinds("geam", "sum", result.dtype, alpha=first.scale, beta=second.scale)
    if not isinstance(second.scale, jax.Array) and second.scale == 0:
        summands = [first]
    total = add_up([_fitted(each, result) for each in summands], options)
    return jax_internals.with_weak_type(total, result.dtype, result.weak_type)


def _check_rank(name: str, x: jax.Array) -> None:
    if x.ndim < 2:
        raise ValueError(f"{name} must have at least two axes")


def _result_of(summands: list[Summand]) -> Any:
    """jnp decides the type and the sharding, and what is an error."""

    def unscaled(*matrices: jax.Array) -> list[jax.Array]:
        pairs = zip(summands, matrices, strict=True)
        first, *rest = (oriented(each._replace(matrix=x)) for each, x in pairs)
        with jax.numpy_rank_promotion("allow"):
            return [jnp.add(first, *rest) if rest else first]

    avals = (jax.typeof(each.matrix) for each in summands)
    return jax_internals.abstract_results(unscaled, *avals)[0]


def _fitted(summand: Summand, result: Any) -> Summand:
    x, transposed, scale = summand
    if sharding := jax_internals.explicit_sharding(result):
        sharding = sharding.update(spec=jax.P(*swapped_if(transposed, sharding.spec.partitions)))
    shape, axes = swapped_if(transposed, result.shape), range(result.ndim - x.ndim, result.ndim)
    x = lax.broadcast_in_dim(x.astype(result.dtype), shape, axes, out_sharding=sharding)
    if isinstance(scale, jax.Array):
        scale = scale.astype(scale_dtype(result.dtype))
    return Summand(x, transposed, scale)
