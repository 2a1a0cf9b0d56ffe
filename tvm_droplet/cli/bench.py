"""Time a library, and ONNX Runtime and OpenVINO beside it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ..measure.libraries import compare
from ..report.units import latency
from .options import path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("library")
    parser.add_argument("--against", type=path, metavar="MODEL.onnx")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    timed = compare(path(args.library), args.against)
    if args.json:
        print(json.dumps(asdict(timed)))
        return
    sides = [(args.library, timed.secs, timed.secs_alone)]
    if timed.onnxruntime_secs and timed.onnxruntime_secs_alone:
        sides.append(("ONNX Runtime", timed.onnxruntime_secs, timed.onnxruntime_secs_alone))
    if timed.openvino_secs and timed.openvino_secs_alone:
        sides.append(("OpenVINO", timed.openvino_secs, timed.openvino_secs_alone))
    for name, secs, alone in sides:
        apart = f" ({latency(alone)} alone)" * (len(sides) > 1)
        print(f"{name}: {latency(secs)}{apart} on {timed.threads} thread(s)")
    if timed.ratio:
        print(f"latency over ONNX Runtime's: {timed.ratio:.2f}")
    if timed.openvino_ratio:
        print(f"latency over OpenVINO's: {timed.openvino_ratio:.2f}")
