"""A pretrained model's files, from huggingface.co or from a folder."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from inputs import InputError, read_text, reading


class Checkpoint:
    def __init__(self, name_or_folder: str) -> None:
        self.name = name_or_folder
        path = self.file("config.json")
        with reading(path):
            self._config = dict(json.loads(read_text(path)))
        self._weights: Any = None

    def file(self, name: str) -> Path:
        """Downloads it on first use, unless the model is a folder."""
        if Path(self.name).is_dir():
            if not (path := Path(self.name, name)).is_file():
                raise InputError(f"{self.name} has no {name}")
            return path
        if Path(self.name).is_file():
            raise InputError(f"{self.name} is a file, but a model is a folder or a name")
        if self.name.startswith((".", "/", "~")):
            raise InputError(f"there is no folder {self.name}")
        with reading(f"{name} from huggingface.co, as {self.name!r} is not a folder"):
            return Path(huggingface_hub.hf_hub_download(self.name, name))

    def setting(self, key: str, kind: type, default: Any = None) -> Any:
        """A value of config.json. Dots in `key` lead into nested objects."""
        value: Any = self._config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        value = default if value is None else value
        if not isinstance(value, (int, float) if kind is float else kind):
            raise InputError(f"config.json of {self.name} has no {kind.__name__} {key}")
        return value

    def size(self, key: str) -> int:
        if (value := self.setting(key, int)) < 1:
            raise InputError(f"config.json of {self.name} has {key}={value}, which is not a size")
        return value

    def require(self, key: str, supported: Any) -> None:
        """Refuses a variant whose weights would load, and then give wrong results."""
        if (value := self._config.get(key, supported)) != supported:
            raise InputError(f"{self.name} has {key}={value!r}, but this needs {supported!r}")

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """In f32, whatever type it is stored in."""
        if self._weights is None:
            path = self.file("model.safetensors")
            with reading(path):
                self._weights = safetensors.safe_open(path, "numpy")
        if name not in self._weights.keys():  # noqa: SIM118, as this is no mapping.
            raise InputError(f"{self.name} has no tensor {name}")
        with reading(f"tensor {name} of {self.name}"):
            tensor = self._weights.get_tensor(name)
        if tensor.shape != shape:
            raise InputError(f"tensor {name} of {self.name} has shape {tensor.shape}, not {shape}")
        return tensor.astype(np.float32, copy=False)
