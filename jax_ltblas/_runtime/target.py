"""The card that a program is being lowered for."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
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


_CAPABILITIES = {"A100": (8, 0), "L40S": (8, 9), "H100": (9, 0), "H200": (9, 0), "B200": (10, 0)}
_assumed = contextvars.ContextVar[Target | None]("assumed", default=None)


@contextlib.contextmanager
def assuming(name: str) -> Iterator[None]:
    """Lowers for a model of card. If this machine has one, its libraries and tables have a say."""
    if not isinstance(name, str) or (model := name.upper()) not in _CAPABILITIES:
        raise ValueError(f"gpu must be one of {', '.join(map(repr, _CAPABILITIES))}, not {name!r}")
    gpu = next((each for each in local_gpus() if model in each.device_kind.upper()), None)
    token = _assumed.set(Target(card_of(gpu) if gpu else Card(model, _CAPABILITIES[model]), gpu))
    try:
        yield
    finally:
        _assumed.reset(token)


def current_target(primitive: Any) -> Target:
    """The primitive's lowering rule calls this. Raises UnsupportedError."""
    if assumed := _assumed.get():
        return assumed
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
