"""Run each from the checkout's root, as in ``python -m benchmarks.models.peers``.

docs/benchmarks.md has the commands, the methods and the figures.
"""
