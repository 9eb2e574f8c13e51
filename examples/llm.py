"""Generates with, scores, quantises and fine-tunes a Llama- or Qwen-style language model."""

import argparse
import dataclasses
import functools
import itertools
import json
import pickle
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from inputs import InputError, check_writable, exit_on_bad_input, read_text, reading, the_extra

import jax_ltblas as lt

with the_extra():
    import huggingface_hub
    import optax
    from checkpoint import Checkpoint
    from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("text.txt")
JOBS = {"generate": "continue a prompt", "perplexity": "score a text", "finetune": "learn a text"}
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# Each format has a type, and the block of a weight [N, K] that shares a scale.
FORMATS = {
    "int8": (jnp.int8, (1, None)),
    "fp8": (jnp.float8_e4m3fn, (1, None)),
    "int4": (jnp.int4, (1, 128)),
    "mxfp4": (jnp.float4_e2m1fn, (1, 32)),
    "nvfp4": (jnp.float4_e2m1fn, (1, 16)),
}
IGNORED = -100

Weights = dict[str, Any]


class Config(NamedTuple):
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]
    experts_per_token: int
    normalizes_gates: bool
    stop_tokens: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """Weights keep the checkpoint's names and PyTorch's order, [N, K]."""

    config: Config = dataclasses.field(metadata={"static": True})
    embedding: Any
    # Only layers that are alike can share a scan, so each run of them is a stack. Most have one.
    stacks: list[Weights]
    norm: jax.Array
    untied_head: Any
    # The name or folder that it was loaded from, which has its tokenizer.
    source: str = dataclasses.field(default=MODEL, metadata={"static": True})

    @property
    def head(self) -> Any:
        return (self.embedding if self.untied_head is None else self.untied_head).T


def read_config(settings: dict[str, Any]) -> Config:
    """Refuses the variants whose weights would load, and then give wrong results."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
    for name, value, supported in [
        ("model_type", settings.get("model_type"), FAMILIES),
        ("hidden_act", settings.get("hidden_act", "silu"), ("silu",)),
        ("mlp_bias", settings.get("mlp_bias", False), (False,)),
        ("rope_type", rope_type, ("default", "llama3")),
        ("sliding_window", window, (None,)),
    ]:
        if value not in supported:
            raise InputError(f"the model has {name}={value!r}, but this needs one of {supported}")

    size = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000))
    frequencies = theta ** (-np.arange(0, size, 2) / size)
    if rope_type == "llama3":
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        bounds = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, bounds, (1 / rope["factor"], 1))
    stop = settings.get("eos_token_id")
    return Config(
        head_size=size,
        epsilon=settings["rms_norm_eps"],
        frequencies=tuple(frequencies.tolist()),
        experts_per_token=settings.get("num_experts_per_tok", 0),
        normalizes_gates=settings.get("norm_topk_prob", settings["model_type"] == "mixtral"),
        stop_tokens=() if stop is None else tuple(np.ravel(stop).tolist()),
    )


def stack(trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def read_layer(tensors: Mapping[str, Any], prefix: str) -> Weights:
    """Gives the tensors under `prefix`, with the experts stacked as [E, N, K]."""
    layer: Weights = {}
    experts: dict[str, Weights] = {}
    for key in [key for key in tensors if key.startswith(prefix)]:
        parts = key.removeprefix(prefix).removesuffix(".weight").split(".")
        name = ".".join(MIXTRAL_NAMES.get(part, part) for part in parts)
        if match := re.fullmatch(r"mlp\.experts\.(\d+)\.(\w+)", name):
            experts.setdefault(f"mlp.{match[2]}", {})[match[1]] = tensors[key]
        elif name.startswith("mlp.experts."):
            raise InputError(f"{key} holds all the experts, but this needs a tensor for each")
        else:
            layer[name] = tensors[key]
    if not layer:
        raise InputError(f"the model has no tensors named {prefix}*")
    for name, weights in experts.items():
        layer[name] = stack([weights[str(index)] for index in range(len(layer["mlp.gate"]))])
    return layer


def load(name_or_folder: str, dtype: Any = jnp.bfloat16) -> Model:
    """Dense weights take `dtype`, and quantised ones stay as they are stored."""

    def cast(tree: Any) -> Any:
        return jax.tree.map(
            lambda w: w if is_quantized(w) else w.astype(dtype), tree, is_leaf=is_quantized
        )

    def form(layer: Weights) -> Any:
        return jax.tree.structure(layer), [(x.shape, x.dtype) for x in jax.tree.leaves(layer)]

    with reading(name_or_folder):
        settings = json.loads(read_text(Checkpoint(name_or_folder).file("config.json")))
        config, folder = read_config(settings), name_or_folder
        if not Path(folder).is_dir():
            files = ["*.json", "model*.safetensors"]
            folder = huggingface_hub.snapshot_download(name_or_folder, allow_patterns=files)
        tensors = lt.load_safetensors(folder)
        count = settings["num_hidden_layers"]
        layers = (cast(read_layer(tensors, f"model.layers.{index}.")) for index in range(count))
        return Model(
            config,
            cast(tensors["model.embed_tokens.weight"]),
            [stack(run) for _, run in itertools.groupby(layers, form)],
            cast(tensors["model.norm.weight"]),
            None if settings.get("tie_word_embeddings") else cast(tensors["lm_head.weight"]),
            str(Path(folder).resolve()) if folder == name_or_folder else name_or_folder,
        )


def is_quantized(w: Any) -> bool:
    return isinstance(w, lt.Quantized)


def quantize(model: Model, name: str) -> Model:
    """Rounds the layers' dense projections. Embeddings, the head and routers stay as they are."""
    dtype, block = FORMATS[name]
    rounded = jax.jit(lambda w: lt.quantize(w, dtype, block, contracting_axis=-1))
    stacks = [
        {k: rounded(w) if k.endswith("_proj") and not is_quantized(w) else w for k, w in s.items()}
        for s in model.stacks
    ]
    return dataclasses.replace(model, stacks=stacks)


