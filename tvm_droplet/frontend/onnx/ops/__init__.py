"""One function for each operator that TVM lacks, gets wrong, or imports so that it fuses badly."""

from . import (  # noqa: F401 (they register)
    attention,
    caches,
    control,
    dequantised,
    elementwise,
    extremes,
    indexing,
    norms,
    padding,
    patches,
    quantised,
    recurrent,
    resize,
    rotary,
    shapes,
    slices,
    spectra,
    windows,
)
