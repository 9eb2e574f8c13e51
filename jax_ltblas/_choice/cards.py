"""The cards for which the default's rules, measured on an H100, are taken to hold."""

from jax_ltblas._runtime.gpu import Card

# Older cards lack the tensor cores and the shared memory that the rules rest on.
_OLDEST_RULED_CAPABILITY = (8, 0)


def why_no_rule_holds(card: Card | None) -> str | None:
    if card is None:
        return "the card is unknown, or the program has several kinds, and XLA runs on any"
    if card.capability < _OLDEST_RULED_CAPABILITY:
        return f"no measured rule covers the {card.name}"
    return None
