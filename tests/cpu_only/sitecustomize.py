"""With this folder on its path, a Python process skips TVM's tensor intrinsics for other hardware.

MetaSchedule imports them all, in every worker, and parsing these takes up to half a minute.
"""

import sys
from types import ModuleType

for hardware in ("cuda", "hexagon", "riscv_cpu", "rocm"):
    name = f"tvm.s_tir.tensor_intrin.{hardware}"
    sys.modules[name] = ModuleType(name)
