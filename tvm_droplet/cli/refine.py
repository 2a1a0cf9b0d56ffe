"""Descend from the best records of a work directory."""

from argparse import ArgumentParser, Namespace
from functools import partial

from ..tuner.api import refine
from .running import add_run_arguments, run_and_print


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory")
    add_run_arguments(parser)


def run(args: Namespace) -> None:
    run_and_print(partial(refine, args.directory), args)
