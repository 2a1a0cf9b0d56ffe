"""A model's layers on a CPU, as kernels for the templates."""
