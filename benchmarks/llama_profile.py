"""Prints each kernel's share of the device's time in the benchmark's sparse Llama layer."""

import collections

import jax

from jax_ltblas._bench.llama import LlamaSize, llama_rows
from jax_ltblas._core import jax_internals

CALLS = 20


def main() -> None:
    *_, row = llama_rows(LlamaSize())
    assert row.make_operands
    operands = row.make_operands()
    program = jax.jit(row.ours).lower(*operands).compile()

    def run() -> None:
        jax.block_until_ready([program(*operands) for _ in range(CALLS)])

    run()
    nanoseconds = collections.Counter[str]()
    for plane in jax_internals.profile(run, jax.profiler.ProfileOptions()).planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    nanoseconds[event.name] += event.duration_ns
    for name, time in nanoseconds.most_common():
        print(f"{time / nanoseconds.total():6.1%}{time / CALLS / 1e3:8.1f} µs  {name[:100]}")


if __name__ == "__main__":
    main()
