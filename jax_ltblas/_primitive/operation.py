"""What an operation states, so that it can be lowered on one device or on many."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_ltblas._choice.task import Candidate, Computation, Task

# An array's axes, named as in einsum. Axes of one name are split alike.
Factors = tuple[int, ...]


class Origin(NamedTuple):
    """What the program says of an operand's memory."""

    # Its axes that are longer than one, from major to minor before any transposes that made it.
    order: tuple[int, ...]
    # Whether it is an argument of the program that was not donated, so must survive it.
    belongs_to_caller: bool
    # Whether it is an argument of the program that was.
    is_donated: bool = False
    # Whether it is an FP8 array, perhaps converted and scaled.
    is_widened_fp8: bool = False


class Site(NamedTuple):
    """One use of a primitive, on one device."""

    problem: Hashable
    # Gives None if there is nothing to compute. Raises UnsupportedError if no handler can serve.
    make_task: Callable[[], Task | None]
    # Which operands a candidate takes with their elements in `Origin.order`, and in any shape.
    stored_operands: tuple[int, ...] = ()
    # Takes the GPU or None, and gives a way that holds for symbolic sizes.
    for_any_size: Callable[[Any], Candidate] | None = None
    # Why the handler is too slow even to be timed, so that only implementation="ffi" runs it.
    hopeless: str | None = None


class PartialSum(NamedTuple):
    """What devices do when they each hold a part of a factor that no result has."""

    # Each binds the primitive to this many leading operands with these parameters, for one result.
    operand_count: int
    params: Mapping[str, Any]
    # From the sum of those and the other operands to the results.
    finish: Computation
    # Like `params`, but such that a CPU can compile the plain definition. No way to split the
    # operation gathers more than XLA does for that.
    portable_params: Mapping[str, Any]


class ShardingRule(NamedTuple):
    operands: Sequence[Factors]
    results: Sequence[Factors]
    # For one device's share.
    params: Mapping[str, Any]
    # Without it, the factors that no result has are never split.
    partial_sum: PartialSum | None = None
    # Factors that results have, but that a device needs whole.
    whole: Factors = ()
    # Leading operands in another order. Where their shardings conflict, XLA favours the first.
    precedence: tuple[int, ...] = ()
    # Whether the plain definition, too, must be traced on one device's shapes.
    needs_own_shapes: bool = False

    @property
    def factors(self) -> Factors:
        return tuple(dict.fromkeys(f for array in (*self.results, *self.operands) for f in array))

    @property
    def summed(self) -> Factors:
        absent = (f for f in self.factors if not any(f in result for result in self.results))
        return tuple(f for f in absent if f not in self.whole) if self.partial_sum else ()

    @property
    def splittable(self) -> Factors:
        kept = (f for f in self.factors if any(f in result for result in self.results))
        return (*(f for f in kept if f not in self.whole), *self.summed)


class Operation(NamedTuple):
    """Each function also takes the primitive's parameters, other than `options`, by keyword."""

    name: str
    # From the operands to the results, in plain JAX.
    plain: Computation
    # From the operands' abstract values and origins.
    locate: Callable[..., Site]
    # From the operands' abstract values. Without it, a sharded use goes to XLA.
    sharding_rule: Callable[..., ShardingRule] | None = None
    # For an operation whose arrays have axes that its rule could not name. From a function that
    # binds the primitive, and the operands' abstract values, to the same computation in a form
    # that the rule can split; None if this use has that form.
    for_mesh: Callable[..., Computation | None] | None = None
    # For an operation that only a handler can run, so that `plain` gives no more than types: what
    # a user can do where the handler cannot serve.
    remedy: str | None = None
    # From the operands' abstract values and origins, and the options, to other operations that
    # replace this use, or None. Only when lowering are the sizes final, as `vmap` changes them.
    restated: Callable[..., Computation | None] | None = None
    # The operands that the plain definition gives to XLA's kernel for matrix products.
    factors: tuple[int, ...] = ()
    # Gives the parameters for a program of several devices, where a collective may hold a part of
    # the GPU while the handler runs.
    with_peers: Callable[..., dict[str, Any]] | None = None
