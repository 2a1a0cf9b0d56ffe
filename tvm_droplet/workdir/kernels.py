"""What the latest runs have measured of single kernels at their ends."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from .json_lines import replace_file
from .versions import newer_format

FILE_NAME = "droplet_kernels.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class KernelFigures:
    secs: float
    threads: int | None  # of a CPU
    gain_over_untuned: float | None
    speedup: float | None  # over the unscheduled kernel
    #: The stored time of the record that they are of. A later best has none of these figures.
    of_record: float


def read_kernels(folder: Path) -> dict[int, KernelFigures]:
    """By the workload's line. Any run measures them again, so a damaged file counts as none."""
    try:
        content = json.loads((folder / FILE_NAME).read_bytes())
        if content["format_version"] <= FORMAT_VERSION:
            return msgspec.convert(content["kernels"], dict[int, KernelFigures], str_keys=True)
    except (FileNotFoundError, ValueError, TypeError, KeyError, msgspec.ValidationError):
        return {}
    raise newer_format(folder / FILE_NAME, content["format_version"], FORMAT_VERSION)


def write_kernels(folder: Path, kernels: dict[int, KernelFigures]) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "kernels": {line: asdict(figures) for line, figures in kernels.items()},
    }
    replace_file(folder / FILE_NAME, [json.dumps(content, indent=1).encode()])
