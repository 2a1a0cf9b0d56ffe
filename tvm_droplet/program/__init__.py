"""A model for a CPU as plain C: its kernels, its calls on one arena, and a runtime of our own."""
