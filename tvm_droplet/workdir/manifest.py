"""What a work directory was made for."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from ..targets.config import TargetConfig
from .json_lines import replace_file
from .versions import newer_format

FILE_NAME = "droplet_manifest.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class TaskEntry:
    name: str
    workload: int  # its line in the workload file, from 0
    calls: float
    flop: float


@dataclass(frozen=True)
class Manifest:
    tvm_version: str
    target: TargetConfig
    threads: int
    workload: str
    tasks: list[TaskEntry]

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        replace_file(folder / FILE_NAME, [json.dumps(content, indent=1).encode()])


def read_manifest(folder: Path) -> Manifest | None:
    """`None` if there is none, or it is damaged."""
    try:
        content = json.loads((folder / FILE_NAME).read_bytes())
        if content["format_version"] <= FORMAT_VERSION:
            manifest = msgspec.convert(content, Manifest)
            return manifest if isinstance(manifest.target["kind"], str) else None
    except (FileNotFoundError, ValueError, TypeError, KeyError, msgspec.ValidationError):
        return None
    raise newer_format(folder, content["format_version"], FORMAT_VERSION)
