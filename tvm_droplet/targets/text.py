"""Targets as people write them: a name, a tag, JSON or ``llvm -mcpu=...``."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from tvm.target import Target, TargetKind, codegen, list_tags

from ..errors import InputError, cause, suggest
from ..runtime import cuda
from .config import TargetConfig
from .detection import this_cpu

# What every CUDA device allows. MetaSchedule needs them in the target, which has no defaults.
_GPU_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}


def parse_target(spec: Mapping[str, Any] | str, *, remote: bool) -> Target:
    try:
        if isinstance(spec, str) and spec.strip() in list_tags():
            return Target(spec.strip())
        config = _read_text(spec.strip()) if isinstance(spec, str) else dict(spec)
        if config.get("mcpu") == "native":
            if remote or config.get("mtriple"):
                raise InputError("-mcpu=native means this machine: name the device's CPU")
            config = {**this_cpu(), **{k: v for k, v in config.items() if k != "mcpu"}}
        kind = str(config.get("kind", config.get("tag")))
        names = [*Target.list_kinds(), *list_tags()]
        if kind not in names:
            raise InputError(f"unknown target '{kind}'{suggest(kind, names)}")
        if kind == "llvm" and "mcpu" in config:
            _check_cpu_name(str(config["mcpu"]), config.get("mtriple"))
        # TVM would guess the architecture of a GPU that is not there.
        return Target(with_gpu_limits(config, remote=remote) if kind == "cuda" else config)
    except InputError:
        raise
    except Exception as error:  # TVM's parser raises many types
        raise InputError(f"cannot read the target {spec!r}: {cause(error)}") from None


def with_gpu_limits(config: TargetConfig, *, remote: bool) -> TargetConfig:
    """A CUDA target with its limits, and with this GPU's architecture if it names none."""
    if "arch" in config:
        return _GPU_LIMITS | config
    if remote:
        raise InputError("a remote GPU's target needs its architecture, as in 'cuda -arch=sm_87'")
    if reason := cuda.obstacle():
        raise InputError(f"cannot tune for CUDA: {reason}")
    return _GPU_LIMITS | config | {"arch": cuda.local_arch()}


def _read_text(text: str) -> TargetConfig:
    if text.startswith("{"):
        return json.loads(text)
    kind, *words = shlex.split(text) or [""]
    kind = "llvm" if kind.lower() in ("cpu", "native") else kind.lower()
    if kind not in Target.list_kinds():
        return {"kind": kind}
    types = dict(TargetKind.options_from_name(kind))
    config: TargetConfig = {"kind": kind}
    while words:
        key, equals, value = words.pop(0).lstrip("-").partition("=")
        if key not in types:
            raise InputError(f"target '{kind}' has no option '{key}'{suggest(key, types)}")
        if not equals:
            value = words.pop(0) if words and types[key] != "bool" else ""
        if types[key] == "int":
            config[key] = int(value)
        elif types[key] == "bool":
            config[key] = value.lower() not in ("0", "false")
        else:
            config[key] = value.split(",") if types[key].startswith("Array") else value
    return config


def _check_cpu_name(cpu: str, triple: str | None) -> None:
    """LLVM would fall back to a generic CPU, without vector instructions."""
    generic = Target({"kind": "llvm", **({"mtriple": triple} if triple else {})})
    known = [str(name) for name in codegen.llvm_get_cpu_archlist(generic)]
    if cpu not in known:
        raise InputError(f"unknown CPU '{cpu}' in the target{suggest(cpu, known)}")
