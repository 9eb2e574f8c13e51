"""`ragged_dot` and `ragged_dot_general`, which put any dimension numbers in two simple forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.operands import (
    as_int32,
    as_operand,
    dispatch_trees,
    is_spread_over_devices,
    with_auto_axes,
)
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._ops.invariant.steadying import steadily
from jax_ltblas._ops.matmul.arguments import (
    OutSharding,
    Request,
    as_dimension_numbers,
    label_dot_general,
)
from jax_ltblas._ops.matmul.op import dense_product
from jax_ltblas._ops.matmul.product import DEFAULT, FP8_PRESETS, without
from jax_ltblas._ops.policies import dots_saveable
from jax_ltblas._ops.quantized_products import (
    check_row_scales,
    checked_operand,
    quantized_result_dtype,
    stand_in,
    widened,
)
from jax_ltblas._ops.ragged.op import RAGGED_ROWS, RAGGED_SUMS
from jax_ltblas._ops.ragged.reference import Ragged
from jax_ltblas._ops.ragged.scaled import SCALED_ROWS, kernel_takes
from jax_ltblas._ops.weight_only.products import weight_only_rows

Numbers = lax.RaggedDotDimensionNumbers

ROWS_BY_EXPERTS = Numbers((([1], [1]), ([], [])), [0], [0])


def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`lax.ragged_dot`: multiplies each group of the rows of `lhs[M, K]` by its own `rhs[G, K, N]`.

    Args:
        rhs: It may be `Quantized`, and then `lhs` may be too. Result types are then `matmul`'s.
        group_sizes: The rows of each group, in order. Rows past their sum give zero, a sum past M
            is cut off, and a negative size counts as zero.
        group_offset: An integer of shape `()` or `(1,)`, which may be traced. `rhs` then holds the
            groups of `group_sizes` from that one on, and the other groups' rows give zero.
        implementation: As in `options`. `None` takes it from there.
    """
    request = Request.of(precision, preferred_element_type, out_sharding)
    arrays = lhs, rhs, group_sizes, group_offset
    return _call("ragged_dot", ROWS_BY_EXPERTS, request, implementation, *arrays)


