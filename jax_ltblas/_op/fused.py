"""The base of an operation that does the work of several others."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_ltblas._autotune.candidates import Computation, XlaRole, offers_for
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.operands import substituted
from jax_ltblas._core.options import Options
from jax_ltblas._op.derivatives import Jvp, jvp_of_reference
from jax_ltblas._op.op import Batched, Op, takes_reference
from jax_ltblas._op.origins import Origin
from jax_ltblas._runtime import target as targets


class Fused(Op):
    """Its reference takes `options`, and then binds our products in place of XLA's.

    That unfused form runs wherever the kernel does not, and gives the rules that a subclass lacks.
    """

    binds_others = True

    def __call__(self, *operands: jax.Array, options: Options, **params: Any) -> list[jax.Array]:
        if takes_reference(options._replace(implementation="auto"), *map(jax.typeof, operands)):
            return list(self.reference(*operands, options=options, **params))
        return self.bind(*operands, options=options, **params)

    def reference_among(self, devices: int, options: Options, **params: Any) -> Computation:
        return functools.partial(self.reference, options=options, **params)

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Jvp:
        return jvp_of_reference(functools.partial(self.reference, **params), primals, tangents)

    def batch(self, axis_data: Any, operands: Any, axes: Any, **params: Any) -> Batched:
        if all(axis is None for axis in axes):
            results: Sequence[jax.Array] = self.bind(*operands, **params)
            return results, [None] * len(results)
        if params["options"].batch_invariant:
            # The reference has other bits than the kernel, so the items take turns on that.
            pairs = enumerate(zip(operands, axes, strict=True))
            items = {i: jnp.moveaxis(x, axis, 0) for i, (x, axis) in pairs if axis is not None}
            results = self.take_turns(operands, items, **params)
        else:
            results = jax.vmap(functools.partial(self.reference, **params), tuple(axes))(*operands)
        return results, [0] * len(results)

    def take_turns(
        self, operands: Sequence[jax.Array], items: dict[int, jax.Array], **params: Any
    ) -> list[jax.Array]:
        """Binds in a loop over the first axis of `items`, which replace operands by position."""
        return jax.lax.map(lambda own: self.bind(*substituted(operands, own), **params), items)

    def restated(
        self, avals: Any, origins: Sequence[Origin], *, options: Options, **params: Any
    ) -> Computation | None:
        """Passes a forced implementation on to the products, unless our kernel can obey it."""
        problem = self.problem(avals, origins, **params)
        if not options.forces_handler or problem.is_empty:
            return None
        unfused = self.reference_among(1, options, **params)
        if options.implementation == "ffi":
            return unfused
        try:
            offers_for(self, problem, targets.current_target(self.primitive))
        except UnsupportedError:
            return unfused
        return None

    def xla_role(self, problem: Any) -> XlaRole:
        return XlaRole.AUTOTUNED


def with_fewer_results(equation: JaxprEqn, kept: Sequence[bool], **params: Any) -> JaxprEqn:
    """Serves a `dce` rule, whose new parameters make the primitive give only the kept results."""
    results = [var for var, is_kept in zip(equation.outvars, kept, strict=True) if is_kept]
    return equation.replace(outvars=results, params={**equation.params, **params})
