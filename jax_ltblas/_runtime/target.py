"""The card that a program is being lowered for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_ltblas._core import jax_internals
from jax_ltblas._runtime.gpu import Card, card_of, local_gpu, local_gpus


class Target(NamedTuple):
    # The card is None if it is unknown, or if the program's devices differ.
    card: Card | None
    # A device of that model in this process, to search on and to ask the libraries about.
    gpu: Any | None

    @property
    def multiprocessors(self) -> int:
        """With no GPU to ask, this is an H100's count."""
        return getattr(self.gpu, "core_count", 132)


def current_target(primitive: Any) -> Target:
    """The primitive's lowering rule calls this. Raises UnsupportedError."""
    gpus = local_gpus()
    if _differ(gpus):
        jax_internals.lower_anew_for_each_device(primitive)
    devices = [each for each in jax_internals.devices_of_program() or () if each.platform == "gpu"]
    if not devices:
        # The program names no GPU, so it will run on this machine's, or on unknown ones.
        devices = [local_gpu(), *gpus] if gpus else []
    if not devices or _differ(devices):
        return Target(None, None)
    # A topology's devices only describe a card. Another host's may have a twin here.
    candidates = [each for each in devices if each in gpus] + gpus
    gpu = next((each for each in candidates if each.device_kind == devices[0].device_kind), None)
    return Target(card_of(gpu or devices[0]), gpu)


def _differ(devices: Sequence[Any]) -> bool:
    return len({each.device_kind for each in devices}) > 1
