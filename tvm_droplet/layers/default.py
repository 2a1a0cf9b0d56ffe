"""The schedule that a kernel has without any timing."""

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from ..cpu.cpu import Cpu
from ..loops.default import plain_schedule
from .catalogue import layer_of
from .settings import note_settings


def default_schedule(func: tirx.PrimFunc, target: Target) -> Schedule:
    cpu = Cpu.of(target)
    if cpu and (layer := layer_of(func, cpu)):
        schedule = Schedule(tvm.IRModule({"main": func}), error_render_level="none")
        return note_settings(schedule, layer, layer.default)
    return plain_schedule(func, target)
