"""Replays each kernel of the generic launcher in jnp, from its arguments and its macros."""

import functools
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag

from jax_ltblas._runtime.launch import In, Out


def flipped(x, is_transposed):
    return x.mT if is_transposed else x


def _stacked(defines, name, argument):
    array = _array_in(argument)
    assert list(array.shape[1:]) == [int(each) for each in defines[name].split(",")[:2]]
    return array


def _replay_cholesky(defines, a, *_):
    a = _stacked(defines, "A", a)
    return [jnp.linalg.cholesky(a, upper=defines["UPPER"], symmetrize_input=defines["SYMMETRIZE"])]


def _replay_solve(defines, a, b, *_):
    a, b, transposed = _stacked(defines, "A", a), _array_in(b), defines["TRANSPOSED"]
    assert b.shape == (*a.shape[:2], defines["COLUMNS"])
    if (triangle := defines.get("TRIANGLE")) is None:
        return [jnp.linalg.solve(flipped(a, transposed), b)]
    form = {"lower": "Lower" in triangle, "unit_diagonal": "Unit" in triangle}
    return [lax.linalg.triangular_solve(a, b, left_side=True, transpose_a=transposed, **form)]


def _replay_determinant(defines, a, *_):
    # The padding keeps jnp from its closed forms.
    a = jax.vmap(lambda a: block_diag(a, jnp.eye(3, dtype=a.dtype)))(_stacked(defines, "A", a))
    return list(jnp.linalg.slogdet(a)) if defines["LOGARITHM"] else [jnp.linalg.det(a)]


def _replay_adjugate(defines, a, *_):
    assert defines["ADJUGATE"]
    others = np.array([np.delete(np.arange(defines["N"]), i) for i in range(defines["N"])])
    minors = _stacked(defines, "A", a)[:, others[None, :, :, None], others[:, None, None, :]]
    signs = (-1) ** np.add.outer(*[np.arange(defines["N"])] * 2)
    return [jnp.linalg.det(minors) * signs[None].astype(minors.dtype)]


def _replay_eigh(defines, a, *_):
    form = {"lower": defines["LOWER"], "symmetrize_input": defines["SYMMETRIZE"]}
    return list(lax.linalg.eigh(_stacked(defines, "A", a), **form))


def _replay_svd(defines, a, *_):
    u, s, vh = jnp.linalg.svd(_stacked(defines, "A", a), defines["LONG_VECTORS"] > defines["N"])
    return (
        [s, _stacked(defines, "U", u), _stacked(defines, "VH", vh)] if defines["VECTORS"] else [s]
    )


def _replay_small_product(defines, a, b, *_):
    a = flipped(_stacked(defines, "A", a), not defines["A_ALONG_K"])
    b = flipped(_stacked(defines, "B", b), defines["B_ALONG_K"])
    return [_stacked(defines, "C", jnp.matmul(a, b, precision="highest"))]


def _lengthened(x, axis, length):
    """TMA fills what lies beyond an array with zeros."""
    return jnp.pad(x, [(0, max(length - n, 0) * (i == axis)) for i, n in enumerate(x.shape)])


