"""`Op`, the base class of every operation."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive

from jax_ltblas._autotune.candidates import (
    KERNEL,
    REFERENCE,
    Candidate,
    Computation,
    Measurement,
    StaleError,
    Verdict,
    XlaRole,
)
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.recorder import is_recording
from jax_ltblas._autotune.samples import Samples
from jax_ltblas._autotune.timing import Budget
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import allowing
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._core.reports import sizes_text
from jax_ltblas._op.derivatives import define_jvp, jvp_of_reference, with_jvp
from jax_ltblas._op.lowering import lower, lower_reference
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import ShardingRule
from jax_ltblas._runtime.launch import Kernel
from jax_ltblas._runtime.target import Target

# The results of a `vmap` rule, and the mapped axis of each.
Batched = tuple[Sequence[jax.Array], Sequence[int | None]]


class ArrayProblem(NamedTuple):
    """The problem of an operation that has a `signature`."""

    name: str
    # Each operand's shape has one flat batch axis, and then the core dimensions.
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    params: tuple[tuple[str, Any], ...]
    # XLA might have to copy any operand but a donated one before a handler could overwrite it.
    donated: tuple[bool, ...]

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in self.shapes)

    @property
    def key(self) -> str:
        """Names the problem in tables, as in `float32[1024,4,4]; upper=True`."""
        pairs = zip(self.dtypes, self.shapes, strict=True)
        arrays = ", ".join(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pairs)
        return "; ".join([arrays, *self._param_texts])

    def __str__(self) -> str:
        sizes = " and ".join(sizes_text(*shape) for shape in self.shapes)
        types = " and ".join(dict.fromkeys(map(str, self.dtypes)))
        return ", ".join([f"{sizes} {self.name}", types, *self._param_texts])

    @property
    def _param_texts(self) -> list[str]:
        return [f"{name}={value}" for name, value in self.params]


class Op:
    """An operation: its meaning, its transformations, and the candidates that can run it.

    Each subclass has one instance, which declares a JAX primitive and holds no other state. A small
    operation sets `name`, `signature` and `kernel`, and defines `reference`, `configs`, `run`,
    `beats_xla` and `sample_inputs`. Every other member has a default.

    Methods that take `**params` get the primitive's static parameters. Methods that take a
    `problem` get what `problem` returned, and a `Target` whose card or GPU may be unknown.
    """

    # Tables store this name, so it must never change.
    name: str
    # The primitive is called `ltblas_<name>` unless this names it.
    primitive_name = ""
    # A signature such as "(n,n),(n)->(n)" gives `batch`, `sharding_rule` and `problem`. All
    # operands and results then have the same leading batch axes.
    signature = ""
    # The operation has a routine for each library call or kernel that can run it. A config names
    # its routine, or else belongs to the first. With no routine, the reference always runs.
    routines: tuple[str, ...] = (KERNEL,)
    # The routine KERNEL launches this, if it goes through the generic launcher.
    kernel: Kernel | None = None
    # If this is true, implementation="ffi" skips the kernel where a library serves the problem.
    ffi_prefers_library = True
    # If this is true, the reference binds other primitives, which should see this one's neighbours.
    binds_others = False
    # This says whether `configs` and `run` cope with symbolic sizes, as `jax.export` makes them.
    takes_symbolic_sizes = False
    # This says whether `jvp` also differentiates the reference where no primitive is bound.
    jvp_serves_reference = False
    # A candidate takes these operands in any shape that has their elements in `Origin.order`.
    stored_operands: tuple[int, ...] = ()
    # The reference gives these operands to XLA's kernel for matrix products.
    factors: tuple[int, ...] = ()
    # If only a handler can run the operation, the reference gives no more than types, and this
    # tells a user what to do where the handler cannot serve.
    error_hint: str | None = None

    # A subclass may define these as methods, with the arguments that JAX gives such rules.
    transpose: Callable[..., Any] | None = None
    dce: Callable[..., Any] | None = None
    checkpoint: Callable[..., Any] | None = None

    def __init__(self) -> None:
        self.primitive = primitive = Primitive(self.primitive_name or f"ltblas_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(jax_internals.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_results)
        # A cached rule would see its operands as a function's arguments, and so miss their
        # transposes. One rule serves all platforms, as JAX cannot export several uncached ones.
        rule = functools.partial(lower if self.routines else lower_reference, self)
        is_cached = not (self.routines or self.binds_others)
        jax_internals.mlir.register_lowering(primitive, rule, cacheable=is_cached)
        jax_internals.register_nan_check(primitive)
        define_jvp(primitive, self.jvp)
        jax_internals.register_rule("vmap", primitive, self.batch)
        for kind in ("transpose", "dce", "checkpoint"):
            if method := getattr(self, kind):
                jax_internals.register_rule(kind, primitive, method)

    def __call__(self, *operands: jax.Array, options: Options, **params: Any) -> list[jax.Array]:
        """Binds the primitive, or calls the reference where the options or JAX demand that."""
        if takes_reference(options, *map(jax.typeof, operands)):
            if not self.jvp_serves_reference:
                return list(self.reference(*operands, **params))
            rule = functools.partial(self.jvp, options=options)
            return list(with_jvp(self.reference, rule, operands, **params))
        return self.bind(*operands, options=options, **params)

    def bind(self, *operands: jax.Array, options: Options, **params: Any) -> list[jax.Array]:
        aligned = jax_internals.align_varying_axes(*operands)
        return self.primitive.bind(*aligned, options=options, **params)

    # These methods say what the operation means.

    def reference(self, *operands: Any, **params: Any) -> Sequence[jax.Array]:
        """Computes the results in plain JAX. It gives the shape rule and XLA's candidate."""
        raise NotImplementedError

    def jvp(self, primals: Any, tangents: Any, *args: Any, **params: Any) -> Any:
        """Gives the results and their tangents. A tangent that is zero is None.

        The default differentiates the reference, and so leaves the derivative to XLA.
        """
        del params["options"]
        return jvp_of_reference(functools.partial(self.reference, **params), primals, tangents)

    def batch(self, axis_data: Any, operands: Any, axes: Any, *args: Any, **params: Any) -> Batched:
        """Applies `vmap`. The default makes the mapped axis the first batch axis."""
        if all(axis is None for axis in axes):
            results = self.bind(*operands, **params)
            return results, [None] * len(results)
        pairs = zip(operands, axes, strict=True)
        results = self.bind(*(jax_internals.mapped_first(axis_data, *x) for x in pairs), **params)
        return results, [0] * len(results)

    # These methods turn a call site into a problem, while the program is lowered.

    def problem(self, avals: Any, origins: Sequence[Origin], *args: Any, **params: Any) -> Any:
        """Gives the `Problem` of one device. It holds all that a candidate needs to run."""
        shapes = []
        for aval, core in zip(avals, self._core_dimensions[0], strict=True):
            rank = aval.ndim - len(core)
            shapes.append((math.prod(aval.shape[:rank]), *aval.shape[rank:]))
        return ArrayProblem(
            self.name,
            tuple(shapes),
            tuple(aval.dtype for aval in avals),
            tuple(sorted(params.items())),
            tuple(origin.is_donated for origin in origins),
        )

    def restated(self, avals: Any, origins: Any, *args: Any, **params: Any) -> Computation | None:
        """Gives other operations that replace this call site, if any. It also gets `options`.

        Sizes are final only while lowering, because `vmap` changes them.
        """
        return None

    def reference_among(
        self, devices: int, options: Options, *args: Any, **params: Any
    ) -> Computation:
        """Gives the reference for XLA itself to split among up to this many devices."""
        return functools.partial(self.reference, **params)

    def remark(self, *args: Any, **params: Any) -> str:
        """Gives what `explain` should add to its reason, if anything."""
        return ""

    def with_peers(self, *args: Any, **params: Any) -> dict[str, Any]:
        """Gives the parameters for a program in which a collective may hold a part of the GPU."""
        return params

    def sharding_rule(self, avals: Any, *args: Any, **params: Any) -> ShardingRule | None:
        """Says how devices can split the operation. With None, XLA runs a sharded call site."""
        if not self.signature:
            return None
        operands, results = self._core_dimensions
        batch = range(avals[0].ndim - len(operands[0]))
        # Shardy lets no array have a factor twice, so each core axis gets a factor of its own.
        count = len(batch)
        arrays = []
        for core in (*operands, *results):
            arrays.append((*batch, *range(count, count + len(core))))
            count += len(core)
        whole = tuple(range(len(batch), count))
        return ShardingRule(arrays[: len(operands)], arrays[len(operands) :], params, whole=whole)

    def for_mesh(self, bind: Any, avals: Any, *args: Any, **params: Any) -> Computation | None:
        """Restates a call site whose arrays have axes that `sharding_rule` could not name."""
        return None

    # These methods give the candidates for a problem.

    def ranked_routines(self, problem: Any) -> Sequence[str]:
        """Orders `routines` for one problem, the likeliest to be fastest first."""
        return self.routines

    def configs(self, problem: Any, routine: str, target: Target) -> Sequence[Config]:
        """Lists the routine's configs, best guess first.

        The first is the default, the tuner times them all, and a table may name any of them.

        Raises:
            UnsupportedError: The routine cannot serve the problem. The message gives the cause.
        """
        raise NotImplementedError

    def run(self, problem: Any, config: Config, *operands: Any) -> Sequence[jax.Array]:
        """Calls the handler. Results may have any shape that has their elements in order."""
        raise NotImplementedError

    def describe(self, problem: Any, config: Config) -> str:
        """Names a config for `explain` and for the tuner's report."""
        values = (f"{name} {value}" for name, value in config.items() if name != "routine")
        return ", ".join(["our kernel", *values])

    def direct_arrays(self, problem: Any, config: Config) -> frozenset[int]:
        """Gives `Candidate.direct_arrays`. By default the handler touches every array itself."""
        return frozenset(range(sum(map(len, self._core_dimensions))))

    def candidate(self, problem: Any, config: Config, target: Target) -> Candidate:
        """Checks a config, which may come from an untrusted table, and makes its candidate.

        Raises:
            StaleError: The config is not one of this problem's.
            UnsupportedError: The library or the card refuses it.
        """
        routine = self.routine_of(config)
        known = self.configs(problem, routine, target) if routine in self.routines else []
        if config not in known:
            raise StaleError("its settings name no way to run this problem")
        # An equal config could still hold 1.0 where the kernel needs 1.
        config = known[known.index(config)]

        def run(*operands: jax.Array) -> Sequence[jax.Array]:
            if isinstance(problem, ArrayProblem):
                operands = tuple(map(jax.lax.reshape, operands, problem.shapes))
            return self.run(problem, config, *operands)

        description = self.describe(problem, config)
        return Candidate("ffi", config, description, run, self.direct_arrays(problem, config))

    def xla_candidate(self, problem: Any, config: Config) -> Candidate:
        """Makes the candidate of a stored choice of XLA. Raises StaleError."""
        return REFERENCE

    def search(self, problem: Any, config: Config, target: Target, timed: bool) -> Measurement:
        """Completes a config whose algorithm a library chooses, with quick timings if `timed`.

        It raises as `candidate` does.
        """
        return Measurement(self.candidate(problem, config, target))

    def for_any_size(self, problem: Any, routine: str, target: Target) -> Candidate:
        """Gives a candidate that holds for symbolic sizes. Raises UnsupportedError."""
        if not self.takes_symbolic_sizes:
            raise UnsupportedError("its shapes are symbolic")
        return self.candidate(problem, self.configs(problem, routine, target)[0], target)

    def library(self, problem: Any, gpu: Any) -> str:
        """Names the library and its version for a table's key. Raises UnsupportedError."""
        if self.kernel is None:
            raise NotImplementedError
        return self.kernel.library(gpu)

    def routine_of(self, config: Config) -> str:
        return str(config.get("routine", self.routines[0]))

    # These methods compare the candidates with XLA.

    def xla_role(self, problem: Any) -> XlaRole:
        return XlaRole.DETERMINISTIC

    def beats_xla(self, problem: Any, config: Config, target: Target) -> Verdict | None:
        """Gives the heuristic's verdict on an untuned problem, or None if it has none."""
        return None

    def why_always_xla(self, problem: Any) -> str | None:
        """Says why the handlers are too slow even to time, so that only forcing runs them."""
        return None

    def sample_inputs(self, problem: Any) -> Samples:
        """Describes the inputs on which the tuner and the tests check and time candidates."""
        raise NotImplementedError

    def shortlist(
        self,
        problem: Any,
        routine: str,
        target: Target,
        seeds: Sequence[Config],
        seconds: float,
        budget: Budget,
    ) -> list[Candidate]:
        """Picks the routine's candidates that the tuner times whole. The default takes them all.

        Args:
            seeds: The routine's earlier winners, which may be stale.
            seconds: The part of the budget that picking may spend.

        Raises:
            UnsupportedError: Every config fails, for a reason that may pass.
        """
        candidates = []
        for config in self.configs(problem, routine, target):
            try:
                with budget.compiling():
                    candidates.append(self.candidate(problem, config, target))
            except UnsupportedError as error:
                refusal = error
        if not candidates:
            raise refusal
        return candidates

    @property
    def _core_dimensions(self) -> list[list[list[str]]]:
        """Gives the names of each operand's core axes, and then of each result's."""
        return [
            [re.findall(r"\w+", core) for core in re.findall(r"\(.*?\)", side)]
            for side in self.signature.split("->")
        ]

    def _abstract_results(self, *avals: Any, options: Options, **params: Any) -> list[Any]:
        with allowing(*avals):
            reference = functools.partial(self.reference, **params)
            return jax_internals.abstract_results(reference, *avals)


def takes_reference(options: Options, *avals: Any) -> bool:
    """Says whether a public function must bind no primitive, given its arrays' types."""
    forced = f'implementation="{options.implementation}"'
    if options.batch_invariant:
        forced = "batch_invariant=True"
    is_forced = options.forces_handler or options.batch_invariant
    if reason := jax_internals.why_no_primitives():
        if is_forced:
            raise UnsupportedError(f"{forced} cannot run anything: {reason}")
        return True
    if any(map(jax_internals.has_reduction_annotation, avals)):
        # JAX expands these types before lowering, and can do so only for its own primitives.
        if is_forced:
            raise UnsupportedError(f"{forced} cannot run on reduced or unreduced arrays")
        return True
    return options.implementation == "xla" and not is_recording() and not is_forced
