"""Generates text with GPT-2, checks lt.accelerate's logits, and measures perplexity in 8 bits."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import Checkpoint
from gpt2_formats import FORMATS, in_format
from gpt2_model import GPT2, Cache, load
from inputs import InputError, exit_on_bad_input, read_text, reading
from tokenizers import Tokenizer

import jax_ltblas as lt

MODEL = "openai-community/gpt2"
TEXT = Path(__file__).with_name("text.txt")


@functools.partial(jax.jit, donate_argnames="cache")
def step(model: GPT2, token: int, position: int, cache: Cache) -> tuple[jax.Array, Cache]:
    logits, cache = lt.accelerate(GPT2.extend)(model, jnp.array([token]), position, cache)
    return logits.argmax(), cache


def generate(model: GPT2, prompt: list[int], count: int, stop: int | None = None) -> list[int]:
    """Greedy. The prompt goes through the same step, so there is one compilation."""
    tokens, length = list(prompt), len(prompt) + count
    cache = model.empty_cache(length)
    for position in range(length - 1):
        best, cache = step(model, tokens[position], position, cache)
        if position + 1 >= len(prompt):
            if best == stop:
                break
            tokens.append(int(best))
    return tokens


@jax.jit
def perplexity(model: GPT2, tokens: jax.Array) -> jax.Array:
    """Of each token but the first, given all those before it."""
    predictions = jax.nn.log_softmax(model.logits(tokens[:-1]))
    return jnp.exp(-predictions[jnp.arange(len(predictions)), tokens[1:]].mean())


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    path = checkpoint.file("tokenizer.json")
    with reading(path):
        tokenizer = Tokenizer.from_file(str(path))
        # From version 1, only a compiled one encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode(tokenizer: Any, model: GPT2, text: str, name: str, least: int) -> list[int]:
    if not text.strip():
        raise InputError(f"{name} is empty")
    # Python keeps an argument's undecodable bytes as surrogates.
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise InputError(f"{name} is not UTF-8 text")
    with reading(name):
        tokens = tokenizer.encode(text).ids
    if not least <= len(tokens) <= len(model.wpe):
        raise InputError(f"{name} must have {least} to {len(model.wpe)} tokens, not {len(tokens)}")
    # JAX would clamp the index, and say nothing.
    if max(tokens) >= len(model.wte):
        raise InputError(f"{name} has token {max(tokens)}, beyond the model's vocabulary")
    return tokens


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, metavar="NAME_OR_FOLDER", help="%(default)s")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--text", type=Path, default=TEXT, metavar="FILE", help="UTF-8, to score")
    return parser.parse_args(argv)


@exit_on_bad_input()
# A GPU would otherwise multiply f32 in TF32, whose rounding would hide a small fault.
@jax.default_matmul_precision("highest")
def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    text = read_text(arguments.text)
    checkpoint = Checkpoint(arguments.model)
    model, tokenizer = load(checkpoint), load_tokenizer(checkpoint)
    tokens = np.array(encode(tokenizer, model, text, str(arguments.text), least=2))
    prompt = encode(tokenizer, model, arguments.prompt, "the prompt", least=1)
    room = len(model.wpe) - len(prompt)
    if not 0 <= arguments.tokens <= room:
        raise InputError(f"--tokens must be from 0 to {room} with this prompt")

    stop = checkpoint.setting("eos_token_id", int, -1)
    print(tokenizer.decode(generate(model, prompt, arguments.tokens, stop)))

    plain = jax.jit(GPT2.logits)(model, tokens)
    accelerated = jax.jit(lt.accelerate(GPT2.logits))(model, tokens)
    print(f"\nLargest logit: {abs(plain).max():.1f}")
    print(f"Largest difference, lt.accelerate against JAX: {abs(accelerated - plain).max():.1e}")

    print(f"\nPerplexity on {len(tokens)} tokens. The 8-bit formats quantise both operands of each")
    print("block's four linear layers; attention and the output head stay in bf16.")
    for name in FORMATS:
        print(f"  {name:<20}{perplexity(in_format(model, name), tokens):9.2f}")


if __name__ == "__main__":
    main()
