"""Rewrites the docs' generated regions and the README's chart from the file of results.

A region lies between `<!-- generated: NAME -->` and `<!-- end -->`. NAME is a key of `TABLES`, or
`setup`, or `headlines`. A row that has no result is left out.
"""

import collections
import pathlib
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax_ltblas._bench import HEADLINE_NAMES, report, standard_rows
from jax_ltblas._bench.measure import Cell

import stored
from stored import Result

PAGES = "README.md", "docs/performance.md"
CHART = "docs/speed.svg"


class Table(NamedTuple):
    # A regular expression that matches the start of its rows' names.
    rows: str
    # Keys of `COLUMNS`.
    columns: Sequence[str]
    # What to call the runner that `lt.explain` calls "ffi".
    library: str = "cuBLASLt"
    # Gives what a row's microseconds are divided by, from its name.
    divisor: Callable[[str], int] = lambda _: 1


def milliseconds(_: str) -> int:
    return 1000


def a_layer(name: str) -> int:
    return int(name.removeprefix("scan of ").split()[0])


# Where these rows leave XLA, they run on our kernels, which `lt.explain` then calls "ffi".
WITHOUT_LIBRARY = "group norm|(bf16 by )?int8 .* scales"
TIMES = "XLA", '`"ffi"`', "Default"
USUAL = *TIMES, "Default runs on", "PyTorch"
TABLES = {
    "products": Table(
        r"(bf16|f16|tf32|f32|f64|int8) \d(?!.*scales)",
        (*TIMES[:2], '`"kernel"`', *USUAL[2:], "Ceiling", "Clock"),
    ),
    "ragged": Table("ragged", ("XLA", "Default", "PyTorch", "Even", "Clock")),
    "fused": Table(
        "SwiGLU|GELU|cross-entropy|moe",
        ("XLA", "Default", "PyTorch", "TFLOP/s", "Peak MiB, XLA / default"),
    ),
    "gpt2": Table(
        "GPT-2|Qwen",
        ("XLA", "Default", "Loss, XLA / default", "Peak MiB, XLA / default"),
        divisor=milliseconds,
    ),
    "invariant": Table("invariant", ("XLA", "Default")),
    "scanned": Table("scan of", ("XLA", "Default"), divisor=a_layer),
    "models": Table("ResNet|Llama", (*TIMES, "Peak MiB, XLA / default"), divisor=milliseconds),
    "batch_norm": Table("(batch|group) norm", (*USUAL, "Floor", "Clock"), "cuDNN"),
    "quantized": Table("fp8_|(?!8-bit).* scales", (*USUAL, "Clock")),
    "eight_bits": Table("8-bit", ("XLA", "Default", "PyTorch", "TFLOP/s")),
    "weights": Table(r".* weight \d", ("XLA", "Default", "PyTorch", "Floor")),
    "decoding": Table("(?!8-bit|invariant).* (experts|decoding)", ("XLA", "Default", "Floor")),
    "quantize": Table("quantize", ("XLA", "Default")),
    "inverse": Table("inverse", ("XLA", "Default", "PyTorch")),
    "cholesky": Table("cholesky", ("XLA", "Default", "PyTorch")),
    "solves": Table("solve|slogdet", ("XLA", "Default", "PyTorch", "Floor")),
    "spectra": Table("eigh|svd", ("XLA", "Default", "PyTorch", "Floor")),
    "small_products": Table("matmul|Kalman", ("XLA", '`"kernel"`', "Default", "PyTorch", "Floor")),
    "blas": Table("gemv|geam|transpose", (*TIMES, "PyTorch", "Floor")),
    "sparse": Table("2:4", ("XLA", "Default", "PyTorch")),
}


class Headline(NamedTuple):
    """A line of the README's table."""

    work: str
    # Braces hold a pattern of whole names, and stand for the geometric mean of those rows' gains.
    gains: str
    ties: str

    @property
    def patterns(self) -> list[str]:
        return re.findall(FIGURE, self.gains)


