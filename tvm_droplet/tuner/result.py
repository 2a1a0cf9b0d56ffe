"""What `tune()` and `refine()` return."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tvm.s_tir import meta_schedule as ms

from ..errors import require_names
from ..report.progress import Progress
from ..report.summary import Summary, render
from ..targets.machine import TargetMachine
from ..workdir.manifest import Manifest
from .export import export
from .workload import Workload

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Result(Summary):
    """A finished or interrupted run, with the figures of its `Summary`. ``print`` shows them."""

    #: The records, as ``compile_tir`` and ``MetaScheduleApplyDatabase`` take them.
    database: ms.Database
    _workload: Workload
    _machine: TargetMachine
    _folder: Path
    _manifest: Manifest | None  # a later run in the directory replaces the file
    _progress: Progress
    #: What the check of the latest `export` or `deploy` had to leave out. Only a library for which
    #: this is empty is verified.
    unchecked: list[str] = field(default_factory=list)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        inputs: Mapping[str, np.ndarray] | None = None,
        cc: str | None = None,
    ) -> None:
        """Compile the best schedules into one library, and write it if its outputs are right.

        After a remote run, it is checked on one of the servers.

        Parameters
        ----------
        path : path
            Where to write it. A file that is there stays if the check fails.
        inputs : mapping, optional
            Arrays to check on, by name. By default those of the run.
        cc : str, optional
            The compiler that links it. By default that of the run.
        """
        require_names("inputs", inputs, "arrays")
        machine = replace(self._machine, cc=cc or self._machine.cc)
        library = Path(path).expanduser()
        with self._progress.stage(f"exporting {library}"):
            unchecked = export(self._workload, self.database, machine, library, inputs or {})
        self._note(library, unchecked)

    def deploy(
        self,
        path: str | os.PathLike[str],
        *,
        also_for: Sequence[str | os.PathLike[str]] = (),
        cc: str | None = None,
    ) -> list[Path]:
        """Write a library that needs no TVM, its C header and a wheel, and return their paths.

        Parameters
        ----------
        path : path
            The folder and the name: ``dist/net`` gives ``dist/libnet.so``, ``dist/net.h``, and a
            wheel that is imported as ``net``. Nothing is written if the check fails.
        also_for : list, optional
            More CPUs for the same file. Each is a work directory in which the workload was tuned
            for that CPU, or a name such as ``"haswell"``, which gets this run's schedules.
        cc : str, optional
            The compiler that links it. By default that of the run.
        """
        from .deploying import deploy  # or every worker would import its templates' engine

        machine = replace(self._machine, cc=cc or self._machine.cc)
        name = Path(path).expanduser()
        with self._progress.stage(f"deploying {name}"):
            files, unchecked = deploy(self._workload, self.database, machine, name, also_for)
        self._note(files[0], unchecked)
        return files

    def plot(self) -> "Figure":
        """Latency against tuning time, with the phases marked, as a matplotlib figure."""
        from ..report.charts import latency_figure
        from ..report.reading import read_history

        return latency_figure(read_history(self._folder, self._manifest))

    def _note(self, library: Path, unchecked: list[str]) -> None:
        self.unchecked = list(dict.fromkeys(unchecked))
        for gap in self.unchecked:
            logger.warning("%s is not verified: the check left out %s", library, gap)

    def __repr__(self) -> str:
        return render(self)


class Interrupted(KeyboardInterrupt):
    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result
