"""Classifies with ResNet-18 and trains it, on lt.nnx's layers and on Flax's, and compares them."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from inputs import exit_on_bad_input, the_extra

with the_extra():
    from checkpoint import Checkpoint
    from flax import nnx
    from images import noise_images, read_image
    from resnet18_model import ResNet18, load

MODEL = "timm/resnet18.a1_in1k"
# Rounding flips a ReLU now and then. Larger steps amplify that, until any two runs part ways.
STEPS, STEP_SIZE = 10, 1e-5


class Progress(NamedTuple):
    """A step's loss, and the running moments of every channel of every layer after it."""

    loss: float
    mean: np.ndarray
    var: np.ndarray


@nnx.jit
def predict(model: ResNet18, images: np.ndarray) -> jax.Array:
    return model(jnp.asarray(images))


@nnx.jit
def sgd_step(model: ResNet18, images: np.ndarray, labels: np.ndarray) -> jax.Array:
    def cross_entropy(model: ResNet18) -> jax.Array:
        predictions = jax.nn.log_softmax(model(jnp.asarray(images)))
        return -predictions[jnp.arange(len(labels)), labels].mean()

    loss, gradients = nnx.value_and_grad(cross_entropy)(model)
    weights = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda w, g: w - STEP_SIZE * g, weights, gradients))
    return loss


def train(model: ResNet18, images: np.ndarray) -> Iterator[Progress]:
    """Fits arbitrary labels to one batch, in place."""
    labels = np.random.default_rng(0).integers(model.fc.out_features, size=len(images))
    norms = [layer for _, layer in nnx.iter_graph(model) if isinstance(layer, nnx.BatchNorm)]
    model.train()
    for _ in range(STEPS):
        loss = float(sgd_step(model, images, labels))
        mean = np.concatenate([norm.mean[...] for norm in norms])
        yield Progress(loss, mean, np.concatenate([norm.var[...] for norm in norms]))


def differences(ours: Progress, flax: Progress) -> tuple[float, float, float]:
    """In the loss, and the largest in a channel's mean and variance, relative to its spread."""
    spread = flax.var + 1e-5
    mean, var = abs(ours.mean - flax.mean) / np.sqrt(spread), abs(ours.var - flax.var) / spread
    return abs(ours.loss - flax.loss), mean.max(), var.max()


def print_classes(checkpoint: Checkpoint, logits: jax.Array) -> None:
    names = dict(enumerate(checkpoint.setting("label_names", list, [])))
    probabilities = np.asarray(jax.nn.softmax(logits))
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:7.1%}  {names.get(index, f'class {index}')}")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, metavar="NAME_OR_FOLDER", help="%(default)s")
    parser.add_argument("--image", type=Path, metavar="FILE", help="a picture to classify")
    return parser.parse_args(argv)


@exit_on_bad_input()
# A GPU would otherwise convolve in TF32, whose rounding would hide a small fault.
@jax.default_matmul_precision("highest")
def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    checkpoint = Checkpoint(arguments.model)
    batch = noise_images()
    images = read_image(arguments.image, checkpoint)[None] if arguments.image else batch
    ours, flax = load(checkpoint, fused=True), load(checkpoint, fused=False)

    logits, expected = predict(ours, images), predict(flax, images)
    if arguments.image:
        print_classes(checkpoint, logits[0])
    print(f"Largest logit: {abs(expected).max():.1f}")
    print(f"Largest difference, lt.nnx against Flax: {abs(logits - expected).max():.1e}")

    print(f"\n{'loss in':>19}{'difference in':>28}")
    print(f"step{'lt.nnx':>10}{'Flax':>10}{'loss':>10}{'mean':>10}{'variance':>10}")
    for number, pair in enumerate(zip(train(ours, batch), train(flax, batch), strict=True), 1):
        losses = "".join(f"{each.loss:10.5f}" for each in pair)
        print(f"{number:4}{losses}" + "".join(f"{each:10.1e}" for each in differences(*pair)))


if __name__ == "__main__":
    main()
