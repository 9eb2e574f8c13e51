"""ResNet-18 in Flax NNX, from Flax's layers or from lt.nnx's. Both have the same state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from checkpoint import Checkpoint
from flax import nnx

import jax_ltblas as lt

# PyTorch's defaults, which timm keeps. Its momentum of 0.1 is Flax's 0.9.
_NORM: dict[str, Any] = {"epsilon": 1e-5, "momentum": 0.9}
_TIMM_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class Layers:
    """Makes the layers. With `fused`, all but the convolutions come from lt.nnx."""

    def __init__(self, fused: bool, rngs: nnx.Rngs) -> None:
        self.fused, self.rngs = fused, rngs

    def conv(self, inputs: int, outputs: int, size: int, stride: int = 1) -> nnx.Conv:
        # PyTorch pads both sides alike, which "SAME" does not at a stride of two.
        return nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=self.rngs
        )

    def norm(self, channels: int, relu: bool = True) -> nnx.BatchNorm:
        if not self.fused:
            return nnx.BatchNorm(channels, rngs=self.rngs, **_NORM)
        return lt.nnx.BatchNorm(
            channels, activation="relu" if relu else None, rngs=self.rngs, **_NORM
        )

    def linear(self, inputs: int, outputs: int) -> nnx.Linear:
        return (lt.nnx.Linear if self.fused else nnx.Linear)(inputs, outputs, rngs=self.rngs)


def norm_relu(norm: nnx.BatchNorm, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
    if isinstance(norm, lt.nnx.BatchNorm):
        return norm(x, residual=residual)
    return nnx.relu(norm(x) if residual is None else norm(x) + residual)


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, layers: Layers) -> None:
        stride = outputs // inputs
        self.conv1, self.bn1 = layers.conv(inputs, outputs, 3, stride), layers.norm(outputs)
        self.conv2, self.bn2 = layers.conv(outputs, outputs, 3), layers.norm(outputs)
        self.downsample: nnx.List[Any] = nnx.List()
        if stride > 1:
            self.downsample.append(layers.conv(inputs, outputs, 1, stride))
            self.downsample.append(layers.norm(outputs, relu=False))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.conv2(norm_relu(self.bn1, self.conv1(x)))
        for layer in self.downsample:
            x = layer(x)
        return norm_relu(self.bn2, y, residual=x)


class ResNet18(nnx.Module):
    """Takes images `[batch, height, width, 3]`. Its attributes are named as in timm."""

    def __init__(self, classes: int, *, fused: bool, rngs: nnx.Rngs) -> None:
        layers = Layers(fused, rngs)
        self.conv1, self.bn1 = layers.conv(3, 64, 7, stride=2), layers.norm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.List([Block(inputs, outputs, layers), Block(outputs, outputs, layers)])
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = layers.linear(512, classes)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = norm_relu(self.bn1, self.conv1(images))
        x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def load(checkpoint: Checkpoint, *, fused: bool) -> ResNet18:
    """The model, set for inference."""
    checkpoint.require("architecture", "resnet18")
    classes = checkpoint.size("num_classes")
    graph, state = nnx.split(
        nnx.eval_shape(lambda: ResNet18(classes, fused=fused, rngs=nnx.Rngs(0)))
    )
    model = nnx.merge(graph, nnx.map_state(functools.partial(_restored, checkpoint), state))
    model.eval()
    return model


def _restored(checkpoint: Checkpoint, path: tuple[Any, ...], variable: Any) -> nnx.Variable:
    name = ".".join(map(str, (*path[:-1], _TIMM_NAMES.get(path[-1], path[-1]))))
    # Flax has [height, width, in, out], and PyTorch [out, in, height, width].
    shape = variable.get_value().shape
    tensor = checkpoint.tensor(name, (*shape[-2:][::-1], *shape[:-2]))
    return variable.replace(jnp.asarray(tensor.transpose(2, 3, 1, 0) if shape[2:] else tensor.T))
