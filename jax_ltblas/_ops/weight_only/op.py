"""The product of 16-bit rows and a 4- or 8-bit weight, as an `Op`."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._autotune.candidates import Computation, Estimate, Verdict, XlaRole
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import TOLERANCES, Samples, count_bytes
from jax_ltblas._autotune.surroundings import BYTES_RATE, LAUNCH
from jax_ltblas._core import jax_internals
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.jax_internals import ad
from jax_ltblas._core.options import Options
from jax_ltblas._op.derivatives import Jvp, jvp_of_reference
from jax_ltblas._op.op import Batched, Op
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import PartialSum, ShardingRule
from jax_ltblas._ops.matmul.checkpoints import split_under_checkpoint
from jax_ltblas._ops.matmul.heuristics import BF16_RATE
from jax_ltblas._ops.matmul.product import ACTIVATIONS, DEFAULT, Product, Terms, apply_epilogue
from jax_ltblas._ops.weight_only.kernels import (
    FEW_ROWS,
    MOST_FEW_ROWS,
    configs_for,
    is_hopper,
    tiling_of,
)
from jax_ltblas._ops.weight_only.layer import WEIGHT_NAMES, Layer, Operands, by_conversion
from jax_ltblas._ops.weight_only.problem import WeightOnlyProblem
from jax_ltblas._runtime import target as targets
from jax_ltblas._runtime.target import Target

# Beside this many rows, writing an 8-bit weight out wide is a small part of a dense product's time.
_ROWS_THAT_REPAY_A_COPY = 8192
# XLA's product takes this much longer if it converts the weight as it goes.
_XLA_CONVERTING = 1.2
# It is taken to leave this share of the shorter of reading and multiplying unhidden.
_XLA_UNHIDDEN = 0.7


def _bare(product: Product) -> Product:
    return product.replace(terms=Terms(), activation=None)


class WeightOnly(Op):
    name = "weight_only_matmul"
    kernel = FEW_ROWS

    checkpoint = staticmethod(split_under_checkpoint)

    def on(self, operands: Operands, layer: Layer, product: Product, options: Options) -> jax.Array:
        layer = layer._replace(names=operands.names)
        return self(*operands.present, layer=layer, product=product, options=options)[0]

    def reference(
        self, *operands: jax.Array, layer: Layer, product: Product, options: Options | None = None
    ) -> list[jax.Array]:
        """With options, our dense operations multiply by the converted weights."""
        y = by_conversion(layer, product, options, layer.merged(layer.named(operands)))
        inner = {y.ndim - 1: layer.inner_lengths[0]} if layer.is_split else {}
        return [blocks.split_into_blocks(y, inner)]

    def jvp(
        self,
        primals: Sequence[jax.Array],
        dots: Sequence[Any],
        *,
        layer: Layer,
        product: Product,
        options: Options,
    ) -> Jvp:
        own, dot = layer.named(primals), layer.named(dots)
        before = self.on(own, layer, product.replace(activation=None), options)
        unbiased, parts = own._replace(bias=None), []
        if dot.x is not None:
            parts.append(self.on(unbiased._replace(x=dot.x), layer, _bare(product), options))
        if dot.bias is not None:
            parts.append(jnp.broadcast_to(dot.bias[..., None, :], before.shape))
        if dot.scale is not None:

            def of_scale(scale: jax.Array) -> list[jax.Array]:
                scaled = unbiased._replace(scale=scale)
                return [by_conversion(layer, _bare(product), options.for_other_operations, scaled)]

            parts += jvp_of_reference(jax.checkpoint(of_scale), [own.scale], [dot.scale])[1]
        activate = functools.partial(apply_epilogue, product=product.replace(terms=Terms()))
        return jax.jvp(activate, [before], [functools.reduce(operator.add, parts)])

    def transpose(
        self,
        cotangents: Sequence[Any],
        x: Any,
        *rest: Any,
        layer: Layer,
        product: Product,
        options: Options,
    ) -> list[jax.Array | None]:
        [cotangent], others = cotangents, [None] * len(rest)
        if product.epilogue_steps or any(map(ad.is_undefined_primal, rest)):
            raise TypeError("only a bare weight-only product is linear, and only in x; use jax.vjp")
        if isinstance(cotangent, ad.Zero):
            return [None, *others]
        # The barrier keeps XLA from converting the weight early, and then holding the wide copy.
        operands = layer.named(lax.optimization_barrier((cotangent, *rest)))
        backward, options = product.replace(dtype=x.aval.dtype), options.for_other_operations
        dx = by_conversion(layer, backward, options, operands, backward=True)
        return [jax_internals.with_weak_type(dx, dx.dtype, x.aval.weak_type), *others]

    def batch(self, axis_data: Any, operands: Any, axes: Any, **params: Any) -> Batched:
        if all(axis is None for axis in axes):
            return self.bind(*operands, **params), [None]
        layer, product, options = params["layer"], params["product"], params["options"]
        mapped = layer.named(axes)
        # x has the whole batch, and a weight's arrays are mapped together.
        maps_weights = any(getattr(mapped, name) is not None for name in WEIGHT_NAMES)
        whole = ("x", *WEIGHT_NAMES) if maps_weights else ("x",)

        def moved(name: str, x: jax.Array, axis: int | None) -> jax.Array:
            is_shared = axis is None and name not in whole
            return x[None] if is_shared else jax_internals.mapped_first(axis_data, x, axis)

        own = layer.named(list(map(moved, layer.names, operands, axes)))
        if mapped.bias is None:
            return [self.on(own, layer, product, options)], [0]
        y = self.on(own._replace(bias=None), layer, _bare(product), options)
        return [_finish(product, y, own.bias[..., None, :])], [0]

    def problem(
        self, avals: Any, origins: Sequence[Origin], *, layer: Layer, product: Product
    ) -> WeightOnlyProblem:
        operands = layer.named([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])
        if layer.is_split:
            with jax_internals.without_mesh():
                operands = jax.eval_shape(layer.merged, operands)
        return WeightOnlyProblem(layer, product, operands)

    def restated(
        self, avals: Any, origins: Any, *, options: Options, layer: Layer, product: Product
    ) -> Computation | None:
        """Converts the weight for a dense product where our kernels are slower or less exact."""
        launch = self.problem(avals, origins, layer=layer, product=product).launch
        if options.forces_handler:
            return None
        try:
            has_many = is_hopper(targets.current_target(self.primitive).card)
        except UnsupportedError:
            return None
        serves = launch.rows_per_matrix <= MOST_FEW_ROWS or (has_many and not launch.is_flipped)
        repays_copy = launch.bits == 8 and launch.rows_per_matrix >= _ROWS_THAT_REPAY_A_COPY
        if serves and not repays_copy and not (launch.needs_range and launch.may_round_weights):
            return None
        return functools.partial(self.reference, layer=layer, product=product, options=options)

    def for_mesh(
        self, bind: Computation, avals: Any, *, layer: Layer, product: Product
    ) -> Computation | None:
        def restated(*arrays: jax.Array) -> list[jax.Array]:
            operands = layer.named(arrays)
            split = layer.split(operands).present
            [y] = bind(*split, layer=layer._replace(is_split=True), product=product)
            n = operands.values.shape[-1 if layer.is_flipped else -2]
            return [lax.slice_in_dim(lax.collapse(y, y.ndim - 2), 0, n, axis=-1)]

        return None if layer.is_split else restated

    def sharding_rule(self, avals: Any, *, layer: Layer, product: Product) -> ShardingRule:
        """Devices can split the batch, the blocks of N and of K, and rows that are not ragged."""
        own, count = layer.named(avals), itertools.count()
        batch = [next(count) for _ in own.x.shape[:-3]]
        m, n, inner_n, k, inner_k, words, groups, all_groups = itertools.islice(count, 8)
        experts = [] if own.sizes is None else [groups]
        by_n, by_k = (n if layer.block[0] else next(count)), (k if layer.block[1] else next(count))
        terms = [*experts, by_k, by_n] if layer.is_flipped else [*experts, by_n, by_k]
        values = [k, words, n, inner_n] if layer.is_flipped else [n, inner_n, k, words]
        row_scale = [*experts, n, next(count)]
        cores = Operands(
            [m, k, inner_k],
            experts + values,
            terms,
            terms,
            row_scale,
            [n, inner_n],
            [all_groups],
            [],
        )
        # A shared axis has a factor of its own.
        operands = [
            (
                *(f if aval.shape[f] == own.x.shape[f] else next(count) for f in batch),
                *getattr(cores, name),
            )
            for name, aval in zip(layer.names, avals, strict=True)
        ]
        splittable = {*batch, n, k, m} if own.sizes is None else {*batch, n, k}
        whole = tuple(set(itertools.chain(*operands)) - splittable)
        bare = {
            "layer": layer._replace(names=own._replace(bias=None).names),
            "product": _bare(product),
        }
        partial_sum = PartialSum(
            len(avals) - (own.bias is not None),
            bare,
            lambda total, *bias: [_finish(product, total, *(x[..., None, :, :] for x in bias))],
            bare | {"product": _bare(product).replace(precision=DEFAULT)},
        )
        params = {"layer": layer, "product": product}
        shared_sum = None if product.keeps_order else partial_sum
        return ShardingRule(operands, [(*batch, m, n, inner_n)], params, shared_sum, whole)

    def configs(self, problem: WeightOnlyProblem, routine: str, target: Target) -> list[Config]:
        return configs_for(problem.launch, target.card, problem.product.keeps_order)

    def run(
        self, problem: WeightOnlyProblem, config: Config, *operands: jax.Array
    ) -> list[jax.Array]:
        pairs = zip(operands, problem.operands.present, strict=True)
        merged = problem.layer.named([x.reshape(like.shape) for x, like in pairs])
        return [problem.run(tiling_of(config), merged)]

    def describe(self, problem: WeightOnlyProblem, config: Config) -> str:
        is_padded = problem.launch.padded_k != problem.launch.k
        return f"{tiling_of(config)}{', K padded' if is_padded else ''}"

    def direct_arrays(self, problem: WeightOnlyProblem, config: Config) -> frozenset[int]:
        first = 0 if problem.launch.padded_k == problem.launch.k else 2
        arrays = frozenset(range(first, len(problem.layer.names) + 1))
        is_rescaled = problem.launch.rescales(tiling_of(config))
        return arrays - {problem.layer.names.index("scale")} if is_rescaled else arrays

    def xla_role(self, problem: WeightOnlyProblem) -> XlaRole:
        return XlaRole.AUTOTUNED

    def beats_xla(self, problem: WeightOnlyProblem, config: Config, target: Target) -> Verdict:
        launch, values = problem.launch, problem.operands.values
        reading = count_bytes([values]) / BYTES_RATE
        multiplying = 2 * launch.batch * launch.m * launch.n * launch.k / BF16_RATE
        handler = LAUNCH + max(reading, tiling_of(config).microseconds(launch))
        if launch.bits == 8 and launch.group is None and launch.all_groups is None:
            reason = "XLA reads an 8-bit weight more slowly, and scales its sums in another pass"
            shorter, longer = sorted((reading, multiplying))
            xla = 2 * LAUNCH + _XLA_CONVERTING * longer + _XLA_UNHIDDEN * shorter
        else:
            reason, wide = "XLA would write the weight out wide", reading * 16 / launch.bits
            xla = 2 * LAUNCH + reading + wide + max(wide, multiplying)
        estimate = Estimate(xla, handler, self.direct_arrays(problem, config), reason)
        if handler < xla:
            return Verdict(True, reason, estimate)
        return Verdict(False, "our kernel has too few tiles to fill the card", estimate)

    def sample_inputs(self, problem: WeightOnlyProblem) -> Samples:
        layer = problem.layer.unsplit
        # A candidate may round the weights to x's type.
        tolerance = max(TOLERANCES[problem.product.dtype], TOLERANCES[problem.launch.x_dtype])
        reference = functools.partial(self.reference, layer=layer, product=problem.product)
        return Samples(
            problem._replace(layer=layer), problem.random_operands(), tolerance, reference
        )


WEIGHT_ONLY = WeightOnly()


def _finish(product: Product, y: jax.Array, *bias: jax.Array) -> jax.Array:
    """Adds a bias that broadcasts to the result, and activates."""
    y = sum(bias, y)
    return ACTIVATIONS[product.activation](y) if product.activation else y
