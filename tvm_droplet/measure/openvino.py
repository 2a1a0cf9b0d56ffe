"""OpenVINO as a peer, where it is installed."""

import importlib.util
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..errors import cause
from ..runtime.tensors import Arrays

logger = logging.getLogger(__name__)


def openvino_call(
    path: Path, sample: Arrays, threads: int, *, pins: bool = False
) -> Callable[[], object] | None:
    """Threads that it `pins` to cores would disturb another side in the same process."""
    if importlib.util.find_spec("openvino") is None:
        return None
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # or it takes bfloat16 where the CPU has that
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": pins,
    }
    try:
        model = (core := openvino.Core()).read_model(path)
        model.reshape({name: list(array.shape) for name, array in sample.items()})
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        (call := partial(request.infer, dict(sample), share_inputs=True))()
    except RuntimeError as error:
        logger.warning("OpenVINO cannot run %s: %s", path, cause(error))
        return None
    return call
