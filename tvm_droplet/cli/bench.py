"""Time a library, and ONNX Runtime and OpenVINO beside it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ..errors import InputError
from ..measure.libraries import Comparison, compare
from ..report.accuracy import accuracy_lines, layer_lines
from ..report.summary import aligned
from ..report.units import latency
from ..runtime.dimensions import format_sizes
from .inputs import read_inputs
from .options import by_name, path, sizes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("library")
    parser.add_argument("--against", type=path, metavar="MODEL.onnx")
    parser.add_argument(
        "--shape",
        type=sizes,
        action="append",
        default=[],
        metavar="DIMENSION=N",
        help="hold one that has a range",
    )
    parser.add_argument("--inputs", metavar="FILE.npz", help="arrays to time on, by name")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    if several := [name for name, values in args.shape if len(values) > 1]:
        raise InputError(
            f"here --shape takes a dimension and one size, not a shape for {several[0]!r}"
        )
    fixed = {name: size for name, (size,) in by_name("--shape", args.shape).items()}
    given, *others = read_inputs([args.inputs]) if args.inputs else [None]
    if others:
        raise InputError(f"here --inputs takes one file, and {args.inputs} has {1 + len(others)}")
    timed = compare(path(args.library), args.against, fixed=fixed, given=given)
    if args.json:
        print(json.dumps(asdict(timed)))
        return
    sides = [
        (args.library, timed.secs, timed.secs_alone, timed.error),
        ("ONNX Runtime", timed.onnxruntime_secs, timed.onnxruntime_secs_alone, None),
        ("OpenVINO", timed.openvino_secs, timed.openvino_secs_alone, timed.openvino_error),
        (
            *("OpenVINO as it comes", timed.openvino_default_secs),
            *(timed.openvino_default_secs_alone, timed.openvino_default_error),
        ),
    ]
    at = f", at {format_sizes(timed.sizes)}" if timed.sizes else ""
    for name, secs, alone, error in sides:
        if secs and alone:
            apart = f" ({latency(alone)} alone)" if timed.ratio else ""
            off = "" if error is None else f"; error {error:.1e}"
            print(f"{name}: {latency(secs)}{apart} on {timed.threads} thread(s){at}{off}")
    if timed.ratio:
        print(f"latency over ONNX Runtime's: {timed.ratio:.2f}")
    if timed.openvino_ratio:
        print(f"latency over OpenVINO's: {timed.openvino_ratio:.2f} in float32", end="")
        print(f", {ratio:.2f} as it comes" if (ratio := timed.openvino_default_ratio) else "")
    if timed.accuracy:
        print("as it was tuned:", *accuracy_lines(timed.accuracy), sep="\n")
        print(*layer_lines(timed.accuracy), sep="\n")
    if timed.by_size:
        print("\n".join(_by_size(timed.by_size)))


def _by_size(points: list[Comparison]) -> list[str]:
    rows = [["sizes", "library"], *([format_sizes(x.sizes), latency(x.secs)] for x in points)]
    peers = {
        "ONNX Runtime": [x.onnxruntime_secs for x in points],
        "OpenVINO": [x.openvino_secs for x in points],
        "as it comes": [x.openvino_default_secs for x in points],
    }
    for name, times in peers.items():
        if any(times):
            rows[0] += [name, "ratio"]
            for row, point, secs in zip(rows[1:], points, times, strict=True):
                row += [latency(secs), f"{point.secs / secs:.2f}"] if secs else ["", ""]
    return aligned(rows)
