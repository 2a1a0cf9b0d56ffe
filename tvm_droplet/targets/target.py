"""This machine as a TVM target, and what any target means here."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import tvm
from tvm.target import Target, codegen

from ..errors import InputError, require_count
from ..runtime import cuda
from ..runtime.cores import allowed_cpus, thread_count, usable_cores
from ..runtime.features import is_unused
from ..runtime.host import architecture, missing_features
from .config import TargetConfig
from .detection import UNKNOWN_CPU, this_cpu
from .text import parse_target, with_gpu_limits

TargetSpec: TypeAlias = Target | Mapping[str, object] | str

# Attributes that do not change which instructions a kernel may use.
_INCIDENTAL = ("tag", "keys", "num-cores", "host", "feature.")
_MOST_THREADS_PER_CORE = 16
_SVE_BITS = "-aarch64-sve-vector-bits-min"
_SVE_BITS_OF = {"neoverse-v1": 256, "a64fx": 512}  # other cores with SVE have 128


def host_target(*, threads: int | None = None) -> Target:
    """Describe this CPU, with its vector instructions and the cores that the process may use.

    Parameters
    ----------
    threads : int, optional
        The threads that kernels run on. By default ``TVM_NUM_THREADS`` if it is set, or else
        every core that the affinity mask and the container's CPU limit allow.
    """
    return Target({**_with_wide_sve(this_cpu()), "num-cores": thread_count(threads)})


def resolve_target(spec: TargetSpec | None, threads: int | None, *, remote: bool = False) -> Target:
    """The target that the user's options ask for, with its thread count."""
    if spec is None:
        if remote:
            raise InputError("a remote run needs the device's target: give --target")
        return host_target(threads=threads)
    config = target_config(spec if isinstance(spec, Target) else parse_target(spec, remote=remote))
    if config["kind"] == "cuda":
        return Target(with_gpu_limits(config, remote=remote))
    if config["kind"] != "llvm":
        raise InputError(f"cannot tune for '{config['kind']}': the targets are llvm and cuda")
    config = _with_wide_sve(config)
    if remote:
        if not (cores := require_count("threads", threads) or config.get("num-cores")):
            raise InputError("a remote CPU's target needs its cores: give --threads or -num-cores")
        return Target({**config, "num-cores": cores})
    cores = thread_count(threads, config.get("num-cores"))
    # TVM would take plain "llvm" for the oldest CPU of the architecture.
    if not isinstance(spec, Target) and same_machine(config, target_config(Target("llvm"))):
        return host_target(threads=cores)
    return Target({**config, "num-cores": cores})


def target_config(target: Target) -> TargetConfig:
    """The target as plain JSON values."""
    return {k: v for k, v in json.loads(str(target)).items() if not k.startswith("feature.")}


def same_machine(first: TargetConfig, second: TargetConfig) -> bool:
    """Whether two target configurations differ at most in their threads and labels.

    One may also lack what detection adds to a CPU's name, for its records hold all the same.
    """
    ours, theirs = (_without_unused(_essence(config)) for config in (first, second))
    return ours == theirs or _by_name_only(ours) == theirs or ours == _by_name_only(theirs)


def describe_target(config: TargetConfig) -> str:
    """A target's kind and the attributes that matter, on one line."""
    options = (
        f"-{key}={','.join(value) if isinstance(value, list) else value}"
        for key, value in _essence(config).items()
        if key != "kind"
    )
    return " ".join([config["kind"], *options])


def require_runnable(target: Target) -> None:
    """Refuse a target whose kernels would crash here."""
    if reason := _obstacle(target):
        name = describe_target(target_config(target))
        raise InputError(f"cannot run kernels for '{name}' without --rpc: {reason}")
    if int(target.attrs.get("num-cores", 1)) > _MOST_THREADS_PER_CORE * usable_cores():
        raise InputError(
            f"{target.attrs['num-cores']} threads are far too many for {usable_cores()} core(s)"
        )


