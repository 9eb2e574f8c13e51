"""Times the default batch norm against Flax's formula on random shapes, by the device's clock."""

import concurrent.futures
import itertools
import random
from collections.abc import Iterator
from typing import Any

import jax

from jax_ltblas._autotune.samples import OperandSet, drawn_sets, rotation_length, shapes_of
from jax_ltblas._bench.batch_norm import training_row
from jax_ltblas._bench.row import Row

import sweeping

ROUNDS, MAX_SETS = 5, 64
CHANNELS = (3, 16, 24, 32, 48, 64, 80, 100, 128, 160, 192, 256, 320, 512, 640, 960, 1280, 2048)
SIDES = (1, 3, 4, 6, 8, 9, 12, 17, 20, 32, 40, 75)
BATCHES = (8, 16, 32, 64, 96, 256)


def random_rows() -> Iterator[Row]:
    rng = random.Random(0)
    while True:
        batch, side, channels = map(rng.choice, (BATCHES, SIDES, CHANNELS))
        kind, axis = rng.choice(["bf16", "bf16", "f16", "f32"]), rng.choice([1, 3, 3, 3])
        if batch * side * side * channels <= 2**27:
            yield training_row(kind, side, channels, axis, rng.random() < 0.2, batch)


def forward_alone(both_passes: Any) -> sweeping.Program:
    (training,) = both_passes.args
    return lambda dy, mean, var, *operands: training((mean, var), *operands)


def compiled(row: Row, is_forward_alone: bool) -> dict[str, sweeping.Program]:
    programs: dict[str, sweeping.Program] = {}
    for name, both_passes in (("flax", row.baseline), ("ours", row.ours)):
        function = forward_alone(both_passes) if is_forward_alone else both_passes
        programs[name] = jax.jit(function).lower(*shapes_of(row.operands)).compile()
    return programs


def speed_up(row: Row, programs: dict[str, sweeping.Program], drawn: Iterator[OperandSet]) -> float:
    sets = list(itertools.islice(drawn, min(rotation_length(row.operands), MAX_SETS)))
    times = sweeping.device_microseconds(programs, sets, ROUNDS)
    print(f"{row.name:64}{times['flax']:8.1f} µs {times['flax'] / times['ours']:.2f}×")
    return times["flax"] / times["ours"]


def main() -> None:
    rows = random_rows()
    for passes, count in (("both passes", 60), ("forward alone", 20)):
        chosen = list(itertools.islice(rows, count))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            programs = pool.map(compiled, chosen, [passes == "forward alone"] * count)
            operands = pool.map(drawn_sets, [row.operands for row in chosen])
        ratios = map(speed_up, chosen, programs, operands)
        by_name = {f"{i}: {row.name}": next(ratios) for i, row in enumerate(chosen)}
        print(f"{passes}: {sweeping.summary(by_name)}")


if __name__ == "__main__":
    main()
