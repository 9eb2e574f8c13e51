"""The benchmark's MLPs, layers of experts and losses, each with its gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_ltblas as lt
from jax_ltblas._autotune.samples import Operand
from jax_ltblas._bench.language import cross_entropy
from jax_ltblas._bench.ragged import group_sizes
from jax_ltblas._bench.row import KINDS, Row
from jax_ltblas._core.dtypes import BF16, I32

# In bf16, jnp rounds after each step of an activation.
_KIND = KINDS["bf16"]._replace(tolerance=3e-2)
_UNFUSED = "it is the unfused form"


def _with_gradients(function: Callable[..., jax.Array], dy: jax.Array, *arrays: jax.Array) -> Any:
    y, pullback = jax.vjp(function, *arrays)
    return y, *pullback(dy)


def _weight(*shape: int) -> Operand:
    return Operand(shape, BF16, shape[-2] ** -0.5)


def swiglu_row(tokens: int, width: int, hidden: int, recipe: str | None = None) -> Row:
    def plain(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    def ours(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return lt.mlp(x, up, down, w_gate=gate, activation="silu", recipe=recipe)

    x, up = Operand((tokens, width), BF16), _weight(width, hidden)
    return Row(
        f"SwiGLU block, {tokens} tokens, {width} to {hidden}",
        _KIND,
        (x, x, up, up, _weight(hidden, width)),
        18 * tokens * width * hidden,
        functools.partial(_with_gradients, plain),
        functools.partial(_with_gradients, ours),
        without_ffi=_UNFUSED,
    )


def gelu_row(tokens: int, width: int, hidden: int) -> Row:
    def plain(x: jax.Array, up: jax.Array, down: jax.Array, *biases: jax.Array) -> jax.Array:
        return jax.nn.gelu(x @ up + biases[0]) @ down + biases[1]

    def ours(x: jax.Array, up: jax.Array, down: jax.Array, *biases: jax.Array) -> jax.Array:
        return lt.mlp(x, up, down, up_bias=biases[0], down_bias=biases[1])

    x, biases = Operand((tokens, width), BF16), [Operand((n,), BF16, 0.1) for n in (hidden, width)]
    return Row(
        f"GELU block, {tokens} tokens, {width} to {hidden}",
        _KIND,
        (x, x, _weight(width, hidden), _weight(hidden, width), *biases),
        12 * tokens * width * hidden,
        functools.partial(_with_gradients, plain),
        functools.partial(_with_gradients, ours),
        without_ffi=_UNFUSED,
    )


def loss_row(tokens: int, words: int, width: int) -> Row:
    """The head is a tied embedding."""
    return Row(
        f"cross-entropy {tokens}x{words}x{width}",
        _KIND,
        (
            Operand((tokens, width), BF16),
            Operand((words, width), BF16, 2 * width**-0.5),
            Operand((tokens,), I32, indexes=words),
        ),
        6 * tokens * words * width,
        jax.value_and_grad(lambda x, w, labels: cross_entropy(x @ w.T, labels), (0, 1)),
        jax.value_and_grad(lambda x, w, labels: lt.linear_cross_entropy(x, w.T, labels), (0, 1)),
        is_training_step=True,
        without_ffi=_UNFUSED,
    )


def _pytorch_moe(torch: Any, experts: Any, dy: Any, *arrays: Any) -> Any:
    x, gates, gate, up, down = leaves = [each.detach().requires_grad_() for each in arrays]
    owners, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(len(up), device=x.device), right=True).int()
    multiply = functools.partial(torch._grouped_mm, offs=ends)
    rows = x[order // experts.shape[1]]
    results = multiply(torch.nn.functional.silu(multiply(rows, gate)) * multiply(rows, up), down)
    y = torch.bmm(gates[:, None], results[order.argsort()].view(*experts.shape, -1))[:, 0]
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def moe_row(
    tokens: int, width: int, hidden: int, chosen: int, count: int, recipe: str | None = None
) -> Row:
    """lax.ragged_dot would take tens of gigabytes, so the baseline has our own."""

    def unfused(
        experts: jax.Array, x: jax.Array, gates: jax.Array, *weights: jax.Array
    ) -> jax.Array:
        order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=count)
        multiply = functools.partial(lt.ragged_dot, group_sizes=sizes, implementation="auto")
        rows, (gate, up, down) = x[order // chosen], weights
        results = multiply(jax.nn.silu(multiply(rows, gate)) * multiply(rows, up), down)
        return jnp.einsum(
            "tk,tkd->td", gates, results[jnp.argsort(order)].reshape(tokens, chosen, -1)
        )

    def ours(experts: jax.Array, x: jax.Array, gates: jax.Array, *weights: jax.Array) -> jax.Array:
        return lt.moe(x, experts, gates, *weights[1:], w_gate=weights[0], recipe=recipe)

    def route(noise: jax.Array, *_: jax.Array) -> jax.Array:
        """The experts are about as uneven as the groups of the ragged rows."""
        shares = jnp.log(group_sizes(tokens * chosen, count))[None]
        return jax.lax.top_k(
            shares + jax.random.gumbel(jax.random.key(0), (tokens, count)), chosen
        )[1]

    def step(function: Callable[..., jax.Array], experts: jax.Array, *arrays: jax.Array) -> Any:
        return _with_gradients(functools.partial(function, experts), *arrays)

    x, up, choices = Operand((tokens, width), BF16), _weight(count, width, hidden), (tokens, chosen)
    return Row(
        f"moe, {tokens} tokens, {width} to {hidden}, {chosen} of {count}, against our ragged_dot",
        _KIND,
        (
            Operand(choices, I32, derive=route),
            x,
            x,
            Operand(choices, BF16, 0.05, 1 / chosen),
            up,
            up,
            _weight(count, hidden, width),
        ),
        18 * tokens * chosen * width * hidden,
        functools.partial(step, unfused),
        functools.partial(step, ours),
        _pytorch_moe,
        without_ffi=_UNFUSED,
    )


def fused_rows() -> list[Row]:
    return [
        swiglu_row(16384, 1024, 3072),
        swiglu_row(8192, 4096, 14336),
        gelu_row(16384, 768, 3072),
        loss_row(16384, 151936, 1024),
        loss_row(16384, 50257, 768),
        loss_row(8192, 128256, 4096),
        moe_row(8192, 2048, 768, 8, 128),
    ]
