"""`python -m jax_ltblas tune`."""

import argparse

import jax

from jax_ltblas._bench.matmul_rows import KINDS, product_row
from jax_ltblas._bench.shapes_file import read_shapes
from jax_ltblas._choice.data import shapes_of
from jax_ltblas._cli import arguments as shared
from jax_ltblas._core.dtypes import needs_x64
from jax_ltblas._core.options import options
from jax_ltblas.tuning._tune import tune
from jax_ltblas.tuning._tuner import check_budget


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_shapes(parser, "the products to tune", required=True)
    shared.add_tuning(parser)
    parser.set_defaults(run=run_tune)


def run_tune(arguments: argparse.Namespace) -> int:
    kind = arguments.dtype or "bf16"
    rows = [product_row(kind, shape) for shape in dict.fromkeys(read_shapes(arguments.shapes))]
    check_budget(arguments.budget)
    shared.require_gpu()
    with jax.enable_x64(needs_x64(KINDS[kind].dtype)), options(implementation="auto"):
        report = tune(
            lambda *sets: [row.ours(*each) for row, each in zip(rows, sets, strict=True)],
            *(shapes_of(row.operands) for row in rows),
            budget=arguments.budget,
            table=arguments.table,
        )
    shared.print_report(report, arguments.json)
    return 0 if len(report.table) == len(report) and report._is_saved else 1
