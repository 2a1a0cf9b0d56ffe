"""Run the onnx package's node tests that ONNX Runtime passes, through the whole compiler.

Each case is imported, checked, exported, loaded, and compared with the test's own outputs.
The exit status is 1 if any is wrong or ends in an exception that is not ours.
"""

from __future__ import annotations

import argparse
import logging
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from tvm_droplet.errors import InputError, TuningError
from tvm_droplet.frontend.onnx.sessions import opset_of, reference_outputs, within_reach
from tvm_droplet.runtime.loading import load
from tvm_droplet.targets.machine import TargetMachine
from tvm_droplet.targets.target import host_target, threads_of
from tvm_droplet.tuner.export import export
from tvm_droplet.tuner.reading import read_workload

# The tests pass shapes, axes and modes as inputs. Exporters store them as constants, and a library
# of static shapes needs them so. These are their names in the operators' schemas.
SETTINGS = """
    K M axes axis block_shape count delta depth dft_length ends frame_length frame_step image_shape
    limit lower_edge_hertz num_mel_bins output_shape pads ratio repeats roi sample_rate scales shape
    size sizes split start starts steps tiles training_mode upper_edge_hertz ConstantOfShape.input
    Loop.cond Trilu.k
"""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    expected: list[np.ndarray]
    rtol: float

    def difference(self, outputs: Sequence[np.ndarray]) -> str:
        for ours, theirs in zip(outputs, self.expected, strict=True):
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                return f"{ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
            if not (close := np.isclose(ours, theirs, self.rtol, 1e-6, equal_nan=True)).all():
                return f"{ours[~close][:4]} for {theirs[~close][:4]}"
        return ""


def cases() -> Iterator[Case]:
    """Those on numeric tensors that ONNX Runtime passes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # building the cases divides by zero on purpose
        tests = {test.name: test for test in collect_testcases(None)}
    settings = {name: _settings(test.model) for name, test in tests.items()}
    for name, test in tests.items():
        graph = test.model.graph
        types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
        if {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING} & set(types):
            continue
        arrays, expected = ([_as_array(value) for value in side] for side in test.data_sets[0])
        inputs = {value.name: array for value, array in zip(graph.input, arrays, strict=True)}
        for setting in settings.get(re.sub("_expanded.*", "", name), []):
            graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(setting), setting))
        case = Case(name, test.model, inputs, expected, test.rtol)
        try:
            if not case.difference(reference_outputs(within_reach(test.model), inputs)):
                yield case
        except InputError:
            continue


def _settings(model: onnx.ModelProto) -> list[str]:
    node, known = model.graph.node[0], SETTINGS.split()
    if node.domain or not onnx.defs.has(node.op_type):
        return []
    formals = onnx.defs.get_schema(node.op_type, opset_of(model)).inputs
    return [
        name
        for formal, name in zip(formals, node.input, strict=False)
        if name and (formal.name in known or f"{node.op_type}.{formal.name}" in known)
    ]


def _as_array(value: object) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def judge(case: Case) -> tuple[str, str]:
    """The verdict, and its reason."""
    logging.disable(logging.WARNING)
    target = host_target(threads=1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            # The check sees seeded inputs only, so the test's own come as a surprise.
            path = Path(folder, "case.so")
            export(read_workload(case.model, target), None, TargetMachine(target), path, {})
            difference = case.difference(load(path).run(case.inputs))
    except (InputError, TuningError) as error:
        return "refused", str(error)
    except Exception as error:
        return "raw exception", repr(error)
    return ("wrong", difference) if difference else ("right", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a part of the names, as a regex")
    pattern = parser.parse_args().pattern
    chosen = [case for case in cases() if re.search(pattern, case.name)]
    verdicts = Counter({"right": 0, "refused": 0, "wrong": 0, "raw exception": 0})
    with ProcessPoolExecutor(threads_of(host_target()), get_context("spawn")) as pool:
        for case, (verdict, reason) in zip(chosen, pool.map(judge, chosen), strict=True):
            verdicts[verdict] += 1
            if reason:
                print(f"{verdict}: {case.name}: {reason}", flush=True)
    print(f"{len(chosen)} cases:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()))
    return int(verdicts["wrong"] + verdicts["raw exception"] > 0)


if __name__ == "__main__":
    sys.exit(main())