FIGURE = r"\{(.*?)\}"
# A line is left out until each of its patterns has a result.
HEADLINES = (
    Headline(
        "[Training an unchanged language model](docs/accelerate.md)",
        "{GPT-2 .* 50257} for GPT-2 small's step, and {Qwen3.*} at Qwen3-0.6B's sizes, in under "
        "60% of the memory",
        "Attention, and the large products themselves",
    ),
    Headline(
        "[Serving 4- and 8-bit weights](docs/weights.md)",
        "{int4 weight 1x.*} over bf16 for Llama 3 8B's int4 products on one token, and "
        "{int4 weight 16x.*} on 16",
        "Thousands of tokens at once, where bf16 is a little faster",
    ),
    Headline(
        "[Decoding under `scan`](docs/implementations.md#stacked-layers)",
        "{scan of .* 4096, 16 tokens} for Llama 3 8B's layers in bf16",
        "Widths up to 1,024, and JAX after 0.12.0",
    ),
    Headline(
        "[Mixtures of experts](docs/ragged.md)",
        "{ragged .* in 32} over `lax.ragged_dot` with 32 experts, and "
        "{ragged .* in 32 and gradient} with gradients",
        "Groups of equal size, as a batched product",
    ),
    Headline(
        "[FP8 and int8](docs/quantized.md)",
        "{fp8 8192x14336x4096 block scales} for FP8 with block scales, and "
        "{Llama.* 1x8192 .* fp8_row .*} over bf16 to train a Llama 3 8B layer",
        "FP8 with tensor scales, where jnp is faster but less accurate",
    ),
    Headline(
        "[2:4 sparse weights](docs/sparse.md)",
        "{2:4 bf16 8192x14336x4096} over a dense bf16 product",
        "Large FP8 products",
    ),
    Headline(
        "[Awkward dense products](docs/operations.md)",
        "{bf16 4096x50257x768} for an odd vocabulary, {f16 8x1024x500000} for a long K, and "
        "{bf16 8192x3072x768 bias gelu} with bias and GELU",
        "Large aligned products, gemv and transposes",
    ),
    Headline(
        "[Batch and group norm](docs/batch_norm.md)",
        r"{batch norm bf16 \S+ and gradient} with gradients on ResNet-50's shapes, and "
        "{ResNet-50 .*} for its whole step",
        "Inference, and norms of a few microseconds",
    ),
    Headline(
        "[Many small matrices](docs/linear_algebra.md)",
        r"{solve f32 \d+ of 8x8} for `solve` at 8×8, {cholesky f32 \d+ of 8x8} for `cholesky`, "
        r"{eigh f32 \d+ of 8x8} for `eigh`, and {Kalman .*} for unchanged Kalman filters",
        "Matrices beyond 64×64, or 16×16 for `eigh` and `svd`",
    ),
)
SOFTWARE = {
    "jax": "JAX",
    "cublaslt": "cuBLASLt",
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cusparselt": "cuSPARSELt",
    "nvrtc": "NVRTC",
    "pytorch": "PyTorch",
}


def table_of(name: str) -> str:
    (key,) = (key for key, table in TABLES.items() if re.match(table.rows, name))
    return key


def rounded(value: float | None) -> str:
    """Keeps three digits, or all of those before the point."""
    return "" if value is None else f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def cell_of(result: Result, candidate: str) -> Cell:
    return Cell(**result["cells"].get(candidate, {}))


def time_of(candidate: str) -> Callable[[Result, Table], str]:
    def text(result: Result, table: Table) -> str:
        cell = cell_of(result, candidate)
        if cell.microseconds is None:
            return "wrong" if cell.wrong else ""
        time = rounded(cell.microseconds / table.divisor(result["name"]))
        if candidate in ("xla", "pytorch", "even") or cell.ratio is None:
            return time
        return f"{time} ({report.speed_up(cell.ratio)})"

    return text


def runners(result: Result, table: Table) -> str:
    library = "our kernel" if re.match(WITHOUT_LIBRARY, result["name"]) else table.library
    words = {"xla": "XLA", "ffi": library, "kernel": "our kernel"}
    return " and ".join(words.get(each, each) for each in result["default_runs_on"].split("+"))


def ceiling_share(result: Result, _: Table) -> str:
    share = cell_of(result, "ffi").ceiling_share
    return "" if share is None else f"{share:.0%}"


def rate(result: Result, _: Table) -> str:
    (row,) = (row for row in standard_rows() if row.name == result["name"])
    microseconds = cell_of(result, "default").microseconds
    return rounded(microseconds and row.flops / microseconds / 1e6)