def ragged_dot_general(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`lax.ragged_dot_general`, whose ragged dimension may be free, contracted or a batch.

    The other arguments are `ragged_dot`'s. `group_offset` needs a group dimension in `rhs`.
    """
    if not isinstance(numbers := ragged_dot_dimension_numbers, Numbers):
        raise TypeError(
            "ragged_dot_general: ragged_dot_dimension_numbers must be "
            f"lax.RaggedDotDimensionNumbers, not {type(numbers).__name__}"
        )
    request = Request.of(precision, preferred_element_type, out_sharding)
    arrays = lhs, rhs, group_sizes, group_offset
    return _call("ragged_dot_general", numbers, request, implementation, *arrays)


def _call(
    name: str, numbers: Numbers, request: Request, implementation: Any, *values: Any
) -> jax.Array:
    lhs, rhs = map(functools.partial(checked_operand, name), ("lhs", "rhs"), values)
    sizes = as_operand(name, "group_sizes", values[2])
    offset = None if values[3] is None else as_operand(name, "group_offset", values[3])
    static = name, numbers, request, resolve_options(implementation)
    return dispatch_trees(ragged_product, static, lhs, rhs, sizes, offset)


def ragged_product(
    name: str,
    numbers: Numbers,
    request: Request,
    options: Options,
    lhs: Any,
    rhs: Any,
    sizes: jax.Array,
    offset: jax.Array | None = None,
    *,
    form: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """Checks the operands, and gives them to `form`, which by default suits the numbers."""
    with naming_operands(name, lhs=lhs, rhs=rhs, group_sizes=sizes):
        held = sizes if offset is None else _held_sizes(numbers, rhs, sizes, offset)

        if isinstance(rhs, Quantized):
            dense = None if isinstance(lhs, Quantized) else lhs.dtype
            dtype = quantized_result_dtype(dense, request.preferred_element_type)
            avals = [stand_in(x, dtype) for x in (lhs, rhs)]
            request = request._replace(preferred_element_type=None)
        elif isinstance(lhs, Quantized):
            raise TypeError("lhs may be Quantized only if rhs is; pass lhs.dequantize()")
        else:
            avals = [jax.typeof(lhs), jax.typeof(rhs)]

        def by_lax(a: jax.Array, b: jax.Array, sizes: jax.Array) -> list[jax.Array]:
            pairs = (a, lhs), (b, rhs)
            a, b = (x.mT if isinstance(q, Quantized) and q._is_transposed else x for x, q in pairs)
            return [lax.ragged_dot_general(a, b, sizes, numbers, **request._asdict())]

        # lax decides the type and the sharding, and what is an error.
        [result] = jax_internals.abstract_results(by_lax, *avals, jax.typeof(held))
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    [axis] = numbers.lhs_ragged_dimensions
    form = form or (_by_batch if axis in batch else _by_sums if axis in contracted else _by_rows)
    ragged = Ragged(result.dtype, request.precision, held.shape[-1])

    def compute(lhs: Any, rhs: Any, *grouping: jax.Array) -> jax.Array:
        if isinstance(lhs, Quantized) and (pair := _in_8_bits(numbers, ragged, options, lhs, rhs)):
            sizes, *offset = map(as_int32, grouping)
            # A table that was tuned for the product of widened rows lacks this operation.
            lenient = options.without_library_demands
            return SCALED_ROWS.on(ragged, lenient, *pair, sizes, *(x.reshape(()) for x in offset))
        if isinstance(lhs, Quantized):
            lhs = lhs._logical(widened(lhs._coded(), ragged.dtype))
        if isinstance(rhs, Quantized) and not (form is _by_rows and _is_stack(numbers, rhs)):
            # A backward pass dequantises again, to keep no wide copy.
            return jax.checkpoint(by_dense, policy=dots_saveable)(lhs, rhs, *grouping)
        return form(numbers, ragged, options, lhs, rhs, *grouping).reshape(result.shape)

    def by_dense(lhs: jax.Array, rhs: Quantized, *grouping: jax.Array) -> jax.Array:
        return compute(lhs, rhs.dequantize().astype(lhs.dtype), *grouping)

    grouping = (sizes,) if offset is None else (sizes, offset)
    check_row_scales(name, options, lhs, contracted)
    steady = functools.partial(steadily, options, compute)
    value = with_auto_axes(steady, jax_internals.explicit_sharding(result), lhs, rhs, *grouping)
    return jax_internals.with_weak_type(value, result.dtype, result.weak_type)


def _in_8_bits(
    numbers: Numbers, ragged: Ragged, options: Options, lhs: Quantized, rhs: Quantized
) -> tuple[Blocked, Blocked] | None:
    """Gives rows `[M, K]` and experts `[G, N, K]`, if the tensor cores can take them as stored."""
    (terms, rhs_terms), batches = as_dimension_numbers(numbers.dot_dimension_numbers)
    layout = (
        lhs.ndim,
        rhs.ndim,
        terms,
        *map(tuple, (numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions)),
    )
    if options.implementation == "xla" or any(batches) or layout != (2, 3, (1,), (0,), (0,)):
        return None
    if lhs._is_transposed or rhs_terms != (1 if rhs._is_transposed else 2,):
        return None
    x, w = lhs._coded(), rhs._coded()
    if not (x.is_plain and w.is_plain) or any(is_spread_over_devices(e.values) for e in (x, w)):
        return None
    pair = x.blocked(), w.blocked()
    # FP8 sums on tensor cores have fewer bits than a higher precision promises.
    is_default = ragged.precision in (DEFAULT, *FP8_PRESETS)
    return pair if is_default and kernel_takes(*pair, ragged.dtype) else None


def _is_stack(numbers: Numbers, rhs: Quantized) -> bool:
    """Says whether the weights are `[*batch, G]` matrices, with one contracted axis."""
    (_, terms), (_, batch) = numbers.dot_dimension_numbers
    leading = *batch, *numbers.rhs_group_dimensions
    return len(terms) == 1 and leading == tuple(range(rhs.ndim - 2))


def _held_sizes(numbers: Numbers, rhs: jax.Array, sizes: jax.Array, offset: jax.Array) -> jax.Array:
    """Checks an offset, and gives sizes of the shape that lax, which takes none, expects."""
    if not jnp.issubdtype(offset.dtype, jnp.integer) or offset.shape not in ((), (1,)):
        given = jax.typeof(offset)
        raise TypeError(f"group_offset must be an integer of shape () or (1,), not {given}")
    axes = numbers.rhs_group_dimensions
    if len(axes) != 1 or not 0 <= axes[0] < rhs.ndim:
        raise TypeError("group_offset needs rhs to have one group dimension")
    if not sizes.ndim or sizes.shape[-1] < rhs.shape[axes[0]]:
        raise TypeError(f"group_sizes must list at least the {rhs.shape[axes[0]]} groups of rhs")
    return sizes[..., : rhs.shape[axes[0]]]


def _merged(x: jax.Array, leading: Sequence[int], *groups: Sequence[int]) -> jax.Array:
    """Keeps the leading axes, and makes one axis of each group."""
    order = [*leading, *(axis for group in groups for axis in group)]
    merged = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose(order).reshape(*(x.shape[axis] for axis in leading), *merged)


def _sizes_for(sizes: jax.Array, batch_rank: int, lhs: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Gives the sizes along one axis that merges the ragged one with the others of `axes`."""
    sizes = lax.broadcast_to_rank(as_int32(sizes), batch_rank + 1)
    length, *inner = (lhs.shape[axis] for axis in axes)
    return jnp.clip(sizes, 0, length) * math.prod(inner) if inner else sizes


def _split_at(axes: Sequence[int], index: int) -> tuple[Sequence[int], Sequence[int]]:
    return axes[:index], axes[index:]


def _by_rows(
    numbers: Numbers,
    ragged: Ragged,
    options: Options,
    lhs: jax.Array,
    rhs: jax.Array | Quantized,
    sizes: jax.Array,
    *offset: jax.Array,
) -> jax.Array:
    (lhs_terms, rhs_terms), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    free = without(range(lhs.ndim), (*lhs_terms, *lhs_batch))
    outer, rows = _split_at(free, free.index(numbers.lhs_ragged_dimensions[0]))
    rank = len(lhs_batch) + len(outer)
    x, shared = _merged(lhs, (*lhs_batch, *outer), rows, lhs_terms), range(len(lhs_batch), rank)
    offsets = (as_int32(each).reshape((1,) * rank) for each in offset)
    grouping = _sizes_for(sizes, rank, lhs, rows), *offsets
    if isinstance(rhs, Quantized):
        ragged = ragged._replace(transposed=(rhs.ndim - 1 in rhs_terms) != rhs._is_transposed)
        coded = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, shared), rhs._coded())
        return weight_only_rows(ragged, options, x, coded, *grouping)
    groups = numbers.rhs_group_dimensions
    columns = without(range(rhs.ndim), (*rhs_terms, *rhs_batch, *groups))
    # The weights stay as they are stored, so that no gradient saves a transposed copy.
    transposed = rhs.ndim - 1 in rhs_terms and bool(columns)
    w = _merged(
        rhs, rhs_batch, groups, *((columns, rhs_terms) if transposed else (rhs_terms, columns))
    )
    ragged = ragged._replace(transposed=transposed)
    return RAGGED_ROWS(x, jnp.expand_dims(w, shared), *grouping, ragged=ragged, options=options)[0]


