"""This machine's CPU as a target's configuration."""

from tvm.target import Target, codegen

from ..runtime.host import architecture, host_features, missing_features, sve_bits
from .config import TargetConfig

#: LLVM's name for a CPU that is newer than itself.
UNKNOWN_CPU = "generic"


def this_cpu() -> TargetConfig:
    config: TargetConfig = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
    if architecture() != "x86_64":
        # MetaSchedule finds Arm's and RISC-V's features through the triple.
        config["mtriple"] = codegen.llvm_get_system_triple()
    implied = set(map(str, codegen.llvm_get_cpu_features(Target(config))))
    # A virtual machine may hide instructions that the CPU's name implies.
    changes = [f"-{feature}" for feature in missing_features(implied)]
    if config["mcpu"] == UNKNOWN_CPU:
        present = {name for name, is_there in host_features().items() if is_there}
        changes += [f"+{feature}" for feature in sorted(present - implied)]
    if changes:
        config["mattr"] = changes
    if sve_bits() > 128:
        config["vector-width"] = sve_bits()
    return config
