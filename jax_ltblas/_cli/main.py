"""Parses the command line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from jax_ltblas._cli import bench, table, tune
from jax_ltblas._cli.check import run_check
from jax_ltblas._core.errors import TuningMissError, UnsupportedError
from jax_ltblas._core.listing import printable

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jax_ltblas",
        description="With no command, runs a checked product and says what ran it.",
    )
    parser.set_defaults(run=lambda _: run_check())
    commands = parser.add_subparsers(dest="command")
    bench.add_arguments(commands.add_parser("bench", help="time XLA and this package side by side"))
    tune.add_arguments(commands.add_parser("tune", help="tune the products of a shapes file"))
    table.add_arguments(commands.add_parser("table", help="show and manage tuning tables"))
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Reports have µ and ×, which a terminal may lack.
        sys.stdout.reconfigure(errors="replace")
    try:
        return arguments.run(arguments)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Flushing at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, UnsupportedError, TuningMissError) as error:
        parser.exit(2, f"{parser.prog}: error: {printable(str(error))}\n")
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return _INTERRUPTED
