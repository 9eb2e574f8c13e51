"""`mlp`, and the checks of its operands that `moe` shares."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import is_wide_float
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.operands import as_operand, dispatch_trees, sharding_like_x, with_auto_axes
from jax_ltblas._core.options import Implementation, Options, resolve_options, stated
from jax_ltblas._ops.invariant.steadying import steadily
from jax_ltblas._ops.matmul.arguments import check_kinds
from jax_ltblas._ops.matmul.product import ACTIVATIONS, Activation
from jax_ltblas._ops.mlp.layer import WEIGHTS, Arrays, Layer
from jax_ltblas._ops.mlp.op import MLP
from jax_ltblas._ops.products import linear
from jax_ltblas._ops.quantized_products import checked_operand
from jax_ltblas._ops.ragged.api import ragged_dot
from jax_ltblas._ops.recipes.mlp import mlp_in_8_bits
from jax_ltblas._ops.recipes.recipe import RECIPES, check_recipe
from jax_ltblas._ops.sparse.container import Sparse

_PUBLIC_NAMES = {"gate": "w_gate", "up": "w_up", "bias": "up_bias", "down": "w_down"}


def mlp(
    x: ArrayLike,
    w_up: ArrayLike | Quantized | Sparse,
    w_down: ArrayLike | Quantized | Sparse,
    *,
    w_gate: ArrayLike | Quantized | Sparse | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: Activation = "gelu",
    precision: lax.PrecisionLike = None,
    recipe: str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Gives `hidden @ w_down + down_bias`, with the activation fused into the products.

    `hidden` is `activation(x @ w_up + up_bias)`, or with a gate
    `activation(x @ w_gate) * (x @ w_up + up_bias)`.

    Args:
        x: `[..., D]`.
        w_up, w_gate, w_down: `[D, F]`, `[D, F]` and `[F, N]`. Each may be `Quantized` or `Sparse`.
        activation: `"gelu"` (the tanh form), `"silu"` or `"relu"`.
        recipe: One of `quantized_dot_general`'s, to run every product of both passes in 8 bits. The
            weights must then be dense.
        implementation: As in `options`. `None` takes it from there.

    Returns:
        `[..., N]`, in the type that x and the dense weights promote to.
    """
    layer = layer_of("mlp", activation, precision)
    arrays = checked("mlp", Arrays(x, w_gate, w_up, up_bias, w_down, down_bias))
    check_trainable("mlp", recipe, RECIPES, arrays)
    return dispatch_trees(_mlp, (layer, recipe, resolve_options(implementation)), arrays)


def _mlp(layer: Layer, recipe: str | None, options: Options, arrays: Arrays) -> jax.Array:
    return fused_mlp(layer, recipe, options, fitted("mlp", arrays, experts=False))


def check_trainable(operation: str, recipe: Any, allowed: Collection[str], arrays: Arrays) -> None:
    if recipe is None:
        return
    check_recipe(operation, recipe, allowed)
    for name in WEIGHTS:
        if isinstance(w := getattr(arrays, name), Quantized | Sparse):
            raise TypeError(
                f"{operation}: recipe quantises dense weights at each call, but "
                f"{_PUBLIC_NAMES[name]} is {w!r}. Leave recipe out to multiply by it."
            )


def layer_of(operation: str, activation: Any, precision: lax.PrecisionLike) -> Layer:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"{operation}: activation must be 'relu', 'gelu' or 'silu', not {activation!r}"
        )
    return Layer(activation, jax_internals.resolve_precision(precision))


def checked(operation: str, arrays: Arrays) -> Arrays:
    def converted(name: str, value: Any) -> Any:
        public = _PUBLIC_NAMES.get(name, name)
        if name not in WEIGHTS:
            return as_operand(operation, public, value)
        is_sparse = isinstance(value, Sparse) and operation == "mlp"
        return value if is_sparse else checked_operand(operation, public, value)

    names = dict.fromkeys(("x", "up", "down", *arrays.names))
    return Arrays(**{name: converted(name, getattr(arrays, name)) for name in names})


def fitted(operation: str, arrays: Arrays, experts: bool) -> Arrays:
    """Checks the shapes, and gives the dense arrays their common type."""
    given = dict(zip(arrays.names, arrays.present, strict=True))
    with naming_operands(operation, **{_PUBLIC_NAMES.get(n, n): x for n, x in given.items()}):
        x, up, down = arrays.x, arrays.up, arrays.down
        if x.ndim < 1 or not len(up.shape) == len(down.shape) == 2 + experts:
            stack = "E, " * experts
            raise ValueError(f"x must be [..., D], w_up [{stack}D, F] and w_down [{stack}F, N]")
        (*stack_shape, _, hidden), n = up.shape, down.shape[-1]
        first = *stack_shape, x.shape[-1], hidden
        shapes = {"gate": first, "up": first, "down": (*stack_shape, hidden, n)}
        for name, shape in (shapes | {"bias": (hidden,), "down_bias": (n,)}).items():
            if name in given and tuple(given[name].shape) != shape:
                raise ValueError(f"{_PUBLIC_NAMES.get(name, name)} must have the shape {shape}")
        dense = {name: each for name, each in given.items() if isinstance(each, jax.Array)}
        dtype = jnp.result_type(*(each for name, each in dense.items() if "bias" not in name))
        if not is_wide_float(dtype):
            raise TypeError(
                f"x and the weights must give a real float of 16 bits or more, not {dtype}"
            )
    check_kinds(operation, "result", dtype, up_bias=arrays.bias, down_bias=arrays.down_bias)
    return arrays._replace(**{name: each.astype(dtype) for name, each in dense.items()})


def fused_mlp(layer: Layer, recipe: str | None, options: Options, arrays: Arrays) -> jax.Array:
    """Takes fitted arrays. Under explicit axes, the result is split as x is."""

    def compute(arrays: Arrays) -> jax.Array:
        if recipe and all(0 not in each.shape for each in arrays.present):
            return mlp_in_8_bits(recipe, layer, options, arrays)
        is_dense = all(isinstance(each, jax.Array) for each in arrays.present)
        if is_dense and not options.batch_invariant:
            return MLP.on(arrays, layer, options)[0]
        with stated(options):
            return _product_by_product(layer, arrays)

    steady = functools.partial(steadily, options, compute)
    return with_auto_axes(steady, sharding_like_x(arrays), arrays)


def _product_by_product(layer: Layer, arrays: Arrays) -> jax.Array:
    """Serves quantised and sparse weights, and sums that must keep their order."""

    def multiply(x: jax.Array, w: Any, bias: Any = None, activation: Any = None) -> jax.Array:
        if arrays.sizes is None:
            return linear(x, w, bias, activation=activation, precision=layer.precision)
        y = ragged_dot(x, w, arrays.sizes, layer.precision)
        return ACTIVATIONS[activation](y) if activation else y

    raised = functools.partial(multiply, arrays.x, arrays.up, arrays.bias)
    if arrays.gate is None:
        hidden = raised(layer.activation)
    else:
        hidden = multiply(arrays.x, arrays.gate, None, layer.activation) * raised()
    return multiply(hidden, arrays.down, arrays.down_bias)
