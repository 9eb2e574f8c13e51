"""`accelerate`: finds the products in existing code, and routes them through this package."""
