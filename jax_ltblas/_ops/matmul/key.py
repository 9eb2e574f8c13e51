"""How tuning tables name a product. Stored tables depend on every character of this."""

from jax import lax

from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Labels


def problem_key(problem: Problem) -> str:
    """As in `float16[m,k] @ float16[k,n] -> float16[m,n]; m=8 n=16 k=32; bias[n] gelu`."""
    product = problem.product
    roles = [problem.role(label) for label in range(len(problem.sizes))]
    names = [
        f"{role}{roles[: label + 1].count(role)}" if roles.count(role) > 1 else role
        for label, role in enumerate(roles)
    ]

    def axes(labels: Labels) -> str:
        return f"[{','.join(names[label] for label in labels)}]"

    # A constant scale's value makes no difference to the speed.
    extras = [
        name + (axes(term) if isinstance(term, tuple) else "")
        for name, term in product.terms._asdict().items()
        if term is not None
    ]
    extras += [product.activation] if product.activation else []
    extras += ["preactivation"] if product.keeps_preactivation else []
    extras += ["gemv"] if product.prefers_gemv else []
    parts = (
        f"{problem.lhs_dtype}{axes(product.lhs)} @ {problem.rhs_dtype}{axes(product.rhs)} -> "
        f"{product.dtype}{axes(product.out)}",
        " ".join(f"{name}={size}" for name, size in zip(names, problem.sizes, strict=True)),
        " ".join(extras),
        _precision(problem),
    )
    return "; ".join(filter(None, parts))


def _precision(problem: Problem) -> str:
    precision = problem.product.precision
    if isinstance(precision, tuple):
        return "highest" * problem.forbids_tf32
    return "" if precision == lax.DotAlgorithmPreset.DEFAULT else getattr(precision, "name", "")
