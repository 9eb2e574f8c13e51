"""The extras of pyproject.toml."""

import tomllib
from pathlib import Path


def test_the_cuda_extras_repeat_the_bound_on_jax():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (bound,) = (each.removeprefix("jax") for each in project["dependencies"] if "jax>" in each)
    for extra in ("cuda12", "cuda13"):
        assert project["optional-dependencies"][extra] == [f"jax[{extra}]{bound}"]
