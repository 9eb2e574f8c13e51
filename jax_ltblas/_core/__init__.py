"""Options, errors, types and operands: what every other layer needs."""
