"""One of Dynamo's graphs, with its weights and settings, as a model that a session can compile."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch

from ..errors import InputError
from ..session.plan import Plan
from ..session.stages import Values
from ..session.store import digest_of
from .arguments import Arguments
from .weights import for_numpy


class GraphSource:
    name, peer = "a graph", "PyTorch"

    def __init__(
        self, graph: torch.fx.GraphModule, roles: Arguments, arguments: Sequence, weights: str
    ) -> None:
        """`weights` is their digest."""
        self._graph, self._roles, self._conditions = graph, roles, list[object]()
        #: Those of the call that wants a plan. They are held only for so long.
        self.arguments: Sequence = ()
        parts = [x for x in graph.modules() if isinstance(x, torch.fx.GraphModule)]
        inputs = [
            (
                arguments[at].dtype,
                [None if i in axes else n for i, n in enumerate(arguments[at].shape)],
            )
            for at, axes in roles.inputs.items()
        ]
        code = torch.__version__, [part.code for part in parts], roles, inputs
        values = weights, roles.numbers_in(arguments)
        self.digest = digest_of(repr((code, values)).encode())

    def onnx_file(self, folder: Path, feeds: Values) -> Path:
        # These take seconds to import, and a start from the cache needs none of them.
        from ..frontend.onnx.operators import RANDOM
        from ..frontend.pytorch.conditions import ProgramSizes
        from ..frontend.pytorch.steps import step
        from ..frontend.pytorch.translation import save, translated

        with torch.inference_mode(False), torch.no_grad():
            examples = tuple(torch.tensor(array) for array in feeds.values())
            varying = [dict.fromkeys(x, torch.export.Dim.AUTO) for x in self._roles.inputs.values()]
            with step("export it"):
                module = _Frozen(self._graph, self._roles, self.arguments).eval()
                program = torch.export.export(module, examples, dynamic_shapes=(tuple(varying),))
            sizes = ProgramSizes(program, list(feeds))
            if any("_assert_async" in str(node.target) for node in program.graph.nodes):
                raise InputError("it asserts something of its tensors' values")
            is_narrow = any(getattr(x, "dtype", None) == torch.bfloat16 for x in self.arguments)
            signed = bool(sizes.positive_quotients())
            result = translated(
                program, "the graph", list(feeds), has_negative_sizes=signed, is_narrow=is_narrow
            )
        if result.exported_program.graph_signature.user_inputs_to_mutate:
            raise InputError("it writes to its inputs")
        if any(node.op_type in RANDOM for node in result.model.graph.all_nodes()):
            raise InputError("it draws random numbers")
        self._conditions = [x.formula for x in (*sizes.conditions(), *sizes.later_conditions())]
        save(result, path := folder / "model.onnx")
        return path

    def approve(self, plan: Plan) -> None:
        plan.notes = {"conditions": self._conditions}


class _Frozen(torch.nn.Module):
    """It takes only the inputs, and gives only tensors. NumPy holds bfloat16 ones as float32."""

    def __init__(self, graph: torch.fx.GraphModule, roles: Arguments, arguments: Sequence) -> None:
        super().__init__()
        self.inner, self._roles = graph, roles  # as `graph`, it would hide that of its export
        self._types = [arguments[at].dtype for at in roles.inputs]
        self._fixed: list[object] = [None] * len(arguments)
        for at in roles.weights:
            self.register_buffer(f"weight_{at}", for_numpy(arguments[at]))
        for at, number in zip(roles.numbers, roles.numbers_in(arguments), strict=True):
            is_boxed = torch.is_tensor(arguments[at])
            self._fixed[at] = SimpleNamespace(item=lambda x=number: x) if is_boxed else number

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        roles, arguments = self._roles, list(self._fixed)
        tensors = {
            at: x.to(kind) for at, x, kind in zip(roles.inputs, inputs, self._types, strict=True)
        }
        for at, tensor in tensors.items():
            arguments[at] = tensor
        for at in roles.weights:
            arguments[at] = getattr(self, f"weight_{at}")
        for at, (source, axis) in roles.sizes.items():
            arguments[at] = tensors[source].shape[axis]
        return tuple(map(_as_output, self.inner(*arguments)))


def _as_output(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.scalar_tensor(value, dtype=torch.int64)
    return value.float() if value.dtype == torch.bfloat16 else value
