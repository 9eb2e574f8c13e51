"""`accelerate`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jax_ltblas._accelerate.nnx import call_with_updates
from jax_ltblas._accelerate.rewrite import run_rewritten
from jax_ltblas._core.options import resolve_options
from jax_ltblas._primitive.declare import takes_plain_definition

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(f: Callable[P, T]) -> Callable[P, T]:
    """`f`, with its matrix products and inverses routed through this package.

    That covers every `dot_general` that `f` reaches, as in `@`, `einsum` and the layers of Flax and
    Equinox, and every `jnp.linalg.inv`. A product, a bias and `jax.nn.relu` or `jax.nn.gelu` become
    one fused `linear`, unless something else uses the values between them. A gradient does, and it
    takes an inverse apart, so put `accelerate` inside `grad`.

    Each call traces `f`, so put `jit` outside. Arguments of any type reach `f` as they are, and its
    updates to them reach the caller. `options` apply as they stand at the call.
    """
    if not callable(f):
        raise TypeError(f"accelerate: f must be callable, not {type(f).__name__}")

    # A callable model's attributes are its state, which must not be copied.
    @functools.wraps(f, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        options = resolve_options(None)
        if takes_plain_definition(options):
            return f(*args, **kwargs)
        return call_with_updates(functools.partial(run_rewritten, options), f, args, kwargs)

    return accelerated
