"""`explain` for another card, for what `accelerate` leaves, and for models in closures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas.tuning._results import find_problems

from support.numbers import normal
from support.programs import shaped


def test_it_answers_for_a_named_card_on_any_machine():
    def f(x, w, sizes, a):
        return jax.lax.ragged_dot(x, w, sizes), jnp.linalg.inv(a)

    arrays = shaped(4096, 512, dtype="bfloat16"), shaped(8, 512, 512, dtype="bfloat16")
    arrays += shaped(8, dtype="int32"), shaped(9000, 8, 8, dtype="float32")
    ragged, inverse = lt.explain(lt.accelerate(f), *arrays, gpu="H100")
    assert "xla" not in (ragged.implementation, inverse.implementation)
    ragged, inverse = lt.explain(lt.accelerate(f), *arrays, gpu="a100")
    assert (ragged.implementation, "8.0" in ragged.reason) == ("xla", True)
    assert inverse.implementation != "xla"
    with pytest.raises(ValueError, match=r"gpu must be one of .*'H100'.* not 'H1000'"):
        lt.explain(f, *arrays, gpu="H1000")


def test_it_lists_what_accelerate_leaves_each_time():
    @jax.jit
    @lt.accelerate
    def f(a, counts):
        return jnp.linalg.qr(a), jnp.linalg.eigh(a), counts @ counts

    for _ in range(2):
        report = lt.explain(f, shaped(200, 200, dtype="float32"), shaped(4, 4, dtype="int32"))
        left = {each.problem: each.reason for each in report if "leaves it" in each.reason}
        assert list(left) == [
            "qr of float32[200, 200]",
            "eigh of float32[200, 200]",
            "dot_general of int32[4, 4] and int32[4, 4]",
        ]
        assert "no such operation" in left["qr of float32[200, 200]"]
        assert len(set(left.values())) == 3


def test_it_and_the_tuner_take_a_model_with_state_however_the_function_holds_it():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs, x = nnx.Rngs(0), normal((32, 16))
    model = nnx.Sequential(
        lt.nnx.Linear(16, 24, rngs=rngs), nnx.BatchNorm(24, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    before = jax.device_get(nnx.state(model, nnx.BatchStat))
    for f in (
        lambda x: model(x),
        eval("lambda x: model(x)", {"model": model}),
        model.__call__,
        functools.partial(lambda model, x: model(x), model),
        (lambda inner: lambda x: 2 * inner(x))(lambda x: model(x)),
    ):
        assert "32×24×16" in lt.explain(f, x)[0].problem
        find_problems(f, [x])
    after = nnx.state(model, nnx.BatchStat)
    jax.tree.map(np.testing.assert_array_equal, after, before)
