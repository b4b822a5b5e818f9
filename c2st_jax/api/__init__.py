"""The NumPy functions and their results. No JAX type comes out of them."""
