"""Kernels of PolyBench's kinds, written as plain loops. All sides have one thread."""

import os

# Before NumPy loads. Some machines set the last two to values that slow its BLAS.
os.environ |= {"TVM_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
