"""What `convert` makes of Flax's `Einsum`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jax_ltblas._core.options import Implementation, options
from jax_ltblas._ops.products import dot_general
from jax_ltblas.nnx._frozen import frozen_product, is_frozen, promoted, refuse_if_thawed
from jax_ltblas.nnx._layout import Layout, einsum_layout, layout_of, subscripts
from jax_ltblas.nnx._linear import trained_product, trains_in_8_bits


def einsum(*arguments: Any, **keywords: Any) -> jax.Array:
    return jnp.einsum(*arguments, **keywords, _dot_general=dot_general)


class Einsum(nnx.Einsum):
    """Flax's layer on this package's products. `convert` makes it."""

    implementation: Implementation | None
    quantizes_inputs: bool
    # An adopted kernel has the dense one's axes, where `convert` would have made matrices of them.
    keeps_kernel_axes: bool

    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        with options(implementation=self.implementation):
            if not is_frozen(self):
                refuse_if_thawed(self)
                if not trains_in_8_bits(self):
                    return super().__call__(inputs, einsum_str, out_sharding)
            equation = einsum_str or self.einsum_str
            self._einsum_str_check(equation.replace(" ", ""))
            apply = functools.partial(self._narrow_product, equation)
            if out_sharding is not None:
                apply = jax.sharding.auto_axes(apply, out_sharding=out_sharding)
            kernel = self.kernel.get_value() if is_frozen(self) else self.kernel[...]
            return apply(inputs, kernel, None if self.bias is None else self.bias[...])

    def _narrow_product(self, equation: str, x: jax.Array, kernel: Any, bias: Any) -> jax.Array:
        layout = einsum_layout(equation, tuple(self.kernel_shape))
        if layout is None or (layout != layout_of(self) and not self.keeps_kernel_axes):
            raise ValueError(
                f"Einsum: convert prepared this kernel for {self.einsum_str!r}, and {equation!r} "
                "uses its axes in another way. Leave the layer out of convert's weights."
            )
        of_x, of_w, of_y = subscripts(equation)
        # No equation has digits, so they can name the axes of an ellipsis.
        unnamed = "0123456789"[: max(0, x.ndim - len(of_x.replace("...", "")))]
        of_x, of_y = (each.replace("...", unnamed) for each in (of_x, of_y))
        sizes = dict(zip(of_w, layout.shape, strict=True))
        if len(of_x) != x.ndim or any(
            size not in (1, sizes.get(letter, size))
            for letter, size in zip(of_x, x.shape, strict=True)
        ):
            raise ValueError(
                f"Einsum: inputs {x.shape} do not fit {equation!r} with a kernel {layout.shape}"
            )
        sizes = dict(zip(of_x, x.shape, strict=True)) | sizes
        batch, terms, columns = ([of_w[axis] for axis in axes] for axes in layout[1:])
        rows = [letter for letter in of_x if letter not in of_w]

        x, bias, dtype = promoted(self, x, self.param_dtype, bias)
        x = jnp.broadcast_to(x, [sizes[letter] for letter in of_x])
        y = self._multiply(layout, x.transpose([*map(of_x.index, batch + rows + terms)]), kernel)
        found = batch + rows + columns
        y = y.reshape([sizes[letter] for letter in found]).transpose([*map(found.index, of_y)])
        if bias is not None:
            y += bias.reshape([sizes[letter] if letter in of_w else 1 for letter in of_y])
        return y.astype(dtype)

    def _multiply(self, layout: Layout, x: jax.Array, kernel: Any) -> jax.Array:
        """Multiplies `x[*batch, *rows, *terms]` by the kernel."""
        first_term = x.ndim - len(layout.inputs)
        if self.keeps_kernel_axes:
            terms, batch = range(first_term, x.ndim), range(len(layout.batch))
            numbers = (tuple(terms), layout.inputs), (tuple(batch), layout.batch)
            return dot_general(x, kernel, numbers, self.precision, self.preferred_element_type)

        def multiply(x: jax.Array, w: Any) -> jax.Array:
            if is_frozen(self):
                return frozen_product(self, x, w)
            return trained_product(self, x, w, None, [x.ndim - 1])

        batched: Any = multiply
        for _ in layout.batch:
            batched = jax.vmap(batched)
        matrices = kernel if is_frozen(self) else layout.as_matrices(kernel)
        return batched(lax.collapse(x, first_term), matrices)
