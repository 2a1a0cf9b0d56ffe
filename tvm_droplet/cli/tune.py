"""Tune a kernel or a model; the same command resumes."""

import os
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ..compiler.export import check_exportable
from ..errors import InputError
from ..targets.target import resolve_target
from ..tuner.api import tune
from .inputs import read_inputs
from .options import by_name, pair, shape, share, sizes
from .options import path as expanded
from .running import add_run_arguments, run_and_print


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    workload = add("workload", help="an .onnx or .pt2 file, file.py:name, or a name from 'list'")
    workload.required = False  # after --inputs, it is taken for one of those
    add_run_arguments(parser)
    add("--keep-going", action="store_true", help="use all of --time, even if it does not help")
    add("--work-dir", metavar="DIR", help="default: tuning_logs/NAME")
    add("-o", "--output", metavar="FILE.so", help="write a verified library; or DIR/")
    add(
        "--deploy",
        type=expanded,
        metavar="DIR/NAME",
        help="write a C library, a header and a wheel",
    )
    add(
        "--also-for", action="append", default=[], metavar="CPU", help="a name, or a work directory"
    )
    add(
        "--shape",
        type=shape,
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="of an input or a dimension; a size may be a range, like 1..512",
    )
    add(
        "--typical",
        type=sizes,
        action="append",
        default=[],
        metavar="DIMENSION=16,64",
        help="the sizes in its range to tune for",
    )
    add(
        "--inputs",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE.npz",
        help="examples to check on, with arrays by name; or a folder of them",
    )
    add("--tolerance", type=share, metavar="2e-3", help="the relative error that outputs may have")
    add("--outputs", metavar="NAME,...", help="cut an ONNX model after these values")
    add("--start-at", metavar="NAME,...", help="cut it before these, which become its inputs")
    add(
        "--state",
        type=pair,
        action="append",
        default=[],
        metavar="INPUT=OUTPUT",
        help="a state is to pass this output back as that input",
    )
    add("--target", help="a name, a tag, JSON or 'llvm -mcpu=...' (default: this CPU)")


def run(args: Namespace) -> None:
    if args.workload is None:
        others = [x for x in args.inputs[1:] if not x.lower().endswith(".npz")]
        if not (others := [x for x in others if not expanded(x).is_dir()]):
            raise InputError("the following arguments are required: workload")
        args.workload = others[-1]
        args.inputs.remove(args.workload)
    shapes, typical = by_name("--shape", args.shape), by_name("--typical", args.typical)
    inputs = read_inputs(args.inputs) or None
    output = args.output and _library_path(args.output, args.workload)
    options = {
        "target": args.target,
        "work_dir": args.work_dir,
        "shapes": shapes,
        "typical": typical,
        "tolerance": args.tolerance,
        "outputs": None if args.outputs is None else args.outputs.split(","),
        "start_at": None if args.start_at is None else args.start_at.split(","),
        "state": by_name("--state", args.state),
    }
    if args.also_for and not args.deploy:
        raise InputError("--also-for goes with --deploy")
    if args.deploy:
        _check_deployable(args)
    call = partial(tune, args.workload, inputs=inputs, keep_going=args.keep_going, **options)
    run_and_print(call, args, output)


def _check_deployable(args: Namespace) -> None:
    """What is bound to fail does so before the tuning."""
    from ..deployment.files import Files
    from ..tuner.deploying import other_targets

    Files.at(args.deploy, args.cc)
    other_targets(resolve_target(args.target, args.threads, remote=bool(args.rpc)), args.also_for)


def _library_path(text: str, workload: str) -> str:
    """With a slash at its end, it is the folder of a library named like the workload."""
    path = os.path.expanduser(text)
    if path.endswith(os.sep):
        try:
            os.makedirs(path, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {path}: {error.strerror}") from None
        path += Path(workload.partition(":")[0]).stem + ".so"
    check_exportable(Path(path))
    return path
