"""The function that PyTorch finds under the name "tvm_droplet"."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..errors import InputError, suggest
from ..session.plan import Settings
from ..session.settings import settings_of, why_not_compiled
from .arguments import Arguments, arguments_of
from .source import GraphSource
from .variant import Variant
from .views import with_views_apart
from .weights import Watch

logger = logging.getLogger(__name__)

_OPTIONS = "time_limit", "tolerance", "freezing"
_MOST_VARIANTS = 3  # of one module's weights and settings; each takes a compilation
_MOST_MODULES = 64  # that share a graph, as the blocks of a transformer may
_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}


def compile_graph(
    graph: torch.fx.GraphModule,
    examples: Sequence[object],
    *,
    options: Mapping[str, float] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """It compiles in the first call. The `options` are `time_limit`, `tolerance` and `freezing`.

    The `mode` is for PyTorch's own compiler, and changes nothing here.
    """
    options = options or {}
    for name in options.keys() - set(_OPTIONS):
        raise InputError(f"tvm_droplet has no option {name!r}{suggest(name, _OPTIONS)}")
    time_limit, tolerance, freezing = map(options.get, _OPTIONS)
    settings = settings_of(torch.get_num_threads(), time_limit, tolerance, inputs=None)
    if reason := why_not_compiled(None, None) or _obstacle(graph, examples):
        logger.warning("tvm_droplet leaves a graph to PyTorch: %s", reason)
        return graph.forward
    settings = replace(settings, is_for_pytorch=True)

    def compiled(rest: torch.fx.GraphModule) -> Callable[..., Any]:
        if not (roles := arguments_of(rest.graph, examples)).inputs:
            return rest.forward  # it has next to nothing to do
        return CompiledGraph(rest, roles, settings, bool(freezing))

    return with_views_apart(graph, compiled)


@dataclass
class _Module:
    watch: Watch
    variants: dict[tuple, Variant] = field(default_factory=dict)
    is_eager: bool = False


class CompiledGraph:
    """Dynamo passes a module's weights in every call, and another module's to the same graph."""

    def __init__(
        self, graph: torch.fx.GraphModule, roles: Arguments, settings: Settings, is_frozen: bool
    ) -> None:
        self._is_frozen = is_frozen
        self._graph, self._roles, self._settings = graph, roles, settings
        self._modules: dict[tuple[int, ...], _Module] = {}
        self._modules_so_far = 0
        # Under some of its settings, Dynamo leaves the weights in the graph.
        plain = [x for part in graph.modules() for x in vars(part).values() if torch.is_tensor(x)]
        self._held = [*graph.parameters(), *graph.buffers(), *plain]

    def __call__(self, *arguments: Any) -> Sequence:
        weights = [arguments[at] for at in self._roles.weights] + self._held
        module = self._modules.get(tuple(map(id, weights))) or self._new_module(weights)
        if module is None or module.is_eager:
            return self._graph(*arguments)
        digest = module.watch.digest(weights)
        key = digest, self._roles.numbers_in(arguments)
        if (variant := module.variants.get(key)) is None:
            if len(module.variants) == _MOST_VARIANTS:
                module.is_eager, module.variants = True, {}
                _give_up()
                return self._graph(*arguments)
            source = GraphSource(self._graph, self._roles, arguments, digest)
            variant = module.variants[key] = Variant(
                self._graph, self._roles, source, self._settings
            )
        return variant(arguments)

    def _new_module(self, weights: Sequence[torch.Tensor]) -> _Module | None:
        self._modules_so_far += 1
        if self._modules_so_far > _MOST_MODULES:
            if self._modules_so_far == _MOST_MODULES + 1:
                _give_up()
            return None
        key = tuple(map(id, weights))
        for weight in weights:  # its id may then be another's
            weakref.finalize(weight, self._modules.pop, key, None)
        return self._modules.setdefault(key, _Module(Watch(is_frozen=self._is_frozen)))


def _give_up() -> None:
    logger.warning("tvm_droplet leaves a graph to PyTorch: its weights or numbers keep changing")


def _obstacle(graph: torch.fx.GraphModule, examples: Sequence[object]) -> str | None:
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    if any(getattr(result, "requires_grad", False) for result in results):
        return "it needs gradients; for inference, call it under torch.no_grad()"
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast"
    for tensor in (x for x in examples if isinstance(x, torch.Tensor)):
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        if not (is_plain and tensor.is_cpu and tensor.layout == torch.strided):
            return "not all of its tensors are dense ones on the CPU"
        if tensor.dtype not in _TYPES:
            return f"it has tensors of {tensor.dtype}"
    return None
