"""A kernel's blocks as formulas, to be evaluated wherever a layer needs their values."""

from collections.abc import Callable, Mapping, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from .code import Tensor, index
from .loop_nest import LoopNest, nests_of, nodes_of

ROLE = "droplet.role"  # the annotation of a block that a layer looks for


def role(name: str, notes: Mapping[str, str] | None = None) -> dict[str, object]:
    """The arguments of ``te.compute`` for such a block, and for any other annotations."""
    return {"name": name, "attrs": {ROLE: name, **(notes or {})}}


def written(nest: LoopNest) -> Tensor:
    return nest.block.body.buffer


class Formulas:
    def __init__(self, func: tirx.PrimFunc) -> None:
        nests = [n for n in nests_of(func) if isinstance(n.block.body, tirx.BufferStore)]
        self.nests = {written(nest): nest for nest in nests}
        self.roles = {
            str(n.block.annotations[ROLE]): n for n in nests if ROLE in n.block.annotations
        }
        self.params, self.output = list(func.params), func.params[-1]

    def upstream(self, tensor: Tensor, until: Tensor | None = None) -> list[LoopNest]:
        """The blocks that make a tensor, back to the parameters or to the tensor `until`."""
        found: dict[Tensor, LoopNest] = {}
        waiting = [tensor]
        while waiting:
            made = waiting.pop()
            if made in self.nests and made not in found and not made.same_as(until):
                found[made] = self.nests[made]
                waiting += [read.source for read in found[made].block.reads]
        return list(found.values())

    def size_after(self, tensor: Tensor) -> int:
        """Roughly the instructions that turn an element of the tensor into one of the output."""
        bodies = [nest.block.body.value for nest in self.upstream(self.output, tensor)]
        calls = [getattr(call.op, "name", "") for call in nodes_of(bodies, tvm.ir.Call)]
        arithmetic = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max
        return len(nodes_of(bodies, arithmetic)) + 12 * len(calls)


class Evaluation:
    """Values as whole expressions, in which some tensors are `known`.

    They name no parts: where TVM cannot vectorise a statement, it loses the names before it.
    """

    def __init__(self, formulas: Formulas, known: Mapping[Tensor, tirx.Expr] | None = None) -> None:
        self._nests, self._known = formulas.nests, known or {}

    def value(self, tensor: Tensor, at: Sequence[tirx.Expr]) -> tirx.Expr:
        if tensor in self._known:
            return self._known[tensor]
        if (nest := self._nests.get(tensor)) is None:
            return tensor[tuple(map(index, at))]
        # The block of a lone number has one axis all the same.
        return self.of(nest, nest.block.body.value, list(at) or [0] * len(nest.extents))

    def of(self, nest: LoopNest, expression: tirx.Expr, at: Sequence[tirx.Expr]) -> tirx.Expr:
        """A part of a block's formula, at these steps of its axes."""
        return substituted(nest, expression, at, lambda x: self.value(x.source, x.indices))


def substituted(
    nest: LoopNest,
    expression: tirx.Expr,
    at: Sequence[tirx.Expr],
    load: Callable[[tvm.ir.TensorLoad], tirx.Expr] = lambda x: x,
) -> tirx.Expr:
    axes = zip(nest.block.iter_vars, at, strict=True)
    steps = {axis.var: index(step).astype(str(axis.var.ty)) for axis, step in axes}
    rules = [(tvm.ir.Var, lambda name: steps.get(name, name)), (tvm.ir.TensorLoad, load)]
    return tvm_ffi.structural_map(expression, rules)


def input_place(sums: LoopNest, at: Sequence[tirx.Expr]) -> list[tirx.Expr]:
    """Where a block of ``sum + input * weight`` reads its input, at these steps of its axes."""
    load, *_ = nodes_of(sums.block.body.value.b.a, tvm.ir.TensorLoad)
    return list(substituted(sums, load.indices, at))
