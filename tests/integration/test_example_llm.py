"""The language model example, on small random checkpoints and on a pretrained one."""

import itertools
import json
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import llm
import numpy as np
import pytest
from safetensors.numpy import save_file

import jax_ltblas as lt

from support.numbers import assert_close, relative_error, wide
from support.ways import cpu, library_calls

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "tie_word_embeddings": True,
}
# With more than ten experts, the order of their names is not that of their numbers.
EXPERTS = CONFIG | {
    "model_type": "qwen3_moe",
    "head_dim": 32,
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
CONFIGS = {
    "dense": CONFIG,
    "mixed": EXPERTS | {"mlp_only_layers": [0]},
    "awq": EXPERTS | {"quantization_config": AWQ},
}
WORDS = 101
TOKENS = np.random.default_rng(0).integers(WORDS, size=24).tolist()


def random_tensors(config):
    size, rng = config.get("head_dim", 16), np.random.default_rng(0)
    shapes = {"model.embed_tokens": (WORDS, 64), "model.norm": (64,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = WORDS, 64
    for index in range(2):
        layer = {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
        layer |= {"self_attn.q_proj": (4 * size, 64), "self_attn.o_proj": (64, 4 * size)}
        layer |= {f"self_attn.{name}_proj": (2 * size, 64) for name in "kv"}
        mlps = ["mlp"]
        if "num_experts" in config:
            layer |= {f"self_attn.{name}_norm": (size,) for name in "qk"}
            if index not in config.get("mlp_only_layers", ()):
                layer["mlp.gate"] = 12, 64
                mlps = [f"mlp.experts.{expert}" for expert in range(12)]
        for mlp in mlps:
            layer |= {f"{mlp}.{name}_proj": (96, 64) for name in ("gate", "up")}
            layer[f"{mlp}.down_proj"] = 64, 96
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    tensors = {f"{name}.weight": rng.normal(len(s) == 1, 0.125, s) for name, s in shapes.items()}
    if config["model_type"] == "llama":
        tensors |= {f"model.layers.{i}.self_attn.v_proj.bias": rng.normal(0, 1, 32) for i in (0, 1)}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def in_awq(tensors):
    """Gives the tensors to store, and the dense ones that they mean."""

    def packed(codes):
        fields = codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (fields << 4 * np.arange(8)).sum(-1).astype(np.int32, order="C")

    stored, meant, rng = dict(tensors), dict(tensors), np.random.default_rng(1)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        (n, k), stem = stored.pop(name).shape, name.removesuffix("weight")
        codes, zeros = rng.integers(16, size=(k, n)), rng.integers(7, 9, size=(k // 32, n))
        scales = rng.uniform(0.02, 0.03, zeros.shape).astype(np.float16)
        stored |= {f"{stem}qweight": packed(codes), f"{stem}qzeros": packed(zeros)}
        stored[f"{stem}scales"] = scales
        meant[name] = ((codes - zeros.repeat(32, 0)) * wide(scales).repeat(32, 0)).T
    return stored, meant


def write(folder, config):
    stored = meant = random_tensors(config)
    if "quantization_config" in config:
        stored, meant = in_awq(stored)
    # The last word is one more than the model has.
    vocabulary = {f"w{token}": token for token in range(WORDS + 1)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "text.txt").write_text(" ".join(f"w{token}" for token in TOKENS))
    save_file(stored, folder / "model.safetensors")
    return str(folder), meant


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's folder, and its dense tensors."""
    return {name: write(tmp_path_factory.mktemp(name), config) for name, config in CONFIGS.items()}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with cpu():
        yield


def reference_logits(tensors, tokens):
    """In float64, a head and an expert at a time."""

    def linear(x, name):
        return x @ wide(tensors[f"{name}.weight"]).T + tensors.get(f"{name}.bias", 0)

    def norm(x, name):
        if f"{name}.weight" not in tensors:
            return x
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def rotated(x):
        half = x.shape[1] // 2
        angles = np.outer(np.arange(len(x)), 100 ** (-np.arange(half) / half))
        turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    def softmax(x):
        return np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True))

    def attention(x, name):
        q = np.hsplit(linear(x, f"{name}.q_proj"), 4)
        k, v = (np.hsplit(linear(x, f"{name}.{each}_proj"), 2) for each in "kv")
        q = [rotated(norm(head, f"{name}.q_norm")) for head in q]
        k = [rotated(norm(head, f"{name}.k_norm")) / np.sqrt(head.shape[1]) for head in k]
        future = np.triu(np.full((len(x), len(x)), -np.inf), 1)
        heads = [softmax(q[h] @ k[h // 2].T + future) @ v[h // 2] for h in range(4)]
        return linear(np.hstack(heads), f"{name}.o_proj")

    def mlp(x, name):
        if f"{name}.gate.weight" in tensors:
            scores = linear(x, f"{name}.gate")
            gates = softmax(np.where(scores >= np.sort(scores)[:, [-2]], scores, -np.inf))
            return sum(gates[:, [e]] * mlp(x, f"{name}.experts.{e}") for e in range(12))
        gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
        return linear(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

    x = wide(tensors["model.embed_tokens.weight"][tokens])
    for layer in ("model.layers.0", "model.layers.1"):
        x += attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x += mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
    return linear(norm(x, "model.norm"), head)


def reference_losses(tensors, tokens):
    logits = reference_logits(tensors, tokens[:-1])
    return np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), tokens[1:]]


@jax.jit
def logits(model):
    return llm.logits(model, llm.forward(model, np.array([TOKENS]))[0])[0]


def run_script(job, folder, *arguments):
    text = [] if job == "generate" else ["--text", f"{folder}/text.txt"]
    llm.main([job, "--model", str(folder), *text, *map(str, arguments)])


def table(output):
    return {name: float(value) for name, value in re.findall(r"^  (\w+) +(\S+)$", output, re.M)}


@pytest.mark.parametrize("name", CONFIGS)
def test_f32_logits(name, models):
    folder, tensors = models[name]
    model = llm.load(folder, jnp.float32)
    assert len(model.stacks) == (2 if name == "mixed" else 1)
    assert llm.is_quantized(model.stacks[-1]["mlp.up_proj"]) == (name == "awq")
    assert_close(logits(model), reference_logits(tensors, TOKENS), 1e-5)


def test_generation_with_a_cache_equals_generation_without(models):
    (folder, tensors), expected = models["mixed"], TOKENS[:5]
    for _ in range(9):
        expected.append(reference_logits(tensors, expected)[-1].argmax())
    expected, model = expected[5:], llm.load(folder, jnp.float32)
    assert llm.generate(model, TOKENS[:5], 9) == expected
    config = model.config._replace(stop_tokens=(WORDS, int(expected[4])))
    stopped = llm.generate(llm.Model(**vars(model) | {"config": config}), TOKENS[:5], 9)
    assert stopped == expected[: expected.index(expected[4]) + 1]


def test_perplexity_counts_each_token_of_a_long_text_once(models):
    (folder, tensors), tokens = models["dense"], TOKENS * 12
    losses = [*reference_losses(tensors, tokens[:257]), *reference_losses(tensors, tokens[256:])]
    actual = llm.perplexity(llm.load(folder, jnp.float32), tokens)
    assert actual == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


@pytest.mark.parametrize("name", llm.FORMATS)
def test_each_format_is_as_accurate_as_its_type_and_is_restored(name, models, tmp_path):
    folder, tensors = models["dense"]
    model = llm.quantize(llm.load(folder), name)
    types = [w.dtype for w in model.stacks[0].values() if llm.is_quantized(w)]
    assert types == [llm.FORMATS[name][0]] * 7
    least, most = {"int8": (0.005, 0.03), "fp8": (0.03, 0.1)}.get(name, (0.1, 0.35))
    assert least < relative_error(logits(model), reference_logits(tensors, TOKENS)) < most
    llm.save(model, tmp_path / "saved")
    assert_close(logits(llm.restore(tmp_path / "saved")), logits(model), 0)


def test_finetuning_lowers_the_loss_and_changes_only_the_adapters(models):
    folder, tensors = models["awq"]
    model = llm.load(folder)
    steps = list(itertools.islice(llm.finetune(model, TOKENS, rate=1e-2), 10))
    (_, first), (tuned, last) = steps[0], steps[-1]
    assert first == pytest.approx(reference_losses(tensors, TOKENS).mean(), rel=0.02)
    assert last < 0.7 * first
    frozen = {name: w for name, w in tuned.stacks[0].items() if not name.endswith(".lora")}
    assert jax.tree.all(jax.tree.map(np.array_equal, frozen, model.stacks[0]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "format_name"),
    [("dense", None), ("dense", "int4"), ("mixed", None), ("mixed", "nvfp4"), ("awq", None)],
)
@pytest.mark.every_case
def test_every_job_on_a_gpu(name, format_name, models):
    model = llm.load(models[name][0])
    model = jax.device_get(llm.quantize(model, format_name) if format_name else model)
    expected, before = llm.perplexity(model, TOKENS), library_calls()
    with jax.default_device(jax.devices()[0]), lt.options(deterministic=True):
        assert llm.perplexity(model, TOKENS) == pytest.approx(expected, rel=0.03)
        assert len(llm.generate(model, TOKENS[:4], 4)) == 4
        first, *_, last = (loss for _, loss in itertools.islice(llm.finetune(model, TOKENS), 8))
        assert last < first
    assert library_calls() > before


def test_script_reports_perplexity_in_each_format(models, capsys):
    folder, tensors = models["dense"]
    run_script("perplexity", folder)
    found, expected = (
        table(capsys.readouterr().out),
        np.exp(reference_losses(tensors, TOKENS).mean()),
    )
    assert found["bf16"] == pytest.approx(expected, rel=0.02)
    assert found == pytest.approx(dict.fromkeys(["bf16", *llm.FORMATS], expected), rel=0.25)
    assert len(set(found.values())) == len(found)


def test_script_finetunes_saves_and_restores(models, tmp_path, capsys):
    folder, file = models["dense"][0], tmp_path / "tuned"
    run_script("finetune", folder, "--steps", 5, "--save", file)
    output = capsys.readouterr().out
    after = float(output.split()[-1])
    assert after < table(output)["int4"]
    run_script("perplexity", folder, "--restore", file)
    assert table(capsys.readouterr().out) == {"stored": after}
    run_script("generate", folder, "--restore", file, "--prompt", "w3 w1", "--tokens", 4)
    text, _, speed = capsys.readouterr().out.splitlines()
    expected = [3, 1, *llm.generate(llm.restore(file), [3, 1], 4)]
    assert list(map(int, re.findall(r"\d+", text))) == expected
    assert re.fullmatch(r"4 tokens, [\d.]+ a second", speed)


@pytest.mark.parametrize(
    ("job", "option"),
    [("generate", "--text"), ("perplexity", "--prompt"), ("finetune", "--tokens")],
)
@pytest.mark.every_case
def test_an_option_of_another_job_is_refused(job, option, capsys):
    with pytest.raises(SystemExit):
        llm.parse([job, option, "1"])
    assert f"unrecognized arguments: {option}" in capsys.readouterr().err


def test_a_restored_model_finds_its_own_tokenizer(models, tmp_path, monkeypatch, capsys):
    folder, file = Path(models["dense"][0]), tmp_path / "saved"
    job = ["generate", "--prompt", "w3 w1", "--tokens", "2"]
    monkeypatch.chdir(folder.parent)
    llm.main([*job, "--model", folder.name, "--save", str(file)])
    expected = capsys.readouterr().out.splitlines()[0]
    monkeypatch.chdir(tmp_path)
    llm.main([*job, "--restore", str(file)])
    assert capsys.readouterr().out.splitlines()[0] == expected


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"model_type": "gemma"}, [], "model_type='gemma'"),
        ({"rope_scaling": {"type": "yarn"}}, [], "rope_type='yarn'"),
        ({"sliding_window": 8}, [], "sliding_window=8"),
        ({"num_hidden_layers": 3}, [], r"no tensors named model\.layers\.2\."),
        ({"quantization_config": AWQ}, ["--format", "int8"], "quantised already"),
        ({}, ["--prompt", ""], "the prompt has 0 tokens"),
        ({}, ["--prompt", f"w{WORDS}"], "beyond the model's vocabulary"),
        ({}, ["--tokens", 0], "at least 1"),
        ({}, ["--restore", "/no/such/file"], "No such file"),
        ({}, ["--save", "/no/such/file"], "a folder that exists"),
        ({}, ["--save", "/proc/file"], "cannot write in /proc"),
        ({}, ["--restore", llm.TEXT], "as a file from --save"),
        ({}, ["--model", llm.TEXT], "is a file, but a model is a folder"),
        ({}, ["--model", "./no/such/folder"], "there is no folder"),
    ],
)
@pytest.mark.every_case
def test_bad_input(change, arguments, message, tmp_path):
    folder, _ = write(tmp_path, CONFIG | change)
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        run_script("generate", folder, *arguments)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.every_case
def test_a_file_that_was_cut_short(name, tmp_path):
    folder, _ = write(tmp_path, CONFIG)
    path = Path(folder, name)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(SystemExit, match=rf"\Aerror: cannot read .*{name}"):
        run_script("generate", folder)


@pytest.mark.parametrize(("script", "module"), [("llm.py", "optax"), ("resnet18.py", "flax")])
@pytest.mark.every_case
def test_a_missing_package_names_the_extra(script, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match='the "examples" extra'):
        runpy.run_path(str(llm.TEXT.with_name(script)))


@pytest.mark.full
def test_pretrained_model_continues_a_list():
    try:
        tokenizer = llm.load_tokenizer(llm.MODEL)
    except llm.InputError as error:
        pytest.skip(str(error))
    prompt = list(tokenizer.encode("Monday, Tuesday, Wednesday,").ids)
    assert tokenizer.decode(llm.generate(llm.load(llm.MODEL), prompt, 3)) == " Thursday, Friday"
