"""`explain`."""

from collections.abc import Callable, Mapping
from typing import Any

from jax_ltblas._choice.recorder import Decision, Recording, record
from jax_ltblas._choice.report import NO_OPERATIONS, Report


def explain(
    f: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None
) -> Report[Decision]:
    """Reports each distinct problem in `f(*args, **kwargs)`, what will run it, and why.

    `f` is lowered, not run. Arrays may be `jax.ShapeDtypeStruct`s; other arguments are static.
    For the problems of a gradient, pass `jax.grad(f)`.

    Returns:
        A sequence that prints as a table, and has `.as_dicts()`. Each entry has `.problem`,
        `.reason` and `.implementation`: `"ffi"`, `"xla"`, `"unsupported"` where `"ffi"` would
        raise, or `"missing"` where `on_miss="error"` would.
    """
    recording = Recording(collects_uses=False)
    record(recording, f, args, kwargs)
    decisions = dict.fromkeys(recording.decisions)
    return Report(decisions, "" if decisions else NO_OPERATIONS)
