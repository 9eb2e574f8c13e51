"""Arguments and output that several commands share."""

import argparse
import json
import pathlib
from typing import Any

from jax_ltblas._bench.matmul_rows import KINDS
from jax_ltblas._choice.report import Report
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._runtime.gpu import local_gpu


def add_shapes(parser: argparse.ArgumentParser, purpose: str, *, required: bool) -> None:
    parser.add_argument(
        "--shapes",
        type=pathlib.Path,
        metavar="FILE.csv",
        required=required,
        help=f"{purpose}; columns m, n, k, [trans_a, trans_b]",
    )
    parser.add_argument("--dtype", choices=KINDS, help="the type for --shapes (default: bf16)")


def add_tuning(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget", type=float, default=3.0, metavar="SECONDS", help="a problem (default: 3)"
    )
    add_target(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--table",
        "--output",
        "-o",
        type=pathlib.Path,
        metavar="FILE.json",
        help="the table to create or add to (default: the cache)",
    )


def require_gpu() -> None:
    if local_gpu() is None:
        raise UnsupportedError("measuring needs an NVIDIA GPU, and JAX sees none")


def print_report(report: Report[Any], as_json: bool) -> None:
    print(json.dumps(report.as_dicts(), indent=1) if as_json else report)
