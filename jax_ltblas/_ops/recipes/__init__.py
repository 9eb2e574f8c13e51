"""Training in 8 bits: dense products, ragged products and MLPs."""
