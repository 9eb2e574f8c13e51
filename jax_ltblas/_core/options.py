"""Options: from the argument, else the context, else the environment, else the default."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax

from jax_ltblas._core.files import PathLike, as_path

Implementation = Literal["auto", "ffi", "kernel", "xla"]
OnMiss = Literal["search", "heuristic", "error"]


class Options(NamedTuple):
    """Every option, resolved. It is hashable, so that a primitive can carry it to its lowering."""

    implementation: Implementation = "auto"
    on_miss: OnMiss = "search"
    deterministic: bool = False
    # The path is absolute.
    table: str | None = None
    batch_invariant: bool = False

    @property
    def forces_handler(self) -> bool:
        return self.implementation in ("ffi", "kernel")

    @property
    def without_library_demands(self) -> "Options":
        """Gives the options of an operation that `accelerate` finds and that no library serves.

        "ffi" would raise wherever our kernel cannot run it, and so would on_miss="error" with a
        table that was tuned for the libraries alone.
        """
        return self._replace(
            implementation="auto" if self.implementation == "ffi" else self.implementation,
            on_miss="heuristic" if self.on_miss == "error" else self.on_miss,
        )

    @property
    def for_other_operations(self) -> "Options":
        """Gives the options of the operations that a derivative adds, which may have no kernel."""
        return self._replace(implementation="auto") if self.implementation == "kernel" else self


_ALLOWED: dict[str, Sequence[Any]] = {
    "implementation": ("auto", "ffi", "kernel", "xla"),
    "on_miss": ("search", "heuristic", "error"),
    "deterministic": (False, True),
    "batch_invariant": (False, True),
}
_VARIABLES = {name: f"JAX_LTBLAS_{name.upper()}" for name in Options._fields}
_FLAG_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}

# The overrides are sorted (name, value) pairs. JAX keeps them per thread and in jit's cache key.
_overrides = jax.make_user_context(())


def _existing_table(value: Any, source: str) -> str:
    path = as_path(value, source)
    if not path.is_file():
        raise FileNotFoundError(
            f"{source} names the tuning table {path}, but there is no such file. "
            "lt.tune(..., table=path) writes one."
        )
    return str(path)


def _checked(name: str, value: Any, source: str) -> Any:
    if name == "table":
        return _existing_table(value, source)
    if value not in _ALLOWED[name]:
        allowed = ", ".join(map(repr, _ALLOWED[name]))
        raise ValueError(f"{source} must be one of {allowed}, not {value!r}")
    return value


@contextlib.contextmanager
def options(
    *,
    implementation: Implementation | None = None,
    on_miss: OnMiss | None = None,
    table: PathLike | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Sets options for this thread. Contexts nest, and `None` leaves an option as it is.

    Args:
        implementation: `"auto"` for the fastest known candidate, `"ffi"` for NVIDIA's libraries
            where they serve and else this package's kernels, `"kernel"` for those kernels alone,
            and `"xla"` for plain JAX. `"ffi"` and `"kernel"` raise where they cannot serve.
        on_miss: for a problem that no tuning table has, `"search"` times cuBLASLt's candidates
            while compiling, `"heuristic"` takes its favourite, and `"error"` raises
            `TuningMissError`.
        table: a tuning table to read in place of the cache. It must exist, and is never written.
        deterministic: choose nothing by timing, so that every process gives the same bits.
        batch_invariant: give a row's result the same bits whatever rows come with it, or raise
            `UnsupportedError`. It implies `deterministic`.
    """
    given = {
        "implementation": implementation,
        "on_miss": on_miss,
        "table": table,
        "deterministic": deterministic,
        "batch_invariant": batch_invariant,
    }
    merged = dict(_overrides.value)
    for name, value in given.items():
        if value is not None:
            merged[name] = _checked(name, value, name)
    with _overrides(tuple(sorted(merged.items()))):
        yield


def stated(resolved: Options) -> contextlib.AbstractContextManager[None]:
    """Makes the public functions inside it take options that were resolved earlier."""
    return _overrides(tuple(sorted(resolved._asdict().items())))


def resolve_options(implementation: Implementation | None) -> Options:
    if implementation is not None:
        _checked("implementation", implementation, "implementation")
    return _resolve(implementation, _overrides.value, *map(os.environ.get, _VARIABLES.values()))


# The result is cached, because every eager call comes here.
@functools.cache
def _resolve(
    implementation: Implementation | None, overrides: tuple[Any, ...], *texts: str | None
) -> Options:
    values = dict(overrides)
    if implementation is not None:
        values["implementation"] = implementation
    for (name, variable), text in zip(_VARIABLES.items(), texts, strict=True):
        if name not in values and (word := (text or "").strip().lower()):
            is_flag = True in _ALLOWED.get(name, ())
            value = text if name == "table" else _FLAG_WORDS.get(word, word) if is_flag else word
            values[name] = _checked(name, value, variable)
    if values.get("batch_invariant"):
        values["deterministic"] = True
    return Options(**values)
