"""Run a plan: its stages in turn, each on the arrays that the earlier ones have left."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, cause
from ..runtime.deployed import NativeEngine
from ..runtime.snapshot import snapshot_of
from ..runtime.tensors import ordered_inputs
from .onnx_runtime import open_stage
from .padding import run_without_padding
from .plan import Plan, Seen, Settings, Stage

Values = Mapping[str, Any]
#: Raises `InputError` unless this is the file's true content.
Vouch = Callable[[Path, memoryview | bytes], None]


class Outside(Exception):
    """The call has sizes that the plan was not compiled for."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self.seen = shapes_of(values)


class Declined(Exception):
    """The call is wrong or unusual, and the plan's peer has to answer it."""


def _trust(path: Path, content: memoryview | bytes) -> None:
    """For a file that this process has written."""


class CompiledStage:
    def __init__(self, path: Path, threads: int, vouch: Vouch = _trust, *, rests: bool) -> None:
        """It `rests` if other threads need the cores when it is done."""
        with snapshot_of(path) as file:
            with memoryview(file.data) as content:
                vouch(path, content)
            self._engine = NativeEngine(file, threads)
        (self.signature,), self._rests = file.metadata.functions, rests

    def __call__(self, values: Values, _run_options: object = None) -> list[np.ndarray]:
        signature = self.signature
        try:
            arrays = {spec.name: spec.array(values[spec.name]) for spec in signature.inputs}
        except InputError:
            raise Declined from None
        if signature.dimensions:
            try:
                signature = signature.sized(arrays.values()).signature
            except InputError:
                raise Outside(values) from None
        if any(arrays[spec.name].shape != spec.shape for spec in signature.inputs):
            raise Outside(values)
        try:
            return self._engine(ordered_inputs(signature.inputs, arrays), {})
        except InputError:
            raise Declined from None
        finally:
            if self._rests:
                self._engine.rest()


class ForeignStage:
    def __init__(self, session: Any) -> None:
        self._session, self._inputs = session, [x.name for x in session.get_inputs()]

    def __call__(self, values: Values, run_options: object = None) -> list[Any]:
        try:
            feeds = {name: values[name] for name in self._inputs}
            return list(self._session.run(None, feeds, run_options))
        except Exception as error:  # its errors share no class
            raise Declined(cause(error)) from None


class Stages:
    """A plan, loaded. It needs its files no longer, and takes calls from any number of threads."""

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        settings: Settings,
        vouch: Vouch = _trust,
        users_options: Any = None,
    ) -> None:
        self.plan, self._inputs = plan, set(plan.inputs)
        threads, rests = settings.threads, len(plan.stages) > 1 or settings.is_for_pytorch

        def opened(stage: Stage) -> CompiledStage | ForeignStage:
            path = folder / stage.file
            if stage.is_compiled:
                return CompiledStage(path, threads, vouch, rests=rests)
            vouch(path, content := path.read_bytes())
            return ForeignStage(open_stage(content, threads, users_options))

        self._stages = list(map(opened, plan.stages)) if plan.is_compiled else []
        # A value is let go after the last stage that reads it.
        last = {x: at for at, stage in enumerate(plan.stages) for x in stage.inputs}
        inner = last.keys() - {*plan.inputs, *plan.outputs}
        self._spent = [[x for x in inner if last[x] == at] for at in range(len(plan.stages))]

    def run(
        self, names: Sequence[str] | None, feeds: Values, run_options: object = None
    ) -> list[Any]:
        """Raises `Outside` or `Declined` in place of any error."""
        plan = self.plan
        if not isinstance(feeds, dict) or feeds.keys() != self._inputs:
            raise Declined
        if names and (isinstance(names, str) or any(x not in plan.outputs for x in names)):
            raise Declined
        if plan.most_values and count_of(feeds) > plan.most_values:
            raise Outside(feeds)
        if not self._stages:
            raise Declined
        wanted = names or plan.outputs

        def run_all(inputs: Values) -> list[Any]:
            values = dict(inputs)
            for stage, run, spent in zip(plan.stages, self._stages, self._spent, strict=True):
                values.update(zip(stage.outputs, run(values, run_options), strict=True))
                for name in spent:
                    del values[name]
            # The caller's own array is no result.
            return [np.array(values[x]) if x in inputs else values[x] for x in wanted]

        if plan.padding and all(name in plan.padding.outputs for name in wanted):
            with contextlib.suppress(Outside):  # a range may not reach down to the shortest row
                if outputs := run_without_padding(run_all, feeds, plan.padding):
                    return outputs
        return run_all(feeds)


def shapes_of(values: Values) -> Seen:
    return {name: x.shape for name, x in values.items() if isinstance(x, np.ndarray)}


def count_of(feeds: Values) -> int:
    count = 0
    for value in feeds.values():  # a generator would take a microsecond more
        count += getattr(value, "size", 1)
    return count
