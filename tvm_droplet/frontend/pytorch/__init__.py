"""A PyTorch module or program as a model. It goes through ONNX, and PyTorch is the reference."""

from ...errors import InputError

try:
    import onnxscript  # noqa: F401 (PyTorch's exporter needs it, and does not declare it)
    import torch  # noqa: F401
except ImportError as missing:
    raise InputError(
        f"PyTorch models need {missing.name}: install this package with its extra 'torch'"
    ) from None
