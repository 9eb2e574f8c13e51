"""Replaces each `dot_general`, with the epilogue that follows it, and each ragged product."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_ltblas._accelerate.matching import activation_making, added_by, belongs_to_xla
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import allowing, is_fp8
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.jaxprs import Graph, equations_of, without_dead
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.arguments import Request, label_dot_general
from jax_ltblas._ops.matmul.arrangement import arithmetic_of
from jax_ltblas._ops.matmul.op import MATMUL
from jax_ltblas._ops.matmul.problem import ProductProblem
from jax_ltblas._ops.matmul.product import Activation, Terms
from jax_ltblas._ops.matmul.reference import reference_product
from jax_ltblas._ops.ragged.api import ragged_product


class _Bias(NamedTuple):
    atom: Any
    # These are the result's axes that match the bias's axes longer than one.
    axes: tuple[int, ...]


@dataclasses.dataclass
class _Chain:
    """A `dot_general`, and the steps after it whose inputs nothing else uses."""

    dot: Any
    last: JaxprEqn
    steps: list[JaxprEqn] = dataclasses.field(default_factory=list)
    permutation: Sequence[int] | None = None
    bias: _Bias | None = None
    activation: Activation | None = None

    @property
    def result(self) -> Any:
        return self.last.outvars[0]

    def take(self, last: JaxprEqn, *others: JaxprEqn) -> None:
        self.last = last
        self.steps += [last, *others]


def with_products_routed(
    equations: Sequence[JaxprEqn],
    results: Sequence[Any],
    options: Options,
    remarks: Mapping[Var, str],
) -> list[JaxprEqn]:
    """`remarks` has what `explain` should say of a product, by its result."""
    live = without_dead(equations, results)
    graph = Graph(live, results)
    replacements: dict[JaxprEqn, Sequence[JaxprEqn]] = {}
    for dot in live:
        if dot.primitive is lax.dot_general_p and not belongs_to_xla(dot):
            with dot.ctx.manager, allowing(dot.outvars[0].aval):
                chain = _follow(graph, dot, replacements)
                if routed := _route(chain, options, remarks.get(dot.outvars[0], "")):
                    replacements |= dict.fromkeys((dot, *chain.steps), ())
                    replacements[chain.last] = routed
        elif _is_ragged(dot):
            replacements[dot] = _route_ragged(dot, options)
    if not replacements:
        return list(equations)
    return [each for equation in live for each in replacements.get(equation, [equation])]


def with_ragged_routed(equations: Sequence[JaxprEqn], options: Options) -> list[JaxprEqn]:
    routed = (_route_ragged(each, options) if _is_ragged(each) else [each] for each in equations)
    return list(itertools.chain.from_iterable(routed))


def _is_ragged(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "ragged_dot_general" and not belongs_to_xla(equation)


def _route_ragged(dot: JaxprEqn, options: Options) -> list[JaxprEqn]:
    params = dot.params
    if params["group_offset"] is not None:
        # lax holds an offset as a parameter, and refuses it when the program is lowered.
        return [dot]
    precision = params["precision"] or jax_internals.resolve_precision("default")
    request = Request(precision, params["preferred_element_type"], params["out_sharding"])
    numbers, options = params["ragged_dot_dimension_numbers"], options.without_library_demands

    def routed(*arrays: jax.Array) -> list[jax.Array]:
        return [ragged_product("ragged_dot_general", numbers, request, options, *arrays)]

    return equations_of(routed, dot.invars, dot.outvars, like=dot)


def _follow(graph: Graph, dot: JaxprEqn, taken: Any) -> _Chain:
    chain = _Chain(dot, dot)

    def is_free(step: JaxprEqn) -> bool:
        return step.ctx == dot.ctx and step not in taken

    step = graph.only_user(chain.result)
    if step and step.primitive is lax.transpose_p and is_free(step):
        chain.permutation = step.params["permutation"]
        chain.take(step)
    step = graph.only_user(chain.result)
    if step and is_free(step) and (bias := _bias_of(graph, step, chain)):
        chain.bias = bias
        chain.take(step)
    if (found := find_activation(graph, chain.result)) and all(map(is_free, found[1])):
        chain.activation = found[0]
        chain.take(*found[1])
    return chain


def _bias_of(graph: Graph, step: JaxprEqn, chain: _Chain) -> _Bias | None:
    """Gives what `step` adds, if that varies along the result's last axis but not its rows."""
    value = chain.result
    if (added := added_by(graph, step, value)) is None:
        return None
    bias, long = added
    if long[-1:] != (value.aval.ndim - 1,) or list(long) != sorted(long):
        return None
    (contracted, _), (batch, _) = chain.dot.params["dimension_numbers"]
    lhs_end = chain.dot.invars[0].aval.ndim - len(contracted)
    sources = (chain.permutation[axis] if chain.permutation else axis for axis in long)
    sides = {source < lhs_end for source in sources if source >= len(batch)}
    return _Bias(bias, long) if len(sides) == 1 else None


def _route(chain: _Chain, options: Options, remark: str) -> list[JaxprEqn] | None:
    """Gives the chain's new equations, or None if cuBLASLt lacks its types and XLA is accurate."""
    params, aval = chain.dot.params, chain.result.aval
    request = Request(
        params["precision"] or jax_internals.resolve_precision("default"),
        params["preferred_element_type"],
        params["out_sharding"],
    )

    def routed(lhs: jax.Array, rhs: jax.Array, *bias: jax.Array) -> list[jax.Array]:
        product = label_dot_general(lhs, rhs, params["dimension_numbers"], request).product
        has_handler = True
        try:
            arithmetic_of(
                ProductProblem.of(product, (lhs, rhs), (range(lhs.ndim), range(rhs.ndim)))
            )
        except UnsupportedError:
            if not (is_fp8(lhs.dtype) and is_fp8(rhs.dtype)):
                raise
            # Left alone, XLA would sum this product in FP8's short accumulator.
            has_handler = False
        out = tuple(product.out[axis] for axis in chain.permutation or range(aval.ndim))
        product = product.replace(
            out=out,
            out_sharding=jax_internals.explicit_sharding(aval),
            terms=Terms(bias=chain.bias and tuple(out[axis] for axis in chain.bias.axes)),
            activation=chain.activation,
            remark=remark,
        )
        rows = (lax.squeeze(x, [axis for axis, n in enumerate(x.shape) if n == 1]) for x in bias)
        if has_handler:
            (result,) = MATMUL.bind(lhs, rhs, *rows, product=product, options=options)
        else:
            (result,) = reference_product(lhs, rhs, *rows, product=product)
        return [jax_internals.with_weak_type(result, aval.dtype, aval.weak_type)]

    operands = [*chain.dot.invars, *([chain.bias.atom] if chain.bias else [])]
    try:
        return equations_of(routed, operands, [chain.result], like=chain.dot)
    except UnsupportedError:
        return None


def find_activation(graph: Graph, value: Any) -> tuple[Activation, list[JaxprEqn]] | None:
    """Finds a ReLU or GELU that alone uses `value`, and its equations, the last first."""
    # The last step of both activations reads their input.
    for last in graph.users(value):
        if len(last.outvars) == 1 and last.outvars[0].aval == value.aval:
            found = activation_making(graph, last.outvars[0], ("relu", "gelu"))
            if found and found.operand is value:
                inner = [value, *(each.outvars[0] for each in found.equations[1:])]
                if all(graph.is_used_only_by(var, found.equations) for var in inner):
                    return found.name, found.equations
    return None
