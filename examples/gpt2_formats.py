"""GPT-2 with the linear layers of its blocks in f32, bf16, int8 or FP8."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gpt2_model import GPT2, LINEAR_LAYERS

import jax_ltblas as lt

Block = tuple[int | None, int | None]


class Scaling(NamedTuple):
    """A type, and the rows and columns that share a scale in each operand of `x @ w`."""

    dtype: Any
    x_block: Block
    w_block: Block

    def linear(self, x: jax.Array, w: lt.Quantized, bias: jax.Array) -> jax.Array:
        return lt.linear(lt.quantize(x, self.dtype, self.x_block), w, bias)


SCALINGS = {
    "int8, row scales": Scaling(jnp.int8, (1, None), (None, 1)),
    "FP8, tensor scales": Scaling(jnp.float8_e4m3fn, (None, None), (None, None)),
    "FP8, row scales": Scaling(jnp.float8_e4m3fn, (1, None), (None, 1)),
    "FP8, block scales": Scaling(jnp.float8_e4m3fn, (1, 128), (128, 128)),
}
FORMATS = ("f32", "bf16", *SCALINGS)


@functools.partial(jax.jit, static_argnames="name")
def in_format(model: GPT2, name: str) -> GPT2:
    """Weights are quantised here, once, and inputs at each call. All the rest is bf16."""
    if name == "f32":
        return dataclasses.replace(model, linear=lt.linear)
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model)
    if name == "bf16":
        return dataclasses.replace(narrow, linear=lt.linear)
    scaling, blocks = SCALINGS[name], dict(narrow.blocks)
    for layer in LINEAR_LAYERS:
        w = lt.quantize(model.blocks[layer][0], scaling.dtype, scaling.w_block, contracting_axis=-2)
        blocks[layer] = w, blocks[layer][1]
    return dataclasses.replace(narrow, blocks=blocks, linear=scaling.linear)
