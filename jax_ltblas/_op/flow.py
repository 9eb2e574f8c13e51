"""Follows the values of the program that is being lowered, through calls, as XLA will see them."""

import collections
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jax_ltblas._core import jax_internals
from jax_ltblas._core.jaxprs import Graph

# XLA inlines these calls, whose operands are their programs' arguments.
_CALLS = frozenset(
    (
        *("jit", "closed_call", "eval_jaxpr", "checkpoint", "remat2", "shard_map"),
        *("custom_jvp_call", "custom_vjp_call"),
    )
)
_graphs = weakref.WeakKeyDictionary[Jaxpr, Graph]()


class Scope(NamedTuple):
    jaxpr: Jaxpr
    # The holder is the step that contains this program. The outermost program has none.
    holder: "Step | None"

    @property
    def graph(self) -> Graph:
        if self.jaxpr not in _graphs:
            _graphs[self.jaxpr] = Graph(self.jaxpr.eqns, self.jaxpr.outvars)
        return _graphs[self.jaxpr]

    @property
    def caller(self) -> "Step | None":
        """Gives the holder if XLA will inline this program into it."""
        is_inlined = self.holder and not self.holder.is_boundary and not self.is_scanned
        return self.holder if is_inlined else None

    @property
    def is_scanned(self) -> bool:
        """Says whether this is the body of a scan that is not yet being lowered to a loop."""
        if self.holder is None or self.holder.name != "scan":
            return False
        body = self.holder.params["jaxpr"]
        return self.jaxpr is getattr(body, "jaxpr", body)

    @property
    def region(self) -> "Scope":
        """Gives the loop body, branch or outermost program into which XLA inlines this one."""
        return self.caller.scope.region if self.caller else self


class Step(NamedTuple):
    scope: Scope
    equation: JaxprEqn

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def operands(self) -> list["Value"]:
        return [Value(self.scope, atom) for atom in self.equation.invars]

    @property
    def results(self) -> list["Value"]:
        return [Value(self.scope, atom) for atom in self.equation.outvars]

    @property
    def is_boundary(self) -> bool:
        # A checkpoint hides its operands behind a barrier when it recomputes.
        recomputes = self.params.get("differentiated") and self.params.get("prevent_cse")
        return self.name in ("while", "cond") or bool(recomputes)

    @property
    def callee(self) -> Scope | None:
        if self.name not in _CALLS or self.is_boundary:
            return None
        program = self.params.get("jaxpr", self.params.get("call_jaxpr"))
        return None if program is None else Scope(getattr(program, "jaxpr", program), self)


class Value(NamedTuple):
    scope: Scope
    atom: Any

    @property
    def aval(self) -> Any:
        return self.atom.aval

    @property
    def is_literal(self) -> bool:
        return not isinstance(self.source.atom, Var)

    @property
    def source(self) -> "Value":
        """Gives the same value where it is made, or where it enters its region."""
        scope, atom = self
        if equation := scope.graph.maker(atom):
            if callee := Step(scope, equation).callee:
                return Value(callee, callee.jaxpr.outvars[equation.outvars.index(atom)]).source
        elif scope.caller and _lines_up(scope.jaxpr.invars, scope.caller.equation.invars):
            for var, given in paired(scope.jaxpr.invars, scope.caller.operands):
                if var is atom:
                    return given.source
        return self

    @property
    def maker(self) -> Step | None:
        scope, atom = self.source
        equation = scope.graph.maker(atom)
        return Step(scope, equation) if equation else None

    def aliases(self) -> Iterator["Value"]:
        """Yields this value, then what it is called in or after each inlined call that it meets."""
        yield self
        scope, atom = self
        for equation in scope.graph.users(atom):
            if callee := Step(scope, equation).callee:
                for var, given in paired(callee.jaxpr.invars, equation.invars):
                    if given is atom:
                        yield from Value(callee, var).aliases()
        if scope.caller and _lines_up(scope.jaxpr.outvars, scope.caller.equation.outvars):
            for returned, result in paired(scope.jaxpr.outvars, scope.caller.results):
                if returned is atom:
                    yield from result.aliases()

    def readers(self) -> list[Step]:
        """Lists the steps of this value's own program that read it, except inlined calls."""
        steps = (Step(self.scope, equation) for equation in self.scope.graph.users(self.atom))
        return [step for step in steps if not step.callee]

    @property
    def times_returned(self) -> int:
        """Counts its places among the results of its region, such as a loop's carry."""
        return 0 if self.scope.caller else sum(x is self.atom for x in self.scope.jaxpr.outvars)


def paired(inner: Sequence[Any], outer: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Pairs two lists of arguments or results from the end, as either may have more in front."""
    return zip(inner[::-1], outer[::-1], strict=False)


def _lines_up(inner: Any, outer: Any) -> bool:
    """Says whether the types match: a lowering rule may give a function other operands."""
    pairs = paired(inner, outer)
    return all(getattr(a.aval, "dtype", None) == getattr(b.aval, "dtype", None) for a, b in pairs)


def step_being_lowered(primitive: Any) -> Step | None:
    """Gives the step whose lowering rule is running, if it is the primitive's and JAX shows it."""
    step = None
    for equation, jaxpr in reversed(jax_internals.equations_being_lowered()):
        step = Step(Scope(jaxpr, step), equation)
    return step if step and step.equation.primitive is primitive else None


def steps_sharing_lowering(step: Step, cache: dict[Any, Any]) -> list[Step]:
    """Lists `step`, then its twin in each call of its function, which JAX lowers only once."""
    whole = step.scope
    while whole.holder:
        whole = whole.holder.scope
    if (key := ("steps", id(whole.jaxpr))) not in cache:
        cache[key] = collections.defaultdict(list)
        for each in _all_steps(whole):
            cache[key][each.equation].append(each)
    # A lone twin is `step` itself, which knows more about the programs that hold it.
    return [step, *others] if len(others := cache[key][step.equation]) > 1 else [step]


def _all_steps(scope: Scope) -> Iterator[Step]:
    for equation in scope.jaxpr.eqns:
        yield (step := Step(scope, equation))
        for inner in jaxprs_in_params(equation.params):
            yield from _all_steps(Scope(inner, step))
