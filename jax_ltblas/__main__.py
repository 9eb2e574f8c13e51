"""`python -m jax_ltblas`."""

import sys

from jax_ltblas._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
