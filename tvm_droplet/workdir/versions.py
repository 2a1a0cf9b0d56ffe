"""What every versioned file of a work directory says of a later release's format."""

from pathlib import Path

from ..errors import InputError


def newer_format(path: Path, version: object, known: int) -> InputError:
    return InputError(
        f"{path} has format version {version}, but this release reads up to version {known}: "
        "upgrade tvm_droplet, or use another work directory"
    )
