"""OpenVINO as a peer, where it is installed."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..errors import cause
from ..runtime.tensors import Arrays

logger = logging.getLogger(__name__)


def openvino_call(
    path: Path, sample: Arrays, threads: int, *, pins: bool = False, may_round: bool = False
) -> Callable[..., list[np.ndarray]] | None:
    """A call on the sample, or on other inputs of the same shapes.

    Threads that it `pins` to cores would disturb another side in the same process. If it
    `may_round`, it runs as it comes: in bfloat16 or float16 where the CPU has that.
    """
    if importlib.util.find_spec("openvino") is None:
        return None
    import openvino

    settings = {
        **({} if may_round else {"INFERENCE_PRECISION_HINT": "f32"}),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": pins,
    }
    try:
        model = (core := openvino.Core()).read_model(path)
        model.reshape({name: list(array.shape) for name, array in sample.items()})
        request = core.compile_model(model, "CPU", settings).create_infer_request()

        def call(inputs: Arrays = sample) -> list[np.ndarray]:
            return list(request.infer(dict(inputs), share_inputs=True).values())

        call()
    except RuntimeError as error:
        logger.warning("OpenVINO cannot run %s: %s", path, cause(error))
        return None
    return call