def _dequantized(defines, side, values, scale, k):
    """Gives an 8-bit operand in f32, from a scale in the kernel's order."""
    lines, terms = defines[f"{side}_LINES"], defines[f"{side}_TERMS"]
    values, scale = _array_in(values)[..., :k].astype("float32"), flipped(scale, lines == 1)
    sizes = zip(values.shape[1:], (lines, terms), strict=True)
    rows, columns = (np.arange(length) // (extent or length) for length, extent in sizes)
    assert scale.shape == (len(values), rows[-1] + 1, columns[-1] + 1)
    return _lengthened(values * scale[:, rows][..., columns], 2, -(-k // 8) * 8)


def _replay_scaled_hidden(defines, a, b, second_b, *rest):
    (a_scale, *scales), bias, (sizes, _, m, n, k, groups) = rest[:3], rest[3], rest[-6:]
    a, dtype = _dequantized(defines, "A", a, a_scale, k), _result_type(defines)
    before = []
    for part in range(defines["B_PARTS"]):
        matrix = _dequantized(defines, "B", (b, second_b)[part], scales[part], k)
        value = _sums(defines, a, SimpleNamespace(buffer=matrix), m, n, k, sizes, groups)
        takes_bias = bias is not None and part == defines["B_PARTS"] - 1
        before.append((value + bias[None] if takes_bias else value).astype(dtype)[None])
    values, scale = _in_blocks(_activated(defines, *(x[0].astype("float32") for x in before)))
    return [values, scale.T, *before * defines["KEEPS_PREACTIVATION"]]


def _result_type(defines):
    return {4: "float32", 2: "bfloat16" if defines["RESULT_IS_BF16"] else "float16"}[
        defines["RESULT_BYTES"]
    ]


def _activated(defines, first, *second):
    return getattr(jax.nn, defines["ACTIVATION"].lower())(first) * (second[0] if second else 1)


def _in_blocks(x):
    rows, columns = x.shape
    blocks = _lengthened(x.astype("float32"), 1, -(-columns // 128) * 128).reshape(rows, -1, 128)
    largest = abs(blocks).max(2, keepdims=True)
    scale = jnp.where(largest == 0, 1, largest * np.float32(1 / 448))
    values = jnp.clip(blocks * (1 / scale), -448, 448).astype("float8_e4m3fn")
    return values.reshape(rows, -1)[:, :columns], scale[..., 0]


def _replay_quantize_tokens(defines, x, first, second, starts, ends, weights, slope_weights, *rest):
    arrays, results = [x], []
    if defines["SLOPES"]:
        before = [each.astype("float32") for each in (first, second)[: defines["SLOPES"]]]
        hidden, pullback = jax.vjp(lambda *xs: _activated(defines, *xs), *before)
        arrays = [each.astype(x.dtype) for each in (hidden, *pullback(x.astype("float32")))]
    rows = starts[:, None] + np.arange(128)[None]
    for index, array in enumerate(arrays):
        padded = jnp.where((rows < ends[:, None])[..., None], array[rows].astype("float32"), 0)
        padded *= (slope_weights if index else weights)[..., None]
        copies = array, padded.reshape(-1, x.shape[1]).T
        for values, scale in map(_in_blocks, copies[rest[4 * index] is None :]):
            results += values, scale.T
    return results


def _replay_sparse(defines, x, values, places, column_scale, token_scale, bias, result, *rest):
    batch, tokens, columns, splits, split_depth, *_ = rest
    assert (split_depth % 256, columns % 16) == (0, 0)
    depth, values = splits * split_depth, values.buffer.astype("float32")
    rows = np.arange(values.shape[1])
    place = places.buffer[:, rows // 4] >> np.uint8(rows % 4 * 2)[None, :, None] & 3
    spread = jnp.where(
        place[:, :, None] == np.arange(4)[None, None, :, None], values[:, :, None], 0
    )
    w = spread.reshape(batch, -1, 2, 4, columns).sum(2).reshape(batch, -1, columns)
    w = _lengthened(w, 1, depth)[:, :depth].reshape(batch, splits, split_depth, columns)
    x = _lengthened(x.astype("float32"), 2, depth)[..., :depth]
    y = x.reshape(batch, tokens, splits, split_depth).swapaxes(1, 2) @ w
    if defines["IS_SCALED"]:
        y = y * column_scale[:, None, None] * token_scale.reshape(batch, 1, -1, 1)
    y += bias[:, None, None].astype("float32") if defines["HAS_BIAS"] else 0
    return [_activated(defines, y).astype(result.dtype)]


def _replay_gemm(defines, a, b, *rest):
    if "SCALE_SLOTS" in defines:
        a, b = map(_dequantized, [defines] * 2, "AB", (a, b), rest, [rest[-6]] * 2)
        dense = {name: value for name, value in defines.items() if name != "SCALE_SLOTS"}
        return _replay_gemm(dense, a, SimpleNamespace(buffer=b), *rest[2:])
    if defines.get("K_PARTS") == 2:
        (second_a, second_b, result, *rest), half = rest, rest[-6] // 2
        assert half % 64 == 0
        pairs = ((a, second_a.buffer), 2), ((b.buffer, second_b.buffer), 1 + defines["B_ALONG_K"])
        a, b = (
            jnp.concatenate([_lengthened(x, axis, half) for x in pair], axis)
            for pair, axis in pairs
        )
        return _replay_gemm(defines | {"K_PARTS": 1}, a, SimpleNamespace(buffer=b), result, *rest)
    result, _, *rest = rest
    *_, bias, sizes, offsets, _, batch, m, n, k, a_step, b_step, sizes_step, groups, listed = rest
    assert a.shape[-1] % 8 == b.buffer.shape[-1] % 8 == 0
    b = SimpleNamespace(buffer=_lengthened(b.buffer, 2 - defines["B_ALONG_K"], n))
    assert bool(defines["STORES_BOXES"]) == (n * result.dtype.itemsize % 16 == 0)
    a = flipped(a, not defines["A_ALONG_K"])[:, :m, :k].astype("float32")
    b = flipped(b.buffer, defines["B_ALONG_K"])[:, :k, :n].astype("float32")
    items = np.arange(batch)
    a = a[items * a_step]
    if defines["SCHEDULE"] == "Dense":
        y = a @ b[items * b_step] + (bias.astype("float32") if defines["HAS_BIAS"] else 0)
        y += result.aliases if defines.get("ACCUMULATES") else 0
        both = getattr(jax.nn, defines["ACTIVATION"].lower())(y), y
        return [each.astype(result.dtype) for each in both[: 1 + defines["KEEPS_PREACTIVATION"]]]
    is_rows = defines["SCHEDULE"] == "RaggedRows"
    length = m if is_rows else k
    ends = jnp.cumsum(jnp.clip(sizes, 0, length), 1)[items * sizes_step]
    group = (jnp.arange(length)[None, :, None] >= ends[:, None]).sum(-1)
    held = group - (0 if offsets is None else offsets[items * sizes_step, None])
    is_member = ((held[:, None] == jnp.arange(groups)[:, None]) & (group < listed)[:, None])[
        ..., None
    ]
    if is_rows:
        y = jnp.where(is_member, a[:, None] @ b.reshape(-1, groups, k, n)[items * b_step], 0).sum(1)
    else:
        a, b = (jnp.where(is_member, x[:, None], 0) for x in (a.mT, b[items * b_step]))
        y = (a.mT @ b).reshape(-1, m, n)
    return [y.astype(result.dtype)]


def _replay_weight_only(defines, x, codes, scale, zeros, column_scale, bias, result, *rest):
    sizes, offsets, batch, m, a_step, b_step, sizes_step, groups, listed = rest
    (codes, scale, zeros), n, k = map(_array_in, (codes, scale, zeros)), defines["N"], defines["K"]
    assert (x.shape[1:], defines["GROUP"] % 16) == ((m, k), 0)
    assert k % (32 if codes.dtype == "uint32" else 16) == 0
    if codes.dtype == "uint32":
        nibbles = codes[..., None] >> 4 * np.uint32([[[[0, 4, 1, 5, 2, 6, 3, 7]]]]) & 15
        numbers = np.arange(16, dtype="uint8").view(defines["CODE"]).astype("float32")
        codes = jnp.asarray(numbers)[nibbles.reshape(len(codes), n, k)]
    if scale.dtype.itemsize == 1:
        scale = lax.bitcast_convert_type(scale, jnp.dtype(defines["SCALE"]))

    def spread(term, block_n=defines["BLOCK_N"], group=defines["GROUP"]):
        term = flipped(term, defines["FLIPPED"]).astype("float32")
        assert term.shape == (len(codes), math.ceil(n / block_n), math.ceil(k / group))
        return term[:, np.arange(n) // block_n][..., np.arange(k) // group]

    w = (spread(codes, 1, 1) - (spread(zeros) if defines["HAS_ZEROS"] else 0)) * spread(scale)
    w = w * column_scale if defines["HAS_COLUMN_SCALES"] else w
    gemm = {"A_ALONG_K": 1, "B_ALONG_K": 1, "HAS_BIAS": 0, "KEEPS_PREACTIVATION": 0}
    numbers = batch, m, n, k, a_step, b_step, sizes_step, groups, listed
    wide_result = jax.ShapeDtypeStruct(result.shape, "float32")
    gemm |= {"ACTIVATION": "Identity", "STORES_BOXES": n % 4 == 0}
    if defines["SCHEDULE"] == "OneStrip":
        assert (batch, sizes, m <= defines["CLUSTER_ROWS"]) == (1, None, True)
        gemm["SCHEDULE"] = "Dense"
    rest = wide_result, None, None, sizes, offsets, None, *numbers
    [y] = _replay_gemm(defines | gemm, x, SimpleNamespace(buffer=w), *rest)
    if defines["HAS_BIAS"]:
        y += bias[np.arange(batch) * b_step, None].astype("float32")
    return [getattr(jax.nn, defines["ACTIVATION"].lower())(y).astype(result.dtype)]


def _sums(defines, a, b, m, n, k, sizes=None, groups=1, first_column=0):
    """Gives the f32 sums of the GEMM's core."""
    b = _lengthened(flipped(b.buffer, defines["B_ALONG_K"]), 2, n)
    b = b[:, :k, first_column : first_column + n]
    ends = jnp.array([m]) if sizes is None else jnp.cumsum(jnp.clip(sizes, 0, m))
    is_member = (jnp.arange(m)[:, None] >= ends[None]).sum(1)[None] == jnp.arange(groups)[:, None]
    every = a[:, :m, :k].astype("float32") @ b.astype("float32")
    return jnp.where(is_member[..., None], every, 0).sum(0)


def _replay_hidden(defines, a, b, second_b, hidden, *rest):
    sizes, _, m, n, k, groups, pitch, *columns = rest[8:]
    count, dtype = 1 + defines["IS_GATED"], a.dtype
    before, cotangents, biases, sums = (rest[i : i + count] for i in range(0, 8, 2))
    spans = [slice(column, column + n) for column in columns]
    filled = {
        each: jnp.zeros((each.shape[0] if each in sums else m, pitch))
        for each in rest
        if isinstance(each, Out)
    }

    activated = functools.partial(_activated, defines)

    def put(arrays, values, rows=slice(None)):
        for array, span, value in zip(arrays, spans, values, strict=False):
            if array is not None:
                filled[array] = filled[array].at[rows, span].set(value)

    if defines["IS_BACKWARD"]:
        given = _sums(defines, a, b, m, n, k, sizes, groups).astype(dtype).astype("float32")
        pairs = zip(before, spans, strict=False)
        values = [_array_in(x).reshape(m, pitch)[:, span].astype("float32") for x, span in pairs]
        results = jax.vjp(activated, *values)[1](given)
        put(cotangents, results)
        put(sums, [each.sum(0) for each in results], 0)
    else:
        values = []
        for matrix, bias, span in zip((b, second_b), biases, spans, strict=False):
            value = _sums(defines, a, matrix, m, n, k, sizes, groups, span.start).astype(dtype)
            values.append(
                (value if bias is None else value + _array_in(bias)[None, span]).astype("float32")
            )
        put(before, values)
        filled = {hidden: activated(*values), **filled}
    return [x.reshape(out.shape).astype(out.dtype) for out, x in filled.items() if not out.scratch]


def _replay_exponentials(defines, a, b, statistics, picked, *rest):
    *kept, bias, shift, labels, words, is_needed, cap, m, n, k = rest
    logits = _sums(defines, a, b, m, n, k) + (0 if bias is None else bias[None])
    logits = cap * jnp.tanh(logits / cap) if defines["HAS_CAP"] else logits
    is_label = np.arange(n)[None] == labels[:, None]
    others = jnp.where(is_label | (np.arange(n)[None] >= words), -np.inf, logits)
    powers = jnp.exp(others - shift[:, None])
    assert statistics.shape == (math.ceil(n / defines["TILE_N"]), m, 2)
    both = jnp.stack([powers.sum(1) / statistics.shape[0], others.max(1)], -1)
    # The kernel leaves alone the picked logit of a token that has no label.
    chosen = jnp.where(labels < 0, np.nan, jnp.where(is_label, logits, 0).sum(1))
    slope = jnp.maximum(1 - (logits / cap) ** 2, 0) if defines["HAS_CAP"] else 1
    results = [
        jnp.broadcast_to(both, statistics.shape),
        chosen,
        (powers * slope).astype(a.dtype)[None],
    ]
    pairs = zip((statistics, picked, *kept[:1]), results, strict=False)
    return [x if is_needed is None else jnp.where(is_needed, x, out.aliases) for out, x in pairs]


def _replay_norm(defines, x, dy, addend, extra, mask, *rest):
    """The sums of all slabs travel in the first, as moments or as sums."""
    *by_channel, slabs_in, slabs_out, y, extra_result, first, second, third = rest[:15]
    new_mean, new_variance, rows, channels, _, count, epsilon, *weights = rest[15:]
    if addend is not None:
        dy = _array_in(dy) + _array_in(addend)
    outs = [each for each in rest if isinstance(each, Out)]
    columns, size = defines["TILE"] * defines["EXTENT"] * defines["FOLD"], defines["GROUP_SIZE"]
    assert defines["IS_LONG"] or columns % defines["PACK"] == 0
    shape = -1, rows * defines["FOLD"], channels, defines["EXTENT"]
    scale, bias, mean, spread, shift, slope, old_mean, old_variance = (
        None if each is None else each.reshape(-1, 1, channels, 1) for each in by_channel
    )
    is_backward, kind, extra = defines["IS_BACKWARD"], defines["EXTRA"], _array_in(extra)
    if is_backward and kind == "kBits":
        extra = jnp.unpackbits(extra.ravel(), bitorder="little")
    x, dy, extra = (
        None if each is None else _array_in(each).reshape(shape).astype("float32")
        for each in (x, dy, extra)
    )
    mask = (
        True
        if mask is None
        else mask.reshape(*shape[:2], channels if defines["MASKS_ELEMENTS"] else 1, shape[3])
    )
    activation = getattr(jax.nn, defines["ACTIVATION"][1:].lower())

    def total(values):
        return jnp.where(mask | is_backward, values, 0).sum((1, 3), keepdims=True)

    def in_groups(values):
        return values.reshape(-1, size).mean(1).repeat(size).reshape(values.shape)

    sums, residual = (
        None,
        extra if kind == "kResidual" or (not is_backward and extra is not None) else 0,
    )
    if is_backward and x is not None:
        distance = jnp.where(mask | jnp.isfinite((x - mean) * spread), x - mean, 0)
        before = distance * (scale * spread) + bias + residual
        before = extra if kind in ("kBits", "kResult") else before
        active = jax.vjp(activation, jnp.where(mask | jnp.isfinite(before), before, 0))[1](dy)[0]
        sums = [total(active), total(active * distance)]
    elif defines["SOURCE"] == "kElements":
        number = total(jnp.ones_like(x))
        guess = total(x) / jnp.maximum(number, 1)
        guess += total(x - guess) / jnp.maximum(number, 1)
        sums = [number, guess, total((x - guess) ** 2) / jnp.maximum(number, 1), number]
    if slabs_in is not None:
        sums = [each.reshape(-1, 1, channels, 1) for each in _array_in(slabs_in)[:, 0].T]
    found = {}
    if slabs_out is not None:
        found[slabs_out] = jnp.broadcast_to(
            jnp.stack(sums, -1).reshape(-1, 1, len(sums)), slabs_out.shape
        )
        if addend is not None:
            found[extra_result] = active
    elif is_backward:
        if shift is None:
            found |= {first: sums[1] * spread, second: sums[0]}
            terms = scale * spread * sums[0], scale * spread * found[first] * spread
            shift, slope = (-in_groups(each) * size / count for each in terms)
        if y is not None:
            dx = active * (scale * spread) + jnp.where(mask, shift + slope * distance, 0)
            found |= {y: dx, extra_result: active}
    else:
        if mean is None:
            mean = in_groups(sums[1])
            spread = in_groups(sums[2] + (sums[1] - mean) ** 2)
        inverse = lax.rsqrt(spread + epsilon)
        found |= {first: mean, second: spread, third: sums[0] if y is None else inverse}
        if new_mean is not None:
            found[new_mean] = weights[0] * old_mean + weights[1] * mean
            found[new_variance] = weights[0] * old_variance + weights[2] * spread
        if y is not None:
            before = (x - mean) * (scale * inverse) + bias + residual
            found[y] = activation(before)
            found[extra_result] = jnp.packbits(before.ravel() > 0, bitorder="little")
    return [found[each].reshape(each.shape).astype(each.dtype) for each in outs]


_KERNELS = {
    "ltblas_norm": _replay_norm,
    "ltblas_scaled_hidden": _replay_scaled_hidden,
    "ltblas_quantize_tokens": _replay_quantize_tokens,
    "ltblas_sparse": _replay_sparse,
    "ltblas_hidden": _replay_hidden,
    "ltblas_exponentials": _replay_exponentials,
    "ltblas_cholesky": _replay_cholesky,
    "ltblas_solve": _replay_solve,
    "ltblas_lu": lambda defines, a, *_: list(lax.linalg.lu(_stacked(defines, "A", a))),
    "ltblas_determinant": _replay_determinant,
    "ltblas_inverse": _replay_adjugate,
    "ltblas_eigh": _replay_eigh,
    "ltblas_svd": _replay_svd,
    "ltblas_small_product": _replay_small_product,
    "ltblas_gemm": _replay_gemm,
    "ltblas_few_rows": _replay_weight_only,
    "ltblas_many_rows": _replay_weight_only,
}


def _array_in(argument):
    return argument.array if isinstance(argument, In) else getattr(argument, "buffer", argument)


def replay_launch(kernel, listed, first, *arguments, **how):
    call = kernel.describe(first, *arguments, **how)
    if first is None:
        # Such a stage only merges sums, and the stage that made them was listed.
        listed = lambda _, x: x  # noqa: E731
    first = listed(kernel.name, _array_in(first))
    results = _KERNELS[kernel.name](how.get("defines"), first, *arguments)
    expected = [(x.shape, x.dtype) for x in call.results if not x.scratch]
    assert [(x.shape, x.dtype) for x in results] == expected
    return results
