"""A graph with one set of weights and settings, and the library that stands in for it."""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..runtime.dimensions import evaluate
from ..session.keeper import Keeper
from ..session.plan import Seen, Settings
from ..session.stages import Declined, Outside, Stages
from ..verify.allowed_error import error_of
from .arguments import Arguments
from .source import GraphSource

logger = logging.getLogger(__name__)

#: By the coarsest type, how far a library's results may be from PyTorch's, in the Euclidean norm.
_ERRORS = {torch.bfloat16: 5e-2, torch.float16: 2e-2}
_USUAL_ERROR = 1e-3
_KEPT_SHAPES = 1024


class Variant:
    def __init__(
        self, graph: torch.fx.GraphModule, roles: Arguments, source: GraphSource, settings: Settings
    ) -> None:
        self._graph, self._roles, self._source = graph, roles, source
        self._keeper, self._tolerance = Keeper(source, settings), settings.tolerance or 0.0
        #: The plan that has agreed with PyTorch here, and whether it holds at some sizes.
        self._checked: tuple[Stages, Any] | None = None
        self._forms: list[Callable[[np.ndarray], object]] = []  # of the outputs
        self._is_refused = False

    def __call__(self, arguments: Sequence) -> Sequence:
        if self._is_refused:
            return self._graph(*arguments)
        feeds = {f"input_{at}": _array_of(arguments[at]) for at in self._roles.inputs}
        seen = Seen()
        if self._checked:
            stages, holds_at = self._checked
            try:
                if holds_at(tuple(array.shape for array in feeds.values())):
                    return self._as_results(stages.run(None, feeds))
                return self._graph(*arguments)
            except Declined:
                return self._graph(*arguments)
            except Outside as outside:
                seen = outside.seen
        before = _state_of(arguments)
        results = self._graph(*arguments)
        try:
            _require_no_effects(arguments, results, before)
            self._catch_up(arguments, feeds, results, seen)
        except InputError as error:
            self._is_refused = True
            logger.warning("tvm_droplet leaves a graph to PyTorch: %s", error)
        return results

    def _catch_up(self, arguments: Sequence, feeds: dict, results: Sequence, seen: Seen) -> None:
        """Get a plan that takes this call, and compare it with PyTorch's `results`."""
        keeper = self._keeper
        for _ in range(3):  # the cache's, another process's, and our own
            stages = keeper.stages
            try:
                if stages and not stages.plan.is_compiled:
                    raise InputError(stages.plan.stages[0].reasons[0])
                if stages:
                    return self._adopt(stages, feeds, arguments, results)
            except Outside as outside:
                seen = outside.seen
            except Declined:
                return None
            if not keeper.may_compile:  # it has said why
                self._is_refused = self._checked is None
                return None
            self._source.arguments = arguments
            try:
                keeper.replace(stages, feeds, seen)
            finally:
                self._source.arguments = ()
        return None

    def _adopt(self, stages: Stages, feeds: dict, arguments: Sequence, results: Sequence) -> None:
        """Also one from the cache, for the graph may call a function that has changed since."""
        outputs = stages.run(None, feeds)
        tensors = filter(torch.is_tensor, [*arguments, *results])
        allowed = max(_ERRORS.get(x.dtype, _USUAL_ERROR) for x in tensors) + self._tolerance
        expected = [_array_of(x) if torch.is_tensor(x) else np.array(x) for x in results]
        if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in expected]:
            raise InputError("its export gives outputs of other shapes or types")
        if (error := error_of(outputs, expected)) > allowed:
            raise InputError(f"its export differs from PyTorch's results by {error:.2g}")
        self._forms = list(map(_form_of, results))
        holds_at = partial(_holds_at, stages.plan.notes["conditions"], list(feeds))
        self._checked = stages, lru_cache(_KEPT_SHAPES)(holds_at)

    def _as_results(self, outputs: Sequence[np.ndarray]) -> tuple:
        return tuple(form(x) for form, x in zip(self._forms, outputs, strict=True))


def _form_of(result: object) -> Callable[[np.ndarray], object]:
    """Makes its like of an array. What follows may count on the order of its axes in memory."""
    if not isinstance(result, torch.Tensor):
        return int
    dtype, order = result.dtype, result.dim_order()
    if result.is_contiguous():
        return lambda array: torch.from_numpy(array).to(dtype)
    return lambda x: torch.empty_permuted(x.shape, order, dtype=dtype).copy_(torch.from_numpy(x))


def _array_of(tensor: torch.Tensor) -> np.ndarray:
    """By DLPack, for after `numpy()` the caller's tensor could not be resized."""
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return np.asarray(np.from_dlpack(wide.detach().resolve_neg()), order="C")


def _holds_at(conditions: list, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> bool:
    """Whether the exporter's guards do. It may have more than Dynamo."""
    if not conditions:
        return True
    from ..frontend.pytorch.conditions import OPERATORS, size_name

    pairs = zip(names, shapes, strict=True)
    sizes = {size_name(x, axis): n for x, shape in pairs for axis, n in enumerate(shape)}
    return all(evaluate(_as_formula(x), sizes, OPERATORS) for x in conditions)


def _as_formula(stored: Any) -> Any:
    return tuple(map(_as_formula, stored)) if isinstance(stored, list | tuple) else stored


def _state_of(arguments: Sequence) -> list[object]:
    """What a graph might change, beside giving results."""
    counted = (x for x in arguments if torch.is_tensor(x) and not x.is_inference())
    modes = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
    )
    return [*modes, *(x._version for x in counted)]  # noqa: SLF001


def _require_no_effects(arguments: Sequence, results: Sequence, before: list[object]) -> None:
    if _state_of(arguments) != before:
        raise InputError("it writes to its inputs or buffers, or changes one of PyTorch's modes")
    if not results or not all(torch.is_tensor(x) or type(x) is int for x in results):
        raise InputError("its results are not all tensors and sizes")
    given, made = (
        [x.untyped_storage() for x in y if torch.is_tensor(x)] for y in (arguments, results)
    )
    if len(set(map(id, made)) - set(map(id, given))) < len(made):
        raise InputError("one of its results is a view of an input, or of another result")
