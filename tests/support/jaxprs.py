"""Looks at traced programs."""

import jax
from jax.extend.core import jaxprs_in_params

import jax_ltblas as lt


def _equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _named(name, f, args):
    jaxpr = jax.make_jaxpr(lambda *arrays: f(*arrays))(*args).jaxpr
    return [equation for equation in _equations(jaxpr) if equation.primitive.name == name]


def count(name, f, *args):
    return len(_named(name, f, args))


def products(f, *args):
    """Those of `f`, accelerated."""
    return [each.params["product"] for each in _named("ltblas_product", lt.accelerate(f), args)]
