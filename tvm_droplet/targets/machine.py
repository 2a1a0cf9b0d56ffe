"""The machine that kernels are tuned for, and how code gets to run on it."""

from dataclasses import dataclass

from tvm.target import Target

from ..runtime import cuda
from .linker import find_linker
from .rpc import Tracker, tracker_from
from .target import TargetSpec, require_runnable, resolve_target


@dataclass(frozen=True)
class TargetMachine:
    target: Target
    tracker: Tracker | None = None  # without one, it is this machine
    cc: str | None = None


def resolve_machine(
    spec: TargetSpec | None, threads: int | None, rpc: object, cc: str | None
) -> TargetMachine:
    """Read the user's options, and refuse at once what cannot be built or run."""
    target = resolve_target(spec, threads, remote=rpc is not None)
    if rpc is None:
        require_runnable(target)
    find_linker(cc, target)
    if target.kind.name == "cuda":
        cuda.choose_compiler()
    return TargetMachine(target, tracker_from(rpc), cc)
