"""Show where a model's library spends its time."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ..measure.profiling import profile_library
from ..report.profile import render_profile
from .options import path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("library", type=path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    profile = profile_library(args.library)
    if not args.json:
        print(render_profile(profile))
        return
    content = asdict(profile)
    for entry, kernel in zip(content["kernels"], profile.kernels, strict=True):
        entry["limited_by"], entry["limit_secs"] = kernel.bound(profile.limits)
    print(json.dumps(content))
