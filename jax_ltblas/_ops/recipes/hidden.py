"""An MLP's first 8-bit products, with the activation and the quantising of its result."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ltblas._arrays.blocks import Blocked, block_count
from jax_ltblas._autotune.candidates import Verdict
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import Operand, Samples
from jax_ltblas._core.dtypes import E4M3, F32, I32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._core.reports import sizes_text
from jax_ltblas._op.fused import Fused
from jax_ltblas._op.origins import Origin
from jax_ltblas._ops import gemm_kernel
from jax_ltblas._ops.gemm_kernel import ROW_BYTES, Gemm, Scaling, Tiling
from jax_ltblas._ops.matmul.product import Activation
from jax_ltblas._ops.quantize_op import quantized_copies
from jax_ltblas._ops.ragged.op import uneven_sizes
from jax_ltblas._ops.ragged.scaled import blocked, full_scale, sample_operands, scaling_of
from jax_ltblas._ops.recipes.products import Products
from jax_ltblas._ops.recipes.tokens import BLOCK, IN_BLOCKS, TOLERANCE, activated
from jax_ltblas._runtime.launch import Kernel, Out
from jax_ltblas._runtime.target import Target

HIDDEN_KERNEL = Kernel("scaled_hidden.cu", "ltblas_scaled_hidden", architecture="sm_90a")


class Hidden(NamedTuple):
    """The operands are the values and the scale of x and of each weight, and any bias or sizes."""

    products: Products
    activation: Activation
    dtype: np.dtype
    scalings: tuple[Scaling, Scaling]
    # With two weights, the first is the gate.
    parts: int
    keeps_preactivations: bool


class HiddenProblem(NamedTuple):
    hidden: Hidden
    operands: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def has_bias(self) -> bool:
        return len(self.operands) % 2 == 1 and not self.hidden.products.groups

    @property
    def gemm(self) -> Gemm:
        hidden, (m, k), n = self.hidden, self.operands[0].shape, self.operands[2].shape[-2]
        groups = hidden.products.groups
        return Gemm(
            "RaggedRows" if groups else "Dense",
            *(1, m, n, k, True, True, E4M3, hidden.dtype, groups or 1, groups or 1),
            *(hidden.activation, hidden.keeps_preactivations, hidden.parts),
            scalings=hidden.scalings,
        )

    @property
    def is_empty(self) -> bool:
        return any(0 in x.shape for x in self.operands)

    @property
    def key(self) -> str:
        gemm = self.gemm
        return "; ".join([self._types, f"m={gemm.m} n={gemm.n} k={gemm.k}", *self._notes])

    def __str__(self) -> str:
        sizes = sizes_text(1, self.gemm.m, self.gemm.n, self.gemm.k)
        return ", ".join([f"{sizes} MLP's quantised hidden values", self._types, *self._notes])

    @property
    def _types(self) -> str:
        return f"{' @ '.join(map(str, self.hidden.scalings))} -> {self.hidden.dtype}"

    @property
    def _notes(self) -> list[str]:
        hidden = self.hidden
        notes = {
            hidden.activation: True,
            "gated": hidden.parts > 1,
            "bias": self.has_bias,
            "pre-activations kept": hidden.keeps_preactivations,
            f"{hidden.products.groups} groups": hidden.products.groups,
        }
        return [note for note, holds in notes.items() if holds]


class ScaledHidden(Fused):
    name = "scaled_mlp_hidden"
    kernel = HIDDEN_KERNEL

    def on(
        self,
        products: Products,
        activation: Activation,
        dtype: np.dtype,
        keeps: bool,
        factors: Sequence[Blocked],
        *bias_or_sizes: jax.Array,
    ) -> tuple[Blocked, list[jax.Array]]:
        """Takes x and then the weights. Gives the hidden values, and any pre-activations."""
        scalings = scaling_of(factors[0]), scaling_of(factors[1])
        hidden = Hidden(products, activation, dtype, scalings, len(factors) - 1, keeps)
        operands = [each for x in factors for each in (x.values, full_scale(x))]
        values, scale, *kept = self(
            *operands, *bias_or_sizes, hidden=hidden, options=products.options
        )
        return Blocked(values, scale, (1, BLOCK)), kept

    def reference(
        self, *operands: jax.Array, hidden: Hidden, options: Options | None = None
    ) -> list[jax.Array]:
        products = hidden.products._replace(options=options or Options("xla"))
        count, scalings = 2 + 2 * hidden.parts, (hidden.scalings[0], *hidden.scalings[1:] * 2)
        x, *weights = map(blocked, operands[:count:2], operands[1:count:2], scalings)
        before = []
        for w in weights:
            takes_rest = products.groups or w is weights[-1]
            before.append(
                products.by_weight(x, w, hidden.dtype, *operands[count:] * bool(takes_rest))
            )
        values = activated(hidden.activation, *(each.astype(F32) for each in before))
        [copy] = quantized_copies(values, IN_BLOCKS, products.options)
        return [copy.values, copy.scale, *(before if hidden.keeps_preactivations else [])]

    def problem(self, avals: Any, origins: Sequence[Origin], *, hidden: Hidden) -> HiddenProblem:
        return HiddenProblem(hidden, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals))

    def configs(self, problem: HiddenProblem, routine: str, target: Target) -> list[Config]:
        if problem.gemm.n % ROW_BYTES:
            raise UnsupportedError("our kernel needs a hidden width that is a multiple of 16")
        return gemm_kernel.configs_for(problem.gemm, [BLOCK * problem.hidden.parts])

    def run(self, problem: HiddenProblem, config: Config, *operands: Any) -> list[jax.Array]:
        gemm, tiling, hidden = problem.gemm, Tiling.of(config), problem.hidden
        count = 2 + 2 * hidden.parts
        arrays = [x.reshape(-1, *x.shape[-2:]) for x in operands[:count]]
        scalings = hidden.scalings[0], *hidden.scalings[1:] * 2
        values, scales = [*arrays[:3:2], arrays[-2]], [*arrays[1:4:2], arrays[-1]]
        kept = [Out((1, gemm.m, gemm.n), gemm.dtype) for _ in range(hidden.parts)]
        kept = [kept[0], kept[-1]] if hidden.keeps_preactivations else []
        defines = {**gemm_kernel.writer_defines(gemm, problem.has_bias), "OUTPUT": E4M3.name}
        quantized, scale, *before = HIDDEN_KERNEL.launch(
            *map(gemm_kernel.operand_map, values),
            *map(Scaling.stored, scalings, scales),
            operands[count] if problem.has_bias else None,
            Out((gemm.m, gemm.n), E4M3, alignment=ROW_BYTES),
            Out((block_count(gemm.n, BLOCK), gemm.m), F32),
            *(*kept, *map(gemm_kernel.result_map, kept)),
            operands[count] if hidden.products.groups else None,
            gemm_kernel.tile_counter(tiling),
            *map(np.int32, (gemm.m, gemm.n, gemm.k, gemm.groups)),
            **gemm_kernel.launch_settings(gemm, tiling, defines),
        )
        return [quantized, scale.T, *(x[0] for x in before)]

    def describe(self, problem: HiddenProblem, config: Config) -> str:
        return f"fused in {Tiling.of(config)}"

    def direct_arrays(self, problem: HiddenProblem, config: Config) -> frozenset[int]:
        return frozenset({len(problem.operands)})

    def beats_xla(self, problem: HiddenProblem, config: Config, target: Target) -> Verdict:
        if problem.gemm.efficiency(Tiling.of(config)) < 0.5 and not problem.hidden.products.groups:
            return Verdict(False, "our kernel's tiles would leave much of the card idle")
        return Verdict(True, "unfused, it takes two more passes over memory")

    def sample_inputs(self, problem: HiddenProblem) -> Samples:
        gemm, count = problem.gemm, 2 + 2 * problem.hidden.parts
        pairs = zip(problem.operands[:count:2], problem.operands[1:count:2], strict=True)
        operands = [each for pair in pairs for each in sample_operands(*pair, gemm.k)]
        for x in problem.operands[count:]:
            sizes = Operand(x.shape, I32, derive=lambda noise, *_: uneven_sizes(noise, gemm.m))
            operands.append(Operand(x.shape, x.dtype) if problem.has_bias else sizes)
        reference = functools.partial(self.reference, hidden=problem.hidden)
        return Samples(problem, operands, TOLERANCE, reference)


SCALED_HIDDEN = ScaledHidden()
