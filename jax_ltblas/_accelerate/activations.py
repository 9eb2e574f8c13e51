"""Recognises JAX's activations, by comparing equations with those that the function traces to."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_ltblas._core.dtypes import is_real_float
from jax_ltblas._core.graph import Graph
from jax_ltblas._ops.matmul.product import Activation

_FUNCTIONS: dict[Activation, Any] = {"relu": jax.nn.relu, "gelu": jax.nn.gelu}


def find_activation(graph: Graph, value: Any) -> tuple[Activation, list[JaxprEqn]] | None:
    """An activation that alone uses `value`, with its equations, the last first."""
    if not is_real_float(value.aval.dtype):
        return None
    for name, function in _FUNCTIONS.items():
        template = jax.make_jaxpr(function)(value.aval).jaxpr
        # The last step of both reads their input.
        for last in graph.users(value):
            match = _Match(graph, Graph(template.eqns, ()), template.invars[0], value)
            if len(last.outvars) == 1 and match.unify(template.outvars[0], last.outvars[0]):
                inner = [value, *(each.outvars[0] for each in match.equations[1:])]
                if all(graph.is_used_only_by(var, match.equations) for var in inner):
                    return name, match.equations
    return None


class _Match:
    def __init__(self, graph: Graph, template: Graph, template_input: Var, value: Var) -> None:
        self._graph, self._template = graph, template
        self._bound = {template_input: value}
        self.equations: list[JaxprEqn] = []

    def unify(self, pattern: Any, atom: Any) -> bool:
        if pattern.aval != atom.aval:
            return False
        if isinstance(pattern, Literal):
            return isinstance(atom, Literal) and np.array_equal(pattern.val, atom.val)
        if pattern in self._bound:
            return self._bound[pattern] is atom
        self._bound[pattern] = atom
        expected, actual = self._template.maker(pattern), self._graph.maker(atom)
        if expected is None or actual is None or _step(expected) != _step(actual):
            return False
        self.equations.append(actual)
        return all(map(self.unify, expected.invars, actual.invars))


def _step(equation: JaxprEqn) -> tuple[Any, ...]:
    """What an equation does. A custom derivative is known by where its parts were written."""
    params: Any = equation.params
    if equation.primitive.name == "custom_jvp_call":
        parts = params["call_jaxpr"].jaxpr, params["jvp_jaxpr_fun"]
        params = [part.debug_info.func_src_info for part in parts]
    return equation.primitive, len(equation.invars), len(equation.outvars), params