def save(model: Model, path: Path) -> None:
    # The file names no class of this script, so any program that has the package can read it.
    with (partial := path.with_name(f"{path.name}.partial")).open("wb") as file:
        pickle.dump(vars(model) | {"config": tuple(model.config)}, file)
    partial.replace(path)


def restore(path: Path) -> Model:
    """A pickle can run code, so restore only files that you trust."""
    with reading(f"{path} as a file from --save"), path.open("rb") as file:
        fields = pickle.load(file)
        return Model(**fields | {"config": Config(*fields["config"])})


def rms_norm(config: Config, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.epsilon)
    return wide.astype(x.dtype) * scale


def rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None, None] * jnp.array(config.frequencies, jnp.float32)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def project(layer: Weights, name: str, x: jax.Array) -> jax.Array:
    y = lt.linear(x, layer[name].T, layer.get(f"{name}.bias"))
    if f"{name}.lora" in layer:
        a, b = layer[f"{name}.lora"]
        y += x @ a.astype(x.dtype) @ b.astype(x.dtype)
    return y


def attention(
    config: Config, layer: Weights, x: jax.Array, start: Any, cache: Any, index: jax.Array
) -> tuple[jax.Array, Any]:
    positions = start + jnp.arange(x.shape[1])

    def heads(name: str) -> jax.Array:
        y = project(layer, f"self_attn.{name}_proj", x).reshape(*x.shape[:2], -1, config.head_size)
        scale = layer.get(f"self_attn.{name}_norm")
        return y if scale is None else rms_norm(config, y, scale)

    q, k = rotate(config, heads("q"), positions), rotate(config, heads("k"), positions)
    v = heads("v")
    if cache is not None:
        new = jnp.stack([k, v])[None]
        cache = jax.lax.dynamic_update_slice(cache, new, (index, 0, 0, start, 0, 0))
        k, v = cache[index]
    y = jax.nn.dot_product_attention(q, k, v, mask=positions[:, None] >= jnp.arange(k.shape[1]))
    return project(layer, "self_attn.o_proj", y.reshape(*x.shape[:2], -1)), cache


def feed_forward(config: Config, layer: Weights, x: jax.Array) -> jax.Array:
    gate, up, down = (layer[f"mlp.{name}_proj"].mT for name in ("gate", "up", "down"))
    if "mlp.gate" not in layer:
        return lt.mlp(x, up, down, w_gate=gate, activation="silu")
    scores = lt.linear(x, layer["mlp.gate"].T, preferred_element_type=jnp.float32)
    gates, experts = jax.lax.top_k(jax.nn.softmax(scores), config.experts_per_token)
    if config.normalizes_gates:
        gates /= gates.sum(-1, keepdims=True)
    return lt.moe(x, experts, gates.astype(x.dtype), up, down, w_gate=gate)


