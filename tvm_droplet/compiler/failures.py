"""One-line causes from the long errors of TVM, ONNX Runtime and compilers."""

import re

_LONGEST_CAUSE = 300
# ONNX Runtime's status code, and the places in C++ that it and onnx name in their errors.
_SOURCE_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|/\S+:\d+: \w+: Assertion `.*?` failed: "
    r"|/\S+\.(cc|h):\d+ [^()]*\(([^()]|\([^()]*\))*\)( const)?"
)


def cause(error: BaseException) -> str:
    text = " ".join(_SOURCE_NOISE.sub("", str(error)).split()) or type(error).__name__
    return text if len(text) <= _LONGEST_CAUSE else text[: _LONGEST_CAUSE - 3] + "..."
