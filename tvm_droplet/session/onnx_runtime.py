"""ONNX Runtime's sessions, as a session of ours opens them. It is imported only when one is."""

from typing import Any

from ..errors import InputError, cause
from ..targets.telemetry import switch_off_telemetry

NAME, CPU = "ONNX Runtime", "CPUExecutionProvider"
_COPIED_OPTIONS = (
    *("enable_cpu_mem_arena", "enable_mem_pattern", "graph_optimization_level"),
    "use_deterministic_compute",
)
_FATAL_ONLY = 4


def onnxruntime() -> Any:
    switch_off_telemetry()
    import onnxruntime

    return onnxruntime


def new_session(*arguments: Any, **keywords: Any) -> Any:
    """By the class's own module, since a program may have put ours in its place in the package."""
    home = onnxruntime().capi.onnxruntime_inference_collection
    return home.InferenceSession(*arguments, **keywords)


def open_stage(model: bytes | str, threads: int, users_options: Any = None) -> Any:
    """For some of a model's nodes. Its threads stop spinning when a call ends."""
    options = onnxruntime().SessionOptions()
    for name in _COPIED_OPTIONS if users_options else ():
        setattr(options, name, getattr(users_options, name))
    options.intra_op_num_threads = threads
    options.log_severity_level = (
        _FATAL_ONLY  # the whole model is asked again, and reports any error
    )
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return new_session(model, options, providers=[CPU], enable_fallback=False)
    except Exception as error:  # its errors share no class
        raise InputError(f"{NAME} cannot load a part of it: {cause(error)}") from None
