"""Products whose operands a loop takes from stacks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ltblas as lt
from jax_ltblas._autotune import store
from jax_ltblas._autotune.surroundings import STACK_MARK
from jax_ltblas._core import jax_internals
from jax_ltblas._op import neighbours
from jax_ltblas.tuning._results import find_problems

from support.meshes import as_on_cuda, make_mesh, sharding
from support.numbers import assert_close, small_integers
from support.programs import lower_for_cuda, shaped
from support.replay import without_gpu
from support.ways import library_calls

E4M3 = jnp.float8_e4m3fn
WIDE, NARROW, LAYERS = 4096, 1024, 4
IN_PLACE, COPIED = "slices are used in place", "slices are copied"


@pytest.fixture
def decisions(behaving_as, monkeypatch):
    """For an H100, by the rules."""

    def explain(f, *arguments):
        with without_gpu(), monkeypatch.context() as patch:
            patch.setattr(jax_internals, "lowering_platforms", lambda _: ("cuda",))
            return [each for each in lt.explain(f, *arguments) if " product" in each.problem]

    return explain


def scanned(layer, **keywords):
    return lambda x, stack: lax.scan(lambda x, w: (layer(x, w), None), x, stack, **keywords)[0]


def counted(index):
    return lambda x, stack: lax.fori_loop(0, 2, lambda i, x: lt.matmul(x, stack[index(i)]), x)


def operands(width=WIDE, tokens=16):
    return shaped(tokens, width), shaped(LAYERS, width, width)


def in_nnx(x, stack):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.eval_shape(lambda: nnx.Linear(*stack.shape[1:], use_bias=False, rngs=nnx.Rngs(0)))
    layer.kernel = nnx.Param(stack)
    return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, layer)


def in_linen(x, stack):
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(x.shape[-1], use_bias=False, name="dense")(x), None

    kind = linen.scan(Block, variable_axes={"params": 0}, split_rngs={}, length=len(stack))
    return kind().apply({"params": {"dense": {"kernel": stack}}}, x, None)[0]


def in_equinox(x, stack):
    layer = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    layers = eqx.tree_at(lambda layer: layer.weight, layer, stack)
    return scanned(lambda x, layer: jax.vmap(layer)(x))(x, layers)


READ_IN_PLACE = {
    "scan": scanned(lt.matmul),
    "reversed": scanned(lt.matmul, reverse=True),
    "fori_loop": counted(lambda i: i),
    "every other": counted(lambda i: 2 * i + 1),
    "transposed": scanned(lambda x, w: lt.matmul(x, w.T)),
    "reshaped": lambda x, stack: scanned(lambda x, w: lt.matmul(x, w.reshape(len(w), -1)))(
        x, stack.reshape(*stack.shape[:2], 4, -1)
    ),
    "checkpoint": scanned(jax.checkpoint(lambda x, w: lt.matmul(x, w.T))),
    "inner jit": scanned(jax.jit(lambda x, w: lt.matmul(x, w))),
    "accelerate": lt.accelerate(scanned(lambda x, w: jnp.einsum("mk,nk->mn", x, w))),
    "nnx.scan": lt.accelerate(in_nnx),
    "Linen": lt.accelerate(in_linen),
    "Equinox": lt.accelerate(in_equinox),
}
COPIED_FOR_ALL = {
    "an index that is no count": counted(lambda i: i * i),
    "a loop of unknown length": lambda x, stack: lax.fori_loop(
        0, x[0, 0].astype(int), lambda i, x: lt.matmul(x, stack[i]), x
    ),
    "another axis": lambda x, stack: lax.fori_loop(
        0, 2, lambda i, x: lt.matmul(x, stack.reshape(WIDE, -1, WIDE)[:, i]), x
    ),
    "transposed out of sight": scanned(lambda x, w: jax.jit(lambda *y: lt.matmul(*y))(x, w.T)),
    "converted": lambda x, stack: scanned(lambda x, w: lt.matmul(x, w.astype(x.dtype)))(
        x, stack.astype("float32")
    ),
    "an index that data decides": lambda x, stack: lax.fori_loop(
        0, 2, lambda i, x: lt.matmul(x, stack[jnp.where(x[0, 0] > 0, i, i + 1)]), x
    ),
    "a count from an unknown start": lambda x, stack: lax.fori_loop(
        0, 2, lambda _, c: (lt.matmul(c[0], stack[c[1]]), c[1] + 1), (x, x[0, 0].astype(int))
    ),
    "unrolled": scanned(lt.matmul, unroll=2),
    "a branch": scanned(lambda x, w: lax.cond(x[0, 0] > 0, lt.matmul, lambda x, _: x, x, w)),
}


@pytest.mark.parametrize("form", READ_IN_PLACE)
def test_a_large_slice_is_read_in_place(form, decisions):
    (decision,) = decisions(READ_IN_PLACE[form], *operands())
    assert decision.implementation == "ffi"
    assert "out of its stack" in decision.reason
    assert IN_PLACE in decision.reason


@pytest.mark.parametrize("form", COPIED_FOR_ALL)
def test_what_a_handler_would_copy_too_stays_on_xla(form, decisions):
    found = decisions(COPIED_FOR_ALL[form], *operands(tokens=8))
    assert [each.implementation for each in found] == ["xla"]


@pytest.mark.parametrize(
    ("version", "runner"),
    [("0.10.2", "xla"), ("0.11.0", "xla"), ("0.11.1", "ffi"), ("0.12.0", "ffi"), ("0.12.1", "xla")],
)
def test_only_where_xla_copies_and_a_handler_need_not(version, runner, decisions, behaving_as):
    behaving_as(version)
    found = decisions(scanned(lt.matmul), *operands(tokens=8))
    assert [each.implementation for each in found] == [runner]


def test_a_slice_that_would_be_too_small_alone_pays_in_a_long_turn(decisions):
    def layer(x, weights):
        return lt.matmul(lt.matmul(x, weights[0]), weights[1]) + (x @ weights[2]).max()

    x = shaped(16, WIDE)
    small = shaped(LAYERS, WIDE, NARROW), shaped(LAYERS, NARROW, WIDE)
    for others, runner in (
        (shaped(LAYERS, WIDE, 1), "xla"),
        (shaped(LAYERS, WIDE, 8 * WIDE), "ffi"),
    ):
        found = decisions(scanned(layer), x, (*small, others))
        assert {each.implementation for each in found} == {runner}


@pytest.mark.parametrize(("width", "barriers"), [(NARROW, 3), (WIDE, 0)])
def test_a_handler_copies_small_slices_to_spare_the_fixed_cost(width, barriers, behaving_as):
    def f(x, *stacks):
        return lax.scan(lambda x, w: (x, lt.linear(x, *w)), x, stacks)[1]

    text = lower_for_cuda(f, *operands(width), shaped(LAYERS, width)).text
    assert text.count("optimization_barrier") == barriers


@pytest.mark.gpu
def test_a_scanned_gradient_runs_each_handler_once():
    def layer(x, w):
        return lt.linear(x, w, activation="gelu", implementation="ffi") * x

    def loss(x, stack):
        return scanned(layer)(x, stack).astype("float32").sum()

    program = jax.jit(jax.grad(loss, (0, 1))).lower(*operands(1024, 4096)).compile()
    assert program.as_text().count('custom_call_target="ltblas_matmul"') == 3


@pytest.mark.parametrize("version", ["0.11.2", "0.12.1"])
def test_a_lead_that_a_copy_would_eat_is_not_taken(version, decisions, behaving_as):
    behaving_as(version)

    def layer(x, w):
        return lt.linear(x, w, activation="gelu")

    x, stack = operands(256, 128)
    assert decisions(layer, x, shaped(256, 256))[0].implementation == "ffi"
    assert decisions(scanned(layer), x, stack)[0].implementation == "xla"


@pytest.mark.parametrize("dtype", [E4M3, "int8"])
def test_quantised_stacks(dtype, decisions):
    def quantized(w):
        return lt.quantize(w, dtype, (None, 1), contracting_axis=-2)

    f = scanned(lambda x, w: lt.matmul(lt.quantize(x, dtype, (1, None)), w))
    for width, runner in ((2 * WIDE, "ffi"), (NARROW, "xla")):
        x, stack = operands(width)
        *fused, decision = decisions(f, x, jax.eval_shape(quantized, stack))
        # So few rows do not suit our int8 kernel, which leaves the integer product to decide.
        assert [each.implementation for each in fused] == ["xla"] * (dtype == "int8")
        assert (decision.implementation, IN_PLACE in decision.reason) == (runner, runner == "ffi")


@pytest.mark.parametrize(("width", "note"), [(2 * WIDE, IN_PLACE), (NARROW, COPIED)])
def test_sparse_stacks(width, note, decisions):
    x, stack = operands(width)
    with as_on_cuda():
        sparse = jax.eval_shape(lt.sparsify, stack)
    (decision,) = decisions(scanned(lt.matmul), x, sparse)
    assert note in decision.reason


@pytest.mark.parametrize(
    ("width", "layout", "runner"), [(2 * WIDE, "_,_,y", "ffi"), (WIDE, "_,_,xy", "xla")]
)
@pytest.mark.parametrize("by_hand", [False, True])
def test_each_devices_shard_decides(width, layout, runner, by_hand, behaving_as):
    mesh, (x, stack) = make_mesh(), operands(width)
    placed = sharding(mesh, layout)

    def layer(x, w):
        if not by_hand:
            return lt.matmul(x, w)
        spec = jax.P(*placed.spec[1:])
        return jax.shard_map(lt.matmul, mesh=mesh, in_specs=(jax.P(), spec), out_specs=spec)(x, w)

    def f(x, stack):
        return lax.map(lambda w: layer(x, w).max(0), stack)

    with as_on_cuda("auto"):
        (decision,) = lt.explain(f, x, stack.update(sharding=placed))
    assert decision.implementation == runner


def test_tuning_tells_a_product_in_a_loop_from_the_bare_one(behaving_as):
    def f(x, stack):
        return lt.matmul(scanned(lt.matmul)(x, stack), jnp.tanh(stack[0]))

    with as_on_cuda("auto"):
        (in_loop, bare), _ = find_problems(f, operands())
    assert (in_loop.stacked, bare.stacked, in_loop.problem.key) == ((1,), (), bare.problem.key)
    assert in_loop.surroundings[0].key_suffix == "; from a stack: 1, in place for ffi"


def real_operands(width):
    # A permutation keeps every value exact.
    shifts = jax.vmap(lambda shift: jnp.roll(jnp.eye(width, dtype="bfloat16"), shift, 1))
    return jnp.asarray(small_integers((16, width), "bfloat16")), shifts(jnp.arange(1, LAYERS + 1))


@pytest.mark.gpu
@pytest.mark.parametrize("form", READ_IN_PLACE)
def test_the_handler_gets_each_layer_and_nothing_copies_one(form):
    (x, stack), before = real_operands(WIDE), library_calls()
    with lt.options(implementation="xla"):
        expected = jax.jit(lambda *y: READ_IN_PLACE[form](*y))(x, stack)
    program = jax.jit(READ_IN_PLACE[form]).lower(x, stack).compile()
    np.testing.assert_array_equal(program(x, stack), expected)
    assert (library_calls() > before) == (
        neighbours.XLA_COPIES_FACTORS and neighbours.CALLS_READ_IN_PLACE
    )
    if neighbours.CALLS_READ_IN_PLACE:
        assert "dynamic_slice_fusion" in program.as_text() or not neighbours.XLA_COPIES_FACTORS
        assert f"bf16[1,{WIDE},{WIDE}]{{2,1,0}} fusion(" not in program.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 2 * WIDE])
@pytest.mark.parametrize("kind", ["fp8", "int8", "sparse"])
def test_8_bit_and_sparse_stacks_give_each_layer(kind, width):
    (x, stack), before = real_operands(width), library_calls()
    dtype = {"fp8": E4M3, "int8": "int8"}.get(kind)
    weights = (
        lt.Quantized(stack.astype(dtype), np.ones((LAYERS, width)), (None, 1), contracting_axis=-2)
        if dtype
        else lt.sparsify(stack)
    )

    def layer(x, w):
        return lt.matmul(lt.Quantized(x.astype(dtype), 1.0) if dtype else x, w)

    with lt.options(implementation="ffi" if width < WIDE else "auto"):
        y = jax.jit(scanned(layer))(x, weights)
    np.testing.assert_array_equal(y, jnp.roll(x, sum(range(1, LAYERS + 1)), 1))
    assert library_calls() > before or not neighbours.XLA_COPIES_FACTORS


@pytest.mark.gpu
def test_no_verdict_for_the_bare_product_undoes_it(tmp_path):
    """The shipped table has this product, and prefers XLA."""
    x, stack = operands(tokens=32)
    shipped = [
        entry
        for entry in store.shipped_table()._listed()
        if "m=32 n=4096 k=4096" in entry.key.problem
    ]
    assert [entry.candidates[0].implementation for entry in shipped] == ["xla"]
    gains = neighbours.XLA_COPIES_FACTORS and neighbours.CALLS_READ_IN_PLACE
    for table in (None, store.SHIPPED_PATH):
        with lt.options(table=table):
            (decision,) = lt.explain(scanned(lt.matmul), x, stack)
        assert (decision.implementation == "ffi") == gains


@pytest.mark.gpu
def test_tuning_times_the_copy(tmp_path):
    table, f, (x, stack) = tmp_path / "table.json", scanned(lt.matmul), real_operands(WIDE)
    (outcome,) = lt.tune(f, x, stack, budget=0.5, table=table)
    if neighbours.XLA_COPIES_FACTORS and neighbours.CALLS_READ_IN_PLACE:
        assert outcome.xla_microseconds > 1.5 * outcome.ffi_microseconds
    assert STACK_MARK in table.read_text()
    with lt.options(table=table, on_miss="error"):
        (decision,) = lt.explain(f, x, stack)
        assert_close(jax.jit(f)(x, stack), jnp.roll(x, sum(range(1, LAYERS + 1)), 1))
    assert decision.implementation == outcome.implementation
    assert str(table) in decision.reason


def test_xla_copies_a_layer_of_an_odd_size_for_a_handler_too(decisions):
    (decision,) = decisions(scanned(lt.matmul), *operands(WIDE + 8, 8))
    assert IN_PLACE not in decision.reason
    assert "out of its stack" not in decision.reason


@pytest.mark.parametrize("shared", [jax.jit, jax.checkpoint])
def test_a_function_that_also_runs_before_the_loop_is_chosen_for_the_loop(shared, decisions):
    layer, (x, stack) = shared(lambda x, w: lt.matmul(x, w)), operands(tokens=8)
    found = decisions(
        lambda x, w, stack: scanned(layer)(layer(x, w), stack), x, shaped(WIDE, WIDE), stack
    )
    assert any(IN_PLACE in each.reason for each in found)
