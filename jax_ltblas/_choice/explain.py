"""`explain`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jax_ltblas._choice.recorder import recording
from jax_ltblas._choice.report import Report


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def explain(f: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None) -> Report:
    """Reports each distinct problem in `f(*args, **kwargs)`, what will run it, and why.

    `f` is lowered, not run. Arrays may be `jax.ShapeDtypeStruct`s; other arguments are static.
    For the problems of a gradient, pass `jax.grad(f)`.

    Returns:
        A sequence that prints as a table. Each entry has `.problem`, `.reason` and
        `.implementation`: `"ffi"`, `"xla"`, or `"unsupported"` where `"ffi"` would raise.
    """
    leaves, structure = jax.tree.flatten((args, dict(kwargs or {})))

    # A new function each time, so that no cached lowering skips the recorder.
    def of_arrays(*arrays: jax.Array) -> list[jax.Array]:
        supply = iter(arrays)
        filled = [next(supply) if _is_array(leaf) else leaf for leaf in leaves]
        positional, keywords = jax.tree.unflatten(structure, filled)
        return list(filter(_is_array, jax.tree.leaves(f(*positional, **keywords))))

    with recording() as entries:
        jax.jit(of_arrays).lower(*filter(_is_array, leaves))
    return Report(entries)
