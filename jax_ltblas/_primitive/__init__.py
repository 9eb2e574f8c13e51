"""What turns a plain JAX definition and a handler into a primitive."""
