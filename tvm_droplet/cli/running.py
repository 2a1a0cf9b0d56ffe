"""The options and the output that ``tune`` and ``refine`` share."""

import contextlib
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, fields

from ..errors import InputError
from ..report.summary import Summary
from ..tuner.result import Interrupted, Result
from .options import address, count, duration


def add_run_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--time", type=duration, help="such as 90s, 5m or 1h30m (default: 60s without --trials)")
    add("--trials", type=count, metavar="N", help="schedules to measure; 0 uses what is stored")
    add("--threads", type=count, metavar="N", help="default: TVM_NUM_THREADS, or all cores")
    add("--seed", type=count, default=0, metavar="N")
    add("--rpc", type=address, metavar="HOST:PORT", help="measure on this tracker's servers")
    add("--rpc-key", metavar="KEY", help="the key of those servers")
    add("--cc", metavar="COMPILER", help="a cross-compiler for the target")
    add("--json", action="store_true", help="print one JSON object")


def run_and_print(call: Callable[..., Result], args: Namespace, output: str | None = None) -> None:
    if (args.rpc, args.rpc_key) != (None, None) and not (args.rpc and args.rpc_key):
        raise InputError("--rpc HOST:PORT and --rpc-key KEY go together")
    options = {name: getattr(args, name) for name in ("trials", "threads", "seed", "cc")}
    rpc = (*args.rpc, args.rpc_key) if args.rpc else None
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's script may print
            result = call(time_limit=args.time, rpc=rpc, **options)
    except Interrupted as interrupt:
        if args.json:
            _print_json(interrupt.result, None, [], [])
        raise
    if not args.json:
        print(result, flush=True)
    unchecked: list[str] = []
    if output:
        result.export(output)
        unchecked += result.unchecked
    if output and not args.json:
        label = "library, checked only in part," if unchecked else "verified library"
        print(f"  {label} in {output}", flush=True)
    where = getattr(args, "deploy", None)
    deployed = list(map(str, result.deploy(where, also_for=args.also_for))) if where else []
    unchecked += [gap for gap in result.unchecked if gap not in unchecked]
    if args.json:
        _print_json(result, output, deployed, unchecked)
    elif deployed:
        print(f"  deployed as {', '.join(deployed)}")


def _print_json(
    result: Result, library: str | None, deployed: list[str], unchecked: list[str]
) -> None:
    figures = {field.name: getattr(result, field.name) for field in fields(Summary)}
    written = {"library": library, "deployed": deployed, "unchecked": unchecked}
    print(json.dumps(figures | written, default=asdict))
