"""ResNet-50 in Flax, on random weights, and its row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_ltblas as lt
from jax_ltblas._bench.flax_models import normal, packed, with_random_weights
from jax_ltblas._bench.row import KINDS, Row
from jax_ltblas._core.dtypes import BF16, F32

# One for each result of a step. Rounding moves elements across fifty ReLUs' kinks, so right
# gradients differ by over a tenth.
_RESNET_TOLERANCES = 2e-3, 5e-3, 5e-3, 0.35, 0.35
_CLASSES = 1000
# The forward pass on one 224×224 image takes this many operations.
_IMAGE_FLOPS = 8.2e9
# A small last scale in each block keeps a random network's gradient from being chaotic.
_LAST_SCALE = 0.1
_OPTIMISER = optax.sgd(0.1, momentum=0.9)


class ResNetSize(NamedTuple):
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    batch: int = 128
    side: int = 224


class _Unit(nnx.Module):
    """A convolution, a batch norm, any residual, and a ReLU or none."""

    def __init__(
        self,
        is_ours: bool,
        channels: tuple[int, int],
        side: int,
        stride: int,
        has_relu: bool = True,
    ) -> None:
        shared: dict[str, Any] = {"dtype": BF16, "rngs": nnx.Rngs(0)}
        self.convolution = nnx.Conv(
            *channels, (side, side), stride, padding=side // 2, use_bias=False, **shared
        )
        fused = functools.partial(lt.nnx.BatchNorm, activation="relu" if has_relu else None)
        self.norm: Any = (fused if is_ours else nnx.BatchNorm)(channels[1], momentum=0.9, **shared)
        self.has_relu = has_relu

    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        x = self.convolution(x)
        if isinstance(self.norm, lt.nnx.BatchNorm):
            return self.norm(x, residual=residual)
        y = self.norm(x) if residual is None else self.norm(x) + residual
        return nnx.relu(y) if self.has_relu else y


class _Bottleneck(nnx.Module):
    def __init__(self, is_ours: bool, inputs: int, width: int, stride: int) -> None:
        unit = functools.partial(_Unit, is_ours)
        self.narrow = unit((inputs, width), 1, 1)
        self.middle = unit((width, width), 3, stride)
        self.widen = unit((width, 4 * width), 1, 1)
        projects = stride > 1 or inputs != 4 * width
        self.shortcut = unit((inputs, 4 * width), 1, stride, False) if projects else None

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = x if self.shortcut is None else self.shortcut(x)
        return self.widen(self.middle(self.narrow(x)), residual)


class ResNet(nnx.Module):
    """ResNet-50 v1.5, with Flax's layers or with ours."""

    def __init__(self, size: ResNetSize, is_ours: bool) -> None:
        self.stem = _Unit(is_ours, (3, size.width), 7, 2)
        blocks, channels = [], size.width
        for stage, count in enumerate(size.blocks):
            for index in range(count):
                stride = 2 if stage and not index else 1
                blocks.append(_Bottleneck(is_ours, channels, size.width << stage, stride))
                channels = 4 * size.width << stage
        self.blocks = nnx.List(blocks)
        head = lt.nnx.Linear if is_ours else nnx.Linear
        self.head = head(channels, _CLASSES, dtype=BF16, rngs=nnx.Rngs(0))

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.max_pool(self.stem(images), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def _resnet_step(
    packed_model: Callable[[], ResNet], velocity: Any, images: Any, labels: Any
) -> Any:
    def loss(model: ResNet) -> jax.Array:
        logits = model(images).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model := packed_model())
    updates, velocity = _OPTIMISER.update(jax.tree.leaves(gradients), velocity)
    parameters = optax.apply_updates(jax.tree.leaves(nnx.state(model, nnx.Param)), updates)
    moments, velocities = nnx.state(model, nnx.BatchStat), jax.tree.leaves(velocity)
    # Checked together, the kernels' velocities would hide those of the scales and biases.
    kernels, vectors = ([v for v in velocities if (v.ndim > 1) == each] for each in (True, False))
    return value, parameters, jax.tree.leaves(moments), kernels, vectors


def _resnet_operands(size: ResNetSize) -> tuple[Any, ...]:
    models = [with_random_weights(functools.partial(ResNet, size, each)) for each in (False, True)]
    for block in (block for model in models for block in model.blocks):
        block.widen.norm.scale[...] *= _LAST_SCALE
    parameters = jax.tree.leaves(nnx.state(models[0], nnx.Param))
    velocity = _OPTIMISER.init(parameters)
    labels = np.random.default_rng(0).integers(_CLASSES, size=size.batch, dtype=np.int32)
    images = normal((size.batch, size.side, size.side, 3), BF16)
    return *map(packed, models), velocity, images, jnp.asarray(labels)


def resnet_row(size: ResNetSize) -> Row:
    """A step is the loss, its gradient, the running moments, and SGD with momentum."""
    return Row(
        f"ResNet-50 step, batch {size.batch}",
        KINDS["bf16"],
        (),
        round(3 * size.batch * _IMAGE_FLOPS),
        lambda flaxs, _, *rest: _resnet_step(flaxs, *rest),
        lambda _, ours, *rest: _resnet_step(ours, *rest),
        is_training_step=True,
        has_kinks=True,
        tolerances=_RESNET_TOLERANCES,
        make_operands=functools.partial(_resnet_operands, size),
    )
