"""What a directory knows of whole models: their choices, the steps to them, and their times."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from ..experience.mixtures import Mixtures
from ..graph.choices import Decision, SiteKey
from .json_lines import replace_file
from .models_format_1 import by_key
from .profile import Profile
from .versions import newer_format

FILE_NAME = "droplet_models.json"
FORMAT_VERSION = 3  # 2 has keys in the place of phrases, and 3 adds the mixtures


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
    chosen: dict[SiteKey, str] = field(default_factory=dict)
    tried: dict[SiteKey, list[str]] = field(default_factory=dict)
    steps: list[ModelStep] = field(default_factory=list)
    latencies: Latencies | None = None
    profile: Profile | None = None
    mixtures: Mixtures = field(default_factory=Mixtures)


@dataclass(frozen=True)
class _StoredSite:
    decision: Decision
    shapes: tuple[tuple[int | str, ...], ...]
    digests: tuple[str, ...]
    chosen: str | None
    tried: list[str]


def read_models(folder: Path) -> dict[str, ModelRecord] | None:
    """By the workload's name. `None` if the file is damaged."""
    try:
        content = json.loads((folder / FILE_NAME).read_bytes())
        if content["format_version"] <= FORMAT_VERSION:
            models = dict(content["models"])
            return {name: _read(x, content["format_version"]) for name, x in models.items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError, msgspec.ValidationError):
        return None
    raise newer_format(folder / FILE_NAME, content["format_version"], FORMAT_VERSION)


def write_models(folder: Path, models: dict[str, ModelRecord]) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "models": {name: _written(record) for name, record in models.items()},
    }
    replace_file(folder / FILE_NAME, [json.dumps(content, indent=1).encode()])


def _read(stored: object, version: int) -> ModelRecord:
    fields = msgspec.convert(stored, dict[str, object])
    if version == 1:
        chosen = msgspec.convert(fields.pop("chosen", {}), dict[str, str])
        tried = msgspec.convert(fields.pop("tried", {}), dict[str, list[str]])
        record = msgspec.convert(fields, ModelRecord)
        record.chosen, record.tried = by_key(chosen, tried)
        return record
    sites = msgspec.convert(fields.pop("sites"), list[_StoredSite])
    record = msgspec.convert(fields, ModelRecord)
    for site in sites:
        key = SiteKey(site.decision, site.shapes, site.digests)
        if site.chosen is not None:
            record.chosen[key] = site.chosen
        if site.tried:
            record.tried[key] = site.tried
    return record


def _written(record: ModelRecord) -> dict[str, object]:
    sites = [
        asdict(_StoredSite(*key, record.chosen.get(key), record.tried.get(key, [])))
        for key in record.chosen | record.tried
    ]
    fields = asdict(record)
    del fields["chosen"], fields["tried"]
    return {"sites": sites, **fields}
