"""`lt.nnx.convert` on what language models have: einsums, experts, adapters and tied tables."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt

from support.numbers import assert_close, normal, relative_error
from support.programs import count

# Flax relies on private names, so a new JAX can break it until its own next release.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

pytestmark = pytest.mark.usefixtures("full_precision")

RANDOM = nnx.initializers.normal(0.5)
INT8 = {"quantize": jnp.int8}
X = normal((5, 32))
call = nnx.jit(lambda model, x: model(x))


def converted(model, **keywords):
    lt.nnx.convert(model := nnx.clone(model), **keywords)
    return model


def assert_rounded(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert 1e-4 < relative_error(actual, np.float64(expected)) < 0.02


def einsum(equation, kernel, bias=None, seed=0, **keywords):
    return nnx.Einsum(equation, kernel, bias, bias_init=RANDOM, rngs=nnx.Rngs(seed), **keywords)


EINSUMS = {
    "...d,ndh->...hn": ((2, 3, 32), (4, 32, 8), (8, 4), (32, 32)),
    "tnh,hdn->td": ((5, 4, 8), (8, 16, 4), (16,), (32, 16)),
    "ted,efd->tef": ((5, 3, 32), (3, 16, 32), (3, 16), (3, 32, 16)),
}


@pytest.mark.each_value
@pytest.mark.parametrize("equation", EINSUMS)
def test_an_einsum_dense_quantised_and_trained(equation):
    shape, kernel, bias, matrices = EINSUMS[equation]
    flaxs, x = einsum(equation, kernel, bias), normal(shape)
    dense, frozen, expected = converted(flaxs), converted(flaxs, **INT8), call(flaxs, x)
    assert_close(call(dense, x), expected)
    assert (count("dot_general", dense, x), count("ltblas_product", dense, x)) == (0, 1)
    dense.implementation = "xla"
    assert (count("dot_general", dense, x), count("ltblas_product", dense, x)) == (1, 0)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(dense), nnx.state(flaxs))
    assert frozen.kernel.get_value().shape == matrices
    assert_rounded(call(frozen, x), expected)
    trained = call(converted(flaxs, recipe="int8_row"), x)
    assert_rounded(trained, expected)
    assert_close(call(converted(flaxs, **INT8, quantize_inputs=True), x), trained)


def test_sparse_experts():
    flaxs, x = einsum("etd,edf->etf", (2, 32, 16)), normal((2, 5, 32))
    flaxs.kernel[...] = lt.prune(flaxs.kernel[...])
    assert_close(call(converted(flaxs, sparsify=True), x), flaxs(x))


def test_a_quantised_einsum_checks_its_call():
    flaxs = einsum("td,df->tf", (32, 32))
    ours = converted(flaxs, **INT8)
    assert_rounded(ours(X, "ab, bc -> ca"), flaxs(X, "ab, bc -> ca"))
    with pytest.raises(ValueError, match="uses its axes in another way"):
        ours(X, "tf,df->td")
    with pytest.raises(ValueError, match="do not fit"):
        ours(X.T)


def test_an_einsum_and_a_table_stay_split():
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 4), ("d", "m"), explicit, devices=jax.devices("cpu"))):
        table, layer = nnx.Embed(64, 32, rngs=nnx.Rngs(0)), einsum("td,ndh->tnh", (4, 32, 8))
        for held in (table.embedding, layer.kernel):
            held.set_value(jax.device_put(held[...], jax.P("m")))

        @nnx.jit
        def apply(table, layer, tokens):
            x = table(tokens, out_sharding=jax.P("d", None))
            return table.attend(x), layer(x), layer(x, out_sharding=jax.P("d", None, None))

        tokens = jax.device_put(np.arange(6), jax.P("d"))
        expected = apply(table, layer, tokens)
        lt.nnx.convert([table, layer], embeddings=True, **INT8)
        for actual, wanted in zip(apply(table, layer, tokens), expected, strict=True):
            assert actual.sharding.is_equivalent_to(wanted.sharding, wanted.ndim)
            assert_rounded(actual, wanted)


def test_a_tied_table_is_quantised_only_when_selected():
    flaxs, tokens = nnx.Embed(48, 32, rngs=nnx.Rngs(0)), np.array([[0, 47], [-1, 5]])
    report = lt.nnx.convert([dense := nnx.clone(flaxs), einsum("td,df->tf", (4, 4))], **INT8)
    assert "embeddings=True" in report[0].reason
    assert_close(dense.attend(X), flaxs.attend(X))
    assert count("ltblas_product", dense.attend, X) == 1
    ours = pickle.loads(pickle.dumps(converted(flaxs, embeddings=True, **INT8)))
    assert ours.embedding.get_value().scale.shape == (48, 1)
    assert_rounded(call(ours, tokens), flaxs(tokens))
    assert_rounded(ours.attend(X), flaxs.attend(X))
    assert np.isnan(call(ours, tokens + 96)).all()
    trained = converted(flaxs, embeddings=True, recipe="int8_row")
    assert_rounded(trained.attend(X), flaxs.attend(X))
    shapes = converted(nnx.eval_shape(lambda: flaxs), embeddings=True, quantize=jnp.int4)
    assert shapes.embedding.get_value().shape == (48, 32)


def test_adapters_train_over_a_stack_of_4_bit_layers():
    @nnx.vmap
    def make(key):
        lora = nnx.LoRALinear(32, 32, lora_rank=2, b_initializer=RANDOM, rngs=nnx.Rngs(key))
        return nnx.Sequential(lora, einsum("td,fd->tf", (32, 32), seed=key))

    def loss(stack):
        scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return jnp.sin(scan(X, stack)).mean()

    flaxs = make(jax.random.split(jax.random.key(0), 2))
    ours = converted(flaxs, quantize=jnp.int4, block=(32, 1))
    base, after = (layer.kernel.get_value().dequantize() for layer in ours.layers)
    flaxs.layers[0].kernel[...], flaxs.layers[1].kernel[...] = base, after.mT
    actual, expected = (nnx.jit(nnx.grad(loss))(each)["layers"][0] for each in (ours, flaxs))
    assert set(actual) == {"bias", "lora"}
    jax.tree.map(assert_close, actual["lora"], expected["lora"])


@pytest.mark.each_value
@pytest.mark.parametrize("kind", ["linear", "bare", "lora", "einsum", "table"])
def test_a_quantized_weight_is_adopted(kind):
    layer = {
        "linear": lambda: nnx.Linear(32, 8, bias_init=RANDOM, rngs=nnx.Rngs(0)),
        "bare": lambda: nnx.Linear(32, 8, use_bias=False, rngs=nnx.Rngs(0)),
        "lora": lambda: nnx.LoRALinear(32, 8, lora_rank=2, b_initializer=RANDOM, rngs=nnx.Rngs(0)),
        "einsum": lambda: einsum("td,efd->tfe", (3, 8, 32), (8, 3)),
        "table": lambda: nnx.Embed(8, 32, rngs=nnx.Rngs(0)),
    }[kind]()
    name, method = ("embedding", "attend") if kind == "table" else ("kernel", "__call__")
    weight = lt.quantize(getattr(layer, name)[...], jnp.int4, (1, 8), contracting_axis=-1)
    getattr(layer, name)[...] = weight.dequantize()
    expected = getattr(layer, method)(X)
    setattr(layer, name, weight if kind == "bare" else nnx.Param(weight))
    assert lt.nnx.convert(layer)[-1].reason.endswith("adopted")
    assert_close(getattr(layer, method)(X), expected)
    assert name not in nnx.state(layer, nnx.Param)


@pytest.mark.parametrize("kind", ["quantized", "sparse"])
def test_a_layer_that_has_not_adopted_its_weight_names_convert(kind):
    layer, w = nnx.Linear(32, 8, rngs=nnx.Rngs(0)), lt.prune(normal((32, 8)).astype(jnp.bfloat16))
    layer.kernel = nnx.Param(lt.sparsify(w) if kind == "sparse" else lt.quantize(w, jnp.int8))
    with pytest.raises((IndexError, TypeError), match=r"call lt\.nnx\.convert"):
        layer(X)


class Experts(nnx.Module):
    def __init__(self):
        self.up, self.down = nnx.Param(normal((3, 32, 16))), nnx.Param(normal((3, 16, 32)))

    def __call__(self, x):
        chosen = np.arange(10).reshape(5, 2) % 3
        return lt.moe(x, chosen, jnp.ones((5, 2)), self.up[...], self.down[...])


def test_bare_stacks_are_quantised_when_named():
    model = Experts()
    assert "experts=" in lt.nnx.convert(model)[0].reason
    expected = call(model, X)
    with pytest.raises(ValueError, match=r"selects no nnx\.Param.*PathContains"):
        lt.nnx.convert(model, experts=nnx.PathContains("gate"), **INT8)
    report = lt.nnx.convert(model, experts=nnx.Param, **INT8)
    assert {e.path: e.action for e in report} == {"up": "quantized", "down": "quantized"}
    assert_rounded(call(model, X), expected)
    assert not nnx.state(model, nnx.Param)
    with pytest.raises(ValueError, match="quantised already: down, up"):
        lt.nnx.convert(model, experts=nnx.Param, **INT8)


def test_each_layer_that_is_left_has_its_reason():
    misshapen = nnx.Linear(32, 8, rngs=nnx.Rngs(0))
    misshapen.kernel = nnx.Param(lt.quantize(normal((8, 32)), jnp.int8))
    layers = {
        "plain product": einsum("td,dd->td", (4, 4)),
        "einsum_op": einsum("td,df->tf", (4, 4), einsum_op=lambda *_, **__: 0),
        "shape (32, 8)": misshapen,
        "sparse table": nnx.Embed(8, 32, rngs=nnx.Rngs(0)),
        "adapters": nnx.LoRA(8, 2, 8, rngs=nnx.Rngs(0)),
        "Sparse": nnx.Linear(32, 8, rngs=nnx.Rngs(0)),
    }
    report = lt.nnx.convert(layers, embeddings=True, sparsify=True, prune=True)
    assert [entry.path in entry.reason for entry in report] == [True] * len(layers)


def test_a_group_norm_with_reduction_axes_keeps_flaxs_numbers():
    layer, x = nnx.GroupNorm(8, 2, reduction_axes=(2, 3), rngs=nnx.Rngs(0)), normal((2, 3, 5, 8))
    expected = layer(x)
    assert "reduction_axes" in lt.nnx.convert(layer)[0].reason
    np.testing.assert_array_equal(layer(x), expected)
