"""Run the onnx package's node tests for the operators of the built-in models and MiniLM.

Usage: python benchmarks/onnx_nodes.py [OPERATOR ...]

Each float32 case is imported, exported, loaded, and compared with the test's own expected outputs.
The exit status is 1 if any case is silently wrong.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from tvm_droplet.errors import InputError, TuningError
from tvm_droplet.runtime.loading import load
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.targets.target import host_target
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

OPERATORS = """
    Add AveragePool BatchNormalization Cast Clip Concat Constant Conv Div Dropout Erf Flatten Gather
    Gemm GlobalAveragePool LRN MatMul MaxPool Mul Pow ReduceMean Relu Reshape Shape Slice Softmax
    Sqrt Sub Sum Transpose Unsqueeze
"""
# The tests pass shapes, axes and modes as inputs, from this position on. Exporters store them as
# constants, and a library of static shapes needs them so.
FIRST_SETTING = {"Dropout": 1, "ReduceMean": 1, "Reshape": 1, "Slice": 1, "Unsqueeze": 1}


def is_float32_case(case: TestCase, operators: list[str]) -> bool:
    """One node of a wanted operator, all of whose floating-point tensors are float32."""
    graph, types = case.model.graph, onnx.TensorProto
    used = {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
    return (
        len(graph.node) == 1
        and graph.node[0].op_type in operators
        and "expanded" not in case.name
        and types.FLOAT in used
        and used <= {types.FLOAT, types.BOOL, types.INT32, types.INT64, types.UINT32, types.UINT64}
    )


def as_array(value: object) -> np.ndarray:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value)


def run_case(case: TestCase, path: Path) -> tuple[str, str]:
    """Return the verdict and its reason."""
    graph = case.model.graph
    arrays, expected = ([as_array(value) for value in values] for values in case.data_sets[0])
    inputs = {value.name: array for value, array in zip(graph.input, arrays, strict=True)}
    node = graph.node[0]
    for name in filter(None, node.input[FIRST_SETTING.get(node.op_type, len(node.input)) :]):
        graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
    target = host_target()
    try:
        # The check before tuning sees seeded inputs only, so the test's own come as a surprise.
        export(read_workload(case.model, target), None, TargetMachine(target), path, {})
        outputs = load(path).run(inputs)
    except (InputError, TuningError) as error:
        return "refused", str(error)
    for ours, theirs in zip(outputs, expected, strict=True):
        alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not (alike and np.allclose(ours, theirs, case.rtol, 1e-6, equal_nan=True)):
            return "silently wrong", f"{ours.ravel()[:4]} for {theirs.ravel()[:4]}"
    return "match", ""


def main() -> int:
    operators = sys.argv[1:] or OPERATORS.split()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # building the cases divides by zero on purpose
        cases = [case for case in collect_testcases(None) if is_float32_case(case, operators)]
    verdicts = Counter({"match": 0, "refused": 0, "silently wrong": 0})
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            verdict, reason = run_case(case, Path(folder, "case.so"))
            verdicts[verdict] += 1
            if reason:
                print(f"{verdict}: {case.name}: {reason}", flush=True)
    print(f"{len(cases)} cases:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()))
    return int(verdicts["silently wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
