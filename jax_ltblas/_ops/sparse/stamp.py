"""Which cuSPARSELt and which card a compressed weight is for. Others may misread it."""

from typing import Any, NamedTuple

from jax_ltblas._arrays.blocks import Shape
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._runtime.gpu import Card, compute_capability, cuda_major_version
from jax_ltblas._runtime.libraries import Library, load_cusparselt

REMEDY = (
    "A weight in cuSPARSELt's format runs only with the library and the kind of card that made it. "
    'Save lt.sparsify(w, implementation="xla"), which is portable, and call lt.sparsify on that '
    "where it is to run."
)


class Stamp(NamedTuple):
    library_version: int
    architecture: int

    @property
    def shape(self) -> Shape:
        """An array of this shape carries it through any checkpoint, and is known while tracing."""
        major, minor, patch = map(int, self.version.split("."))
        return major + 1, minor + 1, patch + 1, self.architecture // 10, self.architecture % 10 + 1

    @property
    def name(self) -> str:
        return f"cusparselt_{self.version.replace('.', '_')}_sm{self.architecture}"

    @property
    def version(self) -> str:
        return Library("", self.library_version).dotted_version

    def __str__(self) -> str:
        return f"cuSPARSELt {self.version} on sm_{self.architecture}"


def stamp_of(gpu: Any) -> Stamp:
    """Raises UnsupportedError if cuSPARSELt cannot serve there."""
    major, minor = compute_capability(gpu)
    if major < 8:
        raise UnsupportedError(f"the {gpu.device_kind} has no sparse tensor cores")
    return Stamp(load_cusparselt(cuda_major_version(gpu)).version, 10 * major + minor)


def check_architecture(stamp: Stamp, card: Card) -> None:
    """As `Task.check_card`."""
    if divmod(stamp.architecture, 10) != card.capability:
        raise UnsupportedError(
            f"the weight was compressed by {stamp}, and the {card.name} has compute capability "
            f"{card.dotted_capability}"
        )


def library_for(stamp: Stamp, gpu: Any) -> str:
    """As `Task.library`."""
    if stamp != (present := stamp_of(gpu)):
        raise UnsupportedError(f"the weight was compressed by {stamp}, and this is {present}")
    return f"cuSPARSELt {stamp.version}"
