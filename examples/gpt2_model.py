"""GPT-2 in plain JAX, for one sequence. Nothing here knows of jax_ltblas."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import Checkpoint
from inputs import InputError

Linear = Callable[[jax.Array, Any, jax.Array], jax.Array]
# Keys and values, each [layer, position, head, feature].
Cache = tuple[jax.Array, jax.Array]

LINEAR_LAYERS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def plain_linear(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ w + bias


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["wte", "wpe", "blocks", "ln_f"],
    meta_fields=["heads", "epsilon", "linear"],
)
@dataclasses.dataclass(frozen=True)
class GPT2:
    """Named as in the checkpoint. A layer is `(weight, bias)`; blocks are stacked for `scan`."""

    wte: jax.Array
    wpe: jax.Array
    blocks: dict[str, tuple[Any, jax.Array]]
    ln_f: tuple[jax.Array, jax.Array]
    heads: int
    epsilon: float
    linear: Linear = plain_linear

    def empty_cache(self, length: int) -> Cache:
        layers, width = self.blocks["ln_1"][0].shape
        shape = layers, length, self.heads, width // self.heads
        return jnp.zeros(shape, self.wte.dtype), jnp.zeros(shape, self.wte.dtype)

    def logits(self, tokens: jax.Array) -> jax.Array:
        return self.extend(tokens, 0, self.empty_cache(len(tokens)))[0]

    def extend(self, tokens: jax.Array, start: Any, cache: Cache) -> tuple[jax.Array, Cache]:
        """The logits of `tokens`, which follow the `start` tokens in `cache`, and the new cache."""

        def run_block(x: jax.Array, each: tuple[Any, Cache]) -> tuple[jax.Array, Cache]:
            block, past = each
            qkv = self.linear(self._norm(x, *block["ln_1"]), *block["attn.c_attn"])
            mixed, past = self._attend(qkv, start, past)
            x += self.linear(mixed, *block["attn.c_proj"])
            hidden = jax.nn.gelu(self.linear(self._norm(x, *block["ln_2"]), *block["mlp.c_fc"]))
            return x + self.linear(hidden, *block["mlp.c_proj"]), past

        x = self.wte[tokens] + self.wpe[start + jnp.arange(len(tokens))]
        x, cache = jax.lax.scan(run_block, x, (self.blocks, cache))
        # GPT-2's logits lie near -100, where bf16 has steps of a half.
        x = self._norm(x, *self.ln_f)
        return jnp.einsum("tc,vc->tv", x, self.wte, preferred_element_type=jnp.float32), cache

    def _norm(self, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        y = jax.nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon)
        return (y * scale + bias).astype(x.dtype)

    def _attend(self, qkv: jax.Array, start: Any, past: Cache) -> tuple[jax.Array, Cache]:
        count = len(qkv)
        q, k, v = jnp.unstack(qkv.reshape(count, 3, self.heads, -1), axis=1)
        keys = jax.lax.dynamic_update_slice_in_dim(past[0], k, start, 0)
        values = jax.lax.dynamic_update_slice_in_dim(past[1], v, start, 0)
        scores = jnp.einsum("thf,shf->hts", q, keys, preferred_element_type=jnp.float32)
        visible = jnp.arange(len(keys)) <= start + jnp.arange(count)[:, None]
        weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=visible).astype(v.dtype)
        return jnp.einsum("hts,shf->thf", weights, values).reshape(count, -1), (keys, values)


def load(checkpoint: Checkpoint) -> GPT2:
    checkpoint.require("model_type", "gpt2")
    checkpoint.require("activation_function", "gelu_new")
    checkpoint.require("tie_word_embeddings", True)
    checkpoint.require("scale_attn_weights", True)
    checkpoint.require("scale_attn_by_inverse_layer_idx", False)
    width, heads, layers = map(checkpoint.size, ("n_embd", "n_head", "n_layer"))
    if width % heads:
        raise InputError(f"{checkpoint.name} has n_head={heads}, which must divide n_embd={width}")
    inner = checkpoint.size("n_inner", 4 * width)
    shapes = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    # Checkpoints that were saved with the language-model head have this prefix.
    tensor = functools.partial(checkpoint.tensor, optional_prefix="transformer.")

    def stacked(name: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.stack([tensor(f"h.{index}.{name}", shape) for index in range(layers)])

    weights = {
        "wte": tensor("wte.weight", (checkpoint.size("vocab_size"), width)),
        "wpe": tensor("wpe.weight", (checkpoint.size("n_positions"), width)),
        "ln_f": (tensor("ln_f.weight", (width,)), tensor("ln_f.bias", (width,))),
        "blocks": {
            name: (stacked(f"{name}.weight", shape), stacked(f"{name}.bias", shape[-1:]))
            for name, shape in shapes.items()
        },
    }
    epsilon = checkpoint.setting("layer_norm_epsilon", float, 1e-5)
    return GPT2(**jax.device_put(weights), heads=heads, epsilon=epsilon)
