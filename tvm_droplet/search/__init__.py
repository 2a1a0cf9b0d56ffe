"""The Droplet search strategy. It needs only TVM, NumPy and SciPy."""
