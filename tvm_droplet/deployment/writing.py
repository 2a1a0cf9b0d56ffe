"""Write a deployment, once the code for each of its CPUs has passed the check."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..compiler.export import examine, scratch_beside
from ..errors import TuningError, cause
from ..program.linking import Build, glibc_of, link, rendered
from ..runtime.deployed import NativeEngine
from ..runtime.metadata import DEPLOYMENT, Metadata, Signature
from ..runtime.snapshot import snapshot_of
from ..targets.linker import find_linker
from ..targets.target import architecture_of, host_target, required_features, runs_here, threads_of
from ..verify.on_trial import OnTrial
from ..verify.reference import References
from .files import Files
from .wheel import wheels_in, write_wheel

logger = logging.getLogger(__name__)


def write_deployment(
    builds: Sequence[Build],
    signature: Signature,
    references: References,
    cc: str | None,
    files: Files,
) -> tuple[list[Path], list[str]]:
    """Returns the library, the header and the wheel, and the probes that had to be dropped.

    The builds come best first.
    """
    dropped: list[str] = []
    with scratch_beside(files.library) as folder:
        draft = files._replace(folder=folder)
        _link(builds, signature, find_linker(cc, builds[0].target), draft)
        for number, build in enumerate(builds):
            library, cpu = draft.library, build.cpu
            if not runs_here(build.target):
                logger.warning(
                    "this machine cannot run the code for %s: its schedules are checked as "
                    "compiled for this CPU",
                    cpu,
                )
                twin, stand_in = (
                    Files(folder / str(number), files.name),
                    Build(build.program, host_target()),
                )
                twin.folder.mkdir()
                _link([stand_in], signature, find_linker(), twin)
                library, cpu = twin.library, stand_in.cpu
            fault, its_dropped = _examine(library, cpu, signature, references)
            dropped += its_dropped
            if fault:
                raise TuningError(f"{files.library} was not written, for on {build.cpu} {fault}")
        written, older = [draft.library, draft.header, write_wheel(draft)], wheels_in(files)
        for path in written:
            os.replace(path, files.folder / path.name)
        for path in older:  # pip refuses a folder's wheels if two have one name
            if path.name != written[-1].name:
                path.unlink()
    return [files.folder / path.name for path in written], dropped


def _link(builds: Sequence[Build], signature: Signature, linker: list[str], files: Files) -> None:
    last, threads = builds[-1], max(threads_of(build.target) for build in builds)
    machine = architecture_of(last.target), last.cpu, required_features(last.target)
    metadata = Metadata(
        DEPLOYMENT,
        [replace(signature, symbol=files.name)],
        threads,
        *machine,
        optional_outputs=True,
    )
    link(builds, metadata, linker, files.library)
    files.header.write_text(rendered("public.h", metadata, glibc=glibc_of(files.library)))


def _examine(
    path: Path, cpu: str, signature: Signature, references: References
) -> tuple[str | None, list[str]]:
    with snapshot_of(path) as file:
        trial = OnTrial.native(signature, NativeEngine(file, None, cpu))
    try:
        return examine(trial, [signature], references())
    except RuntimeError as error:
        return f"it does not run: {cause(error)}", []
