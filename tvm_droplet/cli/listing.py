"""Show the built-in workloads."""

from argparse import ArgumentParser, Namespace

from ..zoo.kernels import DEFAULT_SIZES, KERNELS
from ..zoo.models import DESCRIPTIONS


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(_: Namespace) -> None:
    print("Kernels (give the sizes that you want changed):")
    for name, kernel in KERNELS.items():
        sizes = ",".join(f"{key}={value}" for key, value in DEFAULT_SIZES[name].items())
        print(f"  {name}:{sizes}\n      {kernel.__doc__}")
    print("Models (with seeded weights):")
    for name, description in DESCRIPTIONS.items():
        print(f"  {name:14}{description}")
