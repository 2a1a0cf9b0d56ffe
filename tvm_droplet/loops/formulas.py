"""A kernel's blocks as formulas, to be evaluated wherever a template needs their values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .code import Expr, index
from .loop_nest import LoopNest, nests_of, nodes_of

ROLE = "droplet.role"  # the annotation of a block that a template looks for


def role(name: str) -> dict[str, Any]:
    """The arguments of ``te.compute`` for such a block."""
    return {"name": name, "attrs": {ROLE: name}}


def written(nest: LoopNest) -> Any:
    return nest.block.body.buffer


class Formulas:
    def __init__(self, func: tirx.PrimFunc) -> None:
        nests = [n for n in nests_of(func) if isinstance(n.block.body, tirx.BufferStore)]
        self.nests = {written(nest): nest for nest in nests}
        self.roles = {
            str(n.block.annotations[ROLE]): n for n in nests if ROLE in n.block.annotations
        }
        self.output = func.params[-1]

    def upstream(self, tensor: Any, until: Any = None) -> list[LoopNest]:
        """The blocks that make a tensor, back to the parameters or to the tensor `until`."""
        found: dict[Any, LoopNest] = {}
        waiting = [tensor]
        while waiting:
            made = waiting.pop()
            if made in self.nests and made not in found and not made.same_as(until):
                found[made] = self.nests[made]
                waiting += [read.source for read in found[made].block.reads]
        return list(found.values())

    def size_after(self, tensor: Any) -> int:
        """Roughly the instructions that turn an element of the tensor into one of the output."""
        bodies = [nest.block.body.value for nest in self.upstream(self.output, tensor)]
        calls = [getattr(call.op, "name", "") for call in nodes_of(bodies, tvm.ir.Call)]
        arithmetic = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max
        return len(nodes_of(bodies, arithmetic)) + 12 * len(calls)


class Evaluation:
    """Values as whole expressions, in which some tensors are `known`.

    They name no parts: where TVM cannot vectorise a statement, it loses the names before it.
    """

    def __init__(self, formulas: Formulas, known: Mapping[Any, Expr] | None = None) -> None:
        self._nests, self._known = formulas.nests, known or {}

    def value(self, tensor: Any, at: Sequence[Expr]) -> Expr:
        if tensor in self._known:
            return self._known[tensor]
        if (nest := self._nests.get(tensor)) is None:
            return tensor[tuple(map(index, at))]
        # The block of a lone number has one axis all the same.
        return self.of(nest, nest.block.body.value, list(at) or [0] * len(nest.extents))

    def of(self, nest: LoopNest, expression: Expr, at: Sequence[Expr]) -> Expr:
        """A part of a block's formula, at these steps of its axes."""
        return substituted(nest, expression, at, lambda x: self.value(x.source, x.indices))


def substituted(
    nest: LoopNest, expression: Any, at: Sequence[Expr], load: Callable[[Any], Expr] = lambda x: x
) -> Any:
    axes = zip(nest.block.iter_vars, at, strict=True)
    steps = {axis.var: index(step).astype(str(axis.var.ty)) for axis, step in axes}
    rules = [(tvm.ir.Var, lambda name: steps.get(name, name)), (tvm.ir.TensorLoad, load)]
    return tvm_ffi.structural_map(expression, rules)
