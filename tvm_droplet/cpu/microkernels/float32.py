"""The fused multiply-add, or a product and a sum on a CPU without one."""

from .microkernel import Microkernel

FLOAT32 = Microkernel("float32", "float32", "float32", "float32", is_implied=True)
