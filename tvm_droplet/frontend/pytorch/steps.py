"""Call PyTorch quietly, and say in one line what it cannot do."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import torch

from ...errors import InputError, cause


@contextlib.contextmanager
def step(what: str) -> Iterator[None]:
    """The exporters print whole graphs and advice for their own developers."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        root: BaseException = error
        while isinstance(root, torch.onnx.OnnxExporterError) and root.__cause__:
            root = root.__cause__
        reason = str(root).strip().partition("\n")[0] or cause(root)
        raise InputError(f"PyTorch cannot {what}: {reason}") from error
    finally:
        logger.setLevel(level)
