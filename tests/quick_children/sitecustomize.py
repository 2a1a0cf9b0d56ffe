"""With this folder on its path, a Python process leaves out slow work that no test looks at."""

import platform
import sys
from types import ModuleType

# MetaSchedule imports all tensor intrinsics in every worker, which takes up to half a minute.
other_hardware = ["cuda", "hexagon", "riscv_cpu", "rocm"]
if platform.machine() != "aarch64":
    other_hardware.append("arm_cpu")
for hardware in other_hardware:
    name = f"tvm.s_tir.tensor_intrin.{hardware}"
    sys.modules[name] = ModuleType(name)

if sys.orig_argv[1:4] == ["-m", "tvm_droplet", "bench"]:  # what `brief_timings` does in a test
    from tvm_droplet.measure.libraries import compare

    compare.__kwdefaults__["duration"] = 0.2
