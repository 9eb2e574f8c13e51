"""The product with an FP8 weight in the portable form, on our Hopper kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ltblas._arrays.blocks import block_count, padded_to, round_up
from jax_ltblas._autotune.candidates import Verdict
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import Operand, Samples
from jax_ltblas._core.dtypes import BF16, F32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._op.fused import Fused
from jax_ltblas._op.op import Batched
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import ShardingRule
from jax_ltblas._ops import gemm_kernel
from jax_ltblas._ops.gemm_kernel import MOST_SHARED_BYTES, PROCESSORS, ROW_BYTES
from jax_ltblas._ops.matmul.tuning import FP8_TOLERANCE
from jax_ltblas._ops.ragged.scaled import sample_operands
from jax_ltblas._ops.sparse import pattern
from jax_ltblas._ops.sparse.arrangement import Layer, SparseProblem
from jax_ltblas._ops.sparse.op import PIECE, batched, by_dense_weight
from jax_ltblas._runtime.launch import MULTIPROCESSORS, Kernel, Out, TensorMap
from jax_ltblas._runtime.target import Target

SPARSE_KERNEL = Kernel("sparse.cu", "ltblas_sparse", architecture="sm_90a")

# A tile has this many of the weight's columns, and a stage this many terms.
_COLUMNS = _DEPTH = 128
_BARRIER_BYTES = 1024
# On an H100, a stage of each width in tokens takes about these microseconds.
_STAGE_MICROSECONDS = {192: 0.45, 128: 0.33, 64: 0.22, 32: 0.2}


def _config(problem: SparseProblem, tokens: int, pairs: bool) -> Config:
    """Cuts K into parts where the tiles would leave half of the card idle."""
    storage = problem.layer.storage
    most = max(PROCESSORS // _tiles(problem, tokens, 1), 1)
    splits = max(min(most, storage.depth // (4 * PIECE)), 1)
    return {"tokens": tokens, "cluster": 2 if pairs else 1, "splits": splits}


def _tiles(problem: SparseProblem, tokens: int, cluster: int) -> int:
    across = block_count(problem.layer.storage.columns, _COLUMNS * cluster)
    return problem.batch * across * block_count(problem.tokens, tokens)


class PortableMatmul(Fused):
    """Its operands are a `Layer`'s, with the values for the weight, and the indices last."""

    name = "portable_sparse_matmul"
    kernel = SPARSE_KERNEL

    def reference(
        self, *operands: jax.Array, layer: Layer, options: Options | None = None
    ) -> list[jax.Array]:
        x, values, *extras, indices = operands
        w = pattern.decode_portable(values, indices, layer.storage.depth)
        return [by_dense_weight(layer, options or Options("xla"), x, w, *extras)]

    def batch(self, axis_data: Any, operands: Any, axes: Any, **params: Any) -> Batched:
        return batched(self, axis_data, operands, axes, **params)

    def problem(self, avals: Any, origins: Sequence[Origin], *, layer: Layer) -> SparseProblem:
        # A device may have only some of the columns.
        own = layer.storage._replace(columns=avals[1].shape[-1])
        return SparseProblem.of(layer._replace(storage=own), avals)

    def sharding_rule(self, avals: Any, *, layer: Layer) -> ShardingRule:
        """Devices split the stack, the tokens and the columns."""
        *outer, depth, column, kept, byte, shared = range(avals[0].ndim + 4)
        stack, by_column = outer[: layer.stack_rank], avals[2].shape[-1] == avals[1].shape[-1]
        operands = [
            *((*outer, depth), (*stack, kept, column)),
            *((*stack, column if by_column else shared), tuple(outer[: avals[3].ndim])),
            *[(*stack, column)] * layer.has_bias,
            (*stack, byte, column),
        ]
        return ShardingRule(operands, [(*outer, column)], {"layer": layer})

    def configs(self, problem: SparseProblem, routine: str, target: Target) -> list[Config]:
        storage = problem.layer.storage
        if max(problem.tokens, storage.depth, _tiles(problem, 32, 1) * 32) > 2**30:
            raise UnsupportedError("our kernel's dimensions are limited to 32 bits")

        def microseconds(config: Config) -> float:
            blocks = _tiles(problem, config["tokens"], config["cluster"]) * config["cluster"]
            waves = block_count(blocks * config["splits"], PROCESSORS)
            return waves * _STAGE_MICROSECONDS[config["tokens"]] / config["splits"]

        pairs = storage.columns > _COLUMNS and problem.tokens > 64
        widths = [n for n in _STAGE_MICROSECONDS if n == 32 or n < problem.tokens + 64]
        found = sorted((_config(problem, n, pairs) for n in widths), key=microseconds)
        return [*found, _config(problem, found[0]["tokens"], not pairs)]

    def run(self, problem: SparseProblem, config: Config, *operands: Any) -> list[jax.Array]:
        layer, batch, tokens = problem.layer, problem.batch, problem.tokens
        width, cluster, splits = config["tokens"], config["cluster"], config["splits"]
        depth, columns = layer.storage.depth, round_up(layer.storage.columns, ROW_BYTES)
        x, values, column_scale, token_scale, *bias, indices = operands
        values, indices = (
            padded_to(each.reshape(batch, *each.shape[-2:]), (batch, each.shape[-2], columns))
            for each in (values, indices)
        )
        column_scale, *bias = (each.reshape(batch, -1) for each in (column_scale, *bias))
        token_scale = token_scale.reshape((batch, tokens) if problem.scales_each_token else batch)
        by_column, is_whole = column_scale.shape[1] > 1, splits == 1
        dtype = layer.dtype if is_whole else F32
        stage_bytes = width * _DEPTH + _COLUMNS * (_DEPTH // 2 + _DEPTH // 8)
        stages = (MOST_SHARED_BYTES - _BARRIER_BYTES) // stage_bytes
        shared_bytes = stages * stage_bytes + _BARRIER_BYTES
        rows = gemm_kernel.with_aligned_rows(x.reshape(batch, tokens, depth))
        split_depth = round_up(block_count(depth, splits), PIECE)
        numbers = batch, tokens, columns, splits, split_depth, by_column, problem.scales_each_token
        [y] = SPARSE_KERNEL.launch(
            TensorMap(rows, (1, width // cluster, _DEPTH), 128),
            TensorMap(values, (1, _DEPTH // 2, _COLUMNS), 128),
            TensorMap(indices, (1, _DEPTH // 8, _COLUMNS), 128),
            padded_to(column_scale, (batch, columns)) if by_column else column_scale,
            token_scale,
            padded_to(bias[0], (batch, columns)) if bias else None,
            Out((batch, splits, tokens, columns), dtype, alignment=ROW_BYTES),
            *map(np.int32, numbers),
            grid=(MULTIPROCESSORS // cluster).at_most(_tiles(problem, width, cluster) * splits)
            * cluster,
            block=384,
            cluster=cluster,
            shared_bytes=shared_bytes,
            defines={
                **gemm_kernel.product_types(values.dtype, x.dtype),
                "IS_BF16": dtype == BF16,
                "RESULT_IS_BF16": dtype == BF16,
                "RESULT_BYTES": dtype.itemsize,
                "TILE_N": width,
                "STAGES": stages,
                "SHARED_BYTES": shared_bytes,
                "SCHEDULE": "Dense",
                "CLUSTER_M": cluster,
                "CLUSTER_ROWS": _COLUMNS * cluster,
                "CLUSTER_COLUMNS": width,
                "IS_SCALED": is_whole,
                "HAS_BIAS": is_whole and layer.has_bias,
                "ACTIVATION": "Relu" if is_whole and layer.has_relu else "Identity",
            },
        )
        y = y[..., : layer.storage.columns]
        return [y[:, 0] if is_whole else layer.finish(y.sum(1), column_scale, token_scale, *bias)]

    def direct_arrays(self, problem: SparseProblem, config: Config) -> frozenset[int]:
        storage, indices = problem.layer.storage, 4 + problem.layer.has_bias
        if storage.columns % ROW_BYTES or storage.depth % ROW_BYTES:
            return frozenset()
        return frozenset({0, 1, indices, *[indices + 1] * (config["splits"] == 1)})

    def beats_xla(self, problem: SparseProblem, config: Config, target: Target) -> Verdict:
        return Verdict(True, "otherwise the weight would be made dense at each call")

    def sample_inputs(self, problem: SparseProblem) -> Samples:
        layer, batch, storage = problem.layer, problem.batch, problem.layer.storage

        def described(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((batch, *shape), dtype)

        def rising(bits: jax.Array, *_: jax.Array) -> jax.Array:
            """Puts each group's first value in one of its first two places."""
            return bits & 0x55 | 0x88

        kept, places = pattern.portable_shapes(storage.depth, storage.columns)
        x, token_scale = sample_operands(
            described(storage.dtype, problem.tokens, storage.depth),
            described(F32, *[problem.tokens] * problem.scales_each_token),
            storage.depth / 2,
        )
        values, column_scale = sample_operands(
            described(storage.dtype, *kept), described(F32, storage.columns), storage.depth / 2
        )
        bias = [Operand((batch, storage.columns), layer.dtype)] * layer.has_bias
        indices = Operand((batch, *places), np.dtype(np.uint8), indexes=256, derive=rising)
        operands = [x, values, column_scale, token_scale, *bias, indices]
        reference = functools.partial(self.reference, layer=layer)
        return Samples(problem, operands, FP8_TOLERANCE, reference)


PORTABLE_MATMUL = PortableMatmul()
