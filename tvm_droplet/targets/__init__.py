"""The machine that kernels are tuned for, and how code gets to run on it."""
