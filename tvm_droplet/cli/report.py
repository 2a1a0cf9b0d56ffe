"""Write DIRECTORY/report.html."""

from argparse import ArgumentParser, Namespace

from .options import path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=path)


def run(args: Namespace) -> None:
    from ..report.page import write_report  # matplotlib is slow to import

    print(write_report(args.directory))
