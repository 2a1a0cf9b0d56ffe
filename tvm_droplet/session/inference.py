"""A stand-in for ONNX Runtime's `InferenceSession`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..errors import require_names
from ..runtime.library import Description
from ..shapes.settling import Shapes
from .keeper import Keeper
from .onnx_runtime import CPU, NAME
from .plan import Seen
from .report import Report, headline, lines_of
from .settings import given_sizes, settings_of, why_not_compiled
from .stages import Declined, Outside, Values, count_of
from .whole_model import WholeModel


class InferenceSession:
    """Runs whatever ONNX Runtime runs, with the parts that we compile in place of its own.

    The first call compiles, and later starts take the result from the cache.

    Parameters
    ----------
    path_or_bytes, sess_options, providers, provider_options
        As for ONNX Runtime. So are any keywords that are not listed here.
    shapes : mapping, optional
        As for `tune`. By default each dimension gets a range around the sizes of the calls.
    time_limit : float, optional
        Seconds to tune for, each time that it compiles. By default nothing is tuned.
    tolerance : float, optional
        As for `tune`. It is measured on `inputs`, or else on the first call.
    inputs : mapping or list, optional
        Examples of calls. With them the session compiles at once.
    background : bool
        Let ONNX Runtime answer while it compiles.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        shapes: Shapes | None = None,
        time_limit: float | None = None,
        tolerance: float | None = None,
        inputs: object = None,
        background: bool = False,
        **keywords: Any,
    ) -> None:
        require_names("shapes", shapes, "shapes")
        threads = getattr(sess_options, "intra_op_num_threads", 0)
        settings = settings_of(threads, time_limit, tolerance, inputs)
        given = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, os.PathLike) else path_or_bytes
        )
        self._model_path = given if isinstance(given, str) else None  # Optimum and others read it
        self._is_background, self._keeper = background, None
        self._source = WholeModel(given, (sess_options, providers, provider_options), keywords)
        self._reason = why_not_compiled(sess_options, providers) or self._source.read()
        if self._reason:
            self._leave_to_the_peer()
            return
        sizes = given_sizes(shapes, self._source.described("inputs")) if shapes else {}
        self._keeper = Keeper(self._source, replace(settings, sizes=sizes), sess_options)
        self._follow()
        for feed in settings.examples:
            self.run(None, feed)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Values, run_options: Any = None
    ) -> list[Any]:
        """As ONNX Runtime's. A call that is wrong raises that one's errors."""
        keeper = self._keeper
        least = keeper.stages.plan.least_values if keeper and keeper.stages else 0
        if least and count_of(input_feed) < least:
            return self._source.session.run(output_names, input_feed, run_options)
        # Run options can name an adapter, which replaces some of the weights.
        if keeper is None or (
            run_options and (run_options.terminate or self.get_overridable_initializers())
        ):
            return self._source.session.run(output_names, input_feed, run_options)
        answer = None
        for _ in range(3):  # another process's plan may be for other sizes, and then ours follows
            stages, seen = keeper.stages, Seen()
            try:
                if stages:
                    return stages.run(output_names, input_feed, run_options)
            except Outside as outside:
                seen = outside.seen
            except Declined:
                break
            # First, for a call that is wrong must compile nothing.
            answer = answer or self._source.session.run(output_names, input_feed, run_options)
            if not keeper.may_compile or (feeds := self._as_arrays(input_feed)) is None:
                break
            if self._is_background:
                keeper.replace_in_background(stages, feeds, seen)
                break
            keeper.replace(stages, feeds, seen)
            self._follow()
        return answer or self._source.session.run(output_names, input_feed, run_options)

    def report(self) -> str:
        """What runs where, and why."""
        keeper, name = self._keeper, self._source.name
        if keeper is None:
            return Report(f"{name}: {NAME} runs all of it: {self._reason}")
        lines = [f"{name}: nothing is compiled yet"]
        if keeper.stages:
            plan = keeper.stages.plan
            lines = [f"{name}: {headline(plan, NAME)}", *lines_of(plan, NAME)]
        if keeper.is_compiling:
            lines.append(f"it is compiling, and {NAME} answers meanwhile")
        elif not keeper.may_compile:
            why = keeper.failure or "the calls' sizes have outgrown too many plans"
            lines.append(f"it compiles no more, and {NAME} answers any other call: {why}")
        return Report("\n".join(lines))

    def wait(self, timeout: float | None = None) -> bool:
        """For what is being compiled in the background. False if the time ran out."""
        return self._keeper is None or self._keeper.wait(timeout)

    def get_inputs(self) -> list[Description]:
        return self._source.described("inputs")

    def get_outputs(self) -> list[Description]:
        return self._source.described("outputs")

    def get_overridable_initializers(self) -> list[Description]:
        return self._source.described("overridable_initializers")

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**self._source.notes["metadata"])

    def get_providers(self) -> list[str]:
        return [CPU] if self._keeper else list(self._source.session.get_providers())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}} if self._keeper else dict(self._source.session.get_provider_options())

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        if (reason := why_not_compiled(None, providers)) or self._keeper is None:
            self._source.session.set_providers(providers, provider_options)
            self._keeper, self._reason = None, reason or self._reason
            self._leave_to_the_peer()

    def __getattr__(self, name: str) -> Any:
        """Its other methods, such as `io_binding`, are those of ONNX Runtime on the whole model."""
        if name.startswith("__") or "_source" not in vars(self):
            raise AttributeError(name)
        return getattr(self._source.session, name)

    def _follow(self) -> None:
        """Hold only what the latest plan needs."""
        stages = self._keeper.stages if self._keeper else None
        if stages is None:
            self._source.session  # noqa: B018 (a model that cannot be loaded says so now)
            return
        self._source.notes = stages.plan.notes
        if not stages.plan.is_compiled and stages.plan.most_values is None:
            self._leave_to_the_peer()

    def _leave_to_the_peer(self) -> None:
        """With no step of ours in between, which would show on a model of microseconds."""
        self.run = self._source.session.run  # type: ignore[method-assign]

    def _as_arrays(self, feeds: Values) -> dict[str, Any] | None:
        """`None` for a call that no plan would take."""
        types = {spec.name: spec.type for spec in self.get_inputs()}
        if not isinstance(feeds, dict) or feeds.keys() != types.keys():
            return None
        arrays = dict(feeds)
        for name, value in feeds.items():
            if types[name].startswith("tensor(") and not isinstance(value, np.ndarray):
                if not isinstance(value, list | tuple | np.generic):
                    return None
                arrays[name] = np.asarray(value, _numpy_type(types[name]))
        return arrays


def _numpy_type(kind: str) -> str | None:
    name = kind.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64", "string": "object"}.get(name, name)
