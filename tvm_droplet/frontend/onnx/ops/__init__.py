"""One function for each operator that TVM gets wrong, or imports in a form that fuses badly."""

from . import elementwise, extremes, indexing, norms, shapes, windows  # noqa: F401 (they register)