def runs_here(target: Target) -> bool:
    return _obstacle(target) is None


def runnable_here(target: Target) -> Target:
    """Code for a machine that this one cannot stand in for is compiled for this CPU instead."""
    return target if runs_here(target) else host_target()


def reference_target(target: Target) -> Target:
    """For computing what a schedule should give: a CPU on this machine."""
    return target if target.kind.name == "llvm" and runs_here(target) else host_target()


@contextlib.contextmanager
def pass_context(target: Target, **config: object) -> Iterator[None]:
    """The settings under which kernels are checked and compiled."""
    is_cuda = target.kind.name == "cuda"
    if is_cuda:
        # Or TVM lets buffers of two types share memory, and fails on tensor cores that mix them.
        config["tirx.merge_static_smem"] = True
    # TVM compiles CUDA for the current target, and without one for this machine's GPU.
    scope = target if is_cuda else contextlib.nullcontext()
    with (
        scope,
        tvm.transform.PassContext(config={**tvm.transform.PassContext.current().config, **config}),
    ):
        yield


def device_kind(target: Target) -> str:
    return "cpu" if target.kind.name == "llvm" else str(target.kind.name)


def cpu_of(target: Target) -> Target:
    """The target itself, or the CPU that launches a GPU's kernels."""
    return target if target.kind.name == "llvm" else target.host or Target("llvm")


def cpu_name(target: Target) -> str:
    return str(cpu_of(target).attrs.get("mcpu", "generic"))


def architecture_of(target: Target) -> str:
    return architecture(cpu_of(target).attrs.get("mtriple"))


def features(target: Target) -> list[str]:
    return sorted(map(str, codegen.llvm_get_cpu_features(cpu_of(target))))


def required_features(target: Target) -> list[str]:
    """Its features, and the length of SVE's vectors if code counts on that, as in ``sve-256``."""
    has_wide_sve = _SVE_BITS in str(target.attrs.get("cl-opt", ""))
    bits = int(target.attrs.get("vector-width", 0))
    if has_wide_sve and bits > 128:
        return [*features(target), f"sve-{bits}"]
    return features(target)


def threads_of(target: Target) -> int:
    return int(target.attrs.get("num-cores", 0)) or len(allowed_cpus())


def _essence(config: TargetConfig) -> TargetConfig:
    return {k: v for k, v in config.items() if not k.startswith(_INCIDENTAL)}


def _without_unused(config: TargetConfig) -> TargetConfig:
    """Machines differ in which of the instruction sets that no kernel uses they hide."""
    changes = [change for change in config.get("mattr", []) if not is_unused(change.lstrip("+-"))]
    return {**config, "mattr": changes}


def _by_name_only(config: TargetConfig) -> TargetConfig:
    detected = ["vector-width", "cl-opt"] if _SVE_BITS in str(config.get("cl-opt")) else []
    plain = {key: value for key, value in config.items() if key not in detected}
    return {**plain, "mattr": []} if config.get("mcpu") == UNKNOWN_CPU else plain


def _with_wide_sve(config: TargetConfig) -> TargetConfig:
    """LLVM makes NEON of TVM's vectors unless it is told that SVE's are longer."""
    bits = config.get("vector-width") or _SVE_BITS_OF.get(config.get("mcpu", ""), 0)
    options = config.get("cl-opt", [])
    if bits <= 128 or _SVE_BITS in str(options) or "sve" not in features(Target(config)):
        return config
    return {**config, "vector-width": bits, "cl-opt": [*options, f"{_SVE_BITS}:uint={bits}"]}


def _obstacle(target: Target) -> str | None:
    if architecture_of(target) != architecture():
        return f"this machine is {architecture()}"
    if missing := missing_features(required_features(target)):
        return f"this CPU ({codegen.llvm_get_system_cpu()}) lacks {', '.join(missing[:4])}"
    return cuda.obstacle(str(target.attrs["arch"])) if target.kind.name == "cuda" else None