def forward(model: Model, tokens: Any, start: Any = 0, cache: Any = None) -> tuple[jax.Array, Any]:
    """Gives the last hidden states of `tokens[B, T]`, and the cache with them from `start` on."""
    config = model.config

    # The scan carries the whole cache, so that XLA updates it in place.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(carry: Any, layer: Weights) -> tuple[Any, None]:
        x, cache, index = carry
        normed = rms_norm(config, x, layer["input_layernorm"])
        y, cache = attention(config, layer, normed, start, cache, index)
        x += y
        x += feed_forward(config, layer, rms_norm(config, x, layer["post_attention_layernorm"]))
        return (x, cache, index + 1), None

    carry = model.embedding[tokens].astype(model.norm.dtype), cache, 0
    for layers in model.stacks:
        carry, _ = jax.lax.scan(block, carry, layers)
    return rms_norm(config, carry[0], model.norm), carry[1]


def logits(model: Model, hidden: jax.Array) -> jax.Array:
    return lt.linear(hidden, model.head, preferred_element_type=jnp.float32)


@functools.partial(jax.jit, static_argnames="count")
def _generate(model: Model, prompt: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    size, stop_tokens = model.config.head_size, jnp.array(model.config.stop_tokens, int)
    depth = sum(len(layers["input_layernorm"]) for layers in model.stacks)
    heads = model.stacks[0]["self_attn.k_proj"].shape[1] // size
    # On a CPU, JAX 0.12.1 aborts in compiling for some very short caches.
    length = max(len(prompt) + count, 32)
    cache = jnp.zeros((depth, 2, 1, length, heads, size), model.norm.dtype)

    def extend(new: jax.Array, tokens: jax.Array, end: Any, cache: jax.Array) -> Any:
        hidden, cache = forward(model, new[None], end - len(new), cache)
        return tokens.at[end].set(logits(model, hidden[:, -1]).argmax()), end + 1, cache

    def is_unfinished(state: Any) -> jax.Array:
        tokens, end, _ = state
        return (end < len(tokens)) & (tokens[end - 1] != stop_tokens).all()

    def step(state: Any) -> Any:
        tokens, end, _ = state
        return extend(tokens[end - 1][None], *state)

    state = extend(prompt, jnp.pad(prompt, (0, count)), len(prompt), cache)
    return jax.lax.while_loop(is_unfinished, step, state)[:2]


def generate(model: Model, prompt: list[int], count: int) -> list[int]:
    """Gives the next `count` tokens, chosen greedily, or those up to and with a stop token."""
    tokens, end = jax.device_get(_generate(model, np.array(prompt), count))
    return tokens[len(prompt) : end].tolist()


def windows(tokens: list[int], length: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Cuts a text into rows of inputs and of labels. The loss ignores the last row's padding."""
    length = min(length, len(tokens) - 1)
    padding = 0, -(len(tokens) - 1) % length
    labels = np.pad(tokens[1:], padding, constant_values=IGNORED)
    return np.pad(tokens[:-1], padding).reshape(-1, 1, length), labels.reshape(-1, 1, length)


@jax.jit
def loss(model: Model, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    hidden, _ = forward(model, inputs)
    return lt.linear_cross_entropy(hidden, model.head, labels, ignore_index=IGNORED)


def perplexity(model: Model, tokens: list[int]) -> float:
    inputs, labels = windows(tokens)
    losses = [loss(model, *row) for row in zip(inputs, labels, strict=True)]
    return float(np.exp(np.average(losses, weights=(labels != IGNORED).sum((1, 2)))))


def new_adapters(layers: Weights, rank: int, key: jax.Array) -> Weights:
    """The second factors are zero, so that training starts from the model as it is."""
    adapters = {}
    for name, subkey in zip("qkvo", jax.random.split(key, 4), strict=True):
        depth, n, k = layers[f"self_attn.{name}_proj"].shape
        new = jax.random.normal(subkey, (depth, k, rank)) / k**0.5, jnp.zeros((depth, rank, n))
        adapters[f"self_attn.{name}_proj.lora"] = layers.get(f"self_attn.{name}_proj.lora", new)
    return adapters


def with_adapters(model: Model, adapters: list[Weights]) -> Model:
    stacks = [layers | more for layers, more in zip(model.stacks, adapters, strict=True)]
    return dataclasses.replace(model, stacks=stacks)


def finetune(
    model: Model, tokens: list[int], rank: int = 8, rate: float = 1e-3
) -> Iterator[tuple[Model, jax.Array]]:
    """Trains LoRA adapters on attention, and yields the model and the loss at each step."""
    optimizer = optax.adam(rate)

    # Only the adapters are differentiated, since a Quantized is frozen.
    @jax.jit
    def step(model: Model, adapters: Any, state: Any, row: Any) -> Any:
        value, grads = jax.value_and_grad(lambda a: loss(with_adapters(model, a), *row))(adapters)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(adapters, updates), state, value

    adapters = [new_adapters(s, rank, jax.random.key(i)) for i, s in enumerate(model.stacks)]
    state = optimizer.init(adapters)
    for row in itertools.cycle(zip(*windows(tokens), strict=True)):
        adapters, state, value = step(model, adapters, state, row)
        yield with_adapters(model, adapters), value


def load_tokenizer(name_or_folder: str) -> Any:
    path = Checkpoint(name_or_folder).file("tokenizer.json")
    with reading(path):
        tokenizer = Tokenizer.from_file(str(path))
        # From version 1, only a compiled one encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode(tokenizer: Any, model: Model, text: str, name: str, least: int) -> list[int]:
    with reading(name):
        tokens = list(tokenizer.encode(text).ids)
    if len(tokens) < least:
        raise InputError(f"{name} has {len(tokens)} tokens, but needs at least {least}")
    # JAX would clamp the index, and say nothing.
    if max(tokens) >= model.embedding.shape[0]:
        raise InputError(f"{name} has token {max(tokens)}, beyond the model's vocabulary")
    return tokens


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    for name, purpose in JOBS.items():
        add = jobs.add_parser(name, help=purpose).add_argument
        add("--model", metavar="NAME_OR_FOLDER", help=f"{MODEL}, or that of --restore")
        add("--format", choices=FORMATS, help="quantise the layers' weights first")
        add("--save", type=Path, metavar="FILE", help="write the model after the job")
        add("--restore", type=Path, metavar="FILE", help="a trusted file from --save")
        if name == "generate":
            add("--prompt", default="The best way to learn a language is")
            add("--tokens", type=int, default=64, help="how many to generate")
        else:
            add("--text", type=Path, default=TEXT, metavar="FILE", help="in UTF-8")
        if name == "finetune":
            add("--steps", type=int, default=20, help="how many to train for")
    arguments = parser.parse_args(argv)
    if any(vars(arguments).get(count, 1) < 1 for count in ("tokens", "steps")):
        raise InputError("--tokens and --steps must be at least 1")
    if arguments.save:
        check_writable(arguments.save)
    return arguments


@exit_on_bad_input()
def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    text = arguments.prompt if arguments.job == "generate" else read_text(arguments.text)
    model = restore(arguments.restore) if arguments.restore else load(arguments.model or MODEL)
    tokenizer = load_tokenizer(arguments.model or model.source)
    is_dense = not any(map(is_quantized, jax.tree.leaves(model, is_quantized)))
    if arguments.format and not is_dense:
        raise InputError("--format needs a dense model, but this one is quantised already")
    name = arguments.format or ("int4" if is_dense and arguments.job == "finetune" else None)
    if name:
        model, is_dense = quantize(model, name), False

    if arguments.job == "generate":
        prompt = encode(tokenizer, model, text, "the prompt", least=1)
        # The first call compiles, so the second is the one to time.
        generate(model, prompt, arguments.tokens)
        start = time.perf_counter()
        new = generate(model, prompt, arguments.tokens)
        speed = len(new) / (time.perf_counter() - start)
        print(f"{tokenizer.decode(prompt + new)}\n\n{len(new)} tokens, {speed:.1f} a second")
    else:
        tokens = encode(tokenizer, model, text, str(arguments.text), least=2)
        print(f"Perplexity on {len(tokens)} tokens")
        print(f"  {'bf16' if is_dense else name or 'stored':<8}{perplexity(model, tokens):9.2f}")
        for other in FORMATS if is_dense else ():
            print(f"  {other:<8}{perplexity(quantize(model, other), tokens):9.2f}")
    if arguments.job == "finetune":
        steps = finetune(model, tokens)
        for index in range(arguments.steps):
            model, value = next(steps)
            print(f"Step {index + 1}: loss {value:.3f}")
        print(f"Perplexity with the adapters, on the same text: {perplexity(model, tokens):.2f}")
    if arguments.save:
        save(model, arguments.save)


if __name__ == "__main__":
    main()