def _by_sums(
    numbers: Numbers,
    ragged: Ragged,
    options: Options,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
) -> jax.Array:
    all_terms, batches = numbers.dot_dimension_numbers
    place = all_terms[0].index(numbers.lhs_ragged_dimensions[0])
    matrices = []
    for x, terms, batch in zip((lhs, rhs), all_terms, batches, strict=True):
        outer, rows = _split_at(terms, place)
        matrices.append(
            _merged(x, (*batch, *outer), rows, without(range(x.ndim), (*terms, *batch)))
        )
    # Contracted axes outside the ragged one have sizes of their own, so they start as a batch.
    batch_rank = len(batches[0])
    sizes = _sizes_for(sizes, batch_rank + place, lhs, all_terms[0][place:])
    wide = ragged._replace(dtype=scale_dtype(ragged.dtype)) if place else ragged
    [sums] = RAGGED_SUMS(*matrices, sizes, ragged=wide, options=options)
    if place:
        sums = sums.sum(range(batch_rank, batch_rank + place), wide.dtype).astype(ragged.dtype)
    return jnp.moveaxis(sums, batch_rank, 0)


def _by_batch(
    numbers: Numbers, ragged: Ragged, options: Options, lhs: jax.Array, rhs: jax.Array, _: jax.Array
) -> jax.Array:
    """As in lax, the groups of a batch make no difference."""
    request = Request(ragged.precision, ragged.dtype, None)
    dense = as_dimension_numbers(numbers.dot_dimension_numbers)
    product = label_dot_general(lhs, rhs, dense, request).product
    return dense_product(product, options, lhs, rhs)
