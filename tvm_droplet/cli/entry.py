"""The ``tvm-droplet`` command: arguments in, text out."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..compiler.export import check_exportable
from ..errors import InputError, TuningError, suggest
from ..measure.libraries import compare
from ..report import units
from ..tuner import interruption
from ..tuner.api import refine, tune
from ..tuner.result import Interrupted, Result
from ..zoo.kernels import KERNELS, default_sizes
from ..zoo.models import DESCRIPTIONS
from . import options

DONE, FAILED, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with interruption.prompt_exit():
            arguments = _parse(sys.argv[1:] if argv is None else argv)
            arguments.command(arguments)
    except (InputError, TuningError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt as interrupt:
        if not isinstance(interrupt, Interrupted):  # that one has shown its summary
            print(interruption.ADVICE, file=sys.stderr)
        return interruption.EXIT_STATUS
    return DONE


def _tune(arguments: argparse.Namespace) -> None:
    common = _run_options(arguments)
    shapes = options.parse_shapes(arguments.shape)
    inputs = options.read_inputs(arguments.inputs) if arguments.inputs else None
    if arguments.output:
        check_exportable(arguments.output)
    _run(
        lambda: tune(
            arguments.workload,
            target=arguments.target,
            work_dir=arguments.work_dir,
            shapes=shapes,
            inputs=inputs,
            **common,
        ),
        arguments.json,
        arguments.output,
    )


def _refine(arguments: argparse.Namespace) -> None:
    common = _run_options(arguments)
    _run(lambda: refine(arguments.directory, **common), arguments.json, None)


def _run(call: Callable[[], Result], as_json: bool, output: str | None) -> None:
    def print_json(result: Result, library: str | None) -> None:
        print(json.dumps({**dataclasses.asdict(result._summary), "library": library}))

    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's script may print
            result = call()
    except Interrupted as interrupt:
        if as_json:
            print_json(interrupt.result, None)
        raise
    if not as_json:
        print(result, flush=True)
    if output:
        result.export(output)
    if as_json:
        print_json(result, output)
    elif output:
        print(f"  verified library in {output}")


def _bench(arguments: argparse.Namespace) -> None:
    timed = compare(arguments.library, arguments.against)
    if arguments.json:
        print(json.dumps({**dataclasses.asdict(timed), "ratio": timed.ratio}))
        return
    sides = [(arguments.library, timed.secs, timed.secs_alone)]
    if timed.onnxruntime_secs and timed.onnxruntime_secs_alone:
        sides.append(("ONNX Runtime", timed.onnxruntime_secs, timed.onnxruntime_secs_alone))
    for name, secs, alone in sides:
        apart = f" ({units.latency(alone)} alone)" * (len(sides) > 1)
        print(f"{name}: {units.latency(secs)}{apart} on {timed.threads} thread(s)")
    if timed.ratio:
        print(f"latency over ONNX Runtime's: {timed.ratio:.2f}")


def _report(arguments: argparse.Namespace) -> None:
    from ..report.page import write_report

    print(write_report(Path(arguments.directory)))


def _list(_: argparse.Namespace) -> None:
    print("Kernels (give the sizes that you want changed):")
    for name, kernel in KERNELS.items():
        sizes = ",".join(f"{key}={value}" for key, value in default_sizes(name).items())
        print(f"  {name}:{sizes}\n      {kernel.__doc__}")
    print("Models (with seeded weights):")
    for name, description in DESCRIPTIONS.items():
        print(f"  {name:14}{description}")


def _run_options(arguments: argparse.Namespace) -> dict[str, Any]:
    def count(option: str, minimum: int) -> int | None:
        text = getattr(arguments, option)
        return None if text is None else options.parse_count(f"--{option}", text, minimum)

    return {
        "time_limit": None if arguments.time is None else options.parse_duration(arguments.time),
        "trials": count("trials", 0),
        "threads": count("threads", 1),
        "seed": count("seed", 0) or 0,
        "rpc": options.parse_rpc(arguments.rpc, arguments.rpc_key),
        "cc": arguments.cc,
    }


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="tvm-droplet", description="Tune kernels and models with Apache TVM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None], about: str) -> Any:
        # An abbreviation that works today would break when a later option shares its start.
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=run)
        return sub

    tuning = command("tune", _tune, "tune a kernel or a model; the same command resumes")
    tuning.add_argument("workload", help="an .onnx file, file.py:name, or a name from 'list'")
    refining = command("refine", _refine, "descend from the best records of a work directory")
    refining.add_argument("directory")
    for sub in (tuning, refining):
        sub.add_argument("--time", help="such as 90s, 5m or 1h30m (default: 60s without --trials)")
        sub.add_argument(
            "--trials", metavar="N", help="schedules to measure; 0 uses what is stored"
        )
        sub.add_argument("--threads", metavar="N", help="default: TVM_NUM_THREADS, or all cores")
        sub.add_argument("--seed", metavar="N")
        sub.add_argument("--rpc", metavar="HOST:PORT", help="measure on this tracker's servers")
        sub.add_argument("--rpc-key", metavar="KEY", help="the key of those servers")
        sub.add_argument("--cc", metavar="COMPILER", help="a cross-compiler for the target")
    tuning.add_argument("--work-dir", metavar="DIR", help="default: tuning_logs/NAME")
    tuning.add_argument("-o", "--output", metavar="FILE.so", help="write a verified library")
    tuning.add_argument("--shape", action="append", default=[], metavar="NAME=1x3x224x224")
    tuning.add_argument("--inputs", metavar="FILE.npz", help="arrays to check on, by name")
    tuning.add_argument(
        "--target", help="a name, a tag, JSON or 'llvm -mcpu=...' (default: this CPU)"
    )
    command("report", _report, "write DIRECTORY/report.html").add_argument("directory")
    bench = command("bench", _bench, "time a library, and ONNX Runtime beside it")
    bench.add_argument("library")
    bench.add_argument("--against", metavar="MODEL.onnx")
    for sub in (tuning, refining, bench):
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    command("list", _list, "show the built-in workloads")

    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        raise InputError(f"unknown command '{argv[0]}'{suggest(argv[0], commands.choices)}")
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        known = (
            commands.choices[argv[0]]._option_string_actions if argv[0] in commands.choices else []
        )
        hint = suggest(unknown[0].partition("=")[0], known) if unknown[0].startswith("-") else ""
        raise InputError(f"unknown argument '{unknown[0]}'{hint}")
    return arguments
