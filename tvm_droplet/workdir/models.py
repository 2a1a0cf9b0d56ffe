"""What a directory knows of whole models: their choices, the steps to them, and their times."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from ..errors import InputError
from .json_lines import replace_file
from .profile import Profile

FILE_NAME = "droplet_models.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Latencies:
    """Of one call, timed in turns with each other."""

    secs: float
    untuned_secs: float
    onnxruntime_secs: float | None


@dataclass(frozen=True)
class ModelStep:
    move: str
    gain: float  # the model's former latency over its new one


@dataclass
class ModelRecord:
    chosen: dict[str, str] = field(default_factory=dict)
    tried: dict[str, list[str]] = field(default_factory=dict)
    steps: list[ModelStep] = field(default_factory=list)
    latencies: Latencies | None = None
    profile: Profile | None = None


def read_models(folder: Path) -> dict[str, ModelRecord] | None:
    """By the workload's name. `None` if the file is damaged."""
    try:
        content = json.loads((folder / FILE_NAME).read_bytes())
        if content["format_version"] <= FORMAT_VERSION:
            return msgspec.convert(content["models"], dict[str, ModelRecord])
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError, msgspec.ValidationError):
        return None
    raise InputError(
        f"{folder / FILE_NAME} has format version {content['format_version']}, but this release "
        f"reads up to version {FORMAT_VERSION}: upgrade tvm_droplet, or use another work directory"
    )


def write_models(folder: Path, models: dict[str, ModelRecord]) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "models": {k: asdict(x) for k, x in models.items()},
    }
    replace_file(folder / FILE_NAME, [json.dumps(content, indent=1).encode()])
