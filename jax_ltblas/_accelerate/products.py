"""Replaces each `dot_general`, and the epilogue that follows it, by the product primitive."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_ltblas._accelerate.activations import find_activation
from jax_ltblas._accelerate.graph import Graph
from jax_ltblas._core import jax_internals
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.arithmetic import arithmetic_of
from jax_ltblas._ops.matmul.labelling import Request, label_dot_general
from jax_ltblas._ops.matmul.primitive import bind_product
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Activation, Terms
from jax_ltblas._primitive.equations import equations_of

_RELABELLING = (lax.transpose_p, lax.reshape_p)
_DEQUANTISING = (lax.convert_element_type_p, lax.mul_p, lax.div_p, *_RELABELLING)


@dataclasses.dataclass
class _Chain:
    """A `dot_general`, and the steps after it whose inputs nothing else uses."""

    dot: JaxprEqn
    last: JaxprEqn
    steps: list[JaxprEqn] = dataclasses.field(default_factory=list)
    permutation: Sequence[int] | None = None
    bias: Any = None
    activation: Activation | None = None

    @property
    def result(self) -> Any:
        return self.last.outvars[0]

    def take(self, last: JaxprEqn, *others: JaxprEqn) -> None:
        self.last = last
        self.steps += [last, *others]


def with_products_routed(
    equations: Sequence[JaxprEqn], results: Sequence[Any], options: Options
) -> list[JaxprEqn]:
    graph = Graph(equations, results)
    replacements: dict[JaxprEqn, Sequence[JaxprEqn]] = {}
    for dot in equations:
        if dot.primitive is lax.dot_general_p and not _belongs_to_xla(graph, dot):
            with dot.ctx.manager:
                chain = _follow(graph, dot, replacements)
                if routed := _route(chain, options):
                    replacements |= dict.fromkeys((dot, *chain.steps), ())
                    replacements[chain.last] = routed
    return [each for equation in equations for each in replacements.get(equation, [equation])]


def _belongs_to_xla(graph: Graph, dot: JaxprEqn) -> bool:
    def is_dequantised_fp8(atom: Any, depth: int = 4) -> bool:
        """XLA turns such a product into one on the 8-bit values."""
        if atom.aval.dtype.itemsize == 1 and jnp.issubdtype(atom.aval.dtype, jnp.floating):
            return True
        maker = graph.maker(atom)
        if not depth or maker is None or maker.primitive not in _DEQUANTISING:
            return False
        return any(is_dequantised_fp8(operand, depth - 1) for operand in maker.invars)

    avals = [atom.aval for atom in (*dot.invars, *dot.outvars)]
    return (
        jax_internals.is_offloaded(dot)
        or any(map(jax_internals.has_reduction_annotation, avals))
        or all(map(is_dequantised_fp8, dot.invars))
    )


def _follow(graph: Graph, dot: JaxprEqn, taken: Any) -> _Chain:
    chain = _Chain(dot, dot)

    def is_free(step: JaxprEqn) -> bool:
        return step.ctx == dot.ctx and step not in taken

    step = graph.only_user(chain.result)
    if step and step.primitive is lax.transpose_p and is_free(step):
        chain.permutation = step.params["permutation"]
        chain.take(step)
    step = graph.only_user(chain.result)
    if step and is_free(step) and (bias := _bias_of(graph, step, chain.result)) is not None:
        chain.bias = bias
        chain.take(step)
    if (found := find_activation(graph, chain.result)) and all(map(is_free, found[1])):
        chain.activation = found[0]
        chain.take(*found[1])
    return chain


def _bias_of(graph: Graph, step: JaxprEqn, value: Any) -> Any | None:
    """What `step` adds to `value`, if that is one element for each column."""
    others: list[Any] = [atom for atom in step.invars if atom is not value]
    if step.primitive is not lax.add_p or len(others) != 1 or step.outvars[0].aval != value.aval:
        return None
    (bias,) = others
    while (maker := graph.maker(bias)) and maker.primitive is lax.broadcast_in_dim_p:
        if tuple(maker.params["broadcast_dimensions"][-1:]) != (bias.aval.ndim - 1,):
            return None
        bias = maker.invars[0]
    shape = bias.aval.shape
    is_row = shape and shape[-1:] == value.aval.shape[-1:] and all(n == 1 for n in shape[:-1])
    return bias if is_row else None


def _route(chain: _Chain, options: Options) -> list[JaxprEqn] | None:
    """None where cuBLASLt has no such arithmetic."""
    params, aval = chain.dot.params, chain.result.aval
    request = Request(
        params["precision"] or jax_internals.resolve_precision("default"),
        params["preferred_element_type"],
        params["out_sharding"],
    )

    def routed(lhs: jax.Array, rhs: jax.Array, *bias: jax.Array) -> list[jax.Array]:
        product = label_dot_general(lhs, rhs, params["dimension_numbers"], request).product
        arithmetic_of(Problem.of(product, (lhs, rhs), (range(lhs.ndim), range(rhs.ndim))))
        out = tuple(product.out[axis] for axis in chain.permutation or range(aval.ndim))
        product = product.replace(
            out=out,
            out_sharding=jax_internals.explicit_sharding(aval),
            terms=Terms(bias=out[-1:] if bias else None),
            activation=chain.activation,
        )
        rows = (lax.squeeze(each, range(each.ndim - 1)) for each in bias)
        (result,) = bind_product(product, options, lhs, rhs, *rows)
        return [jax_internals.with_weak_type(result, aval.dtype, aval.weak_type)]

    operands = [*chain.dot.invars, *([] if chain.bias is None else [chain.bias])]
    try:
        return equations_of(routed, operands, [chain.result], like=chain.dot)
    except UnsupportedError:
        return None
