"""The strategies for a problem, in order of preference."""

import jax.numpy as jnp

from jax_ltblas._core.dtypes import F32, F64, I8, is_real_float, scale_dtype
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul.arithmetic import arithmetic_of
from jax_ltblas._ops.matmul.estimates import padding_pays
from jax_ltblas._ops.matmul.grouping import group_axes
from jax_ltblas._ops.matmul.padding import aligned, least_padded
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import without
from jax_ltblas._ops.matmul.strategy import Fusion, Strategy

_MAX_EXTENT = 2**31 - 1
# cuBLASLt's header asks this of the pre-activation's leading dimension and batch stride.
_PREACTIVATION_MULTIPLE = 8


def strategies_for(problem: Problem) -> list[Strategy]:
    """The first is the best. The others serve if the library has no algorithm for it."""
    arithmetic = arithmetic_of(problem)
    # 8-bit tensor cores read both operands along K only.
    grouping = group_axes(problem, arithmetic, k_contiguous=arithmetic.input == I8)
    lengths = {group: problem.size(labels) for group, labels in grouping.groups.items()}
    tight = least_padded(Strategy(problem, arithmetic, grouping, lengths, Fusion.NOTHING))
    padded = aligned(tight)
    if max(padded.extents.values()) > _MAX_EXTENT:
        raise UnsupportedError("cuBLASLt's dimensions are limited to 32 bits")

    strategies: dict[object, Strategy] = {}
    for base in (padded, tight) if padding_pays(tight, padded) else (tight, padded):
        for fusion in reversed(Fusion):
            if fusion <= _deepest_fusion(base):
                strategy = _fusing(base, fusion)
                strategies.setdefault(strategy.call, strategy)
    return list(strategies.values())


def _fusing(strategy: Strategy, fusion: Fusion) -> Strategy:
    arithmetic = strategy.arithmetic
    if fusion == Fusion.NOTHING and strategy.problem.product.terms.is_scaled:
        arithmetic = arithmetic._replace(output=scale_dtype(arithmetic.output))
    return strategy.replace(fusion=fusion, arithmetic=arithmetic)


def _deepest_fusion(strategy: Strategy) -> Fusion:
    product, arithmetic = strategy.problem.product, strategy.arithmetic
    terms, groups = product.terms, strategy.grouping.groups
    varying_scale = any(isinstance(scale, tuple) and scale for scale in (terms.alpha, terms.beta))
    inexact = jnp.issubdtype(product.dtype, jnp.inexact)
    if arithmetic.output != product.dtype or not inexact or varying_scale:
        return Fusion.NOTHING
    bias_elsewhere = without(terms.bias or (), groups["b"] + groups[strategy.row_group])
    if not is_real_float(product.dtype) or bias_elsewhere:
        return Fusion.SCALES
    if product.activation == "gelu" and not _fuses_gelu(strategy):
        return Fusion.BIAS
    return Fusion.ACTIVATION


def _fuses_gelu(strategy: Strategy) -> bool:
    arithmetic = strategy.arithmetic
    # The library's GELU is good to 1e-5 in f32 and 1e-9 in f64: less than full precision promises.
    if arithmetic.input == F64 or (arithmetic.input == F32 and not arithmetic.allows_tf32):
        return False
    if not strategy.problem.product.keeps_preactivation:
        return True
    # Keeping it in a wider type than the operands' takes a kernel slower than a separate pass.
    rows = strategy.extents[strategy.row_group]
    return rows % _PREACTIVATION_MULTIPLE == 0 and arithmetic.input == arithmetic.output
