"""A work directory that is open for writing: locked, checked and mended."""

import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import filelock
import numpy as np
import tvm
import tvm_ffi
from tvm.s_tir.meta_schedule.database import JSONDatabase, TuningRecord, Workload
from tvm.target import Target

from ..errors import InputError, cause, writing_to
from ..targets.config import TargetConfig
from ..targets.target import describe_target, same_machine, target_config
from . import manifest, trial_log
from .database import SAME_SECS
from .json_lines import append_lines, rewrite
from .kernels import KernelFigures, read_kernels, write_kernels
from .manifest import Manifest, TaskEntry, read_manifest
from .models import FILE_NAME as MODELS
from .models import read_models, write_models
from .records import RECORDS, WORKLOADS, RecordFiles, RecordJson, does_not_replay
from .trial_log import TaskLog, Trial

logger = logging.getLogger(__name__)

SET_ASIDE = "droplet_set_aside.txt"
_LOCK = "droplet.lock"
#: A directory of another target is refused. A function is given the stored one to judge.
TargetOrJudge: TypeAlias = Target | Callable[[Target], Target]


class WorkDirectory:
    def __init__(self, path: Path, target: TargetOrJudge) -> None:
        """Every refusal comes before the first write."""
        self.path = path
        try:
            self.manifest = read_manifest(path)
            models, files = read_models(path), RecordFiles(path)
            self._kernels = read_kernels(path)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        self.target = self._agreed_target(
            [self.manifest.target] if self.manifest else files.targets, target
        )
        self._check_tvm_version(files)
        own = target_config(self.target)
        if not all(same_machine(config, own) for config in files.targets):
            files.set_aside(lambda _, record: not same_machine(record[2] or own, own))
        self.workloads, self._lines = files.workloads, files.lines
        self.trials: list[Trial] = []
        self.models = models or {}
        self._logs: defaultdict[int, TaskLog] = defaultdict(TaskLog)
        with writing_to(self.path):
            self._add_trials(self._mend_trial_log())
            for name, content in (manifest.FILE_NAME, self.manifest), (MODELS, models):
                if content is None and (path / name).exists():
                    self._set_aside(name, [(path / name).read_bytes()])
                    (path / name).unlink()
            self.database = self._open_database(files)

    def line_of(self, mod: tvm.IRModule) -> int:
        """The workload's line in its file, which is appended if it is new."""
        digest = tvm_ffi.structural_hash(mod)
        if digest not in self._lines:
            with self._appending(WORKLOADS):
                self.workloads.append(self.database.commit_workload(mod))
            self._lines[digest] = len(self.workloads) - 1
        return self._lines[digest]

    def log_of(self, mod: tvm.IRModule) -> TaskLog:
        return self._logs[self.line_of(mod)]

    def describe(self, name: str, target: Target, tasks: list[TaskEntry]) -> None:
        config = target_config(target)
        self.manifest = Manifest(tvm.__version__, config, config.get("num-cores", 1), name, tasks)
        with writing_to(self.path):
            self.manifest.write(self.path)

    def store(self, records: Sequence[TuningRecord], trials: Sequence[Trial]) -> None:
        for record in records:
            with self._appending(RECORDS):
                self.database.commit_tuning_record(record)
        with writing_to(self.path):
            trial_log.append_trials(self.path, trials)
        self._add_trials(trials)

    def store_models(self) -> None:
        with writing_to(self.path):
            write_models(self.path, self.models)

    def store_kernels(self, figures: dict[int, KernelFigures]) -> None:
        self._kernels |= figures
        with writing_to(self.path):
            write_kernels(self.path, self._kernels)

    def withdraw(self, records: Sequence[TuningRecord]) -> None:
        """Set records aside, which would otherwise lead the database for ever."""
        files = RecordFiles(self.path)
        files.set_aside(lambda workload, record: any(_is(r, workload, record) for r in records))
        with writing_to(self.path):
            self.database = self._open_database(files)

    def _add_trials(self, trials: Sequence[Trial]) -> None:
        self.trials += trials
        for trial in trials:
            self._logs[trial.workload].add(trial)

    def _agreed_target(self, stored: list[TargetConfig], wanted: TargetOrJudge) -> Target:
        if not isinstance(wanted, Target):
            if not stored:
                raise InputError(f"{self.path} has no record that names a target")
            try:
                first = Target(stored[0])
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(
                    f"this TVM cannot read the target of {self.path}: {cause(error)}"
                ) from None
            wanted = wanted(first)
        for config in stored:
            if not same_machine(config, target_config(wanted)):
                raise InputError(
                    f"{self.path} was tuned for '{describe_target(config)}', not for "
                    f"'{describe_target(target_config(wanted))}': use another work directory"
                )
        return wanted

    def _check_tvm_version(self, files: RecordFiles) -> None:
        version = files.foreign_version
        written_by = self.manifest.tvm_version if self.manifest else tvm.__version__
        if written_by != tvm.__version__ and (version or files.set_aside(does_not_replay)):
            version = written_by
        if version:
            raise InputError(
                f"{self.path} was written by TVM {version}, and TVM {tvm.__version__} cannot read "
                "its records: use that TVM, or another work directory"
            )

    def _open_database(self, files: RecordFiles) -> JSONDatabase:
        try:
            return self._mend_and_open(files)
        except (ValueError, RuntimeError, TypeError):  # well-formed, but some trace does not apply
            files.set_aside(does_not_replay)
            return self._mend_and_open(files)

    def _mend_and_open(self, files: RecordFiles) -> JSONDatabase:
        for name, pieces in files.unreadable.items():
            self._set_aside(name, pieces)
            pieces.clear()
        if files.mend():
            logger.info("mended the record files in %s", self.path)
        return JSONDatabase(work_dir=str(self.path))

    def _mend_trial_log(self) -> list[Trial]:
        lines = list(trial_log.read_trials(self.path))
        self._set_aside(trial_log.FILE_NAME, [text for text, trial in lines if not trial])
        rewrite(self.path / trial_log.FILE_NAME, [text for text, trial in lines if trial])
        return [trial for _, trial in lines if trial]

    def _set_aside(self, source: str, pieces: list[bytes]) -> None:
        if pieces:
            path = self.path / SET_ASIDE
            append_lines(path, [b"", b"# " + source.encode(), *pieces], sync=True)
            logger.warning("%d unusable line(s) of %s were moved to %s", len(pieces), source, path)

    @contextlib.contextmanager
    def _appending(self, name: str) -> Iterator[None]:
        """TVM does not notice when its write fails."""
        with writing_to(self.path), (self.path / name).open("rb") as file:
            file.seek(0, os.SEEK_END)
            yield
            if not file.read(1 << 28).endswith(b"\n"):
                raise OSError("a line was cut short, as on a full disk")


def _is(record: TuningRecord, workload: Workload, stored: RecordJson) -> bool:
    """Whether `stored` is the JSON of that record."""
    ours, theirs = list(map(float, record.run_secs)), stored[1] or []
    is_as_fast = len(ours) == len(theirs) and np.allclose(ours, theirs, SAME_SECS, 0)
    return is_as_fast and tvm_ffi.structural_equal(record.workload.mod, workload.mod)


@contextlib.contextmanager
def open_directory(path: Path, target: TargetOrJudge) -> Iterator[WorkDirectory]:
    """The operating system holds the lock, so it ends with its process."""
    lock = filelock.FileLock(path / _LOCK, timeout=0)
    was_there = os.path.lexists(path / _LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another run is writing to {path}: wait, or use another directory"
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to the work directory {path}: {error.strerror}") from None
    try:
        yield WorkDirectory(path, target)
    except InputError:
        if not was_there:
            (path / _LOCK).unlink(missing_ok=True)
        raise
    finally:
        lock.release()
