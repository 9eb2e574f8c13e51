"""The product with a weight in cuSPARSELt's format, as an `Op`."""

import contextlib
import functools
import math
import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.blocks import Blocked, block_count
from jax_ltblas._autotune.candidates import Candidate, Computation, Measurement, StaleError, XlaRole
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import INTEGER_DEVIATION, TOLERANCES, Operand, Samples
from jax_ltblas._autotune.timing import Budget
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import BF16, F32, FP8, I8, I32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.jax_internals import ad
from jax_ltblas._core.operands import substituted
from jax_ltblas._core.options import Options, resolve_options
from jax_ltblas._op.derivatives import Jvp, jvp_of_reference
from jax_ltblas._op.op import Batched, Op
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import ShardingRule
from jax_ltblas._ops.matmul.op import dense_product
from jax_ltblas._ops.matmul.product import Terms
from jax_ltblas._ops.matmul.reference import reference_product
from jax_ltblas._ops.matmul.tuning import FP8_TOLERANCE
from jax_ltblas._ops.scaled.multiply import multiply
from jax_ltblas._ops.sparse.arrangement import (
    AlgorithmChoice,
    Arrangement,
    Layer,
    SparseProblem,
    accepted_arrangements,
    arrangements_for,
    check_configuration,
    execute,
    first_compile_search,
    time_configurations,
)
from jax_ltblas._ops.sparse.compression import compress
from jax_ltblas._ops.sparse.cusparselt import require_right_results
from jax_ltblas._ops.sparse.pattern import pruned
from jax_ltblas._ops.sparse.storage import ERROR_HINT, Storage, check_architecture, library_for
from jax_ltblas._runtime.target import Target

# The tuner keeps this many for each padding, since the cost of its passes is only estimated.
_SHORTLISTED = 2
_TIMING_FRACTION = 0.3

# Within these bounds, one product takes as much of the identity as is no larger than the weight.
_IDENTITY_ROWS = range(256, 4096)

# On an H100, an FP8 sum of this many terms of one sign loses about 0.2%.
PIECE = 256
# Decompressing multiplies K rows, so it pays before the pieces have as many.
_FEW_TOKENS = PIECE // 2


def on_library(choice: AlgorithmChoice) -> Candidate:
    arrangement, algorithm, _, note = choice
    config = {"configuration": algorithm.configuration, **_config_of(arrangement)}
    run = functools.partial(execute, arrangement, algorithm)
    return Candidate(
        "ffi", config, f"{arrangement}; {algorithm}{note}", run, _direct_arrays(arrangement)
    )


def _direct_arrays(arrangement: Arrangement) -> frozenset[int]:
    problem, call = arrangement.problem, arrangement.call
    layer = problem.layer
    result = 2 + 2 * layer.is_scaled + layer.has_bias
    has_whole_tokens = arrangement.call_count == 1 and call.tokens == problem.tokens
    has_whole_columns = call.weights.columns == layer.storage.columns
    is_direct = {
        0: has_whole_tokens and call.weights.depth == layer.storage.depth,
        result - 1: call.has_bias and has_whole_columns,
        1: True,
        result: has_whole_tokens and has_whole_columns and arrangement.is_fused,
    }
    return frozenset(index for index, direct in is_direct.items() if direct)


def _config_of(arrangement: Arrangement) -> Config:
    """Gives the config of an arrangement, and leaves out whatever is the default."""
    default = arrangements_for(arrangement.problem)[0][0]
    padded = {"padded": {"m": arrangement.tokens}} if arrangement.tokens != default.tokens else {}
    return padded | ({"fused": False} if arrangement.is_fused != default.is_fused else {})


