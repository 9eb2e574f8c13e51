"""How a problem's implementation is measured, recorded and reported."""
