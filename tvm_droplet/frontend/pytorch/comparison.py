"""Whether two exports of one module, from examples of other sizes, compute the same."""

import sympy
import torch
from torch.utils import _pytree as pytree

from .conditions import Condition, ProgramSizes, expression_of

aten = torch.ops.aten

_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool
#: PyTorch records these only where it finds that they do something to the layout in memory.
_COPIES = aten.contiguous.default, aten.alias.default


def conditions_for_sameness(first: ProgramSizes, second: ProgramSizes) -> list[Condition] | None:
    """Under which all that comes from sizes is equal in both. `None` if more differs."""
    ours, theirs = _contents(first), _contents(second)
    if len(ours) != len(theirs):
        return None
    conditions = []
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            if not (a is b or (a.dtype == b.dtype and torch.equal(a, b))):
                return None
        elif type(a) is type(b) and a == b:
            continue
        elif not (_is_number(a) and _is_number(b)):
            return None
        elif (equality := sympy.Eq(a, b)) is not sympy.true:
            if (condition := first.condition_of(equality)) is None:  # it depends on data
                return None
            conditions.append(condition)
    return conditions


def _is_number(item: object) -> bool:
    return isinstance(item, sympy.Expr | int | float) and not isinstance(item, bool)


def _result_sizes(result: object) -> list[object]:
    """Not those that depend on data, for which each export has symbols of its own."""
    sizes = (n for x in pytree.tree_leaves(result) if torch.is_tensor(x) for n in x.shape)
    return [n for n in sizes if isinstance(n, int) or n.node.has_hint()]


def _contents(sizes: ProgramSizes) -> list[object]:
    """One flat list of each operator, its arguments and its result's sizes, and the constants."""
    contents: list[object] = []
    for graph_module in sizes.program.graph_module.modules():
        meanings: dict[torch.fx.Node, object] = {}
        for node in graph_module.graph.nodes if hasattr(graph_module, "graph") else ():
            if isinstance(value := node.meta.get("val"), _NUMBERS):
                meanings[node] = sizes.in_sizes(value.node.expr)
                if not value.node.has_hint():  # it comes from data
                    contents += [node.target, *(meanings[x] for x in node.all_input_nodes)]
            elif node.target in _COPIES:
                meanings[node] = meanings[node.args[0]]
            elif not (node.op == "call_function" and "assert" in str(node.target)):
                meanings[node] = f"the result at {len(contents)}"
                leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
                contents += [node.target, structure]
                contents += [meanings[x] if isinstance(x, torch.fx.Node) else x for x in leaves]
                # The translation counts on these: it drops a slice that takes all of its input.
                contents += [sizes.in_sizes(expression_of(n)) for n in _result_sizes(value)]
    return [*contents, *sizes.program.constants.values()]
