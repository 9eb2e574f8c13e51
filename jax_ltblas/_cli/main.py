"""Parses the command line."""

import argparse
from collections.abc import Sequence

from jax_ltblas._cli import bench
from jax_ltblas._cli.check import run_check


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ltblas",
        description="With no command, runs a checked product and says what ran it.",
    )
    commands = parser.add_subparsers(dest="command")
    bench_parser = commands.add_parser("bench", help="time XLA and this package side by side")
    bench.add_arguments(bench_parser)
    arguments = parser.parse_args(argv)
    if arguments.command == "bench":
        return bench.run_bench(bench_parser, arguments)
    return run_check()
