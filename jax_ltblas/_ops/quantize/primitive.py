"""The quantising primitive, and its rules."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import JaxprEqn

from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._core import jax_internals
from jax_ltblas._core.options import Options
from jax_ltblas._ops.quantize.lowering import for_mesh, locate, sharding_rule
from jax_ltblas._ops.quantize.plain import plain_quantize
from jax_ltblas._ops.quantize.quantization import Quantization
from jax_ltblas._primitive.declare import declare_primitive, takes_plain_definition
from jax_ltblas._primitive.derivatives import define_jvp, with_jvp
from jax_ltblas._primitive.operation import Operation

quantize_p = declare_primitive(
    Operation("ltblas_quantize", plain_quantize, locate, sharding_rule, for_mesh)
)


def quantized_copies(
    x: jax.Array, quantization: Quantization, options: Options, *weights: jax.Array
) -> list[Blocked]:
    """One for each layout. `x` is f16, bf16 or f32."""
    if takes_plain_definition(options, jax.typeof(x)):
        results = with_jvp(plain_quantize, _refuse_jvp, [x, *weights], quantization=quantization)
    else:
        operands = jax_internals.align_varying_axes(x, *weights)
        results = quantize_p.bind(*operands, quantization=quantization, options=options)
    extents = map(quantization.result_extents, quantization.layouts)
    return list(map(Blocked, results[::2], results[1::2], extents))


def _refuse_jvp(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "quantize has no derivative: rounding would make it zero. To train in 8 bits, use "
        "lt.quantized_dot_general, which has gradients but no higher derivatives. To pass "
        "gradients back through a frozen 8-bit weight, leave its input dense. For layers from "
        "lt.nnx.convert, that means recipe=... in the first case, and in the second quantize=... "
        "without quantize_inputs=True."
    )


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    quantization: Quantization,
    options: Options,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    # Maxima become operands only while lowering.
    if is_mapped := any(axis is not None for axis in axes):
        pairs = zip(operands, axes, strict=True)
        operands = [jax_internals.mapped_first(axis_data, x, axis) for x, axis in pairs]
        layouts = tuple(each._replace(extents=(1, *each.extents)) for each in quantization.layouts)
        quantization = quantization.replace(batch_rank=quantization.batch_rank + 1, layouts=layouts)
    results = quantize_p.bind(*operands, quantization=quantization, options=options)
    return results, [0 if is_mapped else None] * len(results)


def _drop_unused_layout(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """With a frozen operand or under a checkpoint, a pass needs only one of the two."""
    equation = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(equation.invars), None
    quantization, needed = equation.params["quantization"], [True] * len(equation.invars)
    kept = [i for i in range(len(quantization.layouts)) if used[2 * i] or used[2 * i + 1]]
    if len(kept) < len(quantization.layouts) and not quantization.is_for_mesh:
        (index,), with_weights = kept, quantization.weighted_axes(0)
        quantization = quantization.replace(layouts=(quantization.layouts[index],))
        needed[1:] = [each == index for each in with_weights]
        equation = equation.replace(
            invars=list(itertools.compress(equation.invars, needed)),
            outvars=equation.outvars[2 * index : 2 * index + 2],
            params={**equation.params, "quantization": quantization},
        )
    return needed, equation


define_jvp(quantize_p, _refuse_jvp)
jax_internals.register_rule("vmap", quantize_p, _batch)
jax_internals.register_rule("dce", quantize_p, _drop_unused_layout)