class SparseMatmul(Op):
    name = "sparse_matmul"
    primitive_name = "ltblas_sparse_product"
    routines = ("cusparselt",)
    error_hint = ERROR_HINT

    def reference(self, x: jax.Array, *_: jax.Array, layer: Layer) -> list[jax.Array]:
        """Gives only the result's type, because XLA cannot read the weight."""
        unknown = (x[..., :1].astype(F32) * np.nan).astype(layer.dtype)
        return [jnp.broadcast_to(unknown, (*x.shape[:-1], layer.storage.columns))]

    def jvp(
        self, primals: Sequence[jax.Array], dots: Sequence[Any], *, layer: Layer, options: Options
    ) -> Jvp:
        y = sparse_product(layer, options, *primals)
        tangent = _linear_tangent(layer._replace(has_relu=False), options, primals, dots)
        return [y], [
            lax.select(y > 0, tangent, jnp.zeros_like(tangent)) if layer.has_relu else tangent
        ]

    def transpose(
        self, cotangents: Sequence[Any], *operands: Any, layer: Layer, options: Options
    ) -> list[jax.Array | None]:
        """Serves a caller's own linear function. `jvp` binds nothing that needs it."""
        if layer.has_relu:
            raise TypeError("a product with an activation is not linear; use jax.vjp")
        linear = {i: x for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

        def of_linear(given: dict[int, jax.Array]) -> list[jax.Array]:
            return _on_dense_weight(layer, options, *substituted(operands, given))

        zeros = {i: ad.zeros_like_aval(x.aval) for i, x in linear.items()}
        (results,) = jax.vjp(of_linear, zeros)[1](list(map(ad.instantiate_zeros, cotangents)))
        return [results.get(i) for i in range(len(operands))]

    def batch(
        self,
        axis_data: Any,
        operands: Sequence[jax.Array],
        axes: Sequence[int | None],
        *,
        layer: Layer,
        options: Options,
    ) -> Batched:
        return batched(self, axis_data, operands, axes, layer=layer, options=options)

    def problem(
        self, avals: Sequence[Any], origins: Sequence[Origin], *, layer: Layer
    ) -> SparseProblem:
        return SparseProblem.of(layer, avals)

    def restated(
        self, avals: Sequence[Any], origins: Sequence[Origin], *, options: Options, layer: Layer
    ) -> Computation | None:
        """Restates an FP8 product whose sums are too long for the library's accumulator.

        The compressed weight cannot be cut along K. So a few tokens are each dealt out over several
        rows, which are zero outside one piece of K. Many tokens meet the weight made dense.
        """
        storage = layer.storage
        if layer.allows_fast_sums or storage.dtype not in FP8 or storage.depth <= PIECE:
            return None
        unfused = Layer(storage, layer.stack_rank, F32)

        def with_long_sums(
            x: jax.Array, compressed: jax.Array, *extras: jax.Array
        ) -> list[jax.Array]:
            if has_few_tokens(x, layer):
                sums = sparse_product(unfused, options, in_pieces(x), compressed).sum(-2)
                return [layer.finish(sums, *extras)]
            w = decompress(compressed, storage, options)
            return [by_dense_weight(layer, options, x, w, *extras)]

        return with_long_sums

    def sharding_rule(self, avals: Sequence[Any], *, layer: Layer) -> ShardingRule:
        """Only the stack and the tokens split: a compressed weight cannot."""
        *outer, depth, column, row, byte, shared = range(avals[0].ndim + 4)
        stack = outer[: layer.stack_rank]
        operands = [(*outer, depth), (*stack, row, byte)]
        if layer.is_scaled:
            by_column = avals[2].shape[-1] == layer.storage.columns
            operands += [(*stack, column if by_column else shared), tuple(outer[: avals[3].ndim])]
        if layer.has_bias:
            operands.append((*stack, column))
        return ShardingRule(operands, [(*outer, column)], {"layer": layer}, whole=(column,))

    def configs(self, problem: SparseProblem, routine: str, target: Target) -> list[Config]:
        """Lists only the default, because the library numbers its own configurations."""
        if target.card:
            check_architecture(problem.tag, target.card)
        return [{}]

    def candidate(self, problem: SparseProblem, config: Config, target: Target) -> Candidate:
        rest = dict(config)
        number = rest.pop("configuration", None)
        arrangements = (each for fusion in arrangements_for(problem) for each in fusion)
        arrangement = next((each for each in arrangements if _config_of(each) == rest), None)
        if arrangement is None or type(number) is not int or not 0 <= number < 2**31:
            raise StaleError(f"its settings {reprlib.repr(config)} name no way to run this problem")
        try:
            return on_library(check_configuration(arrangement, target.gpu, number))
        except UnsupportedError as error:
            raise StaleError(f"configuration {number} is refused: {error}") from None

    def search(
        self, problem: SparseProblem, config: Config, target: Target, timed: bool
    ) -> Measurement:
        """Ignores the config, as each version of the library numbers its configurations anew."""
        if timed and target.gpu is not None:
            choice = first_compile_search(problem, target.gpu)
        else:
            arrangement, *_ = accepted_arrangements(problem, target.gpu)
            choice = check_configuration(arrangement, target.gpu, None)
        return Measurement(on_library(choice), choice.microseconds)

    def library(self, problem: SparseProblem, gpu: Any) -> str:
        name = library_for(problem.tag, gpu)
        require_right_results(problem.tag, problem.layer.storage.dtype, gpu)
        return name

    def xla_role(self, problem: SparseProblem) -> XlaRole:
        return XlaRole.BASELINE

    def sample_inputs(self, problem: SparseProblem) -> Samples:
        """Describes x, the dense weight along K, the compressed one, and the other operands."""
        layer, storage, batch = problem.layer, problem.layer.storage, problem.batch

        def compressed(_: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
            return compress(w.mT, storage, resolve_options("ffi"))

        def reference(x: jax.Array, w: jax.Array, _: Any, *extras: jax.Array) -> list[jax.Array]:
            narrow = layer.dtype if layer.dtype == BF16 or not layer.is_scaled else F32
            product = layer.dense_product(x.ndim, I32 if x.dtype == I8 else narrow)
            return [layer.finish(*reference_product(x, w.mT, product=product), *extras)]

        def without_dense_weight(run: Computation) -> Computation:
            return lambda x, _, *rest: run(x, *rest)

        # These deviations keep results near one, where ReLU is not trivial.
        small = (storage.depth / 2) ** -0.5
        deviations = (INTEGER_DEVIATION,) * 2 if layer.is_scaled else (1, small)
        weight_shape = (batch, storage.columns, storage.depth)
        operands = [
            Operand((batch, problem.tokens, storage.depth), storage.dtype, deviations[0]),
            Operand(
                weight_shape, storage.dtype, deviations[1], derive=lambda w, _: pruned(w.mT).mT
            ),
            Operand((batch, *storage.leaf_shapes[0]), np.dtype(np.uint8), derive=compressed),
        ]
        if layer.is_scaled:
            scale = small**0.5 / INTEGER_DEVIATION
            by_token = (batch, problem.tokens) if problem.scales_each_token else (batch,)
            for shape in ((batch, storage.columns), by_token):
                operands.append(Operand(shape, F32, scale / 5, scale))
        if layer.has_bias:
            operands.append(Operand((batch, storage.columns), layer.dtype))
        tolerance = FP8_TOLERANCE if storage.dtype in FP8 else TOLERANCES[layer.dtype]
        return Samples(problem, operands, tolerance, reference, adapt=without_dense_weight)

    def shortlist(
        self,
        problem: SparseProblem,
        routine: str,
        target: Target,
        seeds: Sequence[Config],
        seconds: float,
        budget: Budget,
    ) -> list[Candidate]:
        arrangements = accepted_arrangements(problem, target.gpu)
        choices = time_configurations(arrangements, target.gpu, _TIMING_FRACTION * seconds, budget)
        configs = []
        for arrangement in arrangements:
            own = [each for each in choices if each.arrangement == arrangement]
            configs += [on_library(each).config for each in own[:_SHORTLISTED]]
        candidates = []
        for config in (*configs, *(seed for seed in seeds if seed not in configs)):
            with contextlib.suppress(StaleError):
                candidates.append(self.candidate(problem, config, target))
        return candidates


SPARSE_MATMUL = SparseMatmul()


def batched(
    op: Op, axis_data: Any, operands: Any, axes: Any, *, layer: Layer, options: Options
) -> Batched:
    """Applies `vmap` to a product with a weight in either form."""
    if all(axis is None for axis in axes):
        return op.bind(*operands, layer=layer, options=options), [None]

    def mapped(index: int) -> jax.Array:
        return jax_internals.mapped_first(axis_data, operands[index], axes[index])

    rank, by_token = layer.stack_rank, (0, 3) if layer.is_scaled else (0,)
    if any(axis is not None for index, axis in enumerate(axes) if index not in by_token):
        stacked = layer._replace(stack_rank=rank + 1)
        return op.bind(*map(mapped, range(len(operands))), layer=stacked, options=options), [0]

    # The mapped axis is one more of tokens, and shares the weight.
    shared = [jnp.moveaxis(mapped(0), 0, rank), *operands[1:]]
    if layer.is_scaled and (axes[3] is not None or operands[3].ndim > rank):
        scale = jnp.moveaxis(mapped(3), 0, rank)
        shared[3] = lax.broadcast_in_dim(scale, shared[0].shape[:-1], range(scale.ndim))
    return op.bind(*shared, layer=layer, options=options), [rank]


def sparse_product(layer: Layer, options: Options, *operands: jax.Array) -> jax.Array:
    return SPARSE_MATMUL.bind(*operands, layer=layer, options=options)[0]


def decompress(compressed: jax.Array, storage: Storage, options: Options) -> jax.Array:
    """Gives `w[*stack, K, N]` without its scale. bf16 holds 8-bit values exactly."""
    stack, depth = compressed.shape[:-2], storage.depth
    layer = Layer(storage, len(stack), BF16 if storage.dtype.itemsize == 1 else storage.dtype)
    most = min(max(storage.columns, _IDENTITY_ROWS.start), _IDENTITY_ROWS.stop)
    count = block_count(depth, most)
    rows = block_count(depth, count)

    def rows_from(start: Any) -> jax.Array:
        row, column = (lax.broadcasted_iota(I32, (rows, depth), axis) for axis in (0, 1))
        identity = lax.broadcast((row + start == column).astype(storage.dtype), stack)
        return sparse_product(layer, options, identity, compressed)

    if count == 1:
        return rows_from(0)
    parts = jnp.moveaxis(lax.map(rows_from, rows * jnp.arange(count, dtype=I32)), 0, -3)
    return parts.reshape(*stack, count * rows, storage.columns)[..., :depth, :]


# The weight's transpose is not 2:4, so a gradient needs it dense. The checkpoint makes that anew in
# the backward pass, and so saves only the compressed weight.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=(0, 1))
def _linear_tangent(
    layer: Layer, options: Options, primals: Sequence[jax.Array], dots: Sequence[Any]
) -> jax.Array:
    on_dense_weight = functools.partial(_on_dense_weight, layer, options)
    return jvp_of_reference(on_dense_weight, primals, dots)[1][0]


def _on_dense_weight(
    layer: Layer, options: Options, x: jax.Array, compressed: jax.Array, *extras: jax.Array
) -> list[jax.Array]:
    w = decompress(compressed, layer.storage, options)
    product = layer.dense_product(x.ndim, F32 if layer.is_scaled else layer.dtype)
    return [layer.finish(dense_product(product, options, x.astype(w.dtype), w), *extras)]


def has_few_tokens(x: jax.Array, layer: Layer) -> bool:
    tokens = math.prod(x.shape[layer.stack_rank : -1])
    return isinstance(tokens, int) and tokens <= _FEW_TOKENS


def in_pieces(x: jax.Array) -> jax.Array:
    """Spreads `[..., K]` over `[..., pieces, K]`, whose pieces sum to it."""
    shape = (*x.shape[:-1], block_count(x.shape[-1], PIECE), x.shape[-1])
    piece, place = (lax.broadcasted_iota(I32, shape, axis) for axis in (x.ndim - 1, x.ndim))
    copies = jnp.broadcast_to(x[..., None, :], shape)
    return lax.select(place // PIECE == piece, copies, jnp.zeros_like(copies))


def by_dense_weight(
    layer: Layer, options: Options, x: jax.Array, w: jax.Array, *extras: jax.Array
) -> jax.Array:
    """Multiplies by the unscaled values `w`. `extras` are as `Layer.finish` takes them."""
    (column_scale, token_scale, *bias), stack = extras, (1,) * layer.stack_rank
    product = layer.dense_product(x.ndim, layer.dtype)
    # cuBLASLt lacks some products that cuSPARSELt has, such as that of two e5m2 operands.
    if options.forces_handler:
        options = options._replace(implementation="auto")
    lhs = Blocked(x, token_scale, (1,) * token_scale.ndim + (None,) * (x.ndim - token_scale.ndim))
    if column_scale.shape[-1] == 1:
        rhs = Blocked(w.astype(x.dtype), column_scale[..., 0], (*stack, None, None))
    else:
        rhs = Blocked(w.astype(x.dtype), column_scale, (*stack, None, 1))
    # The library's FP8 products have no batch of biases.
    if layer.stack_rank and bias:
        sums = multiply(product.replace(dtype=F32), options, lhs, rhs)
        return layer._replace(is_scaled=False).finish(sums, *bias)
    terms = Terms(bias=product.out[-1:] if bias else None)
    product = product.replace(terms=terms, activation="relu" if layer.has_relu else None)
    return multiply(product, options, lhs, rhs, *bias)
