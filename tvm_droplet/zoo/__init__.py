"""The built-in kernels and models."""
