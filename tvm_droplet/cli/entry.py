"""The ``tvm-droplet`` command: its parser, and its exit status."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

import tvm

from ..cpu.cpu import Cpu
from ..errors import InputError, TuningError, suggest
from ..report.summary import describe_machine
from ..targets.target import host_target, target_config
from ..targets.telemetry import switch_off_telemetry
from ..tuner.result import Interrupted
from . import bench, cache, listing, profile, refine, report, tune
from .interruption import EXIT_STATUS, prompt_exit

DONE, FAILED, BAD_INPUT = 0, 1, 2
# True at any moment. A search that is interrupted has a summary, which says how to go on.
_INTERRUPTED_RUN = (
    "interrupted: any stored trials are kept; reading, checking and exporting start over"
)
_COMMANDS = {
    "tune": tune,
    "refine": refine,
    "report": report,
    "bench": bench,
    "profile": profile,
    "list": listing,
    "cache": cache,
}


def main(argv: Sequence[str] | None = None) -> int:
    switch_off_telemetry()  # before a user's script or PyTorch can load ONNX Runtime
    argv = sys.argv[1:] if argv is None else argv
    notice = _INTERRUPTED_RUN if argv and argv[0] in ("tune", "refine") else "interrupted"
    try:
        with prompt_exit(notice):
            arguments = parse(argv)
            arguments.run(arguments)
            sys.stdout.flush()
    except (InputError, TuningError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt as interrupt:
        if not isinstance(interrupt, Interrupted):  # that one has shown its summary
            print(notice, file=sys.stderr)
        return EXIT_STATUS
    except BrokenPipeError:  # its reader has seen enough, as ``head`` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes at exit
        return FAILED
    return DONE


class _Parser(argparse.ArgumentParser):
    """Its errors are one line, and it knows its flags, to offer the nearest."""

    flags: tuple[str, ...] = ()

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self.flags += names
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="tvm-droplet", description="Tune kernels and models with Apache TVM.")
    parser.add_argument("--version", action="store_true", help="with TVM's, and this CPU")
    parser.set_defaults(run=_version)
    commands = parser.add_subparsers(metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        about = module.__doc__
        # An abbreviation that works today would break when a later option shares its start.
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    if argv and not argv[0].startswith("-") and argv[0] not in _COMMANDS:
        raise InputError(f"unknown command '{argv[0]}'{suggest(argv[0], _COMMANDS)}")
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = commands.choices.get(arguments.command, parser).flags
        hint = suggest(unknown[0].partition("=")[0], flags) if unknown[0].startswith("-") else ""
        raise InputError(f"unknown argument '{unknown[0]}'{hint}")
    if arguments.version == bool(arguments.command):
        parser.error("give either a COMMAND or --version")
    return arguments


def _version(_: argparse.Namespace) -> None:
    target = host_target()
    cpu = Cpu.of(target)
    assert cpu is not None
    print(f"tvm-droplet {metadata.version('tvm_droplet')}\nTVM {tvm.__version__}")
    print(f"CPU {describe_machine(target_config(target))}, {cpu.bits}-bit vectors")
