"""`accelerate`, and the order of its rewrites."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_ltblas._accelerate.linalg import why_no_factorisation, with_linalg_routed
from jax_ltblas._accelerate.losses import with_heads_exposed, with_losses_fused
from jax_ltblas._accelerate.matching import belongs_to_xla
from jax_ltblas._accelerate.mlps import with_mlps_fused
from jax_ltblas._accelerate.nnx import call_with_updates
from jax_ltblas._accelerate.products import with_products_routed, with_ragged_routed
from jax_ltblas._autotune.recorder import is_recording
from jax_ltblas._core import leftovers
from jax_ltblas._core.options import resolve_options
from jax_ltblas._core.rewriting import Rewrite, run_rewritten
from jax_ltblas._op.op import takes_reference
from jax_ltblas._ops.invariant.steadying import with_steps_steadied

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(f: Callable[P, T]) -> Callable[P, T]:
    """Gives `f`, with its products and its linear algebra routed through this package.

    That covers every `dot_general` that `f` reaches, as in `@`, `einsum` and the layers of Flax and
    Equinox, and the inverses, solves, determinants and factorisations of small matrices. A product,
    a bias and `jax.nn.relu` or `jax.nn.gelu` become one fused `linear`. A large MLP becomes `mlp`,
    and a large head with its loss `linear_cross_entropy`. None is fused if something else uses the
    values inside it. A gradient does, and it takes an inverse or a solve apart, so put `accelerate`
    inside `grad`.

    Each call traces `f`, so put `jit` outside. Arguments of any type reach `f` as they are, and its
    updates to them reach the caller. `options` apply as they stand at the call.
    """
    if not callable(f):
        raise TypeError(f"accelerate: f must be callable, not {type(f).__name__}")

    # A callable model's attributes are its state, which must not be copied.
    @functools.wraps(f, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        options = resolve_options(None)
        if takes_reference(options):
            return f(*args, **kwargs)
        rewrite = Rewrite(_steadied if options.batch_invariant else _accelerated, options)
        return call_with_updates(functools.partial(run_rewritten, rewrite), f, args, kwargs)

    return accelerated


def _accelerated(rewrite: Rewrite, program: Jaxpr) -> list[JaxprEqn]:
    # "ffi" asks for the libraries' products, and no library has a fused operation.
    options = rewrite.options
    fuses, remarks = options.implementation != "ffi", dict[Var, str]()
    equations = with_heads_exposed(program.eqns) if fuses else program.eqns
    equations = rewrite.within(with_linalg_routed(equations, options))
    for with_fused in (with_mlps_fused, with_losses_fused) if fuses else ():
        equations = with_fused(equations, program.outvars, options.without_library_demands, remarks)
    equations = with_products_routed(equations, program.outvars, options, remarks)
    return list(map(_marked_if_left, equations)) if is_recording() else equations


def _marked_if_left(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name not in leftovers.PRIMITIVES:
        return equation
    if belongs_to_xla(equation):
        cause = "it is offloaded, or its arrays are reduced or unreduced"
    elif "dot_general" in equation.primitive.name:
        cause = "no library and no kernel of ours has these types and settings"
    else:
        cause = why_no_factorisation(equation) or "our kernels lack its type"
    return leftovers.marked(equation, cause)


def _steadied(rewrite: Rewrite, program: Jaxpr) -> list[JaxprEqn]:
    """Fuses nothing, as what pays to fuse depends on the sizes and on what a gradient keeps."""
    equations = with_ragged_routed(rewrite.within(program.eqns), rewrite.options)
    return with_steps_steadied(equations, program, rewrite.options)
