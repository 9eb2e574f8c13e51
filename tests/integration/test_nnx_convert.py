"""`lt.nnx.convert` keeps results, shardings and ties, and never does nothing in silence."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_ltblas as lt

from support.meshes import as_on_cuda, make_mesh
from support.numbers import assert_close, normal, relative_error, wide
from support.programs import abstract, count, lower_for_cuda, products
from support.ways import cpu, library_ways, running

# Flax relies on private names, so a new JAX can break it until its own next release.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


pytestmark = pytest.mark.usefixtures("full_precision")


BF16, E4M3 = jnp.bfloat16, jnp.float8_e4m3fn
X = normal((2, 16, 64))
RANDOM = nnx.initializers.normal(0.5)


class Model(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.attention = nnx.MultiHeadAttention(2, 64, decode=False, rngs=rngs)
        self.norm, self.last = nnx.BatchNorm(64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(64, 128, bias_init=RANDOM, rngs=rngs),
            jax.nn.gelu,
            nnx.Linear(128, 64, rngs=rngs),
        )

    def __call__(self, x):
        return self.last(self.mlp(self.norm(x + self.attention(x))))


class Subclass(nnx.Linear):
    pass


def converted(model, **keywords):
    lt.nnx.convert(model, **keywords)
    return model


def actions(report):
    return {entry.path: entry.action for entry in report}


def loss(model, x):
    return jnp.sin(model(x)).mean()


call = nnx.jit(lambda model, x: model(x))


@library_ways
def test_a_converted_model_trains_as_before(way):
    flaxs, ours = Model(), converted(Model())
    step = nnx.jit(nnx.value_and_grad(loss))
    with cpu():
        expected = step(flaxs, X)
    with running(way):
        jax.tree.map(assert_close, step(ours, X), expected)
    jax.tree.map(assert_close, nnx.state(ours), nnx.state(flaxs))


def test_the_report_lists_every_layer_with_variables():
    model = Model()
    report = lt.nnx.convert(model, weights=nnx.PathContains("mlp"), quantize=jnp.int8)
    assert actions(report) == {
        **{f"attention.{name}": "swapped" for name in ("query", "key", "value", "out")},
        **{"mlp.layers.0": "quantized", "mlp.layers.2": "quantized"},
        **{"norm": "swapped", "last": "skipped"},
    }
    assert "this package has no such layer" in str(report)
    assert str(report).endswith("Layers converted: 7. Skipped: 1.")
    assert type(model.norm) is lt.nnx.BatchNorm
    assert type(model.mlp.layers[0]) is lt.nnx.Linear
    assert count("dot_general", model.attention.query, X) == 0
    assert len(products(model.attention.query, X)) == 1


def test_an_optimiser_and_a_compiled_step_go_on_working():
    model = Model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss)(model, X)
        optimizer.update(model, gradients)
        return value

    first = step(model, optimizer)
    lt.nnx.convert(model)
    with running("replay"):
        assert step(model, optimizer) < first


def test_layers_that_may_compute_something_else_are_skipped():
    rngs = nnx.Rngs(0)
    layers = {
        "subclass": Subclass(8, 8, rngs=rngs),
        "own": nnx.Linear(8, 8, dot_general=lambda *_, **__: 0, rngs=rngs),
        "batched": nnx.LinearGeneral(8, 8, batch_axis={0: 2}, rngs=rngs),
        "complex": nnx.Linear(8, 8, param_dtype=jnp.complex64, rngs=rngs),
        "frozen": converted(nnx.Linear(8, 8, rngs=rngs), quantize=E4M3),
        "plain": nnx.Linear(8, 8, rngs=rngs),
    }
    report = lt.nnx.convert(layers, quantize=jnp.int8)
    assert {e.path: (e.action, e.reason) for e in report if e.action != "quantized"} == {
        "subclass": ("skipped", "it is a subclass, which may compute something else"),
        "own": ("skipped", "it has a dot_general of its own"),
        "batched": ("swapped", "its weight is skipped: it has batch axes"),
        "complex": ("swapped", "its weight is skipped: it is complex64"),
        "frozen": ("skipped", "its weight is already quantised or sparse"),
    }


def tied_to_an_embedding(layer):
    embedding = nnx.Embed(64, 64, rngs=nnx.Rngs(1))
    layer.kernel = embedding.embedding
    return nnx.Sequential(layer, embedding.attend), embedding


def scaled_as_it_is_promoted(layer):
    layer.promote_dtype = lambda arrays, dtype: (arrays[0], arrays[1] / 4, arrays[2])
    return [layer]


@pytest.mark.parametrize(
    ("wrap", "why"),
    [
        (lambda layer: [nnx.SpectralNorm(layer, rngs=nnx.Rngs(1))], "a SpectralNorm rewrites"),
        (lambda layer: [nnx.WeightNorm(layer, rngs=nnx.Rngs(1))], "a WeightNorm rewrites"),
        (tied_to_an_embedding, "tied to a dense Embed's"),
        (scaled_as_it_is_promoted, "a promote_dtype of its own"),
    ],
)
def test_a_kernel_that_others_need_stays_dense(wrap, why):
    flaxs, ours = (wrap(nnx.Linear(64, 64, rngs=nnx.Rngs(0))) for _ in range(2))
    assert why in str(lt.nnx.convert([ours, nnx.Linear(4, 4, rngs=nnx.Rngs(0))], quantize=jnp.int8))
    assert_close(ours[0](X), flaxs[0](X))


def test_layers_stacked_along_another_axis_stay_dense():
    make = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)), out_axes=1)
    with pytest.raises(ValueError, match="stack layers along axis 0"):
        lt.nnx.convert(make(jax.random.split(jax.random.key(0), 3)), quantize=jnp.int8)


def test_an_attribute_of_the_user_s_is_not_overwritten():
    layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    layer.activation = "mine"
    assert lt.nnx.convert(layer)[0].action == "skipped"
    assert layer.activation == "mine"


def test_a_transform_s_argument_is_refused_but_its_clone_is_not():
    layer = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"argument of nnx\.jit"):
        nnx.jit(converted)(layer)
    narrow = nnx.jit(lambda layer: converted(nnx.clone(layer), quantize=jnp.int8))(layer)
    assert_close(narrow(X), layer(X), 0.02)


def test_the_report_is_not_taken_for_the_model():
    with pytest.raises(TypeError, match="changes in place"):
        lt.nnx.convert(Model())(X)


@pytest.mark.parametrize("quantize_inputs", [False, True])
def test_tensor_parallel_attention_projections(quantize_inputs):
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 4), ("d", "m"), explicit, devices=jax.devices("cpu"))):
        into = nnx.LinearGeneral(64, (4, 32), rngs=nnx.Rngs(0))
        out = nnx.LinearGeneral((4, 32), 64, axis=(-2, -1), rngs=nnx.Rngs(1))
        into.kernel.set_value(jax.device_put(into.kernel[...], jax.P(None, "m")))
        out.kernel.set_value(jax.device_put(out.kernel[...], jax.P("m")))

        def project(into, out, x):
            return out(into(x, out_sharding=jax.P("d", "m", None)), out_sharding=jax.P("d", None))

        x = jax.device_put(X[0], jax.P("d"))
        expected = nnx.jit(project)(into, out, x)
        lt.nnx.convert([into, out], quantize=jnp.int8, quantize_inputs=quantize_inputs)
        actual = nnx.jit(project)(into, out, x)
    assert actual.sharding == expected.sharding
    assert_close(actual, expected, 0.03)


FROZEN = {
    "int8 weights": {"quantize": jnp.int8},
    "int8": {"quantize": jnp.int8, "quantize_inputs": True},
    "fp8 rows": {"quantize": E4M3, "quantize_inputs": True},
    "fp8 tensor": {"quantize": E4M3, "block": (None, None), "quantize_inputs": True},
    "fp8 blocks": {"quantize": E4M3, "block": (128, 128), "quantize_inputs": True},
    "sparse": {"sparsify": True, "prune": True},
    "sparse fp8": {"quantize": E4M3, "quantize_inputs": True, "sparsify": True, "prune": True},
}
LAYERS = {
    "linear": (lambda **k: nnx.Linear(256, 128, **k), (2, 16, 256), (256, 128)),
    "to heads": (lambda **k: nnx.LinearGeneral(256, (2, 64), **k), (2, 16, 256), (256, 128)),
    "from heads": (
        lambda **k: nnx.LinearGeneral((4, 64), 128, axis=(-1, 0), **k),
        (4, 32, 64),
        (256, 128),
    ),
}


@pytest.mark.each_value
@pytest.mark.parametrize("way", ["auto", pytest.param("ffi", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("frozen", FROZEN)
def test_frozen_layers_stay_near_the_dense_ones(frozen, layer, way):
    make, shape, matrix = LAYERS[layer]
    flaxs, ours = (make(dtype=BF16, bias_init=RANDOM, rngs=nnx.Rngs(0)) for _ in range(2))
    if "sparse" in frozen:
        kernel = flaxs.kernel[...]
        flaxs.kernel[...] = lt.prune(kernel.reshape(matrix)).reshape(kernel.shape)
    with cpu():
        expected = call(flaxs, normal(shape))
    with jax.default_matmul_precision("default"), running(way):
        actual = np.asarray(call(converted(ours, **FROZEN[frozen]), normal(shape)))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert relative_error(actual, np.float64(expected)) < (0.05 if "fp8" in frozen else 0.015)
    assert ours.kernel.get_value().shape == matrix


@library_ways
def test_quantised_inputs_multiply_as_the_functions_do(way):
    layer = lt.nnx.Linear(64, 32, activation="relu", bias_init=RANDOM, rngs=nnx.Rngs(0))
    w = np.float64(lt.quantize(layer.kernel[...], jnp.int8, (None, 1)).dequantize())
    expected = np.float64(lt.quantize(X, jnp.int8, (1, None)).dequantize()) @ w + layer.bias[...]
    lt.nnx.convert(layer, quantize=jnp.int8, quantize_inputs=True)
    with running(way):
        assert_close(call(layer, X), np.maximum(expected, 0))


def test_what_is_not_frozen_still_trains():
    model = converted(Model(), weights=nnx.PathContains("mlp"), quantize=jnp.int8)
    gradients = nnx.jit(nnx.grad(loss))(model, X)
    assert list(gradients["mlp"]["layers"][0]) == ["bias"]
    assert np.any(gradients["attention"]["value"]["kernel"][...])


def test_a_recipe_trains_in_8_bits():
    flaxs, ours = Model(), Model()
    assert actions(lt.nnx.convert(ours, recipe="int8_row"))["attention.out"] == "trainable"
    assert actions(lt.nnx.convert(ours))["attention.out"] == "trainable"
    step = nnx.jit(nnx.grad(loss))
    actual, expected = (step(m, X)["attention"]["out"]["kernel"][...] for m in (ours, flaxs))
    assert 1e-3 < relative_error(actual, np.float64(expected)) < 0.1


@pytest.mark.parametrize("frozen", ["int8", "sparse"])
def test_stacked_layers_under_scan(frozen):
    def make(key):
        return nnx.LinearGeneral((2, 32), (2, 32), axis=(-2, -1), dtype=BF16, rngs=nnx.Rngs(key))

    keys = jax.random.split(jax.random.key(0), 3)
    stack = converted(nnx.vmap(make)(keys), **FROZEN[frozen])
    x = expected = jnp.asarray(normal((8, 2, 32)), BF16)
    for key in keys:
        expected = converted(make(key), **FROZEN[frozen])(expected)
    scanned = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    assert_close(scanned(x, stack), expected)


def test_a_shared_kernel_stays_shared():
    first, second = (nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(2))
    second.kernel = first.kernel
    assert len(lt.nnx.convert([first, second, first], quantize=jnp.int8)) == 2
    assert second.kernel is first.kernel


@pytest.mark.parametrize("frozen", ["fp8 blocks", "sparse fp8"])
def test_a_frozen_model_is_restored_into_an_abstract_one(frozen, checkpointer, tmp_path):
    model = converted(Model(), **FROZEN[frozen])
    checkpointer.save(tmp_path / "state", nnx.state(model))
    checkpointer.wait_until_finished()
    graph, shapes = nnx.split(converted(nnx.eval_shape(lambda: Model(1)), **FROZEN[frozen]))
    assert jax.tree.structure(shapes) == jax.tree.structure(nnx.state(model))
    restored = checkpointer.restore(tmp_path / "state", abstract(nnx.state(model)))
    np.testing.assert_array_equal(call(nnx.merge(graph, restored), X), call(model, X))


@pytest.mark.each_value
@pytest.mark.parametrize("layer", ["linear", "to heads"])
@pytest.mark.parametrize("frozen", ["int8", "sparse"])
def test_dense_weights_loaded_too_late_do_not_pass_for_frozen(frozen, layer):
    make, shape, _ = LAYERS[layer]
    trained, late = make(rngs=nnx.Rngs(0)), converted(make(rngs=nnx.Rngs(1)), **FROZEN[frozen])
    nnx.update(late, nnx.state(trained))
    with pytest.raises(ValueError, match="Load dense weights before convert"):
        call(late, normal(shape))
    actual, expected = (converted(m, **FROZEN[frozen])(normal(shape)) for m in (late, trained))
    np.testing.assert_array_equal(actual, expected)


def test_a_converted_layer_pickles():
    layer = converted(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), quantize=jnp.int8)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(X), layer(X))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sparsify": True}, r"(?s)w\[0:4, 0\] has 4.*in attention\.key, .*unchanged"),
        ({"weights": "mlp", "quantize": jnp.int8}, "selects the kernel of no Linear"),
        ({"weights": nnx.PathContains("mlp")}, "weights goes with"),
        ({"quantize": True}, "quantize must be int8"),
        ({"quantize": BF16}, "quantize must be"),
        ({"block": (128, 128)}, "block needs quantize"),
        ({"quantize_inputs": True}, "quantize_inputs needs quantize"),
        ({"prune": True}, "prune needs sparsify"),
        ({"recipe": "fp4"}, "recipe must be one of"),
        ({"recipe": "fp8_row", "quantize": E4M3}, "recipe is for training"),
        ({"quantize": E4M3, "sparsify": True}, "needs quantize_inputs"),
        (FROZEN["sparse fp8"] | {"block": (128, 128)}, "one scale for each matrix or each column"),
    ],
)
def test_an_error_leaves_the_model_unchanged(keywords, message):
    model = Model()
    before = nnx.graphdef(model)
    with pytest.raises((ValueError, TypeError), match=message):
        lt.nnx.convert(model, **keywords)
    assert nnx.graphdef(model) == before


def test_only_nnx_models_are_taken():
    with pytest.raises(TypeError, match=r"not dict\. For Linen and Equinox, use lt\.accelerate"):
        lt.nnx.convert({"params": X})


TOKENS = normal((4, 64))


def linear(seed=0, **keywords):
    return nnx.Linear(64, 64, rngs=nnx.Rngs(seed), **keywords)


@pytest.mark.each_value
@pytest.mark.parametrize("names", [(None, "tp"), ("tp", None)])
@pytest.mark.parametrize("block", [(None, 1), (None, None)])
def test_an_abstract_model_keeps_its_sharding_through_a_restore(
    names, block, checkpointer, tmp_path
):
    def make():
        return linear(kernel_init=nnx.with_partitioning(nnx.initializers.normal(1), names))

    mesh = jax.make_mesh((8,), ("tp",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        saved, graph, state = make(), *nnx.get_abstract_model(make, mesh)
        target = nnx.merge(graph, state)
        for model in (saved, target):
            lt.nnx.convert(model, quantize=jnp.int8, block=block)
        checkpointer.save(tmp_path / "model", nnx.state(saved))
        checkpointer.wait_until_finished()
        nnx.update(target, checkpointer.restore(tmp_path / "model", nnx.state(target)))
        np.testing.assert_array_equal(target(TOKENS), saved(TOKENS))
    for model in (saved, target):
        values = model.kernel.get_value().values
        assert values.sharding.shard_shape((64, 64)) == tuple(8 if n else 64 for n in names)


@pytest.mark.parametrize("holder", [lambda x: {"w": x}, lambda x: [(x,)]], ids=["dict", "list"])
def test_a_kernel_that_a_container_also_holds_stays_tied(holder):
    model = nnx.Sequential(linear(), linear(1))
    model.other = nnx.data(holder(kernel := model.layers[0].kernel))
    tied, free = lt.nnx.convert(model, quantize=jnp.int8)[-2:]
    assert (tied.action, free.action) == ("swapped", "quantized")
    assert "tied" in tied.reason
    assert model.layers[0].kernel is kernel


@pytest.mark.parametrize(
    "request_", [{"quantize": jnp.int8}, {"sparsify": True, "prune": True}, {"recipe": "fp8_row"}]
)
def test_converting_nothing_is_an_error(request_):
    model = Subclass(64, 64, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"(?s)no selected weight can be converted.*Subclass"):
        lt.nnx.convert(model, **request_)


def test_differentiating_quantised_inputs_gives_sound_advice():
    lt.nnx.convert(model := linear(), quantize=jnp.int8, quantize_inputs=True)
    with pytest.raises(TypeError, match=r"recipe.*quantize_inputs") as raised:
        jax.grad(lambda x: model(x).sum())(TOKENS)
    assert "stop_gradient" not in str(raised.value)


@pytest.mark.parametrize("given_to", ["neither", "the layer", "convert"])
def test_a_sparse_layer_takes_fast_sums_only_when_asked(given_to):
    def precision(where):
        return "ANY_F8_ANY_F8_F32_FAST_ACCUM" if given_to == where else None

    model = nnx.Linear(1024, 64, precision=precision("the layer"), rngs=nnx.Rngs(0))
    with as_on_cuda():
        request = {"quantize": E4M3, "quantize_inputs": True, "precision": precision("convert")}
        lt.nnx.convert(model, sparsify=True, prune=True, **request)
    text = lower_for_cuda(model, normal((512, 1024), "bfloat16")).text
    assert ("@ltblas_matmul" in text) == (given_to == "neither")


@pytest.mark.each_value
@pytest.mark.parametrize("names", [(None, "tp"), ("tp", None)])
@pytest.mark.parametrize(
    "request_", [{"sparsify": True, "prune": True}, {"quantize": E4M3, "block": (128, 128)}]
)
def test_blocks_and_portable_sparse_weights_stay_split_by_flaxs_specs(names, request_):
    mesh = jax.make_mesh((8,), ("tp",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.normal(1), names)
        model = nnx.Linear(1024, 1024, kernel_init=init, rngs=nnx.Rngs(0))
        with lt.options(implementation="xla"):
            lt.nnx.convert(model, **request_)
        state = nnx.state(model)
        for each in (state, jax.device_put(state, nnx.get_named_sharding(state, mesh))):
            for leaf in jax.tree.leaves(each["kernel"]):
                assert np.prod(leaf.sharding.shard_shape(leaf.shape)) == leaf.size // 8


@pytest.mark.parametrize(
    "dtype", [jnp.int4, jnp.uint4, jnp.float4_e2m1fn], ids=["int4", "uint4", "e2m1"]
)
def test_four_bit_weights_keep_their_sharding_when_abstract(dtype):
    def make():
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "y"))
        layer = nnx.Linear(256, 8, dtype=jnp.bfloat16, kernel_init=init, rngs=nnx.Rngs(0))
        lt.nnx.convert(layer, quantize=dtype)
        return layer

    with jax.set_mesh(make_mesh()):
        layer, abstract_layer, x = make(), nnx.eval_shape(make), normal((3, 256), "bfloat16")
        kernel = layer.kernel.get_value()
        assert_close(layer(x), wide(x) @ wide(kernel.dequantize()))
    assert jax.tree.structure(abstract_layer.kernel.get_value()) == jax.tree.structure(kernel)
    assert (kernel.dtype, {x.sharding.spec[0] for x in jax.tree.leaves(kernel)}) == (dtype, {"y"})
