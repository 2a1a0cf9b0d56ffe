"""One-line causes from the long errors of TVM, ONNX Runtime and compilers."""

import re

_LONGEST_CAUSE = 300


def cause(error: BaseException) -> str:
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= _LONGEST_CAUSE else text[: _LONGEST_CAUSE - 3] + "..."