def of_both(field: str, as_text: Callable[[float], str]) -> Callable[[Result, Table], str]:
    def text(result: Result, _: Table) -> str:
        values = [getattr(cell_of(result, candidate), field) for candidate in ("xla", "default")]
        return "" if None in values else " / ".join(map(as_text, values))

    return text


COLUMNS: dict[str, Callable[[Result, Table], str]] = {
    "XLA": time_of("xla"),
    '`"ffi"`': time_of("ffi"),
    '`"kernel"`': time_of("kernel"),
    "Even": time_of("even"),
    "Default": time_of("default"),
    "PyTorch": time_of("pytorch"),
    "Default runs on": runners,
    "Ceiling": ceiling_share,
    "Floor": lambda result, _: rounded(result.get("floor_microseconds")),
    "TFLOP/s": rate,
    "Clock": lambda result, _: result["clock"],
    "Loss, XLA / default": of_both("loss", lambda loss: f"{loss:.5f}"),
    "Peak MiB, XLA / default": of_both("memory_bytes", lambda size: f"{size / 2**20:,.0f}"),
}
README_HEADINGS = "Work", "Speed-up", "jnp is as good for"
WORDY_HEADINGS = {"Row", "Default runs on", "Clock", "Card", "Software", "Dates", *README_HEADINGS}


def markdown(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = "".join("|---" if heading in WORDY_HEADINGS else "|--:" for heading in headings) + "|"
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (headings, *lines))
    return "\n".join([first, rule, *rest])


def table_text(key: str, results: Sequence[Result]) -> str:
    table = TABLES[key]

    def cells(result: Result) -> list[str]:
        name = re.sub(r"(?<=\d)x(?=\d)", "×", result["name"])
        return [name, *(COLUMNS[column](result, table) for column in table.columns)]

    kept = [result for result in results if re.match(table.rows, result["name"])]
    if not kept:
        return "None of these rows has a stored result."
    return markdown(["Row", *table.columns], map(cells, kept))


def headlines_text(results: Sequence[Result]) -> str:
    def figure(pattern: str) -> str:
        matches = (each for each in results if re.fullmatch(pattern, each["name"]))
        ratios = [ratio for each in matches if (ratio := cell_of(each, "default").ratio)]
        return report.speed_up(statistics.geometric_mean(ratios)) if ratios else ""

    lines = (
        each._replace(gains=re.sub(FIGURE, lambda found: figure(found[1]), each.gains))
        for each in HEADLINES
        if all(map(figure, each.patterns))
    )
    return markdown(README_HEADINGS, lines)


def setup_text(results: Sequence[Result]) -> str:
    dates = collections.defaultdict(list)
    for result in results:
        setup = result["setup"]
        versions = ", ".join(
            f"{name} {setup[key]}" for key, name in SOFTWARE.items() if key in setup
        )
        dates[stored.card_of(result), versions].append(result["date"])
    lines = (
        [*setup, " to ".join(sorted({min(each), max(each)})), str(len(each))]
        for setup, each in dates.items()
    )
    return markdown(["Card", "Software", "Dates", "Rows"], lines)


def regenerated(page: str, results: Sequence[Result]) -> str:
    def region(match: re.Match[str]) -> str:
        name = match[1]
        if name == "setup":
            text = setup_text(results)
        elif name == "headlines":
            text = headlines_text(results)
        else:
            text = table_text(name, results)
        return f"<!-- generated: {name} -->\n\n{text}\n\n<!-- end -->"

    return re.sub(r"<!-- generated: (\w+) -->.*?<!-- end -->", region, page, flags=re.DOTALL)


def draw_chart(results: Sequence[Result], path: pathlib.Path) -> None:
    ratios = {result["name"]: cell_of(result, "default").ratio for result in results}
    bars = [(name, ratios.get(name)) for name in HEADLINE_NAMES]
    report.draw(bars, stored.card_of(results[0]), path)


def main() -> None:
    results, root = list(stored.load(stored.PATH).values()), stored.ROOT
    # Nothing is written unless every page can be made.
    pages = {page: regenerated((root / page).read_text("utf-8"), results) for page in PAGES}
    draw_chart(results, root / CHART)
    for page, text in pages.items():
        (root / page).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
