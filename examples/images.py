"""Inputs for an image model: f32, normalised, with channels last."""

from pathlib import Path

import numpy as np
from checkpoint import Checkpoint
from inputs import reading
from PIL import Image, ImageOps


def read_image(path: Path, checkpoint: Checkpoint) -> np.ndarray:
    """Crops the centre, resizes and normalises, as a timm checkpoint's config.json says."""
    with reading(path), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored).convert("RGB")
    size, mean, std = (
        checkpoint.setting(f"pretrained_cfg.{key}", list) for key in ("input_size", "mean", "std")
    )
    half = min(image.size) * checkpoint.setting("pretrained_cfg.crop_pct", float) / 2
    method = checkpoint.setting("pretrained_cfg.interpolation", str)
    x, y = image.width / 2, image.height / 2
    with reading(f"pretrained_cfg of {checkpoint.name}"):
        box = x - half, y - half, x + half, y + half
        image = image.resize((size[-1], size[-1]), Image.Resampling[method.upper()], box)
        return ((np.asarray(image) / 255 - mean) / std).astype(np.float32)


def noise_images(count: int = 8, side: int = 64, seed: int = 0) -> np.ndarray:
    """Smooth ones would give edge filters little variance, and so batch norm huge gradients."""
    return np.random.default_rng(seed).standard_normal((count, side, side, 3), np.float32)
