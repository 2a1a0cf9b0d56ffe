"""`tune()` and `refine()`."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import InputError, require_count, require_share
from ..experience.experience import Experience
from ..loops.nests.notes import nest_plan_of
from ..measure.process.fork_client import ForkServer
from ..program.models import has_native_runtime
from ..report.progress import Progress
from ..shapes.settling import Shapes, Typical
from ..targets.machine import resolve_machine
from ..targets.rpc import tracker_from
from ..targets.target import TargetSpec
from ..workdir.database import best_secs, ranked_records
from ..workdir.directory import WorkDirectory, open_directory
from ..workdir.records import require_records
from .budget import Budget
from .contexts import sparing_tvms_logging
from .model_run import ModelRun
from .reading import read_workload
from .remembering import Remembering
from .result import Interrupted, Result
from .run import Run
from .workload import Task, Workload


def tune(
    workload: object,
    *,
    target: TargetSpec | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    time_limit: float | None = None,
    trials: int | None = None,
    trials_per_task: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    shapes: Shapes | None = None,
    typical: Typical | None = None,
    inputs: object = None,
    tolerance: float | None = None,
    outputs: Sequence[str] | None = None,
    start_at: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    rpc: object = None,
    cc: str | None = None,
    keep_going: bool = False,
    progress: bool = True,
) -> Result:
    """Tune a kernel or a model. The same call resumes, with a new budget.

    Parameters
    ----------
    workload : PrimFunc, IRModule, ModelProto, torch.nn.Module, ExportedProgram, path or str
        A kernel, a module of kernels, a Relax module, an ONNX or PyTorch model or its file,
        ``"file.py:name"``, or a built-in name such as ``"matmul:m=512"``.
    target : Target, dict or str, optional
        By default this CPU.
    work_dir : path, optional
        By default ``tuning_logs/<the workload's name>``.
    time_limit : float, optional
        Seconds, counted from the call. With neither budget, 60; with both, the first to run out.
    trials : int, optional
        Schedules to measure. With 0, the result holds what is stored.
    trials_per_task : int, optional
        The most of those that one kernel gets. The run ends early once all have had them.
    seed : int
        For the search. Timings differ from run to run, and so does its course.
    threads : int, optional
        As in `host_target`.
    shapes : mapping, optional
        By an input's name its shape, or by a dimension's name its size. A size may be a `range`,
        or text such as ``"1..512"``; one library then takes all sizes in it.
    typical : mapping, optional
        By the name of a dimension with a range, the sizes to tune for.
    inputs : mapping or list, optional
        Arrays to check (and, for kernels, to time) on, by name. PyTorch's may also be tensors,
        and in a tuple by position. A model also takes a list of such examples.
    tolerance : float, optional
        The relative error (in the Euclidean norm) that each float output of a model may have on
        its examples. Layers then get narrower arithmetic, where that is faster.
    outputs : list of str, optional
        Values of an ONNX model to return in place of its outputs. What follows them is cut off.
    start_at : list of str, optional
        Values of an ONNX model that become its inputs. What computes them is cut off.
    state : mapping, optional
        By an input of an ONNX model, the output that a state is to pass back in its place. Caches
        and the values of recurrent layers are found without this.
    rpc : (host, port, key) or RPCConfig, optional
        Measure on all free servers with that key at an RPC tracker. It needs a `target`.
    cc : str, optional
        The C compiler that links kernels: a cross-compiler, for another architecture.
    keep_going : bool
        Use all of `time_limit` on a model, even when more time is not expected to help.
    progress : bool
        Whether to show progress and notices on stderr.

    Raises
    ------
    InputError
        Before any tuning, if the workload, an option or the directory cannot be used.
    TuningError
        If every schedule failed, or nothing could be stored.
    """
    budget = Budget.from_now(time_limit, trials, trials_per_task)
    require_count("seed", seed, minimum=0)
    tolerance = None if tolerance is None else require_share("tolerance", tolerance)
    machine = resolve_machine(target, threads, rpc, cc)
    if tolerance and (machine.tracker or not has_native_runtime(machine.target)):
        raise InputError("a tolerance is for this machine's CPU, on Linux; not for a GPU or RPC")
    with _running(progress) as display:
        for_target = partial(
            read_workload,
            workload,
            shapes=shapes,
            typical=typical,
            inputs=inputs,
            outputs=outputs,
            start_at=start_at,
            state=state,
            seed=seed,
        )
        is_here = machine.tracker is None
        memory = Remembering(machine.target, display, is_here=is_here, has_trials=trials != 0)
        read = for_target(machine.target, progress=display, recall=memory.so_far)
        if tolerance and not read.model:
            raise InputError("a tolerance is for models: a kernel keeps the types that it has")
        read = replace(read, for_target=for_target, tolerance=tolerance)
        folder = re.sub(r"[^\w=.-]+", "_", read.name).lstrip(".")[:100] or "main"
        path = Path("tuning_logs", folder) if work_dir is None else Path(work_dir).expanduser()
        with open_directory(path, machine.target) as directory, memory.keeping():
            parts = read, machine, directory, budget, seed, display, memory.experience
            if read.model and is_here:
                return ModelRun(*parts, keep_going=keep_going).finish()
            return Run(*parts).finish()


def refine(
    work_dir: str | os.PathLike[str],
    *,
    time_limit: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    rpc: object = None,
    cc: str | None = None,
    progress: bool = True,
) -> Result:
    """Descend from the best records of every workload in a MetaSchedule work directory.

    The target is that of the records, and what is found is appended to them. The other
    parameters are those of `tune`. A directory holds no graph, so the result exports kernels.
    """
    budget = Budget.from_now(time_limit, trials)
    require_count("seed", seed, minimum=0)
    require_records(path := Path(work_dir).expanduser())
    reach = partial(resolve_machine, threads=threads, rpc=tracker_from(rpc), cc=cc)
    with (
        _running(progress) as display,
        open_directory(path, lambda stored: reach(stored).target) as directory,
    ):
        stored, machine = _stored_workload(directory), reach(directory.target)
        parts = stored, machine, directory, budget, seed, display, Experience()
        return Run(*parts, refining=True).finish()


@contextlib.contextmanager
def _running(progress: bool) -> Iterator[Progress]:
    display = Progress(progress)
    # The workers import TVM while the workload is being read.
    with display.showing_messages(), ForkServer.lease(), sparing_tvms_logging():
        try:
            yield display
        except Interrupted as interruption:
            display.write(repr(interruption.result))
            raise


def _stored_workload(directory: WorkDirectory) -> Workload:
    manifest = directory.manifest
    known = {entry.workload: entry for entry in manifest.tasks} if manifest else {}
    tasks, name_of_all = [], manifest.workload if manifest else None
    for line, workload in enumerate(directory.workloads):
        if workload is not None and best_secs(directory.database, workload.mod):
            entry = known.get(line)
            name, calls = (entry.name, entry.calls) if entry else (f"workload_{line}", 1.0)
            records = ranked_records(directory.database, workload.mod)
            is_a_nest = any(nest_plan_of(record.trace) for record in records)
            tasks.append(Task(name, workload.mod, calls, stands_alone=is_a_nest))
            if entry is None:  # with it, the tasks are more than the latest run's workload
                name_of_all = None
    if not tasks:
        raise InputError(f"{directory.path} has no successful record to descend from")
    return Workload(name_of_all or directory.path.resolve().name, tasks)
