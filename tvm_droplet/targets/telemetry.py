"""ONNX Runtime reports its use, with the names of model files, unless it is told not to."""

import os
import sys

#: It is read once, as ONNX Runtime loads. A value that the user has set always wins.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


def switch_off_telemetry() -> None:
    """For this process and those it starts, unless the program has loaded ONNX Runtime itself."""
    if "onnxruntime" not in sys.modules:
        for name, value in NO_TELEMETRY.items():
            os.environ.setdefault(name, value)
